/* Pairwise squared Euclidean distances, as in dynamic time warping, and their gradient.
 *
 * `rows` and `columns` are arrays of points, [count, depth]. `scales`, unless it is NULL, weights each coordinate of
 * each column. A `Block` pairs a range of the rows with a range of the columns, and the blocks' results,
 * [height, width] each, lie end to end. The differences are never stored. Nor is the square expanded into dot products,
 * which would lose the digits of a near match. */
#include "vector.h"

typedef struct {
  int64_t row, height, column, width;
} Block;

typedef struct {
  int64_t block_count, depth;
  const real *rows, *columns, *scales;
  const Block *blocks;
} Pairs;

/* A tile is so many rows by one vector of columns, or by two. Either fills the registers. */
#define TILE 8
#define WIDE_TILE 6
/* Rows are taken in bands, so that what a pass over the columns writes stays in cache. */
#define BAND 128

/* One vector for each of the `depth` coordinates of `count` columns, and up to a vector's worth of spare ones. */
static void transpose(const real *columns, int64_t count, int64_t depth, vec *lanes) {
  for (int64_t k = 0; k < depth; k += LANES) {
    vec square[LANES];
    UNROLL_TILE for (int n = 0; n < LANES; n++) {
      int64_t at = (n < count ? n : count - 1) * depth + k;
      square[n] = load_first(columns + at, count * depth - at);
    }
    transpose_square(square);
    UNROLL_TILE for (int n = 0; n < LANES; n++) lanes[k + n] = square[n];
  }
}

/* Up to two vectors of a block's columns, transposed. `firsts` has each vector's first column within the block. */
typedef struct {
  vec *columns[2], *scales[2];
  int64_t firsts[2], count; /* a vector holds `count` columns */
  const char *ahead[2];     /* the next block's rows and columns, which are prefetched a little at a time */
} Panel;

/* The distances from `height` rows to the panel's columns. `width` is the stride of the rows of `out`. */
INLINE void distance_tile(const real *rows, int height, int vectors, int is_scaled, int64_t depth, const Panel *panel,
                          real *out, int64_t width) {
  vec sums[2][TILE] = {{{0}}};
  for (int64_t k = 0; k < depth; k++)
    UNROLL for (int i = 0; i < height; i++)
      UNROLL for (int v = 0; v < vectors; v++) {
        vec difference = rows[i * depth + k] - panel->columns[v][k];
        sums[v][i] += is_scaled ? difference * panel->scales[v][k] * difference : difference * difference;
      }
  int64_t count = vectors == 2 ? LANES : panel->count;
  UNROLL for (int i = 0; i < height; i++)
    UNROLL for (int v = 0; v < vectors; v++) store_first(out + i * width + panel->firsts[v], sums[v][i], count);
}

/* The same for the rows from `i` up to `stop`, a tile at a time. */
INLINE void distance_band(const real *rows, int64_t i, int64_t stop, int vectors, int is_scaled, int64_t depth,
                          Panel *panel, real *out, int64_t width) {
  const int height = vectors == 2 ? WIDE_TILE : TILE;
  if (stop - i < height) {
    for (; i < stop; i++) distance_tile(rows + i * depth, 1, vectors, is_scaled, depth, panel, out + i * width, width);
    return;
  }
  for (; i < stop; i += height) { /* the last tile overlaps the one before */
    if (i + height > stop) i = stop - height;
    UNROLL for (int n = 0; n < 4; n++) __builtin_prefetch(panel->ahead[n % 2]), panel->ahead[n % 2] += LINE_BYTES;
    distance_tile(rows + i * depth, height, vectors, is_scaled, depth, panel, out + i * width, width);
  }
}

/* Transposes the block's columns from `next` on, and returns how many vectors it filled. The block's last vector
 * overlaps the one before, since a full store is quicker than a masked one. */
static int fill_panel(const Pairs *p, const Block *b, int64_t next, Panel *panel) {
  int vectors = !p->scales && next + LANES < b->width ? 2 : 1;
  panel->count = b->width < LANES ? b->width : LANES;
  for (int v = 0; v < vectors; v++, next += LANES) {
    int64_t j = panel->firsts[v] = next + LANES > b->width ? b->width - panel->count : next;
    transpose(p->columns + (b->column + j) * p->depth, panel->count, p->depth, panel->columns[v]);
    if (p->scales) transpose(p->scales + (b->column + j) * p->depth, panel->count, p->depth, panel->scales[v]);
  }
  return vectors;
}

int ebm_distances(const Pairs *p, real *out) {
  int64_t depth = p->depth, capacity = depth + LANES;
  vec *memory = allocate_lines(3 * (size_t)capacity * sizeof(vec));
  if (!memory) return EBM_NO_MEMORY;
  Panel panel = {{memory, memory + capacity}, {memory + 2 * capacity, NULL}, {0, 0}, 0, {NULL, NULL}};
  for (const Block *b = p->blocks; b < p->blocks + p->block_count; out += b->height * b->width, b++) {
    const real *rows = p->rows + b->row * depth;
    panel.ahead[0] = (const char *)(rows + b->height * depth);
    panel.ahead[1] = (const char *)(p->columns + (b->column + b->width) * depth);
    for (int64_t top = 0; top < b->height; top += BAND)
      for (int64_t next = 0, vectors; next < b->width; next += vectors * LANES) {
        int64_t bottom = top + BAND < b->height ? top + BAND : b->height;
        if (should_stop(BAND * LANES * depth)) return free(memory), EBM_OK;
        vectors = fill_panel(p, b, next, &panel);
        if (p->scales) distance_band(rows, top, bottom, 1, 1, depth, &panel, out, b->width);
        else if (vectors == 2) distance_band(rows, top, bottom, 2, 0, depth, &panel, out, b->width);
        else distance_band(rows, top, bottom, 1, 0, depth, &panel, out, b->width);
      }
  }
  free(memory);
  return EBM_OK;
}

/* Adds the gradient for coordinates k to k + LANES of an operand, from row i and `count` columns from `first` on. */
INLINE void pull_back(const Pairs *p, const real *cotangents, int64_t i, int64_t first, int64_t count, int64_t k,
                      int operand, real *gradient) {
  int64_t depth = p->depth, left = depth - k;
  vec row = load_first(p->rows + i * depth + k, left), sum = splat(0);
  for (int64_t n = 0, at = first * depth + k; n < count; n++, at += depth) {
    if (cotangents[n] == 0) continue;
    vec difference = row - load_first(p->columns + at, left), term = cotangents[n] * difference;
    if (operand == 2) term *= difference;
    else if (p->scales) term *= load_first(p->scales + at, left);
    if (operand == 0) sum += term;
    else store_first(gradient + at, load_first(gradient + at, left) + (real)(operand == 1 ? -2 : 1) * term, left);
  }
  if (operand == 0) store_first(gradient + i * depth + k, load_first(gradient + i * depth + k, left) + 2 * sum, left);
}

/* Adds to the gradient of the rows (operand 0), the columns (1) or the scales (2). Most cotangents of a best path are
 * 0, and are skipped a vector at a time. */
int ebm_distances_backward(const Pairs *p, const real *cotangents, int64_t operand, real *gradient) {
  unsigned before = flush_subnormals();
  for (const Block *b = p->blocks; b < p->blocks + p->block_count; b++)
    for (int64_t i = b->row; i < b->row + b->height && !should_stop(b->width * p->depth); i++, cotangents += b->width)
      for (int64_t j = 0, stop = 0; j < b->width; j = stop += LANES) {
        while (stop < b->width && !all_equal(load_first(cotangents + stop, b->width - stop), 0)) stop += LANES;
        for (int64_t k = 0, count = (stop < b->width ? stop : b->width) - j; count && k < p->depth; k += LANES) {
          if (operand == 0) pull_back(p, cotangents + j, i, b->column + j, count, k, 0, gradient);
          else pull_back(p, cotangents + j, i, b->column + j, count, k, (int)operand, gradient);
        }
      }
  restore_subnormals(before);
  return EBM_OK;
}
