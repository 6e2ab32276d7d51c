/* The entry points of the passes and walks. */
#include "bands_abreast.h"
#include "passes.h"
#include "walks.h"

typedef struct {
  Passes passes;
  Search search;
  Abreast abreast;
  Buffer values, steps;
} Work;

/* Runs the statements with an arena, which a lack of memory leaves by a jump. */
#define WITH_MEMORY(...)                     \
  Arena arena = {0};                         \
  unsigned before = flush_subnormals();      \
  int status = EBM_OK;                       \
  if (setjmp(arena.failure)) {               \
    status = EBM_NO_MEMORY;                  \
  } else {                                   \
    Work *work = TAKE(&arena, Work, 1);      \
    __VA_ARGS__                              \
  }                                          \
  restore_subnormals(before);                \
  return release(&arena, status)

static Sample in_scratch(Sample s, Work *work, Arena *arena) {
  s.values = AT_LEAST(arena, &work->values, real, cells_of(&s)) + s.width;
  s.at = AT_LEAST(arena, &work->steps, Step, s.steps);
  return s;
}

/* The values, and a number for each arc. native.py has the same. */
static Sample in_kept(Sample s, real **values, Step **steps) {
  s.values = *values + s.width, s.at = *steps;
  *values += cells_of(&s) + row_width(s.arc_starts[s.states] - s.arc_starts[0]), *steps += s.steps;
  return s;
}

typedef struct {
  int64_t vectors, steps, number;
} Size;

static int larger_first(const void *left, const void *right) {
  const Size *a = left, *b = right;
  if (a->vectors != b->vectors) return a->vectors > b->vectors ? -1 : 1;
  return a->steps != b->steps ? (a->steps > b->steps ? -1 : 1) : a->number < b->number ? -1 : 1;
}

/* A group with few lanes filled is slower than its samples one by one. */
static void finish_group(Work *work, double *values, Arena *arena) {
  Abreast *group = &work->abreast;
  if (3 * group->count > LANES) run_abreast(group, values, &work->values, arena, &work->passes.ways);
  for (; group->count; group->count--) {
    Sample s = in_scratch(group->lanes[group->count - 1].sample, work, arena);
    forward_sample(&s, &work->passes, INFINITY, arena);
    values[group->lanes[group->count - 1].number] = value_of(&s);
  }
}

/* Samples go in order of size, so that those which run abreast are alike. */
static void least_of_all(const Lattices *all, double *values, Work *work, Arena *arena) {
  Size *sizes = TAKE(arena, Size, all->samples);
  for (int64_t n = 0; n < all->samples; n++)
    sizes[n] = (Size){(all->running[all->automaton_of[n]] - 2 + LANES) / LANES, all->steps[n], n};
  qsort(sizes, (size_t)all->samples, sizeof(Size), larger_first);
  for (const Size *size = sizes; size < sizes + all->samples; size++) {
    Sample s = sample_of(all, size->number, INFINITY);
    const Band *band = band_for(&s, &work->passes, arena);
    if (suits_abreast(&s, band)) {
      if (!may_join(&work->abreast, &s, band)) finish_group(work, values, arena);
      join(&work->abreast, &s, size->number, band_for(&s, &work->passes, arena), arena);
      continue;
    }
    s = in_scratch(s, work, arena);
    forward_sample(&s, &work->passes, INFINITY, arena);
    values[size->number] = value_of(&s);
  }
  finish_group(work, values, arena);
}

static void forward_all(const Lattices *all, double beta, double beam, real *kept, Step *steps, double *values,
                        uint8_t *methods, Work *work, Arena *arena) {
  if (!kept && beta == INFINITY && beam == INFINITY) {
    memset(methods, PLAIN, (size_t)all->samples);
    least_of_all(all, values, work, arena);
    return;
  }
  for (int64_t n = 0; n < all->samples; n++) {
    Sample s =
        kept ? in_kept(sample_of(all, n, beta), &kept, &steps) : in_scratch(sample_of(all, n, beta), work, arena);
    methods[n] = (uint8_t)reduce_sample(&s, &work->passes, beam, kept != NULL, arena);
    values[n] = value_of(&s);
  }
}

/* `kept` and `steps` are NULL unless a backward pass is to follow. */
int ebm_lattice_forward(const Lattices *all, double beta, double beam, real *kept, Step *steps, double *values,
                        uint8_t *methods) {
  WITH_MEMORY(forward_all(all, beta, beam, kept, steps, values, methods, work, &arena););
}

static void backward_all(const Lattices *all, double beta, real *kept, Step *steps, const uint8_t *methods,
                         const double *weights, real *gradient, Work *work, Arena *arena) {
  for (int64_t n = 0; n < all->samples; n++) {
    Sample s = in_kept(sample_of(all, n, beta), &kept, &steps);
    real weight = (real)weights[n];
    if (weight == 0 || value_of(&s) == INFINITY) continue;
    if (beta < INFINITY) backward_sample(&s, &work->passes, methods[n], weight, gradient, arena);
    for (int64_t state = s.states - 1, step = s.steps - 1; beta == INFINITY && state;) {
      Ways ways = ways_into(&s, state, step, arena, &work->passes.ways);
      int64_t arc = ways.first + ways.best;
      add_to_reads(&s, reads_of_state(&s, state), all->state_terms, step, weight, gradient);
      add_to_reads(&s, reads_of_arc(&s, arc), all->arc_terms, step, weight, gradient);
      state = all->sources[arc], step -= all->backs[arc];
    }
  }
}

int ebm_lattice_backward(const Lattices *all, double beta, real *kept, Step *steps, const uint8_t *methods,
                         const double *weights, real *gradient) {
  WITH_MEMORY(backward_all(all, beta, kept, steps, methods, weights, gradient, work, &arena););
}

/* `seeds` is NULL for the best paths, and `marks` for random ones. `energies` starts as inf, and `lengths` as 0. */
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
      w->energies[path] = walk(&s, w->seeds ? w->seeds[path] : 0, w->moves, arena, &work->passes.ways);
      w->lengths[path] = (w->moves->count - done) / 2;
    }
  }
}

int ebm_lattice_paths(const Lattices *all, double beta, double beam, const Wanted *wanted) {
  WITH_MEMORY(paths_of_all(all, beta, beam, wanted, work, &arena););
}
