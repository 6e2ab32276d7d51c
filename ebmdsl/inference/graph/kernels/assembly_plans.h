/* Within a native call on graphs: the kernels of the other libraries, and each sample's plan for elimination. It does
 * what elimination_plans.py and regular.py do.
 *
 * A plan is made anew in each call. But to learn that a graph is too wide may take longer than to solve it in another
 * way, so a grid is proved to be, and any other such graph is remembered. `fixed` has each variable's clamped label, or
 * -1. */
#ifndef EBM_GRAPH_ASSEMBLY_PLANS_H
#define EBM_GRAPH_ASSEMBLY_PLANS_H

#include "assembly_wiring.h"
#include "exact_tables.h"
#include "incumbents.h"

#define REMEMBERED_SHAPES 4096
#define MOST_STENCILS_TRIED 8 /* as the two axes of a grid */

/* What assembly.py tells the solver of a model. */
typedef struct {
  uint64_t builder, *addresses;       /* of the kernels; see `address_on_demand` */
  uint64_t *wide_shapes;              /* REMEMBERED_SHAPES hashes, which all threads share */
  int64_t most_entries, search_steps; /* of one sample's messages, and of the search for its order */
  Effort effort;
} Settings;

/* The order of `_CALLED_FROM_C` in native.py. */
enum {
  PLAN, FREE_PLAN, ELIMINATE, ELIMINATE_BACKWARD, EXPAND, RUN_EXPANSION, OPEN, CLOSE, RUN_TRWS, RUN_MIN_SUM,
  RUN_ANNEALING, DESCEND, SATISFY, REWEIGHT, RUN_LOOPY, COLLECT, BETHE, ADD_BELIEFS, START_MEAN_FIELD, RUN_MEAN_FIELD,
  MEAN_FIELD_VALUE, ADD_MEAN_FIELD
};

static uintptr_t kernel_address(const Wiring *w, const Settings *settings, int kernel) {
  const uintptr_t address = address_on_demand(settings->addresses + kernel, settings->builder);
  if (!address) longjmp(*w->scratch->failure, 1);
  return address;
}

/* Calls a kernel, whose parameters have these types. It ends the driver's call if the kernel fails. */
#define RUN_KERNEL(kernel, types, ...) \
  (((int(*) types)kernel_address(w, settings, kernel))(__VA_ARGS__) ? longjmp(*w->scratch->failure, 1) : (void)0)

/* The state of `mark_edge`: for each variable, a bit for each stencil that joins it onwards to a free variable. */
typedef struct {
  const int32_t *fixed;
  uint8_t *edges;
  int64_t first;
} EdgeMarks;

INLINE int mark_edge(void *state, const Pair *pair) {
  const EdgeMarks *marks = state;
  if (pair->stencil >= MOST_STENCILS_TRIED) return 0;
  if ((marks->fixed[pair->a] & marks->fixed[pair->b]) < 0) marks->edges[pair->a - marks->first] |= 1 << pair->stencil;
  return 1;
}

/* Whether each variable of the square from `corner` on has the edges `both`, which lead `down` and `across`. */
static int is_grid(const uint8_t *edges, int64_t corner, int64_t down, int64_t across, int both, int64_t side) {
  for (int64_t row = 0; row < side; row++)
    for (int64_t column = 0; column < side; column++)
      if ((edges[corner + row * down + column * across] & both) != both) return 0;
  return 1;
}

/* True only if every order has a message that is too large. The proof is a square grid, whose treewidth is its side. */
static int has_wide_grid(const Wiring *w, const Settings *settings, int64_t sample, const int32_t *fixed) {
  const Graphs *graphs = &w->graphs;
  const Stencil *stencils = graphs->stencils + sample * graphs->stencil_count;
  const int64_t first = graphs->starts[sample], count = graphs->starts[sample + 1] - first;
  int64_t values = INT32_MAX, side = 0;
  for (const Variable *each = w->layout->variables; each < w->layout->variables + w->layout->variable_count; each++)
    if (each->width > 1 && each->width < values) values = each->width;
  for (double entries = 1; entries <= settings->most_entries; entries *= values) side++;
  if (side < 2 || count < side * side) return 0;
  EdgeMarks marks = {fixed, TAKE_ZEROS(w->scratch, uint8_t, count), first};
  for_each_factor(graphs, sample, mark_edge, &marks);
  for (int a = 0; a < graphs->stencil_count && a < MOST_STENCILS_TRIED; a++)
    for (int b = 0; b < a; b++) {
      const int64_t down = stencils[a].offset, across = stencils[b].offset;
      int is_folded = !down || !across; /* so that two places of the square are one variable */
      for (int64_t rows = 1; rows < side && !is_folded; rows++)
        is_folded = rows * down % across == 0 && llabs(rows * down / across) < side;
      for (int64_t corner = 0; corner < count && !is_folded; corner += side + 1)
        if (is_grid(marks.edges, corner, down, across, 1 << a | 1 << b, side)) return 1;
    }
  return 0;
}

/* A sample's graph without its tables, in which a clamped variable has one value. */
static Shape shape_of(Wiring *w, int64_t sample, const int32_t *fixed) {
  const Graphs *graphs = listed_graphs(w);
  const int64_t first = graphs->starts[sample], variables = graphs->starts[sample + 1] - first;
  const int64_t *factors = graphs->factor_starts + sample, slot = graphs->slot_starts[factors[0]];
  const int64_t slots = graphs->slot_starts[factors[1]] - slot;
  int32_t *counts = TAKE(w->scratch, int32_t, variables), *scopes = TAKE(w->scratch, int32_t, slots);
  for (int64_t n = 0; n < variables; n++) counts[n] = fixed[first + n] < 0 ? graphs->counts[first + n] : 1;
  for (int64_t n = 0; n < slots; n++) scopes[n] = (int32_t)(graphs->scopes[slot + n] - first);
  return (Shape){variables, factors[1] - factors[0], counts, w->arities + factors[0], scopes,
                 TAKE_ZEROS(w->scratch, int8_t, variables)};
}

static int64_t slots_in(const Shape *shape) {
  int64_t slots = 0;
  for (int64_t n = 0; n < shape->factors; n++) slots += shape->arities[n];
  return slots;
}

static int have_one_shape(const Shape *a, const Shape *b) {
  return a->variables == b->variables && a->factors == b->factors &&
         !memcmp(a->counts, b->counts, a->variables * sizeof(int32_t)) &&
         !memcmp(a->arities, b->arities, a->factors * sizeof(int32_t)) &&
         !memcmp(a->scopes, b->scopes, slots_in(a) * sizeof(int32_t));
}

static uint64_t hash_of(uint64_t seed, const int32_t *numbers, int64_t count) {
  uint64_t hash = splitmix64(seed + count);
  for (int64_t n = 0; n < count; n++) hash += splitmix64(seed ^ ((uint64_t)n << 32 | (uint32_t)numbers[n]));
  return hash;
}

/* A plan, with the shape that it serves. `plan` is NULL if the messages would not fit. */
typedef struct {
  Shape shape;
  const Plan *plan;
  double steps;
} Planned;

/* `last` is the result for an earlier sample, which serves again if the shape is the same. */
static Planned plan_sample(Wiring *w, const Settings *settings, int64_t sample, const int32_t *fixed, Planned last) {
  if (w->graphs.stencils && has_wide_grid(w, settings, sample, fixed)) return (Planned){.plan = NULL};
  Planned found = {.shape = shape_of(w, sample, fixed)};
  const Shape *shape = &found.shape;
  if (last.shape.counts && have_one_shape(shape, &last.shape)) return last;
  uint64_t hash = hash_of(hash_of(1, shape->counts, shape->variables), shape->arities, shape->factors);
  hash = hash_of(hash, shape->scopes, slots_in(shape));
  uint64_t *known = settings->wide_shapes + hash % REMEMBERED_SHAPES;
  if (__atomic_load_n(known, __ATOMIC_RELAXED) == hash) return found;
  double cost[3];
  int64_t made[2] = {0};
  RUN_KERNEL(PLAN, (const Shape *, double, double, double, double *, int64_t *), shape, settings->most_entries,
             INFINITY, settings->search_steps, cost, made);
  if (!made[0]) return __atomic_store_n(known, hash, __ATOMIC_RELAXED), found;
  found.plan = memcpy(TAKE(w->scratch, int64_t, made[1]), (void *)(intptr_t)made[0], made[1] * sizeof(int64_t));
  RUN_KERNEL(FREE_PLAN, (void *), (void *)(intptr_t)made[0]);
  found.steps = cost[1];
  return found;
}

#endif
