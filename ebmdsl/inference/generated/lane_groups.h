/* Whether a recurrence puts a sample in each SIMD lane, and which samples then share vectors. */
#ifndef EBM_LANE_GROUPS_H
#define EBM_LANE_GROUPS_H

#include "../../backends/scratch.h"

#define USUAL_LANES 8 /* any other number only makes the grouping a little worse */
/* Samples share vectors unless the lanes would be busy less than this share of the time, or a group hold more states. */
#define LEAST_BUSY_SHARE 0.3
#define MOST_LANE_STATES (1 << 22)

/* A stable radix sort of some samples by their keys, which are not negative. */
static void sort_by(Scratch *scratch, int64_t *order, int64_t count, const int64_t *keys) {
  int64_t *copy = TAKE(scratch, int64_t, count), bits = 0;
  for (int64_t n = 0; n < count; n++) bits |= keys[n];
  for (int shift = 0; shift < 64 && bits >> shift; shift += 8) {
    int64_t next[257] = {0};
    for (int64_t n = 0; n < count; n++) copy[n] = order[n], next[1 + (keys[order[n]] >> shift & 255)]++;
    for (int digit = 1; digit < 256; digit++) next[digit] += next[digit - 1];
    for (int64_t n = 0; n < count; n++) order[next[keys[copy[n]] >> shift & 255]++] = copy[n];
  }
}

/* Sorts the samples into bands by the first of these lengths, and within a band by the others. */
static void sort_into_bands(Scratch *scratch, int64_t *order, int64_t count, const int64_t *const *axes, int64_t rank) {
  if (rank) sort_by(scratch, order, count, axes[0]);
  if (rank < 2) return;
  const int64_t band = USUAL_LANES * (count < USUAL_LANES ? 1 : (int64_t)sqrt((double)(count / USUAL_LANES)));
  int64_t *bands = TAKE(scratch, int64_t, count);
  for (int64_t n = 0; n < count; n++) bands[order[n]] = n / band;
  while (--rank) sort_by(scratch, order, count, axes[rank]);
  sort_by(scratch, order, count, bands);
}

/* Whether the samples are alike enough to share vectors. Either way it sorts `order` as they would have to be.
 * `axes` and `states` have a number for each sample. `row_axis` is `rank`, unless the pass holds only stripes along it. */
static int fill_lanes(Scratch *scratch, int64_t *order, int64_t count, const int64_t *const *axes, int64_t rank,
                      int64_t row_axis, const int64_t *states) {
  if (count <= USUAL_LANES * LEAST_BUSY_SHARE) return 0;
  const int64_t **ragged = TAKE(scratch, const int64_t *, rank);
  int64_t ragged_count = 0;
  for (int64_t axis = 0; axis < rank; axis++)
    if (memcmp(axes[axis], axes[axis] + 1, (count - 1) * sizeof(int64_t))) ragged[ragged_count++] = axes[axis];
  sort_into_bands(scratch, order, count, ragged, ragged_count);
  double used = 0, all_padded = 0;
  for (int64_t first = 0; first < count; first += USUAL_LANES) {
    const int64_t stop = first + USUAL_LANES < count ? first + USUAL_LANES : count;
    double padded = states[order[first]];
    for (const int64_t **lengths = ragged; lengths < ragged + ragged_count; lengths++) {
      int64_t longest = 1;
      for (int64_t n = first; n < stop; n++) longest = (*lengths)[order[n]] > longest ? (*lengths)[order[n]] : longest;
      if ((*lengths)[order[first]]) padded *= (double)longest / (*lengths)[order[first]];
    }
    const double saving = row_axis == rank ? 1 : fmax(sqrt((double)axes[row_axis][order[first]]) / 4, 1);
    if (padded > saving * MOST_LANE_STATES) return 0;
    for (int64_t n = first; n < stop; n++) used += states[order[n]];
    all_padded += padded;
  }
  return used >= LEAST_BUSY_SHARE * USUAL_LANES * all_padded;
}

/* For Python, with `axes` as [rank, count]. Sets `order`, and how many samples go together: 1 if they share no vectors. */
int ebm_group_lanes(int64_t count, int64_t rank, int64_t row_axis, const int64_t *axes, const int64_t *states,
                    int64_t *order, int64_t *together) {
  jmp_buf failure;
  Scratch scratch = {.failure = &failure};
  if (setjmp(failure)) return free_scratch(&scratch), EBM_NO_MEMORY;
  const int64_t **rows = TAKE(&scratch, const int64_t *, rank);
  for (int64_t axis = 0; axis < rank; axis++) rows[axis] = axes + axis * count;
  for (int64_t sample = 0; sample < count; sample++) order[sample] = sample;
  *together = fill_lanes(&scratch, order, count, rows, rank, row_axis, states) ? USUAL_LANES : 1;
  return free_scratch(&scratch), EBM_OK;
}

#endif
