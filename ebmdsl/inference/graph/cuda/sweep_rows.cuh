/* A `Row` holds a number for each label of one variable, padded to EBM_WIDTH, in the registers of a group of EBM_TEAM
 * threads.
 *
 * With few labels a group is one thread, which needs no shuffle. With more it is a warp, and with many a whole block,
 * so that no thread needs much local memory. A group's lanes take the labels in turn, a chunk of GROUP at a time.
 * Different groups may diverge, but the threads of one group must not. */
#ifndef EBM_SWEEP_ROWS_CUH
#define EBM_SWEEP_ROWS_CUH

#include "sweep_tables.cuh"

#define GROUP EBM_TEAM
#define CHUNKS (EBM_WIDTH / GROUP)
#define LANE ((i32)(threadIdx.x % GROUP))
#define LABEL(c) ((c) * GROUP + LANE)
#if GROUP == 1 || CHUNKS <= 4
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("unroll 1")
#endif
#define EACH_CHUNK(c) UNROLL for (i32 c = 0; c < CHUNKS; c++)

/* A grid-stride loop over `count` items, with a group for each. */
#define FOR_EACH_GROUP(i, count)                                                  \
  for (i64 i = (blockIdx.x * (i64)blockDim.x + threadIdx.x) / GROUP; i < (count); \
       i += (i64)gridDim.x * blockDim.x / GROUP)

struct Row {
  real at[CHUNKS];

  /* A plain copy of a long row would go through more registers than there are. */
  __device__ Row() {}
  __device__ Row(const Row &other) { *this = other; }
  __device__ void operator=(const Row &other) { EACH_CHUNK(c) at[c] = other.at[c]; }
};

/* Rows in global memory. Those of single threads are cut into packs of up to 16 bytes, and the same pack of all rows
 * lies together, so that neighbouring threads' accesses are coalesced. */
struct Rows {
  real *numbers;
  i64 count;
};

constexpr i32 PACK = GROUP > 1 ? 1 : EBM_WIDTH * sizeof(real) < 16 ? EBM_WIDTH : 16 / sizeof(real);

struct alignas(PACK * sizeof(real)) Pack {
  real at[PACK];
};

INLINE real *address_of(const Rows &rows, i64 row, i32 label) {
  return rows.numbers + (GROUP > 1 ? row * EBM_WIDTH + label : (label / PACK * rows.count + row) * PACK + label % PACK);
}

INLINE Row load(const Rows &rows, i64 number) {
  Row row;
  UNROLL for (i32 c = 0; c < CHUNKS; c += PACK) {
    Pack pack = *(const Pack *)address_of(rows, number, LABEL(c));
    UNROLL for (i32 n = 0; n < PACK; n++) row.at[c + n] = pack.at[n];
  }
  return row;
}

INLINE void store(const Rows &rows, i64 number, const Row &row) {
  UNROLL for (i32 c = 0; c < CHUNKS; c += PACK) {
    Pack pack;
    UNROLL for (i32 n = 0; n < PACK; n++) pack.at[n] = row.at[c + n];
    *(Pack *)address_of(rows, number, LABEL(c)) = pack;
  }
}

/* The `x` of the group's lane `lane`. */
template <class T> INLINE T from_lane(T x, i32 lane) {
#if GROUP > WARP
  __shared__ T exchanged[GROUP];
  __syncthreads();
  exchanged[LANE] = x;
  __syncthreads();
  return exchanged[lane];
#else
  return GROUP > 1 ? __shfl_sync(FULL_MASK, x, lane) : x;
#endif
}

/* The `x` of the lane `step` below or above this one, or its own where there is none. */
INLINE real from_lower_lane(real x, i32 step) { return from_lane(x, LANE >= step ? LANE - step : LANE); }
INLINE real from_higher_lane(real x, i32 step) { return from_lane(x, LANE + step < GROUP ? LANE + step : LANE); }

/* Reductions over the group. In a block, each warp goes on to reduce the results of all warps. */
template <class T> INLINE T group_min(T x) {
  if (GROUP <= WARP) return warp_min(x, GROUP);
  return warp_min(from_lane(warp_min(x), LANE * WARP % GROUP), GROUP / WARP);
}

template <class T> INLINE T group_sum(T x) {
  if (GROUP <= WARP) return warp_sum(x, GROUP);
  return warp_sum(from_lane(warp_sum(x), LANE * WARP % GROUP), GROUP / WARP);
}

INLINE void fill(Row &row, real value) { EACH_CHUNK(c) row.at[c] = value; }

INLINE void add(Row &to, const Row &row) { EACH_CHUNK(c) to.at[c] += row.at[c]; }

INLINE real row_min(const Row &row) {
  real minimum = INF;
  EACH_CHUNK(c) minimum = min_of(minimum, row.at[c]);
  return group_min(minimum);
}

INLINE real row_boltzmann_sum(const Row &row, real minimum, real beta) {
  real sum = 0;
  EACH_CHUNK(c) sum += boltzmann(row.at[c], minimum, beta);
  return group_sum(sum);
}

INLINE double row_soft_min(const Row &row, real beta) {
  real minimum = row_min(row);
  return beta == INF || minimum == INF ? minimum : minimum - log((double)row_boltzmann_sum(row, minimum, beta)) / beta;
}

/* The first label with the minimum entry. */
INLINE i32 row_argmin(const Row &row) {
  real minimum = row_min(row);
  i32 best = EBM_WIDTH;
  EACH_CHUNK(c) if (row.at[c] == minimum) best = min_of(best, LABEL(c));
  return group_min(best) % EBM_WIDTH;
}

/* Leaves a minimum of 0 and a padding of inf, and returns what was subtracted. */
INLINE real normalise(Row &row, i32 count) {
  EACH_CHUNK(c) if (LABEL(c) >= count) row.at[c] = INF;
  real minimum = row_min(row), shift = minimum < INF ? minimum : 0;
  EACH_CHUNK(c) row.at[c] -= shift;
  return minimum;
}

/* Shifts `up` one label up and `down` one label down. Inf comes in at the ends. */
INLINE void shift_apart(Row &up, Row &down) {
  real from_below = INF, from_above = INF;
  EACH_CHUNK(c) {
    real low = from_lane(up.at[c], (LANE + GROUP - 1) % GROUP);
    real high = from_lane(down.at[CHUNKS - 1 - c], (LANE + 1) % GROUP);
    up.at[c] = LANE == 0 ? from_below : low, from_below = low;
    down.at[CHUNKS - 1 - c] = LANE == GROUP - 1 ? from_above : high, from_above = high;
  }
}

#endif
