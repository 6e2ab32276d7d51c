/* Min-sum and forward-backward, a slice at a time. */
#ifndef EBM_LATTICE_SLICE_PASSES_H
#define EBM_LATTICE_SLICE_PASSES_H

#include "slices.h"

/* Also finds what takes earlier values to the step's base. */
INLINE void enter_step(const Sample *s, Slices *plan, int64_t step) {
  load_row(s, &plan->slots, step);
  for (int64_t back = 0; back <= plan->most_back && back <= step; back++)
    ITEMS(plan->shifts, real)[back] = (real)(s->at[step - back].base - s->at[step].base);
}

INLINE vec slot_arrival(const Sample *s, const Slices *plan, const Slot *slot, int64_t step, int has_beam) {
  if (slot->back > step) return splat(INF);
  vec before = picked(s->values + (step - slot->back) * s->width, &slot->sources);
  if (has_beam && slot->back)
    before = pick((mask)(before > splat((real)s->at[step - slot->back].limit)), splat(INF), before);
  if (has_beam && all_equal(before, INF)) return before;
  return before + (slot_energy(&plan->slots, slot) + ITEMS(plan->shifts, real)[slot->back]);
}

/* Stores the slice's values, from the energies of arriving by all but its link. */
INLINE vec finish_slice(const Slices *plan, const Slice *slice, vec arriving, real beta, real *values) {
  const Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot;
  vec own = slot_energy(&plan->slots, slots), result = arriving + own;
  if (slice->has_link)
    result = along_link(result, slot_energy(&plan->slots, slots + 1) + own, splat(values[slice->first - 1]), beta);
  memcpy(values + slice->first, &result, sizeof result);
  return result;
}

/* This and the next return the least value. */
INLINE real least_slices(const Sample *s, const Slices *plan, int64_t step, int has_beam) {
  real *values = s->values + step * s->width;
  vec lowest = splat(INF);
  for (const Slice *slice = ITEMS(plan->slices, Slice), *stop = slice + plan->count; slice < stop; slice++) {
    const Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot;
    vec least = splat(INF);
    for (int n = 1 + slice->has_link; n < slice->slots; n++)
      least = lesser(least, slot_arrival(s, plan, slots + n, step, has_beam));
    lowest = lesser(lowest, finish_slice(plan, slice, least, INF, values));
  }
  return least_lane(lowest);
}

/* Three short loops over each wave keep the processor far busier than one long one. */
INLINE real soft_slices(const Sample *s, Slices *plan, int64_t step, int has_beam) {
  real *values = s->values + step * s->width, beta = s->beta;
  vec *odds = ITEMS(plan->odds, vec), lowest = splat(INF);
  for (Slice *wave = ITEMS(plan->slices, Slice), *stop = wave + plan->count, *slice = wave; wave < stop;) {
    int count = 0;
    do {
      const Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot;
      int first = 1 + slice->has_link, done = count;
      vec least = first < slice->slots ? slot_arrival(s, plan, slots + first, step, has_beam) : splat(INF);
      for (int n = first + 1; n < slice->slots; n++) { /* the least has the odds 1, so only the others are kept */
        vec arrival = slot_arrival(s, plan, slots + n, step, has_beam);
        odds[count] = greater(least, arrival), least = lesser(least, arrival);
        count += !all_equal(odds[count], INF);
      }
      for (int n = done; n < count; n++) odds[n] = (least - odds[n]) * beta;
      slice->least = least, slice->first_odds = done;
    } while (++slice < stop && !slice->starts_wave);
    for (int n = 0; n < count; n++) odds[n] = exp_or_zero(odds[n]);
    for (Slice *own = slice - 1; own >= wave; count = own->first_odds, own--) {
      vec sum = splat(1);
      for (int n = own->first_odds; n < count; n++) sum += odds[n];
      if (own->first_odds < count) own->least -= log_of(sum) * (1 / beta);
    }
    for (; wave < slice; wave++) lowest = lesser(lowest, finish_slice(plan, wave, wave->least, beta, values));
  }
  return least_lane(lowest);
}

static real slices_step(const Sample *s, Slices *plan, int64_t step, int has_beam) {
  enter_step(s, plan, step);
  if (s->beta < INF) return soft_slices(s, plan, step, has_beam);
  return has_beam ? least_slices(s, plan, step, 1) : least_slices(s, plan, step, 0);
}

INLINE vec flow_of(const Slice *slice, const real *flows) {
  return noticeable(load_unaligned(flows + slice->first), slice->count);
}

/* Passes a slice's flow on to its arcs. What goes to an earlier step is left in `odds`, with its slot in `pending`. */
INLINE void share_out(Slices *plan, const Slice *slice, int64_t step, real *flows) {
  Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot;
  const Slot **pending = ITEMS(plan->pending, const Slot *) + slice->first_odds;
  vec *odds = ITEMS(plan->odds, vec) + slice->first_odds, flow = flow_of(slice, flows), sum = splat(0);
  for (int n = 0; n < slice->slots - 1; n++) sum += odds[n];
  vec scale = 1 / greater(sum, splat(1));
  if (slice->has_link) {
    real passed = 0;
    flow = back_along_link(flow, odds[0] * scale, &passed);
    flows[slice->first - 1] += passed;
  }
  add_to_slot(&plan->slots, slots++, flow);
  for (int n = 0; n < slice->slots - 1; n++) {
    add_to_slot(&plan->slots, slots + n, odds[n] *= flow * scale);
    pending[n] = slots[n].back && slots[n].back <= step ? slots + n : NULL;
    if (!slots[n].back && n >= slice->has_link) add_picked(flows, &slots[n].sources, odds[n]);
  }
}

/* Does the wave that ends with `last`, and returns its first slice. `flows` is the step's row.
 * The shares are worked out afresh, so they add up to 1 however the values were rounded. */
INLINE Slice *backward_wave(const Sample *s, Slices *plan, Slice *last, int64_t step, int has_beam, real *flows) {
  vec *odds = ITEMS(plan->odds, vec);
  Slice *slice = last + 1;
  int count = 0, is_linked = 0;
  do {
    slice--;
    const Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot + 1;
    int is_idle = !is_linked && all_equal(flow_of(slice, flows), 0), arcs = is_idle ? 0 : slice->slots - 1;
    vec least = splat(INF), *own = odds + count;
    for (int n = 0; n < arcs; n++) least = lesser(least, own[n] = slot_arrival(s, plan, slots + n, step, has_beam));
    for (int n = 0; n < arcs; n++) own[n] = (least - own[n]) * s->beta;
    slice->first_odds = is_idle ? -1 : count, is_linked = !is_idle && slice->has_link, count += arcs;
  } while (!slice->starts_wave);
  for (int n = 0; n < count; n++) odds[n] = exp_or_zero(odds[n]);
  for (; last >= slice; last--)
    if (last->first_odds >= 0) share_out(plan, last, step, flows);
  /* Neighbouring slots often add to overlapping places, and the second would wait for the first. */
  const Slot *const *pending = ITEMS(plan->pending, const Slot *);
  for (int first = 0; first < 4; first++)
    for (int n = first; n < count; n += 4)
      if (pending[n]) add_picked(flows - pending[n]->back * s->width, &pending[n]->sources, odds[n]);
  return slice;
}

static void backward_slices(const Sample *s, Slices *plan, real weight, real *flows, real *gradient, Arena *arena) {
  int has_beam = s->at[0].limit < INFINITY;
  for (int64_t step = s->steps - 1; step >= 0; step--) {
    leave_if_stopped(arena, work_of_step(s));
    enter_step(s, plan, step);
    for (Slice *first = ITEMS(plan->slices, Slice), *done = first + plan->count; done > first;)
      done = backward_wave(s, plan, done - 1, step, has_beam, flows + step * s->width);
    add_row_gradient(s, &plan->slots, step, weight, gradient);
  }
  add_steady_gradient(s, &plan->slots, weight, gradient);
}

#endif
