/* Belief propagation with a block of threads for each sample. They share the factors of a layer, and the whole run is
 * one launch. messages.h has the updates, and interface.py the contract. */
#include "../../../backends/cuda/common.cuh"

#define int8_t i8
#define int32_t i32
#define int64_t i64
typedef real vec;
typedef bool mask;

#define IN_LANE(x, lane) (x)
#define EACH(n, count) for (i64 n = threadIdx.x, end_ = (count); n < end_; n += blockDim.x)
#define IS_STOPPED(work) false

/* As in vector.h and lanes.h. */
INLINE vec splat(real x) { return x; }
INLINE vec blend(mask where, vec yes, vec no) { return where ? yes : no; }
INLINE vec vec_min(vec a, vec b) { return a < b ? a : b; }
INLINE vec vec_max(vec a, vec b) { return a > b ? a : b; }
INLINE real min_lanes(vec x) { return x; }
INLINE vec vec_abs(vec x) { return fabs(x); }
INLINE vec flip_sign(vec x, vec by) { return by < 0 ? -x : x; }
INLINE vec exp_or_zero(vec x) { return x > -INF ? EXP(x) : 0; }
INLINE vec vec_log(vec x) { return LOG(x); }
INLINE vec vec_soft_min(vec a, vec b, real beta) { return soft_min(a, b, beta); }

#include "messages.h"

#define MOST_THREADS 256 /* of a block, as in cuda.py */

/* Visits the factors of the first `layers` layers. */
template <class Visit> INLINE void each_factor(const CountGraph &g, i64 layers, Visit visit) {
  for (i64 layer = 0; layer < layers; layer++) {
    EACH(n, g.layer_starts[layer + 1] - g.layer_starts[layer]) visit(g.order[g.layer_starts[layer] + n]);
    __syncthreads();
  }
}

/* `memory` has `stride` entries for each block. The first `distinct_layers` layers have each factor once. */
KERNEL __launch_bounds__(MOST_THREADS)
       propagate(i64 variables, i64 factors, i64 layers, i64 size, const i64 *value_starts, const i64 *slot_starts,
                 const i64 *message_starts, const i64 *table_at, const i64 *workspace_starts, const i64 *layer_starts,
                 const i64 *parities, const i32 *slot_variables, const i32 *increments, const i32 *spans,
                 const i32 *order, const i32 *variable_places, const i32 *slot_origins, i64 distinct_layers,
                 const Settings *settings, i64 samples, const real *energies, const double *units, real *memory,
                 i64 stride, i32 *labels, real *beliefs, real *messages, i8 *converged) {
  const CountGraph g = {variables,      factors,  layers,           size,            value_starts, slot_starts,
                        message_starts, table_at, workspace_starts, layer_starts,    parities,     slot_variables,
                        increments,     spans,    order,            variable_places, slot_origins};
  const Results results = {labels, beliefs, messages, converged};
  State s = new_state(&g, settings, memory + blockIdx.x * stride);
  vec *workspace = memory + blockIdx.x * stride + state_size(&g);
  for (i64 sample = blockIdx.x; sample < samples; sample += gridDim.x) {
    load_sample(&g, &s, energies + sample * size, 0);
    __syncthreads();
    bool goes_on = true;
    for (i64 number = 0; goes_on && number < settings->iterations; number++) {
      s.unit = units[sample], s.damping = number >= settings->undamped ? settings->damping : 0;
      if (settings->is_parallel) {
        EACH(n, belief_count(&g)) s.sources[n] = s.beliefs[n];
        __syncthreads();
      }
      vec excess = is_decoding(settings);
      each_factor(g, layers, [&](i64 f) {
        vec *room = workspace + workspace_starts[f];
        excess = parities ? update_check(&g, &s, f, s.beta, !is_decoding(settings), room, excess)
                          : update_count(&g, &s, f, s.beta, room, excess);
      });
      if (!parities) {
        EACH(n, belief_count(&g)) s.beliefs[n] = s.energies[n];
        __syncthreads();
        each_factor(g, distinct_layers, [&](i64 f) { add_messages(&g, &s, f); });
      }
      goes_on = __syncthreads_or(excess > 0);
      if (goes_on && settings->certainty >= 0) goes_on = __syncthreads_or(doubt(&g, &s, settings->certainty) > 0);
    }
    store_sample(&g, &s, &results, sample, 0);
    if (!threadIdx.x) converged[sample] = !goes_on;
    __syncthreads();
  }
}
