/* Sums of plain arrays, which need be neither aligned nor padded. */
#ifndef EBM_UNPADDED_H
#define EBM_UNPADDED_H

#include "vector.h"

INLINE void store_unaligned(real *to, vec x) { memcpy(to, &x, sizeof x); }

/* to += scale * from. The last vector overlaps the one before, since masked stores are slow on some processors. */
INLINE void add_scaled(real *restrict to, const real *restrict from, real scale, int64_t count) {
  if (count < LANES) {
    for (int64_t at = 0; at < count; at++) to[at] += scale * from[at];
    return;
  }
  const vec last = load_unaligned(to + count - LANES) + scale * load_unaligned(from + count - LANES);
  for (int64_t at = 0; at < count - LANES; at += LANES)
    store_unaligned(to + at, load_unaligned(to + at) + scale * load_unaligned(from + at));
  store_unaligned(to + count - LANES, last);
}

INLINE int is_all_zero(const real *values, int64_t count) {
  for (int64_t at = 0; at < count; at += LANES)
    if (!all_equal(load_first(values + at, count - at), 0)) return 0;
  return 1;
}

INLINE int is_all_finite(const real *values, int64_t count) {
  mask check = {0};
  for (int64_t at = 0; at < count; at += LANES) check |= (mask)(0 * load_first(values + at, count - at) != 0);
  return all_equal((vec)check, 0);
}

#endif
