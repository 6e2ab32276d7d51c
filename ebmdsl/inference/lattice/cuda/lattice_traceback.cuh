/* The best path of a lattice and random ones, traced back from the end through the values of a forward pass. A warp
 * takes a path. lattice_sample.cuh has the layout.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. An arc comes from the state
 * sources[arc], backs[arc] steps earlier. A read is an entry of a table that adds to an arc's or a state's energy. */
#include "lattice_sample.cuh"
#include "../../../backends/random.h"

/* The first of the best arcs into a cell. */
INLINE i64 best_arc(const Sample &s, i32 state, i32 step) {
  i64 stop = s.arc_starts[state + 1], best = stop;
  double minimum = DOUBLE_INF;
  for (i64 arc = s.arc_starts[state] + threadIdx.x; arc < stop; arc += WARP) {
    double energy = s.arriving_by(arc, step);
    if (energy < minimum) minimum = energy, best = arc;
  }
  double lowest = warp_min(minimum);
  return warp_min(minimum == lowest ? best : stop);
}

/* Inverse transform sampling: the arc at which the cumulative probability passes `quantile`, or the last possible one
 * if rounding leaves none. */
INLINE i64 random_arc(const Sample &s, i32 state, i32 step, double quantile) {
  i64 stop = s.arc_starts[state + 1], last = -1;
  Incoming incoming = s.incoming(s.arc_starts[state], stop, step, WARP);
  double left = incoming.sum * quantile;
  for (i64 first = s.arc_starts[state]; first < stop; first += WARP) {
    double probability =
        first + threadIdx.x < stop ? s.potential(s.arriving_by(first + threadIdx.x, step), incoming.minimum) : 0;
    double so_far = probability;
    for (unsigned gap = 1; gap < WARP; gap *= 2) {
      double before = __shfl_up_sync(FULL_MASK, so_far, gap);
      if (threadIdx.x >= gap) so_far += before;
    }
    unsigned possible = __ballot_sync(FULL_MASK, probability > 0);
    unsigned past = possible & __ballot_sync(FULL_MASK, so_far > left);
    if (past) return first + __ffs(past) - 1;
    if (possible) last = first + WARP - 1 - __clz(possible);
    left -= __shfl_sync(FULL_MASK, so_far, WARP - 1);
  }
  return last;
}

/* Traces `count` paths for each sample: the best for beta = inf, and else random ones. Each of three outputs may be
 * null. `results`, [paths, 2], takes each path's energy and length. `moves` takes (arc, step) pairs, with each path
 * ending at its entry of `stops`. `gradient` takes the sample's weight for each read on the path. */
KERNEL __launch_bounds__(WARP)
    lattice_trace_back(LATTICE_PARAMETERS, i64 count, const u64 *seeds, double *results, const i64 *stops, i64 *moves,
                       const real *weights, real *gradient) {
  i64 path = blockIdx.x, length = 0;
  Sample s = sample_of(path / count, LATTICE_ARGUMENTS);
  if (gradient && weights[path] == 0) return;
  bool is_possible = s.value() < DOUBLE_INF;
  double energy = is_possible ? 0 : DOUBLE_INF;
  for (i32 state = is_possible ? s.states - 1 : 0, step = s.steps - 1; state; length++) {
    i64 arc = beta < DOUBLE_INF ? random_arc(s, state, step, uniform(seeds[path], length)) : best_arc(s, state, step);
    if (results) energy += s.arc_energy(arc, step) + s.state_energy(state, step);
    if (moves && threadIdx.x < 2) moves[2 * (stops[path] - 1 - length) + threadIdx.x] = threadIdx.x ? step : arc;
    if (gradient && !threadIdx.x) {
      s.add_to_state(state, step, weights[path], gradient);
      s.add_to_arc(arc, step, weights[path], gradient);
    }
    state = sources[arc], step -= backs[arc];
  }
  if (results && !threadIdx.x) results[2 * path] = energy, results[2 * path + 1] = (double)length;
}
