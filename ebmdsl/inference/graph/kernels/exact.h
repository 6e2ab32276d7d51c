/* Variable elimination on factor graphs: the entry points for planning, (soft) minima, marginals and sampling.
 *
 * tables.h has the layout of a batch, and buckets.h that of a plan. `labels` is [variables], and `values` and `weights`
 * are [samples]. Each function runs on the calling thread.
 *
 * A plan is one sample's junction tree. A `Question` has the plans, the clamped labels (`fixed`), any labels to exclude
 * (`avoided`), and any variables that take a minimum whatever beta is (`minimised`). With `avoided`, messages have two
 * layers: for the configurations that agree with those labels so far, and for those that have differed. */
#ifndef EBM_EXACT_H
#define EBM_EXACT_H

#include "cutset.h"
#include "exact_traceback.h"

/* Searches for an elimination order, and fills `cost` with log2 of its messages' entries, its work and its induced
 * width. The search takes about `effort` steps at most. If the messages have at most `limit` entries, or `cap` allows
 * mini-buckets, `found` takes the address and the length of a plan, for `ebm_free`. */
int ebm_plan(const Shape *shape, double limit, double cap, double effort, double *cost, int64_t *found) {
  Arena arena = {0}, trial = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  if (setjmp(trial.failure)) return free_arena(&arena, free_arena(&trial, EBM_NO_MEMORY));
  Neighbours graph = find_neighbours(&arena, shape);
  int32_t *order = ALLOC(&arena, int32_t, graph.free_count);
  Cost best = best_order(&arena, &trial, &graph, limit, effort, order);
  cost[0] = best.bits, cost[1] = best.steps, cost[2] = best.width;
  if (best.bits <= log2(limit) || cap < INFINITY)
    found[0] = (intptr_t)build_plan(&arena, shape, order, graph.free_count, cap, found + 1);
  return free_arena(&arena, EBM_OK);
}

/* Marks in `held` the variables that each slice of a plan clamps, and gives the slices' plan as `ebm_plan` does. */
int ebm_slice(const Shape *shape, const Plan *plan, double small, int8_t *held, int64_t *found) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  found[0] = (intptr_t)sliced_plan(&arena, shape, plan, small, held, found + 1);
  return free_arena(&arena, EBM_OK);
}

/* Marks in `held` some variables that, once clamped, leave no message above 2^bits entries. */
int ebm_cutset(const Shape *shape, double bits, uint64_t seed, int8_t *held) {
  Arena arena = {0};
  if (setjmp(arena.failure)) return free_arena(&arena, EBM_NO_MEMORY);
  Neighbours graph = find_neighbours(&arena, shape);
  find_cutset(&arena, &graph, bits, seed, held);
  return free_arena(&arena, EBM_OK);
}

int ebm_free(void *memory) { return free(memory), EBM_OK; }

#define START_ELIMINATION(run, seconds)                                                                           \
  Elimination run = {.graphs = graphs, .question = question, .beta = beta, .deadline = seconds_now() + (seconds), \
                     .layers = question->avoided ? 2 : 1};                                                        \
  run.message_memory = (Buffer){question->workspace, question->workspace_bytes};                                  \
  if (setjmp(run.arena.failure)) return free_arena(&run.arena, EBM_NO_MEMORY)

/* Sets each sample's (soft) minimum, or NaN after `seconds`, and its best labels if any variable is minimised. `saved`,
 * unless it is NULL, takes all samples' messages for the backward pass, and has a cache line to spare.
 * `is_scaled` says which samples' messages are probabilities. */
int ebm_eliminate(const Graphs *graphs, const Question *question, double beta, double seconds, real *saved,
                  int8_t *is_scaled, int32_t *labels, double *values) {
  START_ELIMINATION(run, seconds);
  for (int64_t sample = 0, used = 0; sample < graphs->samples; sample++) {
    if (!question->plans[sample]) continue;
    open_sample(&run, sample);
    values[sample] = eliminate_sample(&run, saved ? MARGINALS : NOTHING, saved ? saved + used : NULL);
    is_scaled[sample] = run.is_scaled, used += run.plan->entries * run.layers;
    start_from_fixed(&run, labels);
    if (!(values[sample] < INF) || (beta < INFINITY && !question->minimised)) continue;
    if (run.layers == 2) trace_back_two_layers(&run, labels);
    else if (run.messages) trace_back(&run, NULL, labels);
    else trace_back_choices(&run, labels);
  }
  return free_arena(&run.arena, EBM_OK);
}

/* Adds the weighted marginals to `gradient`, and overwrites `saved`; without it, each sample is eliminated again. The
 * weight of a sample whose value is not finite must be 0. If time runs out, the weights become NaN. */
int ebm_eliminate_backward(const Graphs *graphs, const Question *question, double beta, double seconds, real *saved,
                           int8_t *is_scaled, int32_t *labels, double *weights, const Gradient *gradient) {
  START_ELIMINATION(run, seconds);
  for (int64_t sample = 0, used = 0; sample < graphs->samples; sample++) {
    if (!question->plans[sample]) continue;
    open_sample(&run, sample);
    if (saved) keep_messages(&run, saved + used), run.is_scaled = is_scaled[sample];
    used += run.plan->entries * run.layers;
    if (weights[sample] == 0) continue;
    if (!saved) eliminate_sample(&run, MARGINALS, NULL);
    else if (run.is_scaled) clear_sent(&run), place_in_segments(&run);
    const Bucket *root = bucket_of(run.plan, run.plan->bucket_count - 1);
    for (int64_t v = run.first; v < graphs->starts[sample + 1]; v++)
      if (question->fixed[v] >= 0) gradient->energies[graphs->value_starts[v] + question->fixed[v]] += weights[sample];
    for (int64_t n = 0; n < root->factor_count; n++) {
      int64_t f = run.first_factor + factors_of(root)[n];
      add_mass(graphs, gradient, f, entry_of(graphs, f, question->fixed), weights[sample]);
    }
    message_of(&run, root)[0] = 0, message_of(&run, root)[run.layers - 1] = 1;
    for (int64_t b = run.plan->bucket_count; b-- && !isnan(weights[sample]);) {
      if (run.has_segments) restore_segment(&run, b);
      if (run.layers == 2) pass_back_two_layers(&run, bucket_of(run.plan, b), labels, weights[sample], gradient);
      else pass_back_bucket(&run, bucket_of(run.plan, b), weights[sample], gradient);
      if (is_past_deadline(&run)) weights[sample] = NAN;
    }
  }
  return free_arena(&run.arena, EBM_OK);
}

/* Draws `count` configurations for each sample. Seeds are [count, samples], and labels [count, variables]. */
int ebm_draw(const Graphs *graphs, const Question *question, double beta, int64_t count, const uint64_t *seeds,
             int32_t *labels) {
  START_ELIMINATION(run, INFINITY);
  for (int64_t sample = 0; sample < graphs->samples; sample++) {
    if (!question->plans[sample]) continue;
    open_sample(&run, sample);
    int is_possible = eliminate_sample(&run, DRAWS, NULL) < INF;
    for (int64_t n = 0; n < count; n++) {
      int32_t *drawn = labels + n * graphs->starts[graphs->samples];
      start_from_fixed(&run, drawn);
      if (is_possible) trace_back(&run, seeds + n * graphs->samples + sample, drawn);
    }
  }
  return free_arena(&run.arena, EBM_OK);
}

#endif
