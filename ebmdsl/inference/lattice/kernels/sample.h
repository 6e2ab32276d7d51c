/* One sample's lattice, and the recursion on single cells. See interface.py. */
#ifndef EBM_LATTICE_SAMPLE_H
#define EBM_LATTICE_SAMPLE_H

#include "../../../backends/arena.h"
#include "../../../backends/semiring.h"

#define ITEMS(buffer, type) ((type *)(buffer).memory)
#define TABLE_OF(read) ((read) >> 32)
#define PLACE_OF(read) ((read) & 0xffffffff)

typedef struct {
  int64_t samples, tables, automata, arc_terms, state_terms;
  const int64_t *state_starts;
  const int32_t *running;
  const int64_t *arc_starts;
  const int32_t *sources, *backs;
  const int64_t *arc_reads, *state_reads, *automaton_of, *steps;
  const real *energies;
  const int64_t *firsts, *widths;
} Lattices;

/* A step's values are kept less its `base`, so a long sample loses no digits. The beam drops those above `limit`. */
typedef struct {
  double base, limit;
} Step;

typedef struct {
  const Lattices *all;
  int64_t automaton, steps, states, running, width;
  int64_t moving_tables; /* none from this one on moves */
  const int64_t *arc_starts, *state_reads, *firsts, *widths;
  real beta, *values; /* [steps, width], after a row of margin */
  Step *at;
} Sample;

/* Whole lines, with room for a vector that starts at the last state. native.py has the same. */
INLINE int64_t row_width(int64_t states) { return (states + 31) / 16 * 16; }

static Sample sample_of(const Lattices *all, int64_t number, double beta) {
  int64_t own = all->automaton_of[number], first = all->state_starts[own], states = all->state_starts[own + 1] - first;
  int64_t moving = all->tables;
  while (moving && !all->widths[number * all->tables + moving - 1]) moving--;
  return (Sample){all, own, all->steps[number], states, all->running[own], row_width(states), moving,
                  all->arc_starts + first, all->state_reads + first * all->state_terms,
                  all->firsts + number * all->tables, all->widths + number * all->tables, (real)beta, NULL, NULL};
}

INLINE int64_t cells_of(const Sample *s) { return (s->steps + 1) * s->width; }
INLINE int64_t work_of_step(const Sample *s) { return s->width + s->arc_starts[s->running] - s->arc_starts[0]; }

INLINE int moves(const Sample *s, int64_t read) { return read >= 0 && s->widths[TABLE_OF(read)]; }

INLINE int64_t place_of(const Sample *s, int64_t read, int64_t step) {
  return s->firsts[TABLE_OF(read)] + step * s->widths[TABLE_OF(read)] + PLACE_OF(read);
}

INLINE double sum_of_reads(const Sample *s, const int64_t *reads, int64_t terms, int64_t step) {
  double sum = 0;
  for (int64_t n = 0; n < terms; n++)
    if (reads[n] >= 0) sum += s->all->energies[place_of(s, reads[n], step)];
  return sum;
}

INLINE void add_to_reads(const Sample *s, const int64_t *reads, int64_t terms, int64_t step, real amount,
                         real *gradient) {
  for (int64_t n = 0; gradient && n < terms; n++)
    if (reads[n] >= 0) gradient[place_of(s, reads[n], step)] += amount;
}

INLINE const int64_t *reads_of_arc(const Sample *s, int64_t arc) { return s->all->arc_reads + arc * s->all->arc_terms; }
INLINE const int64_t *reads_of_state(const Sample *s, int64_t state) {
  return s->state_reads + state * s->all->state_terms;
}

INLINE double arc_energy(const Sample *s, int64_t arc, int64_t step) {
  return sum_of_reads(s, reads_of_arc(s, arc), s->all->arc_terms, step);
}

INLINE double state_energy(const Sample *s, int64_t state, int64_t step) {
  return sum_of_reads(s, reads_of_state(s, state), s->all->state_terms, step);
}

INLINE double arriving_by(const Sample *s, int64_t arc, int64_t step) {
  int64_t from = step - s->all->backs[arc];
  if (from < 0) return INFINITY;
  real value = s->values[from * s->width + s->all->sources[arc]];
  if (value == INF || (from < step && value > (real)s->at[from].limit)) return INFINITY;
  return s->at[from].base + value + arc_energy(s, arc, step);
}

/* The ways into a cell. For a finite beta, `odds` has each one's, beside the best. */
typedef struct {
  int64_t first, count, best;
  double least, total, *odds;
} Ways;

static Ways ways_into(const Sample *s, int64_t state, int64_t step, Arena *arena, Buffer *buffer) {
  Ways ways = {s->arc_starts[state], s->arc_starts[state + 1] - s->arc_starts[state], 0, INFINITY, 0, NULL};
  leave_if_stopped(arena, 16 * ways.count);
  ways.odds = AT_LEAST(arena, buffer, double, ways.count);
  for (int64_t n = 0; n < ways.count; n++) {
    ways.odds[n] = arriving_by(s, ways.first + n, step);
    if (ways.odds[n] < ways.least) ways.least = ways.odds[n], ways.best = n;
  }
  if (s->beta == INF || ways.least == INFINITY) return ways;
  for (int64_t n = 0; n < ways.count; n++) {
    double gap = ways.odds[n] - ways.least;
    ways.total += ways.odds[n] = gap == 0 ? 1 : gap < INFINITY ? EXP((real)(-s->beta * gap)) : 0;
  }
  return ways;
}

static void forward_cells(Sample *s, int64_t first, int64_t stop, int64_t step, Arena *arena, Buffer *buffer) {
  for (int64_t state = first; state < stop; state++) {
    Ways ways = ways_into(s, state, step, arena, buffer);
    double value = ways.total > 1 ? ways.least - log(ways.total) / s->beta : ways.least;
    s->values[step * s->width + state] = (real)(value + state_energy(s, state, step) - s->at[step].base);
  }
}

/* `flows` has the shape of the values, and holds the probability of each cell. */
static void backward_cells(const Sample *s, int64_t first, int64_t stop, int64_t step, real weight, real *flows,
                           real *gradient, Arena *arena, Buffer *buffer) {
  const Lattices *all = s->all;
  for (int64_t state = stop - 1; state >= first; state--) {
    real flow = flows[step * s->width + state];
    if (flow == 0) continue;
    add_to_reads(s, reads_of_state(s, state), all->state_terms, step, weight * flow, gradient);
    Ways ways = ways_into(s, state, step, arena, buffer);
    for (int64_t n = 0, arc = ways.first; n < ways.count && ways.total > 0; n++, arc++) {
      if (ways.odds[n] == 0) continue;
      real share = (real)(flow * ways.odds[n] / ways.total);
      flows[(step - all->backs[arc]) * s->width + all->sources[arc]] += share;
      add_to_reads(s, reads_of_arc(s, arc), all->arc_terms, step, weight * share, gradient);
    }
  }
}

/* Goes back through the closing states, and returns the last step's row of flows, which `buffer` has in its place among
 * the others. `gradient` may be NULL. */
static real *closing_flows(const Sample *s, real weight, real *gradient, Buffer *buffer, Arena *arena, Buffer *ways) {
  real *flows = AT_LEAST(arena, buffer, real, s->steps * s->width), *last = flows + (s->steps - 1) * s->width;
  memset(last, 0, (size_t)s->width * sizeof(real));
  last[s->states - 1] = 1;
  backward_cells(s, s->running, s->states, s->steps - 1, weight, flows, gradient, arena, ways);
  return last;
}

INLINE double value_of(const Sample *s) {
  return s->steps ? s->at[s->steps - 1].base + s->values[(s->steps - 1) * s->width + s->states - 1] : INFINITY;
}

#endif
