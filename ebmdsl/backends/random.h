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

INLINE unsigned long long random_bits(unsigned long long seed, unsigned long long counter) {
  return splitmix64(seed + (counter + 1) * 0x9e3779b97f4a7c15u);
}

/* A number in [0, 1), from the highest of those bits. */
INLINE double uniform(unsigned long long seed, unsigned long long counter) {
  return (double)(random_bits(seed, counter) >> 11) * 0x1p-53;
}

/* A number in [0, 1) whose first 8 bits come from a second stream, each word of which serves 8 counters. So a caller
 * that seldom needs the other bits does an eighth of the work. */
INLINE unsigned long long leading_bytes(unsigned long long seed, unsigned long long word) {
  return random_bits(~seed, word);
}

INLINE double uniform_by_byte(unsigned long long seed, unsigned long long counter) {
  return ((leading_bytes(seed, counter / 8) >> counter % 8 * 8 & 255) + uniform(seed, counter)) / 256;
}

#endif
