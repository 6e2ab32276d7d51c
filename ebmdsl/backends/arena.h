/* An arena allocator: working memory comes from large chunks, and is freed all at once.
 *
 * An entry point calls `setjmp(arena.failure)` first. Running out of memory, or an interrupt, jumps back there, so the
 * code in between checks no allocation. */
#ifndef EBM_ARENA_H
#define EBM_ARENA_H

#include <setjmp.h>

#include "pages.h"
#include "vector.h"

#define CHUNK_BYTES 16384

/* Without these, AddressSanitizer would see a chunk as one array. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define POISON(memory, bytes) __asan_poison_memory_region(memory, bytes)
#define UNPOISONED(memory, bytes) (__asan_unpoison_memory_region(memory, bytes), memory)
#else
#define POISON(memory, bytes) (void)0
#define UNPOISONED(memory, bytes) (memory)
#endif

typedef struct {
  void *volatile newest; /* each chunk starts with a pointer to the one before */
  char *next;
  size_t left;
  jmp_buf failure;
} Arena;

/* Jumps back to the entry point if the user has interrupted. `work` is as for `should_stop` in interrupts.h. */
INLINE void leave_if_stopped(Arena *arena, int64_t work) {
  if (should_stop(work)) longjmp(arena->failure, 1);
}

/* Returns zeroed memory, aligned to a cache line. */
static void *arena_alloc(Arena *arena, size_t wanted) {
  size_t bytes = (wanted / LINE_BYTES + 1) * LINE_BYTES;
  if (bytes > arena->left) {
    size_t capacity = bytes > CHUNK_BYTES ? bytes : CHUNK_BYTES;
    void **chunk = calloc(capacity + 2 * LINE_BYTES, 1);
    if (!chunk) longjmp(arena->failure, 1);
    prefer_huge_pages(chunk, capacity);
    *chunk = arena->newest;
    arena->newest = chunk;
    char *first = (char *)(chunk + 1) + -(uintptr_t)(chunk + 1) % LINE_BYTES;
    POISON(first, capacity);
    if (bytes > CHUNK_BYTES) return UNPOISONED(first, wanted);
    arena->next = first;
    arena->left = capacity;
  }
  arena->left -= bytes;
  arena->next += bytes;
  return UNPOISONED(arena->next - bytes, wanted);
}

#define ALLOC(arena, type, count) ((type *)arena_alloc(arena, (size_t)(count) * sizeof(type)))

/* Frees everything, and returns `status` so that an entry point can end with this call. */
static int free_arena(Arena *arena, int status) {
  while (arena->newest) {
    void *chunk = arena->newest;
    arena->newest = *(void **)chunk;
    free(chunk);
  }
  arena->left = 0;
  return status;
}

/* A growable buffer in an arena. `reserve` makes it hold at least so many bytes, and keeps its content. */
typedef struct {
  void *memory;
  size_t bytes;
} Buffer;

INLINE void *reserve(Arena *arena, Buffer *buffer, size_t bytes) {
  if (bytes > buffer->bytes || !buffer->memory) {
    size_t capacity = bytes > 2 * buffer->bytes ? bytes : 2 * buffer->bytes;
    void *memory = arena_alloc(arena, capacity);
    if (buffer->bytes) memcpy(memory, buffer->memory, buffer->bytes);
    *buffer = (Buffer){memory, capacity};
  }
  return buffer->memory;
}

#define RESERVE(arena, buffer, type, count) ((type *)reserve(arena, buffer, (size_t)(count) * sizeof(type)))

#endif
