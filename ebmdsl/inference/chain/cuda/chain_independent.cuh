/* Chains with no transitions, over the set `all` or `truth`. The positions are independent, so each is an argmin or a
 * softmax over its row of `unary`, with any number of labels.
 *
 * `unary` is [positions, labels]. `all` allows every label, and `truth` only the given one where there is one.
 * `segment_ids` has each position's sample, and `boltzmann` is exp(-beta (energy - minimum)). */
#ifndef EBM_CHAIN_INDEPENDENT_CUH
#define EBM_CHAIN_INDEPENDENT_CUH

#include "chain_paths.cuh"

/* A group of `width` lanes, a power of two, finds a position's best label. `normalisers`, unless it is null, takes the
 * sum of exp(-beta (energy - minimum)). */
KERNEL choose_independent(CHAIN_PARAMETERS, i64 positions, i32 width, real beta, i32 *path, real *normalisers) {
  const Chains chains = THE_CHAINS;
  FOR_EACH(thread, (positions * width + WARP - 1) / WARP * WARP) {
    i64 at = thread / width;
    int lane = (int)(thread % width), count = at < positions ? labels : 0, best = 0;
    real minimum = INF, sum = 0;
    for (int label = lane; label < count; label += width) {
      real energy = unary_energy(chains, at, label);
      if (energy < minimum) minimum = energy, best = label;
    }
    best = warp_argmin(&minimum, best, width);
    if (count && lane == 0) path[at] = best;
    if (!normalisers) continue;
    for (int label = lane; label < count; label += width)
      sum += boltzmann(unary_energy(chains, at, label), minimum, beta);
    sum = warp_sum(sum, width);
    if (count && lane == 0) normalisers[at] = sum;
  }
}

/* Adds each sample's weight times the softmax of each of its positions. */
KERNEL add_independent_marginals(CHAIN_PARAMETERS, i64 positions, const i32 *segment_ids, real beta, const i32 *path,
                                 const real *normalisers, const double *weights, real *unary_gradient) {
  const Chains chains = THE_CHAINS;
  FOR_EACH(entry, positions * labels) {
    i64 at = entry / labels;
    real weight = (real)weights[segment_ids[at]], minimum = unary[at * labels + path[at]];
    if (weight == 0) continue;
    unary_gradient[entry] +=
        weight * boltzmann(unary_energy(chains, at, (int)(entry % labels)), minimum, beta) / normalisers[at];
  }
}

#endif
