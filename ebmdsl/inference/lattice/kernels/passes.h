/* The forward and the backward pass on one sample: on rescaled probabilities, as a band, in slices, or by cells. */
#ifndef EBM_LATTICE_PASSES_H
#define EBM_LATTICE_PASSES_H

#include "bands.h"
#include "scaled.h"
#include "slice_passes.h"

/* With fewer steps, a layout costs more than it saves. */
#define LEAST_STEPS_FOR_LAYOUTS 3

/* How a sample went forward. native.py has the same. */
enum { PLAIN, PRUNED, SCALED };

/* Which sample a layout was made for. Later ones use it too, if they are alike. */
typedef struct {
  const int64_t *arc_starts, *firsts, *widths;
  int is_possible;
} Use;

typedef struct {
  Use markov_use, band_use, slices_use;
  Markov markov;
  Band band;
  Slices slices;
} Layouts;

typedef struct {
  Layouts **layouts; /* for each automaton if samples share them, and else for all */
  Scaled scaled;
  Buffer ways, flows;
} Passes;

static Layouts *layouts_for(const Sample *s, Passes *passes, Arena *arena) {
  int is_shared = s->all->samples > s->all->automata;
  if (!passes->layouts) passes->layouts = TAKE(arena, Layouts *, is_shared ? s->all->automata : 1);
  Layouts **own = passes->layouts + (is_shared ? s->automaton : 0);
  return *own ? *own : (*own = TAKE(arena, Layouts, 1));
}

/* Whether the layout must be made again for this sample, which it then belongs to. */
static int is_stale(Use *use, const Sample *s) {
  int is_alike = use->arc_starts == s->arc_starts;
  for (int64_t table = 0; is_alike && table < s->all->tables; table++)
    is_alike = use->widths[table] == s->widths[table] && (s->widths[table] || use->firsts[table] == s->firsts[table]);
  use->arc_starts = s->arc_starts, use->firsts = s->firsts, use->widths = s->widths;
  return !is_alike;
}

/* This and the next two give NULL where that layout does not serve. */
static const Markov *markov_for(const Sample *s, Passes *passes, Arena *arena) {
  if (s->steps < LEAST_STEPS_FOR_LAYOUTS || s->beta == INF) return NULL;
  Layouts *own = layouts_for(s, passes, arena);
  if (is_stale(&own->markov_use, s)) own->markov_use.is_possible = make_markov(s, &own->markov, arena);
  return own->markov_use.is_possible ? &own->markov : NULL;
}

static Band *band_for(const Sample *s, Passes *passes, Arena *arena) {
  if (s->steps < LEAST_STEPS_FOR_LAYOUTS || s->beta < INF) return NULL;
  Layouts *own = layouts_for(s, passes, arena);
  if (is_stale(&own->band_use, s)) own->band_use.is_possible = make_band(s, &own->band, arena);
  return own->band_use.is_possible ? &own->band : NULL;
}

static Slices *slices_for(const Sample *s, Passes *passes, Arena *arena) {
  if (s->steps < LEAST_STEPS_FOR_LAYOUTS) return NULL;
  Layouts *own = layouts_for(s, passes, arena);
  if (is_stale(&own->slices_use, s) || s->steps > own->slices.most_steps) make_slices(s, &own->slices, arena);
  return &own->slices;
}

static real cells_step(Sample *s, int64_t step, Arena *arena, Buffer *ways) {
  forward_cells(s, 1, s->running, step, arena, ways);
  real least = INF, *values = s->values + step * s->width;
  for (int64_t state = 1; state < s->running; state++) least = values[state] < least ? values[state] : least;
  return least;
}

/* Returns whether the beam dropped a cell. */
static int forward_steps(Sample *s, Slices *plan, double beam, Arena *arena, Buffer *ways) {
  int is_pruned = 0;
  double base = 0;
  for (int64_t step = 0; step < s->steps; step++) {
    leave_if_stopped(arena, work_of_step(s));
    real *values = s->values + step * s->width;
    for (int64_t state = 0; state < s->width; state += LANES) *(vec *)(values + state) = splat(INF);
    if (!step) values[0] = 0;
    s->at[step].base = base;
    real least = plan ? slices_step(s, plan, step, beam < INFINITY) : cells_step(s, step, arena, ways);
    s->at[step].limit = least + beam;
    if (least < INF) base += least;
    for (int64_t state = 1; beam < INFINITY && !is_pruned && step + 1 < s->steps && state < s->running; state++)
      is_pruned = values[state] < INF && values[state] > (real)s->at[step].limit;
  }
  return is_pruned;
}

/* Fills in all the values. Only slices and cells can skip what a beam drops. */
static int forward_sample(Sample *s, Passes *passes, double beam, Arena *arena) {
  Band *band = beam == INFINITY ? band_for(s, passes, arena) : NULL;
  int is_pruned = 0;
  if (band) forward_band(s, band, arena);
  else is_pruned = forward_steps(s, slices_for(s, passes, arena), beam, arena, &passes->ways);
  if (s->steps) forward_cells(s, s->running, s->states, s->steps - 1, arena, &passes->ways);
  return is_pruned && value_of(s) == INFINITY ? forward_sample(s, passes, INFINITY, arena) : is_pruned;
}

/* Finds the value, and what the backward pass needs. */
static int reduce_sample(Sample *s, Passes *passes, double beam, int is_kept, Arena *arena) {
  const Markov *markov = beam == INFINITY ? markov_for(s, passes, arena) : NULL;
  if (markov && forward_scaled(s, markov, &passes->scaled, is_kept, arena, &passes->ways)) return SCALED;
  return forward_sample(s, passes, beam, arena) ? PRUNED : PLAIN;
}

/* For a finite beta and a finite value. */
static void backward_sample(const Sample *s, Passes *passes, int method, real weight, real *gradient, Arena *arena) {
  real *flows = AT_LEAST(arena, &passes->flows, real, s->steps * s->width);
  if (method != SCALED) memset(flows, 0, (size_t)(s->steps * s->width) * sizeof(real));
  closing_flows(s, weight, gradient, &passes->flows, arena, &passes->ways);
  if (method == SCALED) {
    Layouts *own = layouts_for(s, passes, arena);
    if (is_stale(&own->markov_use, s)) find_kinds(s, &own->markov, arena);
    backward_scaled(s, &own->markov, weight, gradient, arena);
    return;
  }
  Slices *slices = slices_for(s, passes, arena);
  if (slices) backward_slices(s, slices, weight, flows, gradient, arena);
  for (int64_t step = s->steps - 1; !slices && step >= 0; step--)
    backward_cells(s, 1, s->running, step, weight, flows, gradient, arena, &passes->ways);
}

#endif
