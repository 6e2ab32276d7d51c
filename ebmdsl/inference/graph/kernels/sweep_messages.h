/* The message from a factor to one of its variables, by the quickest way that its table's form allows: dense, banded, a
 * distance transform or a parity check. It is min-sum for beta = inf, and otherwise sum-product in log space.
 *
 * A message is a `Row` of energies with a minimum of 0, and what was subtracted is returned. `position` is the
 * receiving variable's index in the scope. A cavity is a variable's message to the factor. A value with an infinite
 * message is truly impossible, so a cavity may have inf where inf - inf stood.
 *
 * A `Row` has a number for each label, padded to whole SIMD vectors. A banded table rises with |a - b| alone, and from
 * the distance `band` on it stays `height` above its diagonal. */
#ifndef EBM_SWEEP_MESSAGES_H
#define EBM_SWEEP_MESSAGES_H

#include "sweep_tables.h"

/* Around loops of hard constraints messages grow without end, and must not overflow into "impossible". */
#define LARGEST_MESSAGE ((real)1e30)

/* The settings of an iteration of belief propagation. A change of a message is measured relative to it plus `unit`. */
typedef struct {
  real beta, damping, unit;
  int is_parallel;
} Propagation;

/* Copies by vectors, since a struct assignment may go through memory in narrower pieces, which stalls the next load. */
INLINE void copy_row(Row *to, const Row *row) { EACH_VECTOR(v) to->vectors[v] = row->vectors[v]; }

INLINE void add_row(Row *to, const Row *row) { EACH_VECTOR(v) to->vectors[v] += row->vectors[v]; }

/* cavity = share * belief - message, with inf for NaN. */
INLINE void make_cavity(Row *cavity, const Row *belief, real share, const Row *message) {
  EACH_VECTOR(v) cavity->vectors[v] = vec_min(share * belief->vectors[v] - message->vectors[v], splat(INF));
}

/* Leaves a minimum of 0 and a padding of inf, and returns what was subtracted. */
INLINE real normalise(Row *row, int32_t count) {
  EACH_VECTOR(v) row->vectors[v] = blend(labels_below(v, count), row->vectors[v], splat(INF));
  real minimum = row_min(row);
  EACH_VECTOR(v) row->vectors[v] = vec_min(row->vectors[v] - minimum, splat(INF));
  return minimum;
}

/* A pair's table, with a row for each label of the variable that is not at `position`. */
INLINE const real *rows_towards(const Table *table, int position) {
  return position ? table->values : table->transposed;
}

INLINE real dense_pair_message(const Table *table, real weight, int position, const Row *in, real beta, Row *out) {
  const real *rows = rows_towards(table, position);
  int64_t from = table->counts[1 - position], to = table->counts[position];
#define THROUGH(j) (in->at[j] + weight * load_first(rows + j * to + v * LANES, to - v * LANES))
  for (int v = 0; v < VECTORS; v++) {
    vec minimum = splat(INF), sum = splat(0);
    for (int64_t j = 0; j < from && v * LANES < to; j++) minimum = vec_min(minimum, THROUGH(j));
    for (int64_t j = 0; j < from && v * LANES < to && beta < INF; j++)
      sum += exp_or_zero((minimum - THROUGH(j)) * beta);
    out->vectors[v] = beta < INF ? vec_finish_soft_min(minimum, sum, beta) : minimum;
  }
#undef THROUGH
  return normalise(out, to);
}

/* The lower envelope of parabolas rooted at each label (Felzenszwalb and Huttenlocher 2012), in place. */
static void lower_envelope(Sweeper *s, real *row, int32_t count, double curvature) {
  int32_t *apexes = s->scratch.apexes, top = -1;
  double *starts = s->scratch.envelope;
  for (int32_t k = 0; k < count; k++) {
    double start = -INFINITY;
    if (row[k] == INF) continue;
    for (; top >= 0; top--) {
      start = ((double)row[k] - row[apexes[top]]) / (2 * curvature * (k - apexes[top])) + 0.5 * (k + apexes[top]);
      if (start > starts[top]) break;
    }
    apexes[++top] = k, starts[top] = top ? start : -INFINITY;
  }
  const real *roots = memcpy(s->scratch.cavities[s->largest_arity].at, row, count * sizeof *row);
  for (int32_t k = count; k--;) {
    while (starts[top] > k) top--;
    row[k] = roots[apexes[top]] + curvature * (k - apexes[top]) * (k - apexes[top]);
  }
}

static void distance_transform(Sweeper *s, const Table *table, real weight, real *row) {
  double last = table->band - 1, rise = (double)weight * (table->values[table->band - 1] - table->values[0]);
  int32_t count = table->counts[0];
  if (table->form == QUADRATIC) return lower_envelope(s, row, count, rise / (last * last));
  real slope = rise / last;
  for (int32_t k = 1; k < count; k++) row[k] = row[k - 1] + slope < row[k] ? row[k - 1] + slope : row[k];
  for (int32_t k = count - 1; k--;) row[k] = row[k + 1] + slope < row[k] ? row[k + 1] + slope : row[k];
}

/* Min-sum for a table that rises with |a - b|. In this and `power_min_sum`, the weight is positive, and `out` may be
 * `in`. */
INLINE real banded_min_sum(const Table *table, real weight, const Row *in, Row *out) {
  const real *by_distance = table->values;
  real minimum = row_min(in);
  if (__builtin_expect(!(minimum < INF), 0)) return fill_row(out, INF), INF;
  Row best, below, above;
  copy_row(&best, in), copy_row(&below, in), copy_row(&above, in);
  for (int32_t d = 1; d < table->band; d++) {
    real rise = weight * (by_distance[d] - by_distance[0]);
    shift_apart(&below, &above, INF);
    EACH_VECTOR(v) best.vectors[v] = vec_min(best.vectors[v], vec_min(below.vectors[v], above.vectors[v]) + rise);
  }
  EACH_VECTOR(v) out->vectors[v] = vec_min(best.vectors[v] - minimum, splat(weight * table->height));
  return minimum + weight * by_distance[0];
}

/* Min-sum for a truncated linear or quadratic table. */
INLINE real power_min_sum(Sweeper *s, const Table *table, real weight, const Row *in, Row *out) {
  real minimum = row_min(in);
  if (!(minimum < INF)) return fill_row(out, INF), INF;
  Row row;
  EACH_VECTOR(v) row.vectors[v] = in->vectors[v] - minimum;
  distance_transform(s, table, weight, row.at);
  EACH_VECTOR(v) out->vectors[v] = vec_min(row.vectors[v], splat(weight * table->height));
  return minimum + weight * table->values[0];
}

/* `banded_sum_product` works on probabilities. They cannot underflow while beta times the table's range is below
 * this. */
#define LARGEST_CAP (EBM_DOUBLE ? 600 : 60)

INLINE real banded_sum_product(const Table *table, real weight, const Row *in, real beta, Row *out) {
  const real *by_distance = table->values;
  real minimum = row_min(in), scale = -beta * weight;
  if (!(minimum < INF)) return fill_row(out, INF), INF;
  vec far = exp_or_zero(splat(scale * table->height));
  Row below, above;
  EACH_VECTOR(v) below.vectors[v] = above.vectors[v] = exp_or_zero((minimum - in->vectors[v]) * beta);
  vec background = far * row_sum(&below);
  EACH_VECTOR(v) out->vectors[v] = background + (1 - far) * below.vectors[v];
  for (int32_t d = 1; d < table->band; d++) {
    vec extra = exp_or_zero(splat(scale * (by_distance[d] - by_distance[0]))) - far;
    shift_apart(&below, &above, 0);
    EACH_VECTOR(v) out->vectors[v] += extra * (below.vectors[v] + above.vectors[v]);
  }
  EACH_VECTOR(v) out->vectors[v] = vec_log(out->vectors[v]) * (-1 / beta);
  return minimum + weight * by_distance[0] + normalise(out, table->counts[0]);
}

/* The message of a pairwise factor. `in` is the other variable's cavity. */
INLINE real pair_message(Sweeper *s, const Factor *factor, int position, const Row *in, real beta, Row *out) {
  const Table *table = &s->tables[factor->table];
  if (table->form >= BANDED && factor->weight > 0) {
    if (beta == INF && (EBM_WIDTH <= WIDEST_BAND || table->form == BANDED))
      return banded_min_sum(table, factor->weight, in, out);
    if (beta == INF) return power_min_sum(s, table, factor->weight, in, out);
    if (beta * factor->weight * table->range < LARGEST_CAP && !table->has_inf && (VECTORS > 1 || table->counts[0] > 2))
      return banded_sum_product(table, factor->weight, in, beta, out);
  }
  Row from, to; /* indexed by label, so in memory; the caller's rows may stay in registers */
  copy_row(&from, in);
  real minimum = dense_pair_message(table, factor->weight, position, &from, beta, &to);
  return copy_row(out, &to), minimum;
}

/* Fills `joint` with the outer sum, or product, of the scope's rows; the one at `skipped` counts as neutral. */
INLINE void outer_combine(Sweeper *s, const Factor *factor, const Row *rows, int skipped, int is_product) {
  real *joint = s->scratch.joint;
  int64_t length = 1;
  joint[0] = is_product;
  for (int p = s->tables[factor->table].arity; p--; length *= s->counts[scope_of(s, factor)[p]])
    for (int64_t k = s->counts[scope_of(s, factor)[p]]; k--;) {
      real entry = p == skipped ? is_product : rows[p].at[k];
      for (int64_t at = 0; at < length; at++)
        joint[k * length + at] = is_product ? joint[at] * entry : joint[at] + entry;
    }
}

/* Fills `joint` with the factor's table plus the cavities of its variables, but for the one at position `skipped`. */
static void fill_joint(Sweeper *s, const Factor *factor, const Row *cavities, int skipped) {
  const Table *table = &s->tables[factor->table];
  outer_combine(s, factor, cavities, skipped, 0);
  for (int64_t at = 0; at < table->size; at += LANES)
    *(vec *)(s->scratch.joint + at) += factor->weight * load_first(table->values + at, table->size - at);
}

INLINE int64_t stride_at(const Sweeper *s, const Factor *factor, int position) {
  int64_t stride = 1;
  for (int p = s->tables[factor->table].arity; --p > position;) stride *= s->counts[scope_of(s, factor)[p]];
  return stride;
}

/* Runs over a table's entries `at`, with the label `k` that each gives the variable at some position. */
#define EACH_ENTRY(size, count, stride)   \
  for (int64_t at = 0; at < (size);)      \
    for (int32_t k = 0; k < (count); k++) \
      for (int64_t stop = at + (stride); at < stop; at++)

static real dense_message(Sweeper *s, const Factor *factor, int position, const Row *cavities, real beta, Row *out) {
  int64_t size = s->tables[factor->table].size, stride = stride_at(s, factor, position);
  int32_t count = s->counts[scope_of(s, factor)[position]];
  real *joint = s->scratch.joint;
  fill_joint(s, factor, cavities, position);
  fill_row(out, INF);
  EACH_ENTRY(size, count, stride) out->at[k] = joint[at] < out->at[k] ? joint[at] : out->at[k];
  if (beta < INF) {
    Row *sums = &s->scratch.cavities[s->largest_arity];
    fill_row(sums, 0);
    EACH_ENTRY(size, count, stride) joint[at] = out->at[k] - joint[at];
    for (int64_t at = 0; at < size; at += LANES) *(vec *)(joint + at) = exp_or_zero(*(vec *)(joint + at) * beta);
    EACH_ENTRY(size, count, stride) sums->at[k] += joint[at];
    EACH_VECTOR(v) out->vectors[v] = vec_finish_soft_min(out->vectors[v], sums->vectors[v], beta);
  }
  return normalise(out, count);
}

/* The message of a parity check. Lane 0 of `sums` holds the energy of an even sum so far, and lane 1 that of an odd
 * one. */
static real parity_message(Sweeper *s, const Factor *factor, int position, const Row *cavities, real beta, Row *out) {
  const Table *table = &s->tables[factor->table];
  vec sums = {factor->weight * table->values[0], factor->weight * table->values[1]};
  for (int p = 0; p < table->arity; p++)
    if (p != position)
      sums = vec_soft_min(sums + cavities[p].at[0], (vec){sums[1], sums[0]} + cavities[p].at[1], beta);
  out->vectors[0] = sums;
  return normalise(out, 2);
}

/* For any arity but 2. `cavities` has a row for each variable of the scope, and `out` may be the one at `position`. */
static real higher_order_message(Sweeper *s, const Factor *factor, int position, const Row *cavities, real beta,
                                 Row *out) {
  if (s->tables[factor->table].form == PARITY) return parity_message(s, factor, position, cavities, beta, out);
  return dense_message(s, factor, position, cavities, beta, out);
}

/* The factor's energies for one variable, where the others have their `labels`. */
INLINE void conditional_row(const Sweeper *s, const Edge *edge, int32_t count, Row *row) {
  const Factor *factor = &s->factors[edge->factor];
  const Table *table = &s->tables[factor->table];
  if (edge->other >= 0) {
    const real *from = rows_towards(table, edge->position) + (int64_t)s->labels[edge->other] * count;
    EACH_VECTOR(v) row->vectors[v] = factor->weight * load_first(from + v * LANES, count - v * LANES);
    return;
  }
  const int32_t *scope = scope_of(s, factor);
  int64_t at = 0, stride = stride_at(s, factor, edge->position);
  for (int p = 0; p < table->arity; p++)
    at = at * s->counts[scope[p]] + (p == edge->position ? 0 : s->labels[scope[p]]);
  Row entries;
  fill_row(&entries, 0);
  for (int32_t k = 0; k < count; k++) entries.at[k] = factor->weight * table->values[at + k * stride];
  copy_row(row, &entries);
}

#endif
