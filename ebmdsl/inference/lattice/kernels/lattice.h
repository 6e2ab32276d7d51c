/* Inference on lattices: the entry points for (soft) minima over paths, their gradients, and the best or random paths.
 *
 * sample.h defines a lattice and its layout, passes.h chooses the algorithm for each sample, and traceback.h finds
 * paths.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. A band is an automaton whose arcs
 * lie on a few diagonals of its transition matrix. Bands of like shape can run "abreast", as a group with one sample in
 * each SIMD lane. */
#include "bands_abreast.h"
#include "passes.h"
#include "traceback.h"

/* The workspace that the samples of one call share. */
typedef struct {
  Passes passes;
  Search search; /* for the n best paths */
  Abreast group;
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

/* A sample's sort key: the SIMD vectors that a step's states fill, its steps, and its index in the batch. */
typedef struct {
  int64_t vectors, steps, number;
} Size;

static int larger_first(const void *left, const void *right) {
  const Size *a = left, *b = right;
  if (a->vectors != b->vectors) return a->vectors > b->vectors ? -1 : 1;
  return a->steps != b->steps ? (a->steps > b->steps ? -1 : 1) : a->number < b->number ? -1 : 1;
}

/* Runs the samples collected so far, one in each SIMD lane; or one by one if they fill too few lanes. */
static void finish_group(Work *work, double *values, Arena *arena) {
  Abreast *group = &work->group;
  if (3 * group->count > LANES) run_abreast(group, values, &work->values, arena, &work->passes.incoming);
  for (; group->count; group->count--) {
    Sample s = in_scratch(group->lanes[group->count - 1].sample, work, arena);
    forward_sample(&s, &work->passes, INFINITY, arena);
    values[group->lanes[group->count - 1].number] = value_of(&s);
  }
}

/* Minima only, with nothing saved. Samples go in order of size, so that those which share a vector's lanes are
 * alike. */
static void min_of_all(const Lattices *all, double *values, Work *work, Arena *arena) {
  Size *sizes = ALLOC(arena, Size, all->samples);
  for (int64_t n = 0; n < all->samples; n++)
    sizes[n] = (Size){(all->running[all->automaton_of[n]] - 2 + LANES) / LANES, all->steps[n], n};
  qsort(sizes, (size_t)all->samples, sizeof(Size), larger_first);
  for (const Size *size = sizes; size < sizes + all->samples; size++) {
    Sample s = sample_of(all, size->number, INFINITY);
    const Band *band = band_for(&s, &work->passes, arena);
    if (suits_abreast(&s, band)) {
      if (!may_join(&work->group, &s, band)) finish_group(work, values, arena);
      join(&work->group, &s, size->number, band_for(&s, &work->passes, arena), arena);
      continue;
    }
    s = in_scratch(s, work, arena);
    forward_sample(&s, &work->passes, INFINITY, arena);
    values[size->number] = value_of(&s);
  }
  finish_group(work, values, arena);
}

static void forward_all(const Lattices *all, double beta, double beam, real *saved, Step *steps, double *values,
                        uint8_t *methods, Work *work, Arena *arena) {
  if (!saved && beta == INFINITY && beam == INFINITY) {
    memset(methods, PLAIN, (size_t)all->samples);
    min_of_all(all, values, work, arena);
    return;
  }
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
