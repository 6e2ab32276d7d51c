/* The chain kernels that Python calls; see `Kernels` in interface.py. Each runs on the calling thread. */
#ifndef EBM_CHAIN_H
#define EBM_CHAIN_H

#include "abreast.h"
#include "best_abreast.h"
#include "paths.h"

/* How the forward pass served a sample, and so how the backward pass must. */
enum { NO_GRADIENT, BY_PATH, BY_SCALING, BY_ENERGIES };

static int is_fully_clamped(const Chains *chains, int64_t sample) {
  if (chains->over != OVER_TRUTH) return 0;
  for (int64_t at = chains->starts[sample]; at < chains->starts[sample + 1]; at++)
    if (chains->given[at] < 0) return 0;
  return 1;
}

static Message *messages_for_longest(const Chains *chains) {
  int64_t longest = 0;
  for (int64_t sample = 0; sample < chains->samples; sample++) {
    int64_t length = chains->starts[sample + 1] - chains->starts[sample];
    if (length > longest) longest = length;
  }
  return allocate_lines(longest * layers_of(chains) * sizeof(Message));
}

/* The room that `kept` needs. */
int ebm_chain_room(const Chains *chains, double beta, int64_t *bytes) {
  Runs runs;
  *bytes = beta < INF && share_out(chains, &runs)
               ? runs.steps * step_vectors(chains->labels) * sizeof(vec)
               : chains->starts[chains->samples] * layers_of(chains) * sizeof(Message);
  return EBM_OK;
}

/* `kept` takes every position's messages for the backward pass; without it, none can follow a soft minimum. */
int ebm_chain_forward(const Chains *chains, double beta, Message *kept, int8_t *methods, int32_t *paths,
                      double *values) {
  Link link;
  Message *reused = messages_for_longest(chains);
  if (!reused || !open_link(&link, chains, NULL)) return free(reused), EBM_NO_MEMORY;
  unsigned before = flush_subnormals();
  Runs runs;
  int is_abreast = (beta < INF || IS_BEST_ABREAST) && share_out(chains, &runs);
  if (is_abreast && beta < INF) forward_abreast(chains, &runs, (real)beta, &link, kept, values);
  if (is_abreast && beta == INF) is_abreast = best_abreast(chains, &runs, &link, paths, values);
  for (int64_t sample = 0; sample < chains->samples && !should_stop(0); sample++) {
    int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
    Message *messages = kept && !is_abreast ? kept + first * layers_of(chains) : reused;
    if (is_fully_clamped(chains, sample)) {
      methods[sample] = BY_PATH;
      memcpy(paths + first, chains->given + first, length * sizeof *paths);
      values[sample] = path_energy(chains, sample, paths + first);
    } else if (is_abreast && !isnan(values[sample])) {
      methods[sample] = beta < INF ? BY_SCALING : BY_PATH;
      if (beta == INF) values[sample] = path_energy(chains, sample, paths + first);
    } else if (!is_abreast && beta < INF && chains->over != OVER_WRONG &&
               scaled_forward(chains, sample, (real)beta, &link, messages, values + sample)) {
      methods[sample] = BY_SCALING;
    } else {
      methods[sample] = beta < INF ? BY_ENERGIES : BY_PATH;
      values[sample] = energy_forward(chains, sample, (real)beta, &link, messages);
      if (beta == INF && values[sample] < INF) {
        Walk walk = walk_of(chains, sample, messages, &link);
        trace_back(&walk, INF, NULL, paths + first);
        values[sample] = path_energy(chains, sample, paths + first);
      }
    }
    if (length == 0 || !(values[sample] < INF)) methods[sample] = NO_GRADIENT;
  }
  restore_subnormals(before);
  close_link(&link, chains);
  free(reused);
  return EBM_OK;
}

/* The samples that were refused have kept no messages, so their forward pass is done again. */
static int all_backward_abreast(const Chains *chains, const Runs *runs, real beta, const void *kept,
                                const int8_t *methods, const double *weights, Link *link, real *unary_gradient) {
  Message *messages = messages_for_longest(chains);
  double *accepted = malloc(chains->samples * sizeof *accepted);
  int has_room = messages && accepted;
  for (int64_t sample = 0; has_room && sample < chains->samples; sample++) {
    accepted[sample] = methods[sample] == BY_SCALING ? weights[sample] : 0;
    if (methods[sample] == BY_ENERGIES && weights[sample] != 0 &&
        energy_forward(chains, sample, beta, link, messages) < INF)
      energy_backward(chains, sample, beta, (real)weights[sample], link, messages, unary_gradient);
  }
  has_room = has_room && backward_abreast(chains, runs, beta, accepted, link, kept, unary_gradient);
  free(messages);
  free(accepted);
  return has_room ? EBM_OK : EBM_NO_MEMORY;
}

/* Adding one weight to a `real` over and over rounds the same way each time, so such sums are kept as doubles. */
#define USES_OF_A_SHARED_LINK 64

static int all_backward_in_turn(const Chains *chains, real beta, const Message *kept, const int8_t *methods,
                                const int32_t *paths, const double *weights, Link *link, real *unary_gradient) {
  const int64_t entries = link->gradients ? chains->link_count * chains->labels * chains->labels : 0;
  const int is_shared = entries && chains->starts[chains->samples] >= USES_OF_A_SHARED_LINK * chains->link_count;
  double *sums = NULL;
  for (int64_t sample = 0; sample < chains->samples && !should_stop(0); sample++) {
    int64_t first = chains->starts[sample];
    real weight = (real)weights[sample];
    if (weight == 0) continue;
    if (methods[sample] == BY_PATH && is_shared && !sums && !(sums = calloc(entries, sizeof *sums)))
      return EBM_NO_MEMORY;
    if (methods[sample] == BY_PATH)
      add_path(chains, sample, paths + first, weight, unary_gradient, link->gradients, sums);
    else if (methods[sample] == BY_SCALING)
      scaled_backward(chains, sample, beta, weight, link, kept + first, unary_gradient);
    else if (methods[sample] == BY_ENERGIES)
      energy_backward(chains, sample, beta, weight, link, kept + first * layers_of(chains), unary_gradient);
  }
  for (int64_t entry = 0; sums && entry < entries; entry++) link->gradients[entry] += (real)sums[entry];
  free(sums);
  return EBM_OK;
}

int ebm_chain_backward(const Chains *chains, double beta, const Message *kept, const int8_t *methods,
                       const int32_t *paths, const double *weights, real *unary_gradient, real *link_gradients) {
  Link link;
  Runs runs;
  if (!open_link(&link, chains, link_gradients)) return EBM_NO_MEMORY;
  unsigned before = flush_subnormals();
  int status = beta < INF && share_out(chains, &runs)
                   ? all_backward_abreast(chains, &runs, (real)beta, kept, methods, weights, &link, unary_gradient)
                   : all_backward_in_turn(chains, (real)beta, kept, methods, paths, weights, &link, unary_gradient);
  close_link(&link, chains);
  restore_subnormals(before);
  return status;
}

/* `count` paths a sample: the best ones for beta = inf, else random ones, from `uniforms`.
 * Paths and uniforms are [count, positions]; energies are [count, samples], and start as inf. */
int ebm_chain_paths(const Chains *chains, double beta, int64_t count, const double *uniforms, int32_t *paths,
                    double *energies) {
  Link link;
  Message *messages = messages_for_longest(chains);
  Detour *queue = malloc(2 * count * sizeof *queue);
  if (!messages || !queue || !open_link(&link, chains, NULL)) return free(messages), free(queue), EBM_NO_MEMORY;
  int64_t positions = chains->starts[chains->samples];
  for (int64_t sample = 0; sample < chains->samples && !should_stop(0); sample++) {
    if (!(energy_forward(chains, sample, (real)beta, &link, messages) < INF)) continue;
    Walk walk = walk_of(chains, sample, messages, &link);
    int64_t found = uniforms ? count : list_best(&walk, count, queue, paths + walk.first, positions);
    for (int64_t n = 0; n < found && !should_stop(walk.length * EBM_WIDTH); n++) {
      int32_t *path = paths + n * positions + walk.first;
      if (uniforms) trace_back(&walk, (real)beta, uniforms + n * positions + walk.first, path);
      energies[n * chains->samples + sample] = path_energy(chains, sample, path);
    }
  }
  close_link(&link, chains);
  free(messages);
  free(queue);
  return EBM_OK;
}

#endif
