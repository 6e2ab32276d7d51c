/* A variable's energies given the others' `s->labels`, and descent by iterated conditional modes (Besag 1986).
 *
 * A `visit_to_` function handles one range of variables, and `sweep_in_waves` runs it over a sample, perhaps on several
 * threads. A `Row` has a number for each label. `smooth.band` is not 0 if the quicker loops of sweep_smooth.h apply. */
#ifndef EBM_SWEEP_LOCAL_H
#define EBM_SWEEP_LOCAL_H

#include "sweep_dual.h"

/* A variable's energies, given the others. A factor's inf counts as `penalty` above its worst finite entry. */
INLINE void local_energies(const Sweeper *s, int64_t v, real penalty, Row *energies) {
  Row row;
  copy_row(energies, &s->unary[v]);
  EACH_EDGE(edge, v) {
    const Table *table = &s->tables[s->factors[edge->factor].table];
    conditional_row(s, edge, s->counts[v], &row);
    if (table->has_inf)
      EACH_VECTOR(n) row.vectors[n] = vec_min(row.vectors[n], splat(table->minimum + table->range + penalty));
    add_row(energies, &row);
  }
}

/* Marks the variables of the edge's factor as stale: one of their neighbours has changed. Another thread may mark the
 * same ones. */
INLINE void mark_stale(Sweeper *s, const Edge *edge) {
  const Factor *factor = &s->factors[edge->factor];
  for (int p = 0; p < s->tables[factor->table].arity; p++)
    __atomic_store_n(&s->is_stale[scope_of(s, factor)[p]], 1, __ATOMIC_RELAXED);
}

/* Rounding could make moves go round in a circle. */
#define MAX_DESCENT_SWEEPS 100

/* Moves each stale variable to its best label. Counts the moves. */
static Totals visit_to_descend(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  (void)settings;
  Totals totals = {0};
  EACH_VISITED(v) {
    if (!s->is_stale[v]) continue;
    Row energies;
    local_energies(s, v, PENALTY, &energies);
    if (row_min(&energies) < energies.at[s->labels[v]]) {
      s->labels[v] = row_argmin(&energies), totals.sum++;
      EACH_EDGE(edge, v) mark_stale(s, edge);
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
