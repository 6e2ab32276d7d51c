/* A batch of factor graphs, and the energy of a configuration.
 *
 * Variables and factors are numbered across the batch, and `starts` and `factor_starts` give each sample's. Variable v
 * has counts[v] values, whose unary energies begin at energies[value_starts[v]]. Factor f reads the variables
 * scopes[slot_starts[f] : slot_starts[f + 1]]. Its energy is weights[f] times an entry of the row-major table that
 * begins at energies[table_at[f]], which factors may share. */
#ifndef EBM_GRAPH_TABLES_H
#define EBM_GRAPH_TABLES_H

#include "../../../backends/vector.h"

/* Mirrors the Python class `Graphs` and its `Structure`. */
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

/* Mirrors `GraphGradient`. Its arrays are laid out like those of `Graphs`. */
typedef struct {
  int64_t has_tables; /* 0 if only the gradient of the unary energies is wanted */
  double *energies, *weights;
} Gradient;

INLINE real weight_of(const Graphs *graphs, int64_t factor) { return graphs->weights ? graphs->weights[factor] : 1; }

/* The index in `energies` of the entry that a factor reads under these labels. */
INLINE int64_t entry_of(const Graphs *graphs, int64_t factor, const int32_t *labels) {
  int64_t entry = 0;
  for (int64_t slot = graphs->slot_starts[factor]; slot < graphs->slot_starts[factor + 1]; slot++)
    entry = entry * graphs->counts[graphs->scopes[slot]] + labels[graphs->scopes[slot]];
  return graphs->table_at[factor] + entry;
}

INLINE double factor_energy(const Graphs *graphs, int64_t factor, const int32_t *labels) {
  return (double)weight_of(graphs, factor) * graphs->energies[entry_of(graphs, factor, labels)];
}

/* Adds the gradient that comes from one entry of a factor's table having the probability `mass`. */
INLINE void add_mass(const Graphs *graphs, const Gradient *gradient, int64_t factor, int64_t entry, double mass) {
  if (mass == 0 || !gradient->has_tables) return;
  gradient->energies[entry] += mass * weight_of(graphs, factor);
  if (graphs->weights) gradient->weights[factor] += mass * graphs->energies[entry];
}

INLINE double configuration_energy(const Graphs *graphs, int64_t sample, const int32_t *labels) {
  double unary_sum = 0, factor_sum = 0;
  for (int64_t v = graphs->starts[sample]; v < graphs->starts[sample + 1]; v++)
    unary_sum += graphs->energies[graphs->value_starts[v] + labels[v]];
  for (int64_t f = graphs->factor_starts[sample]; f < graphs->factor_starts[sample + 1]; f++)
    factor_sum += factor_energy(graphs, f, labels);
  return unary_sum + factor_sum;
}

#endif
