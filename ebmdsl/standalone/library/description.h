/* The records in which generated text describes a model. An offset is that of a member in a struct of the header. */
#ifndef EBM_STANDALONE_DESCRIPTION_H
#define EBM_STANDALONE_DESCRIPTION_H

#include "call.h"

typedef struct {
  const char *name;
  size_t offset;
} Size;

enum { HOLDS_REALS, HOLDS_INTEGERS, HOLDS_INDICES, HOLDS_TEXT, HOLDS_LABELS, HOLDS_FEATURES };

/* An input. With no axes, its member is the value itself and not a pointer. */
typedef struct {
  const char *name;
  int field, holds;
  size_t offset;
  Shape shape;
  Extent bound; /* of indices */
  Keys keys;    /* of labels or features */
  i64 unseen;   /* the place of any other label; -1 if that is an error */
} Source;

enum { IS_ARRAY, IS_SEQUENCE, IS_SPANS };

/* An output or a latent. A sequence has a member for its length, and no marginals. */
typedef struct {
  const char *name;
  int form, is_output;
  size_t offset, length_offset, marginals_offset;
  Shape shape;
  Extent width;
} Unknown;

/* A part of the energy, with a table over its variables' values for each *instance*, or one that all share. */
typedef struct {
  const char *name;
  int arity, is_shared, variables[MOST_ARITY];
} Term;

/* A term in one sample. An instance has `entries` in the table, and the next one's are `step` further on. */
typedef struct {
  i64 instances, entries, step;
  const i64 *elements[MOST_ARITY];
  const real *table;
} Instances;

/* A machine that a lattice is composed with; see machines.h. */
typedef struct {
  int first_section;
  int32_t states, top_level;
} Machine;

/* What an output's label says about spans: its kind or -1, whether a span may go on after it, and whether it may go on
 * with one. */
typedef struct {
  int32_t kind, is_open, is_inner;
} Tag;

#endif
