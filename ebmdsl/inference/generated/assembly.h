/* A generated recurrence in one native call: the queries of passes.py and of inference/chart/solver.py, for the sets
 * `all` and `truth`, and for a sequence also `wrong`. It defines what native_solver.h declares; charts.h has the structs.
 *
 * Each pass of the recurrence is a library of its own, which is called through its address. What passes.py would run
 * again in float64, or leave to the listed arcs, keeps the value NaN, so that Python takes over. */
#ifndef EBM_RECURRENCE_ASSEMBLY_H
#define EBM_RECURRENCE_ASSEMBLY_H

#include "spelling.h"
#include "trace_status.h"

enum { INSIDE, OUTSIDE, TRACE, KEPT_SIZE, PASSES };
typedef int Inside(const Job *, double *);
typedef int Outside(const Job *, const double *, void *const *, real *, const int64_t *);
typedef int Trace(const Job *, const Slots *);
typedef int KeptSize(const Job *, int64_t *);

struct Pass {
  Job job;
  int64_t product; /* the set whose recurrence it runs, which is QUERY_ALL unless sequences are given */
  int has_sample_lanes;
  double product_states;
  uintptr_t outside;
  void **gradients; /* by operand, for weights of 1, if both passes have run at once */
};

/* The address of a pass for this job, which Python builds on first use; 0 if that failed. What Python raises meanwhile
 * is kept for the caller of the driver. */
static uintptr_t address_of(const Problem *problem, const Pass *query, int pass) {
  const Job *job = &query->job;
  const int semiring = 2 * (job->beta < INF) + (job->agreed != NULL);
  uint64_t *address = (uint64_t *)(uintptr_t)problem->is.addresses;
  address += (8 * query->product + 4 * query->has_sample_lanes + semiring) * PASSES + pass;
  return address_on_demand(address, problem->is.builder);
}

static Problem *open_problem(Scratch *scratch, const uint64_t *settings, const Layout *layout, const Summand *summands,
                             int64_t count, const Extras *extras) {
  if (!(extras->scale > 0)) return NULL;
  Problem *problem = TAKE(scratch, Problem, 1);
  *problem = (Problem){.scratch = scratch, .layout = layout, .summands = summands, .summand_count = count,
                       .samples = layout->samples, .extras = *extras,
                       .job = {.samples = layout->samples, .count = layout->samples}};
  const Settings *is = memcpy(&problem->is, settings, sizeof(Settings));
  problem->is_shared = (const int64_t *)settings + sizeof(Settings) / sizeof *settings;
  problem->is_differentiated = problem->is_shared + is->given;
  problem->variables = problem->is_differentiated + is->reals;
  problem->setters = problem->variables + is->variables + is->outputs;
  problem->operand_count = is->given + 1 + 2 * is->outputs;
  if (!take_sizes(problem)) return NULL;
  add_up_factors(problem);
  return problem;
}

/* The way back. */

INLINE int64_t record_width(const Settings is) { return 2 + is.variables + is.axes + 2 * is.most_sets; }

/* Finds each sample's best derivation, in slots that grow until it fits. Sets `lengths` to NULL if it finds none. */
static int trace_best(const Problem *problem, const Job *job, Trace *trace, Slots *slots) {
  Scratch *scratch = problem->scratch;
  const int64_t samples = problem->samples;
  const Limits limits = problem->is.limits;
  int64_t *room = TAKE(scratch, int64_t, samples), *starts = TAKE_ZEROS(scratch, int64_t, samples + 1);
  for (int64_t n = 0; n < samples; n++) room[n] = problem->is.most_sources * problem->extras.measures[0][n] + limits.spare_arcs;
  slots->ranks = 1, slots->seeds = TAKE_ZEROS(scratch, uint64_t, samples), slots->starts = starts;
  slots->energies = TAKE(scratch, double, samples);
  for (int is_full = 1; is_full;) {
    for (int64_t n = 0; n < samples; n++) starts[n + 1] = starts[n] + room[n];
    if (starts[samples] > limits.traced_arcs) return slots->lengths = NULL, EBM_OK;
    slots->records = TAKE(scratch, int32_t, starts[samples] * record_width(problem->is));
    slots->lengths = TAKE_ZEROS(scratch, int64_t, samples);
    if (trace(job, slots)) return EBM_NO_MEMORY;
    is_full = 0;
    for (int64_t n = 0; n < samples; n++)
      if (slots->lengths[n] == TRACE_IS_FULL) room[n] *= limits.growth, is_full = 1;
      else if (slots->lengths[n] <= 0) return slots->lengths = NULL, EBM_OK;
  }
  return EBM_OK;
}

/* Gives all of a sample's elements their default. */
static void fill_rows(const Layout *layout, const Assigned *own, int64_t sample, int32_t *labels) {
  const int32_t label = (int32_t)own->defaults[sample];
  int64_t row = own->starts[sample], stop = own->starts[sample + 1];
  for (; !layout->positions && row + 8 <= stop; row += 8) UNROLL for (int n = 0; n < 8; n++) labels[row + n] = label;
  for (; row < stop; row++) labels[position_of(layout, own->variable, row)] = label;
}

/* Writes the labels of a sample's derivation, by position. Its records start with the end. */
static void read_labels(const Problem *problem, int64_t sample, const int32_t *records, int64_t length,
                        int32_t *labels) {
  const Settings is = problem->is;
  const Layout *layout = problem->layout;
  for (int64_t n = 0; n < is.variables; n++)
    labels[position_of(layout, problem->variables[n], sample)] = records[1 + n];
  if (is.spells == SPELLS_SPANS) {
    write_tags(problem, sample, records + 1 + is.variables + is.axes, record_width(is), length, labels);
    return;
  }
  for (const Assigned *own = problem->assigned; own < problem->assigned + is.outputs; own++)
    if (own->defaults) fill_rows(layout, own, sample, labels);
  for (; is.outputs && length--; records += record_width(is)) {
    const int32_t *sets = records + 1 + is.variables + is.axes;
    for (int64_t n = 0; n < is.most_sets && sets[2 * n] >= 0; n++) {
      const Assigned *own = problem->assigned + problem->setters[records[0] * is.most_sets + n];
      labels[position_of(layout, own->variable, own->starts[sample] + sets[2 * n])] = sets[2 * n + 1];
    }
  }
}

/* Lists a derivation's states, in preorder or for a path from its start; and then any labels that it spells. */
static void list_states(const Problem *problem, const int32_t *records, int64_t length) {
  const Settings is = problem->is;
  List *lists = problem->extras.lists;
  *(int64_t *)extend(problem->scratch, lists, sizeof(int64_t)) = length - 1;
  int32_t *states = extend(problem->scratch, lists + 1, (length - 1) * is.axes * sizeof *states);
  for (int64_t n = 1; n < length; n++) {
    const int32_t *state = records + (is.most_sources > 1 ? n : length - n) * record_width(is) + 1 + is.variables;
    for (int64_t axis = 0; axis < is.axes; axis++) *states++ = state[axis];
  }
  if (is.spells != SPELLS_SEQUENCE) return;
  int64_t count = 0;
  for (int64_t n = length - 1; n >= 0; n--) {
    const int32_t label = records[n * record_width(is) + 2 + is.variables + is.axes];
    if (label >= 0) *(int32_t *)extend(problem->scratch, lists + 3, sizeof label) = label, count++;
  }
  *(int64_t *)extend(problem->scratch, lists + 2, sizeof count) = count;
}

/* The queries. */

/* Whether the dtype holds a pass's values exactly enough. */
static int has_digits(const Problem *problem, const Job *job, const double *values) {
  const Limits limits = problem->is.limits;
  const double largest = fmin(limits.free_energy, limits.free_energy_a_step * fmax(problem->longest, 1));
  for (int64_t sample = 0; sample < problem->samples && job->beta < INF; sample++)
    if (!(fabs(values[sample]) * job->beta <= largest)) return 0;
  return 1;
}

/* Sets the pass's job for a set of derivations. Returns 0 if that is left to Python. */
static int open_pass(const Problem *problem, Pass *pass, int64_t over, double beta, int is_differentiable) {
  Job *job = &pass->job;
  *job = job_for(problem, over, beta), pass->has_sample_lanes = group_samples(problem, job, is_differentiable);
  if (over == QUERY_ALL || !problem->is.spells) return 1;
  if (problem->is.spells == SPELLS_SPANS)
    return ((void **)job->operands)[problem->is.given + 1] = agreeing_segments(problem), 1;
  const int64_t given = count_given(problem);
  if (given < problem->samples) return !given && over == QUERY_TRUTH;
  pass->product = over, pass->has_sample_lanes = group_product(problem, job, &pass->product_states);
  return add_sequences(problem, job);
}

/* Memory for the gradients of the real operands that need one. */
static void **new_gradients(const Problem *problem) {
  void **gradients = TAKE_ZEROS(problem->scratch, void *, problem->operand_count + 1); /* a product has one more */
  for (int64_t n = 0; n < problem->is.reals; n++) {
    if (!problem->is_differentiated[n]) continue;
    if (problem->is_shared[n]) gradients[n] = TAKE_ZEROS(problem->scratch, double, problem->totals[n]);
    else gradients[n] = TAKE(problem->scratch, real, problem->totals[n]);
  }
  return gradients;
}

/* Whether a loss's outside pass is to follow each group's inside pass at once, while its states are in the cache. The
 * weights come later, so each sample must have a gradient of its own, which should be smaller than its states. */
static int runs_at_once(const Problem *problem, const Pass *pass) {
  double entries = 0;
  for (int64_t n = 0; n < problem->is.reals; n++)
    if (problem->is_differentiated[n]) entries += problem->is_shared[n] ? INFINITY : problem->totals[n];
  return entries < pass->product_states && pass->job.beta < INF && !problem->is.variables && !problem->extras.lists;
}

static int run_both_passes(const Problem *problem, Pass *pass, double *values) {
  double *ones = TAKE(problem->scratch, double, problem->samples);
  for (int64_t sample = 0; sample < problem->samples; sample++) ones[sample] = 1;
  pass->job.values = values, pass->gradients = new_gradients(problem);
  return ((Outside *)pass->outside)(&pass->job, ones, pass->gradients, NULL, NULL);
}

/* Multiplies each sample's part of the gradients that `run_both_passes` found. */
static void apply_weights(const Problem *problem, void *const *gradients, const double *weights) {
  for (int64_t n = 0; n < problem->is.reals; n++)
    for (int64_t sample = 0; gradients[n] && sample < problem->samples; sample++) {
      const int64_t *first = problem->job.firsts + n * problem->samples + sample;
      const int64_t count = (sample + 1 < problem->samples ? first[1] : problem->totals[n]) - *first;
      real *part = (real *)gradients[n] + *first;
      for (int64_t at = 0; at < count && weights[sample] != 1; at += LANES)
        store_first(part + at, (real)weights[sample] * load_first(part + at, count - at), count - at);
    }
}

static Pass *reduce(Problem *problem, int64_t over, double beta, int is_differentiable, double *values,
                    int32_t *labels) {
  Pass *pass = TAKE_ZEROS(problem->scratch, Pass, 1);
  values[0] = NAN;
  if (beta == INF && problem->longest > problem->is.limits.minimum_length) return pass;
  if (!open_pass(problem, pass, over, beta, is_differentiable)) return pass;
  Job *job = &pass->job;
  const int is_traced = problem->extras.lists && !is_differentiable;
  const int is_at_once = is_differentiable && runs_at_once(problem, pass);
  const uintptr_t address = address_of(problem, pass, is_traced ? TRACE : is_at_once ? OUTSIDE : INSIDE);
  if (!address || (is_differentiable && !(pass->outside = address_of(problem, pass, OUTSIDE)))) return pass;
  if (is_traced) {
    Slots slots = {.values = values};
    if (trace_best(problem, job, (Trace *)address, &slots)) return NULL;
    if (!slots.lengths) return values[0] = NAN, pass;
    for (int64_t sample = 0; sample < problem->samples; sample++) {
      const int32_t *records = slots.records + slots.starts[sample] * record_width(problem->is);
      read_labels(problem, sample, records, slots.lengths[sample], labels);
      list_states(problem, records, slots.lengths[sample]);
      values[sample] = slots.energies[sample];
    }
  } else {
    if (is_differentiable && !is_at_once) {
      const uintptr_t measure = address_of(problem, pass, KEPT_SIZE);
      if (!measure) return pass;
      if (((KeptSize *)measure)(job, &job->kept_size)) return NULL;
      job->kept = TAKE(problem->scratch, real, job->kept_size);
    }
    if (is_at_once ? run_both_passes(problem, pass, values) : ((Inside *)address)(job, values)) return NULL;
    if (!has_digits(problem, job, values)) return values[0] = NAN, pass;
  }
  for (int64_t sample = 0; sample < problem->samples; sample++)
    values[sample] = problem->extras.scale * values[sample] + problem->offsets[sample];
  return pass;
}

/* Adds `scale` times some reals to `*total`, which may be NULL for zeros, and then takes their memory. */
static void accumulate(real **total, real *values, int64_t count, real scale) {
  for (int64_t at = 0; at < count && (*total || scale != 1); at += LANES) {
    const vec before = *total ? load_first(*total + at, count - at) : splat(0);
    store_first((*total ? *total : values) + at, before + scale * load_first(values + at, count - at), count - at);
  }
  if (!*total) *total = values;
}

static int reduce_backward(Problem *problem, const Pass *pass, const double *weights) {
  Scratch *scratch = problem->scratch;
  const int64_t given = problem->is.given, *totals = problem->totals;
  void **gradients = pass->gradients ? pass->gradients : new_gradients(problem);
  if (problem->is.variables) gradients[given] = TAKE(scratch, real, totals[given]);
  for (int64_t n = 0; n < problem->is.outputs; n++)
    if (problem->assigned[n].has_gradient) gradients[given + 1 + n] = TAKE(scratch, real, totals[given + 1 + n]);
  if (pass->gradients) apply_weights(problem, gradients, weights);
  else if (((Outside *)pass->outside)(&pass->job, weights, gradients, NULL, NULL)) return 0;

  for (int64_t n = 0; n < problem->is.reals; n++) {
    if (!gradients[n]) continue;
    real *found = problem->is_shared[n] ? TAKE(scratch, real, totals[n]) : gradients[n];
    for (int64_t at = 0; problem->is_shared[n] && at < totals[n]; at++) found[at] = (real)((double *)gradients[n])[at];
    accumulate(&problem->extras.tables[n].cotangent, found, totals[n], (real)problem->extras.scale);
  }
  if (!problem->offset_gradients) {
    problem->offset_gradients = TAKE_ZEROS(scratch, double, problem->samples);
    problem->prior_gradients = TAKE_ZEROS(scratch, double, totals[given]);
  }
  for (int64_t sample = 0; sample < problem->samples; sample++) problem->offset_gradients[sample] += weights[sample];
  for (int64_t at = 0; gradients[given] && at < totals[given]; at++)
    problem->prior_gradients[at] += ((real *)gradients[given])[at];
  for (int64_t n = 0; n < problem->is.outputs; n++) {
    Assigned *own = problem->assigned + n;
    real *counts = gradients[given + 1 + n];
    if (!counts) continue;
    count_defaults(problem, own, counts, weights);
    for (int64_t at = 0; at < totals[given + 1 + n]; at++) counts[at] = own->choices[at] < INF ? counts[at] : 0;
    accumulate(&own->counts, counts, totals[given + 1 + n], 1);
  }
  return 1;
}

static void add_cotangents(Problem *problem) {
  for (const Summand *each = problem->summands; each < problem->summands + problem->summand_count; each++) {
    if (!each->has_gradient || !problem->offset_gradients) continue;
    if (!each->table->cotangent) each->table->cotangent = TAKE_ZEROS(problem->scratch, real, each->table->entries);
    exchange(problem, each, 1);
  }
}

/* The marginals. */

/* Sets the rows of the single variables from the settings' marginals, and lists the states' summed over those. */
static void sum_over_settings(const Problem *problem, const real *prior, const real *states, real *rows) {
  const Layout *layout = problem->layout;
  for (int64_t sample = 0; sample < problem->samples; sample++) {
    const int64_t first = first_setting(problem, sample), settings = first_setting(problem, sample + 1) - first;
    for (int64_t number = 0; number < problem->is.variables; number++) {
      const int64_t variable = problem->variables[number];
      real *row = rows + position_of(layout, variable, sample) * layout->widest;
      for (int64_t n = 0; n < settings; n++) row[value_in(problem, sample, n, variable)] += prior[first + n];
    }
    const int64_t places = problem->states[sample] / settings, bytes = places * sizeof(real);
    real *sums = memset(extend(problem->scratch, problem->extras.lists + 1, bytes), 0, bytes);
    for (int64_t n = 0; n < settings; n++)
      for (int64_t place = 0; place < places; place++) sums[place] += *states++;
  }
}

/* Turns the counts of an output's values into probabilities, in its rows of marginals unless they are there. */
static void finish_marginals(const Problem *problem, const Assigned *own, real *counts, real *rows) {
  const int64_t count = own->starts[problem->samples];
  count_defaults(problem, own, counts, NULL);
  for (int64_t row = 0; counts != rows && row < count; row++)
    memcpy(rows + position_of(problem->layout, own->variable, row) * problem->layout->widest, counts + row * own->width,
           own->width * sizeof(real));
}

static int find_marginals(Problem *problem, const Pass *pass, real *rows) {
  Scratch *scratch = problem->scratch;
  const Settings is = problem->is;
  const Layout *layout = problem->layout;
  const int is_in_place = is.outputs && !is.spells && !layout->positions && problem->assigned->width == layout->widest;
  if (!is_in_place) memset(rows, 0, layout->size * layout->widest * sizeof *rows);
  void **gradients = TAKE_ZEROS(scratch, void *, problem->operand_count + 1);
  for (int64_t n = is.given + !is.variables; n <= is.given + is.outputs; n++)
    gradients[n] = is_in_place ? rows : TAKE(scratch, real, problem->totals[n]);
  double *ones = TAKE(scratch, double, problem->samples);
  int64_t *firsts = TAKE(scratch, int64_t, problem->samples);
  int64_t *shapes = extend(scratch, problem->extras.lists, problem->samples * is.axes * sizeof *shapes);
  for (int64_t sample = 0, first = 0; sample < problem->samples; first += problem->states[sample++]) {
    ones[sample] = 1, firsts[sample] = first;
    for (int64_t axis = 0; axis < is.axes; axis++) *shapes++ = problem->lengths[is.variables + axis][sample];
  }
  const int64_t bytes = problem->all_states * sizeof(real);
  real *states = is.variables ? scratch_alloc(scratch, bytes) : extend(scratch, problem->extras.lists + 1, bytes);
  memset(states, 0, bytes);
  if (((Outside *)pass->outside)(&pass->job, ones, gradients, states, firsts)) return 0;
  if (is.variables) sum_over_settings(problem, gradients[is.given], states, rows);
  if (is.spells == SPELLS_SPANS) add_tag_marginals(problem, gradients[is.given + 1], rows);
  for (int64_t n = 0; n < is.outputs && !is.spells; n++)
    finish_marginals(problem, problem->assigned + n, gradients[is.given + 1 + n], rows);
  return 1;
}

#endif
