/* What generated CUDA loops call. They are built without contraction into fused multiply-adds, since a backward pass
 * may compute a value again and compare it with the stored one. */
#include "common.cuh"
#include "../elementwise.h"

INLINE real real_exp(real x) { return EXP(x); }
INLINE real real_log(real x) { return LOG(x); }
INLINE real real_tanh(real x) { return OF_REALS(tanh)(x); }
INLINE real real_softplus(real x) { return real_relu(x) + LOG1P(EXP(-real_abs(x))); }
INLINE real real_logaddexp(real a, real b) { return real_maximum(a, b) + LOG1P(EXP(a == b ? 0 : -real_abs(a - b))); }

INLINE real real_sigmoid(real x) {
  real small = EXP(-real_abs(x));
  return (x >= 0 ? 1 : small) / (1 + small);
}

/* Takes the index of the innermost loop out of a row-major position. */
INLINE i64 take_index(i64 &position, i64 extent) {
  i64 index = position % extent;
  position /= extent;
  return index;
}

/* Finds the sample that a row belongs to, and leaves the row's number within it. */
INLINE i64 take_sample(i64 &row, const i64 *starts, i64 samples) {
  i64 low = 0;
  for (i64 high = samples; high - low > 1;) {
    i64 middle = (low + high) / 2;
    if (starts[middle] <= row) low = middle;
    else high = middle;
  }
  row -= starts[low];
  return low;
}
