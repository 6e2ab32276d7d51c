/* Approximate inference on factor graphs: the entry points of the methods that sweep over the variables. These are
 * belief propagation, mean field, TRW-S, Gibbs sampling, descent and a search for a feasible configuration.
 *
 * `ebm_open` makes a `Sweeper`, which keeps the messages between calls. A call works on the samples that are `active`.
 * Those named `ebm_run_` are whole runs of a method, and the others single steps; the Python classes `Runs` and
 * `Sweeper` document them. Labels are [variables], in the caller's numbering; `original` maps the sweeper's numbers to
 * those. A `Row` has a number for each label of one variable, padded to EBM_WIDTH. */
#ifndef EBM_SWEEP_H
#define EBM_SWEEP_H

#include "sweep_layout.h"
#include "sweep_methods.h"
#include "sweep_search.h"

#define RETURN_IF_ARENA_FAILS if (setjmp(s->arena.failure)) return EBM_NO_MEMORY
/* Other C may be the caller, and must not go on from an interrupted step. */
#define STATUS (should_stop(0) ? EBM_NO_MEMORY : EBM_OK)
#define EACH_ACTIVE                                              \
  for (int64_t sample = 0; sample < s->graphs.samples; sample++) \
    if (active[sample] && !should_stop((s->graphs.starts[sample + 1] - s->graphs.starts[sample]) * EBM_WIDTH))

/* Loads the unary energies, clamped by `fixed` and less their minimum. Returns the sum of the minima. */
static Totals visit_to_load(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  const int32_t *fixed = settings;
  const Graphs *graphs = &s->graphs;
  Totals totals = {0};
  EACH_VISITED(v) {
    int32_t original = s->original[v];
    const real *unary = graphs->energies + graphs->value_starts[original];
    Row *row = &s->unary[v];
    load_padded(row, unary, s->counts[v] = graphs->counts[original]);
    if (fixed[original] >= 0) fill_row(row, INF), row->at[fixed[original]] = unary[fixed[original]];
    real minimum = row_min(row);
    EACH_VECTOR(n) row->vectors[n] = vec_min(row->vectors[n] - minimum, splat(INF));
    totals.sum += minimum;
  }
  return totals;
}

int ebm_close(Sweeper *s) {
  if (s) free_arena(&s->arena, 0), free_arena(&s->set_up, 0);
  return free(s), EBM_OK;
}

/* The factors may come as stencils. The caller must close `*opened`, even after a failure. */
int ebm_open(const Graphs *graphs, const int32_t *fixed, const int8_t *chosen, int64_t threads, Facts *facts,
             Sweeper **opened) {
  Sweeper *s = *opened = calloc(1, sizeof *s);
  if (!s) return EBM_NO_MEMORY;
  RETURN_IF_ARENA_FAILS;
  if (setjmp(s->set_up.failure)) return EBM_NO_MEMORY;
  s->graphs = *graphs, s->threads = threads < MAX_WORKERS ? threads : MAX_WORKERS;
  lay_out(s, chosen, facts);
  find_smoothness(s, chosen);
  for (int64_t sample = 0; sample < graphs->samples; sample++) {
    if (!chosen[sample]) continue;
    find_waves(s, sample);
    s->floors[sample] = sweep_in_waves(s, sample, visit_to_load, fixed, FORWARD, 1).sum;
    facts[sample].floor += s->floors[sample];
  }
  s->facts = memcpy(ALLOC(&s->arena, Facts, graphs->samples), facts, graphs->samples * sizeof *facts);
  return STATUS;
}

int ebm_reweight(Sweeper *s, const int8_t *active) {
  RETURN_IF_ARENA_FAILS;
  s->appearances = ALLOC(&s->arena, real, s->graphs.factor_starts[s->graphs.samples]);
  EACH_ACTIVE reweight(s, sample);
  return STATUS;
}

static void start_messages(Sweeper *s) {
  start_beliefs(s);
  if (!s->messages) s->messages = ALLOC(&s->arena, Row, s->slots);
}

int ebm_run_loopy(Sweeper *s, const int8_t *active, double beta, const Effort *effort, int8_t *converged,
                  int8_t *exact) {
  RETURN_IF_ARENA_FAILS;
  const double start = seconds_now();
  start_messages(s);
  EACH_ACTIVE {
    const Ending ending = run_loopy(s, sample, beta, effort, start, NULL);
    converged[sample] = ending.is_converged, exact[sample] = ending.is_exact;
  }
  return STATUS;
}

int ebm_run_min_sum(Sweeper *s, const int8_t *active, const Effort *effort, const Incumbents *best) {
  RETURN_IF_ARENA_FAILS;
  const double start = seconds_now();
  start_messages(s);
  EACH_ACTIVE {
    const Ending ending = run_loopy(s, sample, INFINITY, effort, start, best);
    best->converged[sample] = ending.is_converged;
    if (ending.is_exact) settle(best, sample);
  }
  return STATUS;
}

int ebm_propagate(Sweeper *s, const int8_t *active, double beta, double damping, int64_t is_parallel,
                  const double *units, double *changes) {
  RETURN_IF_ARENA_FAILS;
  start_messages(s);
  unsigned before = flush_subnormals();
  EACH_ACTIVE changes[sample] = propagate(s, sample, (Propagation){beta, damping, units[sample], is_parallel});
  restore_subnormals(before);
  return STATUS;
}

/* One backward sweep of belief propagation, which on a tree collects all messages at the root. */
int ebm_collect(Sweeper *s, const int8_t *active, double beta) {
  unsigned before = flush_subnormals();
  EACH_ACTIVE sweep_in_waves(s, sample, visit_to_propagate, &(Propagation){beta, 0, 1, 0}, BACKWARD, 0);
  restore_subnormals(before);
  return STATUS;
}

int ebm_bethe(Sweeper *s, const int8_t *active, double beta, double *values) {
  EACH_ACTIVE values[sample] = bethe_free_energy(s, sample, beta);
  return STATUS;
}

int ebm_add_beliefs(Sweeper *s, const int8_t *active, double beta, const double *weights, const Gradient *gradient) {
  unsigned before = flush_subnormals();
  EACH_ACTIVE add_beliefs(s, sample, beta, weights[sample], gradient);
  restore_subnormals(before);
  return STATUS;
}

int ebm_beliefs(Sweeper *s, const int8_t *active, double *energies) {
  EACH_ACTIVE EACH_VARIABLE(v) add_unary_marginals(s, v, &s->beliefs[v], 1, &(Gradient){.energies = energies});
  return STATUS;
}

/* Starts from the given labels, or without them uniformly over the values whose unary energy is finite. */
int ebm_start_mean_field(Sweeper *s, const int8_t *active, const int32_t *labels) {
  RETURN_IF_ARENA_FAILS;
  start_beliefs(s);
  EACH_ACTIVE EACH_VARIABLE(v) {
    Row row;
    EACH_VECTOR(n) row.vectors[n] = blend((mask)(s->unary[v].vectors[n] < splat(INF)), splat(0), splat(INF));
    if (labels) fill_row(&row, INF), row.at[labels[s->original[v]]] = 0;
    row_softmax(&s->beliefs[v], &row, 1, 1);
  }
  return STATUS;
}

int ebm_mean_field(Sweeper *s, const int8_t *active, double beta, double damping, double *changes) {
  unsigned before = flush_subnormals();
  EACH_ACTIVE changes[sample] = mean_field_sweep(s, sample, beta, damping);
  restore_subnormals(before);
  return STATUS;
}

int ebm_run_mean_field(Sweeper *s, const int8_t *active, double beta, const Effort *effort, int8_t *converged) {
  const double start = seconds_now();
  EACH_ACTIVE converged[sample] = run_mean_field(s, sample, beta, effort, start);
  return STATUS;
}

int ebm_mean_field_value(Sweeper *s, const int8_t *active, double beta, double *values) {
  EACH_ACTIVE values[sample] = mean_field_free_energy(s, sample, beta);
  return STATUS;
}

int ebm_add_mean_field(Sweeper *s, const int8_t *active, const double *weights, const Gradient *gradient) {
  EACH_ACTIVE add_mean_field(s, sample, weights[sample], gradient);
  return STATUS;
}

/* One iteration of TRW-S, which raises each sample's lower bound. */
int ebm_tighten(Sweeper *s, const int8_t *active, Bound *bounds) {
  RETURN_IF_ARENA_FAILS;
  if (!s->duals) s->duals = ALLOC(&s->arena, Row, s->dual_rows);
  unsigned before = flush_subnormals();
  EACH_ACTIVE bounds[sample] = tighten(s, sample, s->smooth.band, NULL);
  restore_subnormals(before);
  return STATUS;
}

int ebm_run_trws(Sweeper *s, const int8_t *active, const Effort *effort, const Incumbents *best) {
  RETURN_IF_ARENA_FAILS;
  const double start = seconds_now();
  if (!s->duals) s->duals = ALLOC(&s->arena, Row, s->dual_rows);
  EACH_ACTIVE run_trws(s, sample, effort, start, best);
  return STATUS;
}

/* Iterations of TRW-S, and then one more, which raises a lower bound on each value's min-marginal. */
int ebm_bound_min_marginals(Sweeper *s, const int8_t *active, int64_t iterations, double *bounds) {
  RETURN_IF_ARENA_FAILS;
  if (!s->duals) s->duals = ALLOC(&s->arena, Row, s->dual_rows);
  unsigned before = flush_subnormals();
  EACH_ACTIVE {
    Bound last = {-INFINITY, 0};
    for (int64_t n = 0; n < iterations && !should_stop(0); n++) last = tighten(s, sample, 0, NULL);
    tighten(s, sample, 0, &(ValueBounds){last.bound - 2 * last.rounding, bounds});
  }
  restore_subnormals(before);
  return STATUS;
}

int ebm_decode(Sweeper *s, const int8_t *active, int32_t *labels) {
  EACH_ACTIVE decode(s, sample), write_labels(s, sample, labels);
  return STATUS;
}

int ebm_descend(Sweeper *s, const int8_t *active, int32_t *labels) {
  EACH_ACTIVE read_labels(s, sample, labels), descend(s, sample), write_labels(s, sample, labels);
  return STATUS;
}

int ebm_gibbs(Sweeper *s, const int8_t *active, const double *betas, int64_t beta_step, const double *penalties,
              const uint64_t *seeds, int64_t first_sweep, int64_t sweeps, int32_t *labels, double *changes) {
  RETURN_IF_ARENA_FAILS;
  EACH_ACTIVE {
    GibbsSettings draws = {.penalty = penalties[sample], .seed = seeds[sample]};
    read_labels(s, sample, labels);
    gibbs_sweeps(s, sample, betas + sample, beta_step, draws, first_sweep, sweeps, changes);
    write_labels(s, sample, labels);
  }
  return STATUS;
}

int ebm_run_annealing(Sweeper *s, const int8_t *active, const Effort *effort, const Incumbents *best) {
  RETURN_IF_ARENA_FAILS;
  const double start = seconds_now();
  int32_t *chain = ALLOC(&s->arena, int32_t, s->variables);
  EACH_ACTIVE run_annealing(s, sample, effort, start, best, chain);
  return STATUS;
}

int ebm_satisfy(Sweeper *s, const int8_t *active, int64_t effort, int32_t *labels, int8_t *outcomes) {
  RETURN_IF_ARENA_FAILS;
  EACH_ACTIVE
    read_labels(s, sample, labels), outcomes[sample] = satisfy(s, sample, effort), write_labels(s, sample, labels);
  return STATUS;
}

#endif
