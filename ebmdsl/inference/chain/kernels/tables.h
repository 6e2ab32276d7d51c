/* A batch of linear chains, its transition tables as padded rows, and the products of a row with a table.
 *
 * The samples lie end to end along one axis of positions. A path's energy is the sum of a unary term at each position
 * and a transition term between neighbours. EBM_WIDTH is the number of labels, rounded up to full cache lines.
 *
 * A `vec` is a SIMD vector of LANES numbers. A `Row` has a number for each label, in VECTORS of those. */
#ifndef EBM_CHAIN_TABLES_H
#define EBM_CHAIN_TABLES_H

#include "../../../backends/row.h"

/* Products hold STRIP vectors of a row in registers, in several accumulators to hide the adder's latency. */
#define STRIP (VECTORS <= 8 ? VECTORS : VECTORS % 8 == 0 ? 8 : VECTORS % 4 == 0 ? 4 : VECTORS % 2 == 0 ? 2 : 1)
#define ACCUMULATORS (STRIP <= 2 ? 4 : STRIP <= 4 ? 2 : 1)

/* A product of two probabilities of at least this size does not underflow. */
#if EBM_DOUBLE
#define MIN_SAFE 1e-140
#else
#define MIN_SAFE 1e-14f
#endif

/* The set of paths that a query ranges over: all, those that match the given labels, or those that do not. */
enum { OVER_ALL, OVER_TRUTH, OVER_WRONG };
enum { NO_TRANSITION = -1 };

/* Mirrors the Python class `Chains`. */
typedef struct {
  int64_t samples, labels, link_count, over;
  const int64_t *starts;  /* [samples + 1]: each sample's first position */
  const real *unary;      /* [positions, labels] */
  const real *links;      /* the transition tables: [link_count, previous label, next label] */
  const int32_t *link_at; /* [positions]: the table that leads into a position, or NO_TRANSITION */
  const int32_t *given;   /* [positions]: the label, or a negative number for none */
  const int8_t *agreeing; /* NULL; or for `wrong` with labels that are sets, [positions, labels]: those that agree */
} Chains;

/* Chains of order 2 or more; see tuples.h. */
typedef struct {
  Chains chains;
  int64_t order, window_count;
  const real *windows;      /* [window_count, a, m, c] */
  const int32_t *window_at; /* [positions]: the window that ends at a position, or NO_TRANSITION */
} HigherOrderChains;

INLINE int64_t length_of(const Chains *chains, int64_t sample) {
  return chains->starts[sample + 1] - chains->starts[sample];
}

INLINE int64_t longest_sample(const Chains *chains) {
  int64_t longest = 0;
  for (int64_t sample = 0; sample < chains->samples; sample++)
    if (length_of(chains, sample) > longest) longest = length_of(chains, sample);
  return longest;
}

/* `wrong` has two layers of messages: for the paths that match the labels so far, and for those that have differed. */
INLINE int layers_of(const Chains *chains) { return chains->over == OVER_WRONG ? 2 : 1; }

/* Whether taking this label at position `at` moves a path into layer 1. */
INLINE int differs(const Chains *chains, int64_t at, int64_t label) {
  if (chains->agreeing) return !chains->agreeing[at * chains->labels + label];
  return chains->over == OVER_WRONG && chains->given[at] >= 0 && chains->given[at] != label;
}

/* Whether some label at this position may move a path into layer 1. */
INLINE int may_differ(const Chains *chains, int64_t at) { return chains->agreeing || chains->given[at] >= 0; }

/* Copies the entries of the labels that keep a path in layer 0, at a position that `may_differ`. */
INLINE void copy_agreeing(Row *to, const Row *from, const Chains *chains, int64_t at) {
  if (!chains->agreeing) {
    to->at[chains->given[at]] = from->at[chains->given[at]];
    return;
  }
  for (int64_t label = 0; label < chains->labels; label++)
    if (!differs(chains, at, label)) to->at[label] = from->at[label];
}

/* Whether the query fixes every label of the sample, which leaves one path. */
INLINE int is_fully_clamped(const Chains *chains, int64_t sample) {
  if (chains->over != OVER_TRUTH) return 0;
  for (int64_t at = chains->starts[sample]; at < chains->starts[sample + 1]; at++)
    if (chains->given[at] < 0) return 0;
  return 1;
}

/* The energies at a position. Over `truth`, all but the given label are impossible. */
INLINE void load_unary(Row *row, const Chains *chains, int64_t at) {
  const real *from = chains->unary + at * chains->labels;
  if (chains->over == OVER_TRUTH && chains->given[at] >= 0) {
    fill_row(row, INF);
    row->at[chains->given[at]] = from[chains->given[at]];
  } else {
    load_padded(row, from, chains->labels);
  }
}

INLINE const real *transition_table(const Chains *chains, int64_t index) {
  return chains->links + index * chains->labels * chains->labels;
}

/* The scaled backward pass needs the most: a row of marginals, and one for each of 64 steps. */
#define SCRATCH_ROWS 65

/* The transition table in use, in the forms that the algorithms need, and some scratch rows. Each form is made once for
 * all consecutive positions that share the table. Rows can be too large for the stack. */
typedef struct {
  int64_t index; /* of the table in use */
  int has_potentials, has_gradient, has_range; /* which forms are up to date */
  real minimum; /* of all its entries */
  Row *scratch;
  Row *energy; /* a row for each previous label */
  Row *range;      /* two rows: the minimum and the maximum energy out of each label */
  Row *potentials; /* exp(-beta (energy - minimum)) */
  Row *transpose;  /* of `transposed_from`: the energy, the potentials, or nothing yet */
  const Row *transposed_from;
  Row *gradient; /* not yet added to `gradients` */
  real *gradients; /* the caller's, in the shape of `links`; NULL if none is wanted */
} Transition;

/* Returns 0 if there is no memory. */
static int open_transition(Transition *transition, const Chains *chains, real *gradients) {
  int64_t rows = chains->link_count ? chains->labels : 0;
  Row *memory = allocate_lines((SCRATCH_ROWS + 2 + 4 * rows) * sizeof(Row));
  if (!memory) return 0;
  Row *tables = memory + SCRATCH_ROWS + 2;
  *transition = (Transition){.index = NO_TRANSITION, .scratch = memory, .range = tables - 2, .energy = tables,
                             .potentials = tables + rows, .transpose = tables + 2 * rows, .gradient = tables + 3 * rows,
                             .gradients = gradients};
  return 1;
}

static void flush_gradient(Transition *transition, const Chains *chains) {
  int64_t labels = chains->labels;
  if (transition->has_gradient)
    for (int64_t j = 0; j < labels; j++)
      add_unpadded(transition->gradients + (transition->index * labels + j) * labels, &transition->gradient[j], 1,
                   labels);
  transition->has_gradient = 0;
}

static void close_transition(Transition *transition, const Chains *chains) {
  flush_gradient(transition, chains);
  free_lines(transition->scratch);
}

static void switch_transition(Transition *transition, const Chains *chains, int64_t index) {
  flush_gradient(transition, chains);
  const real *table = transition_table(chains, index);
  for (int64_t j = 0; j < chains->labels; j++)
    load_padded(&transition->energy[j], table + j * chains->labels, chains->labels);
  transition->index = index;
  transition->has_potentials = transition->has_range = 0;
  transition->transposed_from = NULL;
}

INLINE void use_transition(Transition *transition, const Chains *chains, int64_t index) {
  if (transition->index != index) switch_transition(transition, chains, index);
}

/* The transpose of `table`, padded with 0. The last one is cached. */
static inline const Row *transposed(Transition *transition, const Row *table, int64_t labels) {
  if (transition->transposed_from != table) {
    memset(transition->transpose, 0, labels * sizeof(Row));
    for (int64_t j = 0; j < labels; j++)
      for (int64_t k = 0; k < labels; k++) transition->transpose[k].at[j] = table[j].at[k];
    transition->transposed_from = table;
  }
  return transition->transpose;
}

INLINE Row *pending_gradient(Transition *transition, const Chains *chains) {
  if (!transition->has_gradient) memset(transition->gradient, 0, chains->labels * sizeof(Row));
  transition->has_gradient = 1;
  return transition->gradient;
}

/* out[k] = the semiring's sum over j of TIMES(in[j], table[j][k]). */
#define DEFINE_PRODUCT(name, ZERO, PLUS, TIMES)                                                                      \
  INLINE void name(Row *restrict out, const Row *in, const Row *table, int64_t labels) {                             \
    for (int first = 0; first < VECTORS; first += STRIP) {                                                           \
      vec sums[ACCUMULATORS][STRIP];                                                                                 \
      UNROLL for (int w = 0; w < ACCUMULATORS; w++) UNROLL for (int v = 0; v < STRIP; v++) sums[w][v] = splat(ZERO); \
      int64_t j = 0;                                                                                                 \
      for (; j + ACCUMULATORS <= labels; j += ACCUMULATORS)                                                          \
        UNROLL for (int w = 0; w < ACCUMULATORS; w++) UNROLL for (int v = 0; v < STRIP; v++)                         \
          sums[w][v] = PLUS(sums[w][v], TIMES(splat(in->at[j + w]), table[j + w].vectors[first + v]));               \
      for (; j < labels; j++)                                                                                        \
        UNROLL for (int v = 0; v < STRIP; v++)                                                                       \
          sums[0][v] = PLUS(sums[0][v], TIMES(splat(in->at[j]), table[j].vectors[first + v]));                       \
      UNROLL for (int v = 0; v < STRIP; v++) {                                                                       \
        UNROLL for (int w = 1; w < ACCUMULATORS; w++) sums[0][v] = PLUS(sums[0][v], sums[w][v]);                     \
        out->vectors[first + v] = sums[0][v];                                                                        \
      }                                                                                                              \
    }                                                                                                                \
  }
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
DEFINE_PRODUCT(min_sum_product, INF, vec_min, ADD)
DEFINE_PRODUCT(sum_product, 0, ADD, MULTIPLY)

static void find_range(Transition *transition, int64_t labels) {
  fill_row(&transition->range[0], INF);
  fill_row(&transition->range[1], INF);
  for (int64_t j = 0; j < labels; j++) {
    vec maximum = splat(-INF);
    EACH_VECTOR(v)
      maximum = vec_max(maximum, blend(labels_below(v, labels), transition->energy[j].vectors[v], maximum));
    transition->range[0].at[j] = row_min(&transition->energy[j]);
    transition->range[1].at[j] = -min_lanes(-maximum);
  }
  transition->has_range = 1;
}

/* `min_sum_product` with the table in use, to the same bits. It skips each previous label whose best transition still
 * ends above some other label's worst. That is most of them where the unary energies vary more than the transitions. */
INLINE void pruned_min_sum_product(Row *restrict out, const Row *in, Transition *transition, int64_t labels) {
  if (!transition->has_range) find_range(transition, labels);
  vec ceiling = splat(LARGEST);
  EACH_VECTOR(v) ceiling = vec_min(ceiling, in->vectors[v] + transition->range[1].vectors[v]);
  ceiling = splat(min_lanes(ceiling));
  uint64_t survivors[(EBM_WIDTH + 63) / 64] = {0};
  int count = 0;
  UNROLL_TILE for (int v = 0; v < VECTORS; v++) {
    vec floor = in->vectors[v] + transition->range[0].vectors[v];
    survivors[v * LANES / 64] |= (uint64_t)equal_lanes(vec_min(floor, ceiling), floor) << (v * LANES % 64);
  }
  for (int word = 0; word < (EBM_WIDTH + 63) / 64; word++) count += __builtin_popcountll(survivors[word]);
  if (2 * count > labels) {
    min_sum_product(out, in, transition->energy, labels);
    return;
  }
  for (int first = 0; first < VECTORS; first += STRIP) {
    vec minimum[STRIP];
    UNROLL for (int v = 0; v < STRIP; v++) minimum[v] = splat(INF);
    for (int word = 0; word < (EBM_WIDTH + 63) / 64; word++)
      for (uint64_t left = survivors[word]; left; left &= left - 1) {
        int64_t j = 64 * word + __builtin_ctzll(left);
        UNROLL for (int v = 0; v < STRIP; v++)
          minimum[v] = vec_min(minimum[v], in->at[j] + transition->energy[j].vectors[first + v]);
      }
    UNROLL for (int v = 0; v < STRIP; v++) out->vectors[first + v] = minimum[v];
  }
}

#endif
