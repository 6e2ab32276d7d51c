/* Belief propagation with a sample in each SIMD lane. A lane whose sample has stopped takes the next, so that none
 * waits for the slowest. messages.h has the updates, and interface.py the contract. */
#ifndef EBM_COUNT_LANES_H
#define EBM_COUNT_LANES_H

#include "../../../backends/vector.h"

#define IN_LANE(x, lane) (x)[lane]
#define EACH(n, count) for (int64_t n = 0, end_ = (count); n < end_; n++)
#define IS_STOPPED(work) should_stop(8 * (work))

/* x, negated in the lanes where `by` has its sign bit set. */
INLINE vec flip_sign(vec x, vec by) { return (vec)((mask)x ^ ((mask)by & (mask)splat((real)-0.0))); }

INLINE vec vec_abs(vec x) { return (vec)((mask)x & ~(mask)splat((real)-0.0)); }

#include "messages.h"

#define CHECKS_AHEAD 3

/* A long code's beliefs do not fit in the cache, and are read in no order that the processor could foresee. */
INLINE void prefetch_check(const CountGraph *g, const State *s, int64_t f) {
  for (int64_t slot = g->slot_starts[f]; slot < g->slot_starts[f + 1]; slot++)
    __builtin_prefetch(s->sources + g->slot_variables[slot]);
}

/* Each of these is one iteration, and returns something positive in the lanes whose messages have changed too much. */

static vec iterate_code(const CountGraph *graph, const State *state, int is_decoding, vec *workspace) {
  const CountGraph g = *graph; /* copies, which no store can alias */
  const State s = *state;
  vec excess = splat(is_decoding);
  const int32_t *f = g.order, *end = g.order + g.layer_starts[g.layers];
  for (; is_decoding && f < end; f++) {
    if (f + CHECKS_AHEAD < end) prefetch_check(&g, &s, f[CHECKS_AHEAD]);
    update_check(&g, &s, *f, INF, 0, workspace, excess);
  }
  for (; f < end; f++) excess = update_check(&g, &s, *f, s.beta, 1, workspace, excess);
  return excess;
}

static vec iterate_counts(const CountGraph *g, const State *s, vec *workspace) {
  vec excess = splat(0);
  for (const int32_t *f = g->order; f < g->order + g->layer_starts[g->layers] && !should_stop(0); f++)
    excess = s->beta == INF ? update_count(g, s, *f, INF, workspace, excess)
                            : update_count(g, s, *f, s->beta, workspace, excess);
  memcpy(s->beliefs, s->energies, belief_count(g) * sizeof(vec));
  EACH(f, g->factors) add_messages(g, s, f);
  return excess;
}

/* `energies` and `units` have a row and a number for each sample. */
INLINE int propagate(const CountGraph *g, const Settings *settings, int64_t samples, const real *energies,
                     const double *units, const Results *results, int is_code) {
  int64_t widest = 0, sample_in[LANES], iterations[LANES] = {0}, started = 0, finished = 0;
  EACH(f, g->factors) widest = fmax(widest, g->workspace_starts[f + 1] - g->workspace_starts[f]);
  vec *memory = allocate_lines((state_size(g) + widest) * sizeof(vec)), *workspace = memory + state_size(g);
  if (!memory) return EBM_NO_MEMORY;
  State s = new_state(g, settings, memset(memory, 0, state_size(g) * sizeof(vec)));
  EACH(lane, LANES) sample_in[lane] = -1;
  unsigned before = flush_subnormals();
  while (finished < samples && !should_stop(16 * message_count(g) + belief_count(g))) {
    EACH(lane, LANES) {
      if (sample_in[lane] < 0 && started < samples) {
        load_sample(g, &s, energies + started * g->size, lane);
        s.unit[lane] = units[started], sample_in[lane] = started++, iterations[lane] = 0;
      }
      s.damping[lane] = iterations[lane]++ >= settings->undamped ? settings->damping : 0;
    }
    if (settings->is_parallel) memcpy(s.sources, s.beliefs, belief_count(g) * sizeof(vec));
    vec excess = is_code ? iterate_code(g, &s, is_decoding(settings), workspace) : iterate_counts(g, &s, workspace);
    if (is_code && settings->certainty >= 0) excess = vec_min(doubt(g, &s, settings->certainty), excess);
    EACH(lane, LANES) {
      if (sample_in[lane] < 0 || (excess[lane] > 0 && iterations[lane] < settings->iterations)) continue;
      store_sample(g, &s, results, sample_in[lane], lane);
      results->converged[sample_in[lane]] = !(excess[lane] > 0), sample_in[lane] = -1, finished++;
    }
  }
  restore_subnormals(before);
  return free_lines(memory), EBM_OK;
}

int ebm_propagate_code(const CountGraph *graph, const Settings *settings, int64_t samples, const real *energies,
                       const double *units, const Results *results) {
  return propagate(graph, settings, samples, energies, units, results, 1);
}

int ebm_propagate_counts(const CountGraph *graph, const Settings *settings, int64_t samples, const real *energies,
                         const double *units, const Results *results) {
  return propagate(graph, settings, samples, energies, units, results, 0);
}

#endif
