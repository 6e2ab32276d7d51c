/* Pairwise squared Euclidean distances, as in dynamic time warping, and their gradient.
 *
 * `rows` and `columns` are arrays of points, [count, depth]. `scales`, unless it is null, weights each coordinate of
 * each column. A block, here, pairs a range of the rows with a range of the columns, and the blocks' results,
 * [height, width] each, lie end to end. The differences are never stored. Nor is the square expanded into dot products,
 * which would lose the digits of a near match. */
#include "common.cuh"

/* A block: `height` rows from `row` on, `width` columns from `column` on, and the numbers of its first pair and of its
 * first thread. */
struct Pairs {
  i64 row, height, column, width, first_pair, first_item;
};

/* Finds a thread's block by binary search. */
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
      real difference = rows[i + k] - columns[j + k];
      sum += (scales ? scales[j + k] : 1) * difference * difference;
    }
    out[item] = sum;
  }
}

/* Adds to the gradient of the rows (operand 0), the columns (1) or the scales (2). A thread takes one entry of a
 * block's part of the gradient, and `run` of the pairs that add to it. */
KERNEL distances_backward(i64 items, i64 block_count, i64 depth, const i64 *__restrict__ blocks,
                          const real *__restrict__ rows, const real *__restrict__ columns,
                          const real *__restrict__ scales, const real *__restrict__ cotangents, i32 operand, i64 run,
                          real *gradient) {
  FOR_EACH(item, items) {
    Pairs block = block_of(item, blocks, block_count);
    i64 k = (item - block.first_item) % depth, line = (item - block.first_item) / depth;
    i64 points = operand ? block.width : block.height, point = line % points, first = line / points * run;
    i64 stop = min(first + run, operand ? block.height : block.width);
    real sum = 0;
#pragma unroll 1
    for (i64 other = first; other < stop; other++) {
      i64 i = operand ? other : point, j = operand ? point : other, at = (block.column + j) * depth + k;
      real cotangent = cotangents[block.first_pair + i * block.width + j];
      if (cotangent == 0) continue; /* as most are, for a best path */
      real difference = rows[(block.row + i) * depth + k] - columns[at];
      sum += cotangent * difference * (operand == 2 ? difference : (operand ? -2 : 2) * (scales ? scales[at] : 1));
    }
    if (sum != 0) atomicAdd(gradient + ((operand ? block.column : block.row) + point) * depth + k, sum);
  }
}
