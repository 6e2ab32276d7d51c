"""What training keeps an eye on: the validation figure, and whether the energy has gone flat."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.distinct import distinct
from ebmdsl.errors import EbmError, warn
from ebmdsl.learn.corpus import Corpus
from ebmdsl.learn.state import Resumable
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.device_memory import each_block
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Prepared

_WATCHED_SAMPLES, _DRAWS = 8, 4
# Flat: the relief has shrunk to this share of its largest, or ends below this many units of energy.
_SHRUNK, _TINY = 1e-3, 1e-5


class EarlyStopping(Resumable):
    KEPT = ("_score", "best", "best_epoch")

    def __init__(self, patience: int, start: Array) -> None:
        self._patience, self._score = patience, [-math.inf, -math.inf]
        self.best, self.best_epoch = start, 0

    def should_stop(self, epoch: int, vector: Array, figures: Mapping[str, Any]) -> bool:
        """F1 decides if there is one, or else accuracy, or the error of real outputs; the loss breaks ties."""
        quality = next((figures[name] for name in ("f1", "accuracy") if figures.get(name) is not None), None)
        quality = -(figures.get("mae") or 0) if quality is None else quality
        score = [quality, -math.inf if figures["loss"] is None else -figures["loss"]]
        if not self.best_epoch or score > self._score:
            self.best, self.best_epoch, self._score = vector, epoch, score
        return epoch - self.best_epoch >= self._patience


class Flatness(Resumable):
    """A surface's relief is how far a random configuration lies above the best one, on a few samples."""

    KEPT = ("_largest", "_has_warned")

    def __init__(self, data: Corpus, start: ParameterValues) -> None:
        chosen = distinct(np.linspace(0, data.count - 1, _WATCHED_SAMPLES).astype(np.int64))
        (self._watched,), self._has_warned = data.dealt([chosen]), False
        self._largest = self._relief(start) or 0.0

    def _relief(self, point: ParameterValues) -> float | None:
        try:
            reliefs = np.concatenate(self._watched.ask(functools.partial(_all_reliefs, point)))
        except EbmError:
            return None
        return float(reliefs.mean()) if len(reliefs) else None

    def check(self, epoch: int, point: ParameterValues, is_last: bool) -> None:
        if self._has_warned or not (is_last or epoch in (4, 16, 64, 256)) or (relief := self._relief(point)) is None:
            return
        self._largest = max(self._largest, relief)
        if relief < _SHRUNK * self._largest or (is_last and relief < _TINY):
            self._has_warned = True
            text = (
                f"the energy surface is flat at epoch {epoch}: a random answer lies {max(relief, 0):.3g} above the best"
            )
            if self._largest < _TINY:
                advice = "Give the parameters a random start, as in '= normal(0.1)', or regularize less"
                warn(f"{text}, as from the start. {advice}")
            else:
                advice = "Use a loss with a margin, or a weaker regularizer; or lower the rate, or start from nll()"
                warn(f"{text}, down from {self._largest:.3g}. {advice}")


def _all_reliefs(point: ParameterValues, shards: Iterable[Prepared], threads: int) -> Array:
    parts = [own for shard in shards for own in each_block(lambda block: _reliefs(block, point), shard.blocks, 1)]
    return np.concatenate([np.zeros(0), *parts])


def _reliefs(block: Block, point: ParameterValues) -> Array:
    """There are none where there is nothing to choose."""
    problem = block.energy(point)
    if problem.layout.counts.max(initial=0) < 2 and not (block.program.schema.continuous or block.program.lattice):
        return np.zeros(0)
    streams = [np.random.default_rng(number) for number in range(block.batch.count)]
    least = problem.solver.reduce("all", math.inf)
    return np.concatenate([draw.values - least.values for draw in problem.scatter(_DRAWS, streams)])
