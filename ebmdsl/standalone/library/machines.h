/* The composition of a lattice with its machines, such as a lexicon; see inference/lattice/machines.py.
 *
 * The product lists the pairs of states that paths reach, and their arcs. As an epsilon filter, the lattice's empty
 * arcs between two labels all come before the machine's, so each pair of paths gives one path. An arc's label is its
 * last mark. */
#ifndef EBM_STANDALONE_MACHINES_H
#define EBM_STANDALONE_MACHINES_H

#include "lattice.h"

enum { READS_NOTHING = -1, READS_THE_END = -3, WRITES_THE_SAME = -4 };
/* A machine's sections. Its arcs are sorted by source and then by input, and each weighs an entry of a table, or -1 for
 * none. A state's level is above those of the states that lead to it by arcs which read nothing. */
enum { ARC_STARTS, INPUTS, OUTPUTS, TARGETS, TABLES, ENTRIES, LEVELS };

typedef struct {
  i64 origin, last_arc; /* the lattice's state, if the path has just entered it */
  int32_t machine_state, has_moved_alone;
} Pair;

typedef struct {
  Arc arc;
  i64 before; /* the arc before it that has the same target, or -1 */
} Link;

typedef struct {
  Graph inner; /* the lattice, or its product with the machines before this one */
  LIST_OF(Pair) pairs;
  LIST_OF(Link) links;
  /* While it is being built: */
  const int32_t *arrays[LEVELS + 1];
  const Array *tables;
  i64 first, *pair_of; /* the pairs of the inner state at hand; and the newest for each state and kind of move */
} Product;

static void list_product_arcs(Graph *graph, i64 state, int may_factor) {
  const Product *product = graph->structure;
  for (i64 n = product->pairs.at[state].last_arc; n >= 0; n = product->links.at[n].before)
    add_arc(graph, product->links.at[n].arc);
}

/* Adds an arc into the pair that has the inner state at hand and this state of the machine. */
static void link_pair(Call *call, Product *product, Arc arc, i64 origin, int32_t machine_state, int has_moved_alone) {
  i64 *target = product->pair_of + 2 * (i64)machine_state + has_moved_alone;
  if (*target < product->first) {
    if (!APPEND(product->pairs)) return;
    product->pairs.at[*target = product->pairs.count - 1] = (Pair){origin, -1, machine_state, has_moved_alone};
  }
  Link *link = APPEND(product->links);
  if (!link) return;
  *link = (Link){arc, product->pairs.at[*target].last_arc};
  product->pairs.at[*target].last_arc = product->links.count - 1;
}

/* Joins an arc from a pair to each arc of the machine that reads `input` there. With a `level`, only those into it. */
static void follow_machine(Call *call, Product *product, Arc arc, int32_t input, i64 origin, int32_t level) {
  const int32_t *const *arrays = product->arrays, state = product->pairs.at[arc.sources[0]].machine_state;
  int32_t at = arrays[ARC_STARTS][state];
  for (int32_t stop = arrays[ARC_STARTS][state + 1], middle; at < stop;)
    if (arrays[INPUTS][middle = at + (stop - at) / 2] < input) at = middle + 1; else stop = middle;
  for (; at < arrays[ARC_STARTS][state + 1] && arrays[INPUTS][at] == input; at++) {
    const int32_t table = arrays[TABLES][at], entry = arrays[ENTRIES][at], target = arrays[TARGETS][at];
    if (level && arrays[LEVELS][target] != level) continue;
    Arc joined = arc;
    if (table >= 0 && entry < product->tables[table].length)
      joined.energy += ((const real *)product->tables[table].at)[entry];
    if (arrays[OUTPUTS][at] != WRITES_THE_SAME) joined.marks[MOST_MARKS - 1].value = arrays[OUTPUTS][at];
    link_pair(call, product, joined, origin, input == READS_THE_END ? 0 : target, level != 0);
  }
}

static Arc empty_arc(i64 source) {
  Arc arc = {.sources = {source}};
  for (int slot = 0; slot < MOST_MARKS; slot++) arc.marks[slot] = (Mark){SPELLED, 0, -1, 0};
  return arc;
}

/* Replaces the graph by its product with one more machine. */
static void compose(Graph *graph, int number, const Array *tables) {
  Call *call = graph->call;
  const Machine machine = MACHINES[number];
  Product *product = NEW_ZEROS(Product, 1);
  i64 *firsts = NEW(i64, graph->states + 2); /* of the pairs of the start, and then of each inner state */
  i64 *pair_of = take_filled(call, &call->scratch, 2.0 * machine.states, sizeof(i64), -1);
  if (call->status) return;
  *product = (Product){.inner = *graph, .tables = tables, .pair_of = pair_of};
  for (int n = 0; n <= LEVELS; n++) product->arrays[n] = call->model->sections[machine.first_section + n];
  Graph *inner = &product->inner;
  for (i64 state = NO_STATE; state < inner->states && !call->status; state++) {
    firsts[state + 1] = product->first = product->pairs.count;
    if (state == NO_STATE) link_pair(call, product, empty_arc(NO_STATE), NO_STATE, 0, 0);
    else list_arcs(inner, state, 0);
    for (i64 n = 0; n < inner->arcs.count; n++) {
      Arc arc = inner->arcs.at[n];
      const i64 source = arc.sources[0], label = arc.marks[MOST_MARKS - 1].value;
      for (i64 from = firsts[source + 1]; from < firsts[source + 2] && !call->status; from++) {
        const Pair pair = product->pairs.at[arc.sources[0] = from];
        if (label >= 0) follow_machine(call, product, arc, (int32_t)label, state, 0);
        else if (!pair.has_moved_alone) link_pair(call, product, arc, state, pair.machine_state, 0);
      }
    }
    for (int32_t level = 1; level <= machine.top_level; level++)
      for (i64 from = product->first, stop = product->pairs.count; from < stop; from++)
        follow_machine(call, product, empty_arc(from), READS_NOTHING, NO_STATE, level);
  }
  if (call->status) return;
  Arc never = empty_arc(NO_STATE); /* so that the root exists in any case */
  never.energy = INF, product->first = product->pairs.count;
  link_pair(call, product, never, NO_STATE, 0, 0);
  for (i64 from = firsts[inner->states]; from < product->first && !call->status; from++)
    follow_machine(call, product, empty_arc(from), READS_THE_END, NO_STATE, 0);
  *graph = (Graph){.call = call, .structure = product, .states = product->pairs.count, .list = list_product_arcs,
                   .constant = inner->constant};
}

static int open_graph(Call *call, Graph *graph, int wants_spans) {
  Array tables[MACHINE_TABLE_COUNT + 1] = {{NULL, 0}};
  if (open_lattice(call, graph)) machine_tables(call, tables);
  for (int n = 0; n < MACHINE_COUNT && !call->status; n++) compose(graph, n, tables);
  return !call->status;
}

static i64 path_place(const Graph *graph, i64 state) {
  for (int n = 0; n < MACHINE_COUNT && state != NO_STATE; n++) {
    const Product *product = graph->structure;
    state = product->pairs.at[state].origin, graph = &product->inner;
  }
  return state == NO_STATE ? NO_STATE : lattice_place(graph, state);
}

static const i64 *path_shape(const Graph *graph) {
  for (int n = 0; n < MACHINE_COUNT; n++) graph = &((const Product *)graph->structure)->inner;
  return ((const Lattice *)graph->structure)->shape;
}

#endif
