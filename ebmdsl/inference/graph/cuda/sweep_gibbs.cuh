/* Chromatic Gibbs sampling: variables of one colour share no factor, so they are drawn in parallel. `labels` is
 * [variables], and the schedule has a stage for each colour.
 *
 * A group of GROUP threads draws one variable, and LANE is a thread's index in it. The group holds a `Row` of energies,
 * of which a thread has the labels LABEL(c). `states`, `penalties` and `seeds` are [samples]. `betas` and the
 * `changes` of the energy have a row for each sweep from number `origin` on, and `betas` has the stride `beta_step`. A
 * variable's rank is its position in breadth-first order. */
#ifndef EBM_SWEEP_GIBBS_CUH
#define EBM_SWEEP_GIBBS_CUH

#include "../../../backends/random.h"
#include "sweep_fields.cuh"
#include "sweep_loopy.cuh"

/* Inverse transform sampling: the last possible label such that those before it have at most the probability
 * `quantile`, or -1 if none is possible. Overwrites `energies`. */
INLINE i32 random_label(Row &energies, real beta, double quantile) {
  real minimum = row_min(energies), sum = 0, passed = 0;
  EACH_CHUNK(c) sum += energies.at[c] = boltzmann(energies.at[c], minimum, beta);
  const double limit = quantile * group_sum(sum);
  i32 label = -1;
  EACH_CHUNK(c) {
    real through = energies.at[c];
    for (i32 step = 1; step < GROUP; step *= 2) {
      real other = from_lower_lane(through, step);
      if (LANE >= step) through += other;
    }
    real before = from_lane(through, (LANE + GROUP - 1) % GROUP);
    if (energies.at[c] > 0 && passed + (LANE ? before : 0) <= limit) label = LABEL(c);
    passed += from_lane(through, GROUP - 1);
  }
  return -group_min(-label);
}

/* Makes the `Fields` of the labels. `largest_betas` is [samples]. */
SWEEP_KERNEL start_fields(GRAPH_PARAMETERS, SCHEDULE_PARAMETERS, const i8 *states, const double *largest_betas,
                          const double *penalties, const i32 *labels, i64 *sums, double *scales) {
  const Work work = DRAW_TASK(false);
  if (states[work.sample] == IDLE) return;
  const Graph graph = THE_GRAPH;
  each_variable(work, [&](i32 v) {
    start_field(graph, {sums, scales}, v, labels, penalties[work.sample], largest_betas[work.sample]);
  });
}

/* A variable's random number depends on the sweep and on its rank alone, whichever thread draws it. A factor's inf
 * counts as the penalty above its worst finite entry. */
SWEEP_KERNEL gibbs(GRAPH_PARAMETERS, SCHEDULE_PARAMETERS, const i8 *states, const i64 *starts, const i32 *ranks,
                   const double *betas, i64 beta_step, const double *penalties, const u64 *seeds, i64 samples,
                   i64 origin, i64 first_sweep, i64 sweeps, i32 *labels, i64 *sums, double *scales,
                   double *changes) {
  const Work work = DRAW_TASK(false);
  if (states[work.sample] == IDLE) return;
  const Graph graph = THE_GRAPH;
  const Fields fields = {sums, scales};
  const i64 first = starts[work.sample], count = starts[work.sample + 1] - first;
  const double penalty = penalties[work.sample];
  const u64 seed = seeds[work.sample];
  for (i64 sweep = first_sweep; sweep < first_sweep + sweeps; sweep++) {
    const real beta = betas[(sweep - origin) * beta_step + work.sample];
    double change = 0;
    each_variable(work, [&](i32 v) {
      const i32 old = labels[v];
      Row conditional = load(graph.unary, v);
      add_field(graph, fields, v, labels, penalty, conditional);
      Row row = conditional;
      i32 label = random_label(row, beta, uniform_by_byte(seed, sweep * count + ranks[v] - first));
      if (label < 0 || label == old) return;
      EACH_CHUNK(c) change += LABEL(c) == label ? conditional.at[c] : LABEL(c) == old ? -conditional.at[c] : 0;
      if (scales) update_neighbours(graph, fields, v, labels, penalty, old, label);
      if (!LANE) labels[v] = label;
    });
    if (changes && change != 0) atomicAdd(changes + (sweep - origin) * samples + work.sample, change);
  }
}

#endif
