/* Dense models in one native call: closed forms, mean field, annealing, Markov chains and pseudo-likelihood.
 *
 * It defines what native_solver.h declares. Python has chosen each query's method (route.h), and each gives what the
 * NumPy of solver.py gives, from the same random numbers. energy.h and sweeps.h have the terms. */
#ifndef EBM_DENSE_ASSEMBLY_H
#define EBM_DENSE_ASSEMBLY_H

#include "conditionals.h"

struct Problem {
  Energy energy;
  const Routing *routing;
  const Summand *summands;
  int64_t count; /* of the summands */
  Table *arrays;
  real scale;    /* of the arrays */
  State blank;   /* which new states are like; it has no beliefs, and no element of it is clamped */
  const int32_t *given;
  int64_t widest; /* the length of a row of marginals */
  State *clamped, *posterior; /* the labels alone; and mean field given them, at beta = 1. NULL until needed. */
};

struct Pass {
  State *state;              /* the beliefs, whose mean energy has the value's gradient; or else NULL */
  Conditionals conditionals; /* in that case */
};

static Problem *open_problem(Scratch *scratch, const uint64_t *settings, const Layout *layout, const Summand *summands,
                             int64_t count, const Extras *extras) {
  (void)settings;
  Problem *problem = TAKE(scratch, Problem, 1);
  *problem = (Problem){{scratch, extras->routing->route, layout->samples}, extras->routing, summands, count,
                       extras->tables, (real)extras->scale, .given = layout->given, .widest = layout->widest};
  if (!build_energy(&problem->energy, problem->arrays, problem->scale, summands, count)) return NULL;
  problem->blank = (State){&problem->energy, new_workspaces(&problem->energy), NULL, layout->size / layout->samples,
                           TAKE(scratch, uint64_t, layout->samples)};
  return problem;
}

/* The state of the elements that a query over this set clamps. That of the labels is shared: copy it to change it. */
static State *clamped_state(Problem *problem, int64_t over) {
  if (over == QUERY_ALL) return new_state(&problem->blank);
  if (problem->clamped) return problem->clamped;
  State *state = problem->clamped = new_state(&problem->blank);
  state->given = problem->given;
  for (int64_t n = 0; n < problem->energy.route->variable_count; n++)
    if (variable_of(state, n)->is_output) set_labels(state, n, problem->given);
  return state;
}

/* The soft minimum where no coupling joins two free elements. Like all the methods, it leaves the constants out. */
static State *closed_form(State *clamped, real beta, double *values) {
  const Energy *energy = clamped->energy;
  State *state = new_state(clamped);
  real *local = state->workspaces->rows[0], *minima = state->workspaces->rows[1];
  mean_energies(clamped, values);
  for (int64_t number = 0; number < energy->route->variable_count; number++) {
    const ArrayVariable variable = *variable_of(state, number);
    state->is_set[number] = 1;
    if (!has_free_elements(clamped, number)) {
      state->beliefs[number] = clamped->beliefs[number];
      continue;
    }
    refresh_fields(clamped, number);
    for (int64_t sample = 0; sample < energy->samples && !should_stop(size_of(&variable)); sample++) {
      const int32_t *labels = clamped_labels(clamped, number, sample);
      double sum = 0;
      local_energies(clamped, number, sample, ALL_FIELDS, 1, local);
      soft_minima(local, variable.width, variable.elements, beta, minima, beliefs_of(state, number, sample));
      for (int64_t n = 0; n < variable.elements; n++) sum += labels && labels[n] >= 0 ? 0 : minima[n];
      values[sample] += sum;
    }
  }
  return state;
}

/* Naive mean field from uniform beliefs, an upper bound. */
static State *mean_field(const State *clamped, real beta, double *values, int8_t *is_unconverged) {
  const DenseRoute *route = clamped->energy->route;
  State *state = copy_of_state(clamped);
  sweep(state, &(Rule){(real)route->near_zero_beta, .is_unary = 1});
  sweep_to_fixed_point(state, beta, route->damping, route->tolerance, route->mean_field_sweeps, is_unconverged);
  mean_energies(state, values);
  real *logs = state->workspaces->rows[0];
  for (int64_t number = 0; number < route->variable_count; number++) {
    const int64_t size = size_of(variable_of(state, number)), samples = state->energy->samples;
    if (!has_free_elements(state, number)) continue;
    for (int64_t sample = 0; sample < samples; sample++) {
      const real *beliefs = beliefs_of(state, number, sample);
      vec mass = splat(0);
      for (int64_t at = 0; at < size; at += LANES) {
        const vec belief = load_first(beliefs + at, size - at);
        store_first(logs + at, vec_log(vec_max(belief, splat(EBM_DOUBLE ? DBL_MIN : FLT_MIN))), size - at);
        mass += belief;
      }
      const int lacks_values = sum_lanes(mass) < (real)variable_of(state, number)->elements - (real)0.5;
      values[sample] += lacks_values ? NAN : mean_energy(logs, beliefs, size) / beta;
    }
  }
  return state;
}

/* Sets each sample's first beta for annealing: a half, over the mean gap between a free element's best value and its
 * mean one. */
static void first_betas(State *state, double *betas) {
  const Energy *energy = state->energy;
  real *local = state->workspaces->rows[0], *least = state->workspaces->rows[1], *spare = state->workspaces->rows[2];
  for (int64_t n = 0; n < energy->route->variable_count; n++)
    if (has_free_elements(state, n)) refresh_fields(state, n);
  memset(betas, 0, energy->samples * sizeof *betas);
  for (int64_t number = 0; number < energy->route->variable_count; number++) {
    const ArrayVariable variable = *variable_of(state, number);
    if (!has_free_elements(state, number)) continue;
    for (int64_t sample = 0; sample < energy->samples; sample++) {
      local_energies(state, number, sample, ALL_FIELDS, 1, local);
      soft_minima(local, variable.width, variable.elements, INF, least, spare);
      for (int64_t k = 0; k < variable.width; k++)
        for (int64_t n = 0; n < variable.elements; n++) {
          const real gap = local[k * variable.elements + n] - least[n];
          betas[sample] += gap < INF ? gap / (double)variable.width : 0;
        }
    }
  }
  for (int64_t sample = 0; sample < energy->samples; sample++) {
    int64_t free_count = state->given ? 0 : state->size;
    for (int64_t n = 0; state->given && n < state->size; n++) free_count += state->given[sample * state->size + n] < 0;
    betas[sample] = 0.5 / fmax(betas[sample] / (double)(free_count ? free_count : 1), 1e-20);
  }
}

/* The best of a few chains, which anneal from random labels for so many sweeps, and then descend. */
static State *minimise(const State *clamped, int64_t sweeps, double *values, int8_t *is_unconverged) {
  const Energy *energy = clamped->energy;
  const DenseRoute *route = energy->route;
  const int64_t samples = energy->samples;
  double *hot = TAKE(energy->scratch, double, samples), *energies = TAKE(energy->scratch, double, samples);
  uint64_t *keys = TAKE(energy->scratch, uint64_t, samples);
  real *betas = TAKE(energy->scratch, real, samples);
  int8_t *is_running = TAKE(energy->scratch, int8_t, samples);
  State *best = copy_of_state(clamped), *other = route->annealing_chains > 1 ? copy_of_state(clamped) : NULL;
  for (int64_t chain = 0; chain < route->annealing_chains && !should_stop(samples); chain++) {
    State *state = chain ? other : best;
    for (int64_t n = 0; n < samples; n++) keys[n] = random_bits(route->seed, chain);
    gibbs_sweep(state, (Rule){(real)route->near_zero_beta, .is_unary = 1}, keys, 0);
    if (sweeps) first_betas(state, hot);
    for (int64_t done = 0; done < sweeps && !should_stop(samples); done++) {
      const double ratio = pow(route->cooling, done ? (double)done / (double)(sweeps - 1) : 0);
      for (int64_t n = 0; n < samples; n++) betas[n] = (real)(hot[n] * ratio);
      gibbs_sweep(state, (Rule){1, betas}, keys, done + 1);
    }
    sweep_to_fixed_point(state, INF, 0, 0, route->descent_sweeps, is_running);
    mean_energies(state, chain ? energies : values);
    for (int64_t sample = 0; sample < samples; sample++) {
      is_unconverged[sample] |= is_running[sample];
      if (!chain || !(energies[sample] < values[sample])) continue;
      values[sample] = energies[sample];
      for (int64_t n = 0; n < route->variable_count; n++)
        memcpy(beliefs_of(best, n, sample), beliefs_of(state, n, sample), size_of(variable_of(best, n)) * sizeof(real));
    }
  }
  return best;
}

/* The labels at which the samples' persistent chains last ended; NULL unless all have a whole configuration. */
static const int32_t *carried_labels(const Problem *problem, const int32_t *carried) {
  const int64_t size = problem->blank.size, samples = problem->energy.samples;
  int32_t *labels = TAKE(problem->energy.scratch, int32_t, samples * size);
  for (int64_t sample = 0; sample < samples; sample++) {
    int32_t *own = labels + sample * size;
    memcpy(own, carried + problem->routing->samples[sample] * size, size * sizeof *own);
    for (int64_t number = 0; number < problem->energy.route->variable_count; number++) {
      const ArrayVariable variable = problem->energy.route->variables[number];
      int is_faulty = 0;
      for (int64_t n = variable.first; n < variable.first + variable.elements; n++)
        is_faulty |= (uint32_t)own[n] >= (uint32_t)variable.width;
      if (is_faulty) return NULL;
    }
  }
  return labels;
}

/* The energy after some Gibbs sweeps, from where the chain last ended, or from a draw that agrees with the labels. */
static State *markov_chain(Problem *problem, const QueryRoute *query, double *values) {
  const Energy *energy = &problem->energy;
  const int64_t *numbers = problem->routing->samples;
  int32_t *carried = (int32_t *)(uintptr_t)query->labels;
  const int32_t *labels = carried ? carried_labels(problem, carried) : NULL;
  uint64_t *keys = TAKE(energy->scratch, uint64_t, energy->samples);
  for (int64_t n = 0; n < energy->samples; n++) keys[n] = energy->route->keys[numbers[n]]++;
  int8_t *is_possible = memset(TAKE(energy->scratch, int8_t, energy->samples), 1, energy->samples);
  State *state;
  if (labels) {
    state = new_state(&problem->blank);
    for (int64_t n = 0; n < energy->route->variable_count; n++) set_labels(state, n, labels);
  } else {
    State *start = clamped_state(problem, QUERY_TRUTH);
    if (query->start == MEAN_FIELD && !problem->posterior)
      problem->posterior = mean_field(start, 1, values, TAKE(energy->scratch, int8_t, energy->samples));
    state = copy_of_state(query->start == MEAN_FIELD ? problem->posterior : start);
    gibbs_sweep(state, (Rule){1}, keys, 0);
    unary_energies(state, values); /* only these can forbid the labels */
    for (int64_t n = 0; n < energy->samples; n++) is_possible[n] = values[n] < INFINITY;
    state->given = NULL;
  }
  for (int64_t done = 0; done < query->steps && !should_stop(energy->samples); done++)
    gibbs_sweep(state, (Rule){1}, keys, done + 1);
  mean_energies(state, values);
  for (int64_t n = 0; n < energy->samples; n++) {
    if (!is_possible[n]) values[n] = NAN;
    else if (carried) read_labels(state, n, carried + numbers[n] * state->size);
  }
  return state;
}

/* Where the closed form over the labels is below an approximate value over all, it takes that one's place. */
static void apply_ceiling(Problem *problem, State *state, real beta, double *values, int8_t *notes) {
  const Energy *energy = &problem->energy;
  double *ceilings = TAKE(energy->scratch, double, energy->samples);
  const State *truth = closed_form(clamped_state(problem, QUERY_TRUTH), beta, ceilings);
  for (int64_t sample = 0; sample < energy->samples; sample++) {
    if (!(ceilings[sample] < values[sample])) continue;
    notes[sample] |= values[sample] > ceilings[sample] + energy->route->rounding ? BEATEN : 0;
    values[sample] = ceilings[sample];
    for (int64_t n = 0; n < energy->route->variable_count; n++)
      memcpy(beliefs_of(state, n, sample), beliefs_of(truth, n, sample), size_of(variable_of(state, n)) * sizeof(real));
  }
}

static Pass *reduce(Problem *problem, int64_t over, double beta, int is_differentiable, double *values,
                    int32_t *labels) {
  (void)is_differentiable;
  const Energy *energy = &problem->energy;
  const DenseRoute *route = energy->route;
  const QueryRoute *query = route->queries + problem->routing->query;
  int8_t *notes = TAKE_ZEROS(energy->scratch, int8_t, energy->samples);
  Pass *pass = TAKE_ZEROS(energy->scratch, Pass, 1);
  if (query->method == MARKOV_CHAIN) {
    pass->state = markov_chain(problem, query, values);
  } else if (query->method == CONDITIONALS) {
    pass->conditionals = condition(clamped_state(problem, over), (real)beta, values);
  } else if (query->method == CLOSED_FORM) {
    pass->state = closed_form(clamped_state(problem, over), (real)beta, values);
  } else if (query->method == MEAN_FIELD) {
    pass->state = mean_field(clamped_state(problem, over), (real)beta, values, notes);
    if (over == QUERY_TRUTH && beta == 1) problem->posterior = pass->state;
  } else {
    const int64_t sweeps = query->method == ANNEALING ? route->annealing_sweeps : 0;
    pass->state = minimise(clamped_state(problem, over), sweeps, values, notes);
  }
  if (query->has_ceiling) apply_ceiling(problem, pass->state, (real)beta, values, notes);
  for (int64_t n = 0; n < energy->samples; n++) {
    route->notes[problem->routing->query * route->sample_count + problem->routing->samples[n]] = notes[n];
    if (!pass->state) continue;
    values[n] += energy->constants[n];
    if (beta == INFINITY && query->method != MARKOV_CHAIN)
      read_labels(pass->state, n, labels + n * problem->blank.size);
  }
  return should_stop(0) ? NULL : pass;
}

static int reduce_backward(Problem *problem, const Pass *pass, const double *weights) {
  Energy *energy = &problem->energy;
  if (!energy->unary_gradients) {
    energy->unary_gradients = new_unary(energy, problem->summands, problem->count);
    energy->constant_gradients = TAKE_ZEROS(energy->scratch, double, energy->samples);
  }
  if (pass->state) add_beliefs_gradient(energy, pass->state->beliefs, weights);
  else conditionals_backward(pass->conditionals, weights);
  return !should_stop(0);
}

static void add_cotangents(Problem *problem) {
  if (problem->energy.unary_gradients)
    distribute_gradient(&problem->energy, problem->arrays, problem->scale, problem->summands, problem->count);
}

static int find_marginals(Problem *problem, const Pass *pass, real *rows) {
  const int64_t widest = problem->widest;
  memset(rows, 0, problem->energy.samples * problem->blank.size * widest * sizeof *rows);
  for (int64_t sample = 0; sample < problem->energy.samples; sample++)
    for (int64_t number = 0; number < problem->energy.route->variable_count; number++) {
      const ArrayVariable variable = *variable_of(pass->state, number);
      const real *beliefs = beliefs_of(pass->state, number, sample);
      real *own = rows + (sample * problem->blank.size + variable.first) * widest;
      for (int64_t k = 0; k < variable.width; k++)
        for (int64_t n = 0; n < variable.elements; n++, beliefs++) own[n * widest + k] = *beliefs < 1 ? *beliefs : 1;
    }
  return 1;
}

#endif
