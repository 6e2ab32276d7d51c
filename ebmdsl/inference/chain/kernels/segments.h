/* Cutting a few long chains into segments, so that forward-backward can run one segment in each SIMD lane.
 *
 * A segment needs the forward message at its start and the backward message at its end. Most chains forget: the product
 * of enough steps' matrices has rank one, to rounding, and then a message no longer depends on what lies beyond those
 * steps. So each cut multiplies its neighbouring steps until all rows of the product agree. That proves the message,
 * and a batch for which it takes too long is not cut.
 *
 * Messages are probabilities, and a potential is exp(-beta energy), shifted so that the largest is 1. A `Row` has a
 * number for each label, and a `vec` one for each lane. A `Transition` caches the transition table. */
#ifndef EBM_CHAIN_SEGMENTS_H
#define EBM_CHAIN_SEGMENTS_H

#include "lanes.h"
#include "scaled.h"

/* With more labels a single sequence fills the vectors well enough. */
#define MAX_SEGMENT_LABELS 16
#define MIN_SEGMENT_STEPS 128
#define ROUNDING (8 * (EBM_DOUBLE ? DBL_EPSILON : FLT_EPSILON))

/* The lanes of forward-backward, and for each the messages at its ends: all 0 at the end of a whole sample. */
typedef struct {
  LanePlan lanes;
  int is_cut;
  vec entering[MAX_SEGMENT_LABELS]; /* the forward message at the position before its first; it adds up to 1 */
  vec exiting[MAX_SEGMENT_LABELS];  /* the backward message at its last position, up to a factor */
} Segments;

/* Whether each column has equal entries, to rounding, or only ones so small that they count as underflow. */
static int rows_agree(const Row *rows, int64_t labels) {
  unsigned apart = 0;
  EACH_VECTOR(v) {
    vec least = splat(1), greatest = splat(0);
    for (int64_t i = 0; i < labels; i++)
      least = vec_min(least, rows[i].vectors[v]), greatest = vec_max(greatest, rows[i].vectors[v]);
    apart |= lanes_where(greatest > least * (1 + (real)ROUNDING) + MIN_SAFE * MIN_SAFE);
  }
  return !apart;
}

/* Finds the message at the position `near`, from the steps on one side of it: the forward message for the `direction`
 * -1, and the backward one for 1. Returns 0 if that takes more than `budget` steps, or may underflow.
 *
 * Row i of the product is the message if the label beyond the steps so far is i. Rows are normalised, and `scales` has
 * their sums. */
static int settle(Row *message, const Chains *chains, int64_t sample, int64_t near, int direction, int64_t budget,
                  Transition *transition, real beta) {
  const int64_t labels = chains->labels;
  const Row *table = direction < 0 ? transition->potentials : transposed(transition, transition->potentials, labels);
  Row *rows = transition->scratch, *next = rows + MAX_SEGMENT_LABELS, scales, weights, mixture;
  memset(rows, 0, labels * sizeof(Row));
  for (int64_t i = 0; i < labels; i++) rows[i].at[i] = 1;
  fill_row(&scales, 1);
  for (int64_t at = near; budget--; at += direction) {
    load_unary(&weights, chains, at);
    const real minimum = row_min(&weights);
    EACH_VECTOR(v) weights.vectors[v] = scales.vectors[v] * exp_or_zero((minimum - weights.vectors[v]) * beta);
    if (direction > 0 && at == near) weights = scales; /* a backward message lacks its own position's potentials */
    const int64_t link = direction < 0 ? at : at + 1;  /* the position that the next transition leads into */
    const int is_linked = link > chains->starts[sample] && link < chains->starts[sample + 1] &&
                          chains->link_at[link] != NO_TRANSITION;
    real largest = 0;
    for (int64_t i = 0; i < labels; i++) {
      EACH_VECTOR(v) mixture.vectors[v] = weights.vectors[v] * (is_linked ? table[i].vectors[v] : splat(1));
      sum_product(&next[i], &mixture, rows, labels);
      const real sum = scales.at[i] = row_sum(&next[i]);
      if (!(sum >= MIN_SAFE)) return 0;
      EACH_VECTOR(v) next[i].vectors[v] /= sum;
      if (sum > largest) largest = sum;
    }
    for (int64_t i = 0; i < labels; i++) scales.at[i] /= largest;
    Row *earlier = rows;
    rows = next, next = earlier;
    if (!is_linked || rows_agree(rows, labels)) return *message = rows[0], 1;
  }
  return 0;
}

/* The steps of each lane if the batch is cut into equal segments, or 0 if it must not be. */
INLINE int64_t segment_steps(const Chains *chains) {
  const int64_t steps = (chains->starts[chains->samples] + LANES - 1) / LANES;
  const int is_narrow = EBM_WIDTH <= MAX_SEGMENT_LABELS;
  return is_narrow && suits_lanes(chains) && chains->link_count && steps >= MIN_SEGMENT_STEPS ? steps : 0;
}

/* Gives all lanes but the last the same number of positions. Returns 0 if some message at a cut is not found. */
static int cut_into_segments(const Chains *chains, Segments *segments, Transition *transition, real beta) {
  const int64_t *starts = chains->starts, labels = chains->labels, steps = segment_steps(chains);
  if (!steps) return 0;
  *segments = (Segments){.lanes.steps = steps, .is_cut = 1};
  LanePlan *plan = &segments->lanes;
  plan->firsts[LANES] = starts[chains->samples], plan->samples[LANES] = chains->samples;
  use_potentials(transition, chains, 0, beta);
  for (int64_t n = 1, sample = 0; n < LANES; n++) {
    const int64_t at = plan->firsts[n] = n * steps, budget = steps / labels / 2;
    while (at >= starts[sample + 1]) sample++;
    plan->samples[n] = sample;
    if (at == starts[sample] || chains->link_at[at] == NO_TRANSITION) continue;
    Row forward, backward;
    if (should_stop(budget * labels * labels * EBM_WIDTH) ||
        !settle(&forward, chains, sample, at - 1, -1, budget, transition, beta) ||
        !settle(&backward, chains, sample, at - 1, 1, budget, transition, beta))
      return 0;
    for (int64_t k = 0; k < labels; k++) {
      if (backward.at[k] < MIN_SAFE) return 0;
      segments->entering[k][n] = forward.at[k], segments->exiting[k][n - 1] = backward.at[k];
    }
  }
  return 1;
}

/* Plans the lanes: whole samples if those keep them busy, or else segments. Returns whether it found a plan. */
static int plan_segments(const Chains *chains, Segments *segments, Transition *transition, real beta) {
  segments->is_cut = 0;
  return assign_lanes(chains, &segments->lanes) || cut_into_segments(chains, segments, transition, beta);
}

#endif
