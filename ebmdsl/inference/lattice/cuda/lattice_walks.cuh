/* Paths, found by going back from the end through the values of a forward pass. A warp takes a path. */
#include "lattice_sample.cuh"
#include "../../../backends/random.h"

/* The first of the best arcs into a cell. */
INLINE i64 best_arc(const Sample &s, i32 state, i32 step) {
  i64 stop = s.arc_starts[state + 1], best = stop;
  double least = NEVER;
  for (i64 arc = s.arc_starts[state] + threadIdx.x; arc < stop; arc += WARP) {
    double energy = s.arriving_by(arc, step);
    if (energy < least) least = energy, best = arc;
  }
  double lowest = warp_min(least);
  return warp_min(least == lowest ? best : stop);
}

/* The arc at which the odds so far pass this part of their total; or the last possible one, if rounding leaves none. */
INLINE i64 random_arc(const Sample &s, i32 state, i32 step, double part) {
  i64 stop = s.arc_starts[state + 1], last = -1;
  Ways ways = s.ways(s.arc_starts[state], stop, step, WARP);
  double left = ways.total * part;
  for (i64 first = s.arc_starts[state]; first < stop; first += WARP) {
    double own = first + threadIdx.x < stop ? s.odds(s.arriving_by(first + threadIdx.x, step), ways.least) : 0;
    double so_far = own;
    for (unsigned gap = 1; gap < WARP; gap *= 2) {
      double before = __shfl_up_sync(WHOLE_WARP, so_far, gap);
      if (threadIdx.x >= gap) so_far += before;
    }
    unsigned possible = __ballot_sync(WHOLE_WARP, own > 0);
    unsigned past = possible & __ballot_sync(WHOLE_WARP, so_far > left);
    if (past) return first + __ffs(past) - 1;
    if (possible) last = first + WARP - 1 - __clz(possible);
    left -= __shfl_sync(WHOLE_WARP, so_far, WARP - 1);
  }
  return last;
}

/* `count` paths for each sample: the best for beta = inf, and else random ones. What it does with them depends on which
 * pointers are not null:
 *   results       a row for each path gets its energy and its length
 *   moves         a row for each arc gets it and its step; each path stops at its entry of `stops`
 *   gradient      gets the sample's entry of `weights` for each read on the path */
KERNEL __launch_bounds__(WARP)
    lattice_walk(LATTICE_PARAMETERS, i64 count, const u64 *seeds, double *results, const i64 *stops, i64 *moves,
                 const real *weights, real *gradient) {
  i64 path = blockIdx.x, length = 0;
  Sample s = sample_of(path / count, LATTICE_ARGUMENTS);
  if (gradient && weights[path] == 0) return;
  bool is_possible = s.value() < NEVER;
  double energy = is_possible ? 0 : NEVER;
  for (i32 state = is_possible ? s.states - 1 : 0, step = s.steps - 1; state; length++) {
    i64 arc = beta < NEVER ? random_arc(s, state, step, uniform(seeds[path], length)) : best_arc(s, state, step);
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
