/* Matrix products for generated code, and adding to the parameters' gradient. */
#ifndef EBM_DENSE_PRODUCTS_H
#define EBM_DENSE_PRODUCTS_H

#include "../../backends/matrix_product.h"
#include "groups.h"

INLINE Matrix matrix_of(const Operand *x) { return (Matrix){x->rows, x->columns, x->row_step, x->column_step, x->at}; }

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
