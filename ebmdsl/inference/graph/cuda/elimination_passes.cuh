/* One thread's part in a bucket: making its message on the way up, and sharing out probability on the way down.
 * All 32 lanes of a warp call these together, though they may work on different buckets. */
#ifndef EBM_ELIMINATION_PASSES_CUH
#define EBM_ELIMINATION_PASSES_CUH

#include "elimination_tables.cuh"

#define MOST_CROWDS 8           /* that one warp looks for */
#define MOST_BLIND_THREADS 1024 /* in a bucket whose warps lower its shift without looking at it first */

struct Job {
  i64 number, entry;
  int lane;     /* among those that share the entry */
  bool is_idle; /* it only pads a bucket or a step, and has the entry 0 */
};

/* For a thread counted from the first of a step. */
INLINE Job job_of(const Forest &forest, i64 step, i64 thread) {
  i64 number = forest.steps[step], end = forest.steps[step + 1];
  thread += forest.first_threads[number];
  while (end - number > 1) {
    i64 middle = (number + end) / 2;
    if (forest.first_threads[middle] <= thread) number = middle;
    else end = middle;
  }
  thread -= forest.first_threads[number];
  int lanes = (int)forest.buckets[number].lanes;
  i64 entry = thread >> (__ffs(lanes) - 1);
  bool is_idle = entry >= forest.buckets[number].size;
  return {number, is_idle ? 0 : entry, (int)(thread & (lanes - 1)), is_idle};
}

/* `warp_min` and `warp_sum`, for runs of lanes whose widths differ within the warp. */
INLINE real least_of_lanes(real x, int width) {
  for (int step = 1; __any_sync(WHOLE_WARP, step < width); step *= 2) {
    real other = __shfl_xor_sync(WHOLE_WARP, x, step);
    if (step < width) x = lesser(x, other);
  }
  return x;
}

template <class T> INLINE T sum_of_lanes(T x, int width) {
  for (int step = 1; __any_sync(WHOLE_WARP, step < width); step *= 2) {
    T other = __shfl_xor_sync(WHOLE_WARP, x, step);
    if (step < width) x += other;
  }
  return x;
}

INLINE void pass_up(const Forest &forest, Job job) {
  const Bucket &bucket = forest.buckets[job.number];
  int lanes = (int)bucket.lanes, values = job.is_idle ? 0 : (int)bucket.values;
  real beta = beta_of(forest, bucket), least[LAYERS], odds[LAYERS], lowest = INF;
  EACH_LAYER(layer) least[layer] = INF, odds[layer] = 0;
  for (int first = job.lane; first < values; first += CHUNK * lanes) {
    Sums sums = sums_at(forest, job.number, job.entry, {first, lanes, values}, beta);
    EACH_LAYER(layer) {
      real before = least[layer];
      EACH_VALUE(j) least[layer] = lesser(least[layer], sums.energies[layer][j]);
      if (beta == INF) continue;
      odds[layer] *= odds_of(before, least[layer], beta);
      EACH_VALUE(j) odds[layer] += odds_of(sums.energies[layer][j], least[layer], beta);
    }
  }
  EACH_LAYER(layer) {
    real shared = least_of_lanes(least[layer], lanes);
    real total = sum_of_lanes(odds[layer] * share_of(least[layer], shared, beta), lanes);
    real energy = soft_least(shared, total, beta);
    if (job.is_idle || job.lane) continue;
    forest.messages[LAYERS * bucket.message_at + layer * bucket.size + job.entry] = energy;
    lowest = lesser(lowest, energy);
  }
  int width = (int)min(bucket.threads, (i64)WARP);
  ordered found = as_ordered(least_of_lanes(lowest, width));
  ordered *shift = forest.shifts + job.number;
  if (job.is_idle || lane_number() & (width - 1)) return;
  if (bucket.threads <= MOST_BLIND_THREADS || found < *(volatile ordered *)shift) atomicMin(shift, found);
}

/* Adds a chunk's masses to `target`, which has the stride `step` for the bucket's variable. With `may_crowd`, which
 * must then hold for the whole warp, the lanes that aim at the same entries first add up among themselves. */
INLINE void scatter(double *target, i64 offset, i64 step, Chunk chunk, const double *masses, double scale,
                    bool may_crowd) {
  double sums[CHUNK];
  EACH_VALUE(j) sums[j] = masses[j];
  if (may_crowd) {
    i64 aim = chunk.has(0) ? offset + chunk.first * step : -1;
    unsigned own = 1u << lane_number(), crowd = own, left = WHOLE_WARP;
    for (int n = 0; n < MOST_CROWDS && left; n++) {
      unsigned alike = __ballot_sync(WHOLE_WARP, aim == __shfl_sync(WHOLE_WARP, aim, __ffs(left) - 1));
      if (alike & own) crowd = alike;
      left &= ~alike;
    }
    /* A crowd is a list of lanes, and each round doubles the length of its links. */
    for (int next = __ffs(crowd & ~(own | (own - 1))) - 1; __any_sync(WHOLE_WARP, next >= 0);) {
      int from = next < 0 ? lane_number() : next;
      EACH_VALUE(j) {
        double other = __shfl_sync(WHOLE_WARP, sums[j], from);
        if (next >= 0) sums[j] += other;
      }
      next = __shfl_sync(WHOLE_WARP, next, from);
    }
    if (crowd & (own - 1)) return;
  }
  EACH_VALUE(j) if (sums[j] != 0) atomicAdd(target + offset + chunk.value(j) * step, scale * sums[j]);
}

INLINE void pass_to_factors(const Forest &forest, Job job, Chunk chunk, const double *masses, double sample_weight,
                            const Gradient &gradient) {
  const Bucket &bucket = forest.buckets[job.number];
  bool has_warp = bucket.threads >= WARP;
  for (i64 n = bucket.first_factor; n < bucket.first_child; n++) {
    const Input input = forest.inputs[n];
    i64 at = forest.factor_at[input.source] + offset_in(forest, bucket, input, job.entry);
    double scale = forest.weights ? sample_weight * forest.weights[input.source] : sample_weight, mean = 0;
    scatter(gradient.energies, at, input.step, chunk, masses, scale, has_warp && input.is_crowded);
    if (!gradient.weights) continue;
    EACH_VALUE(j) if (masses[j] != 0) mean += masses[j] * forest.energies[at + chunk.value(j) * input.step];
    if (has_warp) mean = warp_sum(mean);
    if (mean != 0 && !(has_warp && lane_number())) atomicAdd(gradient.weights + input.source, sample_weight * mean);
  }
}

/* `both` is the mass of each value in all layers, and `last` in the last. */
INLINE void pass_to_children(const Forest &forest, Job job, Chunk chunk, const Sums &sums, const double *both,
                             const double *last, double *masses) {
  const Bucket &bucket = forest.buckets[job.number];
  for (i64 n = bucket.first_child; n < bucket.input_end; n++) {
    const Input input = forest.inputs[n];
    i64 at = LAYERS * input.message_at + offset_in(forest, bucket, input, job.entry);
    bool may_crowd = bucket.threads >= WARP && input.is_crowded;
    double agrees[CHUNK], differs[CHUNK];
    EACH_VALUE(j) differs[j] = 0;
    if (LAYERS == 2) {
      real beta = beta_of(forest, bucket), shift = finite_or_zero(as_energy(forest.shifts[input.source]));
      EACH_VALUE(j) if (last[j] != 0) { /* The chance that this child differs, given that something does. */
        Pair child = pair_at(forest.messages + at + chunk.value(j) * input.step, input.size, shift, beta);
        differs[j] = child.agrees < INF ? last[j] * share_of(child.differs, sums.to_differ[j], beta) : both[j];
      }
      scatter(masses, at + input.size, input.step, chunk, differs, 1, may_crowd);
    }
    EACH_VALUE(j) agrees[j] = both[j] - differs[j];
    scatter(masses, at, input.step, chunk, agrees, 1, may_crowd);
  }
}

/* From the probability of an entry of the message to those of the variable and of each input. `masses` is laid out
 * like the messages. Odds are added up and divided in double, so that no mass is lost along a chain of buckets. */
INLINE void pass_down(const Forest &forest, Job job, double *masses, const double *sample_weights,
                      const Gradient &gradient) {
  const Bucket &bucket = forest.buckets[job.number];
  double sample_weight = sample_weights[bucket.sample], scales[LAYERS];
  int lanes = (int)bucket.lanes, values = sample_weight == 0 ? 0 : (int)bucket.values, end = job.is_idle ? 0 : values;
  bool is_one_chunk = values <= CHUNK * lanes; /* and so its sums are made only once */
  real beta = beta_of(forest, bucket), least[LAYERS];
  Sums sums;
  EACH_LAYER(layer) least[layer] = INF, scales[layer] = 0;
  for (int first = 0; first < values; first += CHUNK * lanes) {
    sums = sums_at(forest, job.number, job.entry, {first + job.lane, lanes, end}, beta);
    EACH_LAYER(layer) EACH_VALUE(j) least[layer] = lesser(least[layer], sums.energies[layer][j]);
  }
  EACH_LAYER(layer) least[layer] = least_of_lanes(least[layer], lanes);
  for (int first = 0; first < values; first += CHUNK * lanes) {
    if (!is_one_chunk) sums = sums_at(forest, job.number, job.entry, {first + job.lane, lanes, end}, beta);
    EACH_LAYER(layer) EACH_VALUE(j) scales[layer] += share_of(sums.energies[layer][j], least[layer], beta);
  }
  EACH_LAYER(layer) {
    double odds = sum_of_lanes(scales[layer], lanes), mass = layer == LAYERS - 1;
    if (!bucket.is_top) mass = masses[LAYERS * bucket.message_at + layer * bucket.size + job.entry];
    scales[layer] = odds > 0 ? mass / odds : 0;
  }
  for (int first = 0; first < values; first += CHUNK * lanes) {
    Chunk chunk = {first + job.lane, lanes, end};
    if (!is_one_chunk) sums = sums_at(forest, job.number, job.entry, chunk, beta);
    double both[CHUNK], last[CHUNK];
    EACH_VALUE(j) {
      both[j] = 0;
      EACH_LAYER(layer) both[j] += last[j] = scales[layer] * share_of(sums.energies[layer][j], least[layer], beta);
    }
    pass_to_children(forest, job, chunk, sums, both, last, masses);
    if (bucket.variable < 0) continue;
    bool may_crowd = bucket.threads >= WARP && lanes <= MOST_CROWDS;
    scatter(gradient.energies, bucket.own_at, 1, chunk, both, sample_weight / (int)bucket.pieces, may_crowd);
    if (gradient.has_tables) pass_to_factors(forest, job, chunk, both, sample_weight, gradient);
  }
}

#endif
