/* Squared distances between all rows and all columns of each block. The differences are never stored, and never
 * multiplied out, which would lose the digits of a near match. */
#include "common.cuh"

/* A row of `blocks` in ../interface.py, with the numbers of its first pair and of its first thread. */
struct Pairs {
  i64 row, height, column, width, first_pair, first_item;
};

INLINE Pairs block_of(i64 item, const i64 *blocks, i64 count) {
  const Pairs *found = (const Pairs *)blocks;
  for (; count > 1; count -= count / 2)
    if (found[count / 2].first_item <= item) found += count / 2;
  return *found;
}

/* A thread for each pair. */
KERNEL distances(i64 items, i64 block_count, i64 depth, const i64 *__restrict__ blocks, const real *__restrict__ rows,
                 const real *__restrict__ columns, const real *__restrict__ scales, real *out) {
  FOR_EACH(item, items) {
    Pairs block = block_of(item, blocks, block_count);
    i64 pair = item - block.first_item;
    i64 i = (block.row + pair / block.width) * depth, j = (block.column + pair % block.width) * depth;
    real sum = 0;
    for (i64 k = 0; k < depth; k++) {
      real gap = rows[i + k] - columns[j + k];
      sum += (scales ? scales[j + k] : 1) * gap * gap;
    }
    out[item] = sum;
  }
}

/* A thread for each entry of a block's part of the gradient, and each `run` of the pairs that add to it. */
KERNEL distances_backward(i64 items, i64 block_count, i64 depth, const i64 *__restrict__ blocks,
                          const real *__restrict__ rows, const real *__restrict__ columns,
                          const real *__restrict__ scales, const real *__restrict__ seeds, i32 operand, i64 run,
                          real *gradient) {
  FOR_EACH(item, items) {
    Pairs block = block_of(item, blocks, block_count);
    i64 k = (item - block.first_item) % depth, line = (item - block.first_item) / depth;
    i64 owns = operand ? block.width : block.height, own = line % owns, first = line / owns * run;
    i64 stop = min(first + run, operand ? block.height : block.width);
    real sum = 0;
#pragma unroll 1
    for (i64 other = first; other < stop; other++) {
      i64 i = operand ? other : own, j = operand ? own : other, at = (block.column + j) * depth + k;
      real seed = seeds[block.first_pair + i * block.width + j];
      if (seed == 0) continue; /* as most are, for a best path */
      real gap = rows[(block.row + i) * depth + k] - columns[at];
      sum += seed * gap * (operand == 2 ? gap : (operand ? -2 : 2) * (scales ? scales[at] : 1));
    }
    if (sum != 0) atomicAdd(gradient + ((operand ? block.column : block.row) + own) * depth + k, sum);
  }
}
