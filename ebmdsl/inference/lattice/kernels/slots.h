/* Slots: arcs or states of an automaton, one in each SIMD lane, laid out once for all the steps of a sample.
 *
 * A lattice repeats the automaton for some steps. The energy of an arc or a state is a sum of reads. A read names an
 * entry of a table of energies. It "moves" if the table has a row for each step, and is otherwise "steady".
 *
 * A slot's steady part is summed in advance, and its moving part is gathered from the current step's row of energies. A
 * flow is a marginal probability. The prefix scans at the end follow arcs from each lane to the next. */
#ifndef EBM_LATTICE_SLOTS_H
#define EBM_LATTICE_SLOTS_H

#include "sample.h"

enum { SCATTERED, CONTIGUOUS, BROADCAST };
#define UNUSED_LANE (-1)
/* A state whose marginal is below this passes nothing back. That is far below rounding, and lets vectors be skipped. */
#define MIN_FLOW ((real)(sizeof(real) == 4 ? 1e-12 : 1e-200))

/* The index of each lane in a gather or a scatter. `form` says whether a plain load or a broadcast will do. */
typedef struct {
  int32_t at[LANES], form;
} Indices;

typedef struct {
  vec steady;                   /* the part of the energy that is the same at each step; inf in an unused lane */
  vec gradient;                 /* of that part */
  int32_t first_moving, moving; /* its range of `indices`, which gather from the step's row */
  /* the steps that its arcs go back; the reads in a lane; whether any is steady */
  int32_t back, terms, has_steady_reads;
  Indices sources; /* the state that each arc leaves */
  const int64_t *reads[LANES];
} Slot;

/* All slots of a layout: `count` of `Slot` and `index_count` of `Indices`. `row` has the current step's entries of all
 * tables that move, each from its entry of `offsets` on, and `row_gradient` has their gradient. */
typedef struct {
  Buffer slots, indices, offsets, row, row_gradient;
  int64_t count, index_count, row_length;
} Slots;

INLINE vec gather(const real *from, const Indices *indices) {
  if (indices->form == CONTIGUOUS) return load_unaligned(from + indices->at[0]);
  if (indices->form == BROADCAST) return splat(from[indices->at[0]]);
  vec x = splat(0);
  _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++) x[lane] = from[indices->at[lane]];
  return x;
}

INLINE void scatter_add(real *to, const Indices *indices, vec x) {
  if (indices->form == CONTIGUOUS) {
    x += load_unaligned(to + indices->at[0]);
    memcpy(to + indices->at[0], &x, sizeof x);
  } else if (indices->form == BROADCAST) {
    to[indices->at[0]] += sum_lanes(x);
  } else {
    _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++) to[indices->at[lane]] += x[lane];
  }
}

/* Finds the form, and gives the unused lanes indices that fit it. Arrays are padded, so a vector may start at any
 * index. */
static void classify(Indices *indices) {
  int used = 0;
  while (indices->at[used] == UNUSED_LANE) used++;
  int32_t index = indices->at[used], is_contiguous = index >= used, is_broadcast = 1;
  for (int lane = used; lane < LANES; lane++) {
    if (indices->at[lane] == UNUSED_LANE) continue;
    is_contiguous &= indices->at[lane] == index + lane - used;
    is_broadcast &= indices->at[lane] == index;
  }
  indices->form = is_broadcast ? BROADCAST : is_contiguous ? CONTIGUOUS : SCATTERED;
  for (int lane = 0; lane < LANES; lane++)
    if (indices->at[lane] == UNUSED_LANE) indices->at[lane] = indices->form == CONTIGUOUS ? index + lane - used : index;
}

static void clear_slots(const Sample *s, Slots *slots, Arena *arena) {
  int64_t *offsets = RESERVE(arena, &slots->offsets, int64_t, s->all->tables);
  slots->count = slots->index_count = 0, slots->row_length = LANES;
  for (int64_t table = 0; table < s->all->tables; table++)
    offsets[table] = slots->row_length, slots->row_length += (s->widths[table] + LANES - 1) / LANES * LANES;
  RESERVE(arena, &slots->row, real, slots->row_length + LANES);
  RESERVE(arena, &slots->row_gradient, real, slots->row_length + LANES);
}

/* Appends a slot. `reads` has each lane's reads, or NULL in an unused lane. Entry 0 of a step's row holds 0. */
static Slot *add_slot(const Sample *s, Slots *slots, const int64_t *const *reads, int64_t terms, Arena *arena) {
  Slot *slot = RESERVE(arena, &slots->slots, Slot, slots->count + 1) + slots->count;
  Indices *indices = RESERVE(arena, &slots->indices, Indices, slots->index_count + terms) + slots->index_count;
  slot->gradient = splat(0), slot->first_moving = (int32_t)slots->index_count, slot->terms = (int32_t)terms;
  slot->moving = slot->back = slot->has_steady_reads = 0;
  for (int lane = 0; lane < LANES; lane++) {
    real steady = reads[lane] ? 0 : INF;
    for (int64_t n = 0, moving = 0; reads[lane] && n < terms; n++) {
      int64_t read = reads[lane][n];
      if (read < 0) continue;
      if (!s->widths[TABLE_OF(read)]) {
        steady += s->all->energies[index_of(s, read, 0)], slot->has_steady_reads = 1;
        continue;
      }
      if (moving == slot->moving) {
        for (int other = 0; other < LANES; other++) indices[moving].at[other] = reads[other] ? 0 : UNUSED_LANE;
        slot->moving++;
      }
      indices[moving++].at[lane] = (int32_t)(ITEMS(slots->offsets, int64_t)[TABLE_OF(read)] + OFFSET_OF(read));
    }
    slot->steady[lane] = steady, slot->reads[lane] = reads[lane];
  }
  for (int n = 0; n < slot->moving; n++) classify(indices + n);
  slots->count++, slots->index_count += slot->moving;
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
  const Indices *indices = ITEMS(slots->indices, Indices) + slot->first_moving;
  for (int n = 0; n < slot->moving; n++) energy += gather(ITEMS(slots->row, real), indices + n);
  return energy;
}

INLINE void add_to_slot(Slots *slots, Slot *slot, vec flow) {
  const Indices *indices = ITEMS(slots->indices, Indices) + slot->first_moving;
  slot->gradient += flow;
  for (int n = 0; n < slot->moving; n++) scatter_add(ITEMS(slots->row_gradient, real), indices + n, flow);
}

/* This and the next move what `add_to_slot` has accumulated to the tables' gradient, and leave zeros. */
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
        if (read >= 0 && !s->widths[TABLE_OF(read)]) gradient[index_of(s, read, 0)] += weight * slot->gradient[lane];
      }
    slot->gradient = splat(0);
  }
}

/* The first `count` flows, with 0 for those below MIN_FLOW and in the other lanes. */
INLINE vec drop_negligible(vec flows, int64_t count) {
  return blend((lane_numbers() < (lane_bits)count) & (mask)(flows > splat(MIN_FLOW)), flows, splat(0));
}

/* `x` moved up by n lanes, with `filler` in the lowest. */
#define SHIFTED(x, filler, n) WINDOW(filler, x, ((LANES - n) & (LANES - 1)))
#define DOUBLINGS(step) step(1) step(2) step(4) step(8)

/* values[i] = min(values[i], values[i - 1] + costs[i]), with `carry` as values[-1]: a prefix scan by doubling. */
INLINE vec min_scan(vec values, vec costs, vec carry) {
#define MIN_OF(n) \
  if (n < LANES) values = vec_min(values, SHIFTED(values, splat(INF), n) + costs), costs += SHIFTED(costs, splat(0), n);
  DOUBLINGS(MIN_OF)
  return vec_min(values, carry + costs);
}

/* The same with soft minima. Relative to the minima, the probabilities follow a linear recursion, so the doubling takes
 * no exponentials. */
INLINE vec soft_min_scan(vec values, vec costs, vec carry, real beta) {
  vec minimum = min_scan(values, costs, carry);
  if (beta == INF) return minimum;
  vec sums = exp_or_zero((minimum - values) * beta);
  vec shares = exp_or_zero(vec_min(splat(0), (minimum - (SHIFTED(minimum, carry, 1) + costs)) * beta));
#define SUM_OF(n) \
  if (n < LANES) sums += SHIFTED(sums, splat(0), n) * shares, shares *= SHIFTED(shares, splat(1), n);
  DOUBLINGS(SUM_OF)
  return vec_finish_soft_min(minimum, sums + shares, beta);
}

/* The reverse of the scan: each lane passes its share of its flow to the one before. `passed` comes into the last lane,
 * and leaves the first. */
INLINE vec scan_backward(vec flows, vec shares, real *passed) {
  UNROLL for (int lane = LANES - 1; lane >= 0; lane--) *passed = (flows[lane] += *passed) * shares[lane];
  return flows;
}

#endif
