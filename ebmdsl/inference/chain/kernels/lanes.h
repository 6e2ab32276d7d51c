/* The layout that runs one sequence in each SIMD lane.
 *
 * With few labels, vectorising over the labels spends most of its time on padding, on sums across lanes and on waiting
 * for the step before. Here a vector holds one label of LANES different sequences, so there is none of that. Each lane
 * takes a run of consecutive positions, and restarts at the first position of each sample. All transitions must share
 * one table.
 *
 * Step t is the t-th position of every lane. `starts` has each sample's first position, and `link_at` the transition
 * table that leads into each position. */
#ifndef EBM_CHAIN_LANES_H
#define EBM_CHAIN_LANES_H

#include "tables.h"

#define MAX_LANE_LABELS 512
#define LANE_LABELS (EBM_WIDTH <= MAX_LANE_LABELS ? EBM_WIDTH : LANES) /* wider builds never come here */
#define EACH_LANE(lane) for (int lane = 0; lane < LANES; lane++)
/* Memory is prefetched this many steps early. */
#define PREFETCH_STEPS 2

/* Lane n has the positions from firsts[n] up to firsts[n + 1]. The longest lane has `steps` positions. */
typedef struct {
  int64_t steps, firsts[LANES + 1];
  int64_t samples[LANES + 1]; /* that of each lane's first position, or an earlier one */
} LanePlan;

INLINE int suits_lanes(const Chains *chains) {
  const int64_t positions = chains->starts[chains->samples];
  return chains->over == OVER_ALL && chains->link_count <= 1 && EBM_WIDTH <= MAX_LANE_LABELS && positions &&
         positions < INT32_MAX; /* a `mask` counts the steps */
}

/* Divides whole samples evenly among the lanes. Returns whether this layout applies and keeps the lanes busy enough. */
static inline int assign_lanes(const Chains *chains, LanePlan *plan) {
  if (!suits_lanes(chains)) return 0;
  const int64_t *starts = chains->starts, positions = starts[chains->samples];
  int64_t sample = plan->steps = plan->firsts[0] = plan->samples[0] = 0;
  EACH_LANE(lane) {
    while (sample < chains->samples && (starts[sample] + starts[sample + 1]) * LANES <= 2 * positions * (lane + 1))
      sample++;
    plan->samples[lane + 1] = sample, plan->firsts[lane + 1] = starts[sample];
    if (starts[sample] - plan->firsts[lane] > plan->steps) plan->steps = starts[sample] - plan->firsts[lane];
  }
  return 3 * plan->steps * LANES <= 5 * positions; /* the lanes are busy for at least 60% of the steps */
}

#define EACH_LANE_IN(lane, bits) \
  for (unsigned left = bits, lane; left && (lane = __builtin_ctz(left), 1); left &= left - 1)

INLINE unsigned lanes_where(mask condition) { return equal_lanes((vec)(condition & (mask)splat(1)), splat(1)); }

/* Where the lanes are at some step. Most steps only move each lane on, so a lane is looked at only where it `stops`. */
typedef struct {
  int64_t samples[LANES]; /* -1 for a lane that is idle */
  int64_t offsets[LANES]; /* into the unary energies; their end for a lane that is idle */
  int64_t strides[LANES]; /* of the offsets */
  mask stops;             /* the next step at which the lane may restart, change its sample or fall idle */
  vec restarts;           /* 1 where no transition leads in, else 0 */
  vec idle;               /* likewise */
} Cursor;

INLINE Cursor first_cursor(const LanePlan *plan) {
  Cursor cursor = {0};
  EACH_LANE(n) cursor.samples[n] = plan->samples[n];
  return cursor;
}

INLINE void make_idle(Cursor *cursor, const Chains *chains, int n) {
  cursor->samples[n] = cursor->stops[n] = -1, cursor->idle[n] = 1;
  cursor->offsets[n] = chains->starts[chains->samples] * chains->labels, cursor->strides[n] = 0;
}

/* Moves the cursor on to step t. Returns the lanes that stop there, as bits. */
INLINE unsigned advance(Cursor *cursor, const Chains *chains, const LanePlan *plan, int64_t t) {
  const mask stopping = cursor->stops == (lane_bits)t;
  const unsigned lanes = lanes_where(stopping);
  cursor->restarts = blend(stopping, splat(1), cursor->idle);
  EACH_LANE(n) cursor->offsets[n] += cursor->strides[n];
  EACH_LANE_IN(n, lanes) {
    const int64_t *starts = chains->starts, at = plan->firsts[n] + t;
    int64_t sample = cursor->samples[n], next = at + 1, end = plan->firsts[n + 1];
    if (at >= end) {
      make_idle(cursor, chains, n);
      continue;
    }
    while (at >= starts[sample + 1]) sample++;
    if (!t && at > starts[sample] && chains->link_at[at] != NO_TRANSITION) cursor->restarts[n] = 0;
    if (end > starts[sample + 1]) end = starts[sample + 1];
    while (next < end && chains->link_at[next] != NO_TRANSITION) next++;
    cursor->samples[n] = sample, cursor->stops[n] = (lane_bits)(next - plan->firsts[n]);
    cursor->offsets[n] = at * chains->labels, cursor->strides[n] = chains->labels;
  }
  return lanes;
}

/* The cursor for a pass from the last step to the first. It does not keep `restarts`. */
INLINE Cursor last_cursor(const Chains *chains, const LanePlan *plan) {
  Cursor cursor = {0};
  EACH_LANE(n) {
    make_idle(&cursor, chains, n);
    cursor.stops[n] = (lane_bits)(plan->firsts[n + 1] - plan->firsts[n] - 1), cursor.samples[n] = plan->samples[n + 1];
  }
  return cursor;
}

/* Moves that cursor back to step t. Returns the lanes that enter a sample there, as bits. */
INLINE unsigned retreat(Cursor *cursor, const Chains *chains, const LanePlan *plan, int64_t t) {
  const unsigned lanes = lanes_where(cursor->stops == (lane_bits)t);
  EACH_LANE(n) cursor->offsets[n] -= cursor->strides[n];
  EACH_LANE_IN(n, lanes) {
    const int64_t at = plan->firsts[n] + t;
    while (at < chains->starts[cursor->samples[n]]) cursor->samples[n]--;
    cursor->stops[n] = (lane_bits)(chains->starts[cursor->samples[n]] - plan->firsts[n] - 1);
    cursor->offsets[n] = at * chains->labels, cursor->strides[n] = chains->labels;
  }
  return lanes;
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
