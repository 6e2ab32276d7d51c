"""Where CuPy on a real GPU does what NumPy does not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ebmdsl
from ebmdsl.backends.arrays import segment_min_on_device
from ebmdsl.compiler.semantics.expr import ELEMENTWISE
from ebmdsl.data.foreign import own_array

MODEL = "input x : real[2]\noutput y : 2\nparam W[2, 2] = normal(1)\nfactor score: dot(W[y], x)\nloss nll()"
DATA = {"x": np.arange(8.0).reshape(4, 2), "y": np.array([0, 1, 1, 0])}
REALS = [0.1 + 1e-12, 0.1, -1e300, -1 / 3, np.inf, -np.inf, 1, np.nan, -np.nan, -2, 0, 1e-310]


@pytest.mark.parametrize(
    "values",
    [
        np.array(REALS),
        np.array(REALS[:2] + REALS[4:], np.float32),
        np.array([2**60 + 1, 2**60 + 2, -(2**63), 0, 3, -1]),
    ],
    ids=lambda values: values.dtype.name,
)
def test_segment_min_on_device_keeps_every_digit_and_nan(cuda, values):
    rows, count = np.stack([values, values[::-1]], 1), len(values) // 2
    found = segment_min_on_device(cuda.cupy.asarray(rows), cuda.cupy.arange(len(rows)) // 2, count + 1).get()
    assert found.dtype == values.dtype
    assert_array_equal(found[:-1], rows.reshape(count, 2, 2).min(1))
    assert_array_equal(found[-1], np.inf if values.dtype.kind == "f" else 2**63 - 1)


def failing_products(monkeypatch, cuda, name, status, times):
    error, matmul, turns = type(name, (RuntimeError,), {"status": status}), cuda.cupy.matmul, iter(range(times))

    def product(a, b):
        if next(turns, None) is not None:
            raise error(f"status {status}")
        return matmul(a, b)

    monkeypatch.setattr(cuda.cupy, "matmul", product)
    return error


@pytest.mark.parametrize(
    ("name", "status"), [("CUDADriverError", 2), ("CUDARuntimeError", 2), ("CUBLASError", 1), ("CUBLASError", 3)]
)
def test_memory_that_runs_out_outside_the_pool(cuda, monkeypatch, name, status):
    cpu, gpu = (ebmdsl.compile(source=MODEL, backend=backend) for backend in ("c", "cuda"))
    failing_products(monkeypatch, cuda, name, status, times=2)
    assert_allclose(gpu.free_energy(DATA), cpu.free_energy(DATA), rtol=1e-5)
    failing_products(monkeypatch, cuda, name, status, times=100)
    with pytest.raises(ebmdsl.BackendError, match="too little memory"):
        gpu.free_energy(DATA)


def test_other_faults_of_the_driver_are_not_taken_for_a_full_device(cuda, monkeypatch):
    with pytest.raises(failing_products(monkeypatch, cuda, "CUDADriverError", 700, times=1)):
        ebmdsl.compile(source=MODEL, backend="cuda").free_energy(DATA)


def test_an_array_on_another_gpu_is_brought_over(cuda, emulator):
    """`cupy.asarray` does that, and kernels do not."""
    near = cuda.cupy.arange(6.0)
    assert own_array(near, "x") is near
    for far in near, near[::2]:
        emulator.settings.elsewhere = far
        assert own_array(far, "x") is not far and own_array(far, "x").tolist() == far.tolist()


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_each_operation_of_the_language_gives_what_it_gives_on_the_host(cuda, dtype, name):
    function = ELEMENTWISE[name]
    is_unary = getattr(function, "nin", 0) == 1 or name in ("sigmoid", "softplus", "relu")
    is_whole = name.startswith("bitwise") or name.endswith("shift")
    reals = np.array([-np.inf, -7.5, -1, -0.1, 0, 0.1, 0.3, 1, 2, 1e10, np.inf, np.nan], dtype)
    values = np.arange(12) if is_whole else reals
    number = values[6].item()
    cases = [(values,)] if is_unary else [(values[:, None], values), (values, number), (number, values)]
    for operands in cases:
        with np.errstate(all="ignore"):
            expected = function(*operands)
        found = function(*(cuda.cupy.asarray(x) if np.ndim(x) else x for x in operands)).get()
        assert_allclose(found, expected, rtol=8 * np.finfo(dtype).eps, strict=True)


def test_a_minimum_over_a_size_keeps_its_digits_and_its_gradient(cuda):
    source = MODEL.replace("x :", "x[T] :").replace("dot(W[y], x)", "min(dot(W[y], x[t]) for t in T)") + "\nsize T"
    data = {"x": np.random.default_rng(0).normal(size=(4, 3, 2)), "y": DATA["y"]}
    cpu, gpu = (ebmdsl.compile(source=source, backend=b, dtype="float64").loss_and_grad(data) for b in ("c", "cuda"))
    assert_allclose(gpu[1]["W"], cpu[1]["W"], rtol=1e-10)
    assert gpu[0] == pytest.approx(cpu[0], rel=1e-12)
