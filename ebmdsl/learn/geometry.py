"""What is known of the objective before the first step: the regularizer's coefficients and the scale of the data.

From those come the coordinates in which the optimisers work (see `scaling/`), and the starting point.
"""

import functools
from collections.abc import Sequence

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.semantics import curvature
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.learn import start, symmetry
from ebmdsl.learn.corpus import Corpus
from ebmdsl.learn.penalty import Penalty
from ebmdsl.learn.scaling.builder import Scaling
from ebmdsl.learn.scaling.coordinates import IDENTITY, Coordinates
from ebmdsl.learn.scaling.indexing import EntryIndexer
from ebmdsl.learn.scaling.standardise import Standardiser
from ebmdsl.learn.settings import TrainingTask
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import Parameters, ParameterValues


class Geometry:
    """The regularizer's coefficients, in `penalty`, and the map that standardises the data, in `scaling`.

    Neither depends on the parameters' values, so a resumed run computes them again. Without `standardises`, the scaling
    is the identity. `point` holds the parameters, and `frozen` names those that training leaves alone.
    """

    def __init__(
        self,
        task: TrainingTask,
        objective: Objective,
        data: Corpus,
        point: ParameterValues,
        vocabulary: Vocabulary,
        frozen: Sequence[str],
        standardises: bool,
    ) -> None:
        self._graph, self._data, self._frozen = task.graph, data, frozen
        self._formula = task.formula
        self._indexer = EntryIndexer(point, vocabulary)
        self.penalty, self.scaling, self._standardiser = Penalty.of(objective, point), Scaling(), None
        if standardises:
            self._standardiser = Standardiser(task.graph, task.formula, data, point, self._indexer, frozen)
            self.scaling = self._standardiser.scaling(self.penalty)

    @property
    def is_never_negative(self) -> bool:
        """Whether a loss that has the form of a hinge is sure to be at least 0."""
        return curvature.is_never_negative(self._formula)

    def equal_curvature_coordinates(self, is_pinned: Array | None = None) -> Coordinates:
        """Coordinates in which the objective curves about equally along every axis.

        They suit methods whose steps grow with the gradient, such as SGD and L-BFGS. An entry that `is_pinned` depends
        on its own coordinate alone, so that its L1 or L2 penalty stays separable.
        """
        if not (self._standardiser and self.scaling.coordinates):
            return IDENTITY
        return self._standardiser.scaling(self.penalty, True, is_pinned).coordinates

    @functools.cached_property
    def has_hidden_values(self) -> bool:
        """Whether some parameters run over values that the data does not give, such as a mixture's components."""
        return any(symmetry.hidden_values(self._graph, self._data))

    def largest_step(self, point: ParameterValues) -> float:
        """How far all entries may move at once, in standardised coordinates, without upsetting the energies."""
        return symmetry.largest_step(self._graph, point, self._frozen)

    def first_point(self, params: Parameters, point: ParameterValues, seed: int) -> ParameterValues:
        """Where a run begins: `point`, with declared starting values rescaled for the data, and symmetries broken."""
        if self.scaling.coordinates:
            free = [parameter for parameter in self._graph.schema.parameters if parameter.name not in self._frozen]
            untouched = [parameter for parameter in free if params.is_at_start(parameter.name, seed)]
            moved = start.scaled_start(point, untouched, self.scaling)
        else:
            moved = point
        deviations = symmetry.noise_to_break_symmetry(self._graph, self._data, point, self._indexer, self._frozen)
        return start.with_noise(moved, deviations, self.scaling, seed)
