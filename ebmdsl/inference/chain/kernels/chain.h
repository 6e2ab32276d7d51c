/* Exact inference on linear chains: the entry points, which choose an algorithm for each sample.
 *
 * Beta = inf takes Viterbi. A finite beta takes scaled forward-backward, and log space for a sample that underflows or
 * for the set `wrong`. Where the batch allows it, each SIMD lane runs a different sample, or a segment of a long one.
 * tables.h has the layout of a batch. Each function runs on the calling thread.
 *
 * A query is over a set of paths: `all`, `truth` (those that match the given labels) or `wrong` (the rest). The last
 * needs two layers of messages, for paths that match so far and paths that have differed; the others need one. A
 * `Transition` caches the transition table in use. `should_stop` polls for an interrupt, given the work just done. */
#ifndef EBM_CHAIN_H
#define EBM_CHAIN_H

#include "lanes_scaled.h"
#include "lanes_viterbi.h"
#include "traceback.h"
#include "unlinked.h"

/* How the forward pass served a sample, and so how the backward pass must. */
enum { NO_GRADIENT, BY_PATH, BY_SCALING, BY_LOG_SPACE };

static size_t bytes_for_longest(const Chains *chains) {
  return longest_sample(chains) * layers_of(chains) * sizeof(Message);
}

/* What the forward pass of a soft minimum saves. */
typedef struct {
  Segments segments;
  int uses_lanes;
  Message messages[]; /* for each position and layer; or with lanes, their steps or tiles */
} Saved;

/* The bytes that `ebm_chain_forward` needs in `saved`. */
int ebm_chain_message_bytes(const Chains *chains, double beta, int64_t *bytes) {
  if (suits_unlinked(chains, beta)) return *bytes = sizeof(Saved) + unlinked_bytes(chains), EBM_OK;
  LanePlan plan;
  const int has_whole_lanes = beta < INF && assign_lanes(chains, &plan);
  const int64_t serial = has_whole_lanes ? 0 : chains->starts[chains->samples] * layers_of(chains) * sizeof(Message);
  const int64_t steps = has_whole_lanes ? plan.steps : segment_steps(chains);
  const int64_t in_lanes = steps ? saved_step_bytes(steps, chains->labels) : 0;
  *bytes = sizeof(Saved) + (serial > in_lanes ? serial : in_lanes);
  return EBM_OK;
}

/* Sets each sample's (soft) minimum in `values` and its method in `methods`, and for beta = inf the best labels in
 * `paths`, [positions]. `saved` takes the messages that the backward pass of a soft minimum needs, and may be NULL. */
int ebm_chain_forward(const Chains *chains, double beta, Saved *saved, int8_t *methods, int32_t *paths,
                      double *values) {
  if (suits_unlinked(chains, beta)) {
    const unsigned mode = flush_subnormals();
    unlinked_forward(chains, (real)beta, saved ? (vec *)saved->messages : NULL, values);
    for (int64_t sample = 0; sample < chains->samples; sample++)
      methods[sample] = values[sample] < INF ? BY_SCALING : NO_GRADIENT;
    return restore_subnormals(mode), EBM_OK;
  }
  Transition transition;
  Message *reused = allocate_lines(bytes_for_longest(chains));
  if (!reused || !open_transition(&transition, chains, NULL)) return free_lines(reused), EBM_NO_MEMORY;
  unsigned before = flush_subnormals();
  Segments unsaved, *segments = saved ? &saved->segments : &unsaved;
  int uses_lanes = beta < INF ? plan_segments(chains, segments, &transition, (real)beta)
                              : HAS_VITERBI_LANES && assign_lanes(chains, &segments->lanes);
  if (uses_lanes && beta < INF)
    forward_lanes(chains, segments, (real)beta, &transition, saved ? saved->messages : NULL, values);
  if (uses_lanes && beta == INF) uses_lanes = viterbi_lanes(chains, &segments->lanes, &transition, paths, values);
  if (saved) saved->uses_lanes = uses_lanes;
  for (int64_t sample = 0; sample < chains->samples && !should_stop(0); sample++) {
    int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
    Message *messages = saved && !uses_lanes ? saved->messages + first * layers_of(chains) : reused;
    if (is_fully_clamped(chains, sample)) {
      methods[sample] = BY_PATH;
      memcpy(paths + first, chains->given + first, length * sizeof *paths);
      values[sample] = path_energy(chains, sample, paths + first);
    } else if (uses_lanes && !isnan(values[sample])) {
      methods[sample] = beta < INF ? BY_SCALING : BY_PATH;
      if (beta == INF) values[sample] = path_energy(chains, sample, paths + first);
    } else if (!uses_lanes && beta < INF && chains->over != OVER_WRONG &&
               scaled_forward(chains, sample, (real)beta, &transition, messages, values + sample)) {
      methods[sample] = BY_SCALING;
    } else {
      methods[sample] = beta < INF ? BY_LOG_SPACE : BY_PATH;
      values[sample] = log_forward(chains, sample, (real)beta, &transition, messages);
      if (beta == INF && values[sample] < INF) {
        Traceback trace = start_traceback(chains, sample, messages, &transition);
        trace_back(&trace, INF, NULL, paths + first);
        values[sample] = path_energy(chains, sample, paths + first);
      }
    }
    if (length == 0 || !(values[sample] < INF)) methods[sample] = NO_GRADIENT;
  }
  restore_subnormals(before);
  close_transition(&transition, chains);
  free_lines(reused);
  return EBM_OK;
}

/* The backward pass with a sample in each lane. Those that underflowed saved no messages, so they run forward again. */
static int all_backward_lanes(const Chains *chains, real beta, const Saved *saved, const int8_t *methods,
                              const double *weights, Transition *transition, real *unary_gradient) {
  Message *messages = allocate_lines(bytes_for_longest(chains));
  double *accepted = malloc(chains->samples * sizeof *accepted);
  int has_memory = messages && accepted;
  for (int64_t sample = 0; has_memory && sample < chains->samples; sample++) {
    accepted[sample] = methods[sample] == BY_SCALING ? weights[sample] : 0;
    if (methods[sample] == BY_LOG_SPACE && weights[sample] != 0 &&
        log_forward(chains, sample, beta, transition, messages) < INF)
      log_backward(chains, sample, beta, (real)weights[sample], transition, messages, unary_gradient);
  }
  has_memory = has_memory &&
               backward_lanes(chains, &saved->segments, beta, accepted, transition, saved->messages, unary_gradient);
  free_lines(messages);
  free(accepted);
  return has_memory ? EBM_OK : EBM_NO_MEMORY;
}

/* The backward pass, one sample at a time. */
static int all_backward_serial(const Chains *chains, real beta, const Message *saved, const int8_t *methods,
                               const int32_t *paths, const double *weights, Transition *transition,
                               real *unary_gradient) {
  const int64_t entries = transition->gradients ? chains->link_count * chains->labels * chains->labels : 0;
  const int is_shared = entries && chains->starts[chains->samples] >= MIN_USES_FOR_DOUBLE_SUMS * chains->link_count;
  double *sums = NULL;
  for (int64_t sample = 0; sample < chains->samples && !should_stop(0); sample++) {
    int64_t first = chains->starts[sample];
    real weight = (real)weights[sample];
    if (weight == 0) continue;
    if (methods[sample] == BY_PATH && is_shared && !sums && !(sums = calloc(entries, sizeof *sums)))
      return EBM_NO_MEMORY;
    if (methods[sample] == BY_PATH)
      add_path(chains, sample, paths + first, weight, unary_gradient, transition->gradients, sums);
    else if (methods[sample] == BY_SCALING)
      scaled_backward(chains, sample, beta, weight, transition, saved + first, unary_gradient);
    else if (methods[sample] == BY_LOG_SPACE)
      log_backward(chains, sample, beta, weight, transition, saved + first * layers_of(chains), unary_gradient);
  }
  for (int64_t entry = 0; sums && entry < entries; entry++) transition->gradients[entry] += (real)sums[entry];
  free(sums);
  return EBM_OK;
}

/* Adds each sample's weight times its marginals, or the indicator of its best path, to the gradients. These have the
 * shapes of `unary` and `links`. `table_gradients` may be NULL. */
int ebm_chain_backward(const Chains *chains, double beta, const Saved *saved, const int8_t *methods,
                       const int32_t *paths, const double *weights, real *unary_gradient, real *table_gradients) {
  if (suits_unlinked(chains, beta)) {
    const unsigned mode = flush_subnormals();
    unlinked_backward(chains, saved ? (const vec *)saved->messages : NULL, methods, weights, unary_gradient);
    return restore_subnormals(mode), EBM_OK;
  }
  Transition transition;
  if (!open_transition(&transition, chains, table_gradients)) return EBM_NO_MEMORY;
  unsigned before = flush_subnormals();
  int status = beta < INF && saved && saved->uses_lanes
                   ? all_backward_lanes(chains, (real)beta, saved, methods, weights, &transition, unary_gradient)
                   : all_backward_serial(chains, (real)beta, saved ? saved->messages : NULL, methods, paths, weights,
                                         &transition, unary_gradient);
  close_transition(&transition, chains);
  restore_subnormals(before);
  return status;
}

/* For a caller in C: whether the last kernel was interrupted, which leaves nonsense in its outputs. */
int ebm_chain_was_stopped(void) { return should_stop(0); }

/* `count` paths a sample: the best ones for beta = inf, else random ones, from `uniforms`.
 * Paths and uniforms are [count, positions]; energies are [count, samples], and start as inf. */
int ebm_chain_paths(const Chains *chains, double beta, int64_t count, const double *uniforms, int32_t *paths,
                    double *energies) {
  Transition transition;
  Message *messages = allocate_lines(bytes_for_longest(chains));
  Deviation *queue = malloc(2 * count * sizeof *queue);
  if (!messages || !queue || !open_transition(&transition, chains, NULL))
    return free_lines(messages), free(queue), EBM_NO_MEMORY;
  int64_t positions = chains->starts[chains->samples];
  for (int64_t sample = 0; sample < chains->samples && !should_stop(0); sample++) {
    if (!(log_forward(chains, sample, (real)beta, &transition, messages) < INF)) continue;
    Traceback trace = start_traceback(chains, sample, messages, &transition);
    int64_t found = uniforms ? count : n_best_paths(&trace, count, queue, paths + trace.first, positions);
    for (int64_t n = 0; n < found && !should_stop(trace.length * EBM_WIDTH); n++) {
      int32_t *path = paths + n * positions + trace.first;
      if (uniforms) trace_back(&trace, (real)beta, uniforms + n * positions + trace.first, path);
      energies[n * chains->samples + sample] = path_energy(chains, sample, path);
    }
  }
  close_transition(&transition, chains);
  free_lines(messages);
  free(queue);
  return EBM_OK;
}

#endif
