/* Sparse features times a parameter, and that product's gradient; see `SparseProduct` in interface.py. */
#ifndef EBM_SPARSE_H
#define EBM_SPARSE_H

#include "vector.h"

/* The weights are scattered over megabytes, so each is asked for this many steps before it is needed. */
#define AHEAD 32

typedef struct {
  int64_t rows, columns, stride, singles;
  const int64_t *wide_starts;
  const int32_t *wide_rows;
  const real *wide_scales; /* NULL where every one is 1 */
  const int64_t *single_places;
  const int32_t *single_entries;
  const real *single_scales;
} SparseProduct;

INLINE real scale_at(const real *scales, int64_t at) { return scales ? scales[at] : 1; }

INLINE int64_t ahead_of(int64_t at, int64_t count) { return at + AHEAD < count ? at + AHEAD : at; }

/* `lines` cache lines of each row, from `column` on. With `backward`, the sums flow into `wide` instead. */
INLINE void wide_strip(const SparseProduct p, int64_t column, int lines, int backward, real *wide, real *sums) {
  const int vectors = lines * LINE_BYTES / VECTOR_BYTES;
  const int64_t count = p.wide_starts[p.rows], width = p.columns - column;
  wide += column, sums += column;
  for (int64_t row = 0; row < p.rows; row++, sums += p.columns) {
    vec part[2 * LINE_BYTES / VECTOR_BYTES];
    UNROLL for (int v = 0; v < vectors; v++)
      part[v] = backward ? load_first(sums + v * LANES, width - v * LANES) : splat(0);
    for (int64_t at = p.wide_starts[row]; at < p.wide_starts[row + 1]; at++) {
      const char *later = (const char *)(wide + p.wide_rows[ahead_of(at, count)] * p.stride);
      UNROLL for (int line = 0; line < lines; line++) __builtin_prefetch(later + line * LINE_BYTES);
      vec *weights = (vec *)(wide + p.wide_rows[at] * p.stride);
      real scale = scale_at(p.wide_scales, at);
      UNROLL for (int v = 0; v < vectors; v++)
        if (backward) weights[v] += scale * part[v]; else part[v] += scale * weights[v];
    }
    if (!backward) UNROLL for (int v = 0; v < vectors; v++) store_first(sums + v * LANES, part[v], width - v * LANES);
  }
}

INLINE void wide_product(const SparseProduct p, int backward, real *wide, real *sums) {
  const int64_t per_line = LINE_BYTES / sizeof(real);
  int64_t column = 0;
  for (; column + per_line < p.columns; column += 2 * per_line) wide_strip(p, column, 2, backward, wide, sums);
  if (column < p.columns) wide_strip(p, column, 1, backward, wide, sums);
}

int ebm_sparse_product(const SparseProduct *product, real *wide, const real *entries, real *sums) {
  const SparseProduct p = *product;
  wide_product(p, 0, wide, sums);
  for (int64_t at = 0; at < p.singles; at++) {
    __builtin_prefetch(entries + p.single_entries[ahead_of(at, p.singles)]);
    sums[p.single_places[at]] += scale_at(p.single_scales, at) * entries[p.single_entries[at]];
  }
  return EBM_OK;
}

int ebm_sparse_product_backward(const SparseProduct *product, real *seed, real *wide, real *entries) {
  const SparseProduct p = *product;
  wide_product(p, 1, wide, seed);
  for (int64_t at = 0; at < p.singles; at++) {
    __builtin_prefetch(entries + p.single_entries[ahead_of(at, p.singles)]);
    entries[p.single_entries[at]] += scale_at(p.single_scales, at) * seed[p.single_places[at]];
  }
  return EBM_OK;
}

/* Mirrors `EntryProduct`. */
typedef struct {
  int64_t rows, width, step;
  const int64_t *starts;
  const int32_t *features;
  const real *scales;
  const int64_t *firsts, *entries;
  const int32_t *columns;
} EntryProduct;

/* `reached` has room for every entry; `count` takes how many it lists. */
int ebm_reach_entries(const EntryProduct *product, const real *seed, real *sums, int8_t *marks, int64_t *reached,
                      int64_t *count) {
  const EntryProduct p = *product;
  for (int64_t row = 0; row < p.rows; row++, seed += p.width) {
    unsigned zeros = ~0u;
    for (int64_t c = 0; c < p.width; c += LANES) zeros &= equal_lanes(load_first(seed + c, p.width - c), splat(0));
    if (zeros == (1u << LANES) - 1) continue; /* as in most rows, under a hinge or the perceptron */
    for (int64_t at = p.starts[row]; at < p.starts[row + 1]; at++) {
      int64_t f = p.features[at], last = p.firsts ? p.firsts[f + 1] : p.width;
      for (int64_t n = p.firsts ? p.firsts[f] : 0; n < last; n++) {
        real own = seed[p.firsts ? p.columns[n] : n];
        if (own == 0) continue;
        int64_t entry = f * p.step + p.entries[n];
        sums[entry] += scale_at(p.scales, at) * own;
        if (!marks[entry]) marks[entry] = 1, reached[(*count)++] = entry;
      }
    }
  }
  return EBM_OK;
}

#endif
