/* Loops that do nothing but arithmetic, or nothing but reading. Each returns how much it did: operations on
 * single numbers, or bytes. `sink` takes their results, so that the compiler keeps the work. */

/* Independent sums, enough to fill every pipeline and few enough to stay in registers. */
#define SUMS 12
#define EACH_SUM(n) _Pragma("GCC unroll 12") for (int n = 0; n < SUMS; n++)

INLINE void keep(const vec *sums, real *sink) { EACH_SUM(n) *sink += sum_lanes(sums[n]); }

double multiply_add(int64_t rounds, real *sink) {
  vec sums[SUMS], factor = splat(sink[1]), term = splat(sink[2]);
  EACH_SUM(n) sums[n] = splat(n);
  for (int64_t round = 0; round < rounds; round++) EACH_SUM(n) sums[n] = sums[n] * factor + term;
  keep(sums, sink);
  return 2.0 * rounds * SUMS * LANES;
}

double add_min(int64_t rounds, real *sink) {
  vec sums[SUMS], term = splat(sink[2]);
  EACH_SUM(n) sums[n] = splat(n);
  for (int64_t round = 0; round < rounds; round++)
    UNROLL for (int n = 0; n < SUMS / 2; n++) { /* half the sums add, and the others take minima */
      sums[n] += term;
      sums[n + SUMS / 2] = vec_min(sums[n + SUMS / 2], sums[n]);
    }
  keep(sums, sink);
  return (double)rounds * SUMS * LANES;
}

double read_through(int64_t rounds, real *sink, const vec *memory, int64_t bytes) {
  const int64_t steps = bytes / (SUMS * VECTOR_BYTES);
  vec sums[SUMS];
  EACH_SUM(n) sums[n] = splat(0);
  for (int64_t round = 0; round < rounds; round++)
    for (int64_t step = 0; step < steps; step++) EACH_SUM(n) sums[n] += memory[step * SUMS + n];
  keep(sums, sink);
  return (double)rounds * steps * SUMS * VECTOR_BYTES;
}
