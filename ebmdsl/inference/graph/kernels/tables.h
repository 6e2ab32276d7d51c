/* A batch of factor graphs, and the energy of a configuration.
 *
 * Variables and factors are numbered across the batch, and `starts` and `factor_starts` give each sample's. Variable v
 * has counts[v] values, whose unary energies begin at energies[value_starts[v]]. Factor f reads the variables
 * scopes[slot_starts[f] : slot_starts[f + 1]]. Its energy is weights[f] times an entry of the row-major table that
 * begins at energies[table_at[f]], which factors may share.
 *
 * On a grid, stencils may stand in for the three arrays that list the factors. Only the functions that say so take
 * such graphs. */
#ifndef EBM_GRAPH_TABLES_H
#define EBM_GRAPH_TABLES_H

#include <time.h>

#include "../../../backends/vector.h"

#define MOST_STENCIL_ARITY 4

/* One sample's factors of one stencil: `rows` rows of `length` factors each. Along a row the first variable moves by
 * `step`. The second is `offset` after it, and any others are `third` and `fourth` after it. The factors' numbers count
 * up from `factor` and their slots' from `slot`, and their tables lie `table_step` apart. */
typedef struct {
  int64_t rows, length, first, step, arity, offset, third, fourth, factor, slot, table_at, table_step;
} Stencil;

/* The variables of the stencil's factor whose first one is `first`. Those past its arity mean nothing. */
#define STENCIL_SCOPE(stencil, first) \
  ((int32_t[]){(first), (first) + (stencil)->offset, (first) + (stencil)->third, (first) + (stencil)->fourth})

/* One of the nested loops that run over a stencil's rows. */
typedef struct {
  int64_t extent, step;
} RowLoop;

/* Mirrors the Python class `Graphs` and its `Structure`. */
typedef struct {
  int64_t samples;
  const int64_t *starts;
  const int32_t *counts;
  const int64_t *value_starts, *factor_starts, *slot_starts;
  const int32_t *scopes;
  const int64_t *table_at;
  const real *energies;
  const real *weights; /* NULL where all are 1 */
  int64_t stencil_count, row_loop_count;
  const Stencil *stencils; /* [samples, stencil_count] */
  const RowLoop *row_loops;    /* [samples, stencil_count, row_loop_count], the innermost first */
} Graphs;

/* Mirrors `GraphGradient`. Its arrays are laid out like those of `Graphs`. */
typedef struct {
  int64_t has_tables; /* 0 if only the gradient of the unary energies is wanted */
  double *energies, *weights;
} Gradient;

INLINE double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* The least and the largest finite entry of a table; both 0 if it has none. */
typedef struct {
  real least, most;
} Extremes;

INLINE Extremes finite_extremes(const real *table, int64_t size) {
  Extremes ends = {INF, -INF};
  for (int64_t at = 0; at < size; at++) {
    ends.least = table[at] < ends.least ? table[at] : ends.least;
    ends.most = table[at] > ends.most && table[at] < INF ? table[at] : ends.most;
  }
  return ends.least < INF ? ends : (Extremes){0, 0};
}

INLINE real weight_of(const Graphs *graphs, int64_t factor) { return graphs->weights ? graphs->weights[factor] : 1; }

/* The last stencil that starts at or before a factor, by bisection. */
INLINE const Stencil *stencil_of(const Graphs *graphs, int64_t factor) {
  const Stencil *stencil = graphs->stencils;
  for (int64_t left = graphs->samples * graphs->stencil_count; left > 1; left -= left / 2)
    if (stencil[left / 2].factor <= factor) stencil += left / 2;
  return stencil;
}

/* This and `table_start` take stencils too. `factor` may be the number of factors. */
INLINE int64_t first_slot_of(const Graphs *graphs, int64_t factor) {
  if (!graphs->stencils) return graphs->slot_starts[factor];
  const Stencil *stencil = stencil_of(graphs, factor);
  return stencil->slot + (factor - stencil->factor) * stencil->arity;
}

/* The index in `energies` at which a factor's table begins. */
INLINE int64_t table_start(const Graphs *graphs, int64_t factor) {
  if (!graphs->stencils) return graphs->table_at[factor];
  const Stencil *stencil = stencil_of(graphs, factor);
  return stencil->table_at + (factor - stencil->factor) * stencil->table_step;
}

/* The index in `energies` of the entry that a factor reads under these labels. */
INLINE int64_t entry_of(const Graphs *graphs, int64_t factor, const int32_t *labels) {
  int64_t entry = 0;
  for (int64_t slot = graphs->slot_starts[factor]; slot < graphs->slot_starts[factor + 1]; slot++)
    entry = entry * graphs->counts[graphs->scopes[slot]] + labels[graphs->scopes[slot]];
  return graphs->table_at[factor] + entry;
}

INLINE double factor_energy(const Graphs *graphs, int64_t factor, const int32_t *labels) {
  return (double)weight_of(graphs, factor) * graphs->energies[entry_of(graphs, factor, labels)];
}

/* Adds the gradient that comes from one entry of a factor's table having the probability `mass`. */
INLINE void add_mass(const Graphs *graphs, const Gradient *gradient, int64_t factor, int64_t entry, double mass) {
  if (mass == 0 || !gradient->has_tables) return;
  gradient->energies[entry] += mass * weight_of(graphs, factor);
  if (graphs->weights) gradient->weights[factor] += mass * graphs->energies[entry];
}

/* A factor whose first variables are a and b. `stencil` is the number of its stencil, if it has one. */
typedef struct {
  int64_t factor, table_at, a, b, stencil;
  const Stencil *larger; /* that stencil, if the factor has further variables; otherwise NULL */
} Pair;

/* Visits a sample's factors in order, until `visit` returns 0. Returns whether it got to the end. Listed factors must
 * all be pairs. */
INLINE int for_each_factor(const Graphs *graphs, int64_t sample, int visit(void *state, const Pair *), void *state) {
  for (int64_t f = graphs->factor_starts[sample]; graphs->scopes && f < graphs->factor_starts[sample + 1]; f++) {
    const int32_t *scope = graphs->scopes + graphs->slot_starts[f];
    if (!visit(state, &(Pair){f, graphs->table_at[f], scope[0], scope[1], 0, NULL})) return 0;
  }
  for (int64_t n = 0, at = sample * graphs->stencil_count; n < graphs->stencil_count; n++, at++) {
    const Stencil stencil = graphs->stencils[at];
    const RowLoop *loops = graphs->row_loops + at * graphs->row_loop_count;
    Pair pair = {stencil.factor, stencil.table_at, .stencil = n,
                 .larger = stencil.arity > 2 ? graphs->stencils + at : NULL};
    for (int64_t row = 0; row < stencil.rows; row++) {
      pair.a = stencil.first;
      for (int64_t loop = 0, rest = row; rest; rest /= loops[loop++].extent)
        pair.a += rest % loops[loop].extent * loops[loop].step;
      for (int64_t left = stencil.length; left--; pair.factor++, pair.table_at += stencil.table_step) {
        pair.b = pair.a + stencil.offset;
        if (!visit(state, &pair)) return 0;
        pair.a += stencil.step;
      }
    }
  }
  return 1;
}

#endif
