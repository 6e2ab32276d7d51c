/* The semiring for the derivations that are wrong, for C and CUDA. It is built on whichever semirings.h has defined,
 * and with EBM_WRONG it takes over that file's names.
 *
 * Each arc adds a whole number of `errors`. A value splits its derivations into the *tight* ones, which have the
 * fewest, and the *loose* rest, and has a sum over each. No sum is ever subtracted, so the wrong derivations keep their
 * digits however unlikely they are. */
#if EBM_WRONG
#define IF_WRONG(...) __VA_ARGS__

typedef value Part;
typedef struct {
  Part tight, loose;
  vec errors;
} Pair;

INLINE Pair pair_zero(void) {
  Pair x = {zero_value(), zero_value(), splat(INF)};
  return x;
}

INLINE Pair pair_one(void) {
  Pair x = {one_value(), zero_value(), splat(0)};
  return x;
}

INLINE Pair pair_weight(vec energy, real beta) {
  Pair x = {weight_of(energy, beta), zero_value(), blend((mask)(energy < INF), splat(0), splat(INF))};
  return x;
}

/* An entry of a table of mistakes is 4 times the errors, plus the mistakes that EBM_COUNTS counts; mirrors passes.py. */
INLINE Pair pair_marked(Pair x, vec entry) {
  const vec errors = multiply_add(entry, splat((real)0.25), splat(ROUNDER)) - ROUNDER;
  return x.tight = marked(x.tight, entry - 4 * errors), x.errors += errors, x;
}

INLINE Pair pair_where(mask holds, Pair x) {
  Pair kept = {only_where(holds, x.tight), only_where(holds, x.loose), blend(holds, x.errors, splat(INF))};
  return kept;
}

INLINE Pair pair_normalised(Pair x) { return x.tight = normalised(x.tight), x.loose = normalised(x.loose), x; }

/* These two are long, and generated code has many of them. */
FUNCTION Pair pair_times(Pair a, Pair b) {
  const Part loose = plus(times(a.loose, plus(b.tight, b.loose)), times(a.tight, b.loose));
  Pair x = {times(a.tight, b.tight), loose, a.errors + b.errors};
  return x;
}

FUNCTION Pair pair_plus(Pair a, Pair b) {
  const vec fewest = vec_min(a.errors, b.errors);
  const Part tight = plus(only_where((mask)(a.errors == fewest), a.tight), only_where((mask)(b.errors == fewest), b.tight));
  const Part passed = plus(only_where((mask)(a.errors != fewest), a.tight), only_where((mask)(b.errors != fewest), b.tight));
  Pair x = {tight, plus(plus(a.loose, b.loose), passed), fewest};
  return x;
}

/* The same derivations, of which just those with more than so many errors are loose. None may have fewer. */
INLINE Pair loose_above(Pair x, vec errors) {
  Pair none = {zero_value(), zero_value(), errors};
  return pair_plus(x, none);
}

/* A marginal on its way to the terms. `taken` is the part of the last term's share that its own loose sum has. */
typedef struct {
  Flow tight, loose;
  vec errors, marginal, taken;
} PairFlow;

/* `set_loose` must follow. */
INLINE PairFlow pair_flow(Pair sum, vec marginal) {
  PairFlow flow = {{sum.tight, splat(0)}, {sum.loose, splat(0)}, sum.errors, marginal, splat(0)};
  return flow;
}

/* Says how much of the marginal is that of the loose sum. */
INLINE void set_loose(PairFlow *flow, vec loose) {
  flow->tight = flow_into(flow->tight.sum, or_zero((mask)(flow->tight.sum.cost < INF), flow->marginal - loose));
  flow->loose = flow_into(flow->loose.sum, loose);
}

FUNCTION vec pair_take(PairFlow *flow, Pair term) {
  const vec level = take(&flow->tight, only_where((mask)(term.errors == flow->errors), term.tight));
  const vec passed = take(&flow->loose, only_where((mask)(term.errors != flow->errors), term.tight));
  flow->taken = take(&flow->loose, term.loose);
  return level + passed + flow->taken;
}

/* Of what was `taken` by the product of two factors, the part in which the first is loose. Leaves that of the second. */
FUNCTION vec split_loose(PairFlow *flow, Pair first, Pair second) {
  const Part former = times(first.loose, second.tight), latter = times(first.tight, second.loose);
  const Part both = times(first.loose, second.loose);
  Flow cases = flow_into(plus(plus(former, latter), both), flow->taken);
  const vec of_former = take(&cases, former), of_latter = take(&cases, latter), of_both = take(&cases, both);
  flow->taken = of_latter + of_both;
  return of_former + of_both;
}

INLINE void pair_stop(PairFlow *flow, mask taker) {
  stop_flow(&flow->tight, taker), stop_flow(&flow->loose, taker);
  flow->taken = or_zero(taker, flow->taken);
}

#define value Pair
#define Flow PairFlow
#define zero_value pair_zero
#define one_value pair_one
#define weight_of pair_weight
#define marked pair_marked
#define only_where pair_where
#define normalised pair_normalised
#define times pair_times
#define plus pair_plus
#define flow_into pair_flow
#define take pair_take
#define stop_flow pair_stop
#define is_nonzero(x) (mask)((x).errors < INF)
#define counted(x) (x).loose

#define PART_PLANES (1 + EBM_SUMS + EBM_COUNTS)
#define EACH_OF_PART(STEP, part, first) \
  STEP(part.cost, first);               \
  IF_SUMS(STEP(part.mantissa, first + 1);) IF_COUNTS(STEP(part.mistakes, first + PART_PLANES - 1);)
#undef PLANES
#undef EACH_PLANE
#define PLANES (2 * PART_PLANES + 1)
#define EACH_PLANE(STEP) EACH_OF_PART(STEP, tight, 0) EACH_OF_PART(STEP, loose, PART_PLANES) STEP(errors, PLANES - 1);

#else
#define IF_WRONG(...)
#define is_nonzero(x) (mask)((x).cost < INF)
#define counted(x) (x) /* the sum that a query asks for */
#endif
