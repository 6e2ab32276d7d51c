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
  vec *by_end;                /* the transpose of `complete`, so that every inner loop runs along rows */
} Chart;

static Chart new_chart(Arena *arena, const Group *group) {
  int64_t cells = (group->words + 1) * group->stride;
  return (Chart){ALLOC(arena, vec, cells), ALLOC(arena, vec, cells), ALLOC(arena, vec, cells)};
}

/* The weight of the arc from a head to a dependent. The root is no dependent. */
INLINE vec arc(int semiring, const Group *group, int64_t head, int64_t dependent) {
  if (!dependent) return zero(semiring);
  return group->weights[(dependent - 1) * group->stride + head];
}

/* The end of the range of k for which complete spans from i to k and from k + 1 to j may lie beneath an arc. */
INLINE int64_t splits_end(const Group *group, int64_t i, int64_t j) { return i || group->all->is_multiroot ? j : 1; }

/* Both passes take this many right ends together, so that a long sentence's rows are fetched once for all of them. */
#define ENDS_AT_ONCE 8

/* Fills the spans between i and j. Under SCALED, a `floor` that is not 0 is added wherever an underflow could have
 * taken as much. */
INLINE void join_spans(int semiring, const Group *group, Chart chart, double floor, int64_t i, int64_t j) {
  const int64_t s = group->stride;
  vec *complete = chart.complete, *by_end = chart.by_end, *incomplete = chart.incomplete;
  vec beneath = complete[j * s + i + 1], first = beneath, rightward = zero(semiring), leftward = zero(semiring);
  for (int64_t k = i + 1; k < j; k++) {
    beneath = plus_product(semiring, beneath, complete[i * s + k], complete[j * s + k + 1]);
    rightward = plus_product(semiring, rightward, incomplete[i * s + k], by_end[j * s + k]);
    leftward = plus_product(semiring, leftward, incomplete[j * s + k], by_end[i * s + k]);
  }
  if (splits_end(group, i, j) < j) beneath = first;
  vec to_j = arc(semiring, group, i, j), to_i = arc(semiring, group, j, i);
  if (floor) beneath += floor, to_j += floor, to_i += floor;
  to_j = times(semiring, beneath, to_j), to_i = times(semiring, beneath, to_i);
  if (floor) to_j += floor, to_i += floor;
  incomplete[i * s + j] = to_j, incomplete[j * s + i] = to_i;
  complete[i * s + j] = by_end[j * s + i] = plus(semiring, rightward, to_j);
  complete[j * s + i] = by_end[i * s + j] = plus(semiring, leftward, to_i);
}

INLINE void fill_inside(int semiring, Arena *arena, const Group *group, Chart chart, double floor) {
  const int64_t s = group->stride, words = group->words;
  for (int64_t j = 0; j <= words; j++) {
    chart.complete[j * s + j] = chart.by_end[j * s + j] = one(semiring);
    chart.incomplete[j * s + j] = zero(semiring);
  }
  for (int64_t first = 1; first <= words; first += ENDS_AT_ONCE) {
    const int64_t last = first + ENDS_AT_ONCE <= words ? first + ENDS_AT_ONCE - 1 : words;
    leave_if_stopped(arena, (semiring == LOG_SPACE ? 75 : 2) * ENDS_AT_ONCE * last * last);
    for (int64_t i = last - 1; i >= 0; i--)
      for (int64_t j = i < first ? first : i + 1; j <= last; j++) join_spans(semiring, group, chart, floor, i, j);
  }
}

/* The sum over each lane's trees. */
INLINE vec totals(const Group *group, Chart inside) {
  vec found = splat(0);
  for (int lane = 0; lane < LANES; lane++) found[lane] = inside.complete[group->lanes[lane].words][lane];
  return found;
}

/* Runs the inside pass again where the sum was too small to trust, as it is for any very long sentence. Each weight is
 * multiplied by the factor by which the sum shrinks for each word, going by the longest beginning that was safe. A pass
 * that rounds up then shows whether underflow took anything. Returns the logarithms of the sums before that factor. */
static __attribute__((unused)) vec retry_inside(Arena *arena, Group *group, Chart chart, mask *is_safe) {
  vec rates = splat(0), words = splat(0);
  for (int64_t j = 1; j <= group->words; j++) {
    const vec own = logarithm(SCALED, chart.complete[j]);
    rates = blend((mask)(own > LEAST_SAFE_LOGARITHM), vec_min(-own / (double)j, splat(20)), rates);
  }
  const vec factors = 1 / exp_or_zero(-rates);
  for (int64_t m = 0; m < group->words; m++)
    for (int64_t h = 0; h <= group->words; h++) group->weights[m * group->stride + h] *= factors;
  for (int lane = 0; lane < LANES; lane++) words[lane] = group->lanes[lane].words;
  fill_inside(SCALED, arena, group, chart, 1e-290);
  const vec upper = totals(group, chart);
  fill_inside(SCALED, arena, group, chart, 0);
  const vec lower = totals(group, chart);
  *is_safe = (mask)(upper <= lower * (1 + 1e-13)) & (mask)(lower > 1e-250) & (mask)(upper < 1e250);
  return logarithm(SCALED, lower) - words * rates;
}

/* Passes the outside weight of the complete span from `head` to `end` on to its parts. */
INLINE void split_complete(int semiring, int64_t s, Chart inside, Chart outside, int64_t head, int64_t end) {
  const vec weight = plus(semiring, outside.complete[head * s + end], outside.by_end[end * s + head]);
  for (int64_t k = head < end ? head + 1 : end, last = head < end ? end : head - 1; k <= last; k++) {
    int64_t near = head * s + k, far = end * s + k;
    outside.incomplete[near] = plus_product(semiring, outside.incomplete[near], weight, inside.by_end[far]);
    outside.by_end[far] = plus_product(semiring, outside.by_end[far], weight, inside.incomplete[near]);
  }
}

/* Passes the outside weights of the spans between i and j on to their parts. */
INLINE void split_spans(int semiring, const Group *group, Chart inside, Chart outside, int64_t i, int64_t j) {
  const int64_t s = group->stride;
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

/* Runs the outside pass, and replaces the group's weights by the marginals. The outside weight of a complete span is
 * the sum of its two entries. Returns the lanes in which each word's marginals add up to 1. */
INLINE mask find_marginals(int semiring, Arena *arena, Group *group, Chart inside, Chart outside) {
  const int64_t s = group->stride, words = group->words;
  for (int64_t at = 0; at < (words + 1) * s; at++)
    outside.complete[at] = outside.by_end[at] = outside.incomplete[at] = zero(semiring);
  vec scale = inverse(semiring, totals(group, inside)), lengths = splat(0);
  for (int lane = 0; lane < LANES; lane++) {
    outside.complete[group->lanes[lane].words][lane] = scale[lane];
    lengths[lane] = group->lanes[lane].words;
  }
  for (int64_t last = words; last >= 1; last -= ENDS_AT_ONCE) {
    leave_if_stopped(arena, (semiring == LOG_SPACE ? 150 : 4) * ENDS_AT_ONCE * last * last);
    for (int64_t i = 0; i < last; i++)
      for (int64_t j = last; j > i && j > last - ENDS_AT_ONCE; j--) split_spans(semiring, group, inside, outside, i, j);
  }
  mask are_whole = (mask)(lengths > 0);
  for (int64_t m = 1; m <= words; m++) {
    vec excess = splat(-1);
    for (int64_t h = 0; h <= words; h++) {
      const vec weight = times(semiring, outside.incomplete[h * s + m], inside.incomplete[h * s + m]);
      group->weights[(m - 1) * s + h] = probability(semiring, weight);
      excess += weight;
    }
    if (semiring == SCALED) are_whole &= (mask)(excess * excess < 1e-22) | (mask)(lengths < (double)m);
  }
  return are_whole;
}

INLINE void sum_trees(int semiring, Arena *arena, const Sentences *sentences, double beta, double *values,
                      double *marginals) {
  Group group = open_groups(arena, sentences);
  Chart inside = new_chart(arena, &group), outside = marginals ? new_chart(arena, &group) : inside;
  while (next_group(&group)) {
    vec offset = prepare_weights(semiring, &group, beta);
    fill_inside(semiring, arena, &group, inside, 0);
    vec logarithms = logarithm(semiring, totals(&group, inside));
    mask is_safe = (mask)(logarithms > (semiring == SCALED ? LEAST_SAFE_LOGARITHM : -INF));
    if (semiring == SCALED && !(min_lanes(logarithms) > LEAST_SAFE_LOGARITHM))
      logarithms = retry_inside(arena, &group, inside, &is_safe);
    if (marginals) is_safe &= find_marginals(semiring, arena, &group, inside, outside);
    store_sums(&group, soft_minima(offset, logarithms, beta, is_safe), group.weights, values, marginals);
  }
}

/* The n below `count` with the least `first[n] + second[n]` in a lane; or with a `uniform` that is not negative,
 * one drawn by those energies. */
static int64_t pick(const vec *first, const vec *second, int64_t count, int lane, double uniform) {
  int64_t best = 0;
  double least = INF, total = 0;
  for (int64_t n = 0; n < count; n++) {
    double energy = first[n][lane] + second[n][lane];
    if (energy < least) least = energy, best = n;
  }
  if (uniform < 0) return best;
  for (int64_t n = 0; n < count; n++) total += exp(least - (first[n][lane] + second[n][lane]));
  total *= uniform;
  for (int64_t n = 0; n < count; n++)
    if ((total -= exp(least - (first[n][lane] + second[n][lane]))) < 0) return n;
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
    int64_t dependent = first + pick(chart.incomplete + head * s + first, chart.by_end + span.end * s + first,
                                     count, lane, seed ? uniform(*seed, steps++) : -1);
    heads[dependent - 1] = head;
    int64_t i = head < dependent ? head : dependent, j = head + dependent - i;
    int64_t k = i + pick(chart.complete + i * s + i, chart.complete + j * s + i + 1, splits_end(group, i, j) - i,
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
    fill_inside(MIN_SUM, &arena, &group, chart, 0);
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
    fill_inside(LOG_SPACE, &arena, &group, chart, 0);
    for (int lane = 0; lane < group.count; lane++)
      for (int64_t draw = 0; draw < count; draw++) {
        leave_if_stopped(&arena, 200 * group.words);
        int64_t *drawn = heads + draw * sentences->starts[sentences->count] + row_of(&group, lane, 0);
        trace_back(&group, chart, lane, seeds + group.lanes[lane].sentence * count + draw, stack, drawn);
      }
  }
  return free_arena(&arena, EBM_OK);
}

#include "../../arc_factored/sums.h"

#endif
