/* Min-sum and forward-backward on one sample, a slice at a time. */
#ifndef EBM_LATTICE_PASSES_H
#define EBM_LATTICE_PASSES_H

#include "slices.h"

/* With fewer steps, laying out slices costs more than it saves. */
#define LEAST_STEPS_FOR_SLICES 3
/* A state this unlikely passes nothing back. That is far below the rounding of a total, and lets slices be skipped. */
#define NO_FLOW ((real)(sizeof(real) == 4 ? 1e-12 : 1e-200))

/* Copies the step's row of each table, and finds what takes earlier values to its base. */
INLINE void enter_step(const Sample *s, Plan *plan, int64_t step) {
  for (int64_t table = 0; table < s->all->tables; table++)
    if (s->widths[table])
      memcpy(ITEMS(plan->row, real) + ITEMS(plan->offsets, int64_t)[table],
             s->all->energies + s->firsts[table] + step * s->widths[table], (size_t)s->widths[table] * sizeof(real));
  for (int64_t back = 0; back <= plan->most_back && back <= step; back++)
    ITEMS(plan->shifts, real)[back] = (real)(s->at[step - back].base - s->at[step].base);
}

INLINE vec slot_energy(const Plan *plan, const Slot *slot) {
  vec energy = slot->steady;
  const Picks *picks = ITEMS(plan->picks, Picks) + slot->first_moving;
  for (int n = 0; n < slot->moving; n++) energy += picked(ITEMS(plan->row, real), picks + n);
  return energy;
}

INLINE vec slot_arrival(const Sample *s, const Plan *plan, const Slot *slot, int64_t step, int has_beam) {
  if (slot->back > step) return splat(INF);
  vec before = picked(s->values + (step - slot->back) * s->width, &slot->sources);
  if (has_beam && slot->back)
    before = pick((mask)(before > splat((real)s->at[step - slot->back].limit)), splat(INF), before);
  if (has_beam && all_equal(before, INF)) return before;
  return before + (slot_energy(plan, slot) + ITEMS(plan->shifts, real)[slot->back]);
}

/* values[i] = softmin(values[i], values[i - 1] + costs[i]), from `carry` on, by doubling. */
INLINE vec along_link(vec values, vec costs, real carry, real beta) {
#define DOUBLING(n)                                                                                   \
  if (n < LANES) {                                                                                    \
    values = soft_lesser_lanes(values, WINDOW(splat(INF), values, ((LANES - n) & (LANES - 1))) + costs, beta); \
    costs += WINDOW(splat(0), costs, ((LANES - n) & (LANES - 1)));                                    \
  }
  DOUBLING(1) DOUBLING(2) DOUBLING(4) DOUBLING(8)
  return soft_lesser_lanes(values, carry + costs, beta);
}

/* Stores the slice's values, from the energies of arriving by all but its link. */
INLINE vec finish_slice(const Plan *plan, const Slice *slice, vec arriving, real beta, real *values) {
  const Slot *slots = ITEMS(plan->slots, Slot) + slice->first_slot;
  vec own = slot_energy(plan, slots), result = arriving + own;
  if (slice->has_link) result = along_link(result, slot_energy(plan, slots + 1) + own, values[slice->first - 1], beta);
  memcpy(values + slice->first, &result, sizeof result);
  return result;
}

/* This and the next return the least value. */
INLINE real least_slices(const Sample *s, const Plan *plan, int64_t step, int has_beam) {
  real *values = s->values + step * s->width;
  vec lowest = splat(INF);
  for (const Slice *slice = ITEMS(plan->slices, Slice), *stop = slice + plan->slice_count; slice < stop; slice++) {
    const Slot *slots = ITEMS(plan->slots, Slot) + slice->first_slot;
    vec least = splat(INF);
    for (int n = 1 + slice->has_link; n < slice->slots; n++)
      least = lesser(least, slot_arrival(s, plan, slots + n, step, has_beam));
    lowest = lesser(lowest, finish_slice(plan, slice, least, INF, values));
  }
  return least_lane(lowest);
}

/* Three short loops over each wave keep the processor far busier than one long one. */
INLINE real soft_slices(const Sample *s, Plan *plan, int64_t step, int has_beam) {
  real *values = s->values + step * s->width, beta = s->beta;
  vec *odds = ITEMS(plan->odds, vec), lowest = splat(INF);
  for (Slice *wave = ITEMS(plan->slices, Slice), *stop = wave + plan->slice_count, *slice = wave; wave < stop;) {
    int count = 0;
    do {
      const Slot *slots = ITEMS(plan->slots, Slot) + slice->first_slot;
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

static real forward_running(Sample *s, Plan *plan, int64_t step, int has_beam, Arena *arena) {
  if (s->steps >= LEAST_STEPS_FOR_SLICES) {
    enter_step(s, plan, step);
    if (s->beta < INF) return soft_slices(s, plan, step, has_beam);
    return has_beam ? least_slices(s, plan, step, 1) : least_slices(s, plan, step, 0);
  }
  forward_cells(s, 1, s->running, step, arena, &plan->ways);
  real least = INF, *values = s->values + step * s->width;
  for (int64_t state = 1; state < s->running; state++) least = values[state] < least ? values[state] : least;
  return least;
}

/* Returns whether the beam dropped a cell. */
static int forward_steps(Sample *s, Plan *plan, double beam, Arena *arena) {
  int is_pruned = 0;
  double base = 0;
  for (int64_t step = 0; step < s->steps; step++) {
    leave_if_stopped(arena, s->width + s->arc_starts[s->running] - s->arc_starts[0]);
    real *values = s->values + step * s->width;
    for (int64_t state = 0; state < s->width; state += LANES) *(vec *)(values + state) = splat(INF);
    if (!step) values[0] = 0;
    s->at[step].base = base;
    real least = forward_running(s, plan, step, beam < INFINITY, arena);
    s->at[step].limit = least + beam;
    if (least < INF) base += least;
    for (int64_t state = 1; beam < INFINITY && !is_pruned && step + 1 < s->steps && state < s->running; state++)
      is_pruned = values[state] < INF && values[state] > (real)s->at[step].limit;
  }
  if (s->steps) forward_cells(s, s->running, s->states, s->steps - 1, arena, &plan->ways);
  return is_pruned;
}

static int forward_sample(Sample *s, Plan *plan, double beam, Arena *arena) {
  if (s->steps >= LEAST_STEPS_FOR_SLICES) make_plan(s, plan, arena);
  int is_pruned = forward_steps(s, plan, beam, arena);
  return is_pruned && value_of(s) == INFINITY ? forward_steps(s, plan, INFINITY, arena) : is_pruned;
}

INLINE void add_to_slot(Plan *plan, Slot *slot, vec flow) {
  const Picks *picks = ITEMS(plan->picks, Picks) + slot->first_moving;
  slot->gradient += flow;
  for (int n = 0; n < slot->moving; n++) add_picked(ITEMS(plan->row_gradient, real), picks + n, flow);
}

INLINE vec flow_of(const Slice *slice, const real *flows) {
  vec flow = load_unaligned(flows + slice->first);
  return pick((lane_numbers() < (lane_bits)slice->count) & (mask)(flow > splat(NO_FLOW)), flow, splat(0));
}

/* Passes a slice's flow on to its arcs. What goes to an earlier step is left in `odds`, with its slot in `pending`. */
INLINE void share_out(Plan *plan, const Slice *slice, int64_t step, real *flows) {
  Slot *slots = ITEMS(plan->slots, Slot) + slice->first_slot;
  const Slot **pending = ITEMS(plan->pending, const Slot *) + slice->first_odds;
  vec *odds = ITEMS(plan->odds, vec) + slice->first_odds, flow = flow_of(slice, flows), sum = splat(0);
  for (int n = 0; n < slice->slots - 1; n++) sum += odds[n];
  vec scale = 1 / greater(sum, splat(1));
  if (slice->has_link) {
    vec shares = odds[0] * scale;
    real passed = 0;
    UNROLL for (int lane = LANES - 1; lane >= 0; lane--) passed = (flow[lane] += passed) * shares[lane];
    flows[slice->first - 1] += passed;
  }
  add_to_slot(plan, slots++, flow);
  for (int n = 0; n < slice->slots - 1; n++) {
    add_to_slot(plan, slots + n, odds[n] *= flow * scale);
    pending[n] = slots[n].back && slots[n].back <= step ? slots + n : NULL;
    if (!slots[n].back && n >= slice->has_link) add_picked(flows, &slots[n].sources, odds[n]);
  }
}

/* Does the wave that ends with `last`, and returns its first slice. `flows` is the step's row.
 * The shares are worked out afresh, so they add up to 1 however the values were rounded. */
INLINE Slice *backward_wave(const Sample *s, Plan *plan, Slice *last, int64_t step, int has_beam, real *flows) {
  vec *odds = ITEMS(plan->odds, vec);
  Slice *slice = last + 1;
  int count = 0, is_linked = 0;
  do {
    slice--;
    const Slot *slots = ITEMS(plan->slots, Slot) + slice->first_slot + 1;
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

static void backward_slices(const Sample *s, Plan *plan, real weight, real *flows, real *gradient) {
  real *row = ITEMS(plan->row_gradient, real);
  int has_beam = s->at[0].limit < INFINITY;
  for (int64_t step = s->steps - 1; step >= 0; step--) {
    if (should_stop(s->width + s->arc_starts[s->running] - s->arc_starts[0])) return;
    enter_step(s, plan, step);
    memset(row, 0, (size_t)(plan->row_length + LANES) * sizeof(real));
    for (Slice *first = ITEMS(plan->slices, Slice), *done = first + plan->slice_count; done > first;)
      done = backward_wave(s, plan, done - 1, step, has_beam, flows + step * s->width);
    for (int64_t table = 0; table < s->all->tables; table++) {
      int64_t width = s->widths[table];
      real *to = gradient + s->firsts[table] + step * width, *from = row + ITEMS(plan->offsets, int64_t)[table];
      for (int64_t n = 0; n < width; n += LANES)
        store_first(to + n, load_first(to + n, width - n) + weight * load_unaligned(from + n), width - n);
    }
  }
  for (const Slice *slice = ITEMS(plan->slices, Slice), *stop = slice + plan->slice_count; slice < stop; slice++)
    for (int n = 0; n < slice->slots; n++) {
      const Slot *slot = ITEMS(plan->slots, Slot) + slice->first_slot + n;
      for (int lane = 0; lane < LANES; lane++)
        for (int64_t term = 0; slot->reads[lane] && term < (n ? s->all->arc_terms : s->all->state_terms); term++) {
          int64_t read = slot->reads[lane][term];
          if (read >= 0 && !s->widths[TABLE_OF(read)]) gradient[place_of(s, read, 0)] += weight * slot->gradient[lane];
        }
    }
}

/* For a finite beta and a finite value. */
static void backward_sample(const Sample *s, Plan *plan, real weight, real *gradient, Arena *arena) {
  int64_t last = s->steps - 1;
  real *flows =
      memset(AT_LEAST(arena, &plan->flows, real, s->steps * s->width), 0, (size_t)(s->steps * s->width) * sizeof(real));
  flows[last * s->width + s->states - 1] = 1;
  backward_cells(s, s->running, s->states, last, weight, flows, gradient, arena, &plan->ways);
  if (s->steps >= LEAST_STEPS_FOR_SLICES) {
    make_plan(s, plan, arena);
    backward_slices(s, plan, weight, flows, gradient);
    return;
  }
  for (int64_t step = last; step >= 0; step--)
    backward_cells(s, 1, s->running, step, weight, flows, gradient, arena, &plan->ways);
}

#endif
