/* The semirings on single numbers, for C and CUDA alike: min-sum for beta = inf, and log-sum-exp otherwise.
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

/* exp(-beta (energy - least)): how likely a value is beside the best one. It is 0 for what is impossible. */
INLINE real odds_of(real energy, real least, real beta) { return energy < INF ? EXP(beta * (least - energy)) : 0; }

/* The soft minimum, from the least energy and the sum of the odds, which is 0 if all are inf. */
INLINE real soft_least(real least, real odds, real beta) { return odds > 1 ? least - LOG(odds) / beta : least; }

/* The semiring's sum of two energies. */
INLINE real soft_pair(real a, real b, real beta) {
  real least = a < b ? a : b, most = a < b ? b : a;
  return beta == INF ? least : least - LOG1P(odds_of(most, least, beta)) / beta;
}

#endif
