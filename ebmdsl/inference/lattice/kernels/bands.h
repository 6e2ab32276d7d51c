/* Min-sum for a band: an automaton whose arcs lie along a few diagonals, as in alignments and left-to-right models.
 *
 * A lattice repeats the automaton for some steps. A step's row has the forward value of each state, less the step's
 * base. The first `running` states exist at every step, and state 0 is the start. A read names an entry of a table of
 * energies. It "moves" if the table has a row for each step, and is otherwise "steady".
 *
 * The arcs of a diagonal all go back as many steps and as many states, so their sources are an earlier row, shifted. A
 * slot (slots.h) holds a SIMD vector of energies. A strip is a slot for each vector of states: for their own energies,
 * the arcs from the start, or a diagonal. */
#ifndef EBM_LATTICE_BANDS_H
#define EBM_LATTICE_BANDS_H

#include "slots.h"

#define MOST_DIAGONALS 5
/* If the diagonals have fewer arcs than one in this many lanes, the automaton is left to slices.h. */
#define SPARSEST_BAND 3

/* The strips: the states' own energies, the arcs from the start, the link, and the other diagonals. The link is the
 * diagonal from the state just before, at the same step. */
enum { OWN, ENTRY, LINK, FIRST_DIAGONAL, MOST_STRIPS = FIRST_DIAGONAL + MOST_DIAGONALS };

typedef struct {
  int32_t back, offset, is_moving; /* how many steps and states a diagonal goes back; whether its energies move */
  Slot *slots;
  vec *energies; /* at the step under way */
} Strip;

typedef struct {
  int diagonals, has_link;
  int64_t vectors; /* in a strip */
  int64_t own_read; /* state 1's moving read, if the states' energies are read straight from a table; otherwise -1 */
  int needs_row; /* some strip gathers from the step's row of table entries, which `load_row` fills */
  Strip strips[MOST_STRIPS];
  Slots slots;
  Buffer arcs, energies; /* for each strip: its arc into each state, or -1; and the storage of its energies */
} Band;

/* The strip that takes this arc, which may be a new one; or -1. `arcs` has a row of `length` for each. */
static int strip_for(const Sample *s, Band *band, int64_t state, int64_t arc, int64_t *arcs, int64_t length) {
  int32_t source = s->all->sources[arc], back = s->all->backs[arc], offset = (int32_t)state - source;
  if (!source) return arcs[ENTRY * length + state - 1] < 0 ? ENTRY : -1;
  if (!back && offset == 1) return band->has_link = 1, arcs[LINK * length + state - 1] < 0 ? LINK : -1;
  if (offset < (back ? 0 : LANES)) return -1;
  int number = FIRST_DIAGONAL;
  for (const Strip *strip = band->strips + number; number < FIRST_DIAGONAL + band->diagonals; number++, strip++)
    if (strip->back == back && strip->offset == offset && arcs[number * length + state - 1] < 0) return number;
  if (band->diagonals == MOST_DIAGONALS) return -1;
  band->strips[number].back = back, band->strips[number].offset = offset, band->diagonals++;
  return number;
}

static void fill_strip(const Sample *s, Band *band, int number, const int64_t *arcs, Arena *arena) {
  Strip *strip = band->strips + number;
  strip->is_moving = 0;
  for (int64_t v = 0, state = 1; v < band->vectors; v++) {
    const int64_t *reads[LANES];
    for (int lane = 0; lane < LANES; lane++, state++) {
      if (number == OWN) reads[lane] = state < s->running ? reads_of_state(s, state) : NULL;
      else reads[lane] = arcs[state - 1] < 0 ? NULL : reads_of_arc(s, arcs[state - 1]);
    }
    const Slot *slot = add_slot(s, &band->slots, reads, number == OWN ? s->all->state_terms : s->all->arc_terms, arena);
    strip->energies[v] = slot->steady;
    strip->is_moving |= slot->moving;
  }
}

/* State 1's moving read, if each running state after the start has just one and they are consecutive; otherwise -1. */
static int64_t read_in_a_row(const Sample *s) {
  int64_t first = -1;
  for (int64_t state = 1; state < s->running; state++) {
    int count = 0;
    for (const int64_t *read = reads_of_state(s, state), *stop = read + s->all->state_terms; read < stop; read++) {
      if (!moves(s, *read)) continue;
      if (state == 1) first = *read;
      if (count++ || *read != first + state - 1) return -1;
    }
    if (!count) return -1;
  }
  return first;
}

/* Returns whether the automaton is a band. */
static int make_band(const Sample *s, Band *band, Arena *arena) {
  int64_t vectors = (s->running - 2 + LANES) / LANES, length = vectors * LANES;
  int64_t count = s->arc_starts[s->running] - s->arc_starts[1];
  if (!vectors || count > (MOST_STRIPS - 1) * length) return 0;
  int64_t *arcs = RESERVE(arena, &band->arcs, int64_t, MOST_STRIPS * length);
  memset(arcs, -1, (size_t)(MOST_STRIPS * length) * sizeof(int64_t));
  band->diagonals = band->has_link = 0, band->vectors = vectors;
  for (int64_t state = 1; state < s->running; state++)
    for (int64_t arc = s->arc_starts[state]; arc < s->arc_starts[state + 1]; arc++) {
      int number = strip_for(s, band, state, arc, arcs, length);
      if (number < 0) return 0;
      arcs[number * length + state - 1] = arc;
    }
  int strips = FIRST_DIAGONAL + band->diagonals, goes_back = 0;
  for (int number = FIRST_DIAGONAL; number < strips; number++) goes_back |= band->strips[number].back;
  if (!goes_back || SPARSEST_BAND * count < band->diagonals * (s->running - 1)) return 0;
  vec *energies = RESERVE(arena, &band->energies, vec, strips * vectors);
  clear_slots(s, &band->slots, arena);
  Slot *slots = RESERVE(arena, &band->slots.slots, Slot, strips * vectors);
  band->own_read = read_in_a_row(s), band->needs_row = 0;
  for (int number = 0; number < strips; number++) {
    Strip *strip = band->strips + number;
    strip->energies = energies + number * vectors, strip->slots = slots + band->slots.count;
    if (number == LINK && !band->has_link) continue;
    fill_strip(s, band, number, arcs + number * length, arena);
    strip->is_moving = strip->is_moving && (number != OWN || band->own_read < 0);
    band->needs_row |= strip->is_moving;
  }
  return 1;
}

/* How a diagonal reaches a step. */
typedef struct {
  vec shift;           /* from the base of its sources to that of the step */
  const real *sources; /* from that of state 1 on */
  const vec *energies;
} Arrival;

INLINE const vec *energies_now(const Band *band, int number) {
  const Strip *strip = band->strips + number;
  for (int64_t v = 0; strip->is_moving && v < band->vectors; v++)
    strip->energies[v] = slot_energy(&band->slots, strip->slots + v);
  return strip->energies;
}

/* At step 0, the arcs from the start take the place of a diagonal that has no sources yet, and read the margin: a row
 * of zeros before the first step's. */
INLINE void find_arrivals(const Sample *s, const Band *band, int64_t step, int diagonals, Arrival *arrivals) {
  int has_entered = step > 0;
  UNROLL for (int n = 0; n < diagonals; n++) {
    int number = FIRST_DIAGONAL + n;
    int64_t source = step - band->strips[number].back, from = source * s->width + 1 - band->strips[number].offset;
    real shift = INF;
    if (source >= 0) shift = (real)(s->at[source].base - s->at[step].base);
    else if (!has_entered) number = ENTRY, shift = 0, has_entered = 1;
    arrivals[n] = (Arrival){splat(shift), s->values + (source < 0 ? -s->width : from), energies_now(band, number)};
  }
}

/* Fills the step's row, and returns its least value. */
INLINE real band_step(const Sample *s, Band *band, int64_t step, int diagonals) {
  real *row = s->values + step * s->width;
  int64_t vectors = band->vectors;
  *(vec *)row = splat(INF);
  for (int64_t state = vectors * LANES; state < s->width; state += LANES) *(vec *)(row + state) = splat(INF);
  Arrival arrivals[MOST_DIAGONALS];
  if (band->needs_row) load_row(s, &band->slots, step);
  find_arrivals(s, band, step, diagonals, arrivals);
  const vec *owns = energies_now(band, OWN), *links = band->has_link ? energies_now(band, LINK) : NULL;
  const real *table = band->own_read < 0 ? NULL : s->all->energies + index_of(s, band->own_read, step);
  int64_t count = s->running - 1;
  vec lowest = splat(INF), carry = splat(INF);
  for (int64_t v = 0; v < vectors; v++) {
    vec least = splat(INF);
    UNROLL for (int n = 0; n < diagonals; n++) {
      vec way = load_unaligned(arrivals[n].sources + v * LANES) + (arrivals[n].energies[v] + arrivals[n].shift);
      least = n ? vec_min(least, way) : way;
    }
    vec own = owns[v];
    if (table) own += load_first(table + v * LANES, count - v * LANES);
    least += own;
    if (links) least = min_scan(least, links[v] + own, carry), carry = splat(least[LANES - 1]);
    memcpy(row + 1 + v * LANES, &least, sizeof least);
    lowest = vec_min(lowest, least);
  }
  return min_lanes(lowest);
}

/* A step's base follows from the least value two steps before, so that it need not wait for the whole of the last. */
INLINE void band_steps(Sample *s, Band *band, int diagonals, Arena *arena) {
  double base = 0, next = 0;
  for (int64_t step = 0; step < s->steps; step++) {
    leave_if_stopped(arena, work_of_step(s));
    s->at[step] = (Step){base, INFINITY};
    real least = band_step(s, band, step, diagonals);
    double later = least < INF ? base + least : next;
    base = next, next = later;
  }
}

/* Fills in the running states at all steps. With their number a constant, the usual two diagonals stay in registers. */
static void forward_band(Sample *s, Band *band, Arena *arena) {
  memset(s->values - s->width, 0, (size_t)s->width * sizeof(real));
  if (band->diagonals == 2) band_steps(s, band, 2, arena);
  else band_steps(s, band, band->diagonals, arena);
  s->values[0] = 0;
}

#endif
