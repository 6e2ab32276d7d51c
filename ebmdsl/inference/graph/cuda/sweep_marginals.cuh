/* The gradient from belief propagation: the approximate marginals of variables and factors, times each sample's weight,
 * added to an array that is laid out like the energies. A sample whose weight is 0 is skipped.
 *
 * A variable's belief is its unary energies plus its messages, and a cavity is its message to a factor. A slot is one
 * entry of a factor's scope. A group of GROUP threads works on one variable or factor, and LANE is a thread's index in
 * it. A factor's appearance probability is 1, unless belief propagation is tree-reweighted. */
#ifndef EBM_SWEEP_MARGINALS_CUH
#define EBM_SWEEP_MARGINALS_CUH

#include "sweep_messages.cuh"

/* Adds the marginals of the variables. */
SWEEP_KERNEL add_unary_marginals(GRAPH_PARAMETERS, SCHEDULE_PARAMETERS, const double *sample_weights, real beta,
                                 const i64 *unary_at, real *beliefs, double *gradient) {
  const Work work = DRAW_TASK(false);
  if (sample_weights[work.sample] == 0) return;
  each_variable(work, [&](i32 v) {
    Row belief = load({beliefs, variables}, v);
    real minimum = row_min(belief);
    if (minimum == INF) return;
    double scale = sample_weights[work.sample] / row_boltzmann_sum(belief, minimum, beta);
    EACH_CHUNK(c)
      if (LABEL(c) < counts[v]) gradient[unary_at[v] + LABEL(c)] += scale * boltzmann(belief.at[c], minimum, beta);
  });
}

/* A table's entry plus the cavities of its labels. */
INLINE real joint_energy(const Graph &graph, const Messages &messages, i64 factor, const Table &table, i64 entry) {
  real energy = weight_of(graph, factor) * graph.energies[table.at + entry];
  for (i64 slot = graph.slot_starts[factor + 1] - 1; slot >= graph.slot_starts[factor]; slot--) {
    i32 labels = graph.counts[graph.slot_variables[slot]];
    energy += cavity_at(graph, messages, factor, slot, (i32)(entry % labels)), entry /= labels;
  }
  return energy;
}

/* Normalises each factor's belief, with a group of threads for each. `minima` takes its minimum joint energy, and
 * `scales` the weighted marginal of an entry with that energy. It also adds to `weight_gradient`, unless that is
 * null. */
SWEEP_KERNEL weigh_factors(GRAPH_PARAMETERS, i64 factors, const i32 *table_numbers, const i64 *segment_ids,
                           const double *sample_weights, real beta, real *messages, real *beliefs, real *minima,
                           double *scales, double *weight_gradient) {
  const Graph graph = THE_GRAPH;
  const Messages state = THE_MESSAGES;
  FOR_EACH_GROUP(factor, factors) {
    const Table table = graph.tables[table_numbers[factor]];
    const double sample_weight = sample_weights[segment_ids[slot_variables[slot_starts[factor]]]];
    const i64 size = sample_weight == 0 ? 0 : table.size;
    const real factor_beta = beta / appearance_of(state, factor);
    real minimum = INF;
    for (i64 at = LANE; at < size; at += GROUP)
      minimum = min_of(minimum, joint_energy(graph, state, factor, table, at));
    minimum = group_min(minimum);
    double sum = 0, mean = 0;
    for (i64 at = LANE; at < size; at += GROUP) {
      double potential = boltzmann(joint_energy(graph, state, factor, table, at), minimum, factor_beta);
      if (potential > 0) sum += potential, mean += potential * energies[table.at + at];
    }
    sum = group_sum(sum), mean = group_sum(mean);
    if (LANE) continue;
    double scale = sum > 0 ? sample_weight / sum : 0;
    minima[factor] = minimum, scales[factor] = scale;
    if (weight_gradient) weight_gradient[factor] += scale * mean;
  }
}

/* Adds the marginals of the factors. A thread's item is one entry for a bundle, which is a short list of factors with
 * the same table, so that few atomics contend for the entry. */
SWEEP_KERNEL add_table_masses(GRAPH_PARAMETERS, i64 bundles, const i64 *bundle_starts, const i64 *item_starts,
                              const i64 *bundled_factors, const i32 *table_numbers, real beta, real *messages,
                              real *beliefs, const real *minima, const double *scales, double *gradient) {
  const Graph graph = THE_GRAPH;
  const Messages state = THE_MESSAGES;
  FOR_EACH(item, item_starts[bundles]) {
    i64 bundle = 0;
    for (i64 beyond = bundles; beyond - bundle > 1;) {
      i64 middle = (bundle + beyond) / 2;
      if (item_starts[middle] <= item) bundle = middle;
      else beyond = middle;
    }
    const Table table = graph.tables[table_numbers[bundled_factors[bundle_starts[bundle]]]];
    const i64 entry = item - item_starts[bundle];
    double mass = 0;
    for (i64 at = bundle_starts[bundle]; at < bundle_starts[bundle + 1]; at++) {
      i64 factor = bundled_factors[at];
      if (scales[factor] == 0) continue;
      real energy = joint_energy(graph, state, factor, table, entry);
      real potential = boltzmann(energy, minima[factor], beta / appearance_of(state, factor));
      mass += scales[factor] * potential * weight_of(graph, factor);
    }
    if (mass != 0) atomicAdd(&gradient[table.at + entry], mass);
  }
}

#endif
