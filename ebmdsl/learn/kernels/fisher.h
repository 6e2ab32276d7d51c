/* Single samples' gradients, from which fisher.py estimates the curvature of the loss. */
#include "minibatch.h"

/* For each of the first `count` minibatches, takes its gradient in the optimiser's coordinates. Adds its square to
 * `squares`, [entries], and copies it at the `width` entries `chosen` to a row of `rows`. Adds to `*nonzeros` how many
 * entries it has. A minibatch that the oracle declines gets a row of zeros. */
int ebm_sample_gradients(const Model *model, const Minibatches *minibatches, int64_t count, real *squares,
                         int64_t width, const int64_t *chosen, real *rows, int64_t *nonzeros) {
  real *sums = model->sums;
  model->oracle->refresh(model->oracle, NULL, 0);
  for (int64_t number = 0; number < count && !should_stop(4096 + width); number++) {
    GradientSum gradient = {sums, model->marks, model->runs, 0};
    double value;
    int status = evaluate(model, minibatches, number, &gradient, &value);
    if (status == EBM_NO_MEMORY) return status;
    int64_t listed = status ? -1 : list_entries(model, &gradient);
    if (listed < 0)
      clear_gradient(model);
    else
      to_coordinates(&model->coordinates, model->listed, listed, sums);
    for (int64_t n = 0; n < width; n++) rows[number * width + n] = sums[chosen[n]];
    EACH_ENTRY(model->listed, listed, squares[entry] += sums[entry] * sums[entry], sums[entry] = 0);
    if (model->is_skipped) clear_runs(model, &gradient);
    *nonzeros += listed < 0 ? 0 : listed;
  }
  return EBM_OK;
}
