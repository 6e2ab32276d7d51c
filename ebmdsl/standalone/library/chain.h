/* A chain of any ORDER as a hypergraph. A single variable is a chain of length 1.
 *
 * Each element of each variable is a *step*. A state is a step with its label and those of the steps just before, ORDER
 * in all, and an arc adds the newest label and drops the oldest. Where no factor joins two neighbours, blank steps with
 * one label come between them, so that the states dwindle to one.
 *
 * The CONDITIONED variables have no steps. There is a *copy* of all states for each of their joint values, row-major,
 * and the arcs into the root choose one. */
#ifndef EBM_STANDALONE_CHAIN_H
#define EBM_STANDALONE_CHAIN_H

#include "hypergraph.h"
#include "inputs.h"

enum { BLANK = -1 };

/* An instance of a term, at the step of its last element. It has its table's strides by lag, and by conditioned
 * variable. */
typedef struct Use {
  const struct Use *next;
  const real *table;
  i64 strides[ORDER + 1], held_strides[CONDITIONED_COUNT + 1];
} Use;

typedef struct {
  i64 first, count; /* its states in the first copy, whose labels are row-major with the newest last */
  int32_t width, variable, element;
  const Use *uses;
} Step;

typedef struct {
  Step *steps;
  i64 step_count, copies, copy_size;
  i64 *step_of[VARIABLE_COUNT + 1]; /* by element; NULL for a conditioned variable */
} Chain;

/* Where a state lies: its step, its number among that step's, its copy's first state, and that copy's values. */
typedef struct {
  const Step *step;
  i64 labels, base, held[CONDITIONED_COUNT + 1];
} Site;

static inline Site site_of(const Graph *graph, i64 state) {
  const Chain *chain = graph->structure;
  i64 copy = CONDITIONED_COUNT ? state / chain->copy_size : 0, low = ORDER;
  Site site = {.base = copy * chain->copy_size};
  for (i64 high = chain->step_count, middle; high - low > 1;)
    if (chain->steps[middle = (low + high) / 2].first <= state - site.base) low = middle; else high = middle;
  site.step = chain->steps + low, site.labels = state - site.base - site.step->first;
  for (int n = CONDITIONED_COUNT - 1; n >= 0; n--) {
    const i64 width = graph->call->variables[CONDITIONED[n]].width;
    site.held[n] = copy % width, copy /= width;
  }
  return site;
}

/* The entry of a use's table at a site, for the oldest label 0. */
static inline const real *entry_of(const Use *use, const Site *site) {
  const real *entry = use->table;
  i64 labels = site->labels;
  for (int n = 0; n < CONDITIONED_COUNT; n++) entry += site->held[n] * use->held_strides[n];
  for (int lag = 0; lag < ORDER - 1; labels /= site->step[-lag].width, lag++)
    entry += labels % site->step[-lag].width * use->strides[lag];
  return entry + labels * use->strides[ORDER - 1];
}

static void list_copies(Graph *graph) {
  const Chain *chain = graph->structure;
  for (i64 copy = 1; copy <= chain->copies; copy++) {
    Arc arc = {0, {copy * chain->copy_size - 1}, {NO_MARK}, 0};
    const Site site = site_of(graph, arc.sources[0]);
    for (int n = 0; n < CONDITIONED_COUNT; n++) arc.marks[n] = (Mark){CONDITIONED[n], 0, (int32_t)site.held[n], 1};
    add_arc(graph, arc);
  }
}

static void list_step_arcs(Graph *graph, i64 state) {
  Call *call = graph->call;
  const Site site = site_of(graph, state);
  const Step *step = site.step;
  for (int n = 0; n < CONDITIONED_COUNT; n++)
    if (is_ruled_out(call, CONDITIONED[n], site.held[n])) return;
  const i64 count = step[-ORDER].width, middles = step->count / step->width;
  const i64 source = step[-1].first == NO_STATE ? NO_STATE : site.base + step[-1].first + site.labels / step->width;
  Arc arc = {0, {source}, {NO_MARK}, 0};
  if (step->variable != BLANK)
    arc.marks[0] = (Mark){step->variable, step->element, (int32_t)(site.labels % step->width), 1};
  for (i64 oldest = 0; oldest < count; oldest++, arc.sources[0] += middles) {
    if (!APPEND(graph->arcs)) return;
    graph->arcs.at[oldest] = arc;
  }
  for (const Use *use = step->uses; use; use = use->next) {
    const real *entry = entry_of(use, &site);
    for (i64 oldest = 0; oldest < count; oldest++) graph->arcs.at[oldest].energy += entry[oldest * use->strides[ORDER]];
  }
}

static void list_chain_arcs(Graph *graph, i64 state, int may_factor) {
  if (state == graph->states - 1) list_copies(graph); else list_step_arcs(graph, state);
}

/* Sets `step_of` to each element's position in one row, in which links join neighbours. Returns the row's length. */
static i64 lay_out_elements(Call *call, Chain *chain) {
  i64 length = 0;
  for (int n = 0; n < VARIABLE_COUNT - CONDITIONED_COUNT && !call->status; n++) {
    const int variable = CHAIN_ORDER[n][0], axis = CHAIN_ORDER[n][1];
    const Shape *shape = &UNKNOWNS[variable].shape;
    const i64 count = call->variables[variable].count, along = shape->rank ? length_of(call, shape->axes[axis]) : 1;
    i64 inner = 1, *next = chain->step_of[variable] = NEW(i64, count);
    for (int later = axis + 1; count && later < shape->rank; later++) inner *= length_of(call, shape->axes[later]);
    for (const i64 end = length + count; next && length < end; length += along * inner)
      for (i64 place = 0; place < along; place++)
        for (i64 last = 0; last < inner; last++) *next++ = length + last * along + place;
  }
  return length;
}

/* The last of the places in `step_of` that an instance reads, or -1 for none. It also sets the first. */
static inline i64 last_place(const Chain *chain, const Term *term, const Instances *instances, i64 at, i64 *first) {
  i64 last = -1;
  *first = LONGEST_AXIS;
  for (int slot = 0; slot < term->arity; slot++) {
    const i64 *places = chain->step_of[term->variables[slot]], element = instances->elements[slot][at];
    if (places) *first = int_minimum(*first, places[element]), last = int_maximum(last, places[element]);
  }
  return last;
}

/* Makes the steps, and turns `step_of` from positions into those. The variable `tagged` gets no blanks within it. */
static void make_steps(Call *call, Chain *chain, const Instances *terms, int tagged) {
  const i64 length = lay_out_elements(call, chain);
  i64 *places = NEW_ZEROS(i64, length + 1), first, count = ORDER; /* at first, whether each is joined to the next */
  if (call->status) return;
  for (int n = 0; n < TERM_COUNT; n++)
    for (i64 at = 0; TERMS[n].arity > 1 && at < terms[n].instances; at++) {
      const i64 last = last_place(chain, TERMS + n, terms + n, at, &first);
      if (last - first > ORDER) fail(call, INPUT_IS_BAD, "%s joins elements that are too far apart", TERMS[n].name);
      while (first < last) places[first++] = 1;
    }
  for (i64 at = 1; tagged != BLANK && at < call->variables[tagged].count; at++)
    places[chain->step_of[tagged][at - 1]] = 1;
  for (i64 at = 0; at < length; at++) {
    const i64 blanks = places[at] ? 0 : ORDER;
    places[at] = count, count += 1 + blanks;
  }
  chain->steps = NEW(Step, chain->step_count = count + !length);
  if (call->status) return;
  for (i64 at = 0; at < chain->step_count; at++) chain->steps[at] = (Step){NO_STATE, 1, 1, BLANK, 0, NULL};
  for (int variable = 0; variable < VARIABLE_COUNT; variable++) {
    const Variable *own = call->variables + variable;
    for (i64 element = 0, *place = chain->step_of[variable]; place && element < own->count; element++) {
      Step *step = chain->steps + (place[element] = places[place[element]]);
      step->width = (int32_t)own->width, step->variable = variable, step->element = (int32_t)element;
    }
  }
}

/* An instance that reads no step goes to the last one, which is blank. */
static void add_uses(Call *call, Chain *chain, const Term *term, const Instances *instances) {
  Use *use = NEW_ZEROS(Use, instances->instances);
  for (i64 at = 0, first; use && at < instances->instances; at++, use++) {
    const i64 last = last_place(chain, term, instances, at, &first);
    for (i64 slot = term->arity - 1, stride = 1; slot >= 0; stride *= call->variables[term->variables[slot--]].width) {
      const i64 *places = chain->step_of[term->variables[slot]];
      if (places) use->strides[last - places[instances->elements[slot][at]]] += stride;
      for (int n = 0; n < CONDITIONED_COUNT; n++)
        if (CONDITIONED[n] == term->variables[slot]) use->held_strides[n] += stride;
    }
    Step *step = chain->steps + (last < 0 ? chain->step_count - 1 : last);
    use->table = instances->table + at * instances->step, use->next = step->uses, step->uses = use;
  }
}

static int number_states(Graph *graph, Chain *chain) {
  double copies = 1, size = 0;
  for (Step *step = chain->steps + ORDER; step < chain->steps + chain->step_count; step++) {
    for (int lag = 0; lag < ORDER; lag++) step->count = int_minimum(step->count * step[-lag].width, LONGEST_AXIS);
    step->first = chain->copy_size, chain->copy_size += step->count, size += (double)step->count;
  }
  for (int n = 0; n < CONDITIONED_COUNT; n++) copies *= (double)graph->call->variables[CONDITIONED[n]].width;
  if (copies * size >= LONGEST_AXIS) return fail(graph->call, MEMORY_IS_SHORT, "the chain has too many states");
  chain->copies = (i64)copies, graph->states = chain->copies * chain->copy_size + 1;
  return 1;
}

static int open_chain(Call *call, Graph *graph, int tagged) {
  Instances terms[TERM_COUNT + 1] = {{.instances = 0}};
  Chain *chain = NEW_ZEROS(Chain, 1);
  *graph = (Graph){.call = call, .structure = chain, .list = list_chain_arcs};
  for (int n = 0; n < VARIABLE_COUNT; n++)
    if (call->variables[n].count && !call->variables[n].width)
      fail(call, NOTHING_IS_POSSIBLE, "%s has no value to take", UNKNOWNS[n].name);
  if (!call->status && tabulate_terms(call, terms)) make_steps(call, chain, terms, tagged);
  for (int n = 0; n < TERM_COUNT && !call->status; n++) add_uses(call, chain, TERMS + n, terms + n);
  return !call->status && number_states(graph, chain);
}

/* A chain's answer has no path. */
static inline i64 path_place(const Graph *graph, i64 state) { return NO_STATE; }
static inline const i64 *path_shape(const Graph *graph) { return NULL; }

#endif
