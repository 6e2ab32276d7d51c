/* Maximum flow and minimum cut, by Boykov and Kolmogorov (2004). Search trees grow from the source and the sink until
 * they meet. Flow is pushed along that path, and the nodes that it cuts off (orphans) are adopted again. */
#ifndef EBM_MAX_FLOW_H
#define EBM_MAX_FLOW_H

#include "../../../backends/vector.h"

enum { FREE, SOURCE, SINK };
enum { AT_TERMINAL = -1, ORPHAN = -2 };

typedef struct {
  double excess;  /* what the source can still give it, or if negative what the sink can still take */
  int32_t parent; /* the arc towards its tree's terminal */
  /* `distance` to the terminal was right at the time `checked_at`. The others link the lists of orphans and of active
   * nodes, which are those that a tree may still grow from. */
  int32_t checked_at, distance, next_orphan, next_active;
  int8_t tree, is_active;
} Node;

/* Node v's outgoing arcs are arcs[arc_starts[v] : arc_starts[v + 1]]. `heads` and the residual `capacities` are indexed
 * by arc. Arcs come in pairs: `arc ^ 1` runs the other way. */
typedef struct {
  int64_t count;
  Node *nodes;
  const int32_t *arc_starts, *arcs, *heads;
  double *capacities;
  int32_t first_active, last_active, first_orphan, time; /* `time` counts the augmentations */
} Flow;

#define EACH_ARC(arc, v) \
  for (int32_t at = flow->arc_starts[v], arc; at < flow->arc_starts[v + 1] && (arc = flow->arcs[at], 1); at++)

/* The residual capacity, in the direction from source to sink, of an arc that leads away from the tree's terminal. */
INLINE double *residual(const Flow *flow, int tree, int32_t arc) {
  return flow->capacities + (arc ^ (tree == SINK));
}

INLINE void activate(Flow *flow, int32_t v) {
  if (flow->nodes[v].is_active) return;
  flow->nodes[v].is_active = 1, flow->nodes[v].next_active = -1;
  if (flow->first_active < 0) flow->first_active = v;
  else flow->nodes[flow->last_active].next_active = v;
  flow->last_active = v;
}

INLINE void make_orphan(Flow *flow, int32_t v) {
  flow->nodes[v].parent = ORPHAN, flow->nodes[v].next_orphan = flow->first_orphan;
  flow->first_orphan = v;
}

/* Returns an arc from the source's tree to the sink's, or -1 once v has no free neighbour left. */
static int32_t grow(Flow *flow, int32_t v) {
  const Node *node = &flow->nodes[v];
  EACH_ARC(arc, v) {
    Node *other = &flow->nodes[flow->heads[arc]];
    if (!(*residual(flow, node->tree, arc) > 0) || other->tree == node->tree) continue;
    if (other->tree != FREE) return arc ^ (node->tree == SINK);
    other->tree = node->tree, other->parent = arc ^ 1;
    other->checked_at = node->checked_at, other->distance = node->distance + 1;
    activate(flow, flow->heads[arc]);
  }
  return -1;
}

/* Pushes as much as fits along the path through `bridge`, which joins the trees. */
static void augment(Flow *flow, int32_t bridge) {
  double amount = flow->capacities[bridge];
  int32_t ends[] = {[SOURCE] = flow->heads[bridge ^ 1], [SINK] = flow->heads[bridge]}, v, up;
  for (int tree = SOURCE; tree <= SINK; tree++) {
    for (v = ends[tree]; (up = flow->nodes[v].parent) != AT_TERMINAL; v = flow->heads[up])
      if (*residual(flow, tree, up ^ 1) < amount) amount = *residual(flow, tree, up ^ 1);
    if (fabs(flow->nodes[v].excess) < amount) amount = fabs(flow->nodes[v].excess);
  }
  flow->capacities[bridge] -= amount, flow->capacities[bridge ^ 1] += amount;
  for (int tree = SOURCE; tree <= SINK; tree++) {
    for (v = ends[tree]; (up = flow->nodes[v].parent) != AT_TERMINAL; v = flow->heads[up]) {
      *residual(flow, tree, up) += amount;
      if ((*residual(flow, tree, up ^ 1) -= amount) == 0) make_orphan(flow, v);
    }
    if ((flow->nodes[v].excess -= tree == SOURCE ? amount : -amount) == 0) make_orphan(flow, v);
  }
}

/* How far v is from its terminal, or -1 if an orphan is in the way. Remembers the answer along the path. */
static int32_t distance_to_terminal(Flow *flow, int32_t v) {
  int32_t steps = 0;
  Node *node = &flow->nodes[v];
  for (; node->checked_at != flow->time; node = &flow->nodes[flow->heads[node->parent]], steps++) {
    if (node->parent == ORPHAN) return -1;
    if (node->parent == AT_TERMINAL) {
      node->checked_at = flow->time, node->distance = 0;
      break;
    }
  }
  int32_t distance = steps += node->distance;
  for (node = &flow->nodes[v]; node->checked_at != flow->time; node = &flow->nodes[flow->heads[node->parent]])
    node->checked_at = flow->time, node->distance = steps--;
  return distance;
}

/* Finds an orphan the parent that is nearest to its terminal, or else frees it. */
static void adopt(Flow *flow, int32_t v) {
  Node *node = &flow->nodes[v];
  int32_t best = -1, nearest = INT32_MAX;
  EACH_ARC(arc, v)
    if (flow->nodes[flow->heads[arc]].tree == node->tree && *residual(flow, node->tree, arc ^ 1) > 0) {
      int32_t distance = distance_to_terminal(flow, flow->heads[arc]);
      if (distance >= 0 && distance < nearest) best = arc, nearest = distance;
    }
  if (best >= 0) {
    node->parent = best, node->checked_at = flow->time, node->distance = nearest + 1;
    return;
  }
  EACH_ARC(arc, v) {
    const Node *other = &flow->nodes[flow->heads[arc]];
    if (other->tree != node->tree) continue;
    if (*residual(flow, node->tree, arc ^ 1) > 0) activate(flow, flow->heads[arc]);
    if (other->parent == (arc ^ 1)) make_orphan(flow, flow->heads[arc]);
  }
  node->tree = FREE;
}

/* The nodes must be zero but for their excess. Afterwards the sink's tree is the smallest sink side of a minimum
 * cut. */
static void maximise_flow(Flow *flow) {
  flow->first_active = flow->first_orphan = -1, flow->time = 0;
  for (int32_t v = 0; v < flow->count; v++)
    if (flow->nodes[v].excess != 0) {
      flow->nodes[v].tree = flow->nodes[v].excess > 0 ? SOURCE : SINK, flow->nodes[v].parent = AT_TERMINAL;
      activate(flow, v);
    }
  while (flow->first_active >= 0 && !should_stop(256)) {
    int32_t v = flow->first_active, bridge = flow->nodes[v].tree == FREE ? -1 : grow(flow, v);
    if (bridge < 0) {
      flow->nodes[v].is_active = 0, flow->first_active = flow->nodes[v].next_active;
      continue;
    }
    flow->time++;
    augment(flow, bridge);
    while ((v = flow->first_orphan) >= 0) flow->first_orphan = flow->nodes[v].next_orphan, adopt(flow, v);
  }
}

#endif
