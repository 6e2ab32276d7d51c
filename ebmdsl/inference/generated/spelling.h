/* What a lattice that spells a sequence or spans needs within one native call; see spelling.py and spans.py. */
#ifndef EBM_SPELLING_H
#define EBM_SPELLING_H

#include "charts.h"

/* A sequence. */

/* How many of the samples give theirs. */
static int64_t count_given(const Problem *problem) {
  const int64_t *labels = problem->extras.sequence, *lengths = problem->extras.sequence_lengths;
  int64_t count = 0;
  for (int64_t sample = 0; sample < problem->samples; labels += lengths[sample++])
    count += !lengths[sample] || labels[0] >= 0;
  return count;
}

/* Adds the given sequences to the job's operands, and their lengths to its numbers. Returns 0 if one is too long. */
static int add_sequences(const Problem *problem, Job *job) {
  Scratch *scratch = problem->scratch;
  const int64_t *labels = problem->extras.sequence, *lengths = problem->extras.sequence_lengths;
  const int64_t samples = problem->samples, count = problem->operand_count, width = problem->is.numbers;
  int64_t *firsts = TAKE(scratch, int64_t, (count + 1) * samples), *numbers = TAKE(scratch, int64_t, (width + 1) * samples);
  int64_t total = 0;
  for (int64_t sample = 0; sample < samples; total += lengths[sample++] + 1) {
    if (lengths[sample] > problem->is.limits.number) return 0;
    memcpy(numbers + sample * (width + 1), job->numbers + sample * width, width * sizeof *numbers);
    numbers[sample * (width + 1) + width] = lengths[sample], firsts[count * samples + sample] = total;
  }
  lane_bits *next = TAKE(scratch, lane_bits, total);
  void **operands = memcpy(TAKE(scratch, void *, count + 1), job->operands, count * sizeof *operands);
  operands[count] = next;
  for (int64_t sample = 0; sample < samples; sample++)
    for (int64_t n = 0; n <= lengths[sample]; n++) *next++ = n ? (lane_bits)*labels++ : 0;
  job->operands = operands, job->numbers = numbers;
  job->firsts = memcpy(firsts, job->firsts, count * samples * sizeof *firsts);
  return 1;
}

/* Orders the job's samples for the product with their sequences, and counts its states roughly. Returns whether the
 * samples are to share vectors. `Sizes.of_product` does the same. */
static int group_product(const Problem *problem, Job *job, double *all_states) {
  Scratch *scratch = problem->scratch;
  const Settings is = problem->is;
  const int64_t **axes = TAKE(scratch, const int64_t *, is.axes + 1);
  int64_t *order = TAKE(scratch, int64_t, problem->samples), *states = TAKE(scratch, int64_t, problem->samples);
  int64_t *positions = TAKE(scratch, int64_t, problem->samples), may_share = is.has_sample_lanes;
  memcpy(axes, problem->lengths + is.variables, is.axes * sizeof *axes);
  for (int64_t sample = 0; sample < problem->samples; sample++) {
    order[sample] = sample, positions[sample] = problem->extras.sequence_lengths[sample] + 1;
    states[sample] = problem->states[sample] * positions[sample];
    if (is.label_axis < is.axes && states[sample]) states[sample] = states[sample] / axes[is.label_axis][sample] * 2;
    *all_states += states[sample], may_share &= states[sample] <= is.limits.product_lane_states;
  }
  axes[is.label_axis] = positions, job->order = order;
  const int64_t rank = is.axes + (is.label_axis == is.axes);
  return may_share && fill_lanes(scratch, order, problem->samples, axes, rank, rank, states);
}

/* Spans. The problem's one output has a row for each segment, and the layout a position for each token. */

typedef struct {
  int64_t first_token, tokens, first_row, longest;
} Segments;

static Segments segments_of(const Problem *problem, int64_t sample) {
  const Layout *layout = problem->layout;
  const Assigned *own = problem->assigned;
  const int64_t *starts = (layout->positions ? layout->first_elements[own->variable] : layout->starts) + sample;
  const int64_t tokens = starts[1] - starts[0], rows = own->starts[sample + 1] - own->starts[sample];
  return (Segments){starts[0], tokens, own->starts[sample], tokens ? rows / tokens : 0};
}

INLINE int64_t token_position(const Problem *problem, Segments segments, int64_t token) {
  return position_of(problem->layout, problem->assigned->variable, segments.first_token + token);
}

/* The tag of the first or a later token, in a segment with this value. */
INLINE int64_t tag_of(int64_t value, int is_first) { return value ? 2 * value - is_first : 0; }

/* A given tag, with B for an I that continues nothing. */
static int64_t given_tag(const Problem *problem, Segments segments, int64_t token) {
  const int64_t tag = problem->layout->given[token_position(problem, segments, token)];
  const int64_t before = token ? problem->layout->given[token_position(problem, segments, token - 1)] : 0;
  return tag - (tag > 0 && tag % 2 == 0 && before >= 0 && before != tag && before != tag - 1);
}

/* The energy 0 for each value of a segment that agrees with the given tags, and otherwise inf. */
static real *agreeing_segments(const Problem *problem) {
  const int64_t width = problem->assigned->width, size = problem->assigned->starts[problem->samples] * width;
  real *choices = TAKE(problem->scratch, real, size);
  for (int64_t at = 0; at < size; at += LANES) store_first(choices + at, splat(INF), size - at);
  for (int64_t sample = 0; sample < problem->samples; sample++) {
    const Segments own = segments_of(problem, sample);
    for (int64_t first = 0; first < own.tokens; first++) {
      int64_t least = 0, stop = width; /* the values that agree so far */
      for (int64_t n = 0; n < own.longest && first + n < own.tokens && least < stop; n++) {
        const int64_t tag = given_tag(problem, own, first + n), value = (tag + 1) / 2;
        if (tag >= 0 && (value < least || value >= stop || tag != tag_of(value, !n))) break;
        if (tag >= 0) least = value, stop = value + 1;
        memset(choices + (own.first_row + first * own.longest + n) * width + least, 0, (stop - least) * sizeof(real));
      }
    }
  }
  return choices;
}

/* Writes the tags of a path, by position. `sets` has its first arc's element and value, and `step` leads to the next. */
static void write_tags(const Problem *problem, int64_t sample, const int32_t *sets, int64_t step, int64_t arcs,
                       int32_t *labels) {
  const Segments own = segments_of(problem, sample);
  for (; arcs--; sets += step)
    for (int64_t n = 0; sets[0] >= 0 && n <= sets[0] % own.longest; n++)
      labels[token_position(problem, own, sets[0] / own.longest + n)] = (int32_t)tag_of(sets[1], !n);
}

/* Adds the probabilities of the segments' values to those of their tokens' tags. It overwrites the former. */
static void add_tag_marginals(const Problem *problem, real *probabilities, real *rows) {
  const int64_t width = problem->assigned->width;
  for (int64_t sample = 0; sample < problem->samples; sample++) {
    const Segments own = segments_of(problem, sample);
    for (int64_t first = 0; first < own.tokens; first++)
      for (int64_t n = (own.tokens - first < own.longest ? own.tokens - first : own.longest) - 1; n >= 0; n--) {
        real *at_least = probabilities + (own.first_row + first * own.longest + n) * width; /* of this length or more */
        real *row = rows + token_position(problem, own, first + n) * problem->layout->widest;
        for (int64_t value = 0; value < width; value++) {
          row[tag_of(value, !n)] += at_least[value];
          if (n) at_least[value - width] += at_least[value];
        }
      }
  }
}

#endif
