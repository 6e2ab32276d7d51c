/* A list that outlives its call, and a hash table. */
#ifndef EBM_LATTICE_CONTAINERS_H
#define EBM_LATTICE_CONTAINERS_H

#include "../../../backends/arena.h"

/* The caller starts it as zeros, and ends it with `ebm_free_list` whatever the status. */
typedef struct {
  int64_t count, room, *items;
} List;

void ebm_free_list(List *list) { free(list->items); }

/* Room for `count` more numbers. */
INLINE int64_t *extend(List *list, int64_t count, Arena *arena) {
  if (list->count + count > list->room) {
    int64_t room = 2 * list->room + count + 1024, *items = realloc(list->items, (size_t)room * sizeof(int64_t));
    if (!items) longjmp(arena->failure, 1);
    list->items = items, list->room = room;
  }
  return list->items + (list->count += count) - count;
}

/* Maps pairs of numbers to numbers. Emptying it only moves on to another `era`. */
typedef struct {
  int64_t first, second, value, era;
} Entry;

typedef struct {
  Entry *entries;
  int64_t count, room, era;
} Map;

INLINE void empty_map(Map *map) { map->count = 0, map->era++; }

INLINE Entry *entry_for(const Map *map, int64_t first, int64_t second) {
  uint64_t at = ((uint64_t)first * 0x9e3779b97f4a7c15u + (uint64_t)second * 0xbf58476d1ce4e5b9u) >> 24;
  for (;; at++) {
    Entry *entry = map->entries + (at & (uint64_t)(map->room - 1));
    if (entry->era != map->era || (entry->first == first && entry->second == second)) return entry;
  }
}

/* The pair's value, which is `value` if it had none. The map has been emptied at least once. */
static int64_t value_or(Map *map, int64_t first, int64_t second, int64_t value, Arena *arena) {
  if (2 * map->count >= map->room) {
    Map old = *map;
    map->room = old.room ? 4 * old.room : 256;
    map->entries = TAKE(arena, Entry, map->room);
    for (Entry *entry = old.entries; old.room--; entry++)
      if (entry->era == map->era) *entry_for(map, entry->first, entry->second) = *entry;
  }
  Entry *entry = entry_for(map, first, second);
  if (entry->era != map->era) *entry = (Entry){first, second, value, map->era}, map->count++;
  return entry->value;
}

#endif
