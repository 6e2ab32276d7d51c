/* The least energies of several bands "abreast", one sample in each SIMD lane, for when no path or gradient is wanted.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. Running states exist at every
 * step, and closing states only at the last. An arc's `back` is how many steps earlier its source lies.
 *
 * A band (bands.h) is an automaton whose arcs lie on a few diagonals, each of which goes back a fixed number of steps
 * and of states. The link is the diagonal from the state just before, at the same step. A strip holds the energies of
 * one diagonal, of the arcs from the start, or of the states.
 *
 * Here a vector holds one state, so the link costs one addition, where a single band needs a scan across lanes. The
 * bands may differ in size, but must have the same diagonals, and only their states' energies may vary by step. */
#ifndef EBM_LATTICE_BANDS_ABREAST_H
#define EBM_LATTICE_BANDS_ABREAST_H

#include "bands.h"

/* The steps' rows of forward values are kept in a ring, so no arc may go back this many steps. */
#define RING 4
#define STEPS_BETWEEN_BASES 8 /* how often `rebase` runs */

typedef struct {
  Sample sample;
  int64_t number, width; /* the sample's index in the batch, and the entries of `table` for each step */
  const real *table; /* the states' energies that vary by step, from that of state 1 at step 0 */
  double base; /* what has been subtracted from the lane's values */
} Lane;

/* A group of `count` samples that run together. */
typedef struct {
  int count, diagonals;
  int32_t backs[MOST_DIAGONALS], offsets[MOST_DIAGONALS];
  int64_t length, margin, steps; /* a row has `length` states, after a margin that the diagonals may reach into */
  Lane lanes[LANES];
  vec *energies; /* a row for each strip, with the states' own steady energies added in */
  Buffer strips, rows; /* the storage of `energies`, and of the ring */
} Abreast;

static int suits_abreast(const Sample *s, const Band *band) {
  if (!band || band->needs_row || band->own_read < 0) return 0;
  for (int n = 0; n < band->diagonals; n++)
    if (band->strips[FIRST_DIAGONAL + n].back >= RING) return 0;
  for (int64_t arc = s->arc_starts[s->running]; arc < s->arc_starts[s->states]; arc++)
    if (s->all->backs[arc]) return 0;
  return 1;
}

/* The first to join sets the shape. A later one that is far smaller would waste its lane. */
static int may_join(const Abreast *group, const Sample *s, const Band *band) {
  if (!group->count) return 1;
  int fits = group->count < LANES && band->diagonals == group->diagonals && band->vectors * LANES <= group->length;
  for (int n = 0; fits && n < band->diagonals; n++) {
    const Strip *strip = band->strips + FIRST_DIAGONAL + n;
    fits = strip->back == group->backs[n] && strip->offset == group->offsets[n];
  }
  return fits && s->steps <= group->steps && 4 * s->steps * band->vectors * LANES >= group->steps * group->length;
}

/* Puts a sample in the next lane. */
static void join(Abreast *group, const Sample *s, int64_t number, const Band *band, Arena *arena) {
  int strips = FIRST_DIAGONAL + band->diagonals, lane = group->count++;
  if (!lane) {
    group->diagonals = band->diagonals, group->length = band->vectors * LANES, group->steps = s->steps;
    group->margin = 0;
    for (int n = 0; n < band->diagonals; n++) {
      const Strip *strip = band->strips + FIRST_DIAGONAL + n;
      group->backs[n] = strip->back, group->offsets[n] = strip->offset;
      if (strip->offset > group->margin) group->margin = strip->offset;
    }
    group->energies = RESERVE(arena, &group->strips, vec, strips * group->length);
    for (int64_t n = 0; n < strips * group->length; n++) group->energies[n] = splat(INF);
  }
  const real *table = s->all->energies + index_of(s, band->own_read, 0);
  group->lanes[lane] = (Lane){*s, number, s->widths[TABLE_OF(band->own_read)], table, 0};
  for (int strip = ENTRY; strip < strips; strip++)
    for (int64_t v = 0; v < band->vectors && (strip != LINK || band->has_link); v++) {
      vec sums = band->strips[strip].energies[v] + band->strips[OWN].energies[v];
      real *to = (real *)(group->energies + strip * group->length + v * LANES) + lane;
      UNROLL_TILE for (int n = 0; n < LANES; n++) to[n * LANES] = sums[n];
    }
}

/* Transposes the lanes' table rows for a step into `out`, a vector for each state. A short lane reads on into its later
 * rows, but not past the last; those entries meet only infinite energies. */
INLINE void load_tables(const Abreast *group, int64_t step, vec *out) {
  const real *rows[LANES];
  int64_t left[LANES], least = group->length;
  for (int n = 0; n < LANES; n++) {
    const Lane *lane = group->lanes + (n < group->count ? n : 0);
    int64_t at = step < lane->sample.steps ? step : 0;
    rows[n] = lane->table + at * lane->width;
    left[n] = (lane->sample.steps - 1 - at) * lane->width + lane->sample.running - 1;
    if (left[n] < least) least = left[n];
  }
  for (int64_t first = 0; first < group->length; first += LANES) {
    vec square[LANES];
    if (first + LANES <= least) {
      UNROLL_TILE for (int n = 0; n < LANES; n++) square[n] = load_unaligned(rows[n] + first);
    } else {
      for (int n = 0; n < LANES; n++)
        square[n] = first < left[n] ? load_first(rows[n] + first, left[n] - first) : splat(0);
    }
    transpose_square(square);
    UNROLL_TILE for (int n = 0; n < LANES; n++) out[first + n] = square[n];
  }
}

/* At step 0, the arcs from the start take the place of a diagonal that has no sources yet, and read the zeros. */
INLINE void step_abreast(const Abreast *group, int64_t step, int diagonals, vec *ring, const vec *zeros,
                         const vec *table) {
  int64_t length = group->length, stride = group->margin + length;
  const vec *sources[MOST_DIAGONALS], *energies[MOST_DIAGONALS], *links = group->energies + LINK * length;
  int has_entered = step > 0;
  UNROLL for (int n = 0; n < diagonals; n++) {
    sources[n] = ring + (step + RING - group->backs[n]) % RING * stride + group->margin - group->offsets[n];
    energies[n] = group->energies + (FIRST_DIAGONAL + n) * length;
    if (!has_entered && group->backs[n])
      sources[n] = zeros, energies[n] = group->energies + ENTRY * length, has_entered = 1;
  }
  vec *row = ring + step % RING * stride + group->margin, value = splat(INF);
  for (int64_t state = 0; state < length; state++) {
    vec least = splat(INF);
    UNROLL for (int n = 0; n < diagonals; n++) {
      vec way = sources[n][state] + energies[n][state];
      least = n ? vec_min(least, way) : way;
    }
    row[state] = value = vec_min(least + table[state], value + (links[state] + table[state]));
  }
}

/* Moves each lane's least value into its base, so that a long sample loses no digits. */
static void rebase(Abreast *group, vec *ring, const vec *row) {
  vec least = splat(INF);
  for (int64_t state = 0; state < group->length; state++) least = vec_min(least, row[state]);
  least = blend(least < INF, least, splat(0));
  for (int64_t n = 0; n < RING * (group->margin + group->length); n++) ring[n] -= least;
  for (int n = 0; n < group->count; n++) group->lanes[n].base += least[n];
}

/* Lane n's minimum, from its last `row`. The closing states go cell by cell, on a sample with only that step set. */
static double closed_value(const Lane *lane, int n, const vec *row, Buffer *values, Arena *arena, Buffer *ways) {
  Sample s = lane->sample;
  int64_t last = s.steps - 1;
  s.values = RESERVE(arena, values, real, s.steps * s.width + (s.steps + 1) * (int64_t)(sizeof(Step) / sizeof(real)));
  s.at = (Step *)(s.values + s.steps * s.width);
  s.at[last] = (Step){lane->base, INFINITY};
  s.values[last * s.width] = INF;
  for (int64_t state = 1; state < s.running; state++) s.values[last * s.width + state] = row[state - 1][n];
  forward_cells(&s, s.running, s.states, last, arena, ways);
  return value_of(&s);
}

/* Writes the value of each sample in the group, and empties it. */
static void run_abreast(Abreast *group, double *values, Buffer *scratch, Arena *arena, Buffer *ways) {
  int64_t length = group->length, stride = group->margin + length;
  vec *ring = RESERVE(arena, &group->rows, vec, RING * stride + 2 * length);
  vec *zeros = ring + RING * stride, *table = zeros + length;
  for (int64_t n = 0; n < RING * stride + length; n++) ring[n] = splat(n < RING * stride ? INF : 0);
  for (int64_t step = 0; step < group->steps; step++) {
    leave_if_stopped(arena, LANES * length);
    load_tables(group, step, table);
    if (group->diagonals == 2) step_abreast(group, step, 2, ring, zeros, table);
    else step_abreast(group, step, group->diagonals, ring, zeros, table);
    const vec *row = ring + step % RING * stride + group->margin;
    for (int n = 0; n < group->count; n++)
      if (step == group->lanes[n].sample.steps - 1)
        values[group->lanes[n].number] = closed_value(group->lanes + n, n, row, scratch, arena, ways);
    if (step % STEPS_BETWEEN_BASES == STEPS_BETWEEN_BASES - 1) rebase(group, ring, row);
  }
  group->count = 0;
}

#endif
