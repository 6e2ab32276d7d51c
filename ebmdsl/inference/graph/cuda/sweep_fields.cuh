/* The local fields of Gibbs sampling: each variable's energy in its factors for each label, given the other variables.
 * A variable that changes updates its neighbours' fields, so a visit that changes nothing reads no factor.
 *
 * Variables of one colour may share a neighbour, so they add atomically. The fields are in fixed point, where the order
 * of additions changes nothing and no error builds up. Each variable has its own scale. An infinite entry adds
 * FORBIDDEN, so the high bits of a field count the factors that forbid its label.
 *
 * A group of threads holds a variable's `Row`, and each has the labels LABEL(c). */
#ifndef EBM_SWEEP_FIELDS_CUH
#define EBM_SWEEP_FIELDS_CUH

#include "sweep_messages.cuh"

#define FINITE_BITS 46
#define FORBIDDEN (1LL << (FINITE_BITS + 2))
#define MOST_FORBIDDING 16384 /* factors, which the high bits can count */
/* Of beta times a variable's energies. Beyond it, fixed point would have too few digits for their differences. */
#define MOST_FIELD 1e5

/* `scales` has each variable's units for an energy of 1, or 0 if it sums its factors at each visit. Both arrays are
 * null if all variables do. */
struct Fields {
  i64 *sums;
  double *scales;
};

INLINE i64 *field_of(const Graph &graph, const Fields &fields, i32 v, i32 label) {
  return fields.sums + (GROUP > 1 ? (i64)v * EBM_WIDTH + label : label * graph.variables + v);
}

/* A factor's energy at an entry of its table, less that at the worst finite one. An inf counts as the penalty. */
INLINE i64 in_fixed_point(const Graph &graph, const Edge &edge, i64 entry, double penalty, double scale) {
  const Table &table = graph.tables[edge.table];
  const real value = graph.energies[table.at + entry];
  const double energy = value < INF ? weight_of(graph, edge.factor) * (value - table.worst) : penalty;
  return energy < INF ? (i64)rint(energy * scale) : FORBIDDEN;
}

/* The index in the factor's table of the present labels, but with `label` for the edge's own variable. */
INLINE i64 entry_with(const Graph &graph, const Edge &edge, const i32 *labels, i32 label) {
  i64 entry = 0;
  for (i64 slot = graph.slot_starts[edge.factor], p = 0; slot < graph.slot_starts[edge.factor + 1]; slot++, p++) {
    const i32 other = graph.slot_variables[slot];
    entry = entry * graph.counts[other] + (p == edge.position ? label : labels[other]);
  }
  return entry;
}

/* Chooses a variable's scale, and sums its field. */
INLINE void start_field(const Graph &graph, const Fields &fields, i32 v, const i32 *labels, double penalty,
                        double largest_beta) {
  double magnitude = 1e-30;
  each_edge(graph, v, [&](const Edge &edge) {
    const Table &table = graph.tables[edge.table];
    magnitude += fabs(weight_of(graph, edge.factor) * table.range) + (table.has_inf && penalty < INF ? penalty : 0);
  });
  const i32 degree = graph.edge_starts[v + 1] - graph.edge_starts[v];
  const bool fits = largest_beta * magnitude < MOST_FIELD && degree < MOST_FORBIDDING;
  const double scale = fits ? (1LL << FINITE_BITS) / magnitude : 0;
  if (!LANE) fields.scales[v] = scale;
  if (!scale) return;
  EACH_CHUNK(c) *field_of(graph, fields, v, LABEL(c)) = 0;
  each_edge(graph, v, [&](const Edge &edge) {
    const i64 first = entry_with(graph, edge, labels, 0), stride = stride_of(graph, edge);
    for (i32 k = LANE; k < graph.counts[v]; k += GROUP)
      *field_of(graph, fields, v, k) += in_fixed_point(graph, edge, first + k * stride, penalty, scale);
  });
}

/* Adds the energies of a variable's factors to `row`, up to a constant. */
INLINE void add_field(const Graph &graph, const Fields &fields, i32 v, const i32 *labels, double penalty, Row &row) {
  if (const double scale = fields.scales ? fields.scales[v] : 0) {
    const double unit = 1 / scale;
    EACH_CHUNK(c) {
      const i64 sum = *field_of(graph, fields, v, LABEL(c));
      row.at[c] += sum < FORBIDDEN / 2 ? (real)(sum * unit) : INF;
    }
    return;
  }
  each_edge(graph, v, [&](const Edge &edge) {
    const Table &table = graph.tables[edge.table];
    const real ceiling = table.has_inf ? (real)(table.worst + penalty) : INF;
    Row energies;
    conditional_row(graph, edge, graph.counts[v], labels, energies);
    EACH_CHUNK(c) row.at[c] += min_of(energies.at[c], ceiling);
  });
}

/* For a variable that goes from the label `old` to `label`. No other variable of its factors changes meanwhile. */
INLINE void update_neighbours(const Graph &graph, const Fields &fields, i32 v, const i32 *labels, double penalty,
                              i32 old, i32 label) {
  each_edge(graph, v, [&](const Edge &edge) {
    const i64 entry = entry_with(graph, edge, labels, old), shift = (label - old) * stride_of(graph, edge);
    for (i64 slot = graph.slot_starts[edge.factor + 1], stride = 1; slot-- > graph.slot_starts[edge.factor];) {
      const i32 other = graph.slot_variables[slot];
      const double scale = other == v ? 0 : fields.scales[other];
      for (i32 k = LANE; scale && k < graph.counts[other]; k += GROUP) {
        const i64 at = entry + (k - labels[other]) * stride;
        const i64 before = in_fixed_point(graph, edge, at, penalty, scale);
        const i64 change = in_fixed_point(graph, edge, at + shift, penalty, scale) - before;
        if (change) atomicAdd((u64 *)field_of(graph, fields, other, k), (u64)change);
      }
      stride *= graph.counts[other];
    }
  });
}

#endif
