/* Loopy belief propagation, as min-sum, sum-product or tree-reweighted sum-product (Wainwright, Jaakkola and Willsky
 * 2005), and naive mean field.
 *
 * `messages` has a row of energies for each slot: from the factor to that variable. `beliefs` has a row for each
 * variable: its unary energies plus its messages. A cavity is a belief less one factor's message, and so the variable's
 * message to that factor.
 *
 * A slot is one entry of a factor's scope. A `visit_to_` function handles one range of variables, and `sweep_in_waves`
 * runs it over a sample, perhaps on several threads. `smooth.band` is not 0 if the quicker loops of sweep_smooth.h
 * apply. `floors` has each sample's sum of the minima that were subtracted from its unary energies. */
#ifndef EBM_SWEEP_LOOPY_H
#define EBM_SWEEP_LOOPY_H

#include "sweep_smooth.h"

static void start_beliefs(Sweeper *s) {
  if (!s->beliefs) s->beliefs = memcpy(ALLOC(&s->arena, Row, s->variables), s->unary, s->variables * sizeof(Row));
}

/* Sets the factors' appearance probabilities: the factors that join a variable to earlier ones share a probability of
 * 1. */
static void reweight(Sweeper *s, int64_t sample) {
  EACH_FACTOR(factor) s->appearances[factor - s->factors] = 1;
  EACH_VARIABLE(v) {
    int32_t inward = 0;
    EACH_EDGE(edge, v) inward += edge->has_earlier;
    EACH_EDGE(edge, v)
      if (edge->has_earlier) s->appearances[edge->factor] = fmin(s->appearances[edge->factor], (real)1 / inward);
  }
}

/* A factor's appearance probability. It scales the beliefs that the factor receives, and divides its beta. */
INLINE real appearance_of(const Sweeper *s, const Factor *factor) {
  return s->appearances ? s->appearances[factor - s->factors] : 1;
}

/* Stores a damped message. Returns the larger of `change` and the change before damping, which is absolute for entries
 * below `unit` and relative for large ones. */
INLINE vec replace_message(Row *message, const Row *new, const Row *belief, real damping, real unit, vec change) {
  EACH_VECTOR(v) {
    vec old = message->vectors[v], fresh = new->vectors[v];
    fresh = blend((mask)(fresh < splat(INF)), vec_min(fresh, splat(LARGEST_MESSAGE)), fresh);
    vec low = vec_min(old, fresh), moved = (vec_max(old, fresh) - low) / (unit + low);
    change = vec_max(blend((mask)(belief->vectors[v] < splat(INF)), moved, splat(0)), change);
    vec ceiling = blend((mask)(fresh < splat(INF)), splat(LARGEST_MESSAGE), fresh);
    message->vectors[v] = damping ? vec_min(fresh + damping * (old - fresh), ceiling) : fresh;
  }
  return change;
}

INLINE void fill_cavities(Sweeper *s, const Factor *factor) {
  for (int p = 0; p < s->tables[factor->table].arity; p++)
    make_cavity(&s->scratch.cavities[p], &s->beliefs[scope_of(s, factor)[p]], appearance_of(s, factor),
                &s->messages[factor->first_slot + p]);
}

static NOINLINE real message_from_cavities(Sweeper *s, const Factor *factor, int position, real beta, Row *out) {
  const Row *cavities = s->scratch.cavities;
  if (s->appearances) beta /= appearance_of(s, factor);
  if (s->tables[factor->table].arity > 2) return higher_order_message(s, factor, position, cavities, beta, out);
  if (beta == INF) return pair_message(s, factor, position, &cavities[1 - position], INF, out);
  return pair_message(s, factor, position, &cavities[1 - position], beta, out);
}

/* The factor's message to the edge's variable, or in the parallel schedule all its messages. */
INLINE vec update_messages(Sweeper *s, const Edge *edge, Propagation options, vec change) {
  const Factor *factor = &s->factors[edge->factor];
  Row new, *messages = s->messages + factor->first_slot;
  int first = options.is_parallel ? 0 : edge->position, other = 1 - edge->position;
  if (options.is_parallel || edge->other < 0) fill_cavities(s, factor);
  else make_cavity(&s->scratch.cavities[other], &s->beliefs[edge->other], appearance_of(s, factor), messages + other);
  for (int p = first, end = options.is_parallel ? s->tables[factor->table].arity : first + 1; p < end; p++) {
    message_from_cavities(s, factor, p, options.beta, &new);
    change =
        replace_message(messages + p, &new, &s->beliefs[scope_of(s, factor)[p]], options.damping, options.unit, change);
  }
  return change;
}

/* The sequential schedule sweeps backward and then forward. Each variable updates its messages from the factors that
 * have a variable visited before it. In the parallel schedule every message comes from the old ones: a factor sends all
 * its messages when its first variable is visited, after which nothing needs that variable's old belief. */
static Totals visit_to_propagate(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  const Propagation options = *(const Propagation *)settings;
  vec change = splat(0);
  EACH_VISITED(v) {
    Row belief;
    EACH_EDGE(edge, v)
      if (options.is_parallel ? !edge->has_earlier : follows_another(edge, step))
        change = update_messages(s, edge, options, change);
    copy_row(&belief, &s->unary[v]);
    EACH_EDGE(edge, v) add_row(&belief, &s->messages[s->factors[edge->factor].first_slot + edge->position]);
    copy_row(&s->beliefs[v], &belief);
  }
  return (Totals){.maximum = -min_lanes(-change)};
}

/* One iteration. Returns the largest change of a message. */
static double propagate(Sweeper *s, int64_t sample, Propagation options) {
  int is_smooth = s->smooth.band && options.beta == INF;
  Visit *visit = is_smooth ? visit_to_propagate_smooth : visit_to_propagate;
  double change = options.is_parallel ? 0 : sweep_in_waves(s, sample, visit, &options, BACKWARD, is_smooth).maximum;
  return fmax(change, sweep_in_waves(s, sample, visit, &options, FORWARD, is_smooth).maximum);
}

/* The Bethe free energy, in the form whose error is of second order in that of the messages. */
static double bethe_free_energy(Sweeper *s, int64_t sample, real beta) {
  double sum = s->floors[sample];
  Row row;
  EACH_VARIABLE(v) {
    double free_energy = row_soft_min(&s->beliefs[v], beta);
    if (!(free_energy < INF)) return INF;
    sum += free_energy;
    EACH_EDGE(edge, v) sum -= appearance_of(s, &s->factors[edge->factor]) * free_energy;
  }
  EACH_FACTOR(factor) {
    if (should_stop(VISIT_WORK)) break;
    fill_cavities(s, factor);
    sum += message_from_cavities(s, factor, 0, beta, &row);
    add_row(&row, &s->scratch.cavities[0]);
    sum += row_soft_min(&row, beta / appearance_of(s, factor));
  }
  return sum;
}

static void add_unary_marginals(const Sweeper *s, int64_t v, const Row *probabilities, double weight,
                                const Gradient *gradient) {
  double *to = gradient->energies + s->graphs.value_starts[s->original[v]];
  for (int32_t k = 0; k < s->counts[v]; k++) to[k] += weight * probabilities->at[k];
}

static void add_factor_marginals(const Sweeper *s, const Factor *factor, double weight, const Gradient *gradient) {
  int64_t first = table_start(&s->graphs, factor->original);
  for (int64_t at = 0; at < s->tables[factor->table].size; at++)
    add_mass(&s->graphs, gradient, factor->original, first + at, weight * s->scratch.joint[at]);
}

/* Adds `weight` times the marginals that the beliefs give to the gradient. */
static void add_beliefs(Sweeper *s, int64_t sample, real beta, double weight, const Gradient *gradient) {
  Row probabilities;
  EACH_VARIABLE(v)
    row_softmax(&probabilities, &s->beliefs[v], 1, beta), add_unary_marginals(s, v, &probabilities, weight, gradient);
  if (gradient->has_tables) EACH_FACTOR(factor) {
    int64_t size = s->tables[factor->table].size;
    vec minimum = splat(INF), sum = splat(0), *joint = (vec *)s->scratch.joint;
    fill_cavities(s, factor);
    fill_joint(s, factor, s->scratch.cavities, -1);
    for (int64_t at = size; at % LANES; at++) s->scratch.joint[at] = INF;
    for (int64_t v = 0; v * LANES < size; v++) minimum = vec_min(minimum, joint[v]);
    minimum = splat(min_lanes(minimum));
    real factor_beta = beta / appearance_of(s, factor);
    for (int64_t v = 0; v * LANES < size; v++) sum += joint[v] = exp_or_zero((minimum - joint[v]) * factor_beta);
    add_factor_marginals(s, factor, weight / sum_lanes(sum), gradient);
  }
}

/* Mean field keeps its probabilities in `beliefs`. What has probability 0 adds nothing, even if it is inf. */

static void gather_probabilities(Sweeper *s, const Factor *factor, int skipped) {
  for (int p = 0; p < s->tables[factor->table].arity; p++) s->scratch.cavities[p] = s->beliefs[scope_of(s, factor)[p]];
  outer_combine(s, factor, s->scratch.cavities, skipped, 1);
}

INLINE void add_expected_row(Sweeper *s, const Edge *edge, int32_t count, Row *row) {
  const Factor *factor = &s->factors[edge->factor];
  const Table *table = &s->tables[factor->table];
  if (edge->other >= 0) {
    const real *from = rows_towards(table, edge->position), *probabilities = s->beliefs[edge->other].at;
    for (int32_t j = 0; j < s->counts[edge->other]; j++, from += count)
      if (probabilities[j] > 0)
        EACH_VECTOR(v)
          row->vectors[v] += probabilities[j] * (factor->weight * load_first(from + v * LANES, count - v * LANES));
    return;
  }
  int64_t stride = stride_at(s, factor, edge->position);
  gather_probabilities(s, factor, edge->position);
  EACH_ENTRY(table->size, count, stride)
    if (s->scratch.joint[at] > 0) row->at[k] += s->scratch.joint[at] * (factor->weight * table->values[at]);
}

/* Updates each variable in turn, and returns the largest change. A variable with no possible value stays as it is. */
static double mean_field_sweep(Sweeper *s, int64_t sample, real beta, real damping) {
  vec change = splat(0);
  Row row, new;
  EACH_VARIABLE(v) {
    if (should_stop(VISIT_WORK)) break;
    row = s->unary[v];
    EACH_EDGE(edge, v) add_expected_row(s, edge, s->counts[v], &row);
    if (!(row_min(&row) < INF)) continue;
    row_softmax(&new, &row, 1, beta);
    EACH_VECTOR(n) {
      vec step = s->beliefs[v].vectors[n] - new.vectors[n];
      change = vec_max(vec_max(step, -step), change);
      s->beliefs[v].vectors[n] = new.vectors[n] + damping * step;
    }
  }
  return -min_lanes(-change);
}

/* The mean energy less the entropy over beta, which is never below the free energy. */
static double mean_field_free_energy(Sweeper *s, int64_t sample, real beta) {
  double sum = s->floors[sample];
  EACH_VARIABLE(v)
    for (int32_t k = 0; k < s->counts[v]; k++)
      if (s->beliefs[v].at[k] > 0) sum += s->beliefs[v].at[k] * (s->unary[v].at[k] + log(s->beliefs[v].at[k]) / beta);
  EACH_FACTOR(factor) {
    if (should_stop(VISIT_WORK)) break;
    const Table *table = &s->tables[factor->table];
    gather_probabilities(s, factor, -1);
    for (int64_t at = 0; at < table->size; at++)
      if (s->scratch.joint[at] > 0) sum += (double)s->scratch.joint[at] * factor->weight * table->values[at];
  }
  return sum;
}

static void add_mean_field(Sweeper *s, int64_t sample, double weight, const Gradient *gradient) {
  EACH_VARIABLE(v) add_unary_marginals(s, v, &s->beliefs[v], weight, gradient);
  if (gradient->has_tables)
    EACH_FACTOR(factor) gather_probabilities(s, factor, -1), add_factor_marginals(s, factor, weight, gradient);
}

#endif
