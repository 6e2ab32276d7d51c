/* Moves of one variable at a time: Gibbs sampling and descent. */
#ifndef EBM_SWEEP_LOCAL_H
#define EBM_SWEEP_LOCAL_H

#include "random.h"
#include "sweep_dual.h"

/* A variable's energies, given the others. A factor's inf counts as `penalty` above its worst finite entry. */
INLINE void local_energies(const Sweeper *s, int64_t v, real penalty, Row *total) {
  Row row;
  *total = s->unary[v];
  EACH_EDGE(edge, v) {
    const Table *table = &s->tables[s->factors[edge->factor].table];
    conditional_row(s, edge, s->counts[v], &row);
    if (table->has_inf)
      EACH_VECTOR(n) row.vectors[n] = lesser(row.vectors[n], splat(table->least + table->range + penalty));
    add_row(total, &row);
  }
}

static void gibbs_sweep(Sweeper *s, int64_t sample, real beta, real penalty, uint64_t seed, int64_t sweep) {
  int64_t first = s->graphs.starts[sample], count = s->graphs.starts[sample + 1] - first;
  Row energies, shares;
  EACH_VARIABLE(v) {
    if (should_stop(VISIT_WORK)) break;
    local_energies(s, v, penalty, &energies);
    distribute(&shares, &energies, 1, beta);
    double left = uniform(seed, sweep * count + v - first);
    for (int32_t k = 0; k < s->counts[v] && left >= 0; k++)
      if (shares.at[k] > 0) s->labels[v] = k, left -= shares.at[k];
  }
}

/* Rounding could make moves go round in a circle. */
#define MOST_DESCENT_SWEEPS 100

/* Until no variable gains by a move of its own. */
static void descend(Sweeper *s, int64_t sample) {
  Row energies;
  EACH_VARIABLE(v) s->is_stale[v] = 1;
  for (int sweep = 0, has_moved = 1; has_moved && sweep < MOST_DESCENT_SWEEPS; sweep++) {
    has_moved = 0;
    EACH_VARIABLE(v) {
      if (!s->is_stale[v]) continue;
      if (should_stop(VISIT_WORK)) return;
      local_energies(s, v, PENALTY, &energies);
      int32_t best = best_of_row(&energies);
      if (energies.at[best] < energies.at[s->labels[v]]) {
        s->labels[v] = best, has_moved = 1;
        EACH_EDGE(edge, v) {
          const Factor *factor = &s->factors[edge->factor];
          for (int p = 0; p < s->tables[factor->table].arity; p++) s->is_stale[scope_of(s, factor)[p]] = 1;
        }
      }
      s->is_stale[v] = 0;
    }
  }
}

#endif
