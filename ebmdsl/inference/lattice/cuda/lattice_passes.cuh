/* Viterbi and forward-backward in log space on lattices, with an optional beam. lattice_sample.cuh has the layout.
 *
 * A lattice is an automaton repeated for some steps, and a cell is a state at a step. Running states exist at every
 * step, and closing states only at the last. An arc's `back` is how many steps earlier its source lies.
 *
 * A block takes a sample, one front at a time. A stage is a run of states with no arc between them within a step. A
 * front is the cells between two barriers: one stage at one step, or, where the arcs allow a wavefront, all running
 * stages, each a step behind the one before. lattice_stages.py finds the stages. */
#include "lattice_sample.cuh"

#define MAX_THREADS 512 /* lattice_stages.py has the same */

/* The states from `first` to `stop`, each at one step. Their cells do not depend on each other. */
struct Front {
  i32 first, stop, step;
  bool is_diagonal; /* each later stage is one step further behind */
  i32 lanes; /* how many threads share each state's arcs: a power of two, up to a warp */
};

/* A sample's fronts, in the order of the forward pass. */
struct Fronts {
  const Sample &s;
  const i64 *stage_starts, *stage_of; /* each stage's first state, and each state's stage */
  i64 running, count; /* how many fronts are of running states, and how many there are in all */

  __device__ Fronts(const Sample &s, const i64 *all_stage_starts, const i64 *all_stage_of)
      : s(s), stage_starts(all_stage_starts + s.info->first_stage), stage_of(all_stage_of + s.info->first_state) {
    i64 stages = s.info->running_stages;
    running = stages && s.info->is_wavefront ? s.steps + stages - 1 : s.steps * stages;
    count = running + s.info->stages - stages;
  }

  __device__ Front operator[](i64 n) const {
    i64 stages = s.info->running_stages, step = s.steps - 1, low = stages + n - running, high = low;
    bool is_diagonal = n < running && s.info->is_wavefront;
    if (is_diagonal)
      low = max(n - step, (i64)0), high = min(n, stages - 1), step = n - low;
    else if (n < running)
      step = n / stages, low = high = n % stages;
    i32 first = (i32)(stage_starts[low] - s.info->first_state), lanes = 1;
    i32 stop = (i32)(stage_starts[high + 1] - s.info->first_state);
    /* Spare threads share the arcs of a state. */
    i64 maximum = min(s.arc_starts[stop] - s.arc_starts[first], (i64)blockDim.x);
    while (lanes < WARP && (i64)(stop - first) * lanes * 2 <= maximum) lanes *= 2;
    return {first, stop, (i32)step, is_diagonal && low < high, lanes};
  }

  /* Calls `visit(state, step, is_active)` with full warps. The lanes past the front's end are not active. */
  template <class Visit> __device__ void each_cell(Front front, Visit visit) const {
    i32 shift = __ffs(front.lanes) - 1, lane = threadIdx.x % WARP;
    for (i64 thread = threadIdx.x; thread - lane < (i64)(front.stop - front.first) << shift; thread += blockDim.x) {
      i32 wanted = front.first + (i32)(thread >> shift), state = min(wanted, front.stop - 1);
      visit(state, front.step - (front.is_diagonal ? (i32)(stage_of[state] - stage_of[front.first]) : 0),
            state == wanted);
    }
    __syncthreads();
  }
};

/* Sets the beam's limit for a finished step, and returns whether it drops a cell. */
INLINE bool prune(const Sample &s, i32 step, double beam) {
  __shared__ double per_warp[MAX_THREADS / WARP];
  const double *values = s.values + s.cell(step, 0);
  double minimum = DOUBLE_INF;
  for (i32 state = 1 + threadIdx.x; state < s.running; state += blockDim.x) minimum = min(minimum, values[state]);
  minimum = warp_min(minimum);
  if (threadIdx.x % WARP == 0) per_warp[threadIdx.x / WARP] = minimum;
  __syncthreads();
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) minimum = min(minimum, per_warp[warp]);
  if (!threadIdx.x) s.limits[step] = minimum + beam;
  bool drops = false;
  for (i32 state = 1 + threadIdx.x; state < s.running; state += blockDim.x)
    drops |= values[state] > minimum + beam && values[state] < DOUBLE_INF;
  return __syncthreads_or(drops);
}

/* Returns whether the beam dropped a cell. */
INLINE bool forward_fronts(const Sample &s, const Fronts &fronts, double beam) {
  for (i32 step = threadIdx.x; step < s.steps; step += blockDim.x) {
    s.values[s.cell(step, 0)] = step ? DOUBLE_INF : 0;
    if (s.limits) s.limits[step] = DOUBLE_INF;
  }
  __syncthreads();
  double temperature = 1 / s.beta;
  bool is_pruned = false;
  for (i64 n = 0; n < fronts.count; n++) {
    Front front = fronts[n];
    fronts.each_cell(front, [&](i32 state, i32 step, bool is_active) {
      Incoming incoming = s.incoming(s.arc_starts[state], is_active ? s.arc_starts[state + 1] : 0, step, front.lanes);
      if (!is_active || threadIdx.x & (front.lanes - 1)) return;
      double arriving = incoming.sum > 1 ? incoming.minimum - LOG(incoming.sum) * temperature : incoming.minimum;
      s.values[s.cell(step, state)] = arriving + s.state_energy(state, step);
    });
    if (beam < DOUBLE_INF && front.stop == s.running && front.step + 1 < s.steps)
      is_pruned |= prune(s, front.step, beam);
  }
  return is_pruned;
}

/* `results` is [samples, 2]: the value, and 1 if the beam dropped a cell. If the beam leaves no path, the sample is
 * done again without it. */
KERNEL __launch_bounds__(MAX_THREADS)
    lattice_forward(LATTICE_PARAMETERS, const i64 *__restrict__ stage_starts, const i64 *__restrict__ stage_of,
                    double beam, double *results) {
  Sample s = sample_of(blockIdx.x, LATTICE_ARGUMENTS);
  Fronts fronts(s, stage_starts, stage_of);
  bool is_pruned = false;
  for (bool must_run = s.steps > 0; must_run; beam = DOUBLE_INF) {
    is_pruned = forward_fronts(s, fronts, beam);
    must_run = is_pruned && s.value() == DOUBLE_INF;
  }
  if (!threadIdx.x) results[2 * (i64)blockIdx.x] = s.value(), results[2 * (i64)blockIdx.x + 1] = is_pruned;
}

/* Adds the weighted marginals to `gradient`, for a finite beta. `flows` starts as 0, and takes the marginal of each
 * cell. A cell's arcs are normalised afresh, so their shares add up to 1 however the values were rounded. */
KERNEL __launch_bounds__(MAX_THREADS)
    lattice_backward(LATTICE_PARAMETERS, const i64 *__restrict__ stage_starts, const i64 *__restrict__ stage_of,
                     const real *weights, real *flows, real *gradient) {
  Sample s = sample_of(blockIdx.x, LATTICE_ARGUMENTS);
  real weight = weights[blockIdx.x];
  if (weight == 0 || s.value() == DOUBLE_INF) return;
  Fronts fronts(s, stage_starts, stage_of);
  flows += s.info->first_cell;
  if (!threadIdx.x) flows[s.cell(s.steps - 1, s.states - 1)] = 1;
  __syncthreads();
  for (i64 n = fronts.count - 1; n >= 0; n--) {
    Front front = fronts[n];
    fronts.each_cell(front, [&](i32 state, i32 step, bool is_active) {
      real flow = is_active ? flows[s.cell(step, state)] : 0;
      i64 first = s.arc_starts[state], stop = flow > 0 ? s.arc_starts[state + 1] : 0;
      i32 lane = threadIdx.x & (front.lanes - 1);
      Incoming incoming = s.incoming(first, stop, step, front.lanes);
      if (flow > 0 && !lane) s.add_to_state(state, step, weight * flow, gradient);
      for (i64 arc = first + lane; arc < stop; arc += front.lanes) {
        real share = flow / incoming.sum * s.potential(s.arriving_by(arc, step), incoming.minimum);
        if (share > 0) {
          atomicAdd(flows + s.cell_before(arc, step), share);
          s.add_to_arc(arc, step, weight * share, gradient);
        }
      }
    });
  }
}
