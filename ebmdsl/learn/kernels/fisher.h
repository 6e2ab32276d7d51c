/* Single samples' gradients, from which fisher.py estimates the curvature of the loss. Each minibatch is one sample,
 * and the gradients are in the optimiser's coordinates. One that the oracle declines counts as 0. */
#include "minibatch.h"

/* Adds each gradient's square to `squares`, [entries], and its number of entries other than 0 to `*nonzeros`. */
int ebm_squared_gradients(const Model *model, const Minibatches *minibatches, int64_t count, real *squares,
                          int64_t *nonzeros) {
  real *sums = model->sums;
  model->oracle->refresh(model->oracle, NULL, 0);
  for (int64_t number = 0; number < count && !should_stop(4096); number++) {
    GradientSum gradient = {sums, model->marks, model->runs, 0};
    double value;
    int status = evaluate(model, minibatches, number, &gradient, &value);
    if (status == EBM_NO_MEMORY) return status;
    int64_t listed = status ? -1 : list_entries(model, &gradient);
    if (listed < 0) {
      clear_gradient(model);
      continue;
    }
    to_coordinates(&model->coordinates, model->listed, listed, sums);
    EACH_ENTRY(model->listed, listed, squares[entry] += sums[entry] * sums[entry], sums[entry] = 0);
    if (model->is_skipped) clear_runs(model, &gradient);
    *nonzeros += listed;
  }
  return EBM_OK;
}

/* Copies each gradient at the `width` entries `chosen` to a row of `rows`. Those must be among the entries that are
 * always listed. Only these are cleared between samples, so the rest of `model->sums` is left as nonsense. */
int ebm_chosen_gradients(const Model *model, const Minibatches *minibatches, int64_t count, int64_t width,
                         const int64_t *chosen, real *rows) {
  real *sums = model->sums;
  model->oracle->refresh(model->oracle, NULL, 0);
  for (int64_t number = 0; number < count && !should_stop(4096 + width); number++) {
    GradientSum gradient = {.sums = sums, .wanted = model->listed, .wanted_count = model->always_listed};
    double value;
    int status = evaluate(model, minibatches, number, &gradient, &value);
    if (status == EBM_NO_MEMORY) return status;
    to_coordinates(&model->coordinates, model->listed, model->always_listed, sums);
    for (int64_t n = 0; n < width; n++) rows[number * width + n] = status ? 0 : sums[chosen[n]];
    EACH_ENTRY(model->listed, model->always_listed, sums[entry] = 0);
  }
  return EBM_OK;
}
