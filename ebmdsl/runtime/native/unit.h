/* What a generated unit starts with: the loops' operations, the driver's contract, and the bookkeeping of ragged axes.
 *
 * A ragged axis joins segments of rows end to end, and `counts` has the number of rows in each; see backends/ops.py. A
 * function that lists rows returns NULL if they would be too many. */
#ifndef EBM_UNIT_H
#define EBM_UNIT_H

#include "../../backends/convolution/window.h"
#include "../../backends/loops.h"
#include "function.h"

/* A group's loops are short, and the driver looks for Ctrl-C between groups. */
#undef START_POLLING
#undef POLL
#define START_POLLING() (void)0
#define POLL(turns) (void)0

#define NEW(type, count) ((type *)frame->driver->allocate(frame, (count) * (i64)sizeof(type)))
#define NEW_ZEROS(type, count) ((type *)memset(NEW(type, count), 0, (count) * sizeof(type)))

/* Calls one of the frame's `layers`, whose parameters have these types. */
#define CALL_LAYER(number, types, ...) \
  if (((int(*) types)(uintptr_t)frame->layers[number])(__VA_ARGS__)) frame->driver->fail(frame)

/* The first row of each segment, and then the number of rows. */
INLINE const i64 *segment_starts(Frame *frame, const i64 *counts, i64 segments) {
  i64 *starts = NEW(i64, segments + 1);
  starts[0] = 0;
  for (i64 n = 0; n < segments; n++) {
    if (counts[n] > MOST_ENTRIES - starts[n]) return NULL;
    starts[n + 1] = starts[n] + counts[n];
  }
  return starts;
}

/* The extent of a loop: an array with one for each sample, or NULL and the same for all. */
typedef struct {
  const i64 *each;
  i64 all;
} Extent;

/* The same for the samples, where each has nested loops with these extents. */
INLINE const i64 *row_starts(Frame *frame, int depth, const Extent *extents) {
  i64 *starts = NEW(i64, frame->count + 1);
  starts[0] = 0;
  for (i64 sample = 0; sample < frame->count; sample++) {
    i64 rows = 1;
    for (int n = 0; n < depth; n++) {
      const i64 extent = extents[n].each ? extents[n].each[sample] : extents[n].all;
      if (extent > MOST_ENTRIES || (rows *= extent) > MOST_ENTRIES - starts[sample]) return NULL;
    }
    starts[sample + 1] = starts[sample] + rows;
  }
  return starts;
}

/* Each row's segment, or with `are_ordinals` its place in that. `length` takes the number of rows. */
INLINE const i64 *list_rows(Frame *frame, const i64 *counts, i64 segments, int are_ordinals, i64 *length) {
  const i64 *starts = segment_starts(frame, counts, segments);
  if (!starts) return NULL;
  i64 *rows = NEW(i64, *length = starts[segments]);
  for (i64 n = 0; n < segments; n++)
    for (i64 place = 0; place < counts[n]; place++) rows[starts[n] + place] = are_ordinals ? place : n;
  return rows;
}

/* The rows at which a condition holds. `length` takes their number. */
INLINE const i64 *rows_where(Frame *frame, const unsigned char *holds, i64 count, i64 *length) {
  i64 *rows = NEW(i64, count + 1), found = 0;
  for (i64 row = 0; row < count; row++) rows[found] = row, found += holds[row] != 0;
  *length = found;
  return rows;
}

INLINE i64 longest(const i64 *counts, i64 segments) {
  i64 most = 0;
  for (i64 n = 0; n < segments; n++) most = int_maximum(most, counts[n]);
  return most;
}

INLINE const i64 *longest_by_segment(Frame *frame, const i64 *counts, const i64 *ids, i64 segments, i64 rows) {
  i64 *most = NEW_ZEROS(i64, segments);
  for (i64 row = 0; row < rows; row++) most[ids[row]] = int_maximum(most[ids[row]], counts[row]);
  return most;
}

/* For each row of `width` numbers, the sum of the earlier or the later rows of its segment. It adds up as `Total`. */
#define DEFINE_SCAN(type, Total)                                                                                  \
  INLINE void scan_##type(const type *values, const i64 *counts, i64 segments, i64 width, int is_suffix, type *sums) { \
    for (i64 n = 0, first = 0; n < segments; first += counts[n++])                                                \
      for (i64 column = 0; column < width; column++) {                                                            \
        Total total = 0;                                                                                          \
        for (i64 turn = 0; turn < counts[n]; turn++) {                                                            \
          const i64 at = (first + (is_suffix ? counts[n] - 1 - turn : turn)) * width + column;                    \
          sums[at] = (type)total, total += values[at];                                                            \
        }                                                                                                         \
      }                                                                                                           \
  }
DEFINE_SCAN(real, double)
DEFINE_SCAN(i64, u64)

/* Copies between the model's dtype and the unit's, for a formula. */

INLINE const real *widened(Frame *frame, const model_real *values, i64 count) {
  real *copy = NEW(real, count);
  for (i64 n = 0; n < count; n++) copy[n] = values[n];
  return copy;
}

INLINE const model_real *narrowed(Frame *frame, const real *values, i64 count) {
  model_real *copy = NEW(model_real, count);
  for (i64 n = 0; n < count; n++) copy[n] = (model_real)values[n];
  return copy;
}

#endif
