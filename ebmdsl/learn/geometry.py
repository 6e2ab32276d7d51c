"""What is known of the objective's shape before the first step: from the regularizer, the model and the data."""

from collections.abc import Sequence

from ebmdsl.backends.interface import Array
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.learn import start, symmetry
from ebmdsl.learn.corpus import Corpus
from ebmdsl.learn.penalty import Penalty
from ebmdsl.learn.scaling.builder import Scaling
from ebmdsl.learn.scaling.coordinates import IDENTITY, Coordinates
from ebmdsl.learn.scaling.places import Places
from ebmdsl.learn.scaling.standardise import Standardiser
from ebmdsl.learn.settings import Pairing
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import Parameters, ParameterValues


class Geometry:
    """It depends on no parameter's value, so a resumed run finds it again."""

    def __init__(
        self,
        pairing: Pairing,
        objective: Objective,
        data: Corpus,
        point: ParameterValues,
        vocabulary: Vocabulary,
        frozen: Sequence[str],
        standardises: bool,
    ) -> None:
        self._graph, self._data, self._frozen, self._places = pairing.graph, data, frozen, Places(point, vocabulary)
        self.penalty, self.scaling, self._standardiser = Penalty.of(objective, point), Scaling(), None
        if standardises:
            self._standardiser = Standardiser(pairing.graph, pairing.formula, data, point, self._places, frozen)
            self.scaling = self._standardiser.scaling(self.penalty)

    def evened(self, is_pinned: Array | None = None) -> Coordinates:
        """For an optimiser whose steps grow with the gradient: coordinates in which the objective curves evenly.

        An entry that `is_pinned` moves with its own coordinate alone, so that its penalty keeps its form.
        """
        if not (self._standardiser and self.scaling.coordinates):
            return IDENTITY
        return self._standardiser.scaling(self.penalty, True, is_pinned).coordinates

    def first_point(self, params: Parameters, point: ParameterValues, seed: int) -> ParameterValues:
        """Where a run begins, given the present parameters."""
        if self.scaling.coordinates:
            free = [own for own in self._graph.schema.parameters if own.name not in self._frozen]
            untouched = [own for own in free if params.is_at_start(own.name, seed)]
            moved = start.scaled_start(point, untouched, self.scaling)
        else:
            moved = point
        deviations = symmetry.noise_to_break_symmetry(self._graph, self._data, point, self._places, self._frozen)
        return start.with_noise(moved, deviations, self.scaling, seed)
