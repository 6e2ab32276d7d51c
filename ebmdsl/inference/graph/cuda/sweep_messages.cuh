/* The message from a factor to one of its variables, by the quickest way that its table's form allows: dense, banded, a
 * distance transform or a parity check. It is min-sum for beta = inf, and otherwise sum-product in log space.
 *
 * A message is a `Row` of energies. A cavity is a belief less one factor's message, and so the variable's message to
 * that factor. A value with an infinite message is truly impossible, so a cavity has inf where inf - inf would
 * stand.
 *
 * A group of GROUP threads holds a `Row`, and the thread LANE has the labels LABEL(c). A slot is one entry of a
 * factor's scope. A banded table rises with |a - b| alone, and is constant from the distance `band` on. */
#ifndef EBM_SWEEP_MESSAGES_CUH
#define EBM_SWEEP_MESSAGES_CUH

#include "sweep_graph.cuh"

/* TRW-S keeps no beliefs: its rows hold the cavities themselves; see sweep_dual.cuh. */
struct Messages {
  Rows rows, beliefs;
  const real *appearances; /* each factor's appearance probability in tree-reweighted BP; otherwise null */
};

#define THE_MESSAGES Messages{{messages, slots}, {beliefs, variables}, appearances}

/* A factor's appearance probability. It scales the beliefs that the factor receives, and divides its beta. */
INLINE real appearance_of(const Messages &messages, i64 factor) {
  return messages.appearances ? messages.appearances[factor] : 1;
}

INLINE real cavity_value(real belief, real message) { return belief < INF ? belief - message : INF; }

/* The cavity of v for the factor whose message to it is in `row`. */
INLINE Row cavity_of(const Messages &messages, i64 factor, i32 v, i32 row) {
  Row cavity = load(messages.rows, row);
  if (messages.beliefs.numbers) {
    Row belief = load(messages.beliefs, v);
    real appearance = appearance_of(messages, factor);
    EACH_CHUNK(c) cavity.at[c] = cavity_value(appearance * belief.at[c], cavity.at[c]);
  }
  return cavity;
}

/* One entry of that cavity. */
INLINE real cavity_entry(const Messages &messages, i64 factor, i32 v, i32 row, i32 label) {
  real message = *address_of(messages.rows, row, label);
  if (!messages.beliefs.numbers) return message;
  return cavity_value(appearance_of(messages, factor) * *address_of(messages.beliefs, v, label), message);
}

INLINE real cavity_at(const Graph &graph, const Messages &messages, i64 factor, i64 slot, i32 label) {
  return cavity_entry(messages, factor, graph.slot_variables[slot], graph.slot_rows[slot], label);
}

/* The entries of a table in which all variables but one have given labels: the index of the first, and the sum of the
 * cavities of those labels. */
struct Line {
  i64 first;
  real energy;
};

/* The message of any table, as a soft minimum over its lines. A line has `count` entries, `stride` apart. */
template <class LineOf>
INLINE void dense_message(const real *values, real weight, i64 lines, LineOf line_of, i64 stride, i32 count, real beta,
                          Row &out) {
  Row sums;
  fill(out, INF), fill(sums, 0);
  for (i32 is_summing = 0; is_summing < (beta < INF ? 2 : 1); is_summing++)
    for (i64 number = 0; number < lines; number++) {
      Line line = line_of(number);
      if (line.energy == INF) continue;
      EACH_CHUNK(c) if (LABEL(c) < count) {
        real energy = line.energy + weight * values[line.first + LABEL(c) * stride];
        if (is_summing) sums.at[c] += boltzmann(energy, out.at[c], beta);
        else out.at[c] = min_of(out.at[c], energy);
      }
    }
  if (beta < INF) EACH_CHUNK(c) out.at[c] = finish_soft_min(out.at[c], sums.at[c], beta);
}

/* Whether the labels of the edge's variable may be read along a row of its pair's table, which is quicker. */
INLINE bool reads_rows(const Table &table, const Edge &edge) { return edge.position || table.form >= SYMMETRIC; }

/* The lower envelope of cones rooted at each label: a prefix scan up and one down, by doubling within a chunk. */
INLINE void distance_transform(Row &row, real slope) {
  real carried = INF;
  EACH_CHUNK(c) {
    real best = min_of(row.at[c], carried + slope * (LANE + 1));
    for (i32 step = 1; step < GROUP; step *= 2) best = min_of(best, from_lower_lane(best, step) + slope * step);
    row.at[c] = best, carried = from_lane(best, GROUP - 1);
  }
  carried = INF;
  EACH_CHUNK(c) {
    real best = min_of(row.at[CHUNKS - 1 - c], carried + slope * (GROUP - LANE));
    for (i32 step = 1; step < GROUP; step *= 2) best = min_of(best, from_higher_lane(best, step) + slope * step);
    row.at[CHUNKS - 1 - c] = best, carried = from_lane(best, 0);
  }
}

/* For a table that rises with |a - b|. It reads only the band of the first row. The weight is positive, and the minimum
 * of `in` is 0. */
INLINE void banded_message(const Table &table, const real *by_distance, real weight, const Row &in, real beta,
                           Row &out) {
  auto rise_at = [&](i32 distance) { return weight * (by_distance[distance] - by_distance[0]); };
  const real cap = rise_at(table.columns - 1);
  out = in;
  if (table.form == LINEAR) {
    distance_transform(out, rise_at(table.band - 1) / (table.band - 1));
  } else {
    Row below = in, above = in;
    for (i32 d = 1; d < table.band; d++) {
      real rise = rise_at(d);
      shift_apart(below, above);
      EACH_CHUNK(c) out.at[c] = min_of(out.at[c], min_of(below.at[c], above.at[c]) + rise);
    }
  }
  EACH_CHUNK(c) out.at[c] = min_of(out.at[c], cap);
  if (beta == INF) return;
  /* Every label counts at the cap, and those in the band add the rest. Relative to the minimum, the sum cannot
   * underflow. */
  Row sums, below = in, above = in;
  real all = row_boltzmann_sum(in, 0, beta), rest = 1 - boltzmann(cap, 0, beta);
  EACH_CHUNK(c) sums.at[c] = all * boltzmann(cap, out.at[c], beta) + rest * boltzmann(in.at[c], out.at[c], beta);
  for (i32 d = 1; d < table.band; d++) {
    real rise = rise_at(d);
    rest = 1 - boltzmann(cap, rise, beta);
    shift_apart(below, above);
    EACH_CHUNK(c) sums.at[c] +=
        rest * (boltzmann(below.at[c] + rise, out.at[c], beta) + boltzmann(above.at[c] + rise, out.at[c], beta));
  }
  EACH_CHUNK(c) out.at[c] = finish_soft_min(out.at[c], sums.at[c], beta);
}

INLINE real pair_message(const Graph &graph, const Messages &messages, const Edge &edge, i32 count, real beta,
                         Row &out) {
  const Table table = graph.tables[edge.table];
  const real *values = graph.energies + table.at, weight = weight_of(graph, edge.factor);
  if (table.form >= BANDED && weight > 0) {
    Row in = cavity_of(messages, edge.factor, edge.other, edge.other_row);
    real minimum = normalise(in, count);
    if (minimum == INF) return fill(out, INF), INF;
    banded_message(table, values, weight, in, beta, out);
    return minimum + weight * values[0] + normalise(out, count);
  }
  const i64 step = reads_rows(table, edge) ? table.columns : 1, stride = reads_rows(table, edge) ? 1 : table.columns;
  auto line_of = [&](i64 label) { /* from memory, since a `Row` that is indexed by a variable leaves the registers */
    return Line{label * step, cavity_entry(messages, edge.factor, edge.other, edge.other_row, (i32)label)};
  };
  dense_message(values, weight, graph.counts[edge.other], line_of, stride, count, beta, out);
  return normalise(out, count);
}

/* The stride of the edge's variable in its factor's table. */
INLINE i64 stride_of(const Graph &graph, const Edge &edge) {
  i64 stride = 1;
  for (i64 slot = graph.slot_starts[edge.factor] + edge.position + 1; slot < graph.slot_starts[edge.factor + 1]; slot++)
    stride *= graph.counts[graph.slot_variables[slot]];
  return stride;
}

/* For any arity but 2. `cavity(slot, label)` gives the messages of the factor's other variables. */
template <class Cavity>
INLINE real higher_order_message(const Graph &graph, const Edge &edge, i32 count, Cavity cavity, real beta, Row &out) {
  const Table &table = graph.tables[edge.table];
  const real *values = graph.energies + table.at, weight = weight_of(graph, edge.factor);
  const i64 first = graph.slot_starts[edge.factor], end = graph.slot_starts[edge.factor + 1];
  if (table.form == PARITY) {
    real even = weight * values[0], odd = weight * values[1];
    for (i64 slot = first; slot < end; slot++) {
      if (slot == first + edge.position) continue;
      real off = cavity(slot, 0), on = cavity(slot, 1), next_even = soft_min(even + off, odd + on, beta);
      odd = soft_min(odd + off, even + on, beta), even = next_even;
    }
    EACH_CHUNK(c) out.at[c] = LABEL(c) ? odd : even;
    return normalise(out, count);
  }
  const i64 stride = stride_of(graph, edge);
  auto line_of = [&](i64 number) {
    Line line = {number / stride * stride * count + number % stride, 0};
    for (i64 slot = end - 1; slot >= first; slot--) {
      if (slot == first + edge.position) continue;
      i32 labels = graph.counts[graph.slot_variables[slot]];
      line.energy += cavity(slot, (i32)(number % labels)), number /= labels;
    }
    return line;
  };
  dense_message(values, weight, table.size / count, line_of, stride, count, beta, out);
  return normalise(out, count);
}

/* The message along an edge, to a variable of `count` values. It has a minimum of 0, and what was subtracted is
 * returned. */
INLINE real message_of(const Graph &graph, const Messages &messages, const Edge &edge, i32 count, real beta, Row &out) {
  if (messages.appearances) beta /= appearance_of(messages, edge.factor);
  if (edge.other >= 0) return pair_message(graph, messages, edge, count, beta, out);
  auto cavity = [&](i64 slot, i32 label) { return cavity_at(graph, messages, edge.factor, slot, label); };
  return higher_order_message(graph, edge, count, cavity, beta, out);
}

/* The factor's energies for one variable, where the others have their labels. */
INLINE void conditional_row(const Graph &graph, const Edge &edge, i32 count, const i32 *labels, Row &out) {
  const Table &table = graph.tables[edge.table];
  i64 first = 0, stride;
  if (edge.other >= 0) {
    first = (i64)labels[edge.other] * (reads_rows(table, edge) ? table.columns : 1);
    stride = reads_rows(table, edge) ? 1 : table.columns;
  } else {
    for (i64 slot = graph.slot_starts[edge.factor], p = 0; slot < graph.slot_starts[edge.factor + 1]; slot++, p++) {
      i32 other = graph.slot_variables[slot];
      first = first * graph.counts[other] + (p == edge.position ? 0 : labels[other]);
    }
    stride = stride_of(graph, edge);
  }
  const real *values = graph.energies + table.at + first, weight = weight_of(graph, edge.factor);
  EACH_CHUNK(c) out.at[c] = LABEL(c) < count ? weight * values[LABEL(c) * stride] : 0;
}

#endif
