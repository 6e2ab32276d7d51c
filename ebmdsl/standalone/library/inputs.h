/* Checking the caller's sample, numbering its text, labels and features, and computing the factors' tables. */
#ifndef EBM_STANDALONE_INPUTS_H
#define EBM_STANDALONE_INPUTS_H

#include "description.h"
#include "pool.h"

#define MEMBER(type, record, offset) (*(type *)((char *)(record) + (offset)))

/* The number of a string of the caller's. After an error it is 0. */
static i64 read_text(Call *call, const Source *source, i64 element, const char *given) {
  if (!given) return fail(call, INPUT_IS_BAD, "element %lld of %s is NULL", (long long)element, source->name);
  const String text = {given, (i64)strlen(given)};
  for (i64 at = 0; at < text.length;)
    if (next_character(text, &at) < 0)
      return fail(call, INPUT_IS_BAD, "element %lld of %s is not UTF-8", (long long)element, source->name);
  return intern(call, text);
}

static void read_strings(Call *call, const Source *source, const char *const *given, i64 count) {
  i64 *numbers = NEW(i64, count);
  for (i64 n = 0; !call->status && n < count; n++) {
    numbers[n] = read_text(call, source, n, given[n]);
    if (source->holds == HOLDS_TEXT || call->status) continue;
    if ((numbers[n] = find_key(call->model, source->keys, numbers[n])) < 0 && (numbers[n] = source->unseen) < 0)
      fail(call, INPUT_IS_BAD, "element %lld of %s is not one of its labels", (long long)n, source->name);
  }
  call->columns[source->field] = numbers;
}

/* Features that training never met are left out. */
static void read_named(Call *call, const Source *source, const Row *given, i64 rows) {
  double uses = 0;
  int has_values = 0;
  for (i64 row = 0; row < rows; row++) uses += (double)given[row].count, has_values |= given[row].values != NULL;
  Features *found = call->features + source->field;
  *found = (Features){rows, NEW_ZEROS(i64, rows + 1), NEW(int32_t, uses), has_values ? NEW(real, uses) : NULL};
  for (i64 row = 0, kept = 0; !call->status && row < rows; found->starts[++row] = kept)
    for (size_t n = 0; !call->status && n < given[row].count; n++) {
      const i64 name = read_text(call, source, row, given[row].names ? given[row].names[n] : NULL);
      const double value = given[row].values ? given[row].values[n] : 1;
      if (!isfinite(value)) fail(call, INPUT_IS_BAD, "element %lld of %s is not finite", (long long)row, source->name);
      if (has_values) found->values[kept] = value;
      kept += (found->ids[kept] = (int32_t)find_key(call->model, source->keys, name)) >= 0;
    }
}

static void read_numbers(Call *call, const Source *source, const void *given, i64 count) {
  const i64 *integers = given, largest = ((i64)1 << 62) - 1;
  const i64 low = source->holds == HOLDS_INDICES ? 0 : -largest;
  const i64 high = source->holds == HOLDS_INDICES ? length_of(call, source->bound) - 1 : largest;
  for (i64 n = 0; !call->status && n < count; n++)
    if (source->holds == HOLDS_REALS && !isfinite(((const double *)given)[n]))
      fail(call, INPUT_IS_BAD, "element %lld of %s is not finite", (long long)n, source->name);
    else if (source->holds != HOLDS_REALS && (integers[n] < low || integers[n] > high))
      fail(call, INPUT_IS_BAD, "element %lld of %s is %lld, and not from %lld to %lld", (long long)n, source->name,
           (long long)integers[n], (long long)low, (long long)high);
  call->columns[source->field] = given;
}

static int read_sample(Call *call, const Input *input) {
  static const double nothing[1];
  for (int n = 0; n < SIZE_COUNT; n++) {
    const size_t size = MEMBER(const size_t, input, SIZES[n].offset);
    if (size >= LONGEST_AXIS) return fail(call, INPUT_IS_BAD, "%s is too large", SIZES[n].name);
    call->sizes[n] = (i64)size;
  }
  for (int n = 0; n < VARIABLE_COUNT && !call->status; n++) {
    const i64 count = count_elements(call, &UNKNOWNS[n].shape, UNKNOWNS[n].name);
    const i64 width = count_elements(call, &(Shape){1, {UNKNOWNS[n].width}}, UNKNOWNS[n].name);
    call->variables[n] = (Variable){count, width, UNKNOWNS[n].form == IS_SPANS ? 0 : -1, NULL, NULL};
  }
  for (const Source *source = SOURCES; source < SOURCES + SOURCE_COUNT && !call->status; source++) {
    const void *given = (const char *)input + source->offset;
    const i64 count = count_elements(call, &source->shape, source->name);
    if (source->shape.rank) memcpy(&given, given, sizeof given);
    if (count && !given) fail(call, INPUT_IS_BAD, "%s is NULL", source->name);
    if (call->status) return 0;
    if (source->holds == HOLDS_FEATURES) read_named(call, source, given, count);
    else if (source->holds == HOLDS_TEXT || source->holds == HOLDS_LABELS) read_strings(call, source, given, count);
    else read_numbers(call, source, count ? given : nothing, count);
  }
  if (!call->status) extract_features(call);
  return !call->status;
}

static int refuse_energy(Call *call, const char *name) {
  return fail(call, INPUT_IS_BAD, "%s has an energy that is NaN or -inf", name);
}

/* Fills `found`, by term. The generated function gives each one's samples and elements, and then all the tables. */
static int tabulate_terms(Call *call, Instances *found) {
  Array results[TERM_COUNT * (MOST_ARITY + 2) + 1] = {{NULL, 0}};
  const Array *next = results;
  factor_tables(call, results);
  for (int n = 0; n < TERM_COUNT && !call->status; n++) {
    found[n] = (Instances){.instances = next++->length, .entries = 1};
    for (int slot = 0; slot < TERMS[n].arity; slot++) {
      const Variable *variable = call->variables + TERMS[n].variables[slot];
      const i64 *elements = found[n].elements[slot] = next++->at;
      for (i64 at = 0; at < found[n].instances; at++)
        if (!is_within(elements[at], variable->count)) refuse_index(call, TERMS[n].name, elements[at], variable->count);
      found[n].entries *= variable->width;
    }
  }
  for (int n = 0; n < TERM_COUNT && !call->status; n++, next++) {
    found[n].table = next->at, found[n].step = TERMS[n].is_shared ? 0 : found[n].entries;
    int is_faulty = 0;
    for (i64 at = 0; found[n].instances && at < next->length; at++) is_faulty |= !(found[n].table[at] > -INF);
    if (is_faulty) refuse_energy(call, TERMS[n].name);
  }
  return !call->status;
}

#endif
