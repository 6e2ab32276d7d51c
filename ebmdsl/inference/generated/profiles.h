/* Query profiles (Rognes and Seeberg 2000), for a read such as sub[a[i], b[j]] with a sample in each lane; see frame.h.
 *
 * The table's copy has last the axis that the row i picks a *value* of. Each lane lists, for each value, its entries
 * for all columns j. A row's energies are then a contiguous run for each lane, which transposing makes into vectors.
 * That takes a fraction of the time of a gather for each cell. */

#define STAGED (2 * LANES) /* the columns that are transposed at a time */
#define MOST_PROFILE_ENTRIES (1 << 19) /* of one lane */

typedef struct {
  const real *table;
  i64 values, length; /* `length` counts the columns, and is a multiple of LANES */
  mask *columns;      /* [length]: where each lane's entries for a column start in the table */
  real *entries;      /* [LANES, values rounded up, length]; null where gathering is cheaper */
  mask picked;        /* the current row's values, and their entries */
  const real *runs[LANES];
  vec *square; /* [STAGED]: the row's vectors for the columns from `first` on */
  i64 first;
} Profile;

/* The caller sets the `columns`, and then calls `fill_profile`. */
FUNCTION Profile open_profile(Frame *f, const real *table, i64 values, i64 rows, i64 columns) {
  const i64 length = whole_vectors(columns);
  Profile profile = {.table = table, .values = values, .length = length};
  profile.columns = TAKE_ZEROS(f->scratch, mask, length), profile.square = TAKE(f->scratch, vec, STAGED);
  if (values <= 2 * rows && whole_vectors(values) <= MOST_PROFILE_ENTRIES / length)
    profile.entries = TAKE(f->scratch, real, LANES * whole_vectors(values) * length);
  return profile;
}

FUNCTION void fill_profile(const Profile profile) {
  const i64 values = whole_vectors(profile.values);
  for (int lane = 0; lane < LANES && profile.entries; lane++)
    for (i64 column = 0; column < profile.length; column += LANES) {
      const real *runs[LANES];
      UNROLL for (int n = 0; n < LANES; n++) runs[n] = profile.table + profile.columns[column + n][lane];
      for (i64 first = 0; first < values; first += LANES) {
        vec square[LANES];
        load_transposed(square, runs, first);
        UNROLL for (int n = 0; n < LANES; n++)
          write_run(profile.entries, (lane * values + first + n) * profile.length + column, square[n]);
      }
    }
}

/* Starts a row, in which each lane has this value. */
INLINE void select_row(Profile *profile, mask values) {
  profile->picked = values, profile->first = -STAGED;
  if (!profile->entries) return;
  UNROLL for (int lane = 0; lane < LANES; lane++)
    profile->runs[lane] = profile->entries + (lane * whole_vectors(profile->values) + values[lane]) * profile->length;
}

/* It transposes only a few squares at a time, so that they stay in the fastest cache. */
INLINE vec profile_entry(Profile *profile, i64 column) {
  if (__builtin_expect((u64)(column - profile->first) >= STAGED, 0)) {
    const i64 first = profile->first = column & -STAGED, count = int_minimum(STAGED, profile->length - first);
    if (profile->entries)
      for (i64 n = 0; n < count; n += LANES) load_transposed(profile->square + n, profile->runs, first + n);
    else
      for (i64 n = 0; n < count; n++)
        profile->square[n] = read_each(profile->table, profile->columns[first + n] + profile->picked);
  }
  return profile->square[column - profile->first];
}
