/* Whole runs of the methods that sweep, on one sample, with their rules for stopping and for calling an answer exact.
 * They do what minimum.py, loopy.py and soft.py do for the other back ends, where each constant is explained.
 *
 * incumbents.h has the options and the results. An energy's height is its excess over the sum of the tables' minima,
 * and the gap is the incumbent's energy less the lower bound. `start` is the time at which the call began. */
#ifndef EBM_SWEEP_METHODS_H
#define EBM_SWEEP_METHODS_H

#include "sweep_gibbs.h"

#define DECODING_GAP 10

static void read_labels(Sweeper *s, int64_t sample, const int32_t *labels) {
  EACH_VARIABLE(v) s->labels[v] = labels[s->original[v]];
}

static void write_labels(const Sweeper *s, int64_t sample, int32_t *labels) {
  EACH_VARIABLE(v) labels[s->original[v]] = s->labels[v];
}

/* Offers `s->labels` as the incumbent, once descent has polished them if that is wanted. */
static void try_labels(Sweeper *s, int64_t sample, const Effort *effort, const Incumbents *best) {
  if (!s->trial) s->trial = ALLOC(&s->arena, int32_t, s->variables);
  if (effort->polish) descend(s, sample);
  write_labels(s, sample, s->trial), update_incumbent(&s->graphs, sample, s->trial, best);
}

/* TRW-S. */

#define TRWS_ITERATIONS 100
#define TRWS_TOLERANCE 1e-6
#define CONVERGED_GAP 1e-3
#define FINAL_GAP 2e-3
#define PROOF_ROUNDINGS 200
#define PROOF_SHARE 1e-3

/* The geometric mean of the variables' nonzero ranges of unary energy; inf if there are none. */
static double typical_unary_range(const Graphs *graphs, int64_t sample) {
  double logarithms = 0, count = 0;
  for (int64_t v = graphs->starts[sample]; v < graphs->starts[sample + 1]; v++) {
    const Extremes ends = finite_extremes(graphs->energies + graphs->value_starts[v], graphs->counts[v]);
    if (ends.most > ends.least) logarithms += log(ends.most - ends.least), count++;
  }
  return count ? exp(logarithms / count) : INFINITY;
}

static void run_trws(Sweeper *s, int64_t sample, const Effort *effort, double start, const Incumbents *best) {
  const Facts facts = s->facts[sample];
  const int64_t limit = effort->iterations ? effort->iterations : TRWS_ITERATIONS;
  const double factors = s->graphs.factor_starts[sample + 1] - s->graphs.factor_starts[sample];
  const double least_rise = (effort->tolerance < 0 ? TRWS_TOLERANCE : effort->tolerance) * facts.scale * factors;
  double before = -INFINITY, unary_range = 0;
  for (int64_t number = 1, had_stalled = 0; !should_stop(0); number++) {
    const unsigned mode = flush_subnormals();
    const Bound found = tighten(s, sample, s->smooth.band, NULL);
    restore_subnormals(mode);
    best->bounds[sample] = fmax(best->bounds[sample], found.bound - found.rounding);
    const int has_stalled = found.bound - before <= least_rise, is_last = number == limit || is_late(effort, start);
    if (is_last || number % DECODING_GAP == 0 || (has_stalled && !had_stalled))
      decode(s, sample), try_labels(s, sample, effort, best);
    before = found.bound, had_stalled |= has_stalled;

    const double height = fmax(found.bound - facts.floor, 0), allowance = found.rounding / sqrt(1 + factors / 16);
    int is_sharp = allowance <= PROOF_ROUNDINGS * EPSILON * fmin(height, fabs(found.bound));
    if (!is_sharp && !unary_range) unary_range = typical_unary_range(&s->graphs, sample);
    is_sharp = is_sharp || allowance <= PROOF_SHARE * fmin(facts.scale, unary_range);
    best->unbeatable[sample] = is_sharp ? found.bound + allowance : -INFINITY;
    if (best->values[sample] <= best->unbeatable[sample]) settle(best, sample);

    const double gap = best->values[sample] - found.bound;
    best->converged[sample] |= gap <= CONVERGED_GAP * height;
    const int may_stop =
        gap <= FINAL_GAP * height || has_wide_gap(&s->graphs, sample, s->facts, best) || effort->tolerance >= 0;
    if ((has_stalled && may_stop) || best->exact[sample] || is_last) return;
  }
}

/* Loopy belief propagation, and mean field. */

#define LOOPY_ITERATIONS 200
#define REWEIGHTED_ITERATIONS 100
#define LOOPY_TOLERANCE 1e-4
#define UNDAMPED_ITERATIONS 30
#define LATER_DAMPING 0.5
#define LEAST_FALL 0.9
#define WATCHED_ITERATIONS 5
#define REWEIGHTED_DAMPING 0.25

/* How a run of belief propagation ended. */
typedef struct {
  int is_converged, is_exact;
} Ending;

/* Unless `best` is NULL, it decodes the messages now and then. */
static Ending run_loopy(Sweeper *s, int64_t sample, double beta, const Effort *effort, double start,
                        const Incumbents *best) {
  const int is_forest = s->facts[sample].is_forest, is_reweighted = s->appearances != NULL;
  const int64_t usual = is_reweighted ? REWEIGHTED_ITERATIONS : LOOPY_ITERATIONS;
  const int64_t limit = effort->iterations ? effort->iterations : usual;
  const double tolerance = effort->tolerance < 0 ? LOOPY_TOLERANCE : effort->tolerance;
  const double unit = beta == INFINITY ? s->facts[sample].scale : 1 / beta;
  double damping = fmax(effort->damping, 0), earlier_change = INFINITY;
  Ending ending = {0};
  for (int64_t number = 1; !should_stop(0); number++) {
    const unsigned mode = flush_subnormals();
    const double change = propagate(s, sample, (Propagation){beta, damping, unit, effort->is_parallel});
    restore_subnormals(mode);
    ending.is_exact = is_forest && (change <= 64 * EPSILON || (!damping && !effort->is_parallel));
    ending.is_converged = change <= tolerance || ending.is_exact;
    const int is_last =
        ending.is_exact || (ending.is_converged && !is_forest) || number == limit || is_late(effort, start);
    if (best && (is_last || number % DECODING_GAP == 0)) decode(s, sample), try_labels(s, sample, effort, best);
    if (is_last) break;
    if (effort->damping >= 0) continue;
    if (!is_reweighted && number == UNDAMPED_ITERATIONS) damping = LATER_DAMPING;
    if (is_reweighted && number % WATCHED_ITERATIONS == 0)
      damping = change > LEAST_FALL * earlier_change ? REWEIGHTED_DAMPING : damping, earlier_change = change;
  }
  return ending;
}

/* Returns whether it converged. */
static int run_mean_field(Sweeper *s, int64_t sample, double beta, const Effort *effort, double start) {
  const double tolerance = effort->tolerance < 0 ? LOOPY_TOLERANCE : effort->tolerance;
  for (int64_t left = effort->iterations ? effort->iterations : LOOPY_ITERATIONS; left-- && !should_stop(0);) {
    const unsigned mode = flush_subnormals();
    const double change = mean_field_sweep(s, sample, beta, fmax(effort->damping, 0));
    restore_subnormals(mode);
    if (!(change > tolerance)) return 1;
    if (is_late(effort, start)) break;
  }
  return 0;
}

/* Simulated annealing. */

#define ANNEALING_SWEEPS 1000
#define FIRST_BETA 1.5
#define FREEZING_BETA 5.0
#define LAST_BETA 40.0
#define SHARE_BEFORE_FREEZING 0.9
#define SHARE_BEFORE_TRIES 0.8
#define FEWEST_RUNS 10
#define LONGEST_RUN 100

/* `chain` is workspace for a label for each variable, which keeps the chain's state while descent polishes it. */
static void run_annealing(Sweeper *s, int64_t sample, const Effort *effort, double start, const Incumbents *best,
                          int32_t *chain) {
  const int64_t first = s->graphs.starts[sample], count = s->graphs.starts[sample + 1] - first;
  const int64_t sweeps = effort->iterations ? effort->iterations : ANNEALING_SWEEPS;
  const int64_t longest = fmin((sweeps + FEWEST_RUNS - 1) / FEWEST_RUNS, LONGEST_RUN);
  const double degree = (s->edge_starts[first + count] - s->edge_starts[first]) / fmax(count, 1);
  const double scale = s->facts[sample].scale, first_beta = FIRST_BETA * (1 / sqrt(1 + degree));
  EACH_VARIABLE(v) s->labels[v] = row_argmin(&s->unary[v]);
  for (int64_t done = 0, is_over = 0; done < sweeps && !is_over && !should_stop(0);) {
    double betas[LONGEST_RUN];
    const int64_t length = fmin(longest, sweeps - done);
    for (int64_t n = 0; n < length; n++) {
      const double share = (double)(done + n + 1) / sweeps, cooled = fmin(share / SHARE_BEFORE_FREEZING, 1);
      const double frozen = fmax(share - SHARE_BEFORE_FREEZING, 0) / (1 - SHARE_BEFORE_FREEZING);
      betas[n] = first_beta * pow(FREEZING_BETA / first_beta, cooled) * pow(LAST_BETA / FREEZING_BETA, frozen) / scale;
    }
    gibbs_sweeps(s, sample, betas, 1, (GibbsSettings){.penalty = scale, .seed = effort->seed}, done, length, NULL);
    done += length, is_over = is_late(effort, start);
    if (!is_over && done < SHARE_BEFORE_TRIES * sweeps) continue;
    memcpy(chain + first, s->labels + first, count * sizeof *chain);
    try_labels(s, sample, effort, best);
    memcpy(s->labels + first, chain + first, count * sizeof *chain);
  }
}

#endif
