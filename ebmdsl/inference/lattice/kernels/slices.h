/* Lays any automaton out for SIMD over its states, like the sliced ELLPACK format for sparse matrices.
 *
 * A slice is up to LANES consecutive states, one in each lane. A slot (slots.h) holds one arc into each of them, all
 * from the same step. Within a step, no arc joins two states of a slice except chain arcs, each from the state just
 * before, which a prefix scan handles. A wave is a run of slices with only chain arcs between them, whose exponentials
 * can all be taken together.
 *
 * A lattice repeats the automaton for some steps, and an arc's `back` is how many steps earlier its source lies. Only
 * the running states, which exist at every step, are laid out, and of those not state 0, the start. */
#ifndef EBM_LATTICE_SLICES_H
#define EBM_LATTICE_SLICES_H

#include "slots.h"

#define WAVE_SLOTS 96 /* few enough to stay in the L1 cache */

/* Its first slot has the states' energies, the next its chain arcs if it has any, and the rest its other arcs. */
typedef struct {
  int32_t first, count, first_slot, slots, has_chain, starts_wave; /* `count` states from `first`, and their slots */
  int32_t newest_source;   /* the highest source at the same step, chain arcs aside */
  int32_t first_potential; /* in the wave under way; negative if the slice can be skipped */
  vec minimum; /* the (soft) minimum of arriving by all but the chain arcs, at the step under way */
} Slice;

typedef struct {
  Slots slots;
  /* `count` of `Slice`. The rest are scratch for slice_passes.h: a wave's relative probabilities, the slots whose
   * marginals have yet to go to an earlier step, and for each `back` what makes that step's values comparable. */
  Buffer slices, potentials, pending, shifts;
  int64_t count, max_back;
  int64_t max_steps; /* arcs that go this far back or further are left out */
} Slices;

/* Appends a slot with an arc for each lane, or -1 for none. */
static void add_arcs(const Sample *s, Slices *plan, const int64_t *arcs, int32_t back, Arena *arena) {
  const int64_t *reads[LANES];
  for (int lane = 0; lane < LANES; lane++) reads[lane] = arcs[lane] < 0 ? NULL : reads_of_arc(s, arcs[lane]);
  Slot *slot = add_slot(s, &plan->slots, reads, s->all->arc_terms, arena);
  for (int lane = 0; lane < LANES; lane++)
    slot->sources.at[lane] = arcs[lane] < 0 ? UNUSED_LANE : s->all->sources[arcs[lane]];
  classify(&slot->sources);
  slot->back = back;
  if (back > plan->max_back) plan->max_back = back;
}

/* Returns how many states from `first` on fit in a slice, and finds the chain arc into each, or -1. */
static int slice_length(const Sample *s, int64_t first, int64_t *chain_arcs) {
  int count = 0;
  for (int64_t state = first; count < LANES && state < s->running; state++, count++) {
    int64_t chain_arc = -1;
    for (int64_t arc = s->arc_starts[state]; arc < s->arc_starts[state + 1] && !s->all->backs[arc]; arc++) {
      if (s->all->sources[arc] == state - 1 && chain_arc < 0) chain_arc = arc;
      else if (s->all->sources[arc] >= first) return count;
    }
    chain_arcs[count] = chain_arc;
  }
  return count;
}

static Slice slice_from(const Sample *s, Slices *plan, int64_t first, Arena *arena) {
  int64_t chain_arcs[LANES], next[LANES], arcs[LANES];
  const int64_t *reads[LANES], *stops = s->arc_starts + first + 1;
  for (int lane = 0; lane < LANES; lane++) chain_arcs[lane] = -1;
  Slice slice = {(int32_t)first, slice_length(s, first, chain_arcs), (int32_t)plan->slots.count, 0, 0, 0, -1, 0, {0}};
  for (int lane = 0; lane < LANES; lane++) {
    reads[lane] = lane < slice.count ? reads_of_state(s, first + lane) : NULL;
    next[lane] = lane < slice.count ? s->arc_starts[first + lane] : 0;
    slice.has_chain |= lane && chain_arcs[lane] >= 0;
  }
  add_slot(s, &plan->slots, reads, s->all->state_terms, arena);
  if (slice.has_chain) add_arcs(s, plan, chain_arcs, 0, arena);
  for (;;) {
    int32_t back = INT32_MAX;
    for (int lane = 0; lane < slice.count; lane++) {
      next[lane] += slice.has_chain && next[lane] == chain_arcs[lane];
      if (next[lane] < stops[lane] && s->all->backs[next[lane]] < back) back = s->all->backs[next[lane]];
    }
    if (back >= s->steps && back < plan->max_steps) plan->max_steps = back;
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
  RESERVE(arena, &plan->potentials, vec, WAVE_SLOTS + slice.slots);
  RESERVE(arena, &plan->pending, const Slot *, WAVE_SLOTS + slice.slots);
  return slice;
}

static void make_slices(const Sample *s, Slices *plan, Arena *arena) {
  clear_slots(s, &plan->slots, arena);
  plan->count = plan->max_back = 0, plan->max_steps = INT32_MAX;
  for (int64_t first = 1, wave_first = 0, wave_slot = 0; first < s->running;) {
    Slice slice = slice_from(s, plan, first, arena);
    slice.starts_wave = first == 1 || slice.newest_source >= wave_first || slice.first_slot >= wave_slot + WAVE_SLOTS;
    if (slice.starts_wave) wave_first = first, wave_slot = slice.first_slot;
    RESERVE(arena, &plan->slices, Slice, plan->count + 1)[plan->count] = slice;
    plan->count++, first += slice.count;
  }
  RESERVE(arena, &plan->shifts, real, plan->max_back + 1);
}

#endif
