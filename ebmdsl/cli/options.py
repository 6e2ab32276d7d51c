"""The options that commands share, and opening what they name."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import ebmdsl
from ebmdsl import files
from ebmdsl.errors import UsageError, fault
from ebmdsl.formats.by_suffix import read_constant
from ebmdsl.model import Model, read_source
from ebmdsl.runtime.trained_file import TrainedFile, looks_trained
from ebmdsl.semantics.checker import check_model
from ebmdsl.semantics.graph import Graph

AnyModel = Annotated[Path, typer.Argument(metavar="MODEL", help="An .ebm file, or a trained file.")]
ReadyModel = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A trained file, or an .ebm file with nothing to learn.")
]
# A list, so that a second file is refused rather than silently taking the place of the first.
Data = Annotated[list[Path], typer.Option("--data", metavar="FILE", help="A .jsonl, .npz, .txt or .conll file.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Set a const; @FILE reads the value.")
]
Bind = Annotated[list[str] | None, typer.Option(metavar="NAME=KEY", help="Read an input or output from another name.")]
Columns = Annotated[str | None, typer.Option(metavar="A,_,B", help="What a column file's columns hold; _ skips one.")]
Backend = Annotated[str, typer.Option(metavar="auto|c|numpy", help="auto is c where there is a C compiler.")]
Dtype = Annotated[
    str | None, typer.Option(metavar="float32|float64", help="By default a trained file's own, or float32.")
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="By default, all cores.")]
Seed = Annotated[int, typer.Option(metavar="N", help="For all that is random.")]
Loss = Annotated[str | None, typer.Option(metavar="EXPR", help="A loss in place of the model's, such as 'hinge(m=2)'.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def only(paths: Sequence[Path]) -> Path:
    if len(paths) > 1:
        raise UsageError("--data takes one file; join the files first")
    return paths[0]


def pairs(option: str, items: Sequence[str] | None) -> dict[str, str]:
    for item in items or ():
        if "=" not in item:
            raise UsageError(f"{option} takes NAME=VALUE, not '{item}'")
    return {name.strip(): value for name, value in (item.split("=", 1) for item in items or ())}


def constants(settings: Sequence[str] | None) -> dict[str, Any]:
    return {name: _value(text) for name, text in pairs("--set", settings).items()}


def _value(text: str) -> Any:
    if text.startswith("@"):
        return read_constant(text[1:])
    try:
        return float(text) if text.strip("+- ") == "inf" else ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def is_trained(path: Path) -> bool:
    return path.suffix == ".safetensors" or looks_trained(files.read_bytes(path))


def open_graph(path: Path, settings: Sequence[str] | None) -> Graph:
    if not is_trained(path):
        return check_model(read_source(path), constants(settings))
    stored = TrainedFile.parse(files.read_bytes(path), str(path))
    return check_model(stored.source, stored.constants | constants(settings))


def open_model(
    path: Path, settings: Sequence[str] | None, backend: str, dtype: str | None, threads: int | None
) -> Model:
    if is_trained(path):
        return ebmdsl.load(path, backend, dtype, threads, constants(settings))
    return ebmdsl.compile(path, backend, dtype or "float32", threads, constants(settings))


def require_ready(path: Path, model: Model) -> Model:
    if len(model.params) and not is_trained(path):
        hint = f"ebmdsl train {path} --data FILE -o {path.stem}.safetensors"
        raise fault(f"{path} has parameters to learn; train it, and name the trained file", None, hint)
    return model
