/* The geometry of a convolution or a pooling of contiguous images [count, height, width, channels]. */
#ifndef EBM_WINDOW_H
#define EBM_WINDOW_H

#include <stdint.h>

/* Each pair is (height, width): `lengths` of the images, `size` and `stride` of the window, the zeros `before` the
 * images, and `places` of the result. Only a convolution has `outputs` or zeros, and only a pooling `is_mean`. */
typedef struct {
  int64_t count, lengths[2], channels, outputs, size[2], stride[2], before[2], places[2], is_mean;
} Window;

#endif
