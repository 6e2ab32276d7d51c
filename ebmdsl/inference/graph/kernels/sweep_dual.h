/* Sequential tree-reweighted message passing (TRW-S, Kolmogorov 2006), for factors of any arity, and decoding labels
 * from messages.
 *
 * It reparametrises: energy moves between variables and factors, and no configuration's energy changes. So the sum of
 * their minima is a lower bound. A pairwise factor has one row of `duals`, for its message to the variable that is
 * visited next. A higher-order factor has a row for each variable. That holds the factor's message while the variable
 * is being visited, and afterwards the variable's message to the factor, unless the factor has no variable left to
 * visit.
 *
 * A `Row` has an energy for each label, and a cavity is a variable's message to a factor. `step` is FORWARD (1) or
 * BACKWARD (-1). `smooth.band` is not 0 if the quicker loops of sweep_smooth.h apply. `floors` has each sample's sum of
 * the minima that were subtracted from its unary energies. */
#ifndef EBM_SWEEP_DUAL_H
#define EBM_SWEEP_DUAL_H

#include "sweep_loopy.h"

/* A lower bound, and how far rounding may have moved it. Mirrors the result of `Sweeper.tighten`. */
typedef struct {
  double bound, rounding;
} Bound;

/* What a factor adds to the bound, once the backward pass has reached its last variable. */
INLINE void add_to_bound(Totals *totals, const Sweeper *s, const Factor *factor, real minimum) {
  totals->sum += minimum, totals->magnitude += fabs(minimum) + fabs(factor->weight) * s->tables[factor->table].range;
}

/* Raises `bounds`, which are laid out like the unary energies, to `base` plus each value's regret. */
typedef struct {
  double base, *bounds;
} ValueBounds;

/* No step lowers the sum of the minima. So a value whose belief lies some way above the least, by its regret, occurs
 * only in configurations that lie as far above the bound of any earlier iteration. */
static NOINLINE void bound_values(const Sweeper *s, int64_t v, Row belief, const ValueBounds *record) {
  double *bounds = record->bounds + s->graphs.value_starts[s->original[v]], least = row_min(&belief);
  for (int32_t k = 0; k < s->counts[v]; k++)
    bounds[k] = belief.at[k] < INF ? fmax(bounds[k], record->base + (belief.at[k] - least) * (1 - 64 * EPSILON)) : INF;
}

/* `settings` is NULL, or `ValueBounds`. */
static Totals visit_to_tighten(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  Totals totals = {0};
  EACH_VISITED(v) {
    int32_t onward = 0, degree = s->edge_starts[v + 1] - s->edge_starts[v];
    Row belief, cavity;
    copy_row(&belief, &s->unary[v]);
    EACH_EDGE(edge, v) {
      Row *row = &s->duals[edge->dual_row];
      onward += follows_another(edge, -step);
      if (edge->other < 0 && follows_another(edge, step)) {
        const Factor *factor = &s->factors[edge->factor];
        real minimum = higher_order_message(s, factor, edge->position, row - edge->position, INF, row);
        if (step == BACKWARD && !edge->has_earlier) add_to_bound(&totals, s, factor, minimum);
      }
      add_row(&belief, row);
    }
    if (settings) bound_values(s, v, belief, settings);
    /* The belief is shared equally among the chains through v, of which `onward` go on to variables still to visit. */
    int32_t chains = onward > degree - onward ? onward : degree - onward;
    real share = chains ? (real)1 / chains : 0;
    if (step == BACKWARD && (onward < chains || !degree)) {
      real minimum = row_min(&belief);
      totals.sum += (chains ? 1 - (double)onward / chains : 1) * minimum, totals.magnitude += minimum;
    }
    EACH_EDGE(edge, v) {
      if (!follows_another(edge, -step)) continue;
      Row *row = &s->duals[edge->dual_row];
      make_cavity(&cavity, &belief, share, row);
      if (edge->other >= 0) {
        const Factor *factor = &s->factors[edge->factor];
        real minimum = pair_message(s, factor, 1 - edge->position, &cavity, INF, &cavity);
        if (step == BACKWARD) add_to_bound(&totals, s, factor, minimum);
      }
      copy_row(row, &cavity);
    }
  }
  return totals;
}

/* One forward and one backward sweep. Only the general loops can `record`. */
static Bound tighten(Sweeper *s, int64_t sample, int is_smooth, const ValueBounds *record) {
  Visit *visit = is_smooth ? visit_to_tighten_smooth : visit_to_tighten;
  sweep_in_waves(s, sample, visit, record, FORWARD, is_smooth);
  Totals totals = sweep_in_waves(s, sample, visit, record, BACKWARD, is_smooth);
  if (is_smooth) add_totals(&totals, s->smooth.bases[sample]);
  double bound = s->floors[sample] + totals.sum;
  return (Bound){bound, bound < INF ? 4 * EPSILON * totals.magnitude : 0};
}

/* A higher-order factor's message to v, given the labels of the variables before v. */
static void decided_message(Sweeper *s, const Edge *edge, int64_t v, Row *out) {
  const Factor *factor = &s->factors[edge->factor];
  if (!s->duals) fill_cavities(s, factor);
  for (int p = 0; p < s->tables[factor->table].arity; p++) {
    int32_t other = scope_of(s, factor)[p];
    if (other < v) fill_row(&s->scratch.cavities[p], INF), s->scratch.cavities[p].at[s->labels[other]] = 0;
    else if (s->duals) s->scratch.cavities[p] = s->duals[edge->dual_row - edge->position + p];
  }
  higher_order_message(s, factor, edge->position, s->scratch.cavities, INF, out);
}

/* Stands in for inf, so that a variable with no possible label takes one that breaks the fewest constraints. */
#define PENALTY ((real)1e26)

/* Each variable in turn takes its best label, given the labels before it and the messages from after it. That
 * breaks ties consistently, as the best of each belief would not. */
static Totals visit_to_decode(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  (void)settings;
  EACH_VISITED(v) {
    Row energies, row, higher_order;
    copy_row(&energies, &s->unary[v]);
    EACH_EDGE(edge, v) {
      if (!edge->has_earlier && s->duals) copy_row(&row, &s->duals[edge->dual_row]);
      else if (!edge->has_earlier) copy_row(&row, &s->messages[s->factors[edge->factor].first_slot + edge->position]);
      else if (edge->has_later) decided_message(s, edge, v, &higher_order), copy_row(&row, &higher_order);
      else conditional_row(s, edge, s->counts[v], &row);
      EACH_VECTOR(n) energies.vectors[n] += blend((mask)(row.vectors[n] < splat(INF)), row.vectors[n], splat(PENALTY));
    }
    s->labels[v] = row_argmin(&energies);
  }
  return (Totals){0};
}

static void decode(Sweeper *s, int64_t sample) {
  sweep_in_waves(s, sample, visit_to_decode, NULL, FORWARD, s->smooth.band);
}

#endif
