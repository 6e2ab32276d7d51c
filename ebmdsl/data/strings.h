/* Hash tables from strings, which are spans of a buffer of UTF-8, to their numbers.
 *
 * A table is open addressing with linear probing, and is at most half full. A slot holds the first bytes of its string,
 * so that most searches read one cache line and take no branch on the length. Results never depend on the hash. */
#ifndef EBM_STRINGS_H
#define EBM_STRINGS_H

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../backends/interrupts.h"

#define GROUP 64        /* tables are searched for this many keys at once, so that their cache misses overlap */
#define PREFIX_BYTES 20 /* of a string, in a slot */

/* String n is the bytes of `content` from `begins[n]` up to `ends[n]`. The `PREFIX_BYTES` from each begin must be
 * readable, even beyond the string. */
typedef struct {
  int64_t count;
  const uint8_t *content;
  const int64_t *begins, *ends;
} Spans;

typedef struct {
  uint64_t first, second; /* these and `third` are the string's prefix, padded with zeros */
  uint32_t third, length; /* the length stops at PREFIX_BYTES + 1 */
  uint32_t hash, number;  /* the string's index plus 1; 0 in an empty slot */
} StringSlot;

typedef struct {
  Spans strings;
  uint64_t seed; /* of the hash; if it is random, data cannot easily be made to collide */
  int64_t slot_count;
  uint64_t *slots; /* the memory of that many `StringSlot`s */
} StringTable;

/* The two halves of the 128-bit product, combined. */
static inline uint64_t folded_product(uint64_t a, uint64_t b) {
#ifdef __SIZEOF_INT128__
  __uint128_t product = (__uint128_t)a * b;
  return (uint64_t)product ^ (uint64_t)(product >> 64);
#else /* a 32-bit processor; a hash can do without the carries into the high half */
  return a * b ^ ((a >> 32) * (b >> 32) + ((a >> 32) * (uint32_t)b >> 32) + ((uint32_t)a * (b >> 32) >> 32));
#endif
}

static inline uint64_t eight_bytes(const uint8_t *at) {
  uint64_t word;
  memcpy(&word, at, 8);
  return word;
}

static inline uint32_t four_bytes(const uint8_t *at) {
  uint32_t word;
  memcpy(&word, at, 4);
  return word;
}

/* What a slot for string n would hold. */
static inline StringSlot slot_for(const Spans *spans, int64_t n, uint64_t seed) {
  static const uint8_t masks[2 * PREFIX_BYTES] = {[0 ... PREFIX_BYTES - 1] = 0xFF};
  const uint64_t odd = 0x9E3779B97F4A7C15;
  const uint8_t *at = spans->content + spans->begins[n];
  int64_t length = spans->ends[n] - spans->begins[n];
  const uint8_t *mask = masks + (length < PREFIX_BYTES ? PREFIX_BYTES - length : 0);
  StringSlot slot = {eight_bytes(at) & eight_bytes(mask), eight_bytes(at + 8) & eight_bytes(mask + 8),
                     four_bytes(at + 16) & four_bytes(mask + 16), length > PREFIX_BYTES ? PREFIX_BYTES + 1 : length,
                     0, 0};
  uint64_t state = folded_product(slot.first ^ seed, slot.second ^ seed * odd ^ odd);
  state = folded_product(state ^ slot.third ^ (uint64_t)length << 32, odd);
  for (int64_t done = PREFIX_BYTES; done < length; done += 8)
    state = folded_product(state ^ eight_bytes(at + (done + 8 < length ? done : length - 8)), odd);
  slot.hash = state >> 16, slot.number = n + 1;
  return slot;
}

static inline StringSlot *first_slot_of(const StringTable *table, uint32_t hash) {
  return (StringSlot *)table->slots + ((uint64_t)hash * table->slot_count >> 32);
}

static inline StringSlot *next_slot(const StringTable *table, StringSlot *slot) {
  return slot + 1 < (StringSlot *)table->slots + table->slot_count ? slot + 1 : (StringSlot *)table->slots;
}

static inline int are_equal(const Spans *left, int64_t m, const Spans *right, int64_t n) {
  int64_t length = left->ends[m] - left->begins[m];
  return length == right->ends[n] - right->begins[n] &&
         !memcmp(left->content + left->begins[m], right->content + right->begins[n], length);
}

/* The slot that holds the same string as `wanted`, which is from `spans`; or else the empty slot where it belongs. */
static inline StringSlot *find_slot(const StringTable *table, const Spans *spans, const StringSlot *wanted) {
  for (StringSlot *slot = first_slot_of(table, wanted->hash);; slot = next_slot(table, slot)) {
    uint64_t differences = (slot->first ^ wanted->first) | (slot->second ^ wanted->second) |
                           (slot->third ^ wanted->third) | (slot->length ^ wanted->length) | (slot->hash ^ wanted->hash);
    if (differences & -(int64_t)slot->number >> 63) continue; /* a mask in place of `&&` saves a branch */
    if (wanted->length <= PREFIX_BYTES || !slot->number) return slot;
    if (are_equal(&table->strings, slot->number - 1, spans, wanted->number - 1)) return slot;
  }
}

/* Fills `wanted` for the `count` strings from `first` on, or for those that `chosen` lists there; and starts to fetch
 * their slots. */
static inline void start_search(const StringTable *table, const Spans *spans, const int64_t *chosen, int64_t first,
                                int64_t count, StringSlot *wanted) {
  for (int64_t k = 0; k < count; k++) {
    wanted[k] = slot_for(spans, chosen ? chosen[first + k] : first + k, table->seed);
    __builtin_prefetch(first_slot_of(table, wanted[k].hash));
  }
}

static inline int64_t group_size(int64_t first, int64_t count) { return count - first < GROUP ? count - first : GROUP; }

/* Fills the table's slots, which must be 0. Of equal strings, the last counts. */
int ebm_index_strings(const StringTable *table) {
  StringSlot wanted[GROUP];
  for (int64_t first = 0; first < table->strings.count && !should_stop(32 * GROUP); first += GROUP) {
    int64_t count = group_size(first, table->strings.count);
    start_search(table, &table->strings, NULL, first, count, wanted);
    for (int64_t k = 0; k < count; k++) *find_slot(table, &table->strings, wanted + k) = wanted[k];
  }
  return 0;
}

/* Moves a table that owns its slots to more of them. Returns 1 if memory ran out. */
static int grow(StringTable *table, int64_t slot_count) {
  StringTable grown = {table->strings, table->seed, slot_count, calloc(slot_count, sizeof(StringSlot))};
  if (!grown.slots) return 1;
  for (int64_t n = 0; n < table->slot_count; n++) {
    const StringSlot *old = (StringSlot *)table->slots + n;
    if (!old->number) continue;
    StringSlot *slot = first_slot_of(&grown, old->hash);
    while (slot->number) slot = next_slot(&grown, slot);
    *slot = *old;
  }
  free(table->slots);
  *table = grown;
  return 0;
}

/* Numbers the distinct strings in the order in which they first occur. `codes` gets each string's number, `firsts` the
 * index at which each number first occurs, and `distinct` how many there are. There must be under 2^29 strings. */
int ebm_number_strings(const Spans *spans, uint64_t seed, int64_t *codes, int64_t *firsts, int64_t *distinct) {
  StringTable table = {*spans, seed, 0, NULL};
  StringSlot wanted[GROUP];
  int64_t found = 0;
  int failed = 0;
  for (int64_t first = 0; first < spans->count && !should_stop(32 * GROUP); first += GROUP) {
    if (2 * (found + GROUP) > table.slot_count && (failed = grow(&table, 6 * (found + GROUP)))) break;
    int64_t count = group_size(first, spans->count);
    start_search(&table, spans, NULL, first, count, wanted);
    for (int64_t n = first; n < first + count; n++) {
      StringSlot *slot = find_slot(&table, spans, wanted + (n - first));
      if (slot->number) codes[n] = codes[slot->number - 1];
      else *slot = wanted[n - first], firsts[found] = n, codes[n] = found++;
    }
  }
  free(table.slots);
  *distinct = found;
  return failed;
}

#endif
