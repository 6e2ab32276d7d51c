/* Scaled forward-backward (Rabiner 1989), with a block for each sample and a thread for each label. Messages are
 * normalised probabilities, [positions, labels]. A sample with a possible entry below MIN_SAFE may have lost digits to
 * underflow, and the caller redoes it in log space.
 *
 * `staged` is the number of entries in all transition tables if they fit in shared memory, and 0 otherwise.
 *
 * At each position, `arriving` is the message through the transition into it, and `leaving` is that with the unary
 * term. `publish` shares each thread's number with the block, and `boltzmann` is exp(-beta (energy - minimum)). */
#ifndef EBM_CHAIN_SCALED_CUH
#define EBM_CHAIN_SCALED_CUH

#include "chain_block.cuh"

#if EBM_DOUBLE
#define MIN_SAFE 1e-140
#else
#define MIN_SAFE 1e-14f
#endif

/* Rounding would add up along a long chain, so the marginals are normalised again this often. */
#define DRIFT_STEPS 32

/* A block for each transition table: its minimum in `floors`, exp(-beta (energy - minimum)), and the transpose of
 * that. */
KERNEL __launch_bounds__(MAX_THREADS)
    make_potentials(i32 labels, const real *__restrict__ links, real beta, real *floors, real *potentials,
                    real *transposes) {
  int size = labels * labels;
  i64 start = blockIdx.x * (i64)size;
  real minimum = INF;
  for (int n = threadIdx.x; n < size; n += blockDim.x) minimum = fmin(minimum, links[start + n]);
  minimum = block_reduce<MinSum>(minimum);
  if (threadIdx.x == 0) floors[blockIdx.x] = minimum;
  for (int n = threadIdx.x; n < size; n += blockDim.x)
    potentials[start + n] = transposes[start + n % labels * labels + n / labels] =
        boltzmann(links[start + n], minimum, beta);
}

/* Whether a label that was possible at the position before may be followed by this thread's. */
INLINE bool is_reached(const Chains &chains, const real *was_possible, i32 index) {
  const real *column = chains.links + table_start(chains, index) + threadIdx.x;
  for (int j = 0; j < chains.labels; j++)
    if (was_possible[j] != 0 && column[j * chains.labels] < INF) return true;
  return false;
}

/* Sets the free energy and returns true, or returns false where underflow may have cost a digit. */
INLINE bool scaled_forward(const Chains &chains, i64 first, i64 end, real beta, const real *floors,
                           const real *potentials, int staged, Messages saved, double *free_energy) {
  stage(potentials, staged);
  double shifts = 0, log_scale = 0, scale = 1;
  real leaving = 0, next_energy = unary_energy(chains, first, threadIdx.x);
  bool is_possible = false, has_underflow = false;
  for (i64 at = first; at < end; at++) {
    real energy = next_energy, arriving = 1;
    if (at + 1 < end) next_energy = unary_energy(chains, at + 1, threadIdx.x); /* a step early, to hide the latency */
    i32 index = chains.link_at[at];
    if (index != NO_TRANSITION) {
      __syncthreads();
      shared_row(0)[threadIdx.x] = leaving;
      shared_row(1)[threadIdx.x] = is_possible;
      __syncthreads();
      arriving = row_times_table<SumProduct>(chains, shared_row(0), potentials, staged, index);
      shifts += floors[index];
      if (arriving < MIN_SAFE && energy < INF && !has_underflow)
        has_underflow = is_reached(chains, shared_row(1), index);
    }
    is_possible = energy < INF && arriving > 0;
    real minimum = block_reduce<MinSum>(energy);
    leaving = arriving * boltzmann(energy, minimum, beta);
    real sum = block_reduce<SumProduct>(leaving);
    if (!(sum >= MIN_SAFE)) return false;
    leaving /= sum;
    store_entry(chains, saved.arriving, at, arriving);
    store_entry(chains, saved.leaving, at, leaving);
    shifts += minimum;
    scale *= sum;
    if (scale < 1e-150 || scale > 1e150) log_scale += log(scale), scale = 1;
  }
  *free_energy = shifts - (log_scale + log(scale)) / beta;
  return !__syncthreads_or(has_underflow);
}

/* Adds `weight` times the marginals to the unary gradient. `ratios` takes each marginal divided by the arriving
 * message, for `add_pair_marginals`. */
INLINE void scaled_backward(const Chains &chains, i64 first, i64 end, real weight, const real *transposes, int staged,
                            Messages saved, real *ratios, real *unary_gradient) {
  stage(transposes, staged);
  real marginal = load_entry(chains, saved.leaving, end - 1, 0),
      arriving = load_entry(chains, saved.arriving, end - 1, 0);
  for (i64 at = end - 1; at >= first; at--) {
    /* All loads come first, so that the product hides their latency. */
    i64 previous = at > first ? at - 1 : at;
    real before = load_entry(chains, saved.leaving, previous, 0), so_far = load_entry(chains, unary_gradient, at, 0);
    real arriving_before = load_entry(chains, saved.arriving, previous, 0);
    i32 index = chains.link_at[at];
    if (index != NO_TRANSITION) {
      real ratio = arriving >= MIN_SAFE ? marginal / arriving : 0;
      store_entry(chains, ratios, at, ratio);
      before *= row_times_table<SumProduct>(chains, publish(ratio), transposes, staged, index);
    }
    store_entry(chains, unary_gradient, at, so_far + weight * marginal);
    marginal = (end - at) % DRIFT_STEPS ? before : before / block_reduce<SumProduct>(before);
    arriving = arriving_before;
  }
}

#define TILE_SIDE 16 /* in threads, each of which has 4 x 4 entries in registers */
#define TILE_LABELS (4 * TILE_SIDE)
#define TILE_THREADS (TILE_SIDE * TILE_SIDE)

/* The gradient of the transitions, as a matrix product: sums[j][k] += potentials[j][k] (the sum over positions of
 * weight leaving[at - 1][j] ratios[at][k]). A block takes one tile of it for one run of at most TILE_THREADS positions
 * that share a table or have none. Null `positions` are 0, 1, 2 and so on. */
KERNEL __launch_bounds__(TILE_THREADS)
    add_pair_marginals(i32 labels, const i64 *run_starts, const i64 *run_tables, const i64 *positions,
                       const i32 *link_at, const i32 *segment_ids, const i8 *is_scaled, const double *weights,
                       const real *__restrict__ leaving, const real *__restrict__ ratios,
                       const real *__restrict__ potentials, double *sums) {
  __shared__ i64 row_starts[TILE_THREADS];
  __shared__ real row_weights[TILE_THREADS];
  int across = (labels + TILE_LABELS - 1) / TILE_LABELS, tile = blockIdx.x % (across * across);
  int run = blockIdx.x / (across * across), count = (int)(run_starts[run + 1] - run_starts[run]);
  if ((int)threadIdx.x < count) {
    i64 place = run_starts[run] + threadIdx.x, at = positions ? positions[place] : place;
    row_starts[threadIdx.x] = at * labels;
    row_weights[threadIdx.x] =
        link_at[at] != NO_TRANSITION && is_scaled[segment_ids[at]] ? (real)weights[segment_ids[at]] : 0;
  }
  __syncthreads();
  int top = tile / across * TILE_LABELS + threadIdx.x / TILE_SIDE;
  int left = tile % across * TILE_LABELS + threadIdx.x % TILE_SIDE;
  if (top >= labels || left >= labels) return;
  real tile_sums[4][4] = {};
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
    for (int i = 0; i < 16; i++) tile_sums[i / 4][i % 4] += before[i / 4] * after[i % 4];
  }
#pragma unroll
  for (int i = 0; i < 16; i++) {
    int j = top + i / 4 * TILE_SIDE, k = left + i % 4 * TILE_SIDE;
    i64 entry = (run_tables[run] * labels + j) * labels + k;
    if (j < labels && k < labels) atomicAdd(sums + entry, (double)(tile_sums[i / 4][i % 4] * potentials[entry]));
  }
}

#endif
