/* An oracle for parameters in float32, around one that computes in float64; oracle.h has the contract.
 *
 * It is built for float32. The inner oracle's structs differ only in the type that `sums` points to. */
#include "oracle.h"

typedef struct {
  Oracle oracle; /* first, so that its functions can find the rest */
  Oracle *inner;
  int64_t size;
  const real *narrow; /* the caller's parameters */
  double *wide;       /* the copy that the inner oracle reads */
  GradientSum part;   /* of one call, in float64 */
} Widened;

static int widened_evaluate(Oracle *oracle, int64_t count, const int64_t *samples, const double *weights,
                            double *losses, GradientSum *gradient) {
  Widened *self = (Widened *)oracle;
  GradientSum *part = &self->part;
  const int status = self->inner->evaluate(self->inner, count, samples, weights, losses, gradient ? part : NULL);
  double *sums = (double *)(void *)part->sums;
  for (const Run *run = part->runs; run < part->runs + part->run_count; run++) {
    for (int64_t at = run->start; at < run->start + run->length; at++) gradient->sums[at] += sums[at], sums[at] = 0;
    part->marks[run->start] = 0;
    if (gradient->runs && !gradient->marks[run->start])
      gradient->marks[run->start] = 1, gradient->runs[gradient->run_count++] = *run;
  }
  part->run_count = 0;
  return status;
}

static void widened_refresh(Oracle *oracle, const Run *runs, int64_t run_count) {
  Widened *self = (Widened *)oracle;
  for (int64_t n = 0; n < (runs ? run_count : 1); n++) {
    const Run run = runs ? runs[n] : (Run){0, self->size};
    for (int64_t at = run.start; at < run.start + run.length; at++) self->wide[at] = self->narrow[at];
  }
  self->inner->refresh(self->inner, runs, run_count);
}

void ebm_close_widened(Widened *self) {
  free(self->part.sums), free(self->part.marks), free(self->part.runs), free(self);
}

/* Sets `address` to that of a new oracle. `inner` reads `wide`, which is a copy of `narrow`. All must outlive it. */
int ebm_open_widened(Oracle *inner, int64_t size, const real *narrow, double *wide, uint64_t *address) {
  Widened *self = malloc(sizeof *self);
  if (!self) return EBM_NO_MEMORY;
  *self = (Widened){{.evaluate = widened_evaluate, .refresh = widened_refresh}, inner, size, narrow, wide,
                    {calloc(size + 1, sizeof(double)), calloc(size + 1, 1), malloc((size + 1) * sizeof(Run))}};
  if (!self->part.sums || !self->part.marks || !self->part.runs) return ebm_close_widened(self), EBM_NO_MEMORY;
  *address = (uintptr_t)self;
  return EBM_OK;
}
