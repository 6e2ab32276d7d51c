/* Max and mean pooling, and their gradients. Images are contiguous [count, height, width, channels], and the loops are
 * vectorised over the channels. */
#ifndef EBM_POOLING_H
#define EBM_POOLING_H

#include "../vector.h"
#include "window.h"

INLINE int64_t window_start(const Window *p, int64_t image, int64_t row, int64_t column) {
  return ((image * p->lengths[0] + row * p->stride[0]) * p->lengths[1] + column * p->stride[1]) * p->channels;
}

/* Pools one window, for up to a vector of the `remaining` channels. A NaN propagates. */
INLINE void pool_window(const Window *p, const real *window, real *pooled, int64_t remaining) {
  vec result = splat(p->is_mean ? 0 : -INF);
  for (int64_t i = 0; i < p->size[0]; i++)
    for (int64_t j = 0; j < p->size[1]; j++) {
      vec x = load_first(window + (i * p->lengths[1] + j) * p->channels, remaining);
      if (p->is_mean) result += x;
      else result = (vec)((mask)vec_max(x, result) | (mask)(x != x));
    }
  if (p->is_mean) result /= (real)(p->size[0] * p->size[1]);
  store_first(pooled, result, remaining);
}

/* Adds one window's gradient. Of tied maxima, the first takes it all. */
INLINE void pool_window_backward(const Window *p, const real *window, const real *pooled, const real *cotangent,
                                 real *gradient, int64_t remaining) {
  vec rest = load_first(cotangent, remaining), largest = load_first(pooled, remaining);
  if (p->is_mean) rest /= (real)(p->size[0] * p->size[1]);
  for (int64_t i = 0; i < p->size[0]; i++)
    for (int64_t j = 0; j < p->size[1]; j++) {
      const int64_t at = (i * p->lengths[1] + j) * p->channels;
      vec share = rest;
      if (!p->is_mean) {
        mask is_largest = (mask)(load_first(window + at, remaining) == largest);
        share = (vec)(is_largest & (mask)rest), rest = (vec)(~is_largest & (mask)rest);
      }
      store_first(gradient + at, load_first(gradient + at, remaining) + share, remaining);
    }
}

/* Runs the forward pass if `gradient` is NULL, and otherwise the backward pass. */
INLINE void each_window(const Window *p, const real *images, real *pooled, const real *cotangent, real *gradient) {
  const int64_t image_size = p->lengths[0] * p->lengths[1] * p->channels;
  for (int64_t image = 0, position = 0; image < p->count; image++) {
    if (gradient) memset(gradient + image * image_size, 0, image_size * sizeof(real));
    for (int64_t row = 0; row < p->places[0]; row++)
      for (int64_t column = 0; column < p->places[1]; column++, position += p->channels)
        for (int64_t c = 0; c < p->channels; c += LANES) {
          const int64_t at = window_start(p, image, row, column) + c, remaining = p->channels - c;
          if (!gradient && remaining >= LANES)
            pool_window(p, images + at, pooled + position + c, LANES);
          else if (!gradient)
            pool_window(p, images + at, pooled + position + c, remaining);
          else if (remaining >= LANES)
            pool_window_backward(p, images + at, pooled + position + c, cotangent + position + c, gradient + at, LANES);
          else
            pool_window_backward(p, images + at, pooled + position + c, cotangent + position + c, gradient + at,
                                 remaining);
        }
  }
}

int ebm_pool(const Window *window, const real *images, real *out) {
  const Window copy = *window; /* which no store can change */
  each_window(&copy, images, out, NULL, NULL);
  return EBM_OK;
}

int ebm_pool_for_images(const Window *window, const real *cotangent, const real *images, const real *pooled,
                        real *out) {
  const Window copy = *window;
  if (out) each_window(&copy, images, (real *)pooled, cotangent, out);
  return EBM_OK;
}

#endif
