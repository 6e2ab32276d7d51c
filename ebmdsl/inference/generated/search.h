/* The best paths with distinct outputs, by a backward A* search (Soong and Huang 1991). The values of the inside pass
 * are an exact heuristic. The generated `expand` follows this file, and offers each arc into a state.
 *
 * A *suffix* is the end of a path, from some state on. Its *answer* is a number for the outputs that it gives: the
 * variables that OUTPUT_VARIABLES marks, and the labels or spans of its arcs. trace.h describes the records. */
#define EBM_HAS_SEARCH

typedef struct {
  double energy;
  double excess; /* how far the best path with this suffix is above the best of all */
  i64 next;      /* the suffix after its first arc, or -1 */
  i64 answer;    /* once it has been expanded */
  int is_whole;  /* its first arc is a start */
  i32 records[2 * RECORD]; /* that arc, and its source */
} Suffix;

typedef struct {
  i64 prefix, last, number; /* `number` is 0 in an empty slot */
  i64 visits;
} Tuple;

typedef struct {
  Trace trace; /* of the arc that was offered last. It comes first, so that `offers` can find the rest. */
  Scratch *scratch;
  Suffix *suffixes;
  i64 *heap, heap_count, count, capacity; /* the capacity is that of both arrays */
  i64 first_offer;                        /* of the current expansion */
  Tuple *tuples;                          /* a hash table */
  i64 tuple_count, slots;
} Search;

/* The entry for a tuple of integers, which is some shorter one's `number` and then `last`. The next call may move it. */
static Tuple *tuple_of(Search *search, i64 prefix, i64 last) {
  if (2 * search->tuple_count >= search->slots) {
    const Search old = *search;
    search->slots = old.slots ? 4 * old.slots : 4096, search->tuple_count = 0;
    search->tuples = TAKE_ZEROS(search->scratch, Tuple, search->slots);
    for (const Tuple *each = old.tuples; each != old.tuples + old.slots; each++)
      if (each->number) *tuple_of(search, each->prefix, each->last) = *each;
  }
  for (u64 at = ((u64)prefix * 0x9e3779b97f4a7c15u + (u64)last) * 0xbf58476d1ce4e5b9u >> 24;; at++) {
    Tuple *slot = search->tuples + (at & (search->slots - 1));
    if (!slot->number) *slot = (Tuple){prefix, last, ++search->tuple_count, 0};
    if (slot->prefix == prefix && slot->last == last) return slot;
  }
}

static void close_offer(Search *search) {
  if (search->count == search->first_offer) return;
  Suffix *suffix = search->suffixes + search->count - 1;
  suffix->energy = search->trace.energy, suffix->is_whole = search->trace.top == search->trace.end;
}

/* Whether some path ends with an arc of this value. If so, the caller is to write the arc to the trace. */
static int offers(Trace *trace, value term, int lane) {
  Search *search = (Search *)trace;
  if (!(in_lane(term.cost, lane) < INF)) return 0;
  close_offer(search);
  if (search->count == search->capacity) {
    const Search old = *search;
    search->capacity = 2 * old.capacity + 1024;
    search->suffixes = TAKE(search->scratch, Suffix, search->capacity);
    search->heap = TAKE(search->scratch, i64, search->capacity);
    if (old.count) memcpy(search->suffixes, old.suffixes, old.count * sizeof(Suffix));
    if (old.count) memcpy(search->heap, old.heap, old.heap_count * sizeof(i64));
  }
  Suffix *suffix = search->suffixes + search->count++;
  *suffix = (Suffix){.excess = in_lane(term.cost, lane)};
  *trace = open_trace(suffix->records, (const i64[]){0, 2}, 0);
  return 1;
}

/* Ties go to the latest expansion, so that they are followed to the start one at a time; and then to its first arc. */
INLINE int precedes(const Search *search, i64 first, i64 second) {
  const Suffix *a = search->suffixes + first, *b = search->suffixes + second;
  return a->excess != b->excess ? a->excess < b->excess : a->next == b->next ? first < second : first > second;
}

static void push_suffix(Search *search, i64 suffix) {
  i64 *heap = search->heap, at = search->heap_count++;
  for (; at && precedes(search, suffix, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = suffix;
}

static i64 pop_suffix(Search *search) {
  i64 *heap = search->heap, first = heap[0], last = heap[--search->heap_count], at = 0;
  for (i64 child; (child = 2 * at + 1) < search->heap_count; at = child) {
    child += child + 1 < search->heap_count && precedes(search, heap[child + 1], heap[child]);
    if (!precedes(search, heap[child], last)) break;
    heap[at] = heap[child];
  }
  return heap[at] = last, first;
}

FUNCTION void expand(Frame *f, int lane, const i32 *state, Trace *trace);

/* Adds each suffix that is one arc longer than this one; for -1, each end. */
static void extend_suffix(Search *search, Frame *f, int lane, i64 number) {
  const Suffix shorter = number < 0 ? (Suffix){0} : search->suffixes[number];
  search->first_offer = search->count;
  expand(f, lane, number < 0 ? NULL : shorter.records + RECORD, &search->trace);
  close_offer(search);
  double least = INFINITY;
  for (i64 n = search->first_offer; n < search->count; n++)
    least = search->suffixes[n].excess < least ? search->suffixes[n].excess : least;
  for (i64 n = search->first_offer; n < search->count; n++) {
    Suffix *suffix = search->suffixes + n;
    suffix->energy += shorter.energy, suffix->excess = shorter.excess + (suffix->excess - least), suffix->next = number;
    push_suffix(search, n);
  }
}

/* Sets a suffix's answer. Returns whether it is among the `ranks` best of its state that have distinct answers. */
static int is_needed(Search *search, Suffix *suffix, i64 ranks) {
  static const int outputs[] = {OUTPUT_VARIABLES - 1};
  const i32 *arc = suffix->records, element = arc[RECORD - 3], label = arc[RECORD - 2];
  i64 answer = suffix->next < 0 ? 0 : search->suffixes[suffix->next].answer, state = -1;
  for (const int *n = outputs; suffix->next < 0 && *n >= 0; n++) answer = tuple_of(search, answer, arc[1 + *n])->number;
  if (label >= FIRST_LABEL) answer = tuple_of(search, answer, (i64)element << 32 | label)->number;
  for (int n = 0; n < RECORD && !suffix->is_whole; n += 2) {
    const i32 *pair = suffix->records + RECORD + n;
    state = tuple_of(search, state, (i64)(n + 1 < RECORD ? pair[1] : 0) << 32 | pair[0])->number;
  }
  suffix->answer = answer;
  return !tuple_of(search, state, ~answer)->visits++ && tuple_of(search, state, INT64_MIN)->visits++ < ranks;
}

/* Writes up to `ranks` paths of one sample, into the slots between these `starts`. */
static void search_paths(Search *search, Frame *f, int lane, i64 ranks, const i64 *starts, i32 *records, i64 *lengths,
                         double *energies) {
  search->count = search->heap_count = search->tuple_count = 0;
  if (search->slots) memset(search->tuples, 0, search->slots * sizeof(Tuple));
  extend_suffix(search, f, lane, -1);
  for (i64 rank = 0; rank < ranks && search->heap_count && !should_stop(1024);) {
    const i64 number = pop_suffix(search);
    if (!is_needed(search, search->suffixes + number, ranks)) continue;
    if (!search->suffixes[number].is_whole) {
      extend_suffix(search, f, lane, number);
      continue;
    }
    i64 length = 0;
    for (i64 n = number; n >= 0; n = search->suffixes[n].next) length++;
    lengths[rank] = length <= starts[rank + 1] - starts[rank] ? length : TRACE_IS_FULL;
    for (i64 n = number; n >= 0 && lengths[rank] > 0; n = search->suffixes[n].next)
      memcpy(records + (starts[rank] + --length) * RECORD, search->suffixes[n].records, RECORD * sizeof *records);
    energies[rank++] = search->suffixes[number].energy;
  }
}
