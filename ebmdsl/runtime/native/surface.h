/* The energy at chosen values of the real variables: the functions of inference/native_surface.h, and entry points that
 * give the same to a search in Python. It is built after driver.h, for a solver that chooses its points.
 *
 * The energy is the model's first function. Its forward pass has done the work that needs no point. */
#ifndef EBM_SURFACE_H
#define EBM_SURFACE_H

#include "../../inference/native_surface.h"
#include "driver.h"

/* About the operations behind one entry of a table, for `should_stop`. */
#define WORK_OF_AN_ENTRY 64

struct Reading {
  Frame frame;
};

static Surface surface_of(void *address) {
  Session *session = address;
  const Model *model = &session->model;
  Surface surface = {session, session->group.count, model->real_count, .has_gradient = session->gradient != NULL};
  surface.has_equal_sizes = 1;
  for (const int64_t **sizes = session->group.sizes; sizes < session->group.sizes + model->size_count; sizes++)
    for (int64_t sample = 1; sample < surface.samples; sample++) surface.has_equal_sizes &= (*sizes)[sample] == **sizes;
  int64_t *firsts = surface.firsts = TAKE(session->scratch, int64_t, surface.samples * surface.variables + 1);
  for (const Span *span = session->spans; span < session->spans + session->span_count; span++)
    for (int64_t sample = span->first; sample < span->stop; sample++)
      for (const int64_t *field = model->reals; field < model->reals + surface.variables; field++) {
        const int64_t *rows = session->starts[*field] + sample;
        *firsts++ = surface.size;
        surface.size += (rows[1] - rows[0]) * model->fields[*field].real_width;
      }
  *firsts = surface.size;
  surface.given = TAKE(session->scratch, double, surface.size);
  for (int64_t variable = 0; variable < surface.variables; variable++) {
    const real *labels = session->group.columns[model->reals[variable]];
    for (firsts = surface.firsts + variable; firsts < surface.firsts + surface.samples * surface.variables;
         firsts += surface.variables)
      for (int64_t element = firsts[0]; element < firsts[1]; element++)
        surface.given[element] = labels ? *labels++ : NAN;
  }
  return surface;
}

/* Copies one variable from `points`, [size, count], to `rows` as generated code has it, [rows, count, a row's shape].
 * With `is_back` it copies the other way, and NULL rows stand for zeros. */
INLINE void copy_variable(const Surface *surface, int64_t variable, int64_t count, double *points, real *rows,
                          int is_back) {
  const Model *model = &((Session *)surface->session)->model;
  const int64_t width = model->fields[model->reals[variable]].real_width, *firsts = surface->firsts + variable;
  for (int64_t sample = 0, at = 0; sample < surface->samples; sample++, firsts += surface->variables)
    for (int64_t row = firsts[0]; row < firsts[1]; row += width)
      for (int64_t point = 0; point < count; point++)
        for (int64_t element = row; element < row + width; element++, at++)
          if (is_back) points[element * count + point] = rows ? rows[at] : 0;
          else rows[at] = (real)points[element * count + point];
}

/* As `read_energy`. Without `has_constants`, it leaves out the terms that read no real variable. */
static Reading *read_terms(const Surface *surface, const double *points, int64_t count, int has_constants,
                           double *energies) {
  Session *session = surface->session;
  const Model *model = &session->model;
  const Function *energy = model->functions;
  Scratch *scratch = session->scratch;
  Reading *reading = TAKE(scratch, Reading, 1);
  Frame *frame = memcpy(&reading->frame, session->frames, sizeof *frame);
  const real **by_field = TAKE(scratch, const real *, model->field_count);
  for (int64_t variable = 0; variable < surface->variables; variable++) {
    const int64_t field = model->reals[variable];
    const int64_t size = rows_in_group(session, session->starts[field]) * model->fields[field].real_width;
    real *rows = TAKE(scratch, real, size * count);
    copy_variable(surface, variable, count, (double *)points, rows, 0);
    by_field[field] = rows;
  }
  frame->points = by_field, frame->point_count = count;
  frame->values = TAKE(scratch, const void *, energy->term_count);
  if (CALL(energy->at, frame)) return NULL;
  memset(energies, 0, surface->samples * count * sizeof *energies);
  for (int64_t n = 0; n < energy->term_count; n++) {
    const Term term = model->terms[n];
    const int64_t *samples = frame->indices[n], instances = frame->lengths[n];
    const real *values = frame->values[n];
    if (!term.varies && !is_all_finite(values, term.is_shared ? 1 : instances)) return NULL;
    if (should_stop(WORK_OF_AN_ENTRY * instances * count)) fail(frame);
    if (!term.varies && !has_constants) continue;
    const int64_t step = term.varies ? count : !term.is_shared;
    for (int64_t at = 0; at < instances; at++)
      for (int64_t point = 0; point < count; point++)
        energies[samples[at] * count + point] += values[at * step + point * term.varies];
  }
  for (int64_t at = 0; at < surface->samples * count; at++)
    if (!(energies[at] > -INFINITY)) return NULL;
  return reading;
}

static Reading *read_energy(const Surface *surface, const double *points, int64_t count, double *energies) {
  return read_terms(surface, points, count, 1, energies);
}

/* A reading's frame with the cotangents of its terms, given a weight for each sample; NULL weights are 1. */
static Frame with_cotangents(Session *session, const Reading *reading, const double *weights) {
  Frame frame = reading->frame;
  const int64_t terms = session->model.functions->term_count;
  const void **cotangents = TAKE(session->scratch, const void *, terms);
  for (int64_t n = 0; n < terms; n++) {
    const Term term = session->model.terms[n];
    const int64_t entries = frame.lengths[n] * (term.varies ? frame.point_count : 1);
    real *cotangent = TAKE(session->scratch, real, entries + 1);
    double total = 0;
    for (int64_t at = 0; at < entries; at++) total += cotangent[at] = weights ? (real)weights[frame.indices[n][at]] : 1;
    if (term.is_shared) cotangent[0] = (real)total;
    cotangents[n] = cotangent;
  }
  frame.cotangents = cotangents;
  return frame;
}

static void find_slopes(const Surface *surface, const Reading *reading, double *slopes) {
  Session *session = surface->session;
  Frame frame = with_cotangents(session, reading, NULL);
  frame.point_gradients = TAKE_ZEROS(session->scratch, const real *, session->model.field_count);
  CALL(session->model.functions->slopes, &frame);
  for (int64_t variable = 0; variable < surface->variables; variable++)
    copy_variable(surface, variable, frame.point_count, slopes,
                  (real *)frame.point_gradients[session->model.reals[variable]], 1);
}

static void add_energy_gradient(const Surface *surface, const Reading *reading, const double *weights) {
  Session *session = surface->session;
  if (!session->model.functions->backward) return;
  Frame frame = with_cotangents(session, reading, weights);
  CALL(session->model.functions->backward, &frame);
}

static Table *read_form(const Surface *surface, int64_t samples, int64_t *count) {
  Session *session = surface->session;
  const Model *model = &session->model;
  const Function *function = model->functions + model->form;
  const Frame *frame = session->frames + model->form;
  Table *tables = session->tables + function->first_term;
  session->group.count = samples;
  const int has_failed = run_function(session, model->form);
  session->group.count = surface->samples;
  if (has_failed) return NULL;
  for (int64_t n = 0, index = 0; n < (*count = function->term_count); index += 1 + tables[n++].arity) {
    const Term *term = model->terms + function->first_term + n;
    tables[n] = (Table){.arity = term->arity, .instances = frame->lengths[index], .entries = frame->lengths[index],
                        .variables = model->term_variables + term->first_variable, .samples = frame->indices[index],
                        .elements = frame->indices + index + 1, .values = frame->values[n]};
  }
  return tables;
}

static void set_results(const Surface *surface, int column, const double *numbers) {
  const Session *session = surface->session;
  real *of_variable = session->real_results;
  for (int64_t variable = 0; of_variable && variable < surface->variables; variable++) {
    const int64_t field = session->model.reals[variable], width = session->model.fields[field].real_width;
    const int64_t *firsts = surface->firsts + variable, *starts = session->starts[field];
    real *next = of_variable + 2 * width * starts[session->spans->first] + column;
    for (int64_t sample = 0; sample < surface->samples; sample++, firsts += surface->variables)
      for (int64_t element = firsts[0]; element < firsts[1]; element++, next += 2) *next = (real)numbers[element];
    of_variable += 2 * width * starts[session->count];
  }
}

/* A surface over all the samples of a batch, which lasts from call to call. */
typedef struct {
  Session session;
  Surface surface;
  Scratch for_points; /* until the next reading */
} OpenSurface;

void ebm_close_surface(OpenSurface *open) {
  free_scratch(&open->for_points);
  end_session(&open->session, EBM_OK);
  free(open);
}

/* Does the work that needs no point, and sets `address` to that of the surface, or to 0 if it needs the Python path.
 * All that the arguments point to, but the struct itself, must outlive it. */
int ebm_open_surface(const Model *model, void *const *patterns, void *const *data, void *const *parameters,
                     int64_t count, uint64_t *address) {
  OpenSurface *volatile open = malloc(sizeof *open);
  if (!open) return EBM_NO_MEMORY;
  *open = (OpenSurface){.session = {.model = *model, .patterns = patterns, .data = data, .parameters = parameters,
                                    .count = count},
                        .for_points.failure = &open->session.failure};
  Session *session = &open->session;
  *address = 0;
  if (setjmp(session->failure)) return ebm_close_surface(open), EBM_NO_MEMORY;
  start_session(session);
  start_group(session, NULL, 0, count);
  if (run_function(session, 0)) return ebm_close_surface(open), EBM_OK;
  open->surface = surface_of(session);
  session->scratch = &open->for_points;
  *address = (uintptr_t)open;
  return EBM_OK;
}

/* Sets the `energies`, [samples, count], of the terms that read real variables; and unless it is NULL, their `slopes`.
 * The first energy is NaN if the points need the Python path. */
int ebm_read_surface(OpenSurface *open, int64_t count, const double *points, double *energies, double *slopes) {
  if (setjmp(open->session.failure)) return EBM_NO_MEMORY;
  clear_scratch(&open->for_points);
  const Reading *reading = read_terms(&open->surface, points, count, 0, energies);
  if (!reading) energies[0] = NAN;
  else if (slopes) find_slopes(&open->surface, reading, slopes);
  return EBM_OK;
}

#endif
