/* Forward-backward on rescaled probabilities, with the test for underflow that ../chain/scaled.h explains.
 * `staged` counts the numbers in all link tables where they fit in shared memory, and is 0 otherwise. */
#ifndef EBM_CHAIN_SCALED_CUH
#define EBM_CHAIN_SCALED_CUH

#include "chain_block.cuh"

#if EBM_DOUBLE
#define SAFE 1e-140
#else
#define SAFE 1e-14f
#endif

/* Rounding would add up along a long chain, so the marginals are normalised again this often. */
#define DRIFT_STEPS 32

/* A block for each table: its least energy, and exp(-beta (energy - least)) both ways round. */
KERNEL __launch_bounds__(MOST_THREADS)
    make_factors(i32 labels, const real *__restrict__ links, real beta, real *floors, real *factors, real *transposes) {
  int size = labels * labels;
  i64 start = blockIdx.x * (i64)size;
  real least = INF;
  for (int n = threadIdx.x; n < size; n += blockDim.x) least = fmin(least, links[start + n]);
  least = over_block<Least>(least);
  if (threadIdx.x == 0) floors[blockIdx.x] = least;
  for (int n = threadIdx.x; n < size; n += blockDim.x)
    factors[start + n] = transposes[start + n % labels * labels + n / labels] = odds_of(links[start + n], least, beta);
}

/* Whether a label that was possible at the position before may be followed by this thread's. */
INLINE bool is_reached(const Chains &chains, const real *was_possible, i32 index) {
  const real *column = chains.links + table_start(chains, index) + threadIdx.x;
  for (int j = 0; j < chains.labels; j++)
    if (was_possible[j] != 0 && column[j * chains.labels] < INF) return true;
  return false;
}

/* Sets the free energy and returns true, or returns false where underflow may have cost a digit. */
INLINE bool scaled_forward(const Chains &chains, i64 first, i64 end, real beta, const real *floors, const real *factors,
                           int staged, Messages kept, double *free_energy) {
  stage(factors, staged);
  double shifts = 0, log_scale = 0, scale = 1;
  real leaving = 0, coming = unary_energy(chains, first, threadIdx.x);
  bool is_possible = false, has_underflow = false;
  for (i64 at = first; at < end; at++) {
    real energy = coming, arriving = 1;
    if (at + 1 < end) coming = unary_energy(chains, at + 1, threadIdx.x); /* a step early, to hide the wait */
    i32 index = chains.link_at[at];
    if (index != NO_LINK) {
      __syncthreads();
      shared_row(0)[threadIdx.x] = leaving;
      shared_row(1)[threadIdx.x] = is_possible;
      __syncthreads();
      arriving = row_times_table<Sum>(chains, shared_row(0), factors, staged, index);
      shifts += floors[index];
      if (arriving < SAFE && energy < INF && !has_underflow) has_underflow = is_reached(chains, shared_row(1), index);
    }
    is_possible = energy < INF && arriving > 0;
    real least = over_block<Least>(energy);
    leaving = arriving * odds_of(energy, least, beta);
    real sum = over_block<Sum>(leaving);
    if (!(sum >= SAFE)) return false;
    leaving /= sum;
    store_own(chains, kept.arriving, at, arriving);
    store_own(chains, kept.leaving, at, leaving);
    shifts += least;
    scale *= sum;
    if (scale < 1e-150 || scale > 1e150) log_scale += log(scale), scale = 1;
  }
  *free_energy = shifts - (log_scale + log(scale)) / beta;
  return !__syncthreads_or(has_underflow);
}

/* Adds `weight` times the marginals, and leaves each one over what arrived in `ratios`, for `add_pair_marginals`. */
INLINE void scaled_backward(const Chains &chains, i64 first, i64 end, real weight, const real *transposes, int staged,
                            Messages kept, real *ratios, real *unary_gradient) {
  stage(transposes, staged);
  real marginal = load_own(chains, kept.leaving, end - 1, 0), arriving = load_own(chains, kept.arriving, end - 1, 0);
  for (i64 at = end - 1; at >= first; at--) {
    /* All loads come first, so that the product hides the wait for them. */
    i64 previous = at > first ? at - 1 : at;
    real before = load_own(chains, kept.leaving, previous, 0), so_far = load_own(chains, unary_gradient, at, 0);
    real arriving_before = load_own(chains, kept.arriving, previous, 0);
    i32 index = chains.link_at[at];
    if (index != NO_LINK) {
      real ratio = arriving >= SAFE ? marginal / arriving : 0;
      store_own(chains, ratios, at, ratio);
      before *= row_times_table<Sum>(chains, share(ratio), transposes, staged, index);
    }
    store_own(chains, unary_gradient, at, so_far + weight * marginal);
    marginal = (end - at) % DRIFT_STEPS ? before : before / over_block<Sum>(before);
    arriving = arriving_before;
  }
}

#define TILE_SIDE 16 /* in threads, each of which has 4 x 4 entries in registers */
#define TILE_LABELS (4 * TILE_SIDE)
#define TILE_THREADS (TILE_SIDE * TILE_SIDE)

/* sums[j][k] += factors[j][k] (the sum over positions of weight leaving[at - 1][j] ratios[at][k]): a matrix product.
 * A block takes one tile of it for one run of at most TILE_THREADS positions that share a table or have none.
 * Null `positions` are 0, 1, 2 and so on. */
KERNEL __launch_bounds__(TILE_THREADS)
    add_pair_marginals(i32 labels, const i64 *run_starts, const i64 *run_tables, const i64 *positions,
                       const i32 *link_at, const i32 *owners, const i8 *is_scaled, const double *weights,
                       const real *__restrict__ leaving, const real *__restrict__ ratios,
                       const real *__restrict__ factors, double *sums) {
  __shared__ i64 row_starts[TILE_THREADS];
  __shared__ real row_weights[TILE_THREADS];
  int across = (labels + TILE_LABELS - 1) / TILE_LABELS, tile = blockIdx.x % (across * across);
  int run = blockIdx.x / (across * across), count = (int)(run_starts[run + 1] - run_starts[run]);
  if ((int)threadIdx.x < count) {
    i64 place = run_starts[run] + threadIdx.x, at = positions ? positions[place] : place;
    row_starts[threadIdx.x] = at * labels;
    row_weights[threadIdx.x] = link_at[at] != NO_LINK && is_scaled[owners[at]] ? (real)weights[owners[at]] : 0;
  }
  __syncthreads();
  int top = tile / across * TILE_LABELS + threadIdx.x / TILE_SIDE;
  int left = tile % across * TILE_LABELS + threadIdx.x % TILE_SIDE;
  if (top >= labels || left >= labels) return;
  real own[4][4] = {};
#pragma unroll 4
  for (int n = 0; n < count; n++) {
    real weight = row_weights[n], before[4], after[4];
#pragma unroll
    for (int i = 0; i < 4; i++) { /* rows with no weight may never have been written */
      int j = top + i * TILE_SIDE, k = left + i * TILE_SIDE;
      before[i] = weight != 0 && j < labels ? weight * leaving[row_starts[n] - labels + j] : 0;
      after[i] = weight != 0 && k < labels ? ratios[row_starts[n] + k] : 0;
    }
#pragma unroll
    for (int i = 0; i < 16; i++) own[i / 4][i % 4] += before[i / 4] * after[i % 4];
  }
#pragma unroll
  for (int i = 0; i < 16; i++) {
    int j = top + i / 4 * TILE_SIDE, k = left + i % 4 * TILE_SIDE;
    i64 entry = (run_tables[run] * labels + j) * labels + k;
    if (j < labels && k < labels) atomicAdd(sums + entry, (double)(own[i / 4][i % 4] * factors[entry]));
  }
}

#endif
