/* The bodies of the functions that the header declares.
 *
 * Whatever one of them hands to the caller starts just after a `Block` that points to all of its memory. */
#ifndef EBM_STANDALONE_ENTRIES_H
#define EBM_STANDALONE_ENTRIES_H

#include <errno.h>

#include "answers.h"
#include "weights.h"

static Call start_call(const void *model, Error *error) {
  if (error) error->message[0] = 0;
  return (Call){.model = model, .most_bytes = (double)(MOST_BYTES), .error = error};
}

/* Zeros for the items that the caller gets, or NULL. */
static void *new_handle(Call *call, Memory *memory, i64 count, size_t size) {
  Block *owner = take_filled(call, memory, (double)count * (double)size + sizeof(Block), 1, 0);
  return owner ? owner + 1 : NULL;
}

/* Frees the call's memory, but for that of the `handle`. Returns that, or NULL after an error. */
static void *end_call(Call *call, Memory *owned, void *handle) {
  if (handle && !call->status) ((Block *)handle)[-1].before = owned->newest, owned->newest = NULL;
  free_blocks(call->scratch.newest), free_blocks(call->results.newest);
  return call->status ? NULL : handle;
}

static void release(void *handle) {
  if (handle) free_blocks(((Block *)handle)[-1].before);
}

static int require_pointer(Call *call, const void *pointer, const char *name) {
  return pointer ? !call->status : fail(call, INPUT_IS_BAD, "%s is NULL", name);
}

static void *open_bytes(Call *call, const void *bytes, size_t size) {
  call->most_bytes = (double)(SIZE_MAX / 2);
  if (!require_pointer(call, bytes, "the weights' address")) return NULL;
  Model *model = new_handle(call, &call->scratch, 1, sizeof(Model));
  if ((call->model = model) && read_weights(call, model, SECTIONS, bytes, size)) prepare_model(call, model);
  return end_call(call, &call->scratch, model);
}

static void *open_path(Call *call, const char *path) {
  if (!require_pointer(call, path, "the path")) return NULL;
  FILE *file = fopen(path, "rb");
  if (!file) return fail(call, WEIGHTS_ARE_BAD, "%s: cannot open it (errno %d)", path, errno), NULL;
  unsigned char *bytes = WEIGHTS_BYTES < SIZE_MAX / 2 ? malloc((size_t)WEIGHTS_BYTES + 1) : NULL;
  const size_t size = bytes ? fread(bytes, 1, (size_t)WEIGHTS_BYTES + 1, file) : 0;
  if (!bytes) fail(call, MEMORY_IS_SHORT, "there is not enough memory");
  if (ferror(file)) fail(call, WEIGHTS_ARE_BAD, "%s: cannot read it", path);
  fclose(file);
  void *model = open_bytes(call, bytes, size);
  free(bytes);
  return model;
}

static int open_query(Call *call, const Input *input, Graph *graph, int wants_spans) {
  return require_pointer(call, call->model, "the model") && require_pointer(call, input, "the input") &&
         read_sample(call, input) && open_graph(call, graph, wants_spans);
}

static Answer *best_answers(Call *call, const Input *input, size_t wanted, size_t *count) {
  Graph graph = {.call = call};
  Configurations found = {NULL, 0, 0};
  Answer *answers = NULL;
  if (!wanted) fail(call, INPUT_IS_BAD, "k is 1 or more");
  if (open_query(call, input, &graph, 0) &&
      find_best(&graph, wanted < LONGEST_AXIS ? (i64)wanted : LONGEST_AXIS, &found))
    answers = new_handle(call, &call->results, found.count, sizeof(Answer));
  for (i64 n = 0; answers && n < found.count; n++) write_answer(call, found.at + n, answers + n);
  if (count) *count = call->status ? 0 : (size_t)found.count;
  return end_call(call, &call->results, answers);
}

/* Opens the graph and solves it. Returns the free energy, or NaN after an error. */
static double soft_minimum(Call *call, const Input *input, Graph *graph, double beta) {
  if (!(beta >= 1e-30 && (beta <= 1e30 || beta == INF))) fail(call, INPUT_IS_BAD, "beta is from 1e-30 to 1e30, or inf");
  const double value = open_query(call, input, graph, 0) ? solve(graph, beta) : INF;
  if (value == INF) refuse_impossible(call);
  return call->status ? NAN : value;
}

static double free_energy_of(Call *call, const Input *input, double beta) {
  Graph graph = {.call = call};
  const double value = soft_minimum(call, input, &graph, beta);
  return end_call(call, NULL, NULL), value;
}

static Marginals *marginals_of(Call *call, const Input *input, double beta) {
  Graph graph = {.call = call};
  const double value = soft_minimum(call, input, &graph, beta);
  Marginals *marginals = call->status ? NULL : new_handle(call, &call->results, 1, sizeof(Marginals));
  if (marginals) MEMBER(double, marginals, FREE_ENERGY_OFFSET) = value, write_marginals(&graph, marginals);
  return end_call(call, &call->results, marginals);
}

#if TAGGED >= 0
static Span *spans_of(Call *call, const Input *input, size_t *count) {
  Graph graph = {.call = call};
  Configurations found = {NULL, 0, 0};
  Span *spans = NULL;
  i64 kept = 0;
  if (open_query(call, input, &graph, 1) && find_best(&graph, 1, &found))
    spans = new_handle(call, &call->results, call->variables[TAGGED].count, sizeof(Span));
  for (i64 at = 0; spans && at < call->variables[TAGGED].count; at++) {
    const int32_t *tags = found.at->values[TAGGED].at;
    if (at && continues(tags[at - 1], tags[at])) spans[kept - 1].stop++;
    else if (TAGS[tags[at]].kind >= 0) spans[kept++] = (Span){(size_t)at, (size_t)at + 1, TAGS[tags[at]].kind, 0};
  }
  if (kept && solve(&graph, 1) < INF) weigh_spans(&graph, spans, kept);
  for (i64 n = 0; n < kept; n++) spans[n].probability = real_minimum(spans[n].probability, 1);
  if (count) *count = call->status ? 0 : (size_t)kept;
  return end_call(call, &call->results, spans);
}
#endif

#endif
