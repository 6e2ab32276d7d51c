/* logsumexp(row) - row, the energies of a distribution, with no array in between. */
#include "vector.h"
#include "semiring.h"

/* Lanes past the end are -inf. */
INLINE vec scores_from(const real *row, int64_t first, int64_t width) {
  if (first + LANES <= width) return load_unaligned(row + first);
  return pick(lane_numbers() < (lane_bits)(width - first), load_first(row + first, width - first), splat(-INF));
}

/* Where the vector from `first` on should start. The last overlaps the one before, as a whole store is quicker. */
INLINE int64_t whole_vector(int64_t first, int64_t width) {
  return first && first + LANES > width ? width - LANES : first;
}

/* For a row with NaN or inf, or with only -inf. */
static real odd_logsumexp(const real *row, int64_t width) {
  real sum = 0;
  for (int64_t n = 0; n < width; n++) sum += row[n] < INF ? 0 : row[n];
  return sum == 0 ? -INF : sum;
}

/* Rows go in groups, and each stage for all of a group, so that none waits for the one before. */
int ebm_normalise(const real *scores, int64_t count, int64_t width, real *out) {
  unsigned before = flush_subnormals();
  for (; count > 0 && !should_stop(16 * LANES * width); count -= LANES) {
    int rows = count < LANES ? (int)count : LANES;
    real tops[LANES], sums[LANES];
    int is_odd[LANES];
    for (int n = 0; n < LANES; n++) sums[n] = 1;
    for (int n = 0; n < rows; n++) {
      vec lowest = splat(INF);
      mask is_number = ~(mask){0};
      for (int64_t first = 0; first < width; first += LANES) {
        vec own = scores_from(scores + n * width, whole_vector(first, width), width);
        lowest = lesser(lowest, -own), is_number &= (mask)(own < splat(INF));
      }
      tops[n] = -least_lane(pick(is_number, lowest, splat(-INF))), is_odd[n] = !isfinite(tops[n]);
    }
    for (int n = 0; n < rows; n++) {
      vec sum = splat(0);
      for (int64_t first = 0; first < width; first += LANES)
        sum += exp_or_zero(scores_from(scores + n * width, first, width) - tops[n]);
      if (is_odd[n]) tops[n] = odd_logsumexp(scores + n * width, width);
      else sums[n] = sum_lanes(sum);
    }
    vec logs = log_of(load_unaligned(sums));
    for (int n = 0; n < rows; n++, scores += width, out += width)
      for (int64_t next = 0; next < width; next += LANES) {
        int64_t first = whole_vector(next, width);
        store_first(out + first, (tops[n] - load_first(scores + first, width - first)) + logs[n], width - first);
      }
  }
  restore_subnormals(before);
  return EBM_OK;
}

/* A factor of 0 wins over inf and NaN, as everywhere in the chain rule. */
int ebm_normalise_backward(const real *seeds, const real *energies, int64_t count, int64_t width, real *out) {
  unsigned before = flush_subnormals();
  for (; count-- && !should_stop(16 * width); seeds += width, energies += width, out += width) {
    vec sum = splat(0);
    for (int64_t first = 0; first < width; first += LANES) sum += load_first(seeds + first, width - first);
    vec total = splat(sum_lanes(sum));
    for (int64_t next = 0; next < width; next += LANES) {
      int64_t first = whole_vector(next, width), left = width - first;
      vec own = load_first(energies + first, left), odds = pick((mask)(own == own), exp_or_zero(-own), own);
      vec share = pick((mask)(odds == 0) | (mask)(total == 0), splat(0), odds * total);
      store_first(out + first, share - load_first(seeds + first, left), left);
    }
  }
  restore_subnormals(before);
  return EBM_OK;
}
