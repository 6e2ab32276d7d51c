/* Bucket elimination (Dechter 1999) on a batch of factor graphs, with the buckets of one level of the junction trees in
 * parallel. The upward pass makes the messages, and the downward pass gives marginals or labels.
 *
 * A step is some buckets of one level. A track is a sequence of steps, from the root down, with a barrier after each. A
 * stage is one launch, of one or more tracks. elimination_levels.py makes them, and elimination_tables.cuh has the
 * layout of the buckets. The including file defines LAYERS, CHUNK and MOST_THREADS.
 *
 * LAYERS is 1, or 2 to exclude given labels, and the answer is in a message's last layer. A bucket's floor is the
 * minimum of its variable's unary energies, and its shift that of its message. Both are subtracted to keep sums small.
 * A mass is the marginal probability of an entry of a message. */
#include "elimination_passes.cuh"
#include "elimination_traceback.cuh"

/* Asking for only one block on each multiprocessor keeps the compiler from spilling registers to fit two. */
#define STAGE_KERNEL KERNEL __launch_bounds__(MOST_THREADS, 1)

/* `parts` blocks share a track, and there is more than one only if it has a single step. */
#define STAGE_PARAMETERS i64 first_track, i64 track_count, i64 parts
#define THE_TRACK (first_track + blockIdx.x / (unsigned)parts % (unsigned)track_count)

/* A loop over `count` items by the threads of a track's blocks, padded so that warps are full. */
#define FOR_FULL_WARPS(i, count)                                                                                \
  for (i64 i = blockIdx.x % (unsigned)parts * (i64)blockDim.x + threadIdx.x, end_##i = (count) + lane_number(); \
       i < end_##i; i += parts * blockDim.x)

/* The threads that a step has work for. */
INLINE i64 threads_of(const Forest &forest, i64 step) {
  return forest.first_threads[forest.steps[step + 1]] - forest.first_threads[forest.steps[step]];
}

/* Sets each bucket's floor, and resets its shift. */
KERNEL ebm_open_buckets(i64 count, FOREST_PARAMETERS) {
  FOR_EACH(number, count) {
    const Bucket &bucket = ((const Bucket *)buckets)[number];
    real minimum = bucket.variable < 0 ? 0 : INF;
    for (i64 x = 0; x < bucket.values && bucket.variable >= 0; x++)
      minimum = min_of(minimum, energies[bucket.unary_at + x]);
    floors[number] = minimum, shifts[number] = as_ordered(INF);
  }
}

/* Makes the messages of a stage, from its deepest step up. */
STAGE_KERNEL ebm_pass_up(STAGE_PARAMETERS, FOREST_PARAMETERS) {
  const Forest forest = THE_FOREST;
  for (i64 track = THE_TRACK, step = tracks[track + 1]; step-- > tracks[track];) {
    FOR_FULL_WARPS(thread, threads_of(forest, step)) pass_up(forest, job_of(forest, step, thread));
    __syncthreads();
  }
}

/* A warp adds up the floors and shifts of a span, which is a range of one sample's buckets, and the root's message.
 * `places` has the buckets' numbers, sample by sample. A sample's spans add up to its soft minimum, less the terms
 * that read only clamped variables. */
KERNEL ebm_values(i64 count, const i64 *spans, FOREST_PARAMETERS, const i64 *places, double *sums) {
  FOR_EACH(thread, count * WARP) {
    const Span span = ((const Span *)spans)[thread / WARP];
    double sum = 0;
    for (i64 n = span.first + lane_number(); n < span.end; n += WARP) {
      const Bucket &bucket = ((const Bucket *)buckets)[places[n]];
      if (bucket.variable < 0) sum += messages[LAYERS * bucket.message_at + LAYERS - 1];
      else sum += (double)floors[places[n]] / bucket.mini_buckets + as_energy(shifts[places[n]]);
    }
    sum = warp_sum(sum);
    if (lane_number() == 0) sums[thread / WARP] = sum;
  }
}

/* Adds the weighted marginals. `masses` starts at 0. The weight of a sample whose value is not finite must be 0. */
STAGE_KERNEL ebm_pass_down(STAGE_PARAMETERS, FOREST_PARAMETERS, double *masses, const double *sample_weights,
                           GRADIENT_PARAMETERS) {
  const Forest forest = THE_FOREST;
  const Gradient gradient = THE_GRADIENT;
  for (i64 track = THE_TRACK, step = tracks[track]; step < tracks[track + 1]; step++) {
    FOR_FULL_WARPS(thread, threads_of(forest, step))
      pass_down(forest, job_of(forest, step, thread), masses, sample_weights, gradient);
    __syncthreads();
  }
}

/* Decodes or draws `labels`, [draws, variables], from the root down. The stage's blocks are repeated for each
 * `draws_per_block` draws. `seeds` is [draws, samples], or null for the best labels. With two layers there is one draw,
 * and `has_differed` starts at 0. */
STAGE_KERNEL ebm_trace_back(STAGE_PARAMETERS, FOREST_PARAMETERS, i64 draws_per_block, i32 lanes, i64 draws,
                            i64 variables, i64 samples, const i64 *starts, const u64 *seeds, i32 *labels,
                            i8 *has_differed) {
  const Forest forest = THE_FOREST;
  i64 first_draw = blockIdx.x / (parts * track_count) * draws_per_block;
  i64 block_draws = min(draws_per_block, draws - first_draw);
  for (i64 track = THE_TRACK, step = tracks[track]; step < tracks[track + 1]; step++) {
    i64 choices = (steps[step + 1] - steps[step]) * block_draws;
    FOR_FULL_WARPS(thread, choices * lanes) {
      i64 item = min(thread / lanes, choices - 1), number = steps[step] + item / block_draws;
      i64 draw = first_draw + item % block_draws;
      const Bucket &bucket = forest.buckets[number];
      bool is_idle = thread >= choices * lanes || bucket.is_later_mini_bucket;
      int lane = lane_number() & (lanes - 1), values = is_idle ? 0 : (int)bucket.values;
      int run = (values + lanes - 1) / lanes;
      i32 *drawn = labels + draw * variables;
      bool differs = LAYERS == 2 && (bucket.is_top || has_differed[number]);
      Choice choice = {number, drawn, lane * run, min(values, (lane + 1) * run), lanes, differs};
      real minimum;
      int label = best_label(forest, choice, minimum);
      if (seeds) {
        double quantile = uniform(seeds[draw * samples + bucket.sample], bucket.variable - starts[bucket.sample]);
        label = random_label(forest, choice, minimum, quantile);
      }
      if (is_idle || lane) continue;
      if (bucket.variable >= 0) drawn[bucket.variable] = label;
      if (differs) mark_children(forest, bucket, drawn, label, has_differed);
    }
    __syncthreads();
  }
}
