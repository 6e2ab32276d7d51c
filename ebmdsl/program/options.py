"""What the user may say about inference."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal

from ebmdsl import pickles
from ebmdsl.errors import UsageError, unknown_choice

# Each method's name in plain words, for minima and for soft minima. `auto` serves the kind that a method lacks.
FOR_MINIMA = {
    "loopy": "loopy min-sum",
    "trws": "TRW-S",
    "cuts": "graph cuts",
    "anneal": "simulated annealing",
    "local": "local search",
    "mini_buckets": "mini-buckets",
}
FOR_SOFT_MINIMA = {
    "loopy": "loopy sum-product",
    "trw": "tree-reweighted sum-product",
    "mean_field": "mean field",
    "gibbs": "Gibbs sampling",
    "mini_buckets": "mini-buckets",
}
EXACT_FIRST = ("auto", "exact")  # the methods that try exact inference before any other
FOR_REALS = ("grid", "descent", "langevin")  # these, and importance sampling, leave discrete graphs to `auto`
# "ais" is `auto`, with annealed importance sampling for each sum that is not exact.
METHODS = (*EXACT_FIRST, *(FOR_MINIMA | FOR_SOFT_MINIMA), *FOR_REALS, "importance", "ais")
CANDIDATES = 100  # the values that importance sampling draws by default
NEAR_ZERO_BETA = 1e-20  # at which all finite energies are alike, and inf is still impossible
SCHEDULES = ("sequential", "parallel")  # of message passing

Side = Literal["lower", "upper"]  # of a bound on a soft minimum
BOUNDING: dict[Side, str] = {"lower": "trw", "upper": "mean_field"}  # the method that gives each bound


@dataclass(frozen=True)
class Inference:
    """A method of inference and its options. None leaves an option to the method."""

    method: str = "auto"
    iterations: int | None = None
    damping: float | None = None
    tolerance: float | None = None
    schedule: str = "sequential"
    polish: bool = True  # whether local search improves an approximate minimum
    memory: float | None = None  # in megabytes, for one sample's messages in exact inference
    seed: int = 0
    draws: int | None = None  # descent's starts, the chains of langevin, gibbs or ais, or importance's values
    beam: float | None = None  # a lattice's beam search drops the states that are this far above the best of their step

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UsageError(unknown_choice("inference method", self.method, METHODS))
        if self.schedule not in SCHEDULES:
            raise UsageError(unknown_choice("schedule", self.schedule, SCHEDULES))
        self._settle("iterations", int, 1, 2**31, "a whole number, 1 or more, and below 2**31")
        self._settle("draws", int, 1, 2**20, "a whole number, 1 or more, and below 2**20")
        self._settle("damping", float, 0, 1, "a number from 0 to just below 1")
        self._settle("tolerance", float, 0, math.inf, "a number, 0 or more")
        self._settle("beam", float, 1e-30, math.inf, "a positive number")
        self._settle("memory", float, 1e-9, 1e8, "a positive number of megabytes, below 1e8")
        self._settle("seed", int, 0, 2**64, "a whole number, 0 or more")
        if not isinstance(self.polish, bool) or self.seed is None:
            raise UsageError(f"polish is True or False, and seed a whole number; not {self.polish!r}, {self.seed!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.open_inference, (dict(vars(self)),)

    def _settle(self, name: str, kind: type[Any], least: float, beyond: float, wanted: str) -> None:
        """Checks that an option is None or in [least, beyond), and converts it to `kind`, so that its repr is a
        literal.

        `wanted` describes the valid values for the error.
        """
        value: Any = getattr(self, name)
        if value is not None:
            if not isinstance(value, numbers.Integral if kind is int else numbers.Real) or not (
                least <= kind(value) < beyond
            ):
                raise UsageError(f"{name} is {wanted}; not {value!r}")
            object.__setattr__(self, name, kind(value))

    @staticmethod
    def of(choice: Any) -> "Inference":
        """The options from what a user passed: an `Inference`, a method's name, or None for the defaults."""
        return choice if isinstance(choice, Inference) else Inference("auto" if choice is None else choice)

    @property
    def tries_exact(self) -> bool:
        """Whether a discrete graph gets exact inference where that fits in memory."""
        return self.method not in FOR_MINIMA and self.method not in FOR_SOFT_MINIMA

    @property
    def candidates(self) -> int:
        """How many values of a variable importance sampling draws; 0 if it was not asked for."""
        return (self.draws or CANDIDATES) if self.method == "importance" else 0

    @property
    def megabytes(self) -> float:
        """The `memory` option, or its default for this method."""
        return self.memory or (2048 if self.method == "exact" else 512)

    def method_for(self, beta: float) -> str:
        """The method for a soft minimum at `beta`, or a minimum for inf; "auto" if the chosen one cannot do that."""
        serves = FOR_MINIMA if beta == math.inf else FOR_SOFT_MINIMA
        return self.method if self.method in serves or self.method == "exact" else "auto"
