/* The kernels of approximate inference that do not depend on the number of labels. They order the variables
 * (sweep_order.cuh), list their edges (sweep_edges.cuh), find each table's form from its values (sweep_tables.cuh), and
 * reduce over each sample.
 *
 * A form is a pattern that allows quicker messages. A BANDED or LINEAR table rises with the distance between its two
 * labels, and is constant from the distance `band` on. A PARITY table depends only on the parity of its labels. */
#include "sweep_edges.cuh"

#define EPSILON (EBM_DOUBLE ? 0x1p-52 : 0x1p-23)
/* Up to this many distances, shifting whole rows costs no more than a distance transform. */
#define WIDEST_BAND 2

INLINE int parity_of(i64 x) { return (__popc((unsigned)x) + __popc((unsigned)(x >> 32))) & 1; }

/* Whether the entries rise linearly within the band, and the step out of it is no higher. */
static __device__ bool is_linear(const real *by_distance, i32 band) {
  double base = by_distance[0], slope = (by_distance[band - 1] - base) / (band - 1);
  int is_straight = 1;
  IN_BLOCK(d, 1, band + 1) {
    double excess = by_distance[d] - base - slope * d;
    is_straight &= (d < band ? fabs(excess) : excess) <= 4 * EPSILON * (slope * d + fabs(base));
  }
  return __syncthreads_and(is_straight);
}

static __device__ void find_pair_form(const real *values, Table &table) {
  i32 count = table.columns;
  if (table.size != (i64)count * count) return;
  int is_symmetric = 1, is_by_distance = values[0] < INF;
  IN_BLOCK(at, 0, table.size) {
    i64 a = at / count, b = at % count;
    is_symmetric &= values[at] == values[b * count + a];
    is_by_distance &= values[at] == values[a > b ? a - b : b - a] && (a || !b || values[b] >= values[b - 1]);
  }
  if (__syncthreads_and(is_symmetric)) table.form = SYMMETRIC;
  if (!__syncthreads_and(is_by_distance)) return;
  i32 band = count;
  IN_BLOCK(d, 1, count) if (values[d] == values[count - 1]) band = min_of(band, (i32)d);
  table.band = (i32)block_min(band);
  table.form = table.band > WIDEST_BAND && is_linear(values, table.band) ? LINEAR : BANDED;
}

/* Fills in the `Table` of each of these factors, with a block for each. */
KERNEL describe_tables(i64 count, const i64 *factors, const i64 *slot_starts, const i32 *scopes, const i64 *table_at,
                       const i32 *counts, const real *energies, i64 *tables) {
  for (i64 number = blockIdx.x; number < count; number += gridDim.x) {
    const i64 factor = factors[number], first = slot_starts[factor], arity = slot_starts[factor + 1] - first;
    const real *values = energies + table_at[factor];
    i64 size = 1;
    i32 columns = 0;
    int has_inf = 0, is_parity = arity > 2;
    for (i64 slot = first; slot < first + arity; slot++)
      size *= columns = counts[scopes[slot]], is_parity &= columns == 2;
    real minimum = INF, maximum = -INF;
    IN_BLOCK(at, 0, size) {
      minimum = min_of(minimum, values[at]);
      if (values[at] < INF) maximum = max_of(maximum, values[at]);
      else has_inf = 1;
      is_parity = is_parity && values[at] == values[parity_of(at)];
    }
    minimum = (real)block_min(minimum), maximum = -(real)block_min(-maximum);
    Table table =
        {table_at[factor], size, maximum > minimum ? maximum - minimum : 0, minimum < INF ? maximum : 0, DENSE, 0,
         __syncthreads_or(has_inf) != 0, columns};
    if (arity == 2) find_pair_form(values, table);
    else if (__syncthreads_and(is_parity)) table.form = PARITY;
    if (!threadIdx.x) ((Table *)tables)[number] = table;
  }
}

/* A loop over the range of one sample in `starts`, which `blocks` blocks share. Each block writes a row of partial sums,
 * and the host adds those up, so that the order of the additions is always the same. */
#define IN_SAMPLE(i, starts, blocks)                                                                \
  for (i64 i = starts[blockIdx.x / blocks] + (i64)(blockIdx.x % blocks) * blockDim.x + threadIdx.x; \
       i < starts[blockIdx.x / blocks + 1]; i += (i64)blocks * blockDim.x)

/* `sums` has 4 columns: the factors with inf, those that are not constant, the logarithms of the ranges of those, and
 * the minima of all. */
KERNEL measure_factors(const i64 *factor_starts, i32 blocks, const i32 *table_numbers, const i64 *tables,
                       const real *weights, double *sums) {
  double with_inf = 0, nonconstant = 0, log_sum = 0, floor = 0;
  IN_SAMPLE(factor, factor_starts, blocks) {
    const Table &table = ((const Table *)tables)[table_numbers[factor]];
    double range = weights ? fabs(weights[factor] * table.range) : table.range;
    double weight = weights ? weights[factor] : 1;
    floor += weight * table.worst - (weight > 0 ? range : 0);
    with_inf += table.has_inf;
    if (range > 0) log_sum += log(range), nonconstant++;
  }
  with_inf = block_sum(with_inf), nonconstant = block_sum(nonconstant);
  log_sum = block_sum(log_sum), floor = block_sum(floor);
  double *row = sums + 4 * (i64)blockIdx.x;
  if (!threadIdx.x) row[0] = with_inf, row[1] = nonconstant, row[2] = log_sum, row[3] = floor;
}

/* Sums `parts`, [variables, columns], over each sample. */
KERNEL add_up_samples(const i64 *starts, i32 blocks, i32 columns, const double *parts, double *sums) {
  for (i32 column = 0; column < columns; column++) {
    double sum = 0;
    IN_SAMPLE(v, starts, blocks) sum += parts[v * columns + column];
    sum = block_sum(sum);
    if (!threadIdx.x) sums[(i64)blockIdx.x * columns + column] = sum;
  }
}
