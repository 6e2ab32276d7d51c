/* A dense model's energy on some samples, and its gradient, as in energy.py and couplings.py.
 *
 * The energy is a constant for each sample, plus *unary* energies, plus *couplings*, which each join two variables by
 * a matrix. Unary energies and *beliefs*, the probabilities of the values, are arrays [samples, values, elements].
 *
 * A matrix multiplies the *features* of beliefs. A *weighted* coupling has a weight for each pair of elements, times a
 * fixed table over their values; that table is factored, and a sample has a row of features for each factor. Any other
 * coupling has a row of its matrix for each value of each element, and a sample's beliefs are its one row of features.
 *
 * A coupling within one variable has no diagonal, since that joins the unary energies. If it is *symmetric* it holds
 * M + M', and gives a field only to side 1. */
#ifndef EBM_DENSE_ENERGY_H
#define EBM_DENSE_ENERGY_H

#include "../../../backends/matrix_product.h"
#include "../../../backends/precision.h"
#include "../../native_solver.h"
#include "matrices.h"
#include "route.h"

/* The rows of some samples, or one that they all share. */
typedef struct {
  real *at;
  int64_t step; /* 0 if it is shared */
} Rows;

typedef struct {
  const ArrayTerm *term;
  int64_t variables[2], lengths[2]; /* by side; the latter is that of a row of features */
  int64_t rank, count, step;        /* a sample's rows of features; the matrices, and the step to a sample's */
  const real *factors[2];           /* by side, [values, rank]; NULL unless it is weighted */
  /* Entry n has a row for each feature of side n. The second matrix is a copy for whoever needs it, and the gradient
   * is the sum of its two forms. Any but the first matrix may be NULL. */
  real *matrices[2], *gradients[2];
} Coupling;

typedef struct {
  Scratch *scratch;
  const DenseRoute *route;
  int64_t samples, coupling_count;
  double *constants, *constant_gradients;
  Rows *unary, *unary_gradients; /* by variable; the gradients are NULL until a query adds to them */
  Coupling *couplings;
} Energy;

INLINE int64_t size_of(const ArrayVariable *variable) { return variable->width * variable->elements; }
INLINE int is_within(const Coupling *coupling) { return coupling->variables[0] == coupling->variables[1]; }
INLINE int64_t entries_of_matrix(const Coupling *coupling) { return coupling->lengths[0] * coupling->lengths[1]; }

INLINE real *copied(Scratch *scratch, const real *from, int64_t count) {
  return memcpy(TAKE(scratch, real, count), from, count * sizeof *from);
}

/* Products. */

/* out = a @ b, or with `adds` out += that. */
static void multiply_beliefs(const Energy *energy, Matrix a, Matrix b, real *out, int adds) {
  Scratch *scratch = energy->scratch, mark = *scratch;
  const int is_done = multiply_nonzeros(scratch, a, b, out, adds, energy->route->threads, NULL);
  if (!is_done && suits_blocking(a, b)) {
    blocked_product(scratch, a, b, out, adds);
  } else if (!is_done) {
    real *product = adds ? TAKE(scratch, real, a.rows * b.columns) : out;
    matrix_product(scratch, a, b, product);
    if (adds) add_scaled(out, product, 1, a.rows * b.columns);
  }
  rewind_scratch(scratch, mark);
}

/* Sets one sample's features on a side, times `scale`. */
static void set_features(const Coupling *coupling, int side, int64_t width, const real *beliefs, real scale,
                         real *features) {
  const int64_t length = coupling->lengths[side], rank = coupling->rank;
  memset(features, 0, rank * length * sizeof *features);
  if (!coupling->factors[side]) add_scaled(features, beliefs, scale, length);
  for (int64_t n = 0; coupling->factors[side] && n < width * rank; n++)
    if (coupling->factors[side][n] != 0)
      add_scaled(features + n % rank * length, beliefs + n / rank * length, scale * coupling->factors[side][n], length);
}

/* Its transpose: adds to one sample's `energies` the field that some sums for the features stand for. */
static void add_field(const Coupling *coupling, int side, int64_t width, const real *sums, real *energies) {
  const int64_t length = coupling->lengths[side], rank = coupling->rank;
  if (!coupling->factors[side]) add_scaled(energies, sums, 1, length);
  for (int64_t n = 0; coupling->factors[side] && n < width * rank; n++)
    if (coupling->factors[side][n] != 0)
      add_scaled(energies + n / rank * length, sums + n % rank * length, coupling->factors[side][n], length);
}

/* The features of all samples. Unless `weights` is NULL, each sample's are multiplied by its weight and by `scale`. */
static Matrix features_of(const Energy *energy, const Coupling *coupling, int side, const real *beliefs,
                          const double *weights, double scale) {
  const ArrayVariable *variable = energy->route->variables + coupling->variables[side];
  const int64_t length = coupling->lengths[side], size = coupling->rank * length;
  if (coupling->factors[side] || weights) {
    real *features = TAKE(energy->scratch, real, energy->samples * size);
    for (int64_t n = 0; n < energy->samples; n++)
      set_features(coupling, side, variable->width, beliefs + n * size_of(variable),
                   weights ? (real)(scale * weights[n]) : 1, features + n * size);
    beliefs = features;
  }
  return (Matrix){energy->samples * coupling->rank, length, length, 1, beliefs};
}

/* Sets the sums for the features of the side `target`, under the beliefs of the other. */
static void multiply_features(const Energy *energy, const Coupling *coupling, int target, const real *beliefs,
                              real *sums) {
  const Scratch mark = *energy->scratch;
  const Matrix features = features_of(energy, coupling, !target, beliefs, NULL, 1);
  const int64_t rows = features.rows / coupling->count, *lengths = coupling->lengths;
  for (int64_t n = 0; n < coupling->count; n++) {
    const Matrix matrix = {lengths[0], lengths[1], lengths[1], 1, coupling->matrices[0] + n * coupling->step};
    multiply_beliefs(energy, part_of(features, n * rows, rows, 0, features.columns),
                     target ? matrix : transpose_of(matrix), sums + n * rows * lengths[target], 0);
  }
  rewind_scratch(energy->scratch, mark);
}

/* Adds the gradient of `other` times its field under the `beliefs` of `side`. `features_of` applies the weights. */
static void add_outer_product(const Energy *energy, Coupling *coupling, int side, const real *beliefs,
                              const real *other, const double *weights, double scale) {
  const int adds = coupling->gradients[side] != NULL;
  if (!adds) coupling->gradients[side] = TAKE(energy->scratch, real, coupling->count * entries_of_matrix(coupling));
  const Scratch mark = *energy->scratch;
  const Matrix left = features_of(energy, coupling, side, beliefs, NULL, 1);
  const Matrix right = features_of(energy, coupling, !side, other, weights, scale);
  for (int64_t n = 0, rows = left.rows / coupling->count; n < coupling->count; n++)
    multiply_beliefs(energy, transpose_of(part_of(left, n * rows, rows, 0, left.columns)),
                     part_of(right, n * rows, rows, 0, right.columns), coupling->gradients[side] + n * coupling->step,
                     adds);
  rewind_scratch(energy->scratch, mark);
}

/* Sets or `adds` to each of a coupling's matrices `to` the transpose of that in `from`, whose rows are of `side`. */
static void transpose_matrices(const Coupling *coupling, int side, const real *from, real *to, int adds) {
  const int64_t rows = coupling->lengths[side], columns = coupling->lengths[!side];
  for (int64_t n = 0; n < coupling->count; n++) {
    const Matrix matrix = {rows, columns, columns, 1, from + n * coupling->step};
    for (int64_t top = 0; top < rows && !should_stop(TILE_SIDE * columns); top += TILE_SIDE)
      transpose_into(part_of(matrix, top, TILE_SIDE, 0, columns), to + n * coupling->step + top, rows, adds);
  }
}

/* Makes the rows of a side contiguous, as `exchange_rows` needs them. */
static void face_side(const Energy *energy, Coupling *coupling, int side) {
  if (coupling->matrices[side]) return;
  coupling->matrices[side] = TAKE(energy->scratch, real, coupling->count * entries_of_matrix(coupling));
  transpose_matrices(coupling, 0, coupling->matrices[0], coupling->matrices[side], 0);
}

/* Adds to one sample's `sums` for the other side the effect of some changes to the beliefs of one element of `side`.
 * With `is_backward`, `sums` is a cotangent, and it adds to the side's gradient. `picks` has room for the changes. */
static void exchange_rows(const Coupling *coupling, int side, int64_t sample, int64_t element, int64_t elements,
                          const Nonzero *changes, int64_t count, Nonzero *picks, real *sums, int is_backward) {
  const int64_t length = coupling->lengths[!side];
  real *matrix = (is_backward ? coupling->gradients : coupling->matrices)[side] + sample * coupling->step;
  for (int64_t feature = 0; feature < coupling->rank; feature++, sums += length) {
    int64_t picked = count, column = 0;
    if (coupling->factors[side]) {
      *picks = (Nonzero){(int32_t)element, 0};
      for (int64_t n = 0; n < count; n++)
        picks->value += changes[n].value * coupling->factors[side][changes[n].place * coupling->rank + feature];
      picked = picks->value != 0;
    } else {
      for (int64_t n = 0; n < count; n++)
        picks[n] = (Nonzero){(int32_t)(changes[n].place * elements + element), changes[n].value};
    }
    for (; !is_backward && picked > 1 && column + WIDE_STRIP * LANES <= length; column += WIDE_STRIP * LANES)
      sum_picked_rows(picks, picks + picked, matrix + column, length, WIDE_STRIP, sums + column, WIDE_STRIP * LANES, 1);
    for (int64_t n = 0; n < picked; n++) {
      real *row = matrix + picks[n].place * length + column;
      add_scaled(is_backward ? row : sums + column, is_backward ? sums : row, picks[n].value, length - column);
    }
  }
}

/* From the array terms to the energy; and with `is_backward`, from its gradient back to theirs. */

/* How many numbers a term's array has for each element or pair, and how many of those it has once it is placed. */
static void measure_term(const DenseRoute *route, const ArrayTerm *term, int64_t *labels, int64_t *places) {
  *labels = *places = 1;
  for (int side = 0; side < term->arity; side++) {
    const ArrayVariable *variable = route->variables + (side ? term->second : term->first);
    *labels *= term->rank ? 1 : variable->width, *places *= variable->elements;
  }
}

/* Adds `scale` times the term's own array to the placed one, which has an axis for the elements of each variable. */
static void exchange_placed(const Energy *energy, const ArrayTerm *term, real *own, real *placed, real scale,
                            int is_backward) {
  int64_t labels, places;
  measure_term(energy->route, term, &labels, &places);
  const int64_t runs = term->places < 0 ? 1 : term->turns, length = term->places < 0 ? places * labels : labels;
  for (int64_t n = 0; n < (term->varies_by_sample ? energy->samples : 1); n++, placed += places * labels)
    for (int64_t run = 0; run < runs; run++, own += length) {
      real *to = placed + (term->places < 0 ? 0 : energy->route->indices[term->places + run] * labels);
      add_scaled(is_backward ? own : to, is_backward ? to : own, scale, length);
    }
}

/* Adds to a variable's unary energies a placed array over its elements, or the diagonal of a coupling's. */
static void exchange_unary(const Energy *energy, const ArrayTerm *term, real *placed, int is_backward) {
  const ArrayVariable *variable = energy->route->variables + term->first;
  const Rows unary = (is_backward ? energy->unary_gradients : energy->unary)[term->first];
  const int64_t width = variable->width, elements = variable->elements, rank = term->rank;
  const real *factors = energy->route->factors + term->factors;
  int64_t labels, places;
  measure_term(energy->route, term, &labels, &places);
  const int64_t element_step = labels * (term->arity > 1 ? elements + 1 : 1);
  const int64_t value_step = rank ? 0 : term->arity > 1 ? width + 1 : 1;
  for (int64_t k = 0; k < width; k++) {
    real scale = !rank;
    for (int64_t n = 0; n < rank; n++) scale += factors[k * rank + n] * factors[(width + k) * rank + n];
    for (int64_t sample = 0; sample < (unary.step ? energy->samples : 1); sample++) {
      real *own = placed + sample * term->varies_by_sample * places * labels + k * value_step;
      real *row = unary.at + sample * unary.step + k * elements;
      for (int64_t n = 0; n < elements; n++)
        if (is_backward) own[n * element_step] += scale * row[n];
        else row[n] += scale * own[n * element_step];
    }
  }
}

/* Tables [samples, elements, elements, values, values], and their matrices [samples, values * elements, the same]. */
typedef struct {
  ArrayVariable first, second;
  real *tables, *matrices;
  int is_backward;
} Rearrangement;

static void rearrange_element(const void *address, int64_t item, int worker) {
  (void)worker;
  const Rearrangement *job = address;
  const int64_t elements = job->second.elements, width = job->second.width, length = width * elements;
  const int64_t sample = item / job->first.elements, element = item % job->first.elements;
  const int64_t table_size = job->first.width * width;
  for (int64_t k = 0; k < job->first.width; k++) {
    real *tables = job->tables + item * elements * table_size + k * width;
    real *row = job->matrices + (sample * size_of(&job->first) + k * job->first.elements + element) * length;
    if (job->is_backward) transpose_into((Matrix){width, elements, elements, 1, row}, tables, table_size, 0);
    else transpose_into((Matrix){elements, width, table_size, 1, tables}, row, elements, 0);
  }
}

static void rearrange(const Energy *energy, const Coupling *coupling, real *tables, real *matrices, int is_backward) {
  const ArrayVariable *variables = energy->route->variables;
  const Rearrangement job = {variables[coupling->variables[0]], variables[coupling->variables[1]], tables, matrices,
                             is_backward};
  for_each_item(rearrange_element, &job, coupling->count * job.first.elements,
                8 * job.first.width * coupling->lengths[1], energy->route->threads);
}

/* For a coupling within a variable: clears the diagonal of its matrices, and adds their transposes if need be. */
static void fold_within(const Energy *energy, const Coupling *coupling, real *matrices) {
  const int64_t side = coupling->lengths[0], elements = energy->route->variables[coupling->variables[0]].elements;
  for (int64_t n = 0; n < coupling->count; n++, matrices += side * side) {
    for (int64_t row = 0; row < side; row++)
      for (int64_t column = row % elements; column < side; column += elements) matrices[row * side + column] = 0;
    if (coupling->term->is_symmetric) symmetrise(matrices, side, energy->route->threads);
  }
}

static void add_coupling(Energy *energy, const ArrayTerm *term, real *placed) {
  const DenseRoute *route = energy->route;
  Coupling *coupling = energy->couplings + energy->coupling_count++;
  *coupling = (Coupling){term, {term->first, term->second}, .rank = term->rank ? term->rank : 1};
  for (int side = 0; side < 2; side++) {
    const ArrayVariable *variable = route->variables + coupling->variables[side];
    coupling->lengths[side] = term->rank ? variable->elements : size_of(variable);
    const int64_t skipped = side * route->variables[term->first].width * term->rank;
    coupling->factors[side] = term->rank ? route->factors + term->factors + skipped : NULL;
  }
  coupling->count = term->varies_by_sample ? energy->samples : 1;
  coupling->step = term->varies_by_sample * entries_of_matrix(coupling);
  const int64_t entries = coupling->count * entries_of_matrix(coupling);
  if (!term->rank) rearrange(energy, coupling, placed, coupling->matrices[0] = TAKE(energy->scratch, real, entries), 0);
  else coupling->matrices[0] = is_within(coupling) ? copied(energy->scratch, placed, entries) : placed;
  if (term->has_diagonal) exchange_unary(energy, term, placed, 0);
  if (is_within(coupling)) fold_within(energy, coupling, coupling->matrices[0]);
}

/* The gradient for a coupling's placed array. */
static real *coupling_gradient(const Energy *energy, Coupling *coupling) {
  const int64_t entries = coupling->count * entries_of_matrix(coupling);
  real *gradient = coupling->gradients[0] ? coupling->gradients[0] : TAKE_ZEROS(energy->scratch, real, entries);
  if (coupling->gradients[1]) transpose_matrices(coupling, 1, coupling->gradients[1], gradient, 1);
  if (is_within(coupling)) fold_within(energy, coupling, gradient);
  if (!coupling->term->rank) { /* the matrix is a copy, which has done its work */
    rearrange(energy, coupling, coupling->matrices[0], gradient, 1);
    gradient = coupling->matrices[0];
  }
  if (coupling->term->has_diagonal) exchange_unary(energy, coupling->term, gradient, 1);
  return gradient;
}

/* Adds a table with a row for each instance, each of which reads at most one element. */
static void exchange_listed(const Energy *energy, const Summand *summand, int is_backward) {
  const Table *table = summand->table;
  const ArrayVariable *variable = table->arity ? energy->route->variables + *table->variables : NULL;
  for (int64_t n = 0, width = variable ? variable->width : 1; n < table->instances; n++) {
    const int64_t sample = table->samples[n], first = table->is_shared ? 0 : n * width;
    if (!variable) {
      if (is_backward) table->cotangent[first] += (real)(summand->scale * energy->constant_gradients[sample]);
      else energy->constants[sample] += summand->scale * table->values[first];
      continue;
    }
    const Rows unary = (is_backward ? energy->unary_gradients : energy->unary)[*table->variables];
    real *own = unary.at + sample * unary.step + table->elements[0][n];
    for (int64_t k = 0; k < width; k++)
      if (is_backward) table->cotangent[first + k] += summand->scale * own[k * variable->elements];
      else own[k * variable->elements] += summand->scale * table->values[first + k];
  }
}

/* Zeros for each variable, which the samples share unless some term gives them different energies. */
static Rows *new_unary(const Energy *energy, const Summand *summands, int64_t count) {
  const DenseRoute *route = energy->route;
  Rows *found = TAKE(energy->scratch, Rows, route->variable_count);
  for (int64_t number = 0; number < route->variable_count; number++) {
    int varies = 0;
    for (const ArrayTerm *term = route->terms; term < route->terms + route->term_count; term++)
      varies |= term->varies_by_sample && term->first == number && (term->arity == 1 || term->has_diagonal);
    for (int64_t n = 0; n < count; n++) varies |= summands[n].table->arity && *summands[n].table->variables == number;
    const int64_t size = size_of(route->variables + number);
    found[number] = (Rows){TAKE_ZEROS(energy->scratch, real, size * (varies ? energy->samples : 1)), varies * size};
  }
  return found;
}

/* Builds the energy from the `arrays` times `scale`, and the summands. Returns 0 if some array holds no energies, or
 * forbids a pair, which a product would turn into NaN. */
static int build_energy(Energy *energy, const Table *arrays, real scale, const Summand *summands, int64_t count) {
  const DenseRoute *route = energy->route;
  energy->constants = TAKE_ZEROS(energy->scratch, double, energy->samples);
  energy->unary = new_unary(energy, summands, count);
  energy->couplings = TAKE(energy->scratch, Coupling, route->term_count);
  for (const ArrayTerm *term = route->terms; term < route->terms + route->term_count; term++, arrays++) {
    real *placed = (real *)arrays->values;
    int64_t labels, places;
    measure_term(route, term, &labels, &places);
    const int64_t entries = (term->varies_by_sample ? energy->samples : 1) * places * labels;
    if (term->places >= 0 || scale != 1) {
      placed = TAKE_ZEROS(energy->scratch, real, entries);
      exchange_placed(energy, term, (real *)arrays->values, placed, scale, 0);
    }
    if (term->arity > 1 ? !is_all_finite(placed, entries) : range_of(placed, entries).is_invalid) return 0;
    if (term->arity > 1) add_coupling(energy, term, placed);
    if (term->arity == 1) exchange_unary(energy, term, placed, 0);
    for (int64_t n = 0; !term->arity && n < energy->samples; n++)
      energy->constants[n] += placed[n * term->varies_by_sample];
  }
  for (int64_t n = 0; n < count; n++) exchange_listed(energy, summands + n, 0);
  return 1;
}

/* Adds the energy's gradient to the cotangents of what `build_energy` was given. The energy is then spent. */
static void distribute_gradient(const Energy *energy, Table *arrays, real scale, const Summand *summands,
                                int64_t count) {
  const DenseRoute *route = energy->route;
  Scratch *scratch = energy->scratch;
  Coupling *coupling = energy->couplings;
  for (const ArrayTerm *term = route->terms; term < route->terms + route->term_count; term++, arrays++) {
    int64_t labels, places;
    measure_term(route, term, &labels, &places);
    real *placed = term->arity > 1
                       ? coupling_gradient(energy, coupling++)
                       : TAKE_ZEROS(scratch, real, (term->varies_by_sample ? energy->samples : 1) * places * labels);
    if (term->arity == 1) exchange_unary(energy, term, placed, 1);
    for (int64_t n = 0; !term->arity && n < energy->samples; n++)
      placed[n * term->varies_by_sample] += (real)energy->constant_gradients[n];
    if (!arrays->cotangent && term->places < 0 && scale == 1) {
      arrays->cotangent = placed;
      continue;
    }
    if (!arrays->cotangent) arrays->cotangent = TAKE_ZEROS(scratch, real, arrays->entries);
    exchange_placed(energy, term, arrays->cotangent, placed, scale, 1);
  }
  for (const Summand *each = summands; each < summands + count; each++) {
    if (!each->has_gradient) continue;
    if (!each->table->cotangent) each->table->cotangent = TAKE_ZEROS(scratch, real, each->table->entries);
    exchange_listed(energy, each, 1);
  }
}

/* The gradient. */

/* Adds a gradient for a variable's unary energies, times each sample's weight unless those are NULL. */
static void add_unary_gradient(const Energy *energy, int64_t number, const real *cotangent, const double *weights) {
  const Rows sums = energy->unary_gradients[number];
  const int64_t size = size_of(energy->route->variables + number);
  for (int64_t n = 0; n < energy->samples; n++)
    add_scaled(sums.at + n * sums.step, cotangent + n * size, weights ? (real)weights[n] : 1, size);
}

/* Adds the gradient of the mean energy under independent beliefs, which has an array for each variable. */
static void add_beliefs_gradient(const Energy *energy, real *const *beliefs, const double *weights) {
  const ArrayVariable *variables = energy->route->variables;
  for (int64_t n = 0; n < energy->samples; n++) energy->constant_gradients[n] += weights[n];
  for (int64_t n = 0; n < energy->route->variable_count; n++) add_unary_gradient(energy, n, beliefs[n], weights);
  for (Coupling *each = energy->couplings; each < energy->couplings + energy->coupling_count; each++) {
    const int side = variables[each->variables[1]].is_output > variables[each->variables[0]].is_output; /* has zeros */
    add_outer_product(energy, each, side, beliefs[each->variables[side]], beliefs[each->variables[!side]], weights,
                      each->term->is_symmetric ? 0.5 : 1);
  }
}

#endif
