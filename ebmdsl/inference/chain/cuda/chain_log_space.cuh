/* Forward-backward on a chain in log space, which for beta = inf is the forward pass of Viterbi. A block takes a
 * sample, and a thread a label. Viterbi rounds exactly as ../kernels/log_space.h does, so both find the same best path.
 *
 * A thread's `in_set` is the message for the paths in the query's set. The set `wrong` (all paths but those that match
 * the given labels) also needs `agreeing`, for the paths that have not differed yet. Its saved messages have that as
 * layer 0, and `in_set` as layer 1.
 *
 * `staged` is the number of entries in all transition tables if they go in shared memory, and 0 otherwise. The saved
 * messages at a position are `arriving`, before its unary term, and `leaving`, after it. `publish` shares each thread's
 * number with the block, and `boltzmann` is exp(-beta (energy - minimum)). */
#ifndef EBM_CHAIN_LOG_SPACE_CUH
#define EBM_CHAIN_LOG_SPACE_CUH

#include "chain_block.cuh"

INLINE i64 agreeing_row(i64 at) { return 2 * at; }

INLINE i64 in_set_row(const Chains &chains, i64 at) { return chains.over == OVER_WRONG ? 2 * at + 1 : at; }

INLINE real block_soft_min(real energy, real beta) {
  real minimum = block_reduce<MinSum>(energy);
  return beta == INF ? minimum
                     : finish_soft_min(minimum, block_reduce<SumProduct>(boltzmann(energy, minimum, beta)), beta);
}

/* The sum of the unnormalised probabilities of going from each label of the message `before` to this thread's label. */
INLINE real sum_over_predecessors(const Chains &chains, const real *before, i32 index, real minimum, real beta) {
  if (!(minimum < INF)) return 0;
  const real *column = chains.links + table_start(chains, index) + threadIdx.x;
  real sum = 0;
#pragma unroll 4
  for (int j = 0; j < chains.labels; j++) sum += boltzmann(before[j] + column[j * chains.labels], minimum, beta);
  return sum;
}

INLINE real through_transition(const Chains &chains, real leaving, i32 index, real beta, int staged) {
  if (index == NO_TRANSITION) return block_soft_min(leaving, beta);
  const real *before = publish(leaving);
  real minimum = row_times_table<MinSum>(chains, before, chains.links, staged, index);
  return beta == INF ? minimum
                     : finish_soft_min(minimum, sum_over_predecessors(chains, before, index, minimum, beta), beta);
}

/* The (soft) minimum over the positions from `first` to `end`. Messages are shifted to a minimum of 0, and the shifts
 * add up in double, so a long chain loses no digits. */
INLINE double log_forward(const Chains &chains, i64 first, i64 end, real beta, int staged, Messages saved) {
  stage(chains.links, staged);
  bool has_two_layers = chains.over == OVER_WRONG;
  real in_set = has_two_layers ? INF : 0, agreeing = has_two_layers ? 0 : INF,
      next_energy = unary_energy(chains, first, threadIdx.x);
  double sum = 0;
  for (i64 at = first; at < end; at++) {
    real energy = next_energy;
    if (at + 1 < end) next_energy = unary_energy(chains, at + 1, threadIdx.x); /* a step early, to hide the latency */
    if (at > first) {
      in_set = through_transition(chains, in_set, chains.link_at[at], beta, staged);
      if (has_two_layers) agreeing = through_transition(chains, agreeing, chains.link_at[at], beta, staged);
    }
    if (has_two_layers) {
      store_entry(chains, saved.arriving, agreeing_row(at), agreeing);
      store_entry(chains, saved.arriving, in_set_row(chains, at), in_set);
    }
    /* Subtract the minimum unary energy first: a large one would round the message away. */
    real floor = block_reduce<MinSum>(energy);
    if (!(floor < INF)) return INF;
    in_set += energy - floor;
    agreeing += energy - floor;
    if (differs(chains, at, threadIdx.x)) in_set = soft_min(agreeing, in_set, beta), agreeing = INF;
    real shift = block_reduce<MinSum>(in_set);
    if (has_two_layers && !(shift < INF)) shift = block_reduce<MinSum>(agreeing);
    if (!(shift < INF)) return INF;
    in_set -= shift;
    agreeing -= shift;
    sum += (double)floor + shift;
    store_entry(chains, saved.leaving, in_set_row(chains, at), in_set);
    if (has_two_layers) store_entry(chains, saved.leaving, agreeing_row(at), agreeing);
  }
  return sum + block_soft_min(in_set, beta);
}

/* This thread's share of `mass`, in proportion to exp(-beta energy). */
INLINE real block_softmax(real mass, real energy, real beta) {
  real potential = boltzmann(energy, block_reduce<MinSum>(energy), beta), sum = block_reduce<SumProduct>(potential);
  return sum > 0 ? potential * (mass / sum) : 0;
}

/* Passes one layer's marginals back through a transition, and adds the pairwise marginals to its gradient. Each label's
 * predecessors are normalised afresh: with huge energies the stored soft minimum has too few digits for that. */
INLINE real pass_back(const Chains &chains, real mass, real left_before, i32 index, real beta, real weight, int staged,
                      TransitionGradient gradient) {
  if (index == NO_TRANSITION) return block_softmax(block_reduce<SumProduct>(mass), left_before, beta);
  const real *before = publish(left_before);
  real *minima = shared_row(1), *scales = shared_row(2), *masses = shared_row(3);
  real minimum = row_times_table<MinSum>(chains, before, chains.links, 0, index);
  real normaliser = sum_over_predecessors(chains, before, index, minimum, beta);
  minima[threadIdx.x] = minimum;
  scales[threadIdx.x] = normaliser > 0 ? mass / normaliser : 0;
  masses[threadIdx.x] = 0;
  __syncthreads();
  /* Now a warp for each row of the table, so that the reads are still coalesced. */
  for (int j = threadIdx.x / WARP; j < chains.labels; j += blockDim.x / WARP) {
    if (!(before[j] < INF)) continue;
    real sum = 0;
    for (int k = threadIdx.x % WARP; k < chains.labels; k += WARP) {
      i64 entry = table_start(chains, index) + j * chains.labels + k;
      real joint = boltzmann(before[j] + chains.links[entry], minima[k], beta) * scales[k];
      if (staged)
        staged_tables()[entry] += joint;
      else if (joint != 0)
        add_to_transition(gradient, entry, weight * joint);
      sum += joint;
    }
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) masses[j] = sum;
  }
  __syncthreads();
  return masses[threadIdx.x];
}

/* Adds `weight` times the marginals of a sample whose soft minimum is finite. Here the shared memory for staged tables
 * collects their gradient, which reaches global memory once, at the end. */
INLINE void log_backward(const Chains &chains, i64 first, i64 end, real beta, real weight, int staged, Messages saved,
                         real *unary_gradient, TransitionGradient gradient) {
  stage(nullptr, staged);
  real in_set = block_softmax(1, load_entry(chains, saved.leaving, in_set_row(chains, end - 1), INF), beta),
      agreeing = 0;
  for (i64 at = end - 1;; at--) {
    real sum = block_reduce<SumProduct>(in_set + agreeing);
    in_set /= sum;
    agreeing /= sum;
    if (has_label(chains)) unary_gradient[at * chains.labels + threadIdx.x] += weight * (in_set + agreeing);
    if (at == first) break;
    if (in_set > 0 && differs(chains, at, threadIdx.x)) { /* some of these paths first differ here */
      real gap = beta * (load_entry(chains, saved.arriving, agreeing_row(at), INF) -
                         load_entry(chains, saved.arriving, in_set_row(chains, at), INF));
      agreeing = in_set / (1 + EXP(gap));
      in_set /= 1 + EXP(-gap);
    }
    real before = load_entry(chains, saved.leaving, in_set_row(chains, at - 1), INF);
    in_set = pass_back(chains, in_set, before, chains.link_at[at], beta, weight, staged, gradient);
    if (chains.over != OVER_WRONG) continue;
    before = load_entry(chains, saved.leaving, agreeing_row(at - 1), INF);
    agreeing = pass_back(chains, agreeing, before, chains.link_at[at], beta, weight, staged, gradient);
  }
  for (int entry = threadIdx.x; entry < staged; entry += blockDim.x)
    add_to_transition(gradient, entry, weight * staged_tables()[entry]);
}

#endif
