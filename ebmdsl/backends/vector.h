/* Portable SIMD: `vec` holds LANES numbers of type `real`, in the widest registers that the processor has. It uses
 * GCC's vector extensions, and the compiler's x86 builtins where they are faster. Those need no <immintrin.h>, which
 * takes longer to read than most kernels take to compile. A `mask` has all bits set in the lanes where it is true.
 *
 * The including file defines EBM_DOUBLE as 0 or 1, and may cap the width with EBM_MOST_VECTOR_BYTES for short rows. */
#ifndef EBM_VECTOR_H
#define EBM_VECTOR_H

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if EBM_DOUBLE
typedef double real;
typedef int64_t lane_bits; /* an integer as wide as `real` */
#define LARGEST DBL_MAX
#define X86(name, suffix) __builtin_ia32_##name##pd##suffix
#else
typedef float real;
typedef int32_t lane_bits;
#define LARGEST FLT_MAX
#define X86(name, suffix) __builtin_ia32_##name##ps##suffix
#endif

#ifndef EBM_MOST_VECTOR_BYTES
#define EBM_MOST_VECTOR_BYTES 64
#endif
#if defined(__AVX512F__) && EBM_MOST_VECTOR_BYTES >= 64
#define VECTOR_BYTES 64
#elif defined(__AVX__) && EBM_MOST_VECTOR_BYTES >= 32
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

/* Padded rows are whole cache lines, whatever the vector width, so Python need not know it. */
#define LINE_BYTES 64
#define LANES ((int)(VECTOR_BYTES / sizeof(real)))
#define INF ((real)INFINITY)
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLL _Pragma("GCC unroll 8")
#define UNROLL_TILE _Pragma("GCC unroll 16")

typedef real vec __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef lane_bits mask __attribute__((vector_size(VECTOR_BYTES)));

/* The builtins of AVX take masks of this type. Those of AVX-512 take a bit for each lane, and a rounding mode. */
#if EBM_DOUBLE
typedef long long x86_mask __attribute__((vector_size(VECTOR_BYTES)));
#else
typedef mask x86_mask;
#endif
#define X86_USUAL_ROUNDING 4

/* AddressSanitizer does not see masked loads and stores, so under it their last entry is also read in the plain way. */
#ifdef __SANITIZE_ADDRESS__
#define CHECK_ACCESS(first, count) (void)((const volatile real *)(first))[(count) - 1]
#else
#define CHECK_ACCESS(first, count) (void)0
#endif

enum { EBM_OK, EBM_NO_MEMORY };

/* Broadcasts x to every lane. */
INLINE vec splat(real x) { return x - (vec){0}; }

INLINE vec load_unaligned(const real *from) {
  vec x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE vec blend(mask where, vec yes, vec no) { return (vec)((where & (mask)yes) | (~where & (mask)no)); }

INLINE mask lane_numbers(void) {
  mask numbers = {0};
  for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

/* A masked load of the first `count` lanes, for any `count`. The other lanes are 0, and their memory is not touched. */
INLINE vec load_first(const real *from, int64_t count) {
  if (count >= LANES) return load_unaligned(from);
  vec x = splat(0);
  if (count <= 0) return x;
  CHECK_ACCESS(from, count);
#if VECTOR_BYTES == 64
  x = X86(loadu, 512_mask)((const void *)from, x, (1 << count) - 1);
#elif VECTOR_BYTES == 32
  x = X86(maskload, 256)((const void *)from, (x86_mask)(lane_numbers() < (lane_bits)count));
#elif defined(__AVX__)
  x = X86(maskload, )((const void *)from, (x86_mask)(lane_numbers() < (lane_bits)count));
#else
  for (int lane = 0; lane < count; lane++) x[lane] = from[lane];
#endif
  return x;
}

/* A masked store of the first `count` lanes, for any `count`. */
INLINE void store_first(real *to, vec x, int64_t count) {
  if (count >= LANES) {
    memcpy(to, &x, sizeof x);
  } else if (count > 0) {
    CHECK_ACCESS(to, count);
#if VECTOR_BYTES == 64
    X86(storeu, 512_mask)((void *)to, x, (1 << count) - 1);
#elif VECTOR_BYTES == 32
    X86(maskstore, 256)((void *)to, (x86_mask)(lane_numbers() < (lane_bits)count), x);
#else
    for (int lane = 0; lane < count; lane++) to[lane] = x[lane];
#endif
  }
}

/* The minimum in each lane. Gives b where either is NaN. */
INLINE vec vec_min(vec a, vec b) {
#if !defined(__SSE2__) || defined(__clang__) /* Clang finds the instruction by itself */
  return blend((mask)(a < b), a, b);
#elif VECTOR_BYTES == 64
  return X86(min, 512_mask)(a, b, a, -1, X86_USUAL_ROUNDING);
#elif VECTOR_BYTES == 32
  return X86(min, 256)(a, b);
#else
  return X86(min, )(a, b);
#endif
}

INLINE vec vec_max(vec a, vec b) { return -vec_min(-a, -b); }

/* Lane n of a SHUFFLE is lane SOURCE(n, x) of the concatenation of `low` and `high`. */
#if VECTOR_BYTES / (4 + 4 * EBM_DOUBLE) == 2
#define LANE_LIST(P, x) P(0, x), P(1, x)
#elif VECTOR_BYTES / (4 + 4 * EBM_DOUBLE) == 4
#define LANE_LIST(P, x) P(0, x), P(1, x), P(2, x), P(3, x)
#elif VECTOR_BYTES / (4 + 4 * EBM_DOUBLE) == 8
#define LANE_LIST(P, x) P(0, x), P(1, x), P(2, x), P(3, x), P(4, x), P(5, x), P(6, x), P(7, x)
#else
#define LANE_LIST(P, x)                                                                                         \
  P(0, x), P(1, x), P(2, x), P(3, x), P(4, x), P(5, x), P(6, x), P(7, x), P(8, x), P(9, x), P(10, x), P(11, x), \
      P(12, x), P(13, x), P(14, x), P(15, x)
#endif
#ifdef __clang__
#define SHUFFLE(low, high, SOURCE, x) __builtin_shufflevector(low, high, LANE_LIST(SOURCE, x))
#else
#define SHUFFLE(low, high, SOURCE, x) __builtin_shuffle(low, high, (mask){LANE_LIST(SOURCE, x)})
#endif

/* LANES consecutive lanes of that concatenation, from `first` on. */
#define SHIFTED_LANE(n, first) (n + (first))
#define WINDOW(low, high, first) SHUFFLE(low, high, SHIFTED_LANE, first)

/* Swaps the two off-diagonal blocks of this size in every square of twice the size. All sizes together transpose. */
#define UPPER_LANE(n, size) (n & (size) ? LANES + n - (size) : n)
#define LOWER_LANE(n, size) (n & (size) ? LANES + n : (n + (size)) % LANES)
#define SWAP_CORNERS(rows, size)                                \
  UNROLL_TILE for (int n = 0; n + size < LANES; n++)            \
    if (!(n & size)) {                                          \
      vec upper = rows[n], lower = rows[n + size];              \
      rows[n] = SHUFFLE(upper, lower, UPPER_LANE, size);        \
      rows[n + size] = SHUFFLE(upper, lower, LOWER_LANE, size); \
    }

/* Transposes LANES vectors in place. */
INLINE void transpose_square(vec *rows) {
  SWAP_CORNERS(rows, 1) SWAP_CORNERS(rows, 2) SWAP_CORNERS(rows, 4) SWAP_CORNERS(rows, 8)
}

/* A bit mask of the lanes in which a equals b. */
INLINE unsigned equal_lanes(vec a, vec b) {
#if VECTOR_BYTES == 64
  return X86(cmp, 512_mask)(a, b, 0 /* equal */, -1, X86_USUAL_ROUNDING);
#elif VECTOR_BYTES == 32
  return X86(movmsk, 256)((vec)(a == b));
#elif defined(__SSE2__)
  return X86(movmsk, )((vec)(a == b));
#else
  unsigned lanes = 0;
  UNROLL for (int lane = 0; lane < LANES; lane++) lanes |= (unsigned)(a[lane] == b[lane]) << lane;
  return lanes;
#endif
}

INLINE int all_equal(vec x, real value) { return equal_lanes(x, splat(value)) == (1u << LANES) - 1; }

/* A butterfly reduction: each step swaps neighbouring blocks of lanes, and combines the result with x. */
#define PARTNER_LANE(n, size) ((n ^ (size)) % LANES)
#define BUTTERFLY(x, COMBINE)                                    \
  if (LANES > 8) x = COMBINE(x, SHUFFLE(x, x, PARTNER_LANE, 8)); \
  if (LANES > 4) x = COMBINE(x, SHUFFLE(x, x, PARTNER_LANE, 4)); \
  if (LANES > 2) x = COMBINE(x, SHUFFLE(x, x, PARTNER_LANE, 2)); \
  x = COMBINE(x, SHUFFLE(x, x, PARTNER_LANE, 1))

INLINE vec vec_add(vec a, vec b) { return a + b; }

/* The minimum over the lanes. */
INLINE real min_lanes(vec x) {
  BUTTERFLY(x, vec_min);
  return x[0];
}

INLINE real sum_lanes(vec x) {
  BUTTERFLY(x, vec_add);
  return x[0];
}

/* exp(x) for x up to about 0. Exactly 0 for NaN and below the smallest normal number, so that
 * exp(-inf) and exp(inf - inf) both mean "impossible". */
INLINE vec exp_or_zero(vec x) {
#if EBM_DOUBLE
  const real lowest = -708, rounder = 0x1.8p52, ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
  const int degree = 13, mantissa_bits = 52, exponent_bias = 1023;
#else
  const real lowest = -87, rounder = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  const int degree = 7, mantissa_bits = 23, exponent_bias = 127;
#endif
  static const real inverse_factorial[] = {
      1.0,        1.0,         1.0 / 2,      1.0 / 6,       1.0 / 24,       1.0 / 120,       1.0 / 720,
      1.0 / 5040, 1.0 / 40320, 1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800};
  mask in_range = (mask)(x > splat(lowest));
  x = blend(in_range, x, splat(0));
  vec shifted = x * (real)1.4426950408889634 + rounder, power = shifted - rounder;
  vec rest = x - power * ln2_high - power * ln2_low, series = splat(inverse_factorial[degree]);
  _Pragma("GCC unroll 13") for (int n = degree - 1; n >= 0; n--) series = series * rest + inverse_factorial[n];
  mask scale = ((mask)shifted - (mask)splat(rounder) + exponent_bias) << mantissa_bits;
  return (vec)(in_range & (mask)(series * (vec)scale));
}

/* log(x) for a positive, normal, finite x. */
INLINE vec vec_log(vec x) {
#if EBM_DOUBLE
  const real rounder = 0x1.8p52;
  const int terms = 11, mantissa_bits = 52;
#else
  const real rounder = 0x1.8p23f;
  const int terms = 5, mantissa_bits = 23;
#endif
  mask power = ((mask)x - (mask)splat((real)0.7071067811865476)) >> mantissa_bits;
  vec rest = (vec)((mask)x - power * ((lane_bits)1 << mantissa_bits));
  vec ratio = (rest - 1) / (rest + 1), square = ratio * ratio, series = splat(0);
  _Pragma("GCC unroll 11") for (int n = terms - 1; n >= 0; n--) series = series * square + (real)(2.0 / (2 * n + 1));
  return ((vec)(power + (mask)splat(rounder)) - rounder) * (real)0.6931471805599453 + ratio * series;
}

/* The soft minimum, from the minimum and the sum of exp(beta (minimum - energy)), which is 0 if all are inf. */
INLINE vec vec_finish_soft_min(vec minimum, vec sum, real beta) {
  return minimum - vec_log(vec_max(sum, splat(1))) * (1 / beta);
}

/* -log(exp(-beta a) + exp(-beta b)) / beta in each lane. */
INLINE vec vec_soft_min(vec a, vec b, real beta) {
  vec minimum = vec_min(a, b);
  return beta == INF ? minimum : vec_finish_soft_min(minimum, 1 + exp_or_zero((minimum - vec_max(a, b)) * beta), beta);
}

/* Uninitialised memory, aligned to a cache line; or NULL. Only `free_lines` may free it. Windows has no
 * `aligned_alloc`, so the byte before the result says how far it lies from what `malloc` gave. */
INLINE void *allocate_lines(size_t bytes) {
  unsigned char *memory = malloc((bytes / LINE_BYTES + 2) * LINE_BYTES);
  if (!memory) return NULL;
  const int skipped = LINE_BYTES - (int)((uintptr_t)memory % LINE_BYTES);
  memory[skipped - 1] = (unsigned char)skipped;
  return memory + skipped;
}

INLINE void free_lines(void *lines) {
  if (lines) free((unsigned char *)lines - ((unsigned char *)lines)[-1]);
}

/* Subnormal numbers cost some processors a hundred cycles each, and no result depends on them. */
#if defined(__SSE2__)
INLINE unsigned flush_subnormals(void) {
  unsigned before = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(before | 0x8040);
  return before;
}
INLINE void restore_subnormals(unsigned before) { __builtin_ia32_ldmxcsr(before); }
#else
INLINE unsigned flush_subnormals(void) { return 0; }
INLINE void restore_subnormals(unsigned before) { (void)before; }
#endif

#endif
