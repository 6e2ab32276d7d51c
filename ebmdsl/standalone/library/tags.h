/* The spans in the tags of a chain's variable TAGGED, as data/span_tags.py reads them, and their probabilities. */
#ifndef EBM_STANDALONE_TAGS_H
#define EBM_STANDALONE_TAGS_H

#include "chain.h"

/* Whether one span has both of two neighbouring tags. A negative one lies outside the sample. */
static inline int continues(i64 before, i64 tag) {
  return before >= 0 && tag >= 0 && TAGS[before].is_open && TAGS[tag].is_inner && TAGS[before].kind == TAGS[tag].kind;
}

/* `base` is the first state of the copy. */
static inline i64 tag_at(const Step *step, i64 base, i64 state) {
  return step->variable == TAGGED ? (state - base - step->first) % step->width : -1;
}

/* Sets `shares` for each state from the span's first step to the one after its last: the probability, given that state,
 * that the tags up to there fit the span. Returns the probability of the span together with this copy. */
static double weigh_span(Graph *graph, const Span *span, i64 base, const double *visits, double *shares) {
  const Chain *chain = graph->structure;
  const Step *first = chain->steps + chain->step_of[TAGGED][span->start], *after = first + (span->stop - span->start);
  double probability = 0;
  for (const Step *step = first; step <= after; step++)
    for (i64 state = base + step->first; state < base + step->first + step->count; state++) {
      const i64 tag = tag_at(step, base, state);
      const int fits = visits[state] > 0 && (step == after || TAGS[tag].kind == span->kind);
      shares[state] = 0;
      if (!fits || !weigh_arcs(graph, state, 1)) continue;
      for (const Arc *arc = graph->arcs.at; arc < graph->arcs.at + graph->arcs.count; arc++) {
        const double before = step == first ? 1 : shares[arc->sources[0]];
        if (before > 0 && continues(tag_at(step - 1, base, arc->sources[0]), tag) == (step != first && step != after))
          shares[state] += before * exp(graph->values[state] - arc->total);
      }
      if (step == after) probability += visits[state] * shares[state];
    }
  return probability;
}

/* Sets the probability of each span, after `solve`. */
static void weigh_spans(Graph *graph, Span *spans, i64 count) {
  Call *call = graph->call;
  const double *visits = find_visits(graph, NULL, NULL);
  double *shares = NEW(double, graph->states);
  const Chain *chain = graph->structure;
  for (i64 n = 0; !call->status && n < count; n++)
    for (i64 copy = 0; copy < chain->copies; copy++)
      spans[n].probability += weigh_span(graph, spans + n, copy * chain->copy_size, visits, shares);
}

#endif
