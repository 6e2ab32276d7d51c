/* The spans of a lattice's output TAGGED, which an answer holds as BIO tags, and their probabilities. */
#ifndef EBM_STANDALONE_SEGMENTS_H
#define EBM_STANDALONE_SEGMENTS_H

#include "hypergraph.h"

static inline int continues(i64 before, i64 tag) { return before > 0 && tag > 0 && TAGS[tag].is_inner; }

static void count_span(Call *call, void *by_start, Mark mark, double probability) {
  Span *span = mark.variable == TAGGED ? ((Span **)by_start)[mark.element] : NULL;
  if (span && span->kind == mark.value && span->stop - span->start == (size_t)mark.length)
    span->probability += probability;
}

/* Sets the probability of each span, after `solve`: the sum of the marginals of the arcs that emit it. */
static void weigh_spans(Graph *graph, Span *spans, i64 count) {
  Call *call = graph->call;
  Span **by_start = NEW_ZEROS(Span *, call->variables[TAGGED].count);
  for (i64 n = 0; by_start && n < count; n++) by_start[spans[n].start] = spans + n;
  if (by_start) find_visits(graph, count_span, by_start);
}

#endif
