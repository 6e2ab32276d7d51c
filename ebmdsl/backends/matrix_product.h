/* The product of two matrices of any shapes and strides, for C that cannot call BLAS.
 *
 * thin.h, mostly_zero.h and blocked_product.h first pack an operand, which only many rows repay. The loops here take
 * the other cases. */
#ifndef EBM_MATRIX_PRODUCT_H
#define EBM_MATRIX_PRODUCT_H

#include "blocked_product.h"
#include "mostly_zero.h"
#include "unpadded.h"

#define DOTS_AT_ONCE 5
#define ROWS_TO_REPAY_PACKING 4
#define ROWS_TO_REPAY_TRANSPOSING 32
/* Skipping zeros pays with at most this many columns, if two thirds of the entries of some sampled rows are 0. */
#define MOST_SKIPPING_COLUMNS 64
#define ROWS_SAMPLED_FOR_ZEROS 8

INLINE Matrix transpose_of(Matrix x) { return (Matrix){x.columns, x.rows, x.column_step, x.row_step, x.at}; }

INLINE int is_row_major(Matrix x) {
  return (x.column_step == 1 || x.columns == 1) && (x.row_step == x.columns || x.rows == 1);
}

/* A row-major copy. With `is_cleaned`, it has 0 in place of inf and NaN. */
static Matrix copy_of(Scratch *scratch, Matrix x, int is_cleaned) {
  real *copy = TAKE(scratch, real, x.rows * x.columns);
  for (int64_t i = 0; i < x.rows; i++)
    for (int64_t j = 0; j < x.columns; j++) {
      const real entry = x.at[i * x.row_step + j * x.column_step];
      copy[i * x.columns + j] = is_cleaned && !isfinite(entry) ? 0 : entry;
    }
  return (Matrix){x.rows, x.columns, x.columns, 1, copy};
}

/* out = a @ b, where the rows of a and the columns of b are contiguous. A short tile repeats its last column. */
static void multiply_by_dots(Matrix a, Matrix b, real *out) {
  for (int64_t i = 0; i < a.rows && !should_stop(b.rows * b.columns); i++)
    for (int64_t j = 0; j < b.columns; j += DOTS_AT_ONCE) {
      const real *row = a.at + i * a.row_step, *columns[DOTS_AT_ONCE];
      vec sums[DOTS_AT_ONCE];
      UNROLL for (int n = 0; n < DOTS_AT_ONCE; n++)
        columns[n] = b.at + (j + n < b.columns ? j + n : b.columns - 1) * b.column_step, sums[n] = splat(0);
      int64_t k = 0;
      for (; k + LANES <= b.rows; k += LANES)
        UNROLL for (int n = 0; n < DOTS_AT_ONCE; n++)
          sums[n] += load_unaligned(row + k) * load_unaligned(columns[n] + k);
      if (k < b.rows)
        UNROLL for (int n = 0; n < DOTS_AT_ONCE; n++)
          sums[n] += load_first(row + k, b.rows - k) * load_first(columns[n] + k, b.rows - k);
      UNROLL for (int n = 0; n < DOTS_AT_ONCE; n++)
        if (j + n < b.columns) out[i * b.columns + j + n] = sum_lanes(sums[n]);
    }
}

/* out = a @ b, where b is row-major. A strip of two vectors may read on into b's next row. */
static void multiply_by_rows(Matrix a, Matrix b, real *out) {
  for (int64_t i = 0; i < a.rows && !should_stop(b.rows * b.columns); i++)
    for (int64_t j = 0; j < b.columns; j += 2 * LANES) {
      const real *row = a.at + i * a.row_step, *strip = b.at + j;
      const int64_t left = b.rows * b.columns - j;
      vec sums[4][2] = {0};
      int64_t k = 0;
      for (; k + 3 < b.rows && (k + 3) * b.columns + 2 * LANES <= left; k += 4)
        UNROLL for (int n = 0; n < 4; n++) UNROLL for (int v = 0; v < 2; v++)
          sums[n][v] += row[(k + n) * a.column_step] * load_unaligned(strip + (k + n) * b.columns + v * LANES);
      for (; k < b.rows; k++)
        UNROLL for (int v = 0; v < 2; v++)
          sums[0][v] +=
              row[k * a.column_step] * load_first(strip + k * b.columns + v * LANES, b.columns - j - v * LANES);
      UNROLL for (int v = 0; v < 2; v++)
        store_first(out + i * b.columns + j + v * LANES, sums[0][v] + sums[1][v] + (sums[2][v] + sums[3][v]),
                    b.columns - j - v * LANES);
    }
}

/* Runs mostly_zero.h if the row-major `large` is mostly zeros and the other operand is finite. Says whether it did. */
static int skips_zeros(Matrix large, int64_t columns, int backward, const real *small, const real *tall) {
  if (large.rows < ROWS_TO_REPAY_TRANSPOSING || columns > MOST_SKIPPING_COLUMNS || !is_row_major(large)) return 0;
  int64_t nonzero = 0, sampled = 0;
  for (int64_t row = 0; row < large.rows; row += large.rows / ROWS_SAMPLED_FOR_ZEROS + 1, sampled += large.columns)
    for (int64_t k = 0; k < large.columns; k += 64)
      nonzero += __builtin_popcountll(present(large.at + row * large.columns + k, large.columns - k));
  const MostlyZero product = {large.rows, large.columns, columns, backward, large.at, (real *)small, (real *)tall};
  return 3 * nonzero <= sampled && mostly_zero_product(product);
}

/* out = a @ b, where a is the transpose of a tall, thin matrix and b is large, as in the gradient of a row of weights
 * for each label. The transposed product need not pack b. */
static void multiply_for_few_rows(Scratch *scratch, Matrix a, Matrix b, real *out) {
  const Matrix large = transpose_of(b), thin = {a.columns, a.rows, a.rows, 1, a.at};
  real *flipped = TAKE(scratch, real, a.rows * b.columns);
  if (!skips_zeros(b, a.rows, 1, flipped, a.at)) {
    if (a.rows > STRIP_COLUMNS) {
      thin_product(&a, &b, out);
      return;
    }
    thin_product(&large, &thin, flipped);
  }
  for (int64_t i = 0; i < a.rows; i++)
    for (int64_t j = 0; j < b.columns; j++) out[i * b.columns + j] = flipped[j * a.rows + i];
}

/* out = a @ b */
static void matrix_product(Scratch *scratch, Matrix a, Matrix b, real *out) {
  if (!a.rows || !b.rows || !b.columns) {
    memset(out, 0, a.rows * b.columns * sizeof *out);
    return;
  }
  if (b.columns == 1 && a.rows > 1) { /* a vector is its own transpose */
    matrix_product(scratch, transpose_of(b), transpose_of(a), out);
    return;
  }
  if (a.column_step == 1 && b.row_step == 1 && (a.rows < ROWS_TO_REPAY_TRANSPOSING || b.columns <= DOTS_AT_ONCE)) {
    multiply_by_dots(a, b, out);
    return;
  }
  if (suits_blocking(a, b)) {
    blocked_product(scratch, a, b, out, 0);
    return;
  }
  if (!is_row_major(b)) b = copy_of(scratch, b, 0);
  b.row_step = b.columns, b.column_step = 1;
  const int is_gradient = a.rows < b.columns && a.column_step != 1 && is_row_major(transpose_of(a));
  if (is_gradient && b.rows >= ROWS_TO_REPAY_TRANSPOSING) {
    multiply_for_few_rows(scratch, a, b, out);
  } else if (a.rows < ROWS_TO_REPAY_PACKING) {
    multiply_by_rows(a, b, out);
  } else if (!skips_zeros(a, b.columns, 0, b.at, out) && !skips_zeros(transpose_of(a), b.columns, 1, out, b.at)) {
    thin_product(&a, &b, out);
  }
}

/* A function of its own, so that the jump after a failed allocation leaves the caller's variables intact. */
static __attribute__((noinline, unused)) int attempt_product(Scratch *scratch, Matrix a, Matrix b, real *out) {
  if (setjmp(*scratch->failure)) return EBM_NO_MEMORY;
  matrix_product(scratch, a, b, out);
  return EBM_OK;
}

int ebm_matrix_product(const Matrix *left, const Matrix *right, real *out) {
  jmp_buf failure;
  Scratch scratch = {.failure = &failure};
  const int status = attempt_product(&scratch, *left, *right, out);
  free_scratch(&scratch);
  return status;
}

#endif
