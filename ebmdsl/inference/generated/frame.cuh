/* What a generated recurrence in CUDA calls. It is frame.h with vectors of one number: a block of threads takes each
 * sample, and its threads take the places of a wave. Operands are read where they lie. driver.cuh follows the text. */
#include "../../backends/cuda/loops.cuh"
#include "../../backends/random.h"

typedef real vec;
#if EBM_DOUBLE
typedef i64 mask;
#define MANTISSA_BITS 52
#define EXPONENT_BIAS 1023
#else
typedef i32 mask;
#define MANTISSA_BITS 23
#define EXPONENT_BIAS 127
#endif
#define ROUNDER ((real)1.5 * ((mask)1 << MANTISSA_BITS))
#define LN2 0.6931471805599453

#define FUNCTION static __device__
#define CONSTANT static __device__ const
#define FOR_LANES(index, first, stop) for (i64 index = (first) + threadIdx.x; index < stop; index += blockDim.x)
#define START_POLLING()
#define POLL(turns)
#define UNROLL_TILE
#define ENTRY 1

union Bits {
  real number;
  mask integer;
};

INLINE mask as_bits(vec x) {
  Bits bits = {x};
  return bits.integer;
}

INLINE vec from_bits(mask x) {
  Bits bits;
  return bits.integer = x, bits.number;
}

INLINE vec splat(real x) { return x; }
INLINE mask all_lanes(int holds) { return holds != 0; }
INLINE vec blend(mask holds, vec yes, vec no) { return holds ? yes : no; }
INLINE vec or_zero(mask holds, vec x) { return holds ? x : 0; }
INLINE vec or_inf(mask holds, vec x) { return holds ? x : INF; }
INLINE real in_lane(vec x, int) { return x; }
INLINE int has_any(vec x) { return x != 0; }
INLINE int any_lane(mask holds) { return holds != 0; }
INLINE vec vec_min(vec a, vec b) { return a < b ? a : b; }
INLINE vec vec_times(vec a, vec b) { return real_times(a, b); }
INLINE vec multiply_add(vec a, vec b, vec c) { return OF_REALS(fma)(a, b, c); }
INLINE vec exp_near_zero(vec x) { return EXP(x); }

#include "semirings.h"
#include "trace.h"
#include "wrong.h"

enum { IS_SHARED = 1, NO_MINUS_INF = 2, NO_PLUS_INF = 4 };

struct OperandKind {
  int rank, last_axis, flags;
};

/* Each thread has a copy; see frame.h. */
struct Frame {
  i64 numbers[NUMBERS + 1];
  const real *operands[OPERANDS];
  real *gradients[OPERANDS];
  double *totals[OPERANDS];
  real *states, *marginals, beta;
  i64 firsts[ITEMS], plane, rows, row_mask;
  value *ends, total;
  vec sample_weights;
  int faults;
};

INLINE real *states_of(Frame *f, int item) { return f->states + f->firsts[item]; }
INLINE real *marginals_of(Frame *f, int item) { return f->marginals + f->firsts[item]; }
INLINE real *loose_of(Frame *f, real *marginals) { return marginals + f->plane; }
INLINE void note_faults(Frame *f, vec energy, mask is_read) { f->faults |= is_read && !(energy > -INF); }

INLINE real real_at(const real *array, i64 at) { return array[at]; }
INLINE i64 integer_at(const real *array, i64 at) { return ((const mask *)array)[at]; }
INLINE vec read_one(const real *array, i64 at) { return array[at]; }

#define READ_PLANE(field, n) x.field = array[(n) * plane + at]
INLINE value values_one(const real *array, i64 plane, i64 at) {
  value x;
  EACH_PLANE(READ_PLANE)
  return x;
}

#define WRITE_PLANE(field, n) array[(n) * plane + at] = x.field
INLINE void store_one(real *array, i64 plane, i64 at, value x) {
  x = normalised(x);
  EACH_PLANE(WRITE_PLANE)
}

template <class T> INLINE void add_one(T *array, i64 at, vec x) {
  if (x != 0) atomicAdd(array + at, (T)x);
}

INLINE void total_one(double *array, i64 at, vec x) { add_one(array, at, x); }

INLINE value ends_of(const Frame *f, i64 row) { return f->ends[row]; }

/* Adds up the threads' ends of a row, in a fixed order. All of the block's threads must call it. */
INLINE void keep_ends(Frame *f, i64 row, value x) {
  __shared__ value of_threads[MOST_THREADS];
  of_threads[threadIdx.x] = x;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (i32 thread = 1; thread < blockDim.x; thread++)
      if (is_nonzero(of_threads[thread])) x = plus(x, of_threads[thread]);
    f->ends[row] = normalised(x);
  }
  __syncthreads();
}
