/* Sparse features times a parameter, for a group of samples, and that product's gradient.
 *
 * sparse.h has the kernels and defines the terms. They need the parameter's wide rows. Where the caller has none, or
 * wants the gradient's entries listed, the loops here go through the stored entries instead. */
#ifndef EBM_FEATURE_PRODUCTS_H
#define EBM_FEATURE_PRODUCTS_H

#include "../../backends/sparse.h"
#include "dense_products.h"

/* The product for one span of samples. Its `starts` count from the batch's first use. */
static EntryProduct entries_of(const Session *session, const Product *product, const Span *span) {
  void *const *features = session->data + session->model.fields[product->field].slot;
  void *const *pattern = session->patterns + product->first_slot;
  const int64_t *starts = session->starts[product->field];
  return (EntryProduct){starts[span->stop] - starts[span->first], product->width, product->step,
                        (const int64_t *)features[0] + starts[span->first], features[1], features[2],
                        pattern[FIRSTS], pattern[ENTRIES], pattern[COLUMNS]};
}

/* The same product, split into wide rows and single entries. Sets the `origin` of those entries' places. */
static SparseProduct split_of(Session *session, int64_t number, const Span *span, int64_t *origin) {
  const Product *product = session->model.products + number;
  Scratch *scratch = session->scratch;
  EntryProduct whole = entries_of(session, product, span);
  SparseProduct split = {.rows = whole.rows, .columns = whole.width, .stride = product->stride,
                         .wide_starts = (int64_t *)whole.starts, .wide_rows = (int32_t *)whole.features,
                         .wide_scales = (real *)whole.scales};
  *origin = 0;
  if (!whole.firsts) return split; /* a dense parameter, all of whose features are wide */
  if (session->splits) {
    void *const *kept = session->splits + number * SPLIT_ARRAYS;
    const int64_t row = session->starts[product->field][span->first];
    const int64_t *starts = kept[SINGLE_STARTS], first = starts[span->first];
    split.wide_starts = (int64_t *)kept[WIDE_STARTS] + row, split.wide_rows = kept[WIDE_ROWS];
    split.wide_scales = kept[WIDE_SCALES], split.singles = starts[span->stop] - first;
    split.single_places = (int64_t *)kept[PLACES] + first, *origin = row * whole.width;
    split.single_entries = (int32_t *)kept[SINGLES] + first;
    if (whole.scales) split.single_scales = (real *)kept[SINGLE_SCALES] + first;
    return split;
  }
  const int64_t first = whole.starts[0];
  int64_t *starts = TAKE(scratch, int64_t, whole.rows + 1);
  for (int64_t row = 0; row <= whole.rows; row++) starts[row] = whole.starts[row] - first;
  whole.starts = starts, whole.features += first;
  if (whole.scales) whole.scales += first;
  int32_t *forms = TAKE(scratch, int32_t, whole.starts[whole.rows]);
  int64_t counts[2];
  ebm_look_up_forms(&whole, session->patterns[product->first_slot + FORMS], forms, counts);
  split.wide_starts = TAKE(scratch, int64_t, whole.rows + 1), split.wide_starts[0] = 0;
  split.wide_rows = TAKE(scratch, int32_t, counts[0] + 1), split.singles = counts[1];
  split.single_places = TAKE(scratch, int64_t, counts[1]), split.single_entries = TAKE(scratch, int32_t, counts[1]);
  if (whole.scales) split.wide_scales = TAKE(scratch, real, counts[0] + 1);
  if (whole.scales) split.single_scales = TAKE(scratch, real, counts[1]);
  ebm_split_uses(&whole, forms, &split);
  return split;
}

/* The product with a dense parameter, which is read in place. */
static void add_dense_rows(const EntryProduct p, const real *values, real *sums) {
  for (int64_t row = 0; row < p.rows; row++, sums += p.width)
    for (int64_t at = p.starts[row]; at < p.starts[row + 1]; at++) {
      const real *weights = values + p.features[at] * p.step;
      if (p.step == p.width) add_scaled(sums, weights, scale_at(p.scales, at), p.width);
      else for (int64_t c = 0; c < p.width; c++) sums[c] += scale_at(p.scales, at) * weights[p.entries[c]];
    }
}

static const real *feature_product(Frame *frame, int64_t number) {
  Session *session = frame->session;
  const Product *product = session->model.products + (number += frame->first_product);
  const int64_t *starts = session->starts[product->field];
  real *values = session->parameters[product->parameter];
  real *wide = session->parameters[session->model.parameter_count + number];
  real *result = TAKE(session->scratch, real, rows_in_group(session, starts) * product->width), *sums = result;
  for (const Span *span = session->spans; span < session->spans + session->span_count; span++) {
    const int64_t size = (starts[span->stop] - starts[span->first]) * product->width;
    if (wide) {
      int64_t origin;
      const SparseProduct split = split_of(session, number, span, &origin);
      sparse_product(split, origin, 0, wide, values, sums);
    } else {
      add_dense_rows(entries_of(session, product, span), values, memset(sums, 0, size * sizeof *sums));
    }
    sums += size;
  }
  return result;
}

/* Adds the gradient to the stored entries themselves, and lists them. */
static void add_to_entries(const EntryProduct p, const real *cotangent, const Parameter *parameter,
                           GradientSum *gradient) {
  real *sums = gradient->sums + parameter->start;
  for (int64_t row = 0; row < p.rows; row++, cotangent += p.width) {
    if (is_all_zero(cotangent, p.width)) continue; /* as in most rows, under a hinge or the perceptron */
    if (should_stop((p.starts[row + 1] - p.starts[row]) * p.width)) return;
    for (int64_t at = p.starts[row]; at < p.starts[row + 1]; at++) {
      const int64_t f = p.features[at], last = p.firsts ? p.firsts[f + 1] : p.width;
      const real scale = scale_at(p.scales, at);
      if (!p.firsts && p.step == p.width) {
        add_scaled(sums + f * p.step, cotangent, scale, p.width);
        list_entries(gradient, parameter, f * p.step, p.width);
        continue;
      }
      if (p.firsts && !gradient->runs) { /* nothing is listed, so zeros need no test */
        for (int64_t n = p.firsts[f]; n < last; n++) sums[entry_at(p, n)] += scale * cotangent[p.columns[n]];
        continue;
      }
      for (int64_t n = p.firsts ? p.firsts[f] : 0; n < last; n++) {
        const real value = cotangent[p.firsts ? p.columns[n] : n];
        if (value == 0) continue;
        sums[f * p.step + entry_at(p, n)] += scale * value;
        list_entries(gradient, parameter, f * p.step + entry_at(p, n), 1);
      }
    }
  }
}

/* Moves the wanted entries of a gradient from a product's wide rows to the flat vector. */
static void collect_wanted(const Parameter *parameter, const int64_t *places, real *wide, GradientSum *gradient) {
  for (int64_t n = 0; n < gradient->wanted_count; n++) {
    const int64_t entry = gradient->wanted[n] - parameter->start;
    if (entry < 0 || entry >= parameter->size || places[entry] < 0) continue;
    gradient->sums[gradient->wanted[n]] += wide[places[entry]];
    wide[places[entry]] = 0;
  }
}

static void add_feature_gradient(Frame *frame, int64_t number, const real *cotangent) {
  Session *session = frame->session;
  const Product *product = session->model.products + (number += frame->first_product);
  const Parameter *parameter = session->model.parameters + product->parameter;
  const int64_t *starts = session->starts[product->field];
  const int64_t *places = session->patterns[product->first_slot + WIDE_PLACES];
  const int is_for_wanted = places && session->gradient->wanted;
  if (is_for_wanted && !session->wide_sums[number])
    session->wide_sums[number] = TAKE_ZEROS(&session->lasting, real, product->wide_count * product->stride);
  real *wide = is_for_wanted ? session->wide_sums[number] : session->gradients ? session->gradients[1 + number] : NULL;
  for (const Span *span = session->spans; span < session->spans + session->span_count; span++) {
    if (wide) {
      int64_t origin;
      const SparseProduct split = split_of(session, number, span, &origin);
      sparse_product(split, origin, 1, wide, session->gradient->sums + parameter->start, (real *)cotangent);
    } else {
      add_to_entries(entries_of(session, product, span), cotangent, parameter, session->gradient);
    }
    cotangent += (starts[span->stop] - starts[span->first]) * product->width;
  }
  if (is_for_wanted) collect_wanted(parameter, places, wide, session->gradient);
}

/* Copies some entries of the flat vector to the wide rows that hold them too. */
static void refresh_wide_rows(const Session *session, const Run *runs, int64_t count) {
  for (int64_t number = 0; number < session->model.product_count; number++) {
    const Product *product = session->model.products + number;
    const Parameter parameter = session->model.parameters[product->parameter];
    const int64_t *places = session->patterns[product->first_slot + WIDE_PLACES];
    const real *values = session->parameters[product->parameter];
    real *wide = session->parameters[session->model.parameter_count + number];
    for (int64_t n = 0; wide && n < (runs ? count : 1); n++) {
      const int64_t first = runs ? runs[n].start - parameter.start : 0;
      const int64_t end = runs && first + runs[n].length < parameter.size ? first + runs[n].length : parameter.size;
      for (int64_t entry = first > 0 ? first : 0; entry < end; entry++)
        if (places[entry] >= 0) wide[places[entry]] = values[entry];
    }
  }
}

#endif
