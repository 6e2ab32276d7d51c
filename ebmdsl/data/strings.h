/* Hash tables from strings, which are spans of a buffer of UTF-8, to their numbers.
 *
 * A table is open addressing with linear probing, and is at most half full. Results never depend on the hash. */
#ifndef EBM_STRINGS_H
#define EBM_STRINGS_H

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../backends/interrupts.h"

/* Tables are searched for this many keys at once, so that their cache misses overlap. */
#define GROUP 64

/* String n is the bytes of `content` from `begins[n]` up to `ends[n]`. */
typedef struct {
  int64_t count;
  const uint8_t *content;
  const int64_t *begins, *ends;
} Spans;

typedef struct {
  Spans strings;
  uint64_t seed;      /* of the hash; if it is random, no data can be made to collide */
  int64_t slot_count; /* a power of two */
  uint64_t *slots;    /* 0 if empty; or a string's hash in the high 32 bits, and its index plus 1 in the low */
} StringTable;

/* The two halves of the 128-bit product, combined. */
static inline uint64_t folded_product(uint64_t a, uint64_t b) {
  __uint128_t product = (__uint128_t)a * b;
  return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t eight_bytes(const uint8_t *at) {
  uint64_t word;
  memcpy(&word, at, 8);
  return word;
}

static inline uint64_t four_bytes(const uint8_t *at) {
  uint32_t word;
  memcpy(&word, at, 4);
  return word;
}

/* Up to eight bytes as one word, which differs for any two strings of this length. It reads no byte beyond them. */
static inline uint64_t short_word(const uint8_t *at, int64_t length) {
  if (length >= 4) return four_bytes(at) << 32 | four_bytes(at + length - 4);
  return length ? (uint64_t)at[0] << 16 | (uint64_t)at[length / 2] << 8 | at[length - 1] : 0;
}

static inline uint32_t hash_of_string(const Spans *spans, int64_t n, uint64_t seed) {
  const uint64_t odd = 0x9E3779B97F4A7C15;
  const uint8_t *at = spans->content + spans->begins[n];
  int64_t length = spans->ends[n] - spans->begins[n];
  uint64_t state = seed + length * odd;
  if (length <= 8) return folded_product(state ^ short_word(at, length), odd) >> 16;
  for (int64_t done = 0; done + 8 < length; done += 8) state = folded_product(state ^ eight_bytes(at + done), odd);
  return folded_product(state ^ eight_bytes(at + length - 8), odd) >> 16;
}

static inline int are_equal(const Spans *left, int64_t m, const Spans *right, int64_t n) {
  int64_t length = left->ends[m] - left->begins[m];
  const uint8_t *a = left->content + left->begins[m], *b = right->content + right->begins[n];
  if (length != right->ends[n] - right->begins[n]) return 0;
  return length <= 8 ? short_word(a, length) == short_word(b, length) : !memcmp(a, b, length);
}

static inline int32_t index_in(uint64_t slot) { return (int32_t)((int64_t)(uint32_t)slot - 1); }

/* The slot that holds string n of `spans`, whose hash this is; or else the empty slot where it belongs. */
static inline uint64_t *slot_of(const StringTable *table, const Spans *spans, int64_t n, uint32_t hash) {
  for (uint64_t at = hash;; at++) {
    uint64_t *slot = table->slots + (at & (table->slot_count - 1));
    if (!*slot || (*slot >> 32 == hash && are_equal(&table->strings, index_in(*slot), spans, n))) return slot;
  }
}

/* Hashes `count` strings, and starts to fetch their slots. They are those in `chosen`, or else from `first` on. */
static inline void hash_group(const StringTable *table, const Spans *spans, const int64_t *chosen, int64_t first,
                              int64_t count, uint32_t *hashes) {
  for (int64_t k = 0; k < count; k++) {
    hashes[k] = hash_of_string(spans, chosen ? chosen[first + k] : first + k, table->seed);
    __builtin_prefetch(table->slots + (hashes[k] & (table->slot_count - 1)));
  }
}

static inline int64_t group_size(int64_t first, int64_t count) { return count - first < GROUP ? count - first : GROUP; }

/* Fills the table's slots, which must be 0. Of equal strings, the last counts. */
int ebm_index_strings(const StringTable *table) {
  uint32_t hashes[GROUP];
  for (int64_t first = 0; first < table->strings.count && !should_stop(32 * GROUP); first += GROUP) {
    int64_t count = group_size(first, table->strings.count);
    hash_group(table, &table->strings, NULL, first, count, hashes);
    for (int64_t k = 0; k < count; k++)
      *slot_of(table, &table->strings, first + k, hashes[k]) = (uint64_t)hashes[k] << 32 | (first + k + 1);
  }
  return 0;
}

/* Moves a table that owns its slots to four times as many. Returns 1 if memory ran out. */
static int grow(StringTable *table) {
  int64_t slot_count = 4 * table->slot_count;
  uint64_t *slots = calloc(slot_count, sizeof *slots);
  if (!slots) return 1;
  for (int64_t old = 0; old < table->slot_count; old++) {
    if (!table->slots[old]) continue;
    uint64_t at = table->slots[old] >> 32;
    while (slots[at & (slot_count - 1)]) at++;
    slots[at & (slot_count - 1)] = table->slots[old];
  }
  free(table->slots);
  table->slots = slots, table->slot_count = slot_count;
  return 0;
}

/* Numbers the distinct strings in the order in which they first occur. `codes` gets each string's number, `firsts` the
 * index at which each number first occurs, and `distinct` how many there are. There must be under 2^31 strings. */
int ebm_number_strings(const Spans *spans, uint64_t seed, int64_t *codes, int64_t *firsts, int64_t *distinct) {
  StringTable table = {*spans, seed, 16 * GROUP, calloc(16 * GROUP, sizeof(uint64_t))};
  uint32_t hashes[GROUP];
  int64_t found = 0;
  int failed = !table.slots;
  for (int64_t first = 0; first < spans->count && !failed && !should_stop(32 * GROUP); first += GROUP) {
    int64_t count = group_size(first, spans->count);
    hash_group(&table, spans, NULL, first, count, hashes);
    for (int64_t n = first; n < first + count; n++) {
      uint64_t *slot = slot_of(&table, spans, n, hashes[n - first]);
      if (*slot) {
        codes[n] = codes[index_in(*slot)];
        continue;
      }
      *slot = (uint64_t)hashes[n - first] << 32 | (n + 1);
      firsts[found] = n, codes[n] = found++;
    }
    if (2 * (found + GROUP) > table.slot_count) failed = grow(&table);
  }
  free(table.slots);
  *distinct = found;
  return failed;
}

#endif
