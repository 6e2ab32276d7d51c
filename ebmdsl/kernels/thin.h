/* A matrix product with few columns, as in inputs times a weight for each label. BLAS would first copy the
 * large operand into its own layout, which for such shapes costs as much as the arithmetic. */
#ifndef EBM_THIN_H
#define EBM_THIN_H

#include "vector.h"

#define TILE_ROWS (VECTOR_BYTES == 64 ? 8 : 6)
#define PANEL_DEPTH 128

/* Steps count numbers, not bytes. */
typedef struct {
  int64_t rows, columns, row_step, column_step;
  const real *at;
} Matrix;

/* out = a b. `out` and the rows of b are contiguous, and b has rows. */
int ebm_thin_product(const Matrix *left, const Matrix *right, real *out) {
  const Matrix a = *left, b = *right;
  vec panel[PANEL_DEPTH][2];
  for (int64_t first = 0; first < b.rows; first += PANEL_DEPTH) {
    int64_t depth = b.rows - first < PANEL_DEPTH ? b.rows - first : PANEL_DEPTH;
    for (int64_t column = 0; column < b.columns; column += 2 * LANES) {
      int64_t width = b.columns - column;
      for (int64_t k = 0; k < depth; k++)
        for (int v = 0; v < 2; v++)
          panel[k][v] = load_first(b.at + (first + k) * b.row_step + column + v * LANES, width - v * LANES);
      for (int64_t row = 0; row < a.rows; row += TILE_ROWS) {
        const real *from[TILE_ROWS];
        vec sums[TILE_ROWS][2];
        UNROLL for (int i = 0; i < TILE_ROWS; i++) { /* a short last tile repeats a row */
          from[i] = a.at + (row + i < a.rows ? row + i : row) * a.row_step + first * a.column_step;
          sums[i][0] = sums[i][1] = splat(0);
        }
        for (int64_t k = 0; k < depth; k++)
          UNROLL for (int i = 0; i < TILE_ROWS; i++) UNROLL for (int v = 0; v < 2; v++)
            sums[i][v] += from[i][k * a.column_step] * panel[k][v];
        UNROLL for (int i = 0; i < TILE_ROWS; i++) UNROLL for (int v = 0; v < 2; v++)
          if (row + i < a.rows) {
            real *to = out + (row + i) * b.columns + column + v * LANES;
            store_first(to, sums[i][v] + (first ? load_first(to, width - v * LANES) : splat(0)), width - v * LANES);
          }
      }
    }
  }
  return EBM_OK;
}

#endif
