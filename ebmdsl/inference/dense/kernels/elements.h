/* Sums, soft minima and draws for independent elements, with an element in each SIMD lane.
 *
 * Their energies are an array [width, count], where `width` is the number of values. So are their beliefs, the
 * probabilities of the values, which may take the place of the energies. */
#ifndef EBM_DENSE_ELEMENTS_H
#define EBM_DENSE_ELEMENTS_H

#include "../../../backends/vector.h"

#define VECTORS_IN_A_SUM 16 /* before it moves to float64 */

/* The sum of some energies times their beliefs, in which 0 times inf is 0. */
static __attribute__((unused)) double mean_energy(const real *energies, const real *beliefs, int64_t size) {
  double mean = 0;
  for (int64_t at = 0; at < size;) {
    vec sum = splat(0);
    for (int n = 0; n < VECTORS_IN_A_SUM && at < size; n++, at += LANES) {
      const vec belief = load_first(beliefs + at, size - at);
      sum += (vec)((mask)(belief != 0) & (mask)(belief * load_first(energies + at, size - at)));
    }
    mean += sum_lanes(sum);
  }
  return mean;
}

/* For one vector of elements, of which `left` exist: sets `weights` to their unnormalised probabilities, and `least`
 * to their least energies. Returns the sum of the weights. For beta = inf, only the first best value has any. */
INLINE vec boltzmann_weights(const real *energies, int64_t width, int64_t count, int64_t left, real beta, real *weights,
                             vec *least) {
  vec sum = splat(0);
  *least = splat(INF);
  for (int64_t k = 0; k < width; k++) *least = vec_min(*least, load_first(energies + k * count, left));
  for (int64_t k = 0; k < width; k++) {
    const vec energy = load_first(energies + k * count, left);
    const vec weight = beta == INF ? blend((mask)(energy == *least), 1 - sum, splat(0))
                                   : exp_or_zero((*least - energy) * beta);
    store_first(weights + k * count, weight, left);
    sum += weight;
  }
  return sum;
}

/* Sets the beliefs, and unless it is NULL each element's soft minimum. */
static __attribute__((unused)) void soft_minima(const real *energies, int64_t width, int64_t count, real beta,
                                                real *minima, real *beliefs) {
  for (int64_t at = 0; at < count; at += LANES) {
    vec least;
    const vec sum = boltzmann_weights(energies + at, width, count, count - at, beta, beliefs + at, &least);
    const vec scale = 1 / vec_max(sum, splat(1));
    if (minima) store_first(minima + at, vec_finish_soft_min(least, sum, beta), count - at);
    for (int64_t k = at; k < width * count; k += count)
      store_first(beliefs + k, load_first(beliefs + k, count - at) * scale, count - at);
  }
}

/* Numbers in [0, 1) from the highest 24 bits of the first `left` words. */
INLINE vec uniforms_from(const uint32_t *bits, int64_t left) {
  typedef int32_t words __attribute__((vector_size(4 * LANES)));
  words own = {0};
  if (left >= LANES) memcpy(&own, bits, sizeof own); else memcpy(&own, bits, left * sizeof *bits);
  return __builtin_convertvector(own >> 8 & 0xffffff, vec) * (real)0x1p-24;
}

/* Sets one-hot beliefs, by a random word for each element. */
static void draw_values(const real *energies, int64_t width, int64_t count, real beta, const uint32_t *bits,
                        real *beliefs) {
  for (int64_t at = 0; at < count; at += LANES) {
    vec least, running = splat(0), before = splat(1); /* `before` is 1 until the label is reached */
    const vec sum = boltzmann_weights(energies + at, width, count, count - at, beta, beliefs + at, &least);
    const vec threshold = uniforms_from(bits + at, count - at) * sum;
    for (int64_t k = 0; k < width; k++) {
      running += load_first(beliefs + k * count + at, count - at);
      const vec after = k == width - 1 ? splat(0) : blend((mask)(running <= threshold), splat(1), splat(0));
      store_first(beliefs + k * count + at, before - after, count - at);
      before = after;
    }
  }
}

/* The same for so many rows of energies, end to end. */
int ebm_dense_draw(const real *energies, int64_t rows, int64_t width, int64_t count, double beta, const uint32_t *bits,
                   real *beliefs) {
  for (int64_t row = 0, size = width * count; row < rows && !should_stop(size); row++)
    draw_values(energies + row * size, width, count, (real)beta, bits + row * count, beliefs + row * size);
  return EBM_OK;
}

#endif
