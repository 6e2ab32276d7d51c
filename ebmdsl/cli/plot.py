"""`ebmdsl plot`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report, require_output, table
from ebmdsl.cli.train import train
from ebmdsl.draw import plot as plots
from ebmdsl.errors import UsageError
from ebmdsl.model import Model
from ebmdsl.runtime.inference.options import Inference

_TRAINING_OPTIONS = (
    *("loss", "optimizer", "epochs", "learning_rate", "rate_schedule", "batch_size", "average", "stop_at"),
    *("valid", "patience", "weights", "start", "freeze"),
)


def _with_training(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `train`. Its argument `training` gets those that were given."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        chosen = {name: arguments.pop(name) for name in _TRAINING_OPTIONS}
        command(**arguments, training={name: value for name, value in chosen.items() if value not in (None, [])})

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "training"]
    borrowed = inspect.signature(train).parameters
    added = [borrowed[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in _TRAINING_OPTIONS]
    vars(run)["__signature__"] = inspect.Signature([*own, *added])
    return run


@options.with_inference
@_with_training
def plot(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="An .ebm or trained file; for curves, several trained.")
    ],
    output: Annotated[Path, output_option("FILE", "A .png, .svg or .pdf picture, or a .gif of the training.")],
    inference: Inference,
    training: dict[str, Any],
    paths: options.Data = None,
    inputs: options.Inputs = None,
    curves: Annotated[bool, typer.Option("--curves", help="Draw the learning curves, not the surface.")] = False,
    axes: Annotated[
        str | None, typer.Option(metavar="A,B", help="Such as 'x[1],y'; an output alone gives a curve.")
    ] = None,
    ranges: Annotated[
        list[str] | None, typer.Option("--range", metavar="AXIS=LOW:HIGH", help="By default its bounds, or the data's.")
    ] = None,
    scale: Annotated[str | None, typer.Option(metavar="LOW:HIGH", help="Of the energy; by default at least 1.")] = None,
    sample: Annotated[
        int | None, typer.Option(metavar="N", help="Hold the other inputs as in this sample, not at their mean.")
    ] = None,
    resolution: Annotated[int | None, typer.Option(metavar="N", help="The points along a real axis.")] = None,
    relative: Annotated[bool, typer.Option("--relative", help="Subtract the least energy at each input.")] = False,
    every: Annotated[int | None, typer.Option(metavar="N", help="Epochs between frames; by default they grow.")] = None,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="By default the model's name.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep the trained model too.")] = None,
    settings: options.Set = None,
    bind: options.Bind = None,
    columns: options.Columns = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Draw the energy surface, an animation of its training, or learning curves.

    An .ebm file with parameters is trained first, and so is a trained file if an option of training is given.
    """
    format, model = plots.format_of(output), models[0]
    spans = {name: _span("--range", text) for name, text in options.pairs("--range", ranges).items()} or None
    ends = None if scale is None else _span("--scale", scale)
    view = plots.View(axes, spans, ends, sample, resolution, relative, every, title, curves or len(models) > 1)
    plots.check_view(view, format)
    samples = options.Samples.of(paths, inputs, bind, columns) if paths or inputs or bind or columns else None
    sources = [*(samples.files if samples else ()), Path(training["valid"]) if "valid" in training else None]
    require_output(output, *models, *sources)
    if save:
        require_output(save, *sources, None if options.is_trained(model) else model)
        if save.resolve() == output.resolve():
            raise UsageError(f"{save} cannot hold both the plot and the model")
    if len(models) > 1 and (training or save or not all(map(options.is_trained, models))):
        raise UsageError(
            "several models give their learning curves alone; train each first, and name the trained files"
        )
    opened = [options.open_model(path, settings, backend, dtype, threads, inference) for path in models]
    first = opened[0]
    trains = format == "gif" or bool(training) or bool(len(first.params) and not options.is_trained(model))
    if samples is None and trains and len(first.params):
        raise UsageError(f"this plot trains {model}, so it needs --data FILE")
    if not trains and not view.surface_options and first.history and not _has_surface(first, samples is not None):
        view = dataclasses.replace(view, curves=True)
    if view.curves and not trains:
        runs = {str(path): own.history for path, own in zip(models, opened, strict=True)}
        result = plots.plot_curves(runs, output, title)
    else:
        data = samples.read(first, training.pop("weights", None)) if samples else None
        training["valid"] = samples.validation(first, training.get("valid")) if samples else None
        training |= {"tolerance": training.pop("stop_at", None), "seed": seed, "progress": True}
        result = plots.plot(first, output, data, view, first.fit, training if trains else None)
    if save:
        first.save(save)
        result["saved"] = str(save)
    shown: dict[str, str] = {name: ", ".join(result[name]) for name in ("axes", "curves", "runs") if name in result}
    shown |= {name: "{:.4g} to {:.4g}".format(*result[name]) for name in ("energy", "scale") if name in result}
    report(as_json, result, table(result | shown | {"frames": len(result.get("frames", ())) or None}, 4))


def _has_surface(model: Model, has_data: bool) -> bool:
    """Whether there is one over a real variable, and all that it needs."""
    schema = model._program.schema
    is_real = any(field.kind == "real" for field in schema.with_role("input", "output"))
    return is_real and (has_data or not (schema.with_role("input") or schema.sizes))


def _span(option: str, text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise UsageError(f"{option} takes two numbers as LOW:HIGH, such as -1:2.5; not '{text}'") from None
    return low, high
