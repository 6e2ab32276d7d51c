/* Viterbi over the tuples of a higher-order chain with two labels, such as the trellis of a convolutional code.
 *
 * A row of two labels would leave most of a vector empty. So here a message is flat, with a number for each tuple, and
 * the lanes run along the tuples. A tuple's number has its labels as bits, the oldest highest; see tuples.h. */
#ifndef EBM_CHAIN_TUPLES_BINARY_H
#define EBM_CHAIN_TUPLES_BINARY_H

#include "tuples.h"

#define DOUBLED_LANE(n, first) ((n) / 2 + (first))

INLINE int suits_binary_viterbi(const Tuples *tuples) {
  return tuples->labels == 2 && tuples->beta == INF && layers_of(tuples->chains) == 1 && tuples->middles >= LANES;
}

/* Sets `out` to the message `in`, less `shift`, carried through a window or NULL. `added` repeats the energies of the
 * two newest labels. Returns the minimum of `out`. */
INLINE real binary_step(real *out, const real *in, real shift, const real *window, const real *added, int64_t middles) {
  vec least = splat(INF);
  for (int64_t m = 0; m < middles; m += LANES) {
    const vec x = load_unaligned(in + m) - shift, y = load_unaligned(in + middles + m) - shift;
    const vec from_0[2] = {SHUFFLE(x, x, DOUBLED_LANE, 0), SHUFFLE(x, x, DOUBLED_LANE, LANES / 2)};
    const vec from_1[2] = {SHUFFLE(y, y, DOUBLED_LANE, 0), SHUFFLE(y, y, DOUBLED_LANE, LANES / 2)};
    UNROLL for (int half = 0; half < 2; half++) {
      const int64_t tuple = 2 * m + half * LANES;
      vec a = from_0[half], b = from_1[half];
      if (window) a += load_unaligned(window + tuple), b += load_unaligned(window + 2 * middles + tuple);
      const vec best = vec_min(a, b) + load_unaligned(added + half * LANES);
      memcpy(out + tuple, &best, sizeof best);
      least = vec_min(least, best);
    }
  }
  return min_lanes(least);
}

INLINE const real *window_into(const Tuples *tuples, int64_t sample, int64_t t) {
  const int32_t index = table_into(tuples->batch->window_at, tuples->chains, sample, t);
  return index == NO_TRANSITION ? NULL : tuples->batch->windows + window_offset(tuples, index, 0, 0);
}

/* Sets a sample's best path, or returns 0 if it has none. `messages` has room for length + order of them. */
static int binary_viterbi(const Tuples *tuples, int64_t sample, real *messages, int32_t *path) {
  const Chains *chains = tuples->chains;
  const int64_t length = length_of(chains, sample), middles = tuples->middles, size = 2 * middles;
  for (int64_t tuple = 0; tuple < size; tuple++) messages[tuple] = tuple ? INF : 0;
  real shift = 0, added[2 * LANES];
  for (int64_t t = 0; t < length + tuples->order - 1; t++) {
    if (should_stop(size)) return 0;
    Row unary;
    if (t < length) load_unary(&unary, chains, chains->starts[sample] + t);
    else fill_row(&unary, INF), unary.at[0] = 0;
    const real floor = row_min(&unary);
    if (!(floor < INF)) return 0;
    const int32_t link = table_into(chains->link_at, chains, sample, t);
    for (int n = 0; n < 2 * LANES; n++)
      added[n] = unary.at[n % 2] - floor + (link == NO_TRANSITION ? 0 : transition_table(chains, link)[n % 4]);
    real *in = messages + t * size;
    shift = binary_step(in + size, in, shift, window_into(tuples, sample, t), added, middles);
    if (!(shift < INF && shift > -INF)) return 0;
  }
  /* The label at t is chosen where it is the oldest of a tuple. `later` has the next `order` labels. Ties go to 0. */
  for (int64_t t = length - 1, later = 0; t >= 0; t--) {
    const real *message = messages + (t + tuples->order) * size + later / 2;
    const real *window = window_into(tuples, sample, t + tuples->order);
    path[t] = message[middles] + (window ? window[size + later] : 0) < message[0] + (window ? window[later] : 0);
    later = path[t] * middles + later / 2;
  }
  return 1;
}

#endif
