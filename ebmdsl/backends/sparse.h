/* A sparse matrix of features times a parameter [features, columns], and that product's gradient.
 *
 * A use is one nonzero of the matrix: a feature in a row, with its scale. A feature with many weights has a dense,
 * padded row of them in `wide`, and its uses are stored in CSR form. A feature with few has single weights in
 * `entries`, which are listed one by one. The result is `sums`, [rows, columns]. */
#ifndef EBM_SPARSE_H
#define EBM_SPARSE_H

#include "vector.h"

/* The weights are scattered over megabytes, so each is prefetched this many uses early. */
#define PREFETCH_DISTANCE 64

/* Mirrors `SparseProduct` in interface.py. `stride` is that of the rows of `wide`. `single_places` are flat indices
 * into `sums`, in the order of the rows. */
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

/* A block of rows whose sums stay in the L1 cache between their dense part and their single entries. */
#define ROWS_AT_ONCE 64

/* The dense part of some rows, for `vectors` vectors of columns from `column` on. With `backward`, `sums` holds the
 * cotangent and `wide` takes the gradient. `stride` and `scales` are those of `p`, as constants where they can be. */
INLINE void wide_strip(const SparseProduct p, int64_t first_row, int64_t end_row, int64_t column, int vectors,
                       int64_t stride, const real *scales, int backward, real *wide, real *sums) {
  const int has_later = p.wide_starts[end_row] + PREFETCH_DISTANCE <= p.wide_starts[p.rows];
  const int32_t *later_rows = p.wide_rows + (has_later ? PREFETCH_DISTANCE : 0);
  /* A row's last vector reaches into the next row of `sums`. Forward, those columns are written again later, and
   * backward they go to the padding of `wide`. `left` counts the sums from that vector on. */
  int64_t left = (p.rows - first_row) * p.columns - column - (vectors - 1) * LANES;
  wide += column, sums += first_row * p.columns + column;
  for (int64_t row = first_row, at = p.wide_starts[row]; row < end_row; row++, sums += p.columns, left -= p.columns) {
    vec part[STRIP_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++)
      part[v] = backward ? load_first(sums + v * LANES, v < vectors - 1 ? LANES : left) : splat(0);
    for (const int64_t stop = p.wide_starts[row + 1]; at < stop; at++) {
      const char *later = (const char *)(wide + later_rows[at] * stride);
      UNROLL for (int byte = 0; byte < vectors * VECTOR_BYTES; byte += LINE_BYTES) __builtin_prefetch(later + byte);
      vec *weights = (vec *)(wide + p.wide_rows[at] * stride);
      const real scale = scale_at(scales, at);
      UNROLL for (int v = 0; v < vectors; v++)
        if (backward) weights[v] += scale * part[v]; else part[v] += scale * weights[v];
    }
    if (!backward)
      UNROLL for (int v = 0; v < vectors; v++) store_first(sums + v * LANES, part[v], v < vectors - 1 ? LANES : left);
  }
}

/* The stride of rows that have this many vectors, since rows are padded to whole cache lines. */
#define STRIDE_OF(vectors) (((vectors) * VECTOR_BYTES + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES / (int)sizeof(real))

INLINE void wide_product(const SparseProduct p, int64_t first_row, int64_t end_row, int backward, real *wide,
                         real *sums) {
  const int64_t vectors = (p.columns + LANES - 1) / LANES;
  for (int64_t strip = (vectors + STRIP_VECTORS - 1) / STRIP_VECTORS - 1; strip >= 0; strip--) {
    const int64_t first = strip * STRIP_VECTORS;
#define STRIP_OF(size)                                                                                     \
  if (p.wide_scales || p.stride != STRIDE_OF(size))                                                        \
    wide_strip(p, first_row, end_row, first * LANES, size, p.stride, p.wide_scales, backward, wide, sums); \
  else wide_strip(p, first_row, end_row, 0, size, STRIDE_OF(size), NULL, backward, wide, sums);            \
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

/* Testing each entry's place would take as long as adding it, so one test serves this many. */
#define SINGLES_AT_ONCE 8

INLINE void add_single(const SparseProduct p, int64_t at, int64_t origin, real scale, int backward, real *entries,
                       real *sums) {
  real *sum = sums + (p.single_places[at] - origin), *entry = entries + p.single_entries[at];
  if (backward) *entry += scale * *sum; else *sum += scale * *entry;
}

/* The single entries from number `at` on whose place is below `end`. Returns the number of the next. */
INLINE int64_t single_product(const SparseProduct p, int64_t at, int64_t end, int64_t origin, int backward,
                              real *entries, real *sums) {
  const int64_t last = p.singles - PREFETCH_DISTANCE - SINGLES_AT_ONCE;
  for (; at < last && p.single_places[at + SINGLES_AT_ONCE - 1] < end; at += SINGLES_AT_ONCE) {
    UNROLL for (int n = 0; n < SINGLES_AT_ONCE; n++)
      __builtin_prefetch(entries + p.single_entries[at + n + PREFETCH_DISTANCE]);
    if (p.single_scales)
      for (int n = 0; n < SINGLES_AT_ONCE; n++)
        add_single(p, at + n, origin, p.single_scales[at + n], backward, entries, sums);
    else UNROLL for (int n = 0; n < SINGLES_AT_ONCE; n++) add_single(p, at + n, origin, 1, backward, entries, sums);
  }
  for (; at < p.singles && p.single_places[at] < end; at++)
    add_single(p, at, origin, scale_at(p.single_scales, at), backward, entries, sums);
  return at;
}

/* `origin` is the place of the first sum. It is not 0 if these are the later rows of a larger product. */
INLINE int sparse_product(const SparseProduct p, int64_t origin, int backward, real *wide, real *entries, real *sums) {
  for (int64_t row = 0, at = 0; row < p.rows; row += ROWS_AT_ONCE) {
    const int64_t end = row + ROWS_AT_ONCE < p.rows ? row + ROWS_AT_ONCE : p.rows;
    if (should_stop((p.wide_starts[end] - p.wide_starts[row] + ROWS_AT_ONCE) * p.columns)) break;
    wide_product(p, row, end, backward, wide, sums);
    at = single_product(p, at, origin + end * p.columns, origin, backward, entries, sums);
  }
  return EBM_OK;
}

int ebm_sparse_product(const SparseProduct *product, real *wide, real *entries, real *sums) {
  return sparse_product(*product, 0, 0, wide, entries, sums);
}

int ebm_sparse_product_backward(const SparseProduct *product, real *cotangent, real *wide, real *entries) {
  return sparse_product(*product, 0, 1, wide, entries, cotangent);
}

/* Mirrors `EntryProduct` in interface.py: the product before its split into dense rows and single entries. The uses are
 * in CSR form (`starts`, `features`, `scales`), and so are each feature's weights (`firsts`, `entries`, `columns`). */
typedef struct {
  int64_t rows, width, step;
  const int64_t *starts;
  const int32_t *features;
  const real *scales;
  const int64_t *firsts, *entries;
  const int32_t *columns;
} EntryProduct;

/* With `firsts`, `entries` may be NULL if they are stored by feature already. That saves a cache miss for each. */
INLINE int64_t entry_at(const EntryProduct p, int64_t n) { return p.entries ? p.entries[n] : n; }

/* Looks up each use's form: its feature's row in `wide`, or ~n for a feature with n single entries. `counts` takes the
 * numbers of dense uses and of single entries. See `split_product` in interface.py. */
int ebm_look_up_forms(const EntryProduct *product, const int32_t *form_of, int32_t *forms, int64_t *counts) {
  const int32_t *features = product->features;
  const int64_t uses = product->starts[product->rows];
  int64_t wide = 0, singles = 0;
  for (int64_t at = 0; at < uses; at++) {
    if (at + PREFETCH_DISTANCE < uses) __builtin_prefetch(form_of + features[at + PREFETCH_DISTANCE]);
    const int32_t form = forms[at] = form_of[features[at]];
    wide += form >= 0, singles += ~form & -(form < 0);
  }
  counts[0] = wide, counts[1] = singles;
  return EBM_OK;
}

#define USES_AT_ONCE 256

/* Makes the weight number `n` of the product, as a row uses it, the single entry number `single` of the split. */
INLINE void list_single(const SparseProduct split, int64_t single, const EntryProduct p, int64_t n, int64_t row,
                        real scale) {
  split.single_places[single] = row * p.width + p.columns[n];
  split.single_entries[single] = (int32_t)entry_at(p, n);
  if (p.scales) split.single_scales[single] = scale;
}

/* Fills in `split`, whose wide arrays must be one longer than was counted. A branch on a use's form would be
 * mispredicted, so each use is written to both lists, and only one of them advances. */
int ebm_split_uses(const EntryProduct *product, const int32_t *forms, const SparseProduct *split) {
  const EntryProduct p = *product;
  const SparseProduct out = *split;
  int64_t wide = 0, singles = 0, row = 0, sparse_uses[USES_AT_ONCE], rows[USES_AT_ONCE], firsts[USES_AT_ONCE];
  for (int64_t at = 0; row < p.rows;) {
    int count = 0;
    while (row < p.rows && count < USES_AT_ONCE) {
      int64_t stop = p.starts[row + 1];
      for (stop = stop - at < USES_AT_ONCE - count ? stop : at + USES_AT_ONCE - count; at < stop; at++) {
        const int32_t form = out.wide_rows[wide] = forms[at];
        if (p.scales) out.wide_scales[wide] = p.scales[at];
        sparse_uses[count] = at, rows[count] = row;
        wide += form >= 0, count += form < ~0;
      }
      if (at == p.starts[row + 1]) out.wide_starts[++row] = wide;
    }
    /* These reads miss the cache. In separate loops, the misses overlap. */
    for (int use = 0; use < count; use++) firsts[use] = p.firsts[p.features[sparse_uses[use]]];
    for (int use = 0; use < count; use++) __builtin_prefetch(p.columns + firsts[use]);
    for (int use = 0; p.entries && use < count; use++) __builtin_prefetch(p.entries + firsts[use]);
    for (int use = 0; use < count; use++) {
      /* Most have one entry or two. Writing the last and the first serves both, with no branch on the number. */
      const int64_t at = sparse_uses[use], last = ~forms[at] - 1;
      const real scale = scale_at(p.scales, at);
      list_single(out, singles + last, p, firsts[use] + last, rows[use], scale);
      list_single(out, singles, p, firsts[use], rows[use], scale);
      for (int64_t n = 1; n < last; n++) list_single(out, singles + n, p, firsts[use] + n, rows[use], scale);
      singles += last + 1;
    }
  }
  return EBM_OK;
}

/* The gradient in sparse form: adds it to `sums`, and appends to `reached` each entry that it touches and that `marks`
 * does not have yet. `reached` can hold every entry, and `count` is its length. */
int ebm_reach_entries(const EntryProduct *product, const real *cotangent, real *sums, int8_t *marks, int64_t *reached,
                      int64_t *count) {
  const EntryProduct p = *product;
  for (int64_t row = 0; row < p.rows; row++, cotangent += p.width) {
    unsigned zeros = ~0u;
    for (int64_t c = 0; c < p.width; c += LANES) zeros &= equal_lanes(load_first(cotangent + c, p.width - c), splat(0));
    if (zeros == (1u << LANES) - 1) continue; /* as in most rows, under a hinge or the perceptron */
    for (int64_t at = p.starts[row]; at < p.starts[row + 1]; at++) {
      int64_t f = p.features[at], last = p.firsts ? p.firsts[f + 1] : p.width;
      for (int64_t n = p.firsts ? p.firsts[f] : 0; n < last; n++) {
        real value = cotangent[p.firsts ? p.columns[n] : n];
        if (value == 0) continue;
        int64_t entry = f * p.step + entry_at(p, n);
        sums[entry] += scale_at(p.scales, at) * value;
        if (!marks[entry]) marks[entry] = 1, reached[(*count)++] = entry;
      }
    }
  }
  return EBM_OK;
}

#endif
