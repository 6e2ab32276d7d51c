/* The language's operations on text, which give what Python's do; see TEXT_OPERATIONS in data/text.py.
 *
 * Each takes and gives text as its number in the pool. Places and lengths count Unicode's code points. */
#ifndef EBM_STANDALONE_TEXT_H
#define EBM_STANDALONE_TEXT_H

#include "pool.h"

static inline int starts_character(char byte) { return (byte & 0xC0) != 0x80; }

static inline i64 text_len(Call *call, i64 number) {
  const String text = string_of(call, number);
  i64 count = 0;
  for (i64 at = 0; at < text.length; at++) count += starts_character(text.at[at]);
  return count;
}

/* The byte at which a slice's bound lies. A negative one counts from the end. */
static inline i64 byte_at(String text, i64 bound) {
  i64 at = bound < 0 ? text.length : 0;
  while (bound < 0 && at > 0) bound += starts_character(text.at[--at]);
  while (bound > 0 && at < text.length) bound -= ++at == text.length || starts_character(text.at[at]);
  return at;
}

static inline i64 text_slice(Call *call, i64 number, i64 start, i64 stop) {
  const String text = string_of(call, number);
  const i64 first = byte_at(text, start);
  return intern(call, (String){text.at + first, int_maximum(byte_at(text, stop) - first, 0)});
}

static inline i64 text_prefix(Call *call, i64 number, i64 count) {
  return text_slice(call, number, 0, int_maximum(count, 0));
}

static inline i64 text_suffix(Call *call, i64 number, i64 count) {
  return text_slice(call, number, count > 0 ? -count : LARGEST_INTEGER, LARGEST_INTEGER);
}

static inline i64 text_character(Call *call, i64 number, i64 place) {
  return text_slice(call, number, place, place == -1 || place == LARGEST_INTEGER ? LARGEST_INTEGER : place + 1);
}

static inline i64 text_join(Call *call, i64 first, i64 second) {
  const String left = string_of(call, first), right = string_of(call, second);
  const i64 length = left.length + right.length;
  if (length > MOST_JOINED && text_len(call, first) + text_len(call, second) > MOST_JOINED)
    return fail(call, INPUT_IS_BAD, "the model joins a text of over %d characters", MOST_JOINED);
  char *joined = NEW(char, length);
  if (!joined) return 0;
  memcpy(joined, left.at, (size_t)left.length), memcpy(joined + left.length, right.at, (size_t)right.length);
  return intern(call, (String){joined, length});
}

static inline i64 text_digits(Call *call, i64 value) {
  enum { LONGEST = 24 };
  char *digits = NEW(char, LONGEST);
  return digits ? intern(call, (String){digits, snprintf(digits, LONGEST, "%lld", (long long)value)}) : 0;
}

/* UTF-8's bytes sort as its code points do. */
static inline int text_precedes(Call *call, i64 first, i64 second) {
  const String left = string_of(call, first), right = string_of(call, second);
  const int order = memcmp(left.at, right.at, (size_t)int_minimum(left.length, right.length));
  return order ? order < 0 : left.length < right.length;
}

static inline int has_part_at(String text, String part, i64 at) {
  return at >= 0 && part.length <= text.length - at && !memcmp(text.at + at, part.at, (size_t)part.length);
}

static inline int text_startswith(Call *call, i64 number, i64 part) {
  return has_part_at(string_of(call, number), string_of(call, part), 0);
}

static inline int text_endswith(Call *call, i64 number, i64 part) {
  const String text = string_of(call, number), end = string_of(call, part);
  return has_part_at(text, end, text.length - end.length);
}

static inline int text_contains(Call *call, i64 number, i64 part) {
  const String text = string_of(call, number), wanted = string_of(call, part);
  for (i64 at = 0; at <= text.length - wanted.length; at++)
    if (has_part_at(text, wanted, at)) return 1;
  return 0;
}

#endif
