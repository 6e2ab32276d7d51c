/* Composition, and ordering a graph. Neither looks at energies. */
#include "containers.h"

enum { FINAL = -3, OTHER, EMPTY };

/* For each state, its arcs in `arcs`, in their own order. */
typedef struct {
  int64_t *starts, *arcs;
} Grouped;

static Grouped grouped(int64_t states, int64_t count, const int64_t *keys, Arena *arena) {
  Grouped by = {TAKE(arena, int64_t, states + 2), TAKE(arena, int64_t, count)};
  for (int64_t arc = 0; arc < count; arc++) by.starts[keys[arc] + 2]++;
  for (int64_t state = 0; state < states; state++) by.starts[state + 2] += by.starts[state + 1];
  for (int64_t arc = 0; arc < count; arc++) by.arcs[by.starts[keys[arc] + 1]++] = arc;
  return by;
}

typedef struct {
  int64_t automata, pairs;
  const int64_t *state_starts, *arc_starts;
  const int32_t *running, *sources, *backs, *labels;
  const int64_t *right_firsts, *right_starts;
  const int32_t *inputs;
  const int64_t *right_targets, *lefts, *rights;
  int64_t *product_starts;
  List *states; /* the left state, the right one, and whether the left was entered */
  List *arcs;   /* the source, the target, the left arc and the right one */
} Composition;

/* The arrays of `Product` in interface.py. */
typedef struct {
  int64_t *entered;
  uint8_t *is_closing;
  int64_t *sources, *targets, *backs, *left_arcs, *right_arcs;
} Product;

typedef struct {
  int64_t first, stop;
} Range;

/* The first place in a sorted range whose label is at least this. */
INLINE int64_t first_from(const int32_t *labels, Range range, int32_t label) {
  while (range.first < range.stop) {
    int64_t middle = (range.first + range.stop) / 2;
    if (labels[middle] < label) range.first = middle + 1;
    else range.stop = middle;
  }
  return range.first;
}

/* Takes the places with this label off the front of the range. */
INLINE Range taken(const int32_t *labels, Range *range, int32_t label) {
  int64_t first = range->first;
  while (range->first < range->stop && labels[range->first] == label) range->first++;
  return (Range){first, range->first};
}

INLINE int64_t state_for(const Composition *c, Map *numbers, int64_t left, int64_t right, int is_entered,
                         Arena *arena) {
  int64_t next = c->states->count / 3, number = value_or(numbers, 2 * left + is_entered, right, next, arena);
  if (number == next) {
    int64_t *state = extend(c->states, 3, arena);
    state[0] = left, state[1] = right, state[2] = is_entered;
  }
  return number;
}

INLINE void add_arc(const Composition *c, int64_t source, int64_t target, int64_t left, int64_t right, Arena *arena) {
  int64_t *arc = extend(c->arcs, 4, arena);
  arc[0] = source, arc[1] = target, arc[2] = left, arc[3] = right;
}

static void compose(const Composition *c, Arena *arena) {
  int64_t states = c->state_starts[c->automata], count = c->arc_starts[states];
  int64_t *sources = TAKE(arena, int64_t, count), *targets = TAKE(arena, int64_t, count);
  for (int64_t own = 0; own < c->automata; own++)
    for (int64_t state = c->state_starts[own]; state < c->state_starts[own + 1]; state++)
      for (int64_t arc = c->arc_starts[state]; arc < c->arc_starts[state + 1]; arc++)
        sources[arc] = c->state_starts[own] + c->sources[arc], targets[arc] = state;
  /* Each state's arcs, by label. */
  int64_t *keys = TAKE(arena, int64_t, count), most = 0;
  for (int64_t arc = 0; arc < count; arc++) most = (keys[arc] = c->labels[arc] - EMPTY) > most ? keys[arc] : most;
  const int64_t *by_label = grouped(most + 1, count, keys, arena).arcs;
  for (int64_t n = 0; n < count; n++) keys[n] = sources[by_label[n]];
  Grouped leaving = grouped(states, count, keys, arena);
  int32_t *labels = TAKE(arena, int32_t, count);
  for (int64_t n = 0; n < count; n++) labels[n] = c->labels[leaving.arcs[n] = by_label[leaving.arcs[n]]];
  Map numbers = {0};
  for (int64_t pair = 0; pair < c->pairs; pair++) {
    const int64_t *bounds = c->state_starts + c->lefts[pair], left_end = bounds[1] - 1;
    empty_map(&numbers);
    int64_t start = state_for(c, &numbers, bounds[0], c->right_firsts[c->rights[pair]], 1, arena);
    int64_t end = state_for(c, &numbers, left_end, -1, 0, arena);
    for (int64_t state = start; state < c->states->count / 3; state += 1 + (state == start)) {
      leave_if_stopped(arena, 1024);
      const int64_t *parts = c->states->items + 3 * state, left = parts[0], right = parts[1], is_entered = parts[2];
      Range lefts = {leaving.starts[left], leaving.starts[left + 1]}, silent = taken(labels, &lefts, EMPTY);
      Range rights = {c->right_starts[right], c->right_starts[right + 1]}, final = taken(c->inputs, &rights, FINAL);
      Range others = taken(c->inputs, &rights, OTHER), empty = taken(c->inputs, &rights, EMPTY);
      for (const int64_t *arc = leaving.arcs + silent.first; is_entered && arc < leaving.arcs + silent.stop; arc++)
        add_arc(c, state, state_for(c, &numbers, targets[*arc], right, 1, arena), *arc, -1, arena);
      while (lefts.first < lefts.stop) { /* each side leaps to the other's next label */
        int32_t label = labels[lefts.first];
        rights.first = first_from(c->inputs, rights, label);
        Range same = taken(labels, &lefts, label), match = taken(c->inputs, &rights, label);
        if (match.first == match.stop) match = others;
        for (const int64_t *arc = leaving.arcs + same.first; arc < leaving.arcs + same.stop; arc++)
          for (int64_t own = match.first; own < match.stop; own++)
            add_arc(c, state, state_for(c, &numbers, targets[*arc], c->right_targets[own], 1, arena), *arc, own, arena);
        if (others.first < others.stop) continue;
        lefts.first = rights.first < rights.stop ? first_from(labels, lefts, c->inputs[rights.first]) : lefts.stop;
      }
      for (int64_t own = empty.first; own < empty.stop; own++)
        add_arc(c, state, state_for(c, &numbers, left, c->right_targets[own], 0, arena), -1, own, arena);
      for (int64_t own = final.first; left == left_end && own < final.stop; own++)
        add_arc(c, state, end, -1, own, arena);
    }
    c->product_starts[pair + 1] = c->states->count / 3;
  }
}

int ebm_lattice_compose(const Composition *composition) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return release(&arena, EBM_NO_MEMORY);
  compose(composition, &arena);
  return release(&arena, EBM_OK);
}

/* Once the caller knows how much room the product needs. */
int ebm_lattice_copy_product(const Composition *c, const Product *to) {
  for (int64_t pair = 0; pair < c->pairs; pair++)
    for (int64_t state = c->product_starts[pair]; state < c->product_starts[pair + 1]; state++) {
      const int64_t *parts = c->states->items + 3 * state, left = c->lefts[pair];
      to->entered[state] = parts[2] ? parts[0] : -1;
      to->is_closing[state] = parts[0] >= c->state_starts[left] + c->running[left];
    }
  for (int64_t arc = 0; arc < c->arcs->count / 4; arc++) {
    const int64_t *parts = c->arcs->items + 4 * arc;
    to->sources[arc] = parts[0], to->targets[arc] = parts[1], to->backs[arc] = parts[2] < 0 ? 0 : c->backs[parts[2]];
    to->left_arcs[arc] = parts[2], to->right_arcs[arc] = parts[3];
  }
  return EBM_OK;
}

typedef struct {
  int64_t graphs, arc_count;
  const int64_t *state_starts;
  const uint8_t *is_closing;
  const int64_t *sources, *targets, *backs;
  struct { /* as `Ordering` in interface.py */
    int64_t *state_starts;
    int32_t *running, *levels;
    int64_t *arc_starts;
    int32_t *sources, *backs;
    int64_t *states, *arcs;
  } kept;
} Ordering;

enum { FROM_START = 1, TO_END = 2, ON_A_PATH = 3 };

static void reach(int64_t from, Grouped by, const int64_t *far_ends, uint8_t *marks, uint8_t mark, int64_t *queue) {
  marks[queue[0] = from] |= mark;
  for (int64_t done = 0, count = 1; done < count; done++)
    for (int64_t n = by.starts[queue[done]]; n < by.starts[queue[done] + 1]; n++)
      if (!(marks[far_ends[by.arcs[n]]] & mark)) marks[queue[count++] = far_ends[by.arcs[n]]] |= mark;
}

/* Sets the levels of one graph's states, which start as -1. Returns the highest. */
static int32_t find_levels(const Ordering *o, int64_t first, int64_t stop, Grouped leaving, const uint8_t *marks,
                           int64_t *waiting, int32_t *levels, int64_t *queue) {
  int32_t highest = levels[first] = 0;
  for (int closing = 0; closing < 2; closing++) {
    int64_t count = 0;
    for (int64_t state = first + 1; state < stop; state++)
      if (o->is_closing[state] == closing && !waiting[state] && (marks[state] == ON_A_PATH || state == first + 1))
        levels[queue[count++] = state] = highest + 1;
    for (int64_t done = 0; done < count; done++) {
      highest = levels[queue[done]];
      for (int64_t n = leaving.starts[queue[done]]; n < leaving.starts[queue[done] + 1]; n++) {
        int64_t arc = leaving.arcs[n], target = o->targets[arc];
        if (!o->backs[arc] && marks[target] == ON_A_PATH && !--waiting[target] && o->is_closing[target] == closing)
          levels[queue[count++] = target] = highest + 1;
      }
    }
  }
  return highest;
}

typedef struct {
  int64_t back, arc;
} Entering;

static int by_back(const void *a, const void *b) {
  const Entering *first = a, *second = b;
  int64_t gap = first->back != second->back ? first->back - second->back : first->arc - second->arc;
  return (gap > 0) - (gap < 0);
}

static void sort_by_back(const Ordering *o, int64_t *arcs, int64_t count, Buffer *buffer, Arena *arena) {
  int is_sorted = 1;
  for (int64_t n = 1; n < count; n++) is_sorted &= o->backs[arcs[n - 1]] <= o->backs[arcs[n]];
  if (is_sorted) return;
  Entering *items = AT_LEAST(arena, buffer, Entering, count);
  for (int64_t n = 0; n < count; n++) items[n] = (Entering){o->backs[arcs[n]], arcs[n]};
  qsort(items, (size_t)count, sizeof *items, by_back);
  for (int64_t n = 0; n < count; n++) arcs[n] = items[n].arc;
}

static void order(const Ordering *o, Arena *arena) {
  int64_t states = o->state_starts[o->graphs], *queue = TAKE(arena, int64_t, states + 3),
          *waiting = TAKE(arena, int64_t, states);
  Grouped leaving = grouped(states, o->arc_count, o->sources, arena),
          entering = grouped(states, o->arc_count, o->targets, arena);
  uint8_t *marks = TAKE(arena, uint8_t, states);
  int32_t *numbers = TAKE(arena, int32_t, states); /* within the ordered graph */
  int32_t *levels = memset(TAKE(arena, int32_t, states), -1, (size_t)states * sizeof(int32_t));
  for (int64_t graph = 0; graph < o->graphs; graph++) {
    reach(o->state_starts[graph], leaving, o->targets, marks, FROM_START, queue);
    reach(o->state_starts[graph] + 1, entering, o->sources, marks, TO_END, queue);
  }
  for (int64_t graph = 0; graph < o->graphs; graph++) /* the start has a level to itself, so nothing waits for it */
    for (int64_t n = leaving.starts[o->state_starts[graph] + 1]; n < leaving.starts[o->state_starts[graph + 1]]; n++) {
      int64_t arc = leaving.arcs[n];
      waiting[o->targets[arc]] += !o->backs[arc] && (marks[o->sources[arc]] & marks[o->targets[arc]]) == ON_A_PATH;
    }
  for (int64_t graph = 0; graph < o->graphs; graph++) {
    int64_t first = o->state_starts[graph], stop = o->state_starts[graph + 1], done = o->kept.state_starts[graph];
    int32_t highest = find_levels(o, first, stop, leaving, marks, waiting, levels, queue);
    int64_t *places = memset(queue, 0, (size_t)(highest + 3) * sizeof(int64_t)); /* a counting sort by level */
    for (int64_t state = first; state < stop; state++)
      places[levels[state] + 2] += marks[state] == ON_A_PATH || state < first + 2;
    for (int32_t level = 0; level < highest + 2; level++) places[level + 1] += places[level];
    o->kept.state_starts[graph + 1] = done + places[highest + 2];
    for (int64_t state = first; state < stop; state++)
      if (marks[state] == ON_A_PATH || state < first + 2) {
        o->kept.states[done + (numbers[state] = (int32_t)places[levels[state] + 1]++)] = state;
        o->kept.running[graph] += !o->is_closing[state];
      }
  }
  Buffer sorting = {0};
  for (int64_t place = 0, count = 0; place < o->kept.state_starts[o->graphs]; place++) {
    int64_t state = o->kept.states[place], first = count, *arcs = o->kept.arcs;
    leave_if_stopped(arena, 16 * (entering.starts[state + 1] - entering.starts[state]));
    for (int64_t n = entering.starts[state]; n < entering.starts[state + 1]; n++)
      if ((marks[o->sources[entering.arcs[n]]] & marks[state]) == ON_A_PATH) arcs[count++] = entering.arcs[n];
    sort_by_back(o, arcs + first, count - first, &sorting, arena);
    for (int64_t n = first; n < count; n++)
      o->kept.sources[n] = numbers[o->sources[arcs[n]]], o->kept.backs[n] = (int32_t)o->backs[arcs[n]];
    o->kept.levels[place] = levels[state], o->kept.arc_starts[place + 1] = count;
  }
}

int ebm_lattice_order(const Ordering *ordering) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return release(&arena, EBM_NO_MEMORY);
  order(ordering, &arena);
  return release(&arena, EBM_OK);
}
