/* The way back through a large lattice from checkpoints; see frame.h.
 *
 * The frame then holds one *stripe* of rows, after the WINDOW_ROWS before it. The inside pass keeps a copy of each of
 * those windows, from which the way back solves the stripes again, the last one first. So memory grows with the square
 * root of the rows.
 *
 * A state's *progress* is its row, and its place along any other axis that paths never go back along. `forward` solves
 * the states from `first_row` on whose progress is within `reach`, since no path that is being followed meets others. */

#ifndef MOST_WHOLE_BYTES
#define MOST_WHOLE_BYTES (32 << 20) /* more would come from fresh pages in each call, and would leave the cache */
#endif
#define ANY_PROGRESS (EBM_DOUBLE ? INT64_MAX / 4 : INT32_MAX / 2)
#define STORED_ENTRY (HAS_SAMPLE_LANES ? LANES * PLANES : 1)

typedef struct {
  i64 rows, count;                 /* in each stripe, a multiple of WINDOW_ROWS; and the stripes */
  i64 firsts[ITEMS];               /* where each item starts in the frame's memory */
  i64 steps[ITEMS], window[ITEMS]; /* each item's entries from row to row, and in a window */
  i64 window_size;                 /* the reals of one checkpoint */
  real *checkpoints;
} Stripes;

INLINE void reach_all(Frame *f) {
  f->first_row = 0;
  for (int n = 0; n < RECORD; n++) f->reach[n] = ANY_PROGRESS, f->wanted[n] = -1;
}

INLINE void reach_wanted(Frame *f) {
  for (int n = 0; n < RECORD; n++) f->reach[n] = f->wanted[n], f->wanted[n] = -1;
}

/* Whether a state lies before the stripe. If so, the next stripe will reach it. */
INLINE int must_wait(Frame *f, Trace *trace, int count, const i64 *progress) {
  if (__builtin_expect(progress[0] >= f->first_row, 1)) return 0;
  trace->row = progress[0];
  for (int n = 0; n < RECORD; n++) f->wanted[n] = int_maximum(f->wanted[n], n < count ? progress[n] : ANY_PROGRESS);
  return 1;
}

/* Has the frame's memory stand for a stripe; or if it `rolls`, for just a window that moves along that. */
INLINE void move_to_stripe(Frame *f, const Stripes *stripes, i64 stripe, int rolls) {
  f->first_row = stripe * stripes->rows, f->row_mask = rolls ? WINDOW_ROWS - 1 : -1;
  for (int item = 0; item < ITEMS; item++)
    f->firsts[item] = stripes->firsts[item] - (rolls ? 0 : f->first_row - WINDOW_ROWS) * stripes->steps[item];
  f->reach[0] = int_minimum(f->reach[0], f->first_row + stripes->rows - 1);
}

/* Saves the window before a stripe, or restores it. */
FUNCTION void copy_window(Frame *f, const Stripes *stripes, i64 stripe, int restores) {
  real *copy = stripes->checkpoints + (stripe - 1) * stripes->window_size;
  for (int item = 0; item < ITEMS; item++)
    for (int plane = 0; plane < (HAS_SAMPLE_LANES ? 1 : PLANES); plane++) {
      const i64 count = stripes->window[item] * STORED_ENTRY;
      real *states = f->states + stripes->firsts[item] * STORED_ENTRY + plane * f->plane;
      memcpy(restores ? states : copy, restores ? copy : states, count * sizeof(real));
      copy += count;
    }
}
