/* Lays out an automaton like a hidden Markov model's for the scaled forward-backward of scaled.h.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. Running states exist at every
 * step, and closing states only at the last. An arc's `back` is how many steps earlier its source lies. A read names an
 * entry of a table of energies. It "moves" if the table has a row for each step, and is otherwise "steady".
 *
 * The transition matrix is stored as probabilities, in its fullest few diagonals and a list of the other arcs. Only
 * running states are laid out, and they are counted from the one after the start. */
#ifndef EBM_LATTICE_MARKOV_H
#define EBM_LATTICE_MARKOV_H

#include "containers.h"
#include "sample.h"

/* A `wide` is a SIMD vector of this many doubles. */
#define WIDES (VECTOR_BYTES / (int)sizeof(double))
typedef double wide __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef int64_t wide_mask __attribute__((vector_size(VECTOR_BYTES)));

/* The arcs of a diagonal all go as many states ahead. The fullest few are taken a vector at a time. */
#define DIAGONALS 3
/* Relative probabilities below exp(-this) are taken for 0. */
#define WIDEST_GAP 640

typedef struct {
  int32_t source, target;
  int64_t number; /* in the automaton's arrays */
  double weight; /* the probability of its energy plus the steady part of its target's, relative to the best arc */
} Arc;

/* The layout. States whose moving reads are the same are of one kind, and share their emission probabilities. */
typedef struct {
  vec padding; /* inf in the lanes after the last kind */
  /* `stride` and `kind_stride` are the numbers of states and of kinds, rounded up to whole vectors. */
  int64_t stride, kinds, kind_stride, entry_count, other_count, diagonal_count;
  int64_t offsets[DIAGONALS]; /* each diagonal's target less its source */
  double least_arc; /* the energy that the weights are relative to */
  int is_lossy, has_steady_reads; /* `is_lossy`: a weight above 0 was taken for 0 */
  Buffer kind_of, examples; /* each state's kind, and a state of each kind */
  Buffer entries, diagonal, others; /* the arcs, each by target: from the start, on a diagonal, and the rest */
  Buffer into, out_of;              /* [vectors, DIAGONALS]: the diagonals' weights, by target and by source */
  Buffer counts; /* scratch: the arcs on each diagonal */
  Map kind_numbers; /* scratch: numbers the distinct lists of moving reads */
} Markov;

INLINE const int64_t *reads_of_kind(const Sample *s, const Markov *m, int64_t kind) {
  return reads_of_state(s, ITEMS(m->examples, int32_t)[kind] + 1);
}

INLINE double steady_energy(const Sample *s, int64_t state) {
  double sum = 0;
  for (const int64_t *read = reads_of_state(s, state), *stop = read + s->all->state_terms; read < stop; read++)
    if (*read >= 0 && !moves(s, *read)) sum += s->all->energies[index_of(s, *read, 0)];
  return sum;
}

INLINE double weight_of(double energy, double least, double beta, int *is_lossy) {
  double gap = beta * (energy - least);
  if (gap < WIDEST_GAP) return gap ? exp(-gap) : 1;
  *is_lossy |= energy < INFINITY;
  return 0;
}

/* Where `into` has the weight for a target, or `out_of` for a source. */
INLINE int64_t diagonal_place(int64_t state, int diagonal) {
  return (state / WIDES * DIAGONALS + diagonal) * WIDES + state % WIDES;
}

INLINE int diagonal_of(const Markov *m, const Arc *arc) {
  int n = 0;
  while (n < DIAGONALS && m->offsets[n] != arc->target - arc->source) n++;
  return n;
}

/* Whether each arc between running states, other than from the start, is steady and goes back one step, and all other
 * arcs stay within their step. */
static int is_markov(const Sample *s) {
  const Lattices *all = s->all;
  for (int64_t arc = s->arc_starts[1]; arc < s->arc_starts[s->states]; arc++) {
    int is_inner = all->sources[arc] && arc < s->arc_starts[s->running];
    if (all->backs[arc] != is_inner) return 0;
    for (int64_t term = 0; is_inner && term < all->arc_terms; term++)
      if (moves(s, reads_of_arc(s, arc)[term])) return 0;
  }
  return s->running > 1;
}

static void find_kinds(const Sample *s, Markov *m, Arena *arena) {
  m->stride = (s->running - 2 + WIDES) / WIDES * WIDES;
  int32_t *kind_of = RESERVE(arena, &m->kind_of, int32_t, m->stride);
  int32_t *examples = RESERVE(arena, &m->examples, int32_t, m->stride);
  Map *numbers = &m->kind_numbers;
  clear_map(numbers), m->kinds = 0;
  for (int32_t state = 0; state < m->stride; state++) kind_of[state] = 0;
  for (int32_t state = 0; state < s->running - 1; state++) {
    const int64_t *reads = reads_of_state(s, state + 1), last = s->all->state_terms - 1;
    int64_t prefix = -1; /* numbers the reads so far */
    for (int64_t term = 0; term <= last; term++) {
      int64_t read = moves(s, reads[term]) ? reads[term] : -1;
      m->has_steady_reads |= read != reads[term];
      prefix = get_or_insert(numbers, prefix, read, term < last ? -2 - numbers->count : m->kinds, arena);
    }
    kind_of[state] = prefix < 0 ? 0 : (int32_t)prefix;
    if (kind_of[state] == m->kinds) examples[m->kinds++] = state;
  }
  m->kind_stride = (m->kinds + LANES - 1) / LANES * LANES;
  m->padding = blend(lane_numbers() > (lane_bits)((m->kinds - 1) % LANES), splat(INF), splat(0));
}

static void choose_diagonals(const Sample *s, Markov *m, const Arc *arcs, int64_t count, Arena *arena) {
  int64_t reach = s->running - 2;
  int64_t *counts = RESERVE(arena, &m->counts, int64_t, 2 * reach + 1) + reach;
  for (int64_t offset = -reach; offset <= reach; offset++) counts[offset] = 0;
  for (const Arc *arc = arcs; arc < arcs + count; arc++) counts[arc->target - arc->source]++;
  for (int n = 0; n < DIAGONALS; n++) {
    int64_t best = 0;
    for (int64_t offset = -reach, most = 0; offset <= reach; offset++)
      if (counts[offset] > most) most = counts[best = offset];
    m->offsets[n] = best, counts[best] = 0;
  }
}

/* Moves the arcs that lie on a diagonal out of `others`. Of parallel arcs, only the first does. */
static void fill_diagonals(Markov *m, Arena *arena) {
  size_t bytes = (size_t)(DIAGONALS * m->stride) * sizeof(double);
  double *into = memset(reserve(arena, &m->into, bytes), 0, bytes);
  double *out_of = memset(reserve(arena, &m->out_of, bytes), 0, bytes);
  Arc *others = ITEMS(m->others, Arc), *diagonal = RESERVE(arena, &m->diagonal, Arc, DIAGONALS * m->stride);
  const Arc *stop = others + m->other_count;
  m->other_count = m->diagonal_count = 0;
  for (const Arc *arc = others; arc < stop; arc++) {
    int n = diagonal_of(m, arc);
    if (n == DIAGONALS || into[diagonal_place(arc->target, n)]) {
      others[m->other_count++] = *arc;
    } else if (arc->weight) {
      into[diagonal_place(arc->target, n)] = out_of[diagonal_place(arc->source, n)] = arc->weight;
      diagonal[m->diagonal_count++] = *arc;
    }
  }
}

/* Returns whether the automaton is of the kind that scaled.h takes. */
static int make_markov(const Sample *s, Markov *m, Arena *arena) {
  if (!is_markov(s)) return 0;
  int64_t count = s->arc_starts[s->running] - s->arc_starts[1];
  Arc *entries = RESERVE(arena, &m->entries, Arc, count), *inner = RESERVE(arena, &m->others, Arc, count);
  m->least_arc = INFINITY;
  m->entry_count = m->other_count = m->is_lossy = m->has_steady_reads = 0;
  for (int32_t target = 0; target < s->running - 1; target++) {
    double own = steady_energy(s, target + 1);
    for (int64_t number = s->arc_starts[target + 1]; number < s->arc_starts[target + 2]; number++) {
      Arc arc = {s->all->sources[number] - 1, target, number, 0};
      if (arc.source < 0) {
        entries[m->entry_count++] = arc;
        continue;
      }
      for (int64_t term = 0; term < s->all->arc_terms; term++)
        m->has_steady_reads |= reads_of_arc(s, number)[term] >= 0;
      arc.weight = arc_energy(s, number, 0) + own; /* its energy, until the least is known */
      if (arc.weight < m->least_arc) m->least_arc = arc.weight;
      inner[m->other_count++] = arc;
    }
  }
  for (Arc *arc = inner; arc < inner + m->other_count; arc++)
    arc->weight = weight_of(arc->weight, m->least_arc, s->beta, &m->is_lossy);
  find_kinds(s, m, arena);
  choose_diagonals(s, m, inner, m->other_count, arena);
  fill_diagonals(m, arena);
  return 1;
}

#endif
