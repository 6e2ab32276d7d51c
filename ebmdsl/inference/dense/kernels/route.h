/* What Python tells the solver of assembly.h: how a dense model is wired, and which method answers each query.
 *
 * native.py declares the same structs, and assembly.py fills them. An *element* is one scalar of a variable. */
#ifndef EBM_DENSE_ROUTE_H
#define EBM_DENSE_ROUTE_H

#include "../../../backends/vector.h"

typedef struct {
  int64_t elements, width; /* the latter is its number of values */
  int64_t first;           /* the position of its first element, among those of a sample */
  int64_t is_output;
  int64_t order; /* if a coupling joins its own elements, where `indices` has their order in a sweep; otherwise -1 */
} ArrayVariable;

/* A term as one array: [samples, if it varies by sample; the turns of its loops; the values of each variable]. */
typedef struct {
  int64_t arity, first, second; /* the numbers of its variables */
  int64_t varies_by_sample, turns;
  int64_t places; /* where `indices` has the element or the pair that each turn reads; -1 if those are all, in order */
  /* Unless `rank` is 0, the array has no axes of values, and multiplies a table A B' over those. Then A and B, with
   * `rank` columns each, start at this place of `factors`. */
  int64_t rank, factors;
  int64_t is_symmetric, has_diagonal; /* of a term within one variable */
} ArrayTerm;

enum { CLOSED_FORM, MEAN_FIELD, DESCENT, ANNEALING, MARKOV_CHAIN, CONDITIONALS };

typedef struct {
  int64_t method;
  int64_t has_ceiling; /* the closed form over the labels caps its value */
  /* For a Markov chain: the method for the beliefs that it starts from, and its number of sweeps. If it persists,
   * `labels` is the address of int32 [samples, elements], which hold where it last ended, or a negative number. */
  int64_t start, steps;
  uint64_t labels;
} QueryRoute;

enum { UNCONVERGED = 1, BEATEN = 2 }; /* the latter: the value was above its ceiling by more than rounding */

typedef struct {
  int64_t variable_count, term_count, sample_count, threads;
  int64_t mean_field_sweeps, annealing_sweeps, annealing_chains, descent_sweeps;
  uint64_t seed; /* of annealing */
  double damping, tolerance, cooling, near_zero_beta, rounding;
  const ArrayVariable *variables;
  const ArrayTerm *terms;
  const QueryRoute *queries;
  const int64_t *indices; /* it starts with the order of the variables in a sweep */
  const real *factors;
  uint64_t *keys; /* [samples]: each Markov chain takes the sample's as its seed, and adds 1 to it */
  int8_t *notes;  /* [queries, samples]: the flags above, for each latest answer */
} DenseRoute;

#endif
