/* exp, log and the functions made from them, on vectors, for all arguments and to about two units in the last place.
 * The versions for single numbers take one lane of these, so that both round alike. loops.h includes this file. */

#if EBM_DOUBLE
#define MANTISSA_BITS 52
#define EXPONENT_BIAS 1023
#define SMALLEST_NORMAL DBL_MIN
#define EXP_DEGREE 13
#else
#define MANTISSA_BITS 23
#define EXPONENT_BIAS 127
#define SMALLEST_NORMAL FLT_MIN
#define EXP_DEGREE 7
#endif
/* Adding this rounds a number to an integer, which the low bits of the sum then hold. */
#define ROUNDER ((real)1.5 * ((lane_bits)1 << MANTISSA_BITS))
#define LN2 0.6931471805599453

INLINE vec multiply_add(vec a, vec b, vec c) {
#if HAS_AVX_BUILTINS && defined(__FMA__)
  return X86(vfmadd, 256)(a, b, c);
#elif defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  UNROLL for (int lane = 0; lane < LANES; lane++) c[lane] = OF_REALS(__builtin_fma)(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

INLINE vec power_of_two(mask exponent) { return (vec)((exponent + EXPONENT_BIAS) << MANTISSA_BITS); }

/* Splits x into n ln 2 + r, with |r| at most ln 2 / 2. Returns exp(r) - 1 by its Taylor series, and sets n. */
INLINE vec reduced_expm1(vec x, mask *n) {
  static const real inverse_factorial[] = {
      1.0,        1.0,         1.0 / 2,      1.0 / 6,       1.0 / 24,       1.0 / 120,       1.0 / 720,
      1.0 / 5040, 1.0 / 40320, 1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800};
  /* The first part of ln 2 has so few bits that its multiples are exact. */
  const real ln2_high = EBM_DOUBLE ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  const real ln2_low = EBM_DOUBLE ? 0x1.a39ef35793c76p-33 : 0x1.7f7d1cp-20;
  vec shifted = multiply_add(x, splat((real)(1 / LN2)), splat(ROUNDER)), whole = shifted - ROUNDER;
  vec r = multiply_add(whole, splat(-ln2_low), multiply_add(whole, splat(-ln2_high), x));
  vec series = splat(inverse_factorial[EXP_DEGREE]);
  _Pragma("GCC unroll 13") for (int k = EXP_DEGREE - 1; k >= 2; k--)
    series = multiply_add(series, r, splat(inverse_factorial[k]));
  *n = (mask)shifted - (mask)splat(ROUNDER);
  return multiply_add(series, r * r, r);
}

static __attribute__((unused)) inline vec vec_exp(vec x) {
  const real limit = (real)(1.2 * EXPONENT_BIAS * LN2); /* beyond it, the result is 0 or inf */
  mask n;
  vec mantissa = 1 + reduced_expm1(vec_max(splat(-limit), vec_min(splat(limit), x)), &n); /* NaN passes through */
  mask half = (mask)(((vec)(n + (mask)splat(ROUNDER)) - ROUNDER) * (real)0.5 + ROUNDER) - (mask)splat(ROUNDER);
  return mantissa * power_of_two(half) * power_of_two(n - half); /* 2^n itself may be out of range */
}

static __attribute__((unused)) inline vec vec_log_any(vec x) {
  mask is_subnormal = (mask)(x < SMALLEST_NORMAL);
  vec scaled = blend(is_subnormal, x * ((lane_bits)1 << MANTISSA_BITS), x);
  vec result = vec_log(scaled) - blend(is_subnormal, splat((real)(MANTISSA_BITS * LN2)), splat(0));
  return blend((mask)(x > 0), blend((mask)(x < INF), result, x), blend((mask)(x == 0), splat(-INF), splat(INF - INF)));
}

/* log(1 + x) for x from 0 to 1. The second term makes up for the rounding of 1 + x. */
INLINE vec vec_log1p(vec x) {
  vec sum = 1 + x;
  return vec_log(sum) + (x - (sum - 1)) / sum;
}

static __attribute__((unused)) inline vec vec_tanh(vec x) {
  mask n;
  vec rest = reduced_expm1(vec_max(splat(-50), -2 * vec_abs(x)), &n);
  vec expm1 = multiply_add(rest, power_of_two(n), power_of_two(n) - 1);
  return (vec)((mask)vec_abs(expm1 / (expm1 + 2)) | ((mask)x & (mask)splat((real)-0.0)));
}

INLINE vec vec_sigmoid(vec x) {
  vec small = vec_exp(-vec_abs(x));
  return blend((mask)(x >= 0), splat(1), small) / (1 + small);
}

INLINE vec vec_softplus(vec x) { return vec_relu(x) + vec_log1p(vec_exp(-vec_abs(x))); }

INLINE vec vec_logaddexp(vec a, vec b) {
  vec gap = blend((mask)(a == b), splat(0), vec_abs(a - b)); /* inf - inf would be NaN */
  return vec_maximum(a, b) + vec_log1p(vec_exp(-gap));
}

INLINE real real_exp(real x) { return vec_exp(splat(x))[0]; }
INLINE real real_log(real x) { return vec_log_any(splat(x))[0]; }
INLINE real real_tanh(real x) { return vec_tanh(splat(x))[0]; }
INLINE real real_sigmoid(real x) { return vec_sigmoid(splat(x))[0]; }
INLINE real real_softplus(real x) { return vec_softplus(splat(x))[0]; }
INLINE real real_logaddexp(real a, real b) { return vec_logaddexp(splat(a), splat(b))[0]; }
