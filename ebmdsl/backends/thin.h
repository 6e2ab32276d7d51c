/* A product of dense matrices with few columns or few rows (tall and skinny), as in inputs times a weight for each
 * label, and its gradient. BLAS would first pack the large operand, which here costs as much as the arithmetic. This
 * packs only panels of the right operand, and keeps tiles of the result in registers. */
#ifndef EBM_THIN_H
#define EBM_THIN_H

#include "vector.h"

/* A tile of the result stays in registers: this many rows of a strip, which is two vectors wide. */
#define TILE_ROWS (VECTOR_BYTES == 64 ? 8 : 6)
#define STRIP_COLUMNS (2 * LANES)
/* A panel of the right operand stays in the L1 cache. */
#define PANEL_COLUMNS 128
#define PANEL_VECTORS (24576 / VECTOR_BYTES)

/* A strided matrix. The steps are strides in elements. */
typedef struct {
  int64_t rows, columns, row_step, column_step;
  const real *at;
} Matrix;

/* out = a @ strip, or out += that, for one tile of `rows` by `vectors`. Only `width` columns are stored. A short tile
 * repeats its first row. */
INLINE void multiply_tile(Matrix a, const vec *strip, int rows, int vectors, real *out, int64_t out_step, int64_t width,
                          int adds) {
  const real *from[TILE_ROWS];
  vec sums[TILE_ROWS][2];
  UNROLL for (int i = 0; i < rows; i++) {
    from[i] = a.at + (i < a.rows ? i : 0) * a.row_step;
    sums[i][0] = sums[i][1] = splat(0);
  }
  for (int64_t k = 0; k < a.columns; k++)
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < vectors; v++)
      sums[i][v] += from[i][k * a.column_step] * strip[2 * k + v];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < vectors; v++)
    if (i < a.rows) {
      real *to = out + i * out_step + v * LANES;
      if (adds) sums[i][v] += load_first(to, width - v * LANES);
      store_first(to, sums[i][v], width - v * LANES);
    }
}

/* Prefetches part `n` of `parts` of some memory, so that it arrives while earlier tiles are multiplied. */
INLINE void prefetch_part(const real *from, int64_t count, int64_t n, int64_t parts) {
  const int64_t per_line = LINE_BYTES / sizeof(real), lines = (count / per_line + parts) / parts;
  for (int64_t line = n * lines; line < (n + 1) * lines; line++) __builtin_prefetch(from + line * per_line, 0, 2);
}

/* out = a @ b, or out += that, where b fits in a panel. */
static void multiply_panel(Matrix a, Matrix b, real *out, int64_t out_step, int adds) {
  vec panel[PANEL_VECTORS];
  const int64_t strips = (b.columns + STRIP_COLUMNS - 1) / STRIP_COLUMNS, tiles = (a.rows + TILE_ROWS - 1) / TILE_ROWS;
  for (int64_t k = 0; k < b.rows; k++)
    for (int64_t v = 0; v < 2 * strips; v++)
      panel[(v / 2 * b.rows + k) * 2 + v % 2] = load_first(b.at + k * b.row_step + v * LANES, b.columns - v * LANES);
  const int is_tall = a.rows > b.columns, is_short = a.rows <= tiles * (TILE_ROWS - 1) + 1;
  for (int64_t row = 0, n = 0; row < a.rows && !should_stop(TILE_ROWS * b.rows * b.columns); n++) {
    Matrix tile = a;
    tile.at += row * a.row_step;
    tile.rows = TILE_ROWS - (is_short && n); /* one full tile and some nearly full waste less than a short last one */
    if (tile.rows > a.rows - row) tile.rows = a.rows - row;
    for (int64_t s = 0; s < strips; s++) {
      if (is_tall && a.row_step == a.columns)
        prefetch_part(tile.at + 2 * TILE_ROWS * a.row_step, TILE_ROWS * a.row_step, s, strips);
      else if (!is_tall && b.row_step == b.columns)
        prefetch_part(b.at + b.rows * b.row_step, b.rows * b.row_step, n * strips + s, tiles * strips);
      const vec *strip = panel + 2 * s * b.rows;
      real *to = out + row * out_step + s * STRIP_COLUMNS;
      int64_t width = b.columns - s * STRIP_COLUMNS;
      if (width <= LANES)
        multiply_tile(tile, strip, TILE_ROWS, 1, to, out_step, width, adds);
      else if (tile.rows < TILE_ROWS)
        multiply_tile(tile, strip, TILE_ROWS - 1, 2, to, out_step, width, adds);
      else
        multiply_tile(tile, strip, TILE_ROWS, 2, to, out_step, width, adds);
    }
    row += tile.rows;
  }
}

/* out = left @ right. `out` and the rows of `right` are contiguous, and `right` has at least one row. */
static void thin_product(const Matrix *left, const Matrix *right, real *out) {
  for (int64_t column = 0; column < right->columns; column += PANEL_COLUMNS) {
    const int64_t width = right->columns - column < PANEL_COLUMNS ? right->columns - column : PANEL_COLUMNS;
    const int64_t deepest = PANEL_VECTORS / 2 / ((width + STRIP_COLUMNS - 1) / STRIP_COLUMNS);
    for (int64_t first = 0; first < right->rows && !should_stop(0); first += deepest) {
      Matrix a = *left, b = *right;
      a.columns = b.rows = b.rows - first < deepest ? b.rows - first : deepest;
      a.at += first * a.column_step;
      b.at += first * b.row_step + column, b.columns = width;
      multiply_panel(a, b, out + column, right->columns, first > 0);
    }
  }
}

#endif
