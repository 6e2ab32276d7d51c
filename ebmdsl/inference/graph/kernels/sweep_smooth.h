/* Min-sum sweeps where every factor is a pair that rises with |a - b| and soon levels off, as in most models of images.
 *
 * The results are those of the general loops. But a factor is here only a few heights, and no message can be inf,
 * which leaves less than half the instructions. Such a factor is called smooth.
 *
 * Its heights are its energies at the distances 1 to `band`, less that at 0; beyond `band` it is constant. A link is
 * one end of a factor: `link >> 1` is the factor, and `link ^ 1` the other end. A variable's links to earlier variables
 * come before its `split`, and the others after. A `Row` has an energy for each label, `duals` are the messages of
 * TRW-S, and `step` is FORWARD (1) or BACKWARD (-1). */
#ifndef EBM_SWEEP_SMOOTH_H
#define EBM_SWEEP_SMOOTH_H

#include "sweep_messages.h"
#include "sweep_waves.h"

#define WIDEST_SMOOTH_BAND 8
#define HAS_SHORT_ROWS (VECTORS <= 4)
#define ROWS_AHEAD (HAS_SHORT_ROWS ? 24 : 3)

/* The widest band, or 0 if some factor is not smooth. */
static int32_t smooth_band(const Sweeper *s, const int8_t *chosen) {
  int32_t band = 0;
  if (!s->links) return 0;
  for (const Table *table = s->tables; table < s->tables + s->table_count; table++) {
    if (table->form != BANDED || !(table->height < LARGEST_MESSAGE) || table->band > WIDEST_SMOOTH_BAND) return 0;
    if (table->band > band) band = table->band;
  }
  for (int64_t sample = 0; sample < s->graphs.samples && s->graphs.weights; sample++)
    if (chosen[sample]) EACH_FACTOR(factor)
      if (!(factor->weight >= 0 && factor->weight * s->tables[factor->table].height < LARGEST_MESSAGE)) return 0;
  return band;
}

static void write_heights(real *heights, int32_t band, const Table *table, real weight) {
  for (int32_t d = 1; d <= band; d++)
    heights[d - 1] = weight * (d < table->band ? table->values[d] - table->values[0] : table->height);
}

static void find_smoothness(Sweeper *s, const int8_t *chosen) {
  Smoothness *smooth = &s->smooth;
  if (!(smooth->band = smooth_band(s, chosen))) return;
  smooth->stride = s->table_count > 1 || s->graphs.weights ? smooth->band : 0;
  smooth->heights = ALLOC(&s->arena, real, smooth->band + smooth->stride * s->slots / 2);
  smooth->splits = ALLOC(&s->arena, int32_t, s->variables);
  smooth->bases = ALLOC(&s->arena, Totals, s->graphs.samples);
  write_heights(smooth->heights, smooth->band, s->tables, 1);
  for (int64_t sample = 0; sample < s->graphs.samples; sample++) {
    if (!chosen[sample]) continue;
    Totals base = {0};
    EACH_FACTOR(factor) {
      const Table *table = &s->tables[factor->table];
      real *heights = smooth->heights + smooth->stride * (factor - s->factors);
      double least = (double)factor->weight * table->minimum;
      base.sum += least, base.magnitude += fabs(least) + factor->weight * table->range;
      if (smooth->stride) write_heights(heights, smooth->band, table, factor->weight);
    }
    smooth->bases[sample] = base;
    EACH_VARIABLE(v) {
      int32_t split = s->edge_starts[v];
      EACH_EDGE(edge, v) split += edge->has_earlier;
      smooth->splits[v] = split;
    }
  }
}

INLINE const real *heights_of(const Smoothness *smooth, int64_t link) {
  return smooth->heights + smooth->stride * (link >> 1);
}

/* A variable's message to a factor, with room on each side for the labels that a band reaches beyond it. */
#define MARGIN_VECTORS ((WIDEST_SMOOTH_BAND + LANES - 1) / LANES)
typedef struct {
  vec before[MARGIN_VECTORS];
  Row row;
  vec after[MARGIN_VECTORS];
} Cavity;

/* A smooth factor's message to one variable, with a minimum of 0, from the other's to the factor. Returns what it
 * subtracts for that. A short row is shifted in registers. A long one is in memory, and is read at each distance. */
INLINE real smooth_message(const real *heights, int32_t band, Cavity *cavity, Row *out) {
  const real least = row_min(&cavity->row), *at = (const real *)cavity + MARGIN_VECTORS * LANES;
  const vec cap = splat(heights[band - 1]);
  if (HAS_SHORT_ROWS) {
    Row best, below, above;
    copy_row(&best, &cavity->row), copy_row(&below, &best), copy_row(&above, &best);
    for (int32_t d = 1; d < band; d++) {
      shift_apart(&below, &above, INF);
      EACH_VECTOR(v)
        best.vectors[v] = vec_min(best.vectors[v], vec_min(below.vectors[v], above.vectors[v]) + heights[d - 1]);
    }
    EACH_VECTOR(v) out->vectors[v] = vec_min(best.vectors[v] - least, cap);
    return least;
  }
  for (int v = 0; v < MARGIN_VECTORS; v++) cavity->before[v] = cavity->after[v] = splat(INF);
  for (int v = 0; v < VECTORS; v++, at += LANES) {
    vec best = load_unaligned(at);
    for (int32_t d = 1; d < band; d++)
      best = vec_min(best, vec_min(load_unaligned(at - d), load_unaligned(at + d)) + heights[d - 1]);
    out->vectors[v] = vec_min(best - least, cap);
  }
  return least;
}

/* For long rows: one vector of the row that a sweep reaches `ahead` rows later. Asking for all at once would stall. */
INLINE void prefetch_vector(const Row *row, int ahead, int k) {
  if (!HAS_SHORT_ROWS) __builtin_prefetch((const void *)((uintptr_t)(row->vectors + k) + ahead * sizeof(Row)));
}

/* TRW-S: sends `share` of a variable's belief through the factor of `link`. A backward sweep adds to the bound in
 * `tally`. */
INLINE void pass_on(const Sweeper *s, int32_t band, const Row *belief, real share, int64_t link, int step,
                    Totals *tally) {
  Row *dual = &s->duals[link >> 1];
  Cavity cavity;
  EACH_VECTOR(k) {
    cavity.row.vectors[k] = share * belief->vectors[k] - dual->vectors[k];
    prefetch_vector(dual, 2 * step * ROWS_AHEAD, k);
  }
  real least = smooth_message(heights_of(&s->smooth, link), band, &cavity, dual);
  if (step == BACKWARD) tally->sum += least, tally->magnitude += fabs(least);
}

/* TRW-S at any variable. */
static NOINLINE Totals tighten_smooth_variable(const Sweeper *s, int64_t v, int step) {
  const int32_t *links = s->links, first = s->edge_starts[v], end = s->edge_starts[v + 1];
  int32_t split = s->smooth.splits[v], onward = step == FORWARD ? end - split : split - first;
  int32_t parts = end - split > split - first ? end - split : split - first;
  Totals tally = {0};
  Row belief;
  copy_row(&belief, &s->unary[v]);
  for (int32_t at = first; at < end; at++) add_row(&belief, &s->duals[links[at] >> 1]);
  if (step == BACKWARD && (onward < parts || !parts)) {
    real least = row_min(&belief);
    tally.sum = (parts ? 1 - (double)onward / parts : 1) * least, tally.magnitude = least;
  }
  for (const int32_t *link = links + (step == FORWARD ? split : first); onward--; link++)
    pass_on(s, s->smooth.band, &belief, (real)1 / parts, *link, step, &tally);
  return tally;
}

/* TRW-S at a variable that has `side` links to earlier ones, and as many to later ones. */
INLINE void tighten_balanced_variable(const Sweeper *s, int32_t band, int64_t v, int side, int step, Totals *tally) {
  const int32_t *links = s->links + s->edge_starts[v], *onward = links + side * (step == FORWARD);
  Row belief;
  EACH_VECTOR(k) {
    vec sum = s->unary[v].vectors[k];
    UNROLL for (int n = 0; n < 2 * side; n++) sum += s->duals[links[n] >> 1].vectors[k];
    belief.vectors[k] = sum, prefetch_vector(s->unary + v, step * ROWS_AHEAD, k);
  }
  UNROLL for (int n = 0; n < side; n++) pass_on(s, band, &belief, (real)1 / side, onward[n], step, tally);
}

/* TRW-S on a range of variables, with straight code for those inside a grid, or a volume with few labels. */
static Totals visit_to_tighten_smooth(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  (void)settings;
  const int32_t band = s->smooth.band;
  Totals tally = {0};
  EACH_VISITED(v) {
    int32_t earlier = s->smooth.splits[v] - s->edge_starts[v], later = s->edge_starts[v + 1] - s->smooth.splits[v];
    if (earlier == 2 && later == 2) tighten_balanced_variable(s, band, v, 2, step, &tally);
    else if (earlier == 3 && later == 3 && VECTORS == 1) tighten_balanced_variable(s, band, v, 3, step, &tally);
    else add_totals(&tally, tighten_smooth_variable(s, v, step));
  }
  return tally;
}

/* Replaces `message` with the damped one that follows from `cavity`, the other variable's message to the factor.
 * Returns the lower of `change` and minus the relative change before damping. */
INLINE vec update_smooth_message(const real *heights, int32_t band, Cavity *cavity, const Row *belief, Propagation how,
                                 Row *message, vec change) {
  Row undamped;
  smooth_message(heights, band, cavity, &undamped);
  EACH_VECTOR(v) {
    vec old = message->vectors[v], fresh = undamped.vectors[v], low = vec_min(old, fresh);
    vec moved = (vec)((mask)(old - fresh) & ~(mask)splat(-0.0)) / (how.unit + low);
    change = vec_min((vec)((mask)(belief->vectors[v] < splat(INF)) & (mask)-moved), change);
    message->vectors[v] = fresh + how.damping * (old - fresh);
  }
  return change;
}

/* For short rows that lie in the order of the sweep. The processor's own prefetching starts too late on each wave. */
INLINE void prefetch_rows(const Row *rows, int64_t first, int count, int step) {
  for (int n = 0; n < count && HAS_SHORT_ROWS; n++)
    __builtin_prefetch((const void *)((uintptr_t)rows + (first + n + step * count * ROWS_AHEAD) * sizeof(Row)));
}

/* Belief propagation on a range of variables. `change` is kept negative, so that a minimum finds the largest. */
INLINE Totals propagate_smooth_among(const Sweeper *restrict s, int32_t band, Propagation how, int64_t from, int64_t to,
                                    int step) {
  const int32_t *links = s->links;
  Row *messages = s->messages, *beliefs = s->beliefs;
  vec change = splat(0);
  EACH_VISITED(v) {
    int32_t first = s->edge_starts[v], split = s->smooth.splits[v], end = s->edge_starts[v + 1];
    int hears_later = how.is_parallel || step == BACKWARD;
    Cavity inward, outward;
    Row belief;
    prefetch_rows(s->unary, v, 1, step), prefetch_rows(beliefs, v, 1, step);
    if (first < end) prefetch_rows(messages, links[end - 1], 4, step);
    if (first < end && step == BACKWARD) prefetch_rows(messages, links[first], 4, step);
    for (int32_t at = hears_later ? split : first; at < (hears_later ? end : split); at++) {
      int64_t link = links[at], other = s->slot_variable[link ^ 1];
      const real *heights = heights_of(&s->smooth, link);
      if (how.is_parallel) prefetch_rows(beliefs, other, 1, step);
      EACH_VECTOR(k) inward.row.vectors[k] = beliefs[other].vectors[k] - messages[link ^ 1].vectors[k];
      EACH_VECTOR(k) outward.row.vectors[k] = beliefs[v].vectors[k] - messages[link].vectors[k];
      change = update_smooth_message(heights, band, &inward, &beliefs[v], how, &messages[link], change);
      if (how.is_parallel)
        change = update_smooth_message(heights, band, &outward, &beliefs[other], how, &messages[link ^ 1], change);
    }
    copy_row(&belief, &s->unary[v]);
    for (int32_t at = first; at < end; at++) add_row(&belief, &messages[links[at]]);
    copy_row(&beliefs[v], &belief);
  }
  return (Totals){.maximum = -min_lanes(change)};
}

/* Where rows are short, a band of 2 gains by being a constant. */
static Totals visit_to_propagate_smooth(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  Propagation how = *(const Propagation *)settings;
  if (s->smooth.band == 2 && HAS_SHORT_ROWS) return propagate_smooth_among(s, 2, how, from, to, step);
  return propagate_smooth_among(s, s->smooth.band, how, from, to, step);
}

#endif
