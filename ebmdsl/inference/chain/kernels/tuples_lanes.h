/* Scaled forward-backward (Rabiner 1989) over the tuples of higher-order chains, one sequence in each SIMD lane.
 * tuples.h has the terms: a step is a product for each middle m, from the oldest label a to the newest c.
 *
 * A *group* is up to LANES samples of about one length that have the same tables at each step. A `vec` holds one
 * tuple's number for all of them, so nothing is padded, and a message lists only the tuples that the tables let a path
 * reach. Messages are probabilities. A label's unary potential joins them only as that label is summed out, so that
 * confident unary energies make no entry small. A sample with an entry below MIN_SAFE may have underflowed. It gets the
 * value NaN, and the caller redoes it in log space. */
#ifndef EBM_CHAIN_TUPLES_LANES_H
#define EBM_CHAIN_TUPLES_LANES_H

#include "lanes.h"
#include "tuples.h"

/* Beyond these, or with fewer than a third of its lanes busy, a group is left to the passes on one sample. */
#define MAX_STAGES 64
#define MAX_LANE_BYTES (128 << 20)
/* The backward pass adds up the windows' marginals after this many steps, in square tiles of this size. */
#define STEPS_A_ROUND 16
#define TILE_SIDE 3

/* The tuples that a message lists, ascending. A tuple is numbered by its labels as digits, the oldest first. */
typedef struct {
  int64_t count;
  int32_t *tuples;
} Support;

/* The part of a step for one middle: a dense product from some oldest labels to some newest. */
typedef struct {
  int32_t middle, inputs, outputs;
} Slice;

/* A step through the transition table `link` and the window `window`, from the support `before`. The slices' inputs,
 * outputs and rows lie end to end. */
typedef struct {
  const Support *before, *after;
  int32_t link, window;
  int64_t slice_count, input_count, pair_count;
  Slice *slices;
  int32_t *sources, *oldest; /* for each input: its place in the message before, and its oldest label */
  real minimum;              /* of the energies */
  Row *potentials;           /* exp(-beta (energy - minimum)): a row for each input */
  Row *transpose;            /* a row for each output */
  vec *pairs; /* each slice's [inputs, outputs], rounded up to tiles: marginals that still lack their potential */
  int pending_rounds;
} Stage;

typedef struct {
  int64_t length, sample;
} Sized;

typedef struct {
  Tuples *tuples;
  Support start;
  Stage stages[MAX_STAGES];
  int stage_count;
  int64_t stage_bytes;
  /* The group in hand: its samples, longest first; each step's stage; and the most tuples in any of its messages. */
  const Sized *members;
  int64_t size, steps, widest;
  Buffer schedule, memory;
} Lanes;

INLINE int64_t whole_tiles(int64_t count) { return (count + TILE_SIDE - 1) / TILE_SIDE * TILE_SIDE; }

INLINE real stage_energy(const Stage *stage, const Tuples *tuples, int64_t a, int64_t m, int64_t b, int64_t c) {
  real energy = 0;
  if (stage->link != NO_TRANSITION) energy += transition_table(tuples->chains, stage->link)[b * tuples->labels + c];
  if (stage->window != NO_TRANSITION) energy += tuples->batch->windows[window_offset(tuples, stage->window, a, m) + c];
  return energy;
}

/* Lists the stage's slices and the tuples that they reach, with the energies in `potentials`. */
static Support list_slices(Stage *stage, Tuples *tuples) {
  const int64_t labels = tuples->labels, middles = tuples->middles, count = stage->before->count;
  Arena *arena = &tuples->arena;
  Support after = {0, ALLOC(arena, int32_t, middles * labels)};
  int32_t *places = ALLOC(arena, int32_t, middles * labels); /* in the message before, plus 1 */
  for (int64_t n = 0; n < count; n++) places[stage->before->tuples[n]] = (int32_t)n + 1;
  stage->slices = ALLOC(arena, Slice, middles), stage->potentials = ALLOC(arena, Row, count);
  stage->sources = ALLOC(arena, int32_t, count), stage->oldest = ALLOC(arena, int32_t, count);
  for (int32_t m = 0; m < middles; m++) {
    Slice slice = {m, 0, 0};
    int32_t *sources = stage->sources + stage->input_count, *oldest = stage->oldest + stage->input_count;
    Row *rows = stage->potentials + stage->input_count;
    for (int32_t a = 0; a < labels; a++)
      if (places[a * middles + m]) sources[slice.inputs] = places[a * middles + m] - 1, oldest[slice.inputs++] = a;
    for (int64_t c = 0, b = m % labels; c < labels; c++) {
      real least = INF;
      for (int j = 0; j < slice.inputs; j++) {
        const real energy = rows[j].at[slice.outputs] = stage_energy(stage, tuples, oldest[j], m, b, c);
        least = energy < least ? energy : least;
      }
      if (least < INF) after.tuples[after.count++] = (int32_t)(m * labels + c), slice.outputs++;
      if (least < stage->minimum) stage->minimum = least;
    }
    if (!slice.outputs) continue;
    stage->slices[stage->slice_count++] = slice, stage->input_count += slice.inputs;
    stage->pair_count += whole_tiles(slice.inputs) * whole_tiles(slice.outputs);
  }
  return after;
}

static void make_stage_potentials(Stage *stage, Tuples *tuples) {
  for (int64_t j = 0; j < stage->input_count; j++)
    EACH_VECTOR(v) stage->potentials[j].vectors[v] =
        exp_or_zero(vec_min(stage->minimum - stage->potentials[j].vectors[v], splat(0)) * tuples->beta);
  if (!tuples->unary_gradient) return;
  Row *rows = stage->potentials, *columns = stage->transpose = ALLOC(&tuples->arena, Row, stage->after->count);
  for (const Slice *slice = stage->slices; slice < stage->slices + stage->slice_count; slice++) {
    for (int j = 0; j < slice->inputs; j++)
      for (int k = 0; k < slice->outputs; k++) columns[k].at[j] = rows[j].at[k];
    rows += slice->inputs, columns += slice->outputs;
  }
  if (tuples->window_gradients) stage->pairs = ALLOC(&tuples->arena, vec, stage->pair_count);
}

/* The stage for these tables and this support, made on first use; or NULL if there are too many. Equal supports are one
 * object, so a chain with the same tables all along soon stays in one stage. */
static Stage *find_stage(Lanes *lanes, const Support *before, int32_t link, int32_t window) {
  Tuples *tuples = lanes->tuples;
  Stage *stage = lanes->stages;
  for (; stage < lanes->stages + lanes->stage_count; stage++)
    if (stage->before == before && stage->link == link && stage->window == window) return stage;
  const int64_t bytes = before->count * (int64_t)(whole_tiles(tuples->labels) * sizeof(vec) + 2 * sizeof(Row));
  if (lanes->stage_count == MAX_STAGES || lanes->stage_bytes + bytes > MAX_LANE_BYTES) return NULL;
  lanes->stage_bytes += bytes;
  *stage = (Stage){.before = before, .link = link, .window = window, .minimum = INF};
  Support *after = ALLOC(&tuples->arena, Support, 1);
  *after = list_slices(stage, tuples);
  stage->after = after;
  for (const Stage *other = lanes->stages; other < stage; other++)
    if (other->after->count == after->count &&
        !memcmp(other->after->tuples, after->tuples, after->count * sizeof(int32_t)))
      stage->after = other->after;
  make_stage_potentials(stage, tuples);
  lanes->stage_count++;
  return stage;
}

/* Whether the shorter sample has the same tables as the start of the longer. */
static int have_same_tables(const HigherOrderChains *batch, const Sized *longer, const Sized *shorter) {
  const int64_t first = batch->chains.starts[longer->sample], other = batch->chains.starts[shorter->sample];
  for (int64_t t = 1; t < shorter->length; t++)
    if (batch->chains.link_at[first + t] != batch->chains.link_at[other + t] ||
        batch->window_at[first + t] != batch->window_at[other + t])
      return 0;
  return 1;
}

/* Makes a group of the first few of `count` samples, which are sorted longest first. Returns whether that pays. */
static int form_group(Lanes *lanes, const Sized *samples, int64_t count) {
  Tuples *tuples = lanes->tuples;
  int64_t positions = lanes->steps = samples->length;
  lanes->members = samples, lanes->size = lanes->widest = 1;
  while (lanes->size < LANES && lanes->size < count && have_same_tables(tuples->batch, samples, samples + lanes->size))
    positions += samples[lanes->size++].length;
  if (lanes->size == 1 || 3 * positions < LANES * lanes->steps) return 0;
  Stage **schedule = RESERVE(&tuples->arena, &lanes->schedule, Stage *, lanes->steps);
  for (int64_t t = 0; t < lanes->steps; t++) {
    const int32_t link = table_into(tuples->chains->link_at, tuples->chains, samples->sample, t);
    const int32_t window = table_into(tuples->batch->window_at, tuples->chains, samples->sample, t);
    if (!(schedule[t] = find_stage(lanes, t ? schedule[t - 1]->after : &lanes->start, link, window))) return 0;
    if (schedule[t]->after->count > lanes->widest) lanes->widest = schedule[t]->after->count;
  }
  return !tuples->unary_gradient || lanes->steps * (lanes->widest + tuples->labels) * sizeof(vec) <= MAX_LANE_BYTES;
}

/* What the forward pass keeps of a step, followed by the unary potentials of its position and then by its message. */
typedef struct {
  vec inverse; /* 1 / the sum of the step's inputs, by which its message is still to be scaled */
  vec ending;  /* 1 / the total probability of the samples that end here, and 0 in the other lanes */
  vec unary[];
} TupleStep;

/* The memory of a group. Without a gradient only the last few steps are kept. */
typedef struct {
  int64_t kept_steps, step_vectors, round_vectors;
  vec *steps;
  vec *inputs, *backward; /* for each step of a round: the slices' inputs; and the backward message */
  vec *scratch;           /* a number for every tuple */
} GroupMemory;

static GroupMemory group_memory(Lanes *lanes) {
  Tuples *tuples = lanes->tuples;
  const int64_t rounds = tuples->unary_gradient ? STEPS_A_ROUND + 1 : 1;
  GroupMemory memory = {.kept_steps = tuples->unary_gradient ? lanes->steps : tuples->order + 1,
                        .step_vectors = 2 + tuples->labels + lanes->widest,
                        .round_vectors = (lanes->widest + TILE_SIDE) | 1}; /* odd, to spread over the cache's sets */
  const int64_t step_total = memory.kept_steps * memory.step_vectors, round_total = rounds * memory.round_vectors;
  const int64_t total = step_total + 2 * round_total + tuples->middles * tuples->labels;
  memory.steps = RESERVE(&tuples->arena, &lanes->memory, vec, total);
  memory.inputs = memory.steps + step_total, memory.backward = memory.inputs + round_total;
  memory.scratch = memory.backward + round_total;
  return memory;
}

INLINE TupleStep *tuple_step(const GroupMemory *memory, int64_t t) {
  return (TupleStep *)(memory->steps + t % memory->kept_steps * memory->step_vectors);
}

/* Each lane's offset into the unary energies at step t, or their end if it is idle. Returns the lanes that end at t. */
INLINE mask lane_offsets(int64_t *offsets, const Lanes *lanes, int64_t t) {
  const Chains *chains = lanes->tuples->chains;
  mask ends = {0};
  EACH_LANE(n) {
    const int is_busy = n < lanes->size && t < lanes->members[n].length;
    const int64_t at = is_busy ? chains->starts[lanes->members[n].sample] + t : chains->starts[chains->samples];
    offsets[n] = at * chains->labels;
    ends[n] = -(is_busy && t + 1 == lanes->members[n].length);
  }
  return ends;
}

/* Sets `scratch` for each tuple at step t to `scale` times its labels' unary potentials, which the message lacks. */
static void multiply_last_unaries(const GroupMemory *memory, const Tuples *tuples, int64_t t, vec scale) {
  vec *products = memory->scratch;
  int64_t count = 1;
  products[0] = scale;
  for (int64_t at = t; at > t - tuples->order && at >= 0; at--, count *= tuples->labels) {
    const vec *unary = tuple_step(memory, at)->unary;
    for (int64_t a = tuples->labels - 1; a >= 0; a--)
      for (int64_t rest = 0; rest < count; rest++) products[a * count + rest] = unary[a] * products[rest];
  }
}

/* What the message before step t is multiplied by, for each oldest label: its unary potential, and the scale. */
INLINE void input_factors(vec *factors, const GroupMemory *memory, const Tuples *tuples, int64_t t) {
  const vec inverse = t ? tuple_step(memory, t - 1)->inverse : splat(1);
  const vec *unary = t < tuples->order ? NULL : tuple_step(memory, t - tuples->order)->unary;
  factors[0] = inverse;
  for (int64_t a = 0; unary && a < tuples->labels; a++) factors[a] = unary[a] * inverse;
}

/* Sets the free energy of each lane's sample in `values`, or NaN where underflow may have cost a digit. */
static void forward_group(const Lanes *lanes, const GroupMemory *memory, double *values) {
  const Tuples *tuples = lanes->tuples;
  const int64_t labels = tuples->labels, end = tuples->chains->starts[tuples->chains->samples] * labels;
  const vec one = splat(1), *before = &one;
  vec factors[LANE_LABELS], inverse = one, worst = one; /* the least scaled entry or sum so far */
  double sums[LANES] = {0};
  EACH_LANE(n) values[n] = NAN;
  for (int64_t t = 0; t < lanes->steps && !should_stop(lanes->widest * labels * LANES); t++) {
    const Stage *stage = ((Stage **)lanes->schedule.memory)[t];
    TupleStep *here = tuple_step(memory, t);
    vec *message = here->unary + labels, *out = message, sum = splat(0), smallest = splat(INF);
    input_factors(factors, memory, tuples, t);
    for (int64_t number = 0, first = 0; number < stage->slice_count; number++) {
      const Slice slice = stage->slices[number];
      vec slice_sum = splat(0);
      for (int j = 0; j < slice.inputs; j++) {
        const vec entry = before[stage->sources[first + j]];
        smallest = vec_min(smallest, entry);
        slice_sum += memory->inputs[j] = entry * factors[stage->oldest[first + j]];
      }
      sum_product_lanes(out, memory->inputs, stage->potentials + first, slice.inputs, slice.outputs);
      sum += slice_sum, first += slice.inputs, out += slice.outputs;
    }
    worst = vec_min(vec_min(smallest * inverse, sum), worst);
    here->inverse = inverse = blend((mask)(sum >= splat(MIN_SAFE)), 1 / sum, splat(0));

    int64_t offsets[LANES];
    const mask ends = lane_offsets(offsets, lanes, t);
    vec minimum = splat(INF), total = one;
    load_transposed(factors, tuples->chains->unary, offsets, labels, end);
    for (int64_t c = 0; c < labels; c++) minimum = vec_min(minimum, factors[c]);
    for (int64_t c = 0; c < labels; c++) here->unary[c] = exp_or_zero((minimum - factors[c]) * tuples->beta);
    if (lanes_where(ends)) {
      multiply_last_unaries(memory, tuples, t, one);
      total = splat(0), smallest = splat(INF);
      for (int64_t n = 0; n < stage->after->count; n++)
        total += message[n] * memory->scratch[stage->after->tuples[n]], smallest = vec_min(smallest, message[n]);
      worst = blend(ends, vec_min(vec_min(smallest, total) * inverse, worst), worst);
    }
    const mask is_safe = (mask)(worst >= splat(MIN_SAFE));
    here->ending = blend(ends & is_safe, 1 / total, splat(0));
    const vec logarithm = vec_log(blend(is_safe, blend(ends, total, sum), one));
    EACH_LANE(n) sums[n] += (double)minimum[n] + stage->minimum - (double)logarithm[n] / tuples->beta;
    EACH_LANE_IN(n, lanes_where(ends & is_safe)) values[n] = sums[n];
    before = message;
  }
}

/* pairs[j][k] += the sum over `steps` of inputs[j] outputs[k], for a tile. A step's numbers are `stride` apart. */
INLINE void add_pair_tile(vec *pairs, int64_t columns, const vec *inputs, const vec *outputs, int steps,
                          int64_t stride) {
  vec sums[TILE_SIDE][TILE_SIDE];
  UNROLL for (int j = 0; j < TILE_SIDE; j++) UNROLL for (int k = 0; k < TILE_SIDE; k++) sums[j][k] = splat(0);
  for (int step = 0; step < steps; step++, inputs += stride, outputs += stride)
    UNROLL for (int j = 0; j < TILE_SIDE; j++) UNROLL for (int k = 0; k < TILE_SIDE; k++)
      sums[j][k] += inputs[j] * outputs[k];
  UNROLL for (int j = 0; j < TILE_SIDE; j++) UNROLL for (int k = 0; k < TILE_SIDE; k++)
    pairs[j * columns + k] += sums[j][k];
}

/* Adds the stage's marginals to the gradients of its window and its transition table, and clears them. */
static void flush_stage(Stage *stage, Tuples *tuples) {
  if (!stage->pending_rounds) return;
  const int64_t labels = tuples->labels;
  const int32_t *reached = stage->after->tuples;
  const vec *pairs = stage->pairs;
  for (int64_t number = 0, first = 0; number < stage->slice_count; number++) {
    const Slice slice = stage->slices[number];
    const int64_t columns = whole_tiles(slice.outputs), b = slice.middle % labels;
    for (int k = 0; k < slice.outputs; k++) {
      const int64_t c = reached[k] - slice.middle * labels;
      real of_link = 0;
      for (int j = 0; j < slice.inputs; j++) {
        const real marginal = stage->potentials[first + j].at[k] * sum_lanes(pairs[j * columns + k]) * tuples->scale;
        of_link += marginal;
        const int64_t row = window_offset(tuples, stage->window, stage->oldest[first + j], slice.middle);
        if (stage->window != NO_TRANSITION) tuples->window_gradients[row + c] += marginal;
      }
      if (stage->link != NO_TRANSITION)
        tuples->transition.gradients[(stage->link * labels + b) * labels + c] += of_link;
    }
    first += slice.inputs, reached += slice.outputs, pairs += whole_tiles(slice.inputs) * columns;
  }
  memset(stage->pairs, 0, stage->pair_count * sizeof(vec));
  stage->pending_rounds = 0;
}

/* Adds the marginals of the round's `steps`, which all have this stage. A tile may reach into the next slice's numbers,
 * and then fills entries of `pairs` that are never read. */
static void add_round(Stage *stage, Tuples *tuples, const GroupMemory *memory, int steps) {
  const vec *inputs = memory->inputs, *outputs = memory->backward;
  vec *pairs = stage->pairs;
  for (const Slice *slice = stage->slices; slice < stage->slices + stage->slice_count; slice++) {
    const int64_t columns = whole_tiles(slice->outputs);
    for (int j = 0; j < slice->inputs; j += TILE_SIDE, pairs += TILE_SIDE * columns)
      for (int k = 0; k < slice->outputs; k += TILE_SIDE)
        add_pair_tile(pairs + k, columns, inputs + j, outputs + k, steps, memory->round_vectors);
    inputs += slice->inputs, outputs += slice->outputs;
  }
  if (++stage->pending_rounds == STEPS_IN_A_SUM) flush_stage(stage, tuples);
}

/* One step back: sets the backward message `earlier` from `later`, the slices' `inputs` as the forward pass had them,
 * and the `marginals` of the label before. */
static void back_through_stage(vec *restrict earlier, vec *restrict inputs, vec *restrict marginals, const vec *later,
                               const vec *before, const vec *factors, const Stage *stage, int64_t labels) {
  vec products[LANE_LABELS];
  const Row *transpose = stage->transpose;
  if (stage->input_count < stage->before->count) memset(earlier, 0, stage->before->count * sizeof(vec));
  for (int64_t number = 0, first = 0; number < stage->slice_count; number++) {
    const Slice slice = stage->slices[number];
    vec sum = splat(0);
    sum_product_lanes(products, later, transpose, slice.outputs, slice.inputs);
    for (int j = 0; j < slice.inputs; j++, first++) {
      const vec factor = factors[stage->oldest[first]];
      inputs[first] = before[stage->sources[first]] * factor;
      earlier[stage->sources[first]] = products[j] * factor;
      sum += inputs[first] * products[j];
    }
    marginals[(uint32_t)slice.middle % (uint32_t)labels] += sum;
    later += slice.outputs, transpose += slice.outputs;
  }
}

/* Adds `weights`, divided by `tuples->scale`, times the marginals. A sample that underflowed must have the weight 0. A
 * tuple's marginal is its forward message times its backward one. */
static void backward_group(const Lanes *lanes, const GroupMemory *memory, vec weights) {
  Tuples *tuples = lanes->tuples;
  Stage **schedule = lanes->schedule.memory;
  const int64_t labels = tuples->labels, end = tuples->chains->starts[tuples->chains->samples] * labels;
  vec marginals[LANE_LABELS] = {0}, factors[LANE_LABELS], begun = splat(0); /* the weights of the lanes under way */
  int pending = 0;
  memset(memory->backward, 0, lanes->widest * sizeof(vec));
  for (int64_t t = lanes->steps - 1; !should_stop(2 * lanes->widest * labels * LANES); t--) {
    const TupleStep *here = tuple_step(memory, t);
    const Support *support = schedule[t]->after;
    vec *backward = memory->backward + pending * memory->round_vectors;
    int64_t offsets[LANES];
    const mask ends = lane_offsets(offsets, lanes, t);
    if (lanes_where(ends)) {
      multiply_last_unaries(memory, tuples, t, weights * here->ending);
      for (int64_t n = 0, row = 0; n < support->count; n++) {
        while (support->tuples[n] >= row + labels) row += labels;
        const vec last = memory->scratch[support->tuples[n]];
        backward[n] += last, marginals[support->tuples[n] - row] += last * here->unary[labels + n];
      }
      begun = blend(ends, weights, begun);
    }
    if (t % STEPS_A_ROUND == STEPS_A_ROUND - 1) { /* normalise again, since rounding would add up along a long chain */
      vec sum = splat(0);
      for (int64_t c = 0; c < labels; c++) sum += marginals[c];
      const vec correction = blend((mask)(sum != splat(0)), begun / sum, splat(0));
      for (int64_t n = 0; n < support->count; n++) backward[n] *= correction;
    }
    for (int64_t c = 0; c < labels; c++) marginals[c] *= tuples->scale;
    add_transposed(tuples->unary_gradient, marginals, offsets, labels, end);
    if (!t) return;
    memset(marginals, 0, labels * sizeof(vec));
    input_factors(factors, memory, tuples, t);
    back_through_stage(backward + memory->round_vectors, memory->inputs + pending * memory->round_vectors, marginals,
                       backward, tuple_step(memory, t - 1)->unary + labels, factors, schedule[t], labels);
    if (++pending < STEPS_A_ROUND && t > 1 && schedule[t - 1] == schedule[t]) continue;
    if (schedule[t]->pairs) add_round(schedule[t], tuples, memory, pending);
    memcpy(memory->backward, backward + memory->round_vectors, schedule[t]->before->count * sizeof(vec));
    pending = 0;
  }
}

static int longest_first(const void *left, const void *right) {
  const Sized *a = left, *b = right;
  return a->length != b->length ? (a->length < b->length ? 1 : -1) : (a->sample > b->sample) - (a->sample < b->sample);
}

/* Runs those samples whose value is NaN in groups, and sets the values that it can. With `weights` it also adds their
 * gradients. */
static void run_in_lanes(Tuples *tuples, double *values, const double *weights) {
  const Chains *chains = tuples->chains;
  if (chains->over != OVER_ALL || chains->samples < 2 || EBM_WIDTH > MAX_LANE_LABELS) return;
  Lanes *lanes = ALLOC(&tuples->arena, Lanes, 1);
  lanes->tuples = tuples, lanes->start = (Support){1, ALLOC(&tuples->arena, int32_t, 1)};
  Sized *samples = ALLOC(&tuples->arena, Sized, chains->samples);
  int64_t count = 0;
  for (int64_t sample = 0; sample < chains->samples; sample++)
    if (isnan(values[sample]) && length_of(chains, sample))
      samples[count++] = (Sized){length_of(chains, sample), sample};
  qsort(samples, count, sizeof *samples, longest_first);
  for (int64_t first = 0; first < count && !should_stop(samples[first].length); first += lanes->size) {
    if (!form_group(lanes, samples + first, count - first)) {
      lanes->size = 1;
      continue;
    }
    const GroupMemory memory = group_memory(lanes);
    double found[LANES];
    vec accepted = splat(0);
    forward_group(lanes, &memory, found);
    for (int n = 0; n < lanes->size; n++) {
      values[lanes->members[n].sample] = found[n];
      if (weights && !isnan(found[n])) accepted[n] = (real)(weights[lanes->members[n].sample] / tuples->scale);
    }
    if (!all_equal(accepted, 0)) backward_group(lanes, &memory, accepted);
  }
  for (int number = 0; number < lanes->stage_count; number++) flush_stage(&lanes->stages[number], tuples);
}

#endif
