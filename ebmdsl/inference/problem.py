"""The queries that every structure answers, for a weighted sum of the energy and costs on one block.

A *structure* is a kind of model with algorithms of its own, and a *block* a batch of samples that is solved at once.
The energy is a sum of tables, one for each term, and *cotangents* are gradients for those. `beta` is the inverse
temperature: a *soft minimum* is -log(sum(exp(-beta energy))) / beta, which is the minimum for beta = inf.
"""

from __future__ import annotations  # or they would import numpy.random

import abc
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.backends.semiring import random_words
from ebmdsl.errors import ImpossibleError, NumericError, UsageError
from ebmdsl.inference.layout import FactorTables, Instances, Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.tables import Evaluated
from ebmdsl.program.options import NEAR_ZERO_BETA
from ebmdsl.program.program import Query

if TYPE_CHECKING:
    from ebmdsl.inference.arcs import Arcs, Step

State = TypeVar("State")
# What a plan keeps in a block, from one set of parameters to the next.
Cache = dict[Any, Any]
# Importance sampling's draws. For each variable, [elements, candidates]: the values, and minus their log weights.
Candidates = Mapping[str, tuple[Array, Array]]


class DivergenceError(NumericError):
    """A minimum or an integral does not exist, because the energy stops rising as a variable grows."""


class Solver(Protocol):
    """Reduces a problem's energy over a set of configurations. An outcome's labels are by position in the layout.

    The set is "all", "truth" (those that agree with the given labels) or "wrong" (those that do not).
    """

    def reduce(self, over: Over, beta: float, differentiable: bool = False) -> Outcome:
        """The soft minimum of each sample's energy; the minimum for beta = inf."""

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        """For each variable, a row of probabilities for each element. `outcome` is a differentiable one."""

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        """`count` draws. Each sample has its own stream, so that they depend on neither blocks nor threads."""

    def backward(self, outcome: Outcome, weights: Array) -> None:
        """Adds the gradient of the outcome's values, times `weights`, to the problem's `table_gradients`."""


class Conditionals(NamedTuple):
    """The energy with one element of an output at each of its values, and all the other outputs at their labels."""

    # For each output, [elements, values] on the back end's device, with the latents summed out. Each row may lack a
    # finite constant.
    energies: Mapping[str, Array]
    # Takes their cotangents, in which each row adds up to 0, and returns what `Problem.table_gradients` would.
    backward: Callable[[Mapping[str, Array]], Iterable[tuple[Evaluated, list[Array]]]]


def without_error(outcome: Outcome) -> Outcome:
    """The `Problem.estimate` of a structure that cannot anneal. Raises a UsageError unless the outcome is exact."""
    if not outcome.exact.all():
        raise UsageError("annealed importance sampling needs a graph of discrete variables; see free_energy")
    return outcome


class RandomState:
    """A block's random numbers, and what its sampled queries carry from one evaluation to the next."""

    def __init__(self, *seeds: int) -> None:
        self._seeds = seeds
        self._key_seeds, self._keys = seeds[:1], None
        self.repeats = False  # if set, every evaluation reuses the first draws, as finite differences need
        self._states: dict[Any, Any] = {}

    @functools.cached_property
    def random(self) -> np.random.Generator:
        """The generator, which is made on first use."""
        return np.random.default_rng(self._seeds)

    def reseed(self, number: int) -> None:
        """Starts a stream that differs for each `number`."""
        self.random = np.random.default_rng([*self._seeds, number])
        self._key_seeds, self._keys = (self._seeds[0], number), None

    def keys(self, numbers: Array) -> Array:
        """A uint64 seed for each of the samples with these numbers. Whoever uses one adds 1 to it, in place.

        Unlike the generator's numbers, they do not depend on how the samples are cut into blocks.
        """
        keys: Any = self._keys
        if not (isinstance(keys, np.ndarray) and keys.shape == numbers.shape and keys.dtype == np.int64):
            keys = random_words(np.random.SeedSequence(self._key_seeds).generate_state(1, np.uint64), numbers)
        self._keys = keys = np.require(keys, requirements=["C", "A", "W"]).view(np.int64)
        return np.asarray(keys.view(np.uint64))

    def state(self, keys: Sequence[Any]) -> dict[str, Any]:
        """What a checkpoint keeps: the generator's state, and what each of these queries carries."""
        carried = [self._states.get(key) for key in keys]
        return {"random": self.random.bit_generator.state, "carried": carried, "keys": self._keys}

    def restore(self, keys: Sequence[Any], state: dict[str, Any]) -> None:
        """Takes back the result of `state`. That comes from a file, so a query must check what it carries."""
        self.random.bit_generator.state = state["random"]
        self._states = dict(zip(keys, state["carried"], strict=True))
        self._keys = state.get("keys")

    def draw(self, key: Any, next_state: Callable[[State | None], State]) -> State:
        """Advances what the query `key` carries, such as its Markov chains; `next_state` gets None at first."""
        if not (self.repeats and key in self._states):
            self._states[key] = next_state(self._states.get(key))
        return self._states[key]  # type: ignore[no-any-return]


class Problem(abc.ABC):
    """The energy of one block at one set of parameters. `Plan.problem` makes it, and each query gives an `Outcome`."""

    layout: Layout  # of the discrete variables
    has_density = False  # whether its distribution is a density, whose entropy may be negative

    @property
    @abc.abstractmethod
    def solver(self) -> Solver:
        """What computes the minima, sums and draws."""

    @abc.abstractmethod
    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        """Answers a query of a loss."""

    def report(self, query: Query, random_state: RandomState) -> Outcome:
        """As `ask`, for a figure that is reported and trains nothing."""
        outcome = self.ask(query, False, random_state)
        return outcome if query.over == "samples" else self.clip(outcome, query.configurations, query.beta)

    @property
    def may_forbid(self) -> bool:
        """False if every configuration is known to have a finite energy."""
        return True

    def tabulated(self) -> Problem:
        """The same problem with a table for each of the energy's terms, for a caller that must see their instances."""
        return self

    @property
    def factor_tables(self) -> FactorTables | None:
        """The energy as tables over discrete variables; None unless the plan `has_factor_tables`."""
        return None

    @property
    def further_shapes(self) -> dict[str, Array]:
        """The shapes [samples, axes] of the marginals that are no variable's, such as a lattice's, by name.

        `Solver.marginals` gives each of those as one flat array.
        """
        return {}

    @property
    def tiltable(self) -> Sequence[str]:
        """The marginals that no unary factor can reach, such as those of a lattice's states, but that `tilted` can."""
        return ()

    def tilted(self, energies: Mapping[str, Array]) -> Problem:
        """The problem with an energy added for each of these marginals, which gives those a gradient.

        The arrays are on the host, in the order of `Solver.marginals`. The result serves `reduce` and its gradient.
        """
        raise NotImplementedError

    def conditionals(self, beta: float) -> Conditionals | None:
        """What pseudo-likelihood needs, if the structure can give it directly for these labels; otherwise None."""
        return None

    def has_ceiling(self, query: Query) -> bool:
        """Whether the query's value over "truth" is an upper bound on that over "all", which an approximation may
        break."""
        return bool(self.layout.is_labelled.any())

    def backward(self, outcome: Outcome, weights: Array) -> None:
        """As `Solver.backward`, for an outcome of `ask`."""
        self.solver.backward(outcome, weights)

    @abc.abstractmethod
    def table_gradients(self) -> Iterable[tuple[Evaluated, list[Array]]]:
        """The tables, each with the cotangents that `backward` has added up for it."""

    def traced_minimum(self, over: Over) -> Outcome:
        """The best configuration with the latents minimised. `backward` then marks the entries that it reads."""
        outcome = self.solver.reduce(over, math.inf, differentiable=True)
        return self.require_possible(outcome, over, only_if_proven=True)

    def factor_marginals(self, over: Over, beta: float) -> tuple[Outcome, list[tuple[Instances, Array]]]:
        """The soft minimum, and for each term that reads variables the joint probabilities in each instance."""
        raise UsageError("factor marginals are for graphs of discrete variables; see marginals")

    def arcs(self, over: Over, beta: float) -> tuple[Outcome, list[Arcs]]:
        """The soft minimum, and each sample's arcs with their marginals. It is one of `Plan.further_queries`."""
        raise NotImplementedError

    def steps(self, over: Over) -> list[Step]:
        """For a chart, the first sample's best derivation in preorder. What its end sets is listed with the root."""
        raise NotImplementedError

    def covariances(self, over: Over, beta: float) -> tuple[Outcome, list[Array]]:
        """The soft minimum, and the covariance of each sample's real elements. It is one of `Plan.further_queries`."""
        raise NotImplementedError

    @abc.abstractmethod
    def predict(self, over: Over, latent_beta: float) -> Outcome:
        """The best answers, with the latents summed out at this beta; for inf, minimised along with the outputs."""

    @abc.abstractmethod
    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        """Up to `count` outcomes, the n-th with each sample's n-th best outputs, valued as in `predict`.

        The value is inf where a sample has no more.
        """

    def scatter(self, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        """Random configurations that pay no heed to the energy, except that it is finite."""
        return self.solver.draw("all", NEAR_ZERO_BETA, count, streams)

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        """An outcome whose `bounds` and `values` lie on the two sides of the true values."""
        outcome = self.solver.reduce(over, beta)
        outcome.values = np.where(outcome.exact | (beta == np.inf), outcome.values, np.inf)
        return outcome

    def estimate(self, over: Over, beta: float) -> Outcome:
        """The soft minimum at a finite beta: exact, or else by annealed importance sampling, with its `errors`."""
        return without_error(self.solver.reduce(over, beta))

    def clip(self, outcome: Outcome, over: Over, beta: float) -> Outcome:
        """Moves the approximate values of a soft minimum into its `free_energy_bounds`.

        It is for values that are reported. The outcome's gradient stays that of the values before.
        """
        return outcome

    @abc.abstractmethod
    def why_forbidden(self, sample: int, over: Over) -> str:
        """The end of a sentence such as "its labels are forbidden"."""

    def require_possible(self, outcome: Outcome, over: Over, only_if_proven: bool = False) -> Outcome:
        """Returns the outcome, or raises an ImpossibleError for the first sample whose value is inf.

        With `only_if_proven`, an inf from approximate inference passes.
        """
        is_lost = (outcome.values == np.inf) & outcome.exact if only_if_proven else outcome.values == np.inf
        if is_lost.any():
            sample = int(is_lost.argmax())
            problem = "approximate inference found no configuration that is allowed, though there may be one"
            if outcome.exact[sample]:
                problem = "its labels are forbidden" if over == "truth" else "every configuration is forbidden"
                problem += self.why_forbidden(sample, over)
            raise ImpossibleError(f"{self.layout.batch.data.where(sample)}: {problem}")
        return outcome
