/* Any automaton, laid out in slots.
 *
 * A slice is a run of states, one to a lane. A slot holds one arc into each of them, all from the same step. No arc
 * joins two states of a slice, except those of its `link`, each from the state just before. */
#ifndef EBM_LATTICE_SLICES_H
#define EBM_LATTICE_SLICES_H

#include "slots.h"

#define WAVE_SLOTS 96 /* few enough to stay in the nearest cache */

/* Its slots begin with that of the states' own energies, and then the link if it has one.
 * A wave is a run of slices with no arcs but links between them. Their exponentials can all be taken together. */
typedef struct {
  int32_t first, count, first_slot, slots, has_link, starts_wave;
  int32_t newest_source; /* at the same step, and not by a link */
  int32_t first_odds;    /* in the wave under way; negative if the slice can be skipped */
  vec least;
} Slice;

typedef struct {
  Slots slots;
  Buffer slices, odds, pending, shifts;
  int64_t count, most_back;
  int64_t most_steps; /* arcs that go this far back or further are left out */
} Slices;

static void add_arcs(const Sample *s, Slices *plan, const int64_t *arcs, int32_t back, Arena *arena) {
  const int64_t *reads[LANES];
  for (int lane = 0; lane < LANES; lane++) reads[lane] = arcs[lane] < 0 ? NULL : reads_of_arc(s, arcs[lane]);
  Slot *slot = add_slot(s, &plan->slots, reads, s->all->arc_terms, arena);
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

static Slice slice_from(const Sample *s, Slices *plan, int64_t first, Arena *arena) {
  int64_t links[LANES], next[LANES], arcs[LANES];
  const int64_t *reads[LANES], *stops = s->arc_starts + first + 1;
  for (int lane = 0; lane < LANES; lane++) links[lane] = -1;
  Slice slice = {(int32_t)first, slice_length(s, first, links), (int32_t)plan->slots.count, 0, 0, 0, -1, 0, {0}};
  for (int lane = 0; lane < LANES; lane++) {
    reads[lane] = lane < slice.count ? reads_of_state(s, first + lane) : NULL;
    next[lane] = lane < slice.count ? s->arc_starts[first + lane] : 0;
    slice.has_link |= lane && links[lane] >= 0;
  }
  add_slot(s, &plan->slots, reads, s->all->state_terms, arena);
  if (slice.has_link) add_arcs(s, plan, links, 0, arena);
  for (;;) {
    int32_t back = INT32_MAX;
    for (int lane = 0; lane < slice.count; lane++) {
      next[lane] += slice.has_link && next[lane] == links[lane];
      if (next[lane] < stops[lane] && s->all->backs[next[lane]] < back) back = s->all->backs[next[lane]];
    }
    if (back >= s->steps && back < plan->most_steps) plan->most_steps = back;
    if (back >= s->steps || back == INT32_MAX) break;
    for (int lane = 0; lane < LANES; lane++)
      arcs[lane] =
          lane < slice.count && next[lane] < stops[lane] && s->all->backs[next[lane]] == back ? next[lane]++ : -1;
    add_arcs(s, plan, arcs, back, arena);
    for (int lane = 0; !back && lane < LANES; lane++)
      if (arcs[lane] >= 0 && s->all->sources[arcs[lane]] > slice.newest_source)
        slice.newest_source = s->all->sources[arcs[lane]];
  }
  slice.slots = (int32_t)plan->slots.count - slice.first_slot;
  AT_LEAST(arena, &plan->odds, vec, WAVE_SLOTS + slice.slots);
  AT_LEAST(arena, &plan->pending, const Slot *, WAVE_SLOTS + slice.slots);
  return slice;
}

static void make_slices(const Sample *s, Slices *plan, Arena *arena) {
  empty_slots(s, &plan->slots, arena);
  plan->count = plan->most_back = 0, plan->most_steps = INT32_MAX;
  for (int64_t first = 1, wave_first = 0, wave_slot = 0; first < s->running;) {
    Slice slice = slice_from(s, plan, first, arena);
    slice.starts_wave = first == 1 || slice.newest_source >= wave_first || slice.first_slot >= wave_slot + WAVE_SLOTS;
    if (slice.starts_wave) wave_first = first, wave_slot = slice.first_slot;
    AT_LEAST(arena, &plan->slices, Slice, plan->count + 1)[plan->count] = slice;
    plan->count++, first += slice.count;
  }
  AT_LEAST(arena, &plan->shifts, real, plan->most_back + 1);
}

#endif
