/* One thread's part in bucket elimination: making an entry of a bucket's message on the way up, and passing the
 * marginals (masses) to the bucket's inputs on the way down. elimination_tables.cuh has the layout.
 *
 * All 32 lanes of a warp call these together, though they may work on different buckets.
 *
 * A bucket's inputs are its factors and its children's messages. A chunk is the CHUNK values of its variable that a
 * thread holds at once. Its shift is the minimum of its message. LAYERS is 1, or 2 to exclude given labels: layer 0
 * is then for the configurations that agree with those so far, and layer 1 for those that have differed. */
#ifndef EBM_ELIMINATION_PASSES_CUH
#define EBM_ELIMINATION_PASSES_CUH

#include "elimination_tables.cuh"

#define MAX_PEER_GROUPS 8           /* groups of lanes with one address, that a warp looks for */
#define MAX_UNCHECKED_THREADS 1024 /* a larger bucket reads its shift before each atomicMin, to cut contention */

/* A thread's work: one entry of the message of bucket `number`. */
struct Job {
  i64 number, entry;
  int lane;     /* among those that share the entry */
  bool is_idle; /* it only pads a bucket or a step, and has the entry 0 */
};

/* Finds the job by binary search, for a thread counted from the first of a step: some buckets that run in parallel. */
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

/* `warp_min` and `warp_sum`, for groups of lanes whose widths differ within the warp. */
INLINE real group_min(real x, int width) {
  for (int step = 1; __any_sync(FULL_MASK, step < width); step *= 2) {
    real other = __shfl_xor_sync(FULL_MASK, x, step);
    if (step < width) x = min_of(x, other);
  }
  return x;
}

template <class T> INLINE T group_sum(T x, int width) {
  for (int step = 1; __any_sync(FULL_MASK, step < width); step *= 2) {
    T other = __shfl_xor_sync(FULL_MASK, x, step);
    if (step < width) x += other;
  }
  return x;
}

/* Writes one entry of the message, by an online log-sum-exp over chunks of values, and lowers the bucket's shift. */
INLINE void pass_up(const Forest &forest, Job job) {
  const Bucket &bucket = forest.buckets[job.number];
  int lanes = (int)bucket.lanes, values = job.is_idle ? 0 : (int)bucket.values;
  real beta = beta_of(forest, bucket), minimum[LAYERS], lane_sums[LAYERS], lowest = INF;
  EACH_LAYER(layer) minimum[layer] = INF, lane_sums[layer] = 0;
  for (int first = job.lane; first < values; first += CHUNK * lanes) {
    Sums sums = sums_at(forest, job.number, job.entry, {first, lanes, values}, beta);
    EACH_LAYER(layer) {
      real before = minimum[layer];
      EACH_VALUE(j) minimum[layer] = min_of(minimum[layer], sums.energies[layer][j]);
      if (beta == INF) continue;
      lane_sums[layer] *= boltzmann(before, minimum[layer], beta);
      EACH_VALUE(j) lane_sums[layer] += boltzmann(sums.energies[layer][j], minimum[layer], beta);
    }
  }
  EACH_LAYER(layer) {
    real group_minimum = group_min(minimum[layer], lanes);
    real sum = group_sum(lane_sums[layer] * relative_probability(minimum[layer], group_minimum, beta), lanes);
    real energy = finish_soft_min(group_minimum, sum, beta);
    if (job.is_idle || job.lane) continue;
    forest.messages[LAYERS * bucket.message_at + layer * bucket.size + job.entry] = energy;
    lowest = min_of(lowest, energy);
  }
  int width = (int)min(bucket.threads, (i64)WARP);
  ordered found = as_ordered(group_min(lowest, width));
  ordered *shift = forest.shifts + job.number;
  if (job.is_idle || lane_number() & (width - 1)) return;
  if (bucket.threads <= MAX_UNCHECKED_THREADS || found < *(volatile ordered *)shift) atomicMin(shift, found);
}

/* Adds a chunk's masses to `target`, which has the stride `step` for the bucket's variable. With `may_collide`, which
 * must then hold for the whole warp, the atomics are warp-aggregated: lanes with the same address first add up. */
INLINE void scatter(double *target, i64 offset, i64 step, Chunk chunk, const double *masses, double scale,
                    bool may_collide) {
  double sums[CHUNK];
  EACH_VALUE(j) sums[j] = masses[j];
  if (may_collide) {
    i64 address = chunk.has(0) ? offset + chunk.first * step : -1;
    unsigned lane_bit = 1u << lane_number(), peers = lane_bit, left = FULL_MASK;
    for (int n = 0; n < MAX_PEER_GROUPS && left; n++) {
      unsigned alike = __ballot_sync(FULL_MASK, address == __shfl_sync(FULL_MASK, address, __ffs(left) - 1));
      if (alike & lane_bit) peers = alike;
      left &= ~alike;
    }
    /* The peers form a linked list, which is summed by pointer jumping. */
    for (int next = __ffs(peers & ~(lane_bit | (lane_bit - 1))) - 1; __any_sync(FULL_MASK, next >= 0);) {
      int from = next < 0 ? lane_number() : next;
      EACH_VALUE(j) {
        double other = __shfl_sync(FULL_MASK, sums[j], from);
        if (next >= 0) sums[j] += other;
      }
      next = __shfl_sync(FULL_MASK, next, from);
    }
    if (peers & (lane_bit - 1)) return;
  }
  EACH_VALUE(j) if (sums[j] != 0) atomicAdd(target + offset + chunk.value(j) * step, scale * sums[j]);
}

/* Adds a chunk's masses to the gradients of the tables and the weights of the bucket's factors. */
INLINE void pass_to_factors(const Forest &forest, Job job, Chunk chunk, const double *masses, double sample_weight,
                            const Gradient &gradient) {
  const Bucket &bucket = forest.buckets[job.number];
  bool has_warp = bucket.threads >= WARP;
  for (i64 n = bucket.first_factor; n < bucket.first_child; n++) {
    const Input input = forest.inputs[n];
    i64 at = forest.factor_at[input.source] + offset_in(forest, bucket, input, job.entry);
    double scale = forest.weights ? sample_weight * forest.weights[input.source] : sample_weight, mean = 0;
    scatter(gradient.energies, at, input.step, chunk, masses, scale, has_warp && input.is_contended);
    if (!gradient.weights) continue;
    EACH_VALUE(j) if (masses[j] != 0) mean += masses[j] * forest.energies[at + chunk.value(j) * input.step];
    if (has_warp) mean = warp_sum(mean);
    if (mean != 0 && !(has_warp && lane_number())) atomicAdd(gradient.weights + input.source, sample_weight * mean);
  }
}

/* Adds a chunk's masses to those of the children's messages. `both` is the mass of each value in all layers, and
 * `last` in the last. */
INLINE void pass_to_children(const Forest &forest, Job job, Chunk chunk, const Sums &sums, const double *both,
                             const double *last, double *masses) {
  const Bucket &bucket = forest.buckets[job.number];
  for (i64 n = bucket.first_child; n < bucket.input_end; n++) {
    const Input input = forest.inputs[n];
    i64 at = LAYERS * input.message_at + offset_in(forest, bucket, input, job.entry);
    bool may_collide = bucket.threads >= WARP && input.is_contended;
    double agrees[CHUNK], differs[CHUNK];
    EACH_VALUE(j) differs[j] = 0;
    if (LAYERS == 2) {
      real beta = beta_of(forest, bucket), shift = finite_or_zero(as_energy(forest.shifts[input.source]));
      EACH_VALUE(j) if (last[j] != 0) { /* The probability that this child differs, given that something does. */
        Layers child = layers_at(forest.messages + at + chunk.value(j) * input.step, input.size, shift, beta);
        differs[j] =
            child.agrees < INF ? last[j] * relative_probability(child.differs, sums.to_differ[j], beta) : both[j];
      }
      scatter(masses, at + input.size, input.step, chunk, differs, 1, may_collide);
    }
    EACH_VALUE(j) agrees[j] = both[j] - differs[j];
    scatter(masses, at, input.step, chunk, agrees, 1, may_collide);
  }
}

/* From the marginal of an entry of the message to those of the variable and of each input. `masses` is laid out like
 * the messages. Sums and ratios are in double, so that no mass is lost along a chain of buckets. */
INLINE void pass_down(const Forest &forest, Job job, double *masses, const double *sample_weights,
                      const Gradient &gradient) {
  const Bucket &bucket = forest.buckets[job.number];
  double sample_weight = sample_weights[bucket.sample], scales[LAYERS];
  int lanes = (int)bucket.lanes, values = sample_weight == 0 ? 0 : (int)bucket.values, end = job.is_idle ? 0 : values;
  bool is_one_chunk = values <= CHUNK * lanes; /* and so its sums are made only once */
  real beta = beta_of(forest, bucket), minimum[LAYERS];
  Sums sums;
  EACH_LAYER(layer) minimum[layer] = INF, scales[layer] = 0;
  for (int first = 0; first < values; first += CHUNK * lanes) {
    sums = sums_at(forest, job.number, job.entry, {first + job.lane, lanes, end}, beta);
    EACH_LAYER(layer) EACH_VALUE(j) minimum[layer] = min_of(minimum[layer], sums.energies[layer][j]);
  }
  EACH_LAYER(layer) minimum[layer] = group_min(minimum[layer], lanes);
  for (int first = 0; first < values; first += CHUNK * lanes) {
    if (!is_one_chunk) sums = sums_at(forest, job.number, job.entry, {first + job.lane, lanes, end}, beta);
    EACH_LAYER(layer) EACH_VALUE(j)
      scales[layer] += relative_probability(sums.energies[layer][j], minimum[layer], beta);
  }
  EACH_LAYER(layer) {
    double normaliser = group_sum(scales[layer], lanes), mass = layer == LAYERS - 1;
    if (!bucket.is_top) mass = masses[LAYERS * bucket.message_at + layer * bucket.size + job.entry];
    scales[layer] = normaliser > 0 ? mass / normaliser : 0;
  }
  for (int first = 0; first < values; first += CHUNK * lanes) {
    Chunk chunk = {first + job.lane, lanes, end};
    if (!is_one_chunk) sums = sums_at(forest, job.number, job.entry, chunk, beta);
    double both[CHUNK], last[CHUNK];
    EACH_VALUE(j) {
      both[j] = 0;
      EACH_LAYER(layer)
        both[j] += last[j] = scales[layer] * relative_probability(sums.energies[layer][j], minimum[layer], beta);
    }
    pass_to_children(forest, job, chunk, sums, both, last, masses);
    if (bucket.variable < 0) continue;
    bool may_collide = bucket.threads >= WARP && lanes <= MAX_PEER_GROUPS;
    scatter(gradient.energies, bucket.unary_at, 1, chunk, both, sample_weight / (int)bucket.mini_buckets, may_collide);
    if (gradient.has_tables) pass_to_factors(forest, job, chunk, both, sample_weight, gradient);
  }
}

#endif
