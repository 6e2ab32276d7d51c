"""A loss as a function of two energies: that of the right answer, and that of the most offending wrong one.

This follows section 5.4 of LeCun et al., "A Tutorial on Energy-Based Learning". If those two are the only answers,
every minimum, soft minimum and mean in a loss's formula has a value, so any loss can be tabulated over a grid.

A *query* is one of those. It is over "truth" (the right answer), "wrong" (the others) or "all", and its summands
are multiples of the energy and of costs such as the Hamming distance.
"""

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.semiring import soft_argmin, soft_minimum
from ebmdsl.data.batch import Batch
from ebmdsl.program.program import ENERGY, Loss, Query
from ebmdsl.runtime.parameters import ParameterValues

_MAGNITUDES = np.geomspace(1e-2, 1e3, 16)
_ENERGIES = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])  # the grid along each axis
_ZERO = len(_MAGNITUDES)  # the index of 0 in that


class LossShape:
    """The loss on a grid of (right, offending) energies. `sample` is a batch of one, for a loss that reads inputs."""

    def __init__(self, loss: Loss, sample: Batch, point: ParameterValues) -> None:
        right, offending = (axis.reshape(-1) for axis in np.meshgrid(_ENERGIES, _ENERGIES, indexing="ij"))
        (values,), _ = loss.stage(sample)[1](point, *(_query_value(query, right, offending) for query in loss.queries))
        self._table = np.broadcast_to(values, right.shape).reshape(len(_ENERGIES), -1)  # [right, offending]
        positive = np.where(np.isnan(self._table), np.inf, self._table)[_ZERO:, _ZERO:]
        ordered = np.triu(np.ones(positive.shape, bool), 1)
        # The least loss over energies from 0 up: with the right answer lower, with the wrong one lower, and at ties.
        self._min_if_correct, self._min_if_wrong = positive[ordered].min(), positive[ordered.T].min()
        self._min_if_tied = np.diag(positive).min()

    @property
    def has_margin(self) -> bool:
        """The tutorial's condition 3: some pair with the right answer strictly lower beats all the other pairs."""
        return _is_below(self._min_if_correct, min(self._min_if_tied, self._min_if_wrong))

    @property
    def is_perverse(self) -> bool:
        """Whether the loss is lowest where the wrong answer has the lower energy."""
        return _is_below(self._min_if_wrong, min(self._min_if_tied, self._min_if_correct))

    @property
    def only_pulls_down(self) -> bool:
        """Whether the loss ignores the wrong answer's energy, and so never pushes it up."""
        return bool(np.allclose(self._table, self._table[:, :1], rtol=1e-9, atol=0, equal_nan=True))

    @property
    def has_floor(self) -> bool:
        """Whether the loss seems bounded below: it is not much lower at the edge of the grid than further in."""
        return bool(np.nanmin(self._table) > -1 + 2 * min(np.nanmin(self._table[3:-3, 3:-3]), 0))

    @property
    def needs_positive_energies(self) -> bool:
        """Whether it rewards a lower right answer and a higher wrong one only as long as neither is negative."""
        return _is_monotone(self._table[_ZERO + 1 :, _ZERO + 1 :]) and not _is_monotone(self._table)


def _query_value(query: Query, right: Array, offending: Array) -> Array:
    """A query's value over just the two answers. Each cost is 0 for the right answer, and 1 for the wrong one."""
    multiple = dict(query.summands).get(ENERGY, 0)
    both = np.stack([multiple * right, multiple * offending + sum(m for name, m in query.summands if name != ENERGY)])
    if query.over == "flips":
        return np.asarray(soft_minimum(both, query.beta, 0) - both[0])
    chosen = {"truth": slice(1), "wrong": slice(1, 2), "all": slice(2)}[query.over]
    if query.mean_of:
        averaged = both if query.mean_of == ENERGY else np.array([[0.0], [1.0]])
        return np.asarray((soft_argmin(both[chosen], query.beta, 0) * averaged[chosen]).sum(0))
    return soft_minimum(both[chosen], query.beta, 0)


def _is_below(a: float, b: float) -> bool:
    return bool(a < b and not np.isclose(a, b, rtol=1e-9, atol=1e-12))


def _is_monotone(table: Array) -> bool:
    """Whether the loss never falls as the right energy rises, and never rises as the offending one does."""
    pairs = ((table[1:], table[:-1]), (table[:, :-1], table[:, 1:]))
    return all(((more >= less) | np.isclose(more, less, rtol=1e-6, atol=1e-9)).all() for more, less in pairs)
