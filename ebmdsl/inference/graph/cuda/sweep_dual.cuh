/* Sequential tree-reweighted message passing (TRW-S, Kolmogorov 2006), which raises a lower bound on the minimum, and
 * decoding labels from messages.
 *
 * `messages` has a row for each edge. While a variable is visited, its rows hold its factors' messages to it.
 * Afterwards, those of the factors with a variable still to visit hold its messages to them. ../kernels/sweep_dual.h is
 * the same method on the CPU.
 *
 * `each_variable` visits the variables in order, with a group of threads for each, in which LANE is a thread's index.
 * A `Row` has an energy for each label. `states` says which samples are IDLE, and `floors` has the minima that were
 * subtracted from the variables' unary energies. A cavity is a variable's message to a factor. */
#ifndef EBM_SWEEP_DUAL_CUH
#define EBM_SWEEP_DUAL_CUH

#include "sweep_loopy.cuh"

/* One sweep. A backward one fills `parts`, [variables, 2], with each variable's part of the bound and of the magnitudes
 * that were added up for it. */
SWEEP_KERNEL tighten(GRAPH_PARAMETERS, SCHEDULE_PARAMETERS, const i8 *states, i32 direction, const real *floors,
                     real *messages, double *parts) {
  const bool is_backward = direction == BACKWARD;
  const Work work = DRAW_TASK(is_backward);
  if (states[work.sample] == IDLE) return;
  const Graph graph = THE_GRAPH;
  const Messages duals = {{messages, slots}, {nullptr, 0}, nullptr};
  each_variable(work, [&](i32 v) {
    double bound = floors[v], magnitude = 0;
    i32 onward = 0, degree = edge_starts[v + 1] - edge_starts[v];
    Row belief = load(graph.unary, v), row;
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
    /* The belief is shared equally among the chains through v, of which `onward` go on to variables still to visit. */
    const i32 chains = max_of(max_of(onward, degree - onward), 1);
    if (is_backward) {
      double minimum = row_min(belief);
      if (onward < chains) bound += (1 - (double)onward / chains) * minimum, magnitude += minimum;
      if (!LANE) parts[2 * (i64)v] = bound, parts[2 * (i64)v + 1] = magnitude;
    }
    const real share = (real)1 / chains;
    each_edge(graph, v, [&](const Edge &edge) {
      if (!(is_backward ? edge.has_earlier : edge.has_later)) return;
      row = load(duals.rows, edge.row);
      EACH_CHUNK(c) row.at[c] = cavity_value(share * belief.at[c], row.at[c]);
      store(duals.rows, edge.row, row);
    });
  });
}

/* Stands in for inf, so that a variable with no possible label takes one that breaks the fewest constraints. */
#define PENALTY ((real)1e26)

/* Each variable takes its best label, given the labels before it and the messages from after it. */
SWEEP_KERNEL decode(GRAPH_PARAMETERS, SCHEDULE_PARAMETERS, const i8 *states, real *messages, real *beliefs,
                    i32 *labels) {
  const Work work = DRAW_TASK(false);
  if (states[work.sample] == IDLE) return;
  const Graph graph = THE_GRAPH;
  const Messages state = THE_MESSAGES;
  each_variable(work, [&](i32 v) {
    Row conditional = load(graph.unary, v), row;
    each_edge(graph, v, [&](const Edge &edge) {
      auto decided_cavity = [&](i64 slot, i32 label) {
        i32 other = slot_variables[slot];
        return other > v ? cavity_at(graph, state, edge.factor, slot, label) : labels[other] == label ? (real)0 : INF;
      };
      if (!edge.has_earlier) row = load(state.rows, edge.row);
      else if (edge.has_later) higher_order_message(graph, edge, counts[v], decided_cavity, INF, row);
      else conditional_row(graph, edge, counts[v], labels, row);
      EACH_CHUNK(c) conditional.at[c] += row.at[c] < INF ? row.at[c] : PENALTY;
    });
    i32 best = row_argmin(conditional);
    if (!LANE) labels[v] = best;
  });
}

#endif
