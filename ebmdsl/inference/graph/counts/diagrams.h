/* Factors that are functions of sums, as decision diagrams. diagrams.py explains layers, nodes, edges, terminals and
 * the sink. The methods on them work on one sample, in double, and interface.py has their contracts. */
#ifndef EBM_COUNT_DIAGRAMS_H
#define EBM_COUNT_DIAGRAMS_H

#include "../../../backends/arena.h"

/* Both mirror the Python classes. */
typedef struct {
  int64_t variable_count, factor_count;
  const int64_t *value_starts, *starts, *variables, *factors, *moduli, *label_starts, *increments, *slot_starts,
      *by_factor, *table_at, *spans;
} Layers;

typedef struct {
  int64_t sink;
  const int64_t *node_starts, *edge_starts, *entries;
  const int32_t *targets;
} Diagrams;

#define EACH_LABEL(k, v) for (int64_t k = 0, count_ = count_of(g, v); k < count_; k++)
#define EACH_LAYER(l, v) for (int64_t l = g->starts[v]; l < g->starts[(v) + 1]; l++)
#define EACH_NODE(node, l) for (int64_t node = d->node_starts[l]; node < d->node_starts[(l) + 1]; node++)

INLINE int64_t count_of(const Layers *g, int64_t v) { return g->value_starts[v + 1] - g->value_starts[v]; }

INLINE int64_t first_terminal(const Layers *g, const Diagrams *d) {
  return d->node_starts[g->starts[g->variable_count]];
}

/* The number of a node's edge for label 0. */
INLINE int64_t first_edge(const Layers *g, const Diagrams *d, int64_t l, int64_t node) {
  return d->edge_starts[l] + (node - d->node_starts[l]) * (g->label_starts[l + 1] - g->label_starts[l]);
}

#endif
