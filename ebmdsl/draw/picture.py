"""Drawing an energy surface with Matplotlib, as a heat map or as curves.

A `Surface` holds the energies on a grid over one or two axes, and the `EnergySlice` says what those axes are. An axis
is real if its `labels` are None, and otherwise discrete.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from ebmdsl.backends.interface import Array
from ebmdsl.draw.axes import Axis, Range
from ebmdsl.draw.style import COLOURS, line_style, new_figure, plain, to_bytes
from ebmdsl.draw.surface import EnergySlice, Surface

_INCHES = 5.6, 4.6  # the figure's width and height
_MINIMUM, _FORBIDDEN = "#D55E00", "0.8"  # the colours of the predicted minimum, and of infinite energy
_MAX_POINTS, _MAX_TICKS = 2000, 16  # the most data points to show, and the most labels along a discrete axis
_MILLISECONDS, _LAST_MILLISECONDS = 200, 2000  # how long a GIF shows each frame, and its last one
_DATA_STYLE: dict[str, Any] = {"s": 11, "c": "white", "edgecolors": "black", "linewidths": 0.5, "zorder": 3}
_STAR_STYLE: dict[str, Any] = {"s": 160, "marker": "*", "c": _MINIMUM, "edgecolors": "white", "zorder": 4}


@dataclass(frozen=True)
class Painter:
    """Draws surfaces over one slice of the inputs and outputs, on one scale of energy."""

    energy_slice: EnergySlice
    scale: Range  # of the energy, the same in every frame
    is_relative: bool  # whether each input's least energy has been subtracted

    def picture(self, surface: Surface, title: str, format: str) -> bytes:
        """The bytes of a still picture in the `format` png, svg or pdf."""
        return to_bytes(self._figure(surface, title), format)

    def animation(self, surfaces: Sequence[Surface], titles: Sequence[str]) -> bytes:
        """The bytes of a looping GIF, with a frame for each surface."""
        frames, content = list(map(self._frame, surfaces, titles)), io.BytesIO()
        durations = [_MILLISECONDS] * (len(frames) - 1) + [_LAST_MILLISECONDS]
        duration = durations if len(frames) > 1 else _LAST_MILLISECONDS
        frames[0].save(content, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
        return content.getvalue()

    def _frame(self, surface: Surface, title: str) -> Image.Image:
        canvas: Any = FigureCanvasAgg(self._figure(surface, title))
        canvas.draw()
        return Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3]).quantize(method=Image.Quantize.MAXCOVERAGE)

    @property
    def _outputs(self) -> str:
        return " and ".join(str(axis.element) for axis in self.energy_slice.axes if not axis.is_input)

    @property
    def _energy_label(self) -> str:
        return f"energy above its least over {self._outputs}" if self.is_relative else "energy"

    @property
    def _points(self) -> Array:
        """The data points to show, thinned evenly if there are many."""
        points = self.energy_slice.points
        return np.asarray(points[np.linspace(0, len(points) - 1, min(len(points), _MAX_POINTS)).astype(int)])

    def _figure(self, surface: Surface, title: str) -> Figure:
        figure, axes = new_figure(*_INCHES), self.energy_slice.axes
        panel, labels = figure.add_subplot(), axes[-1].labels
        if len(axes) == 1:
            self._curve(panel, surface)
        elif axes[0].is_input and axes[0].labels is None and labels is not None and len(labels) <= len(COLOURS):
            self._curve_for_each_label(panel, surface, labels)
        else:
            self._heat_map(figure, panel, surface)
        _label_axis(panel.xaxis, axes[0])
        panel.set_xlim(_limits(axes[0]))
        low, high = surface.extremes
        rise = f"; range over {self._outputs} {surface.rise:.3g} on average" if self.energy_slice.has_input else ""
        lines = f"energy {low:.3g} to {high:.3g}{rise}", self.energy_slice.caption
        figure.suptitle(plain(title), wrap=True)
        panel.set_title("\n".join(filter(None, lines)), fontsize=9, wrap=True)
        handles = panel.get_legend_handles_labels()[0]
        if panel.images and np.isinf(surface.energies).any():
            handles.append(Patch(color=_FORBIDDEN, label="forbidden"))
        if handles:
            figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
        return figure

    def _heat_map(self, figure: Figure, panel: Axes, surface: Surface) -> None:
        (across, up), (low, high) = self.energy_slice.axes, self.scale
        energies, is_smooth = np.ma.masked_invalid(surface.energies.T), across.labels is None and up.labels is None
        image = panel.imshow(
            energies,
            colormaps["viridis"].with_extremes(bad=_FORBIDDEN),
            aspect="auto",
            interpolation="nearest",
            vmin=low,
            vmax=high,
            origin="lower",
            extent=(*_cell_edges(across), *_cell_edges(up)),
        )
        least, most = surface.extremes
        levels = [level for level in np.linspace(low, high, 13)[1:-1] if least < level < most]
        if is_smooth and levels:
            style: dict[str, Any] = {"colors": "white", "linewidths": 0.4, "linestyles": "solid", "alpha": 0.4}
            panel.contour(across.values, up.values, energies, levels, **style)
        figure.colorbar(image, label=self._energy_label)
        if len(points := self._points):
            spread = [0.3 * (axis.labels is not None) for axis in (across, up)]  # jitter for discrete axes
            points = points + spread * np.random.default_rng(0).uniform(-1, 1, points.shape)
            panel.scatter(*points.T, **_DATA_STYLE, label="data")
        if not np.isnan(surface.minima).all():
            # Dots, since a line would join the branches between which a minimum jumps.
            dots: dict[str, Any] = {"s": 5, "marker": "D", "c": _MINIMUM, "linewidths": 0, "zorder": 4}
            is_dense = across.is_input and across.labels is None
            panel.scatter(*surface.minima.T, **(dots if is_dense else _STAR_STYLE), label="predicted minimum")
        _label_axis(panel.yaxis, up)
        panel.set_ylim(_limits(up))

    def _curve(self, panel: Axes, surface: Surface) -> None:
        (axis,), points = self.energy_slice.axes, self._points[:, 0]
        energies, is_real = np.ma.masked_invalid(surface.energies), axis.labels is None
        panel.plot(axis.values, energies, "-" if is_real else "s", color=COLOURS[0], markersize=9)
        if len(points):
            spread = 0 if is_real else np.random.default_rng(0).uniform(-0.3, 0.3, len(points))
            floor = panel.get_xaxis_transform()
            panel.plot(points + spread, np.full(len(points), 0.02), "k|", alpha=0.4, transform=floor, label="data")
        if axis.values[0] <= (best := surface.minima[0, 0]) <= axis.values[-1]:
            panel.scatter(
                best, np.interp(best, axis.values, surface.energies), **_STAR_STYLE, label="predicted minimum"
            )
        self._set_energy_axis(panel)

    def _curve_for_each_label(self, panel: Axes, surface: Surface, labels: Sequence[Any]) -> None:
        (across, up), points = self.energy_slice.axes, self._points
        for place, (label, colour) in enumerate(zip(labels, COLOURS, strict=False)):
            energies, inputs = np.ma.masked_invalid(surface.energies[:, place]), points[points[:, 1] == place, 0]
            name = plain(f" {up.element} = {label}")  # a legend drops a name that starts with _
            panel.plot(across.values, energies, label=name, **line_style(place))
            style: dict[str, Any] = _DATA_STYLE | {"c": colour}
            panel.scatter(inputs, np.interp(inputs, across.values, energies.filled(np.nan)), **style)
        if len(points):
            panel.scatter([], [], **_DATA_STYLE, label="data, on its label's curve")
        lowest = np.ma.masked_invalid(surface.energies.min(1))
        panel.plot(across.values, lowest, color="0.85", linewidth=9, zorder=1, label="predicted minimum")
        self._set_energy_axis(panel)

    def _set_energy_axis(self, panel: Axes) -> None:
        low, high = self.scale
        panel.set(ylabel=self._energy_label, ylim=(low - 0.08 * (high - low), high + 0.04 * (high - low)))


def _cell_edges(axis: Axis) -> Range:
    """The outer edges of the cells whose centres are the axis's values."""
    half = 0.5 if axis.labels is not None else (axis.values[1] - axis.values[0]) / 2
    return axis.values[0] - half, axis.values[-1] + half


def _limits(axis: Axis) -> Range:
    return _cell_edges(axis) if axis.labels is not None else (axis.values[0], axis.values[-1])


def _label_axis(plot_axis: Any, axis: Axis) -> None:
    plot_axis.set_label_text(str(axis.element))
    if axis.labels is not None:
        shown = slice(None, None, -(-len(axis.labels) // _MAX_TICKS))
        names = [plain(str(label)) for label in axis.labels[shown]]
        is_crowded = plot_axis.axis_name == "x" and sum(map(len, names)) > 40
        plot_axis.set_ticks(axis.values[shown], names, rotation=90 * is_crowded)
