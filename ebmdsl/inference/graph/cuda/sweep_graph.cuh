/* A batch of factor graphs as `Layout` in sweep_layout.py numbers them.
 *
 * A slot is one entry of a factor's scope. `slot_starts` lists the slots by factor and `edge_starts` lists them by
 * variable, as edges, both in CSR form. One group of GROUP threads visits a variable, and holds a `Row`, which has a
 * number for each label (sweep_rows.cuh). */
#ifndef EBM_SWEEP_GRAPH_CUH
#define EBM_SWEEP_GRAPH_CUH

#include "sweep_schedule.cuh"

/* Without the 1, the compiler spills registers to fit more blocks. */
#define SWEEP_KERNEL KERNEL __launch_bounds__(EBM_MOST_THREADS, 1)

/* An edge of the factor graph, seen from its variable; `fill_edges` makes it. `position` is the variable's index in
 * the scope. `has_earlier` and `has_later` say whether the scope has a variable that is visited before or after it. */
struct alignas(16) Edge {
  i32 row;              /* of its message */
  i32 other, other_row; /* the other end of a pairwise factor, or else -1 */
  i32 factor, table, position, has_earlier, has_later;
};

struct Graph {
  i64 variables, slots;
  const i32 *counts, *edge_starts; /* for each variable: its number of values, and its first edge */
  const Edge *edges;
  const i64 *slot_starts;
  const i32 *slot_variables, *slot_rows; /* for each slot: its variable, and the row of its message */
  const Table *tables;
  const real *energies, *weights; /* the weights are null where all are 1 */
  Rows unary;                     /* clamped, and less their minimum */
};

/* A kernel cannot take a struct, so it takes the members. `appearances` is null, or has each factor's appearance
 * probability for tree-reweighted belief propagation. */
#define GRAPH_PARAMETERS                                                                                            \
  i64 variables, i64 slots, const i32 *__restrict__ counts, const i32 *__restrict__ edge_starts,                    \
      const i64 *__restrict__ slot_starts, const i32 *__restrict__ slot_variables,                                  \
      const i32 *__restrict__ slot_rows, const i64 *__restrict__ tables, const real *__restrict__ energies,         \
      const real *__restrict__ weights, real *__restrict__ unary, const i32 *__restrict__ edges,                    \
      const real *__restrict__ appearances
#define THE_GRAPH                                                                                           \
  Graph{variables, slots, counts, edge_starts, (const Edge *)edges, slot_starts, slot_variables, slot_rows, \
        (const Table *)tables, energies, weights, {unary, variables}}

INLINE real weight_of(const Graph &graph, i64 factor) { return graph.weights ? graph.weights[factor] : 1; }

template <class Visit> INLINE void each_edge(const Graph &graph, i32 v, Visit visit) {
  for (i32 at = graph.edge_starts[v], end = graph.edge_starts[v + 1]; at < end; at++) {
    Edge edge = graph.edges[at];
    visit(edge);
  }
}

/* Loads the unary energies, clamped by `fixed` unless that is null. `floors` takes the minimum that was subtracted from
 * each row. */
SWEEP_KERNEL load_unary(GRAPH_PARAMETERS, const i64 *unary_at, const i32 *fixed, real *floors) {
  const Graph graph = THE_GRAPH;
  FOR_EACH_GROUP(v, variables) {
    Row row;
    i32 clamped = fixed ? fixed[v] : -1;
    EACH_CHUNK(c)
      row.at[c] = LABEL(c) < counts[v] && (clamped < 0 || clamped == LABEL(c)) ? energies[unary_at[v] + LABEL(c)] : INF;
    real minimum = normalise(row, counts[v]);
    store(graph.unary, v, row);
    if (!LANE) floors[v] = minimum;
  }
}

#endif
