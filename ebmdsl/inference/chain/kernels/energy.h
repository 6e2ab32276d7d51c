/* The chain recursion on energies, over the semiring that beta picks: min-sum for inf, else log-sum-exp.
 *
 * `wrong` runs on pairs: layer 0 holds the paths that agree with the labels so far, and layer 1 those that
 * have differed. The other sets have one layer. The answer is always in the last one. */
#ifndef EBM_CHAIN_ENERGY_H
#define EBM_CHAIN_ENERGY_H

#include "tables.h"
#include "../../../backends/semiring.h"

/* What the forward pass keeps for each position and layer. */
typedef struct {
  Row arriving; /* through the link */
  Row leaving;  /* with the position's own energy */
} Message;

INLINE int layers_of(const Chains *chains) { return chains->over == OVER_WRONG ? 2 : 1; }

INLINE int differs(const Chains *chains, int64_t at, int64_t label) {
  return chains->over == OVER_WRONG && chains->given[at] >= 0 && chains->given[at] != label;
}

/* Turn the minima that `min_sum_product` left in `out` into soft minima. */
static void soften(Row *out, const Row *in, const Row *table, int64_t labels, real beta) {
  for (int v = 0; v * LANES < labels; v++) {
    vec least = out->vectors[v], sum = splat(0);
    for (int64_t j = 0; j < labels; j++)
      if (in->at[j] < INF) sum += exp_or_zero((least - (in->at[j] + table[j].vectors[v])) * beta);
    for (int lane = 0; lane < LANES; lane++)
      if (sum[lane] > 1) out->at[v * LANES + lane] -= (real)log(sum[lane]) / beta;
  }
}

/* Add a position's energies to both layers, moving the paths that differ here into layer 1. */
static void leave_in_pairs(Message *pair, const Row *unary, const Chains *chains, int64_t at, real beta) {
  int32_t given = chains->given[at];
  for (int layer = 0; layer < 2; layer++)
    EACH_VECTOR(v) pair[layer].leaving.vectors[v] = pair[layer].arriving.vectors[v] + unary->vectors[v];
  if (given < 0) return;
  real agreed = pair[0].leaving.at[given], differed = pair[1].leaving.at[given];
  if (beta == INF)
    EACH_VECTOR(v) pair[1].leaving.vectors[v] = lesser(pair[0].leaving.vectors[v], pair[1].leaving.vectors[v]);
  else
    for (int64_t k = 0; k < chains->labels; k++)
      pair[1].leaving.at[k] = soft_pair(pair[0].leaving.at[k], pair[1].leaving.at[k], beta);
  fill_row(&pair[0].leaving, INF);
  pair[0].leaving.at[given] = agreed;
  pair[1].leaving.at[given] = differed;
}

/* The (soft) minimum over one sample. Messages are shifted to a least entry of 0, and the shifts add up
 * in double, so that a long chain loses no digits. */
static double energy_forward(const Chains *chains, int64_t sample, real beta, Link *link, Message *messages) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
  int layers = layers_of(chains);
  if (length == 0) return layers == 2 ? INF : 0;
  double total = 0;
  for (int64_t t = 0; t < length; t++) {
    if (should_stop(EBM_WIDTH * EBM_WIDTH)) return INF;
    Message *here = messages + t * layers;
    int32_t index = t ? chains->link_at[first + t] : NO_LINK;
    if (index != NO_LINK) use_link(link, chains, index);
    for (int layer = 0; layer < layers; layer++) {
      Row *arriving = &here[layer].arriving;
      if (t == 0) {
        fill_row(arriving, layer ? INF : 0);
      } else if (index == NO_LINK) {
        fill_row(arriving, (real)soft_least_of_row(&here[layer - layers].leaving, beta));
      } else {
        if (chains->link_count == 1) /* every step then repays finding the table's range */
          min_sum_of_contenders(arriving, &here[layer - layers].leaving, link, chains->labels);
        else
          min_sum_product(arriving, &here[layer - layers].leaving, link->energy, chains->labels);
        if (beta < INF) soften(arriving, &here[layer - layers].leaving, link->energy, chains->labels, beta);
      }
    }
    /* The row's own least energy goes first: a large one would round away what arrives. */
    Row *unary = &link->scratch[0];
    load_unary(unary, chains, first + t);
    real floor = least_of_row(unary);
    if (!(floor < INF)) return INF;
    EACH_VECTOR(v) unary->vectors[v] -= floor;
    if (layers == 2)
      leave_in_pairs(here, unary, chains, first + t, beta);
    else
      EACH_VECTOR(v) here->leaving.vectors[v] = here->arriving.vectors[v] + unary->vectors[v];
    real shift = least_of_row(&here[layers - 1].leaving);
    if (layers == 2 && !(shift < INF)) shift = least_of_row(&here->leaving);
    if (!(shift < INF)) return INF;
    for (int layer = 0; layer < layers; layer++) EACH_VECTOR(v) here[layer].leaving.vectors[v] -= shift;
    total += (double)floor + shift;
  }
  return total + soft_least_of_row(&messages[length * layers - 1].leaving, beta);
}

/* The reverse of `leave_in_pairs`: give layer 0 its share of the paths that first differ here. */
static void return_to_agreeing(Row *mass, const Message *pair, const Chains *chains, int64_t at, real beta) {
  for (int64_t k = 0; k < chains->labels; k++)
    if (differs(chains, at, k) && mass[1].at[k] > 0) {
      double gap = beta * ((double)pair[0].arriving.at[k] - pair[1].arriving.at[k]);
      mass[0].at[k] = (real)(mass[1].at[k] / (1 + exp(gap)));
      mass[1].at[k] = (real)(mass[1].at[k] / (1 + exp(-gap)));
    }
}

/* Pass one layer's probability back through a link. Each label's predecessors are normalised afresh:
 * with huge energies the stored soft minimum has lost the digits that would do it. */
static void pass_back(Row *mass, const Row *before, const Chains *chains, real beta, real weight, Link *link) {
  Row *least = &link->scratch[0], *scale = &link->scratch[1];
  Row *gradient = link->gradients ? link_gradient(link, chains) : NULL;
  min_sum_product(least, before, link->energy, chains->labels);
#define ODDS(j, v) exp_or_zero((least->vectors[v] - (before->at[j] + link->energy[j].vectors[v])) * beta)
  for (int v = 0; v < VECTORS; v++) {
    vec sum = splat(0);
    for (int64_t j = 0; j < chains->labels; j++) sum += ODDS(j, v);
    scale->vectors[v] = pick((mask)(sum > splat(0)), mass->vectors[v] / sum, splat(0));
  }
  for (int64_t j = 0; j < chains->labels; j++) {
    vec sum = splat(0);
    for (int v = 0; v < VECTORS; v++) {
      vec joint = ODDS(j, v) * scale->vectors[v];
      if (gradient) gradient[j].vectors[v] += weight * joint;
      sum += joint;
    }
    mass->at[j] = sum_lanes(sum);
  }
#undef ODDS
}

/* Add `weight` times the marginals of a sample whose soft minimum is finite. */
static void energy_backward(const Chains *chains, int64_t sample, real beta, real weight, Link *link,
                            const Message *messages, real *unary_gradient) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
  int layers = layers_of(chains);
  Row *mass = &link->scratch[2];
  fill_row(mass, 0);
  distribute(&mass[layers - 1], &messages[length * layers - 1].leaving, 1, beta);
  for (int64_t t = length - 1;; t--) {
    const Message *here = messages + t * layers;
    real total = sum_of_row(mass) + (layers == 2 ? sum_of_row(mass + 1) : 0);
    for (int layer = 0; layer < layers; layer++) {
      EACH_VECTOR(v) mass[layer].vectors[v] /= total;
      add_unpadded(unary_gradient + (first + t) * chains->labels, &mass[layer], weight, chains->labels);
    }
    if (t == 0 || should_stop(EBM_WIDTH * EBM_WIDTH)) return;
    if (layers == 2) return_to_agreeing(mass, here, chains, first + t, beta);
    int32_t index = chains->link_at[first + t];
    if (index != NO_LINK) use_link(link, chains, index);
    for (int layer = 0; layer < layers; layer++) {
      const Row *before = &here[layer - layers].leaving;
      if (index == NO_LINK)
        distribute(&mass[layer], before, sum_of_row(&mass[layer]), beta);
      else
        pass_back(&mass[layer], before, chains, beta, weight, link);
    }
  }
}

#endif
