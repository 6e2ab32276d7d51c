/* The entry points that run a model on many samples in one call: a query, a loss with its gradient, and the oracle.
 *
 * Each goes through the samples a group at a time, with the steps of passes.h. model.h describes the arguments. It is
 * built together with a structure's header, which defines what inference/native_solver.h declares. `route` is
 * that solver's, or NULL.
 *
 * Where a group needs the Python path, they stop, and give it and all later samples the value NaN. */
#ifndef EBM_DRIVER_H
#define EBM_DRIVER_H

#include "passes.h"

/* Ends an entry point, which has finished the first `done` samples. */
static int finish(Session *session, int status, double *values, int64_t done) {
  for (int64_t sample = done; sample < session->count; sample++) values[sample] = NAN;
  return end_session(session, status == EBM_DECLINED ? EBM_OK : status);
}

static int query_all(Session *session, const Query *query, double *values, int32_t *labels, real *marginals,
                     int64_t *done) {
  start_session(session);
  if (data_needs_float64(session)) return EBM_DECLINED;
  for (int64_t position = 0; *done < session->count; position += session->layout.size) {
    const int64_t end = end_of_group(session, NULL, *done, session->count);
    Pass *pass;
    start_group(session, NULL, *done, end);
    int status = EBM_OK;
    for (int64_t number = 0; number < session->model.function_count && !status; number++)
      status = tabulate(session, number);
    if (status || (status = start_queries(session, query, 1))) return status;
    Problem *problem = problem_of(session, 0);
    if (!problem) return EBM_DECLINED;
    if ((status = run_query(session, problem, query, marginals != NULL, values + *done, labels + position, &pass)))
      return status;
    if (marginals && !find_marginals(problem, pass, marginals + position * session->model.labels)) return EBM_NO_MEMORY;
    if (should_stop(session->layout.size * session->model.labels + 1)) return EBM_NO_MEMORY;
    *done = end;
  }
  return EBM_OK;
}

/* Sets each sample's soft minimum of the energy; for beta = inf the best `labels`, by position; and unless it is NULL,
 * `marginals`, [positions, labels].
 * `reals` is NULL, or takes a value or mean and a variance for each real element, variable by variable.
 * `lists` is NULL, or empty ones for the solver to fill, which the caller must then pass to `ebm_take_lists`. */
int ebm_query(const Model *model, void *const *patterns, void *const *data, void *const *splits,
              void *const *parameters, int64_t count, int64_t over, double beta, double *values, int32_t *labels,
              real *marginals, real *reals, const void *route, int64_t *lists) {
  Session session = {.model = *model, .patterns = patterns, .data = data, .splits = splits, .parameters = parameters,
                     .count = count, .real_results = reals, .lists = (List *)lists, .routing.route = route};
  const Query query = {0, over, beta, beta};
  int64_t done = 0;
  if (setjmp(session.failure)) return end_session(&session, EBM_NO_MEMORY);
  const int status = query_all(&session, &query, values, labels, marginals, &done);
  return finish(&session, status, values, done);
}

/* Frees some lists. Unless `out` is NULL, it first copies them there, each padded to whole words. */
void ebm_take_lists(int64_t *lists, int64_t count, int64_t *out) {
  for (List *list = (List *)lists; list < (List *)lists + count; list++) {
    if (out && list->length) out = (int64_t *)memcpy(out, list->bytes, list->length) + (list->length + 7) / 8;
    free(list->bytes);
  }
}

/* Sets each sample's loss. Unless `gradients` is NULL, it adds the gradient of their sum with these weights. */
int ebm_losses(const Model *model, void *const *patterns, void *const *data, void *const *splits,
               void *const *parameters, void *const *gradients, int64_t count, const double *weights, double *losses,
               const void *route) {
  int64_t done = 0;
  GradientSum gradient = {.sums = gradients ? gradients[0] : NULL};
  Session session = {.model = *model, .patterns = patterns, .data = data, .splits = splits, .parameters = parameters,
                     .gradients = gradients, .count = count, .gradient = gradients ? &gradient : NULL,
                     .routing.route = route};
  if (setjmp(session.failure)) return end_session(&session, EBM_NO_MEMORY);
  start_session(&session);
  const int status = data_needs_float64(&session) ? EBM_DECLINED
                                                  : evaluate(&session, NULL, count, weights, losses, &done);
  return finish(&session, status, losses, done);
}

/* The two functions of oracle.h. Python's path finds out again if memory is short or the user has interrupted. */

static int oracle_evaluate(Oracle *self, int64_t count, const int64_t *samples, const double *weights, double *losses,
                           GradientSum *gradient) {
  Session *session = (Session *)self;
  int64_t done;
  session->gradient = gradient;
  if (setjmp(session->failure)) return EBM_NO_MEMORY;
  return evaluate(session, samples, count, weights, losses, &done) ? EBM_DECLINED : EBM_OK;
}

static void oracle_refresh(Oracle *self, const Run *runs, int64_t run_count) {
  refresh_wide_rows((Session *)self, runs, run_count);
}

void ebm_close_oracle(Oracle *oracle) {
  end_session((Session *)oracle, EBM_OK);
  free(oracle);
}

/* Sets `address` to that of a new oracle. All that the arguments point to, but the struct itself, must outlive it. */
int ebm_open_oracle(const Model *model, void *const *patterns, void *const *data, void *const *splits,
                    void *const *parameters, int64_t count, const void *route, uint64_t *address) {
  Session *volatile session = malloc(sizeof *session);
  if (!session) return EBM_NO_MEMORY;
  *session = (Session){.oracle = {.evaluate = oracle_evaluate, .refresh = oracle_refresh},
                       .model = *model, .patterns = patterns, .data = data, .splits = splits, .parameters = parameters,
                       .count = count, .routing = {.route = route, .is_oracle = 1}};
  if (setjmp(session->failure)) return ebm_close_oracle(&session->oracle), EBM_NO_MEMORY;
  start_session(session);
  *address = (uintptr_t)session;
  return EBM_OK;
}

#endif
