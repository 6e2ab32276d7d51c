/* What a generated recurrence in C calls: its frame, and the ways to read and add to arrays.
 *
 * The generated text defines NUMBERS, OPERANDS, LENGTHS, ITEMS, ROW_SUMS, WINDOW_ROWS, HAS_STRIPES, RECORD and
 * HAS_SAMPLE_LANES before it includes this file, and driver.h follows it.
 * compiler/recurrences/layout.py says what the lanes hold. */
#include "../../backends/loops.h"
#include "../../backends/random.h"
#include "../../backends/scratch.h"

typedef int32_t i32;
#define FUNCTION static __attribute__((unused))
#define CONSTANT static const
#define FOR_LANES(index, first, stop) for (i64 index = first; index < stop; index += LANES)
#define UNROLL_VECTORS _Pragma("GCC unroll 2")
#define PADDING 16 /* entries that a masked run may read before or after an array; mirrors layout.py */
#define ENTRY (HAS_SAMPLE_LANES ? LANES : 1) /* the numbers in one plane of an entry */

INLINE mask as_bits(vec x) { return (mask)x; }
INLINE vec from_bits(mask x) { return (vec)x; }
INLINE vec or_zero(mask holds, vec x) { return (vec)(holds & (mask)x); }
INLINE real in_lane(vec x, int lane) { return x[lane]; }
INLINE mask splat_integer(i64 x) { return (mask){0} + (lane_bits)x; }
INLINE mask lanes_within(mask x, mask stop) { return (mask)(x >= 0) & (mask)(x < stop); }
INLINE mask own_lanes(mask offsets) { return offsets * LANES + lane_numbers(); }
INLINE vec to_reals(mask x) { return __builtin_convertvector(x, vec); }
INLINE i64 whole_vectors(i64 count) { return (count + LANES - 1) / LANES * LANES; }
INLINE int has_any(vec x) { return !all_equal(x, 0); }

INLINE int any_lane(mask holds) {
#if HAS_AVX_BUILTINS
  return X86(movmsk, 256)((vec)holds) != 0;
#else
  return has_any(or_zero(holds, splat(1)));
#endif
}

INLINE vec or_inf(mask holds, vec x) {
#if HAS_AVX_BUILTINS
  return X86(blendv, 256)(splat(INF), x, (vec)holds);
#else
  return blend(holds, x, splat(INF));
#endif
}

static const real inverse_factorials[] = {
    1.0,        1.0,         1.0 / 2,      1.0 / 6,       1.0 / 24,       1.0 / 120,       1.0 / 720,
    1.0 / 5040, 1.0 / 40320, 1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800};

/* exp(x) for |x| up to ln 2 / 2. */
INLINE vec exp_near_zero(vec x) {
  vec series = splat(inverse_factorials[EXP_DEGREE]);
  _Pragma("GCC unroll 13") for (int n = EXP_DEGREE - 1; n >= 0; n--)
    series = multiply_add(series, x, splat(inverse_factorials[n]));
  return series;
}

#include "semirings.h"
#include "trace.h"
#include "wrong.h"

enum { IS_SHARED = 1, NO_MINUS_INF = 2, NO_PLUS_INF = 4, HAS_WEIGHTS = 8, HAS_LANE_SUMS = 16, BY_ROWS = 32 };

typedef struct {
  int rank, last_axis; /* the axis that the frame's copy has last; -1 if it is read in place, or interleaved */
  int flags;
} OperandKind;

/* One sample, or one in each lane. An operand of integers has `lane_bits` in place of reals. A pointer is null for an
 * operand that the query leaves out, and for a gradient that is not wanted. */
typedef struct {
  i64 numbers[NUMBERS + 1]; /* the largest of any lane */
  mask lane_numbers[NUMBERS + 1];
  const real *operands[OPERANDS], *weights[OPERANDS];
  i64 weight_planes[OPERANDS];
  real *gradients[OPERANDS];
  double *totals[OPERANDS]; /* the gradient of a shared operand, over all samples */
  real *states, *marginals, beta;
  i64 firsts[ITEMS], plane; /* where each item starts, and the entries of all together */
  i64 rows, row_mask;       /* how many rows are stored, and the bits of a row's number that say where */
  i64 first_row, reach[RECORD], wanted[RECORD]; /* see stripes.h */
  value *ends, total;       /* the sum of each row's ends, and of all */
  vec sample_weights;
  mask faults;
  Scratch *scratch; /* lasts for the group */

  /* For rows.h: how many lanes have a sample, where each one's part of an operand starts, and two spare rows. */
  i64 samples, own_firsts[OPERANDS][LANES], longest_row;
  real *zeros, *discarded;
  vec *row_weights; /* with each sum's from its entry of `first_weights` on */
  i64 first_weights[ROW_SUMS + 1], keeps_rows;
} Frame;

INLINE real *states_of(Frame *f, int item) { return f->states + f->firsts[item] * (HAS_SAMPLE_LANES ? LANES * PLANES : 1); }
INLINE real *marginals_of(Frame *f, int item) { return f->marginals + f->firsts[item] * ENTRY; }
INLINE real *loose_of(Frame *f, real *marginals) { return marginals + f->plane * ENTRY; } /* see wrong.h */
INLINE void note_faults(Frame *f, vec energy, mask is_read) { f->faults |= is_read & ~(mask)(energy > -INF); }

/* Reading. */

INLINE real real_at(const real *array, i64 at) { return array[at]; }

INLINE i64 integer_at(const real *array, i64 at) {
  lane_bits x;
  return memcpy(&x, array + at, sizeof x), x;
}

INLINE vec reversed(vec x) { return SHUFFLE(x, x, REVERSED_LANE, 0); }
INLINE vec read_one(const real *array, i64 at) { return splat(array[at]); }
INLINE vec read_lone(const real *array, i64 at) { return or_zero(lane_at(0), read_one(array, at)); }
INLINE vec read_run(const real *array, i64 at) { return load_unaligned(array + at); }
INLINE vec read_back(const real *array, i64 at) { return reversed(read_run(array, at - (LANES - 1))); }
INLINE vec read_lanes(const real *array, i64 at) { return read_run(array, at * LANES); }

INLINE vec read_each(const real *array, mask at) {
  mask bits = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) bits[lane] = integer_at(array, at[lane]);
  return (vec)bits;
}

/* The fields of a stored value lie `plane` numbers apart; but side by side where the lanes are samples. */
#define DEFINE_VALUES(way, Offset)                                     \
  INLINE value values_##way(const real *array, i64 plane, Offset at) { \
    value x;                                                           \
    vec (*const read)(const real *, Offset) = read_##way;              \
    EACH_PLANE(READ_PLANE)                                             \
    return x;                                                          \
  }
#define READ_PLANE(field, n) x.field = read(array + (n) * plane, at)
DEFINE_VALUES(one, i64)
DEFINE_VALUES(lone, i64)
DEFINE_VALUES(run, i64)
DEFINE_VALUES(back, i64)
DEFINE_VALUES(each, mask)
INLINE value values_lanes(const real *array, i64 plane, i64 at) { return (void)plane, ((const value *)array)[at]; }

/* Writing. Its type tells the compiler that such a store changes no pointer or length. */

typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
INLINE void write_run(real *array, i64 at, vec x) { *(unaligned_vec *)(array + at) = x; }

#define WRITE_PLANE(field, n) write_run(array + (n) * plane, at, x.field)
INLINE value store_run(real *array, i64 plane, i64 at, value x) {
  x = normalised(x);
  EACH_PLANE(WRITE_PLANE)
  return x;
}

#define WRITE_FIRST_LANE(field, n) array[(n) * plane + at] = x.field[0]
INLINE value store_lone(real *array, i64 plane, i64 at, value x) {
  x = normalised(x);
  EACH_PLANE(WRITE_FIRST_LANE)
  return x;
}

INLINE value store_lanes(real *array, i64 plane, i64 at, value x) {
  return (void)plane, store_run(array, LANES, at * LANES * PLANES, x);
}

INLINE void add_one(real *array, i64 at, vec x) { array[at] += sum_lanes(x); }
INLINE void add_lone(real *array, i64 at, vec x) { array[at] += x[0]; }
INLINE void add_run(real *array, i64 at, vec x) { write_run(array, at, read_run(array, at) + x); }
INLINE void add_back(real *array, i64 at, vec x) { add_run(array, at - (LANES - 1), reversed(x)); }
INLINE void add_lanes(real *array, i64 at, vec x) { add_run(array, at * LANES, x); }
INLINE void add_each(real *array, mask at, vec x) { UNROLL for (int lane = 0; lane < LANES; lane++) array[at[lane]] += x[lane]; }

INLINE void total_one(double *array, i64 at, vec x) { array[at] += sum_lanes(x); }

INLINE void total_each(double *array, mask at, vec x) {
  if (has_any(x)) UNROLL for (int lane = 0; lane < LANES; lane++) array[at[lane]] += x[lane];
}

/* The ends. Where the lanes are one sample's, every lane has the sum over all of them. */

INLINE value ends_of(const Frame *f, i64 row) { return f->ends[row]; }

#define SWAP_PLANE(field, n) other.field = SHUFFLE(x.field, x.field, PARTNER_LANE, SIZE)
#define ADD_PARTNERS(size)              \
  if (LANES > size) {                   \
    enum { SIZE = size };               \
    value other;                        \
    EACH_PLANE(SWAP_PLANE)              \
    x = plus(x, other);                 \
  }

INLINE value sum_of_lanes(value x) {
  ADD_PARTNERS(4) ADD_PARTNERS(2) ADD_PARTNERS(1)
  return x;
}

INLINE void keep_ends(Frame *f, i64 row, value x) {
  f->ends[row] = normalised(!HAS_SAMPLE_LANES && any_lane(is_nonzero(x)) ? sum_of_lanes(x) : x);
}

/* `take`, where all lanes are terms of one sum. */
INLINE vec take_once(Flow *flow, value term) {
  vec share = take(flow, term);
  if (EBM_SUMS || !has_any(share)) return share;
  const mask taker = lane_at(__builtin_ctz(~equal_lanes(share, splat(0))));
  return stop_flow(flow, taker), or_zero(taker, share);
}

#include "packing.h"
#include "profiles.h"
#include "rows.h"
#include "stripes.h"
