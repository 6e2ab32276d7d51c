"""The base of the queries that no structure answers itself, since they follow from other queries or from the tables.

A *structure* is a kind of model with algorithms of its own, and a *block* a batch of samples that is solved at once.
"""

import abc
from collections.abc import Iterator

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.tables import Evaluated
from ebmdsl.program.program import Query


class NeedsFloat64(Exception):
    """A query must take differences that float32 would lose, so the caller starts the block again in float64."""


def require_float64(batch: Batch) -> None:
    """Raises NeedsFloat64 unless the batch is in float64."""
    if batch.dtype != np.float64:
        raise NeedsFloat64


class Derived(abc.ABC):
    """One value for each sample of a block, with its gradient."""

    query: Query
    values: Array  # float64 [samples]
    outcome: Outcome  # says how exact the values are; its own are inf for a sample with no allowed configuration
    cancels = False  # whether the gradient's parts nearly cancel, and so must be added up in float64

    @abc.abstractmethod
    def table_gradients(self, weights: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        """As `Problem.table_gradients`, for the values times `weights`."""
