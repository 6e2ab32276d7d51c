/* Laying a batch of factor graphs out in a `Sweeper`, from lists of factors or from stencils, with the same result.
 *
 * Variables are renumbered in breadth-first order, which makes one sweep enough on a tree, and on a grid keeps each
 * step from waiting for the one before. Factors are sorted by their first variable. A slot is one entry of a factor's
 * scope, and sweep_tables.h describes the rest. */
#ifndef EBM_SWEEP_LAYOUT_H
#define EBM_SWEEP_LAYOUT_H

#include "sweep_tables.h"

/* The state of `describe_tables`. */
typedef struct {
  Sweeper *s;
  int32_t *table_of; /* for each factor; NULL while the tables are only counted */
  int64_t count, table_at;
  int32_t arity, short_scope[MOST_STENCIL_ARITY];
  const int32_t *scope; /* with `table_at` and `arity`, that of the last new table */
} TableList;

/* Whether a factor's table has the shape and the entries of the last one. */
INLINE int repeats_table(const TableList *list, int64_t table_at, const int32_t *scope, int32_t arity) {
  const Graphs *graphs = &list->s->graphs;
  if (arity != list->arity || table_at == list->table_at) return arity == list->arity;
  int64_t size = 1;
  for (int32_t p = 0; p < arity; size *= graphs->counts[scope[p++]])
    if (graphs->counts[scope[p]] != graphs->counts[list->scope[p]]) return 0;
  return !memcmp(graphs->energies + table_at, graphs->energies + list->table_at, size * sizeof(real));
}

INLINE void list_table(TableList *list, int64_t factor, int64_t table_at, const int32_t *scope, int32_t arity) {
  Sweeper *s = list->s;
  if (!repeats_table(list, table_at, scope, arity)) {
    if (s->tables) s->tables[list->count] = describe_table(s, s->graphs.energies + table_at, scope, arity);
    list->scope = arity <= MOST_STENCIL_ARITY ? memcpy(list->short_scope, scope, arity * sizeof *scope) : scope;
    list->count++, list->arity = arity;
  }
  list->table_at = table_at;
  if (list->table_of) list->table_of[factor] = list->count - 1;
}

INLINE int list_pair_table(void *state, const Pair *pair) {
  TableList *list = state;
  if (!pair->larger) list_table(list, pair->factor, pair->table_at, (int32_t[]){pair->a, pair->b}, 2);
  else list_table(list, pair->factor, pair->table_at, STENCIL_SCOPE(pair->larger, pair->a), pair->larger->arity);
  return list->table_of || !list->s->tables; /* otherwise there is one table, which is now described */
}

/* Counts the tables, and describes them if there is room. Factors that follow each other and have equal tables share a
 * description. */
static int64_t describe_tables(Sweeper *s, const int8_t *chosen, int32_t *table_of) {
  const Graphs *graphs = &s->graphs;
  TableList list = {.s = s, .table_of = table_of};
  const int is_walked = s->links || graphs->stencils;
  for (int64_t sample = 0; sample < graphs->samples; sample++) {
    if (!chosen[sample]) continue;
    if (is_walked) for_each_factor(graphs, sample, list_pair_table, &list);
    for (int64_t f = graphs->factor_starts[sample]; !is_walked && f < graphs->factor_starts[sample + 1]; f++)
      list_table(&list, f, graphs->table_at[f], graphs->scopes + graphs->slot_starts[f],
                 graphs->slot_starts[f + 1] - graphs->slot_starts[f]);
  }
  return list.count;
}

/* The graph in the caller's numbering, while it is being laid out.
 *
 * Each variable has `width` numbers in `cells`. The first is its new number plus 1, so that 0 means unseen. With
 * stencils, one follows for each: the factor whose first variable this is, plus 1. */
typedef struct {
  int32_t *cells;
  int64_t width;
  int32_t *table_of;         /* of each factor; NULL if there is one table */
  int32_t *starts, *factors; /* without stencils: each variable's factors */
  int8_t *is_placed;         /* without stencils: for each factor */
  int64_t next_variable, next_factor, next_slot;
} Incidence;

INLINE int32_t *cell_of(const Incidence *incidence, int64_t v) { return incidence->cells + v * incidence->width; }

INLINE int enter_pair(void *incidence, const Pair *pair) {
  return cell_of(incidence, pair->a)[1 + pair->stencil] = pair->factor + 1, 1;
}

static void list_factors_by_variable(Sweeper *s, Incidence *incidence) {
  const Graphs *graphs = &s->graphs;
  incidence->starts = ALLOC(&s->set_up, int32_t, s->variables + 2);
  incidence->factors = ALLOC(&s->set_up, int32_t, s->slots);
  incidence->is_placed = ALLOC(&s->set_up, int8_t, graphs->factor_starts[graphs->samples]);
  for (int64_t slot = 0; slot < s->slots; slot++) incidence->starts[graphs->scopes[slot] + 2]++;
  for (int64_t v = 0; v < s->variables; v++) incidence->starts[v + 2] += incidence->starts[v + 1];
  for (int64_t f = 0; f < graphs->factor_starts[graphs->samples]; f++)
    for (int64_t slot = graphs->slot_starts[f]; slot < graphs->slot_starts[f + 1]; slot++)
      incidence->factors[incidence->starts[graphs->scopes[slot] + 1]++] = f;
}

/* The variable's new number. One that has none yet joins the queue, which is `original`. */
INLINE int32_t place_variable(Sweeper *s, Incidence *incidence, int32_t v) {
  int32_t *cell = cell_of(incidence, v);
  if (!*cell) s->original[incidence->next_variable] = v, *cell = ++incidence->next_variable;
  return *cell - 1;
}

INLINE void place_factor(Sweeper *s, Incidence *incidence, int32_t f, const int32_t *scope, int64_t arity) {
  s->factors[incidence->next_factor++] = (Factor){.first_slot = incidence->next_slot, .original = f};
  for (int64_t p = 0; p < arity; p++) s->slot_variable[incidence->next_slot++] = place_variable(s, incidence, scope[p]);
}

/* Places those factors of the variable with the new number `done` that read no earlier one, in their own order. */
INLINE void place_listed_factors(Sweeper *s, Incidence *incidence, int64_t done) {
  const Graphs *graphs = &s->graphs;
  for (int32_t v = s->original[done], at = incidence->starts[v]; at < incidence->starts[v + 1]; at++) {
    int32_t f = incidence->factors[at];
    const int64_t *slots = graphs->slot_starts + f;
    if (!incidence->is_placed[f]) place_factor(s, incidence, f, graphs->scopes + slots[0], slots[1] - slots[0]);
    incidence->is_placed[f] = 1;
  }
}

/* Whether a variable comes after the one with the new number `done`, as an unseen one will. */
#define IS_LATER(other) ((uint32_t)*cell_of(incidence, other) - 1 > (uint32_t)done)

/* The same for stencil n of a sample, if that has more than two slots. The variable may be in each of them. */
static NOINLINE void place_larger_factors(Sweeper *s, Incidence *incidence, int64_t sample, int64_t n, int64_t done) {
  const Stencil *stencil = s->graphs.stencils + sample * s->graphs.stencil_count + n;
  for (int32_t last = 0, next, next_first = 0;; last = next) {
    next = INT32_MAX;
    for (int p = 0; p < stencil->arity; p++) {
      const int64_t first = (int64_t)s->original[done] - STENCIL_SCOPE(stencil, 0)[p];
      int32_t f = first >= s->graphs.starts[sample] && first < s->graphs.starts[sample + 1]
                      ? cell_of(incidence, first)[1 + n] : 0;
      for (int q = 0; q < stencil->arity && f; q++) f = q == p || IS_LATER(STENCIL_SCOPE(stencil, first)[q]) ? f : 0;
      if (f > last && f < next) next = f, next_first = first;
    }
    if (next == INT32_MAX) return;
    place_factor(s, incidence, next - 1, STENCIL_SCOPE(stencil, next_first), stencil->arity);
  }
}

/* The same from all stencils. One of pairs may give a variable two factors: one forth from it, and one back. */
INLINE void place_stencil_factors(Sweeper *s, Incidence *incidence, int64_t sample, int64_t done) {
  const Graphs *graphs = &s->graphs;
  const Stencil *stencils = graphs->stencils + sample * graphs->stencil_count;
  int64_t v = s->original[done], first = graphs->starts[sample], end = graphs->starts[sample + 1];
  for (int64_t n = 0; n < graphs->stencil_count; n++) {
    if (stencils[n].arity > 2) {
      place_larger_factors(s, incidence, sample, n, done);
      continue;
    }
    int64_t offset = stencils[n].offset, before = v - offset, after = v + offset;
    int32_t forth = cell_of(incidence, v)[1 + n] && IS_LATER(after) ? cell_of(incidence, v)[1 + n] : 0;
    int32_t back = before >= first && before < end && IS_LATER(before) ? cell_of(incidence, before)[1 + n] : 0;
    if (back && back < forth) place_factor(s, incidence, back - 1, (int32_t[]){before, v}, 2);
    if (forth) place_factor(s, incidence, forth - 1, (int32_t[]){v, after}, 2);
    if (back > forth) place_factor(s, incidence, back - 1, (int32_t[]){before, v}, 2);
  }
}

/* Renumbers a sample's variables and factors, and returns the number of its connected components. */
static NOINLINE int64_t renumber(Sweeper *s, int64_t sample, Incidence incidence) {
  const Graphs *graphs = &s->graphs;
  int64_t done = incidence.next_variable = graphs->starts[sample], components = 0;
  int64_t first_factor = incidence.next_factor = graphs->factor_starts[sample];
  incidence.next_slot = first_slot_of(graphs, first_factor);
  if (graphs->stencils) for_each_factor(graphs, sample, enter_pair, &incidence);
  for (int64_t start = done; done < graphs->starts[sample + 1]; start++) {
    components += place_variable(s, &incidence, start) == done;
    for (; done < incidence.next_variable; done++) {
      if (graphs->stencils) place_stencil_factors(s, &incidence, sample, done);
      else place_listed_factors(s, &incidence, done);
    }
  }
  /* In a loop of their own, these scattered reads overlap. */
  for (Factor *factor = s->factors + first_factor; factor < s->factors + incidence.next_factor; factor++) {
    factor->weight = weight_of(graphs, factor->original);
    if (incidence.table_of) factor->table = incidence.table_of[factor->original];
  }
  return components;
}

static NOINLINE void lay_out_edges(Sweeper *s, int64_t sample) {
  const Graphs *graphs = &s->graphs;
  int32_t first_slot = first_slot_of(graphs, graphs->factor_starts[sample]);
  int32_t end_slot = first_slot_of(graphs, graphs->factor_starts[sample + 1]);
  int32_t *cursors = s->edge_starts + 1; /* each ends as the next variable's start */
  for (int32_t slot = first_slot; slot < end_slot; slot++) cursors[s->slot_variable[slot]]++;
  int32_t edge = s->edge_starts[graphs->starts[sample]] = first_slot;
  EACH_VARIABLE(v) edge += cursors[v], cursors[v] = edge - cursors[v];
  if (s->links) {
    for (int32_t slot = first_slot; slot < end_slot; slot++) s->links[cursors[s->slot_variable[slot]]++] = slot;
    s->dual_rows = end_slot / 2; /* a row has its factor's number */
    return;
  }
  for (int32_t f = graphs->factor_starts[sample]; f < graphs->factor_starts[sample + 1]; f++) {
    const int32_t *scope = scope_of(s, &s->factors[f]), arity = s->tables[s->factors[f].table].arity;
    int32_t first = scope[0], last = scope[0];
    for (int p = 1; p < arity; p++)
      first = scope[p] < first ? scope[p] : first, last = scope[p] > last ? scope[p] : last;
    for (int p = 0; p < arity; p++) /* the ends of a pair take turns with one row of duals */
      s->edges[cursors[scope[p]]++] =
          (Edge){f, s->dual_rows + (arity > 2) * p, arity == 2 ? scope[1 - p] : -1, p,
                 scope[p] > first, scope[p] < last};
    s->dual_rows += arity == 2 ? 1 : arity;
  }
}

/* A sample's `Facts`, given its number of connected components. The floor does not include the unary energies yet. */
static NOINLINE Facts facts_of(const Sweeper *s, int64_t sample, int64_t components) {
  const Graphs *graphs = &s->graphs;
  int64_t first = graphs->factor_starts[sample], count = graphs->factor_starts[sample + 1] - first;
  int64_t slots = first_slot_of(graphs, first + count) - first_slot_of(graphs, first);
  int has_inf = 0;
  double log_sum = 0, nonconstant = 0, product = 1, floor = 0;
  for (const Factor *factor = s->factors + first; factor < s->factors + first + count; factor++) {
    double range = fabs(factor->weight) * s->tables[factor->table].range, minimum = s->tables[factor->table].minimum;
    if (minimum < INF) floor += factor->weight * minimum - (factor->weight < 0 ? range : 0);
    has_inf |= s->tables[factor->table].has_inf;
    if (!(range > 0)) continue;
    double longer = product * range; /* one logarithm serves many factors */
    if (longer > 1e-200 && longer < 1e200) product = longer;
    else log_sum += log(product) + log(range), product = 1;
    nonconstant++;
  }
  int is_forest = slots == graphs->starts[sample + 1] - graphs->starts[sample] + count - components;
  return (Facts){is_forest, has_inf, nonconstant ? exp((log_sum + log(product)) / nonconstant) : 1, floor};
}

/* Fills in all but the unary energies and the waves. */
static void lay_out(Sweeper *s, const int8_t *chosen, Facts *facts) {
  const Graphs *graphs = &s->graphs;
  Arena *arena = &s->arena;
  int64_t n = s->variables = graphs->starts[graphs->samples], factors = graphs->factor_starts[graphs->samples];
  s->slots = first_slot_of(graphs, factors);
  s->original = ALLOC(arena, int32_t, n), s->counts = ALLOC(arena, int32_t, n), s->labels = ALLOC(arena, int32_t, n);
  s->slot_variable = ALLOC(arena, int32_t, s->slots), s->edge_starts = ALLOC(arena, int32_t, n + 1);
  s->unary = ALLOC(arena, Row, n), s->floors = ALLOC(arena, double, graphs->samples);
  s->is_stale = ALLOC(arena, int8_t, n), s->visiting = ALLOC(arena, int32_t, n);
  s->waves = ALLOC(arena, Waves *, graphs->samples);
  s->factors = ALLOC(arena, Factor, factors);
  if (s->slots == 2 * factors) s->links = ALLOC(arena, int32_t, s->slots);
  else s->edges = ALLOC(arena, Edge, s->slots);
  Incidence incidence = {.width = 1 + graphs->stencil_count};
  incidence.cells = ALLOC(&s->set_up, int32_t, n * incidence.width);
  s->table_count = describe_tables(s, chosen, NULL);
  s->tables = ALLOC(arena, Table, s->table_count);
  if (s->table_count > 1) incidence.table_of = ALLOC(&s->set_up, int32_t, factors);
  describe_tables(s, chosen, incidence.table_of);
  if (!graphs->stencils) list_factors_by_variable(s, &incidence);
  for (int64_t sample = 0; sample < graphs->samples; sample++)
    if (chosen[sample]) facts[sample] = facts_of(s, sample, renumber(s, sample, incidence));
  free_arena(&s->set_up, 0);
  for (int64_t sample = 0; sample < graphs->samples; sample++)
    if (chosen[sample]) lay_out_edges(s, sample);
  s->scratch = s->scratch_of[s->scratches++] = new_scratch(s);
}

#endif
