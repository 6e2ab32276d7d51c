/* The discrete variables of some samples in one row, as `Layout` in layout.py has them, for code that stays in C.
 *
 * An element is one entry of a variable's array, and its position is its index in the row. A size is a length that
 * differs by sample. An extent is a length: a number, or ~n for the size with the number n. */
#ifndef EBM_LAYOUT_H
#define EBM_LAYOUT_H

#include "../backends/scratch.h"

/* Samples that are solved together. Each array holds only these, end to end. */
typedef struct {
  int64_t count;
  const int64_t **sizes; /* by size, [count] */
  const void **columns;  /* by field; NULL for a latent, and for a field that nothing reads as an array */
} Group;

typedef struct {
  int64_t field, width;       /* `width` is its number of values: an extent, but in a layout the most */
  int64_t first_extent, rank; /* its shape, in the model's list of extents */
  int64_t axis;               /* whose elements are consecutive in the row */
} Variable;

typedef struct {
  int64_t samples, size, variable_count;
  int64_t widest; /* the length of a row of marginals, which the driver sets */
  const Variable *variables;
  int64_t *starts; /* [samples + 1]: each sample's first position */
  int32_t *given;  /* [size]: the label, or a negative number for none */
  /* By variable: each sample's first element, and each element's position. NULL where there is a single variable in
   * row-major order, so that each element's position is its own index. */
  int64_t **first_elements, **positions;
} Layout;

/* The number of elements that an array with these extents has in one sample. */
INLINE int64_t element_count(const int64_t *extents, int64_t rank, const int64_t *const *sizes, int64_t sample) {
  int64_t count = 1;
  for (int64_t axis = 0; axis < rank; axis++)
    count *= extents[axis] >= 0 ? extents[axis] : sizes[~extents[axis]][sample];
  return count;
}

/* Places one variable. `next` has the first free position of each sample, and is moved on. */
static void place_variable(Scratch *scratch, Layout *layout, const Group *group, int64_t number, const int64_t *extents,
                           int64_t *next) {
  const Variable variable = layout->variables[number];
  const int64_t *shape = extents + variable.first_extent, *labels = group->columns[variable.field];
  int64_t *firsts = layout->first_elements[number] = TAKE(scratch, int64_t, group->count + 1);
  firsts[0] = 0;
  for (int64_t sample = 0; sample < group->count; sample++)
    firsts[sample + 1] = firsts[sample] + element_count(shape, variable.rank, group->sizes, sample);
  int64_t *positions = layout->positions[number] = TAKE(scratch, int64_t, firsts[group->count]);
  for (int64_t sample = 0; sample < group->count; sample++) {
    const int64_t length = element_count(shape + variable.axis, variable.rank > 0, group->sizes, sample);
    const int64_t inner =
        element_count(shape + variable.axis + 1, variable.rank - variable.axis - 1, group->sizes, sample);
    for (int64_t element = firsts[sample]; element < firsts[sample + 1]; next[sample] += length * inner)
      for (int64_t step = 0; step < length; step++)
        for (int64_t last = 0; last < inner; last++, element++) {
          positions[element] = next[sample] + last * length + step;
          layout->given[positions[element]] = labels ? (int32_t)labels[element] : -1;
        }
  }
}

static Layout lay_out(Scratch *scratch, const Group *group, const Variable *variables, int64_t variable_count,
                      const int64_t *extents) {
  Layout layout = {.samples = group->count, .variable_count = variable_count, .variables = variables};
  layout.starts = TAKE(scratch, int64_t, group->count + 1);
  layout.starts[0] = 0;
  for (int64_t sample = 0; sample < group->count; sample++) {
    for (const Variable *each = variables; each < variables + variable_count; each++)
      layout.size += element_count(extents + each->first_extent, each->rank, group->sizes, sample);
    layout.starts[sample + 1] = layout.size;
  }
  int32_t *given = layout.given = TAKE(scratch, int32_t, layout.size);
  if (variable_count == 1 && variables->axis >= variables->rank - 1) {
    const int64_t *labels = group->columns[variables->field], size = layout.size;
    if (labels) UNROLL for (int64_t at = 0; at < size; at++) given[at] = (int32_t)labels[at];
    else memset(given, -1, size * sizeof *given);
    return layout;
  }
  layout.first_elements = TAKE(scratch, int64_t *, variable_count);
  layout.positions = TAKE(scratch, int64_t *, variable_count);
  int64_t *next = memcpy(TAKE(scratch, int64_t, group->count), layout.starts, group->count * sizeof *next);
  for (int64_t number = 0; number < variable_count; number++)
    place_variable(scratch, &layout, group, number, extents, next);
  return layout;
}

/* The positions of some elements of a variable, each counted row-major within its sample. */
static int64_t *locate(Scratch *scratch, const Layout *layout, int64_t variable, const int64_t *samples,
                       const int64_t *elements, int64_t count) {
  const int64_t *firsts = layout->positions ? layout->first_elements[variable] : layout->starts;
  int64_t *restrict places = TAKE(scratch, int64_t, count);
  UNROLL for (int64_t n = 0; n < count; n++) places[n] = firsts[samples[n]] + elements[n];
  for (int64_t n = 0; layout->positions && n < count; n++) places[n] = layout->positions[variable][places[n]];
  return places;
}

#endif
