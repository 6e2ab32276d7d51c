/* Eisner's algorithm over any semiring, with one sentence in each SIMD lane: n^3 steps for n words.
 *
 * Positions count from the root, at 0. `complete[h][e]` sums the ways in which h heads everything from itself to e,
 * which may lie on either side. `incomplete[h][m]` sums those with the arc from h to m and everything between the two.
 * With a single root, the root's one arc has nothing of the root's beneath it. */
#ifndef EBM_EISNER_H
#define EBM_EISNER_H

#include "../../../backends/vector.h"
#include "../../../backends/random.h"
#include "../../arc_factored/lanes.h"

typedef struct {
  vec *complete, *incomplete; /* [words + 1, stride] */
} Chart;

static Chart new_chart(Arena *arena, const Group *group) {
  int64_t cells = (group->words + 1) * group->stride;
  return (Chart){ALLOC(arena, vec, cells), ALLOC(arena, vec, cells)};
}

/* The weight of the arc from a head to a dependent. The root is no dependent. */
INLINE vec arc(int semiring, const Group *group, int64_t head, int64_t dependent) {
  if (!dependent) return zero(semiring);
  return group->weights[(dependent - 1) * group->stride + head];
}

/* The end of the range of k for which complete spans from i to k and from k + 1 to j may lie beneath an arc. */
INLINE int64_t splits_end(const Group *group, int64_t i, int64_t j) { return i || group->all->is_multiroot ? j : 1; }

INLINE void fill_inside(int semiring, Arena *arena, const Group *group, Chart chart) {
  int64_t s = group->stride, words = group->words;
  vec *complete = chart.complete, *incomplete = chart.incomplete;
  for (int64_t i = 0; i <= words; i++) complete[i * s + i] = one(semiring), incomplete[i * s + i] = zero(semiring);
  for (int64_t width = 1; width <= words; width++) {
    leave_if_stopped(arena, (semiring == LOG_SPACE ? 150 : 3) * width * (words - width));
    for (int64_t i = 0, j = width; j <= words; i++, j++) {
      vec beneath = times(semiring, complete[i * s + i], complete[j * s + i + 1]), first = beneath;
      vec rightward = zero(semiring), leftward = zero(semiring);
      for (int64_t k = i + 1; k < j; k++) {
        beneath = plus_product(semiring, beneath, complete[i * s + k], complete[j * s + k + 1]);
        rightward = plus_product(semiring, rightward, incomplete[i * s + k], complete[k * s + j]);
        leftward = plus_product(semiring, leftward, incomplete[j * s + k], complete[k * s + i]);
      }
      if (splits_end(group, i, j) < j) beneath = first;
      incomplete[i * s + j] = times(semiring, beneath, arc(semiring, group, i, j));
      incomplete[j * s + i] = times(semiring, beneath, arc(semiring, group, j, i));
      complete[i * s + j] = plus(semiring, rightward, incomplete[i * s + j]);
      complete[j * s + i] = plus(semiring, leftward, incomplete[j * s + i]);
    }
  }
}

/* The sum over each lane's trees. */
INLINE vec totals(const Group *group, Chart inside) {
  vec found = splat(0);
  for (int lane = 0; lane < LANES; lane++) found[lane] = inside.complete[group->lanes[lane].words][lane];
  return found;
}

/* Passes the outside weight of the complete span from `head` to `end` on to its parts. */
INLINE void split_complete(int semiring, int64_t s, Chart inside, Chart outside, int64_t head, int64_t end) {
  vec weight = outside.complete[head * s + end];
  for (int64_t k = head < end ? head + 1 : end, last = head < end ? end : head - 1; k <= last; k++) {
    int64_t near = head * s + k, far = k * s + end;
    outside.incomplete[near] = plus_product(semiring, outside.incomplete[near], weight, inside.complete[far]);
    outside.complete[far] = plus_product(semiring, outside.complete[far], weight, inside.incomplete[near]);
  }
}

/* Runs the outside pass, and replaces the group's weights by the marginals. */
INLINE void find_marginals(int semiring, Arena *arena, Group *group, Chart inside, Chart outside) {
  int64_t s = group->stride, words = group->words;
  for (int64_t at = 0; at < (words + 1) * s; at++) outside.complete[at] = outside.incomplete[at] = zero(semiring);
  vec scale = inverse(semiring, totals(group, inside));
  for (int lane = 0; lane < LANES; lane++) outside.complete[group->lanes[lane].words][lane] = scale[lane];
  for (int64_t width = words; width >= 1; width--) {
    leave_if_stopped(arena, (semiring == LOG_SPACE ? 300 : 6) * width * (words - width));
    for (int64_t i = 0, j = width; j <= words; i++, j++) {
      split_complete(semiring, s, inside, outside, i, j);
      split_complete(semiring, s, inside, outside, j, i);
      vec weight = times(semiring, outside.incomplete[i * s + j], arc(semiring, group, i, j));
      weight = plus_product(semiring, weight, outside.incomplete[j * s + i], arc(semiring, group, j, i));
      for (int64_t k = i, end = splits_end(group, i, j); k < end; k++) {
        int64_t left = i * s + k, right = j * s + k + 1;
        outside.complete[left] = plus_product(semiring, outside.complete[left], weight, inside.complete[right]);
        outside.complete[right] = plus_product(semiring, outside.complete[right], weight, inside.complete[left]);
      }
    }
  }
  for (int64_t m = 1; m <= words; m++)
    for (int64_t h = 0; h <= words; h++) {
      vec weight = times(semiring, outside.incomplete[h * s + m], inside.incomplete[h * s + m]);
      group->weights[(m - 1) * s + h] = probability(semiring, weight);
    }
}

INLINE void sum_trees(int semiring, Arena *arena, const Sentences *sentences, double beta, double *values,
                      double *marginals) {
  Group group = open_groups(arena, sentences);
  Chart inside = new_chart(arena, &group), outside = marginals ? new_chart(arena, &group) : inside;
  while (next_group(&group)) {
    vec offset = prepare_weights(semiring, &group, beta);
    fill_inside(semiring, arena, &group, inside);
    vec logarithms = logarithm(semiring, totals(&group, inside));
    mask is_safe = (mask)(logarithms > (semiring == SCALED ? LEAST_SAFE_LOGARITHM : -INF));
    if (marginals) find_marginals(semiring, arena, &group, inside, outside);
    store_sums(&group, soft_minima(offset, logarithms, beta, is_safe), group.weights, values, marginals);
  }
}

/* The n below `count` with the least `first[n] + second[n * step]` in a lane; or with a `uniform` that is not negative,
 * one drawn by those energies. */
static int64_t pick(const vec *first, const vec *second, int64_t step, int64_t count, int lane, double uniform) {
  int64_t best = 0;
  double least = INF, total = 0;
  for (int64_t n = 0; n < count; n++) {
    double energy = first[n][lane] + second[n * step][lane];
    if (energy < least) least = energy, best = n;
  }
  if (uniform < 0) return best;
  for (int64_t n = 0; n < count; n++) total += exp(least - (first[n][lane] + second[n * step][lane]));
  total *= uniform;
  for (int64_t n = 0; n < count; n++)
    if ((total -= exp(least - (first[n][lane] + second[n * step][lane]))) < 0) return n;
  return best;
}

typedef struct {
  int64_t head, end;
} Span;

/* Traces a lane's tree back through a chart of energies: a random one with a `seed`, and otherwise the best. `stack`
 * holds the complete spans that have yet to be split, each of which has words of its own. */
static void trace_back(const Group *group, Chart chart, int lane, const uint64_t *seed, Span *stack, int64_t *heads) {
  int64_t s = group->stride, depth = 0, steps = 0;
  stack[depth++] = (Span){0, group->lanes[lane].words};
  while (depth) {
    Span span = stack[--depth];
    int64_t head = span.head, first = head < span.end ? head + 1 : span.end, count = llabs(span.end - head);
    int64_t dependent = first + pick(chart.incomplete + head * s + first, chart.complete + first * s + span.end, s,
                                     count, lane, seed ? uniform(*seed, steps++) : -1);
    heads[dependent - 1] = head;
    int64_t i = head < dependent ? head : dependent, j = head + dependent - i;
    int64_t k = i + pick(chart.complete + i * s + i, chart.complete + j * s + i + 1, 1, splits_end(group, i, j) - i,
                         lane, seed ? uniform(*seed, steps++) : -1);
    if (dependent != span.end) stack[depth++] = (Span){dependent, span.end};
    if (k != i) stack[depth++] = (Span){i, k};
    if (k + 1 != j) stack[depth++] = (Span){j, k + 1};
  }
}

/* Each sentence's least energy, and the heads of a tree that has it. `values` must start as zeros. */
int ebm_eisner_best(const Sentences *sentences, double *values, int64_t *heads) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  Group group = open_groups(&arena, sentences);
  Chart chart = new_chart(&arena, &group);
  Span *stack = ALLOC(&arena, Span, group.words);
  while (next_group(&group)) {
    fill_inside(MIN_SUM, &arena, &group, chart);
    vec minima = totals(&group, chart);
    for (int lane = 0; lane < group.count; lane++) {
      values[group.lanes[lane].sentence] = minima[lane];
      if (minima[lane] < INF) trace_back(&group, chart, lane, NULL, stack, heads + row_of(&group, lane, 0));
    }
  }
  return free_arena(&arena, EBM_OK);
}

/* Fills `heads`, [count, rows], with random trees at beta = 1. `seeds` is [sentences, count]. */
int ebm_eisner_draws(const Sentences *sentences, int64_t count, const uint64_t *seeds, int64_t *heads) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  Group group = open_groups(&arena, sentences);
  Chart chart = new_chart(&arena, &group);
  Span *stack = ALLOC(&arena, Span, group.words);
  while (next_group(&group)) {
    fill_inside(LOG_SPACE, &arena, &group, chart);
    for (int lane = 0; lane < group.count; lane++)
      for (int64_t draw = 0; draw < count; draw++) {
        leave_if_stopped(&arena, 200 * group.words);
        int64_t *drawn = heads + draw * sentences->starts[sentences->count] + row_of(&group, lane, 0);
        trace_back(&group, chart, lane, seeds + group.lanes[lane].sentence * count + draw, stack, drawn);
      }
  }
  return free_arena(&arena, EBM_OK);
}

/* Each sentence's soft minimum, and unless `marginals` is NULL those of its arcs. Both must start as zeros. A sentence
 * that may have underflowed gets the value NaN. */
int ebm_eisner_scaled_sums(const Sentences *sentences, double beta, double *values, double *marginals) {
  Arena arena = {0};
  volatile unsigned before = flush_subnormals();
  if (setjmp(arena.failure)) return restore_subnormals(before), free_arena(&arena, EBM_NO_MEMORY);
  sum_trees(SCALED, &arena, sentences, beta, values, marginals);
  restore_subnormals(before);
  return free_arena(&arena, EBM_OK);
}

/* The same in log space, where beta must be 1. Each sentence needs a tree. */
int ebm_eisner_log_sums(const Sentences *sentences, double beta, double *values, double *marginals) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  sum_trees(LOG_SPACE, &arena, sentences, beta, values, marginals);
  return free_arena(&arena, EBM_OK);
}

#endif
