/* Gibbs sampling, all variables of a colour at once. */
#ifndef EBM_SWEEP_GIBBS_CUH
#define EBM_SWEEP_GIBBS_CUH

#include "../../../backends/random.h"
#include "sweep_loopy.cuh"

/* The last possible label whose forerunners have at most `chance` of the probability, or -1 if none is possible. */
INLINE i32 random_label(Row &energies, real beta, double chance) {
  real least = least_of(energies), total = 0, passed = 0;
  EACH_CHUNK(c) total += energies.at[c] = odds_of(energies.at[c], least, beta);
  const double limit = chance * warp_sum(total, TEAM);
  i32 label = -1;
  EACH_CHUNK(c) {
    real through = energies.at[c];
    for (i32 step = 1; step < TEAM; step *= 2) {
      real other = __shfl_up_sync(WHOLE_WARP, through, step);
      if (LANE >= step) through += other;
    }
    real before = from_lane(through, (LANE + TEAM - 1) % TEAM);
    if (energies.at[c] > 0 && passed + (LANE ? before : 0) <= limit) label = LABEL(c);
    passed += from_lane(through, TEAM - 1);
  }
  return -warp_min(-label, TEAM);
}

/* A variable's random number depends on the sweep and on its rank alone, whichever thread draws it. A factor's inf
 * counts as the penalty above its worst finite entry. */
SWEEP_KERNEL gibbs(GRAPH_PARAMETERS, WALK_PARAMETERS, const i8 *states, const i64 *starts, const i32 *by_colour,
                   const i32 *ranks, const double *betas, const double *penalties, const u64 *seeds, i64 first_sweep,
                   i64 sweeps, i32 *labels) {
  if (states[SAMPLE] == IDLE) return;
  const Graph graph = THE_GRAPH;
  const i64 first = starts[SAMPLE], count = starts[SAMPLE + 1] - first;
  const real beta = betas[SAMPLE];
  const double penalty = penalties[SAMPLE];
  const u64 seed = seeds[SAMPLE];
  for (i64 sweep = first_sweep; sweep < first_sweep + sweeps; sweep++)
    each_variable(THE_WALK, false, [&](i32 place) {
      const i32 v = by_colour[place];
      Row total = load(graph.own, v), row;
      each_edge(graph, v, [&](const Edge &edge) {
        const Table &table = graph.tables[edge.table];
        const real ceiling = table.has_inf ? (real)(table.worst + penalty) : INF;
        conditional_row(graph, edge, counts[v], labels, row);
        EACH_CHUNK(c) total.at[c] += lesser(row.at[c], ceiling);
      });
      i32 label = random_label(total, beta, uniform(seed, sweep * count + ranks[v] - first));
      if (!LANE && label >= 0) labels[v] = label;
    });
}

#endif
