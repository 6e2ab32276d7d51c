/* An oracle that splits each minibatch among threads; oracle.h has the contract.
 *
 * Each share of the samples has an inner oracle and a gradient of its own, and the gradients are added in order. So the
 * result depends on the number of shares, but not on which thread takes which. */
#include "../../backends/thread_pool.h"
#include "oracle.h"

#define MAX_BACKOFF 64

enum { EVALUATING, SUMMING, STAGE_COUNT };

typedef struct {
  Oracle oracle; /* first, so that its functions can find the rest */
  int64_t shares, size;
  const uint64_t *inners; /* [shares]: the addresses of oracles that read the same parameters and wide rows */
  real *sums;             /* [shares - 1, size], 0 between calls; the first share adds to the caller's gradient */
  int backoff, last_backoff; /* calls still to make on one thread, after threads contended for cores */
} Threaded;

typedef struct {
  const Threaded *self;
  int64_t count;
  const int64_t *samples;
  const double *weights;
  double *losses;
  real *sums;
  int statuses[MAX_WORKERS];
} Evaluation;

INLINE Oracle *inner_of(const Threaded *self, int share) { return (Oracle *)(uintptr_t)self->inners[share]; }

/* Evaluates a share of the samples, or sums a share of the gradient's entries. */
static void run_share(void *job, int worker, int64_t stage, int share) {
  (void)worker;
  Evaluation *e = job;
  const Threaded *self = e->self;
  const int64_t length = stage == EVALUATING ? e->count : self->size;
  const int64_t first = length * share / self->shares, count = length * (share + 1) / self->shares - first;
  if (stage == EVALUATING) {
    GradientSum gradient = {.sums = share ? self->sums + (share - 1) * self->size : e->sums};
    Oracle *inner = inner_of(self, share);
    e->statuses[share] =
        inner->evaluate(inner, count, e->samples + first, e->weights + first, e->losses + first, &gradient);
    return;
  }
  real *total = e->sums + first;
  for (int64_t other = 0; other < self->shares - 1; other++) {
    real *part = self->sums + other * self->size + first;
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES) {
      store_first(total + n, load_unaligned(total + n) + load_unaligned(part + n), LANES);
      store_first(part + n, splat(0), LANES);
    }
    for (; n < count; n++) total[n] += part[n], part[n] = 0;
  }
}

static int threaded_evaluate(Oracle *oracle, int64_t count, const int64_t *samples, const double *weights,
                             double *losses, GradientSum *gradient) {
  Threaded *self = (Threaded *)oracle;
  if (count < self->shares || !gradient || gradient->runs || gradient->wanted)
    return inner_of(self, 0)->evaluate(inner_of(self, 0), count, samples, weights, losses, gradient);
  Evaluation evaluation = {self, count, samples, weights, losses, gradient->sums};
  if (self->backoff) {
    self->backoff--;
    for (int stage = 0; stage < STAGE_COUNT; stage++)
      for (int share = 0; share < self->shares; share++) run_share(&evaluation, 0, stage, share);
  } else if (run_in_stages(run_share, &evaluation, STAGE_COUNT, (int)self->shares)) {
    self->backoff = self->last_backoff = fmin(2 * self->last_backoff + 1, MAX_BACKOFF);
  } else {
    self->last_backoff /= 2;
  }
  for (int share = 0; share < self->shares; share++)
    if (evaluation.statuses[share]) return evaluation.statuses[share];
  return EBM_OK;
}

static void threaded_refresh(Oracle *oracle, const Run *runs, int64_t run_count) {
  Oracle *first = inner_of((Threaded *)oracle, 0);
  first->refresh(first, runs, run_count);
}

void ebm_close_threaded(Threaded *self) { free(self); }

/* Sets `address` to that of a new oracle. The arrays must outlive it, and `shares` is at most MAX_WORKERS. */
int ebm_open_threaded(int64_t shares, int64_t size, const uint64_t *inners, real *sums, uint64_t *address) {
  Threaded *self = malloc(sizeof *self);
  if (!self) return EBM_NO_MEMORY;
  *self = (Threaded){{.evaluate = threaded_evaluate, .refresh = threaded_refresh}, shares, size, inners, sums};
  *address = (uintptr_t)self;
  return EBM_OK;
}
