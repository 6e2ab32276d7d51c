/* A greedy search for a w-cutset: a few variables that, once clamped, leave a graph whose elimination needs only small
 * messages.
 *
 * `GreedyOrder` is the state of a greedy search for an elimination order. A vertex's `bits` are log2 of the entries of
 * the message that eliminating it now would make. */
#ifndef EBM_CUTSET_H
#define EBM_CUTSET_H

#include "order.h"

/* The neighbour of v whose elimination would make the largest message, with noise in the comparison. */
static int32_t widest_neighbour(GreedyOrder *greedy, int32_t v, uint64_t seed) {
  const Vertex *vertex = remaining_neighbours(greedy, v);
  int32_t widest = -1;
  double maximum = -1;
  for (int32_t at = 0; at < vertex->length; at++) {
    int32_t other = vertex->others[at];
    double size = greedy->vertices[other].bits * (1 + 2 * uniform(seed, other));
    if (size > maximum) maximum = size, widest = other;
  }
  return widest;
}

/* Eliminates by the min-size rule. Wherever the next message would have more than 2^bits entries, one of its variables
 * is clamped instead, and marked in `held`, [variables]. */
static void find_cutset(Arena *arena, const Neighbours *graph, double bits, uint64_t seed, int8_t *held) {
  GreedyOrder greedy = {.arena = arena, graph, MIN_SIZE, seed | 1};
  int32_t *stale = ALLOC(arena, int32_t, graph->shape->variables);
  int32_t *listed_for = ALLOC(arena, int32_t, graph->shape->variables);
  start_greedy(&greedy);
  for (int64_t left = graph->free_count; left; left--) {
    int32_t v = pop_best(&greedy);
    if (!remaining_neighbours(&greedy, v)->length || greedy.vertices[v].bits <= bits + 1e-6) {
      for (int64_t count = eliminate_vertex(&greedy, v, stale, listed_for); count--;) rescore(&greedy, stale[count]);
      continue;
    }
    int32_t widest = widest_neighbour(&greedy, v, seed);
    Vertex *vertex = remaining_neighbours(&greedy, widest);
    held[widest] = vertex->is_eliminated = 1, vertex->version++;
    for (int32_t at = 0; at < vertex->length; at++)
      greedy.vertices[vertex->others[at]].bits -= graph->bits[widest], rescore(&greedy, vertex->others[at]);
  }
}

#endif
