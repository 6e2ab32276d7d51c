/* What generated C loops call: operations on vectors, sums in float64, and looking for Ctrl-C.
 *
 * A backward pass may compute a value again and compare it with the stored one, as for a minimum. So an operation must
 * round alike on a vector and on a single number, and this file is built without contraction into fused multiply-adds. */
#ifndef EBM_LOOPS_H
#define EBM_LOOPS_H

#define EBM_MOST_VECTOR_BYTES 32 /* most of the loops are short */
#include "vector.h"
typedef int64_t i64;
typedef uint64_t u64;
#include "elementwise.h"

/* `should_stop` reads thread-local memory, so a function first counts its turns in a register. */
#define TURNS_BETWEEN_POLLS (WORK_BETWEEN_CLOCK_READS / 16)
#define START_POLLING() i64 turns_left __attribute__((unused)) = TURNS_BETWEEN_POLLS
#define POLL(turns)                                                 \
  if (__builtin_expect((turns_left -= (turns)) < 0, 0)) {           \
    if (should_stop(TURNS_BETWEEN_POLLS - turns_left)) return;      \
    turns_left = TURNS_BETWEEN_POLLS;                               \
  }

/* Masks. */

INLINE mask all_lanes(int holds) { return (mask){0} - (holds != 0); }
INLINE vec vec_if(int holds, vec yes, vec no) { return holds ? yes : no; }
INLINE mask mask_if(int holds, mask yes, mask no) { return holds ? yes : no; }
INLINE mask blend_masks(mask where, mask yes, mask no) { return (where & yes) | (~where & no); }

/* `last - first`, clamped to a range that is wider than a turn of any loop, and that a lane's integer holds. */
INLINE i64 lane_gap(i64 first, i64 last) {
  i64 gap;
  if (__builtin_sub_overflow(last, first, &gap)) gap = last > first ? LARGEST_INTEGER : -1;
  return int_maximum(-1, int_minimum(gap, 1024));
}

INLINE mask lanes_below(i64 count) { return lane_numbers() < (lane_bits)count; }
INLINE mask lane_at(i64 lane) { return lane_numbers() == (lane_bits)lane; }

/* The first `count` lanes of x, for any `count`, and `other` in the rest. */
INLINE vec first_or(vec x, i64 count, real other) {
  return count >= LANES ? x : blend(lanes_below(count), x, splat(other));
}

/* Memory. */

INLINE real lane_of(const vec *vectors, i64 lane) { return vectors[lane / LANES][lane % LANES]; }

static __attribute__((noinline, cold, unused)) vec load_across_start(const real *row, i64 first, i64 length) {
  vec x = splat(0);
  for (int lane = 0; lane < LANES; lane++) x[lane] = is_within(first + lane, length) ? row[first + lane] : 0;
  return x;
}

/* The entries of a row from `first` on, with 0 for any that lie outside it. */
INLINE vec load_within(const real *row, i64 first, i64 length) {
  if (__builtin_expect((first >= 0) & (first <= length - LANES), 1)) return load_unaligned(row + first);
  return is_within(first, length) ? load_first(row + first, length - first) : load_across_start(row, first, length);
}

/* The same from `first` down. */
#define REVERSED_LANE(n, unused) (LANES - 1 - n)
INLINE vec load_backwards(const real *row, i64 first, i64 length) {
  vec x = load_within(row, first - (LANES - 1), length);
  return SHUFFLE(x, x, REVERSED_LANE, 0);
}

/* Writes the first `count` lanes. Unlike a masked store, this is quick on every processor. */
INLINE void write_first(real *to, vec x, i64 count) {
  if (count >= LANES) {
    memcpy(to, &x, sizeof x);
  } else if (count > 0) {
    real lanes[LANES], *from = lanes;
    memcpy(lanes, &x, sizeof x);
    UNROLL for (int piece = LANES / 2; piece; piece /= 2)
      if (count & piece) memcpy(to, from, piece * sizeof(real)), to += piece, from += piece;
  }
}

INLINE void add_to_first(real *to, vec x, i64 count) { write_first(to, load_first(to, count) + x, count); }

/* Long sums, with a float64 for each lane. */

#if EBM_DOUBLE
typedef vec vec_total;
INLINE vec_total zero_total(void) { return splat(0); }
INLINE vec_total add_to_total(vec_total total, vec x) { return total + x; }
INLINE vec rounded_total(vec_total total) { return total; }
INLINE double total_of_lanes(vec_total total) { return sum_lanes(total); }
#else
typedef double half_total __attribute__((vector_size(VECTOR_BYTES)));
typedef struct {
  half_total low, high;
} vec_total;
INLINE vec_total zero_total(void) { return (vec_total){{0}, {0}}; }

INLINE vec_total add_to_total(vec_total total, vec x) {
  typedef double whole_total __attribute__((vector_size(2 * VECTOR_BYTES)));
  union {
    whole_total whole;
    vec_total halves;
  } wide = {__builtin_convertvector(x, whole_total)};
  return (vec_total){total.low + wide.halves.low, total.high + wide.halves.high};
}

INLINE vec rounded_total(vec_total total) {
  vec x = splat(0);
  UNROLL for (int lane = 0; lane < LANES / 2; lane++) x[lane] = total.low[lane], x[LANES / 2 + lane] = total.high[lane];
  return x;
}

INLINE double total_of_lanes(vec_total total) {
  double sum = 0;
  UNROLL for (int lane = 0; lane < LANES / 2; lane++) sum += total.low[lane] + total.high[lane];
  return sum;
}
#endif

/* Arithmetic; elementwise.h has the same for single numbers. */

INLINE vec vec_abs(vec x) { return (vec)((mask)x & ~(mask)splat((real)-0.0)); }
INLINE vec vec_sign(vec x) { return blend((mask)(x > 0), splat(1), blend((mask)(x < 0), splat(-1), x)); }
INLINE vec vec_minimum(vec a, vec b) { return blend((mask)(a != a), a, vec_min(a, b)); }
INLINE vec vec_maximum(vec a, vec b) { return blend((mask)(a > b) | (mask)(a != a), a, b); }
INLINE vec vec_relu(vec x) { return (vec)((mask)x & ~(mask)(x < 0)); }
INLINE vec vec_times(vec a, vec b) { return (vec)((mask)(a * b) & (mask)(a != 0) & (mask)(b != 0)); }

INLINE real minimum_of_lanes(vec x) { return equal_lanes(x, x) == (1u << LANES) - 1 ? min_lanes(x) : INF - INF; }

/* Clang has dropped some of x86's builtins, and finds their instructions in a loop over the lanes. */
#if VECTOR_BYTES == 32 && !defined(__clang__)
#define HAS_AVX_BUILTINS 1
#else
#define HAS_AVX_BUILTINS 0
#endif

INLINE vec vec_sqrt(vec x) {
#if HAS_AVX_BUILTINS
  return X86(sqrt, 256)(x);
#else
  UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = real_sqrt(x[lane]);
  return x;
#endif
}

INLINE vec vec_floor(vec x) {
#if HAS_AVX_BUILTINS
  return X86(round, 256)(x, 9); /* down, with no exception */
#else
  UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = real_floor(x[lane]);
  return x;
#endif
}

#include "transcendental.h"

#endif
