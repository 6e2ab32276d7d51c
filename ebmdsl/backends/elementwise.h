/* The operations that generated loops call on single numbers, in C and CUDA. Each gives NumPy's result, and none traps
 * on any argument, since generated code also computes the branches that it does not choose.
 *
 * The including file defines `real`, `i64`, `u64`, INF and INLINE, and the transcendental functions. */
#ifndef EBM_ELEMENTWISE_H
#define EBM_ELEMENTWISE_H

#define LARGEST_INTEGER 0x7fffffffffffffffLL
#if EBM_DOUBLE
#define OF_REALS(name) name
#else
#define OF_REALS(name) name##f
#endif

INLINE int is_within(i64 index, i64 extent) { return (u64)index < (u64)extent; }

INLINE i64 int_abs(i64 x) { return x < 0 ? (i64)(0 - (u64)x) : x; }
INLINE i64 int_sign(i64 x) { return (x > 0) - (x < 0); }
INLINE i64 int_floor(i64 x) { return x; }
INLINE i64 int_minimum(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 int_maximum(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 int_left_shift(i64 x, i64 bits) { return is_within(bits, 64) ? (i64)((u64)x << bits) : 0; }
INLINE i64 int_right_shift(i64 x, i64 bits) { return x >> (is_within(bits, 64) ? bits : 63); }

/* Division rounds down, and by 0 it gives 0. */
INLINE i64 int_floor_divide(i64 a, i64 b) {
  if (b == 0 || b == -1) return b ? (i64)(0 - (u64)a) : 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

INLINE i64 int_mod(i64 a, i64 b) {
  i64 rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE i64 int_power(i64 base, i64 exponent) {
  u64 result = 1;
  for (u64 square = base; exponent > 0; exponent /= 2, square *= square) result *= exponent % 2 ? square : 1;
  return (i64)result;
}

/* Rounds towards 0. A check elsewhere reports a number that is too large. */
INLINE i64 to_integer(real x) { return OF_REALS(fabs)(x) < (real)0x1p63 ? (i64)x : -LARGEST_INTEGER - 1; }

INLINE real real_abs(real x) { return OF_REALS(fabs)(x); }
INLINE real real_sign(real x) { return x != x ? x : (real)((x > 0) - (x < 0)); }
INLINE real real_floor(real x) { return OF_REALS(floor)(x); }
INLINE real real_sqrt(real x) { return OF_REALS(sqrt)(x); }
INLINE real real_sin(real x) { return OF_REALS(sin)(x); }
INLINE real real_cos(real x) { return OF_REALS(cos)(x); }

INLINE real real_power(real base, real exponent) {
  if (exponent == 1 || exponent == 2) return exponent == 1 ? base : base * base;
  return exponent == (real)0.5 ? real_sqrt(base) : OF_REALS(pow)(base, exponent);
}

/* These give NaN if either argument is. They branch only on that, which is easy to predict. */
INLINE real real_minimum(real a, real b) { return a != a ? a : a < b ? a : b; }
INLINE real real_maximum(real a, real b) { return a != a ? a : a > b ? a : b; }
INLINE real real_relu(real x) { return real_maximum(0, x); }

/* The chain rule's product, in which 0 wins over inf and NaN. */
INLINE real real_times(real a, real b) { return a * b != a * b && (a == 0 || b == 0) ? 0 : a * b; }

/* The remainder has the sign of the divisor. */
INLINE real real_mod(real a, real b) {
  real rest = OF_REALS(fmod)(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* It agrees with `real_mod`, which floor(a / b) would not for 1 and 0.1. */
INLINE real real_floor_divide(real a, real b) {
  if (b == 0) return a / b;
  real rest = OF_REALS(fmod)(a, b), nearly = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  return real_floor(nearly) + (nearly - real_floor(nearly) > (real)0.5);
}

#endif
