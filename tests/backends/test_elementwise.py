"""Each elementwise operation of generated loops against NumPy: on vectors, on single numbers, and in CUDA."""

import functools
import itertools
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.loops import Loops, Operand, Unit
from ebmdsl.compiler.loops import schedule
from ebmdsl.compiler.loops.c import c_function
from ebmdsl.compiler.loops.cuda import cuda_kernel
from ebmdsl.compiler.loops.nest import Nest
from ebmdsl.compiler.loops.scalars import WITH_C_FORM
from ebmdsl.compiler.operations import ARITHMETIC, COMPARISONS, ELEMENTWISE_ARITY, REAL_FUNCTIONS, Op
from ebmdsl.compiler.semantics import expr as ex

OF_BITS = (Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR, Op.LEFT_SHIFT, Op.RIGHT_SHIFT)
REAL_OPS = [op for op in (*REAL_FUNCTIONS, *ARITHMETIC, *COMPARISONS) if op in WITH_C_FORM and op not in OF_BITS]
INT_OPS = [op for op in (*ARITHMETIC, *COMPARISONS) if op in WITH_C_FORM and op != Op.FLOOR]
INTEGERS = [0, 1, -1, 2, 3, -7, 63, 64, 2**31, -(2**32) - 1, 2**62, 2**63 - 1, -(2**63)]
# The most units in the last place by which each may miss the exact result.
ULPS = {Op.EXP: 1.5, Op.LOG: 2.5, Op.TANH: 3, Op.SIGMOID: 3, Op.SOFTPLUS: 3.5}

COUNT = ex.read(ex.Stored("operand", "count", (), "int"))
LOOP = ex.Index("n", COUNT)


def nest(op, kind):
    """`result[n] = op(a[n], b[n])`. A comparison gives real numbers, since only those are written as vectors."""
    operands = [ex.read(ex.Stored("operand", name, (LOOP,), kind), ex.index(LOOP)) for name in "ab"]
    value = ex.node(op, ex.result_kind(op, kind), *operands[: ELEMENTWISE_ARITY[op]])
    result = ex.Stored("operand", "result", (LOOP,), kind)
    return Nest(op, None, (LOOP,), result, (ex.index(LOOP),), ex.cast(value, kind), False, None, (COUNT,))


def source(language):
    texts = []
    for kind, op in [*itertools.product(["real"], REAL_OPS), *itertools.product(["int"], INT_OPS)]:
        if language == "cu":
            texts.append(cuda_kernel(nest(op, kind), f"cuda_{kind}_{op}"))
            continue
        for form, index in {"scalar": None, "vector": LOOP}.items():
            if kind == "real" or form == "scalar":
                with mock.patch.object(schedule, "vector_index", return_value=index):
                    texts.append(c_function(nest(op, kind), f"{form}_{kind}_{op}"))
    return "\n".join(texts)


UNIT = Unit(functools.cache(source))


def run(form, op, dtype, *arrays):
    kind = "int" if arrays[0].dtype.kind == "i" else "real"
    operand, kernels = Operand(kind, ("n",)), choose_kernels("cuda" if form == "cuda" else "c", np.dtype(dtype))
    loops = Loops(UNIT, f"{form}_{kind}_{op}", dict.fromkeys("ab"[: len(arrays)], operand), ["n"], operand, ("n",))
    return to_host(loops(kernels, 1, *map(kernels.place, arrays), len(arrays[0])))


def all_operands(op, values, dtype):
    return [
        np.array(column, dtype) for column in zip(*itertools.product(values, repeat=ELEMENTWISE_ARITY[op]), strict=True)
    ]


def special_reals(dtype):
    limits = np.finfo(dtype)
    sizes = [0.0, limits.smallest_subnormal, limits.tiny / 3, limits.tiny, 1e-9, 0.1, 0.5, 1, 2, 3, 7.5, 88.5, 104, 709]
    return [np.nan, *(sign * size for size in (*sizes, 746, 2.0**63, limits.max, np.inf) for sign in (1, -1))]


def assert_reals_as_in_numpy(form, dtype):
    limits = np.finfo(dtype)
    least = limits.tiny if form == "cuda" else limits.smallest_subnormal  # a GPU flushes smaller numbers to 0
    for op in REAL_OPS:
        operands = all_operands(op, [x for x in special_reals(dtype) if not 0 < abs(x) < least], dtype)
        with np.errstate(all="ignore"):
            expected = ex.ELEMENTWISE[op](*operands).astype(dtype)
            if op == Op.POWER:  # as NumPy has it for a constant exponent, where the root of -inf is NaN
                expected = np.where(operands[1] == 0.5, np.sqrt(operands[0]), expected)
        # The two terms of logaddexp may cancel.
        slack = 2 * limits.eps if op == Op.LOGADDEXP else 2 * least
        assert_allclose(run(form, op, dtype, *operands), expected, 4 * limits.eps, slack, err_msg=op)


def assert_integers_as_in_numpy(form):
    for op in INT_OPS:
        operands = all_operands(op, INTEGERS, np.int64)
        if op == Op.POWER:  # the checker makes any other a real power
            operands = [operand[operands[1] >= 0] for operand in operands]
        with np.errstate(all="ignore"):
            assert_array_equal(run(form, op, "float32", *operands), ex.ELEMENTWISE[op](*operands), op)


@pytest.mark.parametrize("form", ["scalar", "vector"])
def test_special_real_numbers(form, dtype):
    assert_reals_as_in_numpy(form, dtype)


def test_extreme_integers():
    assert_integers_as_in_numpy("scalar")


def test_special_numbers_in_cuda(emulator):
    assert_reals_as_in_numpy("cuda", "float64")


def wide_range(dtype, count):
    """Numbers of all sizes, and many where exp is neither 0 nor inf, and around 1."""
    random, largest = np.random.default_rng(0), np.log(np.finfo(dtype).max)
    sizes = np.exp(random.uniform(np.log(np.finfo(dtype).smallest_subnormal), largest, count))
    parts = [sizes, -sizes, *(random.uniform(-reach, reach, count) for reach in (2, 20, 1.2 * largest))]
    return np.concatenate(parts).astype(dtype)


def test_vectors_and_single_numbers_round_alike(dtype):
    """The backward pass of a minimum relies on it."""
    numbers = wide_range(dtype, 401)
    for op in REAL_OPS:
        operands = [numbers, np.random.default_rng(1).permutation(numbers)][: ELEMENTWISE_ARITY[op]]
        assert_array_equal(run("vector", op, dtype, *operands), run("scalar", op, dtype, *operands), op)


@pytest.mark.parametrize("op", ULPS)
def test_the_accuracy_of_a_transcendental_function(op, dtype):
    numbers = wide_range(dtype, 20_000)
    with np.errstate(all="ignore"):
        exact = ex.ELEMENTWISE[op](numbers.astype(np.longdouble))
        rounded, found = exact.astype(dtype), run("vector", op, dtype, numbers)
        errors = np.abs(found - exact) / np.spacing(np.abs(rounded))
    is_finite = np.isfinite(rounded)
    assert_array_equal(found[~is_finite], rounded[~is_finite])
    assert errors[is_finite].max() <= ULPS[op] + (np.finfo(np.longdouble).eps == np.finfo(dtype).eps)
