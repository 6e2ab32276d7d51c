/* A fused negative log-softmax, logsumexp(row) - row, and its gradient. All arrays are [count, width]. */
#include "vector.h"
#include "semiring.h"

/* Loads a vector of a row, from index `first` on. Lanes past the end are -inf. */
INLINE vec scores_from(const real *row, int64_t first, int64_t width) {
  if (first + LANES <= width) return load_unaligned(row + first);
  return blend(lane_numbers() < (lane_bits)(width - first), load_first(row + first, width - first), splat(-INF));
}

/* Where the vector from `first` on should start. The last overlaps the one before, as a full store is quicker. */
INLINE int64_t vector_start(int64_t first, int64_t width) {
  return first && first + LANES > width ? width - LANES : first;
}

/* The logsumexp of a row with NaN or inf, or with only -inf. */
static real nonfinite_logsumexp(const real *row, int64_t width) {
  real sum = 0;
  for (int64_t n = 0; n < width; n++) sum += row[n] < INF ? 0 : row[n];
  return sum == 0 ? -INF : sum;
}

/* Takes LANES rows through each stage together, so that the latencies of their reductions overlap. */
int ebm_normalise(const real *scores, int64_t count, int64_t width, real *out) {
  unsigned before = flush_subnormals();
  for (; count > 0 && !should_stop(16 * LANES * width); count -= LANES) {
    int rows = count < LANES ? (int)count : LANES;
    real maxima[LANES], sums[LANES];
    int is_nonfinite[LANES];
    for (int n = 0; n < LANES; n++) sums[n] = 1;
    for (int n = 0; n < rows; n++) {
      vec lowest = splat(INF);
      mask is_number = ~(mask){0};
      for (int64_t first = 0; first < width; first += LANES) {
        vec x = scores_from(scores + n * width, vector_start(first, width), width);
        lowest = vec_min(lowest, -x), is_number &= (mask)(x < splat(INF));
      }
      maxima[n] = -min_lanes(blend(is_number, lowest, splat(-INF))), is_nonfinite[n] = !isfinite(maxima[n]);
    }
    for (int n = 0; n < rows; n++) {
      vec sum = splat(0);
      for (int64_t first = 0; first < width; first += LANES)
        sum += exp_or_zero(scores_from(scores + n * width, first, width) - maxima[n]);
      if (is_nonfinite[n]) maxima[n] = nonfinite_logsumexp(scores + n * width, width);
      else sums[n] = sum_lanes(sum);
    }
    vec logs = vec_log(load_unaligned(sums));
    for (int n = 0; n < rows; n++, scores += width, out += width)
      for (int64_t next = 0; next < width; next += LANES) {
        int64_t first = vector_start(next, width);
        store_first(out + first, (maxima[n] - load_first(scores + first, width - first)) + logs[n], width - first);
      }
  }
  restore_subnormals(before);
  return should_stop(0) ? EBM_NO_MEMORY : EBM_OK;
}

/* out = softmax * sum(cotangents) - cotangents. A factor of 0 wins over inf and NaN, as everywhere in the chain
 * rule. `energies` is the result of `ebm_normalise`, and `cotangents` the gradient for it. */
int ebm_normalise_backward(const real *cotangents, const real *energies, int64_t count, int64_t width, real *out) {
  unsigned before = flush_subnormals();
  for (; count-- && !should_stop(16 * width); cotangents += width, energies += width, out += width) {
    vec sum = splat(0);
    for (int64_t first = 0; first < width; first += LANES) sum += load_first(cotangents + first, width - first);
    vec cotangent_sum = splat(sum_lanes(sum));
    for (int64_t next = 0; next < width; next += LANES) {
      int64_t first = vector_start(next, width), left = width - first;
      vec energy = load_first(energies + first, left),
          probability = blend((mask)(energy == energy), exp_or_zero(-energy), energy);
      vec share = blend((mask)(probability == 0) | (mask)(cotangent_sum == 0), splat(0), probability * cotangent_sum);
      store_first(out + first, share - load_first(cotangents + first, left), left);
    }
  }
  restore_subnormals(before);
  return should_stop(0) ? EBM_NO_MEMORY : EBM_OK;
}
