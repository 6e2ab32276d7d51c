"""What every plan offers for a weighted sum of the energy and costs on a block."""

from __future__ import annotations  # or they would import numpy.random

import abc
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import ImpossibleError
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.tables import Evaluated
from ebmdsl.program.program import Query

State = TypeVar("State")


class Solver(Protocol):
    """An outcome's labels are by position in the layout."""

    def reduce(self, over: Over, beta: float, differentiable: bool = False) -> Outcome:
        """The soft minimum of each sample's energy; the minimum for beta = inf."""

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        """For each variable, a row for each element; from a differentiable outcome."""

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        """With a stream for each sample, so that the draws depend on neither blocks nor threads."""

    def backward(self, outcome: Outcome, weights: Array) -> None:
        """Adds to what the problem's `table_gradients` returns."""


class RandomState:
    """A block's random numbers, and what its sampled queries carry from one evaluation to the next."""

    def __init__(self, *seeds: int) -> None:
        self._seeds = seeds
        self.repeats = False  # the first draws stand for good, as finite differences need
        self._states: dict[Any, Any] = {}

    @functools.cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(self._seeds)

    def reseed(self, number: int) -> None:
        self.random = np.random.default_rng([*self._seeds, number])

    def state(self, keys: Sequence[Any]) -> dict[str, Any]:
        return {"random": self.random.bit_generator.state, "carried": [self._states.get(key) for key in keys]}

    def restore(self, keys: Sequence[Any], state: dict[str, Any]) -> None:
        """What is carried comes from a file, so its query must check it."""
        self.random.bit_generator.state = state["random"]
        self._states = dict(zip(keys, state["carried"], strict=True))

    def draw(self, key: Any, next_state: Callable[[State | None], State]) -> State:
        if not (self.repeats and key in self._states):
            self._states[key] = next_state(self._states.get(key))
        return self._states[key]  # type: ignore[no-any-return]


class Problem(abc.ABC):
    layout: Layout  # of the discrete variables

    @property
    @abc.abstractmethod
    def solver(self) -> Solver: ...

    @abc.abstractmethod
    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        """A query of a loss."""

    @property
    def further_shapes(self) -> dict[str, Array]:
        """[samples, axes] for each of the marginals that is no variable's, and comes as one row."""
        return {}

    def has_ceiling(self, query: Query) -> bool:
        """Whether the value of this query over all is at most that over truth, and approximations may miss that."""
        return bool((self.layout.given >= 0).any())

    def backward(self, outcome: Outcome, weights: Array) -> None:
        """For what `ask` gave."""
        self.solver.backward(outcome, weights)

    @abc.abstractmethod
    def table_gradients(self) -> Iterable[tuple[Evaluated, list[Array]]]: ...

    @abc.abstractmethod
    def predict(self, over: Over, latent_beta: float) -> Outcome:
        """The best answers, with the latents summed out at this beta; for inf, minimised along with the outputs."""

    @abc.abstractmethod
    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        """Up to `count` ranks with distinct outputs, valued as in `predict`; inf where a sample has no more."""

    def scatter(self, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        """Random configurations that pay no heed to the energy, except that it is finite."""
        return self.solver.draw("all", 1e-20, count, streams)

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        """`bounds` and `values` lie on the two sides of the true values."""
        outcome = self.solver.reduce(over, beta)
        outcome.values = np.where(outcome.exact | (beta == np.inf), outcome.values, np.inf)
        return outcome

    def clip(self, outcome: Outcome, over: Over, beta: float) -> Outcome:
        """Moves the approximate values of a soft minimum into its `free_energy_bounds`.

        It is for values that are reported. The outcome's gradient stays that of the values before.
        """
        return outcome

    @abc.abstractmethod
    def why_forbidden(self, sample: int, over: Over) -> str:
        """The end of a sentence such as "its labels are forbidden"."""

    def require_possible(self, outcome: Outcome, over: Over, only_if_proven: bool = False) -> Outcome:
        is_lost = outcome.values == np.inf
        for sample in np.flatnonzero(is_lost & outcome.exact if only_if_proven else is_lost)[:1]:
            problem = "approximate inference found no configuration that is allowed, though there may be one"
            if outcome.exact[sample]:
                problem = "its labels are forbidden" if over == "truth" else "every configuration is forbidden"
                problem += self.why_forbidden(sample, over)
            raise ImpossibleError(f"{self.layout.batch.data.where(sample)}: {problem}")
        return outcome
