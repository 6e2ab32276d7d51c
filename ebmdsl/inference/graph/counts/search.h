/* Backtracking search for labels that no factor forbids, which keeps each decision diagram arc consistent by counting
 * the edges that are left (Perez and Regin 2014). A value is a label of a variable, and is removed once some layer has
 * no edge for it. After a dead end it branches on the variable with the fewest values for its dead ends. */
#ifndef EBM_COUNT_SEARCH_H
#define EBM_COUNT_SEARCH_H

#include "diagrams.h"

enum { GAVE_UP, FOUND, NONE_EXISTS }; /* as `Search` in ../kernels/interface.py */

typedef struct {
  const Layers *g;
  const Diagrams *d;
  int32_t *node_layers, *sources;   /* each node's layer, and each edge's node */
  int32_t *last_in, *previous_in;   /* a linked list of the edges into each node, as their numbers plus 1 */
  int32_t *ins, *outs, *supports;   /* the edges left: into a node, out of it, and for a label of a layer */
  int32_t *sizes;                   /* each variable's values left */
  int8_t *is_cut, *is_removed;      /* for edges, and for values */
  /* What has gone: an edge as its number, and a value as the complement of its variable's, after its label. */
  int32_t *trail, *removed_labels;
  int64_t length, removals, counted; /* of those two; and how much of the trail the counts include */
  int64_t emptied, effort;           /* a variable with no value, or -1; and the steps that are left */
} Backtracking;

INLINE void cut_edge(Backtracking *s, int64_t edge) {
  if (!s->is_cut[edge]) s->is_cut[edge] = 1, s->trail[s->length++] = edge;
}

INLINE void cut_edges_into(Backtracking *s, int64_t node) {
  for (int64_t in = s->last_in[node]; in; in = s->previous_in[in - 1]) cut_edge(s, in - 1);
}

static void remove_value(Backtracking *s, int64_t v, int64_t k) {
  const Layers *g = s->g;
  const Diagrams *d = s->d;
  if (s->is_removed[g->value_starts[v] + k]) return;
  s->is_removed[g->value_starts[v] + k] = 1, s->removed_labels[s->removals++] = k, s->trail[s->length++] = ~v;
  if (!--s->sizes[v]) s->emptied = v;
  EACH_LAYER(l, v) EACH_NODE(node, l) cut_edge(s, first_edge(g, d, l, node) + k);
}

/* Adds `change` to the three counts that an edge is in, and returns its label. */
INLINE int64_t count_edge(Backtracking *s, int64_t edge, int change) {
  const int64_t node = s->sources[edge], l = s->node_layers[node], k = edge - first_edge(s->g, s->d, l, node);
  s->outs[node] += change, s->ins[s->d->targets[edge]] += change, s->supports[s->g->label_starts[l] + k] += change;
  return k;
}

/* Cuts what the last cuts leave on no path. Returns 0 at a dead end. */
static int make_consistent(Backtracking *s) {
  const Layers *g = s->g;
  const Diagrams *d = s->d;
  for (; s->counted < s->length && s->emptied < 0; s->counted++, s->effort--) {
    const int64_t edge = s->trail[s->counted];
    if (edge < 0) continue;
    const int64_t k = count_edge(s, edge, -1), node = s->sources[edge], l = s->node_layers[node];
    const int64_t target = d->targets[edge];
    if (!s->supports[g->label_starts[l] + k]) remove_value(s, g->variables[l], k);
    if (!s->outs[node]) cut_edges_into(s, node);
    if (!s->ins[target] && target < first_terminal(g, d))
      EACH_LABEL(next, g->variables[s->node_layers[target]])
        cut_edge(s, first_edge(g, d, s->node_layers[target], target) + next);
  }
  return s->emptied < 0;
}

static void undo(Backtracking *s, int64_t length) {
  while (s->length > length) {
    const int64_t gone = s->trail[--s->length];
    if (gone < 0) s->is_removed[s->g->value_starts[~gone] + s->removed_labels[--s->removals]] = 0, s->sizes[~gone]++;
    else if (s->is_cut[gone] = 0, s->length < s->counted) count_edge(s, gone, 1);
  }
  s->counted = length, s->emptied = -1;
}

/* The value of least cost. With a dual, each layer adds the least excess energy of its edges for that label. */
static int64_t preferred_label(const Backtracking *s, int64_t v, const double *costs, const double *shares,
                               const double *after) {
  const Layers *g = s->g;
  const Diagrams *d = s->d;
  int64_t best = -1;
  double least = INFINITY;
  EACH_LABEL(k, v) {
    if (s->is_removed[g->value_starts[v] + k]) continue;
    double cost = costs[g->value_starts[v] + k];
    if (shares) EACH_LAYER(l, v) {
      double excess = INFINITY;
      EACH_NODE(node, l) {
        const int64_t edge = first_edge(g, d, l, node) + k;
        if (!s->is_cut[edge] && after[node] < INFINITY) excess = fmin(excess, after[d->targets[edge]] - after[node]);
      }
      cost += shares[g->label_starts[l] + k] + excess;
    }
    if (best < 0 || cost < least) best = k, least = cost;
  }
  return best;
}

static void start_search(Backtracking *s, Arena *arena, const double *energies) {
  const Layers *g = s->g;
  const Diagrams *d = s->d;
  const int64_t layers = g->starts[g->variable_count], edges = d->edge_starts[layers];
  const int64_t values = g->value_starts[g->variable_count];
  s->node_layers = ALLOC(arena, int32_t, d->sink), s->sources = ALLOC(arena, int32_t, edges);
  s->last_in = ALLOC(arena, int32_t, d->sink + 1), s->previous_in = ALLOC(arena, int32_t, edges);
  s->ins = ALLOC(arena, int32_t, d->sink + 1), s->outs = ALLOC(arena, int32_t, d->sink);
  s->supports = ALLOC(arena, int32_t, g->label_starts[layers]), s->sizes = ALLOC(arena, int32_t, g->variable_count);
  s->is_cut = ALLOC(arena, int8_t, edges), s->is_removed = ALLOC(arena, int8_t, values);
  s->trail = ALLOC(arena, int32_t, edges + values), s->removed_labels = ALLOC(arena, int32_t, values);
  for (int64_t l = 0; l < layers; l++) EACH_NODE(node, l) EACH_LABEL(k, g->variables[l]) {
    const int64_t edge = first_edge(g, d, l, node) + k;
    s->node_layers[node] = l, s->sources[edge] = node, count_edge(s, edge, 1);
    s->previous_in[edge] = s->last_in[d->targets[edge]], s->last_in[d->targets[edge]] = edge + 1;
  }
  for (int64_t v = 0; v < g->variable_count; v++) {
    s->sizes[v] = count_of(g, v);
    EACH_LABEL(k, v) if (energies[g->value_starts[v] + k] == INFINITY) remove_value(s, v, k);
  }
  for (int64_t first = first_terminal(g, d), node = first; node <= d->sink; node++)
    if (node == d->sink || energies[d->entries[node - first]] == INFINITY) cut_edges_into(s, node);
}

static int backtrack(Backtracking *s, Arena *arena, const double *costs, const double *shares, const double *after,
                     int32_t *labels) {
  const Layers *g = s->g;
  const int64_t count = g->variable_count;
  struct { int64_t variable, label, length; } *choices = arena_alloc(arena, count * sizeof *choices);
  int64_t *dead_ends = ALLOC(arena, int64_t, count), depth = 0, cursor = 0;
  for (int64_t before = s->effort; s->effort > 0;) {
    leave_if_stopped(arena, 8 * (before - s->effort)), before = s->effort;
    if (!make_consistent(s)) {
      if (!depth--) return NONE_EXISTS;
      dead_ends[s->emptied]++, dead_ends[choices[depth].variable]++, cursor = -1;
      undo(s, choices[depth].length);
      remove_value(s, choices[depth].variable, choices[depth].label);
      continue;
    }
    /* Until there is a dead end to learn from, it follows the order of the diagrams. */
    while (cursor >= 0 && cursor < count && s->sizes[cursor] == 1) cursor++;
    int64_t v = cursor < count ? cursor : -1;
    for (int64_t n = 0; cursor < 0 && n < count; n++)
      if (s->sizes[n] > 1 && (v < 0 || s->sizes[n] * (1 + dead_ends[v]) < s->sizes[v] * (1 + dead_ends[n]))) v = n;
    s->effort -= cursor < 0 ? count / 8 : 0;
    if (v < 0) {
      for (v = 0; v < count; v++) labels[v] = preferred_label(s, v, costs, NULL, NULL);
      return FOUND;
    }
    const int64_t label = preferred_label(s, v, costs, shares, after);
    choices[depth].variable = v, choices[depth].label = label, choices[depth++].length = s->length;
    EACH_LABEL(k, v) if (k != label) remove_value(s, v, k);
  }
  return GAVE_UP;
}

int ebm_search_counts(const Layers *g, const Diagrams *d, const double *energies, const double *costs,
                      const double *shares, const double *after, int64_t effort, int32_t *labels, int32_t *result) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  Backtracking *s = ALLOC(&arena, Backtracking, 1);
  s->g = g, s->d = d, s->emptied = -1, s->effort = effort;
  start_search(s, &arena, energies);
  *result = backtrack(s, &arena, costs, shares, after, labels);
  return free_arena(&arena, EBM_OK);
}

#endif
