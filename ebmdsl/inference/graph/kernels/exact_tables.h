/* The state of one sample's bucket elimination, and the sum of a bucket's tables.
 *
 * That sum is never in memory all at once. It is made a tile at a time. A tile is
 * [values of the bucket's variable, row_length], where a row runs along the separator's last axes. `digits` counts
 * through the outer axes. The separator is the scope of the bucket's message, and a plan is a sample's junction tree.
 *
 * To exclude given labels, messages have two layers: layer 0 for the configurations that agree with those labels so
 * far, and layer 1 for those that have differed. */
#ifndef EBM_EXACT_TABLES_H
#define EBM_EXACT_TABLES_H

#include "buckets.h"
#include "tables.h"

/* A tile and what is added to it should fit in the first cache, but a short row wastes more than a large tile. */
#define TILE_BYTES 8192
#define SHORT_ROW (8 * LANES)
#define LONGEST_ROW 4096
#define PERMUTED_USES 8 /* so many rows repay finding the permutations of an input */

/* Mirrors the Python class `Question`, with a plan for each sample, or NULL to skip it. `fixed` has each variable's
 * clamped label, or a negative number. */
typedef struct {
  const Plan *const *plans;
  const int32_t *fixed;
  const int8_t *avoided;   /* NULL, or marks on values, like the unary energies: a configuration needs one unmarked */
  const int8_t *minimised; /* NULL, or the variables that take a minimum whatever beta is */
  real *workspace;         /* NULL, or memory that the messages may use */
  int64_t workspace_bytes;
} Question;

/* How a table's entries lie along a row of the tile. PERMUTED is SCATTERED with a `Permutation` for each vector. */
enum { BROADCAST, CONTIGUOUS, SCATTERED, PERMUTED };

/* For each 32 bits of a vector, where they are in another. */
typedef int32_t Permutation __attribute__((vector_size(VECTOR_BYTES), may_alias));

/* What exact_wide.h knows of a bucket's message. */
typedef struct Sent {
  /* Where memory is recycled: its place, and its neighbours in a list of the live messages by address. */
  real *message, *end;
  struct Sent *below, *above;
  double low, high;   /* its least entry, of probabilities the least above 0; its largest probability */
  int64_t choices_at; /* its first word of `choices` */
  int64_t row_length;
  int64_t segment, is_checkpoint; /* see `place_in_segments` */
} Sent;

/* One of the tables that a bucket adds up: a factor, or a child's message. */
typedef struct {
  const real *values;
  real *mass;     /* a message's probabilities, in the backward pass; `values` if they overwrite it at once */
  int64_t factor; /* -1 for a message */
  real weight, shift; /* an entry counts as weight * entry - shift */
  int form, varies;       /* `varies`: whether it differs from tile to tile */
  int64_t at, step, size; /* the tile's first entry; the stride of the bucket's variable; the entries of a layer */
  int64_t *strides; /* for each axis of the separator; 0 if the table lacks it */
  int32_t *offsets; /* unless BROADCAST or CONTIGUOUS: for each entry of a row, its distance from the first */
  /* If PERMUTED: the entries that a row spans; for each vector, the offset of one that holds its entries, or -1. */
  int32_t span, has_all_windows, *windows;
  Permutation *permutations;
} Input;

typedef struct {
  Arena arena;
  const Graphs *graphs;
  const Question *question;
  double beta, deadline;
  int layers; /* 1 or 2; the answer is in the last */
  /* The sample. Plans number variables and factors from its first. */
  const Plan *plan;
  int64_t sample, first, first_factor;
  const int32_t *counts;
  real *messages; /* NULL if each one's memory is recycled */
  int is_scaled;  /* they hold unnormalised probabilities in place of energies */
  int has_segments; /* each has its place in `sent`, which most share with others; see `place_in_segments` */
  Sent *sent;     /* by the bucket's variable plus 1 */
  Sent bottom, top; /* the ends of the list of live messages */
  /* The bucket. */
  Input *inputs;
  int64_t input_count, values, outer_axes, row_length, row_vectors, digits[64];
  /* Workspace that grows as needed. `axis_of` gives each variable's axis in the separator. */
  Buffer message_memory, axis_of, input_memory, stride_memory, offset_memory, window_memory, permutation_memory;
  Buffer tiles, masses, scalars, layer_of, sent_memory, probabilities, choices;
} Elimination;

INLINE int is_past_deadline(const Elimination *run) {
  return run->deadline < INFINITY && seconds_now() > run->deadline;
}

static void open_sample(Elimination *run, int64_t sample) {
  run->plan = run->question->plans[run->sample = sample];
  run->first = run->graphs->starts[sample];
  run->first_factor = run->graphs->factor_starts[sample];
  run->counts = run->graphs->counts + run->first;
  run->messages = NULL, run->is_scaled = run->has_segments = 0;
  RESERVE(&run->arena, &run->axis_of, int32_t, run->graphs->starts[sample + 1] - run->first);
}

/* Gives every message a place of its own: in `saved`, unless that is NULL. A vector's worth must follow them. */
static void keep_messages(Elimination *run, real *saved) {
  int64_t entries = run->plan->entries * run->layers + LANES;
  run->has_segments = 0;
  run->messages = saved ? saved : RESERVE(&run->arena, &run->message_memory, real, entries);
}

INLINE real *message_of(const Elimination *run, const Bucket *bucket) {
  return run->messages ? run->messages + bucket->message_at * run->layers : run->sent[bucket->variable + 1].message;
}

INLINE int64_t values_of(const Elimination *run, const Bucket *bucket) {
  return bucket->variable < 0 ? 1 : run->counts[bucket->variable];
}

/* A variable with n mini-buckets is summed n times, at n times beta. By Hoelder's inequality that bounds the one sum
 * (weighted mini-buckets, Liu and Ihler 2011). */
INLINE real beta_of(const Elimination *run, const Bucket *bucket) {
  const int8_t *minimised = run->question->minimised;
  if (minimised && (bucket->variable < 0 || minimised[run->first + bucket->variable])) return INF;
  return run->beta * bucket->mini_buckets;
}

INLINE int differs_from_avoided(const Elimination *run, const Bucket *bucket, int64_t value) {
  if (run->layers == 1 || bucket->variable < 0) return 0;
  return !run->question->avoided[run->graphs->value_starts[run->first + bucket->variable] + value];
}

/* Records the stride of an input's next axis, going from its last axis to its first. */
static void add_axis(Elimination *run, const Bucket *bucket, Input *input, int64_t variable) {
  int32_t fixed = run->question->fixed[run->first + variable];
  if (variable == bucket->variable) input->step = input->size;
  else if (fixed >= 0) input->at += fixed * input->size;
  else input->strides[((int32_t *)run->axis_of.memory)[variable]] = input->size;
  input->size *= run->counts[variable];
}

/* Sets how the input's entries lie along a row, and whether it varies from tile to tile. */
static void find_form(const Elimination *run, const Bucket *bucket, Input *input) {
  int is_same = 1, is_run = 1;
  for (int64_t axis = bucket->width, length = 1; axis-- > run->outer_axes; length *= run->counts[bucket->lists[axis]])
    is_same &= input->strides[axis] == 0, is_run &= input->strides[axis] == length;
  for (int64_t axis = 0; axis < run->outer_axes; axis++) input->varies |= input->strides[axis] != 0;
  input->form = is_same ? BROADCAST : is_run ? CONTIGUOUS : SCATTERED;
  if (input->form != SCATTERED) return;
  input->offsets[0] = 0;
  for (int64_t axis = bucket->width, length = 1; axis-- > run->outer_axes;) {
    int64_t longer = length * run->counts[bucket->lists[axis]];
    for (int64_t at = length; at < longer; at++)
      input->offsets[at] = input->offsets[at - length] + input->strides[axis];
    length = longer;
  }
  for (int64_t at = run->row_length; at % LANES; at++) input->offsets[at] = input->offsets[at - 1];
}

/* Makes a SCATTERED input PERMUTED. A table that only lacks some of the row's axes has the entries of most vectors
 * close together, so one load and one shuffle replace a load for each lane. */
static void find_permutations(const Elimination *run, Input *input, int32_t *windows, Permutation *permutations) {
  int32_t *offsets = input->offsets, words = sizeof(real) / sizeof(int32_t);
  input->form = PERMUTED, input->windows = windows, input->permutations = permutations;
  input->span = offsets[run->row_length - 1] + 1, input->has_all_windows = 1;
  for (int64_t v = 0; v < run->row_vectors; v++, offsets += LANES) {
    int32_t first = input->span > LANES ? input->span - LANES : 0, last = 0;
    for (int lane = 0; lane < LANES; lane++)
      first = offsets[lane] < first ? offsets[lane] : first, last = offsets[lane] > last ? offsets[lane] : last;
    windows[v] = last - first < LANES ? first : -1, input->has_all_windows &= windows[v] >= 0;
    for (int n = 0; n < LANES * words; n++)
      ((int32_t *)(permutations + v))[n] = (offsets[n / words] - first) * words + n % words;
  }
}

/* Chooses the shape of the bucket's tiles, and lists its inputs. The root's factors read only fixed variables, and are
 * added up separately, in double. */
static void open_bucket(Elimination *run, const Bucket *bucket) {
  const Graphs *graphs = run->graphs;
  run->values = values_of(run, bucket);
  run->row_length = 1;
  for (run->outer_axes = bucket->width; run->outer_axes; run->outer_axes--) {
    int64_t longer = run->row_length * run->counts[bucket->lists[run->outer_axes - 1]];
    int64_t bytes = longer * run->values * sizeof(real);
    if (run->row_length >= LANES && bytes > (run->row_length < SHORT_ROW ? 4 : 1) * TILE_BYTES) break;
    if (run->row_length > 1 && longer > LONGEST_ROW) break;
    run->row_length = longer;
  }
  run->row_vectors = (run->row_length + LANES - 1) / LANES;
  for (int64_t axis = 0; axis < bucket->width; axis++)
    ((int32_t *)run->axis_of.memory)[bucket->lists[axis]] = axis, run->digits[axis] = 0;
  int64_t factors = bucket->variable < 0 ? 0 : bucket->factor_count, count = factors + bucket->child_count;
  run->inputs = RESERVE(&run->arena, &run->input_memory, Input, run->input_count = count);
  int64_t *strides = RESERVE(&run->arena, &run->stride_memory, int64_t, count * bucket->width);
  int32_t *offsets = RESERVE(&run->arena, &run->offset_memory, int32_t, count * run->row_vectors * LANES);
  memset(strides, 0, count * bucket->width * sizeof *strides);
  for (int64_t n = 0; n < count; n++) {
    Input *input = &run->inputs[n];
    static const Input blank = {.factor = -1, .weight = 1, .size = 1};
    *input = blank;
    input->strides = strides + n * bucket->width, input->offsets = offsets + n * run->row_vectors * LANES;
    if (n < factors) {
      int64_t f = input->factor = run->first_factor + factors_of(bucket)[n];
      input->values = graphs->energies + graphs->table_at[f];
      input->weight = weight_of(graphs, f);
      for (int64_t slot = graphs->slot_starts[f + 1]; slot-- > graphs->slot_starts[f];)
        add_axis(run, bucket, input, graphs->scopes[slot] - run->first);
    } else {
      const Bucket *child = bucket_of(run->plan, children_of(bucket)[n - factors]);
      input->values = message_of(run, child);
      for (int64_t axis = child->width; axis--;) add_axis(run, bucket, input, child->lists[axis]);
    }
    find_form(run, bucket, input);
    int64_t vectors = run->row_vectors, entries = bucket->size * run->values;
    if (input->form != SCATTERED || !input->varies || entries < PERMUTED_USES * run->row_length) continue;
    find_permutations(run, input, RESERVE(&run->arena, &run->window_memory, int32_t, count * vectors) + n * vectors,
                      RESERVE(&run->arena, &run->permutation_memory, Permutation, count * vectors) + n * vectors);
  }
}

static void next_tile(Elimination *run, const Bucket *bucket) {
  for (int64_t axis = run->outer_axes; axis--;) {
    int64_t move = ++run->digits[axis] < run->counts[bucket->lists[axis]] ? 1 : 1 - run->digits[axis];
    for (int64_t n = 0; n < run->input_count; n++) run->inputs[n].at += move * run->inputs[n].strides[axis];
    if (move == 1) return;
    run->digits[axis] = 0;
  }
}

INLINE vec permute(vec x, Permutation from) {
#ifdef __clang__
  Permutation words = (Permutation)x, moved = words;
  for (size_t n = 0; n < sizeof x / sizeof(int32_t); n++) moved[n] = words[from[n]];
  return (vec)moved;
#else
  return (vec)__builtin_shuffle((Permutation)x, from);
#endif
}

INLINE vec gather(const real *from, const int32_t *offsets) {
  vec gathered = {0};
  UNROLL_TILE for (int lane = 0; lane < LANES; lane++) gathered[lane] = from[offsets[lane]];
  return gathered;
}

INLINE void add_rows(const Elimination *run, vec *to, const vec *tile, const Input *input, int form, int is_scaled) {
  const int64_t length = run->row_length, vectors = run->row_vectors, step = input->step;
  const real *from = input->values + input->at, weight = input->weight, shift = input->shift;
  const int32_t *offsets = input->offsets, *windows = input->windows, span = input->span;
  const Permutation *permutations = input->permutations;
  for (int64_t x = run->values; x--; from += step, tile += vectors, to += vectors)
    for (int64_t v = 0; v < vectors; v++) {
      vec entries;
      if (form == BROADCAST) entries = splat(*from);
      else if (form == CONTIGUOUS) entries = load_first(from + v * LANES, length - v * LANES);
      else if (form == SCATTERED || windows[v] < 0) entries = gather(from, offsets + v * LANES);
      else entries = permute(load_first(from + windows[v], span), permutations[v]);
      if (is_scaled) to[v] = tile[v] * entries;
      else to[v] = tile[v] + (weight * entries - shift);
    }
}

/* to = tile + input, or for probabilities their product. The two may be the same. */
static void add_to_tile(const Elimination *run, vec *to, const vec *tile, const Input *input) {
#define ADD_ROWS(form) \
  case form: run->is_scaled ? add_rows(run, to, tile, input, form, 1) : add_rows(run, to, tile, input, form, 0); break
  switch (input->form) { ADD_ROWS(BROADCAST); ADD_ROWS(CONTIGUOUS); ADD_ROWS(SCATTERED); ADD_ROWS(PERMUTED); }
#undef ADD_ROWS
}

/* Messages with two layers are not simply added; see `multiply_two_layers`. */
INLINE int is_summed(const Elimination *run, const Input *input) { return run->layers == 1 || input->factor >= 0; }

INLINE const real *unary_of(const Elimination *run, const Bucket *bucket) {
  static const real zero = 0;
  if (bucket->variable < 0) return &zero;
  return run->graphs->energies + run->graphs->value_starts[run->first + bucket->variable];
}

/* Fills `base` with what all tiles share: the variable's unary energies less their minimum, and the inputs that do not
 * vary. Returns the bucket's share of that minimum. */
static double fill_base(const Elimination *run, const Bucket *bucket, vec *base) {
  const real *unary = unary_of(run, bucket);
  real minimum = INF, share = (real)1 / bucket->mini_buckets;
  for (int64_t x = 0; x < run->values; x++) minimum = unary[x] < minimum ? unary[x] : minimum;
  for (int64_t x = 0; x < run->values; x++) {
    vec entry = splat((unary[x] - minimum) * share);
    if (run->is_scaled) entry = exp_or_zero(entry * (real)-run->beta);
    for (int64_t v = 0; v < run->row_vectors; v++) base[x * run->row_vectors + v] = entry;
  }
  for (const Input *input = run->inputs; input < run->inputs + run->input_count; input++)
    if (!input->varies && is_summed(run, input)) add_to_tile(run, base, base, input);
  return (double)minimum / bucket->mini_buckets;
}

/* Adds the inputs that vary to the base. Returns `tile`, or the base itself if there is only one tile. */
static vec *fill_tile(const Elimination *run, vec *base, vec *tile) {
  if (!run->outer_axes) return base;
  const vec *sum = base;
  for (const Input *input = run->inputs; input < run->inputs + run->input_count; input++)
    if (input->varies && is_summed(run, input)) add_to_tile(run, tile, sum, input), sum = tile;
  return sum == tile ? tile : memcpy(tile, base, run->values * run->row_vectors * sizeof(vec));
}

#endif
