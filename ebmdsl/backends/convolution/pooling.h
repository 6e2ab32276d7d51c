/* Pooling of contiguous images [count, height, width, channels], a vector of channels at a time. */
#ifndef EBM_POOLING_H
#define EBM_POOLING_H

#include "../vector.h"

/* Each pair is for the height and the width. */
typedef struct {
  int64_t count, lengths[2], channels, size[2], stride[2], places[2], is_mean;
} Pooling;

INLINE int64_t window_start(const Pooling *p, int64_t image, int64_t row, int64_t column) {
  return ((image * p->lengths[0] + row * p->stride[0]) * p->lengths[1] + column * p->stride[1]) * p->channels;
}

/* The next `left` channels of one window. A NaN wins. */
INLINE void pool_window(const Pooling *p, const real *window, real *pooled, int64_t left) {
  vec result = splat(p->is_mean ? 0 : -INF);
  for (int64_t i = 0; i < p->size[0]; i++)
    for (int64_t j = 0; j < p->size[1]; j++) {
      vec x = load_first(window + (i * p->lengths[1] + j) * p->channels, left);
      if (p->is_mean) result += x;
      else result = (vec)((mask)greater(x, result) | (mask)(x != x));
    }
  if (p->is_mean) result /= (real)(p->size[0] * p->size[1]);
  store_first(pooled, result, left);
}

/* Of tied maxima, the first takes the gradient. */
INLINE void spread_over_window(const Pooling *p, const real *window, const real *pooled, const real *seed,
                               real *gradient, int64_t left) {
  vec rest = load_first(seed, left), largest = load_first(pooled, left);
  if (p->is_mean) rest /= (real)(p->size[0] * p->size[1]);
  for (int64_t i = 0; i < p->size[0]; i++)
    for (int64_t j = 0; j < p->size[1]; j++) {
      const int64_t at = (i * p->lengths[1] + j) * p->channels;
      vec share = rest;
      if (!p->is_mean) {
        mask is_largest = (mask)(load_first(window + at, left) == largest);
        share = (vec)(is_largest & (mask)rest), rest = (vec)(~is_largest & (mask)rest);
      }
      store_first(gradient + at, load_first(gradient + at, left) + share, left);
    }
}

/* Forward if there is no `gradient`. */
INLINE void each_window(const Pooling *p, const real *images, real *pooled, const real *seed, real *gradient) {
  const int64_t image_size = p->lengths[0] * p->lengths[1] * p->channels;
  for (int64_t image = 0, place = 0; image < p->count; image++) {
    if (gradient) memset(gradient + image * image_size, 0, image_size * sizeof(real));
    for (int64_t row = 0; row < p->places[0]; row++)
      for (int64_t column = 0; column < p->places[1]; column++, place += p->channels)
        for (int64_t c = 0; c < p->channels; c += LANES) {
          const int64_t at = window_start(p, image, row, column) + c, left = p->channels - c;
          if (!gradient && left >= LANES)
            pool_window(p, images + at, pooled + place + c, LANES);
          else if (!gradient)
            pool_window(p, images + at, pooled + place + c, left);
          else if (left >= LANES)
            spread_over_window(p, images + at, pooled + place + c, seed + place + c, gradient + at, LANES);
          else
            spread_over_window(p, images + at, pooled + place + c, seed + place + c, gradient + at, left);
        }
  }
}

/* With constants for the usual window, whose loops then unroll. */
INLINE void pool_or_spread(Pooling p, const real *images, real *pooled, const real *seed, real *gradient) {
  if (p.size[0] == 2 && p.size[1] == 2 && !p.is_mean) {
    Pooling usual = p;
    usual.size[0] = usual.size[1] = 2, usual.is_mean = 0;
    each_window(&usual, images, pooled, seed, gradient);
  } else {
    each_window(&p, images, pooled, seed, gradient);
  }
}

int ebm_pool(const Pooling *pooling, const real *images, real *pooled) {
  pool_or_spread(*pooling, images, pooled, NULL, NULL);
  return EBM_OK;
}

int ebm_pool_for_images(const Pooling *pooling, const real *images, real *pooled, const real *seed, real *gradient) {
  if (gradient) pool_or_spread(*pooling, images, pooled, seed, gradient);
  return EBM_OK;
}

#endif
