/* A quicker upward pass of bucket elimination, for plans whose buckets are large.
 *
 * Fresh pages cost more than the arithmetic on them. So each message's memory is recycled once its parent has read it.
 * For the way back, min-sum keeps only `choices`: for each entry of a message, a bit for each value but the first,
 * which says whether it beat all values before it. Sum-product keeps a few messages as checkpoints, from which the
 * downward pass makes the others again.
 *
 * Sum-product works on scaled probabilities, and so needs no exp or log for each entry. Each message's range is known,
 * which bounds every product. If one could underflow, the pass gives up, and the caller works in log space.
 *
 * A tile is [values of the bucket's variable, row]; exact_tables.h has the details. */
#ifndef EBM_EXACT_WIDE_H
#define EBM_EXACT_WIDE_H

#include "exact_tables.h"

#define WIDE_ENTRIES 64 /* in an average message */
#define SMALLEST_PRODUCT ((real)(EBM_DOUBLE ? 1e-300 : 1e-34))
#define LARGEST_PRODUCT ((real)(EBM_DOUBLE ? 1e30 : 1e8))
/* A message of over ALWAYS_SCALED entries is scaled only once its largest is this many times above or below 1. */
#define MOST_DRIFT 256
#define ALWAYS_SCALED 1024
#define GAPS_TRIED 32
#ifndef LEAST_SEGMENTED_BYTES /* the sanitizers' builds define it, to keep their graphs small */
#define LEAST_SEGMENTED_BYTES (32 << 20) /* the C library keeps less than this for its next use */
#endif
#define OUT_OF_RANGE (-INFINITY)

#if VECTOR_BYTES / (4 + 4 * EBM_DOUBLE) > 8
typedef uint16_t Choices; /* a bit for each lane */
#else
typedef uint8_t Choices;
#endif

/* Whether this file's pass can serve the sample, and is worth it. */
static int is_wide(const Elimination *run) {
  const Graphs *graphs = run->graphs;
  const Plan *plan = run->plan;
  if (run->layers == 2 || run->question->minimised || plan->entries < WIDE_ENTRIES * plan->bucket_count) return 0;
  double steps = 0, table_entries = 0;
  for (int64_t b = 0; b < plan->bucket_count; b++) {
    if (bucket_of(plan, b)->mini_buckets > 1) return 0;
    steps += (double)bucket_of(plan, b)->size * values_of(run, bucket_of(plan, b));
  }
  if (run->beta == INFINITY) return steps / LANES * sizeof(Choices) < plan->entries * sizeof(real);
  for (int64_t f = run->first_factor; f < graphs->factor_starts[run->sample + 1]; f++) {
    double size = 1;
    for (int64_t slot = graphs->slot_starts[f]; slot < graphs->slot_starts[f + 1]; slot++)
      size *= graphs->counts[graphs->scopes[slot]];
    table_entries += size;
  }
  return 2 * table_entries < steps;
}

INLINE const Sent *sent_by_child(const Elimination *run, const Bucket *bucket, int64_t n) {
  return run->sent + bucket_of(run->plan, children_of(bucket)[n])->variable + 1;
}

/* A message's entries, to a whole vector and then one more. */
INLINE int64_t padded_size(const Bucket *bucket) { return ((bucket->size + LANES - 1) / LANES + 1) * LANES; }

/* Places a message in the lowest gap that holds it among the highest few live ones, or else above them all. */
static void place_message(Elimination *run, const Bucket *bucket, Sent *sent) {
  Sent *above = &run->top, *other = above->below;
  for (int n = 0; n < GAPS_TRIED && other->below; n++, other = other->below)
    if (other->message - other->below->end >= padded_size(bucket)) above = other;
  sent->above = above, sent->below = above->below;
  sent->below->above = sent, above->below = sent;
  sent->message = sent->below->end, sent->end = sent->message + padded_size(bucket);
}

INLINE void recycle_message(const Sent *sent) { sent->above->below = sent->below, sent->below->above = sent->above; }

static void clear_sent(Elimination *run) {
  const int64_t count = run->graphs->starts[run->sample + 1] - run->first + 1;
  run->sent = memset(RESERVE(&run->arena, &run->sent_memory, Sent, count), 0, count * sizeof(Sent));
}

INLINE Sent *sent_by(const Elimination *run, int64_t bucket) {
  return run->sent + bucket_of(run->plan, bucket)->variable + 1;
}

/* For probabilities that are kept for a downward pass, and take much memory. It cuts the buckets into segments, whose
 * messages all take the first part of that memory in turn. Only a checkpoint, whose parent is in a later segment, has
 * a place of its own. Both parts then grow as the square root of the whole. */
static void place_in_segments(Elimination *run) {
  const Plan *plan = run->plan;
  if (plan->entries * sizeof(real) < LEAST_SEGMENTED_BYTES) return;
  double largest = 0;
  for (int64_t b = 0; b < plan->bucket_count; b++) largest = fmax(largest, bucket_of(plan, b)->size);
  int64_t shared = 0, checkpoints = 0;
  for (int64_t b = 0, segment = 0, used = 0; b < plan->bucket_count; b++) {
    const Bucket *bucket = bucket_of(plan, b);
    if (used + bucket->size > 1.5 * sqrt(largest * plan->entries)) segment++, used = 0;
    sent_by(run, b)->segment = segment, used += padded_size(bucket), shared = used > shared ? used : shared;
    for (int64_t n = 0; n < bucket->child_count; n++) {
      Sent *child = sent_by(run, children_of(bucket)[n]);
      child->is_checkpoint = child->segment != segment;
      checkpoints += child->is_checkpoint ? padded_size(bucket_of(plan, children_of(bucket)[n])) : 0;
    }
  }
  if (2 * (shared + checkpoints) > plan->entries) return;
  real *next[2] = {run->messages, run->messages + shared};
  for (int64_t b = 0; b < plan->bucket_count; b++) {
    Sent *sent = sent_by(run, b);
    if (b && sent->segment != sent_by(run, b - 1)->segment) next[0] = run->messages;
    sent->message = next[sent->is_checkpoint], next[sent->is_checkpoint] += padded_size(bucket_of(plan, b));
    sent->low = sent->high = 1; /* for a checkpoint in another call, whose range has been checked */
  }
  run->messages = NULL, run->has_segments = 1;
}

/* Bounds on a product of probabilities, unless it is 0, and on the product of any of its factors. */
typedef struct {
  double low, high;
} Range;

/* The least finite one of weight * energies. Narrows `range` for their probabilities relative to it. */
static real least_energy(const Elimination *run, const real *energies, int64_t size, real weight, Range *range) {
  real least = INF, most = -INF;
  for (int64_t at = 0; at < size; at++) {
    real energy = weight * energies[at];
    least = energy < least ? energy : least, most = energy > most && energy < INF ? energy : most;
  }
  if (least < INF) range->low *= exp(run->beta * ((double)least - most));
  return least;
}

/* Gives the bucket's factors tables of probabilities, whose largest is 1. Returns the energy that this takes off. */
static double scale_factors(Elimination *run, Range *range) {
  int64_t total = 0;
  double taken = 0;
  Input *end = run->inputs;
  for (; end < run->inputs + run->input_count && end->factor >= 0; end++) total += end->size;
  real *to = RESERVE(&run->arena, &run->probabilities, real, total), beta = run->beta;
  for (Input *input = run->inputs; input < end; input->values = to, to += input++->size) {
    real least = least_energy(run, input->values, input->size, input->weight, range);
    for (int64_t at = 0, left = input->size; left > 0; at += LANES, left -= LANES)
      store_first(to + at, exp_or_zero((least - input->weight * load_first(input->values + at, left)) * beta), left);
    taken += least;
  }
  return taken;
}

/* One tile's elimination. Value x has the row `tile[x]`, with `scalars[x]` and its row of `last` still to be added. */
typedef struct {
  const vec *tile;
  const real *scalars;
  const Input *last;
  real *out;
  Choices *choices;
  vec low, negated_high; /* of what has been written; as in `Sent` */
} Reduction;

/* It reads and writes whole vectors, so a vector's worth of memory must follow each message. What it writes past a row
 * is either replaced later or never read. */
INLINE void reduce_rows(const Elimination *run, Reduction *reduction, int64_t values, int is_permuted, int is_scaled) {
  const int64_t vectors = run->row_vectors, step = reduction->last->step, tail = run->row_length % LANES;
  const real *from = reduction->last->values + reduction->last->at, *scalars = reduction->scalars;
  const vec *tile = reduction->tile, shift = splat(reduction->last->shift);
  const vec first_scalars[] = {splat(scalars[0]), splat(scalars[values > 1])};
  const int32_t *windows = reduction->last->windows;
  const Permutation *permutations = reduction->last->permutations;
  vec low = reduction->low, negated_high = reduction->negated_high;
  real *out = reduction->out;
  Choices *choices = reduction->choices;
  for (int64_t v = 0; v < vectors; v++) {
    const real *row = from + (is_permuted ? windows[v] : v * LANES);
    Permutation permutation = {0};
    if (is_permuted) permutation = permutations[v];
    vec total = splat(0);
    _Pragma("GCC unroll 2") for (int64_t x = 0; x < values; x++) {
      vec entries = load_unaligned(row + x * step), scalar = splat(scalars[x]), before = total;
      if (is_permuted) entries = permute(entries, permutation);
      if (__builtin_constant_p(values)) scalar = first_scalars[x];
      if (is_scaled) {
        total += tile[x * vectors + v] * scalar * entries;
        continue;
      }
      total = tile[x * vectors + v] + scalar + (entries - shift);
      if (x) total = vec_min(total, before), *choices++ = ~equal_lanes(total, before);
    }
    memcpy(out + v * LANES, &total, sizeof total);
    if (__builtin_expect(tail && v == vectors - 1, 0))
      total = blend((mask)(lane_numbers() < (lane_bits)tail), total, splat(total[0]));
    if (is_scaled) negated_high = vec_min(-total, negated_high), total = (vec)((mask)total | (mask)(total == 0));
    low = vec_min(total, low); /* which passes over the NaN that stands for 0 */
  }
  reduction->low = low, reduction->negated_high = negated_high;
  reduction->out += run->row_length, reduction->choices = choices;
}

/* A function for each case keeps the loop's values in registers. */
#define DEFINE_REDUCERS(name, is_permuted, is_scaled)                                                              \
  static void name##_two(const Elimination *run, Reduction *r) { reduce_rows(run, r, 2, is_permuted, is_scaled); } \
  static void name(const Elimination *run, Reduction *r) { reduce_rows(run, r, run->values, is_permuted, is_scaled); }
DEFINE_REDUCERS(minimise, 0, 0)
DEFINE_REDUCERS(minimise_permuted, 1, 0)
DEFINE_REDUCERS(sum_out, 0, 1)
DEFINE_REDUCERS(sum_out_permuted, 1, 1)

/* By `is_scaled`, whether the last input is PERMUTED, and whether there are two values. */
static void (*const REDUCERS[2][2][2])(const Elimination *, Reduction *) = {
    {{minimise, minimise_two}, {minimise_permuted, minimise_permuted_two}},
    {{sum_out, sum_out_two}, {sum_out_permuted, sum_out_permuted_two}}};

/* Writes the whole message. Inputs that are constant along a row are added up as scalars, and one message is read
 * during the reduction, so a typical bucket makes a single pass. `base` is followed by room for a tile and a row.
 * Returns 0 if time ran out. */
static int reduce_tiles(Elimination *run, const Bucket *bucket, vec *base, Reduction *reduction) {
  const Input *end = run->inputs + run->input_count;
  vec *tile = base + run->values * run->row_vectors, *neutral = tile + run->values * run->row_vectors;
  real *scalars = RESERVE(&run->arena, &run->scalars, real, run->values);
  const Input nothing = {.values = (real *)neutral, .form = CONTIGUOUS}, *last = &nothing;
  for (const Input *input = run->inputs; input < end; input++)
    if (input->varies && input->factor < 0 && (input->form == CONTIGUOUS || input->has_all_windows)) last = input;
  for (int64_t v = 0; v < run->row_vectors && last == &nothing; v++) neutral[v] = splat(run->is_scaled);
  reduction->scalars = scalars, reduction->last = last;
  for (int64_t at = 0, tiles = 0; at < bucket->size; at += run->row_length, next_tile(run, bucket)) {
    leave_if_stopped(&run->arena, run->values * run->row_length * (run->input_count + 1));
    if (tiles++ % 16 == 0 && is_past_deadline(run)) return 0;
    reduction->tile = base;
    for (int64_t x = 0; x < run->values; x++) scalars[x] = run->is_scaled;
    for (const Input *input = run->inputs; input < end; input++) {
      if (!input->varies || input == last) continue;
      if (input->form != BROADCAST) add_to_tile(run, tile, reduction->tile, input), reduction->tile = tile;
      for (int64_t x = 0; x < run->values && input->form == BROADCAST; x++) {
        real entry = input->values[input->at + x * input->step];
        scalars[x] = run->is_scaled ? scalars[x] * entry : scalars[x] + (input->weight * entry - input->shift);
      }
    }
    REDUCERS[run->is_scaled][last->form == PERMUTED][run->values == 2](run, reduction);
  }
  return 1;
}

/* Brings a message's largest probability to 1 where that is needed or cheap. Returns the energy that this takes off. */
static double rescale_message(const Elimination *run, const Bucket *bucket, Sent *sent) {
  if (sent->high == 0) return INFINITY;
  if (bucket->size > ALWAYS_SCALED && sent->high < MOST_DRIFT && sent->high * MOST_DRIFT > 1) return 0;
  real scale = 1 / sent->high, *message = message_of(run, bucket);
  for (int64_t left = bucket->size; left > 0; left -= LANES, message += LANES)
    store_first(message, load_first(message, left) * scale, left);
  sent->low *= scale, sent->high *= scale;
  return log(scale) / run->beta;
}

/* Makes the bucket's message, and returns the energy that was taken off it; or NaN, or OUT_OF_RANGE. A message of
 * energies keeps its minimum, which its parent subtracts. */
static double eliminate_wide_bucket(Elimination *run, const Bucket *bucket, int64_t *choices_used) {
  Sent *sent = run->sent + bucket->variable + 1;
  open_bucket(run, bucket);
  Range range = {1, run->values};
  Input *messages = run->inputs + run->input_count - bucket->child_count;
  for (int64_t n = 0; n < bucket->child_count; n++) {
    const Sent *child = sent_by_child(run, bucket, n);
    if (run->is_scaled) range.low *= fmin(child->low, 1), range.high *= fmax(child->high, 1);
    else messages[n].shift = child->low;
  }
  double taken = 0;
  if (run->is_scaled) {
    taken = scale_factors(run, &range), least_energy(run, unary_of(run, bucket), run->values, 1, &range);
    if (!(range.low >= SMALLEST_PRODUCT && range.high <= LARGEST_PRODUCT)) return OUT_OF_RANGE;
  }
  vec *base = RESERVE(&run->arena, &run->tiles, vec, (2 * run->values + 1) * run->row_vectors);
  if (!((taken += fill_base(run, bucket, base)) < INF)) return INFINITY;
  const int is_recycled = !run->messages && !run->has_segments;
  if (is_recycled) place_message(run, bucket, sent);
  Reduction reduction = {.out = message_of(run, bucket), .low = splat(INF)};
  if (!run->is_scaled) {
    sent->choices_at = *choices_used, sent->row_length = run->row_length;
    *choices_used += bucket->size / run->row_length * run->row_vectors * (run->values - 1);
    reduction.choices = RESERVE(&run->arena, &run->choices, Choices, *choices_used) + sent->choices_at;
  }
  if (!reduce_tiles(run, bucket, base, &reduction)) return NAN;
  for (int64_t n = 0; n < bucket->child_count && is_recycled; n++) recycle_message(sent_by_child(run, bucket, n));
  sent->low = min_lanes(reduction.low), sent->high = -min_lanes(reduction.negated_high);
  return taken + (run->is_scaled ? rescale_message(run, bucket, sent) : sent->low);
}

/* The (soft) minimum of the terms that read a free variable; NaN if time ran out; or OUT_OF_RANGE. */
static double eliminate_wide_sample(Elimination *run) {
  const Plan *plan = run->plan;
  int64_t choices_used = 0;
  clear_sent(run), run->is_scaled = run->beta < INFINITY;
  if (run->messages) {
    place_in_segments(run);
  } else { /* there is room for all, but pages that stay untouched cost nothing */
    int64_t entries = plan->entries + 2 * LANES * plan->bucket_count;
    run->bottom = (Sent){.end = RESERVE(&run->arena, &run->message_memory, real, entries), .above = &run->top};
    run->top = (Sent){.below = &run->bottom};
  }
  if (!run->is_scaled) { /* about enough, since growing would copy them */
    double words = 0;
    for (int64_t b = 0; b < plan->bucket_count; b++)
      words += (1.25 * bucket_of(plan, b)->size / LANES + 1) * (values_of(run, bucket_of(plan, b)) - 1);
    RESERVE(&run->arena, &run->choices, Choices, words);
  }
  double sum = 0;
  for (int64_t b = 0; b < plan->bucket_count && isfinite(sum); b++)
    sum += eliminate_wide_bucket(run, bucket_of(plan, b), &choices_used);
  return sum;
}

/* Before the downward pass reaches this bucket: if it ends an earlier segment, makes that one's messages again. */
static void restore_segment(Elimination *run, int64_t last) {
  const int64_t segment = sent_by(run, last)->segment;
  if (last + 1 == run->plan->bucket_count || sent_by(run, last + 1)->segment == segment) return;
  int64_t b = last;
  while (b && sent_by(run, b - 1)->segment == segment) b--;
  for (; b <= last; b++)
    if (!sent_by(run, b)->is_checkpoint) eliminate_wide_bucket(run, bucket_of(run->plan, b), NULL);
}

/* After min-sum: the best value of the bucket's variable, where its separator has the labels of this entry. */
static int32_t chosen_value(const Elimination *run, const Bucket *bucket, int64_t entry) {
  const Sent *sent = run->sent + bucket->variable + 1;
  int64_t at = entry % sent->row_length, x = values_of(run, bucket) - 1;
  int64_t vector = entry / sent->row_length * ((sent->row_length + LANES - 1) / LANES) + at / LANES;
  const Choices *choices = (const Choices *)run->choices.memory + sent->choices_at + vector * x;
  while (x && !(choices[x - 1] >> at % LANES & 1)) x--;
  return x;
}

#endif
