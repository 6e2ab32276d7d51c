/* Block-wide sum, minimum and prefix sum, by warp shuffles and one exchange through shared memory. All threads of the
 * block must call them, and each gets its result. */
#ifndef EBM_SWEEP_BLOCKS_CUH
#define EBM_SWEEP_BLOCKS_CUH

#include "sweep_tables.cuh"

/* A loop that the block's threads share. */
#define IN_BLOCK(i, first, end) for (i64 i = (first) + threadIdx.x; i < (end); i += blockDim.x)

/* Gathers `result` from the last lane of each warp. The array lasts until the next call. */
static __device__ const double *from_each_warp(double result) {
  __shared__ double results[WARP];
  __syncthreads();
  if (threadIdx.x % WARP == WARP - 1) results[threadIdx.x / WARP] = result;
  __syncthreads();
  return results;
}

static __device__ double block_sum(double x) {
  const double *sums = from_each_warp(warp_sum(x));
  double sum = 0;
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) sum += sums[warp];
  return sum;
}

static __device__ double block_min(double x) {
  const double *minima = from_each_warp(warp_min(x));
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) x = min_of(x, minima[warp]);
  return x;
}

/* An exclusive prefix sum over the block's threads. `sum` takes that of all. */
static __device__ i32 block_scan(i32 x, i32 &sum) {
  i32 before = x;
  for (unsigned step = 1; step < WARP; step *= 2) {
    i32 other = __shfl_up_sync(FULL_MASK, before, step);
    if (threadIdx.x % WARP >= step) before += other;
  }
  const double *sums = from_each_warp(before);
  sum = 0;
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
    sum += (i32)sums[warp];
    if (warp < threadIdx.x / WARP) before += (i32)sums[warp];
  }
  return before - x;
}

#endif
