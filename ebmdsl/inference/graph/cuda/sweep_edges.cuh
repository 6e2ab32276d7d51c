/* Makes the arrays of `Edges` in sweep_edges.py, with a thread for each variable.
 *
 * An edge is a slot of a factor's scope, seen from its variable. `Incidence` has the variables' old numbers, and
 * `originals` gives that of each new one. */
#ifndef EBM_SWEEP_EDGES_CUH
#define EBM_SWEEP_EDGES_CUH

#include "sweep_order.cuh"

#define EDGE_WORDS 8 /* the fields of `Edge` in sweep_graph.cuh */
#define EDGE_PARAMETERS                                                                                   \
  i64 variables, const i32 *originals, const i64 *edge_starts, const i32 *edge_factors, const i64 *slot_starts, \
      const i32 *scopes

/* Visits a variable's edges, with the ordinal of each among them, its factor and its slot. */
template <class Visit> INLINE void each_slot(const Incidence &graph, i32 v, Visit visit) {
  for (i64 edge = graph.edge_starts[v]; edge < graph.edge_starts[v + 1]; edge++) {
    i32 factor = graph.edge_factors[edge];
    i64 slot = graph.slot_starts[factor];
    while (graph.scopes[slot] != v) slot++;
    visit(edge - graph.edge_starts[v], factor, slot);
  }
}

/* A variable's message number n has the row `row_starts[n] + row_places[v]`. */
KERNEL number_slots(EDGE_PARAMETERS, const i32 *row_starts, const i32 *row_places, i32 *slot_variables,
                    i32 *slot_rows) {
  const Incidence graph = {edge_starts, edge_factors, slot_starts, scopes};
  FOR_EACH(v, variables)
    each_slot(graph, originals[v], [&](i64 ordinal, i32, i64 slot) {
      slot_variables[slot] = (i32)v, slot_rows[slot] = row_starts[ordinal] + row_places[v];
    });
}

/* Variables are visited by their `ranks`, or if that is null by their new numbers. */
KERNEL fill_edges(EDGE_PARAMETERS, const i32 *new_starts, const i32 *slot_variables, const i32 *slot_rows,
                  const i32 *table_numbers, const i32 *ranks, i32 *edges) {
  const Incidence graph = {edge_starts, edge_factors, slot_starts, scopes};
  FOR_EACH(v, variables)
    each_slot(graph, originals[v], [&](i64 ordinal, i32 factor, i64 slot) {
      i64 first = slot_starts[factor], end = slot_starts[factor + 1];
      i64 other = end - first == 2 ? first + end - 1 - slot : slot;
      i32 has_earlier = 0, has_later = 0, *edge = edges + (new_starts[v] + ordinal) * EDGE_WORDS;
      for (i64 at = first; at < end; at++) {
        i64 gap = ranks ? ranks[slot_variables[at]] - ranks[v] : slot_variables[at] - v;
        has_earlier |= gap < 0, has_later |= gap > 0;
      }
      edge[0] = slot_rows[slot], edge[1] = other == slot ? -1 : slot_variables[other], edge[2] = slot_rows[other];
      edge[3] = factor, edge[4] = table_numbers[factor], edge[5] = (i32)(slot - first);
      edge[6] = has_earlier, edge[7] = has_later;
    });
}

/* For each factor: the most factors by which one of its variables is joined to earlier ones. `most` starts at 1. */
KERNEL count_inward(i64 variables, const i32 *new_starts, const i32 *edges, i32 *most) {
  FOR_EACH(v, variables) {
    const i32 *first = edges + (i64)new_starts[v] * EDGE_WORDS, *end = edges + (i64)new_starts[v + 1] * EDGE_WORDS;
    i32 inward = 0;
    for (const i32 *edge = first; edge < end; edge += EDGE_WORDS) inward += edge[6];
    for (const i32 *edge = first; edge < end; edge += EDGE_WORDS)
      if (edge[6]) atomicMax(&most[edge[3]], inward);
  }
}

#endif
