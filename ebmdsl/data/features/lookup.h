/* Looking up the data's features in a vocabulary, by name or by template. It needs only the C library.
 *
 * The result is a sparse matrix in CSR form with a row for each position, such as a token. It leaves out the features
 * that the vocabulary lacks. templates.py defines a template's *parts*, *atoms*, *levels* and *keys*. */
#ifndef EBM_LOOKUP_H
#define EBM_LOOKUP_H

#include "../strings.h"

/* Features that the data names. A feature's number is its index in `vocabulary`.
 *
 * Row r has the *uses* from `use_starts[r]` up to `use_starts[r + 1]`. Each has a name, of the `Spans` in `content`,
 * `begins` and `ends`, and a value of `value_bytes` bytes, unless `values` is NULL. `starts` takes rows + 1 numbers, and
 * `ids` and `kept_values` have room for every use. */
int ebm_look_up_names(const StringTable *vocabulary, const uint8_t *content, const int64_t *begins, const int64_t *ends,
                      int64_t rows, const int64_t *use_starts, const int64_t *name_of_use, int64_t value_bytes,
                      const uint8_t *values, int64_t *starts, int32_t *ids, uint8_t *kept_values) {
  const StringTable table = *vocabulary;
  const Spans names = {0, content, begins, ends};
  const int64_t end = use_starts[rows];
  int64_t kept = 0, row = 0;
  StringSlot wanted[GROUP];
  for (int64_t first = use_starts[0]; first < end; first += GROUP) {
    if (should_stop(32 * GROUP)) return 1;
    int64_t count = group_size(first, end);
    start_search(&table, &names, name_of_use, first, count, wanted);
    for (int64_t use = first; use < first + count; use++) {
      while (use_starts[row] == use) starts[row++] = kept;
      uint32_t number = find_slot(&table, &names, wanted + (use - first))->number;
      /* An unknown feature is written too, and then overwritten, since a branch here would be hard to predict. */
      ids[kept] = (int64_t)number - 1;
      if (values) memcpy(kept_values + kept * value_bytes, values + use * value_bytes, value_bytes);
      kept += number != 0;
    }
  }
  while (row <= rows) starts[row++] = kept;
  return 0;
}

#define LEAST_UNCACHED_SLOTS (1 << 16) /* the keys of a smaller level are likely to be in cache */

/* The levels of all templates of a `features` statement, in order, each with a hash table over its keys. */
typedef struct {
  int64_t templates, levels;
  const int64_t *part_counts; /* [templates] */
  const int64_t *key_starts;  /* [levels + 1]: each level's part of `keys`, whose first entry is in no level */
  const int64_t *keys;
  const int64_t *slot_starts; /* [levels + 1]: its part of `slots`, a power of two that is over its number of keys */
  int32_t *slots;             /* 0 if empty; or a key's index in its level, plus 1 */
  uint64_t seed;
} TemplateTable;

typedef struct {
  const int64_t *keys;
  int32_t *slots;
  int64_t count;
  uint64_t mask, seed;
  int is_direct; /* whether all keys are below the number of slots, so that each is its own slot and needs no hash */
} Level;

static inline Level level_of(const TemplateTable *table, int64_t level) {
  const int64_t *key_starts = table->key_starts + level, *slot_starts = table->slot_starts + level;
  int64_t count = key_starts[1] - key_starts[0], slot_count = slot_starts[1] - slot_starts[0];
  return (Level){table->keys + key_starts[0], table->slots + slot_starts[0], count, slot_count - 1, table->seed,
                 !count || table->keys[key_starts[1] - 1] < slot_count};
}

static inline uint64_t first_slot(const Level *level, int64_t key) {
  return folded_product(key ^ level->seed, 0x9E3779B97F4A7C15) >> 16 & level->mask;
}

/* The slot that holds the key, searching from slot `at`; or else the empty slot where it belongs. */
static inline int32_t *slot_of_key(const Level *level, int64_t key, uint64_t at) {
  /* A mask in place of `&&` leaves one branch, seldom taken. An empty slot reads the entry before the level's keys. */
  while ((level->keys[level->slots[at] - 1] ^ key) & -(int64_t)level->slots[at] >> 63) at = (at + 1) & level->mask;
  return level->slots + at;
}

/* Fills the table's slots, which must be 0. */
int ebm_index_templates(const TemplateTable *table) {
  for (int64_t number = 0; number < table->levels; number++) {
    Level level = level_of(table, number);
    for (int64_t n = 0; n < level.count && !should_stop(16); n++) {
      int64_t key = level.keys[n];
      *slot_of_key(&level, key, level.is_direct ? (uint64_t)key : first_slot(&level, key)) = n + 1;
    }
  }
  return 0;
}

/* Moves `count` rows down one level of a trie: replaces each `prefixes[k]` by the index of its key with `atoms[k]`.
 * If either is -1 the key is negative, so it is not found, and the result is -1 too. */
static inline void descend(Level level, const int32_t *atoms, int64_t count, int32_t *prefixes) {
  uint64_t firsts[GROUP];
  int64_t keys[GROUP];
  for (int64_t k = 0; k < count; k++) keys[k] = prefixes[k] * ((int64_t)1 << 32) | atoms[k];
  if (level.is_direct) {
    for (int64_t k = 0; k < count; k++)
      prefixes[k] = (level.slots[keys[k] & level.mask] & -((uint64_t)keys[k] <= level.mask)) - 1;
    return;
  }
  for (int64_t k = 0; k < count; k++) __builtin_prefetch(level.slots + (firsts[k] = first_slot(&level, keys[k])));
  if (level.mask >= LEAST_UNCACHED_SLOTS)
    for (int64_t k = 0; k < count; k++) __builtin_prefetch(level.keys + level.slots[firsts[k]] - 1);
  for (int64_t k = 0; k < count; k++) prefixes[k] = *slot_of_key(&level, keys[k], firsts[k]) - 1;
}

/* `atoms` is [distinct parts, rows], with -1 for a string that is no atom. `part_of` picks one of those for each part of
 * each template in turn. `starts` takes rows + 1 numbers, and `ids` has room for rows * templates. */
int ebm_look_up_templates(const TemplateTable *table, int64_t rows, const int32_t *atoms, const int64_t *part_of,
                          int64_t *starts, int32_t *ids) {
  int64_t templates = table->templates, kept = 0, row = 0;
  int32_t found[GROUP];
  for (int64_t first = 0; first < rows; first += GROUP) {
    if (should_stop(16 * GROUP * table->levels)) return 1;
    int64_t count = group_size(first, rows), level = 0, first_feature = 0;
    const int64_t *part = part_of;
    int32_t *all = ids + kept; /* [count, templates], with -1 for the unknown; it is then compacted in place */
    for (int64_t t = 0; t < templates; t++) {
      const int64_t *stop = part + table->part_counts[t];
      if (table->part_counts[t] > 1) memcpy(found, atoms + *part++ * rows + first, count * sizeof *found);
      else memset(found, 0, sizeof found);
      while (part < stop) descend(level_of(table, level++), atoms + *part++ * rows + first, count, found);
      for (int64_t k = 0; k < count; k++) all[k * templates + t] = (first_feature + found[k]) | -(found[k] < 0);
      first_feature += table->key_starts[level] - table->key_starts[level - 1];
    }
    for (; row < first + count; row++) {
      starts[row] = kept;
      for (int64_t t = 0; t < templates; t++, all++) {
        int32_t feature = ids[kept] = *all;
        kept += feature >= 0;
      }
    }
  }
  starts[rows] = kept;
  return 0;
}

#endif
