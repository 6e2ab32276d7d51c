/* Moves of one variable at a time, on `s->labels`: Gibbs sampling (Geman and Geman 1984), and descent by iterated
 * conditional modes (Besag 1986).
 *
 * A `visit_to_` function handles one range of variables, and `sweep_in_waves` runs it over a sample, perhaps on several
 * threads. A `Row` has a number for each label. `smooth.band` is not 0 if the quicker loops of sweep_smooth.h apply. */
#ifndef EBM_SWEEP_LOCAL_H
#define EBM_SWEEP_LOCAL_H

#include "sweep_dual.h"
#include "../../../backends/random.h"

/* A variable's energies, given the others. A factor's inf counts as `penalty` above its worst finite entry. */
INLINE void local_energies(const Sweeper *s, int64_t v, real penalty, Row *energies) {
  Row row;
  copy_row(energies, &s->unary[v]);
  if (s->smooth.band) {
    for (int32_t at = s->edge_starts[v]; at < s->edge_starts[v + 1]; at++)
      add_smooth_row(s, s->links[at], energies);
    return;
  }
  EACH_EDGE(edge, v) {
    const Table *table = &s->tables[s->factors[edge->factor].table];
    conditional_row(s, edge, s->counts[v], &row);
    if (table->has_inf)
      EACH_VECTOR(n) row.vectors[n] = vec_min(row.vectors[n], splat(table->minimum + table->range + penalty));
    add_row(energies, &row);
  }
}

typedef struct {
  real beta, penalty;
  uint64_t seed;
  int64_t counter; /* of the random number for variable 0 */
} GibbsSettings;

static Totals visit_to_draw(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  const GibbsSettings draws = *(const GibbsSettings *)settings;
  EACH_VISITED(v) {
    Row energies, probabilities;
    local_energies(s, v, draws.penalty, &energies);
    row_softmax(&probabilities, &energies, 1, draws.beta);
    double left = uniform(draws.seed, draws.counter + v);
    for (int32_t k = 0; k < s->counts[v] && left >= 0; k++)
      if (probabilities.at[k] > 0) s->labels[v] = k, left -= probabilities.at[k];
  }
  return (Totals){0};
}

static void gibbs_sweep(Sweeper *s, int64_t sample, real beta, real penalty, uint64_t seed, int64_t sweep) {
  int64_t first = s->graphs.starts[sample], count = s->graphs.starts[sample + 1] - first;
  sweep_in_waves(s, sample, visit_to_draw, &(GibbsSettings){beta, penalty, seed, sweep * count - first}, FORWARD, 0);
}

/* Rounding could make moves go round in a circle. */
#define MAX_DESCENT_SWEEPS 100

/* Moves each stale variable, one whose neighbours have changed, to its best label. Counts the moves. */
static Totals visit_to_descend(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  (void)settings;
  Totals totals = {0};
  EACH_VISITED(v) {
    if (!s->is_stale[v]) continue;
    Row energies;
    local_energies(s, v, PENALTY, &energies);
    if (row_min(&energies) < energies.at[s->labels[v]]) {
      s->labels[v] = row_argmin(&energies), totals.sum++;
      EACH_EDGE(edge, v) {
        const Factor *factor = &s->factors[edge->factor];
        for (int p = 0; p < s->tables[factor->table].arity; p++) /* another thread may mark the same one */
          __atomic_store_n(&s->is_stale[scope_of(s, factor)[p]], 1, __ATOMIC_RELAXED);
      }
    }
    s->is_stale[v] = 0;
  }
  return totals;
}

/* Sweeps until no single move gains. After the first sweep, too few variables are stale for threads to pay. */
static void descend(Sweeper *s, int64_t sample) {
  EACH_VARIABLE(v) s->is_stale[v] = 1;
  double moves = sweep_in_waves(s, sample, visit_to_descend, NULL, FORWARD, s->smooth.band).sum;
  for (int sweep = 1; moves && sweep < MAX_DESCENT_SWEEPS; sweep++)
    moves = sweep_serially(s, sample, visit_to_descend, NULL, FORWARD).sum;
}

#endif
