/* The forward and the backward pass on one lattice, and the choice of their algorithm.
 *
 * Sums over automata like a hidden Markov model's take scaled forward-backward (scaled.h). Everything else runs in
 * log space: on vectors of states (slices.h), or for few steps cell by cell (sample.h). The first two need a layout of
 * the arcs, which is cached between samples.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. Running states exist at every
 * step, and closing states only at the last. A flow is the marginal probability of a cell. */
#ifndef EBM_LATTICE_PASSES_H
#define EBM_LATTICE_PASSES_H

#include "scaled.h"
#include "slice_passes.h"

/* With fewer steps, a layout costs more than it saves. */
#define MIN_STEPS_FOR_LAYOUTS 3

/* The method of a sample's forward pass: on energies, the same with cells dropped by the beam, or on scaled
 * probabilities. native.py has the same numbers. */
enum { PLAIN, PRUNED, SCALED };

/* Identifies the sample that a layout was made for. Later samples reuse it if they match. */
typedef struct {
  const int64_t *arc_starts, *firsts, *widths;
  int is_possible; /* the automaton suits this layout */
} LayoutKey;

typedef struct {
  LayoutKey markov_key, slices_key;
  Markov markov;
  Slices slices;
} Layouts;

/* The cached layouts and the workspace that the samples of one call share. */
typedef struct {
  Layouts **layouts; /* for each automaton if samples share them, and else for all */
  Scaled scaled;
  Buffer incoming, flows; /* scratch for the arcs into one cell; and the flows, [steps, width] */
} Passes;

static Layouts *layouts_for(const Sample *s, Passes *passes, Arena *arena) {
  int is_shared = s->all->samples > s->all->automata;
  if (!passes->layouts) passes->layouts = ALLOC(arena, Layouts *, is_shared ? s->all->automata : 1);
  Layouts **layouts = passes->layouts + (is_shared ? s->automaton : 0);
  return *layouts ? *layouts : (*layouts = ALLOC(arena, Layouts, 1));
}

/* Whether the layout must be made again for this sample. Either way the key becomes this sample's. */
static int is_stale(LayoutKey *key, const Sample *s) {
  int is_alike = key->arc_starts == s->arc_starts;
  for (int64_t table = 0; is_alike && table < s->all->tables; table++)
    is_alike = key->widths[table] == s->widths[table] && (s->widths[table] || key->firsts[table] == s->firsts[table]);
  key->arc_starts = s->arc_starts, key->firsts = s->firsts, key->widths = s->widths;
  return !is_alike;
}

/* This and the next give NULL where that layout does not serve. */
static const Markov *markov_for(const Sample *s, Passes *passes, Arena *arena) {
  if (s->steps < MIN_STEPS_FOR_LAYOUTS || s->beta == INF) return NULL;
  Layouts *layouts = layouts_for(s, passes, arena);
  if (is_stale(&layouts->markov_key, s)) layouts->markov_key.is_possible = make_markov(s, &layouts->markov, arena);
  return layouts->markov_key.is_possible ? &layouts->markov : NULL;
}

static Slices *slices_for(const Sample *s, Passes *passes, Arena *arena) {
  if (s->steps < MIN_STEPS_FOR_LAYOUTS) return NULL;
  Layouts *layouts = layouts_for(s, passes, arena);
  if (is_stale(&layouts->slices_key, s) || s->steps > layouts->slices.max_steps)
    make_slices(s, &layouts->slices, arena);
  return &layouts->slices;
}

/* Computes one step cell by cell, and returns its minimum. */
static real cells_step(Sample *s, int64_t step, Arena *arena, Buffer *incoming) {
  forward_cells(s, 1, s->running, step, arena, incoming);
  real minimum = INF, *values = s->values + step * s->width;
  for (int64_t state = 1; state < s->running; state++) minimum = values[state] < minimum ? values[state] : minimum;
  return minimum;
}

/* Fills in the running states, on the slices of `plan`, or cell by cell if that is NULL. Returns whether the beam
 * dropped a cell. */
static int forward_steps(Sample *s, Slices *plan, double beam, Arena *arena, Buffer *incoming) {
  int is_pruned = 0;
  double base = 0;
  for (int64_t step = 0; step < s->steps; step++) {
    leave_if_stopped(arena, work_of_step(s));
    real *values = s->values + step * s->width;
    for (int64_t state = 0; state < s->width; state += LANES) *(vec *)(values + state) = splat(INF);
    if (!step) values[0] = 0;
    s->at[step].base = base;
    real minimum = plan ? slices_step(s, plan, step, beam < INFINITY) : cells_step(s, step, arena, incoming);
    s->at[step].limit = minimum + beam;
    if (minimum < INF) base += minimum;
    for (int64_t state = 1; beam < INFINITY && !is_pruned && step + 1 < s->steps && state < s->running; state++)
      is_pruned = values[state] < INF && values[state] > (real)s->at[step].limit;
  }
  return is_pruned;
}

/* Fills in all the values, and returns whether the beam dropped a cell. If the beam leaves no path, the sample is
 * done again without it. */
static int forward_sample(Sample *s, Passes *passes, double beam, Arena *arena) {
  const int is_pruned = forward_steps(s, slices_for(s, passes, arena), beam, arena, &passes->incoming);
  if (s->steps) forward_cells(s, s->running, s->states, s->steps - 1, arena, &passes->incoming);
  return is_pruned && value_of(s) == INFINITY ? forward_sample(s, passes, INFINITY, arena) : is_pruned;
}

/* Finds the value, and what the backward pass needs. Returns the method. */
static int reduce_sample(Sample *s, Passes *passes, double beam, int is_saved, Arena *arena) {
  const Markov *markov = beam == INFINITY ? markov_for(s, passes, arena) : NULL;
  if (markov && forward_scaled(s, markov, &passes->scaled, is_saved, arena, &passes->incoming)) return SCALED;
  return forward_sample(s, passes, beam, arena) ? PRUNED : PLAIN;
}

/* Adds `weight` times the marginals to `gradient`, for a finite beta and a finite value. */
static void backward_sample(const Sample *s, Passes *passes, int method, real weight, real *gradient, Arena *arena) {
  real *flows = RESERVE(arena, &passes->flows, real, s->steps * s->width);
  if (method != SCALED) memset(flows, 0, (size_t)(s->steps * s->width) * sizeof(real));
  closing_flows(s, weight, gradient, &passes->flows, arena, &passes->incoming);
  if (method == SCALED) {
    Layouts *layouts = layouts_for(s, passes, arena);
    if (is_stale(&layouts->markov_key, s)) find_kinds(s, &layouts->markov, arena);
    backward_scaled(s, &layouts->markov, weight, gradient, arena);
    return;
  }
  Slices *slices = slices_for(s, passes, arena);
  if (slices) backward_slices(s, slices, weight, flows, gradient, arena);
  for (int64_t step = s->steps - 1; !slices && step >= 0; step--)
    backward_cells(s, 1, s->running, step, weight, flows, gradient, arena, &passes->incoming);
}

#endif
