/* Lists the factors of graphs that come as stencils, and each variable's factors, on the device.
 *
 * A stencil's factors in one sample are the turns of nested loops, and the variable in each slot of the scope is affine
 * in those turns. factor_lists.py describes the arrays. */
#include "../../../backends/cuda/common.cuh"

/* A thread for each instance of one stencil. `places` is [samples, 2]: the stencil's first factor and slot in each.
 * Its 64-bit divisions would take more registers than a full block can have. */
KERNEL __launch_bounds__(1024) list_stencil(i64 samples, i32 loops, i32 arity, const i64 *instance_starts,
                                            const i64 *extents, const i64 *firsts, const i64 *steps, const i64 *places,
                                            i64 first_table, i64 table_step, i64 *slot_starts, i32 *scopes,
                                            i64 *table_at) {
  FOR_EACH(instance, instance_starts[samples]) {
    i64 sample = 0;
    for (i64 left = samples; left > 1; left -= left / 2)
      if (instance_starts[sample + left / 2] <= instance) sample += left / 2;
    i64 number = instance - instance_starts[sample];
    i64 factor = places[2 * sample] + number, slot = places[2 * sample + 1] + number * arity;
    slot_starts[factor + 1] = slot + arity, table_at[factor] = first_table + instance * table_step;
    for (i32 p = 0; p < arity; p++) {
      i64 variable = firsts[sample * arity + p], rest = number;
      for (i32 loop = loops; loop--; rest /= extents[sample * loops + loop])
        variable += rest % extents[sample * loops + loop] * steps[(sample * arity + p) * loops + loop];
      scopes[slot + p] = (i32)variable;
    }
  }
}

KERNEL count_degrees(i64 slots, const i32 *scopes, i32 *degrees) {
  FOR_EACH(slot, slots) atomicAdd(&degrees[scopes[slot]], 1);
}

/* Enters each factor in the lists of its variables, in any order. It counts `degrees` down to 0. */
KERNEL enter_factors(i64 factors, const i64 *slot_starts, const i32 *scopes, const i64 *edge_starts, i32 *degrees,
                     i32 *edge_factors) {
  FOR_EACH(factor, factors)
    for (i64 slot = slot_starts[factor]; slot < slot_starts[factor + 1]; slot++)
      edge_factors[edge_starts[scopes[slot]] + atomicAdd(&degrees[scopes[slot]], -1) - 1] = (i32)factor;
}

/* By insertion, since a variable has at most one factor for each slot of a stencil. */
KERNEL sort_factors(i64 variables, const i64 *edge_starts, i32 *edge_factors) {
  FOR_EACH(v, variables)
    for (i64 next = edge_starts[v] + 1; next < edge_starts[v + 1]; next++) {
      i32 factor = edge_factors[next];
      i64 at = next;
      for (; at > edge_starts[v] && edge_factors[at - 1] > factor; at--) edge_factors[at] = edge_factors[at - 1];
      edge_factors[at] = factor;
    }
}
