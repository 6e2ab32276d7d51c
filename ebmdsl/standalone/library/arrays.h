/* What a generated function calls between its loop nests: ragged axes, checks, sparse products and convolution.
 *
 * A ragged axis joins segments of rows end to end, and `counts` has the number of rows in each; see backends/ops.py.
 * A function that makes an array returns NULL after an error. */
#ifndef EBM_STANDALONE_ARRAYS_H
#define EBM_STANDALONE_ARRAYS_H

#include "call.h"

static inline const i64 *boxed(Call *call, i64 number) {
  i64 *box = NEW(i64, 1);
  return box ? (*box = number, box) : NULL;
}

static inline const i64 *refuse_rows(Call *call) {
  return fail(call, MEMORY_IS_SHORT, "a loop of the model would have too many turns"), NULL;
}

/* The first row of each segment, and then the number of rows. */
static inline const i64 *firsts_of(Call *call, const i64 *counts, i64 segments) {
  i64 *firsts = NEW_ZEROS(i64, segments + 1);
  for (i64 n = 0; firsts && n < segments; n++) {
    if (!is_within(counts[n], LONGEST_AXIS - firsts[n])) return refuse_rows(call);
    firsts[n + 1] = firsts[n] + counts[n];
  }
  return firsts;
}

/* The same for the one sample, which has nested loops with these extents. */
static inline const i64 *rows_of_loops(Call *call, int depth, const i64 *extents) {
  i64 rows = 1;
  for (int n = 0; n < depth; n++)
    if (!is_within(extents[n], LONGEST_AXIS) || (rows *= extents[n]) >= LONGEST_AXIS) return refuse_rows(call);
  return firsts_of(call, &rows, 1);
}

/* Each row's segment, or with `are_ordinals` its place in that. `length` takes the number of rows. */
static inline const i64 *rows_of_segments(Call *call, const i64 *counts, i64 segments, int are_ordinals, i64 *length) {
  const i64 *firsts = firsts_of(call, counts, segments);
  i64 *rows = firsts ? NEW(i64, *length = firsts[segments]) : NULL;
  for (i64 n = 0, *next = rows; rows && n < segments; n++)
    for (i64 place = 0; place < counts[n]; place++) *next++ = are_ordinals ? place : n;
  return rows;
}

static inline const i64 *rows_that_hold(Call *call, const unsigned char *holds, i64 count, i64 *length) {
  i64 *rows = NEW(i64, count);
  for (i64 row = 0; rows && row < count; row++)
    if (holds[row]) rows[(*length)++] = row;
  return rows;
}

static inline i64 greatest_of(const i64 *counts, i64 count) {
  i64 most = 0;
  while (count--) most = int_maximum(most, counts[count]);
  return most;
}

/* Sorting and searching, for `x in members`. */
#define DEFINE_SEARCH(type)                                                                                  \
  static inline int compare_##type(const void *left, const void *right) {                                    \
    const type a = *(const type *)left, b = *(const type *)right;                                            \
    return a != a || b != b ? (a != a) - (b != b) : (a > b) - (a < b);                                       \
  }                                                                                                          \
  static inline const type *sorted_##type(Call *call, const type *items, i64 count) {                        \
    type *copy = NEW(type, count);                                                                           \
    if (copy) qsort(memcpy(copy, items, (size_t)count * sizeof *copy), (size_t)count, sizeof *copy, compare_##type); \
    return copy;                                                                                             \
  }                                                                                                          \
  static inline i64 occurrences_##type(type item, const type *members, i64 count) {                          \
    i64 first = 0, found = 0;                                                                                \
    for (i64 stop = count, middle; first < stop;)                                                            \
      if (members[middle = (first + stop) / 2] < item) first = middle + 1; else stop = middle;               \
    while (first + found < count && members[first + found] == item) found++;                                 \
    return found;                                                                                            \
  }
DEFINE_SEARCH(i64)
DEFINE_SEARCH(real)

/* The place of a number among a domain's labels, or `nowhere`. */
static inline i64 place_of_value(real value, const real *labels, i64 count, i64 nowhere) {
  for (i64 place = 0; place < count; place++)
    if (labels[place] == value) return place;
  return nowhere;
}

static inline void refuse_index(Call *call, const char *what, i64 index, i64 extent) {
  fail(call, INPUT_IS_BAD, "%s is %lld, outside an axis of length %lld", what, (long long)index, (long long)extent);
}

/* Sparse features. */

/* A parameter as a matrix [features, width]. If `firsts` is NULL it is dense, and otherwise in CSR form. */
typedef struct {
  i64 width;
  const int32_t *firsts, *columns;
  const stored_weight *values;
} Matrix;

/* [rows, width]: the sum of the matrix's rows for each row's features. */
static inline const real *feature_product(Call *call, const Features *features, Matrix matrix) {
  real *sums = NEW_ZEROS(real, (double)features->rows * (double)matrix.width);
  if (!sums) return NULL;
  const int32_t *ids = features->ids;
  for (i64 use = 0; matrix.firsts && use < features->starts[features->rows]; use++) {
    const int32_t first = matrix.firsts[ids[use]]; /* these loads overlap, unlike those of the loop below */
    __builtin_prefetch(matrix.columns + first), __builtin_prefetch(matrix.values + first);
  }
  for (i64 row = 0; row < features->rows; row++)
    for (i64 use = features->starts[row]; use < features->starts[row + 1]; use++) {
      real *sum = sums + row * matrix.width;
      const real scale = features->values ? features->values[use] : 1;
      if (matrix.firsts)
        for (i64 n = matrix.firsts[ids[use]]; n < matrix.firsts[ids[use] + 1]; n++)
          sum[matrix.columns[n]] += scale * matrix.values[n];
      else
        for (i64 n = 0; n < matrix.width; n++) sum[n] += scale * matrix.values[ids[use] * matrix.width + n];
    }
  return sums;
}

/* The arrays that any other sum over features reads; see `FeatureRows` in data/dataset.py. */

static inline const i64 *feature_counts(Call *call, const Features *features) {
  i64 *counts = NEW(i64, features->rows);
  for (i64 row = 0; counts && row < features->rows; row++)
    counts[row] = features->starts[row + 1] - features->starts[row];
  return counts;
}

static inline const i64 *feature_ids(Call *call, const Features *features) {
  i64 *ids = NEW(i64, features->starts[features->rows]);
  for (i64 use = 0; ids && use < features->starts[features->rows]; use++) ids[use] = features->ids[use];
  return ids;
}

static inline const real *feature_values(Call *call, const Features *features) {
  real *values = features->values ? features->values : NEW(real, features->starts[features->rows]);
  for (i64 use = 0; values && !features->values && use < features->starts[features->rows]; use++) values[use] = 1;
  return values;
}

/* Convolution and pooling of images [count, height, width, channels]; see backends/convolution/arrays.py. */

typedef struct {
  i64 size[2], stride[2], before[2], places[2], image[2], channels;
} Window;

static inline real dot_product(const real *left, const real *right, i64 count) {
  vec even = splat(0), odd = splat(0);
  for (i64 n = 0; n < count; n += 2 * LANES) {
    even += load_first(left + n, count - n) * load_first(right + n, count - n);
    if (n + LANES < count)
      odd += load_first(left + n + LANES, count - n - LANES) * load_first(right + n + LANES, count - n - LANES);
  }
  return sum_lanes(even + odd);
}

/* Copies the pixels under the window at one place, with zeros for the padding. */
static inline void take_patch(real *patch, const real *images, const Window *w, i64 place) {
  const i64 column = place % w->places[1], row = place / w->places[1] % w->places[0];
  const real *image = images + place / (w->places[0] * w->places[1]) * w->image[0] * w->image[1] * w->channels;
  for (i64 i = 0; i < w->size[0]; i++)
    for (i64 j = 0; j < w->size[1]; j++) {
      const i64 y = row * w->stride[0] + i - w->before[0], x = column * w->stride[1] + j - w->before[1];
      const int is_inside = is_within(y, w->image[0]) && is_within(x, w->image[1]);
      for (i64 c = 0; c < w->channels; c++) *patch++ = is_inside ? image[(y * w->image[1] + x) * w->channels + c] : 0;
    }
}

/* `weights` is [outputs, height, width, channels], and the result is [count, places, outputs]. */
static inline const real *convolve(Call *call, Window w, const real *images, i64 count, const real *weights,
                                   i64 outputs) {
  const i64 area = w.size[0] * w.size[1] * w.channels, places = count * w.places[0] * w.places[1];
  real *patch = NEW(real, area), *result = NEW(real, (double)places * (double)outputs);
  for (i64 place = 0; !call->status && place < places; place++) {
    take_patch(patch, images, &w, place);
    for (i64 n = 0; n < outputs; n++) result[place * outputs + n] = dot_product(patch, weights + n * area, area);
  }
  return call->status ? NULL : result;
}

static inline const real *pool_images(Call *call, Window w, const real *images, i64 count, int takes_maximum) {
  const i64 taps = w.size[0] * w.size[1], places = count * w.places[0] * w.places[1];
  real *patch = NEW(real, taps * w.channels), *result = NEW(real, (double)places * (double)w.channels);
  for (i64 place = 0; !call->status && place < places; place++) {
    take_patch(patch, images, &w, place);
    for (i64 c = 0; c < w.channels; c++) {
      real pooled = patch[c];
      for (i64 at = c + w.channels; at < taps * w.channels; at += w.channels)
        pooled = takes_maximum ? real_maximum(pooled, patch[at]) : pooled + patch[at];
      result[place * w.channels + c] = takes_maximum ? pooled : pooled / (real)taps;
    }
  }
  return call->status ? NULL : result;
}

#endif
