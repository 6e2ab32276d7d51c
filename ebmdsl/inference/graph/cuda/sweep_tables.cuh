/* The description of a factor's table, which `describe_tables` in sweep_setup.cu makes from its values. Its form
 * selects the algorithm for its messages. The table is row-major, with `size` entries from energies[at] on. */
#ifndef EBM_SWEEP_TABLES_CUH
#define EBM_SWEEP_TABLES_CUH

#include "../../../backends/cuda/common.cuh"

/* The forms of a table. PARITY depends only on the parity of its binary labels. The last three are for pairs of labels
 * a and b. BANDED and LINEAR rise with |a - b| alone, and are constant from `band` on. Potts is a band of 1. */
enum { DENSE, PARITY, SYMMETRIC, BANDED, LINEAR };

struct alignas(16) Table {
  i64 at, size;
  double range, worst; /* the range and the maximum of its finite entries */
  i32 form, band, has_inf;
  i32 columns; /* the values of its last variable */
};
static_assert(sizeof(Table) == 48, "TABLE_WORDS in sweep_source.py");

template <class T> INLINE T min_of(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T max_of(T a, T b) { return a > b ? a : b; }

#endif
