/* A thread pool for stages that take microseconds, with a spinning barrier after each.
 *
 * A stage has a task for each worker, but any worker may steal any task. So nobody waits for a descheduled thread,
 * unless that thread is inside a task. The threads last for one call, so the pool is safe across a fork. */
#ifndef EBM_THREAD_POOL_H
#define EBM_THREAD_POOL_H

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "vector.h"

#define MAX_WORKERS 16
#define SPINS_BEFORE_SLEEP 4000
#define SLEEP_NANOSECONDS 50000
#define MIN_CPU_SHARE 0.6 /* a caller that ran for less of the elapsed time counts as descheduled */
#define WORKER_STACK_BYTES (8 << 20)

#ifndef CLOCK_THREAD_CPUTIME_ID /* as in WebAssembly; then no caller counts as descheduled */
#define CLOCK_THREAD_CPUTIME_ID CLOCK_MONOTONIC
#endif

/* Does one task of one stage. Worker 0 is the calling thread. */
typedef void Task(void *job, int worker, int64_t stage, int task);

typedef struct {
  atomic_llong count;
  char padding[2 * LINE_BYTES - sizeof(atomic_llong)]; /* no false sharing: processors fetch cache lines in pairs */
} Counter;

/* `finished` counts the tasks of all stages, and claimed[n] the stages in which task n has been claimed. The pool is
 * reference counted, since the caller does not wait for threads that start late. */
typedef struct {
  Counter finished, claimed[MAX_WORKERS];
  atomic_int references, started;
  int workers;
  int64_t stages;
  Task *work;
  void *job;
} ThreadPool;

static double read_clock(clockid_t clock) {
  struct timespec now = {0};
  clock_gettime(clock, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void back_off(int64_t times_so_far) {
  if (times_so_far > SPINS_BEFORE_SLEEP) nanosleep(&(struct timespec){.tv_nsec = SLEEP_NANOSECONDS}, NULL);
#if defined(__SSE2__)
  __builtin_ia32_pause();
#endif
}

static void run_worker(ThreadPool *pool, int worker) {
  for (int64_t stage; (stage = atomic_load(&pool->finished.count) / pool->workers) < pool->stages;) {
    int64_t end = (stage + 1) * pool->workers;
    for (int n = 0; n < pool->workers && atomic_load(&pool->finished.count) < end; n++) {
      int task = (worker + n) % pool->workers;
      atomic_llong *claimed = &pool->claimed[task].count;
      long long unclaimed = stage;
      if (atomic_load(claimed) != stage || !atomic_compare_exchange_strong(claimed, &unclaimed, stage + 1)) continue;
      pool->work(pool->job, worker, stage, task);
      atomic_fetch_add(&pool->finished.count, 1);
    }
    for (int64_t times = 0; atomic_load(&pool->finished.count) < end; times++) back_off(times);
  }
  if (atomic_fetch_sub(&pool->references, 1) == 1) free_lines(pool);
}

static void *start_worker(void *address) {
  ThreadPool *pool = address;
  return run_worker(pool, atomic_fetch_add(&pool->started, 1)), NULL;
}

/* Runs every task, on fewer threads if the system refuses some. They inherit the mode for subnormals. Returns whether
 * the caller was descheduled for much of the time, in which case the threads cost more than they saved. */
static int run_in_stages(Task *work, void *job, int64_t stages, int workers) {
  ThreadPool *pool = workers > 1 ? allocate_lines(sizeof *pool) : NULL;
  pthread_attr_t attributes;
  if (!pool || pthread_attr_init(&attributes)) {
    for (int64_t stage = 0; stage < stages; stage++)
      for (int task = 0; task < workers; task++) work(job, 0, stage, task);
    return free_lines(pool), 0;
  }
  *pool =
      (ThreadPool){.references = workers, .started = 1, .workers = workers, .stages = stages, .work = work, .job = job};
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
  double start = read_clock(CLOCK_MONOTONIC), cpu_start = read_clock(CLOCK_THREAD_CPUTIME_ID);
  pthread_t thread;
  for (int n = 1; n < workers; n++)
    if (pthread_create(&thread, &attributes, start_worker, pool)) atomic_fetch_sub(&pool->references, 1);
  pthread_attr_destroy(&attributes);
  run_worker(pool, 0);
  return read_clock(CLOCK_THREAD_CPUTIME_ID) - cpu_start < MIN_CPU_SHARE * (read_clock(CLOCK_MONOTONIC) - start);
}

#endif
