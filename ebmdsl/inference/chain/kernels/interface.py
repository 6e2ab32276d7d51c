"""What every back end's chain kernels take and give.

An array marked (device) is on the GPU if the back end has one. All others are on the host.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ebmdsl.backends.interface import Array, Over

NO_LINK = -1  # in `Chains.link_at` and `Windows.at`: no such table leads into this position


@dataclass(frozen=True)
class Windows:
    """The further tables of a chain of order k >= 2, each over a position's label and the k labels before it.

    A label before the start of the sample counts as 0. No table leads into a sample's first position.
    """

    tables: Array  # [tables, labels, ..., labels], with the oldest label first
    at: Array  # int32 [positions]: the table that leads into a position, or NO_LINK


@dataclass(frozen=True)
class Chains:
    """A batch of linear chains, one for each sample, with their positions end to end. Energies are finite or +inf."""

    starts: Array  # int64 [samples + 1]
    unary: Array  # (device) [positions, labels]
    links: Array  # (device) [tables, labels before, labels after]: the transition energies
    link_at: Array  # int32 [positions]: the table that leads into a position, or NO_LINK
    given: Array  # int32 [positions]: the label, or a negative number for none
    windows: Windows | None = None  # only where the back end has no device
    # Only for "wrong", where some labels are sets. Bool [positions, labels]: those that agree, in place of `given`.
    agreeing: Array | None = None

    @property
    def order(self) -> int:
        """How many labels before its own a position's tables read."""
        return 1 if self.windows is None else self.windows.tables.ndim - 2


@dataclass(frozen=True)
class ChainPass:
    """The result of a forward pass."""

    values: Array  # float64 [samples]
    path: Array  # int32 [positions]: the best labels, where beta is inf and the value finite
    # Given a weight a sample, adds to the (device) gradients of `unary` and, unless it is None, of `links`. A chain
    # with windows takes that of their tables last, which is None if that of `links` is.
    backward: Callable[..., None]


class ChainKernels(Protocol):
    """Forward-backward, Viterbi, n-best and sampling.

    `over` is the set of paths that count: "all", "truth" (those that agree with the given labels) or "wrong" (the
    rest).
    """

    def forward(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        """The soft minimum of each sample's energy; the minimum for beta = inf."""

    def best(self, chains: Chains, over: Over, count: int) -> tuple[Array, Array]:
        """The best paths [count, positions] and their energies [count, samples], inf where there are no more."""

    def sample(self, chains: Chains, over: Over, beta: float, uniforms: Array) -> tuple[Array, Array]:
        """Like `best`, with a random path for each row of `uniforms` [count, positions]."""
