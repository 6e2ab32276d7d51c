/* A whole sweep over the variables of some factor graphs in one launch, with a block for each task.
 *
 * A stage is a set of one sample's variables that may be visited in parallel, each by a group of GROUP threads. A task
 * is a part of one stage, or a run of narrow stages; sweep_stages.py lists them. A block draws the next task by an
 * atomic ticket, and waits until the sample's tasks of earlier stages are done. All of those were drawn by blocks that
 * are already running, so the wait ends however few blocks the device holds at once. Single-pass prefix scans order
 * their blocks in the same way. */
#ifndef EBM_SWEEP_SCHEDULE_CUH
#define EBM_SWEEP_SCHEDULE_CUH

#include "sweep_rows.cuh"

struct Task {
  i32 sample, first_stage, end_stage;
  i32 part, parts;   /* `parts` tasks share the stage; there is only one for a run of stages */
  i32 before, after; /* the sample's tasks in earlier stages, and in later ones */
};

/* `stage_starts` has each stage's range of `order`, which lists the variables, or is null for their own order.
 * `counters` is null if no task has to wait. Otherwise it is [1 + samples]: the tickets drawn, and each sample's
 * finished tasks. All wrap around to 0 as the launch ends. */
#define SCHEDULE_PARAMETERS const i32 *tasks, const i32 *stage_starts, const i32 *order, unsigned *counters
#define DRAW_TASK(is_backward) draw_task((const Task *)tasks, stage_starts, order, counters, is_backward)

/* A block's task, and what it needs to run it. */
struct Work : Task {
  const i32 *stage_starts, *order;
  unsigned *finished;
  bool is_backward;
};

INLINE Work draw_task(const Task *tasks, const i32 *stage_starts, const i32 *order, unsigned *counters,
                      bool is_backward) {
  __shared__ unsigned ticket;
  if (!threadIdx.x) ticket = counters ? atomicInc(counters, gridDim.x - 1) : blockIdx.x;
  __syncthreads();
  const Task task = tasks[is_backward ? gridDim.x - 1 - ticket : ticket];
  return {task, stage_starts, order, counters ? counters + 1 + task.sample : nullptr, is_backward};
}

/* Returns once `needed` tasks have finished, and their writes are visible to the whole block. */
INLINE void wait_for(const volatile unsigned *finished, unsigned needed) {
  if (!threadIdx.x) {
    for (unsigned seen; (seen = *finished) < needed;) {
#if __CUDA_ARCH__ >= 700
      __nanosleep(4 * min(needed - seen, 500u)); /* blocks that are far ahead leave the counter to the others */
#endif
    }
    __threadfence();
  }
  __syncthreads();
}

/* Calls `visit(v)` for the task's variables, shared among the groups. Either all of a sample's tasks call this, or none
 * does; and only once, unless `counters` is null. */
template <class Visit> INLINE void each_variable(const Work &work, Visit visit) {
  if (work.finished) wait_for(work.finished, work.is_backward ? work.after : work.before);
  const i32 groups = blockDim.x / GROUP, group = work.part * groups + threadIdx.x / GROUP;
  for (i32 step = 0; step < work.end_stage - work.first_stage; step++) {
    const i32 *range = work.stage_starts + (work.is_backward ? work.end_stage - 1 - step : work.first_stage + step);
    for (i64 at = (i64)range[0] + group, end = range[1]; at < end; at += groups * work.parts)
      visit(work.order ? work.order[at] : (i32)at);
    __syncthreads();
  }
  if (work.finished && !threadIdx.x) {
    __threadfence();
    atomicInc(work.finished, work.before + work.parts + work.after - 1);
  }
}

#endif
