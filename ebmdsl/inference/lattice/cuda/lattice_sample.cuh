/* One sample's lattice, and the ways into a single cell. See ../lattice/interface.py. */
#include "../../../backends/cuda/common.cuh"

#define NEVER ((double)INF)

/* A row of the array `samples` in lattice.py. Its `firsts` and then its `widths` follow. */
struct Description {
  i64 first_state, states, running, first_stage, running_stages, stages, is_wavefront, steps, first_cell, first_step;
};

#define LATTICE_PARAMETERS                                                                                          \
  i32 tables, i32 arc_terms, i32 state_terms, const i64 *__restrict__ samples, const i64 *__restrict__ arc_starts,  \
      const i32 *__restrict__ sources, const i32 *__restrict__ backs, const i64 *__restrict__ arc_reads,            \
      const i64 *__restrict__ state_reads, const real *__restrict__ energies, double beta, double *values,          \
      double *limits
#define LATTICE_ARGUMENTS                                                                                           \
  tables, arc_terms, state_terms, samples, arc_starts, sources, backs, arc_reads, state_reads, energies, beta,      \
      values, limits

/* The ways into a cell: the least energy of arriving, and for a finite beta the sum of their odds beside it. */
struct Ways {
  double least;
  real total;
};

struct Sample {
  const Description *own;
  i32 steps, states, running, arc_terms, state_terms;
  const i64 *firsts, *widths, *arc_starts, *arc_reads, *state_reads;
  const i32 *sources, *backs;
  const real *energies;
  double beta;
  double *values; /* by cell. They are doubles so that a long sample loses no digits. */
  double *limits; /* by step: the beam drops the cells above them. Null if there is none. */

  /* Closing states have only the last step, so they carry on from its row. */
  __device__ i64 cell(i32 step, i32 state) const { return (i64)step * running + state; }
  __device__ i64 cell_before(i64 arc, i32 step) const { return cell(step - backs[arc], sources[arc]); }
  __device__ double value() const { return steps ? values[cell(steps - 1, states - 1)] : NEVER; }

  __device__ i64 place(i64 read, i32 step) const {
    return firsts[read >> 32] + step * widths[read >> 32] + (read & 0xffffffff);
  }

  __device__ double sum_of(const i64 *reads, i32 terms, i32 step) const {
    double sum = 0;
#pragma unroll 1
    for (i32 n = 0; n < terms; n++)
      if (reads[n] >= 0) sum += energies[place(reads[n], step)];
    return sum;
  }

  __device__ void add_to(const i64 *reads, i32 terms, i32 step, real amount, real *gradient) const {
#pragma unroll 1
    for (i32 n = 0; n < terms; n++)
      if (reads[n] >= 0) atomicAdd(gradient + place(reads[n], step), amount);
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

  __device__ double arriving_by(i64 arc, i32 step) const {
    i32 back = backs[arc];
    if (back > step || (back && sources[arc] >= running)) return NEVER;
    double before = values[cell_before(arc, step)];
    if (before == NEVER || (limits && back && before > limits[step - back])) return NEVER;
    return before + arc_energy(arc, step);
  }

  __device__ real odds(double energy, double least) const {
    return energy < NEVER ? energy == least ? 1 : EXP((real)(beta * (least - energy))) : 0;
  }

  /* Each run of `lanes` lanes shares out the arcs from `first` to `stop`. The whole warp must call it. */
  __device__ Ways ways(i64 first, i64 stop, i32 step, i32 lanes) const {
    double least = NEVER;
    real total = 0;
    for (i64 arc = first + (threadIdx.x & (lanes - 1)); arc < stop; arc += lanes) {
      double energy = arriving_by(arc, step);
      if (beta < NEVER) {
        real lesser = odds(max(energy, least), min(energy, least));
        total = energy < least ? total * lesser + 1 : total + lesser;
      }
      least = min(energy, least);
    }
    double lowest = warp_min(least, lanes);
    return {lowest, beta < NEVER ? warp_sum(total * odds(least, lowest), lanes) : 0};
  }
};

INLINE Sample sample_of(i64 number, LATTICE_PARAMETERS) {
  const i64 described = sizeof(Description) / sizeof(i64), *row = samples + number * (described + 2 * tables);
  const Description *own = (const Description *)row;
  return {own, (i32)own->steps, (i32)own->states, (i32)own->running, arc_terms, state_terms,
          row + described, row + described + tables, arc_starts + own->first_state, arc_reads,
          state_reads + own->first_state * state_terms, sources, backs, energies, beta,
          values + own->first_cell, limits ? limits + own->first_step : nullptr};
}
