/* Exact inference on chains of order 2 or more: the entry points, which choose an algorithm for each sample.
 *
 * tuples.h has the layout of a batch. A soft minimum over all paths runs one sample in each SIMD lane, where the batch
 * allows it. All else runs in log space, one sample at a time. Messages over tuples are large, so the backward pass
 * computes them again, a few samples at a time and in the cache. Each function runs on the calling thread.
 *
 * A query is over a set of paths: `all`, `truth` (those that match the given labels) or `wrong` (the rest). The last
 * needs two layers of messages, for paths that match so far and paths that have differed; the others need one. */
#ifndef EBM_CHAIN_HIGHER_ORDER_H
#define EBM_CHAIN_HIGHER_ORDER_H

#include "paths.h"
#include "tuples_binary.h"
#include "tuples_lanes.h"
#include "tuples_log_space.h"

/* The number of the tuple of a path's labels from position `from` up to `to`. Those outside the path are 0. */
INLINE int64_t tuple_on(const int32_t *path, int64_t length, int64_t from, int64_t to, int64_t labels) {
  int64_t tuple = 0;
  for (int64_t t = from; t < to; t++) tuple = tuple * labels + (t >= 0 && t < length ? path[t] : 0);
  return tuple;
}

/* The label at t is chosen where it is the oldest of a tuple. So its state's layer is that of step t + order - 1. */
INLINE void list_candidates(const Traceback *trace, int64_t t, int32_t next, const int32_t *path) {
  const Tuples *tuples = trace->tables;
  const int64_t labels = tuples->labels, following = t + tuples->order;
  const int64_t m = tuple_on(path, trace->length, t + 1, following, labels);
  const int layers = layers_of(trace->chains), next_layer = t + 1 == trace->length ? layers - 1 : next / EBM_WIDTH;
  const int goes_on = following < trace->length;
  const int32_t window = goes_on ? tuples->batch->window_at[trace->first + following] : NO_TRANSITION;
  for (int layer = 0; layer < layers; layer++) {
    Row *row = &trace->candidates[layer];
    *row = ((const Row *)trace->messages)[(following - 1) * step_rows(tuples) + layer * tuples->middles + m];
    if (layer != next_layer && !(goes_on && differs(trace->chains, trace->first + following, path[following])))
      fill_row(row, INF);
    else if (window != NO_TRANSITION)
      for (int64_t a = 0; a < labels; a++)
        row->at[a] += tuples->batch->windows[window_offset(tuples, window, a, m) + path[following]];
  }
}

static Traceback traceback_of(Tuples *tuples, int64_t sample, const Row *messages) {
  const int64_t first = tuples->chains->starts[sample], length = length_of(tuples->chains, sample);
  return (Traceback){tuples->chains, messages, tuples, first, length, tuples->transition.scratch};
}

/* The entry of `windows` that a sample's path reads at t, or -1. */
INLINE int64_t window_entry(const Tuples *tuples, int64_t sample, const int32_t *path, int64_t t) {
  const int32_t window = table_into(tuples->batch->window_at, tuples->chains, sample, t);
  if (window == NO_TRANSITION) return -1;
  return window_offset(tuples, window, 0, 0) + tuple_on(path, t + 1, t - tuples->order, t + 1, tuples->labels);
}

static double whole_path_energy(const Tuples *tuples, int64_t sample, const int32_t *path) {
  double sum = path_energy(tuples->chains, sample, path);
  for (int64_t t = 0, entry; t < length_of(tuples->chains, sample); t++)
    if ((entry = window_entry(tuples, sample, path, t)) >= 0) sum += tuples->batch->windows[entry];
  return sum;
}

/* Space for every step of the sample. */
static Row *messages_for(Tuples *tuples, Buffer *buffer, int64_t sample) {
  const size_t bytes = (length_of(tuples->chains, sample) + tuples->order) * step_rows(tuples) * sizeof(Row);
  if (bytes > buffer->bytes) { /* without the copy and the zeros of `reserve` */
    free_lines(buffer->memory);
    *buffer = (Buffer){allocate_lines(bytes), bytes};
    if (!buffer->memory) longjmp(tuples->arena.failure, 1);
    prefer_huge_pages(buffer->memory, bytes);
  }
  return buffer->memory;
}

/* The arguments of an entry point. */
typedef struct {
  int64_t count;
  const double *weights, *uniforms;
  const int32_t *best_paths;
  int32_t *paths;
  double *values;
  real *unary_gradient, *link_gradients, *window_gradients;
  Buffer messages;
} Call;

static void all_forward(Tuples *tuples, Call *call) {
  const Chains *chains = tuples->chains;
  Row *last_step = ALLOC(&tuples->arena, Row, step_rows(tuples));
  for (int64_t sample = 0; sample < chains->samples; sample++) call->values[sample] = NAN;
  if (tuples->beta < INF) run_in_lanes(tuples, call->values, NULL);
  for (int64_t sample = 0; sample < chains->samples && !should_stop(0); sample++) {
    int32_t *path = call->paths + chains->starts[sample];
    double *value = &call->values[sample];
    if (is_fully_clamped(chains, sample)) {
      memcpy(path, chains->given + chains->starts[sample], length_of(chains, sample) * sizeof *path);
      *value = whole_path_energy(tuples, sample, path);
    } else if (tuples->beta < INF) {
      if (isnan(*value)) *value = tuples_forward(tuples, sample, last_step, 0);
    } else if (suits_binary_viterbi(tuples)) {
      const int is_found = binary_viterbi(tuples, sample, (real *)messages_for(tuples, &call->messages, sample), path);
      *value = is_found ? whole_path_energy(tuples, sample, path) : INF;
    } else {
      Row *messages = messages_for(tuples, &call->messages, sample);
      if (!((*value = tuples_forward(tuples, sample, messages, step_rows(tuples))) < INF)) continue;
      const Traceback trace = traceback_of(tuples, sample, messages);
      trace_back(&trace, INF, NULL, path);
      *value = whole_path_energy(tuples, sample, path);
    }
  }
}

/* Adds the gradients of the samples that have one path, and sets their `values` to 0 and the others' to NaN. */
static void add_single_paths(Tuples *tuples, const Call *call, double *values) {
  const Chains *chains = tuples->chains;
  const int64_t counts[2] = {chains->link_count, tuples->batch->window_count};
  const int64_t positions = chains->starts[chains->samples];
  const int64_t entries[2] = {counts[0] * tuples->labels * tuples->labels, window_offset(tuples, counts[1], 0, 0)};
  real *gradients[2] = {call->link_gradients, call->window_gradients};
  double *sums[2] = {NULL, NULL};
  for (int64_t sample = 0; sample < chains->samples; sample++) {
    const real weight = (real)call->weights[sample];
    const int32_t *path = call->best_paths + chains->starts[sample];
    values[sample] = weight != 0 && tuples->beta < INF && !is_fully_clamped(chains, sample) ? NAN : 0;
    if (weight == 0 || isnan(values[sample])) continue;
    for (int n = 0; n < 2; n++)
      if (gradients[n] && !sums[n] && positions >= MIN_USES_FOR_DOUBLE_SUMS * counts[n])
        sums[n] = ALLOC(&tuples->arena, double, entries[n]);
    add_path(chains, sample, path, weight, call->unary_gradient, gradients[0], sums[0]);
    for (int64_t t = 0, entry; gradients[1] && t < length_of(chains, sample); t++)
      if ((entry = window_entry(tuples, sample, path, t)) >= 0) {
        if (sums[1]) sums[1][entry] += weight; else gradients[1][entry] += weight;
      }
  }
  for (int n = 0; n < 2; n++)
    for (int64_t entry = 0; sums[n] && entry < entries[n]; entry++) gradients[n][entry] += (real)sums[n][entry];
}

static void all_backward(Tuples *tuples, Call *call) {
  const Chains *chains = tuples->chains;
  double *values = ALLOC(&tuples->arena, double, chains->samples); /* NaN for the samples that are still to do */
  Row *mass = ALLOC(&tuples->arena, Row, 2 * tuples->middles);
  add_single_paths(tuples, call, values);
  for (int64_t sample = 0; sample < chains->samples; sample++)
    if (isnan(values[sample]) && !(fabs(call->weights[sample]) <= tuples->scale))
      tuples->scale = (real)fabs(call->weights[sample]);
  run_in_lanes(tuples, values, call->weights);
  for (int64_t sample = 0; sample < chains->samples && !should_stop(0); sample++) {
    if (!isnan(values[sample])) continue;
    Row *messages = messages_for(tuples, &call->messages, sample);
    if (tuples_forward(tuples, sample, messages, step_rows(tuples)) < INF)
      tuples_backward(tuples, sample, call->weights[sample], messages, mass);
  }
  for (int64_t index = 0; index < tuples->batch->window_count; index++) flush_window(tuples, index);
}

static void all_paths(Tuples *tuples, Call *call) {
  const Chains *chains = tuples->chains;
  const int64_t positions = chains->starts[chains->samples], count = call->count;
  Deviation *queue = ALLOC(&tuples->arena, Deviation, call->uniforms ? 0 : 2 * count);
  for (int64_t sample = 0; sample < chains->samples && !should_stop(0); sample++) {
    Row *messages = messages_for(tuples, &call->messages, sample);
    if (!(tuples_forward(tuples, sample, messages, step_rows(tuples)) < INF)) continue;
    const Traceback trace = traceback_of(tuples, sample, messages);
    int64_t found = call->uniforms ? count : n_best_paths(&trace, count, queue, call->paths + trace.first, positions);
    for (int64_t n = 0; n < found && !should_stop(trace.length * EBM_WIDTH); n++) {
      int32_t *path = call->paths + n * positions + trace.first;
      if (call->uniforms) trace_back(&trace, tuples->beta, call->uniforms + n * positions + trace.first, path);
      call->values[n * chains->samples + sample] = whole_path_energy(tuples, sample, path);
    }
  }
}

typedef void Work(Tuples *, Call *);

/* A function of its own, so that the jump after a failed allocation leaves the caller's variables intact. */
static __attribute__((noinline)) int attempt(Work *work, Tuples *tuples, Call *call) {
  if (setjmp(tuples->arena.failure)) return EBM_NO_MEMORY;
  allocate_tuples(tuples);
  work(tuples, call);
  return EBM_OK;
}

static int run(Work *work, const HigherOrderChains *batch, double beta, Call call) {
  Tuples tuples = {.batch = batch, .chains = &batch->chains, .labels = batch->chains.labels, .order = batch->order,
                   .middles = 1, .beta = (real)beta, .unary_gradient = call.unary_gradient,
                   .window_gradients = call.window_gradients};
  for (int64_t n = 1; n < batch->order; n++) tuples.middles *= tuples.labels;
  if (!open_transition(&tuples.transition, tuples.chains, call.link_gradients)) return EBM_NO_MEMORY;
  unsigned before = flush_subnormals();
  int status = attempt(work, &tuples, &call);
  close_transition(&tuples.transition, tuples.chains);
  restore_subnormals(before);
  free_lines(call.messages.memory);
  return free_arena(&tuples.arena, status);
}

/* Sets each sample's (soft) minimum in `values`, and for beta = inf the best labels in `paths`, [positions]. */
int ebm_higher_order_forward(const HigherOrderChains *chains, double beta, int32_t *paths, double *values) {
  return run(all_forward, chains, beta, (Call){.paths = paths, .values = values});
}

/* Adds each sample's weight times its marginals, or the indicator of its path in `paths`, to the gradients. A sample
 * with no finite path must have the weight 0. The gradients of the links and the windows may both be NULL. */
int ebm_higher_order_backward(const HigherOrderChains *chains, double beta, const int32_t *paths, const double *weights,
                              real *unary_gradient, real *link_gradients, real *window_gradients) {
  return run(all_backward, chains, beta,
             (Call){.best_paths = paths, .weights = weights, .unary_gradient = unary_gradient,
                    .link_gradients = link_gradients, .window_gradients = window_gradients});
}

/* For a caller in C: whether the last kernel was interrupted, which leaves nonsense in its outputs. */
int ebm_higher_order_was_stopped(void) { return should_stop(0); }

/* `count` paths a sample: the best ones for beta = inf, else random ones, from `uniforms`.
 * Paths and uniforms are [count, positions]; energies are [count, samples], and start as inf. */
int ebm_higher_order_paths(const HigherOrderChains *chains, double beta, int64_t count, const double *uniforms,
                           int32_t *paths, double *energies) {
  return run(all_paths, chains, beta, (Call){.count = count, .uniforms = uniforms, .paths = paths, .values = energies});
}

#endif
