/* A batch of chains, and its tables as padded rows.
 * EBM_WIDTH is the number of labels, rounded up to whole cache lines. */
#ifndef EBM_CHAIN_TABLES_H
#define EBM_CHAIN_TABLES_H

#include "../../../backends/row.h"

/* Products hold STRIP vectors of a row in registers, WAYS times over to hide the adder's latency. */
#define STRIP (VECTORS <= 8 ? VECTORS : VECTORS % 8 == 0 ? 8 : VECTORS % 4 == 0 ? 4 : VECTORS % 2 == 0 ? 2 : 1)
#define WAYS (STRIP <= 2 ? 4 : STRIP <= 4 ? 2 : 1)

enum { OVER_ALL, OVER_TRUTH, OVER_WRONG };
enum { NO_LINK = -1 };

/* Mirrors `Chains` in interface.py. */
typedef struct {
  int64_t samples, labels, link_count, over;
  const int64_t *starts;  /* [samples + 1] */
  const real *unary;      /* [positions, labels] */
  const real *links;      /* [link_count, labels before, labels after] */
  const int32_t *link_at; /* [positions]: the table that leads into a position */
  const int32_t *given;   /* [positions]: the label, or a negative number for none */
} Chains;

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

INLINE const real *link_table(const Chains *chains, int64_t index) {
  return chains->links + index * chains->labels * chains->labels;
}

#define SCRATCH_ROWS 65

/* A call's working memory: the link table in use, which is prepared once for all the positions that
 * share it, and some spare rows. Rows can be too large for the stack. */
typedef struct {
  int64_t index;
  int has_factors, has_gradient, has_range;
  real least;
  Row *scratch;
  Row *energy;
  Row *range;     /* the least and the greatest energy from each label */
  Row *factors;   /* exp(-beta (energy - least)) */
  Row *transpose; /* of `transposed_from`: the energy, the factors, or nothing yet */
  const Row *transposed_from;
  Row *gradient;  /* not yet added to `gradients` */
  real *gradients;
} Link;

static int open_link(Link *link, const Chains *chains, real *gradients) {
  int64_t rows = chains->link_count ? chains->labels : 0;
  Row *memory = allocate_lines((SCRATCH_ROWS + 2 + 4 * rows) * sizeof(Row));
  if (!memory) return 0;
  Row *tables = memory + SCRATCH_ROWS + 2;
  *link = (Link){.index = NO_LINK, .scratch = memory, .range = tables - 2, .energy = tables,
                 .factors = tables + rows, .transpose = tables + 2 * rows, .gradient = tables + 3 * rows,
                 .gradients = gradients};
  return 1;
}

static void flush_link_gradient(Link *link, const Chains *chains) {
  int64_t labels = chains->labels;
  if (link->has_gradient)
    for (int64_t j = 0; j < labels; j++)
      add_unpadded(link->gradients + (link->index * labels + j) * labels, &link->gradient[j], 1, labels);
  link->has_gradient = 0;
}

static void close_link(Link *link, const Chains *chains) {
  flush_link_gradient(link, chains);
  free(link->scratch);
}

static void switch_link(Link *link, const Chains *chains, int64_t index) {
  flush_link_gradient(link, chains);
  const real *table = link_table(chains, index);
  for (int64_t j = 0; j < chains->labels; j++)
    load_padded(&link->energy[j], table + j * chains->labels, chains->labels);
  link->index = index;
  link->has_factors = link->has_range = 0;
  link->transposed_from = NULL;
}

INLINE void use_link(Link *link, const Chains *chains, int64_t index) {
  if (link->index != index) switch_link(link, chains, index);
}

/* Padded with 0. */
static const Row *transposed(Link *link, const Row *table, int64_t labels) {
  if (link->transposed_from != table) {
    memset(link->transpose, 0, labels * sizeof(Row));
    for (int64_t j = 0; j < labels; j++)
      for (int64_t k = 0; k < labels; k++) link->transpose[k].at[j] = table[j].at[k];
    link->transposed_from = table;
  }
  return link->transpose;
}

INLINE Row *link_gradient(Link *link, const Chains *chains) {
  if (!link->has_gradient) memset(link->gradient, 0, chains->labels * sizeof(Row));
  link->has_gradient = 1;
  return link->gradient;
}

/* out[k] = the semiring's sum over j of TIMES(in[j], table[j][k]). */
#define DEFINE_PRODUCT(name, ZERO, PLUS, TIMES)                                                \
  INLINE void name(Row *restrict out, const Row *in, const Row *table, int64_t labels) {      \
    for (int first = 0; first < VECTORS; first += STRIP) {                                     \
      vec sums[WAYS][STRIP];                                                                   \
      UNROLL for (int w = 0; w < WAYS; w++) UNROLL for (int v = 0; v < STRIP; v++) sums[w][v] = splat(ZERO); \
      int64_t j = 0;                                                                           \
      for (; j + WAYS <= labels; j += WAYS)                                                    \
        UNROLL for (int w = 0; w < WAYS; w++) UNROLL for (int v = 0; v < STRIP; v++)           \
          sums[w][v] = PLUS(sums[w][v], TIMES(splat(in->at[j + w]), table[j + w].vectors[first + v])); \
      for (; j < labels; j++)                                                                  \
        UNROLL for (int v = 0; v < STRIP; v++)                                                 \
          sums[0][v] = PLUS(sums[0][v], TIMES(splat(in->at[j]), table[j].vectors[first + v])); \
      UNROLL for (int v = 0; v < STRIP; v++) {                                                 \
        UNROLL for (int w = 1; w < WAYS; w++) sums[0][v] = PLUS(sums[0][v], sums[w][v]);       \
        out->vectors[first + v] = sums[0][v];                                                  \
      }                                                                                        \
    }                                                                                          \
  }
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
DEFINE_PRODUCT(min_sum_product, INF, lesser, ADD)
DEFINE_PRODUCT(sum_product, 0, ADD, MULTIPLY)

static void find_range(Link *link, int64_t labels) {
  fill_row(&link->range[0], INF);
  fill_row(&link->range[1], INF);
  for (int64_t j = 0; j < labels; j++) {
    vec most = splat(-INF);
    EACH_VECTOR(v) most = greater(most, pick(labels_below(v, labels), link->energy[j].vectors[v], most));
    link->range[0].at[j] = least_of_row(&link->energy[j]);
    link->range[1].at[j] = -least_lane(-most);
  }
  link->has_range = 1;
}

/* `min_sum_product` with the link in use, to the same bits. It passes over each label whose best way on costs more
 * than some other's worst. That is most of them where the positions' own energies differ more than the link's. */
INLINE void min_sum_of_contenders(Row *restrict out, const Row *in, Link *link, int64_t labels) {
  if (!link->has_range) find_range(link, labels);
  vec ceiling = splat(LARGEST);
  EACH_VECTOR(v) ceiling = lesser(ceiling, in->vectors[v] + link->range[1].vectors[v]);
  ceiling = splat(least_lane(ceiling));
  uint64_t contenders[(EBM_WIDTH + 63) / 64] = {0};
  int count = 0;
  UNROLL_TILE for (int v = 0; v < VECTORS; v++) {
    vec floor = in->vectors[v] + link->range[0].vectors[v];
    contenders[v * LANES / 64] |= (uint64_t)equal_lanes(lesser(floor, ceiling), floor) << (v * LANES % 64);
  }
  for (int word = 0; word < (EBM_WIDTH + 63) / 64; word++) count += __builtin_popcountll(contenders[word]);
  if (2 * count > labels) {
    min_sum_product(out, in, link->energy, labels);
    return;
  }
  for (int first = 0; first < VECTORS; first += STRIP) {
    vec least[STRIP];
    UNROLL for (int v = 0; v < STRIP; v++) least[v] = splat(INF);
    for (int word = 0; word < (EBM_WIDTH + 63) / 64; word++)
      for (uint64_t left = contenders[word]; left; left &= left - 1) {
        int64_t j = 64 * word + __builtin_ctzll(left);
        UNROLL for (int v = 0; v < STRIP; v++)
          least[v] = lesser(least[v], in->at[j] + link->energy[j].vectors[first + v]);
      }
    UNROLL for (int v = 0; v < STRIP; v++) out->vectors[first + v] = least[v];
  }
}

#endif
