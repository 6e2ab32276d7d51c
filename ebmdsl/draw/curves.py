"""Learning curves: the metrics of one or more runs, by epoch.

A *record* is one epoch's entry in the history that `fit` returns. Its key "valid" holds the validation metrics, and
"kept" marks the epoch whose parameters early stopping kept.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ebmdsl.backends.interface import Array
from ebmdsl.draw.style import line_style, new_figure, plain, to_bytes
from ebmdsl.learn.train import Record

_METRICS = ("objective", "valid loss", "valid f1", "valid accuracy", "valid mae")
# A loss that spans more than this ratio gets a log scale. A run of up to this many epochs gets a dot for each.
_LOG_SCALE_RATIO, _FEW_EPOCHS = 100, 20


def series(history: Sequence[Record], metric: str) -> Array:
    """A metric's value in each epoch; NaN where it is missing or not finite."""
    name = metric.removeprefix("valid ")
    values = np.array([(record if name == metric else record.get("valid", {})).get(name) for record in history], float)
    return np.where(np.isfinite(values), values, np.nan)


def metrics_in(runs: Mapping[str, Sequence[Record]]) -> list[str]:
    """The names of the metrics to plot: the objective, and each validation metric that some run recorded."""
    recorded = [
        name for name in _METRICS[1:] if any(not np.isnan(series(history, name)).all() for history in runs.values())
    ]
    return ["objective", *recorded]


def paint_curves(runs: Mapping[str, Sequence[Record]], title: str | None, format: str) -> bytes:
    """The bytes of a picture with a panel for each metric and a curve for each run."""
    names = metrics_in(runs)
    figure = new_figure(max(5.6, 3.6 * len(names)), 3.8)
    for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for number, history in enumerate(runs.values()):
            epochs, values, style = [record["epoch"] for record in history], series(history, name), line_style(number)
            panel.plot(epochs, values, marker="." if len(epochs) <= _FEW_EPOCHS else "", **style)
            for place in (place for place, record in enumerate(history) if record.get("kept")):
                panel.plot(epochs[place], values[place], "*", color=style["color"], markersize=12)
        all_values = np.concatenate([series(history, name) for history in runs.values()])
        all_values = all_values[~np.isnan(all_values)]
        if name in _METRICS[:2] and len(all_values) and 0 < all_values.min() < all_values.max() / _LOG_SCALE_RATIO:
            panel.set_yscale("log")
        panel.set(xlabel="epoch", ylabel=name)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        panel.grid(alpha=0.3)
    handles = [Line2D([], [], label=plain(f" {run}"), **line_style(number)) for number, run in enumerate(runs)]
    if any(record.get("kept") for history in runs.values() for record in history):
        handles.append(Line2D([], [], color="0.4", marker="*", markersize=12, linestyle="", label="the epoch kept"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(names) + 1, frameon=False, fontsize=9)
    if title:
        figure.suptitle(plain(title), wrap=True)
    return to_bytes(figure, format)
