"""`ebmdsl doctor`: what this machine offers each back end, and whether they give the right answers on it."""

import os
import platform
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ebmdsl
from ebmdsl.backends import c_compiler, cache
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.cli import options
from ebmdsl.cli.results import report
from ebmdsl.errors import BackendError, EbmWarning
from ebmdsl.model import Model
from ebmdsl.runtime.arguments import real_type

_TOLERANCES = {"float32": 1e-3, "float64": 1e-6}  # the largest difference from NumPy that passes
# The sources of the two models that the back ends are compared on.
_CHAIN = """
domain Tag = 4
size T
input word[T] : text
output tag[T] : Tag
features f[t in T] = { word[t], (word[t-1], word[t]) }
sparse param W[f, Tag]
param A[Tag, Tag]
factor emit for t in T: dot(f[t], W[:, tag[t]])
factor link for t in T: A[tag[t-1], tag[t]]
loss nll()
"""
_GRID = """
domain Label = 3
size H, W
input x[H, W] : real[Label]
output y[H, W] : Label
param A[Label, Label]
factor unary for i in H, j in W: x[i, j, y[i, j]]
factor across for i in H, j in W: A[y[i, j], y[i, j+1]]
factor down for i in H, j in W: 0.4 * (y[i, j] != y[i+1, j])
loss nll()
"""


def doctor(dtype: options.Dtype = None, as_json: options.Json = False) -> None:
    """Show which compilers and devices were found, and compare each back end with the NumPy reference."""
    dtype_name = real_type(dtype or "float32").name
    folder = cache.cache_folder()
    result: dict[str, Any] = {
        "versions": {"ebmdsl": ebmdsl.__version__, "python": platform.python_version(), "numpy": np.__version__},
        "platform": platform.platform(),
        "cache": {"folder": folder and str(folder), "writable": folder is not None and os.access(folder, os.W_OK)},
        "dtype": dtype_name,
        "tolerance": _TOLERANCES[dtype_name],
    }
    with warnings.catch_warnings(action="ignore", category=EbmWarning):  # such as that loopy answers are approximate
        expected = {name: run_case("numpy", dtype_name) for name, run_case in _TEST_CASES.items()}
        result["backends"] = {name: _check_backend(name, dtype_name, expected) for name in _DETECTORS}
    result["ok"] = all(outcome["status"] in ("ok", "missing") for outcome in result["backends"].values())
    report(as_json, result, _as_text(result))
    if not result["ok"]:
        sys.exit(1)


def _check_backend(backend: str, dtype: str, expected: dict[str, list[Any]]) -> dict[str, Any]:
    """Run the test cases on a back end, and compare its numbers with the `expected` ones.

    The status is "ok", "missing", "disagrees" or "broken". A difference of None means a result that is not finite.
    """
    result: dict[str, Any] = {"status": "ok", "found": None, "problem": None, "differences": {}}
    try:
        result["found"] = _DETECTORS[backend]()
        for name, run_case in _TEST_CASES.items():
            difference = result["differences"][name] = _largest_difference(run_case(backend, dtype), expected[name])
            if difference is None or difference > _TOLERANCES[dtype]:
                result["status"] = "disagrees"
    except BackendError as error:
        result |= {"status": "broken" if result["found"] else "missing", "problem": str(error)}
    except Exception as error:  # drivers raise errors of their own, and reporting them is this command's job
        result |= {"status": "broken", "problem": f"{type(error).__name__}: {error}"}
    return result


def _largest_difference(found: Sequence[Any], expected: Sequence[Any]) -> float | None:
    """The largest error: relative where the expected number exceeds 1, and absolute otherwise."""
    actual, reference = (np.concatenate([np.ravel(part) for part in parts]) for parts in (found, expected))
    if actual.shape != reference.shape or not np.isfinite(actual).all():
        return None
    return float((np.abs(actual - reference) / np.maximum(np.abs(reference), 1)).max())


def find_compiler() -> str:
    """The C compiler's command and version. Raises BackendError if there is none."""
    compiler = c_compiler.find()
    try:
        return f"{shlex.join(compiler)}: {c_compiler.version(compiler).strip().splitlines()[0]}"
    except (BackendError, IndexError):  # it is there, so the comparison will say what is wrong with it
        return shlex.join(compiler)


def _find_device() -> str:
    cupy = the_device().cupy
    runtime, number = cupy.cuda.runtime, cupy.cuda.Device().id
    properties, driver = runtime.getDeviceProperties(number), runtime.driverGetVersion()
    return (
        f"{properties['name'].decode()} (device {number} of {runtime.getDeviceCount()}), "
        f"sm_{properties['major']}{properties['minor']}, {properties['totalGlobalMem'] / 2**30:.1f} GiB; "
        f"CuPy {cupy.__version__}, a driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
    )


def _answers(model: Model, data: list[dict[str, Any]]) -> list[Any]:
    """The loss, gradients, marginals and best energies. Labels are left out, as rounding may break ties either way."""
    loss, gradients = model.loss_and_grad(data)
    marginals = [rows for sample in model.marginals(data) for rows in sample.values()]
    return [loss, *gradients.values(), *marginals, [answer.energy for answer in model.predict(data)]]


def _chain(backend: str, dtype: str) -> list[Any]:
    random = np.random.default_rng(0)
    words = [random.integers(6, size=length) for length in (7, 1, 4, 12)]
    data = [
        {"word": [f"w{n}" for n in sentence], "tag": (sentence + (random.random(len(sentence)) < 0.3)) % 4}
        for sentence in words
    ]
    model = ebmdsl.compile(source=_CHAIN, backend=backend, dtype=dtype)
    model.fit(data, optimizer="sgd", epochs=1, batch_size=2, learning_rate=0.3, progress=False)
    return _answers(model, data)


def _grid(inference: ebmdsl.Inference) -> Callable[[str, str], list[Any]]:
    def run_case(backend: str, dtype: str) -> list[Any]:
        random = np.random.default_rng(0)
        model = ebmdsl.compile(source=_GRID, backend=backend, dtype=dtype, inference=inference)
        model.params["A"] = random.normal(0, 0.2, (3, 3))
        return _answers(model, [{"x": random.normal(size=(3, 4, 3)), "y": random.integers(3, size=(3, 4))}])

    return run_case


# For each back end, a function that describes its compiler or device, or raises BackendError.
_DETECTORS = {"c": find_compiler, "cuda": _find_device}
# Each maps a back end and a dtype to the numbers to compare.
_TEST_CASES = {
    "a chain with sparse features": _chain,
    "a grid, exactly": _grid(ebmdsl.Inference("exact")),
    "a grid, by loopy BP": _grid(
        ebmdsl.Inference("loopy", 8, damping=0.5, tolerance=0, schedule="parallel", polish=False)
    ),
}


def _as_text(result: dict[str, Any]) -> str:
    cache = result["cache"]
    advice = "" if cache["writable"] else " (not writable, so each run builds again; name a folder in EBMDSL_CACHE)"
    lines = [
        ", ".join(f"{name} {version}" for name, version in result["versions"].items()) + f"; {result['platform']}",
        f"C build cache: {cache['folder'] or 'none'}{advice}",
    ]
    for backend, outcome in result["backends"].items():
        lines += ["", f"{backend}: {outcome['status']}"]
        lines += [f"  {line}" for text in (outcome["found"], outcome["problem"]) if text for line in text.splitlines()]
        if outcome["differences"]:
            lines.append(f"  largest differences from NumPy in {result['dtype']}, of {result['tolerance']:g} allowed:")
        for name, difference in outcome["differences"].items():
            lines.append(f"    {name:<32}{'not finite' if difference is None else f'{difference:.1e}'}")
    return "\n".join(lines)
