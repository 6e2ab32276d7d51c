/* The entry points for sums over trees. The including file defines `sum_trees`, for its kind of tree and for each
 * semiring of lanes.h. */

/* Each sentence's soft minimum, and unless `marginals` is NULL those of its arcs. Both must start as zeros. A sentence
 * that may have underflowed, or that met a pivot of 0, gets the value NaN. */
int ebm_tree_scaled_sums(const Sentences *sentences, double beta, double *values, double *marginals) {
  Arena arena = {0};
  volatile unsigned before = flush_subnormals();
  if (setjmp(arena.failure)) return restore_subnormals(before), free_arena(&arena, EBM_NO_MEMORY);
  sum_trees(SCALED, &arena, sentences, beta, values, marginals);
  restore_subnormals(before);
  return free_arena(&arena, EBM_OK);
}

/* The same in log space, where beta must be 1. Each sentence needs a tree; for the matrix-tree theorem with a single
 * root, one that has word 1 under it. */
int ebm_tree_log_sums(const Sentences *sentences, double beta, double *values, double *marginals) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  sum_trees(LOG_SPACE, &arena, sentences, beta, values, marginals);
  return free_arena(&arena, EBM_OK);
}
