/* The best path of samples abreast; see lanes.h. It rounds and breaks ties as `energy_forward` and
 * `trace_back` do, so an answer does not depend on the samples beside it. */
#ifndef EBM_CHAIN_BEST_ABREAST_H
#define EBM_CHAIN_BEST_ABREAST_H

#include "lanes.h"

/* With more labels, passing over those that cannot win gains more. */
#define IS_BEST_ABREAST (EBM_WIDTH <= 48)

INLINE void min_sum_tile(vec *restrict out, const vec *in, const Row *table, int64_t labels, int64_t first, int size) {
  vec least[8];
  UNROLL for (int k = 0; k < size; k++) least[k] = splat(INF);
  for (int64_t j = 0; j < labels; j++)
    UNROLL for (int k = 0; k < size; k++) least[k] = lesser(least[k], in[j] + table[j].at[first + k]);
  UNROLL for (int k = 0; k < size; k++) out[first + k] = least[k];
}

INLINE void min_sum_abreast(vec *restrict out, const vec *in, const Row *table, int64_t labels) {
  int64_t first = 0;
  for (; first + 6 < labels; first += 8) min_sum_tile(out, in, table, labels, first, 8);
  for (; first < labels; first += 2) min_sum_tile(out, in, table, labels, first, 2);
}

/* Each step keeps `unlinked`, and then what leaves each label. A sample with no finite path gets the value NaN. */
static void min_forward_abreast(const Chains *chains, const Runs *runs, Link *link, vec *steps, double *values) {
  const int64_t labels = chains->labels, end = chains->starts[chains->samples] * labels;
  vec energies[ABREAST_WIDTH], arriving[ABREAST_WIDTH] = {0};
  Cursor cursor = first_cursor(runs);
  for (int64_t t = 0; t < runs->steps && !should_stop(labels * labels * LANES); t++, steps += 1 + labels) {
    advance(&cursor, chains, runs, t);
    load_abreast(energies, chains->unary, cursor.offsets, labels, end);
    if (t && chains->link_count) min_sum_abreast(arriving, steps - labels, link->energy, labels);
    const mask linked = (mask)((steps[0] = cursor.unlinked) == splat(0));
    vec floor = splat(INF), shift = splat(INF), *leaving = steps + 1;
    for (int64_t k = 0; k < labels; k++) floor = lesser(floor, energies[k]);
    for (int64_t k = 0; k < labels; k++)
      shift = lesser(leaving[k] = (vec)(linked & (mask)arriving[k]) + (energies[k] - floor), shift);
    for (int64_t k = 0; k < labels; k++) leaving[k] -= shift;
    for (unsigned lost = equal_lanes(shift, splat(INF)); lost; lost &= lost - 1)
      values[cursor.samples[__builtin_ctz(lost)]] = NAN;
  }
}

static void trace_back_abreast(const Chains *chains, const Runs *runs, Link *link, const vec *steps, int32_t *paths) {
  const int64_t labels = chains->labels, *starts = chains->starts, no_column = labels * EBM_WIDTH;
  const Row *columns = chains->link_count ? transposed(link, link->energy, labels) : NULL;
  vec onward[ABREAST_WIDTH] = {0};
  for (int64_t t = runs->steps - 1; t >= 0 && !should_stop(labels * LANES); t--) {
    const vec *step = steps + t * (1 + labels);
    vec least = splat(INF), best = splat(0), label = splat(0);
    for (int64_t k = 0; k < labels; k++, label += 1) {
      const vec option = step[1 + k] + onward[k];
      best = pick((mask)(option < least), label, best);
      least = lesser(option, least);
    }
    int64_t offsets[LANES];
    EACH_LANE(n) {
      const int64_t at = starts[runs->firsts[n]] + t;
      if (at < starts[runs->firsts[n + 1]]) paths[at] = (int32_t)best[n];
      offsets[n] = step[0][n] ? no_column : (int64_t)best[n] * EBM_WIDTH;
    }
    if (columns) load_abreast(onward, (const real *)columns, offsets, labels, no_column);
  }
}

/* Fills in `paths`, and sets `values` to 0 for the samples that have one. Returns 0 if there is no memory. */
static int best_abreast(const Chains *chains, const Runs *runs, Link *link, int32_t *paths, double *values) {
  vec *steps = allocate_lines(runs->steps * (1 + chains->labels) * sizeof(vec));
  if (!steps) return 0;
  if (chains->link_count) use_link(link, chains, 0);
  memset(values, 0, chains->samples * sizeof *values);
  min_forward_abreast(chains, runs, link, steps, values);
  trace_back_abreast(chains, runs, link, steps, paths);
  free(steps);
  return 1;
}

#endif
