/* A batch of factor graphs, and the energy of a configuration. */
#ifndef EBM_GRAPH_TABLES_H
#define EBM_GRAPH_TABLES_H

#include "../../../backends/vector.h"

/* Mirrors `Graphs` and its `Structure` in interface.py. */
typedef struct {
  int64_t samples;
  const int64_t *starts;
  const int32_t *counts;
  const int64_t *value_starts, *factor_starts, *slot_starts;
  const int32_t *scopes;
  const int64_t *table_at;
  const real *energies;
  const real *weights; /* NULL where all are 1 */
} Graphs;

/* Mirrors `GraphGradient`. */
typedef struct {
  int64_t has_tables; /* 0 if only the variables' own energies are wanted */
  double *energies, *weights;
} Gradient;

INLINE real weight_of(const Graphs *graphs, int64_t factor) { return graphs->weights ? graphs->weights[factor] : 1; }

INLINE int64_t entry_of(const Graphs *graphs, int64_t factor, const int32_t *labels) {
  int64_t entry = 0;
  for (int64_t slot = graphs->slot_starts[factor]; slot < graphs->slot_starts[factor + 1]; slot++)
    entry = entry * graphs->counts[graphs->scopes[slot]] + labels[graphs->scopes[slot]];
  return graphs->table_at[factor] + entry;
}

INLINE double factor_energy(const Graphs *graphs, int64_t factor, const int32_t *labels) {
  return (double)weight_of(graphs, factor) * graphs->energies[entry_of(graphs, factor, labels)];
}

/* Give some probability to one entry of a factor's table. */
INLINE void add_mass(const Graphs *graphs, const Gradient *gradient, int64_t factor, int64_t entry, double mass) {
  if (mass == 0 || !gradient->has_tables) return;
  gradient->energies[entry] += mass * weight_of(graphs, factor);
  if (graphs->weights) gradient->weights[factor] += mass * graphs->energies[entry];
}

INLINE double configuration_energy(const Graphs *graphs, int64_t sample, const int32_t *labels) {
  double own = 0, shared = 0;
  for (int64_t v = graphs->starts[sample]; v < graphs->starts[sample + 1]; v++)
    own += graphs->energies[graphs->value_starts[v] + labels[v]];
  for (int64_t f = graphs->factor_starts[sample]; f < graphs->factor_starts[sample + 1]; f++)
    shared += factor_energy(graphs, f, labels);
  return own + shared;
}

#endif
