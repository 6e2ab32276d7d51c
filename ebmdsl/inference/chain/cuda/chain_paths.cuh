/* Paths of a chain: the Viterbi path and random ones (forward filtering, backward sampling), traced back through the
 * messages of `log_forward`; and the energies and gradients of paths.
 *
 * Paths are [draws, positions]. A state is layer * labels + label. There is one layer, except for the set `wrong` (all
 * paths but those that match the given labels). There a path starts in layer 0, moves to layer 1 where it first
 * `differs` from a label, and must end in layer 1. */
#ifndef EBM_CHAIN_PATHS_CUH
#define EBM_CHAIN_PATHS_CUH

#include "chain_block.cuh"

/* The possible states at one position, given the state at the next. */
struct Candidates {
  const real *leaving; /* the forward message at this position, by state */
  const real *column; /* the transition energies into the next label, or null */
  int labels, first_state, end_state;
};

INLINE real candidate(const Candidates &candidates, int state) {
  if (state >= candidates.end_state) return INF;
  int label = state < candidates.labels ? state : state - candidates.labels;
  return candidates.column ? candidates.leaving[state] + candidates.column[label * candidates.labels]
                           : candidates.leaving[state];
}

/* Of the lanes' states, the one with the minimum energy, which replaces `*minimum`. Ties go to the lowest state. */
INLINE int warp_argmin(real *minimum, int state, int width) {
  real lane_minimum = *minimum;
  *minimum = warp_min(lane_minimum, width);
  return warp_min(lane_minimum == *minimum ? state : 0x7fffffff, width);
}

INLINE int best_candidate(const Candidates &candidates, real *minimum) {
  int best = candidates.first_state;
  *minimum = INF;
  for (int state = candidates.first_state + threadIdx.x; state < candidates.end_state; state += WARP) {
    real energy = candidate(candidates, state);
    if (energy < *minimum) *minimum = energy, best = state;
  }
  return warp_argmin(minimum, best, WARP);
}

/* Inverse transform sampling: the first state at which the cumulative probability passes `uniform`, or `best` if
 * rounding leaves none. */
INLINE int random_candidate(const Candidates &candidates, int best, real minimum, real beta, double uniform) {
  double sum = 0;
  for (int state = candidates.first_state + threadIdx.x; state < candidates.end_state; state += WARP)
    sum += boltzmann(candidate(candidates, state), minimum, beta);
  double left = uniform * warp_sum(sum);
  for (int base = candidates.first_state; base < candidates.end_state; base += WARP) {
    double potential = boltzmann(candidate(candidates, base + threadIdx.x), minimum, beta), running = potential;
    for (unsigned step = 1; step < WARP; step *= 2) {
      double below = __shfl_up_sync(FULL_MASK, running, step);
      if (threadIdx.x >= step) running += below;
    }
    if (unsigned beyond = __ballot_sync(FULL_MASK, potential > 0 && running > left)) return base + __ffs(beyond) - 1;
    left -= __shfl_sync(FULL_MASK, running, WARP - 1);
  }
  return best;
}

/* A warp for each draw and sample: the best path, or with `uniforms` a random one. */
KERNEL __launch_bounds__(WARP) trace_back(CHAIN_PARAMETERS, i32 samples, real beta, const double *values,
                                          const real *__restrict__ leaving, const double *uniforms, i32 *paths) {
  const Chains chains = THE_CHAINS;
  int sample = blockIdx.x % samples, states = layers_of(chains) * labels;
  if (!(values[sample] < INF)) return;
  i64 draw_start = blockIdx.x / samples * starts[samples];
  Candidates candidates = {nullptr, nullptr, labels, states - labels, states};
  for (i64 first = starts[sample], at = starts[sample + 1] - 1; at >= first; at--) {
    candidates.leaving = leaving + at * states;
    i32 index = link_at[at];
    real minimum;
    int state = best_candidate(candidates, &minimum);
    if (uniforms) state = random_candidate(candidates, state, minimum, beta, uniforms[draw_start + at]);
    int layer_start = state < labels ? 0 : labels, label = state - layer_start;
    if (threadIdx.x == 0) paths[draw_start + at] = label;
    candidates.column = index == NO_TRANSITION ? nullptr : links + table_start(chains, index) + label;
    candidates.first_state = differs(chains, at, label) ? 0 : layer_start;
    candidates.end_state = layer_start + labels;
  }
}

INLINE i64 transition_entry(const Chains &chains, const i32 *path, i64 at) {
  return table_start(chains, chains.link_at[at]) + (i64)path[at - 1] * chains.labels + path[at];
}

/* The energy of each path, with a block for each draw and sample. Where `values` has inf there is no path.
 * `normalisers` come from `choose_independent`, and turn each position's energy into its soft minimum. Both may be
 * null. */
KERNEL __launch_bounds__(MAX_THREADS) path_energies(CHAIN_PARAMETERS, i32 samples, const i32 *paths,
                                                    const double *values, const real *normalisers, real beta,
                                                    double *energies) {
  __shared__ double per_warp[MAX_THREADS / WARP];
  const Chains chains = THE_CHAINS;
  int sample = blockIdx.x % samples;
  const i32 *path = paths + blockIdx.x / samples * starts[samples];
  double sum = 0;
  for (i64 at = starts[sample] + threadIdx.x; at < starts[sample + 1]; at += blockDim.x) {
    sum += unary_energy(chains, at, path[at]);
    if (link_at[at] != NO_TRANSITION) sum += links[transition_entry(chains, path, at)];
    if (normalisers) sum += finish_soft_min(0, normalisers[at], beta);
  }
  sum = warp_sum(sum);
  if (threadIdx.x % WARP == 0) per_warp[threadIdx.x / WARP] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) sum += per_warp[warp];
  energies[blockIdx.x] = values && !(values[sample] < INF) ? (double)INF : sum;
}

/* Adds each sample's weight to the gradient of the terms on its path. `segment_ids` has each position's sample. */
KERNEL add_paths(CHAIN_PARAMETERS, i64 positions, const i32 *segment_ids, const i32 *path, const double *weights,
                 real *unary_gradient, real *table_gradient, double *table_sums) {
  const Chains chains = THE_CHAINS;
  FOR_EACH(at, positions) {
    double weight = weights[segment_ids[at]];
    if (weight == 0) continue;
    unary_gradient[at * labels + path[at]] += (real)weight;
    if (link_at[at] != NO_TRANSITION)
      add_to_transition({table_gradient, table_sums}, transition_entry(chains, path, at), weight);
  }
}

#endif
