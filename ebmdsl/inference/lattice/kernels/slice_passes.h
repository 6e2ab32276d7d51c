/* Viterbi and forward-backward in log space on any automaton, with an optional beam, vectorised over the states.
 *
 * A lattice repeats the automaton for some steps, and a cell is a state at a step. A step's values are stored less its
 * base. An arc's `back` is how many steps earlier its source lies. slices.h makes the layout:
 * - A slice is consecutive states, one in each SIMD lane. A slot holds their own energies, or one arc into each.
 * - A chain arc comes from the state just before, at the same step.
 * - A wave is a run of slices with only chain arcs between them within a step.
 *
 * A potential is an arc's probability relative to the best into its cell. A flow is the marginal probability of a cell
 * or an arc. */
#ifndef EBM_LATTICE_SLICE_PASSES_H
#define EBM_LATTICE_SLICE_PASSES_H

#include "slices.h"

/* Loads the step's energies, and the shifts that take earlier steps' values to this step's base. */
INLINE void enter_step(const Sample *s, Slices *plan, int64_t step) {
  load_row(s, &plan->slots, step);
  for (int64_t back = 0; back <= plan->max_back && back <= step; back++)
    ITEMS(plan->shifts, real)[back] = (real)(s->at[step - back].base - s->at[step].base);
}

/* The forward values of a slot's sources plus its arcs' energies. */
INLINE vec slot_arrival(const Sample *s, const Slices *plan, const Slot *slot, int64_t step, int has_beam) {
  if (slot->back > step) return splat(INF);
  vec before = gather(s->values + (step - slot->back) * s->width, &slot->sources);
  if (has_beam && slot->back)
    before = blend((mask)(before > splat((real)s->at[step - slot->back].limit)), splat(INF), before);
  if (has_beam && all_equal(before, INF)) return before;
  return before + (slot_energy(&plan->slots, slot) + ITEMS(plan->shifts, real)[slot->back]);
}

/* Stores the slice's values, given the energies of arriving by all but its chain arcs. */
INLINE vec finish_slice(const Slices *plan, const Slice *slice, vec arriving, real beta, real *values) {
  const Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot;
  vec state_energies = slot_energy(&plan->slots, slots), result = arriving + state_energies;
  if (slice->has_chain)
    result = soft_min_scan(result, slot_energy(&plan->slots, slots + 1) + state_energies,
                           splat(values[slice->first - 1]), beta);
  memcpy(values + slice->first, &result, sizeof result);
  return result;
}

/* One step of Viterbi. Returns the step's minimum. */
INLINE real min_slices(const Sample *s, const Slices *plan, int64_t step, int has_beam) {
  real *values = s->values + step * s->width;
  vec lowest = splat(INF);
  for (const Slice *slice = ITEMS(plan->slices, Slice), *stop = slice + plan->count; slice < stop; slice++) {
    const Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot;
    vec minimum = splat(INF);
    for (int n = 1 + slice->has_chain; n < slice->slots; n++)
      minimum = vec_min(minimum, slot_arrival(s, plan, slots + n, step, has_beam));
    lowest = vec_min(lowest, finish_slice(plan, slice, minimum, INF, values));
  }
  return min_lanes(lowest);
}

/* One step for a finite beta; returns its minimum. Three short loops over each wave pipeline far better than one long
 * one. */
INLINE real soft_slices(const Sample *s, Slices *plan, int64_t step, int has_beam) {
  real *values = s->values + step * s->width, beta = s->beta;
  vec *potentials = ITEMS(plan->potentials, vec), lowest = splat(INF);
  for (Slice *wave = ITEMS(plan->slices, Slice), *stop = wave + plan->count, *slice = wave; wave < stop;) {
    int count = 0;
    do {
      const Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot;
      int first = 1 + slice->has_chain, done = count;
      vec minimum = first < slice->slots ? slot_arrival(s, plan, slots + first, step, has_beam) : splat(INF);
      for (int n = first + 1; n < slice->slots; n++) { /* the minimum's potential is 1, so only the others are stored */
        vec arrival = slot_arrival(s, plan, slots + n, step, has_beam);
        potentials[count] = vec_max(minimum, arrival), minimum = vec_min(minimum, arrival);
        count += !all_equal(potentials[count], INF);
      }
      for (int n = done; n < count; n++) potentials[n] = (minimum - potentials[n]) * beta;
      slice->minimum = minimum, slice->first_potential = done;
    } while (++slice < stop && !slice->starts_wave);
    for (int n = 0; n < count; n++) potentials[n] = exp_or_zero(potentials[n]);
    for (Slice *current = slice - 1; current >= wave; count = current->first_potential, current--) {
      vec sum = splat(1);
      for (int n = current->first_potential; n < count; n++) sum += potentials[n];
      if (current->first_potential < count) current->minimum -= vec_log(sum) * (1 / beta);
    }
    for (; wave < slice; wave++) lowest = vec_min(lowest, finish_slice(plan, wave, wave->minimum, beta, values));
  }
  return min_lanes(lowest);
}

static real slices_step(const Sample *s, Slices *plan, int64_t step, int has_beam) {
  enter_step(s, plan, step);
  if (s->beta < INF) return soft_slices(s, plan, step, has_beam);
  return has_beam ? min_slices(s, plan, step, 1) : min_slices(s, plan, step, 0);
}

INLINE vec flow_of(const Slice *slice, const real *flows) {
  return drop_negligible(load_unaligned(flows + slice->first), slice->count);
}

/* Passes a slice's flow on to its arcs. What goes to an earlier step is left in `potentials`, with its slot in
 * `pending`. */
INLINE void backward_slice(Slices *plan, const Slice *slice, int64_t step, real *flows) {
  Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot;
  const Slot **pending = ITEMS(plan->pending, const Slot *) + slice->first_potential;
  vec *potentials = ITEMS(plan->potentials, vec) + slice->first_potential, flow = flow_of(slice, flows), sum = splat(0);
  for (int n = 0; n < slice->slots - 1; n++) sum += potentials[n];
  vec scale = 1 / vec_max(sum, splat(1));
  if (slice->has_chain) {
    real passed = 0;
    flow = scan_backward(flow, potentials[0] * scale, &passed);
    flows[slice->first - 1] += passed;
  }
  add_to_slot(&plan->slots, slots++, flow);
  for (int n = 0; n < slice->slots - 1; n++) {
    add_to_slot(&plan->slots, slots + n, potentials[n] *= flow * scale);
    pending[n] = slots[n].back && slots[n].back <= step ? slots + n : NULL;
    if (!slots[n].back && n >= slice->has_chain) scatter_add(flows, &slots[n].sources, potentials[n]);
  }
}

/* Does the wave that ends with `last`, and returns its first slice. `flows` is the step's row. Each cell's arcs are
 * normalised afresh, so their shares add up to 1 however the values were rounded. */
INLINE Slice *backward_wave(const Sample *s, Slices *plan, Slice *last, int64_t step, int has_beam, real *flows) {
  vec *potentials = ITEMS(plan->potentials, vec);
  Slice *slice = last + 1;
  int count = 0, is_chained = 0;
  do {
    slice--;
    const Slot *slots = ITEMS(plan->slots.slots, Slot) + slice->first_slot + 1;
    int is_idle = !is_chained && all_equal(flow_of(slice, flows), 0), arcs = is_idle ? 0 : slice->slots - 1;
    vec minimum = splat(INF), *arrivals = potentials + count;
    for (int n = 0; n < arcs; n++)
      minimum = vec_min(minimum, arrivals[n] = slot_arrival(s, plan, slots + n, step, has_beam));
    for (int n = 0; n < arcs; n++) arrivals[n] = (minimum - arrivals[n]) * s->beta;
    slice->first_potential = is_idle ? -1 : count, is_chained = !is_idle && slice->has_chain, count += arcs;
  } while (!slice->starts_wave);
  for (int n = 0; n < count; n++) potentials[n] = exp_or_zero(potentials[n]);
  for (; last >= slice; last--)
    if (last->first_potential >= 0) backward_slice(plan, last, step, flows);
  /* Neighbouring slots often add to overlapping memory, and the second would wait for the first. So they are
   * interleaved. */
  const Slot *const *pending = ITEMS(plan->pending, const Slot *);
  for (int first = 0; first < 4; first++)
    for (int n = first; n < count; n += 4)
      if (pending[n]) scatter_add(flows - pending[n]->back * s->width, &pending[n]->sources, potentials[n]);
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
