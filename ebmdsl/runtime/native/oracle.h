/* The first-order oracle: a loss and its gradient on prepared samples, for optimisers whose steps run in C.
 *
 * An oracle is bound to one batch, one loss and one flat vector of parameters, laid out as `ParameterValues.vector`. It
 * reads that vector in place. Samples are numbered within the batch. One thread at a time may use an oracle, and it
 * reuses its working memory, so a call costs little beyond its arithmetic.
 *
 * Every function that returns an int gives EBM_OK, EBM_NO_MEMORY or EBM_DECLINED. The last means that the samples need
 * the Python path: a range check failed, a number is NaN, a sample is impossible, the tables need float64, or the user
 * interrupted. A call on one sample that declines has added nothing to the gradient, and one on more may have added
 * some samples' parts. The gradient itself is not checked to be finite. */
#ifndef EBM_ORACLE_H
#define EBM_ORACLE_H

#include "../../backends/vector.h"

enum { EBM_DECLINED = 2 };

/* Consecutive entries of the parameter vector. */
typedef struct {
  int64_t start, length;
} Run;

/* A running sum of gradients, which the caller owns.
 *
 * Unless `runs` is NULL, the oracle also lists the entries that it adds to, so that a step's cost need not grow with the
 * model. A run is one entry of a sparse parameter, or one row of a dense one. Runs never overlap, and a run is listed
 * only if `marks[start]` is 0, which it then sets. Entries whose cotangent is 0 are mostly left out. To start anew, the
 * caller clears each run's sums and its mark, and then `run_count`.
 *
 * A caller that lists no runs may name the entries that it will read, in `wanted`. The other sums are then nonsense. */
typedef struct {
  real *sums;    /* [entries] */
  int8_t *marks; /* [entries] */
  Run *runs;     /* [entries] */
  int64_t run_count;
  const int64_t *wanted; /* NULL for all */
  int64_t wanted_count;
} GradientSum;

typedef struct Oracle Oracle;
struct Oracle {
  /* Sets `losses`, [count], for the samples with these numbers. Unless `gradient` is NULL, adds to it the gradient of
   * the sum of `weights[n] * losses[n]`. The data's own weights and the regularizer are left to the caller. */
  int (*evaluate)(Oracle *self, int64_t count, const int64_t *samples, const double *weights, double *losses,
                  GradientSum *gradient);

  /* Must follow any change to the parameters, since the oracle keeps padded copies of some. NULL stands for all. */
  void (*refresh)(Oracle *self, const Run *runs, int64_t run_count);
};

#endif
