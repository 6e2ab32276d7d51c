"""`ebmdsl plot`: draw an energy surface, learning curves or filters."""

import dataclasses
from pathlib import Path
from typing import Annotated

from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report, table
from ebmdsl.cli.samples import Samples
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import Argument, Option, flag
from ebmdsl.cli.training import Training, require_no_data
from ebmdsl.draw import plot as plots
from ebmdsl.errors import UsageError
from ebmdsl.files import is_trained, require_writable
from ebmdsl.model import Model


def plot(
    models: Annotated[list[Path], Argument("MODEL...", "An .ebm or trained file; for curves, several trained.")],
    output: Annotated[Path, output_option("FILE", "A .png, .svg or .pdf picture, or a .gif of the training.")],
    curves: Annotated[bool, flag("--curves", "Draw the learning curves, not the surface.")] = False,
    filters: Annotated[str | None, Option("PARAM", "Draw this parameter as small images, not the surface.")] = None,
    shape: Annotated[str | None, Option("HxW", "Of each of those; by default a square.")] = None,
    axes: Annotated[str | None, Option("A,B", "Such as 'x[1],y'; an output alone gives a curve.")] = None,
    ranges: Annotated[
        list[str] | None, Option("AXIS=LOW:HIGH", "By default its bounds, or the data's.", ["--range"])
    ] = None,
    scale: Annotated[str | None, Option("LOW:HIGH", "Of the energy; by default at least 1.")] = None,
    sample: Annotated[int | None, Option("N", "Hold the other inputs as in this sample, not at their mean.")] = None,
    resolution: Annotated[int | None, Option("N", "The points along a real axis.")] = None,
    relative: Annotated[bool, flag("--relative", "Subtract the least energy at each input.")] = False,
    every: Annotated[int | None, Option("N", "Epochs between frames; by default they grow.")] = None,
    title: Annotated[str | None, Option("TEXT", "By default the model's name.")] = None,
    save: Annotated[Path | None, Option("FILE", "Keep the trained model too.")] = None,
    *,
    samples: Samples,
    training: Training,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Draw the energy surface, an animation of its training, learning curves, or filters.

    An .ebm file with parameters is trained first, and so is a trained file if an option of training is given.
    """
    format, model = plots.format_of(output), models[0]
    spans = {name: _parse_range("--range", text) for name, text in options.pairs("--range", ranges).items()} or None
    ends = None if scale is None else _parse_range("--scale", scale)
    view = plots.View(axes, spans, ends, sample, resolution, relative, every, title, curves or len(models) > 1)
    view = dataclasses.replace(view, filters=filters, shape=None if shape is None else _parse_shape(shape))
    plots.check_view(view, format)
    reads, has_training_options = [*models, *training.files(samples), *setup.files], training != Training()
    require_writable(output, reads)
    if save:
        require_writable(save, reads)
        require_no_data(save)
        if save.resolve() == output.resolve():
            raise UsageError(f"{save} cannot hold both the plot and the model")
    if len(models) > 1 and (has_training_options or save or not all(map(is_trained, models))):
        raise UsageError(
            "several models give their learning curves alone; train each first, and name the trained files"
        )
    opened = [setup.open(path, inference) for path in models]
    first = opened[0]
    trains = format == "gif" or has_training_options or bool(len(first.params) and not is_trained(model))
    if not samples.are_given and trains and len(first.params):
        raise UsageError(f"this plot trains {model}, so it needs --data FILE")
    is_plain = not (trains or view.surface_options) and filters is None
    if is_plain and first.history and not _has_surface(first, samples.are_given):
        view = dataclasses.replace(view, curves=True)
    if view.curves and not trains:
        runs = {str(path): opened_model.history for path, opened_model in zip(models, opened, strict=True)}
        result = plots.plot_curves(runs, output, title)
    else:
        data = samples.read(first, training.weights) if samples.are_given else None
        fit = training.for_fit(samples, first) | {"seed": inference.seed, "progress": True} if trains else None
        result = plots.plot(first, output, data, view, first.fit, fit)
    if save:
        first.save(save)
        result["saved"] = str(save)
    shown: dict[str, str] = {name: ", ".join(result[name]) for name in ("axes", "curves", "runs") if name in result}
    shown |= {name: "{:.4g} to {:.4g}".format(*result[name]) for name in ("energy", "scale") if name in result}
    shown |= {"shape": "{} x {}".format(*result["shape"])} if "shape" in result else {}
    report(as_json, result, table(result | shown | {"frames": len(result.get("frames", ())) or None}, 4))


def _has_surface(model: Model, has_data: bool) -> bool:
    """Whether the model has a real input or output to plot over, and the data that it needs is given."""
    schema = model.engine.program.schema
    is_real = any(field.kind == "real" for field in schema.with_role("input", "output"))
    return is_real and (has_data or not (schema.with_role("input") or schema.sizes))


def _parse_shape(text: str) -> tuple[int, int]:
    try:
        height, width = map(int, text.split("x"))
    except ValueError:
        raise UsageError(f"--shape takes a height and a width, such as 28x28; not '{text}'") from None
    return height, width


def _parse_range(option: str, text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise UsageError(f"{option} takes two numbers as LOW:HIGH, such as -1:2.5; not '{text}'") from None
    return low, high
