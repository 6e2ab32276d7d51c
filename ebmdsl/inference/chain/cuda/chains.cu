/* Exact inference on linear chains: the unit that chain_passes.py launches. The two kernels here take a block for each
 * sample, and choose between scaled forward-backward and log space. chain_block.cuh has the layout of a batch.
 *
 * - `arriving` and `leaving` are the forward messages at each position, before and after its unary term.
 * - `floors` has each transition table's minimum, `potentials` exp(-beta (table - floor)), and `transposes` theirs.
 * - `staged` is the number of entries in all transition tables if they go in shared memory, and 0 otherwise.
 * - `ratios` takes each marginal over its arriving message, from which a later kernel makes the tables' gradient.
 * - `table_sums`, unless it is null, takes the place of `table_gradient`, in double. */
#include "chain_log_space.cuh"
#include "chain_paths.cuh"
#include "chain_scaled.cuh"
#include "chain_independent.cuh"

/* Sets each sample's (soft) minimum. With `potentials`, it tries the scaled recursion first, and `is_scaled` says for
 * which samples that did not underflow. */
KERNEL __launch_bounds__(MAX_THREADS)
    chain_forward(CHAIN_PARAMETERS, real beta, i32 staged, const real *__restrict__ floors,
                  const real *__restrict__ potentials, real *arriving, real *leaving, i8 *is_scaled, double *values) {
  const Chains chains = THE_CHAINS;
  const Messages saved = {arriving, leaving};
  i64 first = starts[blockIdx.x], end = starts[blockIdx.x + 1];
  double value = over == OVER_WRONG ? INF : 0;
  bool succeeded = first < end && potentials &&
      scaled_forward(chains, first, end, beta, floors, potentials, staged, saved, &value);
  if (first < end && !succeeded) value = log_forward(chains, first, end, beta, staged, saved);
  if (threadIdx.x == 0) is_scaled[blockIdx.x] = succeeded, values[blockIdx.x] = value;
}

/* Adds the weighted marginals, for a finite beta. A sample whose value is inf must have the weight 0. */
KERNEL __launch_bounds__(MAX_THREADS)
    chain_backward(CHAIN_PARAMETERS, real beta, i32 staged, const real *__restrict__ transposes, real *arriving,
                   real *leaving, const i8 *is_scaled, const double *weights, real *ratios, real *unary_gradient,
                   real *table_gradient, double *table_sums) {
  const Chains chains = THE_CHAINS;
  const Messages saved = {arriving, leaving};
  i64 first = starts[blockIdx.x], end = starts[blockIdx.x + 1];
  real weight = (real)weights[blockIdx.x];
  if (first == end || weight == 0) return;
  if (is_scaled[blockIdx.x])
    scaled_backward(chains, first, end, weight, transposes, staged, saved, ratios, unary_gradient);
  else
    log_backward(chains, first, end, beta, weight, staged, saved, unary_gradient, {table_gradient, table_sums});
}
