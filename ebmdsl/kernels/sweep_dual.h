/* Sequential tree-reweighted message passing (TRW-S), in Kolmogorov's form for factors of any arity.
 *
 * It moves energy between variables and factors without changing any configuration's total, so the sum of their
 * minima is a lower bound. A row of `duals` holds a factor's message to a variable while that is being visited, and
 * afterwards the variable's share for the factor, unless the factor has no variable left to visit. */
#ifndef EBM_SWEEP_DUAL_H
#define EBM_SWEEP_DUAL_H

#include "sweep_loopy.h"

/* Mirrors the result of `Sweeper.tighten`. */
typedef struct {
  double bound, rounding;
} Bound;

INLINE Bound dual_pass(Sweeper *s, int64_t sample, int is_backward) {
  int64_t first = s->graphs.starts[sample], count = s->graphs.starts[sample + 1] - first;
  double bound = s->floors[sample], magnitude = 0;
  Row belief;
  for (int64_t step = 0; step < count; step++) {
    if (should_stop(VISIT_WORK)) break;
    int64_t v = is_backward ? first + count - 1 - step : first + step;
    int32_t onward = 0, degree = s->edge_starts[v + 1] - s->edge_starts[v];
    belief = s->unary[v];
    EACH_EDGE(edge, v) {
      Row *row = &s->duals[edge->dual_row];
      int goes_on = is_backward ? edge->has_earlier : edge->has_later;
      onward += goes_on;
      if (is_backward ? edge->has_later : edge->has_earlier) {
        const Factor *factor = &s->factors[edge->factor];
        real shift = edge->other >= 0 ? pair_message(s, factor, edge->position, row, INF, row)
                                      : wide_message(s, factor, edge->position, row - edge->position, INF, row);
        if (is_backward && !goes_on)
          bound += shift, magnitude += fabs(shift) + fabs(factor->weight) * s->tables[factor->table].range;
      }
      add_row(&belief, row);
    }
    int32_t parts = onward > degree - onward ? onward : degree - onward;
    real share = parts ? (real)1 / parts : 0;
    if (is_backward && (onward < parts || !degree)) {
      real least = least_of_row(&belief);
      bound += (parts ? 1 - (double)onward / parts : 1) * least, magnitude += least;
    }
    EACH_EDGE(edge, v)
      if (is_backward ? edge->has_earlier : edge->has_later)
        take_out(&s->duals[edge->dual_row], &belief, share, &s->duals[edge->dual_row]);
  }
  return (Bound){bound, bound < INF ? 4 * EPSILON * magnitude : 0};
}

static Bound tighten(Sweeper *s, int64_t sample) {
  dual_pass(s, sample, 0);
  return dual_pass(s, sample, 1);
}

/* A wide factor's message to v, where the variables before v have their labels. */
static void decided_message(Sweeper *s, const Edge *edge, int64_t v, Row *out) {
  const Factor *factor = &s->factors[edge->factor];
  if (!s->duals) fill_cavities(s, factor);
  for (int p = 0; p < s->tables[factor->table].arity; p++) {
    int32_t other = scope_of(s, factor)[p];
    if (other < v) fill_row(&s->cavities[p], INF), s->cavities[p].at[s->labels[other]] = 0;
    else if (s->duals) s->cavities[p] = s->duals[edge->dual_row - edge->position + p];
  }
  wide_message(s, factor, edge->position, s->cavities, INF, out);
}

/* Where there is no possible label, one that breaks the fewest rules. */
#define PENALTY ((real)1e26)

/* Each variable in turn takes its best label, given the labels before it and the messages from after it. That
 * breaks ties consistently, as the best of each belief would not. */
static void decode(Sweeper *s, int64_t sample) {
  Row total, row;
  EACH_VARIABLE(v) {
    total = s->unary[v];
    EACH_EDGE(edge, v) {
      if (!edge->has_earlier)
        row = s->duals ? s->duals[edge->dual_row] : s->messages[s->factors[edge->factor].first_slot + edge->position];
      else if (edge->has_later) decided_message(s, edge, v, &row);
      else conditional_row(s, edge, s->counts[v], &row);
      EACH_VECTOR(n) total.vectors[n] += pick((mask)(row.vectors[n] < splat(INF)), row.vectors[n], splat(PENALTY));
    }
    s->labels[v] = best_of_row(&total);
  }
}

#endif
