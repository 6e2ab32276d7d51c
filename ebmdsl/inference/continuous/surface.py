"""`Surface`: the energy as a function of real variables alone, which is all that the numerical methods see.

An *element* is one number of a real variable, and a *point* gives a value to each element of every sample. The energy
is a sum of tables that generated code fills, and *cotangents* are gradients for those tables. A *closed form* is an
energy that the compiler found to be quadratic, or a sum of norms.
"""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.choice import Choice
from ebmdsl.inference.continuous.space import Region, Space
from ebmdsl.inference.problem import Cache
from ebmdsl.inference.tables import Cotangents, Parts
from ebmdsl.program.program import ClosedForm, Tables

MOST_POINTS = 1200  # in one evaluation, which bounds its memory


class Reading(Protocol):
    """The result of evaluating a surface at some points."""

    values: Array  # float64 [samples, points]

    def cotangents(self, weights: Array) -> Cotangents:
        """For the gradient of the values, each times its weight. It may be called once."""


@dataclass(frozen=True)
class Coefficients:
    """The numbers of a closed form, such as the multiple of each product of two elements. Arrays are [coefficients]."""

    values: Array  # float64
    locate: Callable[[], list[Array]]  # gives `elements`, which a caller may have no need of
    rows: Array  # each one's row, if they are the entries of a Jacobian; else empty
    cotangents: Callable[[Array], Cotangents]  # from a gradient for each value

    @functools.cached_property
    def elements(self) -> list[Array]:
        """The one or two elements that each belongs to; -1 for one that the surface lacks."""
        return self.locate()


class Surface(abc.ABC):
    """Each sample's energy as a function of its real elements, less a constant for each sample, its `offsets`.

    Without that constant, a large cost that every point pays takes no digits from a search.
    """

    region: Region  # the points that the query ranges over
    parts: Parts  # the energy and any costs, each with its multiple
    beta: float  # the inverse temperature; inf for a minimum
    kept: Cache  # of what no parameter affects

    @property
    def space(self) -> Space:
        """The real elements that it is a function of."""
        return self.region.space

    @property
    @abc.abstractmethod
    def whole(self) -> "Surface":
        """The surface over all real elements of the batch (a `JointSurface`), of which this is a part or the whole."""

    @property
    @abc.abstractmethod
    def originals(self) -> Array:
        """Which of the joint surface's elements each element is."""

    @property
    @abc.abstractmethod
    def offsets(self) -> Array:
        """For each sample, the constant that the values leave out."""

    def choice(self, is_soft: bool) -> Choice:
        """The methods for its minimum over the real elements, or for its soft minimum."""
        region, parts = self.region, [(part.source, scale) for part, scale in self.parts]
        method = self.space.batch.inference.method
        return Choice(parts, method, is_soft, bool(region.side), region.dimensions, region.is_open, region.is_boxed)

    @property
    def most_points(self) -> int:
        """How many points one call of `read` may take."""
        return MOST_POINTS

    @abc.abstractmethod
    def within(self, region: Region) -> Self:
        """The same energy on another region of the same space."""

    @abc.abstractmethod
    def read(self, points: Array, differentiable: bool = False) -> Reading:
        """Evaluates the energy at points [elements, points]."""

    @abc.abstractmethod
    def coefficients(self, source: Tables, samples: Array | None = None) -> Coefficients:
        """Evaluates `source`, one of a closed form's sets of tables, without the energy's multiple in `parts`.

        Given the `samples` that `distinct_hessians` picked, it evaluates only those.
        """

    def distinct_hessians(self, form: ClosedForm) -> tuple[Array, Array]:
        """Sorts the samples into classes that have one Hessian over their free elements, at any parameters.

        Returns each class's first sample, in rising order, and each sample's class.
        """
        samples = np.arange(len(self.space.sizes))
        return samples, samples

    @abc.abstractmethod
    def slopes_of(self, cotangents: Cotangents, count: int) -> Array:
        """The gradient for the `count` points of the reading that gave these cotangents."""

    def runs_of(self, points: Array) -> list[slice]:
        """Cuts the points into runs that `read` can take."""
        return [slice(first, first + self.most_points) for first in range(0, points.shape[1], self.most_points)]

    def evaluate(self, points: Array, has_slopes: bool) -> tuple[Array, Array | None]:
        """The energy at one run of points, and if asked its gradient, which is 0 where the energy is inf."""
        reading = self.read(points, differentiable=has_slopes)
        if not has_slopes:
            return reading.values, None
        return reading.values, self.slopes_of(reading.cotangents(np.isfinite(reading.values) * 1.0), points.shape[1])

    def values(self, points: Array) -> Array:
        """The energy [samples, points] at any number of points."""
        return np.hstack([self.evaluate(points[:, run], has_slopes=False)[0] for run in self.runs_of(points)])

    def values_and_slopes(self, points: Array) -> tuple[Array, Array]:
        """The energy, and its gradient [elements, points]. That is 0 for a fixed element, or where it is not finite."""
        values, slopes = np.empty((len(self.space.sizes), points.shape[1])), np.empty(points.shape)
        for run in self.runs_of(points):
            values[:, run], slopes[:, run] = self.evaluate(points[:, run], has_slopes=True)
        np.copyto(slopes, 0, where=~(self.region.is_free[:, None] & np.isfinite(slopes)))
        return values, slopes
