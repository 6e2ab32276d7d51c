/* A lattice or a chart as a hypergraph. Generated text lists the arcs of its recurrence; this adds the factors.
 *
 * A *single* is an output or latent that keeps one value along a path. The marks of the singles come first on the
 * arcs into the root, and a *setting* is a value for each. Arcs set the elements of the other variables. */
#ifndef EBM_STANDALONE_LATTICE_H
#define EBM_STANDALONE_LATTICE_H

#include "hypergraph.h"
#include "inputs.h"
#include "set_once.h"

typedef struct {
  Operands operands;
  i64 shape[PATH_AXES];
  Instances terms[TERM_COUNT + 1];
} Lattice;

static int is_single(int variable) {
  for (int n = 0; n < SINGLE_COUNT; n++)
    if (SINGLES[n] == variable) return 1;
  return 0;
}

/* The sum of the terms that read singles, for the setting of an arc into the root. */
static double prior_of(const Call *call, const Lattice *lattice, const Arc *arc) {
  double sum = 0;
  for (int n = 0; n < TERM_COUNT; n++) {
    const Instances *each = lattice->terms + n;
    if (!TERMS[n].arity || !is_single(TERMS[n].variables[0])) continue;
    i64 entry = 0;
    for (int slot = 0; slot < TERMS[n].arity; slot++)
      for (const Mark *mark = arc->marks; mark < arc->marks + SINGLE_COUNT; mark++)
        if (mark->variable == TERMS[n].variables[slot] && is_present(call, *mark))
          entry = entry * call->variables[mark->variable].width + mark->value;
    for (i64 at = 0; at < each->instances && entry < each->entries; at++) sum += each->table[at * each->step + entry];
  }
  return sum;
}

static void list_lattice_arcs(Graph *graph, i64 state, int may_factor) {
  const Lattice *lattice = graph->structure;
  const Call *call = graph->call;
  if (state == graph->states - 1) list_ends(graph, &lattice->operands);
  else list_rule_arcs(graph, &lattice->operands, state, may_factor);
  for (i64 n = 0; TERM_COUNT && n < graph->arcs.count; n++) {
    Arc *arc = graph->arcs.at + n;
    if (state == graph->states - 1) arc->energy += prior_of(call, lattice, arc);
    for (const Mark *mark = arc->marks; mark < arc->marks + MOST_MARKS; mark++) {
      const Variable *variable = call->variables + mark->variable;
      if (variable->choices && is_present(call, *mark))
        arc->energy += variable->choices[mark->element * variable->width + mark->value];
    }
  }
}

/* Adds a term that reads no single to the graph's constant, or to the choices of its variable. */
static void add_term(Graph *graph, const Term *term, const Instances *each) {
  Call *call = graph->call;
  Variable *variable = term->arity ? call->variables + term->variables[0] : NULL;
  if (variable && !variable->choices)
    variable->choices = NEW_ZEROS(double, (double)variable->count * (double)variable->width);
  for (i64 at = 0; !call->status && at < each->instances; at++) {
    double *sums = variable ? variable->choices + each->elements[0][at] * variable->width : &graph->constant;
    for (i64 value = 0; value < each->entries; value++) sums[value] += each->table[at * each->step + value];
  }
}

/* Every derivation pays for the defaults, and an arc that sets an element only for the difference. */
static void pay_for_defaults(Graph *graph, Variable *variable) {
  for (i64 element = 0; element < variable->count; element++) {
    double *row = variable->choices + element * variable->width;
    const double paid = row[variable->fallback];
    for (i64 value = 0; paid < INF && value < variable->width; value++) row[value] -= paid;
    if (paid < INF) graph->constant += paid; else graph->required++;
  }
}

static int open_lattice(Call *call, Graph *graph) {
  Lattice *lattice = NEW_ZEROS(Lattice, 1);
  Array measures[PATH_AXES + VARIABLE_COUNT] = {{NULL, 0}}; /* the lengths of the axes, and then each variable's default */
  *graph = (Graph){.call = call, .structure = lattice, .list = list_lattice_arcs};
  if (!lattice) return 0;
  if (tabulate_terms(call, lattice->terms)) measure_lattice(call, measures);
  if (!call->status) find_operands(call, &lattice->operands);
  if (call->status) return 0;
  for (int axis = 0; axis < PATH_AXES; axis++) lattice->shape[axis] = *(const i64 *)measures[axis].at;
  for (int n = 0; n < TERM_COUNT; n++)
    if (!TERMS[n].arity || !is_single(TERMS[n].variables[0])) add_term(graph, TERMS + n, lattice->terms + n);
  for (int n = 0; n < VARIABLE_COUNT && !call->status; n++) {
    Variable *variable = call->variables + n;
    const i64 fallback = *(const i64 *)measures[PATH_AXES + n].at;
    if (is_within(fallback, variable->width)) variable->fallback = fallback;
    if (variable->choices && variable->fallback >= 0) pay_for_defaults(graph, variable);
  }
  const double states = count_states(&lattice->operands) + 1;
  if (!(states * sizeof(double) <= call->most_bytes))
    return fail(call, MEMORY_IS_SHORT, "the lattice has too many states");
  graph->states = (i64)states;
  if (MAY_SET_WRONGLY && !call->status) require_set_once(graph);
  return !call->status;
}

/* A state's row-major place along the lattice's axes; NO_STATE for the root and for partial sums. */
static i64 lattice_place(const Graph *graph, i64 state) {
  const Lattice *lattice = graph->structure;
  return is_within(state, graph->states - 1) ? place_of_state(&lattice->operands, state) : NO_STATE;
}

#if MACHINE_COUNT == 0
static int open_graph(Call *call, Graph *graph, int wants_spans) { return open_lattice(call, graph); }
static inline i64 path_place(const Graph *graph, i64 state) { return lattice_place(graph, state); }
static inline const i64 *path_shape(const Graph *graph) { return ((const Lattice *)graph->structure)->shape; }
#endif

#endif
