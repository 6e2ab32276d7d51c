/* The `Sweeper`: a batch of factor graphs, laid out for methods that sweep over the variables again and again. Each
 * table's form (Potts, banded, parity and so on) is found from its values.
 *
 * Variables are renumbered in breadth-first order, which makes one sweep enough on a tree, and on a grid keeps each
 * step from waiting for the one before. Factors are sorted by their first variable. A slot is one entry of a factor's
 * scope. `edges` lists the slots by variable, in CSR form, and `original` maps back to the caller's numbers.
 *
 * A `Row` has a number for each label of one variable, padded to EBM_WIDTH. A cavity is a variable's message to a
 * factor, and `duals` are the messages of TRW-S. A wave is a set of variables that threads may visit at once. */
#ifndef EBM_SWEEP_TABLES_H
#define EBM_SWEEP_TABLES_H

#include "../../../backends/arena.h"
#include "../../../backends/thread_pool.h"
#include "tables.h"
#include "../../../backends/row.h"

#define EPSILON (EBM_DOUBLE ? 0x1p-52 : 0x1p-23)
/* Up to this many distances, shifting whole rows beats a scan label by label. */
#define WIDEST_BAND 24
#define QUEUE_AHEAD 16 /* how far ahead the breadth-first search prefetches */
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

/* A summary of one sample; mirrors the Python class `Facts`. `scale` is the geometric mean of the factors' ranges, and
 * `floor` is the sum of all terms' minima. */
typedef struct {
  double is_forest, has_inf, scale, floor;
} Facts;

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

/* For sweep_smooth.h, where every factor is pairwise and rises with |a - b|. `links` holds slots: twice the factor's
 * number, plus the position. */
typedef struct {
  int32_t band, stride;    /* the band is 0 unless all factors are smooth */
  real *heights;           /* at the distances 1 to `band`: for each factor, or once if the stride is 0 */
  int32_t *links, *splits; /* laid out like the edges; where each variable's links to later ones start */
  Totals *bases;           /* for each sample: its factors' minima, and their magnitudes with their ranges */
} Smoothness;

typedef struct Waves Waves;

typedef struct {
  Graphs graphs;
  int64_t variables, slots, dual_rows, table_count, largest_table, largest_arity;
  int32_t *original, *counts, *slot_variable, *edge_starts;
  int32_t *visiting; /* the variables, wave by wave; see sweep_waves.h */
  Row *unary;        /* clamped, and less its minimum */
  double *floors;    /* for each sample, the sum of those minima */
  Edge *edges;
  Factor *factors;
  Table *tables;
  Smoothness smooth;
  /* Each method allocates those of these that it needs. */
  Row *messages, *duals, *beliefs;
  real *appearances; /* each factor's appearance probability in tree-reweighted BP; otherwise NULL */
  int32_t *labels;
  int8_t *is_stale; /* in descent, the variables whose neighbours have changed */
  Scratch scratch;
  /* A worker thread has a copy of the fields above, and must not use the rest. */
  Arena arena;
  Waves **waves; /* for each sample, or NULL */
  int64_t threads, scratches;
  Scratch scratch_of[MAX_WORKERS];
  Buffer wave_numbers, parts[8]; /* workspace; the parts are for sweep_search.h */
} Sweeper;

INLINE int has_only_pairs(const Graphs *graphs) {
  return graphs->slot_starts[graphs->factor_starts[graphs->samples]] == 2 * graphs->factor_starts[graphs->samples];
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

static Table describe_table(Sweeper *s, int64_t factor) {
  const Graphs *graphs = &s->graphs;
  const int32_t *scope = graphs->scopes + graphs->slot_starts[factor];
  Table table = {.values = graphs->energies + graphs->table_at[factor], .size = 1,
                 .form = DENSE, .arity = graphs->slot_starts[factor + 1] - graphs->slot_starts[factor], .minimum = INF,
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
  if (table.size > s->largest_table) s->largest_table = table.size;
  if (table.arity > s->largest_arity) s->largest_arity = table.arity;
  return table;
}

/* The graph in the caller's numbering, while it is being laid out. */
typedef struct {
  int32_t *starts, *factors; /* of each variable */
  int32_t *table_of, *new_number, *renumbered;
} Incidence;

/* Whether a factor's table has the shape and the entries of that of an earlier one. */
INLINE int repeats_table(const Graphs *graphs, int64_t factor, int64_t earlier) {
  if (graphs->table_at[factor] == graphs->table_at[earlier]) return 1;
  int64_t slot = graphs->slot_starts[factor], other = graphs->slot_starts[earlier], size = 1;
  if (graphs->slot_starts[factor + 1] - slot != graphs->slot_starts[earlier + 1] - other) return 0;
  for (; slot < graphs->slot_starts[factor + 1]; slot++, other++) {
    if (graphs->counts[graphs->scopes[slot]] != graphs->counts[graphs->scopes[other]]) return 0;
    size *= graphs->counts[graphs->scopes[slot]];
  }
  const real *energies = graphs->energies;
  return !memcmp(energies + graphs->table_at[factor], energies + graphs->table_at[earlier], size * sizeof(real));
}

/* Factors that follow each other and have equal tables share a description. */
static void describe_tables(Sweeper *s, const int8_t *chosen, Incidence *incidence) {
  const Graphs *graphs = &s->graphs;
  for (int64_t sample = 0, last = -1; sample < graphs->samples; sample++)
    for (int64_t f = graphs->factor_starts[sample]; chosen[sample] && f < graphs->factor_starts[sample + 1]; last = f++)
      incidence->table_of[f] = (s->table_count += last < 0 || !repeats_table(graphs, f, last)) - 1;
  s->tables = ALLOC(&s->arena, Table, s->table_count);
  for (int64_t sample = 0, count = 0; sample < graphs->samples; sample++)
    for (int64_t f = graphs->factor_starts[sample]; chosen[sample] && f < graphs->factor_starts[sample + 1]; f++)
      if (incidence->table_of[f] == count) s->tables[count++] = describe_table(s, f);
}

static void list_factors_by_variable(const Sweeper *s, Incidence *incidence) {
  const Graphs *graphs = &s->graphs;
  for (int64_t slot = 0; slot < s->slots; slot++) incidence->starts[graphs->scopes[slot] + 2]++;
  for (int64_t v = 0; v < s->variables; v++) incidence->starts[v + 2] += incidence->starts[v + 1];
  for (int64_t f = 0; f < graphs->factor_starts[graphs->samples]; f++)
    for (int64_t slot = graphs->slot_starts[f]; slot < graphs->slot_starts[f + 1]; slot++)
      incidence->factors[incidence->starts[graphs->scopes[slot] + 1]++] = f;
}

/* On a grid, each variable in the queue lies a row away from the last, so every read would miss the cache. Each step
 * here needs what the one above it has fetched by then. */
INLINE void prefetch_queue(const Graphs *graphs, const Incidence *incidence, const int32_t *queue) {
  __builtin_prefetch(incidence->starts + queue[QUEUE_AHEAD]),
  __builtin_prefetch(incidence->new_number + queue[QUEUE_AHEAD]);
  __builtin_prefetch(incidence->factors + incidence->starts[queue[3 * QUEUE_AHEAD / 4]]);
  const int32_t *soon = incidence->starts + queue[QUEUE_AHEAD / 2], *next = incidence->starts + queue[QUEUE_AHEAD / 4];
  for (const int32_t *f = incidence->factors + soon[0]; f < incidence->factors + soon[1]; f++) {
    __builtin_prefetch(graphs->slot_starts + *f);
    __builtin_prefetch(incidence->renumbered + *f), __builtin_prefetch(incidence->table_of + *f);
  }
  for (int32_t at = next[0]; at < next[1]; at++)
    __builtin_prefetch(graphs->scopes + graphs->slot_starts[incidence->factors[at]]);
}

/* Renumbers a sample's variables and factors, and returns the number of its connected components. `new_number` and
 * `renumbered` hold the new numbers plus 1, so that 0 means unseen. */
static int64_t renumber(Sweeper *s, int64_t sample, Incidence *incidence) {
  const Graphs *graphs = &s->graphs;
  int64_t placed = graphs->starts[sample], done = placed, components = 0, factor = graphs->factor_starts[sample];
  int64_t next_slot = graphs->slot_starts[factor];
  for (int64_t start = done; start < graphs->starts[sample + 1]; start++) {
    if (!incidence->new_number[start])
      s->original[placed] = start, incidence->new_number[start] = ++placed, components++;
    for (; done < placed; done++) {
      if (done + QUEUE_AHEAD < placed) prefetch_queue(graphs, incidence, s->original + done);
      for (int32_t v = s->original[done], at = incidence->starts[v]; at < incidence->starts[v + 1]; at++) {
        int32_t f = incidence->factors[at];
        if (incidence->renumbered[f]) continue;
        s->factors[factor] = (Factor){incidence->table_of[f], next_slot, f, weight_of(graphs, f)};
        incidence->renumbered[f] = ++factor;
        for (int64_t slot = graphs->slot_starts[f]; slot < graphs->slot_starts[f + 1]; slot++) {
          int32_t other = graphs->scopes[slot];
          if (!incidence->new_number[other]) s->original[placed] = other, incidence->new_number[other] = ++placed;
          s->slot_variable[next_slot++] = incidence->new_number[other] - 1;
        }
      }
    }
  }
  return components;
}

static void lay_out_edges(Sweeper *s, int64_t sample, const Incidence *incidence) {
  const Graphs *graphs = &s->graphs;
  int32_t edge = s->edge_starts[graphs->starts[sample]] = graphs->slot_starts[graphs->factor_starts[sample]];
  for (int64_t v = graphs->starts[sample]; v < graphs->starts[sample + 1]; v++) {
    s->edge_starts[v + 1] = edge; /* a cursor, which ends as the next variable's start */
    edge += incidence->starts[s->original[v] + 1] - incidence->starts[s->original[v]];
  }
  if (has_only_pairs(graphs)) s->dual_rows = graphs->factor_starts[sample]; /* a row has its factor's number */
  for (int32_t f = graphs->factor_starts[sample]; f < graphs->factor_starts[sample + 1]; f++) {
    const int32_t *scope = scope_of(s, &s->factors[f]), arity = s->tables[s->factors[f].table].arity;
    int32_t first = scope[0], last = scope[0];
    for (int p = 1; p < arity; p++)
      first = scope[p] < first ? scope[p] : first, last = scope[p] > last ? scope[p] : last;
    for (int p = 0; p < arity; p++) /* the ends of a pair take turns with one row of duals */
      s->edges[s->edge_starts[scope[p] + 1]++] =
          (Edge){f, s->dual_rows + (arity > 2) * p, arity == 2 ? scope[1 - p] : -1, p,
                 scope[p] > first, scope[p] < last};
    s->dual_rows += arity == 2 ? 1 : arity;
  }
}

/* A sample's `Facts`, given its number of connected components. The floor does not include the unary energies yet. */
static Facts facts_of(const Sweeper *s, int64_t sample, int64_t components) {
  const Graphs *graphs = &s->graphs;
  int64_t first = graphs->factor_starts[sample], count = graphs->factor_starts[sample + 1] - first;
  int64_t slots = graphs->slot_starts[first + count] - graphs->slot_starts[first];
  int has_inf = 0;
  double log_sum = 0, nonconstant = 0, last = 0, logarithm = 0, floor = 0;
  for (const Factor *factor = s->factors + first; factor < s->factors + first + count; factor++) {
    double range = fabs(factor->weight) * s->tables[factor->table].range, minimum = s->tables[factor->table].minimum;
    if (minimum < INF) floor += factor->weight * minimum - (factor->weight < 0 ? range : 0);
    has_inf |= s->tables[factor->table].has_inf;
    if (range > 0 && range != last) logarithm = log(last = range);
    if (range > 0) log_sum += logarithm, nonconstant++;
  }
  int is_forest = slots == graphs->starts[sample + 1] - graphs->starts[sample] + count - components;
  return (Facts){is_forest, has_inf, nonconstant ? exp(log_sum / nonconstant) : 1, floor};
}

static Scratch new_scratch(Sweeper *s) {
  return (Scratch){ALLOC(&s->arena, Row, s->largest_arity + 2), ALLOC(&s->arena, real, s->largest_table + LANES),
                   ALLOC(&s->arena, double, EBM_WIDTH + 1), ALLOC(&s->arena, int32_t, EBM_WIDTH)};
}

/* Fills in all but the unary energies and the waves. */
static void lay_out(Sweeper *s, const int8_t *chosen, Facts *facts) {
  const Graphs *graphs = &s->graphs;
  Arena *arena = &s->arena;
  int64_t n = s->variables = graphs->starts[graphs->samples], factors = graphs->factor_starts[graphs->samples];
  s->slots = graphs->slot_starts[factors];
  Incidence incidence = {ALLOC(arena, int32_t, n + 2), ALLOC(arena, int32_t, s->slots), ALLOC(arena, int32_t, factors),
                         ALLOC(arena, int32_t, n), ALLOC(arena, int32_t, factors)};
  s->original = ALLOC(arena, int32_t, n), s->counts = ALLOC(arena, int32_t, n), s->labels = ALLOC(arena, int32_t, n);
  s->slot_variable = ALLOC(arena, int32_t, s->slots), s->edge_starts = ALLOC(arena, int32_t, n + 1);
  s->unary = ALLOC(arena, Row, n), s->floors = ALLOC(arena, double, graphs->samples);
  s->is_stale = ALLOC(arena, int8_t, n), s->visiting = ALLOC(arena, int32_t, n);
  s->waves = ALLOC(arena, Waves *, graphs->samples);
  s->edges = ALLOC(arena, Edge, s->slots), s->factors = ALLOC(arena, Factor, factors);
  describe_tables(s, chosen, &incidence);
  list_factors_by_variable(s, &incidence);
  for (int64_t sample = 0; sample < graphs->samples; sample++) {
    if (!chosen[sample]) continue;
    facts[sample] = facts_of(s, sample, renumber(s, sample, &incidence));
    lay_out_edges(s, sample, &incidence);
  }
  s->scratch = s->scratch_of[s->scratches++] = new_scratch(s);
}

/* For `should_stop`: about the most that a variable or a factor costs in a sweep. */
#define VISIT_WORK (EBM_WIDTH * EBM_WIDTH + s->largest_table)

#define EACH_VARIABLE(v) for (int64_t v = s->graphs.starts[sample]; v < s->graphs.starts[sample + 1]; v++)
#define EACH_FACTOR(factor)                                                 \
  for (const Factor *factor = s->factors + s->graphs.factor_starts[sample], \
                    *end = s->factors + s->graphs.factor_starts[sample + 1]; factor < end; factor++)
#define EACH_EDGE(edge, v) \
  for (const Edge *edge = s->edges + s->edge_starts[v], *end = s->edges + s->edge_starts[v + 1]; edge < end; edge++)

#endif
