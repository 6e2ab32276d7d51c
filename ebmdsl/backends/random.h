/* Random numbers that are a function of a seed and a counter, for C and CUDA alike; `uniform` in semiring.py is the
 * same. The including file defines INLINE. */
#ifndef EBM_RANDOM_H
#define EBM_RANDOM_H

/* The output function of SplitMix64. */
INLINE unsigned long long scrambled(unsigned long long x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

INLINE double uniform(unsigned long long seed, unsigned long long counter) {
  return (double)(scrambled(seed + (counter + 1) * 0x9e3779b97f4a7c15u) >> 11) * 0x1p-53;
}

#endif
