/* Asking the system for huge pages, where it has them. */
#ifndef EBM_PAGES_H
#define EBM_PAGES_H

#include <stddef.h>
#include <stdint.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#define HUGE_PAGE_BYTES (2 << 20)

/* Page faults on fresh memory can cost more than the work on it, and huge pages make them rare. */
static void prefer_huge_pages(void *memory, size_t bytes) {
#ifdef MADV_HUGEPAGE
  size_t skipped = -(uintptr_t)memory % HUGE_PAGE_BYTES;
  if (bytes >= skipped + HUGE_PAGE_BYTES)
    madvise((char *)memory + skipped, (bytes - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
#else
  (void)memory, (void)bytes;
#endif
}

#endif
