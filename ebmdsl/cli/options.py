"""The options that commands share, and opening what they name."""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import ebmdsl
from ebmdsl import files
from ebmdsl.errors import UsageError, fault, unknown_choice
from ebmdsl.formats import image
from ebmdsl.formats.by_suffix import read_constant, suffix_of
from ebmdsl.model import Model, read_source
from ebmdsl.runtime.dataset import Dataset
from ebmdsl.runtime.inference.options import METHODS, SCHEDULES, Inference
from ebmdsl.runtime.schema import Field, Label
from ebmdsl.runtime.trained_file import TrainedFile, looks_trained
from ebmdsl.semantics.checker import check_model
from ebmdsl.semantics.graph import Graph


def one_of(choices: Sequence[str], help: str) -> Any:
    """An option whose values the shell can complete."""
    return typer.Option(metavar="|".join(choices), help=help, autocompletion=lambda: list(choices))


AnyModel = Annotated[Path, typer.Argument(metavar="MODEL", help="An .ebm file, or a trained file.")]
ReadyModel = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A trained file, or an .ebm file with nothing to learn.")
]
# A list, so that a second file is refused rather than silently taking the place of the first.
Data = Annotated[
    list[Path] | None, typer.Option("--data", metavar="FILE", help="A .jsonl, .npz, .txt, .conll or .conllu file.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=FILE", help="Instead of --data: one sample's images, or .npy arrays."),
]
Sample = Annotated[int, typer.Option(metavar="N", help="Which one, counted from 0.")]
Latents = Annotated[str, one_of(["min", "sum"], "Minimise latents, or sum them out.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Set a const; @FILE reads the value.")
]
Bind = Annotated[list[str] | None, typer.Option(metavar="NAME=KEY", help="Read an input or output from another name.")]
Columns = Annotated[str | None, typer.Option(metavar="A,_,B", help="What a column file's columns hold; _ skips one.")]
Backend = Annotated[str, one_of(["auto", "c", "cuda", "numpy"], "auto is c where there is a C compiler.")]
Dtype = Annotated[str | None, one_of(["float32", "float64"], "By default a trained file's own, or float32.")]
Threads = Annotated[int | None, typer.Option(metavar="N", help="By default, all cores.")]
Seed = Annotated[int, typer.Option(metavar="N", help="For all that is random.")]
Loss = Annotated[str | None, typer.Option(metavar="EXPR", help="A loss in place of the model's, such as 'hinge(m=2)'.")]
Epochs = Annotated[int | None, typer.Option(metavar="N", help="Passes over the data; for lbfgs and bcfw, the most.")]
Patience = Annotated[
    int | None, typer.Option(metavar="N", help="Stop after N epochs with no gain on --valid; keep the best.")
]
Weights = Annotated[
    str | None, typer.Option(metavar="KEY|@FILE", help="The samples' weights: their name in the data, or a file.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


_INFERENCE_OPTIONS: dict[str, Any] = {
    "method": Annotated[
        str,
        typer.Option(
            "--inference", metavar="NAME", help=f"One of {', '.join(METHODS)}.", autocompletion=lambda: METHODS
        ),
    ],
    "iterations": Annotated[int | None, typer.Option(metavar="N", help="The most, for approximate inference.")],
    "damping": Annotated[float | None, typer.Option(metavar="X", help="The share of an old message that stays.")],
    "tolerance": Annotated[float | None, typer.Option(metavar="X", help="The change at which iterations stop.")],
    "schedule": Annotated[str, one_of(SCHEDULES, "Of loopy messages.")],
    "polish": Annotated[bool, typer.Option(help="End an approximate minimum with a local search.")],
    "draws": Annotated[int | None, typer.Option(metavar="N", help="Starts, chains, or values for importance.")],
    "beam": Annotated[
        float | None, typer.Option(metavar="X", help="In a lattice, drop states this far above the best.")
    ],
    "memory": Annotated[float | None, typer.Option(metavar="MB", help="The most that exact inference may take.")],
}


def with_inference(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command an option for each field of its argument `inference`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        chosen = {name: arguments.pop(name) for name in _INFERENCE_OPTIONS}
        command(**arguments, inference=Inference(**chosen, seed=arguments.get("seed", 0)))

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "inference"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Inference, name), annotation=kind)
        for name, kind in _INFERENCE_OPTIONS.items()
    ]
    vars(run)["__signature__"] = inspect.Signature([*own, *added])
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return run


@dataclass(frozen=True)
class Samples:
    """What --data or --input names, and how to read it."""

    path: Path | None
    inputs: Mapping[str, str]
    bind: Mapping[str, str]
    columns: str | None

    @staticmethod
    def of(
        paths: Sequence[Path] | None, inputs: Sequence[str] | None, bind: Sequence[str] | None, columns: str | None
    ) -> "Samples":
        if len(paths or ()) > 1:
            raise UsageError("--data takes one file; join the files first")
        if bool(paths) == bool(inputs) or (inputs and (bind or columns)):
            raise UsageError(
                "give either --data FILE, perhaps with --bind or --columns, or --input NAME=FILE for each input"
            )
        return Samples(paths[0] if paths else None, pairs("--input", inputs), pairs("--bind", bind), columns)

    @property
    def files(self) -> list[Path]:
        return [self.path] if self.path else list(map(Path, self.inputs.values()))

    def validation(self, model: Model, valid: str | None) -> Dataset | float | None:
        """A share to hold out, or a file like this one."""
        try:
            return None if valid is None else float(valid)
        except ValueError:
            return model.read(valid, bind=self.bind, columns=self.columns)

    def read(self, model: Model, weights: str | None = None) -> Dataset:
        given = read_constant(weights[1:]) if weights and weights.startswith("@") else weights
        if self.path:
            return model.read(self.path, bind=self.bind, columns=self.columns, weights=given)
        fields = {field.name: field for field in model._program.schema.with_role("input", "output")}
        for name, field in fields.items():
            if field.role == "input" and name not in self.inputs and self.inputs.keys() <= fields.keys():
                raise UsageError(f"{field} needs a file too: --input {name}=FILE")
        sample = {}
        for name, path in self.inputs.items():
            if name not in fields:
                raise UsageError(f"--input: {unknown_choice('input or output', name, fields)}")
            is_array = suffix_of(path) in (".npy", ".json")
            sample[name] = (
                read_constant(path) if is_array else image.read(path, fields[name], labels_of(model, fields[name]))
            )
        return model.read([sample], weights=given)


def labels_of(model: Model, field: Field) -> Sequence[Label] | None:
    """The values of a field, where all samples have the same."""
    if field.kind == "label":
        return model.vocabulary(str(field.values))
    return range(field.values) if isinstance(field.values, int) else None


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
    path: Path,
    settings: Sequence[str] | None,
    backend: str,
    dtype: str | None,
    threads: int | None,
    inference: Inference,
) -> Model:
    if is_trained(path):
        return ebmdsl.load(path, backend, dtype, threads, constants(settings), inference=inference)
    return ebmdsl.compile(path, backend, dtype or "float32", threads, constants(settings), inference=inference)


def require_ready(path: Path, model: Model) -> Model:
    if len(model.params) and not is_trained(path):
        hint = f"ebmdsl train {path} --data FILE -o {path.stem}.safetensors"
        raise fault(f"{path} has parameters to learn; train it, and name the trained file", None, hint)
    return model
