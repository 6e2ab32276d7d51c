/* The chain kernels that chains.py launches. The two here take a block for each sample. */
#include "chain_energy.cuh"
#include "chain_paths.cuh"
#include "chain_scaled.cuh"
#include "chain_unlinked.cuh"

/* With `factors`, tries rescaled probabilities first; `is_scaled` says for which samples they held. */
KERNEL __launch_bounds__(MOST_THREADS)
    chain_forward(CHAIN_PARAMETERS, real beta, i32 staged, const real *__restrict__ floors,
                  const real *__restrict__ factors, real *arriving, real *leaving, i8 *is_scaled, double *values) {
  const Chains chains = THE_CHAINS;
  const Messages kept = {arriving, leaving};
  i64 first = starts[blockIdx.x], end = starts[blockIdx.x + 1];
  double value = over == OVER_WRONG ? INF : 0;
  bool held = first < end && factors && scaled_forward(chains, first, end, beta, floors, factors, staged, kept, &value);
  if (first < end && !held) value = energy_forward(chains, first, end, beta, staged, kept);
  if (threadIdx.x == 0) is_scaled[blockIdx.x] = held, values[blockIdx.x] = value;
}

/* For a finite beta. A sample whose value is inf must have the weight 0. */
KERNEL __launch_bounds__(MOST_THREADS)
    chain_backward(CHAIN_PARAMETERS, real beta, i32 staged, const real *__restrict__ transposes, real *arriving,
                   real *leaving, const i8 *is_scaled, const double *weights, real *ratios, real *unary_gradient,
                   real *link_gradient, double *link_sums) {
  const Chains chains = THE_CHAINS;
  const Messages kept = {arriving, leaving};
  i64 first = starts[blockIdx.x], end = starts[blockIdx.x + 1];
  real weight = (real)weights[blockIdx.x];
  if (first == end || weight == 0) return;
  if (is_scaled[blockIdx.x])
    scaled_backward(chains, first, end, weight, transposes, staged, kept, ratios, unary_gradient);
  else
    energy_backward(chains, first, end, beta, weight, staged, kept, unary_gradient, {link_gradient, link_sums});
}
