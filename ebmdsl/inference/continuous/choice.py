"""Which methods apply to a query on real variables. Inference and the text of `ebmdsl check` both ask here.

A sample tries a closed form, then an interior-point method, and then a grid or a search, until one serves it.
A *closed form* is a quadratic or a sum of norms (`cones`), and a *piecewise* energy is a quadratic with absolute
values or linear constraints. A sample's *dimensions* are its free real elements. A *case* is one configuration of the
discrete variables that share a factor with a group of real elements.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.program.options import FOR_REALS
from ebmdsl.program.program import ClosedForm, Piecewise, Tables

USUAL_GRID_DIMENSIONS, MOST_GRID_DIMENSIONS = 2, 3  # the most that get a grid: by default, and if the user asks for one
# The most cases of one group, where each has a closed form and where each needs a search.
MOST_EXACT_CASES, MOST_SEARCHED_CASES = 1024, 16


def closed_form_of(parts: Sequence[tuple[Tables, float]], method: str) -> ClosedForm | None:
    """The energy's closed form, unless a cost reads real variables or the user's `method` is a search."""
    if not parts or method in FOR_REALS or any(cost.points for cost, _ in parts[1:]):
        return None
    return parts[0][0].closed_form


@dataclass(frozen=True)
class Choice:
    """What decides the method. The arrays, and the masks that its properties give, have an entry for each sample."""

    parts: Sequence[tuple[Tables, float]]  # the energy and any costs, each with its multiple
    method: str  # that the user asked for
    is_soft: bool  # a soft minimum, and not a minimum
    has_side: bool  # only points far from the labels count, or only those near
    dimensions: Array
    is_open: Array  # no free element has a bound
    is_boxed: Array  # every free element has two
    has_fixed_labels: bool = True  # the discrete variables that share a factor with real ones have values
    is_whole: bool = True  # a sample has all its real elements, and not one group's

    @functools.cached_property
    def form(self) -> ClosedForm | None:
        """The closed form to use, if any."""
        return closed_form_of(self.parts, self.method) if self.has_fixed_labels else None

    @functools.cached_property
    def piecewise(self) -> Piecewise | None:
        """The energy as a quadratic with absolute values or constraints, if the query is its plain minimum."""
        is_plain = [scale for _, scale in self.parts] == [1] and not (self.is_soft or self.has_side)
        return self.parts[0][0].piecewise if is_plain and self.is_whole and self.method not in FOR_REALS else None

    @property
    def tries_closed_form(self) -> Array:
        """The minimum that it gives counts only if that is within the bounds, and on the right side."""
        return (self.is_open & (not self.has_side) | (not self.is_soft)) & (self.form is not None)

    @property
    def products(self) -> Tables | None:
        """The multiples of the products of two elements, if the energy is a quadratic with or without pieces."""
        if self.piecewise:
            return self.piecewise.products
        return self.form.tables if self.form and not self.form.cones else None

    @property
    def tries_interior_point(self) -> Array:
        """It succeeds if the energy is convex."""
        applies = self.products is not None and not (self.is_soft or self.has_side) and self.may_approximate
        return (self.dimensions > 1) & (~self.is_open | bool(self.piecewise)) & applies

    @property
    def is_convex(self) -> bool:
        """Whether the energy is known to be smooth and convex, over a convex region. A local minimum is then global."""
        is_plain = self.has_fixed_labels and not self.has_side and not any(cost.points for cost, _ in self.parts[1:])
        return is_plain and self.parts[0][0].is_convex and self.parts[0][1] > 0

    @property
    def tries_trapezoid(self) -> Array:
        """Of the samples that get quadrature, those that first try the trapezoidal rule."""
        return self.is_open & (self.dimensions <= USUAL_GRID_DIMENSIONS) & self.is_convex

    @property
    def may_approximate(self) -> bool:
        """Whether anything may follow the closed forms."""
        return self.method != "exact"

    @property
    def grid_dimensions(self) -> int:
        """The most that get a grid, or for a soft minimum quadrature."""
        rival = "langevin" if self.is_soft else "descent"
        return {"grid": MOST_GRID_DIMENSIONS, rival: 0}.get(self.method, USUAL_GRID_DIMENSIONS)

    @property
    def takes_grid(self) -> Array:
        """Of the samples that are left, those that get a grid or quadrature. The others get descent or annealing."""
        return (self.is_boxed | self.is_soft) & (self.dimensions <= self.grid_dimensions)

    @property
    def is_too_large_for_grid(self) -> Array:
        """Of the samples that are left, those that are refused since the user asked for a grid."""
        return (self.is_boxed | self.is_soft) & ~self.takes_grid & (self.method == "grid")

    @property
    def most_cases(self) -> int:
        """How many a group may have, if each is to be solved alone."""
        return MOST_EXACT_CASES if self.tries_closed_form.all() and not self.has_side else MOST_SEARCHED_CASES

    @property
    def gains_from_groups(self) -> Array:
        """Whether independent groups of elements would cut a large search into small ones."""
        is_direct = self.tries_closed_form | bool(self.piecewise) | self.has_side
        return np.asarray((self.dimensions > USUAL_GRID_DIMENSIONS) & ~is_direct)
