/* What the sweeping kernels know of a table, once `describe_tables` has looked at its values. */
#ifndef EBM_SWEEP_TABLES_CUH
#define EBM_SWEEP_TABLES_CUH

#include "../../../backends/cuda/common.cuh"

/* The last two rise with |a - b| alone, and are constant from `band` on. Potts is a band of 1. */
enum { DENSE, PARITY, SYMMETRIC, BANDED, LINEAR };

struct alignas(16) Table {
  i64 at, size;
  double range, worst; /* of its finite entries */
  i32 form, band, has_inf;
  i32 columns; /* the values of its last variable */
};
static_assert(sizeof(Table) == 48, "TABLE_WORDS in sweep_source.py");

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }

#endif
