/* Sequential tree-reweighted message passing (TRW-S), in Kolmogorov's form for factors of any arity.
 *
 * It moves energy between variables and factors without changing any configuration's total, so the sum of their
 * minima is a lower bound. A pair has one row of `duals`, for its message to the variable that is visited next. A wider
 * factor has a row for each variable: its message while that is being visited, and afterwards the variable's share for
 * the factor, unless the factor has no variable left to visit. */
#ifndef EBM_SWEEP_DUAL_H
#define EBM_SWEEP_DUAL_H

#include "sweep_loopy.h"

/* Mirrors the result of `Sweeper.tighten`. */
typedef struct {
  double bound, rounding;
} Bound;

/* What a factor adds to the bound, once the backward pass has reached its last variable. */
INLINE void add_least(Tally *tally, const Sweeper *s, const Factor *factor, real least) {
  tally->sum += least, tally->magnitude += fabs(least) + fabs(factor->weight) * s->tables[factor->table].range;
}

static Tally visit_to_tighten(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  (void)settings;
  Tally tally = {0};
  EACH_VISITED(v) {
    int32_t onward = 0, degree = s->edge_starts[v + 1] - s->edge_starts[v];
    Row belief, cavity;
    copy_row(&belief, &s->unary[v]);
    EACH_EDGE(edge, v) {
      Row *row = &s->duals[edge->dual_row];
      onward += follows_another(edge, -step);
      if (edge->other < 0 && follows_another(edge, step)) {
        const Factor *factor = &s->factors[edge->factor];
        real least = wide_message(s, factor, edge->position, row - edge->position, INF, row);
        if (step == BACKWARD && !edge->has_earlier) add_least(&tally, s, factor, least);
      }
      add_row(&belief, row);
    }
    int32_t parts = onward > degree - onward ? onward : degree - onward;
    real share = parts ? (real)1 / parts : 0;
    if (step == BACKWARD && (onward < parts || !degree)) {
      real least = least_of_row(&belief);
      tally.sum += (parts ? 1 - (double)onward / parts : 1) * least, tally.magnitude += least;
    }
    EACH_EDGE(edge, v) {
      if (!follows_another(edge, -step)) continue;
      Row *row = &s->duals[edge->dual_row];
      take_out(&cavity, &belief, share, row);
      if (edge->other >= 0) {
        const Factor *factor = &s->factors[edge->factor];
        real least = pair_message(s, factor, 1 - edge->position, &cavity, INF, &cavity);
        if (step == BACKWARD) add_least(&tally, s, factor, least);
      }
      copy_row(row, &cavity);
    }
  }
  return tally;
}

static Bound tighten(Sweeper *s, int64_t sample) {
  Visit *visit = s->smooth.band ? visit_to_tighten_smooth : visit_to_tighten;
  sweep_in_waves(s, sample, visit, NULL, FORWARD, s->smooth.band);
  Tally tally = sweep_in_waves(s, sample, visit, NULL, BACKWARD, s->smooth.band);
  if (s->smooth.band) add_tally(&tally, s->smooth.bases[sample]);
  double bound = s->floors[sample] + tally.sum;
  return (Bound){bound, bound < INF ? 4 * EPSILON * tally.magnitude : 0};
}

/* A wide factor's message to v, where the variables before v have their labels. */
static void decided_message(Sweeper *s, const Edge *edge, int64_t v, Row *out) {
  const Factor *factor = &s->factors[edge->factor];
  if (!s->duals) fill_cavities(s, factor);
  for (int p = 0; p < s->tables[factor->table].arity; p++) {
    int32_t other = scope_of(s, factor)[p];
    if (other < v) fill_row(&s->scratch.cavities[p], INF), s->scratch.cavities[p].at[s->labels[other]] = 0;
    else if (s->duals) s->scratch.cavities[p] = s->duals[edge->dual_row - edge->position + p];
  }
  wide_message(s, factor, edge->position, s->scratch.cavities, INF, out);
}

/* Where there is no possible label, one that breaks the fewest rules. */
#define PENALTY ((real)1e26)

/* Each variable in turn takes its best label, given the labels before it and the messages from after it. That
 * breaks ties consistently, as the best of each belief would not. */
static Tally visit_to_decode(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  (void)settings;
  EACH_VISITED(v) {
    Row total, row, wide;
    copy_row(&total, &s->unary[v]);
    EACH_EDGE(edge, v) {
      if (!edge->has_earlier && s->duals) copy_row(&row, &s->duals[edge->dual_row]);
      else if (!edge->has_earlier) copy_row(&row, &s->messages[s->factors[edge->factor].first_slot + edge->position]);
      else if (edge->has_later) decided_message(s, edge, v, &wide), copy_row(&row, &wide);
      else conditional_row(s, edge, s->counts[v], &row);
      EACH_VECTOR(n) total.vectors[n] += pick((mask)(row.vectors[n] < splat(INF)), row.vectors[n], splat(PENALTY));
    }
    s->labels[v] = best_of_row(&total);
  }
  return (Tally){0};
}

static void decode(Sweeper *s, int64_t sample) {
  sweep_in_waves(s, sample, s->smooth.band ? visit_to_decode_smooth : visit_to_decode, NULL, FORWARD, s->smooth.band);
}

#endif
