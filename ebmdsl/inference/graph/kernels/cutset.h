/* A few variables that, held fixed, leave a graph narrow. */
#ifndef EBM_CUTSET_H
#define EBM_CUTSET_H

#include "order.h"

/* The neighbour of v with the largest message of its own, by a noisy measure. */
static int32_t busiest_neighbour(Greedy *greedy, int32_t v, uint64_t seed) {
  const Vertex *vertex = living_neighbours(greedy, v);
  int32_t busiest = -1;
  double most = -1;
  for (int32_t at = 0; at < vertex->length; at++) {
    int32_t other = vertex->others[at];
    double size = greedy->vertices[other].bits * (1 + 2 * uniform(seed, other));
    if (size > most) most = size, busiest = other;
  }
  return busiest;
}

/* Eliminates by least size. Wherever the next message would pass `bits`, one of its variables is held instead. */
static void find_cutset(Arena *arena, const Neighbours *graph, double bits, uint64_t seed, int8_t *held) {
  Greedy greedy = {.arena = arena, graph, LEAST_SIZE, seed | 1};
  int32_t *stale = TAKE(arena, int32_t, graph->shape->variables);
  int32_t *listed_for = TAKE(arena, int32_t, graph->shape->variables);
  start_greedy(&greedy);
  for (int64_t left = graph->free_count; left; left--) {
    int32_t v = pop_best(&greedy);
    if (!living_neighbours(&greedy, v)->length || greedy.vertices[v].bits <= bits + 1e-6) {
      for (int64_t count = eliminate_vertex(&greedy, v, stale, listed_for); count--;) rescore(&greedy, stale[count]);
      continue;
    }
    int32_t busiest = busiest_neighbour(&greedy, v, seed);
    Vertex *vertex = living_neighbours(&greedy, busiest);
    held[busiest] = vertex->is_gone = 1, vertex->version++;
    for (int32_t at = 0; at < vertex->length; at++)
      greedy.vertices[vertex->others[at]].bits -= graph->bits[busiest], rescore(&greedy, vertex->others[at]);
  }
}

#endif
