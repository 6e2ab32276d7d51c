/* The steps for one group of samples: tables, queries, the loss's formula, and each of those backward.
 *
 * They do what block.py and block_loss.py do. A step that meets anything unusual returns EBM_DECLINED before any
 * gradient has been added to, so that Python can take over and report it. model.h has the structs. */
#ifndef EBM_PASSES_H
#define EBM_PASSES_H

#include "feature_products.h"

typedef int Generated(Frame *);
#define CALL(address, frame) ((Generated *)(uintptr_t)(address))(frame)

static void *allocate(Frame *frame, int64_t bytes) {
  return scratch_alloc(((Session *)frame->session)->scratch, bytes);
}

static void fail(Frame *frame) { longjmp(((Session *)frame->session)->failure, 1); }

static const Driver DRIVER = {allocate, fail, multiply, feature_product, add_gradient, add_product_gradient,
                              add_feature_gradient, add_input_gradient};

/* The greatest value of an extent in some samples, given their sizes. */
static int64_t greatest_extent(int64_t extent, const int64_t *const *sizes, int64_t samples) {
  int64_t greatest = extent >= 0 ? extent : 0;
  for (int64_t sample = 0; extent < 0 && sample < samples; sample++)
    if (sizes[~extent][sample] > greatest) greatest = sizes[~extent][sample];
  return greatest;
}

/* Makes what lasts from group to group. The model, the tables of pointers and `count` must be set. */
static void start_session(Session *session) {
  const Model *model = &session->model;
  Scratch *scratch = &session->lasting;
  session->lasting.failure = session->for_group.failure = &session->failure;
  find_starts(session);
  session->variables = TAKE(scratch, Variable, model->variable_count);
  for (int64_t n = 0; n < model->variable_count; n++) {
    const int64_t *const *sizes = (const int64_t *const *)session->data;
    const int64_t width = greatest_extent(model->variables[n].width, sizes, session->count);
    if (width > model->labels) session->model.labels = width;
  }
  session->group.sizes = TAKE(scratch, const int64_t *, model->size_count);
  session->group.columns = TAKE_ZEROS(scratch, const void *, model->field_count);
  session->dense_parameters = TAKE(scratch, const real *, model->parameter_count);
  for (int64_t number = 0; number < model->parameter_count; number++)
    session->dense_parameters[number] = model->parameters[number].key_slot == NO_SLOT
                                            ? session->parameters[number]
                                            : TAKE_ZEROS(scratch, real, model->parameters[number].dense_size);
  session->wide_sums = TAKE_ZEROS(scratch, real *, model->product_count);
  session->tables = TAKE_ZEROS(scratch, Table, model->term_count);
  session->summaries = TAKE_ZEROS(scratch, TableSummary, model->term_count);
  session->frames = TAKE(scratch, Frame, model->function_count);
  for (int64_t number = 0; number < model->function_count; number++) {
    const Function *function = model->functions + number;
    session->frames[number] = (Frame){
        .driver = &DRIVER, .session = session, .first_product = function->first_product,
        .sizes = session->group.sizes, .columns = session->group.columns, .parameters = session->dense_parameters,
        .shared = (const void *const *)session->data + function->first_shared,
        .layers = model->layers + function->first_layer,
        .indices = TAKE(scratch, const int64_t *, function->index_count),
        .lengths = TAKE(scratch, int64_t, function->index_count + 2 * function->term_count + 1),
        .values = TAKE(scratch, const void *, 2 * function->term_count + 1),
        .prepared = TAKE(scratch, const void *, function->prepared_count),
        .prepared_bytes = TAKE(scratch, int64_t, function->prepared_count),
        .query_gradients = TAKE(scratch, const double *, model->query_count)};
  }
}

/* Whether a real column needs float64 for lying far from 0. The caller has checked that none is large. */
static int data_needs_float64(const Session *session) {
  for (int64_t number = 0; number < session->model.field_count && !EBM_DOUBLE; number++) {
    const Field field = session->model.fields[number];
    if (field.slot != NO_SLOT &&
        is_far_from_zero(session->data[field.slot], session->starts[number][session->count], field.real_width))
      return 1;
  }
  return 0;
}

/* Frees all its memory, and returns `status` so that an entry point can end with this call. */
static int end_session(Session *session, int status) {
  free_scratch(&session->lasting), free_scratch(&session->for_group);
  return status;
}

/* Turns to a group of samples, as `select_group` takes them. */
static void start_group(Session *session, const int64_t *samples, int64_t first, int64_t end) {
  const Model *model = &session->model;
  select_group(session, samples, first, end);
  if (session->routing.route) {
    int64_t *numbers = TAKE(session->scratch, int64_t, end - first);
    for (int64_t n = first; n < end; n++) numbers[n - first] = samples ? samples[n] : n;
    session->routing.samples = numbers;
  }
  for (int64_t n = 0; n < model->variable_count; n++) {
    Variable *own = memcpy(session->variables + n, model->variables + n, sizeof *own);
    own->width = greatest_extent(own->width, session->group.sizes, session->group.count);
  }
  for (int64_t number = 0; number < model->parameter_count; number++) {
    const Parameter *parameter = model->parameters + number;
    if (parameter->key_slot == NO_SLOT) continue;
    const int64_t *keys = session->patterns[parameter->key_slot];
    real *dense = (real *)session->dense_parameters[number], *stored = session->parameters[number];
    for (int64_t entry = 0; entry < parameter->size; entry++) dense[keys[entry]] = stored[entry];
  }
}

/* Runs a function's forward pass on the group. Returns whether a check failed. */
static int run_function(Session *session, int64_t number) {
  const Function *function = session->model.functions + number;
  Frame *frame = session->frames + number;
  frame->count = session->group.count;
  for (int64_t n = 0; n < function->prepared_count; n++) {
    void *const *slots = session->data + function->first_prepared + 2 * n;
    frame->prepared[n] = group_rows(session, slots[0], slots[1], 1);
    frame->prepared_bytes[n] = rows_in_group(session, slots[1]);
  }
  return CALL(function->forward, frame);
}

/* A product in which 0 wins over inf, as whatever is skipped has no energy and whatever is forbidden no gradient. */
INLINE real times(real a, real b) { return a == 0 || b == 0 ? 0 : a * b; }

/* A shared table of `width` entries, times each instance's weight. */
static const real *multiplied_out(Scratch *scratch, const real *shared, const real *weights, int64_t instances,
                                  int64_t width) {
  real *table = TAKE(scratch, real, instances * width);
  for (int64_t n = 0; n < instances; n++)
    for (int64_t at = 0; at < width; at++) table[n * width + at] = times(weights[n], shared[at]);
  return table;
}

/* Counts a stencil's instances, and lists them unless the solver does without. Returns 0 if they are too many. */
static int open_stencil(Session *session, Table *table) {
  const int64_t samples = session->group.count, *const *extents = table->stencil;
  int64_t *firsts = TAKE_ZEROS(session->scratch, int64_t, samples + 1);
  for (int64_t sample = 0; sample < samples; sample++) {
    double count = 1;
    for (int64_t loop = 0; loop < table->loops; loop++) count *= extents[loop][sample] > 0 ? extents[loop][sample] : 0;
    if (firsts[sample] + count > MOST_ENTRIES) return 0;
    firsts[sample + 1] = firsts[sample] + (int64_t)count;
  }
  table->firsts = firsts, table->instances = firsts[samples];
  if (TAKES_COMPACT_TABLES) return 1;
  int64_t **lists = TAKE(session->scratch, int64_t *, 1 + table->arity);
  for (int64_t n = 0; n <= table->arity; n++) lists[n] = TAKE(session->scratch, int64_t, table->instances);
  for (int64_t sample = 0; sample < samples; sample++) {
    for (int64_t at = firsts[sample]; at < firsts[sample + 1]; at++) lists[0][at] = sample;
    for (int64_t slot = 0; slot < table->arity; slot++) list_stencil_slot(table, sample, slot, lists[1 + slot]);
  }
  table->samples = lists[0], table->elements = (const int64_t **)lists + 1;
  return 1;
}

/* Leaves a table of `width` entries apart from its weights, if all are finite. Returns whether they are. */
static int keep_weights(Scratch *scratch, Table *table, const real *weights, int64_t width, TableSummary *summary) {
  const Range of_values = range_of(table->values, width), of_weights = range_of(weights, table->instances);
  if (of_values.has_inf || of_values.is_invalid || of_weights.has_inf || of_weights.is_invalid) return 0;
  table->weights = weights, table->is_shared = 1, table->entries = width;
  const real *largest = multiplied_out(scratch, table->values, &(real){magnitude(of_weights)}, 1, width);
  *summary = (TableSummary){.values = largest, .rows = 1, .width = width, .is_shared = 1};
  return 1;
}

/* Computes the tables of the energy or a cost. They stay empty if the solver is to choose the real variables. */
static int tabulate(Session *session, int64_t number) {
  const Model *model = &session->model;
  const Function *function = model->functions + number;
  Frame *frame = session->frames + number;
  if (number == model->form) {
    memset(session->tables + function->first_term, 0, function->term_count * sizeof(Table));
    return EBM_OK;
  }
  if (run_function(session, number)) return EBM_DECLINED;
  if (model->real_count) return EBM_OK;
  frame->points = (const real *const *)session->group.columns, frame->point_count = 1; /* the labels */
  if (function->at && CALL(function->at, frame)) return EBM_DECLINED;
  const int64_t **indices = frame->indices;
  const void **results = frame->values;
  for (int64_t n = function->first_term; n < function->first_term + function->term_count; n++) {
    const Term *term = model->terms + n;
    if (term->kind != TERM_TABLE) {
      const int64_t entries = frame->lengths[function->index_count + (results - frame->values)];
      session->tables[n] = (Table){.entries = entries, .values = *results};
      session->summaries[n] = (TableSummary){
          .values = *results++, .width = term->kind == EXTRA_TABLE && !EBM_DOUBLE ? entries : 0, .is_lattice = 1};
      continue;
    }
    const int64_t *variables = model->term_variables + term->first_variable;
    Table *table = session->tables + n;
    *table = (Table){.arity = term->arity, .is_shared = term->is_shared, .variables = variables, .values = *results++,
                     .lags = model->term_lags + term->first_variable, .loops = term->stencil_loops};
    if (table->loops) table->stencil = indices;
    else table->samples = *indices, table->elements = indices + 1;
    table->instances = frame->lengths[indices - frame->indices];
    if (table->loops && !open_stencil(session, table)) return EBM_DECLINED;
    const int64_t rows = term->is_shared ? 1 : table->instances;
    int64_t width = 1;
    for (int64_t slot = 0; slot < term->arity; slot++) width *= session->variables[variables[slot]].width;
    const real *weights = term->is_weighted ? *results++ : NULL;
    TableSummary *summary = session->summaries + n;
    if (!(weights && TAKES_COMPACT_TABLES && keep_weights(session->scratch, table, weights, width, summary))) {
      if (weights && rows * width > MOST_ENTRIES) return EBM_DECLINED;
      if (weights) table->values = multiplied_out(session->scratch, table->values, weights, rows, width);
      table->entries = rows * width;
      *summary = (TableSummary){table->values, rows, width, .is_shared = (int)term->is_shared};
    }
    indices += (term->stencil_loops ? term->stencil_loops : 1) + term->arity * (1 + term->stencil_loops);
  }
  return EBM_OK;
}

/* Checks that all tables hold energies, with digits enough for these queries, and lays the variables out. */
static int start_queries(Session *session, const Query *queries, int64_t count) {
  const Model *model = &session->model;
  for (int64_t n = 0; n < model->term_count; n++) {
    const Term *term = model->terms + n;
    TableSummary *summary = session->summaries + n;
    const Range range = summary->range =
        range_of(summary->values, term->kind == TERM_TABLE ? session->tables[n].entries : summary->width);
    if (range.is_invalid && term->kind == TERM_TABLE) return EBM_DECLINED; /* the solver checks the others */
    if (!EBM_DOUBLE && (range.has_inf || range.is_invalid) && term->may_overflow) return EBM_DECLINED;
    session->tables[n].cotangent = session->tables[n].kept = NULL;
  }
  int64_t run_length = 1; /* of a minimum */
  if (model->measure != NO_SLOT)
    run_length = greatest_extent(~0, session->frames[model->measure].indices, session->group.count);
  for (int64_t n = 0; n < count && !EBM_DOUBLE; n++)
    if ((!n || queries[n].sharpness != queries[n - 1].sharpness) &&
        tables_need_float64(session->summaries, model->term_count, queries[n].sharpness,
                            queries[n].beta < INF ? 1 : run_length))
      return EBM_DECLINED;
  session->layout =
      lay_out(session->scratch, &session->group, session->variables, model->variable_count, model->extents);
  session->layout.widest = model->labels;
  return session->layout.size * model->labels > MOST_ENTRIES ? EBM_DECLINED : EBM_OK;
}

/* One of the model's weighted sums of tables; NULL if a scale would turn an inf into no energy, or the solver
 * declines. */
static Problem *problem_of(Session *session, int64_t number) {
  const Model *model = &session->model;
  int64_t count = 0;
  Summand *summands = TAKE(session->scratch, Summand, model->term_count);
  Extras extras = {.session = session, .routing = &session->routing, .lists = session->lists};
  if (model->sequence != NO_SLOT) {
    extras.sequence = session->group.columns[model->sequence];
    extras.sequence_lengths = session->group.sizes[~model->extents[model->fields[model->sequence].first_extent]];
  }
  if (model->measure != NO_SLOT)
    extras.measures = session->frames[model->measure].indices, extras.lengths = session->frames[model->measure].lengths;
  for (const Part *part = model->parts; part < model->parts + model->part_count; part++) {
    const Function *function = model->functions + part->function;
    const int has_gradient = function->backward != 0;
    if (part->problem != number) continue;
    if (!part->function) extras.scale += part->scale;
    for (int64_t n = function->first_term; n < function->first_term + function->term_count; n++) {
      if (model->terms[n].kind != TERM_TABLE) {
        extras.tables = session->tables + n;
        break;
      }
      if (part->scale <= 0 && session->summaries[n].range.has_inf) return NULL;
      summands[count++] = (Summand){session->tables + n, (real)part->scale, has_gradient};
    }
  }
  return open_problem(session->scratch, model->settings, &session->layout, summands, count, &extras);
}

/* Answers a query. Only the set `wrong` may be empty. */
static int run_query(Session *session, Problem *problem, const Query *query, int is_differentiable, double *values,
                     int32_t *labels, Pass **pass) {
  memset(labels, 0, session->layout.size * sizeof *labels);
  if (!(*pass = reduce(problem, query->over, query->beta, is_differentiable, values, labels))) return EBM_NO_MEMORY;
  for (int64_t sample = 0; sample < session->group.count; sample++)
    if (!isfinite(values[sample]) && !(query->over == QUERY_WRONG && values[sample] == INF)) return EBM_DECLINED;
  return EBM_OK;
}

/* Sets the losses from the tables. With `weights`, it also sets the tables' cotangents. */
static int solve(Session *session, const double *weights, double *losses) {
  const Model *model = &session->model;
  Scratch *scratch = session->scratch;
  const int64_t count = session->group.count;
  int status = start_queries(session, model->queries, model->query_count);
  if (status) return status;
  Problem **problems = TAKE(scratch, Problem *, model->problem_count);
  for (int64_t n = 0; n < model->problem_count; n++)
    if (!(problems[n] = problem_of(session, n))) return EBM_DECLINED;
  Pass **passes = TAKE(scratch, Pass *, model->query_count);
  double **values = TAKE(scratch, double *, model->query_count);
  for (int64_t n = 0; n < model->query_count; n++) {
    const Query *query = model->queries + n;
    int32_t *labels = TAKE(scratch, int32_t, session->layout.size);
    values[n] = TAKE(scratch, double, count), session->routing.query = n;
    if ((status = run_query(session, problems[query->problem], query, weights != NULL, values[n], labels, passes + n)))
      return status;
  }
  const Function *formula = model->functions + model->function_count - 1;
  Frame *frame = session->frames + model->function_count - 1;
  frame->queries = (const double *const *)values;
  if (run_function(session, model->function_count - 1)) return EBM_DECLINED;
  for (int64_t sample = 0; sample < count; sample++)
    if (!isfinite(losses[sample] = ((const double *)frame->values[0])[sample])) return EBM_DECLINED;
  if (!weights) return EBM_OK;

  frame->cotangents = (const void *const *)&weights;
  CALL(formula->backward, frame);
  for (int64_t n = 0; n < model->query_count; n++) {
    int64_t sample = 0;
    while (sample < count && frame->query_gradients[n][sample] == 0) sample++;
    if (sample < count && !reduce_backward(problems[model->queries[n].problem], passes[n], frame->query_gradients[n]))
      return EBM_NO_MEMORY;
  }
  for (int64_t n = 0; n < model->problem_count; n++) add_cotangents(problems[n]);
  return EBM_OK;
}

/* The derivative of `multiplied_out`. `factors` has the shared table and the weights, and `cotangents` takes theirs. */
static void factor_cotangents(Scratch *scratch, const Table *table, int64_t width, const void *const *factors,
                              const void **cotangents) {
  const real *shared = factors[0], *weights = factors[1];
  real *of_shared = TAKE_ZEROS(scratch, real, width), *of_weights = TAKE_ZEROS(scratch, real, table->instances);
  for (int64_t n = 0; table->cotangent && n < table->instances; n++)
    for (int64_t at = 0; at < width; at++) {
      of_shared[at] += times(table->cotangent[n * width + at], weights[n]);
      of_weights[n] += times(table->cotangent[n * width + at], shared[at]);
    }
  cotangents[0] = of_shared, cotangents[1] = of_weights;
}

/* Carries the cotangents of the energy's tables, or a cost's, on to the gradient. */
static void tables_backward(Session *session, int64_t number) {
  const Function *function = session->model.functions + number;
  const Table *tables = session->tables + function->first_term;
  int is_needed = 0;
  for (int64_t n = 0; n < function->term_count && !is_needed; n++)
    is_needed = (tables[n].cotangent && !is_all_zero(tables[n].cotangent, tables[n].entries)) ||
                (tables[n].weight_cotangent && !is_all_zero(tables[n].weight_cotangent, tables[n].instances));
  if (!is_needed || !function->backward) return;
  Scratch *scratch = session->scratch;
  const void **cotangents = TAKE(scratch, const void *, 2 * function->term_count);
  for (int64_t n = function->first_term, at = 0; n < function->first_term + function->term_count; n++, at++) {
    const Table *table = session->tables + n;
    if (session->model.terms[n].is_weighted && !table->weights) {
      factor_cotangents(scratch, table, session->summaries[n].width, session->frames[number].values + at,
                        cotangents + at);
      at++;
    } else {
      cotangents[at] = table->cotangent ? table->cotangent : TAKE_ZEROS(scratch, real, table->entries);
      if (table->weights)
        cotangents[++at] =
            table->weight_cotangent ? table->weight_cotangent : TAKE_ZEROS(scratch, real, table->instances);
    }
  }
  session->frames[number].cotangents = cotangents;
  CALL(function->backward, session->frames + number);
}

/* The losses of a list of samples, or of all for NULL, and their gradient if the session has one. `done` counts those
 * that are finished. */
static int evaluate(Session *session, const int64_t *samples, int64_t count, const double *weights, double *losses,
                    int64_t *done) {
  const int64_t sources = session->model.function_count - 1;
  for (*done = 0; *done < count;) {
    const int64_t first = *done, end = count == 1 ? 1 : end_of_group(session, samples, first, count);
    int status = EBM_OK;
    start_group(session, samples, first, end);
    for (int64_t number = 0; number < sources && !status; number++) status = tabulate(session, number);
    if (status || (status = solve(session, session->gradient ? weights + first : NULL, losses + first))) return status;
    for (int64_t number = 0; number < sources && session->gradient; number++) tables_backward(session, number);
    if (should_stop(session->layout.size * session->model.labels + 1)) return EBM_NO_MEMORY;
    *done = end;
  }
  return EBM_OK;
}

#endif
