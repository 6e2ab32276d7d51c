/* The energies of the arcs of some sentences, for the kernels of trees. These are always built with `real` as double.
 *
 * A sentence of n words has n rows and n + 1 columns. Row m is word m + 1, and column h has the energy of its arc from
 * the head h, where 0 is the root. An energy is finite or +inf. That of a word's arc to itself is never used. */
#ifndef EBM_SENTENCES_H
#define EBM_SENTENCES_H

#include "../../backends/arena.h"

typedef struct {
  int64_t count, width;
  int64_t is_multiroot;   /* whether several words may have the head 0 */
  const int64_t *starts;  /* [count + 1]: each sentence's first row */
  const double *energies; /* [rows, width] */
} Sentences;

INLINE int64_t words_in(const Sentences *sentences, int64_t sentence) {
  return sentences->starts[sentence + 1] - sentences->starts[sentence];
}

static __attribute__((unused)) int64_t most_words(const Sentences *sentences) {
  int64_t most = 0;
  for (int64_t sentence = 0; sentence < sentences->count; sentence++)
    if (words_in(sentences, sentence) > most) most = words_in(sentences, sentence);
  return most;
}

/* The length of a row of so many numbers, padded to whole vectors. */
INLINE int64_t padded(int64_t count) { return (count + LANES - 1) / LANES * LANES; }

/* A vector of a row that has `count` numbers, from its entry `first` on, with inf after the row's end. */
INLINE vec load_energies(const double *row, int64_t first, int64_t count) {
  if (first + LANES <= count) return load_unaligned(row + first);
  if (first >= count) return splat(INF);
  return blend((mask)(lane_numbers() < count - first), load_first(row + first, count - first), splat(INF));
}

#endif
