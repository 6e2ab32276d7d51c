/* One sample's lattice, and the reduction over the arcs into one cell.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. Paths run from the first state at
 * the first step to the last state at the last step. The first `running` states exist at every step, and the other,
 * closing states only at the last. Arcs are listed by target in CSR form, and an arc comes from the state sources[arc],
 * backs[arc] steps earlier.
 *
 * The energy of an arc or a state is a sum of reads. A read is table << 32 | offset, or negative for none. At step t it
 * finds energies[firsts[table] + t * widths[table] + offset]. */
#include "../../../backends/cuda/common.cuh"

#define DOUBLE_INF ((double)INF)

/* The start of a sample's row of `samples`, which lattice.py fills. Its `firsts` and then its `widths` follow.
 *
 * Each `first_` field is the sample's offset in the batch's arrays of that thing. A stage is a run of states with no
 * arc between them within a step. With `is_wavefront` all running stages go at once, each a step behind the last. */
struct SampleInfo {
  i64 first_state, states, running, first_stage, running_stages, stages, is_wavefront, steps, first_cell, first_step;
};

/* What every kernel takes first. `arc_terms` and `state_terms` are the reads for each arc and for each state. */
#define LATTICE_PARAMETERS                                                                                         \
  i32 tables, i32 arc_terms, i32 state_terms, const i64 *__restrict__ samples, const i64 *__restrict__ arc_starts, \
      const i32 *__restrict__ sources, const i32 *__restrict__ backs, const i64 *__restrict__ arc_reads,           \
      const i64 *__restrict__ state_reads, const real *__restrict__ energies, double beta, double *values,         \
      double *limits
#define LATTICE_ARGUMENTS                                                                                      \
  tables, arc_terms, state_terms, samples, arc_starts, sources, backs, arc_reads, state_reads, energies, beta, \
      values, limits

/* The arcs into a cell: the minimum energy of arriving, and for a finite beta the sum of their probabilities relative
 * to that. */
struct Incoming {
  double minimum;
  real sum;
};

struct Sample {
  const SampleInfo *info;
  i32 steps, states, running, arc_terms, state_terms;
  const i64 *firsts, *widths, *arc_starts, *arc_reads, *state_reads;
  const i32 *sources, *backs;
  const real *energies;
  double beta;
  double *values; /* the forward values by cell, in double so that a long sample loses no digits */
  double *limits; /* by step: the beam drops the cells above them. Null if there is none. */

  /* Closing states have only the last step, so they carry on from its row. */
  __device__ i64 cell(i32 step, i32 state) const { return (i64)step * running + state; }
  __device__ i64 cell_before(i64 arc, i32 step) const { return cell(step - backs[arc], sources[arc]); }
  __device__ double value() const { return steps ? values[cell(steps - 1, states - 1)] : DOUBLE_INF; }

  __device__ i64 index_of(i64 read, i32 step) const {
    return firsts[read >> 32] + step * widths[read >> 32] + (read & 0xffffffff);
  }

  __device__ double sum_of(const i64 *reads, i32 terms, i32 step) const {
    double read_sum = 0;
#pragma unroll 1
    for (i32 n = 0; n < terms; n++)
      if (reads[n] >= 0) read_sum += energies[index_of(reads[n], step)];
    return read_sum;
  }

  __device__ void add_to(const i64 *reads, i32 terms, i32 step, real amount, real *gradient) const {
#pragma unroll 1
    for (i32 n = 0; n < terms; n++)
      if (reads[n] >= 0) atomicAdd(gradient + index_of(reads[n], step), amount);
  }

  __device__ double arc_energy(i64 arc, i32 step) const { return sum_of(arc_reads + arc * arc_terms, arc_terms, step); }

  __device__ double state_energy(i32 state, i32 step) const {
    return sum_of(state_reads + (i64)state * state_terms, state_terms, step);
  }

  __device__ void add_to_arc(i64 arc, i32 step, real amount, real *gradient) const {
    add_to(arc_reads + arc * arc_terms, arc_terms, step, amount, gradient);
  }

  __device__ void add_to_state(i32 state, i32 step, real amount, real *gradient) const {
    add_to(state_reads + (i64)state * state_terms, state_terms, step, amount, gradient);
  }

  /* The forward value of an arc's source plus the arc's energy; inf if there is no such cell, or the beam dropped
   * it. */
  __device__ double arriving_by(i64 arc, i32 step) const {
    i32 back = backs[arc];
    if (back > step || (back && sources[arc] >= running)) return DOUBLE_INF;
    double before = values[cell_before(arc, step)];
    if (before == DOUBLE_INF || (limits && back && before > limits[step - back])) return DOUBLE_INF;
    return before + arc_energy(arc, step);
  }

  /* The probability of `energy` relative to that of `minimum`. */
  __device__ real potential(double energy, double minimum) const {
    return energy < DOUBLE_INF ? energy == minimum ? 1 : EXP((real)(beta * (minimum - energy))) : 0;
  }

  /* Each group of `lanes` lanes reduces the arcs from `first` to `stop`, by an online log-sum-exp. The whole warp must
   * call it. */
  __device__ Incoming incoming(i64 first, i64 stop, i32 step, i32 lanes) const {
    double minimum = DOUBLE_INF;
    real sum = 0;
    for (i64 arc = first + (threadIdx.x & (lanes - 1)); arc < stop; arc += lanes) {
      double energy = arriving_by(arc, step);
      if (beta < DOUBLE_INF) {
        real ratio = potential(max(energy, minimum), min(energy, minimum));
        sum = energy < minimum ? sum * ratio + 1 : sum + ratio;
      }
      minimum = min(energy, minimum);
    }
    double lowest = warp_min(minimum, lanes);
    return {lowest, beta < DOUBLE_INF ? warp_sum(sum * potential(minimum, lowest), lanes) : 0};
  }
};

INLINE Sample sample_of(i64 number, LATTICE_PARAMETERS) {
  const i64 described = sizeof(SampleInfo) / sizeof(i64), *row = samples + number * (described + 2 * tables);
  const SampleInfo *info = (const SampleInfo *)row;
  return {info, (i32)info->steps, (i32)info->states, (i32)info->running, arc_terms, state_terms,
          row + described, row + described + tables, arc_starts + info->first_state, arc_reads,
          state_reads + info->first_state * state_terms, sources, backs, energies, beta,
          values + info->first_cell, limits ? limits + info->first_step : nullptr};
}
