/* Chains in one native call: adding the terms' tables up for the kernels of chain.h, and taking their gradients back.
 * It does what `ChainAssembly` in assembly.py does for the first order, and defines what native_solver.h declares.
 *
 * Each table goes to one of three stacks, by its arity: constants [samples], unary energies [positions, labels], or
 * links [links, labels, labels]. A link is the table of transition energies into a position from the one before.
 * The kernels are another library, built for the number of labels, and are called through their addresses. */
#ifndef EBM_CHAIN_ASSEMBLY_H
#define EBM_CHAIN_ASSEMBLY_H

#include "../../../backends/unpadded.h"
#include "../../native_solver.h"

#define EBM_WIDTH 16 /* any will do, since only the struct `Chains` is used */
#include "tables.h"

/* The order of the settings; see `assembly_settings` in native.py. */
enum { LABELS, MESSAGE_BYTES, FORWARD, BACKWARD, WAS_STOPPED };
typedef int MessageBytes(const Chains *, double, int64_t *);
typedef int Forward(const Chains *, double, void *, int8_t *, int32_t *, double *);
typedef int Backward(const Chains *, double, const void *, const int8_t *, const int32_t *, const double *, real *,
                     real *);
typedef int WasStopped(void);
#define KERNEL(problem, type, setting) ((type *)(uintptr_t)(problem)->settings[setting])

/* The rows of a stack that a table is added to. */
typedef struct {
  int64_t count, *rows;
  int is_increasing;
} Placement;

struct Problem {
  Scratch *scratch;
  const uint64_t *settings;
  const Layout *layout;
  const Summand *summands;
  int64_t count;
  Placement *placements;   /* by summand */
  const Summand *whole[3]; /* by arity: a summand that has its stack's very shape, if one does */
  Chains chains;
  double *constants;
  double *constant_gradients; /* these three are NULL until a query adds to them */
  real *unary_gradient, *link_gradients;
};

struct Pass {
  Chains chains;
  double beta;
  void *messages;
  int8_t *methods;
  const int32_t *labels;
  const double *values;
};

/* For numbers that are not negative. It looks at four neighbours at a time, through the signs of their differences. */
static int is_increasing(const int64_t *numbers, int64_t count) {
  typedef int64_t Four __attribute__((vector_size(32), aligned(8), may_alias));
  Four signs = {-1, -1, -1, -1};
  int64_t n = 0;
  for (; n + 4 < count; n += 4) signs &= *(const Four *)(numbers + n) - *(const Four *)(numbers + n + 1);
  for (; n + 1 < count; n++) signs[0] &= numbers[n] - numbers[n + 1];
  return (signs[0] & signs[1] & signs[2] & signs[3]) < 0;
}

/* The position of each instance's last variable; or its sample, if it has none. */
static Placement placement_of(Scratch *scratch, const Layout *layout, Table *table) {
  if (table->kept) return *(Placement *)table->kept;
  Placement placement = {table->instances, (int64_t *)table->samples, 1};
  if (table->arity) {
    const int64_t variable = table->variables[table->arity - 1], *elements = table->elements[table->arity - 1];
    placement.rows = locate(scratch, layout, variable, table->samples, elements, placement.count);
    placement.is_increasing = is_increasing(placement.rows, placement.count);
  }
  return *(Placement *)(table->kept = TAKE(scratch, Placement, 1)) = placement;
}

/* Gives positions to which the same shared tables apply one link. A position's kind has a bit for each such table. */
static void share_links(Problem *problem, int32_t *link_at) {
  const int64_t size = problem->layout->size;
  uint64_t *kinds = TAKE_ZEROS(problem->scratch, uint64_t, size), *known = TAKE(problem->scratch, uint64_t, size);
  for (int64_t n = 0, bit = 0; n < problem->count; bit += problem->summands[n++].table->arity == 2)
    for (int64_t at = 0; problem->summands[n].table->arity == 2 && at < problem->placements[n].count; at++)
      kinds[problem->placements[n].rows[at]] |= (uint64_t)1 << bit;
  int64_t links = 0;
  for (int64_t at = 0; at < size; at++) {
    if (!kinds[at]) continue;
    for (link_at[at] = 0; link_at[at] < links && known[link_at[at]] != kinds[at];) link_at[at]++;
    if (link_at[at] == links) known[links++] = kinds[at];
  }
  for (int64_t n = 0, bit = 0; n < problem->count; n++) {
    if (problem->summands[n].table->arity != 2) continue;
    Placement *placement = problem->placements + n;
    *placement = (Placement){0, TAKE(problem->scratch, int64_t, links), 1};
    for (int64_t link = 0; link < links; link++)
      if (known[link] >> bit & 1) placement->rows[placement->count++] = link;
    bit++;
  }
  problem->chains.link_count = links;
}

/* Gives each position that any table leads into a link of its own. */
static void separate_links(Problem *problem, int32_t *link_at) {
  for (int64_t n = 0; n < problem->count; n++)
    for (int64_t at = 0; problem->summands[n].table->arity == 2 && at < problem->placements[n].count; at++)
      link_at[problem->placements[n].rows[at]] = 0;
  for (int64_t at = 0; at < problem->layout->size; at++)
    if (!link_at[at]) link_at[at] = (int32_t)problem->chains.link_count++;
  for (int64_t n = 0; n < problem->count; n++) {
    if (problem->summands[n].table->arity != 2) continue;
    Placement *placement = problem->placements + n;
    int64_t *rows = TAKE(problem->scratch, int64_t, placement->count);
    for (int64_t at = 0; at < placement->count; at++) rows[at] = link_at[placement->rows[at]];
    placement->rows = rows;
  }
}

/* With more shared tables, the search in `share_links` could be long. */
#define MOST_SHARED_LINKS 8

/* Numbers the links, and turns the placements of the tables of two variables from positions into links. */
static void number_links(Problem *problem) {
  const int64_t size = problem->layout->size;
  int32_t *link_at = memset(TAKE(problem->scratch, int32_t, size), NO_TRANSITION, size * sizeof *link_at);
  Placement *last = NULL;
  int64_t pairs = 0, can_share = 1;
  for (int64_t n = 0; n < problem->count; n++)
    if (problem->summands[n].table->arity == 2 && problem->placements[n].count) {
      last = problem->placements + n, pairs++;
      can_share &= problem->summands[n].table->is_shared && last->is_increasing;
    }
  problem->chains.link_at = link_at;
  if (pairs == 1 && can_share) { /* the usual case */
    const Placement positions = *last;
    UNROLL for (int64_t at = 0; at < positions.count; at++) link_at[positions.rows[at]] = 0;
    *last = (Placement){1, TAKE_ZEROS(problem->scratch, int64_t, 1), 1};
    problem->chains.link_count = 1;
  } else if (pairs && can_share && problem->count <= 64 && pairs <= MOST_SHARED_LINKS) {
    share_links(problem, link_at);
  } else if (pairs) {
    separate_links(problem, link_at);
  }
}

/* A shared row of up to this many entries is too short for vectors, and is repeated. */
#define SHORT_ROW 16

/* Adds a table to its rows of a stack, a run of consecutive rows at a time. Both have rows of `width` entries. A shared
 * table's must be short. */
static void add_by_runs(real *stack, Placement placement, const real *values, int is_shared, int64_t width,
                        real scale) {
  enum { COPIES = 32 };
  real repeated[COPIES * SHORT_ROW];
  for (int64_t n = 0; is_shared && n < COPIES && n < placement.count; n++)
    memcpy(repeated + n * width, values, width * sizeof *values);
  for (int64_t first = 0, end; first < placement.count; first = end) {
    const int64_t limit = is_shared && first + COPIES < placement.count ? first + COPIES : placement.count;
    for (end = first + 1; end < limit && placement.rows[end] == placement.rows[end - 1] + 1;) end++;
    add_scaled(stack + placement.rows[first] * width, is_shared ? repeated : values + first * width, scale,
               (end - first) * width);
  }
}

/* Adds a summand's table to its rows of a stack; or `backward`, those rows to the table. A table covers only a corner
 * of a row if its variables have fewer values than others. */
static void exchange(const Problem *problem, int64_t number, real *stack, real *values, int backward) {
  const Table *table = problem->summands[number].table;
  const Placement placement = problem->placements[number];
  const Variable *variables = problem->layout->variables;
  const int64_t labels = problem->chains.labels, row_size = table->arity == 2 ? labels * labels : labels;
  const real scale = problem->summands[number].scale;
  int64_t height = table->arity == 2 ? variables[table->variables[0]].width : 1;
  int64_t width = variables[table->variables[table->arity - 1]].width;
  if (width == labels) width *= height, height = 1;
  if (!backward && width == row_size && width <= SHORT_ROW) {
    add_by_runs(stack, placement, values, table->is_shared != 0, width, scale);
    return;
  }
  for (int64_t n = 0; n < placement.count; n++, values += table->is_shared ? 0 : height * width)
    for (int64_t line = 0; line < height; line++) {
      real *in_stack = stack + placement.rows[n] * row_size + line * labels, *in_table = values + line * width;
      add_scaled(backward ? in_table : in_stack, backward ? in_stack : in_table, scale, width);
    }
}

/* The sum of the tables of this arity. One that has the whole stack's shape serves as the start, in place of zeros. */
static real *stack_of(Problem *problem, int64_t arity, int64_t rows, int must_copy) {
  const int64_t labels = problem->chains.labels, size = rows * (arity == 2 ? labels * labels : labels);
  const Summand *whole = NULL;
  int64_t count = 0;
  for (int64_t n = 0; n < problem->count; n++) {
    const Summand *each = problem->summands + n;
    const Placement *placement = problem->placements + n;
    if (each->table->arity != arity || !placement->count) continue;
    const int covers_all = placement->count == rows && placement->is_increasing && each->table->entries == size;
    if (!whole && covers_all && each->scale == 1 && (rows == 1 || !each->table->is_shared)) whole = each;
    count++;
  }
  problem->whole[arity] = whole;
  if (whole && count == 1 && !must_copy) return (real *)whole->table->values;
  real *stack = TAKE(problem->scratch, real, size);
  if (whole) memcpy(stack, whole->table->values, size * sizeof *stack); else memset(stack, 0, size * sizeof *stack);
  for (int64_t n = 0; n < problem->count; n++)
    if (problem->summands[n].table->arity == arity && problem->summands + n != whole)
      exchange(problem, n, stack, (real *)problem->summands[n].table->values, 0);
  return stack;
}

/* Forbids the labels that the variables with fewer values lack. */
static void pad_unary(const Layout *layout, real *unary, int64_t labels) {
  for (int64_t number = 0; number < layout->variable_count; number++)
    for (int64_t label = layout->variables[number].width; label < labels; label++)
      for (int64_t element = 0; element < layout->first_elements[number][layout->samples]; element++)
        unary[layout->positions[number][element] * labels + label] = INF;
}

/* Adds a table that reads no variable to its samples' constants. */
static void add_constants(double *constants, const Table *table, real scale) {
  for (int64_t first = 0, end; first < table->instances; first = end) {
    double sum = 0;
    for (end = first; end < table->instances && table->samples[end] == table->samples[first]; end++)
      if (!table->is_shared) sum += table->values[end];
    constants[table->samples[first]] += scale * (table->is_shared ? (double)table->values[0] * (end - first) : sum);
  }
}

static Problem *open_problem(Scratch *scratch, const uint64_t *settings, const Layout *layout, const Summand *summands,
                             int64_t count) {
  Problem *problem = TAKE(scratch, Problem, 1);
  const int64_t labels = (int64_t)settings[LABELS];
  *problem = (Problem){.scratch = scratch, .settings = settings, .layout = layout, .summands = summands, .count = count,
                       .placements = TAKE(scratch, Placement, count)};
  problem->chains =
      (Chains){.samples = layout->samples, .labels = labels, .starts = layout->starts, .given = layout->given};
  for (int64_t n = 0; n < count; n++) {
    const Table *table = summands[n].table;
    problem->placements[n] = placement_of(scratch, layout, summands[n].table);
    if (!table->arity && !problem->constants) problem->constants = TAKE_ZEROS(scratch, double, layout->samples);
    if (!table->arity) add_constants(problem->constants, table, summands[n].scale);
  }
  number_links(problem);
  int is_padded = 0;
  for (int64_t number = 0; number < layout->variable_count; number++)
    is_padded |= layout->variables[number].width < labels;
  real *unary = stack_of(problem, 1, layout->size, is_padded);
  if (is_padded) pad_unary(layout, unary, labels);
  problem->chains.unary = unary;
  problem->chains.links = stack_of(problem, 2, problem->chains.link_count, 0);
  return problem;
}

static Pass *reduce(Problem *problem, int64_t over, double beta, int is_differentiable, double *values,
                    int32_t *labels) {
  const Layout *layout = problem->layout;
  Pass *pass = TAKE(problem->scratch, Pass, 1);
  *pass = (Pass){problem->chains, beta, NULL, TAKE(problem->scratch, int8_t, layout->samples), labels, values};
  pass->chains.over = over == QUERY_ALL ? OVER_ALL : over == QUERY_TRUTH ? OVER_TRUTH : OVER_WRONG;
  if (is_differentiable && beta < INF) {
    /* A sum with every label fixed has a single path, whose gradient needs no messages. */
    int32_t is_open = -(over != QUERY_TRUTH);
    for (int64_t at = 0; at < layout->size && is_open >= 0; at++) is_open |= layout->given[at];
    int64_t bytes;
    if (is_open < 0 && KERNEL(problem, MessageBytes, MESSAGE_BYTES)(&pass->chains, beta, &bytes) == EBM_OK)
      pass->messages = TAKE(problem->scratch, char, bytes);
  }
  if (KERNEL(problem, Forward, FORWARD)(&pass->chains, beta, pass->messages, pass->methods, labels, values) ||
      KERNEL(problem, WasStopped, WAS_STOPPED)())
    return NULL;
  for (int64_t sample = 0; problem->constants && sample < layout->samples; sample++)
    values[sample] += problem->constants[sample];
  return pass;
}

static int run_backward(const Problem *problem, const Pass *pass, const double *weights, real *unary, real *links) {
  return !KERNEL(problem, Backward, BACKWARD)(&pass->chains, pass->beta, pass->messages, pass->methods, pass->labels,
                                              weights, unary, links) &&
         !KERNEL(problem, WasStopped, WAS_STOPPED)();
}

static int reduce_backward(Problem *problem, const Pass *pass, const double *weights) {
  const Layout *layout = problem->layout;
  const int64_t labels = problem->chains.labels;
  if (!problem->unary_gradient) {
    problem->constant_gradients = TAKE_ZEROS(problem->scratch, double, layout->samples);
    problem->unary_gradient = TAKE_ZEROS(problem->scratch, real, layout->size * labels);
    problem->link_gradients = TAKE_ZEROS(problem->scratch, real, problem->chains.link_count * labels * labels);
  }
  double *finite = TAKE(problem->scratch, double, layout->samples);
  for (int64_t sample = 0; sample < layout->samples; sample++)
    problem->constant_gradients[sample] += finite[sample] = pass->values[sample] < INF ? weights[sample] : 0;
  return run_backward(problem, pass, finite, problem->unary_gradient, problem->link_gradients);
}

static void add_cotangents(Problem *problem) {
  for (int64_t n = 0; n < problem->count && problem->unary_gradient; n++) {
    const Summand *each = problem->summands + n;
    Table *table = each->table;
    real *stack = table->arity == 2 ? problem->link_gradients : problem->unary_gradient;
    if (!each->has_gradient) continue;
    if (each == problem->whole[table->arity]) {
      if (table->cotangent) add_scaled(table->cotangent, stack, 1, table->entries); else table->cotangent = stack;
      continue;
    }
    if (!table->cotangent) table->cotangent = TAKE_ZEROS(problem->scratch, real, table->entries);
    if (table->arity) exchange(problem, n, stack, table->cotangent, 1);
    for (int64_t at = 0; !table->arity && at < table->instances; at++)
      table->cotangent[table->is_shared ? 0 : at] +=
          each->scale * (real)problem->constant_gradients[table->samples[at]];
  }
}

static int find_marginals(Problem *problem, const Pass *pass, real *rows) {
  const int64_t size = problem->layout->size * problem->chains.labels;
  double *ones = TAKE(problem->scratch, double, problem->layout->samples);
  for (int64_t sample = 0; sample < problem->layout->samples; sample++) ones[sample] = 1;
  if (!run_backward(problem, pass, ones, memset(rows, 0, size * sizeof *rows), NULL)) return 0;
  for (int64_t at = 0; at < size; at += LANES)
    store_first(rows + at, vec_min(load_first(rows + at, size - at), splat(1)), size - at);
  return 1;
}

#endif
