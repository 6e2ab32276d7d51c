/* A number for each of a variable's labels, padded to EBM_WIDTH and held by a team of EBM_TEAM threads.
 *
 * With few labels a team is one thread, which has the row in registers and needs no shuffle. With more it is a warp,
 * whose lanes take the labels in turn. Either way teams may branch as they like, and a team branches as one. */
#ifndef EBM_SWEEP_ROWS_CUH
#define EBM_SWEEP_ROWS_CUH

#include "sweep_tables.cuh"

#define TEAM EBM_TEAM
#define CHUNKS (EBM_WIDTH / TEAM)
#define LANE ((i32)(threadIdx.x % TEAM))
#define LABEL(c) ((c) * TEAM + LANE)
#if TEAM == 1 || CHUNKS <= 4
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("unroll 1")
#endif
#define EACH_CHUNK(c) UNROLL for (i32 c = 0; c < CHUNKS; c++)

/* Shares `count` items among all teams of a launch. */
#define FOR_EACH_TEAM(i, count)                                                 \
  for (i64 i = (blockIdx.x * (i64)blockDim.x + threadIdx.x) / TEAM; i < (count); \
       i += (i64)gridDim.x * blockDim.x / TEAM)

struct Row {
  real at[CHUNKS];

  /* A plain copy of a long row would go through more registers than there are. */
  __device__ Row() {}
  __device__ Row(const Row &other) { *this = other; }
  __device__ void operator=(const Row &other) { EACH_CHUNK(c) at[c] = other.at[c]; }
};

/* Rows in memory. Those of single threads are cut into packs of up to 16 bytes, and the same pack of all rows lies
 * together, so that neighbouring threads with neighbouring rows read and write whole lines. */
struct Rows {
  real *numbers;
  i64 count;
};

constexpr i32 PACK = TEAM > 1 ? 1 : EBM_WIDTH * sizeof(real) < 16 ? EBM_WIDTH : 16 / sizeof(real);

struct alignas(PACK * sizeof(real)) Pack {
  real at[PACK];
};

INLINE real *place_of(const Rows &rows, i64 row, i32 label) {
  return rows.numbers + (TEAM > 1 ? row * EBM_WIDTH + label : (label / PACK * rows.count + row) * PACK + label % PACK);
}

INLINE Row load(const Rows &rows, i64 number) {
  Row row;
  UNROLL for (i32 c = 0; c < CHUNKS; c += PACK) {
    Pack pack = *(const Pack *)place_of(rows, number, LABEL(c));
    UNROLL for (i32 n = 0; n < PACK; n++) row.at[c + n] = pack.at[n];
  }
  return row;
}

INLINE void store(const Rows &rows, i64 number, const Row &row) {
  UNROLL for (i32 c = 0; c < CHUNKS; c += PACK) {
    Pack pack;
    UNROLL for (i32 n = 0; n < PACK; n++) pack.at[n] = row.at[c + n];
    *(Pack *)place_of(rows, number, LABEL(c)) = pack;
  }
}

template <class T> INLINE T from_lane(T x, i32 lane) { return TEAM > 1 ? __shfl_sync(WHOLE_WARP, x, lane) : x; }

INLINE void fill(Row &row, real value) { EACH_CHUNK(c) row.at[c] = value; }

INLINE void add(Row &to, const Row &row) { EACH_CHUNK(c) to.at[c] += row.at[c]; }

INLINE real least_of(const Row &row) {
  real least = INF;
  EACH_CHUNK(c) least = lesser(least, row.at[c]);
  return warp_min(least, TEAM);
}

INLINE real odds_in(const Row &row, real least, real beta) {
  real odds = 0;
  EACH_CHUNK(c) odds += odds_of(row.at[c], least, beta);
  return warp_sum(odds, TEAM);
}

INLINE double soft_least_of(const Row &row, real beta) {
  real least = least_of(row);
  return beta == INF || least == INF ? least : least - log((double)odds_in(row, least, beta)) / beta;
}

/* The first place of the least entry. */
INLINE i32 best_of(const Row &row) {
  real least = least_of(row);
  i32 best = EBM_WIDTH;
  EACH_CHUNK(c) if (row.at[c] == least) best = lesser(best, LABEL(c));
  return warp_min(best, TEAM) % EBM_WIDTH;
}

/* Leaves a least entry of 0 and a padding of inf, and returns what was taken off. */
INLINE real normalise(Row &row, i32 count) {
  EACH_CHUNK(c) if (LABEL(c) >= count) row.at[c] = INF;
  real least = least_of(row), shift = least < INF ? least : 0;
  EACH_CHUNK(c) row.at[c] -= shift;
  return least;
}

/* Moves the entries of one row a label up, and those of another a label down. Inf comes in at the ends. */
INLINE void shift_apart(Row &up, Row &down) {
  real from_below = INF, from_above = INF;
  EACH_CHUNK(c) {
    real low = from_lane(up.at[c], (LANE + TEAM - 1) % TEAM);
    real high = from_lane(down.at[CHUNKS - 1 - c], (LANE + 1) % TEAM);
    up.at[c] = LANE == 0 ? from_below : low, from_below = low;
    down.at[CHUNKS - 1 - c] = LANE == TEAM - 1 ? from_above : high, from_above = high;
  }
}

#endif
