"""An energy with the labels that a query holds fixed, and its closed form where the free elements are independent.

An element is *clamped* if the query holds its label fixed, and otherwise *free*. *Beliefs* and *unary* energies are
arrays [samples, chains, values, elements].
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.semiring import random_words
from ebmdsl.data.dataset import MISSING
from ebmdsl.inference.dense.energy import DenseEnergy
from ebmdsl.inference.dense.kernels.reference import VALUES, total
from ebmdsl.inference.dense.state import State
from ebmdsl.inference.dense.wiring import Group
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome

# Gives random bits for each element, as uint32 [samples or 1, chains, elements] on the host.
RandomBits = Callable[[], Array]


def random_bits(random: np.random.Generator, *shape: int) -> Array:
    """Random uint32 of this shape, which take a fraction of the time of reals."""
    count = math.prod(shape)
    return random.bit_generator.random_raw(-(-count // 2)).view(np.uint32)[:count].reshape(shape)


def keyed_bits(keys: Array, sweep: int, elements: int) -> Array:
    """For uint64 keys [samples, chains], random uint32 for each element in one sweep. kernels/sweeps.h has the same."""
    words = random_words(random_words(keys, sweep)[:, :, None], np.arange(-(-elements // 2)))
    return words.astype("<u8", copy=False).view("<u4")[:, :, :elements]


class Task:
    """The configurations of `energy` that agree with the labels of `layout`; or all, if that is None.

    In place of a layout, `outputs` may give a label for every output's element, as `fixed` does.
    """

    def __init__(self, energy: DenseEnergy, layout: Layout | None, outputs: Array | None = None) -> None:
        self.energy, self.wiring, self.options, self._layout = energy, energy.wiring, energy.batch.inference, layout
        self.kernels = energy.kernels
        if outputs is not None:
            self.fixed = outputs
        self._has_free = [
            not variable.is_output
            or (outputs is None if layout is None else energy.batch.column(variable.name).min(initial=0) < 0)
            for variable in self.wiring.variables
        ]
        self.groups = [group for group in self.wiring.groups if self._has_free[group.variable]]  # those of a sweep

    @functools.cached_property
    def fixed(self) -> Array:
        """[samples, elements]: each clamped element's label, and a negative number for the free ones."""
        fixed = np.full((self.energy.samples, self.wiring.size), MISSING, np.int32)
        for variable in (variable for variable in self.wiring.variables if variable.is_output and self._layout):
            fixed[:, variable.positions] = self.energy.batch.column(variable.name).reshape(len(fixed), -1)
        return fixed

    @functools.cached_property
    def is_free(self) -> Array:
        """[samples, elements]: marks the free elements."""
        return self.fixed < 0

    @functools.cached_property
    def clamped(self) -> State:
        """The state of the clamped elements alone. It is shared, so copy it to change it."""
        return State.of(self.energy, self.fixed)

    @functools.cached_property
    def clamped_energies(self) -> Array:
        """For each sample, the energy of its clamped elements alone."""
        return self.clamped.energies()[:, 0]

    @functools.cached_property
    def unary(self) -> dict[int, Array]:
        """For each variable with free elements, its unary energies, with inf at the values that the labels rule out."""
        layout, found = self._layout, {}
        for number, variable in enumerate(self.wiring.variables):
            if not self._has_free[number]:
                continue
            found[number] = self.energy.unary[number]
            if layout is not None and variable.is_output:
                agrees = layout.agreeing(layout.positions[variable.name], variable.width)
                agrees = agrees.reshape(self.energy.samples, 1, variable.elements, -1).transpose(0, 1, 3, 2)
                found[number] = np.where(self.energy.batch.place(agrees), found[number], np.inf)
        return found

    @functools.cached_property
    def is_independent(self) -> Array:
        """For each sample, whether no coupling joins two free elements."""
        return self.wiring.are_independent(self.is_free)

    @functools.cached_property
    def is_impossible(self) -> Array:
        """For each sample, whether its clamped elements are forbidden, or leave some element with no value."""
        if self.energy.is_finite and (self.fixed >= MISSING).all():
            return np.zeros(self.energy.samples, bool)
        found = self.clamped_energies == np.inf
        for energies in (self._local if self.energy.forbids_pairs else self.unary).values():
            found = found | (total(energies.min(VALUES))[:, 0] == np.inf)
        return np.asarray(found)

    def new_outcome(self) -> Outcome:
        """An outcome in which no sample is solved yet."""
        return Outcome.unknown(self.energy.samples, np.maximum(self.fixed, 0).reshape(-1))

    def started(self, chains: int, beliefs_of: Callable[[int], Array]) -> State:
        """A state of so many chains, in which each variable that has free elements gets `beliefs_of` its number."""
        arrays = (
            beliefs_of(n) if n in self.unary else b for n, b in enumerate(self.clamped.complete(allows_none=True))
        )
        return State(self.energy, [_spread(array, self.energy.samples, chains) for array in arrays])

    def drawn(self, energies: dict[int, Array], beta: float, bits: Array) -> State:
        """A state whose free elements are drawn independently, by these energies for each variable that has any."""
        placed, variables = self.energy.batch.place(bits), self.wiring.variables
        return self.started(
            bits.shape[1], lambda n: self.kernels.draw(energies[n], beta, placed[..., variables[n].positions])
        )

    # The rest is exact for the samples that are independent.

    @functools.cached_property
    def _local(self) -> dict[int, Array]:
        """The energies of each element's values given the clamped ones, for the variables with free elements."""
        return {number: self.clamped.local(Group(number, None), unary) for number, unary in self.unary.items()}

    def _with_free(self, beliefs_of: Callable[[int], Array]) -> State:
        state = self.clamped.copy()  # which keeps the fields of the variables that are wholly clamped
        for number in self._local:
            state.update(Group(number, None), _spread(beliefs_of(number), self.energy.samples, 1))
        return state

    def closed_form(self, beta: float) -> tuple[Array, State]:
        """Each sample's soft minimum without its constant, and the marginals."""
        solved = {number: self.kernels.soft_minima(local, beta) for number, local in self._local.items()}
        values = self.clamped_energies
        for number, (minima, _) in solved.items():
            if not (is_free := self.is_free[:, None, None, self.wiring.variables[number].positions]).all():
                minima = np.where(self.energy.batch.place(is_free), minima, 0)
            values = values + total(minima)[:, 0]
        return values, self._with_free(lambda number: solved[number][1])

    def draw_independently(self, beta: float, bits: Array) -> State:
        """A draw for each sample, by random bits [samples, 1, elements]."""
        placed, variables = self.energy.batch.place(bits), self.wiring.variables
        return self._with_free(lambda n: self.kernels.draw(self._local[n], beta, placed[..., variables[n].positions]))


def _spread(beliefs: Array, samples: int, chains: int) -> Array:
    """The beliefs with a row for each sample and chain."""
    shape = (samples, chains, *beliefs.shape[2:])
    return beliefs if beliefs.shape == shape else np.broadcast_to(beliefs, shape).copy()
