/* Running the blocks of a launch. Each thread runs until it must wait, and each warp until it needs the others, so
 * whatever lacks a barrier is as far out of step as it could be on a GPU. */
#pragma once
#include "fiber.h"
#include "runtime.h"

using emu::Site, emu::Word;

EmuIndex threadIdx, blockIdx, blockDim, gridDim;
unsigned char *emu::dynamic_shared;

enum Order { FORWARD, REVERSE, SHUFFLE };
enum State { NEW, READY, AT_WARP, AT_BLOCK, DONE };
constexpr int WARP = 32, MOST_THREADS = 1024, MOST_VARIABLES = 1024;
constexpr size_t PAGE = 1 << 16, STACK_BYTES = 1 << 20;
constexpr unsigned GARBAGE = 0x7ffda5a5; /* as in memory.py */

struct Thread {
  Fiber fiber;
  char *stack;
  State state;
  Site site;
  Word value;
};

static Thread threads[MOST_THREADS], *current;
static Fiber scheduler;
static char *spare_stacks[MOST_THREADS];
static int spare_count, stack_count;
static Word lane_values[WARP];
static int block_votes;
static const emu::Kernel *kernel;
static const Word *kernel_arguments;
static Word random_state;

void emu::fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  fprintf(stderr, "\nin block %u, where thread %u ran last\n", blockIdx.x, threadIdx.x);
  _exit(1);
}

/* Shared memory. */

struct Variable {
  void *at;
  Word bytes;
};

/* Variables outside any function are announced once, as their library loads. */
static Variable file_variables[MOST_VARIABLES], block_variables[MOST_VARIABLES];
static int file_variable_count, block_variable_count;
static Word static_bytes, most_static_bytes;

static void fill_with_garbage(void *at, Word bytes) {
  for (Word i = 0; i < bytes; i += 4) __builtin_memcpy((char *)at + i, &GARBAGE, bytes - i < 4 ? bytes - i : 4);
}

int emu::declare_shared(const volatile void *variable, Word bytes) {
  void *at = (void *)variable;
  if (!kernel) {
    file_variables[file_variable_count++] = {at, bytes};
    return 0;
  }
  for (int i = 0; i < block_variable_count; i++)
    if (block_variables[i].at == at) return 0;
  block_variables[block_variable_count++] = {at, bytes};
  fill_with_garbage(at, bytes);
  if ((static_bytes += bytes) > most_static_bytes)
    fail("too much shared memory: %llu static bytes, with room for %llu", static_bytes, most_static_bytes);
  return 0;
}

/* Threads. */

static void wait_at(State state, Site site, Word value) {
  current->state = state, current->site = site, current->value = value;
  switch_fiber(&current->fiber, &scheduler);
}

int emu::meet_block(Site site, bool vote) {
  wait_at(AT_BLOCK, site, vote);
  return block_votes;
}

const Word *emu::meet_warp(Site site, unsigned mask, Word value) {
  if (mask != ~0u) fail("line %d has the mask %#x, not the whole warp", site.line, mask);
  wait_at(AT_WARP, site, value);
  return lane_values;
}

static void thread_body() {
  kernel->run(kernel_arguments);
  wait_at(DONE, {}, 0);
}

static char *take_stack() {
  if (spare_count) return spare_stacks[--spare_count];
  char *stack = (char *)mmap(0, STACK_BYTES + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED) emu::fail("no memory for a stack");
  mprotect(stack, PAGE, PROT_NONE);
  return stack + PAGE - 320 * (stack_count++ % 128); /* staggered, or all would share a few cache lines */
}

static void resume(int index) {
  current = threads + index, threadIdx.x = index;
  if (current->state == NEW) start_fiber(&current->fiber, current->stack = take_stack(), STACK_BYTES, thread_body);
  switch_fiber(&scheduler, &current->fiber);
  if (current->state == DONE) spare_stacks[spare_count++] = current->stack;
}

static void arrange(int *items, int count, Order order) {
  for (int i = 0; i < count; i++) items[i] = order == REVERSE ? count - 1 - i : i;
  for (int i = 1; order == SHUFFLE && i < count; i++) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    int other = (random_state >> 32) * (i + 1) >> 32;
    items[i] = items[other], items[other] = i;
  }
}

static void require_together(int a, int b) {
  const Thread &one = threads[a], &other = threads[b];
  if (one.state == other.state && one.site.id == other.site.id) return;
  fprintf(stderr, "divergent %s:", one.state == AT_WARP || other.state == AT_WARP ? "warp operation" : "barrier");
  for (int index : (int[]){a, b})
    fprintf(stderr, threads[index].state == DONE ? " thread %d has returned;" : " thread %d waits at line %d;", index,
            threads[index].site.line);
  emu::fail(" that is a deadlock");
}

/* Until it has finished, or reached a barrier of the block. */
static void run_warp(int first, Order order) {
  int lanes[WARP];
  arrange(lanes, WARP, order);
  for (;;) {
    for (int lane : lanes) resume(first + lane);
    for (int lane = 1; lane < WARP; lane++) require_together(first, first + lane);
    if (threads[first].state != AT_WARP) return;
    for (int lane = 0; lane < WARP; lane++) lane_values[lane] = threads[first + lane].value;
    if (order == SHUFFLE) arrange(lanes, WARP, order);
  }
}

static void run_block(Order order, Word dynamic_bytes) {
  int count = blockDim.x, warps[MOST_THREADS / WARP];
  static_bytes = block_variable_count = 0;
  fill_with_garbage(emu::dynamic_shared, dynamic_bytes);
  for (int i = 0; i < file_variable_count; i++) fill_with_garbage(file_variables[i].at, file_variables[i].bytes);
  for (int i = 0; i < count; i++) threads[i].state = NEW;
  for (;;) {
    arrange(warps, count / WARP, order);
    for (int i = 0; i < count / WARP; i++) run_warp(warps[i] * WARP, order);
    for (int first = WARP; first < count; first += WARP) require_together(0, first);
    if (threads[0].state == DONE) return;
    block_votes = 0;
    for (int i = 0; i < count; i++) block_votes += threads[i].value;
  }
}
