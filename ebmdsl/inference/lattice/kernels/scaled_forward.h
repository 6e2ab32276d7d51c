/* The forward pass of scaled forward-backward on an automaton like a hidden Markov model's; scaled.h has the rest.
 *
 * A row holds the unnormalised probability of each running state but the start, as `m->stride` doubles, and `wide` is a
 * vector of doubles. Rows are rescaled only now and then, by a power of two, which rounds nothing.
 *
 * A lattice repeats the automaton for some steps. Running states exist at every step, and closing states only at the
 * last. A read names an entry of a table of energies. It "moves" if the table has a row for each step, and is otherwise
 * "steady". States with the same emissions are of one kind, and share an emission probability, or potential.
 * markov.h stores the arcs as a few diagonals of the transition matrix and a list of the others. */
#ifndef EBM_LATTICE_SCALED_FORWARD_H
#define EBM_LATTICE_SCALED_FORWARD_H

#include "markov.h"

/* A row is rescaled when its sum is above this, or below its reciprocal. */
#define FAR_FROM_ONE 0x1p64
/* More than a state's probability can lose in a step, to factors that were taken for 0 and to underflow. A pass that
 * `rounds_up` adds it, and so gives an upper bound. */
#define MAX_LOST 1e-250

/* One sample's workspace. Every double that is left in it is finite, so a weight of 0 may meet any of them. */
typedef struct {
  /* In order: the kinds' energies at a few steps; their potentials at all steps; the probabilities of the arcs from the
   * start; the rows; the factor that each was rescaled by; and what each state gets by arcs off the diagonals. The rest
   * serve the backward pass: its rows, and the marginals of a few steps' states, the kinds, the arcs and the last
   * step's states. */
  Buffer energies, potentials, entries, rows, scales, extra, backward, state_flows, kind_flows, arc_flows, last_flows;
  double offset; /* the energy that was subtracted from the potentials and weights */
  int is_lossy;  /* a probability above 0 was taken for 0 */
} Scaled;

/* Stores exp(x) as doubles, for x up to 0. Sets `is_lossy` if it takes a result for 0 that is not. */
INLINE void store_exp(vec x, double *potentials, int *is_lossy) {
  /* exp(-64 n), which extends the range of a float's exponential */
  static const double exp_of_64s[] = {1, 1.603810890548638e-28, 2.572209372642415e-56, 4.125337404615185e-84,
                                      6.616261056709485e-112, 1.0611231537463512e-139, 1.7018408701917146e-167,
                                      2.729430921594242e-195, 4.377491037053051e-223, 7.020667798504735e-251};
  if (!all_equal(blend((mask)(x < splat(-64)) & (mask)(x > splat(-INF)), x, splat(0)), 0)) {
    double factors[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      int part = x[lane] > -WIDEST_GAP ? (int)(x[lane] / -64) : -1;
      *is_lossy |= part < 0 && x[lane] > -INF;
      factors[lane] = part < 0 ? 0 : exp_of_64s[part], x[lane] += (real)(64 * part);
    }
    x = exp_or_zero(x);
    for (int lane = 0; lane < LANES; lane++) potentials[lane] = x[lane] * factors[lane];
    return;
  }
  typedef double doubles __attribute__((vector_size(LANES * sizeof(double))));
  const union {
    doubles all;
    wide parts[LANES / WIDES];
  } results = {__builtin_convertvector(exp_or_zero(x), doubles)};
  UNROLL for (int n = 0; n < LANES / WIDES; n++) ((wide *)potentials)[n] = results.parts[n];
}

/* A moving read's entries at `count` steps from `first` on. Any further lanes repeat the last. */
INLINE vec along_steps(const Sample *s, int64_t read, int64_t first, int64_t count) {
  const real *from = s->all->energies + index_of(s, read, first);
  const int64_t width = s->widths[TABLE_OF(read)];
  vec x = splat(0);
  if (count >= LANES) UNROLL_TILE for (int lane = 0; lane < LANES; lane++) x[lane] = from[lane * width];
  else for (int lane = 0; lane < LANES; lane++) x[lane] = from[(lane < count ? lane : count - 1) * width];
  return x;
}

/* A step's emission probabilities. The kind of a state has its own at the state's `kind_at`. */
INLINE const double *potentials_at(const Markov *m, const Scaled *w, int64_t step) {
  return ITEMS(w->potentials, double) + (step & -LANES) * m->kinds + (step & (LANES - 1));
}

/* Fills `potentials`, [steps / LANES, kinds, LANES], with each kind's emission probability relative to the best of its
 * step. The lanes of a vector are consecutive steps. */
static void find_emissions(const Sample *s, const Markov *m, Scaled *w, Arena *arena) {
  const int64_t steps = s->steps, kinds = m->kinds, terms = emission_terms(s);
  vec *energies = RESERVE(arena, &w->energies, vec, kinds);
  double *potentials = RESERVE(arena, &w->potentials, double, (steps + LANES) * kinds);
  for (int64_t first = 0; first < steps; first += LANES) {
    leave_if_stopped(arena, 16 * LANES * kinds);
    const mask has_arcs = lane_numbers() >= (lane_bits)(first == 0); /* only the start leads into the first step */
    vec lowest = splat(INF);
    for (int64_t kind = 0; kind < kinds; kind++) {
      const int64_t *reads = reads_of_kind(s, m, kind);
      vec sum = splat(0);
      for (int64_t term = 0; term < terms; term++) {
        if (reads[term] < 0) continue;
        vec entries = along_steps(s, reads[term], first, steps - first);
        sum += term < s->all->state_terms ? entries : blend(has_arcs, entries, splat(0));
      }
      lowest = vec_min(lowest, energies[kind] = sum);
    }
    for (int lane = 0; lane < LANES && first + lane < steps; lane++) w->offset += lowest[lane];
    for (int64_t kind = 0; kind < kinds; kind++)
      store_exp((lowest - energies[kind]) * s->beta, potentials + first * kinds + kind * LANES, &w->is_lossy);
  }
}

/* Fills `entries` with the probabilities of the arcs from the start, relative to the best of them. */
static void find_entries(const Sample *s, const Markov *m, Scaled *w, Arena *arena) {
  double *entries = RESERVE(arena, &w->entries, double, m->entry_count), minimum = INFINITY;
  for (int64_t n = 0; n < m->entry_count; n++) {
    const Arc *arc = ITEMS(m->entries, Arc) + n;
    entries[n] = arc_energy(s, arc->number, 0) + steady_energy(s, arc->target + 1);
    minimum = entries[n] < minimum ? entries[n] : minimum;
  }
  for (int64_t n = 0; n < m->entry_count; n++) entries[n] = weight_of(entries[n], minimum, s->beta, &w->is_lossy);
  w->offset += minimum;
}

INLINE wide load_wide(const double *from) {
  wide x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE wide gather_wide(const double *from, const int32_t *indices) {
  wide x = {0};
  UNROLL for (int lane = 0; lane < WIDES; lane++) x[lane] = from[indices[lane]];
  return x;
}

INLINE double sum_wide(wide x) {
  UNROLL for (int half = WIDES / 2; half; half /= 2)
    UNROLL for (int lane = 0; lane < half; lane++) x[lane] += x[lane + half];
  return x[0];
}

/* Fills `row` from the one before, with `extra` for the start and any arcs off the diagonals. Returns its sum. */
INLINE double forward_step(const Markov *m, Live live, const double *before, const double *extra,
                           const double *potentials, int has_extra, int rounds_up, double *row) {
  const int32_t *kinds = ITEMS(m->kind_at, int32_t);
  const wide *weights = ITEMS(m->into, wide) + live.first / WIDES * DIAGONALS;
  const double *sources[DIAGONALS];
  UNROLL for (int n = 0; n < DIAGONALS; n++) sources[n] = before - m->offsets[n];
  wide sum = {0};
  clear_dead(row, m, live);
  for (int64_t state = live.first; state < live.stop; state += WIDES) {
    wide arrived = *weights++ * load_wide(sources[0] + state);
    UNROLL for (int n = 1; n < DIAGONALS; n++) arrived += *weights++ * load_wide(sources[n] + state);
    if (has_extra) arrived += load_wide(extra + state);
    arrived *= gather_wide(potentials, kinds + state);
    if (rounds_up) arrived += MAX_LOST;
    sum += *(wide *)(row + state) = arrived;
  }
  return sum_wide(sum);
}

/* Keeps the rows of all steps, or only the last two; there is a row of margin on each side. Returns the last row and
 * sets the power of two that it has been divided by, or returns NULL if all was lost. */
static __attribute__((noinline)) const double *run_forward(const Sample *s, const Markov *m, Scaled *w, int keeps_rows,
                                                           int rounds_up, int64_t *power, Arena *arena) {
  int64_t stride = m->stride, step_mask = keeps_rows ? -1 : 1;
  double *rows = RESERVE(arena, &w->rows, double, ((keeps_rows ? s->steps : 2) + 2) * stride) + stride;
  double *scales = RESERVE(arena, &w->scales, double, s->steps), *extra = RESERVE(arena, &w->extra, double, stride);
  double *before = memset(rows + stride, 0, (size_t)stride * sizeof(double));
  memset(extra, 0, (size_t)stride * sizeof(double));
  for (int64_t n = 0; n < m->entry_count; n++) extra[ITEMS(m->entries, Arc)[n].target] += ITEMS(w->entries, double)[n];
  *power = 0;
  for (int64_t step = 0; step < s->steps; step++) {
    leave_if_stopped(arena, work_of_step(s));
    if (step == 1) memset(extra, 0, (size_t)stride * sizeof(double));
    for (const Arc *arc = ITEMS(m->others, Arc), *stop = arc + (step ? m->other_count : 0); arc < stop;) {
      int32_t target = arc->target;
      double sum = 0;
      for (; arc < stop && arc->target == target; arc++) sum += arc->weight * before[arc->source];
      extra[target] = sum;
    }
    double *row = rows + (step & step_mask) * stride;
    const double *potentials = potentials_at(m, w, step);
    const Live live = live_states(s, m, step);
    double sum = rounds_up                 ? forward_step(m, live, before, extra, potentials, 1, 1, row)
                 : !step || m->other_count ? forward_step(m, live, before, extra, potentials, 1, 0, row)
                                           : forward_step(m, live, before, extra, potentials, 0, 0, row);
    before = row, scales[step] = 1;
    if (sum > 1 / FAR_FROM_ONE && sum < FAR_FROM_ONE) continue;
    if (!(sum > MAX_LOST)) return NULL;
    int exponent = ilogb(sum);
    double scale = scales[step] = ldexp(1, -exponent), floor = rounds_up ? MAX_LOST : 0;
    for (int64_t state = 0; state < stride; state += WIDES)
      *(wide *)(row + state) = *(wide *)(row + state) * scale + floor;
    *power += exponent;
  }
  return before;
}

/* Computes the probabilities of the emissions and of the start's arcs. Returns whether they are fit to use. */
static int prepare_scaled(const Sample *s, const Markov *m, Scaled *w, Arena *arena) {
  w->is_lossy = m->is_lossy, w->offset = (double)(s->steps - 1) * m->least_arc;
  find_entries(s, m, w, arena);
  find_emissions(s, m, w, arena);
  return isfinite(w->offset);
}

/* Converts the last row to energies, as far as the closing states read it, and computes those. Returns the sample's
 * value. */
static double close_scaled(Sample *s, const Scaled *w, const double *row, int64_t power, Arena *arena,
                           Buffer *incoming) {
  int64_t last = s->steps - 1;
  real *values = s->values + last * s->width;
  const int32_t *first = s->all->sources + s->arc_starts[s->running];
  const int32_t *stop = s->all->sources + s->arc_starts[s->states];
  double maximum = MAX_LOST;
  for (const int32_t *source = first; source < stop; source++)
    if (*source && *source < s->running && row[*source - 1] > maximum) maximum = row[*source - 1];
  for (const int32_t *source = first; source < stop; source++) {
    double probability = *source && *source < s->running ? row[*source - 1] : 0;
    values[*source] = probability > 0 ? (real)((log(maximum) - log(probability)) / s->beta) : INF;
  }
  s->at[last] = (Step){w->offset - (log(maximum) + (double)power * M_LN2) / s->beta, INFINITY};
  forward_cells(s, s->running, s->states, last, arena, incoming);
  return value_of(s);
}

#endif
