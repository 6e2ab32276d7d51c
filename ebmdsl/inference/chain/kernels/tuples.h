/* A batch of chains of order k >= 2, and their tables in the forms that the passes over tuples need.
 *
 * Beside the unary and transition energies of tables.h, a position may have a *window*: a table over its label and the
 * k before. A message then has a number for each tuple of k labels. A step drops the oldest label a and adds the newest
 * c, and the k - 1 labels between are the *middle* m. So it is a first-order step for each m, through the *slice*
 * window[:, m, :], and costs labels^(k + 1). Labels before a sample's start, and after its end, are 0.
 *
 * A `Row` has a number for each label, in SIMD vectors. A message is a row for each middle, laid out either by oldest
 * label, [m][a], as a step reads it, or by newest, [m][c], as a step writes it. */
#ifndef EBM_CHAIN_TUPLES_H
#define EBM_CHAIN_TUPLES_H

#include "../../../backends/arena.h"
#include "tables.h"

/* A window that serves this many positions repays being prepared. */
#define MIN_USES_TO_PREPARE 4
/* A gradient is flushed after this many steps. A longer sum would lose digits. */
#define STEPS_IN_A_SUM 256

/* A prepared window. `floors` is taken out of the energies, so that each column of a slice has the minimum 0. */
typedef struct {
  Row *floors;       /* [m][c]: the minimum over a */
  Row *entries;      /* [m][a][c]: the energies for beta = inf, and otherwise their potentials, exp(-beta energy) */
  Row *lows, *highs; /* [m][a], for beta = inf: the range of the entries, over the columns that are not forbidden */
  /* For a backward pass: */
  Row *transpose;   /* of `entries`: [m][c][a] */
  Row *products;    /* [m][a][c]: gradient that is not yet flushed, and still lacks the factor `entries` */
  Row *marginals;   /* the same, of the steps that did not use `entries`; it lacks no factor */
  int pending_steps;
} Window;

/* What one call works with. */
typedef struct {
  const HigherOrderChains *batch;
  const Chains *chains;
  int64_t labels, order, middles; /* labels^(order - 1) */
  real beta;
  Arena arena;
  Transition transition;
  Window **prepared; /* for each window; NULL for one that is read where it lies */
  Row *by_newest;    /* a message for each layer */
  Row *slice;        /* scratch: a row for each label */
  /* The caller's gradients, or NULL. Weights are divided by `scale` in the passes, so that they cannot overflow. */
  real *unary_gradient, *window_gradients, scale;
} Tuples;

INLINE int64_t window_offset(const Tuples *tuples, int64_t index, int64_t a, int64_t m) {
  return ((index * tuples->labels + a) * tuples->middles + m) * tuples->labels;
}

/* The tables that lead into the t-th position of a sample, which may lie past its end. */
INLINE int32_t table_into(const int32_t *table_at, const Chains *chains, int64_t sample, int64_t t) {
  return t && t < length_of(chains, sample) ? table_at[chains->starts[sample] + t] : NO_TRANSITION;
}

/* out[k * out_step][j] = in[j * in_step][k], with `padding` past the last label. */
static void transpose_rows(Row *restrict out, int64_t out_step, const Row *in, int64_t in_step, int64_t labels,
                           real padding) {
  for (int v = 0; v * LANES < labels; v++)
    for (int w = 0; w < VECTORS; w++) {
      vec block[LANES];
      UNROLL_TILE for (int n = 0; n < LANES; n++)
        block[n] = w * LANES + n < labels ? in[(w * LANES + n) * in_step].vectors[v] : splat(padding);
      transpose_square(block);
      UNROLL_TILE for (int n = 0; n < LANES; n++)
        if (v * LANES + n < labels) out[(v * LANES + n) * out_step].vectors[w] = block[n];
    }
}

static void lay_out_by_oldest(Row *out, const Row *by_newest, const Tuples *tuples, real padding) {
  const int64_t labels = tuples->labels, inner = tuples->middles / labels;
  for (int64_t n = 0; n < inner; n++) transpose_rows(out + n * labels, 1, by_newest + n, inner, labels, padding);
}

static void lay_out_by_newest(Row *out, const Row *by_oldest, const Tuples *tuples, real padding) {
  const int64_t labels = tuples->labels, inner = tuples->middles / labels;
  for (int64_t n = 0; n < inner; n++) transpose_rows(out + n, inner, by_oldest + n * labels, 1, labels, padding);
}

static void prepare_slice(Window *window, const Tuples *tuples, int64_t index, int64_t m) {
  const int64_t labels = tuples->labels;
  Row *entries = window->entries + m * labels, *floors = &window->floors[m];
  fill_row(floors, INF);
  for (int64_t a = 0; a < labels; a++) {
    load_padded(&entries[a], tuples->batch->windows + window_offset(tuples, index, a, m), labels);
    EACH_VECTOR(v) floors->vectors[v] = vec_min(floors->vectors[v], entries[a].vectors[v]);
  }
  for (int64_t a = 0; a < labels; a++) {
    vec high = splat(0);
    EACH_VECTOR(v) {
      const mask is_allowed = (mask)(floors->vectors[v] < splat(INF));
      const vec energy = blend(is_allowed, entries[a].vectors[v] - floors->vectors[v], splat(INF));
      high = vec_max(high, blend(is_allowed, energy, splat(0)));
      entries[a].vectors[v] = tuples->beta < INF ? exp_or_zero(energy * -tuples->beta) : energy;
    }
    if (tuples->beta == INF) window->lows[m].at[a] = row_min(&entries[a]), window->highs[m].at[a] = -min_lanes(-high);
  }
  if (window->transpose) transpose_rows(window->transpose + m * labels, 1, entries, 1, labels, 0);
}

/* The window with this index, prepared on first use; or NULL if it is used too rarely. */
static Window *use_window(Tuples *tuples, int64_t index) {
  Window *window = tuples->prepared[index];
  if (!window || window->floors) return window;
  const int64_t middles = tuples->middles, rows = middles * tuples->labels;
  Arena *arena = &tuples->arena;
  window->floors = ALLOC(arena, Row, 3 * middles + rows);
  window->lows = window->floors + middles, window->highs = window->lows + middles;
  window->entries = window->highs + middles;
  if (tuples->unary_gradient) window->transpose = ALLOC(arena, Row, rows);
  if (tuples->window_gradients) window->products = ALLOC(arena, Row, rows), window->marginals = ALLOC(arena, Row, rows);
  for (int64_t m = 0; m < middles; m++) prepare_slice(window, tuples, index, m);
  return window;
}

static void flush_window(Tuples *tuples, int64_t index) {
  Window *window = tuples->prepared[index];
  if (!window || !window->pending_steps) return;
  for (int64_t m = 0, row = 0; m < tuples->middles; m++)
    for (int64_t a = 0; a < tuples->labels; a++, row++) {
      Row *sum = &window->marginals[row];
      EACH_VECTOR(v) sum->vectors[v] += window->products[row].vectors[v] * window->entries[row].vectors[v];
      add_unpadded(tuples->window_gradients + window_offset(tuples, index, a, m), sum, tuples->scale, tuples->labels);
      fill_row(sum, 0), fill_row(&window->products[row], 0);
    }
  window->pending_steps = 0;
}

/* Allocates what the passes share. The fields up to `transition`, and the gradients, must be set. */
static void allocate_tuples(Tuples *tuples) {
  const HigherOrderChains *batch = tuples->batch;
  Arena *arena = &tuples->arena;
  tuples->by_newest = ALLOC(arena, Row, 2 * tuples->middles);
  tuples->slice = ALLOC(arena, Row, tuples->labels);
  tuples->prepared = ALLOC(arena, Window *, batch->window_count);
  int64_t *uses = ALLOC(arena, int64_t, batch->window_count);
  for (int64_t at = 0; at < batch->chains.starts[batch->chains.samples]; at++) {
    const int32_t index = batch->window_at[at];
    if (index != NO_TRANSITION && ++uses[index] == MIN_USES_TO_PREPARE)
      tuples->prepared[index] = ALLOC(arena, Window, 1);
  }
}

#endif
