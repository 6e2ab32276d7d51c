/* From derivations to the caller's answers: the best ones with distinct outputs, and the marginals. */
#ifndef EBM_STANDALONE_ANSWERS_H
#define EBM_STANDALONE_ANSWERS_H

#include "inputs.h"
#include "ranking.h"

typedef LIST_OF(int32_t) Integers;

/* The values of all variables, and a lattice's states, row by row. */
typedef struct {
  double energy;
  i64 number; /* in the order found, which breaks ties */
  Integers values[VARIABLE_COUNT + 1], path;
} Configuration;

typedef LIST_OF(Configuration) Configurations;

/* The value that a mark gives one of its elements. Spans are BIO tags: 0 is O, and each kind has B and then I. */
static inline int32_t value_at(Mark mark, int32_t offset) {
  return UNKNOWNS[mark.variable].form == IS_SPANS ? 1 + 2 * mark.value + (offset > 0) : mark.value;
}

static void apply_mark(Call *call, Configuration *found, Mark mark) {
  Integers *values = found->values + mark.variable;
  if (UNKNOWNS[mark.variable].form == IS_SEQUENCE) {
    if (APPEND(*values)) values->at[values->count - 1] = mark.value;
    return;
  }
  for (int32_t offset = 0; offset < mark.length; offset++) {
    if (values->at[mark.element + offset] >= 0) refuse_setting(call, mark.variable, mark.element + offset, 1);
    values->at[mark.element + offset] = value_at(mark, offset);
  }
}

static void add_to_path(const Graph *graph, Integers *path, i64 place) {
  Call *call = graph->call;
  for (int axis = 0; axis < PATH_AXES; axis++)
    if (!APPEND(*path)) return;
  for (int axis = PATH_AXES - 1; axis >= 0; axis--) {
    const i64 length = int_maximum(path_shape(graph)[axis], 1);
    path->at[path->count - PATH_AXES + axis] = (int32_t)(place % length), place /= length;
  }
}

static void reverse_rows(Integers *list, i64 width) {
  for (i64 low = 0, high = list->count - width; low < high; low += width, high -= width)
    for (i64 n = 0; n < width; n++) {
      const int32_t kept = list->at[low + n];
      list->at[low + n] = list->at[high + n], list->at[high + n] = kept;
    }
}

/* Walks the derivation of this rank from the root down; or with no `ranking`, the best one. */
static void trace(Graph *graph, const Ranking *ranking, i64 rank, Configuration *found) {
  Call *call = graph->call;
  LIST_OF(Goal) waiting = {NULL, 0, 0};
  found->energy = graph->constant;
  for (int n = 0; n < VARIABLE_COUNT; n++) {
    const i64 count = UNKNOWNS[n].form == IS_SEQUENCE ? 0 : call->variables[n].count;
    found->values[n] = (Integers){take_filled(call, &call->scratch, (double)count, sizeof(int32_t), -1), count, count};
  }
  if (APPEND(waiting)) waiting.at[0] = (Goal){graph->states - 1, rank};
  while (waiting.count && !call->status) {
    const Goal goal = waiting.at[--waiting.count];
    const Derivation best = {.arc = ranking ? NULL : weigh_arcs(graph, goal.state, 0)};
    const Derivation *chosen = ranking ? ranking->nodes[goal.state]->found.at + goal.rank : &best;
    const i64 place = path_place(graph, goal.state);
    if (!chosen->arc) fail(call, INPUT_IS_BAD, "the energies are too large to add up");
    if (call->status) return;
    found->energy += chosen->arc->energy;
    if (place != NO_STATE) add_to_path(graph, &found->path, place);
    for (int slot = 0; slot < MOST_MARKS; slot++)
      if (is_present(call, chosen->arc->marks[slot])) apply_mark(call, found, chosen->arc->marks[slot]);
    for (int slot = MOST_SOURCES - 1; slot >= 0; slot--)
      if (chosen->arc->sources[slot] != NO_STATE && APPEND(waiting))
        waiting.at[waiting.count - 1] = (Goal){chosen->arc->sources[slot], chosen->ranks[slot]};
  }
  if (IS_PATH) reverse_rows(&found->path, PATH_AXES);
  for (int n = 0; n < VARIABLE_COUNT && !call->status; n++) {
    if (UNKNOWNS[n].form == IS_SEQUENCE) reverse_rows(found->values + n, 1);
    for (int32_t *value = found->values[n].at, element = 0; element < found->values[n].count; element++)
      if (value[element] < 0 && (value[element] = (int32_t)call->variables[n].fallback) < 0)
        refuse_setting(call, n, element, 0);
  }
}

/* A bound on the number of distinct outputs. Showing that there are no more would take a search of the whole graph. */
static i64 most_outputs(const Call *call) {
  i64 most = 1;
  for (int n = 0; n < VARIABLE_COUNT; n++) {
    const Variable *variable = call->variables + n;
    if (UNKNOWNS[n].form == IS_SEQUENCE) return LONGEST_AXIS;
    for (i64 left = variable->count; UNKNOWNS[n].is_output && !variable->given && left && most < LONGEST_AXIS; left--)
      most *= int_maximum(variable->width, 1);
  }
  return most;
}

/* Adds up to `wanted` configurations with distinct outputs, best first, with the latents minimised. */
static void add_least(Graph *graph, i64 wanted, Configurations *found) {
  Call *call = graph->call;
  Ranking ranking = {.graph = graph};
  wanted = int_minimum(wanted, most_outputs(call));
  const i64 count = !(solve(graph, INF) < INF) ? 0 : wanted == 1 ? 1 : rank_derivations(&ranking, wanted);
  for (i64 rank = 0; rank < count && !call->status && APPEND(*found); rank++) {
    found->at[found->count - 1] = (Configuration){.number = found->count};
    trace(graph, wanted == 1 ? NULL : &ranking, rank, found->at + found->count - 1);
  }
}

static int by_energy(const void *left, const void *right) {
  const Configuration *a = left, *b = right;
  if (a->energy != b->energy) return a->energy < b->energy ? -1 : 1;
  return (a->number > b->number) - (a->number < b->number);
}

/* Holds the outputs at these values: those with no axes, or else those with some. NULL lets them go. */
static void clamp(Call *call, int have_axes, const Integers *values) {
  for (int n = 0; n < VARIABLE_COUNT; n++)
    if (UNKNOWNS[n].is_output && (UNKNOWNS[n].shape.rank > 0) == have_axes)
      call->variables[n].given = values ? values[n].at : NULL;
}

/* As `add_least`, with the latents summed out. Only outputs with no axes are tied to those, so it tries each setting
 * of them. */
static void add_likeliest(Graph *graph, i64 wanted, Configurations *found) {
  Call *call = graph->call;
  int32_t setting[VARIABLE_COUNT + 1] = {0};
  Integers values[VARIABLE_COUNT + 1];
  for (int n = 0; n <= VARIABLE_COUNT; n++) values[n] = (Integers){setting + n, 1, 1};
  clamp(call, 0, values);
  for (int n = -1; n < VARIABLE_COUNT && !call->status;) { /* `n` is the variable whose value rose last */
    i64 at = found->count;
    for (add_least(graph, wanted, found); at < found->count && !call->status; at++) {
      clamp(call, 1, found->at[at].values);
      found->at[at].energy = solve(graph, LATENT_BETA);
      clamp(call, 1, NULL);
    }
    for (n = 0; n < VARIABLE_COUNT && (!call->variables[n].given || ++setting[n] >= call->variables[n].width); n++)
      setting[n] = 0;
  }
  clamp(call, 0, NULL);
  if (found->count && !call->status) qsort(found->at, (size_t)found->count, sizeof *found->at, by_energy);
  found->count = int_minimum(found->count, wanted);
}

static int refuse_impossible(Call *call) {
  return fail(call, NOTHING_IS_POSSIBLE, "every configuration has the energy inf, so this input has no answer");
}

static int find_best(Graph *graph, i64 wanted, Configurations *found) {
  if (LATENT_BETA < INF) add_likeliest(graph, wanted, found); else add_least(graph, wanted, found);
  return found->count ? !graph->call->status : refuse_impossible(graph->call);
}

static const int32_t *handed_over(Call *call, Integers list) {
  int32_t *copy = NEW_RESULT(int32_t, list.count);
  return copy && list.count ? memcpy(copy, list.at, (size_t)list.count * sizeof *copy) : copy;
}

static void write_answer(Call *call, const Configuration *found, Answer *answer) {
  MEMBER(double, answer, ENERGY_OFFSET) = found->energy;
  for (int n = 0; n < VARIABLE_COUNT; n++) {
    const Unknown *unknown = UNKNOWNS + n;
    if (unknown->form == IS_SEQUENCE) MEMBER(size_t, answer, unknown->length_offset) = (size_t)found->values[n].count;
    if (unknown->form == IS_ARRAY && !unknown->shape.rank)
      MEMBER(int32_t, answer, unknown->offset) = *found->values[n].at;
    else
      MEMBER(const int32_t *, answer, unknown->offset) = handed_over(call, found->values[n]);
  }
#if PATH_AXES
  MEMBER(size_t, answer, PATH_LENGTH_OFFSET) = (size_t)(found->path.count / PATH_AXES);
  MEMBER(const int32_t *, answer, PATH_OFFSET) = handed_over(call, found->path);
#endif
}

static void count_mark(Call *call, void *tables, Mark mark, double probability) {
  double *table = ((double **)tables)[mark.variable];
  for (int32_t offset = 0; table && offset < mark.length; offset++)
    table[(mark.element + offset) * call->variables[mark.variable].width + value_at(mark, offset)] += probability;
}

/* What the arcs leave of an element's probability goes to its default. */
static void finish_table(const Variable *variable, double *table) {
  for (i64 element = 0; element < variable->count; element++, table += variable->width) {
    double left = 1;
    for (i64 value = 0; value < variable->width; value++) left -= table[value];
    if (left > 0 && variable->fallback >= 0) table[variable->fallback] += left;
    for (i64 value = 0; value < variable->width; value++) table[value] = real_minimum(table[value], 1);
  }
}

/* Fills in the marginals, after `solve`. */
static void write_marginals(Graph *graph, Marginals *marginals) {
  Call *call = graph->call;
  double *tables[VARIABLE_COUNT + 1] = {NULL};
  for (int n = 0; n < VARIABLE_COUNT; n++)
    if (UNKNOWNS[n].form != IS_SEQUENCE)
      MEMBER(const double *, marginals, UNKNOWNS[n].marginals_offset) = tables[n] =
          NEW_RESULT(double, (double)call->variables[n].count * (double)call->variables[n].width);
  const double *visits = call->status ? NULL : find_visits(graph, count_mark, tables);
  for (int n = 0; visits && n < VARIABLE_COUNT; n++)
    if (tables[n]) finish_table(call->variables + n, tables[n]);
#if PATH_AXES
  double places = 1;
  for (int axis = 0; axis < PATH_AXES; axis++) places *= (double)path_shape(graph)[axis];
  double *states = NEW_RESULT(double, places);
  for (i64 state = 0, place; !call->status && state < graph->states; state++)
    if (visits[state] > 0 && is_within(place = path_place(graph, state), (i64)places)) states[place] += visits[state];
  MEMBER(const double *, marginals, PATH_MARGINALS_OFFSET) = states;
#endif
}

#endif
