/* The recursion of scaled.h on samples abreast; see lanes.h. */
#ifndef EBM_CHAIN_ABREAST_H
#define EBM_CHAIN_ABREAST_H

#include "lanes.h"
#include "scaled.h"

/* The backward pass adds up the pairs' marginals after this many steps, while they are in the nearest cache. */
#define STEPS_AT_ONCE 16

/* What the forward pass keeps for each step. */
typedef struct {
  vec inverse;   /* of the sum of what leaves */
  vec incoming;  /* the step before's inverse, or 0 where there is no link */
  vec labels[];  /* the odds of each label alone, and then with what arrives: what leaves */
} Step;

INLINE int64_t step_vectors(int64_t labels) { return 2 + 2 * labels; }

INLINE Step *step_at(const void *steps, int64_t t, int64_t labels) {
  return (Step *)((vec *)steps + t * step_vectors(labels));
}

#define LABELS_AT_ONCE 12

INLINE void product_tile(vec *restrict out, const vec *in, const Row *table, int64_t labels, int64_t first, int size) {
  vec sums[LABELS_AT_ONCE];
  UNROLL_TILE for (int k = 0; k < size; k++) sums[k] = splat(0);
  for (int64_t j = 0; j < labels; j++)
    UNROLL_TILE for (int k = 0; k < size; k++) sums[k] += in[j] * table[j].at[first + k];
  UNROLL_TILE for (int k = 0; k < size; k++) out[first + k] = sums[k];
}

/* out[k] = the sum over j of in[j] table[j][k]. Tiles are of about one size, since a small one is slow. */
static void product_abreast(vec *restrict out, const vec *in, const Row *table, int64_t labels) {
  for (int first = 0, tiles = ((int)labels + LABELS_AT_ONCE - 1) / LABELS_AT_ONCE; tiles; tiles--) {
    int size = ((int)labels - first) / tiles;
#define TILE(size) case size: product_tile(out, in, table, labels, first, size); break;
    switch (size) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12) }
#undef TILE
    first += size;
  }
}

/* Sets each sample's free energy, or NaN where underflow may have cost a digit. `kept` may be NULL. */
static void forward_abreast(const Chains *chains, const Runs *runs, real beta, Link *link, void *kept, double *values) {
  const int64_t labels = chains->labels, *starts = chains->starts, end = starts[chains->samples] * labels;
  vec energies[ABREAST_WIDTH], arrivals[2][ABREAST_WIDTH] = {0}, last_two[2 * (2 + 2 * ABREAST_WIDTH)];
  Cursor cursor = first_cursor(runs);
  const int64_t *samples = cursor.samples, *offsets = cursor.offsets;
  double scales[LANES];
  if (chains->link_count) use_factors(link, chains, 0, beta);
  memset(values, 0, chains->samples * sizeof *values);
  EACH_LANE(n) scales[n] = 1;
  const Step *before = NULL;
  for (int64_t t = 0; t < runs->steps && !should_stop(labels * labels * LANES); t++) {
    Step *here = kept ? step_at(kept, t, labels) : step_at(last_two, t % 2, labels);
    vec *own = here->labels, *leaving = own + labels, *arriving = arrivals[t % 2];
    advance(&cursor, chains, runs, t);
    const vec unlinked = cursor.unlinked;
    load_abreast(energies, chains->unary, offsets, labels, end);
    vec least = splat(INF), smallest = splat(1), sum = splat(0);
    for (int64_t k = 0; k < labels; k++) least = lesser(least, energies[k]);
    const vec incoming = here->incoming = (t ? before->inverse : splat(0)) * (1 - unlinked);
    if (t && chains->link_count) product_abreast(arriving, before->labels + labels, link->factors, labels);
    for (int64_t k = 0; k < labels; k++) {
      __builtin_prefetch(step_at(here, STEPS_AHEAD, labels)->labels + 2 * k);
      vec odds = exp_or_zero((least - energies[k]) * beta), arrives = arriving[k] * incoming + unlinked;
      smallest = lesser(smallest, arrives);
      arriving[k] = arrives, own[k] = odds, sum += leaving[k] = odds * arrives;
    }
    here->inverse = pick((mask)(sum >= splat(SAFE)), 1 / sum, splat(0));
    if (least_lane(smallest) < SAFE) {
      for (int64_t k = 0; k < labels; k++) own[k] = pick((mask)(arriving[k] >= splat(SAFE)), own[k], splat(0));
      EACH_LANE(n) {
        const real *now = (real *)arriving + n, *earlier = (real *)arrivals[(t + 1) % 2] + n;
        if (smallest[n] < SAFE && !isnan(values[samples[n]]) &&
            !small_entries_are_impossible(chains, offsets[n] / labels, earlier, now, LANES, link))
          values[samples[n]] = NAN;
      }
    }
    EACH_LANE(n) {
      if (offsets[n] == end) continue;
      double *value = values + samples[n];
      *value += sum[n] >= SAFE ? (double)least[n] + (unlinked[n] ? 0 : link->least) : NAN;
      scales[n] *= sum[n];
      if (scales[n] < 1e-150 || scales[n] > 1e150 || offsets[n] + labels == starts[samples[n] + 1] * labels)
        *value -= log(scales[n]) / beta, scales[n] = 1;
    }
    before = here;
  }
}

#define PAIR_COLUMNS 6
#define PAIR_WIDTH (ABREAST_WIDTH + PAIR_COLUMNS)
typedef vec PairRow[PAIR_WIDTH];

/* Two rows of pairs, from column k on. */
INLINE void pair_tile(PairRow *pairs, const vec *leaving, int64_t stride, PairRow *ratios, int steps, int64_t k,
                      int size) {
  vec sums[2][PAIR_COLUMNS];
  UNROLL for (int c = 0; c < size; c++) sums[0][c] = sums[1][c] = splat(0);
  for (int i = 0; i < steps; i++, leaving -= stride)
    UNROLL for (int c = 0; c < size; c++) UNROLL for (int r = 0; r < 2; r++)
      sums[r][c] += leaving[r] * ratios[i][k + c];
  UNROLL for (int r = 0; r < 2; r++) UNROLL for (int c = 0; c < size; c++) pairs[r][k + c] += sums[r][c];
}

/* pairs[j][k] += the sum over i of what leaves label j at the step i before `last`, times ratios[i][k].
 * With an odd number of labels, a spare row of pairs takes what begins the next step. */
static void add_pairs_abreast(PairRow *pairs, const Step *last, PairRow *ratios, int steps, int64_t labels) {
  for (int64_t k = 0, size; k < labels; k += size) {
    size = PAIR_COLUMNS - ((labels - k) % (PAIR_COLUMNS - 1) == 0); /* two sizes fit most numbers exactly */
    for (int64_t j = 0; j < labels; j += 2)
      if (size == PAIR_COLUMNS)
        pair_tile(pairs + j, last->labels + labels + j, step_vectors(labels), ratios, steps, k, PAIR_COLUMNS);
      else
        pair_tile(pairs + j, last->labels + labels + j, step_vectors(labels), ratios, steps, k, PAIR_COLUMNS - 1);
  }
}

/* A longer sum would lose digits. */
#define ROUNDS_IN_A_SUM 64

/* Adds the pairs to the link's gradient, and clears them. */
static void hand_over_pairs(PairRow *pairs, real weight, Link *link, const Chains *chains) {
  Row *gradient = link_gradient(link, chains);
  for (int64_t j = 0; j < chains->labels; j++)
    for (int64_t k = 0; k < chains->labels; k++) {
      gradient[j].at[k] += weight * (link->factors[j].at[k] * sum_lanes(pairs[j][k]));
      pairs[j][k] = splat(0);
    }
}

/* Add `weights` times the marginals. A sample that the forward pass refused must have the weight 0. */
static int backward_abreast(const Chains *chains, const Runs *runs, real beta, const double *weights, Link *link,
                            const void *kept, real *unary_gradient) {
  const int64_t labels = chains->labels, *starts = chains->starts, end = starts[chains->samples] * labels;
  double largest = 0; /* weights go through the recursion as shares of this, so that they cannot overflow */
  for (int64_t sample = 0; sample < chains->samples; sample++)
    if (weights[sample] != 0 && !(fabs(weights[sample]) <= largest)) largest = fabs(weights[sample]);
  if (largest == 0) return 1;
  const size_t bytes = (STEPS_AT_ONCE + labels + 1) * sizeof(PairRow);
  PairRow *ratios = allocate_lines(bytes);
  if (!ratios) return 0;
  PairRow *pairs = ratios + STEPS_AT_ONCE;
  memset(ratios, 0, bytes);
  if (chains->link_count) use_factors(link, chains, 0, beta);
  const Row *transpose = chains->link_count ? transposed(link, link->factors, labels) : NULL;
  /* `onward` times what leaves a label is its marginal. */
  vec onward[ABREAST_WIDTH] = {0}, marginals[ABREAST_WIDTH] = {0}, shares = splat(0), linked_after = splat(0);
  int64_t samples[LANES], offsets[LANES];
  EACH_LANE(n) samples[n] = runs->firsts[n + 1];
  int gathered = 0;
  int64_t rounds = 0;
  for (int64_t t = runs->steps - 1; t >= 0 && !should_stop(2 * labels * labels * LANES); t--) {
    const Step *here = step_at(kept, t, labels);
    const vec *own = here->labels, *leaving = own + labels;
    EACH_LANE(n) {
      int64_t at = starts[runs->firsts[n]] + t;
      offsets[n] = at < starts[runs->firsts[n + 1]] ? at * labels : end;
      while (offsets[n] != end && at < starts[samples[n]]) shares[n] = (real)(weights[--samples[n]] / largest);
    }
    vec fresh = pick((mask)(linked_after == splat(0)), shares * here->inverse, splat(0)), correction = splat(1);
    if (!gathered) { /* rounding would add up along a long chain */
      vec total = splat(0);
      for (int64_t k = 0; k < labels; k++) total += leaving[k] * (onward[k] + fresh);
      correction = pick((mask)(total != splat(0)), shares / total, splat(0));
    }
    for (int64_t k = 0; k < labels; k++) {
      __builtin_prefetch(step_at(here, -STEPS_AHEAD, labels)->labels + 2 * k);
      vec factor = (onward[k] + fresh) * correction;
      marginals[k] = leaving[k] * factor * (real)largest;
      ratios[gathered][k] = own[k] * factor * here->incoming;
    }
    add_abreast(unary_gradient, marginals, offsets, labels, end);
    linked_after = here->incoming;
    if (!t || !transpose) continue;
    product_abreast(onward, ratios[gathered], transpose, labels);
    if (++gathered < STEPS_AT_ONCE && t > 1) continue;
    if (link->gradients) {
      add_pairs_abreast(pairs, step_at(kept, t + gathered - 2, labels), ratios, gathered, labels);
      if (++rounds % ROUNDS_IN_A_SUM == 0 || t == 1) hand_over_pairs(pairs, (real)largest, link, chains);
    }
    gathered = 0;
  }
  free(ratios);
  return 1;
}

#endif
