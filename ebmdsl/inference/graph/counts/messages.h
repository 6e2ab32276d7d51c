/* Belief propagation on a graph whose factors are functions of sums, for C and CUDA. count_graph.py explains the graph.
 *
 * A `vec` has one number for each sample in progress: in C a SIMD lane for each, and in CUDA just one. The including
 * file defines that type and its operations; `IN_LANE`, which picks a sample's number; and `EACH`, a loop that the
 * threads of a sample share. A cavity is a variable's message to a factor.
 *
 * In a code every variable is binary, and every factor a function of a parity. There a belief or a message is one
 * number, the energy of label 1 less that of label 0, and a factor has a bias: its energy for an odd sum less that for
 * an even one. A stored message is then always finite, so that subtracting it leaves an infinite belief as it is. A
 * belief is NaN if neither label is possible. */
#ifndef EBM_COUNT_MESSAGES_H
#define EBM_COUNT_MESSAGES_H

/* Around cycles of hard constraints finite messages may grow without end, and must not overflow into "impossible". */
#define LARGEST_MESSAGE ((real)(EBM_DOUBLE ? 1e290 : 1e30))

/* Mirrors the Python class. `order` and `layer_starts` are its schedule. Only a code has `parities` and the last two
 * arrays, and its checks and bits have the numbers of code_layout.py. */
typedef struct {
  int64_t variables, factors, layers, size;
  const int64_t *value_starts, *slot_starts, *message_starts, *table_at, *workspace_starts, *layer_starts, *parities;
  const int32_t *slot_variables, *increments, *spans, *order, *variable_places, *slot_origins;
} CountGraph;

/* Mirrors the Python class. */
typedef struct {
  double beta, iterations, tolerance, certainty, scale, damping, undamped, is_parallel;
} Settings;

/* Mirrors `Propagated`. Each has a row for each sample. */
typedef struct {
  int32_t *labels;
  real *beliefs, *messages;
  int8_t *converged;
} Results;

/* The samples in progress. A code's `energies` are its biases. Cavities come from `sources`, which are the beliefs or
 * their copy. */
typedef struct {
  vec *energies, *beliefs, *sources, *messages;
  vec damping, unit;
  real beta, tolerance, scale;
} State;

INLINE int64_t energy_count(const CountGraph *g) { return g->parities ? g->factors : g->size; }
INLINE int64_t belief_count(const CountGraph *g) { return g->parities ? g->variables : g->value_starts[g->variables]; }

INLINE int64_t message_count(const CountGraph *g) {
  return g->parities ? g->slot_starts[g->factors] : g->message_starts[g->slot_starts[g->factors]];
}

INLINE int64_t state_size(const CountGraph *g) { return energy_count(g) + 2 * belief_count(g) + message_count(g); }

/* `memory` has `state_size` entries. */
INLINE State new_state(const CountGraph *g, const Settings *settings, vec *memory) {
  State s;
  s.energies = memory, s.messages = s.energies + energy_count(g), s.beliefs = s.messages + message_count(g);
  s.sources = s.beliefs + (settings->is_parallel ? belief_count(g) : 0);
  s.damping = s.unit = splat(0), s.beta = settings->beta, s.tolerance = settings->tolerance, s.scale = settings->scale;
  return s;
}

/* Starts a sample in a lane, from its row of energies. */
INLINE void load_sample(const CountGraph *g, const State *s, const real *row, int lane) {
  EACH(n, message_count(g)) IN_LANE(s->messages[n], lane) = 0;
  if (g->parities) {
    EACH(v, g->variables) IN_LANE(s->beliefs[g->variable_places[v]], lane) = row[2 * v + 1] - row[2 * v];
    EACH(f, g->factors) IN_LANE(s->energies[f], lane) = row[g->parities[2 * f + 1]] - row[g->parities[2 * f]];
  } else {
    EACH(n, g->size) IN_LANE(s->energies[n], lane) = row[n];
    EACH(n, belief_count(g)) IN_LANE(s->beliefs[n], lane) = row[n];
  }
}

INLINE void store_pair(real *pair, real difference) {
  pair[0] = difference != difference ? INF : difference < 0 ? -difference : 0;
  pair[1] = difference != difference ? INF : difference > 0 ? difference : 0;
}

INLINE void store_sample(const CountGraph *g, const State *s, const Results *results, int64_t sample, int lane) {
  int32_t *labels = results->labels + sample * g->variables;
  real *beliefs = results->beliefs + sample * g->value_starts[g->variables];
  EACH(v, g->variables) {
    real *belief = beliefs + g->value_starts[v];
    int32_t label = 0, count = g->value_starts[v + 1] - g->value_starts[v];
    if (g->parities) {
      const real difference = IN_LANE(s->beliefs[g->variable_places[v]], lane);
      store_pair(belief, difference), label = difference < 0;
    }
    for (int32_t k = 0; k < count && !g->parities; k++) {
      belief[k] = IN_LANE(s->beliefs[g->value_starts[v] + k], lane);
      if (belief[k] < belief[label]) label = k;
    }
    labels[v] = label;
  }
  if (!results->messages) return;
  real *messages = results->messages + sample * g->message_starts[g->slot_starts[g->factors]];
  EACH(n, message_count(g)) {
    if (g->parities) store_pair(messages + 2 * (int64_t)g->slot_origins[n], IN_LANE(s->messages[n], lane));
    else messages[n] = IN_LANE(s->messages[n], lane);
  }
}

INLINE vec limited(vec x) { return blend((mask)(x < splat(INF)), vec_min(x, splat(LARGEST_MESSAGE)), x); }

/* Raises `excess` to how far a change passes the tolerance. `low` is the lesser size of the message's two values. */
INLINE vec with_change(const State *s, vec excess, vec change, vec low) {
  return vec_max(change - s->tolerance * (s->unit + low), excess);
}

/* The size of the message for the parity of two bits, from the sizes of theirs. */
INLINE vec box_plus(vec a, vec b, real beta) {
  vec least = vec_min(a, b);
  if (beta == INF) return least;
  vec ratio = (1 + exp_or_zero((a + b) * -beta)) / (1 + exp_or_zero(vec_abs(a - b) * -beta));
  return vec_max(least + vec_log(ratio) * (1 / beta), splat(0));
}

/* Updates the messages of a parity check, and its variables' beliefs. `workspace` has two entries for each slot. */
INLINE vec update_check(const CountGraph *g, const State *s, int64_t f, real beta, int is_measured, vec *workspace,
                        vec excess) {
  const int32_t *variables = g->slot_variables + g->slot_starts[f];
  const int64_t arity = g->slot_starts[f + 1] - g->slot_starts[f];
  vec *messages = s->messages + g->slot_starts[f], *cavities = workspace, *before = workspace + arity;
  vec sign = s->energies[f], size = vec_abs(sign), after = splat(INF);
  for (int64_t p = 0; p < arity; p++) {
    vec cavity = cavities[p] = s->sources[variables[p]] - messages[p];
    before[p] = size, sign = flip_sign(sign, cavity);
    if (p + 1 < arity) size = box_plus(size, vec_abs(cavity), beta);
  }
  for (int64_t p = arity; p--;) {
    vec cavity = cavities[p], old = messages[p];
    if (p + 1 == arity) size = before[p], after = vec_abs(cavity);
    else size = box_plus(before[p], after, beta), after = box_plus(after, vec_abs(cavity), beta);
    size = limited(size) * s->scale;
    vec message = flip_sign(size, flip_sign(sign, cavity));
    if (is_measured) {
      vec finite = flip_sign(size = vec_min(size, splat(LARGEST_MESSAGE)), message);
      excess = with_change(s, excess, vec_abs(finite - old), vec_min(size, vec_abs(old)));
    }
    message = (1 - s->damping) * message + s->damping * old;
    messages[p] = vec_max(vec_min(message, splat(LARGEST_MESSAGE)), splat(-LARGEST_MESSAGE));
    s->beliefs[variables[p]] = s->beliefs[variables[p]] - old + message;
  }
  return excess;
}

/* Negative in the samples where the signs of the beliefs break the check. */
INLINE vec check_sign(const CountGraph *g, const State *s, int64_t f) {
  vec sign = flip_sign(splat(1), s->energies[f]);
  for (int64_t slot = g->slot_starts[f]; slot < g->slot_starts[f + 1]; slot++)
    sign = flip_sign(sign, s->beliefs[g->slot_variables[slot]] + 0); /* the sum makes -0 positive */
  return sign;
}

/* Positive in the samples where a check is broken, or a belief is within `certainty` of a tie. */
INLINE vec doubt(const CountGraph *g, const State *s, real certainty) {
  vec found = splat(0);
  EACH(f, g->factors) {
    found = vec_max(-check_sign(g, s, f), found);
    if (f % 16 == 0 && min_lanes(found) > 0) return found;
  }
  if (certainty > 0) EACH(v, g->variables) found = vec_max(certainty - vec_abs(s->beliefs[v]), found);
  return found;
}

/* x - y, with inf for NaN. A value with an infinite message is truly impossible, so its cavity may be inf too. */
INLINE vec without(vec x, vec y) { return vec_min(x - y, splat(INF)); }

INLINE void normalise(vec *row, int64_t count) {
  vec least = row[0];
  for (int64_t k = 1; k < count; k++) least = vec_min(least, row[k]);
  for (int64_t k = 0; k < count; k++) row[k] = without(row[k], least);
}

/* A soft minimum with its term number `n`. */
INLINE vec accumulated(int64_t n, vec so_far, vec term, real beta) {
  if (!n) return term;
  return vec_soft_min(so_far, term, beta);
}

INLINE int64_t wrapped(int64_t total, int64_t span) { return total < span ? total : total - span; }

/* Updates the messages of any factor, and its variables' beliefs, by a forward and a backward pass over its totals. The
 * backward pass overwrites the forward one's rows. */
INLINE vec update_count(const CountGraph *g, const State *s, int64_t f, real beta, vec *workspace, vec excess) {
  const int64_t first = g->slot_starts[f], end = g->slot_starts[f + 1], *starts = g->message_starts;
  vec *cavities = workspace, *fresh = cavities + (starts[end] - starts[first]);
  vec *totals = fresh + (starts[end] - starts[first]);
  totals[0] = splat(0);
  for (int64_t slot = first, span = 1; slot < end; span = g->spans[slot++]) {
    const int64_t count = starts[slot + 1] - starts[slot], next_span = g->spans[slot];
    const vec *source = s->sources + g->value_starts[g->slot_variables[slot]];
    vec *cavity = cavities + (starts[slot] - starts[first]), *next = totals + span;
    for (int64_t k = 0; k < count; k++) cavity[k] = without(source[k], s->messages[starts[slot] + k]);
    normalise(cavity, count);
    if (slot + 1 == end || IS_STOPPED(span * count)) break;
    for (int64_t t = 0; t < next_span; t++) next[t] = splat(INF);
    for (int64_t k = 0; k < count; k++)
      for (int64_t t = 0, increment = g->increments[starts[slot] + k]; t < span; t++) {
        vec *to = next + wrapped(t + increment, next_span);
        *to = accumulated(k, *to, totals[t] + cavity[k], beta);
      }
    totals = next;
  }
  const vec *onward = s->energies + g->table_at[f];
  for (int64_t slot = end - 1; slot >= first; slot--) {
    const int64_t count = starts[slot + 1] - starts[slot], span = slot > first ? g->spans[slot - 1] : 1;
    if (IS_STOPPED(span * count)) break;
    const vec *cavity = cavities + (starts[slot] - starts[first]);
    for (int64_t t = 0; t < span; t++) {
      vec before = totals[t], sum = splat(INF);
      for (int64_t k = 0; k < count; k++) {
        vec rest = onward[wrapped(t + g->increments[starts[slot] + k], g->spans[slot])];
        fresh[k] = accumulated(t, fresh[k], before + rest, beta);
        sum = accumulated(k, sum, cavity[k] + rest, beta);
      }
      totals[t] = sum;
    }
    onward = totals;
    if (slot > first) totals -= slot - 1 > first ? g->spans[slot - 2] : 1;
    vec *old = s->messages + starts[slot], *belief = s->beliefs + g->value_starts[g->slot_variables[slot]];
    normalise(fresh, count);
    for (int64_t k = 0; k < count; k++) {
      vec message = limited(fresh[k]), low = vec_min(message, old[k]);
      excess = with_change(s, excess, vec_max(message, old[k]) - low, low);
      fresh[k] = vec_min((1 - s->damping) * message + s->damping * old[k], splat(INF));
    }
    normalise(fresh, count);
    for (int64_t k = 0; k < count; k++) belief[k] = without(belief[k], old[k]) + fresh[k], old[k] = fresh[k];
  }
  return excess;
}

/* Adds a factor's messages to its variables' beliefs. Summing them afresh clears the rounding errors of the updates. */
INLINE void add_messages(const CountGraph *g, const State *s, int64_t f) {
  for (int64_t slot = g->slot_starts[f]; slot < g->slot_starts[f + 1]; slot++) {
    vec *belief = s->beliefs + g->value_starts[g->slot_variables[slot]];
    for (int64_t at = g->message_starts[slot]; at < g->message_starts[slot + 1]; at++) *belief++ += s->messages[at];
  }
}

/* Whether a run is min-sum decoding, which stops only at a codeword and so need not measure its changes. */
INLINE int is_decoding(const Settings *settings) { return settings->certainty >= 0 && settings->beta == INF; }

#endif
