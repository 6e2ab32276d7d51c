/* Banded matrices on a GPU, with a thread for each matrix or vector; kernels/interface.py documents the arguments. */
#include "../../../backends/cuda/common.cuh"

#define SHOULD_STOP(work) false
#include "../kernels/band.h"

KERNEL factorise_bands(i64 matrices, i64 width, const i64 *starts, double *band, bool *has_failed) {
  FOR_EACH(m, matrices) has_failed[m] = band_factorise(band + starts[m] * width, starts[m + 1] - starts[m], width);
}

KERNEL solve_bands(i64 systems, i64 width, i64 columns, i64 is_half, const i64 *starts, const double *factor,
                   const i64 *matrices, const i64 *firsts, const i64 *order, const double *vectors, double *solved) {
  FOR_EACH(item, systems * columns) {
    i64 s = item / columns, start = starts[matrices[s]], first = firsts[s] * columns + item % columns;
    band_solve(factor + start * width, starts[matrices[s] + 1] - start, width, order + start, is_half, columns, 1, 1,
               vectors + first, solved + first);
  }
}

KERNEL invert_bands(i64 matrices, i64 width, const i64 *starts, const double *factor, double *inverse) {
  FOR_EACH(m, matrices) {
    band_invert(factor + starts[m] * width, starts[m + 1] - starts[m], width, inverse + starts[m] * width);
  }
}
