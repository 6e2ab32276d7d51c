/* Copying rows of features out of Python's lists and dicts, several times faster than Python can.
 *
 * It needs no Python.h: the caller passes the few functions of the stable C API that it uses. It takes only objects of
 * exactly the built-in types, so no Python code runs inside those functions. It *declines* anything else, which the
 * caller then reads or refuses itself. */
#ifndef EBM_PYTHON_ROWS_H
#define EBM_PYTHON_ROWS_H

#include <float.h>
#include <string.h>

#include "../../backends/interrupts.h"

/* Mirrors `_python_api` in native.py. */
typedef struct {
  void *(*list_item)(void *, ptrdiff_t), *(*tuple_item)(void *, ptrdiff_t);
  ptrdiff_t (*length)(void *);
  int (*next_in_dict)(void *, ptrdiff_t *, void **, void **);
  const char *(*utf8)(void *, ptrdiff_t *);
  double (*as_double)(void *);
  void *(*error)(void), (*clear_error)(void);
  void *list, *tuple, *dict, *string, *real, *integer, *boolean; /* the types */
  uint64_t type_offset;                                          /* where an object holds its type */
} PythonApi;

typedef struct {
  const PythonApi *api;
  int64_t uses, most_uses, bytes, most_bytes, has_values, needs_double;
  int64_t *bounds;
  uint8_t *content;
  double *values;
} Copying;

static inline void *type_of(const PythonApi *api, void *object) { return *(void **)((char *)object + api->type_offset); }

/* Appends one feature, whose `value` is NULL for 1. Returns whether it could. */
static inline int copy_feature(Copying *to, void *name, void *value) {
  const PythonApi *api = to->api;
  if (type_of(api, name) != api->string || to->uses == to->most_uses) return 0;
  double number = 1;
  if (value) {
    void *type = type_of(api, value);
    if (type != api->real && type != api->integer && type != api->boolean) return 0;
    number = api->as_double(value);
    if (!(number > -1e300 && number < 1e300) || (number == -1 && api->error())) return 0;
  }
  ptrdiff_t length;
  const char *text = api->utf8(name, &length);
  if (!text) return 0;
  if (to->bytes + length <= to->most_bytes) memcpy(to->content + to->bytes, text, length);
  if (number != 1 && !to->has_values++) /* until now, `values` has taken no memory */
    for (int64_t use = 0; use < to->uses; use++) to->values[use] = 1;
  if (to->has_values) to->values[to->uses] = number;
  to->needs_double |= number < -FLT_MAX || number > FLT_MAX || (float)number != number;
  to->bounds[++to->uses] = to->bytes += length;
  return 1;
}

static inline int copy_row(Copying *to, void *row) {
  const PythonApi *api = to->api;
  void *type = type_of(api, row), *name, *value;
  if (type == api->dict) {
    for (ptrdiff_t at = 0; api->next_in_dict(row, &at, &name, &value);)
      if (!copy_feature(to, name, value)) return 0;
    return 1;
  }
  if (type != api->list && type != api->tuple) return 0;
  for (ptrdiff_t at = 0, length = api->length(row); at < length; at++) {
    name = (type == api->list ? api->list_item : api->tuple_item)(row, at), value = NULL;
    if (type_of(api, name) == api->tuple && api->length(name) == 2)
      value = api->tuple_item(name, 1), name = api->tuple_item(name, 0);
    if (!copy_feature(to, name, value)) return 0;
  }
  return 1;
}

/* Copies the list at the address `rows`, which has `count` rows with `uses` features in all.
 *
 * `numbers` gets, in turn: where each row starts, [count + 1]; the bounds of the names in `content`, [uses + 1]; a
 * status; and the values as doubles, [uses]. The status is -1 if it declines, 0 if all values are 1 and so were not
 * written, 1 if a float holds each exactly, or else 2. If the last bound is above `room`, the size of `content`, the
 * names did not fit. */
int ebm_copy_rows(const PythonApi *api, uint64_t rows, int64_t count, int64_t uses, int64_t room, int64_t *numbers,
                  uint8_t *content) {
  int64_t *bounds = numbers + count + 1;
  Copying to = {api, 0, uses, 0, room, 0, 0, bounds, content, (double *)(bounds + uses + 2)};
  int gil = interpreter->acquire_gil(), is_plain = 1;
  numbers[0] = to.bounds[0] = 0;
  for (int64_t n = 0; n < count && is_plain; n++) {
    void *row = api->list_item((void *)rows, n);
    is_plain = row && copy_row(&to, row);
    numbers[n + 1] = to.uses;
    is_plain = is_plain && !should_stop(32 * (1 + numbers[n + 1] - numbers[n]));
  }
  api->clear_error();
  interpreter->release_gil(gil);
  to.bounds[uses + 1] = is_plain && to.uses == uses ? (to.has_values > 0) + to.needs_double : -1;
  return 0;
}

#endif
