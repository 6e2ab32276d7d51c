/* Copying a recurrence's operands into the layout that its lanes read, and their gradients back; see frame.h.
 *
 * With a sample in each lane, the samples' arrays are interleaved, and padded with zeros to the longest along each
 * axis. Otherwise an operand that is read along the lanes gets a copy with that axis last. */

/* The lanes that hold a number which an operand with these flags may not. */
INLINE mask refused(vec x, int flags) {
  return (all_lanes(flags & NO_MINUS_INF) & ~(mask)(x > -INF)) | (all_lanes(flags & NO_PLUS_INF) & ~(mask)(x < INF));
}

static int has_refused(const real *array, i64 count, int flags) {
  mask found = {0};
  for (i64 at = 0; at < count; at += LANES) found |= refused(load_first(array + at, count - at), flags);
  return any_lane(found);
}

/* Sets lane m of square[n] to runs[m][at + n]. */
INLINE void load_transposed(vec *square, const real *const *runs, i64 at) {
  UNROLL for (int n = 0; n < LANES; n++) square[n] = load_unaligned(runs[n] + at);
  transpose_square(square);
}

/* Where each lane's part of an operand starts, and the lengths of its axes from here on. A null start has none. */
typedef struct {
  real *starts[LANES];
  const i64 *lengths[LANES], *longest;
  int rank;
} Parts;

static i64 padded_size(const i64 *lengths, int rank) {
  i64 size = 1;
  for (int axis = 0; axis < rank; axis++) size *= int_maximum(lengths[axis], 1);
  return size;
}

static i64 size_of(const i64 *lengths, int rank) {
  i64 size = 1;
  for (int axis = 0; axis < rank; axis++) size *= lengths[axis];
  return size;
}

/* Copies the parts to `lanes`, or back from there. Returns the lanes in which it met a number that `flags` refuses. */
static mask interleave(vec *lanes, const Parts *parts, int is_back, int flags) {
  mask found = {0};
  int is_one_run = 1;
  for (int lane = 0; lane < LANES; lane++)
    for (int axis = 1; axis < parts->rank && parts->starts[lane]; axis++)
      is_one_run &= parts->lengths[lane][axis] == parts->longest[axis];
  if (!is_one_run) {
    const i64 step = padded_size(parts->longest + 1, parts->rank - 1);
    for (i64 at = 0; at < int_maximum(parts->longest[0], 1); at++) {
      Parts inner = {.longest = parts->longest + 1, .rank = parts->rank - 1};
      for (int lane = 0; lane < LANES; lane++)
        if (parts->starts[lane] && at < parts->lengths[lane][0]) {
          inner.lengths[lane] = parts->lengths[lane] + 1;
          inner.starts[lane] = parts->starts[lane] + at * size_of(inner.lengths[lane], inner.rank);
        }
      found |= interleave(lanes + at * step, &inner, is_back, flags);
    }
    return found;
  }
  const i64 total = padded_size(parts->longest, parts->rank);
  i64 sizes[LANES], shortest = total, at = 0;
  for (int lane = 0; lane < LANES; lane++) {
    sizes[lane] = parts->starts[lane] ? size_of(parts->lengths[lane], parts->rank) : 0;
    shortest = int_minimum(shortest, sizes[lane]);
  }
  for (vec square[LANES]; at + LANES <= shortest; at += LANES) {
    if (is_back) {
      const real *runs[LANES];
      UNROLL for (int n = 0; n < LANES; n++) runs[n] = (const real *)(lanes + at + n);
      load_transposed(square, runs, 0);
      UNROLL for (int n = 0; n < LANES; n++) write_run(parts->starts[n], at, square[n]);
    } else {
      load_transposed(square, (const real *const *)parts->starts, at);
      UNROLL for (int n = 0; n < LANES; n++) lanes[at + n] = square[n], found |= refused(square[n], flags);
    }
  }
  for (vec square[LANES]; at < total; at += LANES) {
    UNROLL for (int n = 0; n < LANES; n++) {
      if (is_back) square[n] = at + n < total ? lanes[at + n] : splat(0);
      else square[n] = at < sizes[n] ? load_first(parts->starts[n] + at, sizes[n] - at) : splat(0);
    }
    transpose_square(square);
    UNROLL for (int n = 0; n < LANES; n++) {
      if (is_back && at < sizes[n]) write_first(parts->starts[n] + at, square[n], sizes[n] - at);
      if (!is_back && at + n < total) lanes[at + n] = square[n], found |= refused(square[n], flags);
    }
  }
  return found;
}

/* An array as [outer, length, inner], of which a copy is [outer, inner, length]. */
typedef struct {
  i64 outer, length, inner;
} Move;

static Move move_of(const i64 *lengths, OperandKind kind) {
  const int axis = kind.last_axis;
  if (axis < 0) return (Move){1, size_of(lengths, kind.rank), 1};
  return (Move){size_of(lengths, axis), lengths[axis], size_of(lengths + axis + 1, kind.rank - axis - 1)};
}

/* Visits each entry's place in the array, and in the copy. */
#define FOR_MOVED(move, given, copied)                                                         \
  for (i64 outer = 0, given = 0; outer < move.outer; outer++)                                  \
    for (i64 along = 0; along < move.length; along++)                                          \
      for (i64 inner = 0, copied = outer * move.inner * move.length + along; inner < move.inner; \
           inner++, given++, copied += move.length)

/* Zeros, with PADDING more on either side. */
static real *padded_zeros(Scratch *scratch, i64 count) { return TAKE_ZEROS(scratch, real, count + 2 * PADDING) + PADDING; }

static const real *moved(Scratch *scratch, const real *array, const i64 *lengths, OperandKind kind) {
  if (kind.last_axis < 0 && size_of(lengths, kind.rank)) return array;
  real *copy = padded_zeros(scratch, padded_size(lengths, kind.rank));
  const Move move = move_of(lengths, kind);
  FOR_MOVED(move, given, copied) memcpy(copy + copied, array + given, sizeof(real));
  return copy;
}
