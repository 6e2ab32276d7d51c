/* Functions that can be left and resumed, each on its own stack. `swapcontext` makes a system call each time, so
 * x86-64 has a switch of its own. */
#pragma once

#ifdef __x86_64__

struct Fiber {
  void **top;
};

extern "C" void switch_fiber(Fiber *from, Fiber *to);
asm(R"(
.pushsection .text
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax; jmp *%rax
.popsection
)");

/* `body` must never return. */
static void start_fiber(Fiber *fiber, char *stack, size_t bytes, void (*body)()) {
  fiber->top = (void **)(stack + bytes) - 8; /* six registers, `body`, and no return address */
  memset(fiber->top, 0, 8 * sizeof(void *));
  fiber->top[6] = (void *)body;
}

#else

#include <ucontext.h>

typedef ucontext_t Fiber;

static void switch_fiber(Fiber *from, Fiber *to) { swapcontext(from, to); }

static void start_fiber(Fiber *fiber, char *stack, size_t bytes, void (*body)()) {
  getcontext(fiber);
  fiber->uc_stack = {stack, 0, bytes};
  makecontext(fiber, body, 0);
}

#endif
