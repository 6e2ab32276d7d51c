/* Paths of a lattice, traced back from the end through the values of a forward pass: the best path, random ones, and
 * the n best by a backward A* search (Soong and Huang 1991). Paths are appended to `moves` as (arc, step) pairs.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. Two paths are the same answer if
 * their arcs have the same sequence of `marks`, such as labels, and the same one of the `groups`, such as the values of
 * output variables. Both are negative on an arc that has none. With `marks_have_steps`, equal marks at different steps
 * differ. */
#ifndef EBM_LATTICE_TRACEBACK_H
#define EBM_LATTICE_TRACEBACK_H

#include "containers.h"
#include "sample.h"
#include "../../../backends/random.h"

/* The best path for beta = inf, and else a random one. Appends each arc and its step, and returns the energy. */
static double trace_path(const Sample *s, uint64_t seed, List *moves, Arena *arena, Buffer *buffer) {
  int64_t first = moves->count;
  double energy = 0;
  for (int64_t state = s->states - 1, step = s->steps - 1, taken = 0; state; taken++) {
    Incoming incoming = incoming_arcs(s, state, step, arena, buffer);
    int64_t chosen = incoming.best;
    double left = incoming.sum * uniform(seed, (uint64_t)taken);
    for (int64_t n = 0; s->beta < INF && n < incoming.count && left >= 0; n++)
      if ((left -= incoming.potentials[n]) < 0) chosen = n;
    int64_t arc = incoming.first + chosen, *move = extend(moves, 2, arena);
    move[0] = step, move[1] = arc;
    energy += arc_energy(s, arc, step) + state_energy(s, state, step);
    state = s->all->sources[arc], step -= s->all->backs[arc];
  }
  for (int64_t *low = moves->items + first, *high = moves->items + moves->count - 1, swapped; low < high; low++, high--)
    swapped = *low, *low = *high, *high = swapped;
  return energy;
}

/* The end of a path: from the cell (state, step) by `arc`, and on as in the suffix `next`. `sequence` is a number for
 * the sequence of its marks, and `group` is its group plus 1, or 0 for none. */
typedef struct {
  double energy;
  int64_t state, step, arc, next, sequence, group;
} Suffix;

typedef struct {
  double excess; /* how far the best path with this suffix is above the best of all */
  int64_t suffix;
} HeapEntry;

typedef struct {
  Buffer suffixes, heap, visits, incoming; /* `visits` counts the expansions of each cell */
  Map sequences, seen; /* (sequence, mark) to the longer sequence; (cell, answer) to its best suffix */
  int64_t suffix_count, heap_count;
} Search;

/* Among equals the newest goes first, so that ties are followed to the start one at a time. */
INLINE int precedes(HeapEntry a, HeapEntry b) {
  return a.excess < b.excess || (a.excess == b.excess && a.suffix > b.suffix);
}

static void push(Search *search, Suffix suffix, double excess, Arena *arena) {
  RESERVE(arena, &search->suffixes, Suffix, search->suffix_count + 1)[search->suffix_count] = suffix;
  HeapEntry *heap = RESERVE(arena, &search->heap, HeapEntry, search->heap_count + 1),
      entry = {excess, search->suffix_count++};
  int64_t at = search->heap_count++;
  for (; at && precedes(entry, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = entry;
}

static HeapEntry pop(Search *search) {
  HeapEntry *heap = search->heap.memory, first = heap[0], last = heap[--search->heap_count];
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < search->heap_count; at = child) {
    child += child + 1 < search->heap_count && precedes(heap[child + 1], heap[child]);
    if (!precedes(heap[child], last)) break;
    heap[at] = heap[child];
  }
  heap[at] = last;
  return first;
}

/* Finds the `count` best paths with distinct answers, by A* with the forward values as an exact heuristic. A cell is
 * expanded once for each of its `count` best sequences. */
static void best_paths(const Sample *s, int64_t count, const int32_t *marks, const int32_t *groups,
                       int marks_have_steps, double *energies, int64_t *lengths, List *moves, Search *search,
                       Arena *arena) {
  size_t cells = (size_t)(s->steps * s->states);
  int32_t *visits = memset(RESERVE(arena, &search->visits, int32_t, cells), 0, cells * sizeof(int32_t));
  search->suffix_count = search->heap_count = 0;
  clear_map(&search->sequences), clear_map(&search->seen);
  push(search, (Suffix){0, s->states - 1, s->steps - 1, -1, -1, 0, 0}, 0, arena);
  for (int64_t found = 0; found < count && search->heap_count;) {
    HeapEntry entry = pop(search);
    const Suffix *suffixes = search->suffixes.memory, suffix = suffixes[entry.suffix];
    int64_t cell = suffix.step * s->states + suffix.state, answer = suffix.sequence + (suffix.group << 32);
    if (visits[cell] >= count || get_or_insert(&search->seen, cell, answer, entry.suffix, arena) != entry.suffix)
      continue;
    visits[cell]++;
    if (!suffix.state) {
      for (const Suffix *part = &suffix; part->arc >= 0; part = suffixes + part->next, lengths[found]++) {
        int64_t *move = extend(moves, 2, arena);
        move[0] = part->arc, move[1] = suffixes[part->next].step;
      }
      energies[found++] = suffix.energy;
      continue;
    }
    Incoming incoming = incoming_arcs(s, suffix.state, suffix.step, arena, &search->incoming);
    for (int64_t n = incoming.count - 1, arc = incoming.first + n; n >= 0; n--, arc--) {
      if (incoming.potentials[n] == INFINITY) continue;
      Suffix longer = {suffix.energy + arc_energy(s, arc, suffix.step) + state_energy(s, suffix.state, suffix.step),
                       s->all->sources[arc], suffix.step - s->all->backs[arc], arc, entry.suffix, suffix.sequence,
                       groups[arc] < 0 ? suffix.group : groups[arc] + 1};
      int64_t mark = marks[arc] + (marks_have_steps ? suffix.step << 32 : 0);
      if (marks[arc] >= 0)
        longer.sequence = get_or_insert(&search->sequences, suffix.sequence, mark, search->sequences.count + 1, arena);
      push(search, longer, entry.excess + (incoming.potentials[n] - incoming.minimum), arena);
    }
  }
}

#endif
