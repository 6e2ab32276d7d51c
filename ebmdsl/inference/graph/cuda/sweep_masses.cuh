/* The marginals that beliefs stand for, added to a gradient. A sample whose share is 0 is left alone. */
#ifndef EBM_SWEEP_MASSES_CUH
#define EBM_SWEEP_MASSES_CUH

#include "sweep_messages.cuh"

SWEEP_KERNEL add_own_masses(GRAPH_PARAMETERS, WALK_PARAMETERS, const double *shares, real beta, const i64 *own_at,
                            real *beliefs, double *gradient) {
  if (shares[SAMPLE] == 0) return;
  each_variable(THE_WALK, false, [&](i32 v) {
    Row belief = load({beliefs, variables}, v);
    real least = least_of(belief);
    if (least == INF) return;
    double scale = shares[SAMPLE] / odds_in(belief, least, beta);
    EACH_CHUNK(c)
      if (LABEL(c) < counts[v]) gradient[own_at[v] + LABEL(c)] += scale * odds_of(belief.at[c], least, beta);
  });
}

/* A table's entry, with all that the factor hears of its labels. */
INLINE real joint_energy(const Graph &graph, const Messages &messages, i64 factor, const Table &table, i64 entry) {
  real energy = weight_of(graph, factor) * graph.energies[table.at + entry];
  for (i64 slot = graph.slot_starts[factor + 1] - 1; slot >= graph.slot_starts[factor]; slot--) {
    i32 labels = graph.counts[graph.slot_variables[slot]];
    energy += cavity_at(graph, messages, factor, slot, (i32)(entry % labels)), entry /= labels;
  }
  return energy;
}

/* A team has a factor. It finds the least joint energy and the mass of an entry with that energy, and adds to the
 * gradient of the factor's weight, if that is not null. */
SWEEP_KERNEL weigh_factors(GRAPH_PARAMETERS, i64 factors, const i32 *table_numbers, const i64 *owners,
                           const double *shares, real beta, real *messages, real *beliefs, real *minima,
                           double *scales, double *weight_gradient) {
  const Graph graph = THE_GRAPH;
  const Messages state = THE_MESSAGES;
  FOR_EACH_TEAM(factor, factors) {
    const Table table = graph.tables[table_numbers[factor]];
    const double share = shares[owners[slot_variables[slot_starts[factor]]]];
    const i64 size = share == 0 ? 0 : table.size;
    const real factor_beta = beta / appearance_of(state, factor);
    real least = INF;
    for (i64 at = LANE; at < size; at += TEAM) least = lesser(least, joint_energy(graph, state, factor, table, at));
    least = warp_min(least, TEAM);
    double total = 0, mean = 0;
    for (i64 at = LANE; at < size; at += TEAM) {
      double odds = odds_of(joint_energy(graph, state, factor, table, at), least, factor_beta);
      if (odds > 0) total += odds, mean += odds * energies[table.at + at];
    }
    total = warp_sum(total, TEAM), mean = warp_sum(mean, TEAM);
    if (LANE) continue;
    double scale = total > 0 ? share / total : 0;
    minima[factor] = least, scales[factor] = scale;
    if (weight_gradient) weight_gradient[factor] += scale * mean;
  }
}

/* A thread has one entry for a bundle of factors with the same table, so that few additions contend for it. */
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
      real odds = odds_of(energy, minima[factor], beta / appearance_of(state, factor));
      mass += scales[factor] * odds * weight_of(graph, factor);
    }
    if (mass != 0) atomicAdd(&gradient[table.at + entry], mass);
  }
}

#endif
