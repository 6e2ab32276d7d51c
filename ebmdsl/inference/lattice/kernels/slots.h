/* Arcs laid out for vectors, once for all the steps of a sample. A slot holds an arc, or a state, in each lane. */
#ifndef EBM_LATTICE_SLOTS_H
#define EBM_LATTICE_SLOTS_H

#include "sample.h"

enum { SCATTERED, IN_A_ROW, ONE_PLACE };
#define UNUSED_LANE (-1)
/* A state this unlikely passes nothing back. That is far below the rounding of a total, and lets vectors be skipped. */
#define NO_FLOW ((real)(sizeof(real) == 4 ? 1e-12 : 1e-200))

/* A place for each lane. */
typedef struct {
  int32_t at[LANES], form;
} Picks;

typedef struct {
  vec steady;                   /* the part of the energy that is the same at each step; inf in an unused lane */
  vec gradient;                 /* of that part */
  int32_t first_moving, moving; /* its picks from the step's row */
  int32_t back, terms, has_steady_reads;
  Picks sources;
  const int64_t *reads[LANES];
} Slot;

/* A step's `row` has the entries of all tables that move, each from its offset on. */
typedef struct {
  Buffer slots, picks, offsets, row, row_gradient;
  int64_t count, pick_count, row_length;
} Slots;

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

static void empty_slots(const Sample *s, Slots *slots, Arena *arena) {
  int64_t *offsets = AT_LEAST(arena, &slots->offsets, int64_t, s->all->tables);
  slots->count = slots->pick_count = 0, slots->row_length = LANES;
  for (int64_t table = 0; table < s->all->tables; table++)
    offsets[table] = slots->row_length, slots->row_length += (s->widths[table] + LANES - 1) / LANES * LANES;
  AT_LEAST(arena, &slots->row, real, slots->row_length + LANES);
  AT_LEAST(arena, &slots->row_gradient, real, slots->row_length + LANES);
}

/* `reads` is NULL in unused lanes. Place 0 of a step's row holds 0. */
static Slot *add_slot(const Sample *s, Slots *slots, const int64_t *const *reads, int64_t terms, Arena *arena) {
  Slot *slot = AT_LEAST(arena, &slots->slots, Slot, slots->count + 1) + slots->count;
  Picks *picks = AT_LEAST(arena, &slots->picks, Picks, slots->pick_count + terms) + slots->pick_count;
  slot->gradient = splat(0), slot->first_moving = (int32_t)slots->pick_count, slot->terms = (int32_t)terms;
  slot->moving = slot->back = slot->has_steady_reads = 0;
  for (int lane = 0; lane < LANES; lane++) {
    real steady = reads[lane] ? 0 : INF;
    for (int64_t n = 0, moving = 0; reads[lane] && n < terms; n++) {
      int64_t read = reads[lane][n];
      if (read < 0) continue;
      if (!s->widths[TABLE_OF(read)]) {
        steady += s->all->energies[place_of(s, read, 0)], slot->has_steady_reads = 1;
        continue;
      }
      if (moving == slot->moving) {
        for (int other = 0; other < LANES; other++) picks[moving].at[other] = reads[other] ? 0 : UNUSED_LANE;
        slot->moving++;
      }
      picks[moving++].at[lane] = (int32_t)(ITEMS(slots->offsets, int64_t)[TABLE_OF(read)] + PLACE_OF(read));
    }
    slot->steady[lane] = steady, slot->reads[lane] = reads[lane];
  }
  for (int n = 0; n < slot->moving; n++) settle(picks + n);
  slots->count++, slots->pick_count += slot->moving;
  return slot;
}

INLINE void load_row(const Sample *s, Slots *slots, int64_t step) {
  for (int64_t table = 0; table < s->moving_tables; table++) {
    int64_t width = s->widths[table];
    const real *from = s->all->energies + s->firsts[table] + step * width;
    vec *to = (vec *)(ITEMS(slots->row, real) + ITEMS(slots->offsets, int64_t)[table]);
    for (int64_t n = 0; n < width; n += LANES) *to++ = load_first(from + n, width - n);
  }
}

INLINE vec slot_energy(const Slots *slots, const Slot *slot) {
  vec energy = slot->steady;
  const Picks *picks = ITEMS(slots->picks, Picks) + slot->first_moving;
  for (int n = 0; n < slot->moving; n++) energy += picked(ITEMS(slots->row, real), picks + n);
  return energy;
}

INLINE void add_to_slot(Slots *slots, Slot *slot, vec flow) {
  const Picks *picks = ITEMS(slots->picks, Picks) + slot->first_moving;
  slot->gradient += flow;
  for (int n = 0; n < slot->moving; n++) add_picked(ITEMS(slots->row_gradient, real), picks + n, flow);
}

/* This and the next move what `add_to_slot` has gathered to the tables' gradient, and leave zeros. */
INLINE void add_row_gradient(const Sample *s, Slots *slots, int64_t step, real weight, real *gradient) {
  for (int64_t table = 0; table < s->moving_tables; table++) {
    int64_t width = s->widths[table];
    real *to = gradient + s->firsts[table] + step * width;
    vec *from = (vec *)(ITEMS(slots->row_gradient, real) + ITEMS(slots->offsets, int64_t)[table]);
    for (int64_t n = 0; n < width; n += LANES, *from++ = splat(0))
      store_first(to + n, load_first(to + n, width - n) + weight * *from, width - n);
  }
}

static void add_steady_gradient(const Sample *s, Slots *slots, real weight, real *gradient) {
  for (Slot *slot = ITEMS(slots->slots, Slot), *stop = slot + slots->count; slot < stop; slot++) {
    for (int lane = 0; slot->has_steady_reads && lane < LANES; lane++)
      for (int term = 0; slot->reads[lane] && term < slot->terms; term++) {
        int64_t read = slot->reads[lane][term];
        if (read >= 0 && !s->widths[TABLE_OF(read)]) gradient[place_of(s, read, 0)] += weight * slot->gradient[lane];
      }
    slot->gradient = splat(0);
  }
}

/* The first `count` flows, less those that are too small to matter. */
INLINE vec noticeable(vec flows, int64_t count) {
  return pick((lane_numbers() < (lane_bits)count) & (mask)(flows > splat(NO_FLOW)), flows, splat(0));
}

#define SHIFTED(x, filler, n) WINDOW(filler, x, ((LANES - n) & (LANES - 1)))
#define DOUBLINGS(step) step(1) step(2) step(4) step(8)

/* values[i] = min(values[i], values[i - 1] + costs[i]), from `carry` on, by doubling. */
INLINE vec least_along_link(vec values, vec costs, vec carry) {
#define LEAST_OF(n) \
  if (n < LANES) values = lesser(values, SHIFTED(values, splat(INF), n) + costs), costs += SHIFTED(costs, splat(0), n);
  DOUBLINGS(LEAST_OF)
  return lesser(values, carry + costs);
}

/* The same with soft minima. Beside the least energies the odds follow a linear recursion, so the doubling takes no
 * exponentials. */
INLINE vec along_link(vec values, vec costs, vec carry, real beta) {
  vec least = least_along_link(values, costs, carry);
  if (beta == INF) return least;
  vec sums = exp_or_zero((least - values) * beta);
  vec shares = exp_or_zero(lesser(splat(0), (least - (SHIFTED(least, carry, 1) + costs)) * beta));
#define SUM_OF(n) \
  if (n < LANES) sums += SHIFTED(sums, splat(0), n) * shares, shares *= SHIFTED(shares, splat(1), n);
  DOUBLINGS(SUM_OF)
  return softened(least, sums + shares, beta);
}

/* Each lane passes its share of its flow to the one before. `passed` comes into the last, and leaves the first. */
INLINE vec back_along_link(vec flows, vec shares, real *passed) {
  UNROLL for (int lane = LANES - 1; lane >= 0; lane--) *passed = (flows[lane] += *passed) * shares[lane];
  return flows;
}

#endif
