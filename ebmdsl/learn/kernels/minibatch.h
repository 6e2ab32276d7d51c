/* A minibatch's loss and gradient from an oracle, as a list of entries; and the optimiser's change of variables.
 *
 * The parameters are M u, where u are the optimiser's coordinates (scaling/coordinates.py). M is a diagonal, the
 * `units`, plus *shears*. Each shear adds one weighted sum of coordinates, its sources, to some parameters, its
 * targets. */
#ifndef EBM_MINIBATCH_H
#define EBM_MINIBATCH_H

#include "../../runtime/native/oracle.h"

/* Minibatch n has the samples from `starts[n]` to `starts[n + 1]`. Each weight multiplies a sample's loss. */
typedef struct {
  const int64_t *starts, *samples;
  const double *weights;
  double *losses; /* workspace for the largest minibatch */
} Minibatches;

typedef struct {
  const real *units; /* [entries], or NULL if M is the identity */
  int64_t shears;
  const int64_t *source_starts, *sources; /* in CSR form, by shear */
  const double *coefficients;             /* for each source */
  const int64_t *target_starts, *targets;
  double *moves; /* workspace, [shears] */
} Coordinates;

/* The parameters, which the oracle reads in place, and the workspace for their gradient. */
typedef struct {
  Oracle *oracle;
  int64_t entries;
  real *parameters;
  Coordinates coordinates;
  const int8_t *is_skipped; /* [entries], or NULL: the frozen entries, and those that `listed` always starts with */
  int64_t always_listed;
  int64_t *listed; /* [entries] */
  real *sums;      /* [entries]: the gradient, which is 0 between steps; as are the marks */
  int8_t *marks;
  Run *runs;
} Model;

static void clear_gradient(const Model *model) {
  memset(model->sums, 0, model->entries * sizeof(real));
  memset(model->marks, 0, model->entries);
}

/* Sets `*value` to a minibatch's weighted loss, and adds its gradient to `gradient`. Returns the oracle's status. */
static int evaluate(const Model *model, const Minibatches *minibatches, int64_t number, GradientSum *gradient,
                    double *value) {
  int64_t first = minibatches->starts[number], count = minibatches->starts[number + 1] - first;
  const double *weights = minibatches->weights + first;
  Oracle *oracle = model->oracle;
  int status = oracle->evaluate(oracle, count, minibatches->samples + first, weights, minibatches->losses, gradient);
  *value = 0;
  for (int64_t n = 0; n < count && !status; n++) *value += weights[n] * minibatches->losses[n];
  return status || isfinite(*value) ? status : EBM_DECLINED;
}

/* Appends to the entries that are always listed those others that are free and have a gradient other than 0. Clears the
 * marks. Returns how many are listed, or -1 if a gradient is not finite. */
static int64_t list_entries(const Model *model, const GradientSum *gradient) {
  int64_t count = model->always_listed, *listed = model->listed;
  const real *sums = model->sums;
  const int8_t *is_skipped = model->is_skipped;
  for (int64_t n = 0; n < gradient->run_count; n++) {
    Run run = gradient->runs[n];
    model->marks[run.start] = 0;
    for (int64_t entry = run.start; entry < run.start + run.length; entry++) {
      listed[count] = entry; /* it has one spare element, so that this needs no branch */
      count += (sums[entry] != 0) & !(is_skipped && is_skipped[entry]);
    }
  }
  int is_finite = 1;
  for (int64_t n = 0; n < count; n++) is_finite &= sums[listed[n]] - sums[listed[n]] == 0;
  return is_finite ? count : -1;
}

/* Sets the gradient back to 0, given the runs that the oracle reported. */
static void clear_runs(const Model *model, const GradientSum *gradient) {
  for (int64_t n = 0; n < gradient->run_count; n++) {
    Run run = gradient->runs[n];
    model->marks[run.start] = 0;
    if (run.length == 1)
      model->sums[run.start] = 0;
    else
      memset(model->sums + run.start, 0, run.length * sizeof(real));
  }
}

/* Runs the statement for each `entry` of a list of `count`. A list that is NULL stands for 0, 1, 2 and so on, and that
 * loop can be vectorised. */
#define EACH_ENTRY(list, count, ...)                                     \
  do {                                                                   \
    if (list)                                                            \
      for (int64_t place = 0; place < (count); place++) {                \
        int64_t entry = (list)[place];                                   \
        __VA_ARGS__;                                                     \
      }                                                                  \
    else                                                                 \
      for (int64_t entry = 0; entry < (count); entry++) { __VA_ARGS__; } \
  } while (0)

/* Multiplies a gradient by the transpose of M, in place. The list must hold every entry of every shear. */
static void to_coordinates(const Coordinates *map, const int64_t *listed, int64_t count, real *restrict values) {
  if (!map->units) return;
  for (int64_t shear = 0; shear < map->shears; shear++) {
    map->moves[shear] = 0;
    for (int64_t n = map->target_starts[shear]; n < map->target_starts[shear + 1]; n++)
      map->moves[shear] += values[map->targets[n]];
  }
  const real *units = map->units;
  EACH_ENTRY(listed, count, values[entry] *= units[entry]);
  for (int64_t shear = 0; shear < map->shears; shear++) {
    double move = map->moves[shear];
    for (int64_t n = map->source_starts[shear]; move != 0 && n < map->source_starts[shear + 1]; n++)
      values[map->sources[n]] += move * map->coefficients[n];
  }
}

/* Tells the oracle that the listed parameters have changed. It overwrites `model->runs`. */
static void refresh_listed(const Model *model, int64_t count) {
  int64_t run_count = 0;
  for (int64_t first = 0, next; first < count; first = next) {
    for (next = first + 1; next < count && model->listed[next] == model->listed[next - 1] + 1;) next++;
    model->runs[run_count++] = (Run){model->listed[first], next - first};
  }
  if (run_count) model->oracle->refresh(model->oracle, model->runs, run_count);
}

#endif
