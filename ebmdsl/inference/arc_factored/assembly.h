/* Trees in one native call: adding the terms' tables up, summing the labels out of each arc, and the way back. It does
 * what assembly.py and solver.py do for the sets `all` and `truth`, and defines what native_solver.h declares.
 *
 * An item is a word, and a column one of its heads. An item's *label* stands for the values of all other variables at
 * that item, row-major. The kernels are another library, and are called through their addresses. A sample that they
 * leave to log space keeps the value NaN, so that Python takes over. */
#ifndef EBM_ARC_ASSEMBLY_H
#define EBM_ARC_ASSEMBLY_H

#include "../native_solver.h"
#include "sentences.h"

/* The order of the settings; see `assembly_settings` in native.py. HEAD is the tree's number as a variable. */
enum { HEAD, IS_MULTIROOT, BEST, SCALED_SUMS };
typedef int Best(const Sentences *, double *, int64_t *);
typedef int Sums(const Sentences *, double, double *, double *);

/* Python's path takes a larger table, since it checks that there is memory for it. */
#define MOST_LABELLED_ARCS (1 << 25)

struct Problem {
  Scratch *scratch;
  const uint64_t *settings;
  const Layout *layout;
  const Summand *summands;
  int64_t count, head, items, width; /* `width` is the most columns of any item */
  int64_t labels, vectors;           /* how many labels there are, and the vectors that hold a number for each */
  int64_t *starts, *columns;         /* each sample's first item; each item's number of columns */
  int64_t **digits;                  /* by variable other than the head, its value in each label */
  double *constants, *arcs;          /* [samples]; [items, width]: from the terms that read no label */
  vec *labelled;                     /* [items, width, vectors], with inf after the labels; NULL without labels */
  double *constant_gradients, *arc_gradients; /* these three are NULL until a query adds to them */
  vec *labelled_gradients;
};

struct Pass {
  int64_t *heads, *labels; /* [items], of a minimum */
  double *marginals;       /* [items, width], of a soft minimum */
  vec *shares;             /* like `labelled`: each label's probability, given its arc */
};

INLINE int64_t position_of(const Problem *problem, int64_t variable, int64_t item) {
  return problem->layout->positions ? problem->layout->positions[variable][item] : item;
}

/* Where a table's entries lie within an instance's. */
typedef struct {
  int64_t size, head_step; /* `head_step` is 0 if it reads no head */
  int64_t *offsets;        /* for each label; NULL if it reads none */
  int is_contiguous;       /* whether those are 0, 1, 2 and so on */
} Indexing;

static Indexing indexing_of(const Problem *problem, const Table *table) {
  Indexing found = {.size = 1, .is_contiguous = 1};
  for (int64_t slot = table->arity - 1; slot >= 0; slot--) {
    const int64_t variable = table->variables[slot];
    if (variable == problem->head) {
      found.head_step = found.size;
    } else {
      if (!found.offsets) found.offsets = TAKE_ZEROS(problem->scratch, int64_t, problem->labels);
      for (int64_t l = 0; l < problem->labels; l++) found.offsets[l] += found.size * problem->digits[variable][l];
    }
    found.size *= problem->layout->variables[variable].width;
  }
  for (int64_t l = 0; found.offsets && l < problem->labels; l++) found.is_contiguous &= found.offsets[l] == l;
  return found;
}

/* Four numbers at a time, for rows whose type is not the kernels'. */
typedef real Reals __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));
typedef double Doubles __attribute__((vector_size(32), aligned(8), may_alias));

INLINE void add_to_doubles(double *to, const real *from, double scale, int64_t count) {
  int64_t n = 0;
  for (; n + 4 <= count; n += 4) *(Doubles *)(to + n) += scale * __builtin_convertvector(*(Reals *)(from + n), Doubles);
  for (; n < count; n++) to[n] += scale * from[n];
}

INLINE void add_to_reals(real *to, const double *from, double scale, int64_t count) {
  int64_t n = 0;
  for (; n + 4 <= count; n += 4) *(Reals *)(to + n) += __builtin_convertvector(scale * *(Doubles *)(from + n), Reals);
  for (; n < count; n++) to[n] += (real)(scale * from[n]);
}

/* Adds a summand's table to the problem's energies; or with `is_backward`, their gradients to its cotangent. */
INLINE void exchange(Problem *problem, const Summand *each, int is_backward) {
  const Table *table = each->table;
  const Indexing at = indexing_of(problem, table);
  const real scale = each->scale;
  for (int64_t instance = 0; instance < table->instances; instance++) {
    const int64_t sample = table->samples[instance];
    real *entries = is_backward ? table->cotangent : (real *)table->values;
    if (!table->is_shared) entries += instance * at.size;
    if (!table->arity) {
      if (is_backward) *entries += scale * (real)problem->constant_gradients[sample];
      else problem->constants[sample] += (double)scale * *entries;
      continue;
    }
    const int64_t item = problem->starts[sample] + table->elements[0][instance], arc = item * problem->width;
    if (!at.offsets && is_backward) add_to_reals(entries, problem->arc_gradients + arc, scale, problem->columns[item]);
    if (!at.offsets && !is_backward) add_to_doubles(problem->arcs + arc, entries, scale, problem->columns[item]);
    for (int64_t h = 0; at.offsets && h < problem->columns[item]; h++, entries += at.head_step) {
      vec *row = (is_backward ? problem->labelled_gradients : problem->labelled) + (arc + h) * problem->vectors;
      for (int64_t l = 0; at.is_contiguous && l < problem->labels; l += LANES) {
        const vec own = load_first(entries + l, problem->labels - l);
        if (is_backward) store_first(entries + l, own + scale * row[l / LANES], problem->labels - l);
        else row[l / LANES] += scale * own;
      }
      for (int64_t l = 0; !at.is_contiguous && l < problem->labels; l++) {
        if (is_backward) entries[at.offsets[l]] += scale * ((real *)row)[l];
        else ((real *)row)[l] += scale * entries[at.offsets[l]];
      }
    }
  }
}

/* An array like `labelled`, with 0 for each label and `padding` after them. It skips the columns that an item lacks. */
static vec *new_labelled(const Problem *problem, real padding) {
  const int64_t vectors = problem->vectors;
  const lane_bits in_last = (lane_bits)(problem->labels - (vectors - 1) * LANES);
  const vec last = blend((mask)(lane_numbers() < in_last), splat(0), splat(padding));
  vec *rows = TAKE(problem->scratch, vec, problem->items * problem->width * vectors);
  for (int64_t item = 0; item < problem->items; item++) {
    vec *own = memset(rows + item * problem->width * vectors, 0, problem->columns[item] * vectors * sizeof(vec));
    for (int64_t h = 1; h <= problem->columns[item]; h++) own[h * vectors - 1] = last;
  }
  return rows;
}

static Problem *open_problem(Scratch *scratch, const uint64_t *settings, const Layout *layout, const Summand *summands,
                             int64_t count, const Extras *extras) {
  (void)extras;
  const int64_t variables = layout->variable_count, head = settings[HEAD];
  Problem *problem = TAKE(scratch, Problem, 1);
  *problem = (Problem){.scratch = scratch, .settings = settings, .layout = layout, .summands = summands, .count = count,
                       .head = head, .items = layout->size / variables, .width = layout->variables[head].width,
                       .labels = 1};
  problem->starts = TAKE(scratch, int64_t, layout->samples + 1);
  problem->columns = TAKE(scratch, int64_t, problem->items);
  for (int64_t sample = 0; sample <= layout->samples; sample++) {
    const int64_t end = problem->starts[sample] = layout->starts[sample] / variables;
    for (int64_t first = sample ? problem->starts[sample - 1] : end, item = first; item < end; item++)
      problem->columns[item] = end - first + 1;
  }
  for (int64_t n = 0; n < variables; n++) problem->labels *= n == head ? 1 : layout->variables[n].width;
  problem->vectors = (problem->labels + LANES - 1) / LANES;
  if (problem->items * problem->width > MOST_LABELLED_ARCS / problem->labels) return NULL;
  problem->digits = TAKE(scratch, int64_t *, variables);
  for (int64_t n = variables - 1, step = 1; n >= 0; n--) {
    if (n == head) continue;
    problem->digits[n] = TAKE(scratch, int64_t, problem->labels);
    for (int64_t l = 0; l < problem->labels; l++) problem->digits[n][l] = l / step % layout->variables[n].width;
    step *= layout->variables[n].width;
  }
  problem->constants = TAKE_ZEROS(scratch, double, layout->samples);
  problem->arcs = TAKE_ZEROS(scratch, double, problem->items * problem->width);
  if (variables > 1) problem->labelled = new_labelled(problem, INF);
  for (int64_t n = 0; n < count; n++) exchange(problem, summands + n, 0);
  return problem;
}

/* Sets `barred`, which has a number for each label, to inf where that disagrees with the item's given values. */
static void bar_labels(const Problem *problem, int64_t item, vec *barred) {
  memset(barred, 0, problem->vectors * sizeof(vec));
  for (int64_t n = 0; n < problem->layout->variable_count; n++) {
    const int64_t given = problem->layout->given[position_of(problem, n, item)];
    for (int64_t l = 0; n != problem->head && given >= 0 && l < problem->labels; l++)
      if (problem->digits[n][l] != given) ((real *)barred)[l] = INF;
  }
}

/* The soft minimum over one arc's labels. Unless `shares` is NULL, it gets their probabilities. */
INLINE double sum_labels(const vec *row, const vec *barred, int64_t vectors, double beta, vec *shares) {
  vec minima = splat(INF), sums = splat(0);
  for (int64_t v = 0; v < vectors; v++) minima = vec_min(minima, row[v] + barred[v]);
  const real least = min_lanes(minima);
  if (beta == INF) return least;
  for (int64_t v = 0; v < vectors; v++) {
    const vec share = exp_or_zero((least - (row[v] + barred[v])) * (real)beta);
    sums += share;
    if (shares) shares[v] = share;
  }
  const real sum = sum_lanes(sums), total = sum > 1 ? sum : 1;
  for (int64_t v = 0; shares && v < vectors; v++) shares[v] *= 1 / total;
  return least - log(total) / beta;
}

/* The energy of each arc in a set, with its labels summed out. `barred` is workspace, and starts as zeros. */
static const double *arc_energies(Problem *problem, int64_t over, double beta, vec *barred, vec *shares) {
  if (over == QUERY_ALL && !problem->labelled) return problem->arcs;
  const int64_t vectors = problem->vectors;
  double *energies = TAKE(problem->scratch, double, problem->items * problem->width);
  for (int64_t item = 0; item < problem->items; item++) {
    const int64_t given = over == QUERY_TRUTH ? problem->layout->given[position_of(problem, problem->head, item)] : -1;
    if (over == QUERY_TRUTH) bar_labels(problem, item, barred);
    for (int64_t h = 0, arc = item * problem->width; h < problem->columns[item]; h++, arc++) {
      energies[arc] = given >= 0 && h != given ? INF : problem->arcs[arc];
      if (problem->labelled && energies[arc] < INF)
        energies[arc] += sum_labels(problem->labelled + arc * vectors, barred, vectors, beta,
                                    shares ? shares + arc * vectors : NULL);
    }
  }
  return energies;
}

/* Finds each item's best label for its head, and writes the configuration by position. */
static void read_off(const Problem *problem, int64_t over, Pass *pass, vec *barred, int32_t *configuration) {
  pass->labels = TAKE_ZEROS(problem->scratch, int64_t, problem->items);
  for (int64_t item = 0; item < problem->items; item++) {
    if (over == QUERY_TRUTH) bar_labels(problem, item, barred);
    real least = INF;
    for (int64_t l = 0; problem->labelled && l < problem->labels; l++) {
      const vec *row = problem->labelled + (item * problem->width + pass->heads[item]) * problem->vectors;
      const real energy = ((const real *)row)[l] + ((const real *)barred)[l];
      if (energy < least) least = energy, pass->labels[item] = l;
    }
    for (int64_t n = 0; n < problem->layout->variable_count; n++)
      configuration[position_of(problem, n, item)] =
          (int32_t)(n == problem->head ? pass->heads[item] : problem->digits[n][pass->labels[item]]);
  }
}

static Pass *reduce(Problem *problem, int64_t over, double beta, int is_differentiable, double *values,
                    int32_t *labels) {
  Scratch *scratch = problem->scratch;
  const Layout *layout = problem->layout;
  const int64_t arcs = problem->items * problem->width;
  int is_settled = over == QUERY_TRUTH; /* with every label given, the set has one configuration */
  for (int64_t at = 0; is_settled && at < layout->size; at++) is_settled = layout->given[at] >= 0;
  if (is_settled) beta = INF;
  Pass *pass = TAKE_ZEROS(scratch, Pass, 1);
  memset(values, 0, layout->samples * sizeof *values);
  if (is_differentiable && beta < INF) {
    pass->marginals = TAKE_ZEROS(scratch, double, arcs);
    if (problem->labelled) pass->shares = TAKE(scratch, vec, arcs * problem->vectors);
  }
  vec *barred = TAKE_ZEROS(scratch, vec, problem->vectors);
  const Sentences sentences = {layout->samples, problem->width, problem->settings[IS_MULTIROOT], problem->starts,
                               arc_energies(problem, over, beta, barred, pass->shares)};
  if (beta == INF) {
    pass->heads = TAKE_ZEROS(scratch, int64_t, problem->items);
    if (((Best *)(uintptr_t)problem->settings[BEST])(&sentences, values, pass->heads)) return NULL;
    read_off(problem, over, pass, barred, labels);
  } else if (((Sums *)(uintptr_t)problem->settings[SCALED_SUMS])(&sentences, beta, values, pass->marginals)) {
    return NULL;
  }
  for (int64_t sample = 0; sample < layout->samples; sample++) values[sample] += problem->constants[sample];
  return pass;
}

/* Adds `weight` times the marginals of an item's labels to `to`, which has a row every `step` vectors for its arcs. */
INLINE void add_label_marginals(const Problem *problem, const Pass *pass, int64_t item, double weight, vec *to,
                                int64_t step) {
  if (pass->heads) ((real *)(to + pass->heads[item] * step))[pass->labels[item]] += (real)weight;
  for (int64_t h = 0, arc = item * problem->width; !pass->heads && h < problem->columns[item]; h++, arc++) {
    const real mass = (real)(weight * pass->marginals[arc]);
    for (int64_t v = 0; mass != 0 && v < problem->vectors; v++) /* an arc that cannot be taken has no shares */
      to[h * step + v] += mass * pass->shares[arc * problem->vectors + v];
  }
}

static int reduce_backward(Problem *problem, const Pass *pass, const double *weights) {
  if (!problem->arc_gradients) {
    problem->constant_gradients = TAKE_ZEROS(problem->scratch, double, problem->layout->samples);
    problem->arc_gradients = TAKE_ZEROS(problem->scratch, double, problem->items * problem->width);
    if (problem->labelled) problem->labelled_gradients = new_labelled(problem, 0);
  }
  for (int64_t sample = 0; sample < problem->layout->samples; sample++) {
    const double weight = weights[sample];
    problem->constant_gradients[sample] += weight;
    for (int64_t item = problem->starts[sample]; item < problem->starts[sample + 1]; item++) {
      const int64_t arc = item * problem->width;
      if (pass->heads) problem->arc_gradients[arc + pass->heads[item]] += weight;
      for (int64_t h = 0; !pass->heads && h < problem->columns[item]; h++)
        problem->arc_gradients[arc + h] += weight * pass->marginals[arc + h];
      if (problem->labelled)
        add_label_marginals(problem, pass, item, weight, problem->labelled_gradients + arc * problem->vectors,
                            problem->vectors);
    }
  }
  return 1;
}

static void add_cotangents(Problem *problem) {
  for (const Summand *each = problem->summands; each < problem->summands + problem->count; each++) {
    if (!each->has_gradient || !problem->arc_gradients) continue;
    if (!each->table->cotangent) each->table->cotangent = TAKE_ZEROS(problem->scratch, real, each->table->entries);
    exchange(problem, each, 1);
  }
}

static int find_marginals(Problem *problem, const Pass *pass, real *rows) {
  const Layout *layout = problem->layout;
  vec *chances = TAKE(problem->scratch, vec, problem->vectors);
  memset(rows, 0, layout->size * layout->widest * sizeof *rows);
  for (int64_t item = 0; item < problem->items; item++) {
    real *row = rows + position_of(problem, problem->head, item) * layout->widest;
    if (pass->heads) row[pass->heads[item]] = 1;
    else add_to_reals(row, pass->marginals + item * problem->width, 1, problem->columns[item]);
    if (!problem->labelled) continue;
    add_label_marginals(problem, pass, item, 1, memset(chances, 0, problem->vectors * sizeof(vec)), 0);
    for (int64_t n = 0; n < layout->variable_count; n++) {
      row = rows + position_of(problem, n, item) * layout->widest;
      for (int64_t l = 0; n != problem->head && l < problem->labels; l++) {
        const real sum = row[problem->digits[n][l]] + ((real *)chances)[l];
        row[problem->digits[n][l]] = sum < 1 ? sum : 1;
      }
    }
  }
  return 1;
}

#endif
