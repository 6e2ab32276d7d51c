/* The two passes of bucket elimination. The upward pass makes each bucket's message: a minimum for beta = inf, and
 * otherwise a soft minimum. The downward pass replaces each message with the marginals (masses) of its separator, and
 * adds those of the variables and factors to the gradient. A separator is the scope of a bucket's message.
 *
 * A bucket's inputs are its factors and its children's messages. Their sum is made a tile at a time: a row of
 * `row_vectors` SIMD vectors, along the separator's last axes, for each value of the bucket's variable. The base is the
 * part that all tiles share. To exclude given labels, messages have two layers: for the configurations that agree with
 * those labels so far, and for those that have differed. */
#ifndef EBM_EXACT_PASSES_H
#define EBM_EXACT_PASSES_H

#include "exact_wide.h"

INLINE vec column_min(const Elimination *run, const vec *column) {
  vec minimum = column[0];
  for (int64_t x = 1; x < run->values; x++) minimum = vec_min(minimum, column[x * run->row_vectors]);
  return minimum;
}

/* Eliminates the variable from a tile. Writes that part of the message, and returns its minimum. */
static real reduce_tile(const Elimination *run, const vec *tile, real beta, real *out) {
  vec lowest = splat(INF);
  for (int64_t v = 0; v < run->row_vectors; v++) {
    vec minimum = column_min(run, tile + v), sum = splat(0);
    if (beta < INF) {
      for (int64_t x = 0; x < run->values; x++) sum += exp_or_zero((minimum - tile[x * run->row_vectors + v]) * beta);
      minimum = vec_finish_soft_min(minimum, sum, beta);
    }
    int64_t left = run->row_length - v * LANES;
    store_first(out + v * LANES, minimum, left);
    lowest =
        vec_min(lowest, left >= LANES ? minimum : blend((mask)(lane_numbers() < (lane_bits)left), minimum, lowest));
  }
  return min_lanes(lowest);
}

/* Multiplies in the children's two-layer messages. In the semiring, (a0, a1) times (b0, b1) is (a0 b0, a0 b1 + a1 b0 +
 * a1 b1). `spare` holds two tiles. */
static void multiply_two_layers(const Elimination *run, const Bucket *bucket, vec *agrees, vec *differs, vec *spare,
                                real beta) {
  int64_t vectors = run->values * run->row_vectors;
  for (int64_t v = 0; v < vectors; v++) differs[v] = splat(INF);
  for (const Input *input = run->inputs; input < run->inputs + run->input_count; input++) {
    if (input->factor >= 0) continue;
    memset(spare, 0, 2 * vectors * sizeof(vec));
    Input differed = *input;
    differed.values += input->size;
    add_to_tile(run, spare, spare, input), add_to_tile(run, spare + vectors, spare + vectors, &differed);
    for (int64_t v = 0; v < vectors; v++) {
      vec either = vec_soft_min(spare[v], spare[vectors + v], beta);
      differs[v] = vec_soft_min(agrees[v] + spare[vectors + v], differs[v] + either, beta);
      agrees[v] += spare[v];
    }
  }
  for (int64_t x = 0; x < run->values; x++)
    if (differs_from_avoided(run, bucket, x))
      for (int64_t v = x * run->row_vectors; v < (x + 1) * run->row_vectors; v++)
        differs[v] = vec_soft_min(agrees[v], differs[v], beta), agrees[v] = splat(INF);
}

/* Makes the bucket's message with a minimum of 0, and returns what was subtracted; NaN if time ran out. */
static double eliminate_bucket(Elimination *run, const Bucket *bucket) {
  open_bucket(run, bucket);
  int64_t vectors = run->values * run->row_vectors;
  vec *base = RESERVE(&run->arena, &run->tiles, vec, (run->layers == 2 ? 5 : 2) * vectors);
  double floor = fill_base(run, bucket, base);
  if (!(floor < INF)) return INF;
  real *message = message_of(run, bucket), beta = beta_of(run, bucket), shift = INF;
  for (int64_t at = 0; at < bucket->size; at += run->row_length, next_tile(run, bucket)) {
    leave_if_stopped(&run->arena, run->values * run->row_length * (run->input_count + 1));
    if (is_past_deadline(run)) return NAN;
    vec *tiles[2] = {fill_tile(run, base, base + vectors), base + 2 * vectors};
    if (run->layers == 2) multiply_two_layers(run, bucket, tiles[0], tiles[1], base + 3 * vectors, beta);
    for (int layer = 0; layer < run->layers; layer++) {
      real minimum = reduce_tile(run, tiles[layer], beta, message + layer * bucket->size + at);
      if (minimum < shift) shift = minimum;
    }
  }
  if (shift < INF && shift != 0)
    for (int64_t left = run->layers * bucket->size; left > 0; left -= LANES, message += LANES)
      store_first(message, load_first(message, left) - shift, left);
  return floor + shift;
}

/* The energy of the terms that read only fixed variables. */
static double fixed_energy(const Elimination *run) {
  const Graphs *graphs = run->graphs;
  const int32_t *fixed = run->question->fixed;
  const Bucket *root = bucket_of(run->plan, run->plan->bucket_count - 1);
  double sum = 0;
  for (int64_t v = run->first; v < graphs->starts[run->sample + 1]; v++)
    if (fixed[v] >= 0) sum += graphs->energies[graphs->value_starts[v] + fixed[v]];
  for (int64_t n = 0; n < root->factor_count; n++)
    sum += factor_energy(graphs, run->first_factor + factors_of(root)[n], fixed);
  return sum;
}

/* What is to follow an elimination: at most the best labels, the downward pass, or random draws. */
enum { NOTHING, MARGINALS, DRAWS };

/* The sample's (soft) minimum, or NaN if time ran out. Its messages go to `saved`, unless that is NULL. */
static double eliminate_sample(Elimination *run, int sequel, real *saved) {
  double sum = fixed_energy(run);
  if (sum < INF && sequel != DRAWS && (run->beta < INFINITY || sequel == NOTHING) && is_wide(run)) {
    if (sequel == MARGINALS) keep_messages(run, saved);
    double rest = eliminate_wide_sample(run);
    if (rest != OUT_OF_RANGE) return sum + rest;
  }
  keep_messages(run, saved), run->is_scaled = 0;
  for (int64_t b = 0; b < run->plan->bucket_count && sum < INF; b++)
    sum += eliminate_bucket(run, bucket_of(run->plan, b));
  return sum < INF ? sum + message_of(run, bucket_of(run->plan, run->plan->bucket_count - 1))[run->layers - 1] : sum;
}

INLINE real sum_of_vectors(const vec *row, int64_t vectors) {
  vec sum = row[0];
  for (int64_t v = 1; v < vectors; v++) sum += row[v];
  return sum_lanes(sum);
}

/* The reverse of `add_to_tile`, for a message. */
static void pass_to_message(const Elimination *run, const vec *tile, const Input *input) {
  int64_t length = run->row_length, vectors = run->row_vectors;
  real *to = input->mass + input->at;
  const int adds = input->mass != input->values;
  for (int64_t x = 0; x < run->values; x++, to += input->step, tile += vectors) {
    if (input->form == BROADCAST)
      *to = (adds ? *to : 0) + sum_of_vectors(tile, vectors);
    else if (input->form == CONTIGUOUS)
      for (int64_t at = 0; at < length; at += LANES)
        store_first(to + at, (adds ? load_first(to + at, length - at) : splat(0)) + tile[at / LANES], length - at);
    else
      for (int64_t at = 0; at < length; at++)
        to[input->offsets[at]] = (adds ? to[input->offsets[at]] : 0) + ((const real *)tile)[at];
  }
}

/* Adds a tile of marginals, times `weight`, to a factor's gradient. */
static void pass_to_factor(const Elimination *run, const vec *tile, const Input *input, double weight,
                           const Gradient *gradient) {
  const Graphs *graphs = run->graphs;
  int64_t length = run->row_length, first = graphs->table_at[input->factor] + input->at;
  for (int64_t x = 0; x < run->values; x++, first += input->step, tile += run->row_vectors) {
    const real *row = (const real *)tile;
    double *to = gradient->energies + first;
    int64_t at = 0;
    if (input->form == BROADCAST) {
      add_mass(graphs, gradient, input->factor, first, weight * sum_of_vectors(tile, run->row_vectors));
    } else if (graphs->weights) {
      for (; at < length; at++) {
        int64_t entry = first + (input->form == CONTIGUOUS ? at : input->offsets[at]);
        add_mass(graphs, gradient, input->factor, entry, weight * row[at]);
      }
    } else if (input->form == CONTIGUOUS) {
      for (; at < length; at++) to[at] += weight * row[at];
    } else {
      for (; at < length; at++) to[input->offsets[at]] += weight * row[at];
    }
  }
}

/* Passes a tile of marginals to the inputs that differ from tile to tile, or if `varies` is 0 to the others. */
static void pass_to_inputs(const Elimination *run, const vec *tile, int varies, double weight,
                           const Gradient *gradient) {
  for (const Input *input = run->inputs; input < run->inputs + run->input_count; input++) {
    if (input->varies != varies) continue;
    if (input->factor < 0) pass_to_message(run, tile, input);
    else if (gradient->has_tables) pass_to_factor(run, tile, input, weight, gradient);
  }
}

/* Whether a child's message spans the whole bucket. Each entry is then read once, and its marginal can replace it. */
INLINE int spans_bucket(const Elimination *run, const Bucket *bucket, const Bucket *child) {
  return run->layers == 1 && child->width > bucket->width;
}

/* Zeroed workspace for the marginals of the bucket's other children, in their order. */
static real *open_masses(Elimination *run, const Bucket *bucket) {
  int64_t sum = 0;
  for (int64_t n = 0; n < bucket->child_count; n++) {
    const Bucket *child = bucket_of(run->plan, children_of(bucket)[n]);
    sum += spans_bucket(run, bucket, child) ? 0 : child->size;
  }
  return memset(RESERVE(&run->arena, &run->masses, real, sum * run->layers), 0, sum * run->layers * sizeof(real));
}

/* A child's marginals overwrite its message, which nothing needs any more. */
static void close_masses(Elimination *run, const Bucket *bucket) {
  const real *mass = run->masses.memory;
  for (int64_t n = 0; n < bucket->child_count; n++) {
    const Bucket *child = bucket_of(run->plan, children_of(bucket)[n]);
    if (spans_bucket(run, bucket, child)) continue;
    memcpy(message_of(run, child), mass, child->size * run->layers * sizeof *mass);
    mass += child->size * run->layers;
  }
}

/* For normalising a separator's marginals again: rounding would add up along a long chain of buckets. */
static double mass_sum(const Elimination *run, const Bucket *bucket) {
  double sum = 0;
  for (int64_t at = 0, size = bucket->size * run->layers; at < size; at += LANES)
    sum += sum_lanes(load_first(message_of(run, bucket) + at, size - at));
  return sum;
}

/* From the separator's probabilities to those of the variable and of each input. */
static void pass_back_bucket(Elimination *run, const Bucket *bucket, double weight, const Gradient *gradient) {
  open_bucket(run, bucket);
  int64_t across = run->row_vectors, vectors = run->values * across;
  vec *base = RESERVE(&run->arena, &run->tiles, vec, 3 * vectors), *sums = base;
  real *mass = open_masses(run, bucket), beta = beta_of(run, bucket), scale = (real)(1 / mass_sum(run, bucket));
  for (int64_t n = 0; n < bucket->child_count; n++) {
    Input *input = run->inputs + run->input_count - bucket->child_count + n;
    if (spans_bucket(run, bucket, bucket_of(run->plan, children_of(bucket)[n]))) input->mass = (real *)input->values;
    else input->mass = mass, mass += input->size;
  }
  if (run->is_scaled) scale_factors(run, &(Range){1, 1});
  fill_base(run, bucket, base);
  if (run->outer_axes) sums = memset(base + 2 * vectors, 0, vectors * sizeof(vec));
  for (int64_t at = 0; at < bucket->size; at += run->row_length, next_tile(run, bucket)) {
    leave_if_stopped(&run->arena, run->values * run->row_length * (run->input_count + 1));
    if (is_past_deadline(run)) return;
    vec *tile = fill_tile(run, base, base + vectors);
    for (int64_t v = 0; v < across; v++) {
      vec sum = splat(0);
      if (run->is_scaled) {
        for (int64_t n = v; n < vectors; n += across) sum += tile[n];
      } else {
        vec minimum = column_min(run, tile + v);
        for (int64_t n = v; n < vectors; n += across) sum += tile[n] = exp_or_zero((minimum - tile[n]) * beta);
      }
      vec ratio = load_first(message_of(run, bucket) + at + v * LANES, run->row_length - v * LANES) * scale;
      ratio /= vec_max(sum, splat(SMALLEST_PRODUCT / 2)); /* a smaller sum is 0 */
      for (int64_t n = v; n < vectors; n += across) tile[n] *= ratio;
    }
    if (!run->outer_axes) break;
    pass_to_inputs(run, tile, 1, weight, gradient);
    for (int64_t v = 0; v < vectors; v++) sums[v] += tile[v];
  }
  pass_to_inputs(run, sums, 0, weight, gradient);
  for (int64_t x = 0; x < run->values && bucket->variable >= 0; x++)
    gradient->energies[run->graphs->value_starts[run->first + bucket->variable] + x] +=
        weight / bucket->mini_buckets * sum_of_vectors(sums + x * across, across);
  close_masses(run, bucket);
}

#endif
