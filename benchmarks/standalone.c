/* Tags a column file that is in memory with a standalone `chunk`, one sentence a call. */
#include <stdlib.h>
#include <string.h>

#include "chunk.h"

enum { LONGEST_SENTENCE = 1000 };

/* Writes each sentence's tags to `out` as a line. Returns how many bytes that takes, or -1. */
long tag_text(const chunk_model *model, const char *text, size_t size, char *out) {
  const char *word[LONGEST_SENTENCE], *pos[LONGEST_SENTENCE];
  char *copy = malloc(size), *to = out;
  if (!copy) return -1;
  memcpy(copy, text, size);
  for (char *at = copy; at < copy + size; at++) {
    chunk_input input = {0, word, pos};
    for (; at < copy + size && *at != '\n' && input.T < LONGEST_SENTENCE; input.T++) {
      word[input.T] = at, at = strchr(at, ' '), *at++ = 0;
      pos[input.T] = at, at = strchr(at, ' '), *at++ = 0;
      at = strchr(at, '\n') + 1;
    }
    chunk_answer *answer;
    if (chunk_predict(model, &input, &answer, NULL)) return free(copy), -1;
    for (size_t t = 0; t < input.T; t++) {
      for (const char *tag = chunk_tag_labels[answer->tag[t]]; *tag;) *to++ = *tag++;
      *to++ = t + 1 < input.T ? ' ' : '\n';
    }
    chunk_free(answer);
  }
  return free(copy), to - out;
}
