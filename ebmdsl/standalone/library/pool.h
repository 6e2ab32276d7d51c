/* Interned strings: text is a number, and equal strings have equal numbers.
 *
 * The model's own strings come first, and those that a call meets or makes follow. The very first are the marks of
 * data/text.py, such as the one for the start of a sample, which equal no text. */
#ifndef EBM_STANDALONE_POOL_H
#define EBM_STANDALONE_POOL_H

#include "call.h"

static inline u64 hash_of(String text, u64 seed) {
  for (i64 n = 0; n < text.length; n++)
    seed = (seed ^ (unsigned char)text.at[n]) * 0x9E3779B97F4A7C15u, seed ^= seed >> 32;
  return seed;
}

/* The slot that holds the text, or else the empty slot where it belongs. */
static inline uint32_t *slot_of_text(const Pool *pool, String text, u64 hash) {
  for (;; hash++) {
    uint32_t *slot = pool->slots + (hash & (u64)(pool->slot_count - 1));
    if (!*slot) return slot;
    const String known = pool->strings[*slot - 1];
    if (known.length == text.length && !memcmp(known.at, text.at, (size_t)text.length)) return slot;
  }
}

/* Gives the pool a new table with room for `capacity` strings, and puts in those from `first` on. */
static int index_pool(Call *call, Pool *pool, i64 first, i64 capacity, u64 seed) {
  i64 slot_count = 2;
  while (slot_count < 2 * capacity) slot_count *= 2;
  uint32_t *slots = NEW_ZEROS(uint32_t, slot_count);
  if (!slots) return 0;
  pool->slots = slots, pool->slot_count = slot_count;
  for (i64 n = first; n < pool->count; n++)
    *slot_of_text(pool, pool->strings[n], hash_of(pool->strings[n], seed)) = (uint32_t)(n + 1);
  return 1;
}

/* The number of some text, whose bytes must last as long as the call. After an error it is 0. */
static i64 intern(Call *call, String text) {
  const Model *model = call->model;
  Pool *pool = &call->pool;
  const u64 hash = hash_of(text, model->seed);
  const uint32_t known = *slot_of_text(&model->pool, text, hash);
  if (known) return known - 1;
  if (2 * pool->count == pool->slot_count) {
    const i64 capacity = pool->count ? 2 * pool->count : 32;
    String *strings = capacity <= LONGEST_AXIS ? NEW(String, capacity) : NULL;
    if (!strings) return fail(call, MEMORY_IS_SHORT, "there are too many strings");
    if (pool->count) memcpy(strings, pool->strings, (size_t)pool->count * sizeof *strings);
    pool->strings = strings;
    if (!index_pool(call, pool, 0, capacity, model->seed)) return 0;
  }
  uint32_t *slot = slot_of_text(pool, text, hash);
  if (!*slot) pool->strings[pool->count++] = text, *slot = (uint32_t)pool->count;
  return model->pool.count + *slot - 1;
}

static inline String string_of(const Call *call, i64 number) {
  const Pool *own = &call->model->pool;
  if (is_within(number, own->count)) return own->strings[number];
  const int is_known = number > 0 && number - own->count < call->pool.count;
  return is_known ? call->pool.strings[number - own->count] : (String){"", 0};
}

/* Reads the character at `*at`, and moves past it. Returns -1 for bytes that are no UTF-8. */
static inline int32_t next_character(String text, i64 *at) {
  const unsigned char first = (unsigned char)text.at[(*at)++];
  if (first < 0x80) return first;
  const int more = first < 0xC2 || first > 0xF4 ? 0 : first < 0xE0 ? 1 : first < 0xF0 ? 2 : 3;
  int32_t code = first & 0x3F >> more;
  for (int n = 0; n < more; n++) {
    if (*at == text.length || (text.at[*at] & 0xC0) != 0x80) return -1;
    code = code << 6 | (text.at[(*at)++] & 0x3F);
  }
  return !more || code > 0x10FFFF || (more == 2 && code < 0x800) || (more == 3 && code < 0x10000) ? -1 : code;
}

#endif
