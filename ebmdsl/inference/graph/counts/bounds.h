/* Sweeps over the variables that tighten bounds on a soft minimum: dual ascent from below, and mean field from above.
 * bounds.py explains both. */
#ifndef EBM_COUNT_BOUNDS_H
#define EBM_COUNT_BOUNDS_H

#include "diagrams.h"

/* Mirrors the Python class. */
typedef struct {
  double *shares, *weights, *entropies, *before, *after, *beliefs;
} Dual;

INLINE double least_of(double a, double b) { return a < b ? a : b; }

/* The soft minimum at a temperature, which may be 0. */
INLINE double combined(double a, double b, double temperature) {
  double least = least_of(a, b), gap = fabs(a - b);
  return gap < 40 * temperature ? least - temperature * log(1 + exp(-gap / temperature)) : least;
}

/* Visits the edges of layer l that can be taken. A `regret` is minus the log probability of the edge given its node,
 * or for a minimum its excess energy. */
#define EACH_REGRET(l, ...)                                                                 \
  EACH_NODE(node, l) {                                                                      \
    if (s->before[node] == INFINITY || s->after[node] == INFINITY) continue;                \
    const int32_t *targets = d->targets + first_edge(g, d, l, node);                        \
    EACH_LABEL(k, v) {                                                                      \
      const double regret = (shares[k] + s->after[targets[k]] - s->after[node]) / divisor; \
      if (regret < INFINITY) __VA_ARGS__;                                                   \
    }                                                                                       \
  }

/* Fills in the layer's marginals, as energies, and its entropy given the layers before it. */
static void find_marginals(const Layers *g, const Diagrams *d, const Dual *s, int64_t l, double temperature,
                           double *marginals) {
  const int64_t v = g->variables[l];
  const double *shares = s->shares + g->label_starts[l], divisor = temperature ? temperature * s->weights[l] : 1;
  double total = INFINITY, entropy = 0;
  EACH_LABEL(k, v) marginals[k] = INFINITY;
  EACH_REGRET(l, marginals[k] = combined(marginals[k], s->before[node] + regret, temperature > 0))
  EACH_LABEL(k, v) total = combined(total, marginals[k], temperature > 0);
  if (temperature) EACH_REGRET(l, entropy += exp(total - s->before[node] - regret) * regret)
  s->entropies[l] = entropy;
  EACH_LABEL(k, v) if (marginals[k] < INFINITY) marginals[k] = (marginals[k] - total) * divisor;
}

INLINE int has_more(const Layers *g, int64_t l, int is_backward) {
  return l != g->by_factor[g->slot_starts[g->factors[l] + !is_backward] - !is_backward];
}

/* Moves energy among a variable's shares until its factors agree on its marginals. */
static void match_marginals(const Layers *g, const Diagrams *d, const Dual *s, int64_t v, double temperature,
                            int is_backward, double *workspace) {
  const int64_t degree = g->starts[v + 1] - g->starts[v], first = g->label_starts[g->starts[v]];
  double *beliefs = s->beliefs + g->value_starts[v];
  int64_t onward = 0, inward = 0;
  if (degree) EACH_LABEL(k, v) beliefs[k] = 0;
  EACH_LAYER(l, v) {
    double *marginals = workspace + (g->label_starts[l] - first);
    find_marginals(g, d, s, l, temperature, marginals);
    EACH_LABEL(k, v) beliefs[k] += marginals[k];
    onward += has_more(g, l, is_backward), inward += has_more(g, l, !is_backward);
  }
  const double chains = fmax(fmax(onward, inward), 1);
  EACH_LAYER(l, v) {
    const double part = temperature                    ? s->weights[l]
                        : has_more(g, l, is_backward) ? 1 / chains
                                                       : (1 - onward / chains) / (degree - onward);
    double *shares = s->shares + g->label_starts[l], *marginals = workspace + (g->label_starts[l] - first);
    EACH_LABEL(k, v) shares[k] = beliefs[k] < INFINITY ? shares[k] + part * beliefs[k] - marginals[k] : INFINITY;
  }
}

int ebm_ascend(const Layers *g, const Diagrams *d, const Dual *s, double temperature, int64_t is_backward,
               int64_t matches) {
  int64_t widest = 1;
  for (int64_t v = 0; v < g->variable_count; v++)
    widest = fmax(widest, g->label_starts[g->starts[v + 1]] - g->label_starts[g->starts[v]]);
  double *workspace = malloc(widest * sizeof(double));
  if (!workspace) return EBM_NO_MEMORY;
  if (!is_backward) {
    for (int64_t node = 0; node <= d->sink; node++) s->before[node] = INFINITY;
    for (int64_t f = 0; f < g->factor_count; f++) s->before[d->node_starts[g->by_factor[g->slot_starts[f]]]] = 0;
  }
  for (int64_t step = 0; step < g->variable_count; step++) {
    const int64_t v = is_backward ? g->variable_count - 1 - step : step;
    if (should_stop(16 * (d->edge_starts[g->starts[v + 1]] - d->edge_starts[g->starts[v]]))) break;
    if (matches) match_marginals(g, d, s, v, temperature, is_backward, workspace);
    EACH_LAYER(l, v) {
      const double *shares = s->shares + g->label_starts[l], divisor = temperature ? temperature * s->weights[l] : 1;
      if (!is_backward) {
        double *before = s->before;
        EACH_REGRET(l, before[targets[k]] = combined(before[targets[k]], before[node] + regret, temperature > 0))
        continue;
      }
      EACH_NODE(node, l) {
        const int32_t *targets = d->targets + first_edge(g, d, l, node);
        double sum = INFINITY;
        EACH_LABEL(k, v) sum = combined(sum, shares[k] + s->after[targets[k]], temperature * s->weights[l]);
        s->after[node] = sum;
      }
    }
  }
  return free(workspace), EBM_OK;
}

/* Sets a variable's probabilities from its expected energies. They stay as they are if all of those are inf. */
static void update_probabilities(const Layers *g, const Diagrams *d, int64_t v, const double *unary, double beta,
                                 const double *reach, const double *after, double *expected, double *probabilities) {
  double least = INFINITY, sum = 0;
  EACH_LABEL(k, v) expected[k] = unary[k];
  EACH_LAYER(l, v) EACH_NODE(node, l) {
    const int32_t *targets = d->targets + first_edge(g, d, l, node);
    if (reach[node] > 0) EACH_LABEL(k, v) expected[k] += reach[node] * after[targets[k]];
  }
  EACH_LABEL(k, v) least = least_of(least, expected[k]);
  if (least == INFINITY) return;
  EACH_LABEL(k, v) sum += probabilities[k] = exp(beta * (least - expected[k]));
  EACH_LABEL(k, v) probabilities[k] /= sum;
}

int ebm_mean_field_of_counts(const Layers *g, const Diagrams *d, const double *energies, double beta,
                             double *probabilities, double *after) {
  double *reach = calloc(d->sink + 1 + g->value_starts[g->variable_count], sizeof(double));
  if (!reach) return EBM_NO_MEMORY;
  for (int64_t f = 0; f < g->factor_count; f++) reach[d->node_starts[g->by_factor[g->slot_starts[f]]]] = 1;
  for (int64_t v = 0; beta && v < g->variable_count; v++) {
    if (should_stop(4 * (d->edge_starts[g->starts[v + 1]] - d->edge_starts[g->starts[v]]))) break;
    double *own = probabilities + g->value_starts[v];
    update_probabilities(g, d, v, energies + g->value_starts[v], beta, reach, after, reach + d->sink + 1, own);
    EACH_LAYER(l, v) EACH_NODE(node, l) {
      const int32_t *targets = d->targets + first_edge(g, d, l, node);
      /* An underflow would hide a forbidden total. */
      if (reach[node] > 0) EACH_LABEL(k, v) if (own[k] > 0) reach[targets[k]] += fmax(reach[node] * own[k], DBL_MIN);
    }
  }
  for (int64_t v = g->variable_count; v--;) {
    const double *own = probabilities + g->value_starts[v];
    EACH_LAYER(l, v) EACH_NODE(node, l) {
      const int32_t *targets = d->targets + first_edge(g, d, l, node);
      double mean = 0;
      EACH_LABEL(k, v) if (own[k] > 0) mean += own[k] * after[targets[k]];
      after[node] = mean;
    }
  }
  return free(reach), EBM_OK;
}

#endif
