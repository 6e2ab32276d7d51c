/* What the iterative methods share with their callers: the user's options, and for minima each sample's incumbent, the
 * best configuration so far, with its lower bound. Nothing here depends on the number of labels. */
#ifndef EBM_INCUMBENTS_H
#define EBM_INCUMBENTS_H

#include "configurations.h"

/* A summary of one sample; mirrors the Python class `Facts`. `scale` is the geometric mean of the factors' ranges, and
 * `floor` is the sum of all terms' minima. */
typedef struct {
  double is_forest, has_inf, scale, floor;
} Facts;

/* Mirrors the Python enum `Search`. */
enum { GAVE_UP, FOUND, NONE_EXISTS };

/* Mirrors the Python class `Effort`. 0 iterations, or a negative damping or tolerance, leave that to the method. */
typedef struct {
  int64_t iterations, is_parallel, polish;
  uint64_t seed;
  double damping, tolerance, seconds;
  const int8_t *cancelled; /* NULL, or a flag by which another thread may end the time early */
} Effort;

/* Mirrors the Python class `Incumbents`. `fixed` and `labels` are [variables], and the others [samples]. */
typedef struct {
  const int32_t *fixed;
  int32_t *labels;
  double *values, *bounds;
  double *unbeatable; /* an energy this low meets the bound, within rounding */
  int8_t *exact, *converged;
} Incumbents;

INLINE int is_late(const Effort *effort, double start) {
  if (effort->cancelled && __atomic_load_n(effort->cancelled, __ATOMIC_RELAXED)) return 1;
  return effort->seconds < INFINITY && seconds_now() - start > effort->seconds;
}

/* Marks a sample's value as exact. */
INLINE void settle(const Incumbents *best, int64_t sample) {
  best->bounds[sample] = best->values[sample], best->exact[sample] = best->converged[sample] = 1;
}

/* Puts the clamped labels in their places in `labels`, and keeps those if they are better. Returns whether they are. */
static __attribute__((noinline, unused)) int update_incumbent(const Graphs *graphs, int64_t sample, int32_t *labels,
                                                              const Incumbents *best) {
  const int64_t first = graphs->starts[sample], end = graphs->starts[sample + 1];
  for (int64_t v = first; v < end; v++) labels[v] = best->fixed[v] < 0 ? labels[v] : best->fixed[v];
  const double energy = energy_of(graphs, sample, labels);
  const int is_better = energy < best->values[sample];
  if (is_better || best->values[sample] == INFINITY)
    best->values[sample] = energy, memcpy(best->labels + first, labels + first, (end - first) * sizeof *labels);
  return is_better;
}

/* With a gap above this share of the tables' typical ranges, the relaxation of TRW-S says little. */
#define WIDE_GAP 0.01

INLINE int has_wide_gap(const Graphs *graphs, int64_t sample, const Facts *facts, const Incumbents *best) {
  const int64_t factors = graphs->factor_starts[sample + 1] - graphs->factor_starts[sample];
  return best->values[sample] - best->bounds[sample] > WIDE_GAP * facts[sample].scale * factors;
}

#endif
