/* A matrix product with no short side, blocked for the caches as in Goto and van de Geijn's method.
 *
 * Both operands are packed, so they may have any strides. A *strip* of the right one stays in the L1 cache while it
 * meets each *sliver* of a block of the left one, which stays in L2. thin.h has the tile that multiplies the two. */
#ifndef EBM_BLOCKED_PRODUCT_H
#define EBM_BLOCKED_PRODUCT_H

#include "scratch.h"
#include "thin.h"

#define BLOCK_DEPTH (16384 / (2 * VECTOR_BYTES))
#define BLOCK_ROWS (32 * TILE_ROWS)
#define BLOCK_COLUMNS 1024
#define ROWS_PACKED_AT_ONCE 32 /* so that their cache lines and pages serve a whole panel */
/* The packing is repaid if no side is shorter than the first of these, and neither the columns nor both other
 * sides are as short as the second. */
#define SHORTEST_BLOCKED_SIDE 32
#define LONGEST_THIN_SIDE 64

INLINE int64_t at_most(int64_t count, int64_t limit) { return count < limit ? count : limit; }

INLINE Matrix part_of(Matrix x, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return (Matrix){at_most(x.rows - row, rows), at_most(x.columns - column, columns), x.row_step, x.column_step,
                  x.at + row * x.row_step + column * x.column_step};
}

/* Stores each row of `x`, which has at most LANES columns, as a vector. They lie `step` numbers apart in `out`.
 * The rows or the columns of `x` must be contiguous. */
static void pack_rows(Matrix x, real *out, int64_t step) {
  if (x.column_step == 1) {
    for (int64_t k = 0; k < x.rows; k++)
      store_first(out + k * step, load_first(x.at + k * x.row_step, x.columns), LANES);
    return;
  }
  for (int64_t k = 0; k < x.rows; k += LANES) {
    vec square[LANES];
    UNROLL_TILE for (int n = 0; n < LANES; n++)
      square[n] = n < x.columns ? load_first(x.at + n * x.column_step + k, x.rows - k) : splat(0);
    transpose_square(square);
    UNROLL_TILE for (int n = 0; n < LANES; n++)
      if (k + n < x.rows) store_first(out + (k + n) * step, square[n], LANES);
  }
}

/* Packs `x` into panels of `width` columns each, whose rows are padded with zeros to whole vectors. */
static void pack_panels(Matrix x, real *out, int64_t width) {
  const int64_t step = (width + LANES - 1) / LANES * LANES;
  for (int64_t column = 0; column < x.columns; column += width, out += x.rows * step)
    for (int64_t top = 0; top < x.rows; top += ROWS_PACKED_AT_ONCE)
      for (int64_t first = 0; first < width; first += LANES) {
        real *to = out + top * step + first;
        if (column + first < x.columns)
          pack_rows(part_of(x, top, ROWS_PACKED_AT_ONCE, column + first, at_most(width - first, LANES)), to, step);
        else
          for (int64_t k = 0; k < at_most(x.rows - top, ROWS_PACKED_AT_ONCE); k++)
            store_first(to + k * step, splat(0), LANES);
      }
}

INLINE int suits_blocking(Matrix a, Matrix b) {
  const int is_packable = (a.row_step == 1 || a.column_step == 1) && (b.row_step == 1 || b.column_step == 1);
  const int thin = (a.rows <= LONGEST_THIN_SIDE) + (b.rows <= LONGEST_THIN_SIDE) + 2 * (b.columns <= LONGEST_THIN_SIDE);
  return is_packable && thin < 2 && at_most(a.rows, b.rows) >= SHORTEST_BLOCKED_SIDE;
}

/* out = a @ b, or with `adds` out += that. */
static __attribute__((unused)) void blocked_product(Scratch *scratch, Matrix a, Matrix b, real *out, int adds) {
  enum { SLIVER = (TILE_ROWS + LANES - 1) / LANES * LANES };
  const int64_t depth = at_most(b.rows, BLOCK_DEPTH);
  real *slivers = TAKE(scratch, real, BLOCK_ROWS / TILE_ROWS * SLIVER * depth);
  real *strips = TAKE(scratch, real, (at_most(b.columns, BLOCK_COLUMNS) + STRIP_COLUMNS) * depth);
  const Matrix a_transposed = {a.columns, a.rows, a.column_step, a.row_step, a.at};
  for (int64_t column = 0; column < b.columns; column += BLOCK_COLUMNS)
    for (int64_t k = 0; k < b.rows; k += BLOCK_DEPTH) {
      const Matrix right = part_of(b, k, BLOCK_DEPTH, column, BLOCK_COLUMNS);
      pack_panels(right, strips, STRIP_COLUMNS);
      for (int64_t row = 0; row < a.rows; row += BLOCK_ROWS) {
        const Matrix left = part_of(a_transposed, k, BLOCK_DEPTH, row, BLOCK_ROWS);
        if (should_stop(left.rows * left.columns * right.columns)) return;
        pack_panels(left, slivers, TILE_ROWS);
        for (int64_t j = 0; j < right.columns; j += STRIP_COLUMNS)
          for (int64_t i = 0; i < left.columns; i += TILE_ROWS) {
            const Matrix tile = {left.columns - i, left.rows, 1, SLIVER, slivers + i / TILE_ROWS * SLIVER * left.rows};
            real *to = out + (row + i) * b.columns + column + j;
            UNROLL for (int n = 0; n < TILE_ROWS; n++) __builtin_prefetch(to + n * b.columns);
            multiply_tile(tile, (const vec *)(strips + j * right.rows), TILE_ROWS, 2, to, b.columns, right.columns - j,
                          adds || k);
          }
      }
    }
}

#endif
