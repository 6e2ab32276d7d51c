/* TRW-S, and choosing labels by messages; ../graph/sweep_dual.h is the same on the CPU, and says how they work. */
#ifndef EBM_SWEEP_DUAL_CUH
#define EBM_SWEEP_DUAL_CUH

#include "sweep_loopy.cuh"

/* The backward pass gives each variable's part of the bound, and of the magnitudes that were added up for it. */
SWEEP_KERNEL tighten(GRAPH_PARAMETERS, WALK_PARAMETERS, const i8 *states, i32 direction, const real *floors,
                     real *messages, double *parts) {
  if (states[SAMPLE] == IDLE) return;
  const Graph graph = THE_GRAPH;
  const Messages duals = {{messages, slots}, {nullptr, 0}, nullptr};
  const bool is_backward = direction == BACKWARD;
  each_variable(THE_WALK, is_backward, [&](i32 v) {
    double bound = floors[v], magnitude = 0;
    i32 onward = 0, degree = edge_starts[v + 1] - edge_starts[v];
    Row belief = load(graph.own, v), row;
    each_edge(graph, v, [&](const Edge &edge) {
      bool goes_on = is_backward ? edge.has_earlier : edge.has_later;
      onward += goes_on;
      if (is_backward ? edge.has_later : edge.has_earlier) {
        double shift = message_of(graph, duals, edge, counts[v], INF, row);
        store(duals.rows, edge.row, row);
        if (is_backward && !goes_on) {
          bound += shift;
          magnitude += fabs(shift) + fabs(weight_of(graph, edge.factor) * graph.tables[edge.table].range);
        }
      } else {
        row = load(duals.rows, edge.row);
      }
      add(belief, row);
    });
    const i32 pieces = greater(greater(onward, degree - onward), 1);
    if (is_backward) {
      double least = least_of(belief);
      if (onward < pieces) bound += (1 - (double)onward / pieces) * least, magnitude += least;
      if (!LANE) parts[2 * (i64)v] = bound, parts[2 * (i64)v + 1] = magnitude;
    }
    const real share = (real)1 / pieces;
    each_edge(graph, v, [&](const Edge &edge) {
      if (!(is_backward ? edge.has_earlier : edge.has_later)) return;
      row = load(duals.rows, edge.row);
      EACH_CHUNK(c) row.at[c] = taken_out(share * belief.at[c], row.at[c]);
      store(duals.rows, edge.row, row);
    });
  });
}

/* Where there is no possible label, one that breaks the fewest rules. */
#define PENALTY ((real)1e26)

/* Each variable takes its best label, given the labels before it and the messages from after it. */
SWEEP_KERNEL decode(GRAPH_PARAMETERS, WALK_PARAMETERS, const i8 *states, real *messages, real *beliefs, i32 *labels) {
  if (states[SAMPLE] == IDLE) return;
  const Graph graph = THE_GRAPH;
  const Messages state = THE_MESSAGES;
  each_variable(THE_WALK, false, [&](i32 v) {
    Row total = load(graph.own, v), row;
    each_edge(graph, v, [&](const Edge &edge) {
      auto decided_cavity = [&](i64 slot, i32 label) {
        i32 other = slot_variables[slot];
        return other > v ? cavity_at(graph, state, edge.factor, slot, label) : labels[other] == label ? (real)0 : INF;
      };
      if (!edge.has_earlier) row = load(state.rows, edge.row);
      else if (edge.has_later) wide_message(graph, edge, counts[v], decided_cavity, INF, row);
      else conditional_row(graph, edge, counts[v], labels, row);
      EACH_CHUNK(c) total.at[c] += row.at[c] < INF ? row.at[c] : PENALTY;
    });
    i32 best = best_of(total);
    if (!LANE) labels[v] = best;
  });
}

#endif
