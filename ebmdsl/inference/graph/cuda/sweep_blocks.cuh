/* Sums and minima over a block. All of its threads must call them, and each gets the result. */
#ifndef EBM_SWEEP_BLOCKS_CUH
#define EBM_SWEEP_BLOCKS_CUH

#include "sweep_tables.cuh"

#define IN_BLOCK(i, first, end) for (i64 i = (first) + threadIdx.x; i < (end); i += blockDim.x)

/* Given each warp's result, returns them all. They last until the next call. */
static __device__ const double *from_each_warp(double result) {
  __shared__ double results[WARP];
  __syncthreads();
  if (threadIdx.x % WARP == WARP - 1) results[threadIdx.x / WARP] = result;
  __syncthreads();
  return results;
}

static __device__ double block_sum(double x) {
  const double *sums = from_each_warp(warp_sum(x));
  double total = 0;
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) total += sums[warp];
  return total;
}

static __device__ double block_min(double x) {
  const double *minima = from_each_warp(warp_min(x));
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) x = lesser(x, minima[warp]);
  return x;
}

/* The sum over the threads before this one. */
static __device__ i32 block_scan(i32 x, i32 &total) {
  i32 before = x;
  for (unsigned step = 1; step < WARP; step *= 2) {
    i32 other = __shfl_up_sync(WHOLE_WARP, before, step);
    if (threadIdx.x % WARP >= step) before += other;
  }
  const double *sums = from_each_warp(before);
  total = 0;
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
    total += (i32)sums[warp];
    if (warp < threadIdx.x / WARP) before += (i32)sums[warp];
  }
  return before - x;
}

#endif
