"""What a structure of arcs has to compute. `ArcSolver` builds every query on these few methods.

Each *item* of a sample takes one *column*, and such a pair is an *arc*. The structure says which sets of arcs are
*valid*, as the trees are. A *soft minimum* is -log(sum(exp(-beta energy))) / beta over the valid sets.
"""

from __future__ import annotations  # or they would import numpy.random

import abc
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.arc_factored.matrices import Matrices


class Sums(NamedTuple):
    """The soft minimum of each sample; inf where nothing is valid."""

    values: Array
    marginals: Array | None  # shaped like the energies, if they were asked for; 0 for an arc that cannot be taken
    bounds: Array  # lower bounds on the true values
    exact: Array  # bool [samples]
    converged: Array  # bool [samples]; if so, an approximate value is an upper bound

    @staticmethod
    def exactly(values: Array, marginals: Array | None) -> Sums:
        """Sums that are all exact."""
        always = np.ones(len(values), bool)
        return Sums(values, marginals, values, always, always)


class Methods(NamedTuple):
    """A structure's algorithms in plain words."""

    heading: str
    minimum: str
    sums: str
    draws: str
    notes: Sequence[str]  # sentences, on their cost above all


class Algorithms(abc.ABC):
    """The algorithms of one structure on one back end. All arrays are on the host."""

    # What warnings call the methods behind results that are not exact.
    approximate_sums: ClassVar[str] = ""
    approximate_draws: ClassVar[str] = ""

    @abc.abstractmethod
    def best(self, matrices: Matrices) -> tuple[Array, Array]:
        """Each sample's least energy, and the column that each item takes there: any column, where that is inf."""

    @abc.abstractmethod
    def sums(self, matrices: Matrices, beta: float, wants_marginals: bool) -> Sums:
        """The soft minima at a finite beta."""

    @abc.abstractmethod
    def draw(
        self, matrices: Matrices, beta: float, count: int, streams: Sequence[np.random.Generator]
    ) -> tuple[Array, Array]:
        """The columns [count, rows] of random valid sets, and whether each sample's are drawn exactly.

        Each sample has a stream of its own. One with nothing valid gets the column 0 throughout.
        """

    @abc.abstractmethod
    def why_invalid(self, given: Sequence[int], columns: int) -> str | None:
        """Why no valid set has these columns, of which a negative one is free; None if no reason is plain to see.

        The text follows the output's name, as in "is no tree: ...".
        """
