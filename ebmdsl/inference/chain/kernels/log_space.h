/* Forward-backward on a chain in log space, which for beta = inf is the forward pass of Viterbi. Messages are energies,
 * stored as [positions, layers].
 *
 * The set `wrong` (all paths but those that match the given labels) has two layers: layer 0 holds the paths that agree
 * with the labels so far, and layer 1 those that have differed. The other sets have one layer. The answer is always in
 * the last.
 *
 * A `Row` has a number for each label, in SIMD vectors, and a `Transition` caches the transition table in use. In the
 * backward pass, `mass` holds the marginal probabilities at one position, a row for each layer. */
#ifndef EBM_CHAIN_LOG_SPACE_H
#define EBM_CHAIN_LOG_SPACE_H

#include "tables.h"
#include "../../../backends/semiring.h"

/* What the forward pass saves for each position and layer. */
typedef struct {
  Row arriving; /* the message through the transition into this position */
  Row leaving;  /* the same, with the position's unary term */
} Message;

/* Turn the minima that `min_sum_product` left in `out` into soft minima. */
static void soften(Row *out, const Row *in, const Row *table, int64_t labels, real beta) {
  for (int v = 0; v * LANES < labels; v++) {
    vec minimum = out->vectors[v], sum = splat(0);
    for (int64_t j = 0; j < labels; j++)
      if (in->at[j] < INF) sum += exp_or_zero((minimum - (in->at[j] + table[j].vectors[v])) * beta);
    out->vectors[v] = vec_finish_soft_min(minimum, sum, beta);
  }
}

/* Adds a position's unary energies to both layers, and moves the paths that differ here into layer 1. */
static void add_unary_two_layers(Message *pair, const Row *unary, const Chains *chains, int64_t at, real beta) {
  for (int layer = 0; layer < 2; layer++)
    EACH_VECTOR(v) pair[layer].leaving.vectors[v] = pair[layer].arriving.vectors[v] + unary->vectors[v];
  if (!may_differ(chains, at)) return;
  const Row kept[2] = {pair[0].leaving, pair[1].leaving};
  if (beta == INF)
    EACH_VECTOR(v) pair[1].leaving.vectors[v] = vec_min(pair[0].leaving.vectors[v], pair[1].leaving.vectors[v]);
  else
    for (int64_t k = 0; k < chains->labels; k++)
      pair[1].leaving.at[k] = soft_min(pair[0].leaving.at[k], pair[1].leaving.at[k], beta);
  fill_row(&pair[0].leaving, INF);
  for (int layer = 0; layer < 2; layer++) copy_agreeing(&pair[layer].leaving, &kept[layer], chains, at);
}

/* The (soft) minimum over one sample. Messages are shifted to a minimum of 0, and the shifts add up in double, so that
 * a long chain loses no digits. */
static double log_forward(const Chains *chains, int64_t sample, real beta, Transition *transition, Message *messages) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
  int layers = layers_of(chains);
  if (length == 0) return layers == 2 ? INF : 0;
  double sum = 0;
  for (int64_t t = 0; t < length; t++) {
    if (should_stop(EBM_WIDTH * EBM_WIDTH)) return INF;
    Message *here = messages + t * layers;
    int32_t index = t ? chains->link_at[first + t] : NO_TRANSITION;
    if (index != NO_TRANSITION) use_transition(transition, chains, index);
    for (int layer = 0; layer < layers; layer++) {
      Row *arriving = &here[layer].arriving;
      if (t == 0) {
        fill_row(arriving, layer ? INF : 0);
      } else if (index == NO_TRANSITION) {
        fill_row(arriving, (real)row_soft_min(&here[layer - layers].leaving, beta));
      } else {
        /* One table for all steps repays finding its range, unless the whole product is shorter than the test. */
        if (chains->link_count == 1 && chains->labels > 16)
          pruned_min_sum_product(arriving, &here[layer - layers].leaving, transition, chains->labels);
        else
          min_sum_product(arriving, &here[layer - layers].leaving, transition->energy, chains->labels);
        if (beta < INF) soften(arriving, &here[layer - layers].leaving, transition->energy, chains->labels, beta);
      }
    }
    /* Subtract the minimum unary energy first: a large one would round the message away. */
    Row *unary = &transition->scratch[0];
    load_unary(unary, chains, first + t);
    real floor = row_min(unary);
    if (!(floor < INF)) return INF;
    EACH_VECTOR(v) unary->vectors[v] -= floor;
    if (layers == 2)
      add_unary_two_layers(here, unary, chains, first + t, beta);
    else
      EACH_VECTOR(v) here->leaving.vectors[v] = here->arriving.vectors[v] + unary->vectors[v];
    real shift = row_min(&here[layers - 1].leaving);
    if (layers == 2 && !(shift < INF)) shift = row_min(&here->leaving);
    if (!(shift < INF)) return INF;
    for (int layer = 0; layer < layers; layer++) EACH_VECTOR(v) here[layer].leaving.vectors[v] -= shift;
    sum += (double)floor + shift;
  }
  return sum + row_soft_min(&messages[length * layers - 1].leaving, beta);
}

/* The reverse of `add_unary_two_layers`: gives layer 0 the probability of the paths that first differ here. */
static void split_two_layers(Row *mass, const Message *pair, const Chains *chains, int64_t at, real beta) {
  for (int64_t k = 0; k < chains->labels; k++)
    if (differs(chains, at, k) && mass[1].at[k] > 0) {
      double gap = beta * ((double)pair[0].arriving.at[k] - pair[1].arriving.at[k]);
      mass[0].at[k] = (real)(mass[1].at[k] / (1 + exp(gap)));
      mass[1].at[k] = (real)(mass[1].at[k] / (1 + exp(-gap)));
    }
}

/* Passes one layer's marginals back through a transition, and adds the pairwise marginals to its gradient. Each label's
 * predecessors are normalised afresh: with huge energies the stored soft minimum has too few digits for that. */
static void pass_back(Row *mass, const Row *before, const Chains *chains, real beta, real weight,
                      Transition *transition) {
  Row *minimum = &transition->scratch[0], *scale = &transition->scratch[1];
  Row *gradient = transition->gradients ? pending_gradient(transition, chains) : NULL;
  min_sum_product(minimum, before, transition->energy, chains->labels);
#define POTENTIAL(j, v) exp_or_zero((minimum->vectors[v] - (before->at[j] + transition->energy[j].vectors[v])) * beta)
  for (int v = 0; v * LANES < chains->labels; v++) {
    vec sum = splat(0);
    for (int64_t j = 0; j < chains->labels; j++) sum += POTENTIAL(j, v);
    scale->vectors[v] = blend((mask)(sum > splat(0)), mass->vectors[v] / sum, splat(0));
  }
  for (int64_t j = 0; j < chains->labels; j++) {
    vec sum = splat(0);
    for (int v = 0; v * LANES < chains->labels; v++) {
      vec joint = POTENTIAL(j, v) * scale->vectors[v];
      if (gradient) gradient[j].vectors[v] += weight * joint;
      sum += joint;
    }
    mass->at[j] = sum_lanes(sum);
  }
#undef POTENTIAL
}

/* Add `weight` times the marginals of a sample whose soft minimum is finite. */
static void log_backward(const Chains *chains, int64_t sample, real beta, real weight, Transition *transition,
                         const Message *messages, real *unary_gradient) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
  int layers = layers_of(chains);
  Row *mass = &transition->scratch[2];
  fill_row(mass, 0);
  row_softmax(&mass[layers - 1], &messages[length * layers - 1].leaving, 1, beta);
  for (int64_t t = length - 1;; t--) {
    const Message *here = messages + t * layers;
    real sum = row_sum(mass) + (layers == 2 ? row_sum(mass + 1) : 0);
    for (int layer = 0; layer < layers; layer++) {
      EACH_VECTOR(v) mass[layer].vectors[v] /= sum;
      add_unpadded(unary_gradient + (first + t) * chains->labels, &mass[layer], weight, chains->labels);
    }
    if (t == 0 || should_stop(EBM_WIDTH * EBM_WIDTH)) return;
    if (layers == 2) split_two_layers(mass, here, chains, first + t, beta);
    int32_t index = chains->link_at[first + t];
    if (index != NO_TRANSITION) use_transition(transition, chains, index);
    for (int layer = 0; layer < layers; layer++) {
      const Row *before = &here[layer - layers].leaving;
      if (index == NO_TRANSITION)
        row_softmax(&mass[layer], before, row_sum(&mass[layer]), beta);
      else
        pass_back(&mass[layer], before, chains, beta, weight, transition);
    }
  }
}

#endif
