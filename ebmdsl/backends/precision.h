/* When float32 has too few digits: the rules of precision.py, which defines the terms, in C. */
#ifndef EBM_PRECISION_H
#define EBM_PRECISION_H

#include "vector.h"

#define LARGEST_RATIO 1024
#define LARGEST_OFFSET_RATIO 32
#define LARGEST_SUM_RATIO 4096
#define SAMPLED_ROWS 32

/* The least and the greatest finite number of some; (inf, -inf) if there is none. */
typedef struct {
  real low, high;
  int has_inf, is_invalid; /* whether any is +inf; and whether any is NaN or -inf */
} Range;

static Range range_of(const real *values, int64_t count) {
  Range range = {INF, -INF, 0, 0};
  if (count >= LANES) {
    vec low = load_unaligned(values + count - LANES), negated_high = -low, check = 0 * low; /* the last may overlap */
    int64_t at = 0;
    for (; at + 2 * LANES < count; at += 2 * LANES) {
      const vec x = load_unaligned(values + at), y = load_unaligned(values + at + LANES);
      low = vec_min(low, vec_min(x, y)), negated_high = vec_min(negated_high, vec_min(-x, -y));
      check = (vec)((mask)check | (mask)(0 * x + 0 * y));
    }
    if (at + LANES < count) {
      const vec x = load_unaligned(values + at);
      low = vec_min(low, x), negated_high = vec_min(negated_high, -x), check += 0 * x;
    }
    if (all_equal(check, 0)) return (Range){min_lanes(low), -min_lanes(negated_high), 0, 0};
  }
  for (int64_t at = 0; at < count; at++) {
    const real x = values[at];
    range.has_inf |= x == INF, range.is_invalid |= !(x > -INF);
    range.low = x < range.low && x > -INF ? x : range.low;
    range.high = x > range.high && x < INF ? x : range.high;
  }
  return range;
}

INLINE real magnitude(Range range) {
  const real larger = -range.low > range.high ? -range.low : range.high;
  return larger > 0 ? larger : 0;
}

/* Whether some element of finite data [rows, width] lies far from 0 for how little it varies over the rows. */
static int is_far_from_zero(const real *values, int64_t rows, int64_t width) {
  for (int64_t first = 0; first < width && rows > 1; first += LANES) {
    vec low = splat(INF), high = splat(-INF);
    for (int64_t row = 0; row < rows; row += rows / SAMPLED_ROWS + 1) {
      const vec x = load_first(values + row * width + first, width - first);
      low = vec_min(x, low), high = vec_max(x, high);
    }
    const vec spread = high - low;
    if (!all_equal((vec)((spread > 0) & (vec_max(low, -low) > LARGEST_RATIO * spread)), 0)) return 1;
  }
  return 0;
}

/* One table of energies. A shared one has a single row. So has a lattice's, of which any two entries may compete. */
typedef struct {
  const real *values;
  int64_t rows, width;
  int is_shared, is_lattice;
  Range range;
} TableSummary;

/* Adds a size to a sorted list, if it is above 0. */
INLINE void insert_positive(real *sorted, int *count, real size) {
  if (!(size > 0 && size < INF)) return;
  int at = (*count)++;
  for (; at && sorted[at - 1] > size; at--) sorted[at] = sorted[at - 1];
  sorted[at] = size;
}

/* Among entries that compete: how far the least typically is from 0, and the greatest from the least. */
static void offset_and_spread(const TableSummary *table, real *offset, real *spread) {
  real offsets[4 * SAMPLED_ROWS], spreads[4 * SAMPLED_ROWS];
  int offset_count = 0, spread_count = 0;
  const int64_t rows = table->is_lattice ? table->width : table->rows;
  const int64_t step = table->is_lattice ? rows / (2 * SAMPLED_ROWS) | 1 : rows / SAMPLED_ROWS + 1;
  for (int64_t row = 0; row < rows; row += step) {
    Range range = table->range;
    if (table->is_lattice)
      range = range_of((real[]){table->values[row], table->values[row ? row - step : (rows - 1) / step * step]}, 2);
    else if (rows > 1) range = range_of(table->values + row * table->width, table->width);
    insert_positive(offsets, &offset_count, range.low < 0 ? -range.low : range.low);
    insert_positive(spreads, &spread_count, range.high - range.low);
  }
  *offset = offset_count ? offsets[offset_count / 2] : 0;
  *spread = spread_count ? spreads[spread_count / 2] : 0;
}

/* Whether rounding these tables to float32 could show in a query at `beta`. The kernels add up to `run_length`
 * entries before they move the sum to double. */
static int tables_need_float64(const TableSummary *tables, int64_t count, double beta, int64_t run_length) {
  const int is_long = run_length > LARGEST_SUM_RATIO / LARGEST_OFFSET_RATIO;
  const double offset_ratio = is_long ? (double)LARGEST_SUM_RATIO / run_length : LARGEST_OFFSET_RATIO;
  double largest = 0, offset = 0, unit = 1 / beta;
  for (int64_t n = 0; n < count; n++)
    if (magnitude(tables[n].range) > largest) largest = magnitude(tables[n].range);
  if (largest > LARGEST_RATIO || (beta < INF && largest * beta > LARGEST_RATIO)) return 1;
  for (int is_shared = 1; is_shared >= 0; is_shared--) /* the quickest to judge first */
    for (int64_t n = 0; n < count; n++) {
      if (tables[n].is_shared != is_shared) continue;
      if (largest <= offset_ratio * unit) return 0;
      real table_offset, spread;
      offset_and_spread(tables + n, &table_offset, &spread);
      offset = table_offset > offset ? table_offset : offset;
      unit = spread > unit ? spread : unit;
    }
  return largest > LARGEST_RATIO * unit || offset > offset_ratio * unit;
}

#endif
