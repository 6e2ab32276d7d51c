/* Cutting samples into groups that stay in cache, and finding each one's part of the data. model.h has the structs. */
#ifndef EBM_GROUPS_H
#define EBM_GROUPS_H

#include "model.h"

/* Kernels that put a sample in each SIMD lane want a multiple of this many, even at some cost in cache misses. */
#define SAMPLES_AT_ONCE 16
#define MOST_OVERSHOOT 16

static void find_starts(Session *session) {
  const Model *model = &session->model;
  session->starts = TAKE(&session->lasting, int64_t *, model->field_count);
  for (int64_t number = 0; number < model->field_count; number++) {
    const Field field = model->fields[number];
    int64_t *starts = session->starts[number] = TAKE(&session->lasting, int64_t, session->count + 1);
    starts[0] = 0;
    for (int64_t sample = 0; sample < session->count; sample++)
      starts[sample + 1] = starts[sample] + element_count(model->extents + field.first_extent, field.rank,
                                                          (const int64_t *const *)session->data, sample);
  }
}

/* Where the group that starts at `first` ends, in a list of `count` samples. NULL lists them all in order. */
static int64_t end_of_group(const Session *session, const int64_t *samples, int64_t first, int64_t count) {
  const int64_t limit = session->model.group_rows;
  int64_t end = first;
  for (int64_t rows = 0; end < count && rows < MOST_OVERSHOOT * limit; end++) {
    if (rows >= limit && (end - first) % SAMPLES_AT_ONCE == 0 && count - end >= SAMPLES_AT_ONCE) break;
    const int64_t sample = samples ? samples[end] : end;
    int64_t most = 1;
    for (int64_t field = 0; field < session->model.field_count; field++) {
      const int64_t *starts = session->starts[field] + sample;
      if (starts[1] - starts[0] > most) most = starts[1] - starts[0];
    }
    rows += most;
  }
  return end;
}

/* How many rows the group has of an array in which each sample starts at `starts`; NULL stands for a row each. */
INLINE int64_t rows_in_group(const Session *session, const int64_t *starts) {
  int64_t rows = 0;
  for (const Span *span = session->spans; span < session->spans + session->span_count; span++)
    rows += starts ? starts[span->stop] - starts[span->first] : span->stop - span->first;
  return rows;
}

/* Those rows. They are copied only if the samples are not consecutive. */
static const void *group_rows(Session *session, const char *array, const int64_t *starts, int64_t row_bytes) {
  const Span *span = session->spans;
  if (session->span_count == 1) return array + (starts ? starts[span->first] : span->first) * row_bytes;
  char *copy = TAKE(session->scratch, char, rows_in_group(session, starts) * row_bytes), *next = copy;
  for (; span < session->spans + session->span_count; span++) {
    const int64_t first = starts ? starts[span->first] : span->first, stop = starts ? starts[span->stop] : span->stop;
    next = (char *)memcpy(next, array + first * row_bytes, (stop - first) * row_bytes) + (stop - first) * row_bytes;
  }
  return copy;
}

/* Makes the listed samples from `first` up to `end` the group at hand, and drops all that the one before used. */
static void select_group(Session *session, const int64_t *samples, int64_t first, int64_t end) {
  const Model *model = &session->model;
  Scratch *scratch = session->scratch = &session->for_group;
  clear_scratch(scratch);
  Span *spans = TAKE(scratch, Span, samples ? end - first : 1);
  int64_t count = 0;
  if (!samples) spans[count++] = (Span){first, end};
  for (int64_t n = first; samples && n < end; n++)
    if (count && spans[count - 1].stop == samples[n]) spans[count - 1].stop++;
    else spans[count++] = (Span){samples[n], samples[n] + 1};
  session->spans = spans, session->span_count = count, session->group.count = end - first;
  for (int64_t size = 0; size < model->size_count; size++)
    session->group.sizes[size] = group_rows(session, session->data[size], NULL, sizeof(int64_t));
  for (int64_t number = 0; number < model->field_count; number++) {
    const Field *field = model->fields + number;
    if (field->slot != NO_SLOT && field->row_bytes)
      session->group.columns[number] =
          group_rows(session, session->data[field->slot], session->starts[number], field->row_bytes);
  }
}

#endif
