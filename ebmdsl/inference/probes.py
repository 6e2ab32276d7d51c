"""What a plan may look at when it describes itself: the checked graph, and some samples to measure.

A *plan* chooses a model's algorithms, and a *block* is a batch of samples that is solved at once. `Widths` has each
discrete variable's number of values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.data.batch import Batch
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.inference.layout import Layout, Widths
from ebmdsl.inference.problem import Problem
from ebmdsl.inference.tables import Evaluated
from ebmdsl.program.program import Tables

ASSUMED_LABELS = 10  # how many labels an `auto` domain is taken to have before training


class ProbeBlock(Protocol):
    """The part of the runtime's `Block` that measuring needs."""

    @property
    def layout(self) -> Layout:
        """The positions of the block's variables."""

    def evaluate(self, source: Tables, point: Any) -> Evaluated:
        """The tables of the energy or of a cost, at these values of the parameters."""

    def energy(self, point: Any) -> Problem:
        """The problem of the energy alone, at these values of the parameters."""


@dataclass(frozen=True)
class ProbeBatch:
    """Samples, with the values of the parameters at which to evaluate their tables."""

    blocks: Sequence[ProbeBlock]
    point: Any  # the values of the parameters
    size: int | None = None  # the value of all the model's variable sizes, if the sample is synthetic and they matter


@dataclass(frozen=True)
class Probes:
    """The user's samples in one batch, or synthetic samples in batches of growing size."""

    graph: Graph
    vocabulary: Vocabulary
    batches: Callable[[], Iterator[ProbeBatch]]  # a synthetic one may raise an EbmError: it need not suit the model
    is_synthetic: bool
    widths: Sequence[Widths]  # for each block of the user's samples; or else one, with the widths that need no data
    no_samples: Batch  # an empty batch on the host, with synthetic labels for any domain that is not learned yet
