/* Running look-ups of features from another library, as the first step of a call that reads their results.
 *
 * Each look-up of lookup.h is a struct that starts with a `Request`. It holds the address of the function that runs it,
 * so the caller links nothing. */
#ifndef EBM_REQUEST_H
#define EBM_REQUEST_H

#include <stdint.h>

typedef struct {
  uint64_t function; /* an `int (*)(const void *)` that takes the whole struct, and returns 0 unless it was stopped */
  int64_t bytes;     /* the size of the whole struct */
} Request;

/* Runs the look-ups that lie end to end in `bytes` bytes. Returns 0 unless one was stopped. */
static inline int run_requests(const char *requests, int64_t bytes) {
  for (int64_t at = 0; at < bytes;) {
    const Request *request = (const Request *)(requests + at);
    if (((int (*)(const void *))request->function)(request)) return 1;
    at += request->bytes;
  }
  return 0;
}

#endif
