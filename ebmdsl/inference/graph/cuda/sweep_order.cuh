/* The order in which sweeps visit the variables, and which may be visited in parallel. A block takes a sample, and
 * finds each variable's breadth-first rank, its level in the graph of dependencies, its greedy colour, and its folded
 * level, which sweep_layout.py explains. */
#ifndef EBM_SWEEP_ORDER_CUH
#define EBM_SWEEP_ORDER_CUH

#include "sweep_blocks.cuh"

#define UNSEEN 0x7fffffff

/* Each variable's factors and each factor's variables, in CSR form. */
struct Incidence {
  const i64 *edge_starts;
  const i32 *edge_factors;
  const i64 *slot_starts;
  const i32 *scopes;
};

/* Visits each neighbour once for each factor that they share. The variable itself is among them. */
template <class Visit> INLINE void each_neighbour(const Incidence &graph, i32 v, Visit visit) {
  for (i64 edge = graph.edge_starts[v]; edge < graph.edge_starts[v + 1]; edge++) {
    i32 factor = graph.edge_factors[edge];
    for (i64 slot = graph.slot_starts[factor]; slot < graph.slot_starts[factor + 1]; slot++) visit(graph.scopes[slot]);
  }
}

/* Fills `queue` in exactly the order of `renumber` in ../kernels/sweep_layout.h, a block's worth at a time. Of the
 * variables that find a new one, the earliest in the queue adds it, and `finders` holds that place in the queue. A
 * mark is 1 once the variable is counted, and 2 once it is queued. Returns the number of connected components. */
INLINE i32 breadth_first(const Incidence &graph, i32 first, i32 end, i32 *queue, i32 *finders, i32 *marks) {
  IN_BLOCK(v, first, end) finders[v] = UNSEEN, marks[v] = 0;
  __syncthreads();
  i32 components = 0;
  for (i32 done = first, placed = first, root = first; done < end;) {
    if (done == placed) {
      while (finders[root] != UNSEEN) root++;
      __syncthreads();
      if (!threadIdx.x) queue[placed] = root, finders[root] = -1; /* the same thread takes it from the queue */
      placed++, components++;
    }
    i32 at = done + threadIdx.x, found = 0, sum;
    if (at < placed) each_neighbour(graph, queue[at], [&](i32 other) { atomicMin(&finders[other], at); });
    __syncthreads();
    if (at < placed)
      each_neighbour(graph, queue[at], [&](i32 other) {
        if (finders[other] == at && marks[other] == 0) marks[other] = 1, found++;
      });
    i32 to = placed + block_scan(found, sum);
    if (found)
      each_neighbour(graph, queue[at], [&](i32 other) {
        if (finders[other] == at && marks[other] == 1) marks[other] = 2, queue[to++] = other;
      });
    done = min_of(placed, done + (i32)blockDim.x), placed += sum;
    __syncthreads();
  }
  return components;
}

/* The first colour from `lowest` on that no earlier neighbour has. From 0 and in breadth-first order, that gives a
 * bipartite graph two colours. */
INLINE i32 free_colour(const Incidence &graph, i32 v, const i32 *ranks, const i32 *colours, i32 lowest) {
  for (i32 base = lowest;; base += 32) {
    unsigned taken = 0;
    each_neighbour(graph, v, [&](i32 other) {
      if (ranks[other] < ranks[v] && (unsigned)(colours[other] - base) < 32) taken |= 1u << (colours[other] - base);
    });
    if (~taken) return base + __ffs(~taken) - 1;
  }
}

/* Kahn's algorithm: a variable's level is one above those of all its earlier neighbours. It starts with a barrier. */
INLINE void find_levels(const Incidence &graph, i32 first, i32 end, const i32 *ranks, i32 *levels, i32 *colours,
                        i32 fold, i32 *folded, i32 *ready, i32 *in_degrees) {
  __shared__ i32 tail;
  if (!threadIdx.x) tail = first;
  __syncthreads();
  IN_BLOCK(v, first, end) {
    i32 earlier = 0;
    each_neighbour(graph, v, [&](i32 other) { earlier += ranks[other] < ranks[v]; });
    in_degrees[v] = earlier;
    if (!earlier) ready[atomicAdd(&tail, 1)] = v;
  }
  for (i32 level = 0, done = first; done < end; level++) {
    __syncthreads();
    i32 stop = tail;
    __syncthreads();
    IN_BLOCK(at, done, stop) {
      i32 v = ready[at];
      levels[v] = level, colours[v] = free_colour(graph, v, ranks, colours, 0);
      folded[v] = free_colour(graph, v, ranks, folded, fold - abs(level % (2 * fold) - fold));
      each_neighbour(graph, v, [&](i32 other) {
        if (ranks[other] > ranks[v] && atomicAdd(&in_degrees[other], -1) == 1) ready[atomicAdd(&tail, 1)] = other;
      });
    }
    done = stop;
  }
}

/* `found` is [4, variables], for the ranks, levels, colours and folded levels, which turn round every `fold` levels.
 * `scratch` is [2, variables]. */
KERNEL order_variables(const i64 *starts, const i64 *edge_starts, const i32 *edge_factors, const i64 *slot_starts,
                       const i32 *scopes, i32 fold, i32 *found, i32 *components, i32 *scratch) {
  Incidence graph = {edge_starts, edge_factors, slot_starts, scopes};
  i64 variables = starts[gridDim.x];
  i32 first = starts[blockIdx.x], end = starts[blockIdx.x + 1], *ranks = found, *queue = scratch;
  i32 count = breadth_first(graph, first, end, queue, ranks, scratch + variables);
  if (!threadIdx.x) components[blockIdx.x] = count;
  IN_BLOCK(at, first, end) ranks[queue[at]] = at;
  find_levels(graph, first, end, ranks, found + variables, found + 2 * variables, fold, found + 3 * variables, queue,
              scratch + variables);
}

#endif
