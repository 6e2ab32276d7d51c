/* From an order of elimination to a plan: a junction tree with a bucket for each variable.
 * A plan is one run of 64-bit words: a `Plan`, and then each `Bucket`, children first. */
#ifndef EBM_BUCKETS_H
#define EBM_BUCKETS_H

#include "order.h"

typedef struct {
  int64_t variable; /* -1 at the root */
  int64_t pieces;   /* the buckets that this variable is split into; 1 in an exact plan */
  int64_t message_at, size, width, factor_count, child_count;
  int64_t lists[]; /* the separator, the factors, the children */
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
typedef struct Waiting {
  struct Waiting *next;
  const int32_t *scope;
  int32_t length, is_message, number, piece;
} Waiting;

typedef struct {
  Arena *arena;
  const Shape *shape;
  int32_t *rank; /* in the order; past its end for a fixed variable */
  int64_t free_count;
  Waiting **waiting; /* by rank, and last those for the root */
  int64_t *member_of, stamp;
  Buffer words, starts, separator;
  int64_t word_count, bucket_count, entries;
} Builder;

static void queue_up(Builder *builder, Waiting *item) {
  int64_t first = builder->free_count;
  for (int32_t at = 0; at < item->length; at++)
    if (builder->rank[item->scope[at]] < first) first = builder->rank[item->scope[at]];
  item->next = builder->waiting[first];
  builder->waiting[first] = item;
}

/* Gives each item a piece, such that no piece spans more than `cap` entries unless one item does. */
static int32_t split_into_pieces(Builder *builder, Waiting *items, double cap) {
  int32_t pieces = 0;
  for (int is_left = 1; is_left; pieces++) {
    double size = 1;
    is_left = 0;
    builder->stamp++;
    for (Waiting *item = items; item; item = item->next) {
      if (item->piece < pieces) continue;
      double grown = size;
      for (int32_t at = 0; at < item->length; at++)
        if (builder->member_of[item->scope[at]] != builder->stamp) grown *= builder->shape->counts[item->scope[at]];
      if (grown > cap && grown > size && size > 1) {
        item->piece++, is_left = 1;
        continue;
      }
      size = grown;
      for (int32_t at = 0; at < item->length; at++) builder->member_of[item->scope[at]] = builder->stamp;
    }
  }
  return pieces;
}

/* The separator is in the order of elimination, so a message's first axis is the next to go. */
static void add_bucket(Builder *builder, int32_t variable, const Waiting *items, int32_t piece, int32_t pieces) {
  Bucket head = {variable, pieces, builder->entries, 1, 0, 0, 0};
  int32_t *separator = builder->separator.memory;
  builder->stamp++;
  for (const Waiting *item = items; item; item = item->next) {
    if (item->piece != piece) continue;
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
  AT_LEAST(builder->arena, &builder->starts, int64_t, builder->bucket_count + 1)[builder->bucket_count] = start;
  int64_t *words = AT_LEAST(builder->arena, &builder->words, int64_t, builder->word_count) + start;
  words = (int64_t *)memcpy(words, &head, sizeof head) + BUCKET_WORDS;
  for (int64_t at = 0; at < head.width; at++) *words++ = separator[at];
  for (int is_message = 0; is_message < 2; is_message++)
    for (const Waiting *item = items; item; item = item->next)
      if (item->piece == piece && item->is_message == is_message) *words++ = item->number;
  builder->entries += head.size;
  Waiting *message = take_bytes(builder->arena, sizeof(Waiting) + head.width * sizeof *separator);
  *message = (Waiting){NULL, memcpy(message + 1, separator, head.width * sizeof *separator), head.width, 1,
                       builder->bucket_count++, 0};
  if (variable >= 0) queue_up(builder, message);
}

/* The caller frees the plan. */
static Plan *build_plan(Arena *arena, const Shape *shape, const int32_t *order, int64_t free_count, double cap,
                        int64_t *word_count) {
  int64_t n = shape->variables;
  Builder builder = {.arena = arena, shape, TAKE(arena, int32_t, n), free_count,
                     TAKE(arena, Waiting *, free_count + 1), TAKE(arena, int64_t, n)};
  AT_LEAST(arena, &builder.separator, int32_t, n);
  for (int64_t v = 0; v < n; v++) builder.rank[v] = free_count;
  for (int64_t at = 0; at < free_count; at++) builder.rank[order[at]] = at;
  Waiting *factors = TAKE(arena, Waiting, shape->factors);
  const int32_t *scope = shape->scopes;
  for (int32_t f = 0; f < shape->factors; scope += shape->arities[f++]) {
    factors[f] = (Waiting){NULL, scope, shape->arities[f], 0, f, 0};
    queue_up(&builder, factors + f);
  }
  for (int64_t at = 0; at <= free_count; at++) {
    int32_t pieces = cap < INFINITY ? split_into_pieces(&builder, builder.waiting[at], cap) : 1;
    for (int32_t piece = 0; piece < pieces; piece++)
      add_bucket(&builder, at < free_count ? order[at] : -1, builder.waiting[at], piece, pieces);
  }
  int64_t header = 2 + builder.bucket_count;
  Plan *plan = malloc((*word_count = header + builder.word_count) * sizeof(int64_t));
  if (!plan) longjmp(arena->failure, 1);
  *plan = (Plan){builder.bucket_count, builder.entries};
  for (int64_t b = 0; b < builder.bucket_count; b++) plan->starts[b] = header + ((int64_t *)builder.starts.memory)[b];
  memcpy((int64_t *)plan + header, builder.words.memory, builder.word_count * sizeof(int64_t));
  return plan;
}

#endif
