/* The buckets of bucket elimination for a group of samples, as elimination_schedule.py lays them out, and the sum of a
 * bucket's tables.
 *
 * That sum is never in memory. A thread makes it for one entry of the bucket's message and CHUNK values of its
 * variable. LAYERS is 1, or 2 to exclude the `avoided` labels. Then layer 0 is for the configurations that agree with
 * those so far, and layer 1 for those that have differed. A message is [LAYERS, size], and the answer is in the last
 * layer. */
#ifndef EBM_ELIMINATION_TABLES_CUH
#define EBM_ELIMINATION_TABLES_CUH

#include "elimination_configurations.cuh"

#define EACH_VALUE(j) _Pragma("unroll") for (int j = 0; j < CHUNK; j++)
#define EACH_LAYER(layer) _Pragma("unroll") for (int layer = 0; layer < LAYERS; layer++)

/* A node of a junction tree. It adds up its inputs and eliminates `variable`, which has `values` values, and whose
 * unary energies begin at energies[unary_at]. */
struct Bucket {
  i64 sample, variable, values, unary_at; /* `variable` is -1 at a root, which has one value */
  i64 size, message_at; /* its message's entries, and the entries of those before it, in one layer */
  i64 lanes, threads;                       /* `lanes` neighbouring threads share an entry */
  i64 first_factor, first_child, input_end; /* in `inputs` */
  i64 first_axis, axis_end; /* its message's axes, in `axes` */
  /* The number of its variable's mini-buckets; the next of them, or -1; and whether this is not the first. */
  i64 mini_buckets, next_mini_bucket, is_later_mini_bucket;
  i64 is_top; /* no bucket has it as an input */
};

/* One of the tables that a bucket adds up: a factor, or a child's message. */
struct Input {
  i64 source;           /* the factor, or the child's bucket */
  i64 message_at, size; /* of a child */
  i64 step;             /* the stride of the bucket's variable */
  i64 first_run, run_end; /* in `runs` */
  i64 is_contended; /* many entries of the bucket's message read each of its entries */
};

/* Axes that are adjacent both in a message and in an input, taken as one. For an entry of the message, they add
 * entry / divisor % modulus * stride to the index in the input. `modulus` is 0, for none, if they are the message's
 * first. */
struct AxisRun {
  i64 divisor, modulus, stride;
};

struct Axis {
  i64 variable, stride;
};

/* Integers that are ordered like the energies they stand for, since atomicMin takes no others. */
#if EBM_DOUBLE
typedef i64 ordered;
INLINE ordered flipped(ordered bits) { return bits < 0 ? bits ^ 0x7fffffffffffffffLL : bits; }
INLINE ordered as_ordered(real energy) { return flipped(__double_as_longlong(energy)); }
INLINE real as_energy(ordered number) { return __longlong_as_double(flipped(number)); }
#else
typedef i32 ordered;
INLINE ordered flipped(ordered bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
INLINE ordered as_ordered(real energy) { return flipped(__float_as_int(energy)); }
INLINE real as_energy(ordered number) { return __int_as_float(flipped(number)); }
#endif

/* The junction trees of all samples. Sums stay small, and so keep their digits, because each bucket's floor is
 * subtracted from its variable's unary energies, and its shift from its message when that is read. Both are added up
 * separately, in double. */
struct Forest {
  const Bucket *buckets;
  const Input *inputs;
  const AxisRun *runs;
  const Axis *axes;
  /* Each bucket's first thread; the first bucket of each step, whose buckets run in parallel; and the first step of
   * each track, whose steps run in turn. */
  const i64 *first_threads, *steps, *tracks;
  const real *energies, *weights;
  const i64 *factor_at; /* in `energies`, each factor's first entry that agrees with the clamped labels */
  const i8 *avoided;   /* null, or marks on values, like the unary energies: a configuration needs one unmarked */
  const i8 *minimised; /* null, or the variables that take a minimum whatever beta is */
  real beta;
  real *messages;
  real *floors;    /* for each bucket, the minimum of its variable's unary energies */
  ordered *shifts; /* for each bucket, the minimum of its message */
};

#define FOREST_PARAMETERS                                                                                   \
  const i64 *buckets, const i64 *inputs, const i64 *runs, const i64 *axes, const i64 *first_threads,        \
      const i64 *steps, const i64 *tracks, const real *energies, const real *weights, const i64 *factor_at, \
      const i8 *avoided, const i8 *minimised, double beta, real *messages, real *floors, ordered *shifts
#define THE_FOREST                                                                                           \
  {(const Bucket *)buckets, (const Input *)inputs, (const AxisRun *)runs, (const Axis *)axes, first_threads, \
   steps, tracks, energies, weights, factor_at, avoided, minimised, (real)beta, messages, floors, shifts}

INLINE real min_of(real a, real b) { return a < b ? a : b; }
INLINE real finite_or_zero(real energy) { return energy < INF ? energy : 0; }

/* `boltzmann`, but 1 for the minimum even where beta is inf. */
INLINE real relative_probability(real energy, real minimum, real beta) {
  return energy <= minimum ? (real)(energy < INF) : boltzmann(energy, minimum, beta);
}

/* A variable with n mini-buckets is summed n times, at n times beta. By Hoelder's inequality that bounds the one sum
 * (weighted mini-buckets, Liu and Ihler 2011). */
INLINE real beta_of(const Forest &forest, const Bucket &bucket) {
  if (forest.minimised && (bucket.variable < 0 || forest.minimised[bucket.variable])) return INF;
  return forest.beta * (int)bucket.mini_buckets;
}

INLINE bool differs_from_avoided(const Forest &forest, const Bucket &bucket, int value) {
  return bucket.variable >= 0 && value < bucket.values && !forest.avoided[bucket.unary_at + value];
}

template <class Index> INLINE i64 offset_by_runs(const Forest &forest, const Input &input, Index entry) {
  i64 offset = 0;
  for (const AxisRun *run = forest.runs + input.first_run; run < forest.runs + input.run_end; run++) {
    Index digits = run->divisor > 1 ? entry / (Index)run->divisor : entry;
    offset += (i64)(run->modulus ? digits % (Index)run->modulus : digits) * run->stride;
  }
  return offset;
}

/* Where an entry of the bucket's message reads an input, for the value 0. Dividing is far quicker in 32 bits. */
INLINE i64 offset_in(const Forest &forest, const Bucket &bucket, const Input &input, i64 entry) {
  return bucket.size >> 32 ? offset_by_runs(forest, input, entry) : offset_by_runs(forest, input, (unsigned)entry);
}

/* The values first, first + stride, ... of a variable: at most CHUNK of them, and all below `end`. */
struct Chunk {
  int first, stride, end;
  __device__ int value(int j) const { return first + j * stride; }
  __device__ bool has(int j) const { return value(j) < end; }
};

/* One entry of a child's message in both layers: their sum in the semiring, and how far each lies above that. */
struct Layers {
  real either, agrees, differs;
};

INLINE Layers layers_at(const real *message, i64 size, real shift, real beta) {
  real agrees = message[0] - shift, differs = message[size] - shift, either = soft_min(agrees, differs, beta);
  return {either, agrees - finite_or_zero(either), differs - finite_or_zero(either)};
}

struct Sums {
  real energies[LAYERS][CHUNK]; /* inf beyond the chunk's end */
  real to_differ[CHUNK];        /* with two layers: the part of the last that is the cost of differing */
};

/* The sum of bucket `number`'s tables, for one entry of its message and a chunk of values. */
INLINE Sums sums_at(const Forest &forest, i64 number, i64 entry, Chunk chunk, real beta) {
  const Bucket &bucket = forest.buckets[number];
  Sums sums;
  real energy[CHUNK], to_agree[CHUNK];
  real floor = finite_or_zero(forest.floors[number]), share = (real)1 / (int)bucket.mini_buckets;
  EACH_VALUE(j) {
    energy[j] = chunk.has(j) ? 0 : INF, to_agree[j] = 0, sums.to_differ[j] = INF;
    if (chunk.has(j) && bucket.variable >= 0)
      energy[j] = (forest.energies[bucket.unary_at + chunk.value(j)] - floor) * share;
  }
  for (i64 n = bucket.first_factor; n < bucket.first_child; n++) {
    const Input &input = forest.inputs[n];
    const real *table = forest.energies + forest.factor_at[input.source] + offset_in(forest, bucket, input, entry);
    real weight = forest.weights ? forest.weights[input.source] : 1;
    EACH_VALUE(j) if (chunk.has(j)) energy[j] += weight * __ldg(table + chunk.value(j) * input.step);
  }
  for (i64 n = bucket.first_child; n < bucket.input_end; n++) {
    const Input &input = forest.inputs[n];
    const real *message = forest.messages + LAYERS * input.message_at + offset_in(forest, bucket, input, entry);
    real shift = finite_or_zero(as_energy(forest.shifts[input.source]));
    EACH_VALUE(j) if (chunk.has(j)) {
      if (LAYERS == 1) {
        energy[j] += message[chunk.value(j) * input.step] - shift;
      } else { /* Either an earlier child has differed, or this one is the first. */
        Layers child = layers_at(message + chunk.value(j) * input.step, input.size, shift, beta);
        sums.to_differ[j] = soft_min(sums.to_differ[j], to_agree[j] + child.differs, beta);
        energy[j] += child.either, to_agree[j] += child.agrees;
      }
    }
  }
  EACH_VALUE(j) {
    if (LAYERS == 2 && differs_from_avoided(forest, bucket, chunk.value(j))) to_agree[j] = INF, sums.to_differ[j] = 0;
    sums.energies[0][j] = LAYERS == 1 ? energy[j] : energy[j] + to_agree[j];
    if (LAYERS == 2) sums.energies[LAYERS - 1][j] = energy[j] + sums.to_differ[j];
  }
  return sums;
}

#endif
