/* The sweeping kernels that Python calls; see `Sweeper` in interface.py. Each serves the samples that are `active`,
 * and takes and gives labels in the caller's numbering. */
#ifndef EBM_SWEEP_H
#define EBM_SWEEP_H

#include "sweep_cuts.h"
#include "sweep_local.h"
#include "sweep_search.h"

#define MAY_RUN_OUT if (setjmp(s->arena.failure)) return EBM_NO_MEMORY
#define EACH_ACTIVE                                              \
  for (int64_t sample = 0; sample < s->graphs.samples; sample++) \
    if (active[sample] && !should_stop((s->graphs.starts[sample + 1] - s->graphs.starts[sample]) * EBM_WIDTH))

static void read_labels(Sweeper *s, int64_t sample, const int32_t *labels) {
  EACH_VARIABLE(v) s->labels[v] = labels[s->original[v]];
}

static void write_labels(const Sweeper *s, int64_t sample, int32_t *labels) {
  EACH_VARIABLE(v) labels[s->original[v]] = s->labels[v];
}

/* Adds up the least entries that it takes off. */
static Tally visit_to_load(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  const int32_t *fixed = settings;
  const Graphs *graphs = &s->graphs;
  Tally tally = {0};
  EACH_VISITED(v) __builtin_prefetch(graphs->energies + graphs->value_starts[s->original[v]]);
  EACH_VISITED(v) {
    int32_t original = s->original[v];
    const real *own = graphs->energies + graphs->value_starts[original];
    Row *row = &s->unary[v];
    load_padded(row, own, s->counts[v] = graphs->counts[original]);
    if (fixed[original] >= 0) fill_row(row, INF), row->at[fixed[original]] = own[fixed[original]];
    real least = least_of_row(row);
    EACH_VECTOR(n) row->vectors[n] = lesser(row->vectors[n] - least, splat(INF));
    tally.sum += least;
  }
  return tally;
}

int ebm_close(Sweeper *s) {
  if (s) release(&s->arena, 0);
  return free(s), EBM_OK;
}

/* The caller closes what it is given, even after a failure. */
int ebm_open(const Graphs *graphs, const int32_t *fixed, const int8_t *chosen, int64_t threads, Facts *facts,
             Sweeper **opened) {
  Sweeper *s = *opened = calloc(1, sizeof *s);
  if (!s) return EBM_NO_MEMORY;
  MAY_RUN_OUT;
  s->graphs = *graphs, s->threads = threads < MOST_WORKERS ? threads : MOST_WORKERS;
  lay_out(s, chosen, facts);
  find_smoothness(s, chosen);
  for (int64_t sample = 0; sample < graphs->samples; sample++) {
    if (!chosen[sample]) continue;
    find_waves(s, sample);
    s->floors[sample] = sweep_in_waves(s, sample, visit_to_load, fixed, FORWARD, 1).sum;
    facts[sample].floor += s->floors[sample];
  }
  return EBM_OK;
}

int ebm_reweight(Sweeper *s, const int8_t *active) {
  MAY_RUN_OUT;
  s->appearances = TAKE(&s->arena, real, s->graphs.factor_starts[s->graphs.samples]);
  EACH_ACTIVE reweight(s, sample);
  return EBM_OK;
}

int ebm_propagate(Sweeper *s, const int8_t *active, double beta, double damping, int64_t is_parallel,
                  const double *units, double *changes) {
  MAY_RUN_OUT;
  start_beliefs(s);
  if (!s->messages) s->messages = TAKE(&s->arena, Row, s->slots);
  unsigned before = flush_subnormals();
  EACH_ACTIVE changes[sample] = propagate(s, sample, (Propagation){beta, damping, units[sample], is_parallel});
  restore_subnormals(before);
  return EBM_OK;
}

int ebm_collect(Sweeper *s, const int8_t *active, double beta) {
  unsigned before = flush_subnormals();
  EACH_ACTIVE sweep_in_waves(s, sample, visit_to_propagate, &(Propagation){beta, 0, 1, 0}, BACKWARD, 0);
  restore_subnormals(before);
  return EBM_OK;
}

int ebm_bethe(Sweeper *s, const int8_t *active, double beta, double *values) {
  EACH_ACTIVE values[sample] = bethe_free_energy(s, sample, beta);
  return EBM_OK;
}

int ebm_add_beliefs(Sweeper *s, const int8_t *active, double beta, const double *weights, const Gradient *gradient) {
  unsigned before = flush_subnormals();
  EACH_ACTIVE add_beliefs(s, sample, beta, weights[sample], gradient);
  restore_subnormals(before);
  return EBM_OK;
}

int ebm_beliefs(Sweeper *s, const int8_t *active, double *energies) {
  EACH_ACTIVE EACH_VARIABLE(v) add_own_masses(s, v, &s->beliefs[v], 1, &(Gradient){.energies = energies});
  return EBM_OK;
}

/* Without labels, from even odds on the values that are possible alone. */
int ebm_start_mean_field(Sweeper *s, const int8_t *active, const int32_t *labels) {
  MAY_RUN_OUT;
  start_beliefs(s);
  EACH_ACTIVE EACH_VARIABLE(v) {
    Row row;
    EACH_VECTOR(n) row.vectors[n] = pick((mask)(s->unary[v].vectors[n] < splat(INF)), splat(0), splat(INF));
    if (labels) fill_row(&row, INF), row.at[labels[s->original[v]]] = 0;
    distribute(&s->beliefs[v], &row, 1, 1);
  }
  return EBM_OK;
}

int ebm_mean_field(Sweeper *s, const int8_t *active, double beta, double damping, double *changes) {
  unsigned before = flush_subnormals();
  EACH_ACTIVE changes[sample] = mean_field_sweep(s, sample, beta, damping);
  restore_subnormals(before);
  return EBM_OK;
}

int ebm_mean_field_value(Sweeper *s, const int8_t *active, double beta, double *values) {
  EACH_ACTIVE values[sample] = mean_field_free_energy(s, sample, beta);
  return EBM_OK;
}

int ebm_add_mean_field(Sweeper *s, const int8_t *active, const double *weights, const Gradient *gradient) {
  EACH_ACTIVE add_mean_field(s, sample, weights[sample], gradient);
  return EBM_OK;
}

int ebm_tighten(Sweeper *s, const int8_t *active, Bound *bounds) {
  MAY_RUN_OUT;
  if (!s->duals) s->duals = TAKE(&s->arena, Row, s->dual_rows);
  unsigned before = flush_subnormals();
  EACH_ACTIVE bounds[sample] = tighten(s, sample);
  restore_subnormals(before);
  return EBM_OK;
}

int ebm_decode(Sweeper *s, const int8_t *active, int32_t *labels) {
  EACH_ACTIVE decode(s, sample), write_labels(s, sample, labels);
  return EBM_OK;
}

int ebm_descend(Sweeper *s, const int8_t *active, int32_t *labels) {
  EACH_ACTIVE read_labels(s, sample, labels), descend(s, sample), write_labels(s, sample, labels);
  return EBM_OK;
}

int ebm_gibbs(Sweeper *s, const int8_t *active, const double *betas, const double *penalties, const uint64_t *seeds,
              int64_t first_sweep, int64_t sweeps, int32_t *labels) {
  EACH_ACTIVE {
    read_labels(s, sample, labels);
    for (int64_t n = 0; n < sweeps && !should_stop(0); n++)
      gibbs_sweep(s, sample, betas[sample], penalties[sample], seeds[sample], first_sweep + n);
    write_labels(s, sample, labels);
  }
  return EBM_OK;
}

int ebm_expand(Sweeper *s, const int8_t *active, int64_t alpha, int64_t only_exact, int32_t *labels,
               int8_t *was_exact) {
  MAY_RUN_OUT;
  EACH_ACTIVE {
    read_labels(s, sample, labels);
    was_exact[sample] = expand(s, sample, alpha, only_exact);
    write_labels(s, sample, labels);
  }
  return EBM_OK;
}

int ebm_satisfy(Sweeper *s, const int8_t *active, int64_t effort, int32_t *labels, int8_t *outcomes) {
  MAY_RUN_OUT;
  EACH_ACTIVE
    read_labels(s, sample, labels), outcomes[sample] = satisfy(s, sample, effort), write_labels(s, sample, labels);
  return EBM_OK;
}

#endif
