/* What a structure defines in C, so that its models run in one native call; see `Plan.native_solver`.
 *
 * The structure's header defines the structs and functions that are only declared here, and is built together with
 * runtime/native/driver.h. All memory comes from `scratch`, and lasts until the driver turns to other samples.
 *
 * The energy and each cost are sums of terms. A term reads a variable in each of its slots, and has a table of energies
 * for each instance, a place where it applies. A problem is a weighted sum of such tables. */
#ifndef EBM_NATIVE_SOLVER_H
#define EBM_NATIVE_SOLVER_H

#include "layout.h"

/* The configurations that a query counts: all, those that agree with the given labels, or those that do not; the
 * end of a Markov chain; or the labels with one of them changed. */
enum { QUERY_ALL, QUERY_TRUTH, QUERY_WRONG, QUERY_SAMPLES, QUERY_FLIPS };

/* One term's energies for a group of samples. They are finite or +inf. */
typedef struct {
  int64_t arity, is_shared, instances;
  int64_t entries;                /* of `values` */
  const int64_t *variables;       /* [arity] */
  const int64_t *lags;            /* [arity]: on a chain, how far each slot's element lies before the last one's */
  const int64_t *samples;         /* [instances] */
  const int64_t *const *elements; /* [arity][instances], row-major within the sample */
  const real *values;             /* [instances, a label for each slot], without the first axis if it is shared */
  real *cotangent;                /* the gradient for `values`; NULL while it is 0 */
  void *kept;                     /* for the structure, from one problem to the next; NULL at first */
  /* The rest is for compact tables. With a stencil, `samples` and `elements` are NULL. */
  const real *weights;    /* NULL, or each instance's multiple of the shared `values`; all of them finite */
  real *weight_cotangent; /* like `cotangent` */
  /* NULL, or by sample: each loop's extent; and then for each slot its first element and its step in each loop. */
  const int64_t *const *stencil;
  const int64_t *firsts; /* with a stencil, [samples + 1]: each sample's first instance */
  int64_t loops;
} Table;

/* A solver defines this as 1 to get stencils and weights as they are, and not listed and multiplied out. */
static const int TAKES_COMPACT_TABLES;

/* Sets a sample's part of `elements`, [instances], to what a stencil reads in one slot. */
static void list_stencil_slot(const Table *table, int64_t sample, int64_t slot, int64_t *elements) {
  const int64_t *const *reads = table->stencil + table->loops + slot * (1 + table->loops);
  if (table->firsts[sample] == table->firsts[sample + 1]) return;
  *(elements += table->firsts[sample]) = reads[0][sample];
  for (int64_t loop = table->loops, length = 1; loop--; length *= table->stencil[loop][sample])
    for (int64_t at = length, end = length * table->stencil[loop][sample]; at < end; at++)
      elements[at] = elements[at - length] + reads[1 + loop][sample];
}

enum { ADDRESS_WANTED = 1 };

/* The address in `slot`, of a function that Python builds on first use; 0 if that failed. The Python object `builder`
 * is called to fill the slots that are marked as wanted. */
static __attribute__((unused)) uintptr_t address_on_demand(uint64_t *slot, uint64_t builder) {
  uint64_t found = __atomic_load_n(slot, __ATOMIC_ACQUIRE);
  if (found <= ADDRESS_WANTED) {
    const int gil = interpreter->acquire_gil();
    if (!*slot) *slot = ADDRESS_WANTED;
    found = call_python((void *)(uintptr_t)builder) ? *slot : 0;
    interpreter->release_gil(gil);
  }
  return found > ADDRESS_WANTED ? (uintptr_t)found : 0;
}

typedef struct {
  Table *table;
  real scale;
  int has_gradient;
} Summand;

/* A result whose length only the solver knows. Its memory comes from `realloc`, and the driver's caller frees it. */
typedef struct {
  int64_t length, capacity;
  union {
    char *bytes;
    int64_t word; /* so that Python can hold a list as three of those */
  };
} List;

/* Makes a list longer. Returns its new part, which is not initialised. */
static __attribute__((unused)) void *extend(Scratch *scratch, List *list, int64_t bytes) {
  if (list->length + bytes >= list->capacity) {
    const int64_t capacity = list->length + bytes + list->capacity + 1;
    char *larger = realloc(list->bytes, capacity);
    if (!larger) longjmp(*scratch->failure, 1);
    list->bytes = larger, list->capacity = capacity;
  }
  return list->bytes + (list->length += bytes) - bytes;
}

/* For a solver with a `NativeSolver.route`, which Python makes for the batch and its queries. */
typedef struct {
  const void *route;
  const int64_t *samples; /* the number in the batch of each sample at hand */
  int64_t query;          /* the number of the query that `reduce` is given */
  int is_oracle;          /* so that Python does not see the call, unless it is declined */
} Routing;

/* What a structure such as a lattice has beside the terms. */
typedef struct {
  const Routing *routing;
  void *session; /* the driver's, for native_surface.h */
  Table *tables; /* the energy's extra tables, of which only `entries`, `values` and `cotangent` count */
  double scale;  /* the energy's multiple in the problem */
  /* The results of `NativeSolver.measure`, and their lengths. The first has each sample's `Plan.run_length` for
   * a minimum. */
  const int64_t *const *measures, *lengths;
  /* NULL, or two for each of `NativeSolver.lists`. A minimum that is not differentiable adds each sample's number of
   * items to the first, and those items to the second, as int32. `find_marginals` adds shapes, and reals. */
  List *lists;
  /* If an output is a sequence: its given labels end to end, and each sample's number. A missing one is just -1. */
  const int64_t *sequence, *sequence_lengths;
} Extras;

typedef struct Problem Problem;
typedef struct Pass Pass; /* what a query leaves for its gradient */

/* `settings` are the plan's own numbers, such as the addresses of its kernels. NULL leaves it to Python. */
static Problem *open_problem(Scratch *scratch, const uint64_t *settings, const Layout *layout, const Summand *summands,
                             int64_t count, const Extras *extras);

/* Sets each sample's soft minimum in `values`, and for beta = inf its best configuration in `labels`, by position.
 * `labels` must start as zeros. A value of NaN leaves it to Python. Returns NULL if memory ran out or the user
 * interrupted. */
static Pass *reduce(Problem *problem, int64_t over, double beta, int is_differentiable, double *values,
                    int32_t *labels);

/* Adds the gradient of a query's values, times a weight for each sample, to the problem's. Returns 0 on failure. */
static int reduce_backward(Problem *problem, const Pass *pass, const double *weights);

/* Adds the problem's gradient to the `cotangent` of each summand that `has_gradient`. It may be called only once. */
static void add_cotangents(Problem *problem);

/* Sets `rows`, [positions, the layout's `widest`], to a query's marginals. Returns 0 on failure. */
static int find_marginals(Problem *problem, const Pass *pass, real *rows);

#endif
