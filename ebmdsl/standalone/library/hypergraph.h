/* Inference on an acyclic hypergraph, which is how a standalone library sees a chain, a lattice or a chart.
 *
 * States are numbered with sources before their targets, and the last is the *root*. A *derivation* of a state is an
 * arc into it, with a derivation of each source. No arcs are stored: the structure lists those into a state when asked.
 * A *mark* on an arc gives an element of a variable its value, adds a label to a sequence, or makes a span. */
#ifndef EBM_STANDALONE_HYPERGRAPH_H
#define EBM_STANDALONE_HYPERGRAPH_H

#include "description.h"

enum { NO_STATE = -1 };

/* It is absent if `value` is negative. A span has `length` elements, and its value is its kind. */
typedef struct {
  int32_t variable, element, value, length;
} Mark;
#define NO_MARK {0, 0, -1, 0}

typedef struct {
  double energy;
  i64 sources[MOST_SOURCES];
  Mark marks[MOST_MARKS];
  double total; /* with the values of the sources */
} Arc;

typedef void CountMark(Call *, void *context, Mark, double probability);

/* The outside pass gives `count`, unless that is NULL, each mark with the marginal of its arc. */
typedef struct {
  double *of_states;
  CountMark *count;
  void *context;
} Visits;

typedef struct Graph Graph;
struct Graph {
  Call *call;
  const void *structure;
  i64 states;
  /* Adds the arcs into a state to `arcs`. If it `may_factor`, they may lead from states that hold partial sums. */
  void (*list)(Graph *, i64 state, int may_factor);
  /* NULL; or quicker ways for the two passes through some states from this one on, which return how many they took. */
  i64 (*solve_run)(Graph *, i64 state), (*visit_run)(Graph *, const Visits *, i64 state);
  void *cache; /* for those */
  double constant; /* an energy that every derivation has */
  i64 required;    /* how many elements a derivation must set, since a factor forbids their default */

  LIST_OF(Arc) arcs;
  double beta, *values; /* by state: the soft minimum over its derivations */
  i64 *settings;        /* by state: the most required elements that a derivation sets. Only such derivations count. */
};

static inline void add_arc(Graph *graph, Arc arc) {
  Call *call = graph->call;
  Arc *place = arc.energy == INF ? NULL : APPEND(graph->arcs);
  if (place) *place = arc;
}

/* Lists the arcs into a state. After an error there are none. */
static void list_arcs(Graph *graph, i64 state, int may_factor) {
  graph->arcs.count = 0;
  graph->list(graph, state, may_factor);
  for (i64 n = 0; n < graph->arcs.count; n++)
    for (int slot = 0; slot < MOST_SOURCES; slot++)
      if (!is_within(graph->arcs.at[n].sources[slot] + 1, state + 1))
        fail(graph->call, INPUT_IS_BAD, "an arc does not come from an earlier state");
  if (graph->call->status) graph->arcs.count = 0;
}

/* Whether a mark is present, and lies within its variable. */
static inline int is_present(const Call *call, Mark mark) {
  const Variable *variable = call->variables + mark.variable;
  const int form = UNKNOWNS[mark.variable].form;
  if (!is_within(mark.value, form == IS_SPANS ? variable->width / 2 : variable->width)) return 0;
  return form == IS_SEQUENCE || (mark.length > 0 && is_within(mark.element, variable->count - mark.length + 1));
}

static int refuse_setting(Call *call, int variable, i64 element, int is_twice) {
  return fail(call, INPUT_IS_BAD, is_twice ? "a derivation sets element %lld of %s twice"
                                           : "a derivation does not set element %lld of %s, which has no default",
              (long long)element, UNKNOWNS[variable].name);
}

/* Whether a variable with no axes is held at another value. */
static inline int is_ruled_out(const Call *call, int variable, i64 value) {
  return call->variables[variable].given && *call->variables[variable].given != value;
}

static int is_allowed(const Call *call, const Arc *arc) {
  for (const Mark *mark = arc->marks; mark < arc->marks + MOST_MARKS; mark++) {
    const int32_t *given = call->variables[mark->variable].given;
    if (given && is_present(call, *mark) && given[mark->element] != mark->value) return 0;
  }
  return 1;
}

static i64 required_on(const Graph *graph, const Arc *arc) {
  i64 count = 0;
  for (int slot = 0; slot < MOST_SOURCES; slot++)
    if (arc->sources[slot] != NO_STATE) count += graph->settings[arc->sources[slot]];
  for (const Mark *mark = arc->marks; mark < arc->marks + MOST_MARKS; mark++) {
    const Variable *variable = graph->call->variables + mark->variable;
    if (variable->choices && variable->fallback >= 0 && is_present(graph->call, *mark))
      count += variable->choices[mark->element * variable->width + variable->fallback] == INF;
  }
  return int_minimum(count, LONGEST_AXIS);
}

static void keep_those_that_set_most(Graph *graph, i64 state) {
  i64 most = state == graph->states - 1 ? graph->required : 0, kept = 0;
  for (i64 n = 0; n < graph->arcs.count; n++) most = int_maximum(most, required_on(graph, graph->arcs.at + n));
  for (i64 n = 0; n < graph->arcs.count; n++)
    if (required_on(graph, graph->arcs.at + n) == most) graph->arcs.at[kept++] = graph->arcs.at[n];
  graph->settings[state] = most, graph->arcs.count = kept;
}

/* Lists the arcs into a state that have a derivation, with their totals. Returns the first best one, or NULL. */
static const Arc *weigh_arcs(Graph *graph, i64 state, int may_factor) {
  list_arcs(graph, state, may_factor);
  Arc *arcs = graph->arcs.at, *best = NULL;
  i64 kept = 0;
  for (i64 n = 0; n < graph->arcs.count; n++) {
    double total = arcs[n].energy;
    for (int slot = 0; slot < MOST_SOURCES; slot++)
      if (arcs[n].sources[slot] != NO_STATE) total += graph->values[arcs[n].sources[slot]];
    if (!(total > -INF)) fail(graph->call, INPUT_IS_BAD, "an arc has an energy that is NaN or -inf");
    if (!isfinite(total) || (LATENT_BETA < INF && !is_allowed(graph->call, arcs + n))) continue;
    if (kept < n) arcs[kept] = arcs[n];
    arcs[kept++].total = total;
  }
  graph->arcs.count = kept;
  if (graph->required) keep_those_that_set_most(graph, state);
  for (i64 n = 0; n < graph->arcs.count; n++)
    if (!best || arcs[n].total < best->total) best = arcs + n;
  return best;
}

/* Replaces the total of each listed arc by its unnormalised probability, and returns their sum. For beta = inf the best
 * arc has it all. */
static double to_potentials(Graph *graph, const Arc *best) {
  const double least = best->total, beta = graph->beta;
  double sum = 0;
  for (Arc *arc = graph->arcs.at; arc < graph->arcs.at + graph->arcs.count; arc++)
    sum += arc->total = arc == best ? 1 : beta == INF ? 0 : exp(beta * (least - arc->total));
  return sum;
}

static void solve_state(Graph *graph, i64 state) {
  const Arc *best = weigh_arcs(graph, state, 1);
  graph->values[state] = best ? best->total : INF;
  if (graph->beta < INF && graph->arcs.count > 1) graph->values[state] -= log(to_potentials(graph, best)) / graph->beta;
}

/* The inside pass. Returns the soft minimum over the root's derivations, which is inf if it has none. */
static double solve(Graph *graph, double beta) {
  Call *call = graph->call;
  const i64 root = graph->states - 1;
  if (!graph->values) graph->values = NEW(double, graph->states);
  if (!graph->settings && graph->required) graph->settings = NEW(i64, graph->states);
  graph->beta = beta;
  for (i64 state = 0, done; state <= root && !call->status; state += int_maximum(done, 1))
    if (!(done = graph->solve_run && state < root ? graph->solve_run(graph, state) : 0)) solve_state(graph, state);
  if (call->status) return INF;
  const double value = graph->values[root] + graph->constant;
  if (!(value > -INF)) fail(call, INPUT_IS_BAD, "the energy is too far below 0 to hold");
  return value;
}

/* Shares a state's marginal among its arcs, and so among their sources and marks. */
static void visit_state(Graph *graph, const Visits *visits, i64 state) {
  const Arc *best = visits->of_states[state] > 0 ? weigh_arcs(graph, state, 1) : NULL;
  if (!best) return;
  const double scale = visits->of_states[state] / to_potentials(graph, best);
  for (const Arc *arc = graph->arcs.at; arc < graph->arcs.at + graph->arcs.count; arc++) {
    for (int slot = 0; slot < MOST_SOURCES; slot++)
      if (arc->sources[slot] != NO_STATE) visits->of_states[arc->sources[slot]] += scale * arc->total;
    for (const Mark *mark = arc->marks; visits->count && mark < arc->marks + MOST_MARKS; mark++)
      if (is_present(graph->call, *mark)) visits->count(graph->call, visits->context, *mark, scale * arc->total);
  }
}

/* The outside pass, after `solve`. Returns the states' marginals, or NULL. */
static const double *find_visits(Graph *graph, CountMark *count, void *context) {
  Call *call = graph->call;
  const i64 root = graph->states - 1;
  const Visits visits = {NEW_ZEROS(double, graph->states), count, context};
  if (visits.of_states) visits.of_states[root] = 1;
  for (i64 state = root, done; state >= 0 && !call->status; state -= int_maximum(done, 1))
    if (!(done = graph->visit_run && state < root ? graph->visit_run(graph, &visits, state) : 0))
      visit_state(graph, &visits, state);
  return call->status ? NULL : visits.of_states;
}

#endif
