/* Some samples' charts within one native call: their sizes, and the factors and labels as operands of the recurrence.
 *
 * It does what `Sizes` in operands.py does, and `Factors` and `Selector` in inference/chart/. inference/passes.py and
 * program/recurrence.py have the terms. A lattice counts as a chart whose arcs have one source and set nothing. */
#ifndef EBM_CHARTS_H
#define EBM_CHARTS_H

#include "../native_solver.h"
#include "job.h"
#include "lane_groups.h"

#define MOST_STATES (0x1p31 - 64) /* of one sample; Python refuses more */

/* limits.py has their values and their meanings. */
typedef struct {
  int64_t number, integer, minimum_length, free_energy, free_energy_a_step, spare_arcs, growth, traced_arcs;
  int64_t product_lane_states;
} Limits;

enum { SPELLS_NOTHING, SPELLS_SEQUENCE, SPELLS_SPANS };

/* From `_settings` in assembly.py. The arrays that `Problem` points to follow it. */
typedef struct {
  uint64_t builder, addresses;
  Limits limits;
  int64_t numbers, reals, given; /* `given` counts the real operands and those of integers */
  int64_t variables, axes, outputs, most_sets, most_sources;
  int64_t has_sample_lanes, spells;
  int64_t label_axis, striped_axis; /* see program/recurrence.py; `axes` for none */
} Settings;

/* An output or latent that arcs set. It has a row for each element of each sample. */
typedef struct {
  int64_t variable, width;
  const int64_t *starts;   /* [samples + 1]: each one's first row */
  const int64_t *defaults; /* [samples]; NULL if it has none */
  real *choices;           /* [rows, width]: the terms' energies, less the default's; NULL if no term reads it */
  real *counts;            /* likewise, their gradient so far; NULL while there is none */
  int has_gradient;
} Assigned;

struct Problem {
  Scratch *scratch;
  Settings is;
  const int64_t *is_shared, *is_differentiated; /* by operand */
  const int64_t *variables;                     /* each single variable's number in the layout */
  const int64_t *setters;                       /* [rules, most_sets]: the output of each assignment */
  const Layout *layout;
  const Summand *summands;
  int64_t summand_count, samples, operand_count;
  Extras extras;

  const int64_t *const *lengths; /* by single variable and then by axis, [samples] */
  int64_t *states, all_states;   /* [samples], and their sum */
  int64_t longest;               /* the most that a sample's axes add up to */
  int64_t *totals;               /* the entries of each operand */
  Job job; /* with the operands that no query changes */

  Assigned *assigned;
  double *offsets, *prior;                   /* [samples]; [settings of all samples] */
  double *offset_gradients, *prior_gradients; /* NULL until a query adds to them */
};

INLINE int64_t position_of(const Layout *layout, int64_t variable, int64_t row) {
  return layout->positions ? layout->positions[variable][row] : row;
}

/* A sample's first setting among those of all. It may be the one after the last. */
INLINE int64_t first_setting(const Problem *problem, int64_t sample) {
  const int64_t prior = problem->is.given;
  return sample < problem->samples ? problem->job.firsts[prior * problem->samples + sample] : problem->totals[prior];
}

/* A single variable's value in a setting, which is counted within its sample. */
static int64_t value_in(const Problem *problem, int64_t sample, int64_t setting, int64_t variable) {
  int64_t n = problem->is.variables - 1;
  for (; problem->variables[n] != variable; n--) setting /= problem->lengths[n][sample];
  return setting % problem->lengths[n][sample];
}

/* Counts the states. Returns 0 if a sample has too many. */
static int count_states(Problem *problem) {
  problem->states = TAKE(problem->scratch, int64_t, problem->samples);
  for (int64_t sample = 0; sample < problem->samples; sample++) {
    double states = 1;
    for (int64_t n = 0; n < problem->is.variables + problem->is.axes; n++) states *= problem->lengths[n][sample];
    if (!(states < MOST_STATES)) return 0;
    problem->all_states += problem->states[sample] = (int64_t)states;
    if (problem->extras.measures[0][sample] > problem->longest) problem->longest = problem->extras.measures[0][sample];
  }
  return 1;
}

/* Sets the job's `numbers` from theirs by sample. Returns 0 if one is too large for a lane. */
static int take_numbers(Problem *problem, const int64_t *const *measured) {
  const int64_t count = problem->is.numbers, width = count + problem->is.outputs;
  int64_t *next = TAKE(problem->scratch, int64_t, problem->samples * width);
  problem->job.numbers = next;
  for (int64_t sample = 0; sample < problem->samples; sample++)
    for (int64_t n = 0; n < width; n++, next++) {
      *next = n < count ? measured[n][sample] : problem->assigned[n - count].width;
      if (*next > problem->is.limits.number || *next < -problem->is.limits.number) return 0;
    }
  return 1;
}

/* Sets where each sample's part of each operand starts. `sizes` has those parts' entries, up to the prior. */
static void place_operands(Problem *problem, const int64_t *const *sizes) {
  const int64_t samples = problem->samples, given = problem->is.given;
  int64_t *firsts = TAKE(problem->scratch, int64_t, problem->operand_count * samples);
  problem->job.firsts = firsts, problem->totals = TAKE(problem->scratch, int64_t, problem->operand_count);
  for (int64_t n = 0; n < problem->operand_count; n++, firsts += samples) {
    const Assigned *own = n > given ? problem->assigned + (n - given - 1) % problem->is.outputs : NULL;
    int64_t total = 0;
    for (int64_t sample = 0; sample < samples; sample++) {
      firsts[sample] = total;
      total += own ? (own->starts[sample + 1] - own->starts[sample]) * own->width : sizes[n][sample];
    }
    problem->totals[n] = n < given && problem->is_shared[n] ? sizes[n][0] : total;
  }
}

/* Whole numbers in the bits of reals; NULL if one does not fit. */
static void *as_lanes(Scratch *scratch, const int64_t *integers, int64_t count, uint64_t largest) {
  if (EBM_DOUBLE) return (void *)integers;
  int32_t *narrow = TAKE(scratch, int32_t, count);
  uint64_t excess = 0;
  for (int64_t n = 0; n < count; n++) {
    narrow[n] = (int32_t)integers[n];
    excess |= (uint64_t)integers[n] + largest > 2 * largest;
  }
  return excess ? NULL : narrow;
}

/* Takes the operands that the model gives. Those of integers start at this measure. Returns 0 if any is unfit. */
static int take_operands(Problem *problem, int64_t measure) {
  const Extras extras = problem->extras;
  void **operands = TAKE_ZEROS(problem->scratch, void *, problem->operand_count);
  problem->job.operands = operands;
  for (int64_t n = 0; n < problem->is.given; n++) {
    const int is_real = n < problem->is.reals;
    const int64_t entries = is_real ? extras.tables[n].entries : extras.lengths[measure];
    if (entries != problem->totals[n] || (problem->is_shared[n] && !entries)) return 0;
    if (is_real) operands[n] = entries ? (void *)extras.tables[n].values : TAKE(problem->scratch, real, 0);
    else operands[n] = as_lanes(problem->scratch, extras.measures[measure++], entries, problem->is.limits.integer);
    if (!operands[n]) return 0;
  }
  return 1;
}

/* The elements of spans are segments, which have a value for O and one for each kind; see spelling.h. */
static void take_segments(Problem *problem, const int64_t *elements) {
  int64_t *starts = TAKE_ZEROS(problem->scratch, int64_t, problem->samples + 1);
  for (int64_t sample = 0; sample < problem->samples; sample++) starts[sample + 1] = starts[sample] + elements[sample];
  problem->assigned->starts = starts, problem->assigned->width = (problem->assigned->width + 1) / 2;
}

/* Reads the results of `Recurrence.measure`. Returns 0 if the samples are left to Python. */
static int take_sizes(Problem *problem) {
  const Settings is = problem->is;
  const Layout *layout = problem->layout;
  const int64_t *const *numbers = problem->extras.measures + 1, *const *sizes = numbers + is.numbers;
  const int64_t *const *elements = sizes + is.given + 1, *const *defaults = elements + is.outputs;
  problem->lengths = defaults + is.outputs;
  problem->assigned = TAKE(problem->scratch, Assigned, is.outputs);
  for (int64_t n = 0; n < is.outputs; n++) {
    const int64_t variable = problem->variables[is.variables + n];
    const Assigned own = problem->assigned[n] = (Assigned){
        .variable = variable, .width = layout->variables[variable].width,
        .starts = layout->positions ? layout->first_elements[variable] : layout->starts,
        .defaults = defaults[n][0] >= 0 ? defaults[n] : NULL};
    if (is.spells == SPELLS_SPANS) take_segments(problem, elements[n]);
    for (int64_t sample = 0; sample < problem->samples && !is.spells; sample++)
      if (elements[n][sample] != own.starts[sample + 1] - own.starts[sample] ||
          (own.defaults && (uint64_t)own.defaults[sample] >= (uint64_t)own.width))
        return 0;
  }
  if (!count_states(problem) || !take_numbers(problem, numbers)) return 0;
  place_operands(problem, sizes);
  return take_operands(problem, problem->lengths + is.variables + is.axes - problem->extras.measures);
}

/* Orders the job's samples. Returns whether they are to share vectors. */
static int group_samples(const Problem *problem, Job *job, int keeps_all_rows) {
  const Settings is = problem->is;
  int64_t *order = TAKE(problem->scratch, int64_t, problem->samples);
  for (int64_t sample = 0; sample < problem->samples; sample++) order[sample] = sample;
  job->order = order;
  return is.has_sample_lanes && fill_lanes(problem->scratch, order, problem->samples, problem->lengths + is.variables,
                                           is.axes, keeps_all_rows ? is.axes : is.striped_axis, problem->states);
}

/* The factors and costs. */

/* The variable that a table reads, if arcs set it. */
static Assigned *assigned_in(const Problem *problem, const Table *table) {
  for (int64_t n = 0; table->arity && n < problem->is.outputs; n++)
    if (problem->assigned[n].variable == table->variables[0]) return problem->assigned + n;
  return NULL;
}

/* Adds a summand's table to the problem's energies; or with `is_backward`, their gradients to its cotangent. */
INLINE void exchange(Problem *problem, const Summand *each, int is_backward) {
  const Table *table = each->table;
  const Variable *variables = problem->layout->variables;
  const Assigned *own = assigned_in(problem, table);
  const real scale = each->scale;
  int64_t size = 1;
  for (int64_t slot = 0; slot < table->arity; slot++) size *= variables[table->variables[slot]].width;
  for (int64_t instance = 0; instance < table->instances; instance++) {
    const int64_t sample = table->samples[instance];
    real *restrict entries = is_backward ? table->cotangent : (real *)table->values;
    if (!table->is_shared) entries += instance * size;
    if (own) {
      real *restrict row = is_backward ? own->counts : own->choices;
      row += (own->starts[sample] + table->elements[0][instance]) * size;
      for (int64_t value = 0; value < size; value++)
        if (is_backward) entries[value] += scale * row[value];
        else row[value] += scale * entries[value];
    } else if (!table->arity) {
      if (is_backward) *entries += (real)(scale * problem->offset_gradients[sample]);
      else problem->offsets[sample] += scale * *entries;
    } else {
      for (int64_t first = first_setting(problem, sample), at = first; at < first_setting(problem, sample + 1); at++) {
        int64_t entry = 0;
        for (const int64_t *variable = table->variables; variable < table->variables + table->arity; variable++)
          entry = entry * variables[*variable].width + value_in(problem, sample, at - first, *variable);
        if (is_backward) entries[entry] += (real)(scale * problem->prior_gradients[at]);
        else problem->prior[at] += scale * entries[entry];
      }
    }
  }
}

/* An element that no arc sets has its default. So the sample pays for that, and an arc for the difference. */
static void pay_defaults(Problem *problem, const Assigned *own) {
  for (int64_t sample = 0; sample < problem->samples; sample++)
    for (int64_t row = own->starts[sample]; row < own->starts[sample + 1]; row++) {
      real *energies = own->choices + row * own->width;
      const real paid = energies[own->defaults[sample]];
      if (paid == INF || paid == 0) continue; /* with inf, the element must be set */
      for (int64_t value = 0; value < own->width; value++) energies[value] -= paid;
      problem->offsets[sample] += paid;
    }
}

static void add_up_factors(Problem *problem) {
  problem->offsets = TAKE_ZEROS(problem->scratch, double, problem->samples);
  problem->prior = TAKE_ZEROS(problem->scratch, double, problem->totals[problem->is.given]);
  for (const Summand *each = problem->summands; each < problem->summands + problem->summand_count; each++) {
    Assigned *own = assigned_in(problem, each->table);
    if (own && !own->choices)
      own->choices = TAKE_ZEROS(problem->scratch, real, own->starts[problem->samples] * own->width);
    if (own) own->has_gradient |= each->has_gradient;
    exchange(problem, each, 0);
  }
  for (const Assigned *own = problem->assigned; own < problem->assigned + problem->is.outputs; own++)
    if (own->choices && own->defaults) pay_defaults(problem, own);
}

/* The sums of up to LANES rows, one in each lane. */
INLINE vec sums_of_rows(const real *entries, int64_t rows, int64_t width) {
  vec sums[LANES];
  UNROLL_TILE for (int row = 0; row < LANES; row++) sums[row] = splat(0);
  for (int64_t value = 0; value < width; value += LANES)
    UNROLL_TILE for (int row = 0; row < LANES; row++)
      sums[row] += load_first(entries + (row < rows ? row : 0) * width + value, width - value);
  transpose_square(sums);
  UNROLL_TILE for (int lane = 1; lane < LANES; lane++) sums[0] += sums[lane];
  return sums[0];
}

/* Adds to `counts`, of how often arcs set each value, how often the default is left in place. Each row then adds up to
 * its sample's weight. Without `weights` the counts are probabilities, and it also keeps them from 0 to 1. */
static void count_defaults(const Problem *problem, const Assigned *own, real *counts, const double *weights) {
  const int64_t width = own->width;
  for (int64_t sample = 0; sample < problem->samples; sample++) {
    const real weight = weights ? (real)weights[sample] : 1, least = weights ? -INF : 0;
    const int64_t stop = own->starts[sample + 1], fallback = own->defaults ? own->defaults[sample] : -1;
    for (int64_t first = own->starts[sample]; first < stop; first += LANES) {
      const int64_t rows = stop - first < LANES ? stop - first : LANES;
      real *entries = counts + first * width;
      const vec sums = rows == LANES ? sums_of_rows(entries, LANES, width) : sums_of_rows(entries, rows, width);
      for (int64_t row = 0; fallback >= 0 && row < rows; row++) {
        const real left = entries[row * width + fallback] + (weight - sums[row]);
        entries[row * width + fallback] = left > least ? left : least;
      }
      if (!weights && !all_equal(vec_max(sums, splat(1)), 1))
        for (int64_t at = 0; at < rows * width; at += LANES)
          store_first(entries + at, vec_min(load_first(entries + at, rows * width - at), splat(1)), rows * width - at);
    }
  }
}

/* The sets of derivations. The recurrence sees the energy itself, so the rest is divided by the energy's scale. */

static real *prior_within(const Problem *problem, int64_t over) {
  const Layout *layout = problem->layout;
  real *prior = TAKE(problem->scratch, real, problem->totals[problem->is.given]);
  for (int64_t sample = 0; sample < problem->samples; sample++)
    for (int64_t first = first_setting(problem, sample), at = first; at < first_setting(problem, sample + 1); at++) {
      prior[at] = (real)(problem->prior[at] / problem->extras.scale);
      for (int64_t n = 0; over == QUERY_TRUTH && n < problem->is.variables; n++) {
        const int64_t variable = problem->variables[n], given = layout->given[position_of(layout, variable, sample)];
        if (given >= 0 && given != value_in(problem, sample, at - first, variable)) prior[at] = INF;
      }
    }
  return prior;
}

/* NULL stands for zeros. */
static real *choices_within(const Problem *problem, const Assigned *own, int64_t over) {
  const Layout *layout = problem->layout;
  const int64_t rows = own->starts[problem->samples], width = own->width;
  const real scale = (real)problem->extras.scale;
  int64_t unlabelled = over == QUERY_TRUTH ? 0 : rows;
  while (unlabelled < rows && layout->given[position_of(layout, own->variable, unlabelled)] < 0) unlabelled++;
  if (unlabelled == rows && (!own->choices || scale == 1)) return own->choices;
  real *choices = TAKE(problem->scratch, real, rows * width);
  for (int64_t row = 0; row < rows; row++) {
    const int64_t given = over == QUERY_TRUTH ? layout->given[position_of(layout, own->variable, row)] : -1;
    real *energies = choices + row * width;
    if (given >= 0)
      for (int64_t value = 0; value < width; value += LANES) store_first(energies + value, splat(INF), width - value);
    for (int64_t value = given < 0 ? 0 : given; value < width && (given < 0 || value == given); value++)
      energies[value] = own->choices ? own->choices[row * width + value] / scale : 0;
  }
  return choices;
}

/* An energy of inf cannot make arcs set an element whose default is ruled out, so a pass counts those that they do.
 * Returns -1 for each value of such an element, or NULL if there is none, and adds those to each sample's `agreed`. */
static real *required_elements(const Problem *problem, const Assigned *own, const real *choices, double *agreed) {
  real *counts = NULL;
  for (int64_t sample = 0; choices && own->defaults && sample < problem->samples; sample++)
    for (int64_t row = own->starts[sample]; row < own->starts[sample + 1]; row++) {
      if (choices[row * own->width + own->defaults[sample]] < INF) continue;
      if (!counts) counts = TAKE_ZEROS(problem->scratch, real, own->starts[problem->samples] * own->width);
      for (int64_t value = 0; value < own->width; value++) counts[row * own->width + value] = -1;
      agreed[sample]--;
    }
  return counts;
}

/* The job for the derivations in a set. */
static Job job_for(const Problem *problem, int64_t over, double beta) {
  const int64_t given = problem->is.given, outputs = problem->is.outputs;
  Job job = problem->job;
  void **operands = TAKE(problem->scratch, void *, problem->operand_count);
  double *agreed = TAKE_ZEROS(problem->scratch, double, problem->samples);
  job.operands = memcpy(operands, job.operands, problem->operand_count * sizeof *operands);
  job.beta = beta * problem->extras.scale;
  if (problem->is.variables) operands[given] = prior_within(problem, over);
  for (int64_t n = 0; n < outputs && !problem->is.spells; n++) {
    const real *choices = operands[given + 1 + n] = choices_within(problem, problem->assigned + n, over);
    if ((operands[given + 1 + outputs + n] = required_elements(problem, problem->assigned + n, choices, agreed)))
      job.agreed = agreed;
  }
  return job;
}

#endif
