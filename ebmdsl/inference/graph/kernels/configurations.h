/* The energy of one configuration for each sample, and its gradient. `labels` is [variables], and `energies` and
 * `weights` are [samples]. The factors may be listed, or come as stencils; tables.h has both layouts. */
#ifndef EBM_CONFIGURATIONS_H
#define EBM_CONFIGURATIONS_H

#include "tables.h"

/* A sum over one sample's factors. With a `gradient`, `sum` is instead the mass to add to each entry that is read. */
typedef struct {
  const Graphs *graphs;
  const int32_t *labels;
  const Gradient *gradient;
  double sum;
} Reading;

INLINE void read_entry(Reading *reading, int64_t factor, int64_t entry) {
  if (reading->gradient) add_mass(reading->graphs, reading->gradient, factor, entry, reading->sum);
  else reading->sum += (double)weight_of(reading->graphs, factor) * reading->graphs->energies[entry];
}

INLINE int read_pair(void *state, const Pair *pair) {
  Reading *reading = state;
  const int32_t *counts = reading->graphs->counts, *labels = reading->labels;
  int64_t entry = (int64_t)labels[pair->a] * counts[pair->b] + labels[pair->b];
  for (int64_t p = 2; pair->larger && p < pair->larger->arity; p++) {
    const int32_t v = STENCIL_SCOPE(pair->larger, pair->a)[p];
    entry = entry * counts[v] + labels[v];
  }
  return read_entry(reading, pair->factor, pair->table_at + entry), 1;
}

INLINE double read_factors(Reading reading, int64_t sample) {
  const Graphs *graphs = reading.graphs;
  if (!graphs->scopes) return for_each_factor(graphs, sample, read_pair, &reading), reading.sum;
  for (int64_t f = graphs->factor_starts[sample]; f < graphs->factor_starts[sample + 1]; f++)
    read_entry(&reading, f, entry_of(graphs, f, reading.labels));
  return reading.sum;
}

static double energy_of(const Graphs *graphs, int64_t sample, const int32_t *labels) {
  double unary_sum = 0;
  for (int64_t v = graphs->starts[sample]; v < graphs->starts[sample + 1]; v++)
    unary_sum += graphs->energies[graphs->value_starts[v] + labels[v]];
  return unary_sum + read_factors((Reading){graphs, labels, NULL, 0}, sample);
}

int ebm_energies(const Graphs *graphs, const int8_t *active, const int32_t *labels, double *energies) {
  for (int64_t sample = 0; sample < graphs->samples; sample++)
    if (active[sample]) energies[sample] = energy_of(graphs, sample, labels);
  return EBM_OK;
}

/* Adds each sample's weight to the gradient of every entry that its configuration reads. */
int ebm_add_configuration(const Graphs *graphs, const int32_t *labels, const double *weights,
                          const Gradient *gradient) {
  for (int64_t sample = 0; sample < graphs->samples; sample++) {
    if (weights[sample] == 0) continue;
    for (int64_t v = graphs->starts[sample]; v < graphs->starts[sample + 1]; v++)
      gradient->energies[graphs->value_starts[v] + labels[v]] += weights[sample];
    if (gradient->has_tables) read_factors((Reading){graphs, labels, gradient, weights[sample]}, sample);
  }
  return EBM_OK;
}

#endif
