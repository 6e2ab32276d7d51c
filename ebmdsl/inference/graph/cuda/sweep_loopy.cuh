/* Loopy belief propagation, as min-sum, sum-product or tree-reweighted sum-product, and the Bethe free energy.
 *
 * `messages` has a row of energies for each edge: from the factor to the variable. `beliefs` has a row for each
 * variable: its unary energies plus its messages. `states` is [samples]. ../kernels/sweep_loopy.h is the same method on
 * the CPU.
 *
 * `each_variable` visits the variables in order, with a group of threads for each, in which LANE is a thread's index.
 * `floors` has the minima that were subtracted from the variables' unary energies. A cavity is a variable's message to
 * a factor. A factor's appearance probability weights its entropy in the tree-reweighted form, and is otherwise 1. */
#ifndef EBM_SWEEP_LOOPY_CUH
#define EBM_SWEEP_LOOPY_CUH

#include "sweep_messages.cuh"

/* Around loops of hard constraints messages grow without end, and must not overflow into "impossible". */
#define LARGEST_MESSAGE ((real)1e30)

/* A sample's state, and the order of a sweep; both mirror sweeper.py. A sample that is CARRIED only has its messages
 * and beliefs copied to the `next` arrays. */
enum { IDLE, ACTIVE, CARRIED };
enum { FORWARD, BACKWARD, PARALLEL };

/* Stores a damped message. Returns the change before damping: absolute for entries below `unit`, and relative for large
 * ones. */
INLINE real replace_message(Row &message, const Row &fresh, const Row &belief, real damping, real unit) {
  real change = 0;
  EACH_CHUNK(c) {
    real old = message.at[c], next = fresh.at[c] < INF ? min_of(fresh.at[c], LARGEST_MESSAGE) : INF;
    real low = min_of(old, next), moved = max_of(old, next) - low;
    if (belief.at[c] < INF && moved > change * (unit + low)) change = moved / (unit + low);
    message.at[c] = damping && next < INF ? min_of(next + damping * (old - next), LARGEST_MESSAGE) : next;
  }
  return change;
}

/* One sweep. Going FORWARD or BACKWARD, each variable updates in place its messages from the factors that have a
 * variable visited before it. In PARALLEL it updates all of them, into the `next` arrays. `changes` takes each sample's
 * largest change as the bits of a double, which atomicMax orders correctly. */
SWEEP_KERNEL propagate(GRAPH_PARAMETERS, SCHEDULE_PARAMETERS, const i8 *states, i32 direction, real beta, real damping,
                       const double *units, real *messages, real *beliefs, real *next_messages, real *next_beliefs,
                       u64 *changes) {
  const Work work = DRAW_TASK(direction == BACKWARD);
  const i8 state = states[work.sample];
  if (state == IDLE) return;
  const Graph graph = THE_GRAPH;
  const Messages old = THE_MESSAGES, next = {{next_messages, slots}, {next_beliefs, variables}, nullptr};
  const real unit = units[work.sample];
  real change = 0;
  each_variable(work, [&](i32 v) {
    Row belief = load(graph.unary, v);
    each_edge(graph, v, [&](const Edge &edge) {
      bool is_updated = direction == PARALLEL ? state == ACTIVE : direction == BACKWARD ? edge.has_later
              : edge.has_earlier;
      Row message = load(old.rows, edge.row);
      if (is_updated) {
        Row fresh;
        message_of(graph, old, edge, counts[v], beta, fresh);
        change = max_of(change, replace_message(message, fresh, load(old.beliefs, v), damping, unit));
      }
      if (is_updated || direction == PARALLEL) store(next.rows, edge.row, message);
      add(belief, message);
    });
    store(next.beliefs, v, belief);
  });
  change = -warp_min(-change);
  if (threadIdx.x % WARP == 0 && change > 0) atomicMax(&changes[work.sample], (u64)__double_as_longlong(change));
}

/* Each variable's part of the Bethe free energy, with that of the factors in whose scope it comes first. */
SWEEP_KERNEL bethe(GRAPH_PARAMETERS, SCHEDULE_PARAMETERS, const i8 *states, real beta, const real *floors,
                   real *messages, real *beliefs, double *parts) {
  const Work work = DRAW_TASK(false);
  if (states[work.sample] == IDLE) return;
  const Graph graph = THE_GRAPH;
  const Messages state = THE_MESSAGES;
  each_variable(work, [&](i32 v) {
    double free_energy = row_soft_min(load(state.beliefs, v), beta);
    double part = free_energy < INF ? floors[v] + free_energy : INF;
    each_edge(graph, v, [&](const Edge &edge) {
      const real appearance = appearance_of(state, edge.factor);
      if (free_energy < INF) part -= appearance * free_energy;
      if (edge.position) return;
      Row row;
      part += message_of(graph, state, edge, counts[v], beta, row);
      add(row, cavity_of(state, edge.factor, v, edge.row));
      part += row_soft_min(row, beta / appearance);
    });
    if (!LANE) parts[v] = part;
  });
}

/* Copies the beliefs to `results`, which is laid out like the unary energies. */
SWEEP_KERNEL read_beliefs(GRAPH_PARAMETERS, SCHEDULE_PARAMETERS, const i8 *states, const i64 *unary_at, real *beliefs,
                          double *results) {
  const Work work = DRAW_TASK(false);
  if (states[work.sample] == IDLE) return;
  each_variable(work, [&](i32 v) {
    Row belief = load({beliefs, variables}, v);
    EACH_CHUNK(c) if (LABEL(c) < counts[v]) results[unary_at[v] + LABEL(c)] = belief.at[c];
  });
}

#endif
