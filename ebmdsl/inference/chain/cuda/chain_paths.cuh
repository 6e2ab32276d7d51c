/* Paths: finding them by walking back through the messages of `energy_forward`, their energies and their gradients.
 * A state is layer * labels + label. Several paths for each sample are [draws, positions]. */
#ifndef EBM_CHAIN_PATHS_CUH
#define EBM_CHAIN_PATHS_CUH

#include "chain_block.cuh"

/* The choice of a state at one position, given the one at the next. */
struct Options {
  const real *leaving;
  const real *column; /* of the link to the next label, or null */
  int labels, first_state, end_state;
};

INLINE real option(const Options &options, int state) {
  if (state >= options.end_state) return INF;
  int label = state < options.labels ? state : state - options.labels;
  return options.column ? options.leaving[state] + options.column[label * options.labels] : options.leaving[state];
}

/* Of the states that the lanes offer, the one with the least energy; ties go to the lowest. */
INLINE int best_in_lanes(real *least, int state, int width) {
  real own = *least;
  *least = warp_min(own, width);
  return warp_min(own == *least ? state : 0x7fffffff, width);
}

INLINE int best_option(const Options &options, real *least) {
  int best = options.first_state;
  *least = INF;
  for (int state = options.first_state + threadIdx.x; state < options.end_state; state += WARP) {
    real energy = option(options, state);
    if (energy < *least) *least = energy, best = state;
  }
  return best_in_lanes(least, best, WARP);
}

/* The first state at which the odds add up to more than a share `uniform` of all; `best` if rounding leaves none. */
INLINE int random_option(const Options &options, int best, real least, real beta, double uniform) {
  double total = 0;
  for (int state = options.first_state + threadIdx.x; state < options.end_state; state += WARP)
    total += odds_of(option(options, state), least, beta);
  double left = uniform * warp_sum(total);
  for (int base = options.first_state; base < options.end_state; base += WARP) {
    double odds = odds_of(option(options, base + threadIdx.x), least, beta), running = odds;
    for (unsigned step = 1; step < WARP; step *= 2) {
      double below = __shfl_up_sync(WHOLE_WARP, running, step);
      if (threadIdx.x >= step) running += below;
    }
    if (unsigned beyond = __ballot_sync(WHOLE_WARP, odds > 0 && running > left)) return base + __ffs(beyond) - 1;
    left -= __shfl_sync(WHOLE_WARP, running, WARP - 1);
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
  Options options = {nullptr, nullptr, labels, states - labels, states};
  for (i64 first = starts[sample], at = starts[sample + 1] - 1; at >= first; at--) {
    options.leaving = leaving + at * states;
    i32 index = link_at[at];
    real least;
    int state = best_option(options, &least);
    if (uniforms) state = random_option(options, state, least, beta, uniforms[draw_start + at]);
    int layer_start = state < labels ? 0 : labels, label = state - layer_start;
    if (threadIdx.x == 0) paths[draw_start + at] = label;
    options.column = index == NO_LINK ? nullptr : links + table_start(chains, index) + label;
    options.first_state = differs(chains, at, label) ? 0 : layer_start;
    options.end_state = layer_start + labels;
  }
}

INLINE i64 link_entry(const Chains &chains, const i32 *path, i64 at) {
  return table_start(chains, chains.link_at[at]) + (i64)path[at - 1] * chains.labels + path[at];
}

/* A block for each draw and sample. Where `values` has inf there is no path. `odds` are those of
 * `choose_unlinked`, and soften each position's energy. Both may be null. */
KERNEL __launch_bounds__(MOST_THREADS) path_energies(CHAIN_PARAMETERS, i32 samples, const i32 *paths,
                                                     const double *values, const real *odds, real beta,
                                                     double *energies) {
  __shared__ double of_warps[MOST_THREADS / WARP];
  const Chains chains = THE_CHAINS;
  int sample = blockIdx.x % samples;
  const i32 *path = paths + blockIdx.x / samples * starts[samples];
  double total = 0;
  for (i64 at = starts[sample] + threadIdx.x; at < starts[sample + 1]; at += blockDim.x) {
    total += unary_energy(chains, at, path[at]);
    if (link_at[at] != NO_LINK) total += links[link_entry(chains, path, at)];
    if (odds) total += soft_least(0, odds[at], beta);
  }
  total = warp_sum(total);
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = total;
  __syncthreads();
  if (threadIdx.x) return;
  for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) total += of_warps[warp];
  energies[blockIdx.x] = values && !(values[sample] < INF) ? (double)INF : total;
}

KERNEL add_paths(CHAIN_PARAMETERS, i64 positions, const i32 *owners, const i32 *path, const double *weights,
                 real *unary_gradient, real *link_gradient, double *link_sums) {
  const Chains chains = THE_CHAINS;
  FOR_EACH(at, positions) {
    double weight = weights[owners[at]];
    if (weight == 0) continue;
    unary_gradient[at * labels + path[at]] += (real)weight;
    if (link_at[at] != NO_LINK) add_to_link({link_gradient, link_sums}, link_entry(chains, path, at), weight);
  }
}

#endif
