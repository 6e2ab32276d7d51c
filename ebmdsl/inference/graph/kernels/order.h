/* The search for an order of elimination whose messages need little memory. */
#ifndef EBM_ORDER_H
#define EBM_ORDER_H

#include "../../../backends/arena.h"
#include "../../../backends/random.h"

/* Mirrors `Shape` in interface.py. */
typedef struct {
  int64_t variables, factors;
  const int32_t *counts; /* 1 for a variable that is held fixed */
  const int32_t *arities, *scopes;
  const int8_t *late; /* to be eliminated after all others */
} Shape;

typedef struct {
  double bits; /* log2 of the messages' entries */
  double steps;
  int64_t width;
} Cost;

/* Each free variable's free neighbours, perhaps with repeats. */
typedef struct {
  const Shape *shape;
  int64_t *starts, free_count;
  int32_t *others;
  double *bits;
} Neighbours;

static Neighbours find_neighbours(Arena *arena, const Shape *shape) {
  int64_t n = shape->variables;
  Neighbours graph = {shape, TAKE(arena, int64_t, n + 2), 0, NULL, TAKE(arena, double, n)};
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
    graph.others = TAKE(arena, int32_t, graph.starts[n + 1]);
  }
  for (int64_t v = 0; v < n; v++) {
    graph.free_count += shape->counts[v] > 1;
    graph.bits[v] = v && shape->counts[v] == shape->counts[v - 1] ? graph.bits[v - 1] : log2(shape->counts[v]);
  }
  return graph;
}

/* Appends the piece of the graph around `start`, nearest first, and returns the new length. */
static int64_t breadth_first(const Neighbours *graph, int32_t start, int8_t *marks, int8_t mark, int32_t *order,
                             int64_t length) {
  marks[order[length] = start] = mark;
  for (int64_t done = length++; done < length; done++) {
    if (done + 32 < length) { /* a front runs across the rows of a grid, and so across memory */
      __builtin_prefetch(graph->starts + order[done + 32]), __builtin_prefetch(marks + order[done + 32]);
      __builtin_prefetch(graph->others + graph->starts[order[done + 16]]);
    }
    for (int64_t at = graph->starts[order[done]]; at < graph->starts[order[done] + 1]; at++)
      if (marks[graph->others[at]] != mark) marks[order[length++] = graph->others[at]] = mark;
  }
  return length;
}

/* A front that sweeps each piece from one far end: on a grid, a diagonal. A message spans at most the front. */
static Cost sweep_order(Arena *arena, const Neighbours *graph, int32_t *order) {
  const Shape *shape = graph->shape;
  int8_t *marks = TAKE(arena, int8_t, shape->variables);
  int32_t *swept = TAKE(arena, int32_t, shape->variables);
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

enum { LEAST_SIZE, LEAST_FILL, LEAST_WEIGHTED_FILL };
/* A message with more than 2^MOST_BITS entries is out of the question, so nothing finer is worked out for it. */
#define MOST_BITS 48
#define MOST_FOR_A_MATRIX 2048

typedef struct {
  int32_t *others; /* eliminated ones stay until `living_neighbours` drops them */
  int32_t length, room, version, is_gone;
  double bits; /* of the message that eliminating it now would make */
} Vertex;

typedef struct {
  double score;
  int32_t vertex, version;
} Candidate;

/* The graph as elimination changes it. */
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
} Greedy;

INLINE uint64_t edge_key(int32_t a, int32_t b) {
  return a < b ? (uint64_t)a << 32 | (uint32_t)b : (uint64_t)b << 32 | (uint32_t)a;
}

INLINE uint64_t *edge_place(Greedy *greedy, uint64_t key) {
  uint64_t at = (key * 0x9e3779b97f4a7c15u >> 32) & greedy->edge_mask;
  while (greedy->edges[at] && greedy->edges[at] != key) at = (at + 1) & greedy->edge_mask;
  return greedy->edges + at;
}

INLINE int is_set(const uint64_t *bits, int32_t place) { return bits[place >> 6] >> (place & 63) & 1; }

INLINE int are_joined(Greedy *greedy, int32_t a, int32_t b) {
  greedy->effort++;
  if (greedy->row_words) return is_set(greedy->edges + a * greedy->row_words, b);
  return *edge_place(greedy, edge_key(a, b)) != 0;
}

static void make_room_for_edges(Greedy *greedy, uint64_t count) {
  uint64_t *old = greedy->edges, old_room = old ? greedy->edge_mask + 1 : 0, room = 64;
  while (room < 3 * count) room *= 2;
  greedy->edges = TAKE(greedy->arena, uint64_t, room);
  greedy->edge_mask = room - 1;
  for (uint64_t at = 0; at < old_room; at++)
    if (old[at]) *edge_place(greedy, old[at]) = old[at];
}

static void add_neighbour(Greedy *greedy, int32_t v, int32_t other) {
  Vertex *vertex = &greedy->vertices[v];
  if (vertex->length == vertex->room) {
    int32_t *others = TAKE(greedy->arena, int32_t, vertex->room = 2 * vertex->room + 14);
    vertex->others = memcpy(others, vertex->others, vertex->length * sizeof *others);
  }
  vertex->others[vertex->length++] = other;
  vertex->bits += greedy->graph->bits[other];
}

/* Returns whether the edge is new. */
static int join(Greedy *greedy, int32_t a, int32_t b) {
  leave_if_stopped(greedy->arena, 64);
  if (are_joined(greedy, a, b)) return 0;
  if (greedy->row_words) {
    greedy->edges[a * greedy->row_words + (b >> 6)] |= (uint64_t)1 << (b & 63);
    greedy->edges[b * greedy->row_words + (a >> 6)] |= (uint64_t)1 << (a & 63);
  } else {
    *edge_place(greedy, edge_key(a, b)) = edge_key(a, b);
    if (2 * ++greedy->edge_count > greedy->edge_mask) make_room_for_edges(greedy, greedy->edge_count);
  }
  add_neighbour(greedy, a, b);
  add_neighbour(greedy, b, a);
  return 1;
}

static Vertex *living_neighbours(Greedy *greedy, int32_t v) {
  Vertex *vertex = &greedy->vertices[v];
  int32_t kept = 0;
  for (int32_t at = 0; at < vertex->length; at++)
    if (!greedy->vertices[vertex->others[at]].is_gone) vertex->others[kept++] = vertex->others[at];
  vertex->length = kept;
  return vertex;
}

/* The edges that eliminating a vertex would add; if weighted, each counts as the product of its ends' bits. */
static double fill_of(Greedy *greedy, const Vertex *vertex, int is_weighted) {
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
        missing += is_missing = !are_joined(greedy, others[a], others[b]), weight += is_missing * bits[others[b]];
    }
    fill += is_weighted ? weight * bits[others[a]] : missing;
  }
  return fill;
}

static double score_of(Greedy *greedy, int32_t v) {
  const Shape *shape = greedy->graph->shape;
  double bits = greedy->vertices[v].bits, stage = shape->late[v] * 1e12;
  if (bits > MOST_BITS) return stage + 1e11;
  bits = (double)(int64_t)(bits * 1024 + 0.5) / 1024; /* so that rounding breaks no tie */
  if (greedy->rule == LEAST_SIZE) return stage + bits + (greedy->seed ? uniform(~greedy->seed, v) : 0);
  double fill = fill_of(greedy, living_neighbours(greedy, v), greedy->rule == LEAST_WEIGHTED_FILL);
  if (greedy->seed) return stage + fill * (1 + 0.5 * uniform(greedy->seed, v)) + uniform(~greedy->seed, v);
  return stage + fill + bits / (MOST_BITS + 1);
}

INLINE int comes_first(Candidate a, Candidate b) {
  return a.score < b.score || (a.score == b.score && a.vertex < b.vertex);
}

static void rescore(Greedy *greedy, int32_t v) {
  leave_if_stopped(greedy->arena, 1024);
  Candidate new = {score_of(greedy, v), v, ++greedy->vertices[v].version};
  Candidate *heap = AT_LEAST(greedy->arena, &greedy->heap, Candidate, greedy->heap_length + 1);
  int64_t at = greedy->heap_length++;
  for (; at && comes_first(new, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = new;
  greedy->effort += 8;
}

static int32_t pop_best(Greedy *greedy) {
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

/* Joins the neighbours of v, and lists in `stale` the vertices whose scores that changes. */
static int64_t eliminate_vertex(Greedy *greedy, int32_t v, int32_t *stale, int32_t *listed_for) {
  const Vertex *vertex = &greedy->vertices[v];
  int64_t count = 0;
  greedy->vertices[v].is_gone = 1;
  for (int32_t a = 0; a < vertex->length; a++) {
    greedy->vertices[vertex->others[a]].bits -= greedy->graph->bits[v];
    listed_for[stale[count++] = vertex->others[a]] = v + 1;
  }
  for (int32_t a = 0; a < vertex->length; a++)
    for (int32_t b = 0; b < a; b++) {
      int32_t few = vertex->others[a], many = vertex->others[b];
      if (!join(greedy, few, many) || greedy->rule == LEAST_SIZE) continue;
      if (greedy->vertices[few].length > greedy->vertices[many].length) few = many, many = vertex->others[a];
      const Vertex *side = living_neighbours(greedy, few);
      for (int32_t at = 0; at < side->length; at++)
        if (listed_for[side->others[at]] != v + 1 && are_joined(greedy, side->others[at], many))
          listed_for[stale[count++] = side->others[at]] = v + 1;
    }
  return count;
}

static void start_greedy(Greedy *greedy) {
  const Neighbours *graph = greedy->graph;
  int64_t n = graph->shape->variables;
  int32_t *lists = TAKE(greedy->arena, int32_t, graph->starts[n]);
  greedy->vertices = TAKE(greedy->arena, Vertex, n);
  if (n > MOST_FOR_A_MATRIX) make_room_for_edges(greedy, graph->starts[n] / 2);
  else greedy->edges = TAKE(greedy->arena, uint64_t, n * (greedy->row_words = n / 64 + 1));
  for (int32_t v = 0; v < n; v++)
    greedy->vertices[v] = (Vertex){.others = lists + graph->starts[v], .room = graph->starts[v + 1] - graph->starts[v]};
  for (int32_t v = 0; v < n; v++)
    for (int64_t at = graph->starts[v]; at < graph->starts[v + 1]; at++)
      if (v < graph->others[at]) join(greedy, v, graph->others[at]);
  for (int32_t v = 0; v < n; v++)
    if (graph->shape->counts[v] > 1) rescore(greedy, v);
}

enum { COMPLETE, GIVEN_UP, HOPELESS };

/* Gives up beyond `to_beat` entries. It is hopeless if the first quarter of the variables pass `limit`. */
static int greedy_order(Greedy *greedy, double to_beat, double limit, int32_t *order, Cost *cost) {
  const Neighbours *graph = greedy->graph;
  int64_t n = graph->shape->variables;
  int32_t *stale = TAKE(greedy->arena, int32_t, n), *listed_for = TAKE(greedy->arena, int32_t, n);
  start_greedy(greedy);
  double entries = 1;
  *cost = (Cost){0};
  for (int64_t at = 0; at < graph->free_count; at++) {
    int32_t v = order[at] = pop_best(greedy);
    const Vertex *vertex = living_neighbours(greedy, v);
    double size = exp2(vertex->bits);
    entries += size;
    if (entries > limit && 4 * at < graph->free_count) return HOPELESS;
    if (entries > to_beat || vertex->bits > MOST_BITS) return GIVEN_UP;
    cost->steps += size * graph->shape->counts[v];
    if (vertex->length > cost->width) cost->width = vertex->length;
    for (int64_t left = eliminate_vertex(greedy, v, stale, listed_for); left--;) rescore(greedy, stale[left]);
  }
  cost->bits = log2(entries);
  return COMPLETE;
}

/* An order this many times over the limit is worth trying to improve. */
#define NEAR_MISS 1024
#define MOST_TRIES 300
#define FEWEST_PROBED 1024

/* What is left of the graph if only the first `count` of `variables` stay. `shape` takes its counts and lateness. */
static Neighbours part_of(Arena *arena, const Neighbours *graph, const int32_t *variables, int64_t count,
                          Shape *shape) {
  int32_t *places = TAKE(arena, int32_t, graph->shape->variables), *counts = TAKE(arena, int32_t, count); /* plus 1 */
  int8_t *late = TAKE(arena, int8_t, count);
  int64_t length = 0;
  for (int32_t n = 0; n < count; n++)
    places[variables[n]] = n + 1, length += graph->starts[variables[n] + 1] - graph->starts[variables[n]];
  *shape = (Shape){.variables = count, .counts = counts, .late = late};
  Neighbours part = {shape, TAKE(arena, int64_t, count + 1), count, TAKE(arena, int32_t, length),
                     TAKE(arena, double, count)};
  length = 0;
  for (int32_t n = 0; n < count; part.starts[++n] = length) {
    int32_t v = variables[n];
    counts[n] = graph->shape->counts[v], late[n] = graph->shape->late[v], part.bits[n] = graph->bits[v];
    for (int64_t at = graph->starts[v]; at < graph->starts[v + 1]; at++)
      if (places[graph->others[at]]) part.others[length++] = places[graph->others[at]] - 1;
  }
  return part;
}

/* The best of a sweep, three greedy rules, and noisy repeats for as long as they are cheap beside the elimination.
 * `trial` is memory for one try. */
static Cost best_order(Arena *arena, Arena *trial, const Neighbours *graph, double limit, double effort,
                       int32_t *order) {
  Cost best = sweep_order(arena, graph, order), cost;
  int32_t *other = TAKE(arena, int32_t, graph->free_count);
  /* No graph is narrower than a part of it, so a part may rule out a large one. This one would, if it were a grid. */
  double far = log2(limit * NEAR_MISS), side = 2 * far * best.width / fmax(best.bits, 1);
  double probed = fmax(FEWEST_PROBED, side * side);
  if (best.bits >= far && graph->free_count > 4 * probed) {
    Shape shape;
    Neighbours part = part_of(arena, graph, order, probed, &shape);
    if (best_order(arena, trial, &part, limit, effort, other).bits >= far) return best;
  }
  double spent = 0;
  for (int try = 0; try < MOST_TRIES && best.width > 1; try++) {
    int is_near = best.bits < log2(limit * NEAR_MISS);
    if (try > LEAST_FILL && (spent > best.steps / 4 || spent > effort)) break;
    if (try > LEAST_WEIGHTED_FILL && !is_near) break;
    Greedy greedy = {.arena = trial, graph, try < 3 ? try : LEAST_FILL + try % 2, try < 3 ? 0 : scrambled(try)};
    int outcome = greedy_order(&greedy, is_near ? exp2(best.bits + 1e-9) : limit * NEAR_MISS, limit, other, &cost);
    release(trial, 0);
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
