/* The layout that runs one sequence in each SIMD lane.
 *
 * With few labels, vectorising over the labels spends most of its time on padding, on sums across lanes and on waiting
 * for the step before. Here a vector holds one label of LANES different sequences, so there is none of that. Each lane
 * takes consecutive samples end to end, and restarts at the first position of each. All transitions must share one
 * table.
 *
 * Step t is the t-th position of every lane. `starts` has each sample's first position, and `link_at` the transition
 * table that leads into each position. */
#ifndef EBM_CHAIN_LANES_H
#define EBM_CHAIN_LANES_H

#include "tables.h"

#define MAX_LANE_LABELS 128
#define LANE_LABELS (EBM_WIDTH <= MAX_LANE_LABELS ? EBM_WIDTH : LANES) /* wider builds never come here */
#define EACH_LANE(lane) for (int lane = 0; lane < LANES; lane++)
/* Memory is prefetched this many steps early. */
#define PREFETCH_STEPS 2

/* Lane n has the samples from firsts[n] up to firsts[n + 1]. The longest lane has `steps` positions. */
typedef struct {
  int64_t steps, firsts[LANES + 1];
} LanePlan;

/* Divides the samples evenly among the lanes. Returns whether this layout applies and keeps the lanes busy enough. */
static inline int assign_lanes(const Chains *chains, LanePlan *plan) {
  if (chains->over != OVER_ALL || chains->link_count > 1 || EBM_WIDTH > MAX_LANE_LABELS) return 0;
  const int64_t *starts = chains->starts, positions = starts[chains->samples];
  int64_t sample = plan->steps = plan->firsts[0] = 0;
  EACH_LANE(lane) {
    while (sample < chains->samples && (starts[sample] + starts[sample + 1]) * LANES <= 2 * positions * (lane + 1))
      sample++;
    int64_t length = starts[plan->firsts[lane + 1] = sample] - starts[plan->firsts[lane]];
    if (length > plan->steps) plan->steps = length;
  }
  return positions && 3 * plan->steps * LANES <= 5 * positions; /* the lanes are busy for at least 60% of the steps */
}

/* Where the lanes are at some step. */
typedef struct {
  int64_t samples[LANES];
  int64_t offsets[LANES]; /* into the unary energies; their end for a lane that is idle */
  vec restarts;           /* 1 where no transition leads in, else 0 */
} Cursor;

INLINE Cursor first_cursor(const LanePlan *plan) {
  Cursor cursor = {0};
  EACH_LANE(n) cursor.samples[n] = plan->firsts[n];
  return cursor;
}

/* Moves the cursor on to step t. */
INLINE void advance(Cursor *cursor, const Chains *chains, const LanePlan *plan, int64_t t) {
  const int64_t *starts = chains->starts;
  EACH_LANE(n) {
    const int64_t at = starts[plan->firsts[n]] + t, is_idle = at >= starts[plan->firsts[n + 1]];
    cursor->offsets[n] = (is_idle ? starts[chains->samples] : at) * chains->labels;
    while (!is_idle && at == starts[cursor->samples[n] + 1]) cursor->samples[n]++;
    cursor->restarts[n] = is_idle || at == starts[cursor->samples[n]] || chains->link_at[at] == NO_TRANSITION;
  }
}

/* out[k][n] = rows[offsets[n] + k]. This and `add_transposed` move full vectors, which reach into the next row but
 * never past `end`. An idle lane's offset is `end`. */
static void load_transposed(vec *out, const real *rows, const int64_t *offsets, int64_t labels, int64_t end) {
  for (int64_t first = 0; first < labels; first += LANES) {
    vec block[LANES];
    UNROLL_TILE EACH_LANE(n) block[n] = load_first(rows + offsets[n] + first, end - offsets[n] - first);
    transpose_square(block);
    UNROLL_TILE EACH_LANE(n) out[first + n] = block[n];
  }
}

/* rows[offsets[n] + k] += in[k][n] */
INLINE void add_transposed(real *rows, const vec *in, const int64_t *offsets, int64_t labels, int64_t end) {
  for (int64_t first = 0; first < labels; first += LANES) {
    vec block[LANES];
    UNROLL_TILE EACH_LANE(n) block[n] = in[first + n];
    transpose_square(block);
    UNROLL_TILE EACH_LANE(n) {
      real *to = rows + offsets[n] + first;
      int64_t left = end - offsets[n] - first;
      __builtin_prefetch(to - PREFETCH_STEPS * labels);
      store_first(to, load_first(to, left) + block[n], left);
    }
  }
}

/* The most entries of a product that one tile keeps in registers. */
#define LABELS_AT_ONCE 12

INLINE void product_tile(vec *restrict out, const vec *in, const Row *table, int64_t inputs, int64_t first, int size) {
  vec sums[LABELS_AT_ONCE];
  UNROLL_TILE for (int k = 0; k < size; k++) sums[k] = splat(0);
  for (int64_t j = 0; j < inputs; j++)
    UNROLL_TILE for (int k = 0; k < size; k++) sums[k] += in[j] * table[j].at[first + k];
  UNROLL_TILE for (int k = 0; k < size; k++) out[first + k] = sums[k];
}

/* out[k] = the sum over j of in[j] table[j][k]. Tiles are of about one size, since a small one is slow. */
static void sum_product_lanes(vec *restrict out, const vec *in, const Row *table, int64_t inputs, int64_t outputs) {
  for (int first = 0, tiles = ((int)outputs + LABELS_AT_ONCE - 1) / LABELS_AT_ONCE; tiles; tiles--) {
    int size = ((int)outputs - first) / tiles;
#define TILE(size) case size: product_tile(out, in, table, inputs, first, size); break;
    switch (size) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12) }
#undef TILE
    first += size;
  }
}

#endif
