"""The importable package that `ebmdsl compile` writes."""

import keyword
import sys
from collections.abc import Mapping
from pathlib import Path

from ebmdsl import files
from ebmdsl.errors import FileError, warn
from ebmdsl.program.program import INTERFACE_VERSION

_MARK = '"""A model compiled by ebmdsl.'
_INIT = (
    _MARK
    + ''' It needs NumPy and `ebmdsl.runtime`, but neither its source nor the compiler.

`model` answers the same queries as in ebmdsl, and its methods are also functions of this package.
"""

from pathlib import Path

from ebmdsl.inference.options import Inference
from ebmdsl.runtime.compiled import open_package

from .program import PROGRAM

INFERENCE = {inference!r}


def load(backend={backend!r}, dtype={dtype!r}, threads={threads!r}, inference=INFERENCE):
    """Another copy of the model, with its own parameters."""
    return open_package(PROGRAM, str(Path(__file__).parent), {interface}, backend, dtype, threads, inference)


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
_KERNEL_FILES = ("chain.c", "elimination.c", "lattice.c", "products.c", "sweeps.c", "windows.c")


def write_package(
    folder: files.PathLike, program: str, trained: bytes, kernels: Mapping[str, str], options: Mapping[str, object]
) -> None:
    target = files.as_path(folder)
    name = target.resolve().name
    init = _INIT.format(interface=INTERFACE_VERSION, **options)
    texts = {"__init__.py": init, "program.py": program, **kernels}
    contents = {file: text.encode() for file, text in texts.items()} | {_TRAINED: trained}
    try:
        if target.exists() and any(target.iterdir()) and not _is_ours(target):
            raise FileError(f"{folder}: this folder holds other files; name a new or empty one")
        target.mkdir(parents=True, exist_ok=True)
        for file in contents:  # so that a refusal leaves the package whole
            files.require_writable(target / file, replaces_trained=file == _TRAINED)
        for stale in [*(target / name for name in _KERNEL_FILES), *filter(_is_our_kernel, target.glob("*.cu"))]:
            stale.unlink(missing_ok=True)
        for stale_code in target.glob("__pycache__/*.pyc"):  # a rewrite within a second would go unnoticed
            stale_code.unlink()
    except OSError as error:
        raise FileError(f"{folder}: cannot write a package there: {error.strerror}") from None
    for file, content in contents.items():
        files.write_atomically(target / file, content)
    if not name.isidentifier() or keyword.iskeyword(name) or name in sys.stdlib_module_names:
        warn(f"'import {name}' will not reach this package; rename the folder to a Python name that is not taken")


def _is_our_kernel(path: Path) -> bool:
    return b"#define EBM_DOUBLE" in path.read_bytes()


def _is_ours(folder: Path) -> bool:
    init = folder / "__init__.py"
    return init.is_file() and init.read_bytes().startswith(_MARK.encode())
