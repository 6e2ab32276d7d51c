/* A `Row` holds a number for each label of one variable, in SIMD vectors. The including file defines EBM_WIDTH, the
 * padded number of labels, as a multiple of LANES. Energies are padded with inf, and probabilities with 0. */
#ifndef EBM_ROW_H
#define EBM_ROW_H

#include "vector.h"

#define VECTORS (EBM_WIDTH / LANES)
#define EACH_VECTOR(v) UNROLL for (int v = 0; v < VECTORS; v++)

typedef union {
  vec vectors[VECTORS];
  real at[EBM_WIDTH];
} Row;

/* The lanes of vector `v` whose label is below `bound`. */
INLINE mask labels_below(int v, int64_t bound) {
  return (mask)(lane_numbers() + (lane_bits)(v * LANES) < (lane_bits)bound);
}

/* Copy `count` energies and pad them with inf. */
INLINE void load_padded(Row *row, const real *from, int64_t count) {
  EACH_VECTOR(v)
    row->vectors[v] = blend(labels_below(v, count), load_first(from + v * LANES, count - v * LANES), splat(INF));
}

/* to[:count] += weight * row */
INLINE void add_unpadded(real *restrict to, const Row *row, real weight, int64_t count) {
  EACH_VECTOR(v) {
    int64_t left = count - v * LANES;
    store_first(to + v * LANES, load_first(to + v * LANES, left) + weight * row->vectors[v], left);
  }
}

INLINE void fill_row(Row *row, real value) { EACH_VECTOR(v) row->vectors[v] = splat(value); }

/* Shifts `up` one label up and `down` one label down. `filler` comes in at the ends. */
INLINE void shift_apart(Row *up, Row *down, real filler) {
  UNROLL for (int v = VECTORS - 1; v >= 0; v--)
    up->vectors[v] = WINDOW(v ? up->vectors[v ? v - 1 : 0] : splat(filler), up->vectors[v], LANES - 1);
  EACH_VECTOR(v)
    down->vectors[v] = WINDOW(down->vectors[v], v + 1 < VECTORS ? down->vectors[(v + 1) % VECTORS] : splat(filler), 1);
}

INLINE real row_min(const Row *row) {
  vec minimum = splat(INF);
  EACH_VECTOR(v) minimum = vec_min(minimum, row->vectors[v]);
  return min_lanes(minimum);
}

INLINE real row_sum(const Row *row) {
  vec sum = splat(0);
  EACH_VECTOR(v) sum += row->vectors[v];
  return sum_lanes(sum);
}

/* The first label with the minimum entry. */
INLINE int32_t row_argmin(const Row *row) {
  vec minimum = splat(row_min(row));
  int32_t best = 0;
  UNROLL for (int v = VECTORS - 1; v >= 0; v--) {
    unsigned lanes = equal_lanes(row->vectors[v], minimum);
    best = lanes ? v * LANES + __builtin_ctz(lanes) : best;
  }
  return best;
}

/* -log(sum exp(-beta row)) / beta, which for beta = inf is the minimum. */
INLINE double row_soft_min(const Row *row, real beta) {
  real minimum = row_min(row);
  if (beta == INF || minimum == INF) return minimum;
  vec sum = splat(0);
  EACH_VECTOR(v) sum += exp_or_zero((minimum - row->vectors[v]) * beta);
  return minimum - log(sum_lanes(sum)) / beta;
}

/* Probabilities in proportion to exp(-beta energy) that add up to `mass`; all 0 if every energy is inf. */
INLINE void row_softmax(Row *probabilities, const Row *energies, real mass, real beta) {
  real minimum = row_min(energies);
  EACH_VECTOR(v) probabilities->vectors[v] = exp_or_zero((minimum - energies->vectors[v]) * beta);
  real sum = row_sum(probabilities);
  EACH_VECTOR(v) probabilities->vectors[v] *= sum > 0 ? mass / sum : 0;
}

#endif
