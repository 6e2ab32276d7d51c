/* One sample's lattice, and the forward-backward recursion in log space, one cell at a time.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. Paths run from the first state at
 * the first step to the last state at the last step. The first `running` states exist at every step, and the other,
 * closing states only at the last. Arcs are listed by target in CSR form, and an arc comes from the state sources[arc],
 * backs[arc] steps earlier.
 *
 * The energy of an arc or a state is a sum of reads. A read packs a table and an offset, or is negative for none. At
 * step t it finds energies[firsts[table] + t * widths[table] + offset]. A table "moves" if its width is not 0, and is
 * otherwise "steady": the same at every step. */
#ifndef EBM_LATTICE_SAMPLE_H
#define EBM_LATTICE_SAMPLE_H

#include "../../../backends/arena.h"
#include "../../../backends/semiring.h"

#define ITEMS(buffer, type) ((type *)(buffer).memory)
#define TABLE_OF(read) ((read) >> 32)
#define OFFSET_OF(read) ((read) & 0xffffffff)

/* A batch; mirrors `Lattices` and its `Automata` in interface.py. `arc_reads` is [arcs, arc_terms], `state_reads` is
 * [states, state_terms], and `firsts` and `widths` are [samples, tables]. */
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

/* A step's values are stored less its `base`, so a long sample loses no digits. The beam drops those above `limit`. */
typedef struct {
  double base, limit;
} Step;

typedef struct {
  const Lattices *all;
  int64_t automaton, steps, states, running, width; /* `width` is the padded length of a row of `values` */
  int64_t moving_tables; /* all tables from this one on are steady */
  const int64_t *arc_starts, *state_reads, *firsts, *widths; /* this sample's parts of the batch's arrays */
  real beta, *values; /* the forward values: [steps, width], after a row of margin */
  Step *at; /* [steps] */
} Sample;

/* Full cache lines, with space for a vector that starts at the last state. native.py has the same formula. */
INLINE int64_t row_width(int64_t states) { return (states + 31) / 16 * 16; }

static Sample sample_of(const Lattices *all, int64_t number, double beta) {
  int64_t automaton = all->automaton_of[number], first = all->state_starts[automaton],
      states = all->state_starts[automaton + 1] - first;
  int64_t moving = all->tables;
  while (moving && !all->widths[number * all->tables + moving - 1]) moving--;
  return (Sample){all, automaton, all->steps[number], states, all->running[automaton], row_width(states), moving,
                  all->arc_starts + first, all->state_reads + first * all->state_terms,
                  all->firsts + number * all->tables, all->widths + number * all->tables, (real)beta, NULL, NULL};
}

INLINE int64_t cells_of(const Sample *s) { return (s->steps + 1) * s->width; }
/* Roughly the operations in a step, which pace the checks for an interrupt. */
INLINE int64_t work_of_step(const Sample *s) { return s->width + s->arc_starts[s->running] - s->arc_starts[0]; }

INLINE int moves(const Sample *s, int64_t read) { return read >= 0 && s->widths[TABLE_OF(read)]; }

INLINE int64_t index_of(const Sample *s, int64_t read, int64_t step) {
  return s->firsts[TABLE_OF(read)] + step * s->widths[TABLE_OF(read)] + OFFSET_OF(read);
}

INLINE double sum_of_reads(const Sample *s, const int64_t *reads, int64_t terms, int64_t step) {
  double sum = 0;
  for (int64_t n = 0; n < terms; n++)
    if (reads[n] >= 0) sum += s->all->energies[index_of(s, reads[n], step)];
  return sum;
}

INLINE void add_to_reads(const Sample *s, const int64_t *reads, int64_t terms, int64_t step, real amount,
                         real *gradient) {
  for (int64_t n = 0; gradient && n < terms; n++)
    if (reads[n] >= 0) gradient[index_of(s, reads[n], step)] += amount;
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

/* The forward value of an arc's source plus the arc's energy; inf if the beam dropped the source. */
INLINE double arriving_by(const Sample *s, int64_t arc, int64_t step) {
  int64_t from = step - s->all->backs[arc];
  if (from < 0) return INFINITY;
  real value = s->values[from * s->width + s->all->sources[arc]];
  if (value == INF || (from < step && value > (real)s->at[from].limit)) return INFINITY;
  return s->at[from].base + value + arc_energy(s, arc, step);
}

/* The arcs into a cell. For a finite beta, `potentials` has each one's probability relative to the best, and `sum`
 * their sum. For beta = inf it has their `arriving_by`. */
typedef struct {
  int64_t first, count, best;
  double minimum, sum, *potentials;
} Incoming;

static Incoming incoming_arcs(const Sample *s, int64_t state, int64_t step, Arena *arena, Buffer *buffer) {
  Incoming incoming = {s->arc_starts[state], s->arc_starts[state + 1] - s->arc_starts[state], 0, INFINITY, 0, NULL};
  leave_if_stopped(arena, 16 * incoming.count);
  incoming.potentials = RESERVE(arena, buffer, double, incoming.count);
  for (int64_t n = 0; n < incoming.count; n++) {
    incoming.potentials[n] = arriving_by(s, incoming.first + n, step);
    if (incoming.potentials[n] < incoming.minimum) incoming.minimum = incoming.potentials[n], incoming.best = n;
  }
  if (s->beta == INF || incoming.minimum == INFINITY) return incoming;
  for (int64_t n = 0; n < incoming.count; n++) {
    double gap = incoming.potentials[n] - incoming.minimum;
    incoming.sum += incoming.potentials[n] = gap == 0 ? 1 : gap < INFINITY ? EXP((real)(-s->beta * gap)) : 0;
  }
  return incoming;
}

/* Sets the forward values of the states from `first` to `stop` at one step. */
static void forward_cells(Sample *s, int64_t first, int64_t stop, int64_t step, Arena *arena, Buffer *buffer) {
  for (int64_t state = first; state < stop; state++) {
    Incoming incoming = incoming_arcs(s, state, step, arena, buffer);
    double value = incoming.sum > 1 ? incoming.minimum - log(incoming.sum) / s->beta : incoming.minimum;
    s->values[step * s->width + state] = (real)(value + state_energy(s, state, step) - s->at[step].base);
  }
}

/* Passes marginals back from some states at one step, and adds to the gradient. `flows` has the shape of the values,
 * and holds the marginal probability of each cell. */
static void backward_cells(const Sample *s, int64_t first, int64_t stop, int64_t step, real weight, real *flows,
                           real *gradient, Arena *arena, Buffer *buffer) {
  const Lattices *all = s->all;
  for (int64_t state = stop - 1; state >= first; state--) {
    real flow = flows[step * s->width + state];
    if (flow == 0) continue;
    add_to_reads(s, reads_of_state(s, state), all->state_terms, step, weight * flow, gradient);
    Incoming incoming = incoming_arcs(s, state, step, arena, buffer);
    for (int64_t n = 0, arc = incoming.first; n < incoming.count && incoming.sum > 0; n++, arc++) {
      if (incoming.potentials[n] == 0) continue;
      real share = (real)(flow * incoming.potentials[n] / incoming.sum);
      flows[(step - all->backs[arc]) * s->width + all->sources[arc]] += share;
      add_to_reads(s, reads_of_arc(s, arc), all->arc_terms, step, weight * share, gradient);
    }
  }
}

/* Runs the backward pass through the closing states. `buffer` takes the flows, [steps, width], of which only the last
 * row is set, and returned. `gradient` may be NULL. */
static real *closing_flows(const Sample *s, real weight, real *gradient, Buffer *buffer, Arena *arena,
                           Buffer *incoming) {
  real *flows = RESERVE(arena, buffer, real, s->steps * s->width), *last = flows + (s->steps - 1) * s->width;
  memset(last, 0, (size_t)s->width * sizeof(real));
  last[s->states - 1] = 1;
  backward_cells(s, s->running, s->states, s->steps - 1, weight, flows, gradient, arena, incoming);
  return last;
}

INLINE double value_of(const Sample *s) {
  return s->steps ? s->at[s->steps - 1].base + s->values[(s->steps - 1) * s->width + s->states - 1] : INFINITY;
}

#endif
