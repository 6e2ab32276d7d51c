/* What a generated C function sees of the driver that calls it.
 *
 * A unit computes the energy's tables, a cost's, or a loss's formula, for a group of samples. Its `ebm_forward` sets
 * the frame's results, and returns 0, or 1 if a check failed. `ebm_backward` adds to the gradient through the driver.
 * If it reads real variables, `ebm_forward` does only what those do not affect. `ebm_at` then sets the values at some
 * points, and `ebm_slopes` gives the points' gradient. Copies of the frame may each go on to points of their own.
 * Sizes, fields and parameters are numbered as the model declares them. */
#ifndef EBM_FUNCTION_H
#define EBM_FUNCTION_H

#include <stdint.h>

/* The model's dtype. A unit's own `real` is the same, except that a formula always computes in double. */
#if defined(EBM_MODEL_DOUBLE) ? EBM_MODEL_DOUBLE : EBM_DOUBLE
typedef double model_real;
#else
typedef float model_real;
#endif

/* A larger array is left to the Python path, which knows the machine's limits. It also bounds the time of one loop. */
#define MOST_ENTRIES (1 << 24)

/* A strided matrix. The steps are strides in elements. */
typedef struct {
  const model_real *at;
  int64_t rows, columns, row_step, column_step;
} Operand;

/* Which operand of a product is a cotangent. Where the other is not finite, it counts as 0 rather than give NaN. */
enum { NO_COTANGENT, LEFT_COTANGENT, RIGHT_COTANGENT };

typedef struct Frame Frame;

/* The driver's operations. `product` numbers the function's own products of sparse features and a parameter. */
typedef struct {
  void *(*allocate)(Frame *, int64_t bytes); /* uninitialised; it does not return if there is no memory */
  void (*fail)(Frame *);                     /* ends the call, for want of memory or after an interrupt */
  void (*multiply)(Frame *, const Operand *left, const Operand *right, int cotangent, model_real *out);
  const model_real *(*feature_product)(Frame *, int64_t product);
  void (*add_gradient)(Frame *, int64_t parameter, const model_real *gradient);
  void (*add_product_gradient)(Frame *, int64_t parameter, const Operand *left, const Operand *right, int cotangent);
  void (*add_feature_gradient)(Frame *, int64_t product, const model_real *cotangent);
  void (*add_input_gradient)(Frame *, int64_t field, const model_real *gradient);
} Driver;

/* One call of a function, from its forward pass to its backward pass. */
struct Frame {
  const Driver *driver;
  void *session, *kept; /* the driver's own, and what the forward pass leaves for the backward pass */
  int64_t first_product;

  int64_t count;                 /* of the samples */
  const int64_t *const *sizes;   /* [count] each */
  const void *const *columns;    /* by field, with the samples end to end */
  const model_real *const *parameters; /* as dense arrays */
  const void *const *shared;     /* what reads no sample, as Python computed it */
  const uint64_t *layers;        /* the addresses of the library's functions that it calls, such as convolution */
  const void **prepared;         /* what Python computed from the samples, with those end to end */
  int64_t *prepared_bytes;
  const double *const *queries;  /* for a formula, [count] each */
  int64_t point_count;
  const model_real *const *points; /* by field, for each real variable: [rows, points, the shape of a row] */

  /* For each term, its instances' samples and then their elements of each variable; and each array's length, then
   * each of the `values`'. */
  const int64_t **indices;
  int64_t *lengths;
  const void **values; /* each term's table, and its weights if it has any; or the losses, in double */

  const void *const *cotangents; /* one for each value */
  const double **query_gradients;
  const model_real **point_gradients; /* like `points` */
};

#endif
