/* Inference on lattices: the entry points for (soft) minima over paths, their gradients, and the best or random paths.
 *
 * sample.h defines a lattice and its layout, passes.h chooses the algorithm for each sample, and traceback.h finds
 * paths.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. */
#include "passes.h"
#include "traceback.h"

/* The workspace that the samples of one call share. */
typedef struct {
  Passes passes;
  Search search; /* for the n best paths */
  Buffer values, steps; /* the forward values and the `Step`s of the sample under way, if they are not saved */
} Work;

/* Runs the statements with `arena` and `work`, and returns the status. Running out of memory jumps out of them. */
#define WITH_ARENA(...)                  \
  Arena arena = {0};                     \
  unsigned before = flush_subnormals();  \
  int status = EBM_OK;                   \
  if (setjmp(arena.failure)) {           \
    status = EBM_NO_MEMORY;              \
  } else {                               \
    Work *work = ALLOC(&arena, Work, 1); \
    __VA_ARGS__                          \
  }                                      \
  restore_subnormals(before);            \
  return free_arena(&arena, status)

/* Gives a sample storage that the next sample reuses. */
static Sample in_scratch(Sample s, Work *work, Arena *arena) {
  s.values = RESERVE(arena, &work->values, real, cells_of(&s)) + s.width;
  s.at = RESERVE(arena, &work->steps, Step, s.steps);
  return s;
}

/* Gives a sample the next part of the storage that is saved for the backward pass: its values, and a number for each
 * arc. native.py computes the same sizes. */
static Sample in_saved(Sample s, real **values, Step **steps) {
  s.values = *values + s.width, s.at = *steps;
  *values += cells_of(&s) + row_width(s.arc_starts[s.states] - s.arc_starts[0]), *steps += s.steps;
  return s;
}

static void forward_all(const Lattices *all, double beta, double beam, real *saved, Step *steps, double *values,
                        uint8_t *methods, Work *work, Arena *arena) {
  for (int64_t n = 0; n < all->samples; n++) {
    Sample s =
        saved ? in_saved(sample_of(all, n, beta), &saved, &steps) : in_scratch(sample_of(all, n, beta), work, arena);
    methods[n] = (uint8_t)reduce_sample(&s, &work->passes, beam, saved != NULL, arena);
    values[n] = value_of(&s);
  }
}

/* Sets each sample's (soft) minimum and its method. `saved` and `steps` are NULL unless a backward pass is to
 * follow. */
int ebm_lattice_forward(const Lattices *all, double beta, double beam, real *saved, Step *steps, double *values,
                        uint8_t *methods) {
  WITH_ARENA(forward_all(all, beta, beam, saved, steps, values, methods, work, &arena););
}

static void backward_all(const Lattices *all, double beta, real *saved, Step *steps, const uint8_t *methods,
                         const double *weights, real *gradient, Work *work, Arena *arena) {
  for (int64_t n = 0; n < all->samples; n++) {
    Sample s = in_saved(sample_of(all, n, beta), &saved, &steps);
    real weight = (real)weights[n];
    if (weight == 0 || value_of(&s) == INFINITY) continue;
    if (beta < INFINITY) backward_sample(&s, &work->passes, methods[n], weight, gradient, arena);
    for (int64_t state = s.states - 1, step = s.steps - 1; beta == INFINITY && state;) {
      Incoming incoming = incoming_arcs(&s, state, step, arena, &work->passes.incoming);
      int64_t arc = incoming.first + incoming.best;
      add_to_reads(&s, reads_of_state(&s, state), all->state_terms, step, weight, gradient);
      add_to_reads(&s, reads_of_arc(&s, arc), all->arc_terms, step, weight, gradient);
      state = all->sources[arc], step -= all->backs[arc];
    }
  }
}

/* Adds each sample's weight times its marginals, or its best path, to `gradient`, which is laid out like the
 * energies. */
int ebm_lattice_backward(const Lattices *all, double beta, real *saved, Step *steps, const uint8_t *methods,
                         const double *weights, real *gradient) {
  WITH_ARENA(backward_all(all, beta, saved, steps, methods, weights, gradient, work, &arena););
}

/* A request for `count` paths a sample, and its results. `seeds` is NULL for the best paths, and `marks` for random
 * ones. Of paths whose arcs have the same sequence of `marks` and the same one of the `groups`, only the best counts;
 * with `marks_have_steps`, equal marks at different steps differ. `energies` and `lengths` are [samples, count], and
 * start as inf and 0. `moves` takes (arc, step) pairs. */
typedef struct {
  int64_t count, marks_have_steps;
  const int32_t *marks, *groups;
  const uint64_t *seeds;
  double *energies;
  int64_t *lengths;
  uint8_t *is_pruned;
  List *moves;
} Wanted;

static void paths_of_all(const Lattices *all, double beta, double beam, const Wanted *w, Work *work, Arena *arena) {
  for (int64_t n = 0, first = 0; n < all->samples; n++, first += w->count) {
    Sample s = in_scratch(sample_of(all, n, beta), work, arena);
    w->is_pruned[n] = (uint8_t)forward_sample(&s, &work->passes, beam, arena);
    if (value_of(&s) == INFINITY) continue;
    if (!w->seeds && w->count > 1) {
      best_paths(&s, w->count, w->marks, w->groups, (int)w->marks_have_steps, w->energies + first, w->lengths + first,
                 w->moves, &work->search, arena);
      continue;
    }
    for (int64_t path = first; path < first + w->count; path++) {
      int64_t done = w->moves->count;
      w->energies[path] = trace_path(&s, w->seeds ? w->seeds[path] : 0, w->moves, arena, &work->passes.incoming);
      w->lengths[path] = (w->moves->count - done) / 2;
    }
  }
}

int ebm_lattice_paths(const Lattices *all, double beta, double beam, const Wanted *wanted) {
  WITH_ARENA(paths_of_all(all, beta, beam, wanted, work, &arena););
}
