/* A batch of factor graphs, and the energy of one configuration for each sample, with its gradient. Both leave out the
 * terms that read a negative label, so with the fixed labels they serve elimination too.
 *
 * Variables and factors are numbered across the batch, and `starts` and `factor_starts` give each sample's. Variable v
 * has counts[v] values, whose unary energies begin at energies[value_starts[v]]. Factor f reads the variables
 * scopes[slot_starts[f] : slot_starts[f + 1]]. Its energy is weights[f] times an entry of the row-major table that
 * begins at energies[table_at[f]]. */
#ifndef EBM_ELIMINATION_CONFIGURATIONS_CUH
#define EBM_ELIMINATION_CONFIGURATIONS_CUH

#include "../../../backends/cuda/common.cuh"

/* Mirrors the Python class `Graphs` and its `Structure`. */
struct Graphs {
  const i64 *starts, *value_starts, *factor_starts, *slot_starts, *table_at;
  const i32 *counts, *scopes;
  const real *energies, *weights; /* `weights` is null where all are 1 */
};

#define GRAPH_PARAMETERS                                                                                             \
  const i64 *starts, const i64 *value_starts, const i64 *factor_starts, const i64 *slot_starts, const i64 *table_at, \
      const i32 *counts, const i32 *scopes, const real *energies, const real *weights
#define THE_GRAPHS {starts, value_starts, factor_starts, slot_starts, table_at, counts, scopes, energies, weights}

/* The gradient, laid out like the arrays of `Graphs`. Without `has_tables` it covers only the unary energies. */
struct Gradient {
  i32 has_tables;
  double *energies, *weights;
};

#define GRADIENT_PARAMETERS i32 has_tables, double *to_energies, double *to_weights
#define THE_GRADIENT {has_tables, to_energies, to_weights}

/* A range of one sample's terms or buckets, for one warp. */
struct Span {
  i64 sample, first, end;
};

INLINE int lane_number() { return threadIdx.x % WARP; }

/* The index of a factor's entry, with 0 in place of each negative label; `is_labelled` says whether there was none. */
INLINE i64 entry_of(const Graphs &graphs, i64 factor, const i32 *labels, bool &is_labelled) {
  i64 entry = 0;
  is_labelled = true;
  for (i64 slot = graphs.slot_starts[factor]; slot < graphs.slot_starts[factor + 1]; slot++) {
    i32 variable = graphs.scopes[slot], label = labels[variable];
    is_labelled &= label >= 0;
    entry = entry * graphs.counts[variable] + max(label, 0);
  }
  return graphs.table_at[factor] + entry;
}

/* One summand of a configuration's energy: weight * energies[entry]. It counts only if `is_labelled`. */
struct Term {
  bool is_labelled;
  i64 entry, factor; /* `factor` is -1 for a unary term */
  real weight;
};

/* A sample's terms are its variables and then its factors. */
INLINE Term term_of(const Graphs &graphs, i64 sample, i64 number, const i32 *labels) {
  i64 variable = graphs.starts[sample] + number, past = variable - graphs.starts[sample + 1];
  if (past < 0) return {labels[variable] >= 0, graphs.value_starts[variable] + labels[variable], -1, 1};
  i64 factor = graphs.factor_starts[sample] + past;
  bool is_labelled;
  i64 entry = entry_of(graphs, factor, labels, is_labelled);
  return {is_labelled, entry, factor, graphs.weights ? graphs.weights[factor] : 1};
}

/* The energy of each span's terms. */
KERNEL ebm_energies(i64 count, const i64 *spans, GRAPH_PARAMETERS, const i8 *active, const i32 *labels,
                    double *sums) {
  const Graphs graphs = THE_GRAPHS;
  FOR_EACH(thread, count * WARP) {
    const Span span = ((const Span *)spans)[thread / WARP];
    double sum = 0;
    for (i64 n = span.first + lane_number(); n < span.end && active[span.sample]; n += WARP) {
      Term term = term_of(graphs, span.sample, n, labels);
      if (term.is_labelled) sum += (double)term.weight * energies[term.entry];
    }
    sum = warp_sum(sum);
    if (lane_number() == 0) sums[thread / WARP] = sum;
  }
}

/* Adds each sample's weight to the gradient of every entry that its configuration reads. */
KERNEL ebm_add_configuration(i64 count, const i64 *spans, GRAPH_PARAMETERS, const i32 *labels,
                             const double *sample_weights, GRADIENT_PARAMETERS) {
  const Graphs graphs = THE_GRAPHS;
  FOR_EACH(thread, count * WARP) {
    const Span span = ((const Span *)spans)[thread / WARP];
    double mass = sample_weights[span.sample];
    i64 variables = starts[span.sample + 1] - starts[span.sample];
    i64 end = has_tables ? span.end : min(span.end, variables);
    for (i64 n = span.first + lane_number(); n < end && mass != 0; n += WARP) {
      Term term = term_of(graphs, span.sample, n, labels);
      if (!term.is_labelled) continue;
      atomicAdd(to_energies + term.entry, mass * term.weight);
      if (term.factor >= 0 && to_weights) to_weights[term.factor] += mass * energies[term.entry];
    }
  }
}

/* Where each factor's table starts once its fixed variables have their labels. */
KERNEL ebm_place_factors(i64 count, GRAPH_PARAMETERS, const i32 *fixed, i64 *factor_at) {
  const Graphs graphs = THE_GRAPHS;
  bool is_labelled;
  FOR_EACH(factor, count) factor_at[factor] = entry_of(graphs, factor, fixed, is_labelled);
}

#endif
