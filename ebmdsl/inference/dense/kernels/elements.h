/* Sums, soft minima and draws for independent elements with a few values, with an element in each SIMD lane. Beliefs
 * are the probabilities of the values, in a contiguous array of the energies' shape. */
#ifndef EBM_DENSE_ELEMENTS_H
#define EBM_DENSE_ELEMENTS_H

#include "../../../backends/vector.h"

#define FEW_VALUES 4 /* as in reference.py */
#define VECTORS_IN_A_SUM 16 /* before it moves to float64 */

/* An array [rows, width, elements]. `row_step` is 0 if the rows share one. */
typedef struct {
  int64_t rows, width, elements, row_step;
  const real *at;
} Energies;

/* For each row, the sum of the energies times the beliefs, in which 0 times inf is 0. */
int ebm_dense_means(const Energies *energies, const real *beliefs, double *means) {
  const int64_t size = energies->width * energies->elements;
  for (int64_t row = 0; row < energies->rows && !should_stop(size); row++, beliefs += size) {
    const real *own = energies->at + row * energies->row_step;
    means[row] = 0;
    for (int64_t at = 0; at < size;) {
      vec sum = splat(0);
      for (int n = 0; n < VECTORS_IN_A_SUM && at < size; n++, at += LANES) {
        const vec belief = load_first(beliefs + at, size - at);
        sum += (vec)((mask)(belief != 0) & (mask)(belief * load_first(own + at, size - at)));
      }
      means[row] += sum_lanes(sum);
    }
  }
  return EBM_OK;
}

/* Sets the unnormalised probabilities of the elements from `at` on, of which `left` exist. Returns the least energy. */
INLINE vec boltzmann_weights(const real *at, int64_t step, int64_t left, int64_t width, real beta, vec *weights) {
  vec least = splat(INF);
  UNROLL for (int k = 0; k < FEW_VALUES; k++)
    if (k < width) least = vec_min(least, weights[k] = load_first(at + k * step, left));
  UNROLL for (int k = 0; k < FEW_VALUES; k++)
    weights[k] = k < width ? exp_or_zero((least - weights[k]) * beta) : splat(0);
  return least;
}

int ebm_dense_soft_minima(const Energies *energies, double beta, real *minima, real *beliefs) {
  const int64_t width = energies->width, count = energies->elements;
  for (int64_t row = 0; row < energies->rows && !should_stop(width * count); row++)
    for (int64_t at = 0; at < count; at += LANES) {
      vec weights[FEW_VALUES];
      const vec least = boltzmann_weights(energies->at + row * energies->row_step + at, count, count - at, width, beta, weights);
      const vec sum = vec_max(weights[0] + weights[1] + weights[2] + weights[3], splat(1)), scale = 1 / sum;
      store_first(minima + row * count + at, vec_finish_soft_min(least, sum, beta), count - at);
      UNROLL for (int k = 0; k < FEW_VALUES; k++)
        if (k < width) store_first(beliefs + (row * width + k) * count + at, weights[k] * scale, count - at);
    }
  return EBM_OK;
}

/* Numbers in [0, 1) from the highest 24 bits of the first `left` words. */
INLINE vec uniforms_from(const uint32_t *bits, int64_t left) {
  typedef int32_t words __attribute__((vector_size(4 * LANES)));
  words own = {0};
  if (left >= LANES) memcpy(&own, bits, sizeof own); else memcpy(&own, bits, left * sizeof *bits);
  return __builtin_convertvector(own >> 8 & 0xffffff, vec) * (real)0x1p-24;
}

/* One-hot beliefs, by a random word for each element of each row. */
int ebm_dense_draw(const Energies *energies, double beta, const uint32_t *bits, real *beliefs) {
  const int64_t width = energies->width, count = energies->elements;
  for (int64_t row = 0; row < energies->rows && !should_stop(width * count); row++)
    for (int64_t at = 0; at < count; at += LANES) {
      vec weights[FEW_VALUES], running = splat(0), before = splat(1); /* `before` is 1 until the label is reached */
      boltzmann_weights(energies->at + row * energies->row_step + at, count, count - at, width, beta, weights);
      const vec sum = weights[0] + weights[1] + weights[2] + weights[3];
      const vec threshold = uniforms_from(bits + row * count + at, count - at) * sum;
      UNROLL for (int k = 0; k < FEW_VALUES; k++)
        if (k < width) {
          running += weights[k];
          const vec after = k == width - 1 ? splat(0) : blend((mask)(running <= threshold), splat(1), splat(0));
          store_first(beliefs + (row * width + k) * count + at, before - after, count - at);
          before = after;
        }
    }
  return EBM_OK;
}

#endif
