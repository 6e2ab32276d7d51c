/* The energies of the arcs of some sentences, for the kernels of trees.
 *
 * A sentence of n words has n rows and n + 1 columns. Row m is word m + 1, and column h has the energy of its arc from
 * the head h, where 0 is the root. An energy is finite or +inf. That of a word's arc to itself is never used. */
#ifndef EBM_SENTENCES_H
#define EBM_SENTENCES_H

#include <stdint.h>

typedef struct {
  int64_t count, width;
  int64_t is_multiroot;   /* whether several words may have the head 0 */
  const int64_t *starts;  /* [count + 1]: each sentence's first row */
  const double *energies; /* [rows, width] */
} Sentences;

#endif
