"""Learning curves: the figures of one or more runs, by epoch."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ebmdsl.backends.interface import Array
from ebmdsl.draw.style import line_style, new_figure, plain, to_bytes
from ebmdsl.learn.train import Record

_FIGURES = ("objective", "valid loss", "valid f1", "valid accuracy", "valid mae")
_RATIO_FOR_LOGARITHMS, _FEW_EPOCHS = 100, 20


def series(history: Sequence[Record], figure: str) -> Array:
    """NaN where an epoch lacks the figure."""
    name = figure.removeprefix("valid ")
    values = np.array([(own if name == figure else own.get("valid", {})).get(name) for own in history], float)
    return np.where(np.isfinite(values), values, np.nan)


def figures_in(runs: Mapping[str, Sequence[Record]]) -> list[str]:
    met = [name for name in _FIGURES[1:] if any(not np.isnan(series(own, name)).all() for own in runs.values())]
    return ["objective", *met]


def paint_curves(runs: Mapping[str, Sequence[Record]], title: str | None, format: str) -> bytes:
    names = figures_in(runs)
    figure = new_figure(max(5.6, 3.6 * len(names)), 3.8)
    for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for number, history in enumerate(runs.values()):
            epochs, values, style = [own["epoch"] for own in history], series(history, name), line_style(number)
            panel.plot(epochs, values, marker="." if len(epochs) <= _FEW_EPOCHS else "", **style)
            for place in (place for place, own in enumerate(history) if own.get("kept")):
                panel.plot(epochs[place], values[place], "*", color=style["color"], markersize=12)
        every = np.concatenate([series(history, name) for history in runs.values()])
        every = every[~np.isnan(every)]
        if name in _FIGURES[:2] and len(every) and 0 < every.min() < every.max() / _RATIO_FOR_LOGARITHMS:
            panel.set_yscale("log")
        panel.set(xlabel="epoch", ylabel=name)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        panel.grid(alpha=0.3)
    handles = [Line2D([], [], label=plain(f" {run}"), **line_style(number)) for number, run in enumerate(runs)]
    if any(own.get("kept") for history in runs.values() for own in history):
        handles.append(Line2D([], [], color="0.4", marker="*", markersize=12, linestyle="", label="the epoch kept"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(names) + 1, frameon=False, fontsize=9)
    if title:
        figure.suptitle(plain(title), wrap=True)
    return to_bytes(figure, format)
