/* Scalar operations of the two semirings, for C and CUDA: min-sum for beta = inf, and log-sum-exp otherwise. The soft
 * minimum of some energies is -log(sum exp(-beta energy)) / beta. An energy of inf means impossible.
 *
 * The including file defines `real`, INF and INLINE. */
#ifndef EBM_SEMIRING_H
#define EBM_SEMIRING_H

#if EBM_DOUBLE
#define EXP exp
#define LOG log
#define LOG1P log1p
#else
#define EXP expf
#define LOG logf
#define LOG1P log1pf
#endif

/* The unnormalised probability exp(-beta (energy - minimum)), which is 0 for an energy of inf. */
INLINE real boltzmann(real energy, real minimum, real beta) {
  return energy < INF ? EXP(beta * (minimum - energy)) : 0;
}

/* The soft minimum, from the minimum and the sum of `boltzmann` over all the energies. */
INLINE real finish_soft_min(real minimum, real sum, real beta) { return sum > 1 ? minimum - LOG(sum) / beta : minimum; }

/* The soft minimum of two energies: the semiring's addition. */
INLINE real soft_min(real a, real b, real beta) {
  real minimum = a < b ? a : b, maximum = a < b ? b : a;
  return beta == INF ? minimum : minimum - LOG1P(boltzmann(maximum, minimum, beta)) / beta;
}

#endif
