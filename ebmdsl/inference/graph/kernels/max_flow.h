/* Maximum flow and minimum cut, by Boykov and Kolmogorov (2004). Search trees grow from the source and the sink until
 * they meet. Flow is pushed along that path, and the nodes that it cuts off (orphans) are adopted again.
 *
 * A node's arcs are numbered from 0, and each has a reverse among those of its head. They are either listed, or
 * implicit as on a grid. */
#ifndef EBM_MAX_FLOW_H
#define EBM_MAX_FLOW_H

#include "../../../backends/arena.h"

enum { FREE, SOURCE, SINK };
enum { AT_TERMINAL = -1, ORPHAN = -2 };

typedef struct {
  double excess;  /* what the source can still give it, or if negative what the sink can still take */
  int32_t parent; /* its arc towards its tree's terminal */
  /* `distance` to the terminal was right at the time `checked_at`. The others link the lists of orphans and of active
   * nodes, which are those that a tree may still grow from. */
  int32_t checked_at, distance, next_orphan, next_active;
  int8_t tree, is_active;
} Node;

typedef struct {
  int32_t head, reverse;
} Arc;

/* If `arc_starts` is not NULL, node v has arcs[arc_starts[v] : arc_starts[v + 1]], and the residual `capacities` are
 * laid out alike. Otherwise every node has `degree` arcs, of which number k leads to v + offsets[k] and has the reverse
 * k ^ 1. Those that do not exist have no capacity either way, and zeros pad `nodes` and `capacities` at both ends. */
typedef struct {
  int64_t count;
  Node *nodes;
  double *capacities;
  int32_t *arc_starts, *offsets, degree;
  Arc *arcs;
  int32_t first_active, last_active, first_orphan, last_orphan, time; /* `time` counts the augmentations */
} Flow;

INLINE double *capacities_of(const Flow *flow, int64_t v) {
  return flow->capacities + (flow->arc_starts ? flow->arc_starts[v] : v * flow->degree);
}

INLINE int32_t degree_of(const Flow *flow, int64_t v) {
  return flow->arc_starts ? flow->arc_starts[v + 1] - flow->arc_starts[v] : flow->degree;
}

/* Arc k of node v, with the places of its residual capacity and of its reverse's. */
typedef struct {
  int64_t head;
  int32_t reverse;
  double *forth, *back;
} Link;

INLINE Link link_of(const Flow *flow, int64_t v, int32_t k) {
  const Arc *arc = flow->arc_starts ? flow->arcs + flow->arc_starts[v] + k : NULL;
  int64_t head = arc ? arc->head : v + flow->offsets[k];
  int32_t reverse = arc ? arc->reverse : k ^ 1;
  return (Link){head, reverse, capacities_of(flow, v) + k, capacities_of(flow, head) + reverse};
}

/* The residual capacity from source to sink, if the link leads from a parent to its child in this tree. */
INLINE double *downward(Link link, int tree) { return tree == SINK ? link.back : link.forth; }

/* The same, if it leads from a child to its parent. */
INLINE double *upward(Link link, int tree) { return tree == SINK ? link.forth : link.back; }

INLINE void activate(Flow *flow, int32_t v) {
  if (flow->nodes[v].is_active) return;
  flow->nodes[v].is_active = 1, flow->nodes[v].next_active = -1;
  if (flow->first_active < 0) flow->first_active = v;
  else flow->nodes[flow->last_active].next_active = v;
  flow->last_active = v;
}

/* An orphan from an augmenting path goes first, so that those nearest to the terminal are adopted first. The children
 * of a freed node go last. */
INLINE void make_orphan(Flow *flow, int32_t v, int goes_first) {
  int is_alone = flow->first_orphan < 0;
  flow->nodes[v].parent = ORPHAN, flow->nodes[v].next_orphan = goes_first ? flow->first_orphan : -1;
  if (!goes_first && !is_alone) flow->nodes[flow->last_orphan].next_orphan = v;
  if (goes_first || is_alone) flow->first_orphan = v;
  if (!goes_first || is_alone) flow->last_orphan = v;
}

/* Returns an arc of v that joins the two trees, or -1 once v has no free neighbour left. */
INLINE int32_t grow(Flow *flow, int32_t v) {
  const Node node = flow->nodes[v];
  for (int32_t k = 0, degree = degree_of(flow, v); k < degree; k++) {
    Link link = link_of(flow, v, k);
    Node *other = &flow->nodes[link.head];
    if (other->tree == node.tree || !(*downward(link, node.tree) > 0)) continue;
    if (other->tree != FREE) return k;
    other->tree = node.tree, other->parent = link.reverse;
    other->checked_at = node.checked_at, other->distance = node.distance + 1;
    activate(flow, link.head);
  }
  return -1;
}

/* The lesser of `amount` and what can flow between v and its tree's terminal. */
INLINE double bottleneck(const Flow *flow, int64_t v, int tree, double amount) {
  for (Link up; flow->nodes[v].parent != AT_TERMINAL; v = up.head) {
    up = link_of(flow, v, flow->nodes[v].parent);
    amount = *upward(up, tree) < amount ? *upward(up, tree) : amount;
  }
  return fabs(flow->nodes[v].excess) < amount ? fabs(flow->nodes[v].excess) : amount;
}

INLINE void push(Flow *flow, int64_t v, int tree, double amount) {
  for (Link up; flow->nodes[v].parent != AT_TERMINAL; v = up.head) {
    up = link_of(flow, v, flow->nodes[v].parent);
    *downward(up, tree) += amount;
    if ((*upward(up, tree) -= amount) == 0) make_orphan(flow, v, 1);
  }
  if ((flow->nodes[v].excess -= tree == SOURCE ? amount : -amount) == 0) make_orphan(flow, v, 1);
}

/* Pushes as much as fits along the path through arc k of v, which joins the trees. */
INLINE void augment(Flow *flow, int64_t v, int32_t k) {
  Link bridge = link_of(flow, v, k);
  int tree = flow->nodes[v].tree;
  int64_t from = tree == SOURCE ? v : bridge.head, to = tree == SOURCE ? bridge.head : v;
  double amount = bottleneck(flow, to, SINK, bottleneck(flow, from, SOURCE, *downward(bridge, tree)));
  *downward(bridge, tree) -= amount, *upward(bridge, tree) += amount;
  push(flow, from, SOURCE, amount), push(flow, to, SINK, amount);
}

/* How far v is from its terminal, or -1 if an orphan is in the way. Remembers the answer along the path. */
INLINE int32_t distance_to_terminal(Flow *flow, int64_t start) {
  Node *nodes = flow->nodes;
  int32_t steps = 0, time = flow->time;
  int64_t v = start;
  for (; nodes[v].checked_at != time; v = link_of(flow, v, nodes[v].parent).head, steps++) {
    if (nodes[v].parent == ORPHAN) return -1;
    if (nodes[v].parent == AT_TERMINAL) {
      nodes[v].checked_at = time, nodes[v].distance = 0;
      break;
    }
  }
  int32_t distance = steps += nodes[v].distance;
  for (v = start; nodes[v].checked_at != time; v = link_of(flow, v, nodes[v].parent).head)
    nodes[v].checked_at = time, nodes[v].distance = steps--;
  return distance;
}

/* Finds an orphan the parent that is nearest to its terminal, or else frees it. */
INLINE void adopt(Flow *flow, int32_t v) {
  Node *node = &flow->nodes[v];
  int32_t best = -1, nearest = INT32_MAX, degree = degree_of(flow, v), tree = node->tree;
  for (int32_t k = 0; k < degree && nearest; k++) {
    Link link = link_of(flow, v, k);
    if (flow->nodes[link.head].tree != tree || !(*upward(link, tree) > 0)) continue;
    int32_t distance = distance_to_terminal(flow, link.head);
    if (distance >= 0 && distance < nearest) best = k, nearest = distance;
  }
  if (best >= 0) {
    node->parent = best, node->checked_at = flow->time, node->distance = nearest + 1;
    return;
  }
  for (int32_t k = 0; k < degree; k++) {
    Link link = link_of(flow, v, k);
    const Node *other = &flow->nodes[link.head];
    if (other->tree != tree) continue;
    if (*upward(link, tree) > 0) activate(flow, link.head);
    if (other->parent == link.reverse) make_orphan(flow, link.head, 0);
  }
  node->tree = FREE;
}

INLINE void run_search_trees(Flow *flow) {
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
    augment(flow, v, bridge);
    while ((v = flow->first_orphan) >= 0) flow->first_orphan = flow->nodes[v].next_orphan, adopt(flow, v);
  }
}

/* The nodes must be zero but for their excess. Afterwards the sink's tree is the smallest sink side of a minimum cut.
 * The compiler makes a version of the search for each kind of network. */
static __attribute__((noinline, hot)) void maximise_flow(const Flow *network) {
  Flow flow = *network;
  if (flow.arc_starts) run_search_trees(&flow);
  else run_search_trees(&flow);
}

#endif
