"""The importable package that `ebmdsl compile` writes."""

import dataclasses
import keyword
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ebmdsl import files
from ebmdsl.errors import FileError, warn
from ebmdsl.runtime.fingerprint import fingerprint

_MARK = '"""A model compiled by ebmdsl.'  # how `__init__.py` starts, which shows that a folder may be overwritten
# This text is frozen in users' packages and must run with every ebmdsl, so outside the branch that the fingerprint
# guards it may use only what docs/python.md documents.
_INIT = (
    _MARK
    + '''

`model` answers the same queries as in ebmdsl, and its methods are also functions of this package. With the ebmdsl
that wrote it, it runs program.py and needs no compiler. With any other, it is rebuilt in memory from its trained file.
"""

from pathlib import Path

import ebmdsl

INFERENCE = ebmdsl.Inference({inference})

_TRAINED_FILE = Path(__file__).with_name("model.safetensors")
_WRITTEN_BY = {written_by!r}
_CAN_RUN_PROGRAM = bool(_WRITTEN_BY) and hasattr(ebmdsl, "fingerprint") and ebmdsl.fingerprint() == _WRITTEN_BY


def load(backend={backend!r}, dtype={dtype!r}, threads={threads!r}, inference=INFERENCE):
    """Another copy of the model, with its own parameters."""
    if not _CAN_RUN_PROGRAM:
        return ebmdsl.load(_TRAINED_FILE, backend=backend, dtype=dtype, threads=threads, inference=inference)

    from ebmdsl.runtime.compiled import open_package

    from .program import PROGRAM

    return open_package(PROGRAM, _TRAINED_FILE, backend, dtype, threads, inference)


model = load()
params = model.params
read = model.read
vocabulary = model.vocabulary
predict = model.predict
nbest = model.nbest
energy = model.energy
free_energy = model.free_energy
free_energy_bounds = model.free_energy_bounds
marginals = model.marginals
covariance = model.covariance
arcs = model.arcs
sample = model.sample
decide = model.decide
rank = model.rank
detect = model.detect
probability = model.probability
loss_and_grad = model.loss_and_grad
'''
)
_TRAINED = "model.safetensors"
# The C sources that an earlier package in the same folder may have left.
_KERNEL_FILES = (
    "chain.c",
    "elimination.c",
    "fused.c",
    "higher_order.c",
    "lattice.c",
    "products.c",
    "sweeps.c",
    "windows.c",
)


def write_package(
    folder: files.PathLike, program: str, trained: bytes, kernels: Mapping[str, str], options: Mapping[str, Any]
) -> None:
    """Write a package in `folder`, which must be new, empty, or a package that some version of ebmdsl wrote.

    `program` is the generated module, `trained` the trained file, and `kernels` the C or CUDA sources by file name.
    `options` are the defaults of the package's `load`. Raises FileError if the folder cannot be used.
    """
    target = files.as_path(folder)
    name = target.resolve().name
    # Until the last write the package has no fingerprint, so one that is cut off never runs a stale program.
    texts = {"__init__.py": _init_source(None, options), "program.py": program, **kernels}
    contents = {file: text.encode() for file, text in texts.items()} | {_TRAINED: trained}
    try:
        if target.exists() and any(target.iterdir()) and not _is_ours(target):
            raise FileError(f"{folder}: this folder holds other files; name a new or empty one")
        target.mkdir(parents=True, exist_ok=True)
        for file in contents:  # so that a refusal leaves the package whole
            files.require_writable(target / file, replaces_trained=file == _TRAINED)
        for stale in [*(target / name for name in _KERNEL_FILES), *filter(_is_our_kernel, target.glob("*.cu"))]:
            stale.unlink(missing_ok=True)
        for stale_code in target.glob("__pycache__/*.pyc"):  # Python would miss a rewrite within a second
            stale_code.unlink()
    except OSError as error:
        raise FileError(f"{folder}: cannot write a package there: {error.strerror}") from None
    for file, content in contents.items():
        files.write_atomically(target / file, content)
    files.write_atomically(target / "__init__.py", _init_source(fingerprint(), options).encode())
    if not name.isidentifier() or keyword.iskeyword(name) or name in sys.stdlib_module_names:
        warn(f"'import {name}' will not reach this package; rename the folder to a Python name that is not taken")


def _init_source(written_by: str | None, options: Mapping[str, Any]) -> str:
    """The text of `__init__.py`. `written_by` is the fingerprint: a digest of ebmdsl's own source files.

    Options of inference that have their defaults are left out, since another ebmdsl may not know them.
    """
    inference = options["inference"]
    given = [
        f"{field.name}={value!r}"
        for field in dataclasses.fields(inference)
        if (value := getattr(inference, field.name)) != field.default
    ]
    return _INIT.format_map({**options, "inference": ", ".join(given), "written_by": written_by})


def _is_our_kernel(path: Path) -> bool:
    return b"#define EBM_DOUBLE" in path.read_bytes()


def _is_ours(folder: Path) -> bool:
    init = folder / "__init__.py"
    return init.is_file() and init.read_bytes().startswith(_MARK.encode())
