/* Forward-backward over the tuples of one higher-order chain, which for beta = inf is the forward pass of Viterbi.
 * tuples.h has the terms: a step is a product for each middle m, from the oldest label a to the newest c.
 *
 * Messages are energies, so that nothing underflows from step to step. Within a step, a product with a prepared window
 * runs on probabilities, with no exp inside it; the rare one that underflows is redone term by term. Forbidden tuples
 * are skipped, and for a minimum so are those that cannot win.
 *
 * The set `wrong` (all paths but those that match the given labels) has two layers: layer 0 holds the paths that agree
 * with the labels so far, and layer 1 those that have differed. The other sets have one. The answer is in the last.
 * A sample takes order - 1 steps more than it has positions, after which only the middle 0 is left. */
#ifndef EBM_CHAIN_TUPLES_LOG_SPACE_H
#define EBM_CHAIN_TUPLES_LOG_SPACE_H

#include "tuples.h"

/* A set of labels, as bits. */
typedef struct {
  uint64_t words[(EBM_WIDTH + 63) / 64];
} Labels;

#define EACH_LABEL(label, set)                                                               \
  for (int word = 0, label; word < (EBM_WIDTH + 63) / 64; word++)                            \
    for (uint64_t left = (set).words[word]; left && (label = 64 * word + __builtin_ctzll(left), 1); left &= left - 1)

/* The labels whose entry is not `value`. */
INLINE Labels labels_unlike(const Row *row, real value) {
  Labels set = {{0}};
  UNROLL_TILE for (int v = 0; v < VECTORS; v++) {
    const uint64_t lanes = equal_lanes(row->vectors[v], splat(value)) ^ ((1u << LANES) - 1);
    set.words[v * LANES / 64] |= lanes << (v * LANES % 64);
  }
  return set;
}

/* out[k] = the semiring's sum of TIMES(in[j], table[j][k]), over the j with in[j] != ZERO. */
#define DEFINE_SPARSE_PRODUCT(name, ZERO, PLUS, TIMES)                                        \
  INLINE void name(Row *restrict out, const Row *in, const Row *table) {                      \
    const Labels live = labels_unlike(in, ZERO);                                              \
    for (int first = 0; first < VECTORS; first += STRIP) {                                    \
      vec sums[STRIP];                                                                        \
      UNROLL for (int v = 0; v < STRIP; v++) sums[v] = splat(ZERO);                           \
      EACH_LABEL(j, live) UNROLL for (int v = 0; v < STRIP; v++)                              \
        sums[v] = PLUS(sums[v], TIMES(splat(in->at[j]), table[j].vectors[first + v]));        \
      UNROLL for (int v = 0; v < STRIP; v++) out->vectors[first + v] = sums[v];               \
    }                                                                                         \
  }
DEFINE_SPARSE_PRODUCT(sparse_min_sum_product, INF, vec_min, ADD)
DEFINE_SPARSE_PRODUCT(sparse_sum_product, 0, ADD, MULTIPLY)

/* The minima through a prepared slice. It skips each a whose best entry still ends above some other's worst. */
INLINE void prepared_minima(Row *out, const Row *in, const Window *window, int64_t m, int64_t labels) {
  Row survivors;
  vec ceiling = splat(INF);
  EACH_VECTOR(v) ceiling = vec_min(ceiling, in->vectors[v] + window->highs[m].vectors[v]);
  ceiling = splat(min_lanes(ceiling));
  EACH_VECTOR(v) survivors.vectors[v] =
      blend((mask)(in->vectors[v] + window->lows[m].vectors[v] <= ceiling), in->vectors[v], splat(INF));
  sparse_min_sum_product(out, &survivors, window->entries + m * labels);
  EACH_VECTOR(v) out->vectors[v] += window->floors[m].vectors[v];
}

/* Sets `weights` to the probabilities of `in`, whose minimum is `floor`, and `sums` to their product with a prepared
 * slice. Returns 0 if underflow may have cost a digit. */
INLINE int prepared_sums(Row *sums, Row *weights, const Row *in, real floor, const Tuples *tuples, const Window *window,
                         int64_t m) {
  EACH_VECTOR(v) weights->vectors[v] = exp_or_zero((floor - in->vectors[v]) * tuples->beta);
  sparse_sum_product(sums, weights, window->entries + m * tuples->labels);
  vec smallest = splat(1);
  EACH_VECTOR(v) {
    sums->vectors[v] = blend((mask)(window->floors[m].vectors[v] < splat(INF)), sums->vectors[v], splat(1));
    smallest = vec_min(smallest, sums->vectors[v]);
  }
  return min_lanes(smallest) >= MIN_SAFE;
}

/* The product with a slice of the window `index`, term by term. For a finite beta it leaves each term's probability,
 * relative to that of its column's minimum, in `tuples->slice`, and their `sums`. */
static void direct_product(Row *minima, Row *sums, const Row *in, const Tuples *tuples, int64_t index, int64_t m) {
  const Labels live = labels_unlike(in, INF);
  Row *terms = tuples->slice, least, total;
  fill_row(&least, INF), fill_row(&total, 0);
  EACH_LABEL(a, live) {
    load_padded(&terms[a], tuples->batch->windows + window_offset(tuples, index, a, m), tuples->labels);
    EACH_VECTOR(v) least.vectors[v] = vec_min(least.vectors[v], terms[a].vectors[v] += in->at[a]);
  }
  if (tuples->beta < INF)
    EACH_LABEL(a, live) EACH_VECTOR(v)
      total.vectors[v] += terms[a].vectors[v] = exp_or_zero((least.vectors[v] - terms[a].vectors[v]) * tuples->beta);
  *minima = least, *sums = total;
}

/* Carries one layer's message through the window `index`, from the layout by oldest label to that by newest. */
static void through_window(Row *out, const Row *in, Tuples *tuples, int32_t index) {
  const Window *window = index == NO_TRANSITION ? NULL : use_window(tuples, index);
  const real beta = tuples->beta, temperature = 1 / beta;
  for (int64_t m = 0; m < tuples->middles; m++) {
    const real floor = row_min(&in[m]);
    Row sums, weights;
    if (!(floor < INF)) {
      fill_row(&out[m], INF);
    } else if (index == NO_TRANSITION) {
      fill_row(&out[m], (real)row_soft_min(&in[m], beta));
    } else if (window && beta == INF) {
      prepared_minima(&out[m], &in[m], window, m, tuples->labels);
    } else if (window && prepared_sums(&sums, &weights, &in[m], floor, tuples, window, m)) {
      EACH_VECTOR(v)
        out[m].vectors[v] = (floor + window->floors[m].vectors[v]) - vec_log(sums.vectors[v]) * temperature;
    } else {
      direct_product(&out[m], &sums, &in[m], tuples, index, m);
      if (beta < INF) EACH_VECTOR(v) out[m].vectors[v] = vec_finish_soft_min(out[m].vectors[v], sums.vectors[v], beta);
    }
  }
}

/* The rows that a step saves: each layer's message by oldest label. For `wrong`, the first layer's less the second's
 * follows, by newest label and from before the two are merged. */
INLINE int64_t step_rows(const Tuples *tuples) { return (2 * layers_of(tuples->chains) - 1) * tuples->middles; }

INLINE int64_t step_work(const Tuples *tuples) { return tuples->middles * tuples->labels * EBM_WIDTH; }

/* Moves the paths whose newest label, at position `at`, disagrees with the data into layer 1. */
static void merge_layers(Row *agreed, Row *differed, Row *gaps, const Tuples *tuples, int64_t at) {
  for (int64_t m = 0; m < tuples->middles; m++) {
    const Row kept[2] = {agreed[m], differed[m]};
    for (int v = 0; v < VECTORS; v++) {
      gaps[m].vectors[v] = agreed[m].vectors[v] - differed[m].vectors[v];
      differed[m].vectors[v] = vec_soft_min(agreed[m].vectors[v], differed[m].vectors[v], tuples->beta);
    }
    fill_row(&agreed[m], INF);
    copy_agreeing(&agreed[m], &kept[0], tuples->chains, at);
    copy_agreeing(&differed[m], &kept[1], tuples->chains, at);
  }
}

/* Adds the unary energies and the transition table `link` to a message by newest label. */
static void add_first_order(Row *message, const Row *unary, Tuples *tuples, int32_t link) {
  if (link != NO_TRANSITION) use_transition(&tuples->transition, tuples->chains, link);
  for (int64_t m = 0; m < tuples->middles; m += tuples->labels)
    for (int64_t b = 0; b < tuples->labels; b++) {
      Row *row = &message[m + b];
      EACH_VECTOR(v) row->vectors[v] += unary->vectors[v];
      if (link != NO_TRANSITION) EACH_VECTOR(v) row->vectors[v] += tuples->transition.energy[b].vectors[v];
    }
}

static real rows_min(const Row *rows, int64_t count) {
  vec minimum = splat(INF);
  for (int64_t n = 0; n < count; n++) EACH_VECTOR(v) minimum = vec_min(minimum, rows[n].vectors[v]);
  return min_lanes(minimum);
}

/* The (soft) minimum over one sample. Step t saves its rows at `messages + t * stride`; a stride of 0 keeps the last.
 * Messages are shifted to a minimum of 0, and the shifts add up in double, so that a long chain loses no digits. */
static double tuples_forward(Tuples *tuples, int64_t sample, Row *messages, int64_t stride) {
  const Chains *chains = tuples->chains;
  const int64_t first = chains->starts[sample], length = length_of(chains, sample), middles = tuples->middles;
  const int layers = layers_of(chains);
  Row *out = tuples->by_newest, *here = messages, unary;
  for (int64_t row = 0; row < layers * middles; row++) fill_row(&out[row], row ? INF : 0);
  double sum = 0;
  for (int64_t t = 0; t < length + tuples->order - 1; t++) {
    if (should_stop(step_work(tuples))) return INF;
    const int32_t window = table_into(tuples->batch->window_at, chains, sample, t);
    for (int layer = 0; t && layer < layers; layer++)
      through_window(out + layer * middles, here + layer * middles, tuples, window);
    here = messages + t * stride;
    if (t < length) load_unary(&unary, chains, first + t);
    else fill_row(&unary, INF), unary.at[0] = 0;
    /* Subtract the minimum unary energy first: a large one would round the message away. */
    const real floor = row_min(&unary);
    if (!(floor < INF)) return INF;
    EACH_VECTOR(v) unary.vectors[v] -= floor;
    if (layers == 2 && t < length && may_differ(chains, first + t))
      merge_layers(out, out + middles, here + 2 * middles, tuples, first + t);
    for (int layer = 0; layer < layers; layer++)
      add_first_order(out + layer * middles, &unary, tuples, table_into(chains->link_at, chains, sample, t));
    real shift = rows_min(out + (layers - 1) * middles, middles);
    if (layers == 2 && !(shift < INF)) shift = rows_min(out, middles);
    if (!(shift < INF && shift > -INF)) return INF;
    for (int64_t row = 0; row < layers * middles; row++) EACH_VECTOR(v) out[row].vectors[v] -= shift;
    for (int layer = 0; layer < layers; layer++)
      lay_out_by_oldest(here + layer * middles, out + layer * middles, tuples, INF);
    sum += (double)floor + shift;
  }
  return sum + row_soft_min(&here[(layers - 1) * middles], tuples->beta);
}

/* The reverse of `merge_layers`: gives layer 0 the probability of the paths that first differ here. */
static void split_layers(Row *agreed, Row *differed, const Row *gaps, const Tuples *tuples, int64_t at) {
  for (int64_t m = 0; m < tuples->middles; m++) {
    const Row kept[2] = {agreed[m], differed[m]};
    for (int v = 0; v < VECTORS; v++) {
      const vec gap = gaps[m].vectors[v], odds = exp_or_zero(vec_min(gap, -gap) * tuples->beta);
      const vec larger = differed[m].vectors[v] / (1 + odds), smaller = larger * odds;
      agreed[m].vectors[v] = blend((mask)(gap < splat(0)), larger, smaller);
      differed[m].vectors[v] = blend((mask)(gap < splat(0)), smaller, larger);
    }
    copy_agreeing(&agreed[m], &kept[0], tuples->chains, at);
    copy_agreeing(&differed[m], &kept[1], tuples->chains, at);
  }
}

/* The reverse of `direct_product`, for the marginals `after` of the tuples (m, c). */
static void direct_pass_back(Row *mass, const Row *after, const Row *in, Tuples *tuples, int64_t index, int64_t m,
                             real weight) {
  const Window *window = tuples->prepared[index];
  const Labels live = labels_unlike(in, INF);
  Row minima, ratios;
  direct_product(&minima, &ratios, in, tuples, index, m);
  EACH_VECTOR(v) ratios.vectors[v] = after->vectors[v] / vec_max(ratios.vectors[v], splat(1));
  EACH_LABEL(a, live) {
    Row *joint = &tuples->slice[a];
    EACH_VECTOR(v) joint->vectors[v] *= ratios.vectors[v];
    mass->at[a] = row_sum(joint);
    if (!tuples->window_gradients) continue;
    if (window)
      EACH_VECTOR(v) window->marginals[m * tuples->labels + a].vectors[v] += weight * joint->vectors[v];
    else
      add_unpadded(tuples->window_gradients + window_offset(tuples, index, a, m), joint, weight * tuples->scale,
                   tuples->labels);
  }
}

/* The reverse of `through_window`: from the marginals `after` a step, by newest label, to those before it, by oldest.
 * It adds to the window's gradient. The sums are taken afresh, since the stored energies have too few digits. */
static void back_through_window(Row *mass, const Row *after, const Row *in, Tuples *tuples, int32_t index,
                                real weight) {
  Window *window = index == NO_TRANSITION ? NULL : use_window(tuples, index);
  const int64_t labels = tuples->labels;
  for (int64_t m = 0; m < tuples->middles; m++) {
    const real total = row_sum(&after[m]);
    Row ratios, weights;
    fill_row(&mass[m], 0);
    if (!(total > 0)) continue;
    if (index == NO_TRANSITION) {
      row_softmax(&mass[m], &in[m], total, tuples->beta);
    } else if (window && prepared_sums(&ratios, &weights, &in[m], row_min(&in[m]), tuples, window, m)) {
      EACH_VECTOR(v) ratios.vectors[v] = after[m].vectors[v] / ratios.vectors[v];
      sparse_sum_product(&mass[m], &ratios, window->transpose + m * labels);
      EACH_VECTOR(v) mass[m].vectors[v] *= weights.vectors[v], ratios.vectors[v] *= weight;
      if (!window->products) continue;
      const Labels live = labels_unlike(&weights, 0);
      Row *restrict products = window->products + m * labels;
      EACH_LABEL(a, live) EACH_VECTOR(v) products[a].vectors[v] += weights.at[a] * ratios.vectors[v];
    } else {
      direct_pass_back(&mass[m], &after[m], &in[m], tuples, index, m, weight);
    }
  }
  if (window && window->products && ++window->pending_steps == STEPS_IN_A_SUM) flush_window(tuples, index);
}

/* Normalises the marginals of all layers' tuples, since rounding would add up along a long chain, and adds them to the
 * gradients of the unary energies and the transition table at position t. */
static void add_first_order_marginals(Row *marginals, Tuples *tuples, int64_t sample, int64_t t, real weight) {
  const Chains *chains = tuples->chains;
  const int64_t labels = tuples->labels, rows = layers_of(chains) * tuples->middles;
  const int32_t link = table_into(chains->link_at, chains, sample, t);
  Row of_label;
  fill_row(&of_label, 0);
  for (int64_t row = 0; row < rows; row++) EACH_VECTOR(v) of_label.vectors[v] += marginals[row].vectors[v];
  const real inverse = 1 / row_sum(&of_label);
  add_unpadded(tuples->unary_gradient + (chains->starts[sample] + t) * labels, &of_label, weight * inverse, labels);
  for (int64_t row = 0; row < rows; row++) EACH_VECTOR(v) marginals[row].vectors[v] *= inverse;
  if (link == NO_TRANSITION || !tuples->transition.gradients) return;
  use_transition(&tuples->transition, chains, link);
  Row *gradient = pending_gradient(&tuples->transition, chains);
  for (int64_t row = 0; row < rows; row += labels)
    for (int64_t b = 0; b < labels; b++)
      EACH_VECTOR(v) gradient[b].vectors[v] += weight * marginals[row + b].vectors[v];
  if ((chains->starts[sample] + t) % STEPS_IN_A_SUM == 1) flush_gradient(&tuples->transition, chains);
}

/* Adds `weight` times the marginals of a sample whose soft minimum is finite. `messages` has all its steps' rows, and
 * `mass` is scratch for one message a layer. */
static void tuples_backward(Tuples *tuples, int64_t sample, double weight, const Row *messages, Row *mass) {
  const Chains *chains = tuples->chains;
  const int64_t first = chains->starts[sample], length = length_of(chains, sample), middles = tuples->middles;
  const int64_t stride = step_rows(tuples), last = length + tuples->order - 2;
  const int layers = layers_of(chains);
  Row *after = tuples->by_newest;
  memset(mass, 0, layers * middles * sizeof(Row));
  row_softmax(&mass[(layers - 1) * middles], &messages[last * stride + (layers - 1) * middles], 1, tuples->beta);
  for (int64_t t = last;; t--) {
    for (int layer = 0; layer < layers; layer++)
      lay_out_by_newest(after + layer * middles, mass + layer * middles, tuples, 0);
    if (t < length) add_first_order_marginals(after, tuples, sample, t, (real)weight);
    if (t == 0 || should_stop(2 * step_work(tuples))) return;
    if (layers == 2 && t < length && may_differ(chains, first + t))
      split_layers(after, after + middles, messages + t * stride + 2 * middles, tuples, first + t);
    const int32_t window = table_into(tuples->batch->window_at, chains, sample, t);
    for (int64_t row = 0; row < layers * middles; row += middles)
      back_through_window(mass + row, after + row, messages + (t - 1) * stride + row, tuples, window,
                          (real)(weight / tuples->scale));
  }
}

#endif
