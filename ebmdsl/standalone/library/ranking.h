/* The best derivations with distinct outputs, by the lazy algorithm of Huang and Chiang (2005), which here drops a
 * derivation whose outputs a better one of the same state has. Outputs are compared by 64-bit hashes.
 *
 * A derivation's *rank* is its place among those of its state. hypergraph.h has the other terms. */
#ifndef EBM_STANDALONE_RANKING_H
#define EBM_STANDALONE_RANKING_H

#include "hypergraph.h"

typedef struct {
  double energy;
  const Arc *arc;
  i64 ranks[MOST_SOURCES]; /* of the sources' derivations */
  u64 set_hash, sequence_hash;
} Derivation;

/* The search at one state. `current` came off the heap last. It has yet to be judged, or to give its successors. */
typedef struct {
  LIST_OF(Derivation) found, heap;
  Derivation current;
  enum { WANTS_CANDIDATE, WANTS_JUDGING, WANTS_SUCCESSORS, IS_EXHAUSTED } stage;
} Node;

typedef struct {
  i64 state, rank;
} Goal;

typedef struct {
  Graph *graph; /* solved for its minimum */
  Node **nodes; /* by state; NULL until it is needed */
  LIST_OF(Goal) goals;
  u64 *seen; /* a hash set of the states with their outputs; 0 is an empty slot */
  i64 seen_count, slot_count;
} Ranking;

static inline int is_better(const Derivation *a, const Derivation *b) {
  return a->energy < b->energy || (a->energy == b->energy && a->arc < b->arc);
}

static void push_candidate(Call *call, Node *node, Derivation candidate) {
  if (!APPEND(node->heap)) return;
  Derivation *heap = node->heap.at;
  i64 at = node->heap.count - 1;
  for (; at && is_better(&candidate, heap + (at - 1) / 2); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = candidate;
}

static Derivation pop_candidate(Node *node) {
  Derivation *heap = node->heap.at;
  const i64 count = --node->heap.count;
  const Derivation best = heap[0], last = heap[count];
  i64 at = 0;
  for (i64 child = 1; child < count; at = child, child = 2 * at + 1) {
    if (child + 1 < count && is_better(heap + child + 1, heap + child)) child++;
    if (!is_better(heap + child, &last)) break;
    heap[at] = heap[child];
  }
  heap[at] = last;
  return best;
}

static Node *open_node(Ranking *ranking, i64 state) {
  Graph *graph = ranking->graph;
  Call *call = graph->call;
  weigh_arcs(graph, state, 0);
  const i64 count = graph->arcs.count;
  Node *node = ranking->nodes[state] = NEW_ZEROS(Node, 1);
  Arc *arcs = NEW(Arc, count);
  if (call->status || !(node->heap.at = NEW(Derivation, node->heap.capacity = count + MOST_SOURCES))) return NULL;
  for (i64 n = 0; n < count; n++) {
    arcs[n] = graph->arcs.at[n];
    push_candidate(call, node, (Derivation){.energy = arcs[n].total, .arc = arcs + n});
  }
  return node;
}

static u64 *slot_of_hash(u64 *slots, i64 slot_count, u64 hash) {
  u64 at = hash >> 1;
  while (slots[at &= (u64)slot_count - 1] && slots[at] != hash) at++;
  return slots + at;
}

/* Adds a hash to those seen, and returns whether it is new. */
static int is_new(Ranking *ranking, u64 hash) {
  Call *call = ranking->graph->call;
  if (2 * ranking->seen_count == ranking->slot_count) {
    const i64 slot_count = int_maximum(2 * ranking->slot_count, 256);
    u64 *slots = NEW_ZEROS(u64, slot_count);
    if (!slots) return 0;
    for (i64 n = 0; n < ranking->slot_count; n++) *slot_of_hash(slots, slot_count, ranking->seen[n]) = ranking->seen[n];
    ranking->seen = slots, ranking->slot_count = slot_count;
  }
  u64 *slot = slot_of_hash(ranking->seen, ranking->slot_count, hash | 1);
  return *slot ? 0 : (*slot = hash | 1, ranking->seen_count++, 1);
}

/* Whether it is known yet if a state has a derivation of this rank. If not, finding out becomes the next goal. */
static int is_settled(Ranking *ranking, i64 state, i64 rank) {
  Call *call = ranking->graph->call;
  const Node *node = state == NO_STATE ? NULL : ranking->nodes[state];
  if (state == NO_STATE || (node && (node->found.count > rank || node->stage == IS_EXHAUSTED))) return 1;
  Goal *goal = APPEND(ranking->goals);
  if (goal) *goal = (Goal){state, rank};
  return 0;
}

/* Sets the energy and the hashes. Returns 0 if a source, which must be settled, has no derivation of that rank. */
static int complete(const Ranking *ranking, Derivation *whole) {
  const Call *call = ranking->graph->call;
  whole->energy = whole->arc->energy, whole->set_hash = whole->sequence_hash = 0;
  for (int slot = 0; slot < MOST_SOURCES; slot++) {
    const Node *node = whole->arc->sources[slot] == NO_STATE ? NULL : ranking->nodes[whole->arc->sources[slot]];
    if (whole->ranks[slot] >= (node ? node->found.count : 1)) return 0;
    const Derivation part = node ? node->found.at[whole->ranks[slot]] : (Derivation){.energy = 0};
    whole->energy += part.energy, whole->set_hash += part.set_hash, whole->sequence_hash += part.sequence_hash;
  }
  for (const Mark *mark = whole->arc->marks; mark < whole->arc->marks + MOST_MARKS; mark++) {
    if (!is_present(call, *mark) || !UNKNOWNS[mark->variable].is_output) continue;
    const int form = UNKNOWNS[mark->variable].form;
    const u64 what = scrambled((u64)(mark->variable + 1) << 32 | (uint32_t)mark->value);
    if (form == IS_SEQUENCE) whole->sequence_hash = scrambled(whole->sequence_hash + what);
    else if (form == IS_SPANS || mark->value != call->variables[mark->variable].fallback)
      whole->set_hash += scrambled(what + ((u64)mark->length << 32 | (uint32_t)mark->element));
  }
  return 1;
}

/* Takes one step towards the newest goal. */
static void advance(Ranking *ranking, Node *node, i64 state) {
  Call *call = ranking->graph->call;
  Derivation *current = &node->current, *kept;
  if (node->stage == WANTS_CANDIDATE) {
    node->stage = node->heap.count ? (*current = pop_candidate(node), WANTS_JUDGING) : IS_EXHAUSTED;
    return;
  }
  /* Only the last rank that is above 0 rises, or a later one. So each tuple of ranks has just one predecessor. */
  int first = node->stage == WANTS_JUDGING ? 0 : MOST_SOURCES - 1;
  while (first && !current->ranks[first]) first--;
  for (int slot = first, rise = node->stage == WANTS_SUCCESSORS; slot < MOST_SOURCES; slot++)
    if (!is_settled(ranking, current->arc->sources[slot], current->ranks[slot] + rise)) return;
  if (node->stage == WANTS_JUDGING) {
    const int exists = complete(ranking, current);
    const u64 hash = scrambled(scrambled((u64)state + current->set_hash) + current->sequence_hash);
    if (exists && is_new(ranking, hash) && (kept = APPEND(node->found))) *kept = *current;
    node->stage = exists ? WANTS_SUCCESSORS : WANTS_CANDIDATE;
    return;
  }
  for (int slot = first; slot < MOST_SOURCES; slot++) {
    Derivation next = *current;
    next.ranks[slot]++;
    if (complete(ranking, &next) && next.energy < INF) push_candidate(call, node, next);
  }
  node->stage = WANTS_CANDIDATE;
}

/* Finds up to `wanted` derivations of the root, and returns how many. It keeps a stack, since paths may be long. */
static i64 rank_derivations(Ranking *ranking, i64 wanted) {
  Call *call = ranking->graph->call;
  const i64 root = ranking->graph->states - 1;
  if (!(ranking->nodes = NEW_ZEROS(Node *, root + 1))) return 0;
  is_settled(ranking, root, wanted - 1);
  while (ranking->goals.count && !call->status) {
    const Goal goal = ranking->goals.at[ranking->goals.count - 1];
    Node *node = ranking->nodes[goal.state] ? ranking->nodes[goal.state] : open_node(ranking, goal.state);
    if (node && (node->found.count > goal.rank || node->stage == IS_EXHAUSTED)) ranking->goals.count--;
    else if (node) advance(ranking, node, goal.state);
  }
  return call->status ? 0 : ranking->nodes[root]->found.count;
}

#endif
