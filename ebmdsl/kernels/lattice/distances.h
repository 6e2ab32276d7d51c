/* Squared distances between all rows and all columns of each block. The differences are never stored, and never
 * multiplied out, which would lose the digits of a near match. */
#include "../arena.h"

typedef struct {
  int64_t row, height, column, width;
} Block;

typedef struct {
  int64_t block_count, depth;
  const real *rows, *columns, *scales;
  const Block *blocks;
} Pairs;

#define TILE 4

/* One vector for each of the `depth` coordinates of `count` columns. */
INLINE void transpose(const real *columns, int64_t count, int64_t depth, vec *lanes) {
  for (int lane = 0; lane < LANES; lane++)
    for (int64_t k = 0; k < depth; k++)
      ((real *)lanes)[k * LANES + lane] = lane < count ? columns[lane * depth + k] : 0;
}

INLINE void distance_tile(const real *rows, int height, int64_t depth, const vec *columns, const vec *scales,
                          real *out, int64_t width, int64_t count) {
  vec sums[TILE] = {0};
  for (int64_t k = 0; k < depth; k++)
    UNROLL for (int i = 0; i < height; i++) {
      vec gap = rows[i * depth + k] - columns[k];
      sums[i] += scales ? gap * scales[k] * gap : gap * gap;
    }
  UNROLL for (int i = 0; i < height; i++) store_first(out + i * width, sums[i], count);
}

INLINE void distance_band(const real *rows, int64_t i, int64_t stop, int64_t depth, const vec *columns,
                          const vec *scales, real *out, int64_t width, int64_t count) {
  for (; i + TILE <= stop; i += TILE)
    distance_tile(rows + i * depth, TILE, depth, columns, scales, out + i * width, width, count);
  for (; i < stop; i++) distance_tile(rows + i * depth, 1, depth, columns, scales, out + i * width, width, count);
}

/* Rows are taken in bands, so that what a pass over the columns writes stays in cache. */
#define BAND 128

int ebm_distances(const Pairs *p, real *out) {
  int64_t depth = p->depth;
  vec *columns = allocate_lines(2 * (size_t)depth * sizeof(vec));
  if (!columns) return EBM_NO_MEMORY;
  vec *scales = columns + depth;
  for (const Block *b = p->blocks; b < p->blocks + p->block_count; out += b->height * b->width, b++)
    for (int64_t top = 0; top < b->height; top += BAND)
      for (int64_t next = 0; next < b->width; next += LANES) {
        /* The last vector overlaps the one before, since a whole store is quicker than a part. */
        int64_t j = next && next + LANES > b->width ? b->width - LANES : next, count = b->width - j;
        int64_t bottom = top + BAND < b->height ? top + BAND : b->height;
        transpose(p->columns + (b->column + j) * depth, count, depth, columns);
        if (p->scales) transpose(p->scales + (b->column + j) * depth, count, depth, scales);
        const real *rows = p->rows + b->row * depth;
        if (p->scales) distance_band(rows, top, bottom, depth, columns, scales, out + j, b->width, count);
        else distance_band(rows, top, bottom, depth, columns, NULL, out + j, b->width, count);
      }
  free(columns);
  return EBM_OK;
}

/* Adds to `gradient`. Most of the seeds of a best path are 0, and are skipped. */
int ebm_distances_backward(const Pairs *p, const real *seeds, int64_t operand, real *gradient) {
  int64_t depth = p->depth;
  unsigned before = flush_subnormals();
  for (const Block *b = p->blocks; b < p->blocks + p->block_count; b++)
    for (int64_t i = b->row; i < b->row + b->height; i++)
      for (int64_t j = b->column; j < b->column + b->width; j++) {
        real seed = *seeds++ * (operand == 0 ? 2 : operand == 1 ? -2 : 1), *to = gradient + (operand ? j : i) * depth;
        for (int64_t k = 0, left = depth; seed != 0 && left > 0; k += LANES, left -= LANES) {
          vec gap = load_first(p->rows + i * depth + k, left) - load_first(p->columns + j * depth + k, left);
          if (operand == 2) gap *= gap;
          else if (p->scales) gap *= load_first(p->scales + j * depth + k, left);
          store_first(to + k, load_first(to + k, left) + seed * gap, left);
        }
      }
  restore_subnormals(before);
  return EBM_OK;
}
