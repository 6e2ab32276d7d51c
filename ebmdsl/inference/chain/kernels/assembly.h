/* Chains in one native call: adding the terms' tables up for the kernels of chain.h or higher_order.h, and taking
 * their gradients back. It does what `ChainAssembly` in assembly.py does, and defines what native_solver.h declares.
 *
 * Each table goes to one of four stacks, by how far back it reads: constants [samples], unary energies [positions,
 * labels], links [links, labels, labels], or windows. A link is the table of transition energies into a position from
 * the one before, and a window is a table over a position and the `order` before it.
 * The kernels are other libraries, built for the number of labels, and are called through their addresses. */
#ifndef EBM_CHAIN_ASSEMBLY_H
#define EBM_CHAIN_ASSEMBLY_H

#include "../../../backends/unpadded.h"
#include "../../native_solver.h"

#define EBM_WIDTH 16 /* any will do, since only the struct `Chains` is used */
#include "tables.h"

/* The order of the settings; see `native_solver` in __init__.py. Kernels that no problem needs have the address 0. */
enum {
  LABELS, TUPLES, MOST_TUPLE_ENTRIES,
  MESSAGE_BYTES, FORWARD, BACKWARD, WAS_STOPPED,
  HIGHER_FORWARD, HIGHER_BACKWARD, HIGHER_WAS_STOPPED
};
typedef int MessageBytes(const Chains *, double, int64_t *);
typedef int Forward(const Chains *, double, void *, int8_t *, int32_t *, double *);
typedef int Backward(const Chains *, double, const void *, const int8_t *, const int32_t *, const double *, real *,
                     real *);
typedef int HigherForward(const HigherOrderChains *, double, int32_t *, double *);
typedef int HigherBackward(const HigherOrderChains *, double, const int32_t *, const double *, real *, real *, real *);
typedef int WasStopped(void);
#define KERNEL(problem, type, setting) ((type *)(uintptr_t)(problem)->settings[setting])

enum { CONSTANTS, UNARY, LINKS, WINDOWS, STACKS };

INLINE int stack_for(const Table *table) {
  return !table->arity ? CONSTANTS : table->lags[0] > 1 ? WINDOWS : UNARY + (int)table->lags[0];
}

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
  Placement *placements;        /* by summand */
  const Summand *whole[STACKS]; /* a summand that has the stack's very shape, if one does */
  int64_t rows[STACKS], row_sizes[STACKS];
  HigherOrderChains batch; /* at the first order, only its `chains` count */
  double *constants;
  double *constant_gradients; /* these are NULL until a query adds to them */
  real *gradients[STACKS];
};

struct Pass {
  HigherOrderChains batch;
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

/* Each of the next three numbers the rows of a stack of links or windows, and returns how many there are. It sets
 * `row_at` to the row that leads into each position, and turns the placements of the stack's tables from positions into
 * rows. */

/* Gives positions to which the same shared tables apply one row. A position's kind has a bit for each such table. */
static int64_t share_rows(Problem *problem, Placement **placements, int64_t count, int32_t *row_at) {
  const int64_t size = problem->layout->size;
  uint64_t *kinds = TAKE_ZEROS(problem->scratch, uint64_t, size), *known = TAKE(problem->scratch, uint64_t, size);
  for (int64_t n = 0; n < count; n++)
    for (int64_t at = 0; at < placements[n]->count; at++) kinds[placements[n]->rows[at]] |= (uint64_t)1 << n;
  int64_t rows = 0;
  for (int64_t at = 0; at < size; at++) {
    if (!kinds[at]) continue;
    for (row_at[at] = 0; row_at[at] < rows && known[row_at[at]] != kinds[at];) row_at[at]++;
    if (row_at[at] == rows) known[rows++] = kinds[at];
  }
  for (int64_t n = 0; n < count; n++) {
    *placements[n] = (Placement){0, TAKE(problem->scratch, int64_t, rows), 1};
    for (int64_t row = 0; row < rows; row++)
      if (known[row] >> n & 1) placements[n]->rows[placements[n]->count++] = row;
  }
  return rows;
}

/* Gives each position that any table leads into a row of its own. */
static int64_t separate_rows(Problem *problem, Placement **placements, int64_t count, int32_t *row_at) {
  int64_t rows = 0;
  for (int64_t n = 0; n < count; n++)
    for (int64_t at = 0; at < placements[n]->count; at++) row_at[placements[n]->rows[at]] = 0;
  for (int64_t at = 0; at < problem->layout->size; at++)
    if (!row_at[at]) row_at[at] = (int32_t)rows++;
  for (int64_t n = 0; n < count; n++) {
    int64_t *numbered = TAKE(problem->scratch, int64_t, placements[n]->count);
    for (int64_t at = 0; at < placements[n]->count; at++) numbered[at] = row_at[placements[n]->rows[at]];
    placements[n]->rows = numbered;
  }
  return rows;
}

/* With more shared tables, the search in `share_rows` could be long. */
#define MOST_SHARED_TABLES 8

static int64_t number_rows(Problem *problem, int stack, const int32_t **result) {
  const int64_t size = problem->layout->size;
  int32_t *row_at = memset(TAKE(problem->scratch, int32_t, size), NO_TRANSITION, size * sizeof *row_at);
  Placement **placements = TAKE(problem->scratch, Placement *, problem->count);
  int64_t count = 0, can_share = 1;
  for (int64_t n = 0; n < problem->count; n++)
    if (stack_for(problem->summands[n].table) == stack && problem->placements[n].count) {
      placements[count++] = problem->placements + n;
      can_share &= problem->summands[n].table->is_shared && problem->placements[n].is_increasing;
    }
  *result = row_at;
  if (!count) return 0;
  if (!can_share || count > MOST_SHARED_TABLES) return separate_rows(problem, placements, count, row_at);
  if (count > 1) return share_rows(problem, placements, count, row_at);
  const Placement positions = **placements; /* the usual case */
  UNROLL for (int64_t at = 0; at < positions.count; at++) row_at[positions.rows[at]] = 0;
  **placements = (Placement){1, TAKE_ZEROS(problem->scratch, int64_t, 1), 1};
  return 1;
}

/* A run of `length` entries that a row of a stack and a table's row have in common, by its offsets in the two. */
typedef struct {
  int64_t in_stack, in_table;
} CommonRun;

typedef struct {
  CommonRun *runs;
  int64_t count, length;
} Corner;

/* A table covers only a corner of a row if its variables have fewer values than others. It is repeated along the lags
 * that it does not read. The two rows have these sizes, and `lag` is the stack's greatest. */
static Corner corner_of(const Problem *problem, const Table *table, int64_t stack_size, int64_t table_size, int64_t lag) {
  const int64_t labels = problem->batch.chains.labels;
  Corner corner = {TAKE_ZEROS(problem->scratch, CommonRun, 1), 1, table_size};
  for (int64_t slot = 0; lag && corner.length != stack_size; lag--) {
    const int is_read = table->lags[slot] == lag;
    const int64_t values = is_read ? problem->layout->variables[table->variables[slot++]].width : labels;
    stack_size /= labels, corner.length /= is_read ? values : 1;
    CommonRun *runs = TAKE(problem->scratch, CommonRun, corner.count * values), *next = runs;
    for (const CommonRun *run = corner.runs; run < corner.runs + corner.count; run++)
      for (int64_t n = 0; n < values; n++)
        *next++ = (CommonRun){run->in_stack + n * stack_size, run->in_table + is_read * n * corner.length};
    corner.runs = runs, corner.count *= values;
  }
  return corner;
}

INLINE void exchange_corner(Corner corner, real *row, real *values, real scale, int backward, int64_t length) {
  UNROLL for (const CommonRun *run = corner.runs; run < corner.runs + corner.count; run++) {
    real *restrict to = backward ? values + run->in_table : row + run->in_stack;
    const real *restrict from = backward ? row + run->in_stack : values + run->in_table;
    if (length > 2) add_scaled(to, from, scale, length);
    for (int64_t n = 0; length <= 2 && n < length; n++) to[n] += scale * from[n];
  }
}

/* Adds a summand's table to its rows of a stack; or `backward`, those rows to the table. */
static void exchange(const Problem *problem, int64_t number, real *stack, real *values, int backward) {
  const Summand *summand = problem->summands + number;
  const Table *table = summand->table;
  const Placement placement = problem->placements[number];
  const int kind = stack_for(table);
  const int64_t row_size = problem->row_sizes[kind], reach = kind == WINDOWS ? problem->batch.order : kind - UNARY;
  int64_t width = 1;
  for (int64_t slot = 0; slot < table->arity; slot++) width *= problem->layout->variables[table->variables[slot]].width;
  const Corner corner = corner_of(problem, table, row_size, width, reach);
  for (int64_t n = 0; n < placement.count; n++, values += table->is_shared ? 0 : width) {
    real *row = stack + placement.rows[n] * row_size;
    if (width == row_size) add_scaled(backward ? values : row, backward ? row : values, summand->scale, width);
    else if (corner.length == 2 && !backward) exchange_corner(corner, row, values, summand->scale, 0, 2); /* bits */
    else exchange_corner(corner, row, values, summand->scale, backward, corner.length);
  }
}

/* The sum of a stack's tables. One that has the whole stack's shape serves as the start, in place of zeros. */
static real *stack_of(Problem *problem, int kind, int must_copy) {
  const int64_t rows = problem->rows[kind], size = rows * problem->row_sizes[kind];
  const Summand *whole = NULL;
  int64_t count = 0;
  for (int64_t n = 0; n < problem->count; n++) {
    const Summand *each = problem->summands + n;
    const Placement *placement = problem->placements + n;
    if (stack_for(each->table) != kind || !placement->count) continue;
    const int covers_all = placement->count == rows && placement->is_increasing && each->table->entries == size;
    if (!whole && covers_all && each->scale == 1 && (rows == 1 || !each->table->is_shared)) whole = each;
    count++;
  }
  problem->whole[kind] = whole;
  if (whole && count == 1 && !must_copy) return (real *)whole->table->values;
  real *stack = TAKE(problem->scratch, real, size);
  if (whole) memcpy(stack, whole->table->values, size * sizeof *stack); else memset(stack, 0, size * sizeof *stack);
  for (int64_t n = 0; n < problem->count; n++)
    if (stack_for(problem->summands[n].table) == kind && problem->summands + n != whole)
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

/* Adds up the windows. Returns 0 if they and the longest sample's messages would take too much memory. */
static int add_windows(Problem *problem) {
  HigherOrderChains *batch = &problem->batch;
  int64_t longest = longest_sample(&batch->chains), *row_size = &problem->row_sizes[WINDOWS];
  *row_size = problem->row_sizes[LINKS];
  for (int64_t n = 1; n < batch->order; n++) *row_size *= batch->chains.labels;
  batch->window_count = problem->rows[WINDOWS] = number_rows(problem, WINDOWS, &batch->window_at);
  const uint64_t entries = longest * problem->settings[TUPLES] + batch->window_count * *row_size;
  if (entries > problem->settings[MOST_TUPLE_ENTRIES]) return 0;
  batch->windows = stack_of(problem, WINDOWS, 0);
  return 1;
}

static Problem *open_problem(Scratch *scratch, const uint64_t *settings, const Layout *layout, const Summand *summands,
                             int64_t count, const Extras *extras) {
  (void)extras;
  Problem *problem = TAKE(scratch, Problem, 1);
  const int64_t labels = (int64_t)settings[LABELS];
  *problem = (Problem){.scratch = scratch, .settings = settings, .layout = layout, .summands = summands, .count = count,
                       .placements = TAKE(scratch, Placement, count), .rows[UNARY] = layout->size,
                       .row_sizes = {[UNARY] = labels, [LINKS] = labels * labels},
                       .batch.order = settings[FORWARD] ? 1 : 2};
  Chains *chains = &problem->batch.chains;
  *chains = (Chains){.samples = layout->samples, .labels = labels, .starts = layout->starts, .given = layout->given};
  for (int64_t n = 0; n < count; n++) {
    const Table *table = summands[n].table;
    problem->placements[n] = placement_of(scratch, layout, summands[n].table);
    if (!table->arity && !problem->constants) problem->constants = TAKE_ZEROS(scratch, double, layout->samples);
    if (!table->arity) add_constants(problem->constants, table, summands[n].scale);
    else if (table->lags[0] > problem->batch.order) problem->batch.order = table->lags[0];
  }
  int is_padded = 0;
  for (int64_t number = 0; number < layout->variable_count; number++)
    is_padded |= layout->variables[number].width < labels;
  real *unary = stack_of(problem, UNARY, is_padded);
  if (is_padded) pad_unary(layout, unary, labels);
  chains->unary = unary;
  chains->link_count = problem->rows[LINKS] = number_rows(problem, LINKS, &chains->link_at);
  chains->links = stack_of(problem, LINKS, 0);
  return problem->batch.order == 1 || add_windows(problem) ? problem : NULL;
}

/* This and `run_backward` return 0 on failure. */
static int run_forward(const Problem *problem, Pass *pass, int is_differentiable, double *values, int32_t *labels) {
  const Chains *chains = &pass->batch.chains;
  if (pass->batch.order > 1)
    return !KERNEL(problem, HigherForward, HIGHER_FORWARD)(&pass->batch, pass->beta, labels, values) &&
           !KERNEL(problem, WasStopped, HIGHER_WAS_STOPPED)();
  if (is_differentiable && pass->beta < INF) {
    /* A sum with every label fixed has a single path, whose gradient needs no messages. */
    int32_t is_open = -(chains->over != OVER_TRUTH);
    for (int64_t at = 0; at < problem->layout->size && is_open >= 0; at++) is_open |= chains->given[at];
    int64_t bytes;
    if (is_open < 0 && KERNEL(problem, MessageBytes, MESSAGE_BYTES)(chains, pass->beta, &bytes) == EBM_OK)
      pass->messages = TAKE(problem->scratch, char, bytes);
  }
  return !KERNEL(problem, Forward, FORWARD)(chains, pass->beta, pass->messages, pass->methods, labels, values) &&
         !KERNEL(problem, WasStopped, WAS_STOPPED)();
}

static int run_backward(const Problem *problem, const Pass *pass, const double *weights, real *const *gradients) {
  if (pass->batch.order > 1)
    return !KERNEL(problem, HigherBackward, HIGHER_BACKWARD)(&pass->batch, pass->beta, pass->labels, weights,
                                                             gradients[UNARY], gradients[LINKS], gradients[WINDOWS]) &&
           !KERNEL(problem, WasStopped, HIGHER_WAS_STOPPED)();
  return !KERNEL(problem, Backward, BACKWARD)(&pass->batch.chains, pass->beta, pass->messages, pass->methods,
                                              pass->labels, weights, gradients[UNARY], gradients[LINKS]) &&
         !KERNEL(problem, WasStopped, WAS_STOPPED)();
}

static Pass *reduce(Problem *problem, int64_t over, double beta, int is_differentiable, double *values,
                    int32_t *labels) {
  const Layout *layout = problem->layout;
  Pass *pass = TAKE(problem->scratch, Pass, 1);
  *pass = (Pass){problem->batch, beta, NULL, TAKE(problem->scratch, int8_t, layout->samples), labels, values};
  pass->batch.chains.over = over == QUERY_ALL ? OVER_ALL : over == QUERY_TRUTH ? OVER_TRUTH : OVER_WRONG;
  if (!run_forward(problem, pass, is_differentiable, values, labels)) return NULL;
  for (int64_t sample = 0; problem->constants && sample < layout->samples; sample++)
    values[sample] += problem->constants[sample];
  return pass;
}

/* The weights, or ones for NULL, with 0 for the samples that have no finite path. */
static const double *finite_weights(const Problem *problem, const Pass *pass, const double *weights) {
  double *finite = TAKE(problem->scratch, double, problem->layout->samples);
  for (int64_t sample = 0; sample < problem->layout->samples; sample++)
    finite[sample] = !(pass->values[sample] < INF) ? 0 : weights ? weights[sample] : 1;
  return finite;
}

static int reduce_backward(Problem *problem, const Pass *pass, const double *weights) {
  const Layout *layout = problem->layout;
  if (!problem->constant_gradients) {
    problem->constant_gradients = TAKE_ZEROS(problem->scratch, double, layout->samples);
    for (int kind = UNARY; kind < STACKS; kind++)
      problem->gradients[kind] = TAKE_ZEROS(problem->scratch, real, problem->rows[kind] * problem->row_sizes[kind]);
  }
  weights = finite_weights(problem, pass, weights);
  for (int64_t sample = 0; sample < layout->samples; sample++) problem->constant_gradients[sample] += weights[sample];
  return run_backward(problem, pass, weights, problem->gradients);
}

static void add_cotangents(Problem *problem) {
  for (int64_t n = 0; n < problem->count && problem->constant_gradients; n++) {
    const Summand *each = problem->summands + n;
    Table *table = each->table;
    real *stack = problem->gradients[stack_for(table)];
    if (!each->has_gradient) continue;
    if (each == problem->whole[stack_for(table)]) {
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
  const int64_t size = problem->layout->size * problem->batch.chains.labels;
  real *gradients[STACKS] = {[UNARY] = memset(rows, 0, size * sizeof *rows)};
  if (!run_backward(problem, pass, finite_weights(problem, pass, NULL), gradients)) return 0;
  for (int64_t at = 0; at < size; at += LANES)
    store_first(rows + at, vec_min(load_first(rows + at, size - at), splat(1)), size - at);
  return 1;
}

#endif
