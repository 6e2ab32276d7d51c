/* The Viterbi algorithm, one sequence in each SIMD lane; lanes.h has the layout. It rounds and breaks ties as
 * `log_forward` and `trace_back` do, so an answer does not depend on the other samples in the batch.
 *
 * A `vec` holds one label's number for LANES sequences. Each lane takes its samples end to end, so step t is the t-th
 * position of every lane. A `Cursor` has each lane's sample, and `restarts` is 1 where no transition leads in. */
#ifndef EBM_CHAIN_LANES_VITERBI_H
#define EBM_CHAIN_LANES_VITERBI_H

#include "lanes.h"

/* With more labels, `pruned_min_sum_product` on one sequence at a time is faster. */
#define HAS_VITERBI_LANES (EBM_WIDTH <= 48)

INLINE void min_sum_tile(vec *restrict out, const vec *in, const Row *table, int64_t labels, int64_t first, int size) {
  vec minimum[8];
  UNROLL for (int k = 0; k < size; k++) minimum[k] = splat(INF);
  for (int64_t j = 0; j < labels; j++)
    UNROLL for (int k = 0; k < size; k++) minimum[k] = vec_min(minimum[k], in[j] + table[j].at[first + k]);
  UNROLL for (int k = 0; k < size; k++) out[first + k] = minimum[k];
}

/* out[k] = the minimum over j of in[j] + table[j][k] */
INLINE void min_sum_lanes(vec *restrict out, const vec *in, const Row *table, int64_t labels) {
  int64_t first = 0;
  for (; first + 6 < labels; first += 8) min_sum_tile(out, in, table, labels, first, 8);
  for (; first < labels; first += 2) min_sum_tile(out, in, table, labels, first, 2);
}

/* `steps` is [steps, 1 + labels]: the cursor's `restarts`, and then the forward message. A sample with no finite path
 * gets the value NaN. */
static void viterbi_forward_lanes(const Chains *chains, const LanePlan *plan, Transition *transition, vec *steps,
                                  double *values) {
  const int64_t labels = chains->labels, end = chains->starts[chains->samples] * labels;
  vec energies[LANE_LABELS], arriving[LANE_LABELS] = {0};
  Cursor cursor = first_cursor(plan);
  for (int64_t t = 0; t < plan->steps && !should_stop(labels * labels * LANES); t++, steps += 1 + labels) {
    advance(&cursor, chains, plan, t);
    load_transposed(energies, chains->unary, cursor.offsets, labels, end);
    if (t && chains->link_count) min_sum_lanes(arriving, steps - labels, transition->energy, labels);
    const mask continues = (mask)((steps[0] = cursor.restarts) == splat(0));
    vec floor = splat(INF), shift = splat(INF), *leaving = steps + 1;
    for (int64_t k = 0; k < labels; k++) floor = vec_min(floor, energies[k]);
    for (int64_t k = 0; k < labels; k++)
      shift = vec_min(leaving[k] = (vec)(continues & (mask)arriving[k]) + (energies[k] - floor), shift);
    for (int64_t k = 0; k < labels; k++) leaving[k] -= shift;
    EACH_LANE_IN(n, equal_lanes(shift, splat(INF))) values[cursor.samples[n]] = NAN;
  }
}

/* There are no back pointers: each step finds the best predecessor again from its message. */
static void trace_back_lanes(const Chains *chains, const LanePlan *plan, Transition *transition, const vec *steps,
                             int32_t *paths) {
  const int64_t labels = chains->labels, no_column = labels * EBM_WIDTH;
  const Row *columns = chains->link_count ? transposed(transition, transition->energy, labels) : NULL;
  vec to_next[LANE_LABELS] = {0}; /* the transition energies into each lane's best label at the next step */
  for (int64_t t = plan->steps - 1; t >= 0 && !should_stop(labels * LANES); t--) {
    const vec *step = steps + t * (1 + labels);
    vec minimum = splat(INF), best = splat(0), label = splat(0);
    for (int64_t k = 0; k < labels; k++, label += 1) {
      const vec option = step[1 + k] + to_next[k];
      best = blend((mask)(option < minimum), label, best);
      minimum = vec_min(option, minimum);
    }
    int64_t offsets[LANES];
    EACH_LANE(n) {
      const int64_t at = plan->firsts[n] + t;
      if (at < plan->firsts[n + 1]) paths[at] = (int32_t)best[n];
      offsets[n] = step[0][n] ? no_column : (int64_t)best[n] * EBM_WIDTH;
    }
    if (columns) load_transposed(to_next, (const real *)columns, offsets, labels, no_column);
  }
}

/* Fills in `paths`, and sets `values` to 0 for the samples that have one. Returns 0 if there is no memory. */
static int viterbi_lanes(const Chains *chains, const LanePlan *plan, Transition *transition, int32_t *paths,
                         double *values) {
  vec *steps = allocate_lines(plan->steps * (1 + chains->labels) * sizeof(vec));
  if (!steps) return 0;
  if (chains->link_count) use_transition(transition, chains, 0);
  memset(values, 0, chains->samples * sizeof *values);
  viterbi_forward_lanes(chains, plan, transition, steps, values);
  trace_back_lanes(chains, plan, transition, steps, paths);
  free_lines(steps);
  return 1;
}

#endif
