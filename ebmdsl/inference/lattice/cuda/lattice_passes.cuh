/* Min-sum and forward-backward. A block takes a sample, one front of cells at a time; see lattice_stages.py. */
#include "lattice_sample.cuh"

#define MOST_THREADS 512 /* lattice_stages.py has the same */

/* The states from `first` to `stop`, each at one step. Their cells do not depend on each other. */
struct Front {
  i32 first, stop, step;
  bool is_slanted; /* each later stage is one step further behind */
  i32 lanes;       /* for each state */
};

struct Fronts {
  const Sample &s;
  const i64 *stage_starts, *stage_of;
  i64 running, count;

  __device__ Fronts(const Sample &s, const i64 *all_stage_starts, const i64 *all_stage_of)
      : s(s), stage_starts(all_stage_starts + s.own->first_stage), stage_of(all_stage_of + s.own->first_state) {
    i64 stages = s.own->running_stages;
    running = stages && s.own->is_wavefront ? s.steps + stages - 1 : s.steps * stages;
    count = running + s.own->stages - stages;
  }

  __device__ Front operator[](i64 n) const {
    i64 stages = s.own->running_stages, step = s.steps - 1, low = stages + n - running, high = low;
    bool is_slanted = n < running && s.own->is_wavefront;
    if (is_slanted)
      low = max(n - step, (i64)0), high = min(n, stages - 1), step = n - low;
    else if (n < running)
      step = n / stages, low = high = n % stages;
    i32 first = (i32)(stage_starts[low] - s.own->first_state), lanes = 1;
    i32 stop = (i32)(stage_starts[high + 1] - s.own->first_state);
    /* Threads that have no state of their own help with the arcs. */
    i64 most = min(s.arc_starts[stop] - s.arc_starts[first], (i64)blockDim.x);
    while (lanes < WARP && (i64)(stop - first) * lanes * 2 <= most) lanes *= 2;
    return {first, stop, (i32)step, is_slanted && low < high, lanes};
  }

  /* Calls `visit(state, step, is_real)` with whole warps, so the lanes past the front's end get a false `is_real`. */
  template <class Visit> __device__ void each_cell(Front front, Visit visit) const {
    i32 shift = __ffs(front.lanes) - 1, lane = threadIdx.x % WARP;
    for (i64 thread = threadIdx.x; thread - lane < (i64)(front.stop - front.first) << shift; thread += blockDim.x) {
      i32 wanted = front.first + (i32)(thread >> shift), state = min(wanted, front.stop - 1);
      visit(state, front.step - (front.is_slanted ? (i32)(stage_of[state] - stage_of[front.first]) : 0),
            state == wanted);
    }
    __syncthreads();
  }
};

/* Sets the limit of a finished step, and returns whether it drops a cell. */
INLINE bool prune(const Sample &s, i32 step, double beam) {
  __shared__ double of_warps[MOST_THREADS / WARP];
  const double *values = s.values + s.cell(step, 0);
  double least = NEVER;
  for (i32 state = 1 + threadIdx.x; state < s.running; state += blockDim.x) least = min(least, values[state]);
  least = warp_min(least);
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = least;
  __syncthreads();
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) least = min(least, of_warps[warp]);
  if (!threadIdx.x) s.limits[step] = least + beam;
  bool drops = false;
  for (i32 state = 1 + threadIdx.x; state < s.running; state += blockDim.x)
    drops |= values[state] > least + beam && values[state] < NEVER;
  return __syncthreads_or(drops);
}

/* Returns whether the beam dropped a cell. */
INLINE bool forward_fronts(const Sample &s, const Fronts &fronts, double beam) {
  for (i32 step = threadIdx.x; step < s.steps; step += blockDim.x) {
    s.values[s.cell(step, 0)] = step ? NEVER : 0;
    if (s.limits) s.limits[step] = NEVER;
  }
  __syncthreads();
  double temperature = 1 / s.beta;
  bool is_pruned = false;
  for (i64 n = 0; n < fronts.count; n++) {
    Front front = fronts[n];
    fronts.each_cell(front, [&](i32 state, i32 step, bool is_real) {
      Ways ways = s.ways(s.arc_starts[state], is_real ? s.arc_starts[state + 1] : 0, step, front.lanes);
      if (!is_real || threadIdx.x & (front.lanes - 1)) return;
      double arriving = ways.total > 1 ? ways.least - LOG(ways.total) * temperature : ways.least;
      s.values[s.cell(step, state)] = arriving + s.state_energy(state, step);
    });
    if (beam < NEVER && front.stop == s.running && front.step + 1 < s.steps) is_pruned |= prune(s, front.step, beam);
  }
  return is_pruned;
}

/* A row of `results` has a sample's value, and 1 if the beam dropped a cell. */
KERNEL __launch_bounds__(MOST_THREADS)
    lattice_forward(LATTICE_PARAMETERS, const i64 *__restrict__ stage_starts, const i64 *__restrict__ stage_of,
                    double beam, double *results) {
  Sample s = sample_of(blockIdx.x, LATTICE_ARGUMENTS);
  Fronts fronts(s, stage_starts, stage_of);
  bool is_pruned = false;
  for (bool is_due = s.steps > 0; is_due; beam = NEVER) {
    is_pruned = forward_fronts(s, fronts, beam);
    is_due = is_pruned && s.value() == NEVER;
  }
  if (!threadIdx.x) results[2 * (i64)blockIdx.x] = s.value(), results[2 * (i64)blockIdx.x + 1] = is_pruned;
}

/* For a finite beta. `flows` starts as 0, and gets the probability of each cell. The shares of a cell's arcs are worked
 * out afresh, so they add up to 1 however the values were rounded. */
KERNEL __launch_bounds__(MOST_THREADS)
    lattice_backward(LATTICE_PARAMETERS, const i64 *__restrict__ stage_starts, const i64 *__restrict__ stage_of,
                     const real *weights, real *flows, real *gradient) {
  Sample s = sample_of(blockIdx.x, LATTICE_ARGUMENTS);
  real weight = weights[blockIdx.x];
  if (weight == 0 || s.value() == NEVER) return;
  Fronts fronts(s, stage_starts, stage_of);
  flows += s.own->first_cell;
  if (!threadIdx.x) flows[s.cell(s.steps - 1, s.states - 1)] = 1;
  __syncthreads();
  for (i64 n = fronts.count - 1; n >= 0; n--) {
    Front front = fronts[n];
    fronts.each_cell(front, [&](i32 state, i32 step, bool is_real) {
      real flow = is_real ? flows[s.cell(step, state)] : 0;
      i64 first = s.arc_starts[state], stop = flow > 0 ? s.arc_starts[state + 1] : 0;
      i32 lane = threadIdx.x & (front.lanes - 1);
      Ways ways = s.ways(first, stop, step, front.lanes);
      if (flow > 0 && !lane) s.add_to_state(state, step, weight * flow, gradient);
      for (i64 arc = first + lane; arc < stop; arc += front.lanes) {
        real share = flow / ways.total * s.odds(s.arriving_by(arc, step), ways.least);
        if (share > 0) {
          atomicAdd(flows + s.cell_before(arc, step), share);
          s.add_to_arc(arc, step, weight * share, gradient);
        }
      }
    });
  }
}
