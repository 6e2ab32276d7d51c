/* Lays out an automaton like a hidden Markov model's for the scaled forward-backward of scaled.h.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. Running states exist at every
 * step, and closing states only at the last. An arc's `back` is how many steps earlier its source lies. A read names an
 * entry of a table of energies. It "moves" if the table has a row for each step, and is otherwise "steady".
 *
 * A state's emission energy is the sum of its moving reads, and from the second step on, of those that all arcs into it
 * share. So a model may put that energy on its states or on its arcs.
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
  double weight; /* the probability of the steady parts of its energy and its target's, relative to the best arc */
} Arc;

/* The layout. States whose emissions have the same reads are of one kind, and share their probabilities. */
typedef struct {
  int64_t stride; /* the number of states, rounded up to whole vectors */
  int64_t kinds, entry_count, other_count, diagonal_count;
  int64_t offsets[DIAGONALS]; /* each diagonal's target less its source */
  /* The last state that the start leads to, the first that leads to the end, and the most that an arc goes ahead. */
  int64_t last_entry, first_exit, reach;
  double least_arc; /* the energy that the weights are relative to */
  int is_lossy, has_steady_reads; /* `is_lossy`: a weight above 0 was taken for 0 */
  Buffer kind_at; /* each state's kind times LANES, which is its place in an array [kinds, LANES] */
  Buffer kind_reads; /* [kinds, emission_terms]: the state's moving reads, then the arcs'; negative for none */
  Buffer entries, diagonal, others; /* the arcs, each by target: from the start, on a diagonal, and the rest */
  Buffer into, out_of;              /* [vectors, DIAGONALS]: the diagonals' weights, by target and by source */
  Buffer counts; /* scratch: the arcs on each diagonal */
  Map kind_numbers; /* scratch: numbers the distinct lists of moving reads */
} Markov;

INLINE int64_t emission_terms(const Sample *s) { return s->all->state_terms + s->all->arc_terms; }

INLINE const int64_t *reads_of_kind(const Sample *s, const Markov *m, int64_t kind) {
  return ITEMS(m->kind_reads, int64_t) + kind * emission_terms(s);
}

INLINE int is_steady(const Sample *s, int64_t read) { return read >= 0 && !moves(s, read); }
INLINE int64_t if_moving(const Sample *s, int64_t read) { return moves(s, read) ? read : -1; }

INLINE double steady_sum(const Sample *s, const int64_t *reads, int64_t terms) {
  double sum = 0;
  for (int64_t n = 0; n < terms; n++)
    if (is_steady(s, reads[n])) sum += s->all->energies[index_of(s, reads[n], 0)];
  return sum;
}

INLINE double steady_energy(const Sample *s, int64_t state) {
  return steady_sum(s, reads_of_state(s, state), s->all->state_terms);
}

/* The reads of some arc into a state, other than from the start; NULL if there is none. */
INLINE const int64_t *reads_into(const Sample *s, int64_t state) {
  for (int64_t arc = s->arc_starts[state]; arc < s->arc_starts[state + 1]; arc++)
    if (s->all->sources[arc]) return reads_of_arc(s, arc);
  return NULL;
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

/* Whether each arc between running states, other than from the start, goes back one step and has the same moving reads
 * as the others into its state; and all other arcs stay within their step. */
static int is_markov(const Sample *s) {
  const Lattices *all = s->all;
  for (int64_t state = 1; state < s->states; state++) {
    const int64_t *shared = reads_into(s, state);
    for (int64_t arc = s->arc_starts[state]; arc < s->arc_starts[state + 1]; arc++) {
      int is_inner = all->sources[arc] && state < s->running;
      if (all->backs[arc] != is_inner) return 0;
      for (int64_t term = 0; is_inner && term < all->arc_terms; term++)
        if (if_moving(s, reads_of_arc(s, arc)[term]) != if_moving(s, shared[term])) return 0;
    }
  }
  return s->running > 1 && s->running < INT32_MAX / LANES;
}

static void find_kinds(const Sample *s, Markov *m, Arena *arena) {
  const int64_t own = s->all->state_terms, terms = emission_terms(s);
  m->stride = (s->running - 2 + WIDES) / WIDES * WIDES;
  int32_t *kind_at = RESERVE(arena, &m->kind_at, int32_t, m->stride);
  int64_t *kind_reads = RESERVE(arena, &m->kind_reads, int64_t, m->stride * terms + 1);
  Map *numbers = &m->kind_numbers;
  clear_map(numbers), m->kinds = 0;
  memset(kind_at, 0, (size_t)m->stride * sizeof(int32_t));
  for (int32_t state = 0; state < s->running - 1; state++) {
    const int64_t *of_state = reads_of_state(s, state + 1), *of_arcs = reads_into(s, state + 1);
    int64_t *reads = kind_reads + m->kinds * terms, prefix = -1; /* `prefix` numbers the reads so far */
    for (int64_t term = 0; term < terms; term++) {
      reads[term] = if_moving(s, term < own ? of_state[term] : of_arcs ? of_arcs[term - own] : -1);
      m->has_steady_reads |= term < own && is_steady(s, of_state[term]);
      prefix = get_or_insert(numbers, prefix, reads[term], term + 1 < terms ? -2 - numbers->count : m->kinds, arena);
    }
    int64_t kind = prefix < 0 ? 0 : prefix;
    kind_at[state] = (int32_t)(kind * LANES), m->kinds += kind == m->kinds;
  }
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

/* Finds what bounds the states that a path can be in at a step. */
static void find_reach(const Sample *s, Markov *m, const Arc *arcs, int64_t count) {
  m->last_entry = m->entry_count ? ITEMS(m->entries, Arc)[m->entry_count - 1].target : 0;
  m->first_exit = s->running, m->reach = 0;
  for (int64_t arc = s->arc_starts[s->running]; arc < s->arc_starts[s->states]; arc++)
    if (s->all->sources[arc] - 1 < m->first_exit) m->first_exit = s->all->sources[arc] - 1;
  for (const Arc *arc = arcs; arc < arcs + count; arc++)
    if (arc->target - arc->source > m->reach) m->reach = arc->target - arc->source;
}

/* A run of whole vectors of states. */
typedef struct {
  int64_t first, stop;
} Live;

/* No path from the start to the end is in any other state at this step. The range changes only every LANES steps, so
 * that the processor can predict the loops over it. */
INLINE Live live_states(const Sample *s, const Markov *m, int64_t step) {
  int64_t first = m->first_exit - (s->steps - 1 - (step & -LANES)) * m->reach;
  int64_t stop = (m->last_entry + (step | (LANES - 1)) * m->reach + WIDES) & -WIDES;
  stop = stop < m->stride ? stop : m->stride;
  return (Live){first < 0 ? 0 : first < stop ? first & -WIDES : stop, stop};
}

/* Puts 0 in a row's entries outside the live states. */
INLINE void clear_dead(double *row, const Markov *m, Live live) {
  if (live.first) memset(row, 0, (size_t)live.first * sizeof(double));
  if (live.stop < m->stride) memset(row + live.stop, 0, (size_t)(m->stride - live.stop) * sizeof(double));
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
        m->has_steady_reads |= is_steady(s, reads_of_arc(s, number)[term]);
      /* Its energy, until the least is known. */
      arc.weight = steady_sum(s, reads_of_arc(s, number), s->all->arc_terms) + own;
      if (arc.weight < m->least_arc) m->least_arc = arc.weight;
      inner[m->other_count++] = arc;
    }
  }
  for (Arc *arc = inner; arc < inner + m->other_count; arc++)
    arc->weight = weight_of(arc->weight, m->least_arc, s->beta, &m->is_lossy);
  find_kinds(s, m, arena);
  find_reach(s, m, inner, m->other_count);
  choose_diagonals(s, m, inner, m->other_count, arena);
  fill_diagonals(m, arena);
  return 1;
}

#endif
