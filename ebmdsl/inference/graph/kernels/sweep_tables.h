/* The `Sweeper`: a batch of factor graphs, laid out for methods that sweep over the variables again and again. Each
 * table's form (Potts, banded, parity and so on) is found from its values.
 *
 * sweep_layout.h renumbers the variables and factors, and `original` maps back to the caller's numbers. A slot is one
 * entry of a factor's scope, and an edge is a slot seen from its variable. Edges are listed by variable, in CSR form.
 * Where all factors are pairs, only the slots are stored, as `links`: twice the factor's number, plus the position.
 *
 * A `Row` has a number for each label of one variable, padded to EBM_WIDTH. A cavity is a variable's message to a
 * factor, and `duals` are the messages of TRW-S. A wave is a set of variables that threads may visit at once. */
#ifndef EBM_SWEEP_TABLES_H
#define EBM_SWEEP_TABLES_H

#include "../../../backends/arena.h"
#include "../../../backends/thread_pool.h"
#include "incumbents.h"
#include "../../../backends/row.h"

#define EPSILON (EBM_DOUBLE ? 0x1p-52 : 0x1p-23)
/* Up to this many distances, shifting whole rows beats a scan label by label. */
#define WIDEST_BAND 24
#define NOINLINE __attribute__((noinline))

/* The forms of a table. The last three depend on |a - b| alone, and are constant from `band` on. Potts is a band of
 * 1. */
enum { DENSE_PAIR, DENSE, PARITY, BANDED, LINEAR, QUADRATIC };

typedef struct {
  const real *values, *transposed; /* a pair's table, with a row for each label of its first and its second variable */
  int64_t size;
  int32_t form, arity, band, counts[2];
  real minimum, range; /* of its finite entries */
  real height;         /* for the last three forms: the last entry of a row less the first */
  int has_inf;
  int32_t conflicts; /* the most labels of one variable that can leave a label of another without a finite entry */
} Table;

typedef struct {
  int32_t table, first_slot, original;
  real weight;
} Factor;

/* An edge of the factor graph, seen from its variable. `position` is the variable's index in the scope. `has_earlier`
 * and `has_later` say whether the scope has a variable with a lower or a higher number. */
typedef struct {
  int32_t factor, dual_row, other; /* `other`: the other variable of a pair, or else -1 */
  uint8_t position, has_earlier, has_later;
} Edge;

/* One thread's workspace. `cavities` has a spare row after those of the widest scope. */
typedef struct {
  Row *cavities;
  real *joint; /* an entry for each of one table's */
  double *envelope; /* with `apexes`, for the lower envelope of parabolas */
  int32_t *apexes;
} Scratch;

/* The reductions of a sweep: a sum, the sum of its terms' magnitudes (for rounding error), and a maximum. */
typedef struct {
  double sum, magnitude, maximum;
} Totals;

/* For sweep_smooth.h, where every factor is pairwise and rises with |a - b|. */
typedef struct {
  int32_t band, stride; /* the band is 0 unless all factors are smooth */
  real *heights;        /* at the distances 1 to `band`: for each factor, or once if the stride is 0 */
  int32_t *splits;      /* where each variable's links to later ones start */
  Totals *bases;        /* for each sample: its factors' minima, and their magnitudes with their ranges */
} Smoothness;

typedef struct Waves Waves;
typedef struct Spins Spins;

typedef struct {
  Graphs graphs;
  int64_t variables, slots, dual_rows, table_count, largest_table, largest_arity;
  int32_t *original, *counts, *slot_variable, *edge_starts;
  int32_t *visiting; /* the variables, wave by wave; see sweep_waves.h */
  Row *unary;        /* clamped, and less its minimum */
  double *floors;    /* for each sample, the sum of those minima */
  Edge *edges;       /* NULL if there are `links` */
  int32_t *links;
  Factor *factors;
  Table *tables;
  Smoothness smooth;
  Facts *facts; /* for each sample */
  /* Each method allocates those of these that it needs. */
  Row *messages, *duals, *beliefs;
  real *appearances; /* each factor's appearance probability in tree-reweighted BP; otherwise NULL */
  int32_t *labels, *trial; /* the second is in the caller's numbering */
  int8_t *is_stale; /* in descent and sampling, the variables whose neighbours have changed */
  Row *fields;      /* this and `spins` are for sweep_gibbs.h */
  Spins *spins;
  Scratch scratch;
  /* A worker thread has a copy of the fields above, and must not use the rest. */
  Arena arena, set_up; /* the second is freed once the graphs are laid out */
  Waves **waves; /* for each sample, or NULL */
  int64_t threads, scratches;
  Scratch scratch_of[MAX_WORKERS];
  Buffer wave_numbers, parts[10]; /* workspace; the parts are for sweep_search.h */
} Sweeper;

/* The edge with the number `at`, which is one of v's. */
INLINE Edge edge_of(const Sweeper *s, int64_t v, int32_t at) {
  if (!s->links) return s->edges[at];
  int32_t link = s->links[at], other = s->slot_variable[link ^ 1];
  return (Edge){link >> 1, link >> 1, other, link & 1, other < v, other > v};
}

INLINE int32_t *scope_of(const Sweeper *s, const Factor *factor) { return s->slot_variable + factor->first_slot; }

static int is_parity(const Table *table) {
  for (int64_t at = 0; at < table->size; at++)
    if (table->values[at] != table->values[__builtin_parityll(at)]) return 0;
  return 1;
}

/* Whether a banded table is a truncated multiple of |a - b|^power. */
static int grows_as_power(const Table *table, int power) {
  const real *by_distance = table->values;
  double unit = (double)by_distance[table->band - 1] - by_distance[0];
  for (int32_t d = 1; d < table->band; d++) {
    double wanted = unit * pow((double)d / (table->band - 1), power);
    if (!(fabs(by_distance[d] - by_distance[0] - wanted) <= 4 * EPSILON * (wanted + fabs(by_distance[0])))) return 0;
  }
  /* Beyond the band the table is flat, which is right only if the power would have passed that height. */
  double next = unit * pow(table->band / (table->band - 1.0), power);
  return unit > 0 && by_distance[table->band] - by_distance[0] <= next + 4 * EPSILON * (next + fabs(by_distance[0]));
}

static void find_pair_form(Sweeper *s, Table *table) {
  int32_t rows = table->counts[0], columns = table->counts[1];
  const real *values = table->values;
  int is_symmetric = rows == columns, is_by_distance = is_symmetric && values[0] < INF;
  for (int32_t a = 0; a < rows && is_symmetric; a++)
    for (int32_t b = 0; b < columns; b++) {
      is_symmetric &= values[(int64_t)a * columns + b] == values[(int64_t)b * columns + a];
      is_by_distance &= values[(int64_t)a * columns + b] == values[abs(a - b)];
    }
  table->form = DENSE_PAIR;
  table->transposed = values;
  if (!is_symmetric) {
    real *transposed = ALLOC(&s->arena, real, table->size);
    for (int32_t a = 0; a < rows; a++)
      for (int32_t b = 0; b < columns; b++) transposed[(int64_t)b * rows + a] = values[(int64_t)a * columns + b];
    table->transposed = transposed;
  }
  for (int32_t d = 1; d < rows && is_by_distance; d++) is_by_distance = values[d] >= values[d - 1];
  if (!is_symmetric || !is_by_distance) return;
  for (table->band = rows; table->band > 1 && values[table->band - 1] == values[rows - 1];) table->band--;
  table->form = BANDED, table->height = values[rows - 1] - values[0];
  if (table->band > WIDEST_BAND && values[rows - 1] < INF)
    table->form = grows_as_power(table, 1) ? LINEAR : grows_as_power(table, 2) ? QUADRATIC : BANDED;
}

/* The most infinite entries in a row or a column of a pair's table. */
static int32_t most_conflicts(const Table *table) {
  int32_t most = 0;
  for (int side = 0; side < 2; side++) {
    const real *entry = side ? table->transposed : table->values;
    for (int32_t a = 0; a < table->counts[side]; a++) {
      int32_t count = 0;
      for (int32_t b = 0; b < table->counts[!side]; b++) count += *entry++ == INF;
      if (count > most) most = count;
    }
  }
  return most;
}

static Table describe_table(Sweeper *s, const real *values, const int32_t *scope, int32_t arity) {
  const Graphs *graphs = &s->graphs;
  Table table = {.values = values, .size = 1, .form = DENSE, .arity = arity, .minimum = INF,
                 .counts = {graphs->counts[scope[0]], graphs->counts[scope[1]]}};
  int is_binary = 1;
  for (int32_t p = 0; p < table.arity; p++)
    table.size *= graphs->counts[scope[p]], is_binary &= graphs->counts[scope[p]] == 2;
  real maximum = -INF;
  for (int64_t at = 0; at < table.size; at++) {
    real value = table.values[at];
    table.has_inf |= value == INF;
    if (value < table.minimum) table.minimum = value;
    if (value > maximum && value < INF) maximum = value;
  }
  table.range = maximum > table.minimum ? maximum - table.minimum : 0;
  if (table.arity == 2) find_pair_form(s, &table);
  else if (is_binary && is_parity(&table)) table.form = PARITY;
  if (table.has_inf) table.conflicts = table.arity == 2 ? most_conflicts(&table) : INT32_MAX;
  if (table.size > s->largest_table) s->largest_table = table.size;
  if (table.arity > s->largest_arity) s->largest_arity = table.arity;
  return table;
}

static Scratch new_scratch(Sweeper *s) {
  return (Scratch){ALLOC(&s->arena, Row, s->largest_arity + 2), ALLOC(&s->arena, real, s->largest_table + LANES),
                   ALLOC(&s->arena, double, EBM_WIDTH + 1), ALLOC(&s->arena, int32_t, EBM_WIDTH)};
}

/* For `should_stop`: about the most that a variable or a factor costs in a sweep. */
#define VISIT_WORK (EBM_WIDTH * EBM_WIDTH + s->largest_table)

#define EACH_VARIABLE(v) for (int64_t v = s->graphs.starts[sample]; v < s->graphs.starts[sample + 1]; v++)
#define EACH_FACTOR(factor)                                                 \
  for (const Factor *factor = s->factors + s->graphs.factor_starts[sample], \
                    *end = s->factors + s->graphs.factor_starts[sample + 1]; factor < end; factor++)
/* `edge` points to a temporary, and `edge_at` is its number. */
#define EACH_EDGE(edge, v)                                                                               \
  for (int32_t edge_at = s->edge_starts[v], edge_end = s->edge_starts[v + 1], once = 1; once; once = 0) \
    for (Edge current, *edge = &current; edge_at < edge_end && (current = edge_of(s, v, edge_at), 1); edge_at++)

#endif
