/* What the way back of a generated recurrence calls, in C and CUDA; see semirings.h.
 *
 * A derivation is written to a slot of records. Its arcs fill the slot from the front, and the states that it has yet
 * to visit are a stack at the back. */

#include "trace_status.h"

typedef struct {
  i32 *first, *next, *top, *end, state[RECORD];
  u64 seed, draws;
  i64 length;
  double energy; /* of the arcs so far */
  i64 row;       /* of its end, or of the state at which it waits for an earlier stripe; -1 at first */
} Trace;

/* A trace into the slot between two record numbers. */
INLINE Trace open_trace(i32 *records, const i64 *bounds, u64 seed) {
  i32 *first = records + bounds[0] * RECORD, *end = records + bounds[1] * RECORD;
  Trace trace = {first, first, end, end, {0}, seed, 0, TRACE_IS_LOST, 0, -1};
  return trace;
}

INLINE int has_room(Trace *trace, i64 records) {
  if (trace->top - trace->next < records * RECORD) trace->length = TRACE_IS_FULL;
  return trace->length != TRACE_IS_FULL;
}

INLINE i32 *add_arc(Trace *trace) { return (trace->next += RECORD) - RECORD; }
INLINE i32 *push_state(Trace *trace) { return trace->top -= RECORD; }

/* The next state, or null once the derivation is whole. */
INLINE const i32 *pop_state(Trace *trace) {
  if (trace->top == trace->end) return trace->length = (trace->next - trace->first) / RECORD, (const i32 *)0;
  for (int n = 0; n < RECORD; n++) trace->state[n] = *trace->top++;
  return trace->state;
}

/* The sum of the terms that have been offered so far. */
typedef struct {
  real cost, mantissa, mistakes;
} Choice;

INLINE Choice no_choice(void) {
  Choice choice = {INF, 0, INF};
  return choice;
}

/* A choice without a branch, which the processor would often guess wrongly. */
INLINE i64 pick(int takes_new, i64 next, i64 old) { return old ^ ((old ^ next) & -(i64)takes_new); }

/* Whether a term replaces the one chosen so far: if it is better, or else with its share of the sum so far. */
INLINE int prefers(Trace *trace, Choice *choice, value term, int lane) {
  const real cost = in_lane(term.cost, lane);
#if EBM_COUNTS
  const real mistakes = in_lane(term.mistakes, lane);
  if (mistakes > choice->mistakes) return 0;
  if (mistakes < choice->mistakes) *choice = no_choice(), choice->mistakes = mistakes;
#endif
#if EBM_SUMS
  if (!(cost < INF)) return 0;
  const real least = cost < choice->cost ? cost : choice->cost;
  const real own = in_lane(term.mantissa, lane) * in_lane(halved(splat(cost - least)), 0);
  choice->mantissa = choice->mantissa * in_lane(halved(splat(choice->cost - least)), 0) + own, choice->cost = least;
  return uniform(trace->seed, trace->draws++) * choice->mantissa < own;
#else
  const int is_better = cost < choice->cost;
  return (void)trace, choice->cost = in_lane(vec_min(splat(cost), splat(choice->cost)), 0), is_better;
#endif
}
