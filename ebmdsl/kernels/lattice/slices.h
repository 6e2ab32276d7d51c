/* An automaton laid out for vectors, once for all the steps of a sample.
 *
 * A slice is a run of states, one to a lane. A slot holds one arc into each of them, all from the same step. No arc
 * joins two states of a slice, except those of its `link`, each from the state just before. */
#ifndef EBM_LATTICE_SLICES_H
#define EBM_LATTICE_SLICES_H

#include "sample.h"

enum { SCATTERED, IN_A_ROW, ONE_PLACE };
#define UNUSED_LANE (-1)
#define WAVE_SLOTS 96 /* few enough to stay in the nearest cache */

/* A place for each lane. */
typedef struct {
  int32_t at[LANES], form;
} Picks;

typedef struct {
  vec steady;   /* the part of the energy that is the same at each step; inf in an unused lane */
  vec gradient; /* of that part */
  Picks sources;
  int32_t back, first_moving, moving; /* its picks from the step's row of the tables */
  const int64_t *reads[LANES];
} Slot;

/* Its slots begin with that of the states' own energies, and then the link if it has one.
 * A wave is a run of slices with no arcs but links between them. Their exponentials can all be taken together. */
typedef struct {
  int32_t first, count, first_slot, slots, has_link, starts_wave;
  int32_t newest_source; /* at the same step, and not by a link */
  int32_t first_odds;    /* in the wave under way; negative if the slice can be skipped */
  vec least;
} Slice;

typedef struct {
  Buffer slices, slots, picks, offsets, row, row_gradient, odds, pending, shifts, ways, flows;
  int64_t slice_count, slot_count, pick_count, row_length, most_back;
} Plan;

#define ITEMS(buffer, type) ((type *)(buffer).memory)

INLINE vec picked(const real *from, const Picks *picks) {
  if (picks->form == IN_A_ROW) return load_unaligned(from + picks->at[0]);
  if (picks->form == ONE_PLACE) return splat(from[picks->at[0]]);
  vec x = splat(0);
  _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++) x[lane] = from[picks->at[lane]];
  return x;
}

INLINE void add_picked(real *to, const Picks *picks, vec x) {
  if (picks->form == IN_A_ROW) {
    x += load_unaligned(to + picks->at[0]);
    memcpy(to + picks->at[0], &x, sizeof x);
  } else if (picks->form == ONE_PLACE) {
    to[picks->at[0]] += sum_lanes(x);
  } else {
    _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++) to[picks->at[lane]] += x[lane];
  }
}

/* Finds the form, and gives the unused lanes places. There is room for a vector after any place. */
static void settle(Picks *picks) {
  int used = 0;
  while (picks->at[used] == UNUSED_LANE) used++;
  int32_t place = picks->at[used], in_a_row = place >= used, one_place = 1;
  for (int lane = used; lane < LANES; lane++) {
    if (picks->at[lane] == UNUSED_LANE) continue;
    in_a_row &= picks->at[lane] == place + lane - used;
    one_place &= picks->at[lane] == place;
  }
  picks->form = one_place ? ONE_PLACE : in_a_row ? IN_A_ROW : SCATTERED;
  for (int lane = 0; lane < LANES; lane++)
    if (picks->at[lane] == UNUSED_LANE) picks->at[lane] = picks->form == IN_A_ROW ? place + lane - used : place;
}

/* `reads` is NULL in unused lanes. Place 0 of a step's row holds 0. */
static Slot *add_slot(const Sample *s, Plan *plan, const int64_t *const *reads, int64_t terms, Arena *arena) {
  Slot *slot = AT_LEAST(arena, &plan->slots, Slot, plan->slot_count + 1) + plan->slot_count;
  Picks *picks = AT_LEAST(arena, &plan->picks, Picks, plan->pick_count + terms) + plan->pick_count;
  slot->gradient = splat(0), slot->first_moving = (int32_t)plan->pick_count, slot->moving = slot->back = 0;
  for (int lane = 0; lane < LANES; lane++) {
    real steady = reads[lane] ? 0 : INF;
    for (int64_t n = 0, moving = 0; reads[lane] && n < terms; n++) {
      int64_t read = reads[lane][n];
      if (read < 0) continue;
      if (!s->widths[TABLE_OF(read)]) {
        steady += s->all->energies[place_of(s, read, 0)];
        continue;
      }
      if (moving == slot->moving) {
        for (int other = 0; other < LANES; other++) picks[moving].at[other] = reads[other] ? 0 : UNUSED_LANE;
        slot->moving++;
      }
      picks[moving++].at[lane] = (int32_t)(ITEMS(plan->offsets, int64_t)[TABLE_OF(read)] + PLACE_OF(read));
    }
    slot->steady[lane] = steady, slot->reads[lane] = reads[lane];
  }
  for (int n = 0; n < slot->moving; n++) settle(picks + n);
  plan->slot_count++, plan->pick_count += slot->moving;
  return slot;
}

static void add_arcs(const Sample *s, Plan *plan, const int64_t *arcs, int32_t back, Arena *arena) {
  const int64_t *reads[LANES];
  for (int lane = 0; lane < LANES; lane++) reads[lane] = arcs[lane] < 0 ? NULL : reads_of_arc(s, arcs[lane]);
  Slot *slot = add_slot(s, plan, reads, s->all->arc_terms, arena);
  for (int lane = 0; lane < LANES; lane++)
    slot->sources.at[lane] = arcs[lane] < 0 ? UNUSED_LANE : s->all->sources[arcs[lane]];
  settle(&slot->sources);
  slot->back = back;
  if (back > plan->most_back) plan->most_back = back;
}

/* How many states from `first` on fit in a slice, and the link into each. */
static int slice_length(const Sample *s, int64_t first, int64_t *links) {
  int count = 0;
  for (int64_t state = first; count < LANES && state < s->running; state++, count++) {
    int64_t link = -1;
    for (int64_t arc = s->arc_starts[state]; arc < s->arc_starts[state + 1] && !s->all->backs[arc]; arc++) {
      if (s->all->sources[arc] == state - 1 && link < 0) link = arc;
      else if (s->all->sources[arc] >= first) return count;
    }
    links[count] = link;
  }
  return count;
}

static Slice slice_from(const Sample *s, Plan *plan, int64_t first, Arena *arena) {
  int64_t links[LANES], next[LANES], arcs[LANES];
  const int64_t *reads[LANES], *stops = s->arc_starts + first + 1;
  for (int lane = 0; lane < LANES; lane++) links[lane] = -1;
  Slice slice = {(int32_t)first, slice_length(s, first, links), (int32_t)plan->slot_count, 0, 0, 0, -1, 0, {0}};
  for (int lane = 0; lane < LANES; lane++) {
    reads[lane] = lane < slice.count ? reads_of_state(s, first + lane) : NULL;
    next[lane] = lane < slice.count ? s->arc_starts[first + lane] : 0;
    slice.has_link |= lane && links[lane] >= 0;
  }
  add_slot(s, plan, reads, s->all->state_terms, arena);
  if (slice.has_link) add_arcs(s, plan, links, 0, arena);
  for (;;) {
    int32_t back = INT32_MAX;
    for (int lane = 0; lane < slice.count; lane++) {
      next[lane] += slice.has_link && next[lane] == links[lane];
      if (next[lane] < stops[lane] && s->all->backs[next[lane]] < back) back = s->all->backs[next[lane]];
    }
    if (back >= s->steps || back == INT32_MAX) break;
    for (int lane = 0; lane < LANES; lane++)
      arcs[lane] =
          lane < slice.count && next[lane] < stops[lane] && s->all->backs[next[lane]] == back ? next[lane]++ : -1;
    add_arcs(s, plan, arcs, back, arena);
    for (int lane = 0; !back && lane < LANES; lane++)
      if (arcs[lane] >= 0 && s->all->sources[arcs[lane]] > slice.newest_source)
        slice.newest_source = s->all->sources[arcs[lane]];
  }
  slice.slots = (int32_t)plan->slot_count - slice.first_slot;
  AT_LEAST(arena, &plan->odds, vec, WAVE_SLOTS + slice.slots);
  AT_LEAST(arena, &plan->pending, const Slot *, WAVE_SLOTS + slice.slots);
  return slice;
}

static void make_plan(const Sample *s, Plan *plan, Arena *arena) {
  int64_t *offsets = AT_LEAST(arena, &plan->offsets, int64_t, s->all->tables);
  plan->slice_count = plan->slot_count = plan->pick_count = plan->most_back = 0, plan->row_length = 1;
  for (int64_t table = 0; table < s->all->tables; table++)
    offsets[table] = plan->row_length, plan->row_length += s->widths[table];
  for (int64_t first = 1, wave_first = 0, wave_slot = 0; first < s->running;) {
    Slice slice = slice_from(s, plan, first, arena);
    slice.starts_wave = first == 1 || slice.newest_source >= wave_first || slice.first_slot >= wave_slot + WAVE_SLOTS;
    if (slice.starts_wave) wave_first = first, wave_slot = slice.first_slot;
    AT_LEAST(arena, &plan->slices, Slice, plan->slice_count + 1)[plan->slice_count] = slice;
    plan->slice_count++, first += slice.count;
  }
  AT_LEAST(arena, &plan->row, real, plan->row_length + LANES);
  AT_LEAST(arena, &plan->row_gradient, real, plan->row_length + LANES);
  AT_LEAST(arena, &plan->shifts, real, plan->most_back + 1);
}

#endif
