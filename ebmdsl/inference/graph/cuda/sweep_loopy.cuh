/* Loopy belief propagation, as min-sum or sum-product; ../graph/sweep_loopy.h is the same on the CPU. */
#ifndef EBM_SWEEP_LOOPY_CUH
#define EBM_SWEEP_LOOPY_CUH

#include "sweep_messages.cuh"

/* Around loops of hard constraints messages grow without end, and must not overflow into "impossible". */
#define LARGEST_MESSAGE ((real)1e30)

/* Both mirror sweeper.py. A sample that is CARRIED only has its state copied. */
enum { IDLE, ACTIVE, CARRIED };
enum { FORWARD, BACKWARD, AT_ONCE };

/* Returns the change before damping: absolute for small entries, and relative for large ones. */
INLINE real replace_message(Row &message, const Row &fresh, const Row &belief, real damping, real unit) {
  real change = 0;
  EACH_CHUNK(c) {
    real old = message.at[c], next = fresh.at[c] < INF ? lesser(fresh.at[c], LARGEST_MESSAGE) : INF;
    real low = lesser(old, next), moved = greater(old, next) - low;
    if (belief.at[c] < INF && moved > change * (unit + low)) change = moved / (unit + low);
    message.at[c] = damping && next < INF ? lesser(next + damping * (old - next), LARGEST_MESSAGE) : next;
  }
  return change;
}

/* Each variable hears from the factors that hold one visited before it, and its new rows replace the old ones. AT_ONCE
 * it hears from all, and the new rows go elsewhere. `changes` holds the bits of doubles, which rise as they do. */
SWEEP_KERNEL propagate(GRAPH_PARAMETERS, WALK_PARAMETERS, const i8 *states, i32 direction, real beta, real damping,
                       const double *units, real *messages, real *beliefs, real *next_messages, real *next_beliefs,
                       u64 *changes) {
  const i8 state = states[SAMPLE];
  if (state == IDLE) return;
  const Graph graph = THE_GRAPH;
  const Messages old = THE_MESSAGES, next = {{next_messages, slots}, {next_beliefs, variables}, nullptr};
  const real unit = units[SAMPLE];
  real change = 0;
  each_variable(THE_WALK, direction == BACKWARD, [&](i32 v) {
    Row belief = load(graph.own, v);
    each_edge(graph, v, [&](const Edge &edge) {
      bool hears = direction == AT_ONCE ? state == ACTIVE : direction == BACKWARD ? edge.has_later : edge.has_earlier;
      Row message = load(old.rows, edge.row);
      if (hears) {
        Row fresh;
        message_of(graph, old, edge, counts[v], beta, fresh);
        change = greater(change, replace_message(message, fresh, load(old.beliefs, v), damping, unit));
      }
      if (hears || direction == AT_ONCE) store(next.rows, edge.row, message);
      add(belief, message);
    });
    store(next.beliefs, v, belief);
  });
  change = -warp_min(-change);
  if (threadIdx.x % WARP == 0 && change > 0) atomicMax(&changes[SAMPLE], (u64)__double_as_longlong(change));
}

/* Each variable's part of the Bethe free energy, with that of the factors in whose scope it comes first. */
SWEEP_KERNEL bethe(GRAPH_PARAMETERS, WALK_PARAMETERS, const i8 *states, real beta, const real *floors, real *messages,
                   real *beliefs, double *parts) {
  if (states[SAMPLE] == IDLE) return;
  const Graph graph = THE_GRAPH;
  const Messages state = THE_MESSAGES;
  each_variable(THE_WALK, false, [&](i32 v) {
    double alone = soft_least_of(load(state.beliefs, v), beta);
    double part = alone < INF ? floors[v] + alone : INF;
    each_edge(graph, v, [&](const Edge &edge) {
      const real appearance = appearance_of(state, edge.factor);
      if (alone < INF) part -= appearance * alone;
      if (edge.position) return;
      Row row;
      part += message_of(graph, state, edge, counts[v], beta, row);
      add(row, cavity_of(state, edge.factor, v, edge.row));
      part += soft_least_of(row, beta / appearance);
    });
    if (!LANE) parts[v] = part;
  });
}

/* Laid out like the variables' own energies. */
SWEEP_KERNEL read_beliefs(GRAPH_PARAMETERS, WALK_PARAMETERS, const i8 *states, const i64 *own_at, real *beliefs,
                          double *results) {
  if (states[SAMPLE] == IDLE) return;
  each_variable(THE_WALK, false, [&](i32 v) {
    Row belief = load({beliefs, variables}, v);
    EACH_CHUNK(c) if (LABEL(c) < counts[v]) results[own_at[v] + LABEL(c)] = belief.at[c];
  });
}

#endif
