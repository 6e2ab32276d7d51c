/* Choosing a variable's label, given those of its separator: the best one, or a random one.
 * Each of `lanes` neighbouring threads takes a run of the values. All 32 lanes of a warp call these together. */
#ifndef EBM_ELIMINATION_WALKS_CUH
#define EBM_ELIMINATION_WALKS_CUH

#include "../../../backends/random.h"
#include "elimination_tables.cuh"

#define NO_LABEL 0x7fffffff

/* One thread's part in a choice. It has no values if it is idle. */
struct Choice {
  i64 number;
  const i32 *labels;
  int first, end, lanes;
  bool has_differed; /* in pairs: the layer of the message that the walk has come to */
};

INLINE i64 separator_entry(const Forest &forest, const Bucket &bucket, const i32 *labels) {
  i64 entry = 0;
  for (const Axis *axis = forest.axes + bucket.first_axis; axis < forest.axes + bucket.axis_end; axis++)
    entry += labels[axis->variable] * axis->stride;
  return entry;
}

/* Calls `visit(value, energy)` for each of the thread's values in turn, with all pieces of the variable added up. */
template <class Visit> INLINE void visit_values(const Forest &forest, const Choice &choice, Visit visit) {
  for (int first = choice.first; first < choice.end; first += CHUNK) {
    real energies[CHUNK] = {};
    for (i64 piece = choice.number; piece >= 0; piece = forest.buckets[piece].next_piece) {
      i64 entry = separator_entry(forest, forest.buckets[piece], choice.labels);
      Sums sums = sums_at(forest, piece, entry, {first, 1, choice.end}, INF);
      EACH_VALUE(j) energies[j] += choice.has_differed ? sums.energies[LAYERS - 1][j] : sums.energies[0][j];
    }
    EACH_VALUE(j) visit(first + j, energies[j]);
  }
}

/* The first label of least energy. */
INLINE int best_label(const Forest &forest, const Choice &choice, real &least) {
  real own = INF;
  int best = 0;
  visit_values(forest, choice, [&](int value, real energy) {
    if (energy < own) own = energy, best = value;
  });
  least = warp_min(own, choice.lanes);
  return warp_min(own == least ? best : NO_LABEL, choice.lanes);
}

/* The last possible label such that those before it have at most the probability `chance`. */
INLINE int random_label(const Forest &forest, const Choice &choice, real least, double chance) {
  double own = 0;
  visit_values(forest, choice, [&](int, real energy) { own += share_of(energy, least, forest.beta); });
  double up_to_here = own;
  int lane = lane_number() & (choice.lanes - 1), chosen = 0;
  for (int step = 1; step < choice.lanes; step *= 2) {
    double earlier = __shfl_up_sync(WHOLE_WARP, up_to_here, step);
    if (lane >= step) up_to_here += earlier;
  }
  double before = __shfl_up_sync(WHOLE_WARP, up_to_here, 1);
  double left = chance * __shfl_sync(WHOLE_WARP, up_to_here, lane_number() | (choice.lanes - 1)) - (lane ? before : 0);
  if (left >= 0)
    visit_values(forest, choice, [&](int value, real energy) {
      real share = share_of(energy, least, forest.beta);
      if (left >= 0 && share > 0) chosen = value, left -= share;
    });
  return -warp_min(-chosen, choice.lanes);
}

/* Below a bucket that has differed, marks the children that gain by differing. If none does, and the label does not
 * differ either, it marks the last of those that lose least. */
INLINE void mark_children(const Forest &forest, const Bucket &bucket, const i32 *labels, int label, i8 *has_differed) {
  i64 entry = separator_entry(forest, bucket, labels), cheapest = -1;
  real least = INF;
  for (i64 n = bucket.first_child; n < bucket.input_end; n++) {
    const Input &input = forest.inputs[n];
    const real *message = forest.messages + LAYERS * input.message_at + offset_in(forest, bucket, input, entry);
    real agrees = message[label * input.step];
    real loss = agrees < INF ? message[input.size + label * input.step] - agrees : -INF;
    if (loss < 0) has_differed[input.source] = 1;
    if (loss <= least) least = loss, cheapest = input.source;
  }
  if (cheapest >= 0 && !differs_from_avoided(forest, bucket, label)) has_differed[cheapest] = 1;
}

#endif
