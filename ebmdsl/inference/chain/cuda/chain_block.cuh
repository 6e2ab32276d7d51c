/* A batch of linear chains, and the block-wide operations of a thread block that runs along one chain with a thread for
 * each label. Up to 32 labels that block is a single warp. All its threads must call these functions together.
 *
 * The samples lie end to end along one axis of positions, and `starts` has each one's first. `unary` is
 * [positions, labels]. The transition tables, `links`, are [tables, previous label, next label]. For each position,
 * `link_at` has the table that leads into it, and `given` its label or a negative number. */
#ifndef EBM_CHAIN_BLOCK_CUH
#define EBM_CHAIN_BLOCK_CUH

#include "../../../backends/cuda/common.cuh"

#define MAX_THREADS 1024
#define SHARED_ROWS 4

/* The set of paths that a query ranges over: all, those that match the given labels, or those that do not. */
enum { OVER_ALL, OVER_TRUTH, OVER_WRONG };
enum { NO_TRANSITION = -1 };

/* Mirrors the Python class `Chains`. */
struct Chains {
  i32 labels, over;
  const i64 *starts;
  const real *unary, *links;
  const i32 *link_at, *given;
  const i8 *agreeing; /* null; or for `wrong` with labels that are sets, [positions, labels]: those that agree */
};

/* Every chain kernel starts with these parameters. */
#define CHAIN_PARAMETERS                                                                \
  i32 labels, i32 over, const i64 *__restrict__ starts, const real *__restrict__ unary, \
      const real *__restrict__ links, const i32 *__restrict__ link_at, const i32 *__restrict__ given, \
      const i8 *__restrict__ agreeing_labels
#define THE_CHAINS Chains{labels, over, starts, unary, links, link_at, given, agreeing_labels}

/* What a forward pass saves: [positions, layers, labels] each, or null where nothing will read it. */
struct Messages {
  real *arriving; /* the message through the transition into a position */
  real *leaving;  /* the same, with the position's unary term */
};

/* The gradient of the transition tables. Tables that positions share add up in `sums`, in double: so many equal terms
 * would round the same way. Both are null where no gradient is wanted. */
struct TransitionGradient {
  real *direct;
  double *sums;
};

INLINE void add_to_transition(TransitionGradient gradient, i64 entry, double value) {
  if (gradient.sums)
    atomicAdd(gradient.sums + entry, value);
  else if (gradient.direct)
    atomicAdd(gradient.direct + entry, (real)value);
}

/* `wrong` needs two layers of messages: for paths that match the labels so far, and for those that have differed. */
INLINE int layers_of(const Chains &chains) { return chains.over == OVER_WRONG ? 2 : 1; }

INLINE i64 table_start(const Chains &chains, i64 index) { return index * chains.labels * chains.labels; }

INLINE bool contradicts(const Chains &chains, i64 at, int label) {
  if (chains.agreeing) return label < chains.labels && !chains.agreeing[at * chains.labels + label];
  return chains.given[at] >= 0 && chains.given[at] != label;
}

/* Whether taking this label at position `at` moves a path into the second layer. */
INLINE bool differs(const Chains &chains, i64 at, int label) {
  return chains.over == OVER_WRONG && contradicts(chains, at, label);
}

/* Over `truth`, all but the given label are impossible. So is a thread's label beyond the last. */
INLINE real unary_energy(const Chains &chains, i64 at, int label) {
  if (label >= chains.labels || (chains.over == OVER_TRUTH && contradicts(chains, at, label))) return INF;
  return chains.unary[at * chains.labels + label];
}

INLINE bool has_label(const Chains &chains) { return (int)threadIdx.x < chains.labels; }

/* This thread's entry in a row of an array [rows, labels]. */
INLINE real load_entry(const Chains &chains, const real *array, i64 row, real otherwise) {
  return has_label(chains) ? array[row * chains.labels + threadIdx.x] : otherwise;
}

INLINE void store_entry(const Chains &chains, real *array, i64 row, real value) {
  if (array && has_label(chains)) array[row * chains.labels + threadIdx.x] = value;
}

/* Shared memory holds SHARED_ROWS rows of a number for each thread, and then a staged copy of the transition tables. */
INLINE real *shared_row(int row) {
  DYNAMIC_SHARED(memory);
  return (real *)memory + row * blockDim.x;
}

INLINE real *staged_tables() { return shared_row(SHARED_ROWS); }

/* Copies `count` numbers there, or zeros for a null pointer. */
INLINE void stage(const real *tables, int count) {
  __syncthreads();
  for (int n = threadIdx.x; n < count; n += blockDim.x) staged_tables()[n] = tables ? tables[n] : 0;
  __syncthreads();
}

/* Writes each thread's number to shared row 0, and returns that row. */
INLINE const real *publish(real value) {
  __syncthreads();
  shared_row(0)[threadIdx.x] = value;
  __syncthreads();
  return shared_row(0);
}

struct SumProduct {
  INLINE real zero() { return 0; }
  INLINE real plus(real a, real b) { return a + b; }
  INLINE real times(real a, real b) { return a * b; }
};

struct MinSum {
  INLINE real zero() { return INF; }
  INLINE real plus(real a, real b) { return fmin(a, b); }
  INLINE real times(real a, real b) { return a + b; }
};

/* The semiring's sum over the block. Every thread gets the same result even among NaNs, so the block may branch on
 * it. */
template <class Semiring> INLINE real block_reduce(real value) {
  __shared__ real per_warp[MAX_THREADS / WARP];
#pragma unroll
  for (int step = WARP / 2; step; step /= 2) value = Semiring::plus(value, __shfl_xor_sync(FULL_MASK, value, step));
  if (blockDim.x == WARP) return value;
  __syncthreads();
  if (threadIdx.x % WARP == 0) per_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  real all = per_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) all = Semiring::plus(all, per_warp[warp]);
  return all;
}

struct alignas(16) Four {
  real at[4];
};

/* A dot product in the semiring. Four partial results hide the adder's latency, and four numbers of the row come in one
 * broadcast. */
template <class Semiring> INLINE real row_times_column(const real *row, const real *column, int labels) {
  real parts[4] = {Semiring::zero(), Semiring::zero(), Semiring::zero(), Semiring::zero()};
  int j = 0;
#pragma unroll 2
  for (; j + 4 <= labels; j += 4) {
    Four four = *(const Four *)(row + j);
#pragma unroll
    for (int n = 0; n < 4; n++)
      parts[n] = Semiring::plus(parts[n], Semiring::times(four.at[n], column[(j + n) * labels]));
  }
  for (; j < labels; j++) parts[0] = Semiring::plus(parts[0], Semiring::times(row[j], column[j * labels]));
  return Semiring::plus(Semiring::plus(parts[0], parts[1]), Semiring::plus(parts[2], parts[3]));
}

/* This thread's entry of a shared row times table `index` of `tables`, or of their copy in shared memory if `staged`.
 * The two calls compile to different kinds of load. */
template <class Semiring>
INLINE real row_times_table(const Chains &chains, const real *row, const real *tables, int staged, i32 index) {
  if (!has_label(chains)) return Semiring::zero();
  i64 column = table_start(chains, index) + threadIdx.x;
  return staged ? row_times_column<Semiring>(row, staged_tables() + column, chains.labels)
                : row_times_column<Semiring>(row, tables + column, chains.labels);
}

#endif
