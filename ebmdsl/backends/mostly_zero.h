/* A matrix product with few columns whose large operand is mostly zeros, as binary images and counts of words are.
 * Forward, tall = large @ small. Backward, small = transpose(large) @ tall, which is the gradient for the weights.
 * Each row's nonzeros are found as it is read, so no sparse form is stored. */
#ifndef EBM_MOSTLY_ZERO_H
#define EBM_MOSTLY_ZERO_H

#include "vector.h"

#define VECTORS_AT_ONCE 4
#define BYTES_AHEAD 2048 /* the distance of prefetching */

typedef struct {
  int64_t rows, depth, columns, backward;
  const real *large; /* [rows, depth] */
  real *small;       /* [depth, columns]: the weights, or backward the result */
  real *tall;        /* [rows, columns]: the result, or backward its cotangent */
} MostlyZero;

/* A bit for each of up to 64 entries that is not 0. */
INLINE uint64_t present(const real *entries, int64_t count) {
  uint64_t zeros = 0;
  if (count >= 64) {
    UNROLL_TILE for (int n = 0; n < 64; n += LANES)
      zeros |= (uint64_t)equal_lanes(load_unaligned(entries + n), splat(0)) << n;
    return ~zeros;
  }
  for (int n = 0; n < count; n += LANES)
    zeros |= (uint64_t)equal_lanes(load_first(entries + n, count - n), splat(0)) << n;
  return ~zeros & (((uint64_t)1 << count) - 1);
}

/* The product for `vectors` vectors of columns from `column` on. `table` is those columns of `small`, as
 * [depth, vectors], and `own` those of one row of `tall`. Returns 0, with NaN where a cotangent is not finite. */
INLINE vec skip_zeros(const MostlyZero p, int64_t column, int vectors, int backward, vec *table) {
  vec check = splat(0);
  for (int64_t row = 0; row < p.rows && !should_stop(p.depth * LANES); row++) {
    const real *entries = p.large + row * p.depth;
    real *tall = p.tall + row * p.columns + column;
    vec own[VECTORS_AT_ONCE];
    UNROLL for (int v = 0; v < vectors; v++) {
      own[v] = backward ? load_first(tall + v * LANES, p.columns - column - v * LANES) : splat(0);
      if (backward) check += 0 * own[v];
    }
    for (int64_t first = 0; first < p.depth; first += 64) {
      UNROLL for (size_t byte = 0; byte < 64 * sizeof(real); byte += LINE_BYTES)
        __builtin_prefetch((const char *)(entries + first) + BYTES_AHEAD + byte);
      for (uint64_t bits = present(entries + first, p.depth - first); bits; bits &= bits - 1) {
        int64_t k = first + __builtin_ctzll(bits);
        real entry = entries[k];
        UNROLL for (int v = 0; v < vectors; v++)
          if (backward) table[k * vectors + v] += entry * own[v];
          else own[v] += entry * table[k * vectors + v];
      }
    }
    if (!backward)
      UNROLL for (int v = 0; v < vectors; v++) store_first(tall + v * LANES, own[v], p.columns - column - v * LANES);
  }
  return check;
}

/* Returns whether the result counts. It does not if memory ran out, or if the other operand is not finite, since a
 * dense product makes NaN of 0 times inf. */
static int mostly_zero_product(const MostlyZero p) {
  vec *table = allocate_lines((size_t)p.depth * VECTORS_AT_ONCE * sizeof(vec)), check = splat(0);
  if (!table) return 0;
  for (int64_t column = 0; column < p.columns; column += VECTORS_AT_ONCE * LANES) {
    int64_t left = p.columns - column;
    int vectors = left > VECTORS_AT_ONCE * LANES ? VECTORS_AT_ONCE : (int)((left + LANES - 1) / LANES);
    for (int64_t k = 0; k < p.depth; k++)
      for (int v = 0; v < vectors; v++) {
        vec weights =
            p.backward ? splat(0) : load_first(p.small + k * p.columns + column + v * LANES, left - v * LANES);
        table[k * vectors + v] = weights, check += 0 * weights;
      }
#define WITH(count) \
  check += p.backward ? skip_zeros(p, column, count, 1, table) : skip_zeros(p, column, count, 0, table)
    if (vectors == 1) WITH(1);
    else if (vectors == 2) WITH(2);
    else if (vectors == 3) WITH(3);
    else WITH(VECTORS_AT_ONCE);
#undef WITH
    for (int64_t k = 0; k < p.depth && p.backward; k++)
      for (int v = 0; v < vectors; v++)
        store_first(p.small + k * p.columns + column + v * LANES, table[k * vectors + v], left - v * LANES);
  }
  free_lines(table);
  return sum_lanes(check) == 0;
}

#endif
