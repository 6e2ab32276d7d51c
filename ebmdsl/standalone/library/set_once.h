/* Checking that no derivation of a chart sets an element twice, or leaves alone one that has no default. It runs only
 * where the compiler could not prove that. Each state gets two bit sets over the elements of all variables: those that
 * some derivation of it sets, and those that all do. */
#ifndef EBM_STANDALONE_SET_ONCE_H
#define EBM_STANDALONE_SET_ONCE_H

#include "hypergraph.h"

enum { SETS_ONCE = -1, HAS_NO_DERIVATION = -2 }; /* in place of an element that is set twice */

typedef struct {
  i64 words, firsts[VARIABLE_COUNT + 1]; /* the length of a set, and each variable's first bit */
  u64 *sets;                             /* [states + 1, 2, words]; the last row is for the arc at hand */
  i64 *twice;                            /* [states] */
} Settings;

/* Fills `sets` with those of an arc. Returns what `twice` would hold for it. */
static i64 settings_of(const Call *call, const Settings *all, const Arc *arc, u64 *sets) {
  const i64 words = all->words;
  i64 twice = SETS_ONCE;
  memset(sets, 0, 2 * (size_t)words * sizeof *sets);
  for (const Mark *mark = arc->marks; mark < arc->marks + MOST_MARKS; mark++) {
    if (!is_present(call, *mark)) continue;
    const i64 bit = all->firsts[mark->variable] + mark->element;
    if (sets[bit / 64] >> bit % 64 & 1) twice = bit;
    sets[words + bit / 64] = sets[bit / 64] |= (u64)1 << bit % 64;
  }
  for (const i64 *source = arc->sources; source < arc->sources + MOST_SOURCES && *source != NO_STATE; source++) {
    const u64 *below = all->sets + 2 * words * *source;
    if (all->twice[*source] == HAS_NO_DERIVATION) return HAS_NO_DERIVATION;
    twice = int_maximum(twice, all->twice[*source]);
    for (i64 n = 0; n < words; n++) {
      if (sets[n] & below[n]) twice = 64 * n + __builtin_ctzll(sets[n] & below[n]);
      sets[n] |= below[n], sets[words + n] |= below[words + n];
    }
  }
  return twice;
}

static void require_set_once(Graph *graph) {
  Call *call = graph->call;
  Settings all = {0, {0}, NULL, NEW(i64, graph->states)};
  for (int n = 0; n < VARIABLE_COUNT; n++) all.firsts[n + 1] = all.firsts[n] + call->variables[n].count;
  const i64 words = all.words = all.firsts[VARIABLE_COUNT] / 64 + 1, root = graph->states - 1;
  all.sets = NEW_ZEROS(u64, 2.0 * (double)words * (double)(graph->states + 1));
  for (i64 state = 0; state <= root && !call->status; state++) {
    u64 *own = all.sets + 2 * words * state, *of_arc = all.sets + 2 * words * graph->states;
    all.twice[state] = HAS_NO_DERIVATION, memset(own + words, 0xFF, (size_t)words * sizeof *own);
    list_arcs(graph, state, 0);
    for (i64 arc = 0, twice; arc < graph->arcs.count; arc++) {
      if ((twice = settings_of(call, &all, graph->arcs.at + arc, of_arc)) == HAS_NO_DERIVATION) continue;
      all.twice[state] = int_maximum(all.twice[state], twice);
      for (i64 n = 0; n < words; n++) own[n] |= of_arc[n], own[words + n] &= of_arc[words + n];
    }
  }
  for (int n = 0; n < VARIABLE_COUNT && !call->status; n++)
    for (i64 bit = all.firsts[n]; bit < all.firsts[n + 1]; bit++) {
      const int is_always_set = all.sets[(2 * root + 1) * words + bit / 64] >> bit % 64 & 1;
      if (bit == all.twice[root] || (!is_always_set && call->variables[n].fallback < 0))
        refuse_setting(call, n, bit - all.firsts[n], bit == all.twice[root]);
    }
}

#endif
