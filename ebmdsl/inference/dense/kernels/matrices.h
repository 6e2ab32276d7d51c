/* The matrices of a dense model: their product with one-hot or binary labels, and adding their transposes. */
#ifndef EBM_DENSE_MATRICES_H
#define EBM_DENSE_MATRICES_H

#include "../../../backends/vector.h"

/* A matrix whose steps are strides in elements. One of them is 1. */
typedef struct {
  int64_t rows, columns, row_step, column_step;
  const real *at;
} Strided;

typedef struct {
  int32_t place; /* along the axis that its list runs along */
  real value;
} Nonzero;

/* The nonzeros of a matrix in CSR form. */
typedef struct {
  int64_t *starts;
  Nonzero *entries;
} Nonzeros;

/* A strip of the right operand stays in the L2 cache, so a deep one is half as wide. */
#define WIDE_STRIP 8
#define STRIP_BYTES (256 << 10)

/* Lists the nonzeros of `lines` contiguous lines. Returns 0 if there are more than `most`. */
static int list_nonzeros(const real *at, int64_t lines, int64_t length, int64_t step, int64_t most, Nonzeros list) {
  int64_t count = 0;
  for (int64_t line = 0; line < lines; line++, at += step) {
    list.starts[line] = count;
    for (int64_t first = 0; first < length; first += 64) {
      uint64_t bits = 0;
      for (int n = 0; n < 64 && first + n < length; n += LANES)
        bits |= (uint64_t)(equal_lanes(load_first(at + first + n, length - first - n), splat(0)) ^ ((1u << LANES) - 1)) << n;
      if (count + __builtin_popcountll(bits) > most) return 0;
      for (; bits; bits &= bits - 1) {
        const int64_t place = first + __builtin_ctzll(bits);
        list.entries[count++] = (Nonzero){(int32_t)place, at[place]};
      }
    }
  }
  list.starts[lines] = count;
  return 1;
}

/* The transpose of a list with `lines` lines of this length, by a counting sort. `to.starts` has one entry to spare. */
static void transpose_list(Nonzeros from, int64_t lines, int64_t length, Nonzeros to) {
  memset(to.starts, 0, (length + 2) * sizeof *to.starts);
  for (int64_t n = 0; n < from.starts[lines]; n++) to.starts[from.entries[n].place + 2]++;
  for (int64_t place = 2; place < length + 2; place++) to.starts[place] += to.starts[place - 1];
  for (int64_t line = 0; line < lines; line++)
    for (int64_t n = from.starts[line]; n < from.starts[line + 1]; n++)
      to.entries[to.starts[from.entries[n].place + 1]++] = (Nonzero){(int32_t)line, from.entries[n].value};
}

/* Copies `vectors` vectors of each row, from `column` on, to `strip`. Returns 0, or NaN if an entry is not finite. */
INLINE vec pack_strip(Strided right, int64_t column, int vectors, vec *strip) {
  vec checks[WIDE_STRIP] = {0};
  if (right.column_step == 1) {
    for (int64_t k = 0; k < right.rows; k++)
      UNROLL for (int v = 0; v < vectors; v++) {
        const int64_t first = column + v * LANES;
        const vec part = first < right.columns ? load_first(right.at + k * right.row_step + first, right.columns - first) : splat(0);
        strip[k * vectors + v] = part, checks[v] += 0 * part;
      }
  } else {
    for (int v = 0; v < vectors; v++)
      for (int64_t k = 0; k < right.rows; k += LANES) {
        vec square[LANES];
        UNROLL_TILE for (int n = 0; n < LANES; n++) {
          const int64_t from = column + v * LANES + n;
          square[n] = from < right.columns ? load_first(right.at + from * right.column_step + k, right.rows - k) : splat(0);
          checks[n % WIDE_STRIP] += 0 * square[n];
        }
        transpose_square(square);
        UNROLL_TILE for (int n = 0; n < LANES; n++)
          if (k + n < right.rows) strip[(k + n) * vectors + v] = square[n];
      }
  }
  UNROLL for (int v = 1; v < WIDE_STRIP; v++) checks[0] += checks[v];
  return checks[0];
}

/* Each row of the result is a sum of the rows of `right` that its nonzeros pick. Returns whether those are finite. */
INLINE int add_picked_rows(Nonzeros left, int64_t rows, Strided right, int vectors, vec *strip, real *out) {
  for (int64_t column = 0; column < right.columns && !should_stop(left.starts[rows] * LANES); column += vectors * LANES) {
    if (sum_lanes(pack_strip(right, column, vectors, strip)) != 0) return 0;
    for (int64_t row = 0; row < rows; row++) {
      vec sums[WIDE_STRIP] = {0};
      for (int64_t n = left.starts[row], stop = left.starts[row + 1]; n < stop; n++) {
        const vec *picked = strip + (int64_t)left.entries[n].place * vectors;
        UNROLL for (int v = 0; v < vectors; v++) sums[v] += left.entries[n].value * picked[v];
      }
      UNROLL for (int v = 0; v < vectors; v++)
        if (column + v * LANES < right.columns)
          store_first(out + row * right.columns + column + v * LANES, sums[v], right.columns - column - v * LANES);
    }
  }
  return 1;
}

/* out = left @ right, which counts only if `is_done` comes back set: if `left` has at most `most` nonzeros, and `right`
 * is finite, since a dense product makes NaN of 0 times inf. */
int ebm_dense_sparse_product(const Strided *left, const Strided *right, int64_t most, real *out, int64_t *is_done) {
  const int64_t rows = left->rows, depth = left->columns, longest = rows > depth ? rows : depth;
  int64_t *starts = malloc(2 * (longest + 2) * sizeof *starts);
  Nonzero *entries = malloc(2 * (most + 1) * sizeof *entries);
  vec *strip = allocate_lines(depth * WIDE_STRIP * sizeof(vec));
  const int has_memory = starts && entries && strip;
  if (has_memory) {
    const Nonzeros by_row = {starts, entries}, by_column = {starts + longest + 2, entries + most + 1};
    if (left->column_step == 1)
      *is_done = list_nonzeros(left->at, rows, depth, left->row_step, most, by_row);
    else if ((*is_done = list_nonzeros(left->at, depth, rows, left->column_step, most, by_column)))
      transpose_list(by_column, depth, rows, by_row);
    if (*is_done && depth * WIDE_STRIP * sizeof(vec) <= STRIP_BYTES)
      *is_done = add_picked_rows(by_row, rows, *right, WIDE_STRIP, strip, out);
    else if (*is_done)
      *is_done = add_picked_rows(by_row, rows, *right, WIDE_STRIP / 2, strip, out);
  }
  free(starts), free(entries), free_lines(strip);
  return has_memory ? EBM_OK : EBM_NO_MEMORY;
}

/* An array [elements, elements, values, values], with the strides of its first three axes. The last is contiguous. */
typedef struct {
  int64_t row_step, column_step, value_step;
  real *at;
} PairTables;

/* Pairs go a square of this side at a time, so that in either layout both of their tables are read from the cache. */
#define PAIRS_A_SIDE 8

INLINE real *table_of(const PairTables *tables, int64_t i, int64_t j) {
  return tables->at + i * tables->row_step + j * tables->column_step;
}

/* Sets both tables of a pair of elements, a square of vectors at a time. */
INLINE void add_pair(const PairTables *tables, const PairTables *out, int64_t i, int64_t j, int64_t width) {
  const real *own = table_of(tables, i, j), *other = table_of(tables, j, i);
  real *own_out = table_of(out, i, j), *other_out = table_of(out, j, i);
  for (int64_t a = 0; a < width; a += LANES)
    for (int64_t b = 0; b < width; b += LANES) {
      vec square[LANES];
      UNROLL_TILE for (int n = 0; n < LANES; n++)
        square[n] = b + n < width ? load_first(other + (b + n) * tables->value_step + a, width - a) : splat(0);
      transpose_square(square);
      UNROLL_TILE for (int n = 0; n < LANES; n++)
        if (a + n < width) {
          square[n] += load_first(own + (a + n) * tables->value_step + b, width - b);
          store_first(own_out + (a + n) * out->value_step + b, square[n], width - b);
        }
      transpose_square(square);
      UNROLL_TILE for (int n = 0; n < LANES; n++)
        if (b + n < width) store_first(other_out + (b + n) * out->value_step + a, square[n], width - a);
    }
}

/* out[i, j] = tables[i, j] + transpose(tables[j, i]), and 0 where i is j. */
int ebm_dense_add_transpose(const PairTables *tables, const PairTables *out, int64_t count, int64_t width) {
  for (int64_t top = 0; top < count && !should_stop(PAIRS_A_SIDE * top * width * width); top += PAIRS_A_SIDE)
    for (int64_t left = 0; left <= top; left += PAIRS_A_SIDE)
      for (int64_t i = top; i < top + PAIRS_A_SIDE && i < count; i++)
        for (int64_t j = left; j < left + PAIRS_A_SIDE && j < i; j++) add_pair(tables, out, i, j, width);
  for (int64_t i = 0; i < count; i++)
    for (int64_t a = 0; a < width; a++) memset(table_of(out, i, i) + a * out->value_step, 0, width * sizeof(real));
  return EBM_OK;
}

#endif
