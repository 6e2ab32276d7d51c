/* The traceback of bucket elimination: choosing a variable's best label, or a random one, given the labels of its
 * bucket's separator, which is the scope of its message.
 *
 * LAYERS is 1, or 2 to exclude the `avoided` labels. A message's layer 0 is then for the configurations of its subtree
 * that agree with those labels, and layer 1 for those that differ. `Forest` holds the buckets of all samples.
 *
 * Each of `lanes` neighbouring threads takes a range of the values. All 32 lanes of a warp call these together. */
#ifndef EBM_ELIMINATION_TRACEBACK_CUH
#define EBM_ELIMINATION_TRACEBACK_CUH

#include "../../../backends/random.h"
#include "elimination_tables.cuh"

#define NO_LABEL 0x7fffffff

/* One thread's part in choosing the label for bucket `number`: the values from `first` to `end`, or none if it is
 * idle. */
struct Choice {
  i64 number;
  const i32 *labels;
  int first, end, lanes;
  bool has_differed; /* with two layers: whether the traceback is in layer 1 */
};

/* The index in the bucket's message of the separator's labels. */
INLINE i64 separator_entry(const Forest &forest, const Bucket &bucket, const i32 *labels) {
  i64 entry = 0;
  for (const Axis *axis = forest.axes + bucket.first_axis; axis < forest.axes + bucket.axis_end; axis++)
    entry += labels[axis->variable] * axis->stride;
  return entry;
}

/* Calls `visit(value, energy)` for each of the thread's values in turn, with all the variable's mini-buckets added
 * up. */
template <class Visit> INLINE void visit_values(const Forest &forest, const Choice &choice, Visit visit) {
  for (int first = choice.first; first < choice.end; first += CHUNK) {
    real energies[CHUNK] = {};
    for (i64 mini_bucket = choice.number; mini_bucket >= 0;
         mini_bucket = forest.buckets[mini_bucket].next_mini_bucket) {
      i64 entry = separator_entry(forest, forest.buckets[mini_bucket], choice.labels);
      Sums sums = sums_at(forest, mini_bucket, entry, {first, 1, choice.end}, INF);
      EACH_VALUE(j) energies[j] += choice.has_differed ? sums.energies[LAYERS - 1][j] : sums.energies[0][j];
    }
    EACH_VALUE(j) visit(first + j, energies[j]);
  }
}

/* The first label of minimum energy. */
INLINE int best_label(const Forest &forest, const Choice &choice, real &minimum) {
  real lane_minimum = INF;
  int best = 0;
  visit_values(forest, choice, [&](int value, real energy) {
    if (energy < lane_minimum) lane_minimum = energy, best = value;
  });
  minimum = warp_min(lane_minimum, choice.lanes);
  return warp_min(lane_minimum == minimum ? best : NO_LABEL, choice.lanes);
}

/* Inverse transform sampling: the last possible label such that those before it have at most the probability
 * `quantile`. */
INLINE int random_label(const Forest &forest, const Choice &choice, real minimum, double quantile) {
  double lane_sum = 0;
  visit_values(forest, choice,
               [&](int, real energy) { lane_sum += relative_probability(energy, minimum, forest.beta); });
  double up_to_here = lane_sum;
  int lane = lane_number() & (choice.lanes - 1), chosen = 0;
  for (int step = 1; step < choice.lanes; step *= 2) {
    double earlier = __shfl_up_sync(FULL_MASK, up_to_here, step);
    if (lane >= step) up_to_here += earlier;
  }
  double before = __shfl_up_sync(FULL_MASK, up_to_here, 1);
  double left = quantile * __shfl_sync(FULL_MASK, up_to_here, lane_number() | (choice.lanes - 1)) - (lane ? before : 0);
  if (left >= 0)
    visit_values(forest, choice, [&](int value, real energy) {
      real share = relative_probability(energy, minimum, forest.beta);
      if (left >= 0 && share > 0) chosen = value, left -= share;
    });
  return -warp_min(-chosen, choice.lanes);
}

/* Below a bucket that has differed, marks the children that gain by differing. If none does, and the label does not
 * differ either, it marks the last of those that lose least. */
INLINE void mark_children(const Forest &forest, const Bucket &bucket, const i32 *labels, int label, i8 *has_differed) {
  i64 entry = separator_entry(forest, bucket, labels), cheapest = -1;
  real minimum = INF;
  for (i64 n = bucket.first_child; n < bucket.input_end; n++) {
    const Input &input = forest.inputs[n];
    const real *message = forest.messages + LAYERS * input.message_at + offset_in(forest, bucket, input, entry);
    real agrees = message[label * input.step];
    real loss = agrees < INF ? message[input.size + label * input.step] - agrees : -INF;
    if (loss < 0) has_differed[input.source] = 1;
    if (loss <= minimum) minimum = loss, cheapest = input.source;
  }
  if (cheapest >= 0 && !differs_from_avoided(forest, bucket, label)) has_differed[cheapest] = 1;
}

#endif
