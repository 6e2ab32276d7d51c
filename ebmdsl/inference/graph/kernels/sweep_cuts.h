/* Alpha-expansion (Boykov, Veksler and Zabih 2001): every variable keeps its label or takes `alpha`, and a minimum cut
 * finds the best such move. One move from all 0 to alpha = 1 minimises a submodular binary energy. All factors must be
 * pairwise. The flow network has a node for each variable and two arcs for each factor. */
#ifndef EBM_SWEEP_CUTS_H
#define EBM_SWEEP_CUTS_H

#include "max_flow.h"
#include "sweep_tables.h"

/* The label of v after the move: alpha if it `moves` and has such a value, and otherwise its current one. */
INLINE int32_t moved_label(const Sweeper *s, int64_t v, int32_t alpha, int moves) {
  return moves && alpha < s->counts[v] ? alpha : s->labels[v];
}

/* More than any two possible configurations differ by, so that it can stand for inf. */
static double finite_infinity(const Sweeper *s, int64_t sample) {
  double sum = 1;
  EACH_VARIABLE(v)
    for (int32_t k = 0; k < s->counts[v]; k++) sum += s->unary[v].at[k] < INF ? s->unary[v].at[k] : 0;
  EACH_FACTOR(factor) sum += fabs(factor->weight) * s->tables[factor->table].range;
  return 2 * sum;
}

/* Makes one move on `s->labels`, and returns whether every factor was submodular for it. One that is not is made so by
 * raising its two mixed entries, which still never makes a move worse. With `only_exact`, it leaves the labels as they
 * are instead. */
static int expand(Sweeper *s, int64_t sample, int32_t alpha, int only_exact) {
  int64_t first = s->graphs.starts[sample], count = s->graphs.starts[sample + 1] - first, arc = 0, at = 0;
  int64_t first_factor = s->graphs.factor_starts[sample];
  int64_t arc_count = 2 * (s->graphs.factor_starts[sample + 1] - first_factor);
  /* `parts` are reusable buffers, of which 8 to 10 belong to this function. */
  Node *nodes = RESERVE(&s->arena, s->parts + 8, Node, count);
  double *capacities = RESERVE(&s->arena, s->parts + 9, double, arc_count), huge = finite_infinity(s, sample);
  int32_t *heads = RESERVE(&s->arena, s->parts + 10, int32_t, 2 * arc_count + count + 1);
  int32_t *arcs = heads + arc_count, *arc_starts = arcs + arc_count, is_exact = 1;
#define FINITE(energy, floor) ((energy) < INF ? (double)(energy) : (floor) + huge)
  EACH_VARIABLE(v) {
    const real *unary = s->unary[v].at;
    nodes[v - first] = (Node){.excess = FINITE(unary[moved_label(s, v, alpha, 1)], 0) - FINITE(unary[s->labels[v]], 0)};
    arc_starts[v - first] = at;
    EACH_EDGE(edge, v) arcs[at++] = 2 * (edge->factor - first_factor) + edge->position;
  }
  arc_starts[count] = at;
  EACH_FACTOR(factor) {
    const Table *table = &s->tables[factor->table];
    int32_t a = scope_of(s, factor)[0], b = scope_of(s, factor)[1];
    double e[2][2], floor = table->minimum < INF ? table->minimum : 0;
    for (int i = 0; i < 2; i++)
      for (int j = 0; j < 2; j++) {
        real entry =
            table->values[(int64_t)moved_label(s, a, alpha, i) * table->counts[1] + moved_label(s, b, alpha, j)];
        e[i][j] = factor->weight * FINITE(entry, floor);
      }
    double slack = (e[0][1] - e[0][0]) + (e[1][0] - e[1][1]);
    if (slack < 0) {
      if (only_exact) return 0;
      is_exact = 0;
      e[0][1] -= slack / 2, e[1][0] -= slack / 2, slack = 0;
    }
    nodes[a - first].excess += (e[1][0] - e[0][0] + e[1][1] - e[0][1]) / 2;
    nodes[b - first].excess += (e[0][1] - e[0][0] + e[1][1] - e[1][0]) / 2;
    heads[arc] = b - first, heads[arc + 1] = a - first;
    capacities[arc] = capacities[arc + 1] = slack / 2;
    arc += 2;
  }
#undef FINITE
  maximise_flow(&(Flow){.count = count, nodes, arc_starts, arcs, heads, capacities});
  EACH_VARIABLE(v) s->labels[v] = moved_label(s, v, alpha, nodes[v - first].tree == SINK);
  return is_exact;
}

#endif
