/* Soft minima where no transition joins two positions, as in a classifier or a mixture: a softmax at each position,
 * with one position in each SIMD lane. A tile is LANES consecutive positions, and has a vector for each label. */
#ifndef EBM_CHAIN_UNLINKED_H
#define EBM_CHAIN_UNLINKED_H

#include "lanes.h"

INLINE int suits_unlinked(const Chains *chains, double beta) {
  return !chains->link_count && beta < INF && chains->over != OVER_WRONG && EBM_WIDTH <= MAX_LANE_LABELS &&
         chains->starts[chains->samples] >= LANES;
}

/* The bytes of all tiles' probabilities. */
INLINE int64_t unlinked_bytes(const Chains *chains) {
  return (chains->starts[chains->samples] + LANES - 1) / LANES * chains->labels * sizeof(vec);
}

/* The label to which the query fixes a position, or a negative number. */
INLINE int32_t fixed_label(const Chains *chains, int64_t at) {
  return chains->over == OVER_TRUTH ? chains->given[at] : -1;
}

INLINE int has_open_position(const Chains *chains, int64_t first, int count) {
  int32_t labels = 0;
  for (int lane = 0; lane < count && labels >= 0; lane++) labels |= fixed_label(chains, first + lane);
  return labels < 0;
}

/* Transposes `count` rows into a tile. Idle lanes repeat the first. */
INLINE void load_tile(vec *tile, const real *rows, int64_t labels, int count) {
  int64_t label = 0;
  for (; count == LANES && label + LANES <= labels; label += LANES) {
    UNROLL_TILE EACH_LANE(lane) tile[label + lane] = load_unaligned(rows + lane * labels + label);
    transpose_square(tile + label);
  }
  for (; label < labels; label++) {
    vec column = splat(0);
    UNROLL_TILE EACH_LANE(lane) column[lane] = rows[(lane < count ? lane : 0) * labels + label];
    tile[label] = column;
  }
}

/* Adds a tile, times a weight for each lane, to `count` rows. */
INLINE void add_tile(real *rows, const vec *tile, vec weights, int64_t labels, int count) {
  int64_t label = 0;
  for (; count == LANES && label + LANES <= labels; label += LANES) {
    vec square[LANES];
    UNROLL_TILE EACH_LANE(n) square[n] = tile[label + n] * weights;
    transpose_square(square);
    UNROLL_TILE EACH_LANE(lane) {
      real *to = rows + lane * labels + label;
      store_first(to, load_unaligned(to) + square[lane], LANES);
    }
  }
  for (; label < labels; label++) {
    const vec column = tile[label] * weights;
    UNROLL_TILE EACH_LANE(lane) if (lane < count) rows[lane * labels + label] += column[lane];
  }
}

/* Sets each sample's soft minimum. Unless it is NULL, `saved` takes the probabilities of each tile that is not fixed. */
static void unlinked_forward(const Chains *chains, real beta, vec *saved, double *values) {
  const int64_t labels = chains->labels, positions = chains->starts[chains->samples];
  memset(values, 0, chains->samples * sizeof *values);
  vec tile[LANE_LABELS];
  for (int64_t first = 0, sample = 0; first < positions; first += LANES) {
    if (first % (64 * LANES) == 0 && should_stop(64 * LANES * labels)) return;
    const int count = positions - first < LANES ? (int)(positions - first) : LANES;
    const real *rows = chains->unary + first * labels;
    vec minimum = splat(INF), excess = splat(0);
    if (has_open_position(chains, first, count)) {
      load_tile(tile, rows, labels, count);
      vec sum = splat(0);
      for (int64_t label = 0; label < labels; label++) minimum = vec_min(minimum, tile[label]);
      for (int64_t label = 0; label < labels; label++) sum += tile[label] = exp_or_zero((minimum - tile[label]) * beta);
      sum = vec_max(sum, splat(1)); /* it is 0 if every label is impossible */
      excess = vec_log(sum);
      for (int64_t label = 0; saved && label < labels; label++)
        saved[first / LANES * labels + label] = tile[label] * (1 / sum);
    }
    const double temperature = 1 / (double)beta;
    for (int lane = 0; lane < count; lane++) {
      const int32_t fixed = fixed_label(chains, first + lane);
      while (first + lane >= chains->starts[sample + 1]) sample++;
      values[sample] += fixed >= 0 ? rows[lane * labels + fixed] : minimum[lane] - excess[lane] * temperature;
    }
  }
}

/* Adds each sample's weight times its marginals to `gradient`, unless its method is 0. */
static void unlinked_backward(const Chains *chains, const vec *saved, const int8_t *methods, const double *weights,
                              real *gradient) {
  const int64_t labels = chains->labels, positions = chains->starts[chains->samples];
  for (int64_t first = 0, sample = 0; first < positions; first += LANES) {
    if (first % (64 * LANES) == 0 && should_stop(64 * LANES * labels)) return;
    const int count = positions - first < LANES ? (int)(positions - first) : LANES;
    real *rows = gradient + first * labels, of_open[LANES] = {0};
    for (int lane = 0; lane < count; lane++) {
      const int32_t fixed = fixed_label(chains, first + lane);
      while (first + lane >= chains->starts[sample + 1]) sample++;
      const real weight = methods[sample] ? (real)weights[sample] : 0;
      if (fixed >= 0) rows[lane * labels + fixed] += weight; else of_open[lane] = weight;
    }
    if (has_open_position(chains, first, count))
      add_tile(rows, saved + first / LANES * labels, load_unaligned(of_open), labels, count);
  }
}

#endif
