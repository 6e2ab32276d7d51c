/* One sweep over a sample's variables, in parallel wavefronts if the sample is large.
 *
 * A variable must wait only for the earlier ones that share a factor with it. So the order falls into waves, on a grid
 * the diagonals, whose members can be visited at once with the same result. Waves are cut into chunks by the graph
 * alone, and the chunks' totals are added in order, so no digit depends on the number of threads. */
#ifndef EBM_SWEEP_WAVES_H
#define EBM_SWEEP_WAVES_H

#include <stddef.h>

#include "../../../backends/thread_pool.h"
#include "sweep_tables.h"

/* A chunk's variables: a few tenths of a microsecond of work. VECTORS is the SIMD vectors in a row of labels. */
#define CHUNK_VARIABLES (VECTORS <= 2 ? 16 : VECTORS < 32 ? 32 / VECTORS : 1)
#define MIN_PARALLEL_CHUNKS 256
#define MAX_BACKOFF 64
/* The chunks that a worker needs in an average wave. A barrier takes up to two microseconds, so cheap (light) visits
 * need LIGHT_VISIT_RATIO times as many. */
#define CHUNKS_PER_WORKER 3
#define LIGHT_VISIT_RATIO 5

struct Waves {
  int64_t count, workers;        /* the waves, and the threads that they could keep busy */
  int64_t backoff, last_backoff; /* serial sweeps still to make, after threads contended for cores */
  int32_t *starts;               /* each wave's chunks */
  int32_t *chunk_starts;         /* each chunk's range of `visiting` */
  Totals *chunk_totals;
};

/* A method's work on the variables visiting[from], visiting[from + step] and so on, stopping before `to`. */
typedef Totals Visit(Sweeper *s, const void *settings, int64_t from, int64_t to, int step);
#define EACH_VISITED(v) for (int64_t place = from, v; place != to && (v = s->visiting[place], 1); place += step)

enum { FORWARD = 1, BACKWARD = -1 };

/* Whether a sweep meets another of the factor's variables before this one. */
INLINE int follows_another(const Edge *edge, int step) { return step == FORWARD ? edge->has_earlier : edge->has_later; }

INLINE int64_t chunks_in(int64_t variables) { return (variables + CHUNK_VARIABLES - 1) / CHUNK_VARIABLES; }

/* Gives each variable the first wave that it can be in, and counts each wave's members in `sizes`. */
static int64_t number_waves(Sweeper *s, int64_t sample, int32_t *wave_of, int32_t *sizes) {
  int64_t first = s->graphs.starts[sample], count = 0;
  EACH_VARIABLE(v) {
    int32_t wave = 0;
    EACH_EDGE(edge, v) {
      if (!edge->has_earlier) continue;
      const Factor *factor = &s->factors[edge->factor];
      const int32_t *others = edge->other >= 0 ? &edge->other : scope_of(s, factor);
      for (int p = edge->other >= 0 ? 1 : s->tables[factor->table].arity; p--;)
        if (others[p] < v && wave_of[others[p] - first] >= wave) wave = wave_of[others[p] - first] + 1;
    }
    sizes[wave_of[v - first] = wave]++;
    if (wave == count) count++;
  }
  return count;
}

/* Leaves a small or narrow sample in its plain order, with no waves. */
static void find_waves(Sweeper *s, int64_t sample) {
  int64_t first = s->graphs.starts[sample], variables = s->graphs.starts[sample + 1] - first, chunks = 0;
  EACH_VARIABLE(v) s->visiting[v] = v;
  if (chunks_in(variables) < MIN_PARALLEL_CHUNKS) return;
  int32_t *wave_of = RESERVE(&s->arena, &s->wave_numbers, int32_t, 2 * variables), *sizes = wave_of + variables;
  int64_t count = number_waves(s, sample, wave_of, memset(sizes, 0, variables * sizeof *sizes));
  int64_t workers = chunks_in(variables) / (count * CHUNKS_PER_WORKER);
  if (workers < 2) return;
  for (int64_t wave = 0; wave < count; wave++) chunks += chunks_in(sizes[wave]);
  Waves *waves = s->waves[sample] = ALLOC(&s->arena, Waves, 1);
  *waves = (Waves){count, workers, 0, 0, ALLOC(&s->arena, int32_t, count + 1),
                   ALLOC(&s->arena, int32_t, chunks + 1), ALLOC(&s->arena, Totals, chunks)};
  waves->chunk_starts[0] = first;
  for (int64_t wave = 0, chunk = 0; wave < count; waves->starts[++wave] = chunk) {
    int64_t start = waves->chunk_starts[chunk], size = sizes[wave], wave_chunks = chunks_in(size);
    for (int64_t n = 1; n <= wave_chunks; n++) waves->chunk_starts[++chunk] = start + size * n / wave_chunks;
    sizes[wave] = start; /* from here on, a cursor */
  }
  EACH_VARIABLE(v) s->visiting[sizes[wave_of[v - first]]++] = v;
  while (s->scratches < workers && s->scratches < s->threads)
    s->scratch_of[s->scratches] = new_scratch(s), s->scratches++;
}

/* One sweep in progress, which its threads share. */
typedef struct {
  const Sweeper *sweeper;
  const Waves *waves;
  Visit *visit;
  const void *settings;
  int step, workers;
  atomic_int is_stopped;
} Sweep;

INLINE Totals visit_between(Sweeper *s, Visit *visit, const void *settings, int64_t start, int64_t end, int step) {
  return step == FORWARD ? visit(s, settings, start, end, step) : visit(s, settings, end - 1, start - 1, step);
}

/* Visits one task of the sweep's wave number `stage`. Each wave's chunks are cut into as many tasks as workers. */
static void visit_task(void *job, int worker, int64_t stage, int task) {
  Sweep *sweep = job;
  const Waves *waves = sweep->waves;
  Sweeper copy, *s = memcpy(&copy, sweep->sweeper, offsetof(Sweeper, scratch));
  copy.scratch = sweep->sweeper->scratch_of[worker];
  int64_t wave = sweep->step == FORWARD ? stage : waves->count - 1 - stage;
  int64_t chunks = waves->starts[wave + 1] - waves->starts[wave];
  int64_t first = waves->starts[wave] + chunks * task / sweep->workers;
  int64_t count = waves->starts[wave] + chunks * (task + 1) / sweep->workers - first;
  for (int64_t n = 0; n < count; n++) {
    if (!worker && should_stop(CHUNK_VARIABLES * VISIT_WORK)) atomic_store(&sweep->is_stopped, 1);
    if (atomic_load_explicit(&sweep->is_stopped, memory_order_relaxed)) return;
    int64_t chunk = sweep->step == FORWARD ? first + n : first + count - 1 - n;
    const int32_t *ends = waves->chunk_starts + chunk;
    waves->chunk_totals[chunk] = visit_between(s, sweep->visit, sweep->settings, ends[0], ends[1], sweep->step);
  }
}

INLINE void add_totals(Totals *totals, Totals part) {
  totals->sum += part.sum, totals->magnitude += part.magnitude;
  if (part.maximum > totals->maximum) totals->maximum = part.maximum;
}

/* On the calling thread. */
static NOINLINE Totals sweep_serially(Sweeper *s, int64_t sample, Visit *visit, const void *settings, int step) {
  int64_t first = s->graphs.starts[sample], count = s->graphs.starts[sample + 1] - first, run = 4 * CHUNK_VARIABLES;
  Totals totals = {0};
  for (int64_t done = 0; done < count && !should_stop(run * VISIT_WORK); done += run) {
    int64_t length = count - done < run ? count - done : run;
    int64_t start = first + (step == FORWARD ? done : count - done - length);
    add_totals(&totals, visit_between(s, visit, settings, start, start + length, step));
  }
  return totals;
}

/* Visits all of a sample's variables. A visit may write only what belongs to its variable or to that variable's
 * factors. */
static NOINLINE Totals sweep_in_waves(Sweeper *s, int64_t sample, Visit *visit, const void *settings, int step,
                                      int is_light) {
  Waves *waves = s->waves[sample];
  if (!waves) return sweep_serially(s, sample, visit, settings, step);
  int workers = fmin(s->threads, waves->workers / (is_light ? LIGHT_VISIT_RATIO : 1));
  Sweep sweep = {s, waves, visit, settings, step, waves->backoff || !workers ? 1 : workers, 0};
  int was_contended = run_in_stages(visit_task, &sweep, waves->count, sweep.workers);
  if (waves->backoff) waves->backoff--;
  else if (was_contended) waves->backoff = waves->last_backoff = fmin(4 * waves->last_backoff + 1, MAX_BACKOFF);
  else waves->last_backoff /= 2;
  Totals totals = {0};
  for (int64_t chunk = 0; chunk < waves->starts[waves->count]; chunk++) add_totals(&totals, waves->chunk_totals[chunk]);
  return totals;
}

#endif
