/* Sparse features times a parameter, and that product's gradient; see `SparseProduct` in interface.py. */
#ifndef EBM_SPARSE_H
#define EBM_SPARSE_H

#include "vector.h"

/* The weights are scattered over megabytes, so each is asked for this many steps before it is needed. */
#define AHEAD 64

typedef struct {
  int64_t rows, columns, stride, singles;
  int64_t *wide_starts;
  int32_t *wide_rows;
  real *wide_scales; /* NULL where every one is 1 */
  int64_t *single_places;
  int32_t *single_entries;
  real *single_scales;
} SparseProduct;

INLINE real scale_at(const real *scales, int64_t at) { return scales ? scales[at] : 1; }

#define STRIP_VECTORS 4

/* `vectors` of each row, from `column` on. With `backward`, the sums flow into `wide` instead. */
INLINE void wide_strip(const SparseProduct p, int64_t column, int vectors, int is_scaled, int backward, real *wide,
                       real *sums) {
  const int64_t count = p.wide_starts[p.rows];
  /* A row's last vector reaches into the next row, whose first columns are written later. */
  int64_t left = p.rows * p.columns - column;
  wide += column, sums += column;
  for (int64_t row = 0; row < p.rows; row++, sums += p.columns, left -= p.columns) {
    const int64_t stop = p.wide_starts[row + 1];
    const int32_t *later_rows = p.wide_rows + (stop + AHEAD <= count ? AHEAD : 0);
    vec part[STRIP_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++)
      part[v] = backward ? load_first(sums + v * LANES, p.columns - column - v * LANES) : splat(0);
    for (int64_t at = p.wide_starts[row]; at < stop; at++) {
      const char *later = (const char *)(wide + later_rows[at] * p.stride);
      UNROLL for (int byte = 0; byte < vectors * VECTOR_BYTES; byte += LINE_BYTES) __builtin_prefetch(later + byte);
      vec *weights = (vec *)(wide + p.wide_rows[at] * p.stride);
      real scale = is_scaled ? p.wide_scales[at] : 1;
      UNROLL for (int v = 0; v < vectors; v++)
        if (backward) weights[v] += scale * part[v]; else part[v] += scale * weights[v];
    }
    if (!backward) UNROLL for (int v = 0; v < vectors; v++) store_first(sums + v * LANES, part[v], left - v * LANES);
  }
}

INLINE void wide_product(const SparseProduct p, int backward, real *wide, real *sums) {
  const int64_t vectors = (p.columns + LANES - 1) / LANES;
  for (int64_t strip = (vectors + STRIP_VECTORS - 1) / STRIP_VECTORS - 1; strip >= 0; strip--) {
    const int64_t first = strip * STRIP_VECTORS;
#define STRIP_OF(size)                                                     \
  if (p.wide_scales) wide_strip(p, first * LANES, size, 1, backward, wide, sums); \
  else wide_strip(p, first * LANES, size, 0, backward, wide, sums);        \
  break;
    switch (vectors - first) {
      case 1: STRIP_OF(1)
      case 2: STRIP_OF(2)
      case 3: STRIP_OF(3)
      default: STRIP_OF(STRIP_VECTORS)
    }
#undef STRIP_OF
  }
}

INLINE void single_product(const SparseProduct p, int backward, real *entries, real *sums) {
  int64_t at = 0;
  if (!p.single_scales)
    for (; at + AHEAD < p.singles; at++) {
      __builtin_prefetch(entries + p.single_entries[at + AHEAD]);
      real *sum = sums + p.single_places[at], *entry = entries + p.single_entries[at];
      if (backward) *entry += *sum; else *sum += *entry;
    }
  for (; at < p.singles; at++) {
    __builtin_prefetch(entries + p.single_entries[at + AHEAD < p.singles ? at + AHEAD : at]);
    real *sum = sums + p.single_places[at], *entry = entries + p.single_entries[at], scale = scale_at(p.single_scales, at);
    if (backward) *entry += scale * *sum; else *sum += scale * *entry;
  }
}

int ebm_sparse_product(const SparseProduct *product, real *wide, real *entries, real *sums) {
  wide_product(*product, 0, wide, sums);
  single_product(*product, 0, entries, sums);
  return EBM_OK;
}

int ebm_sparse_product_backward(const SparseProduct *product, real *seed, real *wide, real *entries) {
  wide_product(*product, 1, wide, seed);
  single_product(*product, 1, entries, seed);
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

/* `counts` takes how many whole rows, and how many single entries, the features add. */
int ebm_count_uses(const EntryProduct *whole, const int32_t *wide_row_of, int64_t *counts) {
  const EntryProduct p = *whole;
  int64_t wide = 0, singles = 0;
  for (int64_t at = 0; at < p.starts[p.rows]; at++) {
    const int64_t f = p.features[at], is_wide = wide_row_of[f] >= 0;
    wide += is_wide, singles += (1 - is_wide) * (p.firsts[f + 1] - p.firsts[f]);
  }
  counts[0] = wide, counts[1] = singles;
  return EBM_OK;
}

#define USES_AT_ONCE 256

/* Fills in `split`, whose arrays have room for one more than was counted. No processor can foresee a use's kind, so
 * each is written down as both, and counted as one. */
int ebm_split_uses(const EntryProduct *whole, const int32_t *wide_row_of, const SparseProduct *split) {
  const EntryProduct p = *whole;
  const SparseProduct out = *split;
  int64_t wide = 0, singles = 0, row = 0, narrow[USES_AT_ONCE], narrow_rows[USES_AT_ONCE];
  for (int64_t at = 0; row < p.rows;) {
    int count = 0;
    while (row < p.rows && count < USES_AT_ONCE) {
      if (at == p.starts[row + 1]) {
        out.wide_starts[++row] = wide;
        continue;
      }
      const int32_t own = out.wide_rows[wide] = wide_row_of[p.features[at]];
      if (p.scales) out.wide_scales[wide] = p.scales[at];
      narrow[count] = at++, narrow_rows[count] = row;
      wide += own >= 0, count += own < 0;
    }
    for (int use = 0; use < count; use++) { /* their entries are far apart */
      const int64_t first = p.firsts[p.features[narrow[use]]];
      __builtin_prefetch(p.entries + first), __builtin_prefetch(p.columns + first);
    }
    for (int use = 0; use < count; use++)
      for (int64_t f = p.features[narrow[use]], n = p.firsts[f]; n < p.firsts[f + 1]; n++, singles++) {
        out.single_places[singles] = narrow_rows[use] * p.width + p.columns[n];
        out.single_entries[singles] = (int32_t)p.entries[n];
        if (p.scales) out.single_scales[singles] = p.scales[narrow[use]];
      }
  }
  return EBM_OK;
}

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
