/* A number for each of a variable's labels, padded to EBM_WIDTH, which is a whole number of vectors. */
#ifndef EBM_ROW_H
#define EBM_ROW_H

#include "vector.h"

#define VECTORS (EBM_WIDTH / LANES)
#define EACH_VECTOR(v) UNROLL for (int v = 0; v < VECTORS; v++)

typedef union {
  vec vectors[VECTORS];
  real at[EBM_WIDTH];
} Row;

INLINE mask labels_below(int v, int64_t bound) {
  return (mask)(lane_numbers() + (lane_bits)(v * LANES) < (lane_bits)bound);
}

/* Copy `count` energies and pad them with inf. */
INLINE void load_padded(Row *row, const real *from, int64_t count) {
  EACH_VECTOR(v)
    row->vectors[v] = pick(labels_below(v, count), load_first(from + v * LANES, count - v * LANES), splat(INF));
}

INLINE void add_unpadded(real *restrict to, const Row *row, real weight, int64_t count) {
  EACH_VECTOR(v) {
    int64_t left = count - v * LANES;
    store_first(to + v * LANES, load_first(to + v * LANES, left) + weight * row->vectors[v], left);
  }
}

INLINE void fill_row(Row *row, real value) { EACH_VECTOR(v) row->vectors[v] = splat(value); }

/* Move the entries of one row a label up, and those of another a label down. */
INLINE void shift_apart(Row *up, Row *down, real filler) {
  UNROLL for (int v = VECTORS - 1; v >= 0; v--)
    up->vectors[v] = WINDOW(v ? up->vectors[v ? v - 1 : 0] : splat(filler), up->vectors[v], LANES - 1);
  EACH_VECTOR(v)
    down->vectors[v] = WINDOW(down->vectors[v], v + 1 < VECTORS ? down->vectors[(v + 1) % VECTORS] : splat(filler), 1);
}

INLINE real least_of_row(const Row *row) {
  vec least = splat(INF);
  EACH_VECTOR(v) least = lesser(least, row->vectors[v]);
  return least_lane(least);
}

INLINE real sum_of_row(const Row *row) {
  vec sum = splat(0);
  EACH_VECTOR(v) sum += row->vectors[v];
  return sum_lanes(sum);
}

/* The first place of the least entry. */
INLINE int32_t best_of_row(const Row *row) {
  vec least = splat(least_of_row(row));
  int32_t best = 0;
  UNROLL for (int v = VECTORS - 1; v >= 0; v--) {
    unsigned lanes = equal_lanes(row->vectors[v], least);
    best = lanes ? v * LANES + __builtin_ctz(lanes) : best;
  }
  return best;
}

INLINE double soft_least_of_row(const Row *row, real beta) {
  real least = least_of_row(row);
  if (beta == INF || least == INF) return least;
  vec sum = splat(0);
  EACH_VECTOR(v) sum += exp_or_zero((least - row->vectors[v]) * beta);
  return least - log(sum_lanes(sum)) / beta;
}

/* Share `mass` among a row's labels in proportion to exp(-beta energy). */
INLINE void distribute(Row *shares, const Row *energies, real mass, real beta) {
  real least = least_of_row(energies);
  EACH_VECTOR(v) shares->vectors[v] = exp_or_zero((least - energies->vectors[v]) * beta);
  real sum = sum_of_row(shares);
  EACH_VECTOR(v) shares->vectors[v] *= sum > 0 ? mass / sum : 0;
}

#endif
