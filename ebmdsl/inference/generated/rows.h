/* Sums along the rows of the samples' own arrays, as over the labels c of score[i, j, c]; see frame.h.
 *
 * With a sample in each lane, such an operand has the flag BY_ROWS and is not interleaved in advance. A cell transposes
 * just the rows that it reads, into a buffer that stays in the fastest cache, and so half of a chart's scores are never
 * touched. `at` has each lane's offset in its own sample's part, or -1 where the sample has no such row. */

#define UNROLL_ROW _Pragma("GCC unroll 4")

/* An exp is one long chain of dependent operations, so a few go side by side. */
#define SIDE_BY_SIDE 4
#define EACH_OF_THEM UNROLL for (int k = 0; k < SIDE_BY_SIDE; k++)

/* Zeros for one row. It also lengthens the frame's stand-ins for the rows that a sample lacks. */
FUNCTION vec *row_buffer(Frame *f, i64 count) {
  count = whole_vectors(int_maximum(count, 0));
  if (count > f->longest_row) {
    f->zeros = TAKE_ZEROS(f->scratch, real, f->longest_row = count);
    f->discarded = TAKE_ZEROS(f->scratch, real, count);
  }
  return TAKE_ZEROS(f->scratch, vec, count);
}

/* One lane's row, in place. Like `load_row`, it is null for an operand that the query leaves out. */
INLINE const real *own_row(const Frame *f, int operand, i64 at, int lane) {
  if (!f->operands[operand]) return NULL;
  return at < 0 ? f->zeros : f->operands[operand] + f->own_firsts[operand][lane] + at;
}

FUNCTION __attribute__((noinline)) const real *transposed_row(Frame *f, int operand, int flags, mask at, i64 count,
                                                              vec *buffer) {
  const real *runs[LANES];
  mask found = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) runs[lane] = own_row(f, operand, at[lane], lane);
  for (i64 next = 0; next < count; next += LANES) {
    const i64 first = int_maximum(int_minimum(next, count - LANES), 0); /* the last square may overlap */
    vec square[LANES];
    if (count >= LANES) {
      load_transposed(square, runs, first);
    } else {
      UNROLL for (int lane = 0; lane < LANES; lane++) square[lane] = load_first(runs[lane], count);
      transpose_square(square);
    }
    UNROLL for (int n = 0; n < LANES; n++) buffer[first + n] = square[n], found |= refused(square[n], flags);
  }
  f->faults |= found;
  return (const real *)buffer;
}

/* The rows of all lanes, interleaved in `buffer`. A number that `flags` refuses is a fault. */
INLINE const real *load_row(Frame *f, int operand, int flags, mask at, i64 count, vec *buffer) {
  return f->operands[operand] ? transposed_row(f, operand, flags, at, count, buffer) : NULL;
}

/* Adds interleaved rows to the operand's gradient. */
FUNCTION __attribute__((noinline)) void add_row(Frame *f, int operand, mask at, i64 count, const vec *buffer) {
  real *rows[LANES];
  UNROLL for (int lane = 0; lane < LANES; lane++)
    rows[lane] = at[lane] < 0 || lane >= f->samples ? f->discarded : f->gradients[operand] + f->own_firsts[operand][lane] + at[lane];
  UNROLL for (i64 first = 0; first < count; first += LANES) {
    const real *runs[LANES];
    vec square[LANES];
    UNROLL for (int n = 0; n < LANES; n++) runs[n] = (const real *)(buffer + first + n);
    load_transposed(square, runs, 0);
    UNROLL for (int lane = 0; lane < LANES; lane++) add_to_first(rows[lane] + first, square[lane], count - first);
  }
}

/* The weights of a row of energies. They share the exponent of the least, so that their `total` is a plain sum.
 * Where mistakes are counted, a far greater energy may be the one that matters, so each has its own and there is no
 * total. */
#define ROWS_HAVE_TOTALS (!EBM_COUNTS && !EBM_WRONG)

/* The inside pass leaves these for the outside pass, so that no exp is computed twice. */
typedef struct {
  vec cost, sum; /* the shared exponent, or for min-sum the least energy; and the sum of the mantissas */
  vec entries[]; /* the energies; but for a sum with a total, the mantissas */
} RowWeights;

INLINE i64 vectors_of_weights(i64 count) { return 2 + (int_maximum(count, 0) + SIDE_BY_SIDE - 1) / SIDE_BY_SIDE * SIDE_BY_SIDE; }

/* Those of one of the recurrence's sums along rows, at an entry of its item. Without an outside pass, all share one. */
INLINE RowWeights *row_weights(const Frame *f, int sum, i64 entry, i64 count) {
  return (RowWeights *)(f->row_weights + f->first_weights[sum] + (f->keeps_rows ? entry : 0) * vectors_of_weights(count));
}

/* Replaces each energy by its mantissa, and sets the rest. */
FUNCTION __attribute__((noinline)) void exponentiate(RowWeights *row, i64 count, vec least, real beta) {
  const real rate = beta * (real)(1 / LN2);
  vec *energies = row->entries, sum = splat(0), rest;
  row->cost = whole_halvings(least * beta, &rest);
  const vec start = rest * (real)(-1 / LN2);
  for (i64 n = count; n % SIDE_BY_SIDE; n++) energies[n] = splat(INF);
  for (vec *x = energies; x < energies + count; x += SIDE_BY_SIDE) {
    vec rests[SIDE_BY_SIDE], powers[SIDE_BY_SIDE], series[SIDE_BY_SIDE];
    EACH_OF_THEM rests[k] = vec_min(multiply_add(x[k] - least, splat(rate), start), splat(EXPONENT_BIAS));
    EACH_OF_THEM powers[k] = (ROUNDER + EXPONENT_BIAS) - rests[k];
    EACH_OF_THEM rests[k] = (((ROUNDER + EXPONENT_BIAS) - powers[k]) - rests[k]) * (real)LN2;
    EACH_OF_THEM series[k] = splat(inverse_factorials[EXP_DEGREE]);
    UNROLL_TILE for (int n = EXP_DEGREE - 1; n >= 0; n--)
      EACH_OF_THEM series[k] = multiply_add(series[k], rests[k], splat(inverse_factorials[n]));
    EACH_OF_THEM x[k] = series[k] * from_bits(as_bits(powers[k]) << MANTISSA_BITS);
    sum += (x[0] + x[1]) + (x[2] + x[3]);
  }
  row->sum = sum;
}

/* Once the entries hold the energies. */
INLINE void weigh_row(RowWeights *row, i64 count, vec least, real beta) {
  if (ROWS_HAVE_TOTALS && EBM_SUMS) exponentiate(row, count, least, beta);
  else row->cost = least;
}

INLINE value total_of(const RowWeights *row) {
#if ROWS_HAVE_TOTALS
  return (value){row->cost IF_SUMS(, row->sum)};
#else
  return (void)row, zero_value();
#endif
}

INLINE value weight_in(const RowWeights *row, i64 n, real beta) {
#if ROWS_HAVE_TOTALS && EBM_SUMS
  return (void)beta, (value){row->cost, row->entries[n]};
#else
  return weight_of(row->entries[n], beta);
#endif
}
