/* The entry points of a generated recurrence in C. They take the samples a group at a time: one for each lane, or just
 * one. This file follows the generated text, which follows frame.h and packing.h. */
#include "job.h"

#define GROUP (HAS_SAMPLE_LANES ? LANES : 1)
#define MOST_ENTRIES 0x1p44
#define MOST_KEPT (1 << 22) /* the outside pass solves the groups again that do not fit in so many reals, if there are several */
/* In place of a sample's value, where the build's integers are too narrow for an offset; mirrors passes.py. */
#define TOO_LARGE (-INFINITY)

typedef struct {
  const Job *job;
  Scratch lasting, scratch; /* for the call, and for a group */
  jmp_buf failure;
  Frame frame;
  Stripes stripes;
  i64 count, samples[GROUP]; /* lanes beyond `count` repeat the last sample */
  i64 lengths[GROUP][LENGTHS + 1], longest[LENGTHS + 1];
  i64 kept_used;
  int is_refused, is_too_large;
} Run;

static const i64 *lengths_in(const i64 *lengths, int operand) {
  while (operand) lengths += operand_kinds[--operand].rank;
  return lengths;
}

static Parts parts_of(Run *run, int operand, real *array, i64 lanes) {
  Parts parts = {.longest = lengths_in(run->longest, operand), .rank = operand_kinds[operand].rank};
  for (int lane = 0; lane < lanes && lane < GROUP; lane++) {
    parts.starts[lane] = array + run->job->firsts[operand * run->job->samples + run->samples[lane]];
    parts.lengths[lane] = lengths_in(run->lengths[lane], operand);
  }
  return parts;
}

/* The entries of an operand in the frame. */
static i64 entries_of(Run *run, int operand) {
  const i64 *lengths = lengths_in(run->longest, operand);
  double size = 1;
  for (int axis = 0; axis < operand_kinds[operand].rank; axis++) size *= int_maximum(lengths[axis], 1);
  if (size > MOST_ENTRIES) longjmp(run->failure, 1);
  run->is_too_large |= !EBM_DOUBLE && size * LANES >= 0x1p31;
  return (i64)size;
}

static void take_sizes(Run *run, i64 first) {
  const Job *job = run->job;
  Frame *f = &run->frame;
  run->count = int_minimum(GROUP, job->count - first);
  for (int lane = 0; lane < GROUP; lane++) {
    run->samples[lane] = job->order[first + int_minimum(lane, run->count - 1)];
    for (int n = 0; n < NUMBERS; n++)
      f->lane_numbers[n][lane] = f->numbers[n] = job->numbers[run->samples[lane] * NUMBERS + n];
    operand_lengths(f, run->lengths[lane]);
  }
  for (int lane = 0; lane < GROUP; lane++)
    for (int n = 0; n < NUMBERS; n++)
      f->numbers[n] = int_maximum(f->numbers[n], job->numbers[run->samples[lane] * NUMBERS + n]);
  operand_lengths(f, run->longest);
}

/* An operand's entries as values of the semiring, if the code reads those. */
static void take_weights(Frame *f, int n, i64 size, Scratch *scratch) {
  f->weights[n] = f->operands[n];
  if (PLANES == 1 || !(operand_kinds[n].flags & HAS_WEIGHTS)) return;
  if (HAS_SAMPLE_LANES && !(operand_kinds[n].flags & IS_SHARED)) {
    real *weights = (real *)TAKE(scratch, value, size);
    for (i64 at = 0; at < size; at++) store_lanes(weights, 0, at, weight_of(read_lanes(f->operands[n], at), f->beta));
    f->weights[n] = weights;
    return;
  }
  real *weights = padded_zeros(scratch, PLANES * (f->weight_planes[n] = size + PADDING));
  for (i64 at = 0; at < size; at += LANES)
    store_run(weights, size + PADDING, at, weight_of(load_first(f->operands[n] + at, size - at), f->beta));
  f->weights[n] = weights;
}

static void take_shared_operands(Run *run) {
  Frame *f = &run->frame;
  take_sizes(run, 0);
  for (int n = 0; n < OPERANDS; n++) {
    const OperandKind kind = operand_kinds[n];
    if (!(kind.flags & IS_SHARED)) continue;
    const i64 *lengths = lengths_in(run->longest, n), size = entries_of(run, n);
    run->is_refused |= has_refused(run->job->operands[n], size_of(lengths, kind.rank), kind.flags);
    f->operands[n] = moved(&run->lasting, run->job->operands[n], lengths, kind);
    take_weights(f, n, size, &run->lasting);
  }
}

static void take_own_operands(Run *run) {
  Frame *f = &run->frame;
  f->samples = run->count, f->longest_row = 0;
  f->faults = all_lanes(run->is_refused);
  for (int n = 0; n < OPERANDS; n++) {
    const OperandKind kind = operand_kinds[n];
    if ((kind.flags & IS_SHARED) || !run->job->operands[n]) continue;
    const Parts parts = parts_of(run, n, run->job->operands[n], GROUP);
    const i64 size = entries_of(run, n);
    if (kind.flags & BY_ROWS) {
      f->operands[n] = run->job->operands[n];
      for (int lane = 0; lane < GROUP; lane++) f->own_firsts[n][lane] = parts.starts[lane] - f->operands[n];
    } else if (HAS_SAMPLE_LANES) {
      vec *lanes = TAKE(&run->scratch, vec, size);
      f->faults |= interleave(lanes, &parts, 0, kind.flags), f->operands[n] = (real *)lanes;
    } else {
      f->faults |= all_lanes(has_refused(parts.starts[0], size_of(parts.longest, kind.rank), kind.flags));
      f->operands[n] = moved(&run->scratch, parts.starts[0], parts.longest, kind);
    }
    take_weights(f, n, size, &run->scratch);
  }
}

enum { FOR_VALUES, FOR_TRACE, FOR_SEARCH, FOR_OUTSIDE }; /* what a group's inside pass must leave behind */

/* Places the items, with so many rows each. Returns how many reals they, the ends and the weights along rows take. */
static i64 place_items(Run *run, i64 rows) {
  Frame *f = &run->frame;
  double sizes[ITEMS + ROW_SUMS], total = PADDING, weights = 0;
  f->rows = rows;
  item_sizes(f, sizes);
  for (int item = 0; item < ITEMS; item++) {
    f->firsts[item] = (i64)total, total += sizes[item] + PADDING;
    if (total > MOST_ENTRIES) longjmp(run->failure, 1);
    run->is_too_large |= !EBM_DOUBLE && !HAS_SAMPLE_LANES && sizes[item] >= 0x1p31;
  }
  f->plane = ((i64)total + LANES) / LANES * LANES;
  for (int sum = 0; sum < ROW_SUMS; sum++) {
    f->first_weights[sum] = (i64)weights, weights += sizes[ITEMS + sum];
    if (weights > MOST_ENTRIES) longjmp(run->failure, 1);
  }
  return (f->plane * ENTRY + row_count(f) * LANES) * PLANES + (i64)weights * LANES;
}

/* Places the items for the stripes that take the least memory, unless that is most of the `whole`. Returns their reals. */
static i64 place_stripes(Run *run, i64 whole) {
  Frame *f = &run->frame;
  Stripes *stripes = &run->stripes;
  const i64 rows = row_count(f);
  double all[ITEMS + ROW_SUMS], window[ITEMS + ROW_SUMS], row_entries = 0, window_entries = 0;
  item_sizes(f, all), f->rows = WINDOW_ROWS, item_sizes(f, window), f->rows = rows;
  if (rows < 16 * WINDOW_ROWS) return whole;
  for (int item = 0; item < ITEMS; item++) {
    row_entries += stripes->steps[item] = (i64)(all[item] - window[item]) / (rows - WINDOW_ROWS);
    window_entries += stripes->window[item] = (i64)window[item];
  }
  stripes->rows = ((i64)sqrt(rows * window_entries / row_entries) + WINDOW_ROWS - 1) & -WINDOW_ROWS;
  if (4 * stripes->rows > rows) return whole;
  stripes->count = (rows + stripes->rows - 1) / stripes->rows, stripes->window_size = (i64)window_entries * ENTRY * PLANES;
  stripes->checkpoints = TAKE(&run->scratch, real, (stripes->count - 1) * stripes->window_size);
  const i64 size = place_items(run, WINDOW_ROWS + stripes->rows);
  return memcpy(stripes->firsts, f->firsts, sizeof f->firsts), size;
}

/* Places the items for a window of rows, a stripe or all of them. */
static i64 lay_out(Run *run, int purpose) {
  Frame *f = &run->frame;
  const int rolls = purpose == FOR_VALUES && WINDOW_ROWS;
  f->keeps_rows = purpose == FOR_OUTSIDE, f->row_mask = rolls ? WINDOW_ROWS - 1 : -1, run->stripes.count = 1;
  reach_all(f);
  const i64 size = place_items(run, rolls ? WINDOW_ROWS : row_count(f));
  return HAS_STRIPES && purpose == FOR_TRACE && size * sizeof(real) > MOST_WHOLE_BYTES ? place_stripes(run, size) : size;
}

/* Readies the frame for the group at `first`. Returns whether its states are among the job's `kept` ones. */
static int open_group(Run *run, i64 first, int purpose) {
  const Job *job = run->job;
  Frame *f = &run->frame;
  if (!first) take_shared_operands(run);
  clear_scratch(&run->scratch);
  take_sizes(run, first);
  take_own_operands(run);
  const i64 unaligned = -(uintptr_t)job->kept % LINE_BYTES / sizeof(real);
  const i64 size = job->kept ? lay_out(run, FOR_OUTSIDE) : 0;
  const int is_kept = job->kept && unaligned + run->kept_used + size <= job->kept_size;
  if (is_kept) f->states = job->kept + unaligned + run->kept_used, run->kept_used += size;
  else f->states = TAKE(&run->scratch, real, lay_out(run, purpose));
  f->ends = (value *)(f->states + f->plane * ENTRY * PLANES), f->row_weights = (vec *)(f->ends + row_count(f));
  return is_kept;
}

static void add_up_ends(Run *run) {
  Frame *f = &run->frame;
  f->total = zero_value();
  for (i64 row = 0, rows = row_count(f); row < rows; row++) f->total = plus(f->total, f->ends[row]);
#if EBM_WRONG
  vec errors = splat(0);
  for (int lane = 0; lane < LANES; lane++) errors[lane] = run->job->unerring[run->samples[HAS_SAMPLE_LANES ? lane : 0]];
  f->total = loose_above(f->total, errors);
#endif
}

/* Solves a stripe, as far as the frame's `reach`. */
static void solve_stripe(Run *run, i64 stripe, int rolls) {
  Frame *f = &run->frame;
  const Scratch mark = run->scratch;
  if (HAS_STRIPES && run->stripes.count > 1) move_to_stripe(f, &run->stripes, stripe, rolls);
  forward(f);
  if (should_stop(0)) longjmp(run->failure, 1);
  if (!ROW_SUMS) rewind_scratch(&run->scratch, mark); /* the frame keeps what those take */
}

static void solve_group(Run *run) {
  Frame *f = &run->frame;
  for (i64 row = 0, rows = row_count(f); row < rows; row++) f->ends[row] = zero_value();
  for (i64 stripe = 0; stripe < run->stripes.count && !run->is_too_large; stripe++) {
    if (HAS_STRIPES && stripe) copy_window(f, &run->stripes, stripe, 0), reach_all(f);
    solve_stripe(run, stripe, stripe + 1 < run->stripes.count);
  }
  add_up_ends(run);
}

/* A sample's soft minimum; NaN if an energy was not a number or inf. */
static double value_in(Run *run, int lane) {
  const Frame *f = &run->frame;
  if (run->is_too_large) return TOO_LARGE;
  if (HAS_SAMPLE_LANES ? f->faults[lane] : any_lane(f->faults)) return NAN;
  IF_COUNTS(if (counted(f->total).mistakes[lane] != run->job->agreed[run->samples[lane]]) return INFINITY;)
  return energy_in(counted(f->total), lane, run->job->beta);
}

/* Runs `work` on each group. Running out of memory, or an interrupt, jumps back here. */
static int each_group(const Job *job, void (*work)(Run *, i64, void *const *), void *const *arguments) {
  Run *const run = allocate_lines(sizeof(Run));
  if (!run) return EBM_NO_MEMORY;
  memset(run, 0, sizeof(Run));
  run->job = job, run->frame.beta = job->beta, run->lasting.failure = run->scratch.failure = &run->failure;
  run->frame.scratch = &run->scratch;
  volatile int status = EBM_NO_MEMORY;
  if (!setjmp(run->failure)) {
    for (i64 first = 0; first < job->count; first += GROUP) work(run, first, arguments);
    status = EBM_OK;
  }
  free_scratch(&run->lasting), free_scratch(&run->scratch), free_lines(run);
  return status;
}

/* The inside pass. */

static void inside(Run *run, i64 first, void *const *arguments) {
  open_group(run, first, FOR_VALUES);
  solve_group(run);
  for (int lane = 0; lane < run->count; lane++) ((double *)arguments[0])[run->samples[lane]] = value_in(run, lane);
}

int ebm_inside(const Job *job, double *values) { return each_group(job, inside, (void *[]){values}); }

static void measure(Run *run, i64 first, void *const *arguments) {
  int64_t *total = arguments[0];
  take_sizes(run, first);
  const i64 size = lay_out(run, FOR_OUTSIDE);
  if (*total + size <= MOST_KEPT || run->job->count <= GROUP) *total += size;
}

/* Sets the `kept_size` that a job should have if an outside pass is to follow. */
int ebm_kept_size(const Job *job, int64_t *size) {
  *size = LINE_BYTES / sizeof(real);
  return each_group(job, measure, (void *[]){size});
}

/* The outside pass. */

static void open_gradients(Run *run, void *const *gradients) {
  Frame *f = &run->frame;
  for (int n = 0; n < OPERANDS; n++) {
    const int flags = operand_kinds[n].flags;
    if (flags & IS_SHARED) f->totals[n] = gradients[n];
    if (gradients[n] && (flags & BY_ROWS)) {
      const Parts parts = parts_of(run, n, f->gradients[n] = gradients[n], run->count);
      for (int lane = 0; lane < run->count; lane++) {
        f->own_firsts[n][lane] = parts.starts[lane] - f->gradients[n];
        memset(parts.starts[lane], 0, size_of(parts.lengths[lane], parts.rank) * sizeof(real));
      }
    } else if (gradients[n] && (!(flags & IS_SHARED) || (flags & HAS_LANE_SUMS))) {
      f->gradients[n] = padded_zeros(&run->scratch, entries_of(run, n) * ENTRY);
    }
  }
}

static void close_gradients(Run *run, void *const *gradients) {
  for (int n = 0; n < OPERANDS; n++) {
    real *const sums = run->frame.gradients[n];
    if (!sums || (operand_kinds[n].flags & BY_ROWS)) continue;
    const Move move = move_of(lengths_in(run->longest, n), operand_kinds[n]);
    if (operand_kinds[n].flags & IS_SHARED) {
      double *totals = gradients[n];
      FOR_MOVED(move, given, copied) totals[given] += HAS_SAMPLE_LANES ? sum_lanes(read_lanes(sums, copied)) : sums[copied];
      continue;
    }
    const Parts parts = parts_of(run, n, gradients[n], run->count);
    if (HAS_SAMPLE_LANES) interleave((vec *)sums, &parts, 1, 0);
    else FOR_MOVED(move, given, copied) parts.starts[0][given] = sums[copied];
  }
}

static void outside(Run *run, i64 first, void *const *arguments) {
  const double *weights = arguments[0];
  const int64_t *state_firsts = arguments[3];
  Frame *f = &run->frame;
  if (open_group(run, first, FOR_OUTSIDE)) add_up_ends(run);
  else solve_group(run);
  for (int lane = 0; lane < run->count && run->job->values; lane++)
    run->job->values[run->samples[lane]] = value_in(run, lane);
  for (int lane = 0; lane < LANES; lane++) {
    const int own = HAS_SAMPLE_LANES ? lane : 0;
    f->sample_weights[lane] = own < run->count && isfinite(value_in(run, own)) ? weights[run->samples[own]] : 0;
  }
  f->marginals = TAKE_ZEROS(&run->scratch, real, (1 + EBM_WRONG) * f->plane * ENTRY);
  open_gradients(run, arguments[1]);
  if (has_any(f->sample_weights)) backward(f);
  if (should_stop(0)) longjmp(run->failure, 1);
  close_gradients(run, arguments[1]);
  for (int lane = 0; lane < run->count && arguments[2]; lane++)
    state_marginals(f, lane, (real *)arguments[2] + state_firsts[run->samples[lane]]);
}

/* The gradient of the values times `weights`. It sets the samples' parts of their own operands' `gradients`, and adds
 * to those of shared operands, which are doubles. `states` is null, or zeros for the states' marginals. */
int ebm_outside(const Job *job, const double *weights, void *const *gradients, real *states, const int64_t *state_firsts) {
  const unsigned before = flush_subnormals();
  const int status = each_group(job, outside, (void *[]){(void *)weights, (void *)gradients, states, (void *)state_firsts});
  return restore_subnormals(before), status;
}

/* The way back. The best wrong derivation needs none: the outside pass shows what it sets. */

#if !EBM_WRONG
static void traced(Run *run, i64 first, void *const *arguments) {
  const Slots *slots = arguments[0];
  Frame *f = &run->frame;
  open_group(run, first, FOR_TRACE);
  solve_group(run);
  const i64 last = run->stripes.count - 1;
  Trace *const traces = TAKE(&run->scratch, Trace, last ? run->count * slots->ranks : 1);
  for (int lane = 0; lane < run->count; lane++) slots->values[run->samples[lane]] = value_in(run, lane);
  for (i64 stripe = last; stripe == last || f->wanted[0] >= 0; stripe--) {
    const i64 later_row = f->first_row;
    if (HAS_STRIPES && stripe < last) {
      if (stripe) copy_window(f, &run->stripes, stripe, 1);
      reach_wanted(f), solve_stripe(run, stripe, 0);
    }
    for (int lane = 0; lane < run->count; lane++)
      for (i64 rank = 0; rank < slots->ranks && isfinite(slots->values[run->samples[lane]]); rank++) {
        const i64 slot = run->samples[lane] * slots->ranks + rank;
        Trace *trace = traces + (last ? lane * slots->ranks + rank : 0);
        if (stripe == last) *trace = open_trace(slots->records, slots->starts + slot, slots->seeds[slot]);
        if (trace->row < later_row) follow(f, lane, trace);
        slots->lengths[slot] = trace->length, slots->energies[slot] = trace->energy;
        if (should_stop(f->rows)) longjmp(run->failure, 1);
      }
  }
}

int ebm_trace(const Job *job, const Slots *slots) { return each_group(job, traced, (void *[]){(void *)slots}); }
#endif

#ifdef EBM_HAS_SEARCH
static void searched(Run *run, i64 first, void *const *arguments) {
  const Slots *slots = arguments[0];
  open_group(run, first, FOR_SEARCH);
  solve_group(run);
  Search search = {.scratch = &run->scratch};
  for (int lane = 0; lane < run->count; lane++) {
    const i64 slot = run->samples[lane] * slots->ranks;
    if (!isfinite(slots->values[run->samples[lane]] = value_in(run, lane))) continue;
    search_paths(&search, &run->frame, lane, slots->ranks, slots->starts + slot, slots->records, slots->lengths + slot,
                 slots->energies + slot);
    if (should_stop(0)) longjmp(run->failure, 1);
  }
}

int ebm_search(const Job *job, const Slots *slots) { return each_group(job, searched, (void *[]){(void *)slots}); }
#endif
