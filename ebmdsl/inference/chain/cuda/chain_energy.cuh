/* The chain recursion on energies: min-sum for beta = inf, else log-sum-exp. Min-sum rounds exactly as
 * ../chain/energy.h does, so both find the same best path.
 *
 * A thread holds its label's `counted` paths, those of the set. Over `wrong` it also holds the `agreeing` ones, which
 * have not yet differed from the labels; messages then have those as layer 0, and the counted ones as layer 1. */
#ifndef EBM_CHAIN_ENERGY_CUH
#define EBM_CHAIN_ENERGY_CUH

#include "chain_block.cuh"

INLINE i64 agreeing_row(i64 at) { return 2 * at; }

INLINE i64 counted_row(const Chains &chains, i64 at) { return chains.over == OVER_WRONG ? 2 * at + 1 : at; }

INLINE real soft_least_of_block(real energy, real beta) {
  real least = over_block<Least>(energy);
  return beta == INF ? least : soft_least(least, over_block<Sum>(odds_of(energy, least, beta)), beta);
}

/* The sum of the odds of all ways from the row `before` to this thread's label. */
INLINE real odds_of_ways(const Chains &chains, const real *before, i32 index, real least, real beta) {
  if (!(least < INF)) return 0;
  const real *column = chains.links + table_start(chains, index) + threadIdx.x;
  real odds = 0;
#pragma unroll 4
  for (int j = 0; j < chains.labels; j++) odds += odds_of(before[j] + column[j * chains.labels], least, beta);
  return odds;
}

INLINE real through_link(const Chains &chains, real leaving, i32 index, real beta, int staged) {
  if (index == NO_LINK) return soft_least_of_block(leaving, beta);
  const real *before = share(leaving);
  real least = row_times_table<Least>(chains, before, chains.links, staged, index);
  return beta == INF ? least : soft_least(least, odds_of_ways(chains, before, index, least, beta), beta);
}

/* Messages are shifted to a least entry of 0, and the shifts add up in double, so a long chain loses no digits. */
INLINE double energy_forward(const Chains &chains, i64 first, i64 end, real beta, int staged, Messages kept) {
  stage(chains.links, staged);
  bool in_pairs = chains.over == OVER_WRONG;
  real counted = in_pairs ? INF : 0, agreeing = in_pairs ? 0 : INF, coming = unary_energy(chains, first, threadIdx.x);
  double total = 0;
  for (i64 at = first; at < end; at++) {
    real energy = coming;
    if (at + 1 < end) coming = unary_energy(chains, at + 1, threadIdx.x); /* a step early, to hide the wait */
    if (at > first) {
      counted = through_link(chains, counted, chains.link_at[at], beta, staged);
      if (in_pairs) agreeing = through_link(chains, agreeing, chains.link_at[at], beta, staged);
    }
    if (in_pairs) {
      store_own(chains, kept.arriving, agreeing_row(at), agreeing);
      store_own(chains, kept.arriving, counted_row(chains, at), counted);
    }
    /* The row's own least energy goes first: a large one would round away what arrives. */
    real floor = over_block<Least>(energy);
    if (!(floor < INF)) return INF;
    counted += energy - floor;
    agreeing += energy - floor;
    if (differs(chains, at, threadIdx.x)) counted = soft_pair(agreeing, counted, beta), agreeing = INF;
    real shift = over_block<Least>(counted);
    if (in_pairs && !(shift < INF)) shift = over_block<Least>(agreeing);
    if (!(shift < INF)) return INF;
    counted -= shift;
    agreeing -= shift;
    total += (double)floor + shift;
    store_own(chains, kept.leaving, counted_row(chains, at), counted);
    if (in_pairs) store_own(chains, kept.leaving, agreeing_row(at), agreeing);
  }
  return total + soft_least_of_block(counted, beta);
}

/* This thread's share of `mass`, in proportion to exp(-beta energy). */
INLINE real portion_of(real mass, real energy, real beta) {
  real odds = odds_of(energy, over_block<Least>(energy), beta), sum = over_block<Sum>(odds);
  return sum > 0 ? odds * (mass / sum) : 0;
}

/* Passes one layer's probability back through a link. Each label's predecessors are normalised afresh: with huge
 * energies the stored soft minimum has lost the digits that would do it. */
INLINE real pass_back(const Chains &chains, real mass, real left_before, i32 index, real beta, real weight, int staged,
                      LinkGradient gradient) {
  if (index == NO_LINK) return portion_of(over_block<Sum>(mass), left_before, beta);
  const real *before = share(left_before);
  real *leasts = shared_row(1), *scales = shared_row(2), *masses = shared_row(3);
  real least = row_times_table<Least>(chains, before, chains.links, 0, index);
  real odds = odds_of_ways(chains, before, index, least, beta);
  leasts[threadIdx.x] = least;
  scales[threadIdx.x] = odds > 0 ? mass / odds : 0;
  masses[threadIdx.x] = 0;
  __syncthreads();
  /* Now a warp for each row of the table, so that neighbouring lanes still read neighbouring entries. */
  for (int j = threadIdx.x / WARP; j < chains.labels; j += blockDim.x / WARP) {
    if (!(before[j] < INF)) continue;
    real sum = 0;
    for (int k = threadIdx.x % WARP; k < chains.labels; k += WARP) {
      i64 entry = table_start(chains, index) + j * chains.labels + k;
      real joint = odds_of(before[j] + chains.links[entry], leasts[k], beta) * scales[k];
      if (staged)
        staged_tables()[entry] += joint;
      else if (joint != 0)
        add_to_link(gradient, entry, weight * joint);
      sum += joint;
    }
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) masses[j] = sum;
  }
  __syncthreads();
  return masses[threadIdx.x];
}

/* Adds `weight` times the marginals of a sample whose soft minimum is finite. Here the room for staged tables
 * collects their gradient, which reaches global memory once, at the end. */
INLINE void energy_backward(const Chains &chains, i64 first, i64 end, real beta, real weight, int staged, Messages kept,
                            real *unary_gradient, LinkGradient gradient) {
  stage(nullptr, staged);
  real counted = portion_of(1, load_own(chains, kept.leaving, counted_row(chains, end - 1), INF), beta), agreeing = 0;
  for (i64 at = end - 1;; at--) {
    real total = over_block<Sum>(counted + agreeing);
    counted /= total;
    agreeing /= total;
    if (has_label(chains)) unary_gradient[at * chains.labels + threadIdx.x] += weight * (counted + agreeing);
    if (at == first) break;
    if (counted > 0 && differs(chains, at, threadIdx.x)) { /* some of these paths first differ here */
      real gap = beta * (load_own(chains, kept.arriving, agreeing_row(at), INF) -
                         load_own(chains, kept.arriving, counted_row(chains, at), INF));
      agreeing = counted / (1 + EXP(gap));
      counted /= 1 + EXP(-gap);
    }
    real before = load_own(chains, kept.leaving, counted_row(chains, at - 1), INF);
    counted = pass_back(chains, counted, before, chains.link_at[at], beta, weight, staged, gradient);
    if (chains.over != OVER_WRONG) continue;
    before = load_own(chains, kept.leaving, agreeing_row(at - 1), INF);
    agreeing = pass_back(chains, agreeing, before, chains.link_at[at], beta, weight, staged, gradient);
  }
  for (int entry = threadIdx.x; entry < staged; entry += blockDim.x)
    add_to_link(gradient, entry, weight * staged_tables()[entry]);
}

#endif
