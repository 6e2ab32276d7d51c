/* Beliefs about a dense model's variables, and the sweeps that update them, as in state.py and sweeps.py.
 *
 * energy.h has the terms. An element's *local* energies are its unary ones plus the fields of its couplings. It is
 * *clamped* if the query holds its label fixed, and otherwise *free*. */
#ifndef EBM_DENSE_SWEEPS_H
#define EBM_DENSE_SWEEPS_H

#include "../../../backends/random.h"
#include "elements.h"
#include "energy.h"

/* Where the elements of a variable take turns, so many samples share the reading of each one's rows of the matrix. */
#define SAMPLES_IN_A_TILE 16
#define WORK_OF_A_VALUE 32 /* in a soft minimum or a draw, counted in multiplications */
#define SPARE_ROWS 6

/* Memory for one thread. Each row can hold a sample's beliefs of any variable, or a tile's of one element. */
typedef struct {
  real *rows[SPARE_ROWS];
  uint32_t *bits;
  Nonzero *changes, *picks;
} Workspace;

typedef struct {
  real *sums; /* [samples, features] */
  int is_current;
} FieldSums;

typedef struct {
  const Energy *energy;
  const Workspace *workspaces;
  const int32_t *given;   /* [samples, elements]: the clamped labels, and negative numbers; NULL if all are free */
  int64_t size;           /* the elements of a sample */
  uint64_t *seeds;        /* [samples]: memory for those of a sweep */
  real **beliefs;         /* by variable */
  int8_t *is_set;         /* by variable. One that is not has no part in the energy and the fields. */
  int has_drifted;        /* some fields have been updated in place, and so have gathered rounding errors */
  FieldSums (*fields)[2]; /* by coupling, and by the side that gets the field */
} State;

static Workspace *new_workspaces(const Energy *energy) {
  const DenseRoute *route = energy->route;
  int64_t longest = 0, widest = 0;
  for (const ArrayVariable *each = route->variables; each < route->variables + route->variable_count; each++) {
    const int64_t size = each->width * (each->elements > SAMPLES_IN_A_TILE ? each->elements : SAMPLES_IN_A_TILE);
    longest = size > longest ? size : longest, widest = each->width > widest ? each->width : widest;
  }
  Workspace *found = TAKE(energy->scratch, Workspace, route->threads);
  for (Workspace *own = found; own < found + route->threads; own++) {
    for (int n = 0; n < SPARE_ROWS; n++) own->rows[n] = TAKE(energy->scratch, real, longest);
    own->bits = TAKE(energy->scratch, uint32_t, longest + 2);
    own->changes = TAKE(energy->scratch, Nonzero, widest + 1), own->picks = TAKE(energy->scratch, Nonzero, widest + 1);
  }
  return found;
}

INLINE const ArrayVariable *variable_of(const State *state, int64_t number) {
  return state->energy->route->variables + number;
}

INLINE real *beliefs_of(const State *state, int64_t number, int64_t sample) {
  return state->beliefs[number] + sample * size_of(variable_of(state, number));
}

INLINE int64_t features_in_a_sample(const Coupling *coupling, int side) {
  return coupling->rank * coupling->lengths[side];
}

/* Runs the statement for each `coupling`, with the number `joint`, and each `side` on which it gives a field to the
 * variable `number`. */
#define EACH_FIELD(state, number, ...)                                                            \
  for (int64_t joint = 0; joint < (state)->energy->coupling_count; joint++) {                     \
    Coupling *coupling = (state)->energy->couplings + joint;                                      \
    for (int side = (int)coupling->term->is_symmetric; side < 2; side++)                          \
      if (coupling->variables[side] == (number) && (state)->is_set[coupling->variables[!side]]) { \
        __VA_ARGS__;                                                                              \
      }                                                                                           \
  }

/* A state like `like` in which no variable is set. */
static State *new_state(const State *like) {
  const Energy *energy = like->energy;
  Scratch *scratch = energy->scratch;
  State *state = memcpy(TAKE(scratch, State, 1), like, sizeof *like);
  state->beliefs = TAKE(scratch, real *, energy->route->variable_count);
  state->is_set = TAKE_ZEROS(scratch, int8_t, energy->route->variable_count);
  for (int64_t n = 0; n < energy->route->variable_count; n++)
    state->beliefs[n] = TAKE(scratch, real, energy->samples * size_of(variable_of(state, n)));
  state->fields = scratch_alloc(scratch, energy->coupling_count * sizeof *state->fields);
  for (int64_t n = 0; n < energy->coupling_count; n++)
    for (int side = 0; side < 2; side++) {
      const Coupling *coupling = energy->couplings + n;
      const int64_t size = side < coupling->term->is_symmetric ? 0 : features_in_a_sample(coupling, side);
      state->fields[n][side] = (FieldSums){TAKE(scratch, real, energy->samples * size), 0};
    }
  return state;
}

static State *copy_of_state(const State *from) {
  const Energy *energy = from->energy;
  State *state = new_state(from);
  for (int64_t n = 0; n < energy->route->variable_count; n++)
    if ((state->is_set[n] = from->is_set[n]))
      memcpy(state->beliefs[n], from->beliefs[n], energy->samples * size_of(variable_of(state, n)) * sizeof(real));
  for (int64_t n = 0; n < energy->coupling_count; n++)
    for (int side = 0; side < 2; side++)
      if ((state->fields[n][side].is_current = from->fields[n][side].is_current))
        memcpy(state->fields[n][side].sums, from->fields[n][side].sums,
               energy->samples * features_in_a_sample(energy->couplings + n, side) * sizeof(real));
  return state;
}

/* Drops the fields that follow from a variable's beliefs, which have changed; with `keeps_own`, not its own. */
static void mark_changed(State *state, int64_t number, int keeps_own) {
  state->is_set[number] = 1;
  for (int64_t n = 0; n < state->energy->coupling_count; n++)
    for (int side = 0; side < 2; side++) {
      const Coupling *coupling = state->energy->couplings + n;
      if (coupling->variables[!side] == number && !(keeps_own && is_within(coupling)))
        state->fields[n][side].is_current = 0;
    }
}

/* Sets a variable's beliefs to some labels [samples, elements], of which a negative one gives zeros. */
static void set_labels(State *state, int64_t number, const int32_t *labels) {
  const ArrayVariable variable = *variable_of(state, number);
  for (int64_t sample = 0; sample < state->energy->samples; sample++) {
    const int32_t *own = labels + sample * state->size + variable.first;
    real *beliefs = memset(beliefs_of(state, number, sample), 0, size_of(&variable) * sizeof(real));
    for (int64_t n = 0; n < variable.elements; n++)
      if (own[n] >= 0) beliefs[own[n] * variable.elements + n] = 1;
  }
  mark_changed(state, number, 0);
}

/* Sets one sample's labels from its one-hot beliefs. */
static void read_labels(const State *state, int64_t sample, int32_t *labels) {
  memset(labels, 0, state->size * sizeof *labels);
  for (int64_t number = 0; number < state->energy->route->variable_count; number++) {
    const ArrayVariable variable = *variable_of(state, number);
    const real *beliefs = beliefs_of(state, number, sample);
    for (int32_t k = 1; k < variable.width; k++)
      for (int64_t n = 0; n < variable.elements; n++)
        labels[variable.first + n] = beliefs[k * variable.elements + n] != 0 ? k : labels[variable.first + n];
  }
}

/* One sample's clamped labels of a variable; NULL if the variable has none. */
INLINE const int32_t *clamped_labels(const State *state, int64_t number, int64_t sample) {
  const ArrayVariable *variable = variable_of(state, number);
  return state->given && variable->is_output ? state->given + sample * state->size + variable->first : NULL;
}

static int has_free_elements(const State *state, int64_t number) {
  int32_t signs = clamped_labels(state, number, 0) ? 0 : -1;
  for (int64_t sample = 0; signs >= 0 && sample < state->energy->samples; sample++) {
    const int32_t *labels = clamped_labels(state, number, sample);
    for (int64_t n = 0, elements = variable_of(state, number)->elements; n < elements; n++) signs |= labels[n];
  }
  return signs < 0;
}

static const real *current_field(State *state, int64_t joint, int side) {
  const Coupling *coupling = state->energy->couplings + joint;
  FieldSums *field = state->fields[joint] + side;
  if (!field->is_current)
    multiply_features(state->energy, coupling, side, state->beliefs[coupling->variables[!side]], field->sums);
  field->is_current = 1;
  return field->sums;
}

static void refresh_fields(State *state, int64_t number) {
  EACH_FIELD(state, number, current_field(state, joint, side))
}

enum { NO_FIELDS, OUTER_FIELDS, ALL_FIELDS }; /* the outer ones are those from other variables */

/* Sets one sample's local energies of a variable, from fields that are current. With `clamps`, they are inf at the
 * values that the labels rule out. */
static void local_energies(const State *state, int64_t number, int64_t sample, int fields, int clamps, real *local) {
  const ArrayVariable variable = *variable_of(state, number);
  const Rows unary = state->energy->unary[number];
  memcpy(local, unary.at + sample * unary.step, size_of(&variable) * sizeof *local);
  EACH_FIELD(state, number, {
    const real *sums = state->fields[joint][side].sums + sample * features_in_a_sample(coupling, side);
    if (fields > is_within(coupling)) add_field(coupling, side, variable.width, sums, local);
  })
  const int32_t *labels = clamps ? clamped_labels(state, number, sample) : NULL;
  for (int64_t k = 0; labels && k < variable.width; k++, local += variable.elements)
    for (int64_t n = 0; n < variable.elements; n++) local[n] = labels[n] >= 0 && labels[n] != k ? INF : local[n];
}

/* Sets the mean of each sample's unary energies. */
static void unary_energies(const State *state, double *energies) {
  const Energy *energy = state->energy;
  for (int64_t sample = 0; sample < energy->samples; sample++) {
    energies[sample] = 0;
    for (int64_t n = 0; n < energy->route->variable_count; n++)
      if (state->is_set[n])
        energies[sample] += mean_energy(energy->unary[n].at + sample * energy->unary[n].step,
                                        beliefs_of(state, n, sample), size_of(variable_of(state, n)));
  }
}

/* Sets each sample's mean energy, without its constant. */
static void mean_energies(State *state, double *energies) {
  const Energy *energy = state->energy;
  for (int64_t n = 0; state->has_drifted && n < energy->coupling_count; n++)
    if (is_within(energy->couplings + n)) state->fields[n][0].is_current = state->fields[n][1].is_current = 0;
  state->has_drifted = 0;
  unary_energies(state, energies);
  for (int64_t joint = 0; joint < energy->coupling_count; joint++) {
    const Coupling *coupling = energy->couplings + joint;
    if (!state->is_set[coupling->variables[0]] || !state->is_set[coupling->variables[1]]) continue;
    const int side = !state->fields[joint][0].is_current;
    const real *sums = current_field(state, joint, side);
    const int64_t number = coupling->variables[side], size = features_in_a_sample(coupling, side);
    real *features = state->workspaces->rows[0];
    for (int64_t sample = 0; sample < energy->samples; sample++) {
      set_features(coupling, side, variable_of(state, number)->width, beliefs_of(state, number, sample), 1, features);
      energies[sample] += mean_energy(sums + sample * size, features, size) * (coupling->term->is_symmetric ? 0.5 : 1);
    }
  }
}

/* How a sweep gets an element's new beliefs from its local energies. Each array has an entry for each sample. */
typedef struct {
  real beta;
  const real *betas;     /* NULL, or further multiples of beta */
  const uint64_t *seeds; /* for a draw; or NULL, for the probabilities themselves */
  const real *steps;     /* NULL, or the share of the way that the beliefs move to the new ones */
  real *changes;         /* NULL, or it is raised to the largest distance of a belief from the new one */
  int is_unary;          /* it ignores the couplings */
} Rule;

typedef struct {
  State *state;
  const Rule *rule;
  int64_t number;
  real *outer; /* if the elements take turns, their local energies without the variable's own fields */
} Update;

/* Each word of a seed's stream serves two positions. */
INLINE uint32_t bits_at(uint64_t seed, int64_t position) {
  return (uint32_t)(random_bits(seed, position / 2) >> position % 2 * 32);
}

/* Moves one sample's beliefs towards new ones. */
static void move_beliefs(const Rule *rule, int64_t sample, const real *target, int64_t size, real *beliefs) {
  const real step = rule->steps ? rule->steps[sample] : 1;
  vec change = splat(0);
  for (int64_t at = 0; at < size; at += LANES) {
    const vec old = load_first(beliefs + at, size - at), fresh = load_first(target + at, size - at);
    change = vec_max(change, vec_max(fresh - old, old - fresh));
    store_first(beliefs + at, (1 - step) * old + step * fresh, size - at);
  }
  if (-min_lanes(-change) > rule->changes[sample]) rule->changes[sample] = -min_lanes(-change);
}

/* Updates all of one sample's elements of a variable at once. */
static void update_sample(const void *address, int64_t sample, int worker) {
  const Update *job = address;
  const Rule *rule = job->rule;
  const ArrayVariable variable = *variable_of(job->state, job->number);
  const Workspace *space = job->state->workspaces + worker;
  const real beta = rule->beta * (rule->betas ? rule->betas[sample] : 1);
  real *local = space->rows[0], *beliefs = beliefs_of(job->state, job->number, sample);
  local_energies(job->state, job->number, sample, rule->is_unary ? NO_FIELDS : ALL_FIELDS, 1, local);
  if (rule->seeds) {
    for (int64_t n = 0; n < variable.elements + variable.first % 2; n += 2) {
      const uint64_t word = random_bits(rule->seeds[sample], (variable.first + n) / 2);
      space->bits[n] = (uint32_t)word, space->bits[n + 1] = (uint32_t)(word >> 32);
    }
    draw_values(local, variable.width, variable.elements, beta, space->bits + variable.first % 2, beliefs);
    return;
  }
  soft_minima(local, variable.width, variable.elements, beta, NULL, rule->changes ? local : beliefs);
  if (rule->changes) move_beliefs(rule, sample, local, size_of(&variable), beliefs);
}

/* The field that a coupling within a variable gives one value of an element, from one sample's sums. */
INLINE real field_at(const Coupling *coupling, int side, const real *sums, int64_t elements, int64_t element,
                     int64_t value) {
  if (!coupling->factors[side]) return sums[value * elements + element];
  real field = 0;
  for (int64_t n = 0; n < coupling->rank; n++)
    field += coupling->factors[side][value * coupling->rank + n] * sums[n * elements + element];
  return field;
}

/* Updates the elements of a variable in turn, with a tile's samples in the SIMD lanes. It keeps the fields within the
 * variable up to date. */
static void update_tile(const void *address, int64_t tile, int worker) {
  const Update *job = address;
  const Rule *rule = job->rule;
  const State *state = job->state;
  const ArrayVariable variable = *variable_of(state, job->number);
  const Workspace *space = state->workspaces + worker;
  const int64_t first = tile * SAMPLES_IN_A_TILE, count = at_most(state->energy->samples - first, SAMPLES_IN_A_TILE);
  const int64_t width = variable.width, elements = variable.elements, size = width * elements;
  real *local = space->rows[0];
  for (int64_t sample = first; sample < first + count; sample++)
    local_energies(state, job->number, sample, OUTER_FIELDS, 1, job->outer + sample * size);
  for (int64_t turn = 0; turn < elements && (worker || !should_stop(count * size)); turn++) {
    const int64_t element = state->energy->route->indices[variable.order + turn];
    for (int64_t k = 0; k < width; k++)
      for (int64_t n = 0; n < count; n++)
        local[k * count + n] = job->outer[(first + n) * size + k * elements + element];
    EACH_FIELD(state, job->number, {
      for (int64_t n = 0; is_within(coupling) && n < count; n++) {
        const real *sums = state->fields[joint][side].sums + (first + n) * features_in_a_sample(coupling, side);
        for (int64_t k = 0; k < width; k++)
          local[k * count + n] += field_at(coupling, side, sums, elements, element, k);
      }
    })
    for (int64_t n = 0; n < count; n++) {
      for (int64_t k = 0; rule->betas && k < width; k++) local[k * count + n] *= rule->betas[first + n];
      if (rule->seeds) space->bits[n] = bits_at(rule->seeds[first + n], variable.first + element);
    }
    if (rule->seeds) draw_values(local, width, count, rule->beta, space->bits, local);
    else soft_minima(local, width, count, rule->beta, NULL, local);
    for (int64_t sample = first; sample < first + count; sample++) {
      real *belief = beliefs_of(state, job->number, sample) + element, step = rule->steps ? rule->steps[sample] : 1;
      int64_t changed = 0;
      for (int32_t k = 0; k < width; k++, belief += elements) {
        const real old = *belief, fresh = local[k * count + sample - first];
        const real distance = fresh > old ? fresh - old : old - fresh;
        if (rule->changes && distance > rule->changes[sample]) rule->changes[sample] = distance;
        *belief = (1 - step) * old + step * fresh;
        space->changes[changed] = (Nonzero){k, *belief - old}, changed += *belief != old;
      }
      if (changed)
        EACH_FIELD(state, job->number, {
          real *sums = state->fields[joint][side].sums + sample * features_in_a_sample(coupling, side);
          if (is_within(coupling))
            exchange_rows(coupling, !side, sample, element, elements, space->changes, changed, space->picks, sums, 0);
        })
    }
  }
}

/* Updates each variable that has free elements. */
static void sweep(State *state, const Rule *rule) {
  const Energy *energy = state->energy;
  for (int64_t turn = 0; turn < energy->route->variable_count; turn++) {
    Update job = {state, rule, energy->route->indices[turn], NULL};
    if (!has_free_elements(state, job.number)) continue;
    const int64_t size = size_of(variable_of(state, job.number)), threads = energy->route->threads;
    const int takes_turns = variable_of(state, job.number)->order >= 0 && !rule->is_unary;
    if (takes_turns && !state->is_set[job.number]) {
      memset(state->beliefs[job.number], 0, energy->samples * size * sizeof(real));
      mark_changed(state, job.number, 0);
    }
    if (!rule->is_unary) refresh_fields(state, job.number);
    if (takes_turns) {
      EACH_FIELD(state, job.number, if (is_within(coupling)) face_side(energy, coupling, !side))
      const Scratch mark = *energy->scratch;
      job.outer = TAKE(energy->scratch, real, energy->samples * size);
      for_each_item(update_tile, &job, (energy->samples + SAMPLES_IN_A_TILE - 1) / SAMPLES_IN_A_TILE,
                    SAMPLES_IN_A_TILE * size * (WORK_OF_A_VALUE + variable_of(state, job.number)->elements), threads);
      rewind_scratch(energy->scratch, mark);
    } else {
      for_each_item(update_sample, &job, energy->samples, WORK_OF_A_VALUE * size, threads);
    }
    mark_changed(state, job.number, takes_turns);
    state->has_drifted |= takes_turns;
  }
}

/* Draws each free element in turn. The random numbers are those at place `number` of each key's stream. */
static void gibbs_sweep(State *state, Rule rule, const uint64_t *keys, int64_t number) {
  for (int64_t n = 0; n < state->energy->samples; n++) state->seeds[n] = random_bits(keys[n], number);
  rule.seeds = state->seeds;
  sweep(state, &rule);
}

/* Sweeps with the probabilities at `beta`, until no belief of a sample is off by more than `tolerance`, or `most`
 * times. A sample then stops, so that its result does not depend on the others. Marks those that do not. */
static void sweep_to_fixed_point(State *state, real beta, double damping, double tolerance, int64_t most,
                                 int8_t *is_running) {
  const int64_t samples = state->energy->samples;
  real *steps = TAKE(state->energy->scratch, real, samples), *changes = TAKE(state->energy->scratch, real, samples);
  memset(is_running, 1, samples);
  for (int64_t done = 0, running = samples; running && done < most && !should_stop(samples); done++) {
    for (int64_t n = 0; n < samples; n++) steps[n] = (real)(is_running[n] * (1 - damping)), changes[n] = 0;
    sweep(state, &(Rule){beta, .steps = steps, .changes = changes});
    running = 0;
    for (int64_t n = 0; n < samples; n++) running += is_running[n] &= changes[n] > tolerance;
  }
}

#endif
