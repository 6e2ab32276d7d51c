/* The solver in C for a model whose variables are all real: the energy at the labels, and closed forms over whatever
 * is free. inference/native_solver.h declares the functions, and inference/native_surface.h defines the terms.
 *
 * It serves only the plain cases of norms.py and gaussian.py. Any other gives NaN, which leaves it to those. */
#include "../../native_surface.h"

typedef int64_t i64;
#define SHOULD_STOP should_stop
#include "band.h"

/* assembly.py fills these. The settings overlay an array of words. */
typedef struct {
  int64_t is_output;
  int64_t step;       /* its elements at each step of a chain */
  int64_t cone_size;  /* for a norm: how many elements it joins, */
  double slope;       /* its multiple, */
  double log_volume;  /* and each element's share of the logarithm of the integral of exp(-norm) */
} RealVariable;

typedef struct __attribute__((may_alias)) {
  int64_t has_form, has_gradient;
  int64_t reads_sizes_alone; /* whether nothing else in a sample decides its Hessian */
  int64_t widest_band, most_band_entries;
  double largest_condition; /* at which two Newton steps leave no error */
  const RealVariable *variables;
} Settings;

struct Problem {
  Scratch *scratch;
  const Settings *settings;
  Surface surface;
  double scale;
  int64_t matrices; /* how many samples read the form: all, or the first if all have its Hessian */
  Table *form; /* the centres of the norms, or the multiple of each product of two elements; NULL until it is read */
  int64_t form_count;
};

/* The Cholesky factors of the Hessians over the free elements, end to end. */
typedef struct {
  int64_t width, *starts; /* [matrices + 1]: each one's first row */
  int64_t *order, *rows;  /* each row's element; and each element's row, or -1 */
  double *factor;
} Band;

struct Pass {
  double beta, *point;
  uint8_t *is_free;
  Reading *reading;
  Band *band; /* NULL unless it is a Gaussian's */
};

/* Whether all samples have the same sizes, and labels at the same elements. */
static int are_alike(const Surface *surface) {
  const int64_t each = surface->firsts[surface->variables];
  int is_alike = surface->has_equal_sizes;
  for (int64_t element = each; is_alike && element < surface->size; element++)
    is_alike = !isnan(surface->given[element]) == !isnan(surface->given[element - each]);
  return is_alike;
}

static Problem *open_problem(Scratch *scratch, const uint64_t *settings, const Layout *layout, const Summand *summands,
                             int64_t count, const Extras *extras) {
  if (!(extras->scale > 0)) return NULL;
  Problem *problem = TAKE(scratch, Problem, 1);
  *problem = (Problem){scratch, (const Settings *)settings, surface_of(extras->session), extras->scale};
  problem->matrices = problem->settings->reads_sizes_alone && are_alike(&problem->surface) ? 1 : problem->surface.samples;
  return problem;
}

/* Norms. */

/* Moves the free elements to their centres. Sets the least `energies`, and the `gains` of a soft minimum over those. */
static int solve_cones(Problem *problem, Pass *pass, int needs_gradient, double *energies, double *gains) {
  const Surface *surface = &problem->surface;
  for (const Table *table = problem->form; table < problem->form + problem->form_count; table++)
    for (int64_t n = 0; n < table->instances; n++) {
      const int64_t *firsts = surface->firsts + table->samples[n] * surface->variables + table->variables[0];
      const int64_t element = firsts[0] + table->elements[0][n]; /* a norm covers its variable once */
      if (!isfinite(table->values[n])) return 0;
      if (pass->is_free[element]) pass->point[element] = table->values[n];
    }
  for (int64_t n = 0; pass->beta < INFINITY && n < surface->variables; n++) {
    const RealVariable variable = problem->settings->variables[n];
    const double gain = (log(pass->beta * problem->scale * variable.slope) - variable.log_volume) / pass->beta;
    for (int64_t sample = 0; sample < surface->samples; sample++) {
      const int64_t *firsts = surface->firsts + sample * surface->variables + n;
      for (int64_t cone = firsts[0]; cone < firsts[1]; cone += variable.cone_size) {
        for (int64_t k = 1; k < variable.cone_size; k++)
          if (pass->is_free[cone + k] != pass->is_free[cone]) return 0;
        if (pass->is_free[cone]) gains[sample] += gain * variable.cone_size;
      }
    }
  }
  if (!(pass->reading = read_energy(surface, pass->point, 1, energies))) return 0;
  if (!needs_gradient) return 1;
  /* If the energy rounds a centre differently, the point misses the kink, and the gradient would have its slope. */
  double *slopes = TAKE(problem->scratch, double, surface->size);
  find_slopes(surface, pass->reading, slopes);
  for (int64_t element = 0; element < surface->size; element++)
    if (pass->is_free[element] && slopes[element] != 0) return 0;
  return 1;
}

/* Quadratics. */

/* Vectors that share a matrix are solved side by side, so that each need not wait on its previous row. */
#define VECTORS_AT_ONCE 4

/* Numbers the free elements step by step, with a step's latents first, as `BatchSpace.elimination_orders` does. */
static void order_rows(const Problem *problem, const uint8_t *is_free, Band *band) {
  const int64_t variables = problem->surface.variables;
  int64_t *restrict rows = band->rows, *restrict order = band->order, row = 0;
  for (int64_t matrix = 0; matrix < problem->matrices; matrix++) {
    const int64_t *firsts = problem->surface.firsts + matrix * variables;
    band->starts[matrix] = row;
    for (int64_t step = 0, left = firsts[variables] - firsts[0]; left; step++)
      for (int is_output = 0; is_output < 2; is_output++)
        for (int64_t n = 0; n < variables; n++) {
          const RealVariable variable = problem->settings->variables[n];
          if (variable.is_output != is_output) continue;
          const int64_t first = firsts[n] + step * variable.step;
          const int64_t end = first + variable.step < firsts[n + 1] ? first + variable.step : firsts[n + 1];
          for (int64_t element = first; element < end; element++, left--)
            rows[element] = is_free[element] ? row : -1, order[row] = element, row += is_free[element];
        }
  }
  band->starts[problem->matrices] = row;
}

/* The rows of one variable's elements in one sample. */
typedef struct {
  const int64_t *rows;
  uint64_t count;
} Slot;

/* Runs some statements for each product of two free elements. They see its number `n` in the table, its `sample`, its
 * `row` in the band, and its `offset` from the diagonal. Only a guarded read can be out of range. */
#define FOR_EACH_PRODUCT(surface, band, table, ...)                                                        \
  for (int64_t n = 0, instances = (table)->instances; n < instances;) {                                    \
    const int64_t *samples = (table)->samples, *left = (table)->elements[0], *right = (table)->elements[1]; \
    const int64_t sample = samples[n];                                                                     \
    const Slot first = slot_of(surface, band, table, 0, sample), second = slot_of(surface, band, table, 1, sample); \
    for (; n < instances && samples[n] == sample; n++) {                                                   \
      if ((uint64_t)left[n] >= first.count || (uint64_t)right[n] >= second.count) continue;                \
      const int64_t a = first.rows[left[n]], b = second.rows[right[n]];                                    \
      const int64_t row = a < b ? a : b, offset = a + b - 2 * row;                                         \
      if (row >= 0) { __VA_ARGS__ }                                                                        \
    }                                                                                                      \
  }

INLINE Slot slot_of(const Surface *surface, const Band *band, const Table *table, int slot, int64_t sample) {
  const int64_t *firsts = surface->firsts + sample * surface->variables + table->variables[slot];
  return (Slot){band->rows + firsts[0], firsts[1] - firsts[0]};
}

/* Makes room for entries up to `offset` from the diagonal. Returns 0 if the band would be too wide. */
static __attribute__((noinline)) int widen(const Problem *problem, Band *band, int64_t offset) {
  const int64_t rows = band->starts[problem->matrices];
  if (offset >= problem->settings->widest_band || rows * (offset + 1) > problem->settings->most_band_entries) return 0;
  const int64_t width = offset + 1 + offset / 8; /* so that a wide band is copied seldom */
  double *copy = TAKE_ZEROS(problem->scratch, double, rows * width);
  for (int64_t k = 0; k < band->width; k++)
    for (int64_t j = 0; j < rows; j++) copy[j * width + k] = band->factor[j * band->width + k];
  band->factor = copy, band->width = width;
  return 1;
}

/* The Hessians, not yet factorised; NULL if their band is too wide. */
static __attribute__((noinline)) Band *assemble(const Problem *problem, const uint8_t *is_free) {
  const Surface *surface = &problem->surface;
  const int64_t size = surface->firsts[problem->matrices * surface->variables];
  Scratch *scratch = problem->scratch;
  Band *band = TAKE(scratch, Band, 1);
  *band = (Band){0, TAKE(scratch, int64_t, problem->matrices + 1), TAKE(scratch, int64_t, size + 1),
                 TAKE(scratch, int64_t, size)};
  order_rows(problem, is_free, band);
  if (!widen(problem, band, 0)) return NULL;
  for (const Table *table = problem->form; table < problem->form + problem->form_count; table++)
    FOR_EACH_PRODUCT(surface, band, table,
                     if (offset >= band->width && !widen(problem, band, offset)) return NULL;
                     band->factor[row * band->width + offset] += (offset ? 1 : 2) * (double)table->values[n];)
  return band;
}

/* Factorises the Hessians. Sets the square `roots` of their diagonals, and starts the inverse iteration of hessian.py's
 * `condition_numbers`, with each iterate's length in `lengths`. Returns 0 unless all are positive definite. */
static __attribute__((noinline)) int factorise(const Problem *problem, const Band *band, double *roots, double *iterate,
                                               double *lengths) {
  double *first_iterate = TAKE(problem->scratch, double, band->starts[problem->matrices]);
  for (int64_t matrix = 0, known = 0; matrix < problem->matrices; matrix++) {
    const int64_t start = band->starts[matrix], rows = band->starts[matrix + 1] - start;
    double *factor = band->factor + start * band->width, squares = 0;
    for (; known < rows; known++) first_iterate[known] = 1 + 2 * cos((double)known * known);
    for (int64_t j = 0; j < rows; j++) {
      roots[start + j] = sqrt(factor[j * band->width]);
      iterate[start + j] = first_iterate[j], squares += first_iterate[j] * first_iterate[j];
    }
    lengths[matrix] = sqrt(squares);
    if (band_factorise(factor, rows, band->width)) return 0;
  }
  return 1;
}

/* Replaces the `slopes` at the free elements by Newton's step. A second column of the same solves takes a step of the
 * inverse iteration, after which `lengths` estimates each condition number. */
static __attribute__((noinline)) void solve_steps(const Problem *problem, const Band *band, double *slopes,
                                                  const double *roots, double *iterate, double *lengths) {
  const Surface *surface = &problem->surface;
  const int64_t width = band->width, *starts = band->starts, *order = band->order;
  double *columns = TAKE(problem->scratch, double, 2 * surface->firsts[problem->matrices * surface->variables]);
  for (int64_t matrix = 0; matrix < problem->matrices; matrix++) {
    const int64_t start = starts[matrix], end = starts[matrix + 1];
    double shrink = 1 / lengths[matrix], squares = 0;
    for (int64_t j = start; j < end; j++)
      columns[2 * order[j]] = slopes[order[j]], columns[2 * order[j] + 1] = roots[j] * iterate[j] * shrink;
    band_solve(band->factor + start * width, end - start, width, order + start, 0, 2, 1, 2, columns, columns);
    for (int64_t j = start; j < end; j++) {
      slopes[order[j]] = columns[2 * order[j]], iterate[j] = roots[j] * columns[2 * order[j] + 1];
      squares += iterate[j] * iterate[j];
    }
    lengths[matrix] = sqrt(squares);
  }
  const int64_t each = surface->firsts[surface->variables];
  for (int64_t sample = problem->matrices; each && sample < surface->samples; sample += VECTORS_AT_ONCE) {
    const int64_t count = surface->samples - sample < VECTORS_AT_ONCE ? surface->samples - sample : VECTORS_AT_ONCE;
    band_solve(band->factor, starts[1], width, order, 0, 1, each, count, slopes + sample * each, slopes + sample * each);
  }
}

/* Takes the Newton steps of gaussian.py. Sets the least `energies`, and the `gains` of a soft minimum over those. */
static int solve_quadratic(Problem *problem, Pass *pass, int needs_gradient, double *energies, double *gains) {
  const Surface *surface = &problem->surface;
  Scratch *scratch = problem->scratch;
  const Band *band = pass->band = assemble(problem, pass->is_free);
  if (!band) return 0;
  const int64_t *starts = band->starts, size = surface->size;
  double *roots = TAKE(scratch, double, starts[problem->matrices]), *lengths = TAKE(scratch, double, surface->samples);
  double *iterate = TAKE(scratch, double, starts[problem->matrices]);
  double *slopes = TAKE(scratch, double, size), *steps = TAKE(scratch, double, size);
  if (!factorise(problem, band, roots, iterate, lengths)) return 0;
  for (int step = 0; step < 2; step++) {
    const Reading *reading = read_energy(surface, pass->point, 1, energies);
    if (!reading) return 0;
    find_slopes(surface, reading, slopes);
    solve_steps(problem, band, memcpy(steps, slopes, size * sizeof *steps), roots, iterate, lengths);
    for (int64_t sample = 0; sample < surface->samples; sample++) {
      const int64_t *firsts = surface->firsts + sample * surface->variables;
      double fall = 0;
      for (int64_t element = firsts[0]; element < firsts[surface->variables]; element++)
        if (pass->is_free[element]) pass->point[element] -= steps[element], fall += slopes[element] * steps[element];
      energies[sample] -= fall / 2;
    }
  }
  for (int64_t matrix = 0; matrix < problem->matrices; matrix++) {
    if (!(lengths[matrix] <= problem->settings->largest_condition)) return 0;
    if (pass->beta == INFINITY) continue;
    double sum = (starts[matrix + 1] - starts[matrix]) * log(pass->beta * problem->scale / 6.283185307179586) / 2;
    double product = 1;
    for (int64_t j = starts[matrix]; j < starts[matrix + 1]; j++) /* a logarithm only when the product is extreme */
      if ((product *= band->factor[j * band->width]) > 1e100 || product < 1e-100) sum += log(product), product = 1;
    gains[matrix] = (sum + log(product)) / pass->beta;
  }
  for (int64_t sample = problem->matrices; sample < surface->samples; sample++) gains[sample] = gains[0];
  return !needs_gradient || (pass->reading = read_energy(surface, pass->point, 1, lengths));
}

/* The band of the Hessians' inverses. */
static const double *inverse_of(const Problem *problem, const Band *band) {
  const int64_t *starts = band->starts, width = band->width;
  double *inverse = TAKE_ZEROS(problem->scratch, double, starts[problem->matrices] * width);
  for (int64_t n = 0; n < problem->matrices; n++)
    band_invert(band->factor + starts[n] * width, starts[n + 1] - starts[n], width, inverse + starts[n] * width);
  return inverse;
}

/* The solver. */

static Pass *reduce(Problem *problem, int64_t over, double beta, int is_differentiable, double *values,
                    int32_t *labels) {
  const Surface *surface = &problem->surface;
  Scratch *scratch = problem->scratch;
  Pass *pass = TAKE(scratch, Pass, 1);
  *pass = (Pass){beta, TAKE(scratch, double, surface->size), TAKE(scratch, uint8_t, surface->size)};
  int has_free = 0, is_served;
  for (int64_t element = 0; element < surface->size; element++) {
    has_free |= pass->is_free[element] = over != QUERY_TRUTH || isnan(surface->given[element]);
    pass->point[element] = pass->is_free[element] ? 0 : surface->given[element];
  }
  double *gains = TAKE_ZEROS(scratch, double, surface->samples);
  const int needs_gradient = is_differentiable && surface->has_gradient;
  if (has_free && problem->settings->has_form && !problem->form)
    problem->form = read_form(surface, problem->matrices, &problem->form_count);
  if (!has_free) is_served = (pass->reading = read_energy(surface, pass->point, 1, values)) != NULL;
  else if (!problem->form) is_served = 0;
  else if (problem->settings->variables->cone_size) is_served = solve_cones(problem, pass, needs_gradient, values, gains);
  else is_served = solve_quadratic(problem, pass, needs_gradient, values, gains);
  for (int64_t sample = 0; sample < surface->samples; sample++)
    values[sample] = is_served ? problem->scale * values[sample] + gains[sample] : NAN;
  set_results(surface, 0, pass->point);
  return should_stop(surface->size) ? NULL : pass;
}

static int reduce_backward(Problem *problem, const Pass *pass, const double *weights) {
  const Surface *surface = &problem->surface;
  double *scaled = TAKE(problem->scratch, double, surface->samples);
  for (int64_t sample = 0; sample < surface->samples; sample++) scaled[sample] = problem->scale * weights[sample];
  add_energy_gradient(surface, pass->reading, scaled);
  if (!pass->band || pass->beta == INFINITY || !problem->settings->has_gradient) return 1;
  /* The gradient of half the log determinant for a product's multiple is the inverse's entry for its two elements. */
  const Band *band = pass->band;
  const double *inverse = inverse_of(problem, band);
  double *by_matrix = TAKE_ZEROS(problem->scratch, double, problem->matrices);
  for (int64_t n = 0; n < surface->samples; n++) by_matrix[n < problem->matrices ? n : 0] += weights[n] / pass->beta;
  for (Table *table = problem->form; table < problem->form + problem->form_count; table++) {
    if (!table->cotangent) table->cotangent = TAKE_ZEROS(problem->scratch, real, table->entries);
    FOR_EACH_PRODUCT(surface, band, table, table->cotangent[n] += by_matrix[sample] * inverse[row * band->width + offset];)
  }
  return 1;
}

static void add_cotangents(Problem *problem) {} /* `reduce_backward` has left nothing to add */

static int find_marginals(Problem *problem, const Pass *pass, real *rows) {
  const Surface *surface = &problem->surface;
  const double sharpness = pass->beta * problem->scale;
  const double *inverse = pass->band && sharpness < INFINITY ? inverse_of(problem, pass->band) : NULL;
  double *variances = TAKE_ZEROS(problem->scratch, double, surface->size);
  for (int64_t n = 0; sharpness < INFINITY && n < problem->matrices * surface->variables; n++) {
    const RealVariable *variable = problem->settings->variables + n % surface->variables;
    for (int64_t element = surface->firsts[n]; element < surface->firsts[n + 1]; element++)
      if (pass->is_free[element])
        variances[element] = inverse ? inverse[pass->band->rows[element] * pass->band->width] / sharpness
                                     : (variable->cone_size + 1) / pow(sharpness * variable->slope, 2);
  }
  const int64_t known = surface->firsts[problem->matrices * surface->variables];
  for (int64_t element = known; element < surface->size; element++) variances[element] = variances[element - known];
  set_results(surface, 1, variances);
  return 1;
}
