/* The terms' tables as factor graphs, within a native call, and the way back for their gradient. It does what
 * solver.py and wiring.py do; native_solver.h has the terms, and tables.h the graphs.
 *
 * A graph's variables are the layout's positions. Terms that read the very same variables are added up, and make one
 * joint. Each sample has the factors of each joint in turn. If all joints are stencils of pairs, as on a grid, the
 * factors are listed only for a kernel that needs that. */
#ifndef EBM_GRAPH_ASSEMBLY_WIRING_H
#define EBM_GRAPH_ASSEMBLY_WIRING_H

#include "../../native_solver.h"
#include "tables.h"

#define MOST_GRAPH_ENTRIES (1 << 26) /* more are left to Python, which knows the limits of the machine */

/* Where one summand's instances lie. The first summand of a joint also describes that joint. */
typedef struct Placed {
  const Table *table;
  const int64_t *firsts; /* [samples + 1]: each sample's instances */
  int64_t size;          /* the entries of one instance's table */
  int64_t *slots;        /* the table's slot for each axis of the joint's */
  int64_t *positions;    /* [axes, instances]; NULL if it has stencils */
  Stencil *stencils; /* [samples] */
  RowLoop *row_loops;    /* [samples, the graphs' `row_loop_count`] */
  struct Placed *joint;  /* NULL if it reads fewer than two variables, or has no instance */
  int64_t members, is_shared, start; /* of a joint: its summands; whether one table serves all; that table's place */
  int64_t *first_factors;            /* of a joint: [samples] */
} Placed;

typedef struct {
  Scratch *scratch;
  const Layout *layout;
  const Summand *summands;
  Placed *placed, **joints;
  int64_t count, joint_count, entries; /* of the summands, the joints, and the graphs' energies */
  Graphs graphs, listed;               /* the second's `scopes` are NULL until `listed_graphs` has run */
  int32_t *arities;                    /* by factor, once they are listed */
  double *offsets, *offset_gradients;  /* [samples]: from the terms that read no variable */
  Gradient gradient;                   /* its arrays, and `offset_gradients`, are NULL until a query adds to them */
} Wiring;

#define EACH_JOINT(joint) \
  for (Placed **each_ = w->joints, *joint; each_ < w->joints + w->joint_count && (joint = *each_, 1); each_++)
#define EACH_SAMPLE for (int64_t sample = 0; sample < w->layout->samples; sample++)

INLINE int64_t position_of(const Layout *layout, int64_t variable, int64_t sample, int64_t element) {
  if (!layout->positions) return layout->starts[sample] + element;
  return layout->positions[variable][layout->first_elements[variable][sample] + element];
}

/* A stencil's first element in a slot, and then its step in each loop; each for all samples. */
INLINE const int64_t *const *reads_of(const Table *table, int64_t slot) {
  return table->stencil + table->loops + slot * (1 + table->loops);
}

/* The position that the first instance of all reads in a slot. */
static int64_t first_position(const Wiring *w, const Placed *own, int64_t slot) {
  int64_t sample = 0;
  while (!own->firsts[sample + 1]) sample++;
  const int64_t element = own->table->stencil ? reads_of(own->table, slot)[0][sample] : own->table->elements[slot][0];
  return position_of(w->layout, own->table->variables[slot], sample, element);
}

/* Sets `firsts`, `size` and `slots`. The order of a larger factor's axes steers the sweeps, so there they are sorted as
 * in Python. A pair's follow those of `like`, the first pair of all, which spares most tables a transposition. */
static void describe_summand(const Wiring *w, Placed *own, const Placed *like) {
  const Table *table = own->table;
  int64_t *firsts = table->stencil ? NULL : TAKE_ZEROS(w->scratch, int64_t, w->layout->samples + 1);
  for (int64_t at = 0; firsts && at < table->instances; at++) firsts[table->samples[at] + 1]++;
  EACH_SAMPLE if (firsts) firsts[sample + 1] += firsts[sample];
  own->firsts = firsts ? firsts : table->firsts, own->size = 1, own->slots = TAKE(w->scratch, int64_t, table->arity);
  for (int64_t slot = 0; slot < table->arity; slot++) {
    int64_t axis = slot;
    for (; axis && first_position(w, own, own->slots[axis - 1]) > first_position(w, own, slot); axis--)
      own->slots[axis] = own->slots[axis - 1];
    own->slots[axis] = slot, own->size *= w->layout->variables[table->variables[slot]].width;
  }
  if (table->arity == 2 && first_position(w, like, 0) > first_position(w, like, 1))
    own->slots[0] ^= 1, own->slots[1] ^= 1;
}

/* Lists what each instance reads. Returns 0 if one reads a variable twice. */
static int list_positions(const Wiring *w, Placed *own) {
  const Table *table = own->table;
  int64_t *positions = own->positions = TAKE(w->scratch, int64_t, table->arity * table->instances);
  for (int64_t axis = 0; axis < table->arity; axis++, positions += table->instances) {
    const int64_t slot = own->slots[axis], *elements = table->stencil ? positions : table->elements[slot];
    EACH_SAMPLE {
      if (table->stencil) list_stencil_slot(table, sample, slot, positions);
      const int64_t end = own->firsts[sample + 1], variable = table->variables[slot];
      const Layout layout = *w->layout; /* a copy, which the stores cannot change */
      for (int64_t at = own->firsts[sample]; at < end; at++)
        positions[at] = position_of(&layout, variable, sample, elements[at]);
    }
    for (const int64_t *before = own->positions; before < positions; before += table->instances)
      for (int64_t at = 0; at < table->instances; at++)
        if (before[at] == positions[at]) return 0;
  }
  return 1;
}

/* Sets `stencils` and `row_loops`. Returns 0 unless the instances are one pair, moved to distinct places. */
static int find_stencils(const Wiring *w, Placed *own) {
  const Table *table = own->table;
  const int64_t depth = w->graphs.row_loop_count;
  if (!table->stencil || table->arity != 2) return 0;
  for (int slot = 0; slot < 2; slot++) {
    const Variable *variable = w->layout->variables + table->variables[slot];
    if (variable->axis < variable->rank - 1) return 0; /* its positions are not row-major */
  }
  const int64_t *const *a = reads_of(table, own->slots[0]), *const *b = reads_of(table, own->slots[1]);
  own->stencils = TAKE_ZEROS(w->scratch, Stencil, w->layout->samples);
  own->row_loops = TAKE(w->scratch, RowLoop, w->layout->samples * depth);
  EACH_SAMPLE {
    Stencil *stencil = own->stencils + sample;
    RowLoop *outer = own->row_loops + sample * depth;
    for (int64_t n = 0; n < depth; n++) outer[n] = (RowLoop){1, 0};
    if (own->firsts[sample] == own->firsts[sample + 1]) continue;
    stencil->first = position_of(w->layout, table->variables[own->slots[0]], sample, a[0][sample]);
    stencil->offset = position_of(w->layout, table->variables[own->slots[1]], sample, b[0][sample]) - stencil->first;
    if (!stencil->offset) return 0;
    stencil->rows = 1;
    for (int64_t loop = 0; loop < table->loops; loop++) {
      const int64_t extent = table->stencil[loop][sample], step = extent > 1 ? a[1 + loop][sample] : 0;
      int64_t reach = 0; /* no place occurs twice if each loop steps further than all with shorter steps reach */
      for (int64_t other = 0; other < table->loops; other++)
        if (other != loop && a[1 + other][sample] <= step)
          reach += a[1 + other][sample] * (table->stencil[other][sample] - 1);
      if (extent > 1 && (step != b[1 + loop][sample] || step <= reach || step <= 0)) return 0;
      if (loop == table->loops - 1) stencil->length = extent, stencil->step = step;
      else outer[table->loops - 2 - loop] = (RowLoop){extent, step}, stencil->rows *= extent;
    }
  }
  return 1;
}

static int have_same_scopes(const Wiring *w, const Placed *a, const Placed *b) {
  const int64_t samples = w->layout->samples, instances = a->table->instances;
  if (a->table->arity != b->table->arity || instances != b->table->instances) return 0;
  if (a->positions) return !memcmp(a->positions, b->positions, a->table->arity * instances * sizeof *a->positions);
  return !memcmp(a->stencils, b->stencils, samples * sizeof *a->stencils) &&
         !memcmp(a->row_loops, b->row_loops, samples * w->graphs.row_loop_count * sizeof *a->row_loops);
}

/* The lowest variable of the first pair of a sample's stencil, or of the last. */
static int64_t end_of_stencil(const Wiring *w, const Placed *own, int64_t sample, int is_last) {
  const Stencil *stencil = own->stencils + sample;
  const RowLoop *outer = own->row_loops + sample * w->graphs.row_loop_count;
  int64_t reach = stencil->step * (stencil->length - 1);
  for (int64_t n = 0; n < w->graphs.row_loop_count; n++) reach += outer[n].step * (outer[n].extent - 1);
  return stencil->first + (stencil->offset < 0 ? stencil->offset : 0) + is_last * reach;
}

static int may_share_a_scope(const Wiring *w, const Placed *a, const Placed *b) {
  EACH_SAMPLE
    if (a->stencils[sample].offset && llabs(a->stencils[sample].offset) == llabs(b->stencils[sample].offset) &&
        end_of_stencil(w, a, sample, 0) <= end_of_stencil(w, b, sample, 1) &&
        end_of_stencil(w, b, sample, 0) <= end_of_stencil(w, a, sample, 1))
      return 1;
  return 0;
}

/* Sorts the summands of several variables into joints, as stencils or as lists. Returns 0 if they cannot be that. */
static int find_joints(Wiring *w, int as_stencils) {
  w->joint_count = 0;
  for (Placed *own = w->placed; own < w->placed + w->count; own++) {
    if (own->table->arity < 2 || !own->table->instances) continue;
    if (!(as_stencils ? find_stencils(w, own) : list_positions(w, own))) return 0;
    own->joint = own, own->members = 0, own->is_shared = own->table->is_shared;
    EACH_JOINT(joint) {
      if (have_same_scopes(w, own, joint)) own->joint = joint;
      else if (as_stencils && may_share_a_scope(w, own, joint)) return 0;
    }
    Placed *joint = own->joint;
    if (joint->members++) joint->is_shared &= own->is_shared && !own->table->weights && !joint->table->weights;
    else w->joints[w->joint_count++] = own;
  }
  return 1;
}

/* Whether the factors of this summand take its weights, and its table as it is. */
INLINE int keeps_weights(const Placed *own) { return own->table->weights && own->joint && own->joint->members == 1; }

INLINE int64_t table_of(const Placed *joint, int64_t instance) {
  return joint->start + (joint->is_shared ? 0 : instance * joint->size);
}

/* Places the joints' tables, numbers their factors, and gives the graphs their weights and stencils. */
static void number_factors(Wiring *w, int as_stencils) {
  Graphs *graphs = &w->graphs;
  const int64_t samples = graphs->samples, depth = graphs->row_loop_count;
  int64_t *starts = TAKE_ZEROS(w->scratch, int64_t, samples + 1), has_weights = 0;
  EACH_JOINT(joint) {
    joint->start = w->entries, joint->first_factors = TAKE(w->scratch, int64_t, samples);
    w->entries += joint->size * (joint->is_shared ? 1 : joint->table->instances), has_weights |= keeps_weights(joint);
  }
  EACH_SAMPLE {
    starts[sample + 1] = starts[sample];
    EACH_JOINT(joint)
      joint->first_factors[sample] = starts[sample + 1],
      starts[sample + 1] += joint->firsts[sample + 1] - joint->firsts[sample];
  }
  real *weights = has_weights ? TAKE(w->scratch, real, starts[samples]) : NULL;
  graphs->factor_starts = starts, graphs->weights = weights;
  if (weights) EACH_SAMPLE EACH_JOINT(joint) {
    const int64_t count = joint->firsts[sample + 1] - joint->firsts[sample];
    if (keeps_weights(joint)) memcpy(weights, joint->table->weights + joint->firsts[sample], count * sizeof *weights);
    else for (int64_t n = 0; n < count; n++) weights[n] = 1;
    weights += count;
  }
  if (!as_stencils || !w->joint_count) return;
  Stencil *stencil = TAKE(w->scratch, Stencil, samples * w->joint_count);
  RowLoop *loops = TAKE(w->scratch, RowLoop, samples * w->joint_count * depth);
  graphs->stencil_count = w->joint_count, graphs->stencils = stencil, graphs->row_loops = loops;
  EACH_SAMPLE EACH_JOINT(joint) {
    *stencil = joint->stencils[sample];
    stencil->factor = joint->first_factors[sample], stencil->table_at = table_of(joint, joint->firsts[sample]);
    stencil->arity = 2, stencil->slot = 2 * stencil->factor;
    stencil++->table_step = joint->is_shared ? 0 : joint->size;
    memcpy(loops, joint->row_loops + sample * depth, depth * sizeof *loops), loops += depth;
  }
}

/* The same graphs, with their factors listed. */
static const Graphs *listed_graphs(Wiring *w) {
  if (w->listed.scopes) return &w->listed;
  int64_t factors = w->graphs.factor_starts[w->graphs.samples], slots = 0, factor = 0, slot = 0;
  EACH_JOINT(joint) {
    if (!joint->positions) list_positions(w, joint);
    slots += joint->table->arity * joint->table->instances;
  }
  int64_t *slot_starts = TAKE(w->scratch, int64_t, factors + 1), *table_at = TAKE(w->scratch, int64_t, factors);
  int32_t *scopes = TAKE(w->scratch, int32_t, slot_starts[factors] = slots);
  w->arities = TAKE(w->scratch, int32_t, factors);
  EACH_SAMPLE EACH_JOINT(joint) {
    const int64_t arity = joint->table->arity, instances = joint->table->instances;
    for (int64_t at = joint->firsts[sample]; at < joint->firsts[sample + 1]; at++, factor++) {
      slot_starts[factor] = slot, table_at[factor] = table_of(joint, at), w->arities[factor] = (int32_t)arity;
      for (int64_t axis = 0; axis < arity; axis++) scopes[slot++] = (int32_t)joint->positions[axis * instances + at];
    }
  }
  w->listed = w->graphs;
  w->listed.slot_starts = slot_starts, w->listed.scopes = scopes, w->listed.table_at = table_at;
  w->listed.stencil_count = 0, w->listed.stencils = NULL;
  return &w->listed;
}

/* For each entry of a summand's table, its index in the joint's; NULL if that is the same. */
static const int64_t *transposition(const Wiring *w, const Placed *own) {
  const Table *table = own->table;
  int is_sorted = 1;
  for (int64_t axis = 0; axis < table->arity; axis++) is_sorted &= own->slots[axis] == axis;
  if (is_sorted) return NULL;
  int64_t *places = TAKE_ZEROS(w->scratch, int64_t, own->size), *strides = TAKE(w->scratch, int64_t, table->arity);
#define WIDTH_OF(slot) w->layout->variables[table->variables[slot]].width
  for (int64_t axis = table->arity, stride = 1; axis--; stride *= WIDTH_OF(own->slots[axis]))
    strides[own->slots[axis]] = stride;
  for (int64_t slot = table->arity, length = 1; slot--; length *= WIDTH_OF(slot))
    for (int64_t at = length; at < length * WIDTH_OF(slot); at++) places[at] = places[at - length] + strides[slot];
#undef WIDTH_OF
  return places;
}

/* The rows of a summand's table, as it is added to the graphs' energies. */
typedef struct {
  int64_t count, size, step; /* the rows; the entries of each; and how far apart they lie in the table */
  const int64_t *places;     /* see `transposition` */
  const real *weights;       /* NULL, or a multiple for each row */
} Rows;

/* Many rows count as one where they lie end to end on both sides. */
static Rows rows_of(const Wiring *w, const Placed *own) {
  const Table *table = own->table;
  Rows rows = {own->joint && own->joint->is_shared ? 1 : table->instances, own->size, table->is_shared ? 0 : own->size,
               transposition(w, own), keeps_weights(own) ? NULL : table->weights};
  int is_one_run = table->arity && rows.step && !rows.places;
  for (int64_t at = 1; at < rows.count && is_one_run && table->arity == 1; at++)
    is_one_run = own->positions[at] == own->positions[at - 1] + 1;
  return is_one_run ? (Rows){1, rows.count * rows.size, 0, NULL, NULL} : rows;
}

INLINE int64_t start_of_row(const Wiring *w, const Placed *own, int64_t row) {
  return own->joint ? table_of(own->joint, row) : w->graphs.value_starts[own->positions[row]];
}

static void add_summand(Wiring *w, const Placed *own, real scale) {
  const Table *table = own->table;
  const Rows rows = rows_of(w, own);
  if (!table->arity) {
    EACH_SAMPLE for (int64_t row = own->firsts[sample]; row < own->firsts[sample + 1]; row++)
      w->offsets[sample] += scale * table->values[row * rows.step] * (rows.weights ? rows.weights[row] : 1);
    return;
  }
  for (int64_t row = 0; row < rows.count; row++) {
    real *restrict to = (real *)w->graphs.energies + start_of_row(w, own, row);
    const real *restrict from = table->values + row * rows.step;
    const real multiple = scale * (rows.weights ? rows.weights[row] : 1);
    int64_t at = 0;
    for (; !rows.places && at + LANES <= rows.size; at += LANES)
      store_first(to + at, load_unaligned(to + at) + multiple * load_unaligned(from + at), LANES);
    for (; at < rows.size; at++) to[rows.places ? rows.places[at] : at] += multiple * from[at];
  }
}

/* The reverse of `add_summand`: adds to the table's cotangents. */
static void add_summand_backward(Wiring *w, const Placed *own, Table *table, real scale) {
  const Rows rows = rows_of(w, own);
  if (!table->cotangent) table->cotangent = TAKE_ZEROS(w->scratch, real, table->entries);
  if (table->weights && !table->weight_cotangent)
    table->weight_cotangent = TAKE_ZEROS(w->scratch, real, table->instances);
  if (keeps_weights(own)) EACH_SAMPLE {
    const double *from = w->gradient.weights + own->first_factors[sample];
    for (int64_t at = own->firsts[sample]; at < own->firsts[sample + 1]; at++)
      table->weight_cotangent[at] += (real)*from++;
  }
  /* A table that many rows share is summed in double. */
  const int is_summed = !rows.step && (rows.count > 1 || rows.weights);
  double *restrict sums = is_summed ? TAKE_ZEROS(w->scratch, double, rows.size) : NULL;
  for (int64_t row = 0, sample = 0; row < rows.count; row++) {
    while (!table->arity && row >= own->firsts[sample + 1]) sample++;
    const double *restrict from =
        table->arity ? w->gradient.energies + start_of_row(w, own, row) : w->offset_gradients + sample;
    if (sums) {
      double by_weight = 0;
      const double weight = rows.weights ? rows.weights[row] : 1;
      for (int64_t at = 0; at < rows.size; at++) {
        const double mass = from[rows.places ? rows.places[at] : at];
        sums[at] += weight * mass, by_weight += mass * table->values[at];
      }
      if (rows.weights) table->weight_cotangent[row] += (real)(scale * by_weight);
      continue;
    }
    real *restrict to = table->cotangent + row * rows.step;
    int64_t at = 0;
    for (; !rows.places && at + 8 <= rows.size; at += 8)
      for (int n = 0; n < 8; n++) to[at + n] += scale * (real)from[at + n];
    for (; at < rows.size; at++) to[at] += scale * (real)from[rows.places ? rows.places[at] : at];
  }
  for (int64_t at = 0; sums && at < rows.size; at++) table->cotangent[at] += (real)(scale * sums[at]);
}

/* Builds the graphs. Returns 0 if a factor reads a variable twice, or they would be too large. */
static int wire(Wiring *w, Scratch *scratch, const Layout *layout, const Summand *summands, int64_t count) {
  int32_t *counts = TAKE(scratch, int32_t, layout->size);
  int64_t *value_starts = TAKE(scratch, int64_t, layout->size + 1), entries = 0;
  for (int64_t n = 0; n < layout->variable_count; n++) {
    const int64_t elements = layout->positions ? layout->first_elements[n][layout->samples] : layout->size;
    for (int64_t at = 0; at < elements; at++)
      counts[layout->positions ? layout->positions[n][at] : at] = (int32_t)layout->variables[n].width;
  }
  for (int64_t at = 0; at < layout->size; at++) value_starts[at] = entries, entries += counts[at];
  value_starts[layout->size] = entries;
  *w = (Wiring){.scratch = scratch, layout, summands, TAKE_ZEROS(scratch, Placed, count),
                TAKE(scratch, Placed *, count), .count = count, .entries = entries,
                .graphs = {layout->samples, layout->starts, counts, .value_starts = value_starts}};
  for (Placed *own = w->placed, *first_pair = NULL; own < w->placed + count; own++) {
    const Table *table = own->table = summands[own - w->placed].table;
    if (!table->instances) continue;
    if (table->arity == 2 && !first_pair) first_pair = own;
    describe_summand(w, own, first_pair);
    if (table->arity == 1) list_positions(w, own);
    if (table->loops - 1 > w->graphs.row_loop_count) w->graphs.row_loop_count = table->loops - 1;
  }
  const int as_stencils = find_joints(w, 1);
  if (!as_stencils && !find_joints(w, 0)) return 0;
  number_factors(w, as_stencils);
  if (w->entries > MOST_GRAPH_ENTRIES) return 0;
  w->graphs.energies = TAKE_ZEROS(scratch, real, w->entries), w->offsets = TAKE_ZEROS(scratch, double, layout->samples);
  for (int64_t n = 0; n < count; n++)
    if (summands[n].table->instances) add_summand(w, w->placed + n, summands[n].scale);
  if (!w->graphs.stencils) w->graphs = *listed_graphs(w);
  return 1;
}

#endif
