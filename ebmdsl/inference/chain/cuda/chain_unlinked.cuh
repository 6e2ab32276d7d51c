/* Chains with no link at all, over `all` or `truth`: every position on its own, with any number of labels. */
#ifndef EBM_CHAIN_UNLINKED_CUH
#define EBM_CHAIN_UNLINKED_CUH

#include "chain_paths.cuh"

/* `width` lanes, a power of two, find a position's best label and, unless `odds` is null, the sum of all odds. */
KERNEL choose_unlinked(CHAIN_PARAMETERS, i64 positions, i32 width, real beta, i32 *path, real *odds) {
  const Chains chains = THE_CHAINS;
  FOR_EACH(thread, (positions * width + WARP - 1) / WARP * WARP) {
    i64 at = thread / width;
    int lane = (int)(thread % width), count = at < positions ? labels : 0, best = 0;
    real least = INF, sum = 0;
    for (int label = lane; label < count; label += width) {
      real energy = unary_energy(chains, at, label);
      if (energy < least) least = energy, best = label;
    }
    best = best_in_lanes(&least, best, width);
    if (count && lane == 0) path[at] = best;
    if (!odds) continue;
    for (int label = lane; label < count; label += width) sum += odds_of(unary_energy(chains, at, label), least, beta);
    sum = warp_sum(sum, width);
    if (count && lane == 0) odds[at] = sum;
  }
}

KERNEL add_unlinked_marginals(CHAIN_PARAMETERS, i64 positions, const i32 *owners, real beta, const i32 *path,
                              const real *odds, const double *weights, real *unary_gradient) {
  const Chains chains = THE_CHAINS;
  FOR_EACH(entry, positions * labels) {
    i64 at = entry / labels;
    real weight = (real)weights[owners[at]], least = unary[at * labels + path[at]];
    if (weight == 0) continue;
    unary_gradient[entry] += weight * odds_of(unary_energy(chains, at, (int)(entry % labels)), least, beta) / odds[at];
  }
}

#endif
