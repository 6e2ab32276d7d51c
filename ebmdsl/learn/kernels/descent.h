/* A run of steps of SGD, AdaGrad, Adam or the perceptron. `_Stepper` in stochastic.py is the reference, and works on
 * the same arrays, so the two can take turns. */
#if !defined(__clang__) && defined(__OPTIMIZE__)
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic", "no-math-errno", "fp-contract=fast")
#endif
#include "minibatch.h"

enum { PLAIN, ADAGRAD, ADAM };
enum { STEPS, ADAM_STEPS, AVERAGED }; /* the counters: all steps; those of Adam; the samples since averaging began */

/* Every array but `counters` has an element for each entry, and is NULL if the method has no use for it. */
typedef struct {
  int64_t rule;
  double mean_decay, square_decay; /* Adam's */
  int64_t is_sparse; /* whether a step updates only the entries that have a gradient, or else all that are free */
  double gradient_scale;
  double pull;           /* decoupled weight decay: a step also gets this multiple of the way from `anchor` */
  const real *anchor;
  const real *l1, *l2;   /* the regularizer's coefficients */
  int32_t *last_updated; /* in sparse steps, up to which step an entry has had its regularization */
  real *shrinkage;       /* workspace, for sparse steps of plain SGD with a regularizer */
  real *mean, *square;   /* Adam's moments; `square` is also AdaGrad's sum */
  double *lag;           /* for averaging: the mean of the iterates is the point less `lag / counters[AVERAGED]` */
  int64_t *counters;
} Descent;

INLINE real sign_of(real x) { return (real)(x > 0) - (real)(x < 0); }
INLINE real root_of(real x) { return EBM_DOUBLE ? (real)sqrt(x) : sqrtf(x); }

static void add_penalty(const Model *model, const Descent *descent, const int64_t *listed, int64_t count) {
  real *restrict sums = model->sums;
  const real *parameters = model->parameters, *l1 = descent->l1, *l2 = descent->l2;
  if (l1) EACH_ENTRY(listed, count, sums[entry] += l1[entry] * sign_of(parameters[entry]));
  EACH_ENTRY(listed, count, sums[entry] += 2 * l2[entry] * parameters[entry]);
}

/* Gives each listed entry the regularization of all the steps since its last update. */
static void add_lazy_penalty(const Model *model, const Descent *descent, int64_t count, double rate) {
  const real *units = model->coordinates.units;
  for (int64_t place = 0; place < count; place++) {
    int64_t entry = model->listed[place];
    real behind = descent->counters[STEPS] - descent->last_updated[entry], old = model->parameters[entry];
    real decay = 2 * behind * descent->l2[entry];
    descent->last_updated[entry] = descent->counters[STEPS];
    if (descent->l1) model->sums[entry] += behind * descent->l1[entry] * sign_of(old);
    if (descent->shrinkage && place >= model->always_listed) { /* a linear decay for many steps would overshoot 0 */
      real exponent = rate * descent->gradient_scale * decay * (units ? units[entry] * units[entry] : 1);
      descent->shrinkage[entry] = EBM_DOUBLE ? (real)exp(-exponent) : expf(-exponent);
    } else {
      model->sums[entry] += decay * old;
    }
  }
}

/* Replaces the gradient by the rule's direction. */
static void apply_rule(const Descent *descent, const int64_t *listed, int64_t count, real *restrict sums) {
  real *restrict mean = descent->mean, *restrict square = descent->square;
  if (descent->rule == ADAGRAD) {
    EACH_ENTRY(listed, count, {
      square[entry] += sums[entry] * sums[entry];
      sums[entry] /= root_of(square[entry]) + (real)1e-10;
    });
  } else if (descent->rule == ADAM) {
    double steps = ++descent->counters[ADAM_STEPS], root = sqrt(1 - pow(descent->square_decay, steps));
    real epsilon = 1e-8 * root, correction = root / (1 - pow(descent->mean_decay, steps));
    const real mean_decay = descent->mean_decay, mean_gain = 1 - descent->mean_decay;
    const real square_decay = descent->square_decay, square_gain = 1 - descent->square_decay;
    EACH_ENTRY(listed, count, {
      mean[entry] = mean_decay * mean[entry] + mean_gain * sums[entry];
      square[entry] = square_decay * square[entry] + square_gain * sums[entry] * sums[entry];
      sums[entry] = mean[entry] / (root_of(square[entry]) + epsilon) * correction;
    });
  }
}

/* Multiplies a direction by M, in place. */
static void to_parameters(const Coordinates *map, const int64_t *listed, int64_t count, real *restrict values) {
  if (!map->units) return;
  for (int64_t shear = 0; shear < map->shears; shear++) {
    double move = 0;
    for (int64_t n = map->source_starts[shear]; n < map->source_starts[shear + 1]; n++)
      move += map->coefficients[n] * values[map->sources[n]];
    map->moves[shear] = move;
  }
  const real *units = map->units;
  EACH_ENTRY(listed, count, values[entry] *= units[entry]);
  for (int64_t shear = 0; shear < map->shears; shear++)
    for (int64_t n = map->target_starts[shear]; n < map->target_starts[shear + 1]; n++)
      values[map->targets[n]] += map->moves[shear];
}

/* Updates the listed entries from the loss's gradient in `sums`, and clears that there. */
static void move(const Model *model, const Descent *descent, const int64_t *listed, int64_t count, double rate) {
  if (descent->last_updated)
    add_lazy_penalty(model, descent, count, rate);
  else if (descent->l2)
    add_penalty(model, descent, listed, count);
  real *sums = model->sums, scale = descent->gradient_scale, length = rate;
  if (scale != 1) EACH_ENTRY(listed, count, sums[entry] *= scale);
  to_coordinates(&model->coordinates, listed, count, sums);
  apply_rule(descent, listed, count, sums);
  to_parameters(&model->coordinates, listed, count, sums);
  real *restrict parameters = model->parameters;
  const real *shrinkage = descent->shrinkage, *anchor = descent->anchor, pull = descent->pull;
  if (anchor) EACH_ENTRY(listed, count, sums[entry] += pull * (parameters[entry] - anchor[entry]));
  double *restrict lag = descent->lag, averaged = descent->counters[AVERAGED];
  if (!shrinkage && !lag) { /* with no test inside it, the loop is vectorised */
    EACH_ENTRY(listed, count, (parameters[entry] -= length * sums[entry], sums[entry] = 0));
    return;
  }
  EACH_ENTRY(listed, count, {
    real old = parameters[entry], updated = (shrinkage ? old * shrinkage[entry] : old) - length * sums[entry];
    if (lag) lag[entry] += averaged * (updated - old);
    parameters[entry] = updated;
    sums[entry] = 0;
  });
}

static int is_all_finite(const real *values, int64_t count) {
  lane_bits faults = 0;
  for (int64_t n = 0; n < count; n++) faults |= values[n] - values[n] != 0;
  return !faults;
}

/* Takes one step, and sets `*value` to the minibatch's loss before it. Changes nothing unless it returns EBM_OK. */
static int step(const Model *model, const Minibatches *minibatches, const Descent *descent, int64_t number, double rate,
                double *value) {
  GradientSum gradient = {model->sums, model->marks, descent->is_sparse ? model->runs : NULL, 0};
  int status = evaluate(model, minibatches, number, &gradient, value);
  if (status) return status;
  int64_t count = descent->is_sparse ? list_entries(model, &gradient) : model->always_listed;
  if (descent->is_sparse ? count < 0 : !is_all_finite(model->sums, model->entries)) return EBM_DECLINED;
  descent->counters[STEPS]++;
  move(model, descent, descent->is_sparse || count < model->entries ? model->listed : NULL, count, rate);
  if (descent->lag) descent->counters[AVERAGED] += minibatches->starts[number + 1] - minibatches->starts[number];
  if (descent->is_sparse) {
    if (model->is_skipped) clear_runs(model, &gradient); /* frozen entries have gradients too */
    refresh_listed(model, count);
  } else {
    if (count < model->entries) memset(model->sums, 0, model->entries * sizeof(real));
    model->oracle->refresh(model->oracle, NULL, 0);
  }
  return EBM_OK;
}

/* Updates all entries from a gradient that the caller has found, and clears that. */
int ebm_descent_move(const Coordinates *coordinates, const Descent *descent, int64_t entries, double rate,
                     real *parameters, real *gradient) {
  const Model model = {.entries = entries, .parameters = parameters, .coordinates = *coordinates, .sums = gradient};
  unsigned before = flush_subnormals();
  move(&model, descent, NULL, entries, rate);
  restore_subnormals(before);
  return EBM_OK;
}

/* Takes a step on each of the minibatches `order`, at the matching rate, and sets `values` to their losses. It stops
 * before a step that the oracle declines, and sets `*done` to the number of steps taken. */
int ebm_descent_steps(const Model *model, const Minibatches *minibatches, const Descent *descent, int64_t count,
                      const int64_t *order, const double *rates, double *values, int64_t *done) {
  unsigned before = flush_subnormals();
  int status = EBM_OK;
  model->oracle->refresh(model->oracle, NULL, 0);
  int64_t work = 1024 + (descent->is_sparse ? model->always_listed : model->entries);
  for (*done = 0; *done < count && !should_stop(work); ++*done)
    if ((status = step(model, minibatches, descent, order[*done], rates[*done], values + *done))) break;
  if (status) clear_gradient(model);
  restore_subnormals(before);
  return status == EBM_NO_MEMORY;
}
