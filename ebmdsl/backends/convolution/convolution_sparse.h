/* A convolution's gradients from a seed that is mostly 0, as it is below a max pool and a relu. Each entry that is
 * not 0 adds a multiple of one patch to one filter's gradient, and a multiple of that filter to the patch's. */
#ifndef EBM_CONVOLUTION_SPARSE_H
#define EBM_CONVOLUTION_SPARSE_H

#include "convolution.h"

#define BLOCK_PLACES 128
#define MOST_SUMS 10

/* The seed is [places, outputs], and the filters are [outputs, rows, run]. A patch of the padded images has `rows`
 * contiguous runs, `row_step` apart. */
typedef struct {
  Grid places;
  int64_t outputs, rows, run, row_step;
  const real *seed;
  real *images, *filters;
} SparseSeed;

typedef struct {
  int64_t offset;
  real scale;
} Multiple;

/* `vectors` is a constant, and only the last of them may be short. */
INLINE void add_vectors(const Multiple *list, int64_t count, const real *from, real *to, int64_t last_width,
                        const int vectors) {
  vec sums[MOST_SUMS];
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
  for (int64_t pieces = (length - 1) / (MOST_SUMS * LANES) + 1; pieces > 0; pieces--) {
    const int64_t vectors = pieces == 1 ? (length + LANES - 1) / LANES : (length - 1) / (pieces * LANES) + 1;
    const int64_t width = smaller(vectors * LANES, length), last_width = width - (vectors - 1) * LANES;
#define CASE(n) case n: add_vectors(list, count, from, to, last_width, n); break;
    switch (vectors) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) }
#undef CASE
    from += width, to += width, length -= width;
  }
}

/* A bit for each of the next 64 numbers, or fewer, that is not 0. */
INLINE uint64_t nonzero_bits(const real *numbers, int64_t count) {
  uint64_t bits = 0;
  for (int first = 0; first < smaller(count, 64); first += LANES) {
    unsigned zeros = equal_lanes(load_first(numbers + first, count - first), splat(0));
    bits |= (uint64_t)(zeros ^ ((1u << LANES) - 1)) << first;
  }
  return bits;
}

#define EACH_NONZERO(index, numbers, count)                                                  \
  for (int64_t first_ = 0, index; first_ < (count); first_ += 64)                            \
    for (uint64_t bits_ = nonzero_bits((numbers) + first_, (count) - first_);                \
         bits_ && (index = first_ + __builtin_ctzll(bits_), 1); bits_ &= bits_ - 1)

int ebm_add_patches_to_filters(const SparseSeed *sparse) {
  const SparseSeed s = *sparse;
  /* An odd number of entries apart, or all lists would start in one set of the cache. */
  Multiple (*lists)[BLOCK_PLACES + 1] = malloc(s.outputs * (sizeof *lists + sizeof(int64_t)));
  if (!lists) return EBM_NO_MEMORY;
  int64_t *counts = (int64_t *)(lists + s.outputs), patches[BLOCK_PLACES];
  const unsigned mode = flush_subnormals();
  for (int64_t first = 0; first < grid_length(&s.places); first += BLOCK_PLACES) {
    const int64_t count = smaller(grid_length(&s.places) - first, BLOCK_PLACES);
    if (should_stop(count * s.outputs * s.rows * s.run)) break;
    list_offsets(&s.places, first, count, patches);
    memset(counts, 0, s.outputs * sizeof *counts);
    for (int64_t place = 0; place < count; place++) {
      const real *seed = s.seed + (first + place) * s.outputs;
      EACH_NONZERO(output, seed, s.outputs) lists[output][counts[output]++] = (Multiple){patches[place], seed[output]};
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

int ebm_add_filters_to_patches(const SparseSeed *sparse) {
  const SparseSeed s = *sparse;
  Multiple *list = malloc(s.outputs * sizeof *list);
  if (!list) return EBM_NO_MEMORY;
  int64_t patches[BLOCK_PLACES];
  const unsigned mode = flush_subnormals();
  for (int64_t first = 0; first < grid_length(&s.places); first += BLOCK_PLACES) {
    const int64_t count = smaller(grid_length(&s.places) - first, BLOCK_PLACES);
    if (should_stop(count * s.outputs * s.rows * s.run)) break;
    list_offsets(&s.places, first, count, patches);
    for (int64_t place = 0; place < count; place++) {
      const real *seed = s.seed + (first + place) * s.outputs;
      int64_t found = 0;
      EACH_NONZERO(output, seed, s.outputs) list[found++] = (Multiple){output * s.rows * s.run, seed[output]};
      for (int64_t row = 0; found && row < s.rows; row++)
        add_multiples(list, found, s.filters + row * s.run, s.images + patches[place] + row * s.row_step, s.run);
    }
  }
  restore_subnormals(mode);
  free(list);
  return EBM_OK;
}

#endif
