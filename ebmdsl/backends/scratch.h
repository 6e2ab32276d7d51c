/* Working memory that is used over and over: a bump allocator, which `clear_scratch` empties without freeing.
 *
 * Unlike an arena's, its memory is not zeroed. Running out jumps to `failure`, which the entry point has set with
 * `setjmp`, so the code in between checks no allocation. */
#ifndef EBM_SCRATCH_H
#define EBM_SCRATCH_H

#include <setjmp.h>

#include "pages.h"
#include "vector.h"

#define FIRST_SCRATCH_BYTES 65536

/* A chunk starts with this, in a cache line of its own. */
typedef struct Chunk {
  struct Chunk *before;
} Chunk;

/* Something that another library has allocated. */
typedef struct Held {
  struct Held *before;
  int (*release)(void *);
  void *handle;
} Held;

typedef struct {
  Chunk *newest;
  char *first, *next;
  size_t left, capacity; /* of the newest chunk, and of all together */
  jmp_buf *failure;
  Held *held;
} Scratch;

static __attribute__((noinline)) void add_chunk(Scratch *scratch, size_t bytes) {
  Chunk *chunk = malloc(bytes + 2 * LINE_BYTES);
  if (!chunk) longjmp(*scratch->failure, 1);
  prefer_huge_pages(chunk, bytes);
  chunk->before = scratch->newest;
  scratch->newest = chunk;
  scratch->first = scratch->next = (char *)(chunk + 1) + -(uintptr_t)(chunk + 1) % LINE_BYTES;
  scratch->left = bytes, scratch->capacity += bytes;
}

#ifdef __SANITIZE_ADDRESS__ /* each array gets a chunk of its own, which ends where the array does */
#include <sanitizer/asan_interface.h>
static void *scratch_alloc(Scratch *scratch, size_t wanted) {
  add_chunk(scratch, wanted);
  char *end = (char *)scratch->newest + wanted + 2 * LINE_BYTES;
  __asan_poison_memory_region(scratch->first + wanted, end - scratch->first - wanted);
  scratch->capacity = 0;
  return memset(scratch->first, 0x7f, wanted);
}
#else
/* Uninitialised memory, aligned to a cache line. */
INLINE void *scratch_alloc(Scratch *scratch, size_t wanted) {
  const size_t bytes = (wanted / LINE_BYTES + 1) * LINE_BYTES;
  if (bytes > scratch->left)
    add_chunk(scratch, bytes + (scratch->capacity ? scratch->capacity / 4 : FIRST_SCRATCH_BYTES));
  scratch->left -= bytes, scratch->next += bytes;
  return scratch->next - bytes;
}
#endif

#define TAKE(scratch, type, count) ((type *)scratch_alloc(scratch, (size_t)(count) * sizeof(type)))
#define TAKE_ZEROS(scratch, type, count) ((type *)memset(TAKE(scratch, type, count), 0, (size_t)(count) * sizeof(type)))

/* Makes available again what has been taken since `mark` was copied from it, or as much as lies in the newest chunk. */
INLINE void rewind_scratch(Scratch *scratch, Scratch mark) {
  char *next = scratch->newest == mark.newest ? mark.next : scratch->first;
  scratch->left += scratch->next - next, scratch->next = next;
}

/* A place for a handle, NULL at first, with which `release` is called once the scratch is cleared or freed. The scratch
 * must not be rewound past it. */
INLINE void **release_later(Scratch *scratch, int (*release)(void *)) {
  Held *held = TAKE(scratch, Held, 1);
  *held = (Held){scratch->held, release, NULL};
  return &(scratch->held = held)->handle;
}

static void release_held(Scratch *scratch) {
  for (; scratch->held; scratch->held = scratch->held->before) scratch->held->release(scratch->held->handle);
}

static void free_scratch(Scratch *scratch) {
  release_held(scratch);
  while (scratch->newest) {
    Chunk *chunk = scratch->newest;
    scratch->newest = chunk->before;
    free(chunk);
  }
  *scratch = (Scratch){.failure = scratch->failure};
}

/* Makes all its memory available again, as one chunk. */
static __attribute__((unused)) void clear_scratch(Scratch *scratch) {
  const size_t capacity = scratch->capacity;
  release_held(scratch);
  if (scratch->newest && scratch->newest->before) {
    free_scratch(scratch);
    add_chunk(scratch, capacity);
  }
  scratch->next = scratch->first, scratch->left = capacity;
}

#endif
