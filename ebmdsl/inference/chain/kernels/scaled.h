/* Scaled forward-backward (Rabiner 1989) on one chain, vectorised over the labels. Messages are normalised
 * probabilities, a `Message` for each position, so a step is one matrix product with no exp inside it.
 *
 * Underflow loses at most the smallest normal number from an entry. That cannot show in the result while every
 * normaliser, and every entry of an arriving message, is above MIN_SAFE or truly impossible. `scaled_forward` refuses
 * any other sample, and the caller redoes it in log space.
 *
 * A potential is exp(-beta energy), after a shift that makes the largest 1. At each position, `arriving` is the message
 * through the transition into it, and `leaving` is that times the unary potentials. A `Row` has a number for each
 * label, in SIMD vectors, and a `Transition` caches the transition table in use. */
#ifndef EBM_CHAIN_SCALED_H
#define EBM_CHAIN_SCALED_H

#include "log_space.h"

static void make_potentials(Transition *transition, int64_t labels, real beta) {
  transition->minimum = INF;
  for (int64_t j = 0; j < labels; j++) {
    real minimum = row_min(&transition->energy[j]);
    if (minimum < transition->minimum) transition->minimum = minimum;
  }
  for (int64_t j = 0; j < labels; j++)
    EACH_VECTOR(v) transition->potentials[j].vectors[v] =
        exp_or_zero((transition->minimum - transition->energy[j].vectors[v]) * beta);
  transition->has_potentials = 1;
}

INLINE void use_potentials(Transition *transition, const Chains *chains, int64_t index, real beta) {
  use_transition(transition, chains, index);
  if (!transition->has_potentials) make_potentials(transition, chains->labels, beta);
}

/* Whether every entry below MIN_SAFE in the message `arriving` at position `at` is truly impossible, and so has not
 * underflowed. `earlier` is the message that arrived at the position before. Entries are `stride` apart. */
static int small_entries_are_impossible(const Chains *chains, int64_t at, const real *earlier, const real *arriving,
                                        int stride, Transition *transition) {
  Row *before = &transition->scratch[0], *unary = &transition->scratch[1];
  const real *table = transition_table(chains, chains->link_at[at]);
  load_unary(before, chains, at - 1);
  load_unary(unary, chains, at);
  for (int64_t k = 0; k < chains->labels; k++)
    if (arriving[k * stride] < MIN_SAFE && unary->at[k] < INF)
      for (int64_t j = 0; j < chains->labels; j++)
        if (table[j * chains->labels + k] < INF && before->at[j] < INF && earlier[j * stride] > 0) return 0;
  return 1;
}

/* Sets the free energy and returns 1, or returns 0 where underflow may have cost a digit. */
static int scaled_forward(const Chains *chains, int64_t sample, real beta, Transition *transition, Message *messages,
                          double *free_energy) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
  /* The minima taken out of the energies; and the product of the normalisers, which is scale exp(log_scale). */
  double shifts = 0, log_scale = 0, scale = 1;
  /* The unary potentials have a separate loop: its steps are independent, so the processor overlaps them. */
  for (int64_t t = 0; t < length; t++) {
    if (should_stop(8 * EBM_WIDTH)) return 0;
    Row *row = &messages[t].leaving;
    load_unary(row, chains, first + t);
    real minimum = row_min(row);
    EACH_VECTOR(v) row->vectors[v] = exp_or_zero((minimum - row->vectors[v]) * beta);
    shifts += minimum;
  }
  vec smallest = splat(1);
  real inverse = 1; /* of the last normaliser: applied after the product, which need not wait for it */
  for (int64_t t = 0; t < length; t++) {
    if (should_stop(EBM_WIDTH * EBM_WIDTH)) return 0;
    Message *here = messages + t;
    int32_t index = t ? chains->link_at[first + t] : NO_TRANSITION;
    if (index == NO_TRANSITION) {
      fill_row(&here->arriving, 1);
    } else {
      use_potentials(transition, chains, index, beta);
      shifts += transition->minimum;
      sum_product(&here->arriving, &here[-1].leaving, transition->potentials, chains->labels);
      EACH_VECTOR(v) {
        vec arriving = here->arriving.vectors[v] *= inverse;
        smallest = vec_min(smallest, blend(labels_below(v, chains->labels), arriving, splat(1)));
        here->leaving.vectors[v] *= arriving;
      }
    }
    if (t) EACH_VECTOR(v) here[-1].leaving.vectors[v] *= inverse;
    real sum = row_sum(&here->leaving);
    if (!(sum >= MIN_SAFE)) return 0;
    inverse = 1 / sum;
    scale *= sum;
    if (scale < 1e-150 || scale > 1e150) log_scale += log(scale), scale = 1;
  }
  if (length) EACH_VECTOR(v) messages[length - 1].leaving.vectors[v] *= inverse;
  *free_energy = shifts - (log_scale + log(scale)) / beta;
  if (min_lanes(smallest) < MIN_SAFE)
    for (int64_t t = 1; t < length; t++) {
      if (should_stop(EBM_WIDTH * EBM_WIDTH)) return 0;
      if (chains->link_at[first + t] != NO_TRANSITION &&
          !small_entries_are_impossible(chains, first + t, messages[t - 1].arriving.at, messages[t].arriving.at, 1,
                                        transition))
        return 0;
    }
  return 1;
}

/* gradient[j][k] += weight potentials[j][k] (the sum over i of last[-i].leaving[j] ratios[i][k]). */
static void add_pair_marginals(Transition *transition, const Chains *chains, const Message *last, const Row *ratios,
                               int steps, real weight) {
  Row *gradient = pending_gradient(transition, chains);
  for (int first = 0; first < VECTORS; first += STRIP)
    /* may read padding, since ACCUMULATORS divides EBM_WIDTH */
    for (int64_t j = 0; j < chains->labels; j += ACCUMULATORS) {
      vec sums[ACCUMULATORS][STRIP];
      UNROLL for (int w = 0; w < ACCUMULATORS; w++) UNROLL for (int v = 0; v < STRIP; v++) sums[w][v] = splat(0);
      for (int i = 0; i < steps; i++)
        UNROLL for (int w = 0; w < ACCUMULATORS; w++) UNROLL for (int v = 0; v < STRIP; v++)
          sums[w][v] += last[-i].leaving.at[j + w] * ratios[i].vectors[first + v];
      UNROLL for (int w = 0; w < ACCUMULATORS; w++)
        if (j + w < chains->labels)
          UNROLL for (int v = 0; v < STRIP; v++)
            gradient[j + w].vectors[first + v] +=
                weight * (sums[w][v] * transition->potentials[j + w].vectors[first + v]);
    }
}

/* Adds `weight` times the marginals to the gradients. The recursion runs on the marginals themselves, which cannot
 * overflow as backward messages can. */
static void scaled_backward(const Chains *chains, int64_t sample, real beta, real weight, Transition *transition,
                            const Message *messages, real *unary_gradient) {
  int64_t first = chains->starts[sample], labels = chains->labels, t = chains->starts[sample + 1] - first - 1;
  Row *marginal = &transition->scratch[0], *ratios = &transition->scratch[1];
  *marginal = messages[t].leaving;
  add_unpadded(unary_gradient + (first + t) * labels, marginal, weight, labels);
  while (t > 0) {
    int32_t index = chains->link_at[first + t];
    if (index == NO_TRANSITION) {
      *marginal = messages[--t].leaving;
      add_unpadded(unary_gradient + (first + t) * labels, marginal, weight, labels);
      continue;
    }
    use_potentials(transition, chains, index, beta);
    const Row *transpose = transposed(transition, transition->potentials, labels);
    int steps = 0;
    for (; steps < SCRATCH_ROWS - 1 && t > 0 && chains->link_at[first + t] == index; steps++) {
      EACH_VECTOR(v) {
        vec arriving = messages[t].arriving.vectors[v];
        ratios[steps].vectors[v] =
            marginal->vectors[v] * blend((mask)(arriving >= splat(MIN_SAFE)), 1 / arriving, splat(0));
      }
      sum_product(marginal, &ratios[steps], transpose, labels);
      t--;
      EACH_VECTOR(v) marginal->vectors[v] *= messages[t].leaving.vectors[v];
      add_unpadded(unary_gradient + (first + t) * labels, marginal, weight, labels);
    }
    if (should_stop((int64_t)steps * EBM_WIDTH * EBM_WIDTH)) return;
    if (transition->gradients) add_pair_marginals(transition, chains, messages + t + steps - 1, ratios, steps, weight);
    real drift = row_sum(marginal); /* rounding would add up along a long chain */
    EACH_VECTOR(v) marginal->vectors[v] /= drift;
  }
}

#endif
