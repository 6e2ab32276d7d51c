/* The passes over a chain a whole step at a time, as products of a vector and a matrix. chain.h has the terms.
 *
 * A *link* is a use that reads the oldest label. A step's links are added up into one matrix [oldest, newest] for each
 * setting of the *middle* labels, and the next step keeps that if it has the same links. Sums run on rescaled
 * probabilities. A state whose sum may have lost digits to underflow is left to hypergraph.h. */
#ifndef EBM_STANDALONE_CHAIN_STEPS_H
#define EBM_STANDALONE_CHAIN_STEPS_H

#include "arrays.h"
#include "chain.h"

#define STRIP 4 /* vectors of a row that stay in registers */
#define LEAST_SAFE_SUM 1e-200

typedef struct {
  const Step *step; /* whose links these are, in the copy that starts at `base` */
  i64 base, stride, capacity;
  double beta, least;
  real *entries; /* [middles, oldest, stride]: energies for beta = inf, and otherwise exp(-beta (energy - least)) */
  real *in, *out; /* a row over the oldest label, and one over the newest */
} Links;

static inline const Use *next_link(const Use *use) {
  while (use && !use->strides[ORDER]) use = use->next;
  return use;
}

static int have_same_links(const Step *a, const Step *b) {
  const Use *left = next_link(a->uses), *right = next_link(b->uses);
  for (int lag = 0; lag <= ORDER; lag++)
    if (a[-lag].width != b[-lag].width) return 0;
  for (; left && right; left = next_link(left->next), right = next_link(right->next))
    if (left->table != right->table || memcmp(left->strides, right->strides, sizeof left->strides)) return 0;
  return left == right;
}

static void add_up_links(Links *links, Site site) {
  const Step *step = site.step;
  const i64 width = step->width, count = step[-ORDER].width, size = step->count / width * count * links->stride;
  memset(links->entries, 0, (size_t)size * sizeof(real));
  real *matrix = links->entries, least = INF;
  for (site.labels = 0; site.labels < step->count; site.labels += width, matrix += count * links->stride)
    for (const Use *use = next_link(step->uses); use; use = next_link(use->next)) {
      const real *entry = entry_of(use, &site);
      for (i64 oldest = 0; oldest < count; oldest++, entry += use->strides[ORDER])
        for (i64 label = 0; label < width; label++)
          matrix[oldest * links->stride + label] += entry[label * use->strides[0]];
    }
  if (links->beta == INF) return;
  for (real *row = links->entries; row < links->entries + size; row += links->stride)
    for (i64 label = 0; label < width; label++) least = row[label] < least ? row[label] : least;
  links->least = least < INF ? least : 0;
  for (real *row = links->entries; row < links->entries + size; row += links->stride)
    for (i64 label = 0; label < width; label++) row[label] = exp(links->beta * (links->least - row[label]));
}

/* The links of the step at a site; or NULL if it has none, or some labels may be held fixed. */
static Links *links_at(Graph *graph, const Site *site) {
  Call *call = graph->call;
  const Step *step = site->step;
  if (LATENT_BETA < INF || !next_link(step->uses)) return NULL;
  Links *links = graph->cache ? graph->cache : (graph->cache = NEW_ZEROS(Links, 1));
  if (!links) return NULL;
  const int is_alike = links->step && links->base == site->base && links->beta == graph->beta;
  if (is_alike && have_same_links(links->step, step)) return links;
  const i64 stride = (step->width + STRIP * LANES - 1) / (STRIP * LANES) * (STRIP * LANES), count = step[-ORDER].width;
  const double size = (double)(step->count / step->width) * (double)count * (double)stride + (double)(count + stride);
  if (size > (double)links->capacity && (links->in = NEW(real, size))) links->capacity = (i64)size;
  if (call->status) return NULL;
  links->step = step, links->base = site->base, links->stride = stride, links->beta = graph->beta;
  links->out = links->in + count, links->entries = links->out + stride;
  add_up_links(links, *site);
  return links;
}

/* Sets `out` to `in` times a matrix with `count` rows, in the semiring of sums or of minima. */
INLINE void multiply_by(const Links *links, const real *matrix, i64 count, int takes_sums) {
  for (i64 first = 0; first < links->stride; first += STRIP * LANES) {
    vec totals[STRIP];
    UNROLL for (int v = 0; v < STRIP; v++) totals[v] = splat(takes_sums ? 0 : INF);
    for (i64 oldest = 0; oldest < count; oldest++)
      UNROLL for (int v = 0; v < STRIP; v++) {
        const vec row = load_unaligned(matrix + oldest * links->stride + first + v * LANES);
        if (takes_sums) totals[v] += links->in[oldest] * row;
        else totals[v] = vec_min(totals[v], links->in[oldest] + row);
      }
    memcpy(links->out + first, totals, sizeof totals);
  }
}

/* Carries the values before a step through one middle's matrix, into `out`. Returns the energy of a sum of 1. */
static double pass_through(const Graph *graph, const Links *links, const Site *site, i64 middle) {
  const Step *step = site->step;
  const i64 count = step[-ORDER].width, middles = step->count / step->width;
  const real *values = graph->values + site->base + step[-1].first + middle;
  const real *matrix = links->entries + middle * count * links->stride;
  real least = INF;
  for (i64 oldest = 0; oldest < count; oldest++) links->in[oldest] = values[oldest * middles];
  if (graph->beta == INF) return multiply_by(links, matrix, count, 0), 0;
  for (i64 oldest = 0; oldest < count; oldest++) least = links->in[oldest] < least ? links->in[oldest] : least;
  for (i64 oldest = 0; oldest < count; oldest++)
    links->in[oldest] = isfinite(least) ? exp(graph->beta * (least - links->in[oldest])) : 0;
  return multiply_by(links, matrix, count, 1), least + links->least;
}

static i64 solve_step(Graph *graph, i64 state) {
  Site site = site_of(graph, state);
  const Links *links = site.labels ? NULL : links_at(graph, &site);
  if (!links) return 0;
  const Step *step = site.step;
  for (i64 middle = 0; site.labels < step->count; middle++, site.labels += step->width) {
    const double floor = pass_through(graph, links, &site, middle), beta = graph->beta;
    real *out = graph->values + state + site.labels;
    if (beta == INF) memcpy(out, links->out, (size_t)step->width * sizeof *out);
    for (i64 label = 0; beta < INF && label < step->width; label++) out[label] = floor - log(links->out[label]) / beta;
    for (const Use *use = step->uses; use; use = use->next) {
      const real *entry = use->strides[ORDER] ? NULL : entry_of(use, &site);
      for (i64 label = 0; entry && label < step->width; label++) out[label] += entry[label * use->strides[0]];
    }
    for (i64 label = 0; beta < INF && label < step->width; label++)
      if (!(links->out[label] >= LEAST_SAFE_SUM)) solve_state(graph, state + site.labels + label);
  }
  return step->count;
}

static i64 visit_step(Graph *graph, const Visits *visits, i64 state) {
  Site site = site_of(graph, state);
  const Step *step = site.step;
  const Links *links = graph->beta < INF && site.labels == step->count - 1 ? links_at(graph, &site) : NULL;
  if (!links) return 0;
  const i64 count = step[-ORDER].width, middles = step->count / step->width;
  for (i64 middle = 0; middle < middles; middle++) {
    const i64 first = site.base + step->first + middle * step->width;
    pass_through(graph, links, &site, middle);
    for (int32_t label = 0; label < step->width; label++) {
      const double marginal = visits->of_states[first + label];
      const int is_safe = links->out[label] >= LEAST_SAFE_SUM;
      links->out[label] = is_safe ? marginal / links->out[label] : 0;
      if (!is_safe) visit_state(graph, visits, first + label);
      else if (visits->count && step->variable != BLANK)
        visits->count(graph->call, visits->context, (Mark){step->variable, step->element, label, 1}, marginal);
    }
    const real *row = links->entries + middle * count * links->stride;
    double *before = visits->of_states + site.base + step[-1].first + middle;
    for (i64 oldest = 0; oldest < count; oldest++, row += links->stride)
      before[oldest * middles] += links->in[oldest] * dot_product(row, links->out, step->width);
  }
  return step->count;
}

/* The sample's hypergraph. `wants_spans` prepares it for `weigh_spans`. */
static int open_graph(Call *call, Graph *graph, int wants_spans) {
  const int is_open = open_chain(call, graph, wants_spans ? TAGGED : BLANK);
  graph->solve_run = solve_step, graph->visit_run = visit_step;
  return is_open;
}

#endif
