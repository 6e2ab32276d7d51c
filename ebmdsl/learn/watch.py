"""Two monitors of a training run: early stopping on the validation metrics, and a warning of a collapsed energy."""

import dataclasses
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
from ebmdsl.runtime.blocking import table_bytes
from ebmdsl.runtime.device_memory import each_block
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Prepared

_MONITORED_SAMPLES, _DRAWS = 8, 4  # the samples to measure the gap on, and the random configurations of each
# The surface is flat if the energy gap has shrunk to this fraction of its largest value, or ends below this energy.
_FLAT_FRACTION, _FLAT_GAP = 1e-3, 1e-5
# Smaller tables go to the NumPy program. A run whose steps are native calls needs no other generated loops.
_FEW_BYTES = 1 << 22


class EarlyStopping(Resumable):
    """Remembers the parameter vector `best` of the epoch `best_epoch`, which has the best validation score so far."""

    CHECKPOINTED = ("_score", "best", "best_epoch")

    def __init__(self, patience: int, start: Array) -> None:
        self._patience, self._score = patience, [-math.inf, -math.inf]
        self.best, self.best_epoch = start, 0

    def should_stop(self, epoch: int, vector: Array, metrics: Mapping[str, Any]) -> bool:
        """Records an epoch's validation metrics, and says whether `patience` epochs have passed since the best one.

        The score is F1 if there is one, or else accuracy, or the mean absolute error; the loss breaks ties.
        """
        quality = next((metrics[name] for name in ("f1", "accuracy") if metrics.get(name) is not None), None)
        quality = -(metrics.get("mae") or 0) if quality is None else quality
        score = [quality, -math.inf if metrics["loss"] is None else -metrics["loss"]]
        if not self.best_epoch or score > self._score:
            self.best, self.best_epoch, self._score = vector, epoch, score
        return epoch - self.best_epoch >= self._patience


class Flatness(Resumable):
    """Warns when the energy collapses, so that all answers have about the same energy.

    It measures the energy gap: how far a random configuration lies above the best one, on average over a few samples.
    """

    CHECKPOINTED = ("_largest", "_has_warned")

    def __init__(self, data: Corpus, start: ParameterValues) -> None:
        chosen = distinct(np.linspace(0, data.count - 1, _MONITORED_SAMPLES).astype(np.int64))
        (self._monitored,), self._has_warned = data.subsets([chosen]), False
        self._largest = self._mean_energy_gap(start) or 0.0  # the largest gap so far

    def _mean_energy_gap(self, point: ParameterValues) -> float | None:
        try:
            gaps = np.concatenate(self._monitored.run_job(functools.partial(_energy_gaps_of_shards, point)))
        except EbmError:
            return None
        return float(gaps.mean()) if len(gaps) else None

    def check(self, epoch: int, point: ParameterValues, is_last: bool) -> None:
        """Measures the gap at a few epochs and at the last one, and warns at most once."""
        if (
            self._has_warned
            or not (is_last or epoch in (4, 16, 64, 256))
            or (gap := self._mean_energy_gap(point)) is None
        ):
            return
        self._largest = max(self._largest, gap)
        if gap < _FLAT_FRACTION * self._largest or (is_last and gap < _FLAT_GAP):
            self._has_warned = True
            text = f"the energy surface is flat at epoch {epoch}: a random answer lies {max(gap, 0):.3g} above the best"
            if self._largest < _FLAT_GAP:
                advice = "Give the parameters a random start, as in '= normal(0.1)', or regularize less"
                warn(f"{text}, as from the start. {advice}")
            else:
                advice = "Use a loss with a margin, or a weaker regularizer; or lower the rate, or start from nll()"
                warn(f"{text}, down from {self._largest:.3g}. {advice}")


def _energy_gaps_of_shards(point: ParameterValues, shards: Iterable[Prepared], threads: int) -> Array:
    parts = [gaps for shard in shards for gaps in each_block(lambda block: _energy_gaps(block, point), shard.blocks, 1)]
    return np.concatenate([np.zeros(0), *parts])


def _energy_gaps(block: Block, point: ParameterValues) -> Array:
    """The gaps of a few random configurations of each sample; none if the model has only one configuration."""
    batch, plan = block.batch, block.plan
    if batch.is_fused and not batch.is_on_device and plan.has_factor_tables and table_bytes(plan, batch) < _FEW_BYTES:
        block = Block(plan, dataclasses.replace(batch, is_fused=False))
    problem = block.energy(point)
    if block.plan.has_factor_tables and problem.layout.counts.max(initial=0) < 2:
        return np.zeros(0)
    streams = [np.random.default_rng(number) for number in range(block.batch.count)]
    minimum = problem.solver.reduce("all", math.inf)
    return np.concatenate([draw.values - minimum.values for draw in problem.scatter(_DRAWS, streams)])
