/* The entry points of convolution and its gradients, which `ArrayConvolutions` in arrays.py documents.
 *
 * Weights are [outputs, height, width, channels]. A patch is the pixels under the window at one output position, or
 * place, and a tap is one element of the window. Each returns EBM_NO_MEMORY also if the user has interrupted. */
#ifndef EBM_LAYERS_H
#define EBM_LAYERS_H

#include "convolution_sparse.h"
#include "window.h"

/* Skipping a cotangent's zeros pays if at most this share of it is not 0, and the rows of a patch are this long. */
#define SPARSE_SHARE 0.25
#define LEAST_SPARSE_RUN 24
#define ENTRIES_COUNTED 512 /* about so many entries of a cotangent are sampled to estimate that share */

/* The images with their zero padding. */
typedef struct {
  int64_t size, row_step;
  Grid places, taps; /* where each patch starts, and where its entries lie from there */
  real *at, *copy;   /* `copy` is the same, if the images could not serve in place; otherwise NULL */
} Padded;

INLINE Grid line(int64_t count, int64_t step) { return (Grid){{1, 1, count}, {0, 0, step}}; }

/* Copies the images into the padded ones, or with `is_back` out of them. */
static void copy_rows(const Window *w, const Padded *padded, real *images, int is_back) {
  const int64_t run = w->lengths[1] * w->channels;
  for (int64_t image = 0; image < w->count; image++)
    for (int64_t row = 0; row < w->lengths[0]; row++, images += run) {
      real *inside = padded->at + image * padded->places.steps[0] + (w->before[0] + row) * padded->row_step;
      inside += w->before[1] * w->channels;
      memcpy(is_back ? images : inside, is_back ? inside : images, run * sizeof(real));
    }
}

/* If the window needs padding, or `must_copy`, that is new zeros. `at` is then NULL if memory ran out. */
static Padded make_padded(const Window *w, const real *images, int must_copy) {
  int64_t lengths[2];
  for (int n = 0; n < 2; n++) {
    const int64_t filled = w->before[n] + w->lengths[n], met = w->size[n] + w->stride[n] * (w->places[n] - 1);
    must_copy |= (lengths[n] = filled > met ? filled : met) != w->lengths[n];
  }
  const int64_t row = lengths[1] * w->channels, size = w->count * lengths[0] * row;
  real *copy = must_copy ? calloc(size + 1, sizeof(real)) : NULL;
  const Grid places = {{w->count, w->places[0], w->places[1]},
                       {lengths[0] * row, w->stride[0] * row, w->stride[1] * w->channels}};
  const Grid taps = {{1, w->size[0], w->size[1] * w->channels}, {0, row, 1}};
  return (Padded){size, row, places, taps, must_copy ? copy : (real *)images, copy};
}

static Padded padded_images(const Window *w, const real *images, int must_copy) {
  const Padded padded = make_padded(w, images, must_copy);
  if (padded.copy) copy_rows(w, &padded, (real *)images, 0);
  return padded;
}

static int is_sparse(const Window *w, const real *cotangent) {
  if (w->size[1] * w->channels < LEAST_SPARSE_RUN) return 0;
  const int64_t size = w->count * w->places[0] * w->places[1] * w->outputs;
  int64_t nonzero = 0, sampled = 0;
  /* An odd step meets every channel, where their number is a power of two. */
  for (int64_t at = 0; at < size; at += size / ENTRIES_COUNTED | 1) nonzero += cotangent[at] != 0, sampled++;
  return nonzero <= SPARSE_SHARE * sampled;
}

INLINE SparseCotangent sparse_cotangent(const Window *w, const Padded *padded, const real *cotangent, real *filters) {
  return (SparseCotangent){padded->places, w->outputs, w->size[0], padded->taps.counts[2],
                           padded->row_step, cotangent,  padded->at, filters};
}

static void transpose(const real *from, int64_t rows, int64_t columns, real *to) {
  for (int64_t row = 0; row < rows; row++)
    for (int64_t column = 0; column < columns; column++) to[column * rows + row] = from[row * columns + column];
}

INLINE int status_after(int status) { return status || should_stop(0) ? EBM_NO_MEMORY : EBM_OK; }

int ebm_convolve(const Window *w, const real *images, const real *weights, real *out) {
  const Padded padded = padded_images(w, images, 0);
  const int64_t taps = grid_length(&padded.taps), places = grid_length(&padded.places);
  real *by_tap = malloc((taps * w->outputs + 1) * sizeof(real));
  const int status = !padded.at || !by_tap;
  if (!taps) memset(out, 0, places * w->outputs * sizeof(real));
  if (!status) {
    transpose(weights, w->outputs, taps, by_tap);
    grid_product(&(GridProduct){padded.places, padded.taps, line(places, w->outputs), w->outputs, w->outputs, 0,
                                padded.at, by_tap, out});
  }
  free(by_tap), free(padded.copy);
  return status_after(status);
}

static int weights_gradient(const Window *w, const real *cotangent, const Padded *padded, real *out) {
  const int64_t taps = grid_length(&padded->taps);
  if (!padded->at) return EBM_NO_MEMORY;
  if (is_sparse(w, cotangent)) {
    const SparseCotangent sparse = sparse_cotangent(w, padded, cotangent, out);
    memset(out, 0, taps * w->outputs * sizeof(real));
    return add_patches_to_filters(&sparse);
  }
  real *by_tap = calloc(taps * w->outputs + 1, sizeof(real));
  if (!by_tap) return EBM_NO_MEMORY;
  grid_product(&(GridProduct){padded->taps, padded->places, line(taps, w->outputs), w->outputs, w->outputs, 1,
                              padded->at, cotangent, by_tap});
  transpose(by_tap, taps, w->outputs, out);
  return free(by_tap), EBM_OK;
}

/* A pixel that is not finite adds nothing, since its result was forbidden or skipped. */
int ebm_convolve_for_weights(const Window *w, const real *cotangent, const real *images, real *out) {
  Padded padded = padded_images(w, images, 0);
  int status = weights_gradient(w, cotangent, &padded, out), has_nan = 0;
  free(padded.copy);
  for (int64_t at = 0, size = grid_length(&padded.taps) * w->outputs; !status && at < size; at++)
    has_nan |= out[at] != out[at];
  if (!has_nan) return status_after(status);
  padded = padded_images(w, images, 1);
  for (int64_t at = 0; padded.at && at < padded.size; at++) padded.at[at] = isfinite(padded.at[at]) ? padded.at[at] : 0;
  status = weights_gradient(w, cotangent, &padded, out);
  return free(padded.copy), status_after(status);
}

int ebm_convolve_for_images(const Window *w, const real *cotangent, const real *images, const real *weights,
                            real *out) {
  (void)images;
  const Padded padded = make_padded(w, out, 0);
  const int64_t run = padded.taps.counts[2];
  int status = EBM_OK;
  if (!padded.at) return EBM_NO_MEMORY;
  if (!padded.copy) memset(out, 0, padded.size * sizeof(real));
  if (is_sparse(w, cotangent)) {
    const SparseCotangent sparse = sparse_cotangent(w, &padded, cotangent, (real *)weights);
    status = add_filters_to_patches(&sparse);
  } else {
    const Grid rows = line(grid_length(&padded.places), w->outputs);
    for (int64_t row = 0; row < w->size[0]; row++) /* one row of a patch is contiguous */
      grid_product(&(GridProduct){rows, line(w->outputs, 1), padded.places, run, w->size[0] * run, 1, cotangent,
                                  weights + row * run, padded.at + row * padded.row_step});
  }
  if (padded.copy) copy_rows(w, &padded, out, 1);
  return free(padded.copy), status_after(status);
}

#endif
