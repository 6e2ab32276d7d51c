/* Paths of a chain, by tracing back through the messages of a forward pass: the Viterbi path, the n best paths, and
 * random ones (forward filtering, backward sampling). The including file defines `list_candidates` for its messages.
 *
 * A path is a label for each position. A state is layer * EBM_WIDTH + label; EBM_WIDTH is the padded label count.
 *
 * There is one layer, except for the set `wrong` (all paths but those that match the given labels). There a path starts
 * in layer 0, moves to layer 1 where it first `differs` from a label, and must end in layer 1. */
#ifndef EBM_CHAIN_PATHS_H
#define EBM_CHAIN_PATHS_H

#include "tables.h"

typedef struct {
  const Chains *chains;
  const void *messages, *tables; /* as `list_candidates` wants them */
  int64_t first, length; /* the sample's first position, and its number of them */
  Row *candidates;       /* the energy of each possible predecessor, one row for each layer */
} Traceback;

/* Fills `candidates` with the energy of reaching each state at t and going on to the state `next`; at the last
 * position, of ending there. `path` has the labels after t. */
INLINE void list_candidates(const Traceback *trace, int64_t t, int32_t next, const int32_t *path);

INLINE real candidate(const Traceback *trace, int32_t state) {
  return trace->candidates[state / EBM_WIDTH].at[state % EBM_WIDTH];
}

/* Ties go to the lowest state. */
INLINE int32_t best_candidate(const Traceback *trace) {
  int layer = layers_of(trace->chains) == 2 && row_min(&trace->candidates[1]) < row_min(&trace->candidates[0]);
  int32_t best = row_argmin(&trace->candidates[layer]);
  return layer * EBM_WIDTH + (best < trace->chains->labels ? best : 0);
}

static int32_t random_candidate(const Traceback *trace, real beta, double uniform) {
  int32_t chosen = best_candidate(trace), states = layers_of(trace->chains) * EBM_WIDTH;
  real minimum = candidate(trace, chosen);
  double sum = 0;
  for (int layer = 0; layer < layers_of(trace->chains); layer++) {
    Row *row = &trace->candidates[layer];
    EACH_VECTOR(v) row->vectors[v] = exp_or_zero((minimum - row->vectors[v]) * beta);
    sum += row_sum(row);
  }
  double left = uniform * sum;
  for (int32_t state = 0; state < states && left >= 0; state++)
    if (candidate(trace, state) > 0) chosen = state, left -= candidate(trace, state);
  return chosen;
}

/* The best path, or with `uniforms` (one a position) a random one. */
static void trace_back(const Traceback *trace, real beta, const double *uniforms, int32_t *path) {
  int32_t state = 0;
  for (int64_t t = trace->length - 1; t >= 0; t--) {
    list_candidates(trace, t, state, path);
    state = uniforms ? random_candidate(trace, beta, uniforms[t]) : best_candidate(trace);
    path[t] = state % EBM_WIDTH;
  }
}

static double path_energy(const Chains *chains, int64_t sample, const int32_t *path) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
  double sum = 0;
  for (int64_t t = 0; t < length; t++) {
    sum += chains->unary[(first + t) * chains->labels + path[t]];
    if (t && chains->link_at[first + t] != NO_TRANSITION)
      sum += transition_table(chains, chains->link_at[first + t])[path[t - 1] * chains->labels + path[t]];
  }
  return sum;
}

/* Adding one weight to a `real` over and over rounds the same way each time, so the gradient of transition tables that
 * are used this often is summed in double. */
#define MIN_USES_FOR_DOUBLE_SUMS 64

/* Adds `weight` to the gradient of each term on a path. The transitions' part goes to `table_sums` unless that is NULL,
 * and else to `table_gradients`. */
static void add_path(const Chains *chains, int64_t sample, const int32_t *path, real weight, real *unary_gradient,
                     real *table_gradients, double *table_sums) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first, labels = chains->labels;
  for (int64_t t = 0; t < length; t++) {
    unary_gradient[(first + t) * labels + path[t]] += weight;
    int64_t index = t && table_gradients ? chains->link_at[first + t] : NO_TRANSITION;
    if (index == NO_TRANSITION) continue;
    int64_t entry = (index * labels + path[t - 1]) * labels + path[t];
    if (table_sums) table_sums[entry] += weight; else table_gradients[entry] += weight;
  }
}

/* A path that follows path number `parent` after t, takes `state` at t, and is the best before t. */
typedef struct {
  double excess; /* its energy above that of the best path */
  int64_t parent, t;
  int32_t state;
} Deviation;

/* Ties go to the deviation that was pushed first. */
INLINE int precedes(const Deviation *a, const Deviation *b) {
  if (a->excess != b->excess) return a->excess < b->excess;
  return a->parent != b->parent ? a->parent < b->parent : a->t != b->t ? a->t > b->t : a->state < b->state;
}

static int compare_deviations(const void *a, const void *b) { return precedes(b, a) - precedes(a, b); }

/* A binary min-heap of deviations. */
typedef struct {
  Deviation *heap;
  int64_t size;
  double limit; /* enough paths are known whose excess is at most this */
} Queue;

/* The heap holds up to twice the `wanted` paths. When it is full, the worse half is dropped; a sorted array is a
 * heap. */
static void push(Queue *queue, Deviation deviation, int64_t wanted) {
  if (queue->size >= 2 * wanted) {
    qsort(queue->heap, queue->size, sizeof deviation, compare_deviations);
    queue->size = wanted, queue->limit = queue->heap[wanted - 1].excess;
  }
  int64_t at = queue->size++;
  for (; at && precedes(&deviation, &queue->heap[(at - 1) / 2]); at = (at - 1) / 2)
    queue->heap[at] = queue->heap[(at - 1) / 2];
  queue->heap[at] = deviation;
}

static Deviation pop(Queue *queue) {
  Deviation *heap = queue->heap, best = heap[0], last = heap[--queue->size];
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < queue->size; at = child) {
    child += child + 1 < queue->size && precedes(&heap[child + 1], &heap[child]);
    if (!precedes(&heap[child], &last)) break;
    heap[at] = heap[child];
  }
  heap[at] = last;
  return best;
}

/* Writes up to `count` best paths, `stride` apart, and returns how many. Every path is one deviation from a better one,
 * so each path found pushes the deviations at positions before its own. */
static int64_t n_best_paths(const Traceback *trace, int64_t count, Deviation *heap, int32_t *paths, int64_t stride) {
  int64_t found = 0;
  Queue queue = {heap, 0, INFINITY};
  push(&queue, (Deviation){0, 0, trace->length, 0}, count);
  for (; found < count && queue.size && !should_stop(trace->length * EBM_WIDTH); found++) {
    Deviation deviation = pop(&queue);
    int32_t *path = paths + found * stride, state = deviation.state;
    if (found) {
      memcpy(path, paths + deviation.parent * stride, trace->length * sizeof *path);
      path[deviation.t] = state % EBM_WIDTH;
    }
    for (int64_t t = deviation.t - 1; t >= 0; t--) {
      list_candidates(trace, t, state, path);
      state = best_candidate(trace);
      path[t] = state % EBM_WIDTH;
      for (int32_t other = 0; found + 1 < count && other < layers_of(trace->chains) * EBM_WIDTH; other++) {
        double excess = deviation.excess + ((double)candidate(trace, other) - candidate(trace, state));
        if (excess < queue.limit && other != state)
          push(&queue, (Deviation){excess, found, t, other}, count - found - 1);
      }
    }
  }
  return found;
}

#endif
