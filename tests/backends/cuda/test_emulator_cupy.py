"""The stand-in for CuPy offers no more than CuPy does, and acts as CuPy does where that differs from NumPy."""

import ast
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest

from ebmdsl.backends import ops
from ebmdsl.compiler.semantics.expr import ELEMENTWISE
from tests.support.commands import run_python
from tests.support.paths import ROOT, TESTS

HOST = np.arange(6.0)


@pytest.fixture
def cupy(cuda):
    """Under --gpu these tests check the stand-in's claims against the real thing."""
    return cuda.cupy


def test_the_real_cupy_has_every_name_and_keyword(tmp_path):
    said = run_python("-m", "tests.support.emulator.audit", cwd=tmp_path, PYTHONPATH=str(ROOT)).stdout
    *differences, last = said.splitlines()
    assert differences == [] and int(last.split()[0]) > 200


def listed_calls():
    rows = [line.split(" | ") for line in (TESTS / "support/emulator/CALLS.md").read_text("utf-8").splitlines()]
    rows = [row for row in rows if row[0].startswith("| `")]
    assert all(len(row) == 3 for row in rows)
    return {name for row in rows for name in re.findall(r"`(.+?)`", row[0])}


def test_the_table_of_calls_is_what_the_stand_in_offers(emulator):
    offered = {name for name, _ in emulator.stand_in.offered()}
    offered = {re.sub(r"^ndarray(?=\.)|^cuda\.(?=(Device|MemoryPool)\.)", "", name) for name in offered}
    forms = {f".__{form}{name[3:]}" for name in offered if name.startswith(".__") for form in "ri"}
    assert offered - forms == listed_calls()


def names_on_cupy(node):
    """The names that follow CuPy in a chain of attributes, or None if it starts elsewhere."""
    if isinstance(node, ast.Name):
        return {"cupy": [], "runtime": ["cuda", "runtime"]}.get(node.id)
    if isinstance(node, ast.Attribute):
        if node.attr == "cupy" or ast.unparse(node).endswith("kernels.arrays"):
            return []
        return None if (before := names_on_cupy(node.value)) in (None, ["__version__"]) else [*before, node.attr]
    text = ast.unparse(node) if isinstance(node, ast.Call | ast.Subscript) else ""
    return [] if re.fullmatch(r"module_of\([^()]*\)|sys\.modules\['cupy'\]", text) else None


def test_the_source_names_no_call_that_the_table_lacks():
    """What reaches CuPy through NumPy shows only as it runs, and then the stand-in refuses it."""
    named = {np.__dict__[name].__name__ for name in ELEMENTWISE if not hasattr(ops, name)}
    for path in (ROOT / "ebmdsl").rglob("*.py"):
        if re.search(r"cupy|module_of|kernels\.arrays\.", text := path.read_text("utf-8")):
            chains = (names_on_cupy(node) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
            named |= {re.sub(r"\w+\.at$", "ufunc.at", ".".join(chain)) for chain in chains if chain}
    listed = listed_calls()
    modules = {name.rsplit(".", cut)[0] for name in listed for cut in (1, 2)}
    assert {"cuda.runtime.memGetInfo", "ufunc.at", "lib.stride_tricks.as_strided"} <= named
    assert named - listed - modules == set()


@pytest.mark.parametrize(
    "code",
    [
        "np.asarray(x)",
        "np.ascontiguousarray(x)",
        "HOST[x.astype(int)]",
        "x + HOST",
        "HOST * x",
        "x + np.array(1.0)",
        "x + [1.0] * 6",
        "np.where(x > 0, x, HOST)",
        "np.concatenate([x, HOST])",
        "x.max(initial=0)",
        "np.sum(x, where=x > 0)",
        "np.add(x, 1, out=x, where=x > 0)",
        "np.take(x, [0], mode='clip')",
        "np.minimum.reduce(x)",
        "np.minimum.reduceat(x, [0, 2])",
        "np.multiply.at(x, [0], 2)",
        "np.add.at(x.astype(np.int8), [0], 1)",
        "np.repeat(x, np.arange(6))",
        "cupy.asarray(np.array([None]))",
        "x.__setitem__(slice(None), HOST)",
        "range(x.argmax())",
        "x.flags.writeable",
        "cupy.from_dlpack(HOST)",
    ],
)
def test_what_cupy_refuses(cupy, code):
    with pytest.raises((TypeError, ValueError, NotImplementedError, AttributeError)):
        eval(code, {"np": np, "cupy": cupy, "HOST": HOST, "x": cupy.asarray(HOST)})


@pytest.mark.parametrize(
    "code",
    [
        "x.sum()",
        "x[2]",
        "np.float32(2) < x",
        "2 ** x.astype(np.float32) - np.float32(1)",
        "np.where(x > 2, x, np.inf).reshape(2, 3).min(axis=0, keepdims=True)",
        "np.stack([x, -x], axis=1).T @ x",
        "x[np.array([4, 0])]",
        "x.reshape(2, 3)[..., [2, -1]]",
        "x.reshape(2, 3)[np.array([True, False]), 1:]",
        "x[x > 3]",
        "np.zeros((2, 1), np.int32, like=x)",
        "np.full_like(np.broadcast_to(x, (2, 6)), 7)",
        "np.linalg.norm(x)",
        "np.concatenate([x[:0], x]).cumsum()",
        "np.searchsorted(x, x.clip(2, None))",
        "x.reshape(2, 3).T @ np.broadcast_to(x[:2, None], (2, 4))",
        "np.where(x > 2, np.inf, np.where(x > 0, x, np.nan)).reshape(2, 3).min(1)",
        "np.full_like(x, -np.inf).max()",
    ],
)
def test_numpy_s_functions_give_device_arrays(cupy, code):
    on_device, on_host = (eval(code, {"np": np, "x": x}) for x in (cupy.asarray(HOST), HOST))
    assert isinstance(on_device, cupy.ndarray) and (on_device.dtype, on_device.shape) == (on_host.dtype, on_host.shape)
    np.testing.assert_allclose(on_device.get(), on_host)


def test_reals_are_divided_by_a_floor_and_reductions_keep_fortran_order(cupy):
    assert float(cupy.ones(()) // 0.1) == 10 and np.isnan(float(cupy.ones(()) % np.inf))
    assert not cupy.ones((2, 3, 4)).T.sum(0).flags.c_contiguous


def test_indices_wrap_and_nothing_warns(cupy):
    x = cupy.asarray(HOST)
    np.add.at(x, np.array([7, 1]), 10)
    assert x[[7, -8]].tolist() == x.take([1, 10]).tolist() == [21, 4]
    assert np.isnan(x / 0).tolist() == [True] + 5 * [False]


def test_views_share_memory_and_copies_do_not(cupy):
    x = cupy.zeros((2, 3))
    described = SimpleNamespace(__cuda_array_interface__=x[1, 1:].__cuda_array_interface__)
    for view in x.T[2], x[1, 2], x.ravel()[5:], cupy.from_dlpack(x), cupy.asarray(x), cupy.asarray(described):
        view += 1
    for copy in x.T.ravel(), x[[1]], cupy.array(x), x.astype(float), pickle.loads(pickle.dumps(x)):
        copy += 100
    assert x.tolist() == [[2, 2, 3], [2, 3, 6]] and x.__dlpack_device__() == (2, 0)


def test_a_scatter_to_one_place_twice_does_not_keep_the_last_value(emulator):
    x = emulator.cupy.zeros(3)
    x[[1, 2, 1]] = emulator.cupy.arange(1.0, 4.0)
    assert x.tolist() == [0, 1, 2]


def test_copies_are_counted_even_where_cupy_hides_them(emulator):
    counters, x = emulator.counters, emulator.cupy.asarray(HOST)
    assert (counters.bytes_to_device, counters.bytes_to_host) == (48, 0)
    assert float(x[np.array([1, 2], np.int32)].sum()) == 3
    assert (counters.bytes_to_device, counters.bytes_to_host) == (56, 8)
    assert (counters.copies_to_device, counters.copies_to_host) == (2, 1)


def test_memory_runs_out_and_comes_back(cuda, emulator):
    emulator.settings.capacity = cuda.cupy.get_default_memory_pool().used_bytes() + 4096
    kept = cuda.cupy.zeros(400)[:1]
    with pytest.raises(cuda.cupy.cuda.memory.OutOfMemoryError):
        cuda.cupy.zeros(1 << 20)
    free = cuda.free_bytes
    del kept
    assert cuda.free_bytes == free + 3584
