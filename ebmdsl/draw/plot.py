"""A picture of the energy surface, an animation of it over training, learning curves, or filters.

The *surface* is the energy on a grid over one or two of a sample's inputs and outputs. It has *collapsed* if it is flat
along the outputs. A `Record` is one epoch's entry in the history of training.
"""

import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ebmdsl import files
from ebmdsl.backends.arrays import to_host
from ebmdsl.data.dataset import Dataset
from ebmdsl.draw.axes import Range, valid_range
from ebmdsl.draw.surface import EnergySlice, Surface
from ebmdsl.errors import BackendError, EbmWarning, UsageError, unknown_choice
from ebmdsl.learn.train import Record
from ebmdsl.runtime.arguments import valid_integer
from ebmdsl.runtime.compiled import CompiledModel

_FORMATS = ("png", "svg", "pdf", "gif")
# The least range of energies that a picture spans by default, which is the default margin of the losses. A scale that
# shrank with the energy would make a collapsed surface look like a sound one.
_MIN_SCALE = 1.0
# Most happens early, and how long a run will be is not known, so each frame is this many times later than the last.
_FRAME_GROWTH = 1.2

Fit = Callable[..., list[Record]]  # `Model.fit`


@dataclass(frozen=True)
class View:
    """The options of `Model.plot` that say what to draw; see docs/plots.md."""

    axes: str | Sequence[str] | None = None  # such as "x[0], y"
    ranges: Mapping[str, Range] | None = None  # the ends of each axis, by name
    scale: Range | None = None  # the ends of the energy's scale
    sample: int | None = None  # the sample that gives the other inputs; by default, real ones are at their mean
    resolution: int | None = None  # the number of points along a real axis
    relative: bool = False  # whether to subtract the least energy at each input
    every: int | None = None  # the epochs between an animation's frames
    title: str | None = None
    curves: bool = False  # whether to draw learning curves, and not the surface
    filters: str | None = None  # a parameter to draw as small images, and not the surface
    shape: Sequence[int] | None = None  # the height and width of each of those

    @property
    def surface_options(self) -> list[str]:
        """The names of the options that were given and that apply only to a surface."""
        return [
            name
            for name, value in vars(self).items()
            if name not in ("title", "curves", "filters", "shape") and value is not None and value is not False
        ]


def format_of(path: files.PathLike) -> str:
    """The format that the file's name asks for. It also checks the path and Matplotlib, to fail before training."""
    format = files.as_path(path).suffix.lower().removeprefix(".")
    if format not in _FORMATS:
        raise UsageError(f"{path}: a plot's name ends in .png, .svg or .pdf, or in .gif for an animation")
    files.require_writable(path)
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        remedy = "install ebmdsl's extra [plot] (pip install matplotlib)"
        raise BackendError(f"plotting needs matplotlib, which cannot be imported ({error}); {remedy}") from None
    return format


def plot(
    model: CompiledModel, path: files.PathLike, data: Any, view: View, fit: Fit, training: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Write the plot, and return a summary of it.

    If `training` is not None, or the file is an animation, it first trains by calling `fit` with those options.
    """
    format = format_of(path)
    from ebmdsl.draw.picture import Painter

    check_view(view, format)
    if not isinstance(training, Mapping | None):
        raise UsageError(f"fit holds the options of training, such as {{'epochs': 5}}, or is {{}}; not {training!r}")
    if view.filters is not None:
        return _plot_filters(model, path, view, lambda: training is None or fit(_read(model, data), **training))
    if view.curves:
        if training is not None:
            fit(_read(model, data), **training)
        return plot_curves({model.name: getattr(model, "history", [])}, path, view.title)
    scale = None if view.scale is None else valid_range("the energy", view.scale)
    dataset, trains = _read(model, data), format == "gif" or training is not None
    options = dict(training or {})
    if trains:  # which draws the starting values, and learns the labels of an `auto` domain
        fit(dataset, **options | {"epochs": 0, "progress": False, "callback": None})
    energy_slice = EnergySlice(model, dataset, view.axes, view.ranges, view.sample, view.resolution)
    recorder = _FrameRecorder(energy_slice, view.every, options.get("callback"))
    if format == "gif":
        recorder.take(0)
        options["callback"] = recorder.after_epoch
    history = fit(dataset, **options) if trains else []
    kept = next((record["epoch"] for record in history if record.get("kept")), len(history))
    frames = [*(frame for frame in recorder.frames if frame[0] < len(history)), (kept, energy_slice.surface())]
    surfaces = [surface.relative_to_minimum() if view.relative else surface for _, surface in frames]
    name = view.title or model.name + (f", {options['loss']}" if options.get("loss") else "")
    painter = Painter(energy_slice, scale or _scale_for(surfaces), view.relative)
    if format == "gif":
        content = painter.animation(surfaces, [f"{name}: epoch {epoch}" for epoch, _ in frames])
    else:
        content = painter.picture(surfaces[-1], name, format)
    files.write_atomically(path, content)
    result = {"output": str(path), **_summary(energy_slice, surfaces[-1]), "scale": list(painter.scale)}
    result |= {"epochs": len(history)} if trains else {}
    return result | (
        {"frames": [{"epoch": epoch, "rise": surface.rise} for epoch, surface in frames]} if format == "gif" else {}
    )


def plot_curves(runs: Mapping[str, Sequence[Record]], path: files.PathLike, title: str | None) -> dict[str, Any]:
    """Write learning curves, and return a summary. `runs` maps each name in the legend to a training history."""
    format = format_of(path)
    from ebmdsl.draw.curves import metrics_in, paint_curves

    check_view(View(curves=True), format)
    for name, history in runs.items():
        if not history:
            raise UsageError(f"{name} holds no history of training, so it has no learning curves; train it first")
    files.write_atomically(path, paint_curves(runs, title, format))
    return {
        "output": str(path),
        "curves": metrics_in(runs),
        "runs": {name: len(history) for name, history in runs.items()},
    }


def _plot_filters(model: CompiledModel, path: files.PathLike, view: View, train: Callable[[], Any]) -> dict[str, Any]:
    from ebmdsl.draw.filters import filters_in, paint_filters

    if (name := str(view.filters)) not in model.params:
        raise UsageError(unknown_choice("parameter", name, list(model.params)))
    if model.engine.vocabulary.is_learned:  # so a shape that does not fit is refused before training
        filters_in(name, to_host(model.params[name]), view.shape)
    train()
    filters = filters_in(name, to_host(model.params[name]), view.shape)
    files.write_atomically(path, paint_filters(filters, view.title or f"{model.name}: {name}", format_of(path)))
    return {"output": str(path), "filters": len(filters), "shape": list(filters.shape[1:])}


def check_view(view: View, format: str) -> None:
    """Raise UsageError for options that do not suit each other or the `format`."""
    if view.filters is not None and (view.curves or view.surface_options or format == "gif"):
        raise UsageError("filters are a still picture, which takes only a shape and a title")
    if view.shape is not None:
        if view.filters is None or not isinstance(view.shape, list | tuple) or len(view.shape) != 2:
            raise UsageError(f"a shape is the height and width of filters, such as (28, 28); not {view.shape!r}")
        for length in view.shape:
            valid_integer("a filter's height or width", length, 1)
    if view.curves and format == "gif":
        raise UsageError("learning curves are a still picture; end the file's name in .png, .svg or .pdf")
    if view.curves and view.surface_options:
        raise UsageError(f"learning curves take no {view.surface_options[0]}; that is for a surface")
    if view.every is not None and valid_integer("the epochs between frames", view.every, 1) and format != "gif":
        raise UsageError("only an animation has frames to space; end the file's name in .gif")
    if not isinstance(view.ranges, Mapping | None):
        raise UsageError(f"ranges maps axes to their ends, such as {{'y': (0, 1)}}; not {view.ranges!r}")


def _read(model: CompiledModel, data: Any) -> Dataset:
    schema = model.engine.program.schema
    if data is None and (schema.with_role("input") or schema.sizes):
        raise UsageError(f"the model {model.name} has inputs or sizes, so its surface needs data")
    return model.read([{}] if data is None else data)


class _FrameRecorder:
    """Evaluates the surface during training, for the frames of an animation."""

    def __init__(self, energy_slice: EnergySlice, every: int | None, callback: Callable[[Record], Any] | None) -> None:
        self._energy_slice, self._every, self._callback = energy_slice, every, callback
        self.frames: list[tuple[int, Surface]] = []  # each with its epoch

    def take(self, epoch: int) -> None:
        with warnings.catch_warnings(action="ignore", category=EbmWarning):  # the last frame says it, once
            self.frames.append((epoch, self._energy_slice.surface()))

    def after_epoch(self, record: Record) -> bool:
        last = self.frames[-1][0]
        if record["epoch"] >= (last + self._every if self._every else last * _FRAME_GROWTH):
            self.take(record["epoch"])
        return bool(self._callback and self._callback(record))


def _scale_for(surfaces: Sequence[Surface]) -> Range:
    """One range of energies that covers all the frames."""
    lows, highs = zip(*(surface.extremes for surface in surfaces), strict=True)
    return min(lows), max(*highs, min(lows) + max(_MIN_SCALE, 1e-6 * abs(min(lows))))


def _summary(energy_slice: EnergySlice, surface: Surface) -> dict[str, Any]:
    axes = {
        str(axis.element): axis.values[[0, -1]].tolist() if axis.labels is None else list(axis.labels)
        for axis in energy_slice.axes
    }
    return {"axes": axes, "points": len(energy_slice.points), "energy": list(surface.extremes), "rise": surface.rise}
