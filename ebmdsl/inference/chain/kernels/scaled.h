/* Forward-backward on rescaled probabilities: a step is one matrix product, with no exp inside it.
 *
 * Underflow loses at most the smallest normal number from an entry. That cannot show in the result while
 * every normaliser, and every entry that arrives through a link, is above SAFE or truly impossible.
 * `scaled_forward` refuses any other sample, and the caller redoes it on energies. */
#ifndef EBM_CHAIN_SCALED_H
#define EBM_CHAIN_SCALED_H

#include "energy.h"

#if EBM_DOUBLE
#define SAFE 1e-140
#else
#define SAFE 1e-14f
#endif

static void make_factors(Link *link, int64_t labels, real beta) {
  link->least = INF;
  for (int64_t j = 0; j < labels; j++) {
    real least = least_of_row(&link->energy[j]);
    if (least < link->least) link->least = least;
  }
  for (int64_t j = 0; j < labels; j++)
    EACH_VECTOR(v) link->factors[j].vectors[v] = exp_or_zero((link->least - link->energy[j].vectors[v]) * beta);
  link->has_factors = 1;
}

INLINE void use_factors(Link *link, const Chains *chains, int64_t index, real beta) {
  use_link(link, chains, index);
  if (!link->has_factors) make_factors(link, chains->labels, beta);
}

/* Whether no possible path reaches the small entries that arrive through the link into a position. `earlier` is
 * what arrived at the position before. Entries are `stride` apart. */
static int small_entries_are_impossible(const Chains *chains, int64_t at, const real *earlier, const real *arriving,
                                        int stride, Link *link) {
  Row *before = &link->scratch[0], *unary = &link->scratch[1];
  const real *table = link_table(chains, chains->link_at[at]);
  load_unary(before, chains, at - 1);
  load_unary(unary, chains, at);
  for (int64_t k = 0; k < chains->labels; k++)
    if (arriving[k * stride] < SAFE && unary->at[k] < INF)
      for (int64_t j = 0; j < chains->labels; j++)
        if (table[j * chains->labels + k] < INF && before->at[j] < INF && earlier[j * stride] > 0) return 0;
  return 1;
}

/* Sets the free energy and returns 1, or returns 0 where underflow may have cost a digit. */
static int scaled_forward(const Chains *chains, int64_t sample, real beta, Link *link, Message *messages,
                          double *free_energy) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
  double shifts = 0, log_scale = 0, scale = 1;
  /* A pass of its own: these steps do not wait for each other, so the processor overlaps them. */
  for (int64_t t = 0; t < length; t++) {
    if (should_stop(8 * EBM_WIDTH)) return 0;
    Row *row = &messages[t].leaving;
    load_unary(row, chains, first + t);
    real least = least_of_row(row);
    EACH_VECTOR(v) row->vectors[v] = exp_or_zero((least - row->vectors[v]) * beta);
    shifts += least;
  }
  vec smallest = splat(1);
  real inverse = 1; /* of the last normaliser: applied after the product, which need not wait for it */
  for (int64_t t = 0; t < length; t++) {
    if (should_stop(EBM_WIDTH * EBM_WIDTH)) return 0;
    Message *here = messages + t;
    int32_t index = t ? chains->link_at[first + t] : NO_LINK;
    if (index == NO_LINK) {
      fill_row(&here->arriving, 1);
    } else {
      use_factors(link, chains, index, beta);
      shifts += link->least;
      sum_product(&here->arriving, &here[-1].leaving, link->factors, chains->labels);
      EACH_VECTOR(v) {
        vec arriving = here->arriving.vectors[v] *= inverse;
        smallest = lesser(smallest, pick(labels_below(v, chains->labels), arriving, splat(1)));
        here->leaving.vectors[v] *= arriving;
      }
    }
    if (t) EACH_VECTOR(v) here[-1].leaving.vectors[v] *= inverse;
    real sum = sum_of_row(&here->leaving);
    if (!(sum >= SAFE)) return 0;
    inverse = 1 / sum;
    scale *= sum;
    if (scale < 1e-150 || scale > 1e150) log_scale += log(scale), scale = 1;
  }
  if (length) EACH_VECTOR(v) messages[length - 1].leaving.vectors[v] *= inverse;
  *free_energy = shifts - (log_scale + log(scale)) / beta;
  if (least_lane(smallest) < SAFE)
    for (int64_t t = 1; t < length; t++) {
      if (should_stop(EBM_WIDTH * EBM_WIDTH)) return 0;
      if (chains->link_at[first + t] != NO_LINK &&
          !small_entries_are_impossible(chains, first + t, messages[t - 1].arriving.at, messages[t].arriving.at, 1,
                                        link))
        return 0;
    }
  return 1;
}

/* gradient[j][k] += weight factors[j][k] (the sum over i of last[-i].leaving[j] ratios[i][k]). */
static void add_pair_marginals(Link *link, const Chains *chains, const Message *last, const Row *ratios,
                               int steps, real weight) {
  Row *gradient = link_gradient(link, chains);
  for (int first = 0; first < VECTORS; first += STRIP)
    for (int64_t j = 0; j < chains->labels; j += WAYS) { /* may read padding: WAYS divides EBM_WIDTH */
      vec sums[WAYS][STRIP];
      UNROLL for (int w = 0; w < WAYS; w++) UNROLL for (int v = 0; v < STRIP; v++) sums[w][v] = splat(0);
      for (int i = 0; i < steps; i++)
        UNROLL for (int w = 0; w < WAYS; w++) UNROLL for (int v = 0; v < STRIP; v++)
          sums[w][v] += last[-i].leaving.at[j + w] * ratios[i].vectors[first + v];
      UNROLL for (int w = 0; w < WAYS; w++)
        if (j + w < chains->labels)
          UNROLL for (int v = 0; v < STRIP; v++)
            gradient[j + w].vectors[first + v] += weight * (sums[w][v] * link->factors[j + w].vectors[first + v]);
    }
}

/* Add `weight` times the marginals. They pass back as probabilities, which cannot overflow. */
static void scaled_backward(const Chains *chains, int64_t sample, real beta, real weight, Link *link,
                            const Message *messages, real *unary_gradient) {
  int64_t first = chains->starts[sample], labels = chains->labels, t = chains->starts[sample + 1] - first - 1;
  Row *marginal = &link->scratch[0], *ratios = &link->scratch[1];
  *marginal = messages[t].leaving;
  add_unpadded(unary_gradient + (first + t) * labels, marginal, weight, labels);
  while (t > 0) {
    int32_t index = chains->link_at[first + t];
    if (index == NO_LINK) {
      *marginal = messages[--t].leaving;
      add_unpadded(unary_gradient + (first + t) * labels, marginal, weight, labels);
      continue;
    }
    use_factors(link, chains, index, beta);
    const Row *transpose = transposed(link, link->factors, labels);
    int steps = 0;
    for (; steps < SCRATCH_ROWS - 1 && t > 0 && chains->link_at[first + t] == index; steps++) {
      EACH_VECTOR(v) {
        vec arriving = messages[t].arriving.vectors[v];
        ratios[steps].vectors[v] = marginal->vectors[v] * pick((mask)(arriving >= splat(SAFE)), 1 / arriving, splat(0));
      }
      sum_product(marginal, &ratios[steps], transpose, labels);
      t--;
      EACH_VECTOR(v) marginal->vectors[v] *= messages[t].leaving.vectors[v];
      add_unpadded(unary_gradient + (first + t) * labels, marginal, weight, labels);
    }
    if (should_stop((int64_t)steps * EBM_WIDTH * EBM_WIDTH)) return;
    if (link->gradients) add_pair_marginals(link, chains, messages + t + steps - 1, ratios, steps, weight);
    real drift = sum_of_row(marginal); /* rounding would add up along a long chain */
    EACH_VECTOR(v) marginal->vectors[v] /= drift;
  }
}

#endif
