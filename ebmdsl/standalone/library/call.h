/* The state of one call into a standalone library: its memory, its error, and the sample that it was given.
 *
 * A loaded model never changes, and all else lives in a `Call`, so calls may run side by side. Nothing jumps or aborts.
 * A function that fails records that in the call and returns, and its caller looks at `status`.
 *
 * The generated text before this file defines the numbers in capitals, such as FIELD_COUNT. */
#ifndef EBM_STANDALONE_CALL_H
#define EBM_STANDALONE_CALL_H

#include <stdarg.h>
#include <stdio.h>

#define should_stop(work) 0 /* there is no interpreter to ask */
#define WORK_BETWEEN_CLOCK_READS 0
#include "../../backends/loops.h"
#undef START_POLLING
#undef POLL
#define START_POLLING() (void)0
#define POLL(turns) (void)0

enum { SUCCEEDED, INPUT_IS_BAD, NOTHING_IS_POSSIBLE, MEMORY_IS_SHORT, WEIGHTS_ARE_BAD }; /* as in the header */

#define LONGEST_AXIS INT32_MAX /* and the most elements of any one array of a sample */

/* A bump allocator. Its blocks are freed all together. */
typedef union Block {
  union Block *before;
  char alignment[16];
} Block;

typedef struct {
  Block *newest;
  char *next;
  size_t left, total;
} Memory;

/* Some bytes of UTF-8, with no terminator. */
typedef struct {
  const char *at;
  i64 length;
} String;

/* Distinct strings, with a hash table that is at most half full. A slot has a string's index plus 1, or 0. */
typedef struct {
  String *strings;
  uint32_t *slots;
  i64 count, slot_count;
} Pool;

typedef struct {
  const void *sections[SECTION_COUNT]; /* of the weights file */
  const void *kept[KEPT_COUNT + 1];    /* what the weights alone decide, computed when they are loaded */
  Pool pool;
  u64 seed; /* of the hashes */
} Model;

/* Sparse features in CSR form, with a row for each position. `values` is NULL if all are 1. */
typedef struct {
  i64 rows, *starts;
  int32_t *ids;
  real *values;
} Features;

/* An output or a latent in this sample. */
typedef struct {
  i64 count, width; /* of its elements, and of their values */
  i64 fallback;     /* the value of an element that no arc sets; -1 for none */
  int32_t *given;   /* NULL; or the only value that each element may take */
  double *choices;  /* NULL; or [count, width]: what an arc pays for setting a value */
} Variable;

typedef struct {
  const Model *model;
  Memory scratch, results;
  double most_bytes;
  int status;
  Error *error;
  Pool pool; /* the strings that the model lacks, numbered after its own */
  i64 sizes[SIZE_COUNT + 1];
  const void *columns[FIELD_COUNT + 1]; /* by field, with text and labels as their numbers */
  Features features[FIELD_COUNT + 1];
  Variable variables[VARIABLE_COUNT + 1];
} Call;

/* A result of a generated function. */
typedef struct {
  const void *at;
  i64 length;
} Array;

/* Records an error, unless there is one already. Returns 0. */
static int fail(Call *call, int status, const char *format, ...) {
  if (call->status) return 0;
  call->status = status;
  va_list arguments;
  va_start(arguments, format);
  if (call->error) vsnprintf(call->error->message, sizeof call->error->message, format, arguments);
  va_end(arguments);
  return 0;
}

static void free_blocks(Block *block) {
  for (Block *before; block; block = before) before = block->before, free(block);
}

#if defined(__SANITIZE_ADDRESS__) /* each array gets a block of its own, which ends where the array does */
#define SPARE_BYTES(total) 0
#define GRAIN 1
#else
#define SPARE_BYTES(total) ((total) < (1 << 20) ? (total) + 4096 : 1 << 20)
#define GRAIN sizeof(Block)
#endif

/* Uninitialised memory for `count` items, or NULL. The count is a real number, so that a product cannot wrap. */
static void *take_from(Call *call, Memory *memory, double count, size_t size) {
  const double wanted = count * (double)size, used = (double)call->scratch.total + (double)call->results.total;
  if (!(count >= 0 && wanted + used <= call->most_bytes && wanted <= (double)(SIZE_MAX / 4)))
    return fail(call, MEMORY_IS_SHORT, "this would need over %.0f bytes of memory", call->most_bytes), NULL;
  const size_t bytes = ((size_t)wanted + GRAIN - 1) / GRAIN * GRAIN;
  if (bytes >= memory->left) {
    const size_t capacity = bytes + SPARE_BYTES(memory->total);
    Block *block = malloc(sizeof(Block) + capacity);
    if (!block) return fail(call, MEMORY_IS_SHORT, "there is not enough memory"), NULL;
    block->before = memory->newest;
    *memory = (Memory){block, (char *)(block + 1), capacity, memory->total + capacity};
  }
  memory->left -= bytes, memory->next += bytes;
  return memory->next - bytes;
}

static void *take_filled(Call *call, Memory *memory, double count, size_t size, int byte) {
  void *array = take_from(call, memory, count, size);
  return array ? memset(array, byte, (size_t)count * size) : NULL;
}

#define NEW(type, count) ((type *)take_from(call, &call->scratch, (double)(count), sizeof(type)))
#define NEW_ZEROS(type, count) ((type *)take_filled(call, &call->scratch, (double)(count), sizeof(type), 0))
#define NEW_RESULT(type, count) ((type *)take_filled(call, &call->results, (double)(count), sizeof(type), 0))

/* An array that grows. `APPEND` gives the place of a new last item, or NULL. */
#define LIST_OF(type)    \
  struct {               \
    type *at;            \
    i64 count, capacity; \
  }

static void *enlarged(Call *call, void *items, i64 *capacity, size_t size) {
  void *more = take_from(call, &call->scratch, 2.0 * (double)*capacity + 8, size);
  if (!more) return items;
  if (items) memcpy(more, items, (size_t)*capacity * size);
  *capacity = 2 * *capacity + 8;
  return more;
}

#define APPEND(list)                                                                                        \
  ((list).count == (list).capacity ? (list).at = enlarged(call, (list).at, &(list).capacity, sizeof *(list).at) : 0, \
   (list).count < (list).capacity ? (list).at + (list).count++ : NULL)

/* The finaliser of SplitMix64 (Steele, Lea and Flood 2014). */
static inline u64 scrambled(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
  x = (x ^ x >> 27) * 0x94D049BB133111EBu;
  return x ^ x >> 31;
}

/* A length that a sample decides: `scale` times the size with this number, plus `offset`. */
typedef struct {
  int size;
  i64 scale, offset;
} Extent;

typedef struct {
  int rank;
  Extent axes[MOST_AXES];
} Shape;

static inline i64 length_of(const Call *call, Extent extent) {
  const double rough = (double)extent.scale * (double)call->sizes[extent.size];
  return rough > 0x1p40 ? (i64)1 << 40 : extent.scale * call->sizes[extent.size] + extent.offset;
}

/* The number of elements of an array that messages call `name`; or -1 after an error. */
static i64 count_elements(Call *call, const Shape *shape, const char *name) {
  double count = 1;
  for (int axis = 0; axis < shape->rank; axis++) {
    const i64 length = length_of(call, shape->axes[axis]);
    if (length < 0)
      return fail(call, INPUT_IS_BAD, "%s would have an axis of length %lld", name, (long long)length) - 1;
    count *= (double)length;
    if (length > LONGEST_AXIS) count = INFINITY;
  }
  return count <= LONGEST_AXIS ? (i64)count : fail(call, MEMORY_IS_SHORT, "%s would have too many elements", name) - 1;
}

/* A table from the numbers of strings to other numbers. Its section covers `count` strings from `first` on. */
typedef struct {
  int section;
  i64 first, count;
} Keys;

/* The number for a string, or -1. */
static inline i64 find_key(const Model *model, Keys keys, i64 string) {
  const u64 place = (u64)string - (u64)keys.first;
  return place < (u64)keys.count ? ((const int32_t *)model->sections[keys.section])[place] : -1;
}

static inline i64 key_or(const Model *model, Keys keys, i64 string, i64 otherwise) {
  const i64 found = find_key(model, keys, string);
  return found < 0 ? otherwise : found;
}

#endif
