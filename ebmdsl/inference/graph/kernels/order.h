/* The search for an elimination order whose messages need little memory. It takes the best of a breadth-first order,
 * the greedy rules min-size, min-fill and weighted min-fill, and randomised repeats of the last two.
 *
 * Sizes are in bits: log2 of a number of entries. A variable is free if it has more than one value. `limit` is the most
 * entries that all messages may have together, and `effort` counts the search's own work. */
#ifndef EBM_ORDER_H
#define EBM_ORDER_H

#include "../../../backends/arena.h"
#include "../../../backends/random.h"

/* A factor graph without its tables; mirrors the Python class `Shape`. `scopes` lists the factors' variables end to
 * end. */
typedef struct {
  int64_t variables, factors;
  const int32_t *counts; /* each variable's number of values; 1 if it is fixed */
  const int32_t *arities, *scopes;
  const int8_t *late; /* to be eliminated after all others */
} Shape;

/* What an order costs. `steps` counts the entries of all buckets' tables, and `width` is the induced width. */
typedef struct {
  double bits; /* log2 of the messages' entries */
  double steps;
  int64_t width;
} Cost;

/* Each free variable's free neighbours in CSR form, perhaps with repeats. `bits` is log2 of its number of values. */
typedef struct {
  const Shape *shape;
  int64_t *starts, free_count;
  int32_t *others;
  double *bits;
} Neighbours;

static Neighbours find_neighbours(Arena *arena, const Shape *shape) {
  int64_t n = shape->variables;
  Neighbours graph = {shape, ALLOC(arena, int64_t, n + 2), 0, NULL, ALLOC(arena, double, n)};
  for (int is_filling = 0; is_filling < 2; is_filling++) {
    const int32_t *scope = shape->scopes;
    for (int64_t f = 0; f < shape->factors; scope += shape->arities[f++])
      for (int a = 0; a < shape->arities[f]; a++)
        for (int b = 0; b < shape->arities[f] && shape->counts[scope[a]] > 1; b++) {
          if (a == b || shape->counts[scope[b]] == 1) continue;
          if (is_filling) graph.others[graph.starts[scope[a] + 1]++] = scope[b];
          else graph.starts[scope[a] + 2]++;
        }
    if (is_filling) break;
    for (int64_t v = 0; v < n; v++) graph.starts[v + 2] += graph.starts[v + 1];
    graph.others = ALLOC(arena, int32_t, graph.starts[n + 1]);
  }
  for (int64_t v = 0; v < n; v++) {
    graph.free_count += shape->counts[v] > 1;
    graph.bits[v] = v && shape->counts[v] == shape->counts[v - 1] ? graph.bits[v - 1] : log2(shape->counts[v]);
  }
  return graph;
}

/* Appends the connected component of `start` to `order`, breadth first, and returns the new length. */
static int64_t breadth_first(const Neighbours *graph, int32_t start, int8_t *marks, int8_t mark, int32_t *order,
                             int64_t length) {
  marks[order[length] = start] = mark;
  for (int64_t done = length++; done < length; done++)
    for (int64_t at = graph->starts[order[done]]; at < graph->starts[order[done] + 1]; at++)
      if (marks[graph->others[at]] != mark) marks[order[length++] = graph->others[at]] = mark;
  return length;
}

/* Orders each component breadth first from a far end. A message spans at most the frontier: on a grid, a diagonal. */
static Cost frontier_order(Arena *arena, const Neighbours *graph, int32_t *order) {
  const Shape *shape = graph->shape;
  int8_t *marks = ALLOC(arena, int8_t, shape->variables);
  int32_t *swept = ALLOC(arena, int32_t, shape->variables);
  int64_t length = 0, placed = 0, front = 0;
  for (int32_t v = 0; v < shape->variables; v++)
    if (shape->counts[v] > 1 && !marks[v]) {
      int32_t far = swept[breadth_first(graph, v, marks, 1, swept, length) - 1];
      length = breadth_first(graph, far, marks, 2, swept, length);
    }
  for (int late = 0; late < 2; late++)
    for (int64_t at = 0; at < length; at++)
      if (shape->late[swept[at]] == late) order[placed++] = swept[at];
  enum { IN_FRONT = 3, BEHIND };
  Cost cost = {0};
  double front_bits = 0, top = 0, entries = 1; /* entries are counted in units of 2^top */
  for (int64_t at = 0; at < length; at++) {
    int32_t v = order[at];
    if (marks[v] == IN_FRONT) front--, front_bits -= graph->bits[v];
    marks[v] = BEHIND;
    for (int64_t edge = graph->starts[v]; edge < graph->starts[v + 1]; edge++)
      if (marks[graph->others[edge]] < IN_FRONT)
        marks[graph->others[edge]] = IN_FRONT, front++, front_bits += graph->bits[graph->others[edge]];
    if (front_bits > top) entries *= exp2(top - front_bits), top = front_bits;
    if (front_bits > top - 40) entries += exp2(front_bits - top);
    cost.steps += front_bits < 200 ? exp2(front_bits + graph->bits[v]) : 1e60;
    if (front > cost.width) cost.width = front;
  }
  cost.bits = top + log2(entries);
  return cost;
}

enum { MIN_SIZE, MIN_FILL, WEIGHTED_MIN_FILL };
/* A message with more than 2^MAX_BITS entries is out of the question, so nothing finer is worked out for it. */
#define MAX_BITS 48
#define MAX_MATRIX_VERTICES 2048

typedef struct {
  int32_t *others; /* neighbours; eliminated ones stay until `remaining_neighbours` drops them */
  int32_t length, capacity, version, is_eliminated;
  double bits; /* of the message that eliminating it now would make */
} Vertex;

/* An entry of the heap. It is stale if the vertex has a later version. */
typedef struct {
  double score;
  int32_t vertex, version;
} Candidate;

/* The state of a greedy search: the graph as elimination changes it, and a heap of its vertices by score. */
typedef struct {
  Arena *arena;
  const Neighbours *graph;
  int rule;
  uint64_t seed; /* 0 for no noise in the scores */
  Vertex *vertices;
  uint64_t *edges, edge_mask, edge_count; /* a hash set; or, with `row_words`, a row of bits for each vertex */
  int64_t row_words;
  Buffer heap;
  int64_t heap_length, effort;
} GreedyOrder;

INLINE uint64_t edge_key(int32_t a, int32_t b) {
  return a < b ? (uint64_t)a << 32 | (uint32_t)b : (uint64_t)b << 32 | (uint32_t)a;
}

INLINE uint64_t *edge_slot(GreedyOrder *greedy, uint64_t key) {
  uint64_t at = (key * 0x9e3779b97f4a7c15u >> 32) & greedy->edge_mask;
  while (greedy->edges[at] && greedy->edges[at] != key) at = (at + 1) & greedy->edge_mask;
  return greedy->edges + at;
}

INLINE int is_set(const uint64_t *bits, int32_t index) { return bits[index >> 6] >> (index & 63) & 1; }

INLINE int are_adjacent(GreedyOrder *greedy, int32_t a, int32_t b) {
  greedy->effort++;
  if (greedy->row_words) return is_set(greedy->edges + a * greedy->row_words, b);
  return *edge_slot(greedy, edge_key(a, b)) != 0;
}

static void grow_edge_set(GreedyOrder *greedy, uint64_t count) {
  uint64_t *old = greedy->edges, old_capacity = old ? greedy->edge_mask + 1 : 0, capacity = 64;
  while (capacity < 3 * count) capacity *= 2;
  greedy->edges = ALLOC(greedy->arena, uint64_t, capacity);
  greedy->edge_mask = capacity - 1;
  for (uint64_t at = 0; at < old_capacity; at++)
    if (old[at]) *edge_slot(greedy, old[at]) = old[at];
}

static void add_neighbour(GreedyOrder *greedy, int32_t v, int32_t other) {
  Vertex *vertex = &greedy->vertices[v];
  if (vertex->length == vertex->capacity) {
    int32_t *others = ALLOC(greedy->arena, int32_t, vertex->capacity = 2 * vertex->capacity + 14);
    vertex->others = memcpy(others, vertex->others, vertex->length * sizeof *others);
  }
  vertex->others[vertex->length++] = other;
  vertex->bits += greedy->graph->bits[other];
}

/* Returns whether the edge is new. */
static int add_edge(GreedyOrder *greedy, int32_t a, int32_t b) {
  leave_if_stopped(greedy->arena, 64);
  if (are_adjacent(greedy, a, b)) return 0;
  if (greedy->row_words) {
    greedy->edges[a * greedy->row_words + (b >> 6)] |= (uint64_t)1 << (b & 63);
    greedy->edges[b * greedy->row_words + (a >> 6)] |= (uint64_t)1 << (a & 63);
  } else {
    *edge_slot(greedy, edge_key(a, b)) = edge_key(a, b);
    if (2 * ++greedy->edge_count > greedy->edge_mask) grow_edge_set(greedy, greedy->edge_count);
  }
  add_neighbour(greedy, a, b);
  add_neighbour(greedy, b, a);
  return 1;
}

static Vertex *remaining_neighbours(GreedyOrder *greedy, int32_t v) {
  Vertex *vertex = &greedy->vertices[v];
  int32_t kept = 0;
  for (int32_t at = 0; at < vertex->length; at++)
    if (!greedy->vertices[vertex->others[at]].is_eliminated) vertex->others[kept++] = vertex->others[at];
  vertex->length = kept;
  return vertex;
}

/* The edges that eliminating a vertex would add; if weighted, each counts as the product of its ends' bits. */
static double fill_of(GreedyOrder *greedy, const Vertex *vertex, int is_weighted) {
  const int32_t *others = vertex->others;
  const double *bits = greedy->graph->bits;
  double fill = 0;
  for (int32_t a = 1; a < vertex->length; a++) {
    int32_t missing = 0;
    double weight = 0;
    if (greedy->row_words && !is_weighted) {
      const uint64_t *row = greedy->edges + others[a] * greedy->row_words;
      for (int32_t b = 0; b < a; b++) missing += !is_set(row, others[b]);
      greedy->effort += a;
    } else {
      for (int32_t b = 0, is_missing; b < a; b++)
        missing += is_missing = !are_adjacent(greedy, others[a], others[b]), weight += is_missing * bits[others[b]];
    }
    fill += is_weighted ? weight * bits[others[a]] : missing;
  }
  return fill;
}

/* The lowest score is eliminated next. Late variables score above all others, and among each kind, so do those whose
 * messages would pass MAX_BITS. */
static double score_of(GreedyOrder *greedy, int32_t v) {
  const Shape *shape = greedy->graph->shape;
  double bits = greedy->vertices[v].bits, stage = shape->late[v] * 1e12;
  if (bits > MAX_BITS) return stage + 1e11;
  bits = (double)(int64_t)(bits * 1024 + 0.5) / 1024; /* so that rounding breaks no tie */
  if (greedy->rule == MIN_SIZE) return stage + bits + (greedy->seed ? uniform(~greedy->seed, v) : 0);
  double fill = fill_of(greedy, remaining_neighbours(greedy, v), greedy->rule == WEIGHTED_MIN_FILL);
  if (greedy->seed) return stage + fill * (1 + 0.5 * uniform(greedy->seed, v)) + uniform(~greedy->seed, v);
  return stage + fill + bits / (MAX_BITS + 1);
}

INLINE int comes_first(Candidate a, Candidate b) {
  return a.score < b.score || (a.score == b.score && a.vertex < b.vertex);
}

static void rescore(GreedyOrder *greedy, int32_t v) {
  leave_if_stopped(greedy->arena, 1024);
  Candidate new = {score_of(greedy, v), v, ++greedy->vertices[v].version};
  Candidate *heap = RESERVE(greedy->arena, &greedy->heap, Candidate, greedy->heap_length + 1);
  int64_t at = greedy->heap_length++;
  for (; at && comes_first(new, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = new;
  greedy->effort += 8;
}

static int32_t pop_best(GreedyOrder *greedy) {
  for (Candidate *heap = greedy->heap.memory;;) {
    Candidate best = heap[0], last = heap[--greedy->heap_length];
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < greedy->heap_length; at = child) {
      child += child + 1 < greedy->heap_length && comes_first(heap[child + 1], heap[child]);
      if (!comes_first(heap[child], last)) break;
      heap[at] = heap[child];
    }
    heap[at] = last;
    if (best.version == greedy->vertices[best.vertex].version) return best.vertex;
  }
}

/* Joins the neighbours of v, lists in `stale` the vertices whose scores that changes, and returns their number.
 * `listed_for` holds v + 1 for those that are listed already. */
static int64_t eliminate_vertex(GreedyOrder *greedy, int32_t v, int32_t *stale, int32_t *listed_for) {
  const Vertex *vertex = &greedy->vertices[v];
  int64_t count = 0;
  greedy->vertices[v].is_eliminated = 1;
  for (int32_t a = 0; a < vertex->length; a++) {
    greedy->vertices[vertex->others[a]].bits -= greedy->graph->bits[v];
    listed_for[stale[count++] = vertex->others[a]] = v + 1;
  }
  for (int32_t a = 0; a < vertex->length; a++)
    for (int32_t b = 0; b < a; b++) {
      int32_t few = vertex->others[a], many = vertex->others[b];
      if (!add_edge(greedy, few, many) || greedy->rule == MIN_SIZE) continue;
      if (greedy->vertices[few].length > greedy->vertices[many].length) few = many, many = vertex->others[a];
      const Vertex *side = remaining_neighbours(greedy, few);
      for (int32_t at = 0; at < side->length; at++)
        if (listed_for[side->others[at]] != v + 1 && are_adjacent(greedy, side->others[at], many))
          listed_for[stale[count++] = side->others[at]] = v + 1;
    }
  return count;
}

static void start_greedy(GreedyOrder *greedy) {
  const Neighbours *graph = greedy->graph;
  int64_t n = graph->shape->variables;
  int32_t *lists = ALLOC(greedy->arena, int32_t, graph->starts[n]);
  greedy->vertices = ALLOC(greedy->arena, Vertex, n);
  if (n > MAX_MATRIX_VERTICES) grow_edge_set(greedy, graph->starts[n] / 2);
  else greedy->edges = ALLOC(greedy->arena, uint64_t, n * (greedy->row_words = n / 64 + 1));
  for (int32_t v = 0; v < n; v++)
    greedy->vertices[v] =
        (Vertex){.others = lists + graph->starts[v], .capacity = graph->starts[v + 1] - graph->starts[v]};
  for (int32_t v = 0; v < n; v++)
    for (int64_t at = graph->starts[v]; at < graph->starts[v + 1]; at++)
      if (v < graph->others[at]) add_edge(greedy, v, graph->others[at]);
  for (int32_t v = 0; v < n; v++)
    if (graph->shape->counts[v] > 1) rescore(greedy, v);
}

/* An order this many times over the limit is worth trying to improve. */
#define NEAR_MISS 1024

enum { COMPLETE, GIVEN_UP, HOPELESS };

/* Fills `order` and `cost`. It is GIVEN_UP once the messages pass `to_beat` entries, and HOPELESS if those of the first
 * quarter of the variables pass `limit`, or those of the first half are no near miss. */
static int greedy_order(GreedyOrder *greedy, double to_beat, double limit, int32_t *order, Cost *cost) {
  const Neighbours *graph = greedy->graph;
  int64_t n = graph->shape->variables;
  int32_t *stale = ALLOC(greedy->arena, int32_t, n), *listed_for = ALLOC(greedy->arena, int32_t, n);
  start_greedy(greedy);
  double entries = 1;
  *cost = (Cost){0};
  for (int64_t at = 0; at < graph->free_count; at++) {
    int32_t v = order[at] = pop_best(greedy);
    const Vertex *vertex = remaining_neighbours(greedy, v);
    double size = exp2(vertex->bits);
    entries += size;
    if (entries > limit && (entries > limit * NEAR_MISS ? 2 : 4) * at < graph->free_count) return HOPELESS;
    if (entries > to_beat || vertex->bits > MAX_BITS) return GIVEN_UP;
    cost->steps += size * graph->shape->counts[v];
    if (vertex->length > cost->width) cost->width = vertex->length;
    for (int64_t left = eliminate_vertex(greedy, v, stale, listed_for); left--;) rescore(greedy, stale[left]);
  }
  cost->bits = log2(entries);
  return COMPLETE;
}

#define MAX_TRIES 300
#define MIN_PROBED 1024 /* the fewest variables in the subgraph that `best_order` tries first */

/* The subgraph on the first `count` of `variables`. `shape` takes its `counts` and `late`. */
static Neighbours induced_subgraph(Arena *arena, const Neighbours *graph, const int32_t *variables, int64_t count,
                                   Shape *shape) {
  /* `new_numbers` holds each variable's number in the subgraph plus 1, or 0 if it is outside. */
  int32_t *new_numbers = ALLOC(arena, int32_t, graph->shape->variables), *counts = ALLOC(arena, int32_t, count);
  int8_t *late = ALLOC(arena, int8_t, count);
  int64_t length = 0;
  for (int32_t n = 0; n < count; n++)
    new_numbers[variables[n]] = n + 1, length += graph->starts[variables[n] + 1] - graph->starts[variables[n]];
  *shape = (Shape){.variables = count, .counts = counts, .late = late};
  Neighbours part = {shape, ALLOC(arena, int64_t, count + 1), count, ALLOC(arena, int32_t, length),
                     ALLOC(arena, double, count)};
  length = 0;
  for (int32_t n = 0; n < count; part.starts[++n] = length) {
    int32_t v = variables[n];
    counts[n] = graph->shape->counts[v], late[n] = graph->shape->late[v], part.bits[n] = graph->bits[v];
    for (int64_t at = graph->starts[v]; at < graph->starts[v + 1]; at++)
      if (new_numbers[graph->others[at]]) part.others[length++] = new_numbers[graph->others[at]] - 1;
  }
  return part;
}

/* Fills `order` with the best one found. Randomised repeats go on while they are cheap compared with the elimination,
 * and within `effort`. `trial` is memory for one try. */
static Cost best_order(Arena *arena, Arena *trial, const Neighbours *graph, double limit, double effort,
                       int32_t *order) {
  Cost best = frontier_order(arena, graph, order), cost;
  int32_t *other = ALLOC(arena, int32_t, graph->free_count);
  /* No graph is narrower than a subgraph, so a small one may rule out a large graph. `probed` is enough variables to do
   * that for a square grid. */
  double far = log2(limit * NEAR_MISS), side = 2 * far * best.width / fmax(best.bits, 1);
  double probed = fmax(MIN_PROBED, side * side);
  if (best.bits >= far && graph->free_count > 4 * probed) {
    Shape shape;
    Neighbours part = induced_subgraph(arena, graph, order, probed, &shape);
    if (best_order(arena, trial, &part, limit, effort, other).bits >= far) return best;
  }
  double spent = 0;
  for (int try = 0; try < MAX_TRIES && best.width > 1; try++) {
    int is_near = best.bits < log2(limit * NEAR_MISS);
    if (try > MIN_FILL && (spent > best.steps / 4 || spent > effort)) break;
    if (try > WEIGHTED_MIN_FILL && !is_near) break;
    GreedyOrder greedy = {.arena = trial, graph, try < 3 ? try : MIN_FILL + try % 2, try < 3 ? 0 : splitmix64(try)};
    int outcome = greedy_order(&greedy, is_near ? exp2(best.bits + 1e-9) : limit * NEAR_MISS, limit, other, &cost);
    free_arena(trial, 0);
    spent += greedy.effort;
    if (outcome == HOPELESS && try == 0) break;
    if (outcome == COMPLETE && (cost.bits < best.bits - 1e-9 || cost.steps <= best.steps)) {
      best = cost;
      memcpy(order, other, graph->free_count * sizeof *order);
    }
  }
  return best;
}

#endif
