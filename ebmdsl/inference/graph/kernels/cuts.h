/* Alpha-expansion (Boykov, Veksler and Zabih 2001): every variable keeps its label or takes `alpha`, and a minimum cut
 * finds the best such move. One move from all 0 to alpha = 1 minimises a submodular binary energy.
 *
 * All factors must be pairs. The flow network has a node for each variable and two arcs for each factor. Where the
 * factors come as stencils, it is a grid whose arcs are not listed. `fixed` has the clamped labels, and -1 for none. */
#ifndef EBM_CUTS_H
#define EBM_CUTS_H

#include "incumbents.h"
#include "max_flow.h"

#define MOST_ARCS_EACH 4 /* a grid may have this many arcs for each factor, of which the factor needs 2 */
#define EXPANSION_CYCLES 20

/* One move on one sample. Its first variable is node 0. */
typedef struct {
  const Graphs *graphs;
  const int32_t *fixed, *labels;
  int64_t sample, first;
  int32_t alpha, only_exact, is_exact;
  Arena *arena;
  Flow flow;
  int32_t *cursors; /* for listed arcs: how many of each node's are filled in */
  double huge;      /* stands for inf; 0 until an inf is met */
  const real *last_table;
  double minimum, range; /* of the finite entries of `last_table` */
} Move;

/* The label of v if it moves: alpha if it has such a value, and otherwise its current one. */
INLINE int32_t moved_label(const Move *move, int64_t v) {
  return move->alpha < move->graphs->counts[v] ? move->alpha : move->labels[v];
}

static void measure_table(Move *move, const real *table, int64_t size) {
  if (table == move->last_table) return;
  const Extremes ends = finite_extremes(table, size);
  move->last_table = table, move->minimum = ends.least, move->range = (double)ends.most - ends.least;
  leave_if_stopped(move->arena, size);
}

static int add_range(void *state, const Pair *pair) {
  Move *move = state;
  const Graphs *graphs = move->graphs;
  measure_table(move, graphs->energies + pair->table_at, (int64_t)graphs->counts[pair->a] * graphs->counts[pair->b]);
  move->huge += 2 * fabs(weight_of(graphs, pair->factor)) * move->range;
  return 1;
}

/* What an inf in this table counts as: more above its minimum than any two possible configurations differ by. */
static __attribute__((noinline)) double finite_infinity(Move *move, const real *table, int64_t size) {
  const Graphs *graphs = move->graphs;
  if (!move->huge) {
    move->huge = 2;
    for (int64_t v = move->first; v < graphs->starts[move->sample + 1]; v++)
      measure_table(move, graphs->energies + graphs->value_starts[v], graphs->counts[v]), move->huge += 2 * move->range;
    for_each_factor(graphs, move->sample, add_range, move);
  }
  return measure_table(move, table, size), move->minimum + move->huge;
}

/* A unary energy that is finite. A label that `fixed` rules out counts as inf. */
INLINE double unary_entry(Move *move, int64_t v, int32_t label) {
  const real *unary = move->graphs->energies + move->graphs->value_starts[v];
  int is_allowed = unary[label] < INF && (move->fixed[v] < 0 || move->fixed[v] == label);
  return is_allowed ? unary[label] : finite_infinity(move, unary, move->graphs->counts[v]);
}

INLINE double pair_entry(Move *move, const real *table, int64_t rows, int64_t columns, int64_t row, int64_t column) {
  real entry = table[row * columns + column];
  return entry < INF ? entry : finite_infinity(move, table, rows * columns);
}

/* Adds a factor to the network. One that is not submodular for this move is made so by raising its two mixed entries,
 * which still never makes a move worse. */
INLINE int add_pair(void *state, const Pair *pair) {
  Move *move = state;
  const Graphs *graphs = move->graphs;
  Flow *flow = &move->flow;
  const real *table = graphs->energies + pair->table_at;
  int64_t rows = graphs->counts[pair->a], columns = graphs->counts[pair->b];
  int32_t a_stays = move->labels[pair->a], a_moves = moved_label(move, pair->a), a = pair->a - move->first;
  int32_t b_stays = move->labels[pair->b], b_moves = moved_label(move, pair->b), b = pair->b - move->first;
  /* The rises if only a moves, if only b does, and if both do. A constant in the table costs them no digits. */
  double neither = pair_entry(move, table, rows, columns, a_stays, b_stays), weight = weight_of(graphs, pair->factor);
  double only_a = weight * (pair_entry(move, table, rows, columns, a_moves, b_stays) - neither);
  double only_b = weight * (pair_entry(move, table, rows, columns, a_stays, b_moves) - neither);
  double both = weight * (pair_entry(move, table, rows, columns, a_moves, b_moves) - neither);
  double slack = only_b + (only_a - both);
  if (slack < 0) move->is_exact = 0, slack = 0;
  flow->nodes[a].excess += (only_a - only_b + both) / 2, flow->nodes[b].excess += (only_b - only_a + both) / 2;
  int32_t forth = 2 * pair->stencil, back = forth + 1;
  if (flow->arc_starts) {
    forth = move->cursors[a]++, back = move->cursors[b]++;
    flow->arcs[flow->arc_starts[a] + forth] = (Arc){b, back}, flow->arcs[flow->arc_starts[b] + back] = (Arc){a, forth};
  }
  capacities_of(flow, a)[forth] = capacities_of(flow, b)[back] = slack / 2;
  return (move->is_exact || !move->only_exact) && !should_stop(16);
}

static int count_arcs(void *state, const Pair *pair) {
  Move *move = state;
  move->flow.arc_starts[pair->a - move->first + 1]++, move->flow.arc_starts[pair->b - move->first + 1]++;
  return 1;
}

/* Allocates a network with no capacity. A grid has a direction and its opposite for each stencil. */
static void allocate_network(Move *move) {
  const Graphs *graphs = move->graphs;
  Flow *flow = &move->flow;
  int64_t count = flow->count = graphs->starts[move->sample + 1] - move->first, margin = 0;
  int64_t factors = graphs->factor_starts[move->sample + 1] - graphs->factor_starts[move->sample];
  if (graphs->stencil_count && 2 * graphs->stencil_count * count <= MOST_ARCS_EACH * factors) {
    flow->offsets = ALLOC(move->arena, int32_t, flow->degree = 2 * graphs->stencil_count);
    for (int64_t n = 0; n < graphs->stencil_count; n++) {
      int64_t offset = graphs->stencils[move->sample * graphs->stencil_count + n].offset;
      flow->offsets[2 * n] = offset, flow->offsets[2 * n + 1] = -offset;
      if (llabs(offset) > margin) margin = llabs(offset);
    }
    flow->capacities = ALLOC(move->arena, double, (count + 2 * margin) * flow->degree) + margin * flow->degree;
  } else {
    flow->arc_starts = ALLOC(move->arena, int32_t, count + 1), move->cursors = ALLOC(move->arena, int32_t, count);
    flow->arcs = ALLOC(move->arena, Arc, 2 * factors), flow->capacities = ALLOC(move->arena, double, 2 * factors);
    for_each_factor(graphs, move->sample, count_arcs, move);
    for (int64_t v = 0; v < count; v++) flow->arc_starts[v + 1] += flow->arc_starts[v];
  }
  flow->nodes = ALLOC(move->arena, Node, count + 2 * margin) + margin;
}

/* Not inlined, since a function that calls `setjmp` is optimised less. */
static __attribute__((noinline)) int expand(Move *move, int32_t *labels) {
  allocate_network(move);
  if (!for_each_factor(move->graphs, move->sample, add_pair, move)) return 0;
  Node *nodes = move->flow.nodes;
  for (int64_t n = 0, v = move->first; n < move->flow.count; n++, v++)
    nodes[n].excess += unary_entry(move, v, moved_label(move, v)) - unary_entry(move, v, labels[v]);
  maximise_flow(&move->flow);
  for (int64_t n = 0, v = move->first; n < move->flow.count; n++, v++)
    labels[v] = nodes[n].tree == SINK ? moved_label(move, v) : labels[v];
  return move->is_exact;
}

/* Makes one move on the labels of each active sample, and says whether every factor was submodular for it. With
 * `only_exact`, the labels of the other samples stay as they are. */
int ebm_expand(const Graphs *graphs, const int32_t *fixed, const int8_t *active, int64_t alpha, int64_t only_exact,
               int32_t *labels, int8_t *was_exact) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  for (int64_t sample = 0; sample < graphs->samples && !should_stop(1); sample++) {
    if (!active[sample]) continue;
    Move move = {graphs, fixed, labels, sample, graphs->starts[sample], alpha, only_exact, 1, .arena = &arena};
    was_exact[sample] = expand(&move, labels);
    free_arena(&arena, EBM_OK);
  }
  return should_stop(0) ? EBM_NO_MEMORY : EBM_OK;
}

/* Cycles of moves over all labels, from those that the unary energies favour, until a cycle gains nothing. `labels` is
 * workspace. */
int ebm_run_expansion(const Graphs *graphs, const int8_t *active, const Effort *effort, const Incumbents *best,
                      int32_t *labels) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  const double start = seconds_now();
  const int64_t cycles = effort->iterations ? effort->iterations : EXPANSION_CYCLES;
  for (int64_t sample = 0; sample < graphs->samples; sample++) {
    if (!active[sample]) continue;
    int32_t most = 0;
    for (int64_t v = graphs->starts[sample]; v < graphs->starts[sample + 1]; v++) {
      const real *unary = graphs->energies + graphs->value_starts[v];
      labels[v] = best->fixed[v] < 0 ? 0 : best->fixed[v], most = graphs->counts[v] > most ? graphs->counts[v] : most;
      for (int32_t k = 1; k < graphs->counts[v] && best->fixed[v] < 0; k++)
        labels[v] = unary[k] < unary[labels[v]] ? k : labels[v];
    }
    for (int64_t left = cycles; left-- && !is_late(effort, start);) {
      for (int32_t alpha = 0; alpha < most; alpha++) {
        leave_if_stopped(&arena, 1);
        expand(&(Move){graphs, best->fixed, labels, sample, graphs->starts[sample], alpha, .arena = &arena}, labels);
        free_arena(&arena, EBM_OK);
      }
      if (update_incumbent(graphs, sample, labels, best)) continue;
      best->converged[sample] = 1;
      break;
    }
  }
  return should_stop(0) ? EBM_NO_MEMORY : EBM_OK;
}

#endif
