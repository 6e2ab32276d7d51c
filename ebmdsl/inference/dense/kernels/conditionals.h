/* The log pseudo-likelihood of a dense model and its gradient, as in conditionals.py and flips.py.
 *
 * energy.h and sweeps.h have the terms. Every output is clamped. The latents are independent given the outputs, and
 * are summed out anew for each other value of each output's elements. */
#ifndef EBM_DENSE_CONDITIONALS_H
#define EBM_DENSE_CONDITIONALS_H

#include "sweeps.h"

typedef struct {
  State *clamped;
  real beta;
  /* By variable. For an output, its conditional probabilities and then their gradient; for a latent, the gradient for
   * its local energies. */
  real **arrays;
  double *values;
  const double *weights;
} Conditionals;

/* The side on which a coupling joins an output to a latent; -1 if it does not. */
INLINE int side_of_output(const Coupling *coupling, int64_t output, int64_t latent) {
  const int side = coupling->variables[1] == output;
  return coupling->variables[side] == output && coupling->variables[!side] == latent ? side : -1;
}

/* Adds to one sample's local energies of an output how far each value would move the free energy of a latent. With
 * `is_backward`, `energies` is their cotangent, and it adds to the latent's and the couplings' gradients. */
static void sum_latent_out(const Conditionals *job, int64_t output, int64_t latent, int64_t sample, int worker,
                           real *energies, int is_backward) {
  const State *state = job->clamped;
  const Coupling *couplings = state->energy->couplings, *end = couplings + state->energy->coupling_count;
  while (couplings < end && side_of_output(couplings, output, latent) < 0) couplings++;
  if (couplings == end) return;
  const ArrayVariable own = *variable_of(state, output), other = *variable_of(state, latent);
  const Workspace *space = state->workspaces + worker;
  const int32_t *labels = clamped_labels(state, output, sample);
  const int64_t size = size_of(&other);
  real *local = space->rows[1], *minima = space->rows[2], *beliefs = space->rows[3];
  real *changed = space->rows[4], *sums = space->rows[5], *gradient = job->arrays[latent] + sample * size;
  local_energies(state, latent, sample, ALL_FIELDS, 0, local);
  soft_minima(local, other.width, other.elements, job->beta, minima, beliefs);
  for (int64_t at = 0; at < size_of(&own) && (worker || !should_stop(size)); at++) {
    const int64_t element = at % own.elements;
    Nonzero changes[2] = {{(int32_t)(at / own.elements), 1}, {labels[element], -1}};
    if (changes[0].place == labels[element] || energies[at] == (is_backward ? 0 : INF)) continue;
    memcpy(changed, local, size * sizeof *local);
    for (const Coupling *each = couplings; each < end; each++) {
      const int side = side_of_output(each, output, latent);
      if (side < 0) continue;
      memset(sums, 0, features_in_a_sample(each, !side) * sizeof *sums);
      exchange_rows(each, side, sample, element, own.elements, changes, 2, space->picks, sums, 0);
      add_field(each, !side, other.width, sums, changed);
    }
    soft_minima(changed, other.width, other.elements, job->beta, is_backward ? NULL : sums, changed);
    if (!is_backward) {
      vec moved = splat(0);
      for (int64_t n = 0; n < other.elements; n += LANES)
        moved += load_first(sums + n, other.elements - n) - load_first(minima + n, other.elements - n);
      energies[at] += sum_lanes(moved);
      continue;
    }
    add_scaled(gradient, changed, energies[at], size), add_scaled(gradient, beliefs, -energies[at], size);
    for (const Coupling *each = couplings; each < end; each++) {
      const int side = side_of_output(each, output, latent);
      if (side < 0) continue;
      set_features(each, !side, other.width, changed, energies[at], sums);
      exchange_rows(each, side, sample, element, own.elements, changes, 2, space->picks, sums, 1);
    }
  }
}

static void condition_sample(const void *address, int64_t sample, int worker) {
  const Conditionals *job = address;
  const State *state = job->clamped;
  const int64_t count = state->energy->route->variable_count;
  real *local = state->workspaces[worker].rows[0], *minima = state->workspaces[worker].rows[1];
  double value = state->energy->constants[sample] < INFINITY ? 0 : NAN;
  for (int64_t number = 0; number < count; number++) {
    const ArrayVariable variable = *variable_of(state, number);
    const int32_t *labels = clamped_labels(state, number, sample);
    local_energies(state, number, sample, ALL_FIELDS, 0, local);
    for (int64_t latent = 0; labels && latent < count; latent++)
      if (!variable_of(state, latent)->is_output) sum_latent_out(job, number, latent, sample, worker, local, 0);
    real *beliefs = job->arrays[number] + sample * size_of(&variable);
    soft_minima(local, variable.width, variable.elements, job->beta, minima, beliefs);
    for (int64_t n = 0; n < variable.elements; n++) /* a latent counts only in that it may have no value */
      value += labels ? minima[n] - local[labels[n] * variable.elements + n] : 0 * minima[n];
  }
  job->values[sample] = value;
}

/* Makes the matrices that `sum_latent_out` reads, and with `is_backward` the gradients that it adds to. Returns the
 * number of their entries. */
static int64_t prepare_latents(const Energy *energy, int is_backward) {
  int64_t entries = 0;
  for (Coupling *each = energy->couplings; each < energy->couplings + energy->coupling_count; each++) {
    const int side = (int)energy->route->variables[each->variables[1]].is_output;
    if (energy->route->variables[each->variables[0]].is_output == side) continue;
    face_side(energy, each, side), entries += entries_of_matrix(each);
    if (is_backward && !each->gradients[side])
      each->gradients[side] = TAKE_ZEROS(energy->scratch, real, each->count * entries_of_matrix(each));
  }
  return entries;
}

/* Sets each sample's value. The result is for `conditionals_backward`. */
static Conditionals condition(State *clamped, real beta, double *values) {
  const Energy *energy = clamped->energy;
  const Conditionals job = {clamped, beta, TAKE(energy->scratch, real *, energy->route->variable_count), values, NULL};
  int64_t work = prepare_latents(energy, 0);
  for (int64_t n = 0; n < energy->route->variable_count; n++) {
    job.arrays[n] = TAKE(energy->scratch, real, energy->samples * size_of(variable_of(clamped, n)));
    work += size_of(variable_of(clamped, n));
    refresh_fields(clamped, n);
  }
  for_each_item(condition_sample, &job, energy->samples, WORK_OF_A_VALUE * work, energy->route->threads);
  return job;
}

/* Turns one sample's conditional probabilities into their gradient, and clears that of its latents. */
static void subtract_labels(const void *address, int64_t sample, int worker) {
  (void)worker;
  const Conditionals *job = address;
  for (int64_t number = 0; number < job->clamped->energy->route->variable_count; number++) {
    const int64_t size = size_of(variable_of(job->clamped, number));
    real *own = job->arrays[number] + sample * size, weight = (real)job->weights[sample];
    const real *labels = beliefs_of(job->clamped, number, sample);
    if (!variable_of(job->clamped, number)->is_output) {
      memset(own, 0, size * sizeof *own);
      continue;
    }
    for (int64_t at = 0; at < size; at += LANES)
      store_first(own + at, weight * (load_first(own + at, size - at) - load_first(labels + at, size - at)), size - at);
  }
}

/* Adds the gradient of the values, times a weight for each sample. It may be called only once. */
static void conditionals_backward(Conditionals job, const double *weights) {
  const State *state = job.clamped;
  const Energy *energy = state->energy;
  const int64_t count = energy->route->variable_count, has_latents = prepare_latents(energy, 1);
  job.weights = weights;
  for_each_item(subtract_labels, &job, energy->samples, WORK_OF_A_VALUE * state->size, energy->route->threads);
  for (int64_t output = 0; has_latents && output < count; output++)
    for (int64_t latent = 0; variable_of(state, output)->is_output && latent < count; latent++)
      for (int64_t sample = 0; !variable_of(state, latent)->is_output && sample < energy->samples; sample++)
        sum_latent_out(&job, output, latent, sample, 0,
                       job.arrays[output] + sample * size_of(variable_of(state, output)), 1);
  for (int64_t number = 0; number < count; number++) {
    add_unary_gradient(energy, number, job.arrays[number], NULL);
    EACH_FIELD(state, number, add_outer_product(energy, coupling, !side, state->beliefs[coupling->variables[!side]],
                                                job.arrays[number], NULL, 1))
  }
}

#endif
