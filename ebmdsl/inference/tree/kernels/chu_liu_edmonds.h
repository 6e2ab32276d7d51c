/* The best tree by the algorithm of Chu, Liu and Edmonds, in Tarjan's form for dense graphs: n^2 steps for n words.
 *
 * A *node* is a word, or a cycle of nodes that has been contracted. Each takes its cheapest head. With a single root, a
 * node takes the head 0 only if it has no other, which gives the cheapest of the trees with the fewest such arcs. */
#ifndef EBM_CHU_LIU_EDMONDS_H
#define EBM_CHU_LIU_EDMONDS_H

#include "../../arc_factored/rows.h"

#define INSIDE (-INF) /* in place of the cost of a head that lies within the node. A minimum of rows keeps it. */

typedef struct {
  double cost;          /* of its cheapest head */
  int64_t head;         /* a column */
  int64_t owner;        /* union-find: a node that contains it, or itself */
  int64_t member, next; /* the first node of its cycle, and the next in the cycle that it belongs to; -1 for none */
  int64_t search;       /* the word, counted from 1, whose path of heads reached it; 0 if none has */
} Node;

typedef struct {
  Node *nodes; /* [2 words]: the words, and then the cycles */
  vec *costs;  /* [2 words, vectors]: of each head, over what the nodes inside have paid already */
  int64_t *path;
} Contractions;

/* The least cost of a head that is a word outside the node, and that head. */
INLINE double cheapest_word(const vec *row, int64_t vectors, int64_t *head) {
  vec first = blend((mask)(lane_numbers() > 0), row[0], splat(INF)), least = splat(INF);
  least = blend((mask)(first > INSIDE), first, least);
  for (int64_t v = 1; v < vectors; v++) least = vec_min(least, blend((mask)(row[v] > INSIDE), row[v], splat(INF)));
  double cost = min_lanes(least);
  for (int64_t v = 0; v < vectors; v++) {
    unsigned lanes = equal_lanes(row[v], splat(cost)) & (v ? ~0u : ~1u);
    if (lanes) return *head = v * LANES + __builtin_ctz(lanes), cost;
  }
  return INF;
}

INLINE int64_t outermost(Node *nodes, int64_t node) {
  while (nodes[node].owner != node) node = nodes[node].owner = nodes[nodes[node].owner].owner;
  return node;
}

/* Fills `heads`, and returns 0 if there is no tree. */
static int best_tree(Arena *arena, Contractions work, const double *energies, int64_t width, int64_t words,
                     int is_multiroot, int64_t *heads) {
  Node *nodes = work.nodes;
  int64_t vectors = padded(words + 1) / LANES, count = words, under_root = 0;
  for (int64_t m = 0; m < words; m++) {
    vec *row = work.costs + m * vectors;
    for (int64_t v = 0; v < vectors; v++) row[v] = load_energies(energies + m * width, v * LANES, words + 1);
    ((double *)row)[m + 1] = INSIDE;
    nodes[m] = (Node){.owner = m, .member = -1};
  }
  for (int64_t search = 1; search <= words; search++) {
    for (int64_t node = search - 1, depth = 0; !nodes[node].search;) {
      leave_if_stopped(arena, 4 * words);
      Node *at = nodes + node;
      const vec *row = work.costs + node * vectors;
      at->search = search;
      work.path[depth++] = node;
      at->cost = cheapest_word(row, vectors, &at->head);
      if (at->cost == INF || (is_multiroot && row[0][0] <= at->cost)) {
        if (!(row[0][0] < INF) || (under_root++ && !is_multiroot)) return 0;
        at->head = 0;
        break;
      }
      int64_t above = node = outermost(nodes, at->head - 1);
      if (nodes[above].search != search) continue;
      node = count++; /* the path has met itself */
      nodes[node] = (Node){.owner = node, .member = -1};
      vec *merged = work.costs + node * vectors;
      for (int64_t v = 0; v < vectors; v++) merged[v] = splat(INF);
      for (int64_t member = -1; member != above;) {
        member = work.path[--depth];
        const vec *costs = work.costs + member * vectors;
        for (int64_t v = 0; v < vectors; v++) merged[v] = vec_min(costs[v] - nodes[member].cost, merged[v]);
        nodes[member].owner = node;
        nodes[member].next = nodes[node].member;
        nodes[node].member = member;
      }
    }
  }
  /* From the outside in, a cycle's head goes to the member that has it cheapest. The others keep theirs. */
  for (int64_t cycle = count - 1; cycle >= words; cycle--) {
    int64_t head = nodes[cycle].head, taker = nodes[cycle].member;
    double least = INF;
    for (int64_t member = taker; member >= 0; member = nodes[member].next) {
      double cost = ((const double *)(work.costs + member * vectors))[head] - nodes[member].cost;
      if (cost < least) least = cost, taker = member;
    }
    nodes[taker].head = head;
  }
  for (int64_t m = 0; m < words; m++) heads[m] = nodes[m].head;
  return 1;
}

/* Each sentence's least energy, and the heads of a tree that has it. `values` must start as zeros. */
int ebm_tree_best(const Sentences *sentences, double *values, int64_t *heads) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  int64_t most = most_words(sentences), width = sentences->width;
  Contractions work = {ALLOC(&arena, Node, 2 * most), ALLOC(&arena, vec, 2 * most * (padded(most + 1) / LANES)),
                       ALLOC(&arena, int64_t, most)};
  for (int64_t sentence = 0; sentence < sentences->count; sentence++) {
    int64_t first = sentences->starts[sentence], words = words_in(sentences, sentence);
    const double *energies = sentences->energies + first * width;
    if (!best_tree(&arena, work, energies, width, words, sentences->is_multiroot, heads + first))
      values[sentence] = INF;
    else
      for (int64_t m = 0; m < words; m++) values[sentence] += energies[m * width + heads[first + m]];
  }
  return free_arena(&arena, EBM_OK);
}

#endif
