/* Convolution as an implicit matrix product: im2col with no copy. A convolution and both its gradients are products
 * with the matrix of the images' patches, and copying the patches out would cost as much as the arithmetic. So a `Grid`
 * says where each row and column lies in the images. The product is blocked for the caches and tiled for the
 * registers. */
#ifndef EBM_CONVOLUTION_H
#define EBM_CONVOLUTION_H

#include "../vector.h"

/* A panel of the right operand stays in the L1 cache, and a block of the left one in L2. */
#define BLOCK_ROWS 384
#define BLOCK_DEPTH 256
#define WIDE_TILE_ROWS (VECTOR_BYTES == 64 ? 8 : 6)
#define NARROW_TILE_ROWS 8

/* Three strided axes that, flattened, make one axis of a matrix. `steps` are strides in elements. */
typedef struct {
  int64_t counts[3], steps[3];
} Grid;

/* out = left @ right, or out += that if `adds`. The columns of `right` and of `out` are contiguous. The rows of `out`
 * may overlap if `adds`. */
typedef struct {
  Grid left_rows, left_columns, out_rows;
  int64_t columns, right_step, adds;
  const real *left, *right;
  real *out;
} GridProduct;

INLINE int64_t grid_length(const Grid *grid) { return grid->counts[0] * grid->counts[1] * grid->counts[2]; }

INLINE int64_t min_int(int64_t a, int64_t b) { return a < b ? a : b; }

/* The offsets in memory of `count` consecutive indices of the flattened axis, from `first` on. */
static void list_offsets(const Grid *grid, int64_t first, int64_t count, int64_t *offsets) {
  const Grid g = *grid;
  int64_t k = first % g.counts[2], j = first / g.counts[2] % g.counts[1], i = first / g.counts[2] / g.counts[1];
  for (int64_t n = 0; n < count; n++) {
    offsets[n] = i * g.steps[0] + j * g.steps[1] + k * g.steps[2];
    if (++k < g.counts[2]) continue;
    k = 0;
    if (++j == g.counts[1]) j = 0, i++;
  }
}

/* One block of the product: its size, and the offsets in memory of its rows and columns. */
typedef struct {
  int64_t rows, depth, left_rows[BLOCK_ROWS], left_columns[BLOCK_DEPTH], out_rows[BLOCK_ROWS];
} Offsets;

/* Multiplies a block of `left` by `width` columns of `right`. `tile_rows` and `vectors` are constants, so that the sums
 * stay in registers. */
INLINE void multiply_panel(const Offsets *at, const real *left, const real *right, int64_t right_step, real *out,
                           int64_t width, int adds, const int tile_rows, const int vectors) {
  vec panel[BLOCK_DEPTH][2];
  const int64_t rows = at->rows, depth = at->depth;
  for (int64_t k = 0; k < depth; k++)
    UNROLL for (int v = 0; v < vectors; v++)
      panel[k][v] = load_first(right + k * right_step + v * LANES, width - v * LANES);
  for (int64_t row = 0; row < rows; row += tile_rows) {
    const real *from[8];
    vec sums[8][2];
    UNROLL for (int i = 0; i < tile_rows; i++) { /* a short last tile repeats a row */
      from[i] = left + at->left_rows[row + i < rows ? row + i : row];
      sums[i][0] = sums[i][1] = splat(0);
    }
    for (int64_t k = 0; k < depth; k++) {
      const int64_t column = at->left_columns[k];
      UNROLL for (int i = 0; i < tile_rows; i++) UNROLL for (int v = 0; v < vectors; v++)
        sums[i][v] += from[i][column] * panel[k][v];
    }
    UNROLL for (int i = 0; i < tile_rows; i++) UNROLL for (int v = 0; v < vectors; v++)
      if (row + i < rows) {
        real *to = out + at->out_rows[row + i] + v * LANES;
        if (adds) sums[i][v] += load_first(to, width - v * LANES);
        store_first(to, sums[i][v], width - v * LANES);
      }
  }
}

static void grid_product(const GridProduct *product) {
  const GridProduct p = *product;
  const int64_t rows = grid_length(&p.left_rows), depth = grid_length(&p.left_columns);
  const unsigned mode = flush_subnormals();
  Offsets at;
  for (int64_t row = 0; row < rows; row += BLOCK_ROWS) {
    at.rows = min_int(rows - row, BLOCK_ROWS);
    list_offsets(&p.left_rows, row, at.rows, at.left_rows);
    list_offsets(&p.out_rows, row, at.rows, at.out_rows);
    for (int64_t first = 0; first < depth; first += BLOCK_DEPTH) {
      if (should_stop(at.rows * BLOCK_DEPTH * p.columns)) {
        restore_subnormals(mode);
        return;
      }
      at.depth = min_int(depth - first, BLOCK_DEPTH);
      list_offsets(&p.left_columns, first, at.depth, at.left_columns);
      for (int64_t column = 0; column < p.columns; column += 2 * LANES) {
        const real *right = p.right + first * p.right_step + column;
        const int64_t width = p.columns - column;
        const int adds = p.adds || first;
        if (width >= 2 * LANES) /* the usual case, with no test of the width inside */
          multiply_panel(&at, p.left, right, p.right_step, p.out + column, 2 * LANES, adds, WIDE_TILE_ROWS, 2);
        else if (width > LANES)
          multiply_panel(&at, p.left, right, p.right_step, p.out + column, width, adds, WIDE_TILE_ROWS, 2);
        else
          multiply_panel(&at, p.left, right, p.right_step, p.out + column, width, adds, NARROW_TILE_ROWS, 1);
      }
    }
  }
  restore_subnormals(mode);
}

#endif
