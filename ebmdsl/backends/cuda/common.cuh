/* Types, macros and warp reductions for every CUDA kernel. NVRTC has no standard headers.
 *
 * The including file defines EBM_DOUBLE as 0 or 1. */
#ifndef EBM_COMMON_CUH
#define EBM_COMMON_CUH

typedef signed char i8;
typedef int i32;
typedef long long i64;
typedef unsigned long long u64;
#if EBM_DOUBLE
typedef double real;
#else
typedef float real;
#endif

#define INF ((real)__int_as_float(0x7f800000))
#define INLINE static __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define WARP 32
#define FULL_MASK 0xffffffffu

/* Declares the block's dynamic shared memory, whose size the launch gives. */
#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(name) extern __shared__ __align__(16) unsigned char name[]
#endif

/* A grid-stride loop over `count` items. */
#define FOR_EACH(i, count) \
  for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < (count); i += (i64)gridDim.x * blockDim.x)

#include "../semiring.h"

/* Reductions over each group of `width` lanes, a power of two. All 32 lanes must call them, and each gets its
 * result. */
template <class T> INLINE T warp_sum(T x, int width = WARP) {
  for (int step = width / 2; step; step /= 2) x += __shfl_xor_sync(FULL_MASK, x, step);
  return x;
}

template <class T> INLINE T warp_min(T x, int width = WARP) {
  for (int step = width / 2; step; step /= 2) {
    T other = __shfl_xor_sync(FULL_MASK, x, step);
    x = other < x ? other : x;
  }
  return x;
}

#endif
