/* A search for any configuration of finite energy: a constraint satisfaction problem.
 *
 * It backtracks, maintains generalised arc consistency, and branches on the variable with the fewest values for each
 * dead end that it has been part of (like dom/wdeg, Boussemart et al. 2004). `allowed` is [variables, EBM_WIDTH], and
 * `trail` lists the removed values so that they can be restored. */
#ifndef EBM_SWEEP_SEARCH_H
#define EBM_SWEEP_SEARCH_H

#include "sweep_tables.h"

typedef struct {
  int32_t variable, value;
  int64_t trail_length; /* of a choice: before it was made */
} Removal;

typedef struct {
  Sweeper *s;
  int64_t first, first_factor, factor_count, effort_left, trail_length, queue_length;
  int8_t *allowed, *supported, *is_queued; /* `supported` is [arity, EBM_WIDTH], for the factor being checked */
  int32_t *sizes, *queue; /* each variable's number of allowed values; the factors of three or more to check */
  double *dead_ends; /* for each variable, 1 plus the dead ends that it has been part of */
  Removal *trail;
  int32_t *changed; /* the variables whose factors have yet to see that they have lost values */
  int8_t *has_changed;
  int64_t change_count;
} Search;

INLINE int8_t *allowed_of(const Search *search, int64_t v) { return search->allowed + (v - search->first) * EBM_WIDTH; }

INLINE void note_change(Search *search, int32_t v) {
  if (!search->has_changed[v - search->first]) search->changed[search->change_count++] = v;
  search->has_changed[v - search->first] = 1;
}

INLINE void remove_value(Search *search, int32_t v, int32_t value) {
  allowed_of(search, v)[value] = 0;
  search->sizes[v - search->first]--;
  search->trail[search->trail_length++] = (Removal){v, value, 0};
  note_change(search, v);
}

/* Marks as supported the values of each finite entry whose labels are all allowed, and returns whether there is one. It
 * recurses over the scope: `at` is the flat index of the labels before `position`. */
static int mark_support(Search *search, const Factor *factor, int position, int64_t at) {
  const Sweeper *s = search->s;
  const Table *table = &s->tables[factor->table];
  if (position == table->arity) return search->effort_left--, table->values[at] < INF;
  int32_t v = scope_of(s, factor)[position], any = 0;
  for (int32_t k = 0; k < s->counts[v]; k++)
    if (allowed_of(search, v)[k] && mark_support(search, factor, position + 1, at * s->counts[v] + k))
      any = search->supported[position * EBM_WIDTH + k] = 1;
  return any;
}

/* Removes a factor's unsupported values. Returns 0 at a dead end. */
static int revise_factor(Search *search, const Factor *factor) {
  const Sweeper *s = search->s;
  const int arity = s->tables[factor->table].arity;
  memset(search->supported, 0, arity * EBM_WIDTH);
  const int is_consistent = mark_support(search, factor, 0, 0);
  for (int p = 0; p < arity; p++) {
    int32_t v = scope_of(s, factor)[p];
    search->dead_ends[v - search->first] += !is_consistent;
    for (int32_t k = 0; k < s->counts[v] && is_consistent; k++)
      if (allowed_of(search, v)[k] && !search->supported[p * EBM_WIDTH + k]) remove_value(search, v, k);
  }
  return is_consistent;
}

/* Removes the values of a pair's other variable that none of v's supports. Returns 0 at a dead end. */
static int revise_neighbour(Search *search, int32_t v, const Edge *edge, const Table *table) {
  const int32_t other = edge->other, count = search->s->counts[v], width = search->s->counts[other];
  const int8_t *own = allowed_of(search, v), *allowed = allowed_of(search, other);
  const real *rows = edge->position ? table->transposed : table->values;
  int32_t first = 0;
  while (!own[first]) first++;
  for (int32_t k = 0; k < width; k++) {
    if (rows[(int64_t)first * width + k] < INF || !allowed[k]) continue;
    int32_t a = first + 1;
    while (a < count && !(own[a] && rows[(int64_t)a * width + k] < INF)) a++;
    search->effort_left -= a - first;
    if (a == count) remove_value(search, other, k);
  }
  search->effort_left -= width / 4;
  if (search->sizes[other - search->first]) return 1;
  return search->dead_ends[v - search->first]++, search->dead_ends[other - search->first]++, 0;
}

/* Revises the pairs of a variable that has lost values, and queues its larger factors. Returns 0 at a dead end. */
static int propagate_change(Search *search, int32_t v) {
  const Sweeper *s = search->s;
  EACH_EDGE(edge, v) {
    const Table *table = &s->tables[s->factors[edge->factor].table];
    search->effort_left--;
    if (search->sizes[v - search->first] > table->conflicts) continue;
    if (table->arity == 2) {
      if (!revise_neighbour(search, v, edge, table)) return 0;
    } else if (!search->is_queued[edge->factor - search->first_factor]) {
      search->is_queued[edge->factor - search->first_factor] = 1;
      search->queue[search->queue_length++] = edge->factor;
    }
  }
  return 1;
}

/* Removes unsupported values until nothing changes, by pairs first, which cost least. Returns 0 at a dead end. */
static int make_consistent(Search *search) {
  const Sweeper *s = search->s;
  int is_consistent = 1;
  while (search->change_count || search->queue_length) {
    leave_if_stopped(&search->s->arena, VISIT_WORK);
    if (search->change_count) {
      const int32_t v = search->changed[--search->change_count];
      search->has_changed[v - search->first] = 0;
      is_consistent = is_consistent && propagate_change(search, v);
    } else {
      const int32_t f = search->queue[--search->queue_length];
      search->is_queued[f - search->first_factor] = 0;
      is_consistent = is_consistent && revise_factor(search, &s->factors[f]);
    }
  }
  return is_consistent;
}

/* The current label if that is still allowed, and otherwise the allowed one of minimum unary energy. */
static int32_t preferred_value(const Search *search, int32_t v) {
  const Sweeper *s = search->s;
  const int8_t *allowed = allowed_of(search, v);
  int32_t best = -1;
  for (int32_t k = 0; k < s->counts[v]; k++)
    if (allowed[k] && (best < 0 || s->unary[v].at[k] < s->unary[v].at[best])) best = k;
  return allowed[s->labels[v]] ? s->labels[v] : best;
}

/* Until there is a dead end to learn from, the first variable that is open will do, which keeps big graphs quick. */
static int32_t next_to_branch(Search *search, int64_t count, int64_t *cursor) {
  int64_t best = -1;
  if (*cursor >= 0) {
    while (*cursor < count && search->sizes[*cursor] == 1) ++*cursor;
    return *cursor < count ? search->first + *cursor : -1;
  }
  for (int64_t n = 0; n < count; n++)
    if (search->sizes[n] > 1 &&
        (best < 0 || search->sizes[n] * search->dead_ends[best] < search->sizes[best] * search->dead_ends[n]))
      best = n;
  search->effort_left -= count / 4;
  return best < 0 ? -1 : search->first + best;
}

/* Searches within about `effort` steps. If it returns FOUND, `s->labels` has the configuration. */
static int satisfy(Sweeper *s, int64_t sample, int64_t effort) {
  int64_t first = s->graphs.starts[sample], count = s->graphs.starts[sample + 1] - first, depth = 0, cursor = 0;
  int64_t first_factor = s->graphs.factor_starts[sample], factors = s->graphs.factor_starts[sample + 1] - first_factor;
#define PART(number, type, length) \
  memset(RESERVE(&s->arena, s->parts + number, type, length), 0, (length) * sizeof(type))
  Search search = {s, first, first_factor, factors, effort, 0, 0, PART(0, int8_t, count * EBM_WIDTH),
                   PART(1, int8_t, s->largest_arity * EBM_WIDTH), PART(2, int8_t, factors), PART(3, int32_t, count),
                   PART(4, int32_t, factors), PART(5, double, count), PART(6, Removal, count * EBM_WIDTH),
                   PART(7, int32_t, count), PART(8, int8_t, count), 0};
  Removal *choices = PART(9, Removal, count);
#undef PART
  EACH_VARIABLE(v) {
    for (int32_t k = 0; k < s->counts[v]; k++)
      search.sizes[v - first] += allowed_of(&search, v)[k] = s->unary[v].at[k] < INF;
    if (!search.sizes[v - first]) return NONE_EXISTS;
    search.dead_ends[v - first] = 1;
    note_change(&search, v);
  }
  while (search.effort_left > 0) {
    if (make_consistent(&search)) {
      int32_t v = next_to_branch(&search, count, &cursor);
      if (v < 0) {
        EACH_VARIABLE(each) s->labels[each] = preferred_value(&search, each);
        return FOUND;
      }
      Removal choice = choices[depth++] = (Removal){v, preferred_value(&search, v), search.trail_length};
      for (int32_t k = 0; k < s->counts[v]; k++)
        if (k != choice.value && allowed_of(&search, v)[k]) remove_value(&search, v, k);
    } else if (depth--) {
      cursor = -1;
      while (search.trail_length > choices[depth].trail_length) {
        Removal undone = search.trail[--search.trail_length];
        allowed_of(&search, undone.variable)[undone.value] = 1, search.sizes[undone.variable - first]++;
      }
      remove_value(&search, choices[depth].variable, choices[depth].value);
    } else {
      return NONE_EXISTS;
    }
  }
  return GAVE_UP;
}

#endif
