/* A convolution's gradients for a cotangent (the gradient of its result) that is mostly 0, as it is below a max pool
 * and a relu. Each nonzero entry adds a multiple of one patch to one filter's gradient, and a multiple of that filter
 * to the patch's gradient. */
#ifndef EBM_CONVOLUTION_SPARSE_H
#define EBM_CONVOLUTION_SPARSE_H

#include "convolution.h"

#define BLOCK_POSITIONS 128 /* output positions taken at a time */
#define MAX_SUMS 10         /* vectors of sums that stay in registers */

/* `places` are the output positions. The cotangent is [places, outputs], and the filters are
 * [outputs, rows, run]. A patch of the padded images is `rows` contiguous runs of `run` elements, `row_step` apart. */
typedef struct {
  Grid places;
  int64_t outputs, rows, run, row_step;
  const real *cotangent;
  real *images, *filters;
} SparseCotangent;

/* One term of a linear combination: `scale` times the row at `offset`. */
typedef struct {
  int64_t offset;
  real scale;
} Multiple;

/* `add_multiples` on a strip that fits in registers. `vectors` is a constant, and only the last may be partial. */
INLINE void add_vectors(const Multiple *list, int64_t count, const real *from, real *to, int64_t last_width,
                        const int vectors) {
  vec sums[MAX_SUMS];
  const int last = vectors - 1;
  _Pragma("GCC unroll 10") for (int v = 0; v < vectors; v++) sums[v] = splat(0);
  for (int64_t n = 0; n < count; n++) {
    const real *row = from + list[n].offset, scale = list[n].scale;
    _Pragma("GCC unroll 10") for (int v = 0; v < vectors; v++)
      sums[v] += scale * load_first(row + v * LANES, v == last ? last_width : LANES);
  }
  _Pragma("GCC unroll 10") for (int v = 0; v < vectors; v++) {
    const int64_t width = v == last ? last_width : LANES;
    store_first(to + v * LANES, sums[v] + load_first(to + v * LANES, width), width);
  }
}

/* to[:length] += the sum of scale * from[offset : offset + length] */
static void add_multiples(const Multiple *list, int64_t count, const real *from, real *to, int64_t length) {
  for (int64_t strips = (length - 1) / (MAX_SUMS * LANES) + 1; strips > 0; strips--) {
    const int64_t vectors = strips == 1 ? (length + LANES - 1) / LANES : (length - 1) / (strips * LANES) + 1;
    const int64_t width = min_int(vectors * LANES, length), last_width = width - (vectors - 1) * LANES;
#define CASE(n) case n: add_vectors(list, count, from, to, last_width, n); break;
    switch (vectors) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) }
#undef CASE
    from += width, to += width, length -= width;
  }
}

/* A bit mask of the nonzeros among the first min(count, 64) numbers. */
INLINE uint64_t nonzero_bits(const real *numbers, int64_t count) {
  uint64_t bits = 0;
  for (int first = 0; first < min_int(count, 64); first += LANES) {
    unsigned zeros = equal_lanes(load_first(numbers + first, count - first), splat(0));
    bits |= (uint64_t)(zeros ^ ((1u << LANES) - 1)) << first;
  }
  return bits;
}

#define EACH_NONZERO(index, numbers, count)                                   \
  for (int64_t first_ = 0, index; first_ < (count); first_ += 64)             \
    for (uint64_t bits_ = nonzero_bits((numbers) + first_, (count) - first_); \
         bits_ && (index = first_ + __builtin_ctzll(bits_), 1); bits_ &= bits_ - 1)

/* Adds the gradient of the filters to `filters`. */
static int add_patches_to_filters(const SparseCotangent *sparse) {
  const SparseCotangent s = *sparse;
  /* A list for each filter. They lie an odd number of entries apart, or all would start in one set of the cache. */
  Multiple (*lists)[BLOCK_POSITIONS + 1] = malloc(s.outputs * (sizeof *lists + sizeof(int64_t)));
  if (!lists) return EBM_NO_MEMORY;
  int64_t *counts = (int64_t *)(lists + s.outputs), patches[BLOCK_POSITIONS];
  const unsigned mode = flush_subnormals();
  for (int64_t first = 0; first < grid_length(&s.places); first += BLOCK_POSITIONS) {
    const int64_t count = min_int(grid_length(&s.places) - first, BLOCK_POSITIONS);
    if (should_stop(count * s.outputs * s.rows * s.run)) break;
    list_offsets(&s.places, first, count, patches);
    memset(counts, 0, s.outputs * sizeof *counts);
    for (int64_t position = 0; position < count; position++) {
      const real *cotangent = s.cotangent + (first + position) * s.outputs;
      EACH_NONZERO(output, cotangent, s.outputs)
        lists[output][counts[output]++] = (Multiple){patches[position], cotangent[output]};
    }
    for (int64_t output = 0; output < s.outputs; output++)
      for (int64_t row = 0; counts[output] && row < s.rows; row++) {
        real *filter = s.filters + (output * s.rows + row) * s.run;
        add_multiples(lists[output], counts[output], s.images + row * s.row_step, filter, s.run);
      }
  }
  restore_subnormals(mode);
  free(lists);
  return EBM_OK;
}

/* Adds the gradient of the padded images to `images`. */
static int add_filters_to_patches(const SparseCotangent *sparse) {
  const SparseCotangent s = *sparse;
  Multiple *list = malloc(s.outputs * sizeof *list);
  if (!list) return EBM_NO_MEMORY;
  int64_t patches[BLOCK_POSITIONS];
  const unsigned mode = flush_subnormals();
  for (int64_t first = 0; first < grid_length(&s.places); first += BLOCK_POSITIONS) {
    const int64_t count = min_int(grid_length(&s.places) - first, BLOCK_POSITIONS);
    if (should_stop(count * s.outputs * s.rows * s.run)) break;
    list_offsets(&s.places, first, count, patches);
    for (int64_t position = 0; position < count; position++) {
      const real *cotangent = s.cotangent + (first + position) * s.outputs;
      int64_t found = 0;
      EACH_NONZERO(output, cotangent, s.outputs) list[found++] = (Multiple){output * s.rows * s.run, cotangent[output]};
      for (int64_t row = 0; found && row < s.rows; row++)
        add_multiples(list, found, s.filters + row * s.run, s.images + patches[position] + row * s.row_step, s.run);
    }
  }
  restore_subnormals(mode);
  free(list);
  return EBM_OK;
}

#endif
