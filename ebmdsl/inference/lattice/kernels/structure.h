/* Two operations on the structure of automata, which do not look at energies.
 *
 * Composition builds the reachable product of an automaton (left) with a transducer (right). Its epsilon filter puts
 * the left's empty arcs before the right's, so each pair of paths is one path. Ordering trims a graph to the states on
 * a path from start to end, and sorts them topologically into levels. In both, a graph's first state is its start and
 * its second its end. interface.py describes the arrays.
 *
 * An automaton is repeated for some steps, and an arc's `back` is how many steps earlier its source lies. Its first
 * `running` states exist at every step, and the other, closing states only at the last. */
#include "containers.h"

/* In place of a label: the end of the labels; any that no other arc of the state takes; none (epsilon). */
enum { FINAL = -3, OTHER, EMPTY };

/* Arcs grouped by state, in CSR form. The grouping is stable. */
typedef struct {
  int64_t *starts, *arcs;
} Grouped;

static Grouped group_by_key(int64_t states, int64_t count, const int64_t *keys, Arena *arena) {
  Grouped by = {ALLOC(arena, int64_t, states + 2), ALLOC(arena, int64_t, count)};
  for (int64_t arc = 0; arc < count; arc++) by.starts[keys[arc] + 2]++;
  for (int64_t state = 0; state < states; state++) by.starts[state + 2] += by.starts[state + 1];
  for (int64_t arc = 0; arc < count; arc++) by.arcs[by.starts[keys[arc] + 1]++] = arc;
  return by;
}

/* The arguments and results of a composition. Pair n is the automaton lefts[n] with the transducer rights[n]. The
 * automata list their arcs by target, and the transducers by source and then input, both in CSR form. */
typedef struct {
  int64_t automata, pairs;
  const int64_t *state_starts, *arc_starts;
  const int32_t *running, *sources, *backs, *labels;
  const int64_t *right_firsts, *right_starts; /* each transducer's start, and each of their states' first arc */
  const int32_t *inputs;
  const int64_t *right_targets, *lefts, *rights;
  int64_t *product_starts; /* [pairs + 1]: each product's first state */
  List *states; /* triples: the left state, the right one, and whether the left has just been entered */
  List *arcs;   /* quadruples: the source, the target, the left arc and the right one */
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

/* The first index in a sorted range whose label is at least this. */
INLINE int64_t lower_bound(const int32_t *labels, Range range, int32_t label) {
  while (range.first < range.stop) {
    int64_t middle = (range.first + range.stop) / 2;
    if (labels[middle] < label) range.first = middle + 1;
    else range.stop = middle;
  }
  return range.first;
}

/* Removes the entries with this label from the front of the range, and returns them. */
INLINE Range take_label(const int32_t *labels, Range *range, int32_t label) {
  int64_t first = range->first;
  while (range->first < range->stop && labels[range->first] == label) range->first++;
  return (Range){first, range->first};
}

/* The number of a state of the product, which is added if it is new. */
INLINE int64_t state_for(const Composition *c, Map *numbers, int64_t left, int64_t right, int is_entered,
                         Arena *arena) {
  int64_t next = c->states->count / 3, number = get_or_insert(numbers, 2 * left + is_entered, right, next, arena);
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
  int64_t *sources = ALLOC(arena, int64_t, count), *targets = ALLOC(arena, int64_t, count);
  for (int64_t automaton = 0; automaton < c->automata; automaton++)
    for (int64_t state = c->state_starts[automaton]; state < c->state_starts[automaton + 1]; state++)
      for (int64_t arc = c->arc_starts[state]; arc < c->arc_starts[state + 1]; arc++)
        sources[arc] = c->state_starts[automaton] + c->sources[arc], targets[arc] = state;
  /* Each state's arcs, by label. */
  int64_t *keys = ALLOC(arena, int64_t, count), maximum = 0;
  for (int64_t arc = 0; arc < count; arc++)
    maximum = (keys[arc] = c->labels[arc] - EMPTY) > maximum ? keys[arc] : maximum;
  const int64_t *by_label = group_by_key(maximum + 1, count, keys, arena).arcs;
  for (int64_t n = 0; n < count; n++) keys[n] = sources[by_label[n]];
  Grouped leaving = group_by_key(states, count, keys, arena);
  int32_t *labels = ALLOC(arena, int32_t, count);
  for (int64_t n = 0; n < count; n++) labels[n] = c->labels[leaving.arcs[n] = by_label[leaving.arcs[n]]];
  Map numbers = {0};
  for (int64_t pair = 0; pair < c->pairs; pair++) {
    const int64_t *bounds = c->state_starts + c->lefts[pair], left_end = bounds[1] - 1;
    clear_map(&numbers);
    int64_t start = state_for(c, &numbers, bounds[0], c->right_firsts[c->rights[pair]], 1, arena);
    int64_t end = state_for(c, &numbers, left_end, -1, 0, arena);
    for (int64_t state = start; state < c->states->count / 3; state += 1 + (state == start)) {
      leave_if_stopped(arena, 1024);
      const int64_t *parts = c->states->items + 3 * state, left = parts[0], right = parts[1], is_entered = parts[2];
      Range lefts = {leaving.starts[left], leaving.starts[left + 1]}, silent = take_label(labels, &lefts, EMPTY);
      Range rights = {c->right_starts[right], c->right_starts[right + 1]},
          final = take_label(c->inputs, &rights, FINAL);
      Range others = take_label(c->inputs, &rights, OTHER), empty = take_label(c->inputs, &rights, EMPTY);
      for (const int64_t *arc = leaving.arcs + silent.first; is_entered && arc < leaving.arcs + silent.stop; arc++)
        add_arc(c, state, state_for(c, &numbers, targets[*arc], right, 1, arena), *arc, -1, arena);
      while (lefts.first < lefts.stop) { /* a merge join: each side skips to the other's next label */
        int32_t label = labels[lefts.first];
        rights.first = lower_bound(c->inputs, rights, label);
        Range same = take_label(labels, &lefts, label), match = take_label(c->inputs, &rights, label);
        if (match.first == match.stop) match = others;
        for (const int64_t *arc = leaving.arcs + same.first; arc < leaving.arcs + same.stop; arc++)
          for (int64_t right_arc = match.first; right_arc < match.stop; right_arc++)
            add_arc(c, state, state_for(c, &numbers, targets[*arc], c->right_targets[right_arc], 1, arena), *arc,
                    right_arc, arena);
        if (others.first < others.stop) continue;
        lefts.first = rights.first < rights.stop ? lower_bound(labels, lefts, c->inputs[rights.first]) : lefts.stop;
      }
      for (int64_t right_arc = empty.first; right_arc < empty.stop; right_arc++)
        add_arc(c, state, state_for(c, &numbers, left, c->right_targets[right_arc], 0, arena), -1, right_arc, arena);
      for (int64_t right_arc = final.first; left == left_end && right_arc < final.stop; right_arc++)
        add_arc(c, state, end, -1, right_arc, arena);
    }
    c->product_starts[pair + 1] = c->states->count / 3;
  }
}

int ebm_lattice_compose(const Composition *composition) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  compose(composition, &arena);
  return free_arena(&arena, EBM_OK);
}

/* Copies the result out, once the caller has allocated arrays of its size. */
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

/* Some graphs as lists of arcs, and in `kept` the same graphs trimmed and sorted. */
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

/* The bits of a state's entry in `marks`: the start reaches it, it reaches the end, or both. */
enum { FROM_START = 1, TO_END = 2, ON_A_PATH = 3 };

/* Marks all that can be reached from a state, breadth first. */
static void reach(int64_t from, Grouped by, const int64_t *far_ends, uint8_t *marks, uint8_t mark, int64_t *queue) {
  marks[queue[0] = from] |= mark;
  for (int64_t done = 0, count = 1; done < count; done++)
    for (int64_t n = by.starts[queue[done]]; n < by.starts[queue[done] + 1]; n++)
      if (!(marks[far_ends[by.arcs[n]]] & mark)) marks[queue[count++] = far_ends[by.arcs[n]]] |= mark;
}

/* Sets the levels of one graph's states, which start as -1, by Kahn's algorithm on the arcs within a step. Closing
 * states come after all others. Returns the highest level. */
static int32_t find_levels(const Ordering *o, int64_t first, int64_t stop, Grouped leaving, const uint8_t *marks,
                           int64_t *in_degrees, int32_t *levels, int64_t *queue) {
  int32_t highest = levels[first] = 0;
  for (int closing = 0; closing < 2; closing++) {
    int64_t count = 0;
    for (int64_t state = first + 1; state < stop; state++)
      if (o->is_closing[state] == closing && !in_degrees[state] && (marks[state] == ON_A_PATH || state == first + 1))
        levels[queue[count++] = state] = highest + 1;
    for (int64_t done = 0; done < count; done++) {
      highest = levels[queue[done]];
      for (int64_t n = leaving.starts[queue[done]]; n < leaving.starts[queue[done] + 1]; n++) {
        int64_t arc = leaving.arcs[n], target = o->targets[arc];
        if (!o->backs[arc] && marks[target] == ON_A_PATH && !--in_degrees[target] && o->is_closing[target] == closing)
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
  Entering *items = RESERVE(arena, buffer, Entering, count);
  for (int64_t n = 0; n < count; n++) items[n] = (Entering){o->backs[arcs[n]], arcs[n]};
  qsort(items, (size_t)count, sizeof *items, by_back);
  for (int64_t n = 0; n < count; n++) arcs[n] = items[n].arc;
}

static void order(const Ordering *o, Arena *arena) {
  int64_t states = o->state_starts[o->graphs], *queue = ALLOC(arena, int64_t, states + 3),
          *in_degrees = ALLOC(arena, int64_t, states);
  Grouped leaving = group_by_key(states, o->arc_count, o->sources, arena),
          entering = group_by_key(states, o->arc_count, o->targets, arena);
  uint8_t *marks = ALLOC(arena, uint8_t, states);
  int32_t *numbers = ALLOC(arena, int32_t, states); /* within the ordered graph */
  int32_t *levels = memset(ALLOC(arena, int32_t, states), -1, (size_t)states * sizeof(int32_t));
  for (int64_t graph = 0; graph < o->graphs; graph++) {
    reach(o->state_starts[graph], leaving, o->targets, marks, FROM_START, queue);
    reach(o->state_starts[graph] + 1, entering, o->sources, marks, TO_END, queue);
  }
  for (int64_t graph = 0; graph < o->graphs; graph++) /* the start has a level to itself, so nothing waits for it */
    for (int64_t n = leaving.starts[o->state_starts[graph] + 1]; n < leaving.starts[o->state_starts[graph + 1]]; n++) {
      int64_t arc = leaving.arcs[n];
      in_degrees[o->targets[arc]] += !o->backs[arc] && (marks[o->sources[arc]] & marks[o->targets[arc]]) == ON_A_PATH;
    }
  for (int64_t graph = 0; graph < o->graphs; graph++) {
    int64_t first = o->state_starts[graph], stop = o->state_starts[graph + 1], done = o->kept.state_starts[graph];
    int32_t highest = find_levels(o, first, stop, leaving, marks, in_degrees, levels, queue);
    int64_t *level_starts = memset(queue, 0, (size_t)(highest + 3) * sizeof(int64_t)); /* a counting sort by level */
    for (int64_t state = first; state < stop; state++)
      level_starts[levels[state] + 2] += marks[state] == ON_A_PATH || state < first + 2;
    for (int32_t level = 0; level < highest + 2; level++) level_starts[level + 1] += level_starts[level];
    o->kept.state_starts[graph + 1] = done + level_starts[highest + 2];
    for (int64_t state = first; state < stop; state++)
      if (marks[state] == ON_A_PATH || state < first + 2) {
        o->kept.states[done + (numbers[state] = (int32_t)level_starts[levels[state] + 1]++)] = state;
        o->kept.running[graph] += !o->is_closing[state];
      }
  }
  Buffer sorting = {0};
  for (int64_t index = 0, count = 0; index < o->kept.state_starts[o->graphs]; index++) {
    int64_t state = o->kept.states[index], first = count, *arcs = o->kept.arcs;
    leave_if_stopped(arena, 16 * (entering.starts[state + 1] - entering.starts[state]));
    for (int64_t n = entering.starts[state]; n < entering.starts[state + 1]; n++)
      if ((marks[o->sources[entering.arcs[n]]] & marks[state]) == ON_A_PATH) arcs[count++] = entering.arcs[n];
    sort_by_back(o, arcs + first, count - first, &sorting, arena);
    for (int64_t n = first; n < count; n++)
      o->kept.sources[n] = numbers[o->sources[arcs[n]]], o->kept.backs[n] = (int32_t)o->backs[arcs[n]];
    o->kept.levels[index] = levels[state], o->kept.arc_starts[index + 1] = count;
  }
}

int ebm_lattice_order(const Ordering *ordering) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  order(ordering, &arena);
  return free_arena(&arena, EBM_OK);
}
