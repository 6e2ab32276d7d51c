/* Counter-based random numbers for C and CUDA, by SplitMix64 (Steele, Lea and Flood 2014). A number depends only on a
 * seed and a counter, so not on threads. `uniform` in semiring.py gives the same numbers.
 *
 * The including file defines INLINE. */
#ifndef EBM_RANDOM_H
#define EBM_RANDOM_H

/* The output function of SplitMix64. */
INLINE unsigned long long splitmix64(unsigned long long x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

/* A number in [0, 1). */
INLINE double uniform(unsigned long long seed, unsigned long long counter) {
  return (double)(splitmix64(seed + (counter + 1) * 0x9e3779b97f4a7c15u) >> 11) * 0x1p-53;
}

#endif
