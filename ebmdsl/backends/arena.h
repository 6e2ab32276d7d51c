/* Working memory that is freed all at once. Running out of it, or an interrupt, jumps back to the entry point. */
#ifndef EBM_ARENA_H
#define EBM_ARENA_H

#include <setjmp.h>
#include <sys/mman.h>

#include "vector.h"

#define CHUNK_BYTES 16384
#define HUGE_PAGE_BYTES (2 << 20)

/* Without these, AddressSanitizer would see a chunk as one array. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define CLOSE_BYTES(memory, bytes) __asan_poison_memory_region(memory, bytes)
#define OPENED_BYTES(memory, bytes) (__asan_unpoison_memory_region(memory, bytes), memory)
#else
#define CLOSE_BYTES(memory, bytes) (void)0
#define OPENED_BYTES(memory, bytes) (memory)
#endif

typedef struct {
  void *volatile newest; /* each chunk starts with a pointer to the one before */
  char *next;
  size_t left;
  jmp_buf failure;
} Arena;

/* See `should_stop`. */
INLINE void leave_if_stopped(Arena *arena, int64_t work) {
  if (should_stop(work)) longjmp(arena->failure, 1);
}

/* Touching fresh memory a small page at a time can cost more than the work on it. */
static void prefer_huge_pages(void *memory, size_t bytes) {
#ifdef MADV_HUGEPAGE
  size_t skipped = -(uintptr_t)memory % HUGE_PAGE_BYTES;
  if (bytes >= skipped + HUGE_PAGE_BYTES)
    madvise((char *)memory + skipped, (bytes - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
#endif
}

/* Zeroed, and aligned to a cache line. */
static void *take_bytes(Arena *arena, size_t wanted) {
  size_t bytes = (wanted / LINE_BYTES + 1) * LINE_BYTES;
  if (bytes > arena->left) {
    size_t room = bytes > CHUNK_BYTES ? bytes : CHUNK_BYTES;
    void **chunk = calloc(room + 2 * LINE_BYTES, 1);
    if (!chunk) longjmp(arena->failure, 1);
    prefer_huge_pages(chunk, room);
    *chunk = arena->newest;
    arena->newest = chunk;
    char *first = (char *)(chunk + 1) + -(uintptr_t)(chunk + 1) % LINE_BYTES;
    CLOSE_BYTES(first, room);
    if (bytes > CHUNK_BYTES) return OPENED_BYTES(first, wanted);
    arena->next = first;
    arena->left = room;
  }
  arena->left -= bytes;
  arena->next += bytes;
  return OPENED_BYTES(arena->next - bytes, wanted);
}

#define TAKE(arena, type, count) ((type *)take_bytes(arena, (size_t)(count) * sizeof(type)))

static int release(Arena *arena, int status) {
  while (arena->newest) {
    void *chunk = arena->newest;
    arena->newest = *(void **)chunk;
    free(chunk);
  }
  arena->left = 0;
  return status;
}

/* Memory that is used again and again, at changing sizes. It keeps its content when it grows. */
typedef struct {
  void *memory;
  size_t bytes;
} Buffer;

INLINE void *at_least(Arena *arena, Buffer *buffer, size_t bytes) {
  if (bytes > buffer->bytes || !buffer->memory) {
    size_t room = bytes > 2 * buffer->bytes ? bytes : 2 * buffer->bytes;
    void *memory = take_bytes(arena, room);
    if (buffer->bytes) memcpy(memory, buffer->memory, buffer->bytes);
    *buffer = (Buffer){memory, room};
  }
  return buffer->memory;
}

#define AT_LEAST(arena, buffer, type, count) ((type *)at_least(arena, buffer, (size_t)(count) * sizeof(type)))

#endif
