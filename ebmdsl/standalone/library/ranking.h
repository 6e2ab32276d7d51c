/* The best derivations with distinct outputs, by the lazy algorithm of Huang and Chiang (2005), which here drops a
 * derivation whose outputs a better one of the same state has. Outputs are compared by their hashes, and where
 * those are equal, mark by mark.
 *
 * A derivation's *rank* is its place among those of its state. hypergraph.h has the other terms. */
#ifndef EBM_STANDALONE_RANKING_H
#define EBM_STANDALONE_RANKING_H

#include "hypergraph.h"

#ifndef OUTPUT_HASH_MASK /* The tests set it to 0, so that all hashes collide. */
#define OUTPUT_HASH_MASK UINT64_MAX
#endif

typedef struct {
  i64 state, rank;
} Goal;

typedef struct {
  double energy;
  const Arc *arc;
  i64 ranks[MOST_SOURCES]; /* of the sources' derivations */
  u64 set_hash, sequence_hash;
  Goal same_as; /* once it has a rank: itself, or one of an earlier state that is known to have the same outputs */
} Derivation;

/* The search at one state. `current` came off the heap last. It has yet to be judged, or to give its successors. */
typedef struct {
  LIST_OF(Derivation) found, heap;
  Derivation current;
  enum { WANTS_CANDIDATE, WANTS_JUDGING, WANTS_SUCCESSORS, IS_EXHAUSTED } stage;
} Node;

/* A slot of a hash table of the derivations that have been kept. It is empty if `hash` is 0. */
typedef struct {
  u64 hash;
  Goal derivation;
} Seen;

/* One of two derivations that are being compared: its parts that are yet to be walked, and the marks of the others. */
typedef struct {
  LIST_OF(Goal) parts;
  LIST_OF(Mark) marks;
  int32_t emitted; /* how many of the marks belong to a sequence */
} Walk;

typedef struct {
  Graph *graph; /* solved for its minimum */
  Node **nodes; /* by state; NULL until it is needed */
  LIST_OF(Goal) goals;
  Seen *seen;
  i64 seen_count, slot_count;
  Walk walks[2]; /* kept for their memory */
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

/* Whether a mark changes an output. Setting an element to its default does not. */
static inline int shows_in_outputs(const Call *call, Mark mark) {
  if (!is_present(call, mark) || !UNKNOWNS[mark.variable].is_output) return 0;
  const int form = UNKNOWNS[mark.variable].form;
  return form == IS_SEQUENCE || form == IS_SPANS || mark.value != call->variables[mark.variable].fallback;
}

static inline Derivation *derivation_at(const Ranking *ranking, Goal goal) {
  return ranking->nodes[goal.state]->found.at + goal.rank;
}

/* The earliest derivation that is known to have the same outputs: union-find, with path halving. */
static Goal representative(const Ranking *ranking, Goal goal) {
  for (Derivation *at; (at = derivation_at(ranking, goal))->same_as.state != goal.state; goal = at->same_as)
    at->same_as = derivation_at(ranking, at->same_as)->same_as;
  return goal;
}

/* Takes in a derivation's last arc. A label of a sequence gets its place from the end as its element. */
static void walk_arc(const Ranking *ranking, Walk *walk, const Derivation *derivation) {
  Call *call = ranking->graph->call;
  for (int slot = MOST_MARKS - 1; slot >= 0; slot--) {
    Mark mark = derivation->arc->marks[slot];
    if (!shows_in_outputs(call, mark) || !APPEND(walk->marks)) continue;
    if (UNKNOWNS[mark.variable].form == IS_SEQUENCE) mark.element = walk->emitted++, mark.length = 0;
    walk->marks.at[walk->marks.count - 1] = mark;
  }
  for (int slot = 0; slot < MOST_SOURCES; slot++) {
    if (derivation->arc->sources[slot] == NO_STATE || !APPEND(walk->parts)) continue;
    const Goal part = representative(ranking, (Goal){derivation->arc->sources[slot], derivation->ranks[slot]});
    i64 at = walk->parts.count - 1; /* the parts are sorted by state */
    for (; at && walk->parts.at[at - 1].state > part.state; at--) walk->parts.at[at] = walk->parts.at[at - 1];
    walk->parts.at[at] = part;
  }
}

static Walk *start_walk(Ranking *ranking, int side, const Derivation *derivation) {
  Walk *walk = ranking->walks + side;
  walk->parts.count = walk->marks.count = walk->emitted = 0;
  walk_arc(ranking, walk, derivation);
  return walk;
}

static inline Goal latest_part(const Walk *walk) {
  return walk->parts.count ? walk->parts.at[walk->parts.count - 1] : (Goal){NO_STATE, 0};
}

static int compare_marks(const void *a, const void *b) { return memcmp(a, b, sizeof(Mark)); }

static int have_same_marks(Walk *a, Walk *b) {
  const size_t count = (size_t)a->marks.count;
  if (a->marks.count != b->marks.count) return 0;
  if (!count) return 1;
  qsort(a->marks.at, count, sizeof(Mark), compare_marks), qsort(b->marks.at, count, sizeof(Mark), compare_marks);
  return !memcmp(a->marks.at, b->marks.at, count * sizeof(Mark));
}

/* Walks both derivations down in step, latest state first, and skips parts that are known to have the same outputs. */
static int have_same_outputs(Ranking *ranking, const Derivation *first, const Derivation *second) {
  const Call *call = ranking->graph->call;
  Walk *a = start_walk(ranking, 0, first), *b = start_walk(ranking, 1, second);
  /* If the last arcs have the same marks, the sources' outputs are the same just if the wholes' are. */
  const int sources_decide = a->parts.count == 1 && b->parts.count == 1 && have_same_marks(a, b);
  const Goal source_a = latest_part(a), source_b = latest_part(b);
  while ((a->parts.count || b->parts.count) && !call->status) {
    const Goal of_a = latest_part(a), of_b = latest_part(b);
    if (of_a.state == of_b.state && of_a.rank == of_b.rank) a->parts.count--, b->parts.count--;
    else if (of_a.state >= of_b.state) a->parts.count--, walk_arc(ranking, a, derivation_at(ranking, of_a));
    else b->parts.count--, walk_arc(ranking, b, derivation_at(ranking, of_b));
  }
  if (call->status || !have_same_marks(a, b)) return 0;
  /* Remembering that keeps two paths that never meet from being walked to their starts at every step. */
  if (sources_decide && source_a.state > source_b.state) derivation_at(ranking, source_a)->same_as = source_b;
  if (sources_decide && source_b.state > source_a.state) derivation_at(ranking, source_b)->same_as = source_a;
  return 1;
}

/* Doubles the hash table. Returns 0 if memory is short. */
static int enlarge_seen(Ranking *ranking) {
  Call *call = ranking->graph->call;
  const i64 slot_count = int_maximum(2 * ranking->slot_count, 256);
  Seen *slots = NEW_ZEROS(Seen, slot_count);
  if (!slots) return 0;
  for (i64 n = 0; n < ranking->slot_count; n++) {
    if (!ranking->seen[n].hash) continue;
    u64 at = ranking->seen[n].hash >> 1;
    while (slots[at &= (u64)slot_count - 1].hash) at++;
    slots[at] = ranking->seen[n];
  }
  ranking->seen = slots, ranking->slot_count = slot_count;
  return 1;
}

/* Gives a derivation the next rank of its state, unless one that has a rank there has the same outputs. */
static void keep_if_new(Ranking *ranking, i64 state, const Derivation *derivation) {
  Call *call = ranking->graph->call;
  if (2 * ranking->seen_count == ranking->slot_count && !enlarge_seen(ranking)) return;
  const u64 outputs = (scrambled(derivation->set_hash) + derivation->sequence_hash) & OUTPUT_HASH_MASK;
  const u64 hash = scrambled(scrambled(outputs) + (u64)state) | 1;
  Seen *slot;
  for (u64 at = hash >> 1; (slot = ranking->seen + (at & ((u64)ranking->slot_count - 1)))->hash; at++)
    if (slot->hash == hash && slot->derivation.state == state &&
        have_same_outputs(ranking, derivation, derivation_at(ranking, slot->derivation)))
      return;
  Node *node = ranking->nodes[state];
  Derivation *kept = APPEND(node->found);
  if (!kept) return;
  *slot = (Seen){hash, {state, node->found.count - 1}}, ranking->seen_count++;
  Walk *walk = start_walk(ranking, 0, derivation);
  *kept = *derivation;
  kept->same_as = walk->parts.count == 1 && !walk->marks.count ? latest_part(walk) : slot->derivation;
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
    if (!shows_in_outputs(call, *mark)) continue;
    const u64 what = scrambled((u64)(mark->variable + 1) << 32 | (uint32_t)mark->value);
    if (UNKNOWNS[mark->variable].form == IS_SEQUENCE) whole->sequence_hash = scrambled(whole->sequence_hash + what);
    else whole->set_hash += scrambled(what + ((u64)mark->length << 32 | (uint32_t)mark->element));
  }
  return 1;
}

/* Takes one step towards the newest goal. */
static void advance(Ranking *ranking, Node *node, i64 state) {
  Call *call = ranking->graph->call;
  Derivation *current = &node->current;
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
    if (exists) keep_if_new(ranking, state, current);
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
