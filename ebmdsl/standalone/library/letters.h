/* The operations on text that need Unicode's tables: case, shape, and the classes of characters.
 *
 * standalone/unicode.py writes the tables before this file, from the Python that compiles the model. A *run* is some
 * consecutive code points with the same flags. A row of a case table has a code point and up to three to replace it. */
#ifndef EBM_STANDALONE_LETTERS_H
#define EBM_STANDALONE_LETTERS_H

#include "text.h"

#define IS_CASED (IS_LOWER | IS_UPPER | IS_TITLE)
#define ROWS_OF(table) ((i64)(sizeof table / sizeof *table))

static inline int flags_of(int32_t code) {
  if (code < 0x80) return code < 0 ? 0 : ASCII_FLAGS[code];
  i64 low = 0;
  for (i64 high = ROWS_OF(RUN_STARTS), middle; high - low > 1;)
    if (RUN_STARTS[middle = (low + high) / 2] <= code) low = middle; else high = middle;
  return RUN_FLAGS[low];
}

/* Writes a character, and returns the place after it. */
static inline char *put_character(char *to, int32_t code) {
  const int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  *to++ = (char)(more ? (0xFF80 >> more & 0xFF) | code >> 6 * more : code & 0x7F);
  for (int n = more - 1; n >= 0; n--) *to++ = (char)(0x80 | (code >> 6 * n & 0x3F));
  return to;
}

static inline char *put_mapped(char *to, int32_t code, const int32_t (*table)[4], i64 rows) {
  i64 low = 0;
  for (i64 high = rows, middle; high - low > 1;)
    if (table[middle = (low + high) / 2][0] <= code) low = middle; else high = middle;
  if (table[low][0] != code) return put_character(to, code);
  for (int n = 1; n < 4 && table[low][n]; n++) to = put_character(to, table[low][n]);
  return to;
}

/* Whether the first character from `at` on that case does not ignore is a cased one. */
static inline int is_cased_next(String text, i64 at) {
  while (at < text.length) {
    const int flags = flags_of(next_character(text, &at));
    if (!(flags & IS_IGNORED_BY_CASE)) return (flags & IS_CASED) != 0;
  }
  return 0;
}

static inline i64 text_lower(Call *call, i64 number) {
  enum { CAPITAL_SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2 };
  const String text = string_of(call, number);
  char *lower = NEW(char, CASE_GROWTH * (double)text.length), *to = lower;
  if (!lower) return 0;
  int follows_cased = 0;
  for (i64 at = 0; at < text.length;) {
    const int32_t code = next_character(text, &at), flags = flags_of(code);
    if (code < 0x80) *to++ = (char)(flags & IS_UPPER ? code - 'A' + 'a' : code);
    else if (code == CAPITAL_SIGMA && follows_cased && !is_cased_next(text, at)) to = put_character(to, FINAL_SIGMA);
    else to = put_mapped(to, code, TO_LOWER, ROWS_OF(TO_LOWER));
    if (!(flags & IS_IGNORED_BY_CASE)) follows_cased = flags & IS_CASED;
  }
  return intern(call, (String){lower, to - lower});
}

static inline i64 text_upper(Call *call, i64 number) {
  const String text = string_of(call, number);
  char *upper = NEW(char, CASE_GROWTH * (double)text.length), *to = upper;
  if (!upper) return 0;
  for (i64 at = 0; at < text.length;) to = put_mapped(to, next_character(text, &at), TO_UPPER, ROWS_OF(TO_UPPER));
  return intern(call, (String){upper, to - upper});
}

static inline i64 text_shape(Call *call, i64 number) {
  const String text = string_of(call, number);
  char *shape = NEW(char, text.length), *to = shape;
  if (!shape) return 0;
  int32_t last = -1;
  for (i64 at = 0; at < text.length;) {
    const int32_t code = next_character(text, &at), kind = flags_of(code) >> SHAPE_SHIFT;
    const int32_t mark = kind == KEEPS_ITS_SHAPE ? code : SHAPES[kind];
    if (kind != HAS_NO_SHAPE && mark != last) to = put_character(to, last = mark);
  }
  return intern(call, (String){shape, to - shape});
}

/* Whether some character has one of the flags `wanted`, all have the flags `needed`, and none has a `barred` one. */
static inline int has_flags(Call *call, i64 number, int wanted, int needed, int barred) {
  const String text = string_of(call, number);
  int found = 0;
  for (i64 at = 0; at < text.length;) {
    const int flags = flags_of(next_character(text, &at));
    if ((flags & needed) != needed || (flags & barred)) return 0;
    found |= flags & wanted;
  }
  return found != 0;
}

static inline int text_isupper(Call *call, i64 text) { return has_flags(call, text, IS_UPPER, 0, IS_LOWER | IS_TITLE); }
static inline int text_islower(Call *call, i64 text) { return has_flags(call, text, IS_LOWER, 0, IS_UPPER | IS_TITLE); }
static inline int text_isdigit(Call *call, i64 text) { return has_flags(call, text, IS_DIGIT, IS_DIGIT, 0); }
static inline int text_isalpha(Call *call, i64 text) { return has_flags(call, text, IS_ALPHA, IS_ALPHA, 0); }

/* Capitals follow only uncased characters, and small letters only cased ones. */
static inline int text_istitle(Call *call, i64 number) {
  const String text = string_of(call, number);
  int has_cased = 0, follows_cased = 0;
  for (i64 at = 0; at < text.length;) {
    const int flags = flags_of(next_character(text, &at)) & IS_CASED;
    if (flags && follows_cased != (flags == IS_LOWER)) return 0;
    has_cased |= follows_cased = flags != 0;
  }
  return has_cased;
}

#endif
