/* The features of a `features` statement, from the text of its templates' parts. data/features/templates.py defines
 * *atoms*, *levels* and *keys*. */
#ifndef EBM_STANDALONE_TEMPLATES_H
#define EBM_STANDALONE_TEMPLATES_H

#include "weights.h"
#include "../../data/features/lookup.h"

/* Adds the hash tables to a table that has all else. Returns it, or NULL. */
static const TemplateTable *index_templates(Call *call, TemplateTable known) {
  for (i64 level = 0; level < known.levels; level++)
    for (i64 n = known.key_starts[level] + 1; n < known.key_starts[level + 1]; n++)
      if (known.keys[n] <= known.keys[n - 1]) return refuse_weights(call), NULL;
  TemplateTable *table = NEW(TemplateTable, 1);
  known.slots = NEW_ZEROS(int32_t, known.slot_starts[known.levels]), known.seed = call->model->seed;
  if (call->status) return NULL;
  *table = known;
  ebm_index_templates(table);
  return table;
}

/* `parts` has the text of each distinct part at each row, and `part_of` picks one for each part of each template. */
static void apply_templates(Call *call, Features *features, const TemplateTable *table, Keys atom_of,
                            const Array *parts, i64 part_count, const i64 *part_of) {
  const i64 rows = parts->length;
  int32_t *atoms = NEW(int32_t, (double)part_count * (double)rows);
  *features = (Features){rows, NEW(i64, rows + 1), NEW(int32_t, (double)rows * (double)table->templates), NULL};
  if (call->status) return;
  for (i64 part = 0; part < part_count; part++)
    for (i64 row = 0; row < rows; row++)
      atoms[part * rows + row] = (int32_t)find_key(call->model, atom_of, ((const i64 *)parts[part].at)[row]);
  ebm_look_up_templates(table, rows, atoms, part_of, features->starts, features->ids);
}

#endif
