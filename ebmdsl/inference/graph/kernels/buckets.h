/* Turns an elimination order into a plan for bucket elimination (Dechter 1999): a junction tree with a bucket for each
 * variable. With a cap on the size of tables, a large bucket is split into mini-buckets (Dechter and Rish 2003), which
 * give a bound.
 *
 * A plan is one array of 64-bit words: a `Plan`, and then each `Bucket`, children first. A bucket's separator is the
 * scope of the message that it sends to its parent. */
#ifndef EBM_BUCKETS_H
#define EBM_BUCKETS_H

#include "order.h"

typedef struct {
  int64_t variable;     /* -1 at the root */
  int64_t mini_buckets; /* how many mini-buckets this variable has; 1 in an exact plan */
  int64_t message_at, size; /* its message's offset and length, in entries */
  int64_t width, factor_count, child_count;
  int64_t lists[]; /* the separator's `width` variables, the factors, the children */
} Bucket;

#define BUCKET_WORDS 7

typedef struct {
  int64_t bucket_count, entries;
  int64_t starts[]; /* of each bucket, in words from the start of the plan */
} Plan;

INLINE const Bucket *bucket_of(const Plan *plan, int64_t number) {
  return (const Bucket *)((const int64_t *)plan + plan->starts[number]);
}
INLINE const int64_t *factors_of(const Bucket *bucket) { return bucket->lists + bucket->width; }
INLINE const int64_t *children_of(const Bucket *bucket) { return factors_of(bucket) + bucket->factor_count; }

/* A factor or a message, waiting for the first of its variables to be eliminated. */
typedef struct Pending {
  struct Pending *next;
  const int32_t *scope;
  int32_t length, is_message, number, mini_bucket;
} Pending;

typedef struct {
  Arena *arena;
  const Shape *shape;
  int32_t *rank; /* in the order; past its end for a fixed variable */
  int64_t free_count;
  Pending **pending; /* a list for each rank, and last one for the root */
  int64_t *member_of, stamp; /* a variable is in the bucket being made if its `member_of` equals `stamp` */
  Buffer words, starts, separator;
  int64_t word_count, bucket_count, entries;
} Builder;

/* Lists the item under the first of its variables to be eliminated, or under the root if none is free. */
static void enqueue(Builder *builder, Pending *item) {
  int64_t first = builder->free_count;
  for (int32_t at = 0; at < item->length; at++)
    if (builder->rank[item->scope[at]] < first) first = builder->rank[item->scope[at]];
  item->next = builder->pending[first];
  builder->pending[first] = item;
}

/* Assigns each item to a mini-bucket, such that none spans more than `cap` entries unless one item does. Returns how
 * many there are. */
static int32_t split_into_mini_buckets(Builder *builder, Pending *items, double cap) {
  int32_t mini_buckets = 0;
  for (int is_left = 1; is_left; mini_buckets++) {
    double size = 1;
    is_left = 0;
    builder->stamp++;
    for (Pending *item = items; item; item = item->next) {
      if (item->mini_bucket < mini_buckets) continue;
      double grown = size;
      for (int32_t at = 0; at < item->length; at++)
        if (builder->member_of[item->scope[at]] != builder->stamp) grown *= builder->shape->counts[item->scope[at]];
      if (grown > cap && grown > size && size > 1) {
        item->mini_bucket++, is_left = 1;
        continue;
      }
      size = grown;
      for (int32_t at = 0; at < item->length; at++) builder->member_of[item->scope[at]] = builder->stamp;
    }
  }
  return mini_buckets;
}

/* Appends a bucket to the plan, and enqueues its message. The separator is in the order of elimination, so a message's
 * first axis is the next to be eliminated. */
static void add_bucket(Builder *builder, int32_t variable, const Pending *items, int32_t mini_bucket,
                       int32_t mini_buckets) {
  Bucket head = {variable, mini_buckets, builder->entries, 1, 0, 0, 0};
  int32_t *separator = builder->separator.memory;
  builder->stamp++;
  for (const Pending *item = items; item; item = item->next) {
    if (item->mini_bucket != mini_bucket) continue;
    ++*(item->is_message ? &head.child_count : &head.factor_count);
    for (int32_t at = 0; at < item->length; at++) {
      int32_t v = item->scope[at];
      if (v == variable || builder->shape->counts[v] == 1 || builder->member_of[v] == builder->stamp) continue;
      builder->member_of[v] = builder->stamp;
      head.size *= builder->shape->counts[v];
      int64_t place = head.width++;
      for (; place && builder->rank[separator[place - 1]] > builder->rank[v]; place--)
        separator[place] = separator[place - 1];
      separator[place] = v;
    }
  }
  int64_t start = builder->word_count;
  builder->word_count += BUCKET_WORDS + head.width + head.factor_count + head.child_count;
  RESERVE(builder->arena, &builder->starts, int64_t, builder->bucket_count + 1)[builder->bucket_count] = start;
  int64_t *words = RESERVE(builder->arena, &builder->words, int64_t, builder->word_count) + start;
  words = (int64_t *)memcpy(words, &head, sizeof head) + BUCKET_WORDS;
  for (int64_t at = 0; at < head.width; at++) *words++ = separator[at];
  for (int is_message = 0; is_message < 2; is_message++)
    for (const Pending *item = items; item; item = item->next)
      if (item->mini_bucket == mini_bucket && item->is_message == is_message) *words++ = item->number;
  builder->entries += head.size;
  Pending *message = arena_alloc(builder->arena, sizeof(Pending) + head.width * sizeof *separator);
  *message = (Pending){NULL, memcpy(message + 1, separator, head.width * sizeof *separator), head.width, 1,
                       builder->bucket_count++, 0};
  if (variable >= 0) enqueue(builder, message);
}

/* The plan for an order of the `free_count` variables that have more than one value. The caller frees it. */
static Plan *build_plan(Arena *arena, const Shape *shape, const int32_t *order, int64_t free_count, double cap,
                        int64_t *word_count) {
  int64_t n = shape->variables;
  Builder builder = {.arena = arena, shape, ALLOC(arena, int32_t, n), free_count,
                     ALLOC(arena, Pending *, free_count + 1), ALLOC(arena, int64_t, n)};
  RESERVE(arena, &builder.separator, int32_t, n);
  for (int64_t v = 0; v < n; v++) builder.rank[v] = free_count;
  for (int64_t at = 0; at < free_count; at++) builder.rank[order[at]] = at;
  Pending *factors = ALLOC(arena, Pending, shape->factors);
  const int32_t *scope = shape->scopes;
  for (int32_t f = 0; f < shape->factors; scope += shape->arities[f++]) {
    factors[f] = (Pending){NULL, scope, shape->arities[f], 0, f, 0};
    enqueue(&builder, factors + f);
  }
  for (int64_t at = 0; at <= free_count; at++) {
    int32_t mini_buckets = cap < INFINITY ? split_into_mini_buckets(&builder, builder.pending[at], cap) : 1;
    for (int32_t mini_bucket = 0; mini_bucket < mini_buckets; mini_bucket++)
      add_bucket(&builder, at < free_count ? order[at] : -1, builder.pending[at], mini_bucket, mini_buckets);
  }
  int64_t header = 2 + builder.bucket_count;
  Plan *plan = malloc((*word_count = header + builder.word_count) * sizeof(int64_t));
  if (!plan) longjmp(arena->failure, 1);
  *plan = (Plan){builder.bucket_count, builder.entries};
  for (int64_t b = 0; b < builder.bucket_count; b++) plan->starts[b] = header + ((int64_t *)builder.starts.memory)[b];
  memcpy((int64_t *)plan + header, builder.words.memory, builder.word_count * sizeof(int64_t));
  return plan;
}

#define FRESH_COST 4    /* fresh memory for a message costs about as much as making it this many times */
#define BUCKET_COST 256 /* and so many entries cost as much as opening a bucket */

/* The plan in the same order with some variables clamped, which `held` marks. It takes the variable that the most
 * entries span, again and again, for as long as all the slices together get cheaper and one has over `small` entries.
 * The caller frees it. */
static Plan *sliced_plan(Arena *arena, const Shape *shape, const Plan *plan, double small, int8_t *held,
                         int64_t *word_count) {
  const int64_t n = shape->variables;
  int32_t *counts = memcpy(ALLOC(arena, int32_t, n), shape->counts, n * sizeof *counts);
  int32_t *order = ALLOC(arena, int32_t, n);
  double *spanning = ALLOC(arena, double, n), entries = plan->entries, slices = 1;
  while (entries > small) {
    memset(spanning, 0, n * sizeof *spanning);
    for (int64_t b = 0; b < plan->bucket_count; b++) {
      const Bucket *bucket = bucket_of(plan, b);
      double size = 1;
      for (int64_t axis = 0; axis < bucket->width; axis++) size *= counts[bucket->lists[axis]];
      for (int64_t axis = 0; axis < bucket->width; axis++) spanning[bucket->lists[axis]] += size;
    }
    int64_t v = -1;
    for (int64_t other = 0; other < n; other++)
      if (counts[other] > 1 && (v < 0 || spanning[other] > spanning[v])) v = other;
    if (v < 0) break;
    double fewer = entries - spanning[v] * (1 - 1.0 / counts[v]), rest = BUCKET_COST * plan->bucket_count;
    if ((fewer + rest) * (slices * counts[v] + FRESH_COST) >= (entries + rest) * (slices + FRESH_COST)) break;
    entries = fewer, slices *= counts[v], counts[v] = 1, held[v] = 1;
  }
  int64_t free_count = 0;
  for (int64_t b = 0; b < plan->bucket_count - 1; b++)
    if (!held[bucket_of(plan, b)->variable]) order[free_count++] = bucket_of(plan, b)->variable;
  Shape slice = *shape;
  slice.counts = counts;
  return build_plan(arena, &slice, order, free_count, INFINITY, word_count);
}

#endif
