/* Reading the rows of `Sentences` a vector at a time. The kernels of trees are always built with `real` as double. */
#ifndef EBM_SENTENCE_ROWS_H
#define EBM_SENTENCE_ROWS_H

#include "../../backends/arena.h"
#include "sentences.h"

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
