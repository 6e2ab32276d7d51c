/* The part of CUDA that ebmdsl's kernels may use, for g++. build.py rewrites `__global__`, `__launch_bounds__` and
 * `__shared__`. Standard headers would slow the build down, and NVRTC has none either. */
#pragma once
#include "runtime.h"

#define __device__
#define __host__
#define __constant__ const
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define DYNAMIC_SHARED(name) unsigned char *const &name = emu::dynamic_shared

typedef unsigned long size_t;
constexpr int warpSize = 32;
extern "C" int printf(const char *, ...);

#define EMU_VECTORS(name, T)                                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                        \
  struct alignas(16) name##4 { T x, y, z, w; };                             \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(float, float)
EMU_VECTORS(double, double)
EMU_VECTORS(int, int)

namespace emu {

template <class To, class From> inline To bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T> struct Type {
  static constexpr Parameter code{0, '?', 0};
};
template <class T> struct Type<const T> : Type<T> {};
template <class T> struct Type<volatile T> : Type<T> {};
template <class T> struct Type<T *> {
  static constexpr Parameter code{1, Type<T>::code.kind, Type<T>::code.size};
};
#define EMU_TYPE(T, kind, size) template <> struct Type<T> { static constexpr Parameter code{0, kind, size}; };
EMU_TYPE(bool, 'b', 1) EMU_TYPE(char, 'i', 1) EMU_TYPE(signed char, 'i', 1) EMU_TYPE(unsigned char, 'u', 1)
EMU_TYPE(short, 'i', 2) EMU_TYPE(unsigned short, 'u', 2) EMU_TYPE(int, 'i', 4) EMU_TYPE(unsigned, 'u', 4)
EMU_TYPE(long long, 'i', 8) EMU_TYPE(unsigned long long, 'u', 8) EMU_TYPE(float, 'f', 4) EMU_TYPE(double, 'f', 8)
EMU_TYPE(float2, 'f', 4) EMU_TYPE(float4, 'f', 4) EMU_TYPE(double2, 'f', 8) EMU_TYPE(double4, 'f', 8)
EMU_TYPE(int2, 'i', 4) EMU_TYPE(int4, 'i', 4)

template <int... at> struct Positions {};
template <int count, int... at> struct Count : Count<count - 1, count - 1, at...> {};
template <int... at> struct Count<0, at...> : Positions<at...> {};

template <auto kernel> struct Entry;
template <class... P, void (*kernel)(P...)> struct Entry<kernel> {
  static constexpr Parameter parameters[] = {Type<P>::code..., {}};
  template <int... at> __attribute__((no_sanitize("address", "undefined")))
  static void call(const Word *arguments, Positions<at...>) { kernel(*(const P *)(arguments + at)...); }
  static void run(const Word *arguments) { call(arguments, Count<sizeof...(P)>()); }
  static constexpr Kernel described(int most_threads = 1024, int = 0) {
    return {run, parameters, sizeof...(P), most_threads};
  }
};

enum Shuffle { INDEX, XOR, DOWN, UP };

template <Shuffle how, class T> inline auto shuffle(Site site, unsigned mask, T given, int by, int width = 32) {
  auto value = +given; /* narrow integers travel as int */
  static_assert(!Type<decltype(value)>::code.is_pointer, "CUDA shuffles only numbers");
  if (width < 1 || width > 32 || (width & (width - 1))) fail("line %d shuffles with a width of %d", site.line, width);
  int lane = threadIdx.x % 32, first = lane & -width, from;
  by &= 31;
  if (how == INDEX) from = first + by % width;
  if (how == XOR) from = (lane ^ by) < first + width ? lane ^ by : lane;
  if (how == DOWN) from = lane + by < first + width ? lane + by : lane;
  if (how == UP) from = lane - by >= first ? lane - by : lane;
  return bits<decltype(value)>(meet_warp(site, mask, bits<Word>(value))[from]);
}

inline unsigned ballot(Site site, unsigned mask, bool vote) {
  const Word *votes = meet_warp(site, mask, vote);
  unsigned all = 0;
  for (int lane = 0; lane < 32; lane++) all |= (unsigned)votes[lane] << lane;
  return all;
}

inline void sync_warp(Site site, unsigned mask = ~0u) { meet_warp(site, mask, 0); }

}  // namespace emu

#define EMU_SITE emu::Site{__COUNTER__, __LINE__}
#define __syncthreads() ((void)emu::meet_block(EMU_SITE, false))
#define __syncthreads_count(...) emu::meet_block(EMU_SITE, (__VA_ARGS__))
#define __syncthreads_or(...) int(emu::meet_block(EMU_SITE, (__VA_ARGS__)) != 0)
#define __syncthreads_and(...) int(emu::meet_block(EMU_SITE, !(__VA_ARGS__)) == 0)
#define __syncwarp(...) emu::sync_warp(EMU_SITE __VA_OPT__(,) __VA_ARGS__)
#define __shfl_sync(...) emu::shuffle<emu::INDEX>(EMU_SITE, __VA_ARGS__)
#define __shfl_xor_sync(...) emu::shuffle<emu::XOR>(EMU_SITE, __VA_ARGS__)
#define __shfl_down_sync(...) emu::shuffle<emu::DOWN>(EMU_SITE, __VA_ARGS__)
#define __shfl_up_sync(...) emu::shuffle<emu::UP>(EMU_SITE, __VA_ARGS__)
#define __ballot_sync(...) emu::ballot(EMU_SITE, __VA_ARGS__)
#define __any_sync(...) int(emu::ballot(EMU_SITE, __VA_ARGS__) != 0)
#define __all_sync(...) int(emu::ballot(EMU_SITE, __VA_ARGS__) == ~0u)
inline void __threadfence() {}
inline void __threadfence_block() {}

/* A thread is never interrupted, so these need no lock. The overloads are CUDA's: it adds no signed 64-bit numbers,
 * and takes no minimum of floats. */
#define EMU_ATOMIC(name, T, result) inline T name(T *at, T x) { T old = *at; *at = result; return old; }
#define EMU_ORDERED_ATOMICS(T)                                                               \
  EMU_ATOMIC(atomicMin, T, x < old ? x : old) EMU_ATOMIC(atomicMax, T, x > old ? x : old)    \
  EMU_ATOMIC(atomicOr, T, old | x) EMU_ATOMIC(atomicAnd, T, old & x)
#define EMU_INTEGER_ATOMICS(T)                                                               \
  EMU_ORDERED_ATOMICS(T) EMU_ATOMIC(atomicAdd, T, (T)((emu::Word)old + x)) EMU_ATOMIC(atomicExch, T, x) \
  inline T atomicCAS(T *at, T expected, T x) { T old = *at; if (old == expected) *at = x; return old; }
EMU_INTEGER_ATOMICS(int) EMU_INTEGER_ATOMICS(unsigned) EMU_INTEGER_ATOMICS(unsigned long long)
EMU_ORDERED_ATOMICS(long long)
EMU_ATOMIC(atomicAdd, float, old + x) EMU_ATOMIC(atomicAdd, double, old + x) EMU_ATOMIC(atomicExch, float, x)
EMU_ATOMIC(atomicInc, unsigned, old >= x ? 0 : old + 1)

template <class T> inline T __ldg(const T *at) { return *at; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (emu::Word)a * b >> 32; }
inline emu::Word __umul64hi(emu::Word a, emu::Word b) { return (unsigned __int128)a * b >> 64; }
#define EMU_CAST(name, To, From) \
  __attribute__((always_inline)) inline To name(From x) { return __builtin_bit_cast(To, x); }
EMU_CAST(__int_as_float, float, int) EMU_CAST(__float_as_int, int, float)
EMU_CAST(__uint_as_float, float, unsigned) EMU_CAST(__float_as_uint, unsigned, float)
EMU_CAST(__longlong_as_double, double, long long) EMU_CAST(__double_as_longlong, long long, double)

#define EMU_MATH(name, of_floats, of_doubles, arguments)                       \
  inline float name of_floats { return __builtin_##name##f arguments; }        \
  extern "C" float name##f of_floats noexcept;                                 \
  extern "C" double name of_doubles noexcept;
#define EMU_MATH1(name) EMU_MATH(name, (float x), (double x), (x))
#define EMU_MATH2(name) EMU_MATH(name, (float x, float y), (double x, double y), (x, y))
EMU_MATH1(exp) EMU_MATH1(exp2) EMU_MATH1(expm1) EMU_MATH1(log) EMU_MATH1(log2) EMU_MATH1(log1p) EMU_MATH1(sqrt)
EMU_MATH1(fabs) EMU_MATH1(floor) EMU_MATH1(ceil) EMU_MATH1(rint) EMU_MATH1(round) EMU_MATH1(trunc) EMU_MATH1(tanh)
EMU_MATH1(sin) EMU_MATH1(cos) EMU_MATH2(fmin) EMU_MATH2(fmax) EMU_MATH2(pow) EMU_MATH2(fmod) EMU_MATH2(copysign)
EMU_MATH(fma, (float x, float y, float z), (double x, double y, double z), (x, y, z))
EMU_MATH(ldexp, (float x, int power), (double x, int power), (x, power))
EMU_MATH(frexp, (float x, int *power), (double x, int *power), (x, power))
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline double __dadd_rn(double x, double y) { return x + y; }
template <class T> inline bool isnan(T x) { return __builtin_isnan(x); }
template <class T> inline bool isinf(T x) { return __builtin_isinf(x); }
template <class T> inline bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> inline T abs(T x) { return x < 0 ? -x : x; }

/* As in CUDA, an int and a long long together are ambiguous. */
#define EMU_EXTREMES(T, A, B) \
  inline T min(A a, B b) { return (T)a < (T)b ? a : b; } inline T max(A a, B b) { return (T)a > (T)b ? a : b; }
#define EMU_INTEGER_EXTREMES(T) \
  EMU_EXTREMES(T, T, T) EMU_EXTREMES(unsigned T, unsigned T, unsigned T) \
  EMU_EXTREMES(unsigned T, T, unsigned T) EMU_EXTREMES(unsigned T, unsigned T, T)
EMU_INTEGER_EXTREMES(int) EMU_INTEGER_EXTREMES(long) EMU_INTEGER_EXTREMES(long long)
#define EMU_REAL_EXTREMES(T, A, B) \
  inline T min(A a, B b) { return fmin((T)a, (T)b); } inline T max(A a, B b) { return fmax((T)a, (T)b); }
EMU_REAL_EXTREMES(float, float, float) EMU_REAL_EXTREMES(double, double, double)
EMU_REAL_EXTREMES(double, float, double) EMU_REAL_EXTREMES(double, double, float)
