"""The emulator runs sound kernels correctly, and catches each kind of fault."""

import dataclasses
import math
import re
import sys

import numpy as np
import pytest

from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.cuda.kernels import CudaKernels
from ebmdsl.backends.reference import ReferenceKernels
from ebmdsl.inference.chain.cuda import chain_passes
from ebmdsl.inference.chain.kernels import chain_kernels
from ebmdsl.inference.chain.kernels.interface import NO_LINK, Chains

SOURCE = (
    specialised(np.dtype(np.float32), "backends/cuda/common.cuh")
    + r"""
KERNEL scale(const float *from, float *to, i64 count, float factor) { FOR_EACH(i, count) to[i] = factor * from[i]; }

KERNEL __launch_bounds__(2 * 64) block_sums(const float *values, double *total) {
  __shared__ float sums[4], unused;
  float sum = warp_sum(values[blockIdx.x * blockDim.x + threadIdx.x]);
  if (threadIdx.x % WARP == 0) sums[threadIdx.x / WARP] = sum;
  __syncthreads();
  if (threadIdx.x < blockDim.x / WARP) atomicAdd(total, sums[threadIdx.x]);
}

KERNEL warp_operations(i32 *out) {
  int t = threadIdx.x;
  i32 results[] = {
      __shfl_sync(FULL_MASK, t, 11, 8), __shfl_xor_sync(FULL_MASK, t, 5), __shfl_down_sync(FULL_MASK, t, 3, 16),
      __shfl_up_sync(FULL_MASK, t, 2), (i32)__ballot_sync(FULL_MASK, t < 35), __any_sync(FULL_MASK, t == 40),
      __all_sync(FULL_MASK, t < 40), __syncthreads_count(t % 4 == 0), __syncthreads_or(t == 63),
      __syncthreads_and(t < 63)};
  for (int i = 0; i < 10; i++) out[i * blockDim.x + t] = results[i];
}

KERNEL arrivals(i32 *count, i32 *order) { order[atomicAdd(count, 1)] = blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL from_neighbour(float *out, i32 distance, i32 barrier) {
  __shared__ float values[64];
  values[threadIdx.x] = threadIdx.x;
  if (barrier == 1) __syncwarp();
  if (barrier == 2) __syncthreads();
  out[threadIdx.x] = values[threadIdx.x ^ distance];
}

KERNEL leftovers(float *out) {
  __shared__ float fixed;
  DYNAMIC_SHARED(space);
  if (threadIdx.x) return;
  out[2 * blockIdx.x] = fixed, out[2 * blockIdx.x + 1] = *(float *)space;
  fixed = *(float *)space = 1;
}

KERNEL diverge(i32 how) {
  if (how == 0 && threadIdx.x < 32) __syncthreads();
  if (how == 1 && threadIdx.x < 32) __syncthreads();
  if (how == 1 && threadIdx.x >= 32) __syncthreads();
  if (how == 2 && threadIdx.x != 7) __shfl_xor_sync(FULL_MASK, 1, 1);
  if (how == 3 && threadIdx.x % 2) __syncwarp();
  if (how == 3) __syncthreads();
}

KERNEL wait_for(volatile i32 *flag) { while (!*flag) {} }

INLINE void put(float *array, i64 at) { array[at] = 1; }
KERNEL write_global(float *array, i64 at) { put(array, at); }
KERNEL write_static(i64 at) { __shared__ float array[10]; put(array, at); }
KERNEL write_dynamic(i64 at) { DYNAMIC_SHARED(space); put((float *)space, at); }
KERNEL write_local(i64 at) { float array[10]; put(array, at); }
KERNEL read_four(const float *array, float *out) { *out = ((const float4 *)array)->x; }
KERNEL square(i32 x, i32 *out) { *out = x * x; }
KERNEL much_shared() { __shared__ char array[20 << 10]; array[0] = 0; }
KERNEL is_null(const float *array, i32 *out) { *out = !array; }
"""
)


def test_a_kernel_goes_through_an_array(cuda):
    values = np.arange(1000, dtype=np.float32)
    out = cuda.cupy.empty(1000, np.float32)
    cuda.launch_each(SOURCE, "scale", 1000, cuda.put(values, np.float32), out, np.int64(1000), np.float32(0.5))
    np.testing.assert_array_equal(out.get(), values / 2)


def test_shuffles_barriers_and_atomics_add_up(cuda):
    values, total = cuda.put(np.arange(640), np.float32), cuda.cupy.zeros(1)
    for _ in range(3):
        cuda.launch(SOURCE, "block_sums", 5, 128, values, total)
    assert total.get() == 3 * sum(range(640))


def test_warp_operations_are_as_cuda_defines_them(cuda):
    out, t = cuda.cupy.empty((10, 64), np.int32), np.arange(64)
    cuda.launch(SOURCE, "warp_operations", 1, 64, out)
    shuffles = [t // 8 * 8 + 3, t ^ 5, np.where(t % 16 < 13, t + 3, t), np.where(t % 32 >= 2, t - 2, t)]
    votes = [np.where(t < 32, -1, 7), t >= 32, t < 32, 16, 1, 0]
    np.testing.assert_array_equal(out.get(), np.broadcast_arrays(*shuffles, *votes))


def test_none_and_an_empty_array_are_null_pointers(cuda):
    out = cuda.cupy.empty(1, np.int32)
    for array, is_null in (None, 1), (cuda.cupy.empty(0, np.float32), 1), (cuda.cupy.empty(1, np.float32), 0):
        cuda.launch(SOURCE, "is_null", 1, 32, array, out)
        assert out.get() == is_null


def arrivals(cuda):
    order = cuda.cupy.empty(192, np.int32)
    cuda.launch(SOURCE, "arrivals", 3, 64, cuda.cupy.zeros(1, np.int32), order)
    return order.tolist()


def test_the_order_of_threads_can_be_chosen(cuda, emulator):
    with emulator.thread_order("forward"):
        assert arrivals(cuda) == list(range(192))
    with emulator.thread_order("reverse"):
        assert arrivals(cuda) == list(range(192))[::-1]
    with emulator.thread_order("shuffle", seed=1):
        shuffled = arrivals(cuda)
    assert shuffled != sorted(shuffled) == list(range(192))


def test_the_order_of_threads_changes_by_itself(cuda, emulator):
    assert len({tuple(arrivals(cuda)) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("distance", "barrier", "is_enough"), [(1, 0, False), (1, 1, True), (32, 1, False), (32, 2, True)]
)
def test_a_missing_barrier_changes_the_result(cuda, emulator, distance, barrier, is_enough):
    out = cuda.cupy.empty(64, np.float32)
    for order in emulator.ORDERS:
        with emulator.thread_order(order):
            cuda.launch(SOURCE, "from_neighbour", 1, 64, out, np.int32(distance), np.int32(barrier))
        assert np.array_equal(out.get(), np.arange(64) ^ distance) == is_enough


def test_memory_starts_as_garbage(cuda, emulator):
    out = cuda.cupy.zeros(6, np.float32)
    cuda.launch(SOURCE, "leftovers", 3, 32, out, shared=4)
    assert np.isnan(out.get()).all()
    assert np.isnan(cuda.cupy.empty(5).get()).all()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (0, "divergent barrier.*thread 32 has returned"),
        (1, r"divergent barrier: thread 0 waits at line \d+; thread 32 waits"),
        (2, "divergent warp operation.*thread 7 has returned"),
        (3, "divergent warp operation.*deadlock"),
    ],
)
def test_threads_that_do_not_meet_are_caught(cuda, emulator, how, message):
    with pytest.raises(emulator.KernelFault, match=message):
        cuda.launch(SOURCE, "diverge", 1, 64, np.int32(how))


def test_an_endless_wait_is_caught(cuda, emulator):
    emulator.settings.kernel_seconds = 0.05
    with pytest.raises(emulator.KernelFault, match="deadlock or endless loop"):
        cuda.launch(SOURCE, "wait_for", 1, 32, cuda.cupy.zeros(1, np.int32))


@pytest.mark.parametrize("at", [-1, 11, 256, 1 << 30])
def test_access_outside_a_device_array_is_caught_and_the_device_goes_on(cuda, emulator, at):
    array, neighbours = cuda.cupy.zeros(11, np.float32), [cuda.cupy.zeros(11, np.float32) for _ in range(3)]
    with pytest.raises(emulator.KernelFault, match=r"(?s)out-of-bounds.*array\[at\] = 1"):
        cuda.launch(SOURCE, "write_global", 1, 32, array, np.int64(at))
    cuda.launch(SOURCE, "write_global", 1, 32, array, np.int64(10))
    assert array.tolist() == [0] * 10 + [1]
    assert not any(neighbour.any() for neighbour in neighbours)


def test_access_outside_a_slice_is_caught(cuda, emulator):
    array = cuda.cupy.zeros(20, np.float32)
    cuda.launch(SOURCE, "write_global", 1, 32, array, np.int64(9))
    with pytest.raises(emulator.KernelFault, match="out-of-bounds"):
        cuda.launch(SOURCE, "write_global", 1, 32, array[4:9], np.int64(5))


@pytest.mark.parametrize("kernel", ["write_static", "write_dynamic", "write_local"])
def test_access_outside_shared_and_local_arrays_is_caught(cuda, emulator, kernel):
    cuda.launch(SOURCE, kernel, 1, 32, np.int64(9), shared=40)
    with pytest.raises(emulator.KernelFault, match="out-of-bounds"):
        cuda.launch(SOURCE, kernel, 1, 32, np.int64(10), shared=40)


def test_misalignment_and_overflow_are_caught(cuda, emulator):
    array = cuda.cupy.zeros(8, np.float32)
    with pytest.raises(emulator.KernelFault, match="misaligned"):
        cuda.launch(SOURCE, "read_four", 1, 32, array[1:], array)
    with pytest.raises(emulator.KernelFault, match="signed integer overflow"):
        cuda.launch(SOURCE, "square", 1, 32, np.int32(1 << 16), cuda.cupy.zeros(1, np.int32))


def test_arguments_must_fit_the_parameters(emulator):
    kernel, array = emulator.cupy.RawKernel(SOURCE, "write_global"), emulator.cupy.zeros(4, np.float32)
    for arguments, message in [
        ((array,), "1 arguments for 2 parameters"),
        ((array, np.int32(0)), "argument 1 .* scalar of int64, not numpy.int32"),
        ((array, 0), "argument 1 .* not builtins.int"),
        ((array, None), "argument 1"),
        ((array.astype(np.float64), np.int64(0)), "argument 0 .* array of float32, not .* float64"),
        ((array.get(), np.int64(0)), "argument 0 .* device array .* not numpy.ndarray"),
        ((array[::2], np.int64(0)), "argument 0 .* contiguous"),
    ]:
        with pytest.raises(emulator.LaunchError, match=message):
            kernel((1,), (32,), arguments)


def test_blocks_must_fit_the_device_and_the_kernel(cuda, emulator):
    with pytest.raises(emulator.LaunchError, match="1056 threads, where 1024 is the limit"):
        cuda.launch(SOURCE, "write_local", 1, 1056, np.int64(0))
    with pytest.raises(emulator.LaunchError, match="256 threads, where 128 is the limit"):
        cuda.launch(SOURCE, "block_sums", 1, 256, None, None)


def test_shared_memory_must_fit(cuda, emulator):
    with pytest.raises(emulator.LaunchError, match="49152 is the limit"):
        emulator.cupy.RawKernel(SOURCE, "write_dynamic")((1,), (32,), (np.int64(0),), shared_mem=49153)
    cuda.launch(SOURCE, "write_dynamic", 1, 32, np.int64(16383), shared=64 << 10)
    with pytest.raises(emulator.LaunchError, match="more than the device has"):
        cuda.launch(SOURCE, "write_dynamic", 1, 32, np.int64(0), shared=65 << 10)
    cuda.launch(SOURCE, "much_shared", 1, 32, shared=44 << 10)
    with pytest.raises(emulator.KernelFault, match="too much shared memory"):
        cuda.launch(SOURCE, "much_shared", 1, 32, shared=45 << 10)


def test_source_that_does_not_compile_says_where(cuda, emulator):
    with pytest.raises(emulator.CompileException, match="kernel.cu:1.*missing"):
        cuda.launch('extern "C" __global__ void broken() { missing(); }', "broken", 1, 32)


def test_a_barrier_taken_out_of_the_chain_kernels_is_missed(cuda, emulator, monkeypatch):
    random, dtype, labels = np.random.default_rng(0), np.dtype(np.float32), 40
    unary, links = random.normal(size=(6, labels)).astype(dtype), random.normal(size=(1, labels, labels)).astype(dtype)
    chains = Chains(np.array([0, 6]), unary, links, np.array([NO_LINK] + 5 * [0], np.int32), np.full(6, -1, np.int32))
    placed = dataclasses.replace(chains, unary=cuda.put(unary, dtype), links=cuda.put(links, dtype))
    expected = chain_kernels(ReferenceKernels(dtype)).forward(chains, "all", math.inf, False).values

    def agrees(order):
        with emulator.thread_order(order):
            found = (
                chain_kernels(CudaKernels(dtype, ReferenceKernels(dtype)))
                .forward(placed, "all", math.inf, False)
                .values
            )
        return np.allclose(found, expected)

    assert all(map(agrees, emulator.ORDERS))
    broken, count = re.subn(r"__syncthreads\(\);(?=\s*return shared_row\(0\);)", "", chain_passes.chain_source(dtype))
    assert count == 1
    monkeypatch.setattr(chain_passes, "chain_source", lambda dtype: broken)
    assert not any(map(agrees, emulator.ORDERS))


def test_the_stand_in_is_there_only_for_tests_that_ask(any_backend, request):
    is_wanted = any_backend == "cuda"
    is_stand_in = type(sys.modules.get("cupy")).__module__ == "tests.support.emulator.stand_in"
    assert is_stand_in == (is_wanted and not request.config.getoption("--gpu"))
    assert bool(request.node.get_closest_marker("cuda")) == is_wanted
