/* The candidates for a step back along a first-order chain, from the messages of `log_forward`; paths.h chooses among
 * them. A state is layer * EBM_WIDTH + label. `tables` is the transpose of the only transition table, or NULL. */
#ifndef EBM_CHAIN_TRACEBACK_H
#define EBM_CHAIN_TRACEBACK_H

#include "log_space.h"
#include "paths.h"

static Traceback start_traceback(const Chains *chains, int64_t sample, const Message *messages,
                                 Transition *transition) {
  int64_t first = chains->starts[sample];
  const Row *columns = NULL;
  if (chains->link_count == 1) { /* one table for all steps repays transposing it */
    use_transition(transition, chains, 0);
    columns = transposed(transition, transition->energy, chains->labels);
  }
  return (Traceback){chains, messages, columns, first, length_of(chains, sample), transition->scratch};
}

INLINE void list_candidates(const Traceback *trace, int64_t t, int32_t next, const int32_t *path) {
  (void)path;
  const Message *messages = trace->messages;
  const Row *columns = trace->tables;
  const Chains *chains = trace->chains;
  int layers = layers_of(chains), is_last = t + 1 == trace->length;
  int next_layer = is_last ? layers - 1 : next / EBM_WIDTH, label = next % EBM_WIDTH;
  int32_t index = is_last ? NO_TRANSITION : chains->link_at[trace->first + t + 1];
  for (int layer = 0; layer < layers; layer++) {
    Row *row = &trace->candidates[layer];
    const Row *leaving = &messages[t * layers + layer].leaving;
    if (layer != next_layer && (is_last || !differs(chains, trace->first + t + 1, label))) {
      fill_row(row, INF);
      continue;
    }
    if (index != NO_TRANSITION && columns) {
      EACH_VECTOR(v) row->vectors[v] = leaving->vectors[v] + columns[label].vectors[v];
      continue;
    }
    EACH_VECTOR(v) row->vectors[v] = leaving->vectors[v];
    if (index == NO_TRANSITION) continue;
    const real *column = transition_table(chains, index) + label;
    for (int64_t j = 0; j < chains->labels; j++) row->at[j] += column[j * chains->labels];
  }
}

#endif
