/* Threads that work through stages together, where a stage takes microseconds and needs the one before it.
 *
 * Each stage has a piece for each worker, but any worker may claim any piece. So nobody waits for a thread that has
 * no core, unless that is inside a piece. The threads last for one call, which leaves a fork nothing to repair. */
#ifndef EBM_CREW_H
#define EBM_CREW_H

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "vector.h"

#define MOST_WORKERS 16
#define SPINS_BEFORE_SLEEP 4000
#define SLEEP_NANOSECONDS 50000
#define LEAST_SHARE_RUNNING 0.6
#define WORKER_STACK_BYTES (8 << 20)

/* Worker 0 is the calling thread. */
typedef void Piece(void *job, int worker, int64_t stage, int piece);

typedef struct {
  _Alignas(2 * LINE_BYTES) atomic_llong count; /* processors fetch lines in pairs */
} Counter;

/* The caller does not wait for threads that start late, so the last to leave frees this. */
typedef struct {
  Counter finished, claimed[MOST_WORKERS];
  atomic_int members, started;
  int workers;
  int64_t stages;
  Piece *work;
  void *job;
} Crew;

static double read_clock(clockid_t clock) {
  struct timespec now = {0};
  clock_gettime(clock, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void wait_a_little(int64_t times_so_far) {
  if (times_so_far > SPINS_BEFORE_SLEEP) nanosleep(&(struct timespec){.tv_nsec = SLEEP_NANOSECONDS}, NULL);
#if defined(__SSE2__)
  _mm_pause();
#endif
}

static void serve(Crew *crew, int worker) {
  for (int64_t stage; (stage = atomic_load(&crew->finished.count) / crew->workers) < crew->stages;) {
    int64_t end = (stage + 1) * crew->workers;
    for (int n = 0; n < crew->workers && atomic_load(&crew->finished.count) < end; n++) {
      int piece = (worker + n) % crew->workers;
      atomic_llong *claimed = &crew->claimed[piece].count;
      long long unclaimed = stage;
      if (atomic_load(claimed) != stage || !atomic_compare_exchange_strong(claimed, &unclaimed, stage + 1)) continue;
      crew->work(crew->job, worker, stage, piece);
      atomic_fetch_add(&crew->finished.count, 1);
    }
    for (int64_t times = 0; atomic_load(&crew->finished.count) < end; times++) wait_a_little(times);
  }
  if (atomic_fetch_sub(&crew->members, 1) == 1) free(crew);
}

static void *join_crew(void *address) {
  Crew *crew = address;
  return serve(crew, atomic_fetch_add(&crew->started, 1)), NULL;
}

/* Does every piece, with fewer threads if the system has none to give. They inherit the mode for subnormals.
 * Returns whether the caller was long without a core, in which case the threads cost more than they saved. */
static int work_in_stages(Piece *work, void *job, int64_t stages, int workers) {
  Crew *crew = workers > 1 ? aligned_alloc(_Alignof(Crew), sizeof *crew) : NULL;
  pthread_attr_t attributes;
  if (!crew || pthread_attr_init(&attributes)) {
    for (int64_t stage = 0; stage < stages; stage++)
      for (int piece = 0; piece < workers; piece++) work(job, 0, stage, piece);
    return free(crew), 0;
  }
  *crew = (Crew){.members = workers, .started = 1, .workers = workers, .stages = stages, .work = work, .job = job};
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
  double start = read_clock(CLOCK_MONOTONIC), own_start = read_clock(CLOCK_THREAD_CPUTIME_ID);
  pthread_t thread;
  for (int n = 1; n < workers; n++)
    if (pthread_create(&thread, &attributes, join_crew, crew)) atomic_fetch_sub(&crew->members, 1);
  pthread_attr_destroy(&attributes);
  serve(crew, 0);
  return read_clock(CLOCK_THREAD_CPUTIME_ID) - own_start < LEAST_SHARE_RUNNING * (read_clock(CLOCK_MONOTONIC) - start);
}

#endif
