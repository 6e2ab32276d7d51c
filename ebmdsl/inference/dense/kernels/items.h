/* A parallel loop over independent items, whose results therefore do not depend on the number of threads. */
#ifndef EBM_DENSE_ITEMS_H
#define EBM_DENSE_ITEMS_H

#include "../../../backends/thread_pool.h"

#ifndef WORK_OF_A_THREAD /* the multiplications, or the like, that repay starting one; tests lower it */
#define WORK_OF_A_THREAD (1 << 21)
#endif

/* Does one item. `worker` is below the number of threads, and no other item has the same one meanwhile. */
typedef void Item(const void *job, int64_t item, int worker);

typedef struct {
  Item *work;
  const void *job;
  int64_t count, cost;
  atomic_llong next;
} Items;

static void take_items(void *address, int worker, int64_t stage, int task) {
  (void)stage, (void)task;
  Items *items = address;
  for (int64_t item; (item = atomic_fetch_add(&items->next, 1)) < items->count;) {
    items->work(items->job, item, worker);
    if (!worker && should_stop(items->cost)) atomic_store(&items->next, items->count);
  }
}

/* `cost` is the work of one item, and `threads` at most MAX_WORKERS. An interrupt leaves some items undone. */
static void for_each_item(Item *work, const void *job, int64_t count, int64_t cost, int64_t threads) {
  Items items = {work, job, count, cost, 0};
  int workers = 1;
  while (workers < threads && workers < count && count * cost >= (workers + 1) * (int64_t)WORK_OF_A_THREAD) workers++;
  run_in_stages(take_items, &items, 1, workers);
}

#endif
