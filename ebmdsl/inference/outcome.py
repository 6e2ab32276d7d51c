"""The result of one query on a batch, whichever plan gave it.

A *pullback* is a function that adds the gradient of the result, as in reverse-mode autodiff.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array

# Takes a weight for each sample and the plan's own kind of gradient, and adds to that.
# It returns False if time ran out.
Pullback = Callable[[Array, Any], bool | None]
BEATEN_BY = 1e-3  # an approximate value that is above its ceiling by less may be so by rounding


@dataclass(frozen=True)
class Listed:
    """A list of its own length for each sample, joined end to end."""

    items: Array  # [items, parts]: an item is a tuple of numbers, such as a state's coordinates
    counts: Array  # [samples]: the length of each list
    domains: tuple[str | None, ...]  # for each part, the domain whose labels it numbers; None for a plain number

    def split(self) -> list[Array]:
        """Each sample's items."""
        return np.split(self.items, np.cumsum(self.counts)[:-1])


@dataclass
class Outcome:
    """The value of one query for each sample, and how far it can be trusted.

    Several methods may share the work; each fills in the samples that it serves.
    """

    values: Array  # float64 [samples]
    labels: Array  # for each discrete element of the batch, its label in the configuration with that value, if any
    bounds: Array  # lower bounds on the true values; -inf for none
    exact: Array  # bool [samples]
    converged: Array  # bool [samples]
    approximations: set[str] = field(default_factory=set)  # the methods behind the values that are not exact
    pullbacks: list[Pullback] = field(default_factory=list)
    reals: dict[str, Array] = field(default_factory=dict)  # beside the labels: each real variable's elements
    lists: dict[str, Listed] = field(default_factory=dict)  # a lattice's path, and the sequence that it emits
    errors: Array | None = None  # the standard error of each value, if any is a Monte Carlo estimate

    @staticmethod
    def exactly(values: Array, labels: Array) -> "Outcome":
        """An outcome whose values are all exact."""
        exact = np.empty(len(values), bool)
        exact.fill(True)  # quicker to call than `np.ones`
        return Outcome(values, labels, values.copy(), exact, exact.copy())

    @staticmethod
    def unknown(samples: int, labels: Array) -> "Outcome":
        """An outcome that no method has served yet: the values are inf, and the bounds -inf."""
        never = np.zeros(samples, bool)
        return Outcome(np.full(samples, np.inf), labels, np.full(samples, -np.inf), never, never.copy())

    @staticmethod
    def gathered(outcomes: Sequence["Outcome"], rows: Array) -> "Outcome":
        """The values and their exactness at some rows of the outcomes, joined end to end. It has no configurations."""
        values, bounds, exact, converged = (
            np.concatenate([getattr(outcome, name) for outcome in outcomes])[rows]
            for name in ("values", "bounds", "exact", "converged")
        )
        methods = {method for outcome in outcomes for method in outcome.approximations if not exact.all()}
        errors = np.concatenate([outcome.standard_errors for outcome in outcomes])[rows]
        return Outcome(values, np.zeros(0, np.int32), bounds, exact, converged, methods, errors=errors)

    @property
    def standard_errors(self) -> Array:
        """`errors`, or zeros if there are none."""
        return np.zeros(len(self.values)) if self.errors is None else self.errors

    def settle(self, proven: Array) -> None:
        """Marks some samples' values as exact."""
        self.bounds[proven] = self.values[proven]
        self.exact |= proven
        self.converged |= proven

    def credit(self, chosen: Array, method: str) -> None:
        """Records the method's name if it left any of the chosen samples approximate."""
        if (chosen & ~self.exact).any():
            self.approximations.add(method)

    def add_gradient(self, weights: Array, gradient: Any) -> bool:
        """Adds the gradient of the values, times `weights`, to `gradient`. Returns False if time ran out."""
        weights = np.where(self.values < np.inf, weights, 0).astype(np.float64)
        return False not in [pullback(weights, gradient) for pullback in self.pullbacks]


@dataclass(frozen=True)
class Exactness:
    """How many samples' results are approximate, and why. As text, it completes "the result is ..."."""

    samples: int = 0
    approximate: int = 0
    unconverged: int = 0
    methods: frozenset[str] = frozenset()
    beaten: int = 0  # values over all answers that exceeded those over the given labels, which proves them inexact
    error: float = 0  # the largest standard error of a Monte Carlo estimate

    @staticmethod
    def of(*outcomes: Outcome) -> "Exactness":
        """Counts a sample as approximate if it is so in any of these outcomes, which are for the same samples."""
        samples = len(outcomes[0].values) if outcomes else 0
        methods = frozenset(method for outcome in outcomes for method in outcome.approximations)
        if not methods:
            return Exactness(samples)
        exact, converged = (np.all([getattr(o, flag) for o in outcomes], 0) for flag in ("exact", "converged"))
        error = float(np.linalg.norm([outcome.standard_errors for outcome in outcomes], axis=0).max())
        return Exactness(samples, int((~exact).sum()), int((~converged).sum()), methods, error=error)

    def __add__(self, other: "Exactness") -> "Exactness":
        return Exactness(
            self.samples + other.samples,
            self.approximate + other.approximate,
            self.unconverged + other.unconverged,
            self.methods | other.methods,
            self.beaten + other.beaten,
            max(self.error, other.error),
        )

    def __str__(self) -> str:
        return self._text(f"{self.approximate} of {self.samples} samples")

    def so_far(self) -> str:
        """The text for work that goes on, such as training, of whose samples only some have been counted."""
        return self._text(f"at least {self.approximate} of its samples")

    def _text(self, count: str) -> str:
        text = f"approximate, by {' and '.join(sorted(self.methods))}"
        if self.error:
            text += f" with a standard error of {'' if self.samples == 1 else 'up to '}{self.error:.2g}"
        if self.samples == 1:
            return text + (", and not known to have converged" if self.unconverged else "")
        text += f", for {count}"
        return text + (f" ({self.unconverged} not known to have converged)" if self.unconverged else "")
