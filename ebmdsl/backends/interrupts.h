/* Letting Python stop a kernel, for Ctrl-C or a cancelled thread; see interrupts.py. Every C build starts with this
 * file.
 *
 * A loop that may run long calls `should_stop` with the rough number of operations since its last call. If that says
 * yes, the kernel may leave any nonsense in its outputs, but must free its memory and stay within its arrays. It goes
 * on saying yes until the kernel has returned. */
#ifndef EBM_INTERRUPTS_H
#define EBM_INTERRUPTS_H

#include <stddef.h>
#include <stdint.h>
#include <time.h>

#ifndef WORK_BETWEEN_CLOCK_READS /* tests define both, to poll at every chance */
#define WORK_BETWEEN_CLOCK_READS (1 << 20)
#define SECONDS_BETWEEN_QUESTIONS 0.05
#endif

/* Functions of Python's C API, and two objects to call; mirrors `_table` in interrupts.py. */
typedef struct {
  int (*is_initialised)(void), (*acquire_gil)(void);
  void (*release_gil)(int), *(*call)(void *, ...), (*decref)(void *);
  void (*fetch_error)(void **, void **, void **), (*normalise_error)(void **, void **, void **);
  void *poll, *keep_error;
} Interpreter;

static const Interpreter *interpreter;
static _Thread_local int64_t work_before_clock_read;
static _Thread_local double time_of_next_question;

/* Python calls this once, when it loads the library. */
void ebm_connect(const Interpreter *table) { interpreter = table; }

/* Calls a Python object, under the GIL. Returns 0 if it raised an exception, which is kept for the kernel's caller. */
static __attribute__((cold, unused)) int call_python(void *callable) {
  void *answer = interpreter->call(callable, NULL), *error[3];
  if (!answer) {
    interpreter->fetch_error(error, error + 1, error + 2);
    interpreter->normalise_error(error, error + 1, error + 2);
    interpreter->decref(interpreter->call(interpreter->keep_error, error[1], NULL));
    for (int part = 0; part < 3; part++) interpreter->decref(error[part]);
  }
  interpreter->decref(answer);
  return answer != NULL;
}

/* Polls Python if that is due. Returns whether it raised an exception. */
static __attribute__((noinline, cold, unused)) int ask_python(void) {
  struct timespec clock;
  clock_gettime(CLOCK_MONOTONIC, &clock);
  double now = clock.tv_sec + 1e-9 * clock.tv_nsec;
  if (now >= time_of_next_question && interpreter && interpreter->is_initialised()) {
    int gil = interpreter->acquire_gil();
    const int has_returned = call_python(interpreter->poll);
    interpreter->release_gil(gil);
    if (!has_returned) return 1;
    time_of_next_question = now + SECONDS_BETWEEN_QUESTIONS;
  }
  work_before_clock_read = WORK_BETWEEN_CLOCK_READS;
  return 0;
}

static inline __attribute__((always_inline, unused)) int should_stop(int64_t work) {
  return __builtin_expect((work_before_clock_read -= work) < 0, 0) && ask_python();
}

#endif
