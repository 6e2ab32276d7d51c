/* Walking back through the messages of `energy_forward`: the best path, the next best, and random ones.
 * A state is layer * EBM_WIDTH + label. */
#ifndef EBM_CHAIN_PATHS_H
#define EBM_CHAIN_PATHS_H

#include "energy.h"

typedef struct {
  const Chains *chains;
  const Message *messages;
  int64_t first, length;
  Row *options;       /* one row a layer */
  const Row *columns; /* of the only link table, or NULL */
} Walk;

static Walk walk_of(const Chains *chains, int64_t sample, const Message *messages, Link *link) {
  int64_t first = chains->starts[sample];
  const Row *columns = NULL;
  if (chains->link_count == 1) { /* every step of every sample then repays the transposing */
    use_link(link, chains, 0);
    columns = transposed(link, link->energy, chains->labels);
  }
  return (Walk){chains, messages, first, chains->starts[sample + 1] - first, link->scratch, columns};
}

/* The energy of reaching each state at t and going on to `next`; at the last position, of ending there. */
INLINE void list_options(const Walk *walk, int64_t t, int32_t next) {
  const Chains *chains = walk->chains;
  int layers = layers_of(chains), is_last = t + 1 == walk->length;
  int next_layer = is_last ? layers - 1 : next / EBM_WIDTH, label = next % EBM_WIDTH;
  int32_t index = is_last ? NO_LINK : chains->link_at[walk->first + t + 1];
  for (int layer = 0; layer < layers; layer++) {
    Row *row = &walk->options[layer];
    const Row *leaving = &walk->messages[t * layers + layer].leaving;
    if (layer != next_layer && (is_last || !differs(chains, walk->first + t + 1, label))) {
      fill_row(row, INF);
      continue;
    }
    if (index != NO_LINK && walk->columns) {
      EACH_VECTOR(v) row->vectors[v] = leaving->vectors[v] + walk->columns[label].vectors[v];
      continue;
    }
    EACH_VECTOR(v) row->vectors[v] = leaving->vectors[v];
    if (index == NO_LINK) continue;
    const real *column = link_table(chains, index) + label;
    for (int64_t j = 0; j < chains->labels; j++) row->at[j] += column[j * chains->labels];
  }
}

INLINE real option(const Walk *walk, int32_t state) { return walk->options[state / EBM_WIDTH].at[state % EBM_WIDTH]; }

/* Ties go to the lowest state. */
INLINE int32_t best_option(const Walk *walk) {
  int layer = layers_of(walk->chains) == 2 && least_of_row(&walk->options[1]) < least_of_row(&walk->options[0]);
  int32_t best = best_of_row(&walk->options[layer]);
  return layer * EBM_WIDTH + (best < walk->chains->labels ? best : 0);
}

static int32_t random_option(const Walk *walk, real beta, double uniform) {
  int32_t chosen = best_option(walk), states = layers_of(walk->chains) * EBM_WIDTH;
  real least = option(walk, chosen);
  double total = 0;
  for (int layer = 0; layer < layers_of(walk->chains); layer++) {
    Row *row = &walk->options[layer];
    EACH_VECTOR(v) row->vectors[v] = exp_or_zero((least - row->vectors[v]) * beta);
    total += sum_of_row(row);
  }
  double left = uniform * total;
  for (int32_t state = 0; state < states && left >= 0; state++)
    if (option(walk, state) > 0) chosen = state, left -= option(walk, state);
  return chosen;
}

/* The best path, or with `uniforms` (one a position) a random one. */
static void trace_back(const Walk *walk, real beta, const double *uniforms, int32_t *path) {
  int32_t state = 0;
  for (int64_t t = walk->length - 1; t >= 0; t--) {
    list_options(walk, t, state);
    state = uniforms ? random_option(walk, beta, uniforms[t]) : best_option(walk);
    path[t] = state % EBM_WIDTH;
  }
}

static double path_energy(const Chains *chains, int64_t sample, const int32_t *path) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first;
  double total = 0;
  for (int64_t t = 0; t < length; t++) {
    total += chains->unary[(first + t) * chains->labels + path[t]];
    if (t && chains->link_at[first + t] != NO_LINK)
      total += link_table(chains, chains->link_at[first + t])[path[t - 1] * chains->labels + path[t]];
  }
  return total;
}

/* The links' share goes to `link_sums` if there are such, and else to `link_gradients`. */
static void add_path(const Chains *chains, int64_t sample, const int32_t *path, real weight, real *unary_gradient,
                     real *link_gradients, double *link_sums) {
  int64_t first = chains->starts[sample], length = chains->starts[sample + 1] - first, labels = chains->labels;
  for (int64_t t = 0; t < length; t++) {
    unary_gradient[(first + t) * labels + path[t]] += weight;
    int64_t index = t && link_gradients ? chains->link_at[first + t] : NO_LINK;
    if (index == NO_LINK) continue;
    int64_t entry = (index * labels + path[t - 1]) * labels + path[t];
    if (link_sums) link_sums[entry] += weight; else link_gradients[entry] += weight;
  }
}

/* A path that follows path number `parent` after t, takes `state` at t, and is the best before t. */
typedef struct {
  double regret; /* above the best path */
  int64_t parent, t;
  int32_t state;
} Detour;

/* Of equal ones, that which was offered first comes first. */
INLINE int precedes(const Detour *a, const Detour *b) {
  if (a->regret != b->regret) return a->regret < b->regret;
  return a->parent != b->parent ? a->parent < b->parent : a->t != b->t ? a->t > b->t : a->state < b->state;
}

static int compare_detours(const void *a, const void *b) { return precedes(b, a) - precedes(a, b); }

/* A binary heap with the best detour on top. */
typedef struct {
  Detour *heap;
  int64_t size;
  double limit; /* enough paths are known that have no more regret than this */
} Queue;

/* The heap has room for twice the `wanted` paths. When that fills, the worse half goes; what is sorted is a heap. */
static void offer(Queue *queue, Detour detour, int64_t wanted) {
  if (queue->size >= 2 * wanted) {
    qsort(queue->heap, queue->size, sizeof detour, compare_detours);
    queue->size = wanted, queue->limit = queue->heap[wanted - 1].regret;
  }
  int64_t at = queue->size++;
  for (; at && precedes(&detour, &queue->heap[(at - 1) / 2]); at = (at - 1) / 2)
    queue->heap[at] = queue->heap[(at - 1) / 2];
  queue->heap[at] = detour;
}

static Detour take_best(Queue *queue) {
  Detour *heap = queue->heap, best = heap[0], last = heap[--queue->size];
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < queue->size; at = child) {
    child += child + 1 < queue->size && precedes(&heap[child + 1], &heap[child]);
    if (!precedes(&heap[child], &last)) break;
    heap[at] = heap[child];
  }
  heap[at] = last;
  return best;
}

/* Writes up to `count` paths, `stride` apart, and returns how many. Every path is one detour from a better
 * one, so each path found offers the detours that branch off before its own. */
static int64_t list_best(const Walk *walk, int64_t count, Detour *room, int32_t *paths, int64_t stride) {
  int64_t found = 0;
  Queue queue = {room, 0, INFINITY};
  offer(&queue, (Detour){0, 0, walk->length, 0}, count);
  for (; found < count && queue.size && !should_stop(walk->length * EBM_WIDTH); found++) {
    Detour detour = take_best(&queue);
    int32_t *path = paths + found * stride, state = detour.state;
    if (found) {
      memcpy(path, paths + detour.parent * stride, walk->length * sizeof *path);
      path[detour.t] = state % EBM_WIDTH;
    }
    for (int64_t t = detour.t - 1; t >= 0; t--) {
      list_options(walk, t, state);
      state = best_option(walk);
      path[t] = state % EBM_WIDTH;
      for (int32_t other = 0; found + 1 < count && other < layers_of(walk->chains) * EBM_WIDTH; other++) {
        double regret = detour.regret + ((double)option(walk, other) - option(walk, state));
        if (regret < queue.limit && other != state) offer(&queue, (Detour){regret, found, t, other}, count - found - 1);
      }
    }
  }
  return found;
}

#endif
