/* Paths, found by going back from the end through the values of a forward pass. */
#ifndef EBM_LATTICE_WALKS_H
#define EBM_LATTICE_WALKS_H

#include "containers.h"
#include "sample.h"
#include "../../../backends/random.h"

/* The best path for beta = inf, and else a random one. Appends each arc and its step, and returns the energy. */
static double walk(const Sample *s, uint64_t seed, List *moves, Arena *arena, Buffer *buffer) {
  int64_t first = moves->count;
  double energy = 0;
  for (int64_t state = s->states - 1, step = s->steps - 1, taken = 0; state; taken++) {
    Ways ways = ways_into(s, state, step, arena, buffer);
    int64_t chosen = ways.best;
    double left = ways.total * uniform(seed, (uint64_t)taken);
    for (int64_t n = 0; s->beta < INF && n < ways.count && left >= 0; n++)
      if ((left -= ways.odds[n]) < 0) chosen = n;
    int64_t arc = ways.first + chosen, *move = extend(moves, 2, arena);
    move[0] = step, move[1] = arc;
    energy += arc_energy(s, arc, step) + state_energy(s, state, step);
    state = s->all->sources[arc], step -= s->all->backs[arc];
  }
  for (int64_t *low = moves->items + first, *high = moves->items + moves->count - 1, kept; low < high; low++, high--)
    kept = *low, *low = *high, *high = kept;
  return energy;
}

/* The end of a path: from a cell by `arc`, and on as in the tail `next`. `sequence` numbers its marks. */
typedef struct {
  double energy;
  int64_t state, step, arc, next, sequence, group;
} Tail;

typedef struct {
  double regret; /* how far the best path with this tail is above the best of all */
  int64_t tail;
} Rank;

typedef struct {
  Buffer tails, heap, visits, ways;
  Map sequences, seen;
  int64_t tail_count, heap_count;
} Search;

/* Among equals the newest goes first, so that ties are followed to the start one at a time. */
INLINE int precedes(Rank a, Rank b) { return a.regret < b.regret || (a.regret == b.regret && a.tail > b.tail); }

static void push(Search *search, Tail tail, double regret, Arena *arena) {
  AT_LEAST(arena, &search->tails, Tail, search->tail_count + 1)[search->tail_count] = tail;
  Rank *heap = AT_LEAST(arena, &search->heap, Rank, search->heap_count + 1), rank = {regret, search->tail_count++};
  int64_t at = search->heap_count++;
  for (; at && precedes(rank, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = rank;
}

static Rank pop(Search *search) {
  Rank *heap = search->heap.memory, first = heap[0], last = heap[--search->heap_count];
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < search->heap_count; at = child) {
    child += child + 1 < search->heap_count && precedes(heap[child + 1], heap[child]);
    if (!precedes(heap[child], last)) break;
    heap[at] = heap[child];
  }
  heap[at] = last;
  return first;
}

/* A* with the forward values as exact estimates. A cell is left once for each of its `count` best sequences. */
static void best_paths(const Sample *s, int64_t count, const int32_t *marks, const int32_t *groups,
                       int marks_have_steps, double *energies, int64_t *lengths, List *moves, Search *search,
                       Arena *arena) {
  size_t cells = (size_t)(s->steps * s->states);
  int32_t *visits = memset(AT_LEAST(arena, &search->visits, int32_t, cells), 0, cells * sizeof(int32_t));
  search->tail_count = search->heap_count = 0;
  empty_map(&search->sequences), empty_map(&search->seen);
  push(search, (Tail){0, s->states - 1, s->steps - 1, -1, -1, 0, 0}, 0, arena);
  for (int64_t found = 0; found < count && search->heap_count;) {
    Rank rank = pop(search);
    const Tail *tails = search->tails.memory, tail = tails[rank.tail];
    int64_t cell = tail.step * s->states + tail.state, answer = tail.sequence + (tail.group << 32);
    if (visits[cell] >= count || value_or(&search->seen, cell, answer, rank.tail, arena) != rank.tail) continue;
    visits[cell]++;
    if (!tail.state) {
      for (const Tail *part = &tail; part->arc >= 0; part = tails + part->next, lengths[found]++) {
        int64_t *move = extend(moves, 2, arena);
        move[0] = part->arc, move[1] = tails[part->next].step;
      }
      energies[found++] = tail.energy;
      continue;
    }
    Ways ways = ways_into(s, tail.state, tail.step, arena, &search->ways);
    for (int64_t n = ways.count - 1, arc = ways.first + n; n >= 0; n--, arc--) {
      if (ways.odds[n] == INFINITY) continue;
      Tail longer = {tail.energy + arc_energy(s, arc, tail.step) + state_energy(s, tail.state, tail.step),
                     s->all->sources[arc], tail.step - s->all->backs[arc], arc, rank.tail, tail.sequence,
                     groups[arc] < 0 ? tail.group : groups[arc] + 1};
      int64_t mark = marks[arc] + (marks_have_steps ? tail.step << 32 : 0);
      if (marks[arc] >= 0)
        longer.sequence = value_or(&search->sequences, tail.sequence, mark, search->sequences.count + 1, arena);
      push(search, longer, rank.regret + (ways.odds[n] - ways.least), arena);
    }
  }
}

#endif
