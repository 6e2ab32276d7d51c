/* Matrix products for generated code, from a single row to a group's worth, and adding to the parameters' gradient.
 *
 * thin.h, mostly_zero.h and blocked_product.h first pack an operand, which only many rows repay. The loops here take
 * the other cases. */
#ifndef EBM_DENSE_PRODUCTS_H
#define EBM_DENSE_PRODUCTS_H

#include "../../backends/mostly_zero.h"
#include "../../backends/thin.h"
#include "../../backends/unpadded.h"
#include "blocked_product.h"
#include "groups.h"

#define DOTS_AT_ONCE 5
#define ROWS_TO_REPAY_PACKING 4
#define ROWS_TO_REPAY_TRANSPOSING 32
/* Skipping zeros pays with at most this many columns, if two thirds of the entries of some sampled rows are 0. */
#define MOST_SKIPPING_COLUMNS 64
#define ROWS_SAMPLED_FOR_ZEROS 8

INLINE Matrix matrix_of(const Operand *x) { return (Matrix){x->rows, x->columns, x->row_step, x->column_step, x->at}; }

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
  int64_t nonzero = 0, sampled = 0, is_finite = 0;
  for (int64_t row = 0; row < large.rows; row += large.rows / ROWS_SAMPLED_FOR_ZEROS + 1, sampled += large.columns)
    for (int64_t k = 0; k < large.columns; k += 64)
      nonzero += __builtin_popcountll(present(large.at + row * large.columns + k, large.columns - k));
  const MostlyZero product = {large.rows, large.columns, columns, backward, large.at, (real *)small, (real *)tall};
  return 3 * nonzero <= sampled && ebm_mostly_zero_product(&product, &is_finite) == EBM_OK && is_finite;
}

/* out = a @ b, where a is the transpose of a tall, thin matrix and b is large, as in the gradient of a row of weights
 * for each label. The transposed product need not pack b. */
static void multiply_for_few_rows(Scratch *scratch, Matrix a, Matrix b, real *out) {
  const Matrix large = transpose_of(b), thin = {a.columns, a.rows, a.rows, 1, a.at};
  real *flipped = TAKE(scratch, real, a.rows * b.columns);
  if (!skips_zeros(b, a.rows, 1, flipped, a.at)) {
    if (a.rows > STRIP_COLUMNS) {
      ebm_thin_product(&a, &b, out);
      return;
    }
    ebm_thin_product(&large, &thin, flipped);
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
    ebm_thin_product(&a, &b, out);
  }
}

static void multiply(Frame *frame, const Operand *left, const Operand *right, int cotangent, real *out) {
  Scratch *scratch = ((Session *)frame->session)->scratch;
  const Matrix a = matrix_of(left), b = matrix_of(right);
  matrix_product(scratch, a, b, out);
  if (cotangent == NO_COTANGENT || is_all_finite(out, a.rows * b.columns)) return;
  for (int64_t at = 0; at < a.rows * b.columns; at++)
    if (isnan(out[at])) {
      if (cotangent == LEFT_COTANGENT) matrix_product(scratch, a, copy_of(scratch, b, 1), out);
      else matrix_product(scratch, copy_of(scratch, a, 1), b, out);
      return;
    }
}

/* Lists the runs that hold some entries of a parameter, if the gradient keeps such a list. */
INLINE void list_entries(GradientSum *gradient, const Parameter *parameter, int64_t first, int64_t count) {
  if (!gradient->runs) return;
  const int64_t length = parameter->run_length, end = parameter->start + first + count;
  int64_t start = parameter->start + first - (length == count ? 0 : first % length);
  for (; start < end; start += length)
    if (!gradient->marks[start])
      gradient->marks[start] = 1, gradient->runs[gradient->run_count++] = (Run){start, length};
}

static void add_gradient(Frame *frame, int64_t number, const real *dense) {
  const Session *session = frame->session;
  const Parameter *parameter = session->model.parameters + number;
  GradientSum *gradient = session->gradient;
  real *sums = gradient->sums + parameter->start;
  if (parameter->key_slot != NO_SLOT) {
    const int64_t *keys = session->patterns[parameter->key_slot];
    for (int64_t entry = 0; entry < parameter->size; entry++)
      if (dense[keys[entry]] != 0) sums[entry] += dense[keys[entry]], list_entries(gradient, parameter, entry, 1);
    return;
  }
  const int64_t length = gradient->runs ? parameter->run_length : parameter->size;
  for (int64_t first = 0; first < parameter->size; first += length)
    if (!is_all_zero(dense + first, length))
      add_scaled(sums + first, dense + first, 1, length), list_entries(gradient, parameter, first, length);
}

/* Whether adding a row of b for each nonzero of a beats a dense product, as it does for one sample or under a hinge. */
static int has_few_nonzeros(Matrix a, int cotangent) {
  if (a.columns < ROWS_TO_REPAY_PACKING) return 1;
  if (cotangent != LEFT_COTANGENT) return 0;
  int64_t allowed = a.rows * a.columns / 4;
  for (int64_t k = 0; k < a.columns && allowed >= 0; k++)
    for (int64_t i = 0; i < a.rows; i++) allowed -= a.at[i * a.row_step + k * a.column_step] != 0;
  return allowed >= 0;
}

/* Adds left @ right to a parameter's gradient. */
static void add_product_gradient(Frame *frame, int64_t number, const Operand *left, const Operand *right,
                                 int cotangent) {
  const Session *session = frame->session;
  const Parameter *parameter = session->model.parameters + number;
  Matrix a = matrix_of(left), b = matrix_of(right);
  int side = cotangent;
  if (b.columns == 1) /* a vector is its own transpose */
    a = transpose_of(b), b = transpose_of(matrix_of(left)), side = LEFT_COTANGENT + RIGHT_COTANGENT - side;
  const Matrix weights = side == LEFT_COTANGENT ? a : b, other = side == LEFT_COTANGENT ? b : transpose_of(a);
  if (is_all_zero(weights.at, weights.rows * weights.columns)) return; /* either way round, it is a whole array */
  GradientSum *gradient = session->gradient;
  if (parameter->key_slot == NO_SLOT && suits_blocking(a, b) && !has_few_nonzeros(a, side) &&
      is_all_finite(other.at, other.rows * other.columns)) {
    blocked_product(session->scratch, a, b, gradient->sums + parameter->start, 1);
    list_entries(gradient, parameter, 0, parameter->size);
    return;
  }
  if (parameter->key_slot != NO_SLOT || !is_row_major(b) || !is_row_major(other) || !has_few_nonzeros(a, side) ||
      !is_all_finite(other.at, other.rows * other.columns)) {
    real *product = TAKE(session->scratch, real, parameter->dense_size);
    multiply(frame, left, right, cotangent, product);
    add_gradient(frame, number, product);
    return;
  }
  for (int64_t k = 0; k < a.columns; k++)
    for (int64_t i = 0; i < a.rows; i++) {
      const real scale = a.at[i * a.row_step + k * a.column_step];
      if (scale == 0) continue;
      add_scaled(gradient->sums + parameter->start + i * b.columns, b.at + k * b.columns, scale, b.columns);
      list_entries(gradient, parameter, i * b.columns, b.columns);
    }
}

/* Inputs get gradients only in calls on consecutive samples. */
static void add_input_gradient(Frame *frame, int64_t number, const real *gradient) {
  const Session *session = frame->session;
  const Field *field = session->model.fields + number;
  const int64_t *starts = session->starts[number], width = field->real_width;
  real *sums = (real *)session->gradients[field->gradient_slot] + starts[session->spans->first] * width;
  add_scaled(sums, gradient, 1, rows_in_group(session, starts) * width);
}

#endif
