/* One symmetric banded matrix, for C and CUDA: its Cholesky factor L, solves, and the band of its inverse.
 *
 * Entry [j + k, j] is at band[j * width + k], and is 0 where j + k is beyond the last row; see interface.py.
 * The including file defines i64, INLINE, and SHOULD_STOP(work), which says whether to return early. */
#ifndef EBM_BAND_H
#define EBM_BAND_H

/* How many of the entries below the diagonal are within the matrix, which has `rows_left` more rows. */
INLINE i64 band_reach(i64 width, i64 rows_left) { return rows_left < width ? rows_left : width - 1; }

/* Replaces the matrix by L, a column at a time. If it is not finite or not positive definite, leaves the identity and
 * returns 1. An entry that is not finite reaches a later pivot, so only pivots need the test. */
INLINE int band_factorise(double *band, i64 rows, i64 width) {
  for (i64 j = 0; j < rows && !SHOULD_STOP(width * width); j++) {
    double *column = band + j * width, pivot = column[0];
    if (!(pivot > 0 && pivot - pivot == 0)) {
      for (i64 entry = 0; entry < rows * width; entry++) band[entry] = entry % width == 0;
      return 1;
    }
    i64 reach = band_reach(width, rows - 1 - j);
    double reciprocal = 1 / pivot, root = sqrt(pivot);
    for (i64 k = 1; k <= reach; k++) {
      double ratio = column[k] * reciprocal, *later = column + k * width;
      for (i64 i = k; i <= reach; i++) later[i - k] -= ratio * column[i];
    }
    column[0] = root;
    for (i64 k = 1; k <= reach; k++) column[k] *= root * reciprocal;
  }
  return 0;
}

/* Solves L L' x = b, or only L' x = b if `is_half`, for `count` vectors. Entry j of vector c is at
 * order[j] * row_step + c * vector_step in both b and x. The vectors are innermost, since they do not wait on each
 * other. */
INLINE void band_solve(const double *factor, i64 rows, i64 width, const i64 *order, int is_half, i64 row_step,
                       i64 vector_step, i64 count, const double *b, double *x) {
  i64 end = count * vector_step;
  for (i64 j = 0; j < rows && !is_half && !SHOULD_STOP(width * count); j++) {
    i64 here = order[j] * row_step, reach = band_reach(width, j);
    double reciprocal = 1 / factor[j * width];
    for (i64 c = 0; c < end; c += vector_step) {
      double rest = b[here + c];
      for (i64 k = reach; k > 0; k--) rest -= factor[(j - k) * width + k] * x[order[j - k] * row_step + c];
      x[here + c] = rest * reciprocal;
    }
  }
  const double *halfway = is_half ? b : x;
  for (i64 j = rows - 1; j >= 0 && !SHOULD_STOP(width * count); j--) {
    i64 here = order[j] * row_step, reach = band_reach(width, rows - 1 - j);
    double reciprocal = 1 / factor[j * width];
    for (i64 c = 0; c < end; c += vector_step) {
      double rest = halfway[here + c];
      for (i64 k = reach; k > 0; k--) rest -= factor[j * width + k] * x[order[j + k] * row_step + c];
      x[here + c] = rest * reciprocal;
    }
  }
}

/* The band of Z, the inverse of L L', by Takahashi's recurrence. Z L is the inverse of L', which is upper triangular,
 * so each column of Z follows from the later ones. `inverse` starts as zeros. */
INLINE void band_invert(const double *factor, i64 rows, i64 width, double *inverse) {
  for (i64 j = rows - 1; j >= 0 && !SHOULD_STOP(width * width); j--) {
    const double *column = factor + j * width;
    double *z = inverse + j * width, reciprocal = 1 / column[0], diagonal = reciprocal;
    i64 reach = band_reach(width, rows - 1 - j);
    for (i64 i = 1; i <= reach; i++) {
      double sum = 0;
      for (i64 k = 1; k < i; k++) sum += z[k * width + i - k] * column[k];
      for (i64 k = i; k <= reach; k++) sum += z[i * width + k - i] * column[k];
      z[i] = -sum * reciprocal;
      diagonal -= z[i] * column[i];
    }
    z[0] = diagonal * reciprocal;
  }
}

#endif
