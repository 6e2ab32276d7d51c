/* Puts a standalone library through what it must survive: damaged weights, memory that runs out, and several threads.
 *
 * The including text defines LIB(name), which adds the library's prefix, a SAMPLE, and perhaps HAS_SPANS. Link it with
 * --wrap=malloc. It takes the weights file, the number of mutations and a seed, and prints how many mutations loaded. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))
enum { NO_MEMORY = 3, BAD_WEIGHTS = 4, STAMP_BYTES = 16, THREADS = 4 };

static long mallocs_left = -1; /* before one fails; negative for never */
void *__real_malloc(size_t);
void *__wrap_malloc(size_t size) { return mallocs_left >= 0 && !mallocs_left-- ? NULL : __real_malloc(size); }

static uint64_t state = 88172645463325252u; /* of Marsaglia's xorshift */
static uint64_t random_below(uint64_t stop) {
  return state ^= state << 13, state ^= state >> 7, state ^= state << 17, state % stop;
}

static void repair_checksum(unsigned char *bytes, size_t size) {
  uint32_t crc = 0xFFFFFFFFu;
  for (size_t n = 0; n < size - 4; n++) {
    crc ^= bytes[n];
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
  }
  for (int n = 0; n < 4; n++) bytes[size - 4 + n] = (unsigned char)(~crc >> 8 * n);
}

/* Asks every query, and adds up some of the results. Returns the last status that is not 0, or 0. */
static int ask(const LIB(model) *model, const LIB(input) *input, double *sum) {
  LIB(answer) *answers;
  LIB(probabilities) *marginals;
  LIB(error) error;
  size_t count;
  int worst = 0, status;
  for (size_t k = 1; k <= 3; k += 2) {
    if ((status = LIB(nbest)(model, input, k, &answers, &count, &error))) worst = status;
    REQUIRE(status ? !answers && !count && error.message[0] : answers && count && !error.message[0]);
    if (answers) *sum += answers[count - 1].energy, LIB(free)(answers);
  }
  if ((status = LIB(marginals)(model, input, 1, &marginals, NULL))) worst = status;
  if (marginals) *sum += marginals->free_energy, LIB(free)(marginals);
#ifdef HAS_SPANS
  LIB(span) *spans;
  if ((status = LIB(spans)(model, input, &spans, &count, NULL))) worst = status;
  while (count--) *sum += spans[count].probability + (double)strlen(LIB(kinds)[spans[count].kind]);
  LIB(free)(spans);
#endif
  return worst;
}

typedef struct {
  const LIB(model) *model;
  const LIB(input) *input;
  double sum;
} Job;

static void *work(void *argument) {
  Job *job = argument;
  for (int n = 0; n < 10; n++) REQUIRE(!ask(job->model, job->input, &job->sum));
  return NULL;
}

static void share_among_threads(const LIB(model) *model, const LIB(input) *input) {
  pthread_t threads[THREADS];
  Job alone = {model, input, 0}, jobs[THREADS];
  for (int n = 0; n < THREADS; n++) jobs[n] = alone, REQUIRE(!pthread_create(threads + n, NULL, work, jobs + n));
  work(&alone);
  for (int n = 0; n < THREADS; n++) pthread_join(threads[n], NULL), REQUIRE(jobs[n].sum == alone.sum);
}

/* Fails the first allocation, then the second, and so on until a run has needed no more. */
static void run_out_of_memory(const char *path, const LIB(input) *input) {
  for (long allowed = 0, status = NO_MEMORY; status; allowed++) {
    LIB(model) *model;
    double sum = 0;
    mallocs_left = allowed;
    if (!(status = LIB(load)(path, &model, NULL))) status = ask(model, input, &sum);
    REQUIRE(status == (mallocs_left < 0 ? NO_MEMORY : 0));
    mallocs_left = -1, LIB(free)(model);
  }
}

/* Most mutations get the right checksum, as a hostile file would. */
static long mutate(const unsigned char *weights, size_t size, long rounds, const LIB(input) *input) {
  static const unsigned char edges[] = {0, 1, 2, 0x7F, 0x80, 0xC3, 0xF0, 0xFF};
  long loaded = 0;
  for (long round = 0; round < rounds; round++) {
    const int is_cut = round % 16 == 0, is_repaired = round % 16 > 1;
    const size_t length = is_cut ? random_below(size) : size;
    unsigned char *copy = memcpy(malloc(length + !length), weights, length);
    for (uint64_t left = is_cut ? 0 : is_repaired ? 1 + random_below(4) : 1; left; left--) {
      unsigned char *byte = copy + (is_repaired ? STAMP_BYTES + random_below(size - STAMP_BYTES) : random_below(size));
      const uint64_t way = is_repaired ? random_below(3) : 0;
      if (way == 0) *byte ^= 1 << random_below(8);
      else *byte = way == 1 ? edges[random_below(8)] : byte[-1 - (int)random_below(4)];
    }
    if (is_repaired) repair_checksum(copy, size);
    LIB(model) *model;
    double sum = 0;
    const int status = LIB(load_memory)(copy, length, &model, NULL);
    REQUIRE(status ? status == BAD_WEIGHTS && !model : is_repaired);
    free(copy);
    if (model) ask(model, input, &sum), LIB(free)(model), loaded++;
  }
  return loaded;
}

int main(int argc, char **argv) {
  static unsigned char weights[1 << 20];
  const LIB(input) input = SAMPLE;
  LIB(model) *model;
  FILE *file = argc == 4 ? fopen(argv[1], "rb") : NULL;
  REQUIRE(file && !LIB(load)(argv[1], &model, NULL));
  const size_t size = fread(weights, 1, sizeof weights, file);
  fclose(file);
  state += 0x9E3779B97F4A7C15u * strtoull(argv[3], NULL, 10);
  share_among_threads(model, &input);
  LIB(free)(model);
  run_out_of_memory(argv[1], &input);
  printf("%ld\n", mutate(weights, size, atol(argv[2]), &input));
  return 0;
}
