/* Scaled forward-backward (Rabiner 1989), for automata like a hidden Markov model's: each arc goes back one step, and
 * what changes from step to step is the same for all arcs into a state.
 *
 * States with the same emission energies are of one "kind". A step takes one exponential for each kind, and none for an
 * arc. markov.h stores the arcs as a few diagonals of the transition matrix and a list of the others.
 *
 * Probabilities are doubles whatever the dtype. Those that underflow are lost, so a pass gives a lower bound. If any
 * did, a second pass rounds them up instead, and where the two bounds differ the sample is left to log space.
 *
 * A lattice repeats the automaton for some steps. Running states exist at every step, and closing states only at the
 * last. A read names an entry of a table of energies. It "moves" if the table has a row for each step, and is otherwise
 * "steady". A potential is a kind's emission probability, a flow is a marginal probability, and a `wide` is a SIMD
 * vector of WIDES doubles. */
#ifndef EBM_LATTICE_SCALED_H
#define EBM_LATTICE_SCALED_H

#include <fenv.h>

#ifdef FE_UNDERFLOW
#define FORGET_UNDERFLOW() feclearexcept(FE_UNDERFLOW)
#define HAS_UNDERFLOWED() fetestexcept(FE_UNDERFLOW)
#else /* WebAssembly keeps no such flag, so every sample is checked */
#define FORGET_UNDERFLOW() (void)0
#define HAS_UNDERFLOWED() 1
#endif

#include "scaled_forward.h"

/* The two bounds agree if their logarithms differ by less than this. */
#define CLOSE_BOUNDS (sizeof(real) == 4 ? 1e-9 : 1e-14)

/* Finds the marginals of a step's states, `flows`, from its forward `row`. A state's entry of `backward` is its
 * marginal over the probability of arriving there. `after` has those of the next step, and `extra` what the closing
 * states and the arcs off the diagonals bring. The potentials are to be multiplied by `scale`. */
INLINE void backward_step(const Markov *m, Live live, const double *after, const double *extra,
                          const double *potentials, int has_extra, double scale, const double *row, double *backward,
                          real *flows, wide *arc_flows) {
  typedef real narrow __attribute__((vector_size(WIDES * sizeof(real)), may_alias));
  const int32_t *kinds = ITEMS(m->kind_at, int32_t);
  const wide *weights = ITEMS(m->out_of, wide) + live.first / WIDES * DIAGONALS;
  const double *targets[DIAGONALS];
  UNROLL for (int n = 0; n < DIAGONALS; n++) targets[n] = after + m->offsets[n];
  if (arc_flows) arc_flows += live.first / WIDES * DIAGONALS;
  clear_dead(backward, m, live);
  for (int64_t state = live.first; state < live.stop; state += WIDES) {
    wide forward = load_wide(row + state), ahead = {0};
    UNROLL for (int n = 0; n < DIAGONALS; n++) {
      wide by_arc = *weights++ * load_wide(targets[n] + state);
      if (arc_flows) *arc_flows++ += forward * by_arc;
      if (n) ahead += by_arc;
      else ahead = by_arc;
    }
    if (has_extra) ahead += load_wide(extra + state);
    ahead = (wide)((wide_mask)ahead & (wide_mask)(forward > 0)); /* where nothing arrives, it may have overflowed */
    *(narrow *)(flows + state) = __builtin_convertvector(forward * ahead, narrow);
    *(wide *)(backward + state) = ahead * (gather_wide(potentials, kinds + state) * scale);
  }
}

/* Saving the forward rows would be slow, so the backward pass runs at once, while they are in cache. The storage of the
 * values then holds the marginal of each kind at each step, [kinds, steps], and after them that of each arc. */
INLINE real *kind_marginals(const Sample *s) { return s->values - s->width; }
INLINE real *arc_marginals(const Sample *s) { return s->values + s->steps * s->width - s->arc_starts[0]; }

/* Adds up the states' marginals by kind, for up to LANES steps from `first` on. `flows` is [LANES, row_width]. Two
 * arrays of `sums` take turns, since adding to one kind again and again would wait on memory. */
static void sum_kinds(const Sample *s, const Markov *m, Live live, const real *flows, int64_t first, real *sums) {
  const int64_t half = m->kinds * LANES;
  const int32_t *kinds = ITEMS(m->kind_at, int32_t);
  memset(sums, 0, (size_t)(2 * half) * sizeof(real));
  for (int64_t state = live.first; state < live.stop; state += LANES) {
    vec square[LANES];
    UNROLL_TILE for (int n = 0; n < LANES; n++) square[n] = load_unaligned(flows + n * s->width + state);
    transpose_square(square);
    UNROLL_TILE for (int n = 0; n < LANES; n++)
      if (n < WIDES || state + WIDES < live.stop) *(vec *)(sums + (n & 2 ? half : 0) + kinds[state + n]) += square[n];
  }
  for (int64_t kind = 0; kind < m->kinds; kind++) {
    vec sum = *(vec *)(sums + kind * LANES) + *(vec *)(sums + half + kind * LANES);
    store_first(kind_marginals(s) + kind * s->steps + first, sum, s->steps - first);
  }
}

/* The backward pass, from the forward rows in `w`. It fills `kind_marginals` and `arc_marginals`. */
static void find_marginals(const Sample *s, const Markov *m, Scaled *w, Arena *arena, Buffer *incoming) {
  int64_t stride = m->stride, last = s->steps - 1;
  double *rows = ITEMS(w->rows, double) + stride, *extra = ITEMS(w->extra, double);
  double *pair = RESERVE(arena, &w->backward, double, 4 * stride) + stride, *after = pair;
  real *kind_flows = RESERVE(arena, &w->kind_flows, real, 2 * m->kinds * LANES);
  real *state_flows = RESERVE(arena, &w->state_flows, real, LANES * s->width);
  memset(state_flows, 0, (size_t)(LANES * s->width) * sizeof(real));
  size_t bytes = (size_t)(DIAGONALS * stride + m->other_count) * sizeof(double);
  double *arc_flows = memset(reserve(arena, &w->arc_flows, bytes), 0, bytes);
  double *other_flows = arc_flows + DIAGONALS * stride;
  const Arc *others = ITEMS(m->others, Arc);
  const real *flows = closing_flows(s, 0, NULL, &w->last_flows, arena, incoming) + 1, *stop = flows + s->running - 1;
  memset(after, 0, (size_t)stride * sizeof(double));
  for (int64_t state = 0; state < stride; state++)
    extra[state] = flows + state < stop && flows[state] > 0 ? flows[state] / rows[last * stride + state] : 0;
  for (int64_t step = last; step >= 0; step--) {
    leave_if_stopped(arena, work_of_step(s));
    double *row = rows + step * stride, *backward = after == pair ? pair + stride : pair;
    const double *potentials = potentials_at(m, w, step), scale = ITEMS(w->scales, double)[step];
    real *of_step = state_flows + step % LANES * s->width;
    for (int64_t n = 0; n < m->other_count; n++) {
      double by_arc = others[n].weight * after[others[n].target];
      extra[others[n].source] += by_arc;
      if (m->has_steady_reads) other_flows[n] += row[others[n].source] * by_arc;
    }
    const int has_extra = m->other_count || step == last;
    const Live live = live_states(s, m, step);
    if (m->has_steady_reads)
      backward_step(m, live, after, extra, potentials, 1, scale, row, backward, of_step, (wide *)arc_flows);
    else if (has_extra || scale != 1)
      backward_step(m, live, after, extra, potentials, 1, scale, row, backward, of_step, NULL);
    else
      backward_step(m, live, after, extra, potentials, 0, 1, row, backward, of_step, NULL);
    if (has_extra) memset(extra, 0, (size_t)stride * sizeof(double));
    if (step % LANES == 0) sum_kinds(s, m, live, state_flows, step, kind_flows);
    after = backward;
  }
  real *arcs = arc_marginals(s);
  for (int64_t arc = s->arc_starts[0]; arc < s->arc_starts[s->running]; arc++) arcs[arc] = 0;
  for (int64_t n = 0; n < m->entry_count; n++) {
    const Arc *arc = ITEMS(m->entries, Arc) + n;
    arcs[arc->number] = (real)(ITEMS(w->entries, double)[n] * after[arc->target]);
  }
  if (!m->has_steady_reads) return;
  for (int64_t n = 0; n < m->other_count; n++) arcs[others[n].number] = (real)other_flows[n];
  for (const Arc *arc = ITEMS(m->diagonal, Arc), *end = arc + m->diagonal_count; arc < end; arc++)
    arcs[arc->number] = (real)arc_flows[diagonal_place(arc->source, diagonal_of(m, arc))];
}

/* Returns whether it has found the sample's value. Of the values, it sets only those that `close_scaled` does. */
static int forward_scaled(Sample *s, const Markov *m, Scaled *w, int is_saved, Arena *arena, Buffer *incoming) {
  int64_t power;
  if (!prepare_scaled(s, m, w, arena)) return 0;
  FORGET_UNDERFLOW();
  const double *row = run_forward(s, m, w, is_saved, 0, &power, arena);
  int is_lossy = w->is_lossy || HAS_UNDERFLOWED();
  double value = row ? close_scaled(s, w, row, power, arena, incoming) : INFINITY;
  if (value == INFINITY) return 0;
  if (is_saved) find_marginals(s, m, w, arena, incoming);
  if (!is_lossy) return 1;
  row = run_forward(s, m, w, 0, 1, &power, arena);
  return row && s->beta * (value - close_scaled(s, w, row, power, arena, incoming)) < CLOSE_BOUNDS;
}

INLINE void add_to_steady(const Sample *s, const int64_t *reads, int64_t terms, real amount, real *gradient) {
  for (int64_t n = 0; n < terms; n++)
    if (is_steady(s, reads[n])) gradient[index_of(s, reads[n], 0)] += amount;
}

/* Adds the saved marginals to the gradient. Of `m` it needs only the kinds. */
static void backward_scaled(const Sample *s, const Markov *m, real weight, real *gradient, Arena *arena) {
  const int64_t own = s->all->state_terms, band = 64; /* of steps, whose rows of the gradient stay in cache */
  for (int64_t first = 0; first < s->steps; first += band) {
    int64_t count = s->steps - first < band ? s->steps - first : band;
    leave_if_stopped(arena, count * m->kinds);
    for (int64_t kind = 0; kind < m->kinds; kind++)
      for (int64_t term = 0; term < emission_terms(s); term++) {
        const int64_t read = reads_of_kind(s, m, kind)[term];
        if (read < 0) continue;
        real *to = gradient + index_of(s, read, first);
        const real *marginals = kind_marginals(s) + kind * s->steps + first;
        const int64_t width = s->widths[TABLE_OF(read)];
        UNROLL for (int64_t n = !first && term >= own; n < count; n++) to[n * width] += weight * marginals[n];
      }
  }
  for (int64_t state = 1; state < s->running; state++)
    for (int64_t arc = s->arc_starts[state]; arc < s->arc_starts[state + 1]; arc++) {
      real amount = weight * arc_marginals(s)[arc];
      if (amount == 0) continue;
      if (s->all->sources[arc]) add_to_steady(s, reads_of_arc(s, arc), s->all->arc_terms, amount, gradient);
      else add_to_reads(s, reads_of_arc(s, arc), s->all->arc_terms, 0, amount, gradient);
      add_to_steady(s, reads_of_state(s, state), own, amount, gradient);
    }
}

#endif
