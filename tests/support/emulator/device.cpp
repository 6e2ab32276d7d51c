/* The device process: it loads kernels and runs them as process.py asks, over the socket that is its standard input.
 * Any fault ends it. It is linked with AddressSanitizer, but only the kernels are instrumented. */
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "blocks.h"

enum Request { LOAD, LAUNCH };

struct Range {
  char *start;
  Word bytes;
};

/* It is followed by the arguments, and then by the ranges of memory that the kernel may touch. */
struct Launch {
  const emu::Kernel *kernel;
  Word blocks, threads, dynamic_bytes, most_static_bytes, order, is_cycling, seed, milliseconds, arena_used, ranges;
};

static char *arena;
static Word arena_open;
alignas(16) static unsigned char shared_space[3 << 16];

static void reply(const void *data, size_t bytes) {
  if (write(0, data, bytes) != (ssize_t)bytes) _exit(0);
}

/* The request has a library's path and a symbol, each ending in a zero. */
static void load(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
  auto found = library ? (const emu::Kernel *)dlsym(library, path + strlen(path) + 1) : 0;
  if (!found) emu::fail("%s", dlerror());
  Word head[] = {(Word)found, (Word)found->most_threads, (Word)found->parameter_count};
  reply(head, sizeof head);
  reply(found->parameters, found->parameter_count * sizeof(emu::Parameter));
}

/* All of the arena is poisoned between launches, and what was never handed out is not even mapped. */
static void open_arena(Word used) {
  if (used <= arena_open) return;
  Word more = (used - arena_open + (1 << 20)) & -PAGE;
  mprotect(arena + arena_open, more, PROT_READ | PROT_WRITE);
  __asan_poison_memory_region(arena + arena_open, more);
  arena_open += more;
}

static void set_alarm(Word milliseconds) {
  itimerval timer = {{}, {time_t(milliseconds / 1000), suseconds_t(milliseconds % 1000 * 1000)}};
  setitimer(ITIMER_VIRTUAL, &timer, 0);
}

static void launch(const Launch &launch) {
  kernel = launch.kernel, kernel_arguments = (const Word *)(&launch + 1);
  const Range *ranges = (const Range *)(kernel_arguments + kernel->parameter_count);
  open_arena(launch.arena_used);
  for (Word i = 0; i < launch.ranges; i++) __asan_unpoison_memory_region(ranges[i].start, ranges[i].bytes);
  __asan_unpoison_memory_region(emu::dynamic_shared, launch.dynamic_bytes);
  gridDim = {(unsigned)launch.blocks, 1, 1}, blockDim = {(unsigned)launch.threads, 1, 1};
  most_static_bytes = launch.most_static_bytes, random_state = launch.seed;

  int *blocks = (int *)malloc(launch.blocks * sizeof(int));
  arrange(blocks, launch.blocks, Order(launch.order));
  set_alarm(launch.milliseconds);
  for (Word i = 0; i < launch.blocks; i++) {
    blockIdx.x = blocks[i];
    run_block(Order((launch.order + launch.is_cycling * blocks[i]) % 3), launch.dynamic_bytes);
  }
  set_alarm(0);
  free(blocks);

  for (Word i = 0; i < launch.ranges; i++) {
    Word start = (Word)ranges[i].start & -8, end = ((Word)ranges[i].start + ranges[i].bytes + 7) & -8;
    __asan_poison_memory_region((void *)start, end - start);
  }
  __asan_poison_memory_region(emu::dynamic_shared, (launch.dynamic_bytes + 7) & -8);
  kernel = 0;
  fflush(stdout);
  reply("", 1);
}

/* The arguments are the arena's file descriptor, address and size. */
int main(int, char **arguments) {
  void *address = (void *)atoll(arguments[2]);
  arena = (char *)mmap(address, atoll(arguments[3]), PROT_NONE, MAP_SHARED, atoi(arguments[1]), 0);
  if (arena != address) emu::fail("cannot map the arena at %p", address);
  __asan_poison_memory_region(shared_space, sizeof shared_space);
  emu::dynamic_shared = shared_space + sizeof shared_space / 3;
  signal(SIGVTALRM, [](int) { emu::fail("deadlock or endless loop: the kernel is out of time"); });
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040); /* CuPy flushes denormals, though only those of float32 */
#endif

  static Word body[1 << 17];
  Word head[2];
  while (recv(0, head, sizeof head, MSG_WAITALL) == sizeof head) {
    if (head[1] > sizeof body || recv(0, body, head[1], MSG_WAITALL) != (ssize_t)head[1]) emu::fail("bad request");
    if (head[0] == LOAD) load((const char *)body);
    else launch(*(const Launch *)body);
  }
  _exit(0);
}
