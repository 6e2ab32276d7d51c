/* Scaled forward-backward (Rabiner 1989), for automata like a hidden Markov model's: each arc goes back one step, and
 * only the states' energies change from step to step.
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

#include "scaled_forward.h"

/* The two bounds agree if their logarithms differ by less than this. */
#define CLOSE_BOUNDS (sizeof(real) == 4 ? 1e-9 : 1e-14)

/* Turns a step's forward `row` into its marginals. A state's entry of `backward` is its marginal over the probability
 * of arriving there. `after` has those of the next step, and `extra` what the arcs off the diagonals bring from
 * them. */
INLINE void backward_step(const Markov *m, const double *after, const double *extra, const double *potentials,
                          double scale, double *row, double *backward, wide *arc_flows) {
  const int32_t *kinds = ITEMS(m->kind_of, int32_t);
  const wide *weights = ITEMS(m->out_of, wide);
  const double *targets[DIAGONALS];
  UNROLL for (int n = 0; n < DIAGONALS; n++) targets[n] = after + m->offsets[n];
  for (int64_t state = 0, stop = m->stride; state < stop; state += WIDES) {
    wide forward = load_wide(row + state), ahead = load_wide(extra + state);
    UNROLL for (int n = 0; n < DIAGONALS; n++) {
      wide by_arc = *weights++ * load_wide(targets[n] + state);
      if (arc_flows) *arc_flows++ += forward * by_arc;
      ahead += by_arc;
    }
    ahead = (wide)((wide_mask)ahead & (wide_mask)(forward > 0)); /* where nothing arrives, it may have overflowed */
    *(wide *)(row + state) = forward * ahead;
    *(wide *)(backward + state) = ahead * (gather_wide(potentials, kinds + state) * scale);
  }
}

/* Saving the forward rows would be slow, so the backward pass runs at once, while they are in cache. The storage of the
 * values then holds the marginal of each kind at each step, [kinds, steps], and after them that of each arc. */
INLINE real *kind_marginals(const Sample *s) { return s->values - s->width; }
INLINE real *arc_marginals(const Sample *s) { return s->values + s->steps * s->width - s->arc_starts[0]; }

/* Adds up the states' marginals by kind, for up to STEPS_AT_ONCE steps from `first` on. */
static void sum_kinds(const Sample *s, const Markov *m, const double *rows, int64_t first, wide *sums) {
  typedef real reals __attribute__((vector_size(STEPS_AT_ONCE * sizeof(real))));
  typedef double doubles __attribute__((vector_size(STEPS_AT_ONCE * sizeof(double)), aligned(sizeof(wide)), may_alias));
  int64_t stride = m->stride, count = s->steps - first;
  const int32_t *kinds = ITEMS(m->kind_of, int32_t);
  memset(sums, 0, (size_t)m->kinds * sizeof(doubles));
  for (int64_t state = 0, stop = s->running - 1; state < stop; state++)
    UNROLL for (int half = 0; half < 2; half++) {
      wide column = {0};
      UNROLL for (int lane = 0; lane < WIDES; lane++) column[lane] = rows[(half * WIDES + lane) * stride + state];
      sums[2 * kinds[state] + half] += column;
    }
  for (int64_t kind = 0; kind < m->kinds; kind++) {
    real *to = kind_marginals(s) + kind * s->steps + first;
    reals marginals = __builtin_convertvector(((doubles *)sums)[kind], reals);
    if (count >= STEPS_AT_ONCE) memcpy(to, &marginals, sizeof marginals);
    else memcpy(to, &marginals, (size_t)count * sizeof(real));
  }
}

/* The backward pass, from the forward rows in `w`. It fills `kind_marginals` and `arc_marginals`. */
static void find_marginals(const Sample *s, const Markov *m, Scaled *w, Arena *arena, Buffer *incoming) {
  int64_t stride = m->stride, last = s->steps - 1;
  double *rows = ITEMS(w->rows, double) + stride, *extra = ITEMS(w->extra, double);
  double *pair = RESERVE(arena, &w->backward, double, 4 * stride) + stride, *after = pair;
  wide *kind_flows = RESERVE(arena, &w->kind_flows, wide, 2 * m->kinds);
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
    const double *potentials = ITEMS(w->potentials, double) + step * m->kind_stride,
        scale = ITEMS(w->scales, double)[step];
    for (int64_t n = 0; n < m->other_count; n++) {
      double by_arc = others[n].weight * after[others[n].target];
      extra[others[n].source] += by_arc;
      if (m->has_steady_reads) other_flows[n] += row[others[n].source] * by_arc;
    }
    if (m->has_steady_reads) backward_step(m, after, extra, potentials, scale, row, backward, (wide *)arc_flows);
    else backward_step(m, after, extra, potentials, scale, row, backward, NULL);
    if (m->other_count || step == last) memset(extra, 0, (size_t)stride * sizeof(double));
    if (step % STEPS_AT_ONCE == 0) sum_kinds(s, m, row, step, kind_flows);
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
  feclearexcept(FE_UNDERFLOW);
  const double *row = run_forward(s, m, w, is_saved, 0, &power, arena);
  int is_lossy = w->is_lossy || fetestexcept(FE_UNDERFLOW);
  double value = row ? close_scaled(s, w, row, power, arena, incoming) : INFINITY;
  if (value == INFINITY) return 0;
  if (is_saved) find_marginals(s, m, w, arena, incoming);
  if (!is_lossy) return 1;
  row = run_forward(s, m, w, 0, 1, &power, arena);
  return row && s->beta * (value - close_scaled(s, w, row, power, arena, incoming)) < CLOSE_BOUNDS;
}

/* Adds the saved marginals to the gradient. Of `m` it needs only the kinds. */
static void backward_scaled(const Sample *s, const Markov *m, real weight, real *gradient, Arena *arena) {
  const int64_t terms = s->all->state_terms, band = 64; /* of steps, whose rows of the gradient stay in cache */
  for (int64_t first = 0; first < s->steps; first += band) {
    int64_t count = s->steps - first < band ? s->steps - first : band;
    leave_if_stopped(arena, count * m->kinds);
    for (int64_t kind = 0; kind < m->kinds; kind++)
      for (const int64_t *read = reads_of_kind(s, m, kind), *stop = read + terms; read < stop; read++) {
        if (!moves(s, *read)) continue;
        real *to = gradient + index_of(s, *read, first);
        const real *marginals = kind_marginals(s) + kind * s->steps + first;
        for (int64_t n = 0, width = s->widths[TABLE_OF(*read)]; n < count; n++) to[n * width] += weight * marginals[n];
      }
  }
  for (int64_t state = 1; state < s->running; state++)
    for (int64_t arc = s->arc_starts[state]; arc < s->arc_starts[state + 1]; arc++) {
      real amount = weight * arc_marginals(s)[arc];
      if (amount == 0) continue;
      add_to_reads(s, reads_of_arc(s, arc), s->all->arc_terms, 0, amount, gradient);
      for (const int64_t *read = reads_of_state(s, state), *stop = read + terms; read < stop; read++)
        if (*read >= 0 && !moves(s, *read)) gradient[index_of(s, *read, 0)] += amount;
    }
}

#endif
