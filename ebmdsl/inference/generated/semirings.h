/* The semirings of a generated recurrence, for C and CUDA. A `value` has one of them in each lane.
 *
 * Without EBM_SUMS it is min-sum, and a value is an energy. With it, a value is a sum of exp(-beta energy), held as
 * mantissa * 2^-cost with a whole number in `cost`. So a sum takes no exp or log, keeps all of its digits however long
 * the derivations are, and cannot underflow. In both, the zero has the cost inf.
 *
 * With EBM_COUNTS a value also has a number of mistakes, and a sum keeps only its terms with the fewest.
 *
 * With EBM_WRONG, wrong.h makes a pair of such values into one.
 *
 * The including file defines `vec` and `mask`, and the operations on them. */

#ifndef EBM_WRONG
#define EBM_WRONG 0
#endif
#define PLANES (1 + EBM_SUMS + EBM_COUNTS)

typedef struct {
  vec cost;
#if EBM_SUMS
  vec mantissa;
#endif
#if EBM_COUNTS
  vec mistakes;
#endif
} value;

#if EBM_SUMS
#define IF_SUMS(...) __VA_ARGS__
#else
#define IF_SUMS(...)
#endif
#if EBM_COUNTS
#define IF_COUNTS(...) __VA_ARGS__
#else
#define IF_COUNTS(...)
#endif

/* Runs STEP(field, plane) for each field of a value. */
#define EACH_PLANE(STEP) \
  STEP(cost, 0);         \
  IF_SUMS(STEP(mantissa, 1);) IF_COUNTS(STEP(mistakes, PLANES - 1);)

INLINE value one_value(void) {
  value x = {splat(0) IF_SUMS(, splat(1)) IF_COUNTS(, splat(0))};
  return x;
}

INLINE value zero_value(void) {
  value x = {splat(INF) IF_SUMS(, splat(0)) IF_COUNTS(, splat(INF))};
  return x;
}

INLINE value only_where(mask holds, value x) {
  x.cost = or_inf(holds, x.cost);
  IF_SUMS(x.mantissa = or_zero(holds, x.mantissa);)
  IF_COUNTS(x.mistakes = or_inf(holds, x.mistakes);)
  return x;
}

INLINE value times(value a, value b) {
  a.cost += b.cost;
  IF_SUMS(a.mantissa *= b.mantissa;)
  IF_COUNTS(a.mistakes += b.mistakes;)
  return a;
}

INLINE value marked(value x, vec mistakes) {
  IF_COUNTS(x.mistakes += mistakes;)
  return (void)mistakes, x;
}

/* 2^-n for a whole number n; 0 if that is too small, or if n is the NaN of inf - inf. */
INLINE vec halved(vec n) {
  return from_bits(as_bits(ROUNDER + EXPONENT_BIAS - vec_min(n, splat(EXPONENT_BIAS))) << MANTISSA_BITS);
}

INLINE value plus(value a, value b) {
#if EBM_COUNTS
  const vec fewest = vec_min(a.mistakes, b.mistakes);
  a = only_where((mask)(a.mistakes == fewest), a), b = only_where((mask)(b.mistakes == fewest), b);
  a.mistakes = fewest;
#endif
  const vec least = vec_min(a.cost, b.cost);
  IF_SUMS(a.mantissa = multiply_add(a.mantissa, halved(a.cost - least), b.mantissa * halved(b.cost - least));)
  a.cost = least;
  return a;
}

/* The same value with a mantissa from 1 to 2, as it is stored. */
INLINE value normalised(value x) {
#if EBM_SUMS
  const mask exponent = as_bits(x.mantissa) >> MANTISSA_BITS;
  x.cost -= from_bits(exponent + as_bits(splat(ROUNDER))) - (ROUNDER + EXPONENT_BIAS);
  x.mantissa = from_bits(as_bits(x.mantissa) - ((exponent - EXPONENT_BIAS) << MANTISSA_BITS));
#endif
  return x;
}

/* The whole number n for which exp(-x) is exp(`rest`) 2^-n, with `rest` near 0. Of inf or a vast x, only n counts. */
INLINE vec whole_halvings(vec x, vec *rest) {
  /* The first part of ln 2 has so few bits that its multiples are exact. */
  const real ln2_high = EBM_DOUBLE ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  const real ln2_low = EBM_DOUBLE ? 0x1.a39ef35793c76p-33 : 0x1.7f7d1cp-20;
  const vec n = multiply_add(x, splat((real)(1 / LN2)), splat(ROUNDER)) - ROUNDER;
  const vec left = multiply_add(n, splat(ln2_low), multiply_add(n, splat(ln2_high), -x));
  return *rest = or_zero((mask)(left * left < 1), left), n;
}

INLINE value weight_of(vec energy, real beta) {
  value x = one_value();
#if EBM_SUMS
  vec rest;
  x.cost = whole_halvings(energy * beta, &rest), x.mantissa = exp_near_zero(rest);
#else
  x.cost = energy, (void)beta;
#endif
  IF_COUNTS(x.mistakes = blend((mask)(energy < INF), splat(0), splat(INF));)
  return x;
}

/* The soft minimum that one lane stands for. */
INLINE double energy_in(value x, int lane, double beta) {
  const double cost = in_lane(x.cost, lane);
  IF_SUMS(if (cost < INF) return (cost * LN2 - log((double)in_lane(x.mantissa, lane))) / beta;)
  return (void)beta, cost;
}

/* A sum's marginal on its way to the terms. For min-sum `rate` is what is left of it, and otherwise it is per unit of
 * the sum's mantissa. */
typedef struct {
  value sum;
  vec rate;
} Flow;

INLINE Flow flow_into(value sum, vec marginal) {
  Flow flow = {sum, marginal IF_SUMS(/ sum.mantissa)};
  IF_SUMS(flow.rate = or_zero((mask)(marginal != 0), flow.rate);)
  return flow;
}

/* Leaves nothing for later terms, once the lanes of `taker` have had their share. */
INLINE void stop_flow(Flow *flow, mask taker) { (void)taker, flow->rate = splat(0); }

/* The share of one term. Where nothing flows, the values may be any bits at all. */
INLINE vec take(Flow *flow, value term) {
#if EBM_SUMS
  const mask counts = (mask)(flow->rate != 0) IF_COUNTS(&(mask)(term.mistakes == flow->sum.mistakes));
  return or_zero(counts, flow->rate * term.mantissa * halved(term.cost - flow->sum.cost));
#else
  const mask attains = (mask)(term.cost == flow->sum.cost) IF_COUNTS(&(mask)(term.mistakes == flow->sum.mistakes));
  const vec share = or_zero(attains, flow->rate);
  flow->rate -= share;
  return share;
#endif
}
