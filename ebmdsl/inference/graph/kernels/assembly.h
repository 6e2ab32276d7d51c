/* Small graphs in one native call: the terms' tables as factor graphs, and exact elimination on them, for the sets
 * `all` and `truth`. It does what solver.py and exact.py do, and defines what native_solver.h declares.
 *
 * A graph's variables are the layout's positions. The kernels of exact.h are another library, and are called through
 * their addresses. A sample whose elimination would not be quick keeps the value NaN, so that Python takes over. */
#ifndef EBM_GRAPH_ASSEMBLY_H
#define EBM_GRAPH_ASSEMBLY_H

#include "../../native_solver.h"
#include "configurations.h"
#include "exact_tables.h"

/* The order of the settings; see assembly.py. The first two are limits for one sample. */
enum { MOST_STEPS, MOST_MESSAGE_ENTRIES, MAKE_PLAN, FREE_PLAN, ELIMINATE, ELIMINATE_BACKWARD };
typedef int MakePlan(const Shape *, double, double, double, double *, int64_t *);
typedef int FreePlan(void *);
typedef int Eliminate(const Graphs *, const Question *, double, double, real *, int8_t *, int32_t *, double *);
typedef int EliminateBackward(const Graphs *, const Question *, double, double, real *, int8_t *, int32_t *, double *,
                              const Gradient *);
#define KERNEL(type, slot) ((type *)(uintptr_t)problem->settings[slot])

#define MOST_KEPT_ENTRIES (1 << 24) /* of the messages; without them, the backward pass eliminates again */

struct Problem {
  Scratch *scratch;
  const uint64_t *settings;
  const Layout *layout;
  const Summand *summands;
  int64_t count, entries; /* of the summands, and of the graphs' energies */
  int64_t **positions;    /* by summand, [arity, instances] */
  int64_t *table_starts;  /* by summand, where its table lies among the energies if it has two slots or more */
  int32_t *arities;       /* by factor */
  Graphs graphs;
  double *offsets, *offset_gradients; /* [samples]: from the terms that read no variable */
  Gradient gradient;                  /* its arrays, and `offset_gradients`, are NULL until a query adds to them */
};

struct Pass {
  Question question;
  double beta;
  real *saved;
  int8_t *is_scaled;
  int32_t *labels;
};

/* Lists the factors of two slots or more, by sample. Returns 0 if one reads a variable twice. */
static int list_factors(Problem *problem) {
  Scratch *scratch = problem->scratch;
  const int64_t samples = problem->layout->samples;
  int64_t *starts = TAKE_ZEROS(scratch, int64_t, samples + 2), *slots = TAKE_ZEROS(scratch, int64_t, samples + 2);
  for (const Summand *each = problem->summands; each < problem->summands + problem->count; each++)
    for (int64_t at = 0; each->table->arity > 1 && at < each->table->instances; at++)
      starts[each->table->samples[at] + 2]++, slots[each->table->samples[at] + 2] += each->table->arity;
  /* Entry n + 1 is sample n's next free place, and so ends as the start of the sample after it. */
  for (int64_t n = 2; n < samples + 2; n++) starts[n] += starts[n - 1], slots[n] += slots[n - 1];
  const int64_t factors = starts[samples + 1];
  int64_t *slot_starts = TAKE(scratch, int64_t, factors + 1), *table_at = TAKE(scratch, int64_t, factors);
  int32_t *scopes = TAKE(scratch, int32_t, slot_starts[factors] = slots[samples + 1]);
  problem->arities = TAKE(scratch, int32_t, factors);
  for (int64_t n = 0; n < problem->count; n++) {
    const Table *table = problem->summands[n].table;
    for (int64_t at = 0; table->arity > 1 && at < table->instances; at++) {
      const int64_t sample = table->samples[at], factor = starts[sample + 1]++;
      int32_t *scope = scopes + (slot_starts[factor] = slots[sample + 1]);
      slots[sample + 1] += problem->arities[factor] = (int32_t)table->arity;
      table_at[factor] = problem->table_starts[n] + (table->is_shared ? 0 : table->entries / table->instances * at);
      for (int64_t slot = 0; slot < table->arity; slot++) {
        scope[slot] = (int32_t)problem->positions[n][slot * table->instances + at];
        for (int64_t before = 0; before < slot; before++)
          if (scope[before] == scope[slot]) return 0;
      }
    }
  }
  Graphs *graphs = &problem->graphs;
  graphs->factor_starts = starts, graphs->slot_starts = slot_starts;
  graphs->scopes = scopes, graphs->table_at = table_at;
  return 1;
}

/* Adds a summand's table to the graphs' energies; or with `is_backward`, their gradients to its cotangent. */
INLINE void exchange(Problem *problem, int64_t number, int is_backward) {
  const Table *table = problem->summands[number].table;
  const real scale = problem->summands[number].scale;
  const int is_whole = table->arity > 1; /* so that it has a place of its own */
  const int64_t size = is_whole ? table->entries : table->arity ? problem->layout->variables[*table->variables].width : 1;
  for (int64_t row = 0; row < (is_whole ? 1 : table->instances); row++) {
    const int64_t from = table->is_shared ? 0 : row * size;
    if (!table->arity) {
      if (is_backward) table->cotangent[from] += (real)(scale * problem->offset_gradients[table->samples[row]]);
      else problem->offsets[table->samples[row]] += scale * table->values[from];
      continue;
    }
    const int64_t to =
        is_whole ? problem->table_starts[number] : problem->graphs.value_starts[problem->positions[number][row]];
    if (!is_backward) {
      real *energies = (real *)problem->graphs.energies + to;
      for (int64_t at = 0; at < size; at += LANES) {
        const vec before = is_whole ? splat(0) : load_first(energies + at, size - at);
        store_first(energies + at, before + scale * load_first(table->values + from + at, size - at), size - at);
      }
      continue;
    }
    real *restrict sums = table->cotangent + from;
    const double *restrict gradient = problem->gradient.energies + to;
    int64_t at = 0;
    for (; at + 8 <= size; at += 8)
      for (int n = 0; n < 8; n++) sums[at + n] += scale * (real)gradient[at + n];
    for (; at < size; at++) sums[at] += scale * (real)gradient[at];
  }
}

static Problem *open_problem(Scratch *scratch, const uint64_t *settings, const Layout *layout, const Summand *summands,
                             int64_t count, const Extras *extras) {
  (void)extras;
  Problem *problem = TAKE(scratch, Problem, 1);
  int32_t *counts = TAKE(scratch, int32_t, layout->size);
  int64_t *value_starts = TAKE_ZEROS(scratch, int64_t, layout->size + 1);
  *problem = (Problem){.scratch = scratch, .settings = settings, .layout = layout, .summands = summands, .count = count,
                       .graphs = {layout->samples, layout->starts, counts, .value_starts = value_starts}};
  for (int64_t n = 0; n < layout->variable_count; n++) {
    const int64_t elements = layout->positions ? layout->first_elements[n][layout->samples] : layout->size;
    for (int64_t at = 0; at < elements; at++)
      counts[layout->positions ? layout->positions[n][at] : at] = (int32_t)layout->variables[n].width;
  }
  for (int64_t at = 0; at < layout->size; at++) value_starts[at + 1] = value_starts[at] + counts[at];
  problem->entries = value_starts[layout->size];
  problem->positions = TAKE(scratch, int64_t *, count), problem->table_starts = TAKE(scratch, int64_t, count);
  for (int64_t n = 0; n < count; n++) {
    const Table *table = summands[n].table;
    const int64_t instances = table->instances;
    problem->positions[n] = TAKE(scratch, int64_t, table->arity * instances);
    for (int64_t slot = 0; slot < table->arity; slot++)
      memcpy(problem->positions[n] + slot * instances,
             locate(scratch, layout, table->variables[slot], table->samples, table->elements[slot], instances),
             instances * sizeof(int64_t));
    problem->table_starts[n] = problem->entries, problem->entries += table->arity > 1 ? table->entries : 0;
  }
  if (!list_factors(problem)) return NULL;
  real *energies = TAKE(scratch, real, problem->entries);
  problem->graphs.energies = memset(energies, 0, value_starts[layout->size] * sizeof(real));
  problem->offsets = TAKE_ZEROS(scratch, double, layout->samples);
  for (int64_t n = 0; n < count; n++) exchange(problem, n, 0);
  return problem;
}

/* A sample's graph without its tables, in which a clamped variable has one value. */
static Shape shape_of(const Problem *problem, int64_t sample, const int32_t *fixed) {
  const Graphs *graphs = &problem->graphs;
  const int64_t first = graphs->starts[sample], variables = graphs->starts[sample + 1] - first;
  const int64_t *factors = graphs->factor_starts + sample, slot = graphs->slot_starts[factors[0]];
  const int64_t slots = graphs->slot_starts[factors[1]] - slot;
  int32_t *counts = TAKE(problem->scratch, int32_t, variables), *scopes = TAKE(problem->scratch, int32_t, slots);
  for (int64_t n = 0; n < variables; n++) counts[n] = fixed[first + n] < 0 ? graphs->counts[first + n] : 1;
  for (int64_t n = 0; n < slots; n++) scopes[n] = (int32_t)(graphs->scopes[slot + n] - first);
  return (Shape){variables, factors[1] - factors[0], counts, problem->arities + factors[0], scopes,
                 TAKE_ZEROS(problem->scratch, int8_t, variables)};
}

static int have_one_shape(const Shape *a, const Shape *b) {
  if (a->variables != b->variables || a->factors != b->factors) return 0;
  int64_t slots = 0;
  for (int64_t n = 0; n < a->factors; n++) slots += a->arities[n];
  return !memcmp(a->counts, b->counts, a->variables * sizeof(int32_t)) &&
         !memcmp(a->arities, b->arities, a->factors * sizeof(int32_t)) &&
         !memcmp(a->scopes, b->scopes, slots * sizeof(int32_t));
}

/* NULL if elimination would not be quick. */
static const Plan *plan_for(const Problem *problem, const Shape *shape) {
  const double steps = problem->settings[MOST_STEPS], entries = problem->settings[MOST_MESSAGE_ENTRIES];
  double cost[3];
  int64_t found[2] = {0};
  if (KERNEL(MakePlan, MAKE_PLAN)(shape, entries, INFINITY, steps, cost, found)) longjmp(*problem->scratch->failure, 1);
  void *made = (void *)(intptr_t)found[0];
  if (!made) return NULL;
  const Plan *plan = memcpy(TAKE(problem->scratch, int64_t, found[1]), made, found[1] * sizeof(int64_t));
  KERNEL(FreePlan, FREE_PLAN)(made);
  return cost[1] < steps ? plan : NULL;
}

static Pass *reduce(Problem *problem, int64_t over, double beta, int is_differentiable, double *values,
                    int32_t *labels) {
  Scratch *scratch = problem->scratch;
  const Layout *layout = problem->layout;
  int32_t *fixed = TAKE(scratch, int32_t, layout->size);
  const Plan **plans = TAKE_ZEROS(scratch, const Plan *, layout->samples), *plan = NULL;
  int8_t *is_clamped = TAKE(scratch, int8_t, layout->samples);
  Pass *pass = TAKE(scratch, Pass, 1);
  *pass = (Pass){{.plans = plans, .fixed = fixed}, beta, NULL, TAKE_ZEROS(scratch, int8_t, layout->samples), labels};
  values[0] = NAN;
  Shape last = {0};
  int64_t entries = 0;
  for (int64_t sample = 0; sample < layout->samples; sample++) {
    is_clamped[sample] = 1;
    for (int64_t at = layout->starts[sample]; at < layout->starts[sample + 1]; at++) {
      fixed[at] = over == QUERY_TRUTH && layout->given[at] >= 0 ? layout->given[at] : -1;
      if (fixed[at] >= problem->graphs.counts[at]) return pass;
      is_clamped[sample] &= fixed[at] >= 0, labels[at] = fixed[at] < 0 ? 0 : fixed[at];
    }
    if (is_clamped[sample]) continue;
    const Shape shape = shape_of(problem, sample, fixed);
    if ((!plan || !have_one_shape(&shape, &last)) && !(plan = plan_for(problem, &shape))) return pass;
    last = shape, plans[sample] = plan, entries += plan->entries;
  }
  if (is_differentiable && beta < INF && entries <= MOST_KEPT_ENTRIES)
    pass->saved = TAKE(scratch, real, entries + LINE_BYTES / sizeof(real));
  ebm_energies(&problem->graphs, is_clamped, labels, values);
  if (plan && KERNEL(Eliminate, ELIMINATE)(&problem->graphs, &pass->question, beta, INFINITY, pass->saved,
                                           pass->is_scaled, labels, values))
    return NULL;
  for (int64_t sample = 0; sample < layout->samples; sample++) values[sample] += problem->offsets[sample];
  return pass;
}

/* Adds a query's marginals, times a weight for each sample. Returns 0 on failure. */
static int add_marginals(const Problem *problem, const Pass *pass, const double *weights, const Gradient *gradient) {
  const int64_t samples = problem->layout->samples;
  double *of_sums = TAKE(problem->scratch, double, samples), *of_minima = TAKE(problem->scratch, double, samples);
  int has_sums = 0;
  for (int64_t sample = 0; sample < samples; sample++) {
    const int is_sum = pass->beta < INF && pass->question.plans[sample];
    of_sums[sample] = is_sum ? weights[sample] : 0, of_minima[sample] = is_sum ? 0 : weights[sample];
    has_sums |= is_sum;
  }
  ebm_add_configuration(&problem->graphs, pass->labels, of_minima, gradient);
  int32_t *workspace = TAKE_ZEROS(problem->scratch, int32_t, problem->layout->size);
  return !has_sums || !KERNEL(EliminateBackward, ELIMINATE_BACKWARD)(&problem->graphs, &pass->question, pass->beta,
                                                                     INFINITY, pass->saved, pass->is_scaled, workspace,
                                                                     of_sums, gradient);
}

static int reduce_backward(Problem *problem, const Pass *pass, const double *weights) {
  if (!problem->offset_gradients) {
    problem->offset_gradients = TAKE_ZEROS(problem->scratch, double, problem->layout->samples);
    problem->gradient = (Gradient){1, TAKE_ZEROS(problem->scratch, double, problem->entries), NULL};
  }
  for (int64_t sample = 0; sample < problem->layout->samples; sample++)
    problem->offset_gradients[sample] += weights[sample];
  return add_marginals(problem, pass, weights, &problem->gradient);
}

static void add_cotangents(Problem *problem) {
  for (int64_t n = 0; n < problem->count && problem->offset_gradients; n++) {
    Table *table = problem->summands[n].table;
    if (!problem->summands[n].has_gradient) continue;
    if (!table->cotangent) table->cotangent = TAKE_ZEROS(problem->scratch, real, table->entries);
    exchange(problem, n, 1);
  }
}

static int find_marginals(Problem *problem, const Pass *pass, real *rows) {
  const Layout *layout = problem->layout;
  const int64_t *starts = problem->graphs.value_starts;
  const Gradient found = {0, TAKE_ZEROS(problem->scratch, double, starts[layout->size]), NULL};
  double *ones = TAKE(problem->scratch, double, layout->samples);
  for (int64_t sample = 0; sample < layout->samples; sample++) ones[sample] = 1;
  if (!add_marginals(problem, pass, ones, &found)) return 0;
  memset(rows, 0, layout->size * layout->widest * sizeof *rows);
  for (int64_t at = 0; at < layout->size; at++, rows += layout->widest)
    for (int64_t value = starts[at]; value < starts[at + 1]; value++)
      rows[value - starts[at]] = found.energies[value] < 1 ? (real)found.energies[value] : 1;
  return 1;
}

#endif
