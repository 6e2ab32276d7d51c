/* Any factor graph in one native call, for the sets `all` and `truth`. It does what queries.py does, and defines what
 * native_solver.h declares.
 *
 * Each sample is eliminated if its messages fit, and otherwise goes to a graph cut or an approximate method. Those
 * kernels are other libraries, which are built on demand. A mask has a bool for each sample, and is NULL if none is
 * marked. */
#ifndef EBM_GRAPH_ASSEMBLY_H
#define EBM_GRAPH_ASSEMBLY_H

#include "assembly_methods.h"

#define MOST_KEPT_ENTRIES (1 << 24) /* of the messages; without them, the backward pass eliminates again */
#define QUICK_STEPS 1e6             /* as in exact.py */
#define TRWS_SLOWNESS 4             /* as in minimum.py */

static const int TAKES_COMPACT_TABLES = 1;

/* How a sample's queries fared; mirrors `_VERDICT` in assembly.py. */
typedef struct {
  int64_t methods; /* a bit for each that left a value approximate */
  int64_t is_unconverged, beaten;
  double bound;
} Verdict;

/* assembly.py fills this. */
typedef struct {
  Verdict *verdicts; /* one that says what Python has reported, and then one for each sample */
  int64_t is_loss, must_be_exact;
  const Choice *choices; /* for each query */
} GraphRoute;

static Problem *open_problem(Scratch *scratch, const uint64_t *settings, const Layout *layout, const Summand *summands,
                             int64_t count, const Extras *extras) {
  Problem *problem = TAKE_ZEROS(scratch, Problem, 1);
  problem->settings = memcpy(TAKE(scratch, Settings, 1), settings, sizeof(Settings));
  problem->routing = extras->routing;
  return wire(&problem->wiring, scratch, layout, summands, count) ? problem : NULL;
}

/* A query that no method has served yet. NULL if a label is out of range. */
static Pass *start_pass(Wiring *w, int64_t over, double beta, double *values, int32_t *labels) {
  const Layout *layout = w->layout;
  const int64_t samples = layout->samples;
  int32_t *fixed = TAKE(w->scratch, int32_t, layout->size);
  for (int64_t at = 0; at < layout->size; at++) {
    fixed[at] = over == QUERY_TRUTH && layout->given[at] >= 0 ? layout->given[at] : w->graphs.counts[at] == 1 ? 0 : -1;
    if (fixed[at] >= w->graphs.counts[at]) return NULL;
    labels[at] = fixed[at] < 0 ? 0 : fixed[at];
  }
  double *bounds = TAKE(w->scratch, double, 2 * samples);
  int8_t *flags = TAKE_ZEROS(w->scratch, int8_t, 3 * samples);
  EACH_SAMPLE values[sample] = INFINITY, bounds[sample] = bounds[samples + sample] = -INFINITY;
  Pass *pass = TAKE(w->scratch, Pass, 1);
  *pass = (Pass){.beta = beta, {fixed, labels, values, bounds, bounds + samples, flags, flags + samples},
                 TAKE_ZEROS(w->scratch, int64_t, samples), {.fixed = fixed}, .is_scaled = flags + 2 * samples};
  return pass;
}

static int is_clamped(const Wiring *w, const Pass *pass, int64_t sample) {
  for (int64_t at = w->layout->starts[sample]; at < w->layout->starts[sample + 1]; at++)
    if (pass->best.fixed[at] < 0) return 0;
  return 1;
}

/* Solves the chosen samples whose messages fit. Where a minimum would be slow, a cut or TRW-S may prove it first. */
static void eliminate(Problem *problem, Pass *pass, const int8_t *chosen, int is_differentiable) {
  OPEN_PROBLEM;
  const Plan **plans = TAKE_ZEROS(w->scratch, const Plan *, w->layout->samples);
  double *slowness = TAKE_ZEROS(w->scratch, double, w->layout->samples);
  Planned last = {.plan = NULL};
  EACH_IN(chosen) {
    plans[sample] = (last = plan_sample(w, settings, sample, pass->best.fixed, last)).plan;
    const double cut_steps = 1000.0 * w->layout->widest * w->layout->widest * last.shape.factors;
    if (pass->beta == INFINITY) slowness[sample] = last.steps / (QUICK_STEPS + cut_steps);
  }
  const int8_t *slow = WHERE(slowness[sample] > 1);
  if (slow) exact_cut(problem, pass, slow);
  if (slow && (slow = STILL_OPEN(slow, slowness[sample] > TRWS_SLOWNESS && !repeats_a_scope(w, sample)))) {
    run_search(problem, pass, RUN_TRWS, open_sweeper(problem, pass, slow), slow, USUAL_EFFORT);
    close_gaps(problem, pass, slow), uncentre(problem, pass, slow);
  }
  int64_t entries = 0;
  EACH_SAMPLE {
    if (pass->best.exact[sample]) plans[sample] = NULL;
    entries += plans[sample] ? plans[sample]->entries : 0;
  }
  if (!entries) return;
  pass->question.plans = plans;
  if (is_differentiable && pass->beta < INFINITY && entries <= MOST_KEPT_ENTRIES)
    pass->saved = TAKE(w->scratch, real, entries + LINE_BYTES / sizeof(real));
  RUN_KERNEL(ELIMINATE, (const Graphs *, const Question *, double, double, real *, int8_t *, int32_t *, double *),
             listed_graphs(w), &pass->question, pass->beta, INFINITY, pass->saved, pass->is_scaled, pass->best.labels,
             pass->best.values);
  EACH_IN(plans) settle(&pass->best, sample);
}

/* Offers the chosen samples to the query's methods in turn. Returns 0 to leave them to Python. */
static int solve_samples(Problem *problem, Pass *pass, const int8_t *chosen, int is_differentiable) {
  OPEN_PROBLEM;
  const GraphRoute *route = problem->routing->route;
  const Choice choice = route->choices[problem->routing->query];
  EACH_IN(chosen) if (is_clamped(w, pass, sample))
    pass->best.values[sample] = energy_of(&w->graphs, sample, pass->best.labels), settle(&pass->best, sample);
  if ((chosen = STILL_OPEN(chosen, 1)) && choice.eliminates) eliminate(problem, pass, chosen, is_differentiable);
  if (chosen && choice.cuts) exact_cut(problem, pass, chosen);
  if (!chosen || !(chosen = STILL_OPEN(chosen, 1))) return 1;
  if (choice.method == NO_METHOD || route->must_be_exact || WHERE(chosen[sample] && repeats_a_scope(w, sample)))
    return 0;
  return (pass->beta == INFINITY ? approximate_minimum : approximate_sum)(problem, pass, chosen, choice);
}

/* In a loss, an exact value over `truth` is a ceiling on an approximate one over `all`; see block_loss.py. */
static int cap_by_truth(Problem *problem, Pass *pass, int is_differentiable, Verdict *verdicts) {
  OPEN_PROBLEM;
  int is_labelled = 0;
  const int8_t *chosen = WHERE(!pass->best.exact[sample]);
  for (int64_t at = 0; chosen && at < w->layout->size && !is_labelled; at++) is_labelled = w->layout->given[at] >= 0;
  if (!is_labelled) return 1;
  double *values = TAKE(w->scratch, double, w->layout->samples);
  pass->ceiling = start_pass(w, QUERY_TRUTH, pass->beta, values, TAKE(w->scratch, int32_t, w->layout->size));
  if (!pass->ceiling || !solve_samples(problem, pass->ceiling, chosen, is_differentiable)) return 0;
  pass->is_capped = WHERE(pass->ceiling->best.exact[sample] && values[sample] < pass->best.values[sample]);
  if (pass->is_capped) EACH_IN(pass->is_capped) {
    verdicts[problem->routing->samples[sample]].beaten += pass->best.values[sample] > values[sample] + 1e-3;
    pass->best.values[sample] = values[sample];
  }
  return 1;
}

static Pass *reduce(Problem *problem, int64_t over, double beta, int is_differentiable, double *values,
                    int32_t *labels) {
  OPEN_PROBLEM;
  const GraphRoute *route = problem->routing->route;
  Verdict *reported = route->verdicts, *verdicts = reported + 1;
  EACH_SAMPLE if (!problem->routing->query) verdicts[problem->routing->samples[sample]] = (Verdict){0};
  Pass *pass = start_pass(w, over, beta, values, labels);
  if (!pass || !solve_samples(problem, pass, WHERE(1), is_differentiable) ||
      (route->is_loss && over == QUERY_ALL && !cap_by_truth(problem, pass, is_differentiable, verdicts)))
    return values[0] = NAN, TAKE(w->scratch, Pass, 1);
  EACH_SAMPLE {
    Verdict *verdict = verdicts + problem->routing->samples[sample];
    values[sample] += w->offsets[sample], verdict->bound = pass->best.bounds[sample] + w->offsets[sample];
    if (!pass->best.exact[sample])
      verdict->methods |= pass->methods[sample], verdict->is_unconverged |= !pass->best.converged[sample];
    /* Python takes the first step with an approximation to warn of, and the first in which the labels beat one. */
    const int is_news = (verdict->methods && !reported->methods) || (verdict->beaten && !reported->beaten);
    if (is_news && problem->routing->is_oracle)
      reported->methods |= verdict->methods, reported->beaten |= verdict->beaten, values[sample] = NAN;
  }
  return pass;
}

/* Adds a query's marginals, times a weight for each sample. */
static void add_marginals(Problem *problem, const Pass *pass, const double *weights, const Gradient *gradient) {
  OPEN_PROBLEM;
  const int64_t samples = w->layout->samples;
  double *of_sums = TAKE_ZEROS(w->scratch, double, 3 * samples), *of_labels = of_sums + samples;
  double *of_ceiling = of_labels + samples;
  EACH_SAMPLE {
    const int is_capped = pass->is_capped && pass->is_capped[sample];
    (is_capped ? of_ceiling : pass->beta == INFINITY || is_clamped(w, pass, sample) ? of_labels : of_sums)[sample] =
        weights[sample];
  }
  if (pass->is_capped) add_marginals(problem, pass->ceiling, of_ceiling, gradient);
  ebm_add_configuration(&w->graphs, pass->best.labels, of_labels, gradient);
  if (pass->beta == INFINITY) return;
  add_approximate_marginals(problem, pass, of_sums, gradient);
  if (pass->question.plans)
    RUN_KERNEL(ELIMINATE_BACKWARD,
               (const Graphs *, const Question *, double, double, real *, int8_t *, int32_t *, double *,
                const Gradient *),
               listed_graphs(w), &pass->question, pass->beta, INFINITY, pass->saved, pass->is_scaled,
               TAKE_ZEROS(w->scratch, int32_t, w->layout->size), of_sums, gradient);
}

static int reduce_backward(Problem *problem, const Pass *pass, const double *weights) {
  OPEN_PROBLEM;
  if (!w->offset_gradients) {
    const int64_t factors = w->graphs.factor_starts[w->graphs.samples];
    w->offset_gradients = TAKE_ZEROS(w->scratch, double, w->layout->samples);
    w->gradient = (Gradient){1, TAKE_ZEROS(w->scratch, double, w->entries),
                             w->graphs.weights ? TAKE_ZEROS(w->scratch, double, factors) : NULL};
  }
  EACH_SAMPLE w->offset_gradients[sample] += weights[sample];
  return add_marginals(problem, pass, weights, &w->gradient), 1;
}

static void add_cotangents(Problem *problem) {
  OPEN_PROBLEM;
  for (int64_t n = 0; n < w->count && w->offset_gradients; n++)
    if (w->summands[n].has_gradient && w->summands[n].table->instances)
      add_summand_backward(w, w->placed + n, w->summands[n].table, w->summands[n].scale);
}

static int find_marginals(Problem *problem, const Pass *pass, real *rows) {
  OPEN_PROBLEM;
  const Layout *layout = w->layout;
  const int64_t *starts = w->graphs.value_starts;
  const Gradient found = {0, TAKE_ZEROS(w->scratch, double, starts[layout->size]), NULL};
  double *ones = TAKE(w->scratch, double, layout->samples);
  EACH_SAMPLE ones[sample] = 1;
  add_marginals(problem, pass, ones, &found);
  memset(rows, 0, layout->size * layout->widest * sizeof *rows);
  for (int64_t at = 0; at < layout->size; at++, rows += layout->widest)
    for (int64_t value = starts[at]; value < starts[at + 1]; value++)
      rows[value - starts[at]] = found.energies[value] < 1 ? (real)found.energies[value] : 1;
  return 1;
}

#endif
