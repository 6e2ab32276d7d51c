/* Sparse features times a parameter, and that product's gradient; see `SparseProduct` in interface.py. */
#ifndef EBM_SPARSE_H
#define EBM_SPARSE_H

#include "vector.h"

typedef struct {
  int64_t rows, columns, stride;
  const int64_t *wide_starts;
  const int32_t *wide_rows;
  const real *wide_scales; /* NULL where every one is 1 */
  const int64_t *single_starts;
  const int32_t *single_entries, *single_columns;
  const real *single_scales;
} SparseProduct;

INLINE real scale_at(const real *scales, int64_t at) { return scales ? scales[at] : 1; }

int ebm_sparse_product(const SparseProduct *product, const real *wide, const real *entries, real *out) {
  const SparseProduct p = *product;
  const real *end = out + p.rows * p.columns;
  for (int64_t row = 0; row < p.rows; row++, out += p.columns) {
    for (int64_t column = 0; column < p.columns; column += LANES) {
      vec sum = splat(0);
      for (int64_t at = p.wide_starts[row]; at < p.wide_starts[row + 1]; at++)
        sum += scale_at(p.wide_scales, at) * *(const vec *)(wide + p.wide_rows[at] * p.stride + column);
      /* A whole vector may spill into later rows, which are written afterwards. */
      if (end - (out + column) >= LANES)
        memcpy(out + column, &sum, sizeof sum);
      else
        memcpy(out + column, &sum, (end - (out + column)) * sizeof(real));
    }
    for (int64_t at = p.single_starts[row]; at < p.single_starts[row + 1]; at++)
      out[p.single_columns[at]] += scale_at(p.single_scales, at) * entries[p.single_entries[at]];
  }
  return EBM_OK;
}

/* Leaves rubbish in the padding of `wide`. */
int ebm_sparse_product_backward(const SparseProduct *product, const real *seed, real *wide, real *entries) {
  const SparseProduct p = *product;
  const real *end = seed + p.rows * p.columns;
  for (int64_t row = 0; row < p.rows; row++, seed += p.columns) {
    for (int64_t column = 0; column < p.columns; column += LANES) {
      vec part = splat(0);
      if (end - (seed + column) >= LANES)
        part = load_unaligned(seed + column);
      else
        memcpy(&part, seed + column, (end - (seed + column)) * sizeof(real));
      for (int64_t at = p.wide_starts[row]; at < p.wide_starts[row + 1]; at++)
        *(vec *)(wide + p.wide_rows[at] * p.stride + column) += scale_at(p.wide_scales, at) * part;
    }
    for (int64_t at = p.single_starts[row]; at < p.single_starts[row + 1]; at++)
      entries[p.single_entries[at]] += scale_at(p.single_scales, at) * seed[p.single_columns[at]];
  }
  return EBM_OK;
}

#endif
