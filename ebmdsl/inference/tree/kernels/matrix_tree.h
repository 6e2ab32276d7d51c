/* The sum over all trees by the matrix-tree theorem, with one sentence in each SIMD lane: n^3 steps for n words.
 *
 * The Laplacian's determinant comes from Gaussian elimination in the form of Grassmann, Taksar and Heyman. A word's
 * pivot is the sum of its arcs to the heads that remain, and eliminating it passes its dependents on to those heads.
 * Nothing is subtracted, so the sum keeps its digits however nearly singular the Laplacian is.
 *
 * With a single root, the sum is the term that is linear in the root's arcs. So those count only in the last pivot,
 * which is word 1's. No pivot is then 0 if some tree has word 1 under the root.
 *
 * The marginals are the gradient of the logarithm, by a backward pass in place. */
#ifndef EBM_MATRIX_TREE_H
#define EBM_MATRIX_TREE_H

#include "../../arc_factored/lanes.h"

typedef struct {
  vec *matrix;   /* like `weights`: the factors of the elimination, and then the gradient for each weight */
  vec *inverses; /* [words]: of the pivots */
  vec *through;  /* [words + 1]: in the backward pass, the gradient for a row divided by its pivot */
} Elimination;

/* The first column that counts in the pivot of row k. */
INLINE int64_t first_in_pivot(const Group *group, int64_t k) { return k && !group->all->is_multiroot; }

/* Eliminates the words from the last to the first. Returns the logarithm of the sum, and says where that is safe. */
INLINE vec eliminate(int semiring, Arena *arena, const Group *group, Elimination work, mask *is_safe) {
  int64_t stride = group->stride;
  memcpy(work.matrix, group->weights, group->words * stride * sizeof(vec));
  for (int lane = 0; lane < LANES; lane++) /* the words that pad a lane hang from word 1, and change no sum */
    for (int64_t m = group->lanes[lane].words; m < group->words; m++)
      work.matrix[m * stride + 1][lane] = one(semiring)[0];
  vec total = splat(0);
  *is_safe = (mask)(total == 0);
  for (int64_t k = group->words - 1; k >= 0; k--) {
    leave_if_stopped(arena, (semiring == SCALED ? 1 : 50) * k * k);
    vec *restrict heads = work.matrix + k * stride, pivot = zero(semiring);
    for (int64_t h = first_in_pivot(group, k); h <= k; h++) pivot = plus(semiring, pivot, heads[h]);
    vec own = logarithm(semiring, pivot), scale = work.inverses[k] = inverse(semiring, pivot);
    total += own;
    if (semiring == SCALED) *is_safe &= (mask)(total > LEAST_SAFE_LOGARITHM) & (mask)(own > LEAST_SAFE_LOGARITHM);
    for (int64_t h = 0; h <= k; h++) heads[h] = times(semiring, heads[h], scale);
    int64_t m = 0;
    for (; m + 2 <= k; m += 2) {
      vec *restrict upper = work.matrix + m * stride, *restrict lower = upper + stride;
      vec upper_arc = upper[k + 1], lower_arc = lower[k + 1];
      for (int64_t h = 0; h <= k; h++) {
        upper[h] = plus_product(semiring, upper[h], upper_arc, heads[h]);
        lower[h] = plus_product(semiring, lower[h], lower_arc, heads[h]);
      }
    }
    if (m < k) {
      vec *restrict row = work.matrix + m * stride, arc = row[k + 1];
      for (int64_t h = 0; h <= k; h++) row[h] = plus_product(semiring, row[h], arc, heads[h]);
    }
  }
  return total;
}

/* For `count` rows from m on: replaces the arc to word k + 1 by its gradient, and adds to `through`. */
INLINE void pull_back_rows(int semiring, const Group *group, Elimination work, int64_t k, int64_t m, int count) {
  const vec *heads = work.matrix + k * group->stride;
  vec *rows = work.matrix + m * group->stride, arcs[4], sums[4];
  UNROLL for (int n = 0; n < count; n++) arcs[n] = rows[n * group->stride + k + 1], sums[n] = zero(semiring);
  for (int64_t h = 0; h <= k; h++) {
    vec through = work.through[h];
    UNROLL for (int n = 0; n < count; n++) {
      vec gradient = rows[n * group->stride + h];
      sums[n] = plus_product(semiring, sums[n], gradient, heads[h]);
      through = plus_product(semiring, through, gradient, arcs[n]);
    }
    work.through[h] = through;
  }
  UNROLL for (int n = 0; n < count; n++) rows[n * group->stride + k + 1] = sums[n];
}

/* Replaces the factors by the marginals. The gradient grows from the top left corner, a row and a column at a time. */
INLINE void find_marginals(int semiring, Arena *arena, const Group *group, Elimination work) {
  for (int64_t k = 0; k < group->words; k++) {
    leave_if_stopped(arena, (semiring == SCALED ? 2 : 100) * k * k);
    for (int64_t h = 0; h <= k; h++) work.through[h] = zero(semiring);
    int64_t m = 0;
    for (; m + 4 <= k; m += 4) pull_back_rows(semiring, group, work, k, m, 4);
    for (; m < k; m++) pull_back_rows(semiring, group, work, k, m, 1);
    vec *heads = work.matrix + k * group->stride, scale = work.inverses[k], rest = splat(1);
    for (int64_t h = 0; h <= k; h++) { /* less the expected number of arcs that pass through the word */
      if (semiring == SCALED) rest -= work.through[h] * heads[h];
      else rest -= exp_or_zero(-(work.through[h] + heads[h]));
    }
    for (int64_t h = 0; h <= k; h++) {
      if (h < first_in_pivot(group, k)) {
        heads[h] = times(semiring, work.through[h], scale);
      } else if (semiring == SCALED) {
        heads[h] = (work.through[h] + rest) * scale;
      } else {
        vec marginal = exp_or_zero(-(work.through[h] + heads[h])) + rest * exp_or_zero(-heads[h]);
        heads[h] = blend((mask)(marginal > 1e-300), scale - heads[h] - logarithm(SCALED, marginal), splat(INF));
      }
    }
    heads[k + 1] = zero(semiring);
  }
  for (int64_t m = 0; m < group->words; m++)
    for (int64_t at = m * group->stride, end = at + group->words; at <= end; at++)
      work.matrix[at] = probability(semiring, times(semiring, work.matrix[at], group->weights[at]));
}

INLINE void sum_trees(int semiring, Arena *arena, const Sentences *sentences, double beta, double *values,
                      double *marginals) {
  Group group = open_groups(arena, sentences);
  Elimination work = {ALLOC(arena, vec, group.words * group.stride), ALLOC(arena, vec, group.words),
                      ALLOC(arena, vec, group.words + 1)};
  while (next_group(&group)) {
    mask is_safe;
    vec offset = prepare_weights(semiring, &group, beta);
    vec logarithms = eliminate(semiring, arena, &group, work, &is_safe);
    if (marginals) find_marginals(semiring, arena, &group, work);
    store_sums(&group, soft_minima(offset, logarithms, beta, is_safe), work.matrix, values, marginals);
  }
}

#include "../../arc_factored/sums.h"

#endif
