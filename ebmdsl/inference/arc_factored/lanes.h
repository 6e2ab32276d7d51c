/* Sentences of like length, one in each SIMD lane, and the semirings that the kernels of trees are written over.
 *
 * A *weight* is an element of the semiring: a rescaled probability for SCALED, and otherwise an energy. `semiring` is
 * always a constant, so that the compiler keeps only its branch. */
#ifndef EBM_TREE_LANES_H
#define EBM_TREE_LANES_H

#include "rows.h"

enum { SCALED, LOG_SPACE, MIN_SUM };

/* Under SCALED each word's weights add up to 1, so an underflow takes less than 1e-307 from the sum over all trees. If
 * the logarithm of that sum is above this, no digit of it is lost. */
#define LEAST_SAFE_LOGARITHM (-575.0)

INLINE vec zero(int semiring) { return splat(semiring == SCALED ? 0 : INF); }
INLINE vec one(int semiring) { return splat(semiring == SCALED); }

INLINE vec times(int semiring, vec a, vec b) {
  if (semiring == SCALED) return a * b;
  return a + b;
}

INLINE vec inverse(int semiring, vec a) {
  if (semiring == SCALED) return 1 / a;
  return -a;
}

static __attribute__((unused)) vec soft_plus(vec a, vec b) { return vec_soft_min(a, b, 1); }

/* sum + a b in the semiring. */
INLINE vec plus_product(int semiring, vec sum, vec a, vec b) {
  if (semiring == SCALED) return sum + a * b;
  if (semiring == MIN_SUM) return vec_min(sum, a + b);
  return soft_plus(sum, a + b);
}

INLINE vec plus(int semiring, vec a, vec b) { return plus_product(semiring, a, b, one(semiring)); }

/* The probability that a weight stands for, kept between 0 and 1. */
INLINE vec probability(int semiring, vec weight) {
  if (semiring != SCALED) return exp_or_zero(-vec_max(weight, splat(0)));
  return vec_min(vec_max(weight, splat(0)), splat(1));
}

/* A weight as a logarithm. Under SCALED, 0 and NaN give one that is below LEAST_SAFE_LOGARITHM. */
INLINE vec logarithm(int semiring, vec weight) {
  if (semiring != SCALED) return -weight;
  return vec_log(vec_min(vec_max(weight, splat(1e-300)), splat(1e300)));
}

typedef struct {
  int64_t words, sentence;
} Entry;

/* The sentences that are in the lanes at present. Spare lanes repeat the last one. */
typedef struct {
  const Sentences *all;
  Entry *queue; /* all sentences that have words, the shortest first */
  int64_t queued, taken;
  int count;     /* of the lanes that are not spare */
  int64_t words; /* of the longest */
  int64_t stride;
  Entry lanes[LANES];
  vec *weights; /* [words, stride], laid out as a sentence's energies; zero for an arc that a lane lacks */
} Group;

static int by_length(const void *first, const void *second) {
  const Entry *a = first, *b = second;
  return a->words != b->words ? (a->words > b->words ? 1 : -1) : (a->sentence > b->sentence ? 1 : -1);
}

/* A group that has yet to take its first sentences. Its `words` and `stride` are the largest that it will have. */
static Group open_groups(Arena *arena, const Sentences *sentences) {
  Group group = {.all = sentences, .queue = ALLOC(arena, Entry, sentences->count), .words = most_words(sentences)};
  for (int64_t sentence = 0; sentence < sentences->count; sentence++)
    if (words_in(sentences, sentence)) group.queue[group.queued++] = (Entry){words_in(sentences, sentence), sentence};
  qsort(group.queue, group.queued, sizeof(Entry), by_length);
  group.stride = padded(group.words + 1) + 1; /* odd, so that a column does not fall into a few sets of the cache */
  group.weights = ALLOC(arena, vec, group.words * group.stride);
  return group;
}

INLINE int64_t row_of(const Group *group, int lane, int64_t word) {
  return group->all->starts[group->lanes[lane].sentence] + word;
}

/* Takes the next sentences, and fills `weights` with their energies. Returns 0 if none is left. */
static int next_group(Group *group) {
  int64_t left = group->queued - group->taken;
  if (!left) return 0;
  group->count = left < LANES ? left : LANES;
  for (int lane = 0; lane < LANES; lane++)
    group->lanes[lane] = group->queue[group->taken + (lane < group->count ? lane : group->count - 1)];
  group->taken += group->count;
  group->words = group->lanes[LANES - 1].words;
  group->stride = padded(group->words + 1) + 1;
  for (int64_t m = 0; m < group->words; m++) {
    const double *rows[LANES];
    int64_t columns[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      int has_word = m < group->lanes[lane].words;
      rows[lane] = group->all->energies + row_of(group, lane, has_word ? m : 0) * group->all->width;
      columns[lane] = has_word ? group->lanes[lane].words + 1 : 0;
    }
    vec *row = group->weights + m * group->stride, tile[LANES];
    for (int64_t h = 0; h <= group->words; h += LANES) {
      UNROLL for (int lane = 0; lane < LANES; lane++) tile[lane] = load_energies(rows[lane], h, columns[lane]);
      transpose_square(tile);
      UNROLL for (int n = 0; n < LANES; n++) row[h + n] = tile[n];
    }
    row[m + 1] = splat(INF);
  }
  return 1;
}

/* Turns the energies into probabilities that add up to 1 for each word. Returns the sum of the words' soft minima. */
static __attribute__((unused)) vec rescale(Group *group, double beta) {
  vec offset = splat(0);
  for (int64_t m = 0; m < group->words; m++) {
    vec *row = group->weights + m * group->stride, least = splat(INF), sum = splat(0);
    for (int64_t h = 0; h <= group->words; h++) least = vec_min(least, row[h]);
    for (int64_t h = 0; h <= group->words; h++) sum += row[h] = exp_or_zero((least - row[h]) * beta);
    vec scale = 1 / vec_max(sum, splat(1));
    for (int64_t h = 0; h <= group->words; h++) row[h] *= scale;
    offset += blend((mask)(least < INF), vec_finish_soft_min(least, sum, beta), splat(0));
  }
  return offset;
}

/* Writes the lanes' values, and their marginals if those are wanted. `found` is laid out like `weights`. A lane whose
 * value is NaN gets no marginals. */
static __attribute__((unused)) void store_sums(const Group *group, vec sums, const vec *found, double *values,
                                               double *marginals) {
  for (int lane = 0; lane < group->count; lane++) values[group->lanes[lane].sentence] = sums[lane];
  for (int64_t m = 0; marginals && m < group->words; m++) {
    double *rows[LANES];
    int64_t columns[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      int is_stored = lane < group->count && m < group->lanes[lane].words && sums[lane] == sums[lane];
      rows[lane] = marginals + row_of(group, lane, is_stored ? m : 0) * group->all->width;
      columns[lane] = is_stored ? group->lanes[lane].words + 1 : 0;
    }
    for (int64_t h = 0; h <= group->words; h += LANES) {
      vec tile[LANES];
      UNROLL for (int n = 0; n < LANES; n++) tile[n] = found[m * group->stride + h + n];
      transpose_square(tile);
      UNROLL for (int lane = 0; lane < LANES; lane++)
        if (h < columns[lane]) store_first(rows[lane] + h, tile[lane], columns[lane] - h);
    }
  }
}

/* Where a kernel's sums start: the offset that `rescale` gives, or 0 in a semiring of energies. */
INLINE vec prepare_weights(int semiring, Group *group, double beta) {
  if (semiring == SCALED) return rescale(group, beta);
  return splat(0);
}

/* The soft minima, from the offset that `rescale` gave and the logarithms of the sums. NaN where `is_safe` is false. */
INLINE vec soft_minima(vec offset, vec logarithms, double beta, mask is_safe) {
  return blend(is_safe, offset - logarithms / beta, splat(NAN));
}

#endif
