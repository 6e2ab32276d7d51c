/* Within a native call on graphs: the methods for the samples that elimination does not serve. It chooses among the
 * kernels' runs as `minimise` in minimum.py and `approximate` in soft.py do, and centres tables as centring.py does.
 *
 * A mask has a bool for each sample, and is NULL if none is marked. */
#ifndef EBM_GRAPH_ASSEMBLY_METHODS_H
#define EBM_GRAPH_ASSEMBLY_METHODS_H

#include "assembly_plans.h"

#define BRIEF_SWEEPS 200
#define SEARCH_EFFORT 200000000
#define BRIEF_EFFORT 20000000
#define MOST_CELLS_A_SLOT 4 /* as in native.py */

/* The order of `_METHODS` in assembly.py. */
enum { TRWS, MIN_SUM, EXPANSION, ANNEALING, SUM_PRODUCT, TREE_REWEIGHTED, MEAN_FIELD, NO_METHOD };

/* Mirrors the Python class `Choice`. */
typedef struct {
  int64_t eliminates, cuts, method, is_automatic;
} Choice;

/* The graphs with a constant taken off each table that lies wholly on one side of 0, and what their tables show. */
typedef struct {
  Graphs graphs;
  double *offsets;              /* [samples]; NULL until `centre` has run */
  real *shifts;                 /* by factor, if the graphs have weights */
  int8_t *is_integer, *is_flat; /* [samples]: whether all energies differ by integers; whether all finite ones tie */
} Centred;

struct Problem {
  Wiring wiring;
  Centred centred;
  const Settings *settings;
  const Routing *routing;
};

/* The state of one query. */
struct Pass {
  double beta;
  Incumbents best;
  int64_t *methods; /* [samples]: a bit for each method that left the value approximate */
  Question question;
  real *saved;
  int8_t *is_scaled;
  /* For belief propagation and then for mean field: the sweeper, and the mask of the samples that it has served. */
  void *sweepers[2];
  const int8_t *swept[2];
  struct Pass *ceiling; /* the query over `truth`, whose value stands in where `is_capped` */
  int8_t *is_capped;
};

#define OPEN_PROBLEM           \
  Wiring *w = &problem->wiring; \
  __attribute__((unused)) const Settings *settings = problem->settings

/* The mask of the samples that meet a condition on `sample`. */
#define WHERE(condition)                                                  \
  __extension__({                                                         \
    int8_t *mask_ = TAKE(w->scratch, int8_t, w->layout->samples), any_ = 0; \
    EACH_SAMPLE any_ |= mask_[sample] = !!(condition);                    \
    any_ ? mask_ : NULL;                                                  \
  })
#define STILL_OPEN(chosen, condition) WHERE((chosen)[sample] && !pass->best.exact[sample] && (condition))
#define EACH_IN(mask) EACH_SAMPLE if ((mask)[sample])

static const Effort USUAL_EFFORT = {.polish = 1, .damping = -1, .tolerance = -1, .seconds = INFINITY};

/* What `centre` finds of one table. */
typedef struct {
  real shift;
  int is_integer, is_flat;
} Measured;

static Measured centre_table(Problem *problem, int64_t start, int64_t size, int may_shift) {
  OPEN_PROBLEM;
  const real *table = w->graphs.energies + start;
  const Extremes ends = finite_extremes(table, size);
  Measured found = {!may_shift ? 0 : ends.least > 0 ? ends.least : fmin(ends.most, 0), 1, ends.least == ends.most};
  for (int64_t at = 0; at < size && found.is_integer; at++)
    found.is_integer = (double)table[at] - ends.least == floor((double)table[at] - ends.least);
  if (!found.shift) return found;
  Graphs *graphs = &problem->centred.graphs;
  if (graphs->energies == w->graphs.energies)
    graphs->energies = memcpy(TAKE(w->scratch, real, w->entries), graphs->energies, w->entries * sizeof(real));
  for (int64_t at = 0; at < size; at++) ((real *)graphs->energies)[start + at] -= found.shift;
  return found;
}

static const Centred *centre(Problem *problem) {
  OPEN_PROBLEM;
  Centred *centred = &problem->centred;
  if (centred->offsets) return centred;
  const Graphs *graphs = &w->graphs;
  const int64_t samples = graphs->samples, factors = graphs->factor_starts[samples];
  /* Laying stencils out takes a number for each variable and stencil, which is wasteful if most have few factors. */
  const int is_dense = graphs->stencil_count * w->layout->size <= MOST_CELLS_A_SLOT * 2 * factors;
  *centred = (Centred){is_dense ? *graphs : *listed_graphs(w), TAKE_ZEROS(w->scratch, double, samples),
                       graphs->weights ? TAKE(w->scratch, real, factors) : NULL,
                       memset(TAKE(w->scratch, int8_t, samples), 1, samples),
                       memset(TAKE(w->scratch, int8_t, samples), 1, samples)};
  EACH_JOINT(joint) {
    Measured table = {0};
    EACH_SAMPLE for (int64_t at = joint->firsts[sample]; at < joint->firsts[sample + 1]; at++) {
      const int64_t f = joint->first_factors[sample] + at - joint->firsts[sample];
      if (!at || !joint->is_shared) table = centre_table(problem, table_of(joint, at), joint->size, 1);
      const real weight = weight_of(graphs, f);
      centred->offsets[sample] += (double)table.shift * weight;
      centred->is_integer[sample] &= table.is_integer && weight == floor(weight);
      centred->is_flat[sample] &= table.is_flat;
      if (centred->shifts) centred->shifts[f] = table.shift;
    }
  }
  /* The kernels take the least of a variable's unary energies off by themselves, and add those up in double. */
  EACH_SAMPLE for (int64_t v = graphs->starts[sample]; v < graphs->starts[sample + 1]; v++) {
    if (!(EBM_DOUBLE || centred->is_integer[sample] || centred->is_flat[sample])) break;
    const Measured table = centre_table(problem, graphs->value_starts[v], graphs->counts[v], EBM_DOUBLE);
    centred->offsets[sample] += table.shift;
    centred->is_integer[sample] &= table.is_integer, centred->is_flat[sample] &= table.is_flat;
  }
  return centred;
}

/* Takes the chosen samples' values and bounds from the centred graphs to the true ones. */
static void uncentre(Problem *problem, Pass *pass, const int8_t *chosen) {
  OPEN_PROBLEM;
  EACH_IN(chosen)
    pass->best.values[sample] += problem->centred.offsets[sample],
    pass->best.bounds[sample] += problem->centred.offsets[sample];
}

/* Whether some factor of the sample has the same variables as another. Python adds such factors up. */
static int repeats_a_scope(Wiring *w, int64_t sample) {
  const Graphs *graphs = &w->graphs;
  if (graphs->stencils) return 0;
  uint64_t size = 1;
  while (size < 3 * (uint64_t)(graphs->factor_starts[sample + 1] - graphs->factor_starts[sample])) size *= 2;
  uint64_t *seen = TAKE_ZEROS(w->scratch, uint64_t, size);
  for (int64_t f = graphs->factor_starts[sample]; f < graphs->factor_starts[sample + 1]; f++) {
    uint64_t hash = 1, at;
    for (int64_t slot = graphs->slot_starts[f]; slot < graphs->slot_starts[f + 1]; slot++)
      hash += random_bits(0, graphs->scopes[slot]);
    for (at = hash & (size - 1); seen[at]; at = (at + 1) & (size - 1))
      if (seen[at] == hash) return 1;
    seen[at] = hash;
  }
  return 0;
}

/* A sweeper on the centred graphs, which is closed when the driver turns to other samples. */
typedef struct {
  void *handle;
  Facts *facts;
} Sweeping;

static Sweeping open_sweeper(Problem *problem, const Pass *pass, const int8_t *chosen) {
  OPEN_PROBLEM;
  const Graphs *graphs = &centre(problem)->graphs;
  void **handle = release_later(w->scratch, (int (*)(void *))kernel_address(w, settings, CLOSE));
  Facts *facts = TAKE_ZEROS(w->scratch, Facts, graphs->samples);
  RUN_KERNEL(OPEN, (const Graphs *, const int32_t *, const int8_t *, int64_t, Facts *, void **), graphs,
             pass->best.fixed, chosen, 1, facts, handle);
  return (Sweeping){*handle, facts};
}

/* Minima. */

static int has_only_pairs(const Graphs *graphs, int64_t sample) {
  const int64_t *factors = graphs->factor_starts + sample;
  return first_slot_of(graphs, factors[1]) - first_slot_of(graphs, factors[0]) == 2 * (factors[1] - factors[0]);
}

static int has_binary_pairs(const Graphs *graphs, int64_t sample) {
  for (int64_t v = graphs->starts[sample]; v < graphs->starts[sample + 1]; v++)
    if (graphs->counts[v] > 2) return 0;
  return has_only_pairs(graphs, sample);
}

/* One minimum cut solves the samples that are binary and submodular. */
static void exact_cut(Problem *problem, Pass *pass, const int8_t *chosen) {
  OPEN_PROBLEM;
  if (!(chosen = STILL_OPEN(chosen, has_binary_pairs(&w->graphs, sample)))) return;
  int32_t *labels = TAKE_ZEROS(w->scratch, int32_t, w->layout->size);
  int8_t *is_solved = TAKE_ZEROS(w->scratch, int8_t, w->layout->samples);
  RUN_KERNEL(EXPAND, (const Graphs *, const int32_t *, const int8_t *, int64_t, int64_t, int32_t *, int8_t *),
             &w->graphs, pass->best.fixed, chosen, 1, 1, labels, is_solved);
  EACH_IN(is_solved) update_incumbent(&w->graphs, sample, labels, &pass->best), settle(&pass->best, sample);
}

/* One of the runs that improve the incumbents, on the samples of a mask. */
static void run_search(Problem *problem, Pass *pass, int kernel, Sweeping sweeper, const int8_t *chosen,
                       Effort effort) {
  OPEN_PROBLEM;
  if (chosen)
    RUN_KERNEL(kernel, (void *, const int8_t *, const Effort *, const Incumbents *), sweeper.handle, chosen, &effort,
               &pass->best);
}

static int32_t *copy_of_labels(const Wiring *w, const Pass *pass) {
  return memcpy(TAKE(w->scratch, int32_t, w->layout->size), pass->best.labels, w->layout->size * sizeof(int32_t));
}

static void offer_labels(Problem *problem, Pass *pass, Sweeping sweeper, const int8_t *chosen, int32_t *labels,
                         int64_t polish) {
  OPEN_PROBLEM;
  if (chosen && polish) RUN_KERNEL(DESCEND, (void *, const int8_t *, int32_t *), sweeper.handle, chosen, labels);
  if (chosen) EACH_IN(chosen) update_incumbent(&problem->centred.graphs, sample, labels, &pass->best);
}

/* Backtracking search for an allowed configuration. With `any_is_best`, one that is found is a minimum. */
static void backtrack(Problem *problem, Pass *pass, Sweeping sweeper, const int8_t *chosen, int any_is_best) {
  OPEN_PROBLEM;
  if (!chosen) return;
  int32_t *labels = copy_of_labels(w, pass);
  int8_t *results = TAKE_ZEROS(w->scratch, int8_t, w->layout->samples);
  RUN_KERNEL(SATISFY, (void *, const int8_t *, int64_t, int32_t *, int8_t *), sweeper.handle, chosen,
             any_is_best ? BRIEF_EFFORT : SEARCH_EFFORT, labels, results);
  const int8_t *found = WHERE(results[sample] == FOUND);
  offer_labels(problem, pass, sweeper, found, labels, !any_is_best && settings->effort.polish);
  EACH_IN(results) if (any_is_best || results[sample] == NONE_EXISTS) settle(&pass->best, sample);
}

/* Marks as exact what the bounds prove. Energies that differ by an integer do so by at least 1. */
static void close_gaps(Problem *problem, Pass *pass, const int8_t *chosen) {
  OPEN_PROBLEM;
  const Incumbents *best = &pass->best;
  EACH_IN(chosen)
    if (best->values[sample] <= fmax(best->unbeatable[sample], best->bounds[sample]) ||
        (best->values[sample] - best->bounds[sample] < 1 && problem->centred.is_integer[sample]))
      settle(best, sample);
}

static void credit(const Wiring *w, Pass *pass, const int8_t *chosen, int method) {
  EACH_IN(chosen) if (!pass->best.exact[sample]) pass->methods[sample] |= 1 << method;
}

/* TRW-S, and then annealing or loopy min-sum where the bound stays loose. */
static void search_automatically(Problem *problem, Pass *pass, Sweeping sweeper, const int8_t *chosen) {
  OPEN_PROBLEM;
  const Incumbents *best = &pass->best;
  const int8_t *puzzles = WHERE(chosen[sample] && sweeper.facts[sample].has_inf && problem->centred.is_flat[sample]);
  backtrack(problem, pass, sweeper, puzzles, 1);
  run_search(problem, pass, RUN_TRWS, sweeper, STILL_OPEN(chosen, 1), settings->effort);
  close_gaps(problem, pass, chosen);
  Effort effort = USUAL_EFFORT;
  effort.polish = settings->effort.polish, effort.seed = settings->effort.seed;
  const int8_t *frustrated =
      STILL_OPEN(chosen, best->values[sample] < INFINITY && has_wide_gap(&w->graphs, sample, sweeper.facts, best));
  for (int are_spins = 0; frustrated && are_spins < 2; are_spins++) {
    effort.iterations = are_spins ? 0 : BRIEF_SWEEPS;
    const int8_t *alike = WHERE(frustrated[sample] && has_binary_pairs(&w->graphs, sample) == are_spins);
    run_search(problem, pass, RUN_ANNEALING, sweeper, alike, effort);
  }
  if (frustrated) credit(w, pass, frustrated, ANNEALING);
  const int8_t *lost = STILL_OPEN(chosen, best->values[sample] == INFINITY);
  if (!lost) return;
  run_search(problem, pass, RUN_MIN_SUM, open_sweeper(problem, pass, lost), lost, effort);
  EACH_IN(lost) best->converged[sample] = best->exact[sample];
}

/* The approximate minimum of the chosen samples, which have no incumbents yet. Returns 0 to leave them to Python. */
static int approximate_minimum(Problem *problem, Pass *pass, const int8_t *chosen, Choice choice) {
  OPEN_PROBLEM;
  const Sweeping sweeper = open_sweeper(problem, pass, chosen);
  if (choice.is_automatic) {
    search_automatically(problem, pass, sweeper, chosen);
  } else if (choice.method == EXPANSION) {
    if (WHERE(chosen[sample] && !has_only_pairs(&w->graphs, sample))) return 0;
    RUN_KERNEL(RUN_EXPANSION, (const Graphs *, const int8_t *, const Effort *, const Incumbents *, int32_t *),
               &problem->centred.graphs, chosen, &settings->effort, &pass->best, copy_of_labels(w, pass));
    offer_labels(problem, pass, sweeper, chosen, copy_of_labels(w, pass), settings->effort.polish);
  } else {
    const int kernel = choice.method == TRWS ? RUN_TRWS : choice.method == MIN_SUM ? RUN_MIN_SUM : RUN_ANNEALING;
    run_search(problem, pass, kernel, sweeper, chosen, settings->effort);
  }
  backtrack(problem, pass, sweeper, STILL_OPEN(chosen, pass->best.values[sample] == INFINITY), 0);
  close_gaps(problem, pass, chosen), credit(w, pass, chosen, choice.method), uncentre(problem, pass, chosen);
  return 1;
}

/* Soft minima. */

static void sum_product(Problem *problem, Pass *pass, Sweeping sweeper, const int8_t *chosen, int is_reweighted,
                        const Effort *effort) {
  OPEN_PROBLEM;
  const Incumbents *best = &pass->best;
  if (is_reweighted) RUN_KERNEL(REWEIGHT, (void *, const int8_t *), sweeper.handle, chosen);
  RUN_KERNEL(RUN_LOOPY, (void *, const int8_t *, double, const Effort *, int8_t *, int8_t *), sweeper.handle, chosen,
             pass->beta, effort, best->converged, best->exact);
  if (is_reweighted) RUN_KERNEL(COLLECT, (void *, const int8_t *, double), sweeper.handle, chosen, pass->beta);
  RUN_KERNEL(BETHE, (void *, const int8_t *, double, double *), sweeper.handle, chosen, pass->beta, best->values);
  EACH_IN(chosen) if (is_reweighted || best->exact[sample]) best->bounds[sample] = best->values[sample];
  pass->sweepers[0] = sweeper.handle, pass->swept[0] = chosen;
}

/* The approximate free energy of the chosen samples. Returns 0 to leave them to Python. */
static int approximate_sum(Problem *problem, Pass *pass, const int8_t *chosen, Choice choice) {
  OPEN_PROBLEM;
  const Sweeping sweeper = open_sweeper(problem, pass, chosen);
  if (choice.method != MEAN_FIELD) {
    sum_product(problem, pass, sweeper, chosen, choice.method == TREE_REWEIGHTED, &settings->effort);
  } else {
    const int8_t *forests = WHERE(chosen[sample] && choice.is_automatic && sweeper.facts[sample].is_forest);
    const int8_t *others = WHERE(chosen[sample] && !(forests && forests[sample]));
    if (others && WHERE(others[sample] && sweeper.facts[sample].has_inf)) return 0; /* it must start from a minimum */
    if (forests) sum_product(problem, pass, open_sweeper(problem, pass, forests), forests, 0, &USUAL_EFFORT);
    if (others) {
      RUN_KERNEL(START_MEAN_FIELD, (void *, const int8_t *, const int32_t *), sweeper.handle, others, NULL);
      RUN_KERNEL(RUN_MEAN_FIELD, (void *, const int8_t *, double, const Effort *, int8_t *), sweeper.handle, others,
                 pass->beta, &settings->effort, pass->best.converged);
      RUN_KERNEL(MEAN_FIELD_VALUE, (void *, const int8_t *, double, double *), sweeper.handle, others, pass->beta,
                 pass->best.values);
      pass->sweepers[1] = sweeper.handle, pass->swept[1] = others;
    }
  }
  credit(w, pass, chosen, choice.method), uncentre(problem, pass, chosen);
  return 1;
}

/* Adds the marginals that `approximate_sum` has found, times a weight for each sample. */
static void add_approximate_marginals(Problem *problem, const Pass *pass, const double *weights,
                                      const Gradient *gradient) {
  OPEN_PROBLEM;
  for (int n = 0; n < 2; n++) {
    const int8_t *active = pass->swept[n] ? WHERE(pass->swept[n][sample] && weights[sample] != 0) : NULL;
    if (!active) continue;
    if (n) RUN_KERNEL(ADD_MEAN_FIELD, (void *, const int8_t *, const double *, const Gradient *), pass->sweepers[n],
                      active, weights, gradient);
    else RUN_KERNEL(ADD_BELIEFS, (void *, const int8_t *, double, const double *, const Gradient *), pass->sweepers[n],
                    active, pass->beta, weights, gradient);
    if (gradient->weights) EACH_IN(active)
      for (int64_t f = w->graphs.factor_starts[sample]; f < w->graphs.factor_starts[sample + 1]; f++)
        gradient->weights[f] += weights[sample] * problem->centred.shifts[f];
  }
}

#endif
