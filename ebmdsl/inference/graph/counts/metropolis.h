/* A Markov chain that changes one variable at a time, and keeps each factor's total up to date. sampling.py explains
 * its excursions through forbidden totals. A factor is broken while its total is forbidden. */
#ifndef EBM_COUNT_METROPOLIS_H
#define EBM_COUNT_METROPOLIS_H

#include "diagrams.h"
#include "../../../backends/random.h"

#define FOCUS 0.75      /* the share of an excursion's proposals that change a variable of a broken factor */
#define EXCURSION_WORK 4 /* the proposals in excursions for each step, at which the tuning of the penalty aims */

/* Mirrors the Python class. */
typedef struct {
  double beta;
  int64_t longest;
  double *penalty;
  int32_t *labels;
} Chain;

/* A factor's total is the sum of a plain part and one that wraps around. */
typedef struct {
  int64_t plain, remainder;
  int64_t distance; /* the fewest changes that may lead to an allowed total */
  double energy;    /* of the nearest allowed total */
} Total;

typedef struct {
  const Layers *g;
  const double *energies;
  int32_t *labels;
  Total *totals, *proposed;           /* for each factor, and for each layer of one variable */
  int64_t *largest, *broken, *places; /* each factor's largest increment; the broken ones, and their places there */
  int64_t broken_count;
} Walker;

INLINE void add_increment(const Layers *g, Total *total, int64_t l, int64_t change) {
  if (g->moduli[l]) total->remainder = (total->remainder + change + g->moduli[l]) % g->moduli[l];
  else total->plain += change;
}

INLINE void look_up(const Walker *c, int64_t f, Total *total) {
  const double *table = c->energies + c->g->table_at[f];
  const int64_t at = total->plain + total->remainder, span = c->g->spans[f];
  int64_t gap = 0;
  for (total->energy = table[at]; total->energy == INFINITY && ++gap < span;)
    total->energy = fmin(at >= gap ? table[at - gap] : INFINITY, at + gap < span ? table[at + gap] : INFINITY);
  total->distance = gap ? (gap - 1) / c->largest[f] + 1 : 0;
}

/* Fills in `proposed` for a new label of v. */
static void propose(const Walker *c, int64_t v, int64_t label) {
  const Layers *g = c->g;
  EACH_LAYER(l, v) {
    const int64_t *increments = g->increments + g->label_starts[l];
    Total *total = c->proposed + (l - g->starts[v]);
    *total = c->totals[g->factors[l]];
    add_increment(g, total, l, increments[label] - increments[c->labels[v]]);
    look_up(c, g->factors[l], total);
  }
}

static void accept(Walker *c, int64_t v, int64_t label) {
  const Layers *g = c->g;
  c->labels[v] = label;
  EACH_LAYER(l, v) {
    const int64_t f = g->factors[l], was_broken = c->totals[f].distance;
    c->totals[f] = c->proposed[l - g->starts[v]];
    if (c->totals[f].distance && !was_broken) c->broken[c->places[f] = c->broken_count++] = f;
    if (was_broken && !c->totals[f].distance) {
      const int64_t last = c->broken[--c->broken_count];
      c->broken[c->places[last] = c->places[f]] = last;
    }
  }
}

/* The probability of proposing a variable, from the sum of 1 / arity over its broken factors. */
INLINE double proposal_chance(const Layers *g, int64_t broken_count, double focus) {
  return broken_count ? (1 - FOCUS) / g->variable_count + FOCUS * focus / broken_count : 1.0 / g->variable_count;
}

/* The logarithm of the Hastings ratio for `proposed`, without the unary energies. */
static double log_ratio(const Walker *c, int64_t v, double beta, double penalty) {
  const Layers *g = c->g;
  double sum = 0, focus = 0, next_focus = 0;
  int64_t broken_count = c->broken_count;
  EACH_LAYER(l, v) {
    const int64_t f = g->factors[l];
    const Total *old = c->totals + f, *next = c->proposed + (l - g->starts[v]);
    const double share = 1.0 / (g->slot_starts[f + 1] - g->slot_starts[f]);
    sum -= beta * (next->energy - old->energy) + penalty * (next->distance - old->distance);
    if (old->distance) focus += share, broken_count--;
    if (next->distance) next_focus += share, broken_count++;
  }
  if (!broken_count && !c->broken_count) return sum;
  return sum + log(proposal_chance(g, broken_count, next_focus) / proposal_chance(g, c->broken_count, focus));
}

int ebm_metropolis(const Layers *g, const double *energies, const Chain *chain, uint64_t seed, int64_t steps,
                   int64_t is_tuning) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  const int64_t count = g->factor_count, longest = chain->longest;
  double beta = chain->beta, *penalty = chain->penalty;
  int32_t *labels = chain->labels;
  Walker c = {g, energies, labels, ALLOC(&arena, Total, count), ALLOC(&arena, Total, count),
             ALLOC(&arena, int64_t, count), ALLOC(&arena, int64_t, count), ALLOC(&arena, int64_t, count), 0};
  int64_t *changed = ALLOC(&arena, int64_t, longest), *old_labels = ALLOC(&arena, int64_t, longest);
  for (int64_t l = 0; l < g->starts[g->variable_count]; l++) {
    const int64_t *increments = g->increments + g->label_starts[l], f = g->factors[l];
    add_increment(g, c.totals + f, l, increments[labels[g->variables[l]]]);
    EACH_LABEL(k, g->variables[l]) c.largest[f] = fmax(c.largest[f], increments[k] ? increments[k] : 1);
  }
  for (int64_t f = 0; f < count; f++) look_up(&c, f, c.totals + f);
  for (uint64_t step = 0, counter = 0; step < (uint64_t)steps; step++) {
    int64_t proposals = 0, changes = 0;
    do {
      int64_t v = uniform(seed, counter++) * g->variable_count;
      if (c.broken_count && uniform(seed, counter++) < FOCUS) {
        const int64_t *slots = g->slot_starts + c.broken[(int64_t)(uniform(seed, counter++) * c.broken_count)];
        v = g->variables[g->by_factor[slots[0] + (int64_t)(uniform(seed, counter++) * (slots[1] - slots[0]))]];
      }
      leave_if_stopped(&arena, 32 * (1 + g->starts[v + 1] - g->starts[v]));
      const double *unary = energies + g->value_starts[v];
      const int64_t old = labels[v], others = count_of(g, v) - 1;
      const int64_t label = (old + 1 + (int64_t)(uniform(seed, counter++) * others)) % (others + 1);
      if (label == old || unary[label] == INFINITY) continue;
      propose(&c, v, label);
      const double gain = log_ratio(&c, v, beta, *penalty) - beta * (unary[label] - unary[old]);
      if (uniform(seed, counter++) * (1 + exp(-gain)) < 1)
        changed[changes] = v, old_labels[changes++] = old, accept(&c, v, label);
    } while (++proposals < longest && c.broken_count);
    for (int64_t n = c.broken_count ? changes : 0; n--;)
      propose(&c, changed[n], old_labels[n]), accept(&c, changed[n], old_labels[n]);
    if (is_tuning) *penalty = fmax(*penalty + 0.5 * (proposals - 1 - EXCURSION_WORK) / longest, 0);
  }
  return free_arena(&arena, EBM_OK);
}

#endif
