/* The kernels of a generated recurrence. Each has a block for each sample, but `recurrence_measure` a thread. This file
 * follows the generated text, which follows frame.cuh; driver.h describes the passes. */

#define PADDING 16

/* What every kernel is given. An operand is null if the query leaves it out. A sample's part of `workspace` starts at
 * its entry of `bounds`. */
#define OPERAND_PARAMETER(n) const real *operand_##n,
#define JOB                                                                                                     \
  EACH_OPERAND(OPERAND_PARAMETER) i64 samples, const i64 *numbers, const i64 *firsts, double beta, const double *agreed, \
      const double *unerring, i64 has_all_rows, real *workspace, const i64 *bounds
#define TAKE_OPERAND(n) f->operands[n] = operand_##n;
#define OPEN_SAMPLE(f)       \
  EACH_OPERAND(TAKE_OPERAND) \
  open_sample(f, samples, numbers, firsts, beta, has_all_rows, workspace + bounds[blockIdx.x])

/* Places the items, and returns how many reals they and the ends take. */
FUNCTION double lay_out(Frame *f, const i64 *numbers, i64 has_all_rows) {
  double sizes[ITEMS], total = 0;
  for (int n = 0; n < NUMBERS; n++) f->numbers[n] = numbers[n];
  f->rows = has_all_rows || !WINDOW_ROWS ? row_count(f) : WINDOW_ROWS;
  f->row_mask = has_all_rows ? -1 : WINDOW_ROWS - 1;
  item_sizes(f, sizes);
  for (int item = 0; item < ITEMS; item++) f->firsts[item] = (i64)total, total += sizes[item] + PADDING;
  f->plane = (i64)total;
  return (total + row_count(f)) * PLANES;
}

KERNEL recurrence_measure(i64 samples, const i64 *numbers, i64 has_all_rows, double *sizes) {
  Frame frame;
  FOR_EACH(sample, samples) sizes[sample] = lay_out(&frame, numbers + sample * NUMBERS, has_all_rows);
}

FUNCTION void open_sample(Frame *f, i64 samples, const i64 *numbers, const i64 *firsts, double beta,
                          i64 has_all_rows, real *memory) {
  lay_out(f, numbers + blockIdx.x * (i64)NUMBERS, has_all_rows);
  f->beta = beta, f->faults = 0, f->states = memory, f->ends = (value *)(memory + f->plane * PLANES);
  for (int n = 0; n < OPERANDS; n++)
    if (f->operands[n] && !(operand_kinds[n].flags & IS_SHARED)) f->operands[n] += firsts[n * samples + blockIdx.x];
}

FUNCTION void check_operands(Frame *f) {
  i64 lengths[LENGTHS + 1];
  operand_lengths(f, lengths);
  for (int n = 0, axis = 0; n < OPERANDS; n++) {
    const int flags = operand_kinds[n].flags;
    i64 size = 1;
    for (int own = 0; own < operand_kinds[n].rank; own++) size *= lengths[axis++];
    if (!(flags & (NO_MINUS_INF | NO_PLUS_INF)) || ((flags & IS_SHARED) && blockIdx.x)) continue;
    FOR_LANES(at, 0, size) {
      const real x = f->operands[n][at];
      f->faults |= ((flags & NO_MINUS_INF) && !(x > -INF)) || ((flags & NO_PLUS_INF) && !(x < INF));
    }
  }
}

/* Sets the frame's total, and returns the sample's soft minimum. */
FUNCTION double add_up_ends(Frame *f, double beta, const double *agreed, const double *unerring) {
  f->total = zero_value();
  for (i64 row = 0, rows = row_count(f); row < rows; row++) f->total = plus(f->total, f->ends[row]);
  IF_WRONG(f->total = loose_above(f->total, (real)unerring[blockIdx.x]);)
  IF_COUNTS(if (counted(f->total).mistakes != agreed[blockIdx.x]) return INF;)
  return energy_in(counted(f->total), 0, beta);
}

KERNEL __launch_bounds__(MOST_THREADS) recurrence_inside(JOB, double *values) {
  Frame frame, *f = &frame;
  OPEN_SAMPLE(f);
  check_operands(f);
  FOR_LANES(row, 0, row_count(f)) f->ends[row] = zero_value();
  __syncthreads();
  forward(f);
  const int faults = team_sum(f->faults, (i32)blockDim.x);
  if (threadIdx.x == 0) values[blockIdx.x] = faults ? INF - INF : add_up_ends(f, beta, agreed, unerring);
}

#define GRADIENT_PARAMETERS(n) real *gradient_##n, double *total_##n,
#define TAKE_GRADIENTS(n) \
  f->totals[n] = total_##n, f->gradients[n] = gradient_##n ? gradient_##n + firsts[n * samples + blockIdx.x] : gradient_##n;

/* After `recurrence_inside` with all rows. `marginals` is zeros, as large as the workspace, and so are the gradients. */
KERNEL __launch_bounds__(MOST_THREADS) recurrence_outside(JOB, const double *weights, real *marginals,
                                                          EACH_OPERAND(GRADIENT_PARAMETERS) real *states,
                                                          const i64 *state_firsts) {
  Frame frame, *f = &frame;
  OPEN_SAMPLE(f);
  f->marginals = marginals + bounds[blockIdx.x];
  f->sample_weights = add_up_ends(f, beta, agreed, unerring) < INF ? weights[blockIdx.x] : 0;
  EACH_OPERAND(TAKE_GRADIENTS)
  if (f->sample_weights == 0) return;
  backward(f);
  if (states && threadIdx.x == 0) state_marginals(f, 0, states + state_firsts[blockIdx.x]);
}

#if !EBM_WRONG
/* Likewise after `recurrence_inside`. Each thread follows some of the sample's derivations. */
KERNEL __launch_bounds__(MOST_THREADS) recurrence_trace(JOB, const double *values, i64 ranks, const u64 *seeds,
                                                        const i64 *starts, i32 *records, i64 *lengths, double *energies) {
  Frame frame, *f = &frame;
  OPEN_SAMPLE(f);
  FOR_LANES(rank, 0, ranks) {
    const i64 slot = blockIdx.x * ranks + rank;
    Trace trace = open_trace(records, starts + slot, seeds[slot]);
    if (values[blockIdx.x] < INF) follow(f, 0, &trace);
    else trace.length = 0, trace.energy = INF;
    lengths[slot] = trace.length, energies[slot] = trace.energy;
  }
}
#endif
