/* The least and the greatest entries of several arrays, in one launch. extremes.py launches it. */
#ifndef EBM_EXTREMES_CUH
#define EBM_EXTREMES_CUH

#include "common.cuh"

#define ARRAY_PARAMETERS(n) const real *values##n, i64 size##n
#define TAKE_ARRAY(n) if (array == n) values = values##n, size = size##n

/* `blocks` blocks share each array, and each of their warps fills a row of `found`. Its 4 columns are the least entry
 * and the greatest, which are NaN if any entry is, and then the least and the greatest finite one. */
KERNEL find_extremes(ARRAY_PARAMETERS(0), ARRAY_PARAMETERS(1), ARRAY_PARAMETERS(2), ARRAY_PARAMETERS(3),
                     ARRAY_PARAMETERS(4), ARRAY_PARAMETERS(5), ARRAY_PARAMETERS(6), ARRAY_PARAMETERS(7), i32 blocks,
                     double *found) {
  const i32 array = blockIdx.x / blocks;
  const real *values = values0;
  i64 size = size0;
  TAKE_ARRAY(1); TAKE_ARRAY(2); TAKE_ARRAY(3); TAKE_ARRAY(4); TAKE_ARRAY(5); TAKE_ARRAY(6); TAKE_ARRAY(7);
  real least = INF, greatest = -INF, low = INF, high = -INF;
  bool has_nan = false;
  for (i64 at = (i64)(blockIdx.x % blocks) * blockDim.x + threadIdx.x; at < size; at += (i64)blocks * blockDim.x) {
    const real x = values[at];
    least = fmin(least, x), greatest = fmax(greatest, x), has_nan |= x != x;
    if (fabs(x) < INF) low = fmin(low, x), high = fmax(high, x);
  }
  least = warp_min(least), greatest = -warp_min(-greatest), low = warp_min(low), high = -warp_min(-high);
  if (__any_sync(FULL_MASK, has_nan)) least = greatest = INF - INF;
  double *row = found + ((i64)blockIdx.x * blockDim.x + threadIdx.x) / WARP * 4;
  if (threadIdx.x % WARP == 0) row[0] = least, row[1] = greatest, row[2] = low, row[3] = high;
}

#endif
