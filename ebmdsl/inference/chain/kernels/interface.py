"""What every back end's chain kernels take and give.

An array marked (device) is on the GPU if the back end has one. All others are on the host.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ebmdsl.backends.interface import Array, Over

NO_LINK = -1  # in `Chains.link_at`: no transition table joins this position to the one before


@dataclass(frozen=True)
class Chains:
    """A batch of linear chains, one for each sample, with their positions end to end. Energies are finite or +inf."""

    starts: Array  # int64 [samples + 1]
    unary: Array  # (device) [positions, labels]
    links: Array  # (device) [tables, labels before, labels after]: the transition energies
    link_at: Array  # int32 [positions]: the table that leads into a position, or NO_LINK
    given: Array  # int32 [positions]: the label, or a negative number for none


@dataclass(frozen=True)
class ChainPass:
    """The result of a forward pass."""

    values: Array  # float64 [samples]
    path: Array  # int32 [positions]: the best labels, where beta is inf and the value finite
    # Given a weight a sample, adds to the (device) gradients of `unary` and, unless it is None, of `links`.
    backward: Callable[[Array, Array, Array | None], None]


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
