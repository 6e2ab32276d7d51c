/* What the driver offers to a solver that chooses the values of real variables; see `NativeSolver.chooses_points`.
 *
 * The *surface* is the energy of some samples as a function of their real *elements*, the single numbers of the real
 * variables. A *point* gives a value to each. Elements are numbered sample by sample, and within a sample variable by
 * variable. The model has no discrete variable. runtime/native/surface.h defines the functions. */
#ifndef EBM_NATIVE_SURFACE_H
#define EBM_NATIVE_SURFACE_H

#include "native_solver.h"

typedef struct {
  void *session;
  int64_t samples, variables, size;
  int has_gradient;    /* whether the caller wants that of the parameters */
  int has_equal_sizes; /* whether all samples have */
  int64_t *firsts;     /* [samples * variables + 1]: the first element of each variable in each sample; then `size` */
  double *given;       /* [size]: the label, or NaN */
} Surface;

typedef struct Reading Reading; /* what an evaluation leaves for its gradients */

/* That of the samples at hand, given `Extras.session`. */
static Surface surface_of(void *session);

/* Sets the energies [samples, count] at points [size, count]. Returns NULL if they need the Python path. */
static Reading *read_energy(const Surface *surface, const double *points, int64_t count, double *energies);

/* Sets the energy's gradient for the points that were read, [size, count]. */
static void find_slopes(const Surface *surface, const Reading *reading, double *slopes);

/* Adds the gradient of a reading at one point, times a weight for each sample, to that of the parameters. */
static void add_energy_gradient(const Surface *surface, const Reading *reading, const double *weights);

/* The `count` tables of `NativeSolver.form` for the first so many `samples`; NULL if they need the Python path. Their
 * `variables` count among the real ones. A `cotangent` that the solver sets goes on to the parameters. */
static Table *read_form(const Surface *surface, int64_t samples, int64_t *count);

/* Hands a query's caller one number for each element: its value or mean for `column` 0, and its variance for 1. */
static void set_results(const Surface *surface, int column, const double *numbers);

#endif
