/* The C entry points for banded matrices, which interface.py documents. Each loops over band.h. */
#include <math.h>
#include <stdint.h>

typedef int64_t i64;
#define INLINE static inline
#define SHOULD_STOP should_stop
#include "band.h"

/* Solved side by side, so many systems keep the processor busy while each waits on its previous row. */
#define SYSTEMS_AT_ONCE 4

void ebm_band_factorise(int64_t matrices, int64_t width, const int64_t *starts, double *band, uint8_t *has_failed) {
  for (i64 m = 0; m < matrices; m++)
    has_failed[m] = band_factorise(band + starts[m] * width, starts[m + 1] - starts[m], width);
}

void ebm_band_solve(int64_t systems, int64_t width, int64_t columns, int64_t is_half, const int64_t *starts,
                    const double *factor, const int64_t *matrices, const int64_t *firsts, const int64_t *order,
                    const double *vectors, double *solved) {
  for (i64 s = 0, run; s < systems; s += run) {
    i64 start = starts[matrices[s]], rows = starts[matrices[s] + 1] - start, first = firsts[s] * columns;
    /* Single vectors go together if they share the matrix and are evenly spaced. */
    i64 spacing = s + 1 < systems ? firsts[s + 1] - firsts[s] : 0;
    for (run = 1; columns == 1 && spacing > 0 && run < SYSTEMS_AT_ONCE && s + run < systems; run++)
      if (matrices[s + run] != matrices[s] || firsts[s + run] != firsts[s] + run * spacing) break;
    band_solve(factor + start * width, rows, width, order + start, is_half, columns, run > 1 ? spacing : 1,
               run * columns, vectors + first, solved + first);
  }
}

void ebm_band_invert(int64_t matrices, int64_t width, const int64_t *starts, const double *factor, double *inverse) {
  for (i64 m = 0; m < matrices; m++)
    band_invert(factor + starts[m] * width, starts[m + 1] - starts[m], width, inverse + starts[m] * width);
}
