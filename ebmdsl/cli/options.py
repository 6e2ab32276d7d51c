"""The options that commands share. Those for data, for opening a model and for training have modules of their own.

Each is an annotation for a command's parameter, from which `signature.py` builds the click option.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from ebmdsl.cli.signature import Argument, Option, flag, one_of
from ebmdsl.data.formats.reading import TABLE_ORDERS
from ebmdsl.errors import UsageError
from ebmdsl.model import Model
from ebmdsl.program.options import METHODS, SCHEDULES, Inference
from ebmdsl.program.schema import Field, Label

AnyModel = Annotated[Path, Argument("MODEL", "An .ebm file, or a trained file.")]
ReadyModel = Annotated[Path, Argument("MODEL", "A trained file, or an .ebm file with nothing to learn.")]
Sample = Annotated[int, Option("N", "Which sample, counted from 0.")]
Top = Annotated[int, Option("N", "How many weights to list.")]
Clamp = Annotated[bool, flag("--clamp", "Hold the labels that the data gives fixed.")]
Latents = Annotated[
    str | None, one_of(["min", "sum"], "Minimise latents, or sum them out; by default, as the loss does.")
]
Set = Annotated[list[str] | None, Option("NAME=VALUE", "Set a const; @FILE reads the value.", ["--set"])]
Backend = Annotated[str, one_of(["auto", "c", "cuda", "numpy"], "auto is c where there is a C compiler.")]
Dtype = Annotated[str | None, one_of(["float32", "float64"], "By default a trained file's own, or float32.")]
Threads = Annotated[int | None, Option("N", "By default, all cores.")]
Seed = Annotated[int, Option("N", "The seed of all random choices.")]
Loss = Annotated[str | None, Option("EXPR", "A loss in place of the model's, such as 'hinge(m=2)'.")]
Epochs = Annotated[int | None, Option("N", "Passes over the data; for lbfgs and bcfw, an upper limit.")]
Patience = Annotated[int | None, Option("N", "Stop after N epochs with no gain on --valid; keep the best.")]
Weights = Annotated[str | None, Option("KEY|@FILE", "The samples' weights: their name in the data, or a file.")]
Scheduler = Annotated[str | None, Option("ADDRESS", "A Dask scheduler, whose workers read the data and do the work.")]
Json = Annotated[bool, flag("--json", "Print the result as JSON.")]


def _inference(
    seed: Seed = Inference.seed,
    method: Annotated[
        str, one_of(METHODS, f"One of {', '.join(METHODS)}.", "NAME", ["--inference"])
    ] = Inference.method,
    iterations: Annotated[int | None, Option("N", "The most iterations of approximate inference.")] = None,
    damping: Annotated[float | None, Option("X", "The weight of the old message in each update.")] = None,
    tolerance: Annotated[float | None, Option("X", "The change at which iterations stop.")] = None,
    schedule: Annotated[str, one_of(SCHEDULES, "The order of message updates in loopy BP.")] = Inference.schedule,
    polish: Annotated[bool, Option(None, "End an approximate minimum with a local search.")] = Inference.polish,
    draws: Annotated[int | None, Option("N", "Starts, chains, or values for importance.")] = None,
    beam: Annotated[float | None, Option("X", "In a lattice, drop states this far above the best.")] = None,
    memory: Annotated[float | None, Option("MB", "The most memory that exact inference may use.")] = None,
) -> Inference:
    return Inference(**locals())


# The group of all the options in the signature of `_inference`. The command gets them as one `Inference`.
Method = Annotated[Inference, _inference]
NetworkFile = Annotated[Path, Argument("FILE", "A .uai or .bif file.")]
TableOrder = Annotated[str | None, one_of(TABLE_ORDERS, "The order of the entries in a UAI file's tables.")]


def pairs(option: str, items: Sequence[str] | None) -> dict[str, str]:
    """Parse the `NAME=VALUE` items given to `option`. Raises UsageError for an item without `=`."""
    for item in items or ():
        if "=" not in item:
            raise UsageError(f"{option} takes NAME=VALUE, not '{item}'")
    return {name.strip(): value for name, value in (item.split("=", 1) for item in items or ())}


def labels_of(model: Model, field: Field) -> Sequence[Label] | None:
    """The values that a discrete field can take, or None if they differ between samples."""
    if field.kind == "label":
        return model.vocabulary(str(field.values))
    return range(field.values) if isinstance(field.values, int) else None
