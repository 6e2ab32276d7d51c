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

/* These rows' sums stay in the nearest cache from their wide rows to their single entries. */
#define ROWS_AT_ONCE 64

/* `vectors` of some rows, from `column` on. With `backward`, the sums flow into `wide` instead. */
INLINE void wide_strip(const SparseProduct p, int64_t first_row, int64_t end_row, int64_t column, int vectors,
                       int is_scaled, int backward, real *wide, real *sums) {
  const int64_t count = p.wide_starts[p.rows];
  /* A row's last vector reaches into the next row, whose first columns are written later. */
  int64_t left = (p.rows - first_row) * p.columns - column;
  wide += column, sums += first_row * p.columns + column;
  for (int64_t row = first_row; row < end_row; row++, sums += p.columns, left -= p.columns) {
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

INLINE void wide_product(const SparseProduct p, int64_t first_row, int64_t end_row, int backward, real *wide,
                         real *sums) {
  const int64_t vectors = (p.columns + LANES - 1) / LANES;
  for (int64_t strip = (vectors + STRIP_VECTORS - 1) / STRIP_VECTORS - 1; strip >= 0; strip--) {
    const int64_t first = strip * STRIP_VECTORS;
#define STRIP_OF(size)                                                                                \
  if (p.wide_scales) wide_strip(p, first_row, end_row, first * LANES, size, 1, backward, wide, sums); \
  else wide_strip(p, first_row, end_row, first * LANES, size, 0, backward, wide, sums);               \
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

/* From `at` on, up to the first whose place is `end` or later, which it returns. */
INLINE int64_t single_product(const SparseProduct p, int64_t at, int64_t end, int backward, real *entries, real *sums) {
  for (; at < p.singles && p.single_places[at] < end; at++) {
    if (at + AHEAD < p.singles) __builtin_prefetch(entries + p.single_entries[at + AHEAD]);
    real *sum = sums + p.single_places[at], *entry = entries + p.single_entries[at];
    if (backward) *entry += scale_at(p.single_scales, at) * *sum; else *sum += scale_at(p.single_scales, at) * *entry;
  }
  return at;
}

INLINE int sparse_product(const SparseProduct p, int backward, real *wide, real *entries, real *sums) {
  for (int64_t row = 0, at = 0; row < p.rows; row += ROWS_AT_ONCE) {
    const int64_t end = row + ROWS_AT_ONCE < p.rows ? row + ROWS_AT_ONCE : p.rows;
    if (should_stop((p.wide_starts[end] - p.wide_starts[row] + ROWS_AT_ONCE) * p.columns)) break;
    wide_product(p, row, end, backward, wide, sums);
    at = single_product(p, at, end * p.columns, backward, entries, sums);
  }
  return EBM_OK;
}

int ebm_sparse_product(const SparseProduct *product, real *wide, real *entries, real *sums) {
  return sparse_product(*product, 0, wide, entries, sums);
}

int ebm_sparse_product_backward(const SparseProduct *product, real *seed, real *wide, real *entries) {
  return sparse_product(*product, 1, wide, entries, seed);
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

/* Looks up each use's form; see `split_product` in interface.py. `counts` takes how many whole rows, and how many
 * single entries, they add. */
int ebm_look_up_forms(const EntryProduct *whole, const int32_t *form_of, int32_t *forms, int64_t *counts) {
  const int32_t *features = whole->features;
  const int64_t uses = whole->starts[whole->rows];
  int64_t wide = 0, singles = 0;
  for (int64_t at = 0; at < uses; at++) {
    if (at + AHEAD < uses) __builtin_prefetch(form_of + features[at + AHEAD]);
    const int32_t form = forms[at] = form_of[features[at]];
    wide += form >= 0, singles += ~form & -(form < 0);
  }
  counts[0] = wide, counts[1] = singles;
  return EBM_OK;
}

#define USES_AT_ONCE 256

/* Fills in `split`, whose wide arrays have room for one more than was counted. No processor can foresee a use's form,
 * so each is written down as both, and counted as one. */
int ebm_split_uses(const EntryProduct *whole, const int32_t *forms, const SparseProduct *split) {
  const EntryProduct p = *whole;
  const SparseProduct out = *split;
  int64_t wide = 0, singles = 0, row = 0, narrow[USES_AT_ONCE], rows[USES_AT_ONCE], firsts[USES_AT_ONCE];
  for (int64_t at = 0; row < p.rows;) {
    int count = 0;
    while (row < p.rows && count < USES_AT_ONCE) {
      int64_t stop = p.starts[row + 1];
      for (stop = stop - at < USES_AT_ONCE - count ? stop : at + USES_AT_ONCE - count; at < stop; at++) {
        const int32_t form = out.wide_rows[wide] = forms[at];
        if (p.scales) out.wide_scales[wide] = p.scales[at];
        narrow[count] = at, rows[count] = row;
        wide += form >= 0, count += form < ~0;
      }
      if (at == p.starts[row + 1]) out.wide_starts[++row] = wide;
    }
    /* These are all far apart. In loops of their own, the processor waits for many at once. */
    for (int use = 0; use < count; use++) firsts[use] = p.firsts[p.features[narrow[use]]];
    for (int use = 0; use < count; use++)
      __builtin_prefetch(p.entries + firsts[use]), __builtin_prefetch(p.columns + firsts[use]);
    for (int use = 0; use < count; use++)
      for (int64_t n = firsts[use], stop = n + ~forms[narrow[use]]; n < stop; n++, singles++) {
        out.single_places[singles] = rows[use] * p.width + p.columns[n];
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
