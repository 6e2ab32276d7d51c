/* Scaled forward-backward (Rabiner 1989), one sequence in each SIMD lane. It is the recursion of scaled.h, in the
 * layout of lanes.h. A sequence that underflows gets NaN, and the caller redoes it in log space.
 *
 * A `vec` holds one label's number for LANES sequences. Each lane takes a run of positions, so step t is the t-th
 * position of every lane, and a lane restarts where no transition leads in. A run that starts or ends within a sample
 * gets its message there from segments.h. Messages are probabilities, made of potentials: exp(-beta energy), shifted so
 * that the largest is 1. Below MIN_SAFE they may have underflowed. */
#ifndef EBM_CHAIN_LANES_SCALED_H
#define EBM_CHAIN_LANES_SCALED_H

#include "segments.h"

/* The backward pass adds up the pairwise marginals after this many steps, while they are in the L1 cache. */
#define STEPS_AT_ONCE 16

/* What the forward pass saves for each step. */
typedef struct {
  vec inverse;  /* 1 / the sum of the forward message */
  vec incoming; /* the previous step's inverse, or 0 where no transition leads in */
  vec labels[]; /* [2, labels]: the unary potentials, and then the unnormalised forward message */
} Step;

INLINE int64_t step_vectors(int64_t labels) { return 2 + 2 * labels; }

INLINE Step *step_at(const void *steps, int64_t t, int64_t labels) {
  return (Step *)((vec *)steps + t * step_vectors(labels));
}

/* The bytes that the forward pass saves. The messages that enter the lanes come first, as a step of their own. */
INLINE int64_t saved_step_bytes(int64_t steps, int64_t labels) {
  return (steps + 1) * step_vectors(labels) * sizeof(vec);
}

/* Each lane's part of its sample's free energy so far, which is shifts - log(scales) / beta. */
typedef struct {
  double shifts[LANES], scales[LANES];
  int64_t samples[LANES]; /* -1 for none */
} Totals;

/* So many normalisers, each at least MIN_SAFE, multiply in a double without underflow. */
#define STEPS_IN_A_SCALE (EBM_DOUBLE ? 1 : 8)

INLINE void flush_total(Totals *totals, int n, real beta, double *values) {
  if (totals->samples[n] >= 0) values[totals->samples[n]] += totals->shifts[n] - log(totals->scales[n]) / beta;
  totals->shifts[n] = 0, totals->scales[n] = 1;
}

/* Sets each sample's free energy, or NaN where underflow may have cost a digit. `saved` takes a `Step` for each step,
 * and may be NULL. */
static void forward_lanes(const Chains *chains, const Segments *segments, real beta, Transition *transition,
                          void *saved, double *values) {
  const LanePlan *plan = &segments->lanes;
  const int64_t labels = chains->labels, end = chains->starts[chains->samples] * labels;
  vec energies[LANE_LABELS], arrivals[2][LANE_LABELS] = {0}, last_two[2 * (2 + 2 * LANE_LABELS)];
  Cursor cursor = first_cursor(plan);
  Totals totals;
  if (chains->link_count) use_potentials(transition, chains, 0, beta);
  const real link_minimum = chains->link_count && transition->minimum < INF ? transition->minimum : 0;
  memset(values, 0, chains->samples * sizeof *values);
  EACH_LANE(n) totals.samples[n] = -1, flush_total(&totals, n, beta, values);
  Step *before = saved ? saved : last_two;
  before->inverse = splat(1);
  for (int64_t k = 0; k < labels; k++)
    before->labels[labels + k] = segments->is_cut ? segments->entering[k] : splat(0), arrivals[1][k] = splat(1);
  for (int64_t t = 0; t < plan->steps && !should_stop(labels * labels * LANES); t++) {
    Step *here = saved ? step_at(saved, t + 1, labels) : step_at(last_two, (t + 1) % 2, labels);
    vec *unary = here->labels, *leaving = unary + labels, *arriving = arrivals[t % 2];
    EACH_LANE_IN(n, advance(&cursor, chains, plan, t))
      if (totals.samples[n] != cursor.samples[n])
        flush_total(&totals, n, beta, values), totals.samples[n] = cursor.samples[n];
    const vec restarts = cursor.restarts;
    load_transposed(energies, chains->unary, cursor.offsets, labels, end);
    vec minimum = splat(INF), smallest = splat(1), sum = splat(0);
    for (int64_t k = 0; k < labels; k++) minimum = vec_min(minimum, energies[k]);
    const vec incoming = here->incoming = before->inverse * (1 - restarts);
    if (chains->link_count)
      sum_product_lanes(arriving, before->labels + labels, transition->potentials, labels, labels);
    for (int64_t k = 0; k < labels; k++) {
      __builtin_prefetch(step_at(here, PREFETCH_STEPS, labels)->labels + 2 * k);
      vec potential = exp_or_zero((minimum - energies[k]) * beta), arrives = arriving[k] * incoming + restarts;
      smallest = vec_min(smallest, arrives);
      arriving[k] = arrives, unary[k] = potential, sum += leaving[k] = potential * arrives;
    }
    const mask is_safe = (mask)(sum >= splat(MIN_SAFE));
    here->inverse = blend(is_safe, 1 / sum, splat(0));
    const unsigned doubtful = lanes_where(~is_safe | (mask)(smallest < splat(MIN_SAFE)));
    for (int64_t k = 0; doubtful && k < labels; k++)
      unary[k] = blend((mask)(arriving[k] >= splat(MIN_SAFE)), unary[k], splat(0));
    EACH_LANE_IN(n, doubtful) {
      const real *now = (real *)arriving + n, *earlier = (real *)arrivals[(t + 1) % 2] + n;
      double *value = &values[cursor.samples[n]];
      if (!is_safe[n] || (!isnan(*value) && !small_entries_are_impossible(chains, cursor.offsets[n] / labels, earlier,
                                                                          now, LANES, transition)))
        *value = NAN;
    }
    const vec of_link = link_minimum * (1 - restarts), scale = blend(is_safe, sum, splat(1));
    EACH_LANE(n) totals.shifts[n] += (double)minimum[n] + of_link[n], totals.scales[n] *= scale[n];
    if (t % STEPS_IN_A_SCALE == 0)
      EACH_LANE(n) if (totals.scales[n] < 1e-150 || totals.scales[n] > 1e150) flush_total(&totals, n, beta, values);
    before = here;
  }
  EACH_LANE(n) flush_total(&totals, n, beta, values);
}

/* `pairs[j][k]` sums the marginals of label j followed by k, still without the transition's potential. `ratios` are the
 * backward messages of the pending steps, times their unary potentials. A tile takes this many columns. */
#define PAIR_COLUMNS 6
#define PAIR_WIDTH (LANE_LABELS + PAIR_COLUMNS)
typedef vec PairRow[PAIR_WIDTH];

/* `add_pairs_lanes` for two rows and `size` columns, from column k on. */
INLINE void pair_tile(PairRow *pairs, const vec *leaving, int64_t stride, PairRow *ratios, int steps, int64_t k,
                      int size) {
  vec sums[2][PAIR_COLUMNS];
  UNROLL for (int c = 0; c < size; c++) sums[0][c] = sums[1][c] = splat(0);
  for (int i = 0; i < steps; i++, leaving -= stride)
    UNROLL for (int c = 0; c < size; c++) UNROLL for (int r = 0; r < 2; r++)
      sums[r][c] += leaving[r] * ratios[i][k + c];
  UNROLL for (int r = 0; r < 2; r++) UNROLL for (int c = 0; c < size; c++) pairs[r][k + c] += sums[r][c];
}

/* pairs[j][k] += the sum over i of ratios[i][k] times the forward message for label j, i steps before `last`. With an
 * odd number of labels, a spare row of `pairs` takes the surplus. */
static void add_pairs_lanes(PairRow *pairs, const Step *last, PairRow *ratios, int steps, int64_t labels) {
  for (int64_t k = 0, size; k < labels; k += size) {
    size = PAIR_COLUMNS - ((labels - k) % (PAIR_COLUMNS - 1) == 0); /* two sizes fit most numbers exactly */
    for (int64_t j = 0; j < labels; j += 2)
      if (size == PAIR_COLUMNS)
        pair_tile(pairs + j, last->labels + labels + j, step_vectors(labels), ratios, steps, k, PAIR_COLUMNS);
      else
        pair_tile(pairs + j, last->labels + labels + j, step_vectors(labels), ratios, steps, k, PAIR_COLUMNS - 1);
  }
}

/* `pairs` is flushed after this many rounds of STEPS_AT_ONCE steps. A longer sum would lose digits. */
#define ROUNDS_IN_A_SUM 64

/* Adds the pairwise marginals to the gradient of the transition table, and clears them. */
static void flush_pairs(PairRow *pairs, real weight, Transition *transition, const Chains *chains) {
  Row *gradient = pending_gradient(transition, chains);
  for (int64_t j = 0; j < chains->labels; j++)
    for (int64_t k = 0; k < chains->labels; k++) {
      gradient[j].at[k] += weight * (transition->potentials[j].at[k] * sum_lanes(pairs[j][k]));
      pairs[j][k] = splat(0);
    }
}

/* Adds `weights` times the marginals to the gradients. A sample that underflowed must have the weight 0. Returns 0 if
 * there is no memory. */
static int backward_lanes(const Chains *chains, const Segments *segments, real beta, const double *weights,
                          Transition *transition, const void *saved, real *unary_gradient) {
  const LanePlan *plan = &segments->lanes;
  const int64_t labels = chains->labels, end = chains->starts[chains->samples] * labels;
  double largest = 0; /* weights are divided by this in the recursion, so that they cannot overflow */
  for (int64_t sample = 0; sample < chains->samples; sample++)
    if (weights[sample] != 0 && !(fabs(weights[sample]) <= largest)) largest = fabs(weights[sample]);
  if (largest == 0) return 1;
  const size_t bytes = (STEPS_AT_ONCE + labels + 1) * sizeof(PairRow);
  PairRow *ratios = allocate_lines(bytes);
  if (!ratios) return 0;
  PairRow *pairs = ratios + STEPS_AT_ONCE;
  memset(ratios, 0, bytes);
  if (chains->link_count) use_potentials(transition, chains, 0, beta);
  const Row *transpose = chains->link_count ? transposed(transition, transition->potentials, labels) : NULL;
  /* A label's marginal is `backward` times its forward message. */
  vec backward[LANE_LABELS] = {0}, marginals[LANE_LABELS] = {0}, lane_weights = splat(0), next_incoming = splat(0);
  for (int64_t k = 0; segments->is_cut && k < labels; k++) next_incoming += backward[k] = segments->exiting[k];
  Cursor cursor = last_cursor(chains, plan);
  int pending = 0;
  int64_t rounds = 0;
  for (int64_t t = plan->steps - 1; t >= 0 && !should_stop(2 * labels * labels * LANES); t--) {
    const Step *here = step_at(saved, t + 1, labels);
    const vec *unary = here->labels, *leaving = unary + labels;
    EACH_LANE_IN(n, retreat(&cursor, chains, plan, t)) lane_weights[n] = (real)(weights[cursor.samples[n]] / largest);
    vec terminal = blend((mask)(next_incoming == splat(0)), lane_weights * here->inverse, splat(0)),
        correction = splat(1);
    if (!pending) { /* normalise again, since rounding would add up along a long chain */
      vec sum = splat(0);
      for (int64_t k = 0; k < labels; k++) sum += leaving[k] * (backward[k] + terminal);
      correction = blend((mask)(sum != splat(0)), lane_weights / sum, splat(0));
    }
    for (int64_t k = 0; k < labels; k++) {
      __builtin_prefetch(step_at(here, -PREFETCH_STEPS, labels)->labels + 2 * k);
      vec factor = (backward[k] + terminal) * correction;
      marginals[k] = leaving[k] * factor * (real)largest;
      ratios[pending][k] = unary[k] * factor * here->incoming;
    }
    add_transposed(unary_gradient, marginals, cursor.offsets, labels, end);
    next_incoming = here->incoming;
    if (!transpose) continue;
    sum_product_lanes(backward, ratios[pending], transpose, labels, labels);
    if (++pending < STEPS_AT_ONCE && t) continue;
    if (transition->gradients) {
      add_pairs_lanes(pairs, step_at(saved, t + pending - 1, labels), ratios, pending, labels);
      if (++rounds % ROUNDS_IN_A_SUM == 0 || !t) flush_pairs(pairs, (real)largest, transition, chains);
    }
    pending = 0;
  }
  free_lines(ratios);
  return 1;
}

#endif
