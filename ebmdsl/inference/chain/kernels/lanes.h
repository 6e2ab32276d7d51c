/* Running several samples abreast, one in each lane of a vector.
 *
 * With few labels, a row spends most of its time on padding, on sums across lanes and on waiting for the step
 * before. Here a vector holds one label, so there is none of that. Each lane takes a run of whole samples, end
 * to end; the first position of each is one more that has no link. All links must be one table. */
#ifndef EBM_CHAIN_LANES_H
#define EBM_CHAIN_LANES_H

#include "tables.h"

#define MOST_LABELS_ABREAST 128
#define ABREAST_WIDTH (EBM_WIDTH <= MOST_LABELS_ABREAST ? EBM_WIDTH : LANES) /* wider builds never come here */
#define EACH_LANE(lane) for (int lane = 0; lane < LANES; lane++)
/* Memory is asked for this many steps before it is needed. */
#define STEPS_AHEAD 2

/* Lane n has the samples from firsts[n] up to firsts[n + 1]. */
typedef struct {
  int64_t steps, firsts[LANES + 1];
} Runs;

/* Returns whether the samples can run abreast, and fill enough of the lanes to gain by it. */
static int share_out(const Chains *chains, Runs *runs) {
  if (chains->over != OVER_ALL || chains->link_count > 1 || EBM_WIDTH > MOST_LABELS_ABREAST) return 0;
  const int64_t *starts = chains->starts, positions = starts[chains->samples];
  int64_t sample = runs->steps = runs->firsts[0] = 0;
  EACH_LANE(lane) {
    while (sample < chains->samples && (starts[sample] + starts[sample + 1]) * LANES <= 2 * positions * (lane + 1))
      sample++;
    int64_t length = starts[runs->firsts[lane + 1] = sample] - starts[runs->firsts[lane]];
    if (length > runs->steps) runs->steps = length;
  }
  return positions && 3 * runs->steps * LANES <= 5 * positions;
}

/* Where the lanes are at some step. */
typedef struct {
  int64_t samples[LANES];
  int64_t offsets[LANES]; /* into the unary energies; their end for a lane that is idle */
  vec unlinked;           /* 1 where no link leads in, else 0 */
} Cursor;

INLINE Cursor first_cursor(const Runs *runs) {
  Cursor cursor = {0};
  EACH_LANE(n) cursor.samples[n] = runs->firsts[n];
  return cursor;
}

/* To a later step. */
INLINE void advance(Cursor *cursor, const Chains *chains, const Runs *runs, int64_t t) {
  const int64_t *starts = chains->starts;
  EACH_LANE(n) {
    const int64_t at = starts[runs->firsts[n]] + t, is_idle = at >= starts[runs->firsts[n + 1]];
    cursor->offsets[n] = (is_idle ? starts[chains->samples] : at) * chains->labels;
    while (!is_idle && at == starts[cursor->samples[n] + 1]) cursor->samples[n]++;
    cursor->unlinked[n] = is_idle || at == starts[cursor->samples[n]] || chains->link_at[at] == NO_LINK;
  }
}

/* Lanes read and add whole vectors, which reach into the next row but never past `end`. An idle lane is at `end`. */
static void load_abreast(vec *out, const real *rows, const int64_t *offsets, int64_t labels, int64_t end) {
  for (int64_t first = 0; first < labels; first += LANES) {
    vec square[LANES];
    UNROLL_TILE EACH_LANE(n) square[n] = load_first(rows + offsets[n] + first, end - offsets[n] - first);
    transpose_square(square);
    UNROLL_TILE EACH_LANE(n) out[first + n] = square[n];
  }
}

INLINE void add_abreast(real *rows, const vec *in, const int64_t *offsets, int64_t labels, int64_t end) {
  for (int64_t first = 0; first < labels; first += LANES) {
    vec square[LANES];
    UNROLL_TILE EACH_LANE(n) square[n] = in[first + n];
    transpose_square(square);
    UNROLL_TILE EACH_LANE(n) {
      real *to = rows + offsets[n] + first;
      int64_t left = end - offsets[n] - first;
      __builtin_prefetch(to - STEPS_AHEAD * labels);
      store_first(to, load_first(to, left) + square[n], left);
    }
  }
}

#endif
