/* Two containers of int64: a growable list that is returned to Python, and a hash map with linear probing. */
#ifndef EBM_LATTICE_CONTAINERS_H
#define EBM_LATTICE_CONTAINERS_H

#include "../../../backends/arena.h"

/* The caller zeroes it first, and frees it with `ebm_free_list` whatever the status. */
typedef struct {
  int64_t count, capacity, *items;
} List;

void ebm_free_list(List *list) { free(list->items); }

/* Appends `count` uninitialised items, and returns the first. */
INLINE int64_t *extend(List *list, int64_t count, Arena *arena) {
  if (list->count + count > list->capacity) {
    int64_t capacity = 2 * list->capacity + count + 1024, *items = realloc(list->items, (size_t)capacity * sizeof(int64_t));
    if (!items) longjmp(arena->failure, 1);
    list->items = items, list->capacity = capacity;
  }
  return list->items + (list->count += count) - count;
}

/* An entry of a map from (first, second) to a value. It is in use if its generation is the map's, so clearing is
 * O(1). */
typedef struct {
  int64_t first, second, value, generation;
} Entry;

typedef struct {
  Entry *entries;
  int64_t count, capacity, generation;
} Map;

INLINE void clear_map(Map *map) { map->count = 0, map->generation++; }

INLINE Entry *entry_for(const Map *map, int64_t first, int64_t second) {
  uint64_t at = ((uint64_t)first * 0x9e3779b97f4a7c15u + (uint64_t)second * 0xbf58476d1ce4e5b9u) >> 24;
  for (;; at++) {
    Entry *entry = map->entries + (at & (uint64_t)(map->capacity - 1));
    if (entry->generation != map->generation || (entry->first == first && entry->second == second)) return entry;
  }
}

/* Returns the key's value, after inserting `value` if it had none. The map must have been cleared at least once. */
static int64_t get_or_insert(Map *map, int64_t first, int64_t second, int64_t value, Arena *arena) {
  if (2 * map->count >= map->capacity) {
    Map old = *map;
    map->capacity = old.capacity ? 4 * old.capacity : 256;
    map->entries = ALLOC(arena, Entry, map->capacity);
    for (Entry *entry = old.entries; old.capacity--; entry++)
      if (entry->generation == map->generation) *entry_for(map, entry->first, entry->second) = *entry;
  }
  Entry *entry = entry_for(map, first, second);
  if (entry->generation != map->generation) *entry = (Entry){first, second, value, map->generation}, map->count++;
  return entry->value;
}

#endif
