/* A sparse matrix of features times a parameter, and that product's gradient. `sum_runs` is a product of a CSR matrix
 * with a dense one, which serves both directions. `reach_entries` gives the gradient in sparse form. products.py builds
 * their arrays. */
#include "common.cuh"

/* A thread for each run and column adds up the rows `sources[starts[run]:starts[run + 1]]` of `from`, scaled unless
 * `scales` is null. The sum is added to the row `targets[run]` of `to`; with no targets, it replaces row `run`. */
KERNEL sum_runs(i64 runs, i64 columns, const i64 *__restrict__ starts, const i64 *__restrict__ targets,
                const i64 *__restrict__ sources, const real *__restrict__ scales, const real *__restrict__ from,
                i64 from_stride, real *to, i64 to_stride) {
  FOR_EACH(item, runs * columns) {
    i64 run = item / columns, column = item % columns, end = starts[run + 1];
    real sum = 0;
#pragma unroll 4
    for (i64 at = starts[run]; at < end; at++)
      sum += (scales ? scales[at] : 1) * from[sources[at] * from_stride + column];
    if (targets)
      atomicAdd(to + targets[run] * to_stride + column, sum);
    else
      to[run * to_stride + column] = sum;
  }
}

/* Adds the gradient of an `EntryProduct` to `sums`, and lists the entries that it touches in `reached`. The cotangent
 * is [rows, width], and a warp takes a row.
 *
 * It is launched twice. The first time, `reached` is null: it adds the gradient, and copies the marks that it meets to
 * `claims`, as there are no atomics on bytes. The second time, whichever thread first claims an unmarked entry marks
 * and lists it. */
KERNEL reach_entries(i64 rows, i64 width, i64 step, const i64 *starts, const i32 *features, const real *scales,
                     const i64 *firsts, const i64 *entries, const i32 *columns, const real *__restrict__ cotangent,
                     real *sums, bool *marks, i32 *claims, i64 *reached, u64 *count) {
  FOR_EACH(thread, rows * WARP) {
    i64 row = thread / WARP, lane = thread % WARP;
    const real *row_cotangent = cotangent + row * width;
    bool is_nonzero = false;
    for (i64 column = lane; column < width; column += WARP) is_nonzero |= row_cotangent[column] != 0;
    if (!__any_sync(FULL_MASK, is_nonzero)) continue; /* as in most rows, under a hinge or the perceptron */
    /* Most features of a sparse parameter have an entry or two, so there each lane takes different features. */
    for (i64 at = starts[row] + (firsts ? lane : 0); at < starts[row + 1]; at += firsts ? WARP : 1) {
      i64 feature = features[at], end = firsts ? firsts[feature + 1] : width;
      for (i64 n = firsts ? firsts[feature] : lane; n < end; n += firsts ? 1 : WARP) {
        real value = row_cotangent[firsts ? columns[n] : n];
        if (value == 0) continue;
        i64 entry = feature * step + entries[n];
        if (!reached) {
          atomicAdd(sums + entry, (scales ? scales[at] : 1) * value);
          claims[entry] = marks[entry];
        } else if (!atomicExch(claims + entry, 1)) {
          marks[entry] = true;
          reached[atomicAdd(count, (u64)1)] = entry;
        }
      }
    }
  }
}
