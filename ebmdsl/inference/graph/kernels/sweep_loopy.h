/* Loopy belief propagation, as min-sum, sum-product or tree-reweighted sum-product, and mean field. */
#ifndef EBM_SWEEP_LOOPY_H
#define EBM_SWEEP_LOOPY_H

#include "sweep_smooth.h"

static void start_beliefs(Sweeper *s) {
  if (!s->beliefs) s->beliefs = memcpy(TAKE(&s->arena, Row, s->variables), s->unary, s->variables * sizeof(Row));
}

/* See `Sweeper.reweight` in interface.py. */
static void reweight(Sweeper *s, int64_t sample) {
  EACH_FACTOR(factor) s->appearances[factor - s->factors] = 1;
  EACH_VARIABLE(v) {
    int32_t inward = 0;
    EACH_EDGE(edge, v) inward += edge->has_earlier;
    EACH_EDGE(edge, v)
      if (edge->has_earlier) s->appearances[edge->factor] = fmin(s->appearances[edge->factor], (real)1 / inward);
  }
}

/* A factor hears this share of each belief, and sums at beta over it. */
INLINE real appearance_of(const Sweeper *s, const Factor *factor) {
  return s->appearances ? s->appearances[factor - s->factors] : 1;
}

/* Returns the change before damping: absolute for small entries, and relative for large ones. */
INLINE vec replace_message(Row *message, const Row *new, const Row *belief, real damping, real unit, vec change) {
  EACH_VECTOR(v) {
    vec old = message->vectors[v], fresh = new->vectors[v];
    fresh = pick((mask)(fresh < splat(INF)), lesser(fresh, splat(LARGEST_MESSAGE)), fresh);
    vec low = lesser(old, fresh), moved = (greater(old, fresh) - low) / (unit + low);
    change = greater(pick((mask)(belief->vectors[v] < splat(INF)), moved, splat(0)), change);
    vec ceiling = pick((mask)(fresh < splat(INF)), splat(LARGEST_MESSAGE), fresh);
    message->vectors[v] = damping ? lesser(fresh + damping * (old - fresh), ceiling) : fresh;
  }
  return change;
}

INLINE void fill_cavities(Sweeper *s, const Factor *factor) {
  for (int p = 0; p < s->tables[factor->table].arity; p++)
    take_out(&s->scratch.cavities[p], &s->beliefs[scope_of(s, factor)[p]], appearance_of(s, factor),
             &s->messages[factor->first_slot + p]);
}

static NOINLINE real message_from_cavities(Sweeper *s, const Factor *factor, int position, real beta, Row *out) {
  const Row *cavities = s->scratch.cavities;
  if (s->appearances) beta /= appearance_of(s, factor);
  if (s->tables[factor->table].arity > 2) return wide_message(s, factor, position, cavities, beta, out);
  if (beta == INF) return pair_message(s, factor, position, &cavities[1 - position], INF, out);
  return pair_message(s, factor, position, &cavities[1 - position], beta, out);
}

/* The factor's message to the edge's variable, or in the parallel schedule all its messages. */
INLINE vec update_messages(Sweeper *s, const Edge *edge, Propagation how, vec change) {
  const Factor *factor = &s->factors[edge->factor];
  Row new, *messages = s->messages + factor->first_slot;
  int first = how.is_parallel ? 0 : edge->position, other = 1 - edge->position;
  if (how.is_parallel || edge->other < 0) fill_cavities(s, factor);
  else take_out(&s->scratch.cavities[other], &s->beliefs[edge->other], appearance_of(s, factor), messages + other);
  for (int p = first, end = how.is_parallel ? s->tables[factor->table].arity : first + 1; p < end; p++) {
    message_from_cavities(s, factor, p, how.beta, &new);
    change = replace_message(messages + p, &new, &s->beliefs[scope_of(s, factor)[p]], how.damping, how.unit, change);
  }
  return change;
}

/* The sequential schedule goes towards the first variable and back, each hearing from the factors that hold one
 * visited before it. In the parallel one every message comes from the old ones: a factor sends all of its own when its
 * first variable is visited, after which nothing needs that variable's old belief. */
static Tally visit_to_propagate(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  const Propagation how = *(const Propagation *)settings;
  vec change = splat(0);
  EACH_VISITED(v) {
    Row belief;
    EACH_EDGE(edge, v)
      if (how.is_parallel ? !edge->has_earlier : follows_another(edge, step))
        change = update_messages(s, edge, how, change);
    copy_row(&belief, &s->unary[v]);
    EACH_EDGE(edge, v) add_row(&belief, &s->messages[s->factors[edge->factor].first_slot + edge->position]);
    copy_row(&s->beliefs[v], &belief);
  }
  return (Tally){.most = -least_lane(-change)};
}

static double propagate(Sweeper *s, int64_t sample, Propagation how) {
  int is_smooth = s->smooth.band && how.beta == INF;
  Visit *visit = is_smooth ? visit_to_propagate_smooth : visit_to_propagate;
  double change = how.is_parallel ? 0 : sweep_in_waves(s, sample, visit, &how, BACKWARD, is_smooth).most;
  return fmax(change, sweep_in_waves(s, sample, visit, &how, FORWARD, is_smooth).most);
}

/* In the form whose error is of second order in that of the messages. */
static double bethe_free_energy(Sweeper *s, int64_t sample, real beta) {
  double total = s->floors[sample];
  Row row;
  EACH_VARIABLE(v) {
    double own = soft_least_of_row(&s->beliefs[v], beta);
    if (!(own < INF)) return INF;
    total += own;
    EACH_EDGE(edge, v) total -= appearance_of(s, &s->factors[edge->factor]) * own;
  }
  EACH_FACTOR(factor) {
    if (should_stop(VISIT_WORK)) break;
    fill_cavities(s, factor);
    total += message_from_cavities(s, factor, 0, beta, &row);
    add_row(&row, &s->scratch.cavities[0]);
    total += soft_least_of_row(&row, beta / appearance_of(s, factor));
  }
  return total;
}

static void add_own_masses(const Sweeper *s, int64_t v, const Row *shares, double weight, const Gradient *gradient) {
  double *to = gradient->energies + s->graphs.value_starts[s->original[v]];
  for (int32_t k = 0; k < s->counts[v]; k++) to[k] += weight * shares->at[k];
}

static void add_joint_masses(const Sweeper *s, const Factor *factor, double weight, const Gradient *gradient) {
  int64_t first = s->graphs.table_at[factor->original];
  for (int64_t at = 0; at < s->tables[factor->table].size; at++)
    add_mass(&s->graphs, gradient, factor->original, first + at, weight * s->scratch.joint[at]);
}

static void add_beliefs(Sweeper *s, int64_t sample, real beta, double weight, const Gradient *gradient) {
  Row shares;
  EACH_VARIABLE(v) distribute(&shares, &s->beliefs[v], 1, beta), add_own_masses(s, v, &shares, weight, gradient);
  if (gradient->has_tables) EACH_FACTOR(factor) {
    int64_t size = s->tables[factor->table].size;
    vec least = splat(INF), sum = splat(0), *joint = (vec *)s->scratch.joint;
    fill_cavities(s, factor);
    fill_joint(s, factor, s->scratch.cavities, -1);
    for (int64_t at = size; at % LANES; at++) s->scratch.joint[at] = INF;
    for (int64_t v = 0; v * LANES < size; v++) least = lesser(least, joint[v]);
    least = splat(least_lane(least));
    real factor_beta = beta / appearance_of(s, factor);
    for (int64_t v = 0; v * LANES < size; v++) sum += joint[v] = exp_or_zero((least - joint[v]) * factor_beta);
    add_joint_masses(s, factor, weight / sum_lanes(sum), gradient);
  }
}

/* Mean field keeps its probabilities in `beliefs`. What has probability 0 adds nothing, even if it is inf. */

static void gather_probabilities(Sweeper *s, const Factor *factor, int skipped) {
  for (int p = 0; p < s->tables[factor->table].arity; p++) s->scratch.cavities[p] = s->beliefs[scope_of(s, factor)[p]];
  spread_rows(s, factor, s->scratch.cavities, skipped, 1);
}

INLINE void add_expected_row(Sweeper *s, const Edge *edge, int32_t count, Row *row) {
  const Factor *factor = &s->factors[edge->factor];
  const Table *table = &s->tables[factor->table];
  if (edge->other >= 0) {
    const real *from = rows_towards(table, edge->position), *shares = s->beliefs[edge->other].at;
    for (int32_t j = 0; j < s->counts[edge->other]; j++, from += count)
      if (shares[j] > 0)
        EACH_VECTOR(v)
          row->vectors[v] += shares[j] * (factor->weight * load_first(from + v * LANES, count - v * LANES));
    return;
  }
  int64_t stride = stride_at(s, factor, edge->position);
  gather_probabilities(s, factor, edge->position);
  EACH_ENTRY(table->size, count, stride)
    if (s->scratch.joint[at] > 0) row->at[k] += s->scratch.joint[at] * (factor->weight * table->values[at]);
}

/* A variable all of whose values are impossible keeps its probabilities. */
static double mean_field_sweep(Sweeper *s, int64_t sample, real beta, real damping) {
  vec change = splat(0);
  Row row, new;
  EACH_VARIABLE(v) {
    if (should_stop(VISIT_WORK)) break;
    row = s->unary[v];
    EACH_EDGE(edge, v) add_expected_row(s, edge, s->counts[v], &row);
    if (!(least_of_row(&row) < INF)) continue;
    distribute(&new, &row, 1, beta);
    EACH_VECTOR(n) {
      vec step = s->beliefs[v].vectors[n] - new.vectors[n];
      change = greater(greater(step, -step), change);
      s->beliefs[v].vectors[n] = new.vectors[n] + damping * step;
    }
  }
  return -least_lane(-change);
}

/* The mean energy less the entropy over beta, which is never below the free energy. */
static double mean_field_free_energy(Sweeper *s, int64_t sample, real beta) {
  double total = s->floors[sample];
  EACH_VARIABLE(v)
    for (int32_t k = 0; k < s->counts[v]; k++)
      if (s->beliefs[v].at[k] > 0) total += s->beliefs[v].at[k] * (s->unary[v].at[k] + log(s->beliefs[v].at[k]) / beta);
  EACH_FACTOR(factor) {
    if (should_stop(VISIT_WORK)) break;
    const Table *table = &s->tables[factor->table];
    gather_probabilities(s, factor, -1);
    for (int64_t at = 0; at < table->size; at++)
      if (s->scratch.joint[at] > 0) total += (double)s->scratch.joint[at] * factor->weight * table->values[at];
  }
  return total;
}

static void add_mean_field(Sweeper *s, int64_t sample, double weight, const Gradient *gradient) {
  EACH_VARIABLE(v) add_own_masses(s, v, &s->beliefs[v], weight, gradient);
  if (gradient->has_tables)
    EACH_FACTOR(factor) gather_probabilities(s, factor, -1), add_joint_masses(s, factor, weight, gradient);
}

#endif
