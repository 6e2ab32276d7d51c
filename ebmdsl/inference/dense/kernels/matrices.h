/* The matrices of a dense model: their product with one-hot or binary labels, and their transposes. */
#ifndef EBM_DENSE_MATRICES_H
#define EBM_DENSE_MATRICES_H

#include "../../../backends/blocked_product.h"
#include "../../../backends/mostly_zero.h"
#include "../../../backends/unpadded.h"
#include "items.h"

/* Skipping zeros pays if at most this share of the entries is not 0. */
#define MOST_NONZERO_SHARE 0.35
/* So many rows repay packing the other operand. For fewer, skipping zeros costs nothing, however few they are. */
#define FEWEST_ROWS_TO_PACK 16
/* The vectors in a strip of the right operand. It stays in the L2 cache, so a deep one is half as wide. */
#define WIDE_STRIP 8
#define STRIP_BYTES (256 << 10)

typedef struct {
  int32_t place; /* along the axis that its list runs along */
  real value;
} Nonzero;

/* The nonzeros of a matrix in CSR form. */
typedef struct {
  int64_t *starts;
  Nonzero *entries;
} Nonzeros;

/* Lists the nonzeros of `lines` contiguous lines. Returns 0 if there are more than `most`. */
static int list_nonzeros(const real *at, int64_t lines, int64_t length, int64_t step, int64_t most, Nonzeros list) {
  int64_t count = 0;
  for (int64_t line = 0; line < lines; line++, at += step) {
    list.starts[line] = count;
    for (int64_t first = 0; first < length; first += 64) {
      uint64_t bits = present(at + first, length - first);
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

/* The transpose of a list with `lines` lines of this length, by a counting sort. */
static Nonzeros transposed_list(Scratch *scratch, Nonzeros from, int64_t lines, int64_t length) {
  const Nonzeros to = {TAKE_ZEROS(scratch, int64_t, length + 2), TAKE(scratch, Nonzero, from.starts[lines])};
  for (int64_t n = 0; n < from.starts[lines]; n++) to.starts[from.entries[n].place + 2]++;
  for (int64_t place = 2; place < length + 2; place++) to.starts[place] += to.starts[place - 1];
  for (int64_t line = 0; line < lines; line++)
    for (int64_t n = from.starts[line]; n < from.starts[line + 1]; n++)
      to.entries[to.starts[from.entries[n].place + 1]++] = (Nonzero){(int32_t)line, from.entries[n].value};
  return to;
}

/* Sets or `adds` to the first `columns` of `out` the sum of the rows of a strip that some nonzeros pick. */
INLINE void sum_picked_rows(const Nonzero *entry, const Nonzero *stop, const real *strip, int64_t step, int vectors,
                            real *out, int64_t columns, int adds) {
  vec sums[WIDE_STRIP] = {0};
  if (adds && entry == stop) return;
  for (; entry < stop; entry++)
    UNROLL for (int v = 0; v < vectors; v++)
      sums[v] += entry->value * load_unaligned(strip + entry->place * step + v * LANES);
  UNROLL for (int v = 0; v < vectors; v++)
    if (v * LANES < columns) {
      if (adds) sums[v] += load_first(out + v * LANES, columns - v * LANES);
      store_first(out + v * LANES, sums[v], columns - v * LANES);
    }
}

typedef struct {
  Nonzeros left;
  int64_t rows, width; /* of the left operand; and of a strip */
  Matrix right;
  real *out, *strips; /* the latter has one for each worker */
  int adds;
  int64_t *is_finite; /* NULL, or to be cleared if `right` is not; then there is only one worker */
} SkippingProduct;

static void multiply_strip(const void *address, int64_t number, int worker) {
  const SkippingProduct p = *(const SkippingProduct *)address;
  const Matrix part = part_of(p.right, 0, p.right.rows, number * p.width, p.width);
  const real *strip = part.at;
  int64_t step = part.row_step;
  if (p.rows >= FEWEST_ROWS_TO_PACK || part.columns < p.width || part.column_step != 1 || p.is_finite) {
    real *packed = p.strips + worker * part.rows * p.width;
    pack_panels(part, packed, p.width);
    strip = packed, step = p.width;
    if (p.is_finite) *p.is_finite &= is_all_finite(packed, part.rows * p.width);
  }
  for (int64_t row = 0; row < p.rows; row++) {
    const Nonzero *first = p.left.entries + p.left.starts[row], *stop = p.left.entries + p.left.starts[row + 1];
    real *out = p.out + row * p.right.columns + number * p.width;
    if (p.width == WIDE_STRIP * LANES) sum_picked_rows(first, stop, strip, step, WIDE_STRIP, out, part.columns, p.adds);
    else sum_picked_rows(first, stop, strip, step, WIDE_STRIP / 2, out, part.columns, p.adds);
  }
}

/* out = left @ right, or with `adds` out += that, if skipping the zeros of `left` pays. Says whether it did. The rows
 * or the columns of each operand are contiguous. */
static int multiply_nonzeros(Scratch *scratch, Matrix left, Matrix right, real *out, int adds, int64_t threads,
                             int64_t *is_finite) {
  const int is_short = left.rows < FEWEST_ROWS_TO_PACK, is_by_row = left.column_step == 1;
  if (is_short && right.column_step != 1) return 0;
  const int64_t most = (int64_t)((is_short ? 1 : MOST_NONZERO_SHARE) * (double)(left.rows * left.columns));
  const int64_t lines = is_by_row ? left.rows : left.columns, length = is_by_row ? left.columns : left.rows;
  Nonzeros list = {TAKE(scratch, int64_t, lines + 1), TAKE(scratch, Nonzero, most)};
  if (!list_nonzeros(left.at, lines, length, is_by_row ? left.row_step : left.column_step, most, list)) return 0;
  if (!is_by_row) list = transposed_list(scratch, list, lines, length);
  const int64_t width = WIDE_STRIP * LANES / (right.rows * WIDE_STRIP * VECTOR_BYTES <= STRIP_BYTES ? 1 : 2);
  real *strips = TAKE(scratch, real, threads * right.rows * width);
  const SkippingProduct product = {list, left.rows, width, right, out, strips, adds, is_finite};
  for_each_item(multiply_strip, &product, (right.columns + width - 1) / width, (list.starts[left.rows] + 1) * width,
                threads);
  return 1;
}

static __attribute__((noinline)) int try_nonzeros(Scratch *scratch, const Matrix *left, const Matrix *right, real *out,
                                                  int64_t *is_done) {
  if (setjmp(*scratch->failure)) return EBM_NO_MEMORY;
  if (!multiply_nonzeros(scratch, *left, *right, out, 0, 1, is_done)) *is_done = 0;
  return EBM_OK;
}

/* out = left @ right, which counts only if `is_done` comes back set: if `left` is mostly zeros, and `right` is finite,
 * since a dense product makes NaN of 0 times inf. */
int ebm_dense_sparse_product(const Matrix *left, const Matrix *right, real *out, int64_t *is_done) {
  jmp_buf failure;
  Scratch scratch = {.failure = &failure};
  *is_done = 1;
  const int status = try_nonzeros(&scratch, left, right, out, is_done);
  free_scratch(&scratch);
  return status;
}

/* Reads the transpose of a square of vectors, of which only `rows` by `columns` numbers exist. */
INLINE void load_transposed(const real *from, int64_t step, int64_t rows, int64_t columns, vec *square) {
  UNROLL_TILE for (int n = 0; n < LANES; n++) square[n] = n < rows ? load_first(from + n * step, columns) : splat(0);
  transpose_square(square);
}

/* Sets `to`, whose rows lie `step` apart, to the transpose of a matrix with contiguous rows; or `adds` that. */
INLINE void transpose_into(Matrix from, real *to, int64_t step, int adds) {
  /* Masked stores are slow on some processors, so the last square overlaps the one before where it can. */
  const int64_t last_row = adds || from.rows < LANES ? from.rows : from.rows - LANES;
  for (int64_t j = 0; j < from.columns; j += LANES)
    for (int64_t top = 0; top < from.rows; top += LANES) {
      const int64_t i = at_most(top, last_row);
      vec square[LANES];
      load_transposed(from.at + i * from.row_step + j, from.row_step, from.rows - i, from.columns - j, square);
      UNROLL_TILE for (int n = 0; n < LANES; n++)
        if (j + n < from.columns) {
          real *row = to + (j + n) * step + i;
          if (adds) square[n] += load_first(row, from.rows - i);
          store_first(row, square[n], from.rows - i);
        }
    }
}

/* A square matrix goes a tile of this side at a time, so that the tile and its mirror image stay in the cache. */
#define TILE_SIDE 64

typedef struct {
  real *at;
  int64_t side;
} Square;

static void symmetrise_band(const void *address, int64_t band, int worker) {
  (void)worker;
  const Square m = *(const Square *)address;
  const int64_t top = ((m.side - 1) / TILE_SIDE - band) * TILE_SIDE; /* the longest come first */
  for (int64_t left = 0; left <= top; left += TILE_SIDE)
    for (int64_t i = top; i < at_most(top + TILE_SIDE, m.side); i += LANES)
      for (int64_t j = left; j < left + TILE_SIDE && j <= i; j += LANES) {
        vec square[LANES];
        real *own = m.at + i * m.side + j, *mirror = m.at + j * m.side + i;
        load_transposed(mirror, m.side, m.side - j, m.side - i, square);
        UNROLL_TILE for (int n = 0; n < LANES; n++)
          if (i + n < m.side)
            store_first(own + n * m.side, square[n] += load_first(own + n * m.side, m.side - j), m.side - j);
        transpose_square(square);
        UNROLL_TILE for (int n = 0; n < LANES; n++)
          if (j + n < m.side) store_first(mirror + n * m.side, square[n], m.side - i);
      }
}

/* Adds its transpose to a square matrix. */
static __attribute__((unused)) void symmetrise(real *matrix, int64_t side, int64_t threads) {
  for_each_item(symmetrise_band, &(Square){matrix, side}, (side + TILE_SIDE - 1) / TILE_SIDE, 4 * TILE_SIDE * side,
                threads);
}

#endif
