/* Squared distances between all rows and all columns of each block. The differences are never stored, and never
 * multiplied out, which would lose the digits of a near match. */
#include "sample.h"

typedef struct {
  int64_t row, height, column, width;
} Block;

typedef struct {
  int64_t block_count, depth;
  const real *rows, *columns, *scales;
  const Block *blocks;
} Pairs;

#define TILE 8

/* One vector for each of the `depth` coordinates of `count` columns. Lanes past the last repeat it. */
INLINE void transpose(const real *columns, int64_t count, int64_t depth, vec *lanes) {
  const real *from[LANES];
  _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++)
    from[lane] = columns + (lane < count ? lane : count - 1) * depth;
  for (int64_t k = 0; k < depth; k++) {
    vec x = splat(0);
    _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++) x[lane] = from[lane][k];
    lanes[k] = x;
  }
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
  if (stop - i < TILE) {
    for (; i < stop; i++) distance_tile(rows + i * depth, 1, depth, columns, scales, out + i * width, width, count);
    return;
  }
  for (; i < stop; i += TILE) { /* the last tile overlaps the one before */
    if (i + TILE > stop) i = stop - TILE;
    distance_tile(rows + i * depth, TILE, depth, columns, scales, out + i * width, width, count);
  }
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
        if (should_stop(BAND * LANES * depth)) return free(columns), EBM_OK;
        transpose(p->columns + (b->column + j) * depth, count, depth, columns);
        if (p->scales) transpose(p->scales + (b->column + j) * depth, count, depth, scales);
        const real *rows = p->rows + b->row * depth;
        if (p->scales) distance_band(rows, top, bottom, depth, columns, scales, out + j, b->width, count);
        else distance_band(rows, top, bottom, depth, columns, NULL, out + j, b->width, count);
      }
  free(columns);
  return EBM_OK;
}

/* For one row, and `count` columns from `first` on: what the seeds add to coordinates k to k + LANES of an operand. */
INLINE void pull_back(const Pairs *p, const real *seeds, int64_t i, int64_t first, int64_t count, int64_t k,
                      int operand, real *gradient) {
  int64_t depth = p->depth, left = depth - k;
  vec row = load_first(p->rows + i * depth + k, left), sum = splat(0);
  for (int64_t n = 0, at = first * depth + k; n < count; n++, at += depth) {
    if (seeds[n] == 0) continue;
    vec gap = row - load_first(p->columns + at, left), term = seeds[n] * gap;
    if (operand == 2) term *= gap;
    else if (p->scales) term *= load_first(p->scales + at, left);
    if (operand == 0) sum += term;
    else store_first(gradient + at, load_first(gradient + at, left) + (real)(operand == 1 ? -2 : 1) * term, left);
  }
  if (operand == 0) store_first(gradient + i * depth + k, load_first(gradient + i * depth + k, left) + 2 * sum, left);
}

/* Adds to `gradient`. Most of the seeds of a best path are 0, and are skipped a vector at a time. */
int ebm_distances_backward(const Pairs *p, const real *seeds, int64_t operand, real *gradient) {
  unsigned before = flush_subnormals();
  for (const Block *b = p->blocks; b < p->blocks + p->block_count; b++)
    for (int64_t i = b->row; i < b->row + b->height && !should_stop(b->width * p->depth); i++, seeds += b->width)
      for (int64_t j = 0, stop = 0; j < b->width; j = stop += LANES) {
        while (stop < b->width && !all_equal(load_first(seeds + stop, b->width - stop), 0)) stop += LANES;
        for (int64_t k = 0, count = (stop < b->width ? stop : b->width) - j; count && k < p->depth; k += LANES) {
          if (operand == 0) pull_back(p, seeds + j, i, b->column + j, count, k, 0, gradient);
          else pull_back(p, seeds + j, i, b->column + j, count, k, (int)operand, gradient);
        }
      }
  restore_subnormals(before);
  return EBM_OK;
}
