/* The C entry points for banded matrices, which interface.py documents. Each loops over band.h. */
#include <math.h>
#include <stdint.h>

typedef int64_t i64;
#define INLINE static inline
#define SHOULD_STOP should_stop
#include "band.h"

void ebm_band_factorise(int64_t matrices, int64_t width, const int64_t *starts, double *band, uint8_t *has_failed) {
  for (i64 m = 0; m < matrices; m++)
    has_failed[m] = band_factorise(band + starts[m] * width, starts[m + 1] - starts[m], width);
}

void ebm_band_solve(int64_t systems, int64_t width, int64_t columns, int64_t is_half, const int64_t *starts,
                    const double *factor, const int64_t *matrices, const int64_t *firsts, const int64_t *order,
                    const double *vectors, double *solved) {
  for (i64 s = 0; s < systems; s++) {
    i64 start = starts[matrices[s]], rows = starts[matrices[s] + 1] - start, first = firsts[s] * columns;
    band_solve(factor + start * width, rows, width, order + start, is_half, columns, 1, columns, vectors + first,
               solved + first);
  }
}

void ebm_band_invert(int64_t matrices, int64_t width, const int64_t *starts, const double *factor, double *inverse) {
  for (i64 m = 0; m < matrices; m++)
    band_invert(factor + starts[m] * width, starts[m + 1] - starts[m], width, inverse + starts[m] * width);
}
