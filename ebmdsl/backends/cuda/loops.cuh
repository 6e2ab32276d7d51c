/* What generated CUDA loops call. They are built without contraction into fused multiply-adds, since a backward pass
 * may compute a value again and compare it with the stored one. */
#include "common.cuh"
#include "../elementwise.h"

INLINE real real_exp(real x) { return EXP(x); }
INLINE real real_log(real x) { return LOG(x); }
INLINE real real_tanh(real x) { return OF_REALS(tanh)(x); }
INLINE real real_softplus(real x) { return real_relu(x) + LOG1P(EXP(-real_abs(x))); }
INLINE real real_logaddexp(real a, real b) { return real_maximum(a, b) + LOG1P(EXP(a == b ? 0 : -real_abs(a - b))); }

INLINE real real_sigmoid(real x) {
  real small = EXP(-real_abs(x));
  return (x >= 0 ? 1 : small) / (1 + small);
}

/* Takes the index of the innermost loop out of a row-major position. */
INLINE i64 take_index(i64 &position, i64 extent) {
  i64 index = position % extent;
  position /= extent;
  return index;
}

/* Finds the sample that a row belongs to, and leaves the row's number within it. */
INLINE i64 take_sample(i64 &row, const i64 *starts, i64 samples) {
  i64 low = 0;
  for (i64 high = samples; high - low > 1;) {
    i64 middle = (low + high) / 2;
    if (starts[middle] <= row) low = middle;
    else high = middle;
  }
  row -= starts[low];
  return low;
}

/* The last parameters of every nest, which loops.py chooses. A team of `team` neighbouring threads takes a turn, and
 * shares its inner loops. It is a power of two: part of a warp, or the whole block. `parts` teams share a turn whose
 * value is one long reduction, and each stores its own result. A scatter first adds up in `copies` copies of its result
 * in shared memory, unless that is 0. */
#define LAUNCH_PARAMETERS i32 team, i32 parts, i32 copies
#define MOST_THREADS 256
#define NEST KERNEL __launch_bounds__(MOST_THREADS)

INLINE i64 thread_number() { return blockIdx.x * (i64)blockDim.x + threadIdx.x; }

/* A grid-stride loop with a team for each of `count` turns, `parts` times over. All threads of a warp make the same
 * number of rounds, since they shuffle together. Those left over repeat a turn, and store nothing. */
#define FOR_EACH_TURN(turn, count)                                            \
  for (Turn turn(thread_number() / team, (count), team, parts); turn.is_due(); \
       turn.slot += (i64)gridDim.x * blockDim.x / team)

struct Turn {
  i64 slot, count, slots;
  i32 team;

  __device__ Turn(i64 slot, i64 count, i32 team, i32 parts) : slot(slot), count(count), slots(count * parts), team(team) {}
  __device__ bool is_due() const { return slot - threadIdx.x % WARP / team < slots; }
  __device__ i64 number() const { return slot < count ? slot : slot % count; }
  __device__ bool stores() const { return slot < slots && threadIdx.x % team == 0; }
};

/* Some threads that share a loop: there are `size` of them, a power of two, and this one is number `rank`. */
struct Sharers {
  i64 rank, size;
};

INLINE Sharers team_of(i32 team) { return {threadIdx.x % team, team}; }

/* All the teams of a turn. With several parts, the grid has a team for each, so a thread's part never changes. */
INLINE i64 part_of(i64 count, i32 team, i32 parts) { return parts > 1 ? thread_number() / team / count % parts : 0; }
INLINE Sharers teams_of(i64 count, i32 team, i32 parts) {
  return {part_of(count, team, parts) * team + threadIdx.x % team, (i64)team * parts};
}

/* Divides some threads between a loop and the one inside it. The outer takes as many as its extent can use, so a sum over
 * one long sample is shared as well as one over many short ones. */
struct Division {
  Sharers outer, inner;
};

INLINE Division divide(Sharers all, i64 extent) {
  i64 inner = all.size;
  while (inner > 1 && all.size < extent * inner) inner /= 2;
  return {{all.rank / inner, all.size / inner}, {all.rank % inner, inner}};
}

/* Combines the `x` of a team's threads, always in the same order, and gives each of them the result. */
template <class T, class Combine> INLINE T team_reduce(T x, i32 team, Combine combine) {
  for (i32 step = 1; step < team && step < WARP; step *= 2) x = combine(x, __shfl_xor_sync(FULL_MASK, x, step));
  if (team <= WARP) return x;
  __shared__ T of_warps[MOST_THREADS / WARP];
  __syncthreads();
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = x;
  __syncthreads();
  x = of_warps[0];
  for (i32 warp = 1; warp < team / WARP; warp++) x = combine(x, of_warps[warp]);
  return x;
}

template <class T> INLINE T team_sum(T x, i32 team) {
  return team_reduce(x, team, [](T a, T b) { return a + b; });
}

template <class T> INLINE T team_min(T x, i32 team) {
  return team_reduce(x, team, [](T a, T b) { return a < b || a != a ? a : b; });
}

INLINE void add_atomically(float *entry, float x) { atomicAdd(entry, x); }
INLINE void add_atomically(double *entry, double x) { atomicAdd(entry, x); }
INLINE void add_atomically(i64 *entry, i64 x) { atomicAdd((u64 *)entry, (u64)x); }

/* The result of a scatter. Where many turns meet in few entries, each block adds up its own in shared memory, in the
 * 8-byte type `Sum`, with neighbouring threads in different copies. So few atomic additions contend for an entry, and
 * few round. All of a block's threads must make it, and call `finish`. */
template <class T, class Sum> struct Scatter {
  T *result;
  Sum *sums;
  i64 size;
  i32 copies;

  __device__ Scatter(T *result, i64 size, i32 copies) : result(result), size(size), copies(copies) {
    DYNAMIC_SHARED(memory);
    sums = (Sum *)memory;
    if (!copies) return;
    for (i32 at = threadIdx.x; at < size * copies; at += blockDim.x) sums[at] = 0;
    __syncthreads();
  }

  __device__ void add(i64 entry, T x) {
    if (x == 0) return;
    if (copies) add_atomically(sums + entry * copies + (threadIdx.x & (copies - 1)), (Sum)x);
    else add_atomically(result + entry, x);
  }

  __device__ void finish() {
    if (!copies) return;
    __syncthreads();
    for (i32 entry = threadIdx.x; entry < size; entry += blockDim.x) {
      Sum sum = 0;
      for (i32 copy = 0; copy < copies; copy++) sum += sums[entry * copies + copy];
      if (sum != 0) add_atomically(result + entry, (T)sum);
    }
  }
};
