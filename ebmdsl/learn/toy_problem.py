"""A toy problem for a model: a few samples and a copy of the parameters, for experiments that leave the model alone.

The gradient check and the warnings about a loss run on one.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import sent_to
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.encoding import encode
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DataError, ImpossibleError
from ebmdsl.inference.answers import answers
from ebmdsl.inference.synthetic import synthetic_labels, synthetic_sample
from ebmdsl.learn import preparation
from ebmdsl.learn.corpus import OneShard
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.parameters import Parameters, ParameterValues
from ebmdsl.runtime.prepared import Prepared

_SAMPLES, _AUTO_LABELS = 4, 3  # the samples to use, and the labels to make up for a domain that data would fill
_SIZES = (3, 12, 48)  # for the model's sizes: the first, or each in turn if a lattice has no path or no choice
LABELLINGS = 6  # random labellings of each synthetic input
_MOST_ELEMENTS = 1 << 20  # in one array of a synthetic sample


class ToyProblem:
    """The first few samples of `data`, or without data, synthetic samples with random labels that the model allows.

    Attributes:
        block: The samples.
        contradictory: Each synthetic input several times, with other labels each time. With data, it is `block`.
        start: The parameters' values: the model's own where their shapes fit, or else the declared starting values.
        random: A generator with a fixed seed.
    """

    def __init__(self, engine: Engine, data: Dataset | None = None) -> None:
        self._engine, self.random = engine, np.random.default_rng(0)
        schema = engine.program.schema
        if data is None:
            self.vocabulary = Vocabulary(schema, synthetic_labels(schema, _AUTO_LABELS))
            self.params = Parameters(self.vocabulary, engine.dtype)
            if not schema.is_open:  # its present values have the right shapes
                self.params = engine.params.with_vocabulary(self.vocabulary)
            samples = self._synthetic_samples()
            self.block, self.contradictory = self._block(samples[::LABELLINGS]), self._block(samples)
        else:
            if not len(data):
                raise DataError(f"{data.origin.prefix}there are no samples")
            self.vocabulary = engine.vocabulary if engine.vocabulary.is_learned else Vocabulary(schema)
            self.params = engine.params.with_vocabulary(self.vocabulary)
            if not self.vocabulary.is_learned:
                self._block(data)
            self.block = self.contradictory = self._block(data[:_SAMPLES])
        if engine.program.sparse_reads:
            contradictory = OneShard(Prepared({}, self.contradictory.batch, [self.contradictory]), 1)
            preparation.add_sparse_entries(self.params, contradictory, engine.kernels, seed=0)
        self.start: ParameterValues = self.params.point(engine.kernels)

    def _block(self, data: Any) -> Block:
        engine = self._engine
        block = Block(engine.plan, encode(engine.program, engine.batch(engine.read(data), self.vocabulary)))
        block.random_state.repeats = True
        return block

    def _synthetic_samples(self) -> Sequence[dict[str, Any]]:
        for size in _SIZES[:-1] if self._engine.plan.may_lack_answers else ():
            with contextlib.suppress(ImpossibleError):
                if self._has_choices(samples := self._synthetic_samples_of_size(size)) or size > _SIZES[0]:
                    return samples
        return self._synthetic_samples_of_size(_SIZES[-1 if self._engine.plan.may_lack_answers else 0])

    def _has_choices(self, samples: Sequence[dict[str, Any]]) -> bool:
        """False if all samples have the same labels, as where they are too short for anything but one answer."""
        names = [field.name for field in self.vocabulary.schema.with_role("output")]
        return not names or len({repr([sample[name] for name in names]) for sample in samples}) > 1

    def _synthetic_samples_of_size(self, size: int) -> Sequence[dict[str, Any]]:
        schema = self.vocabulary.schema
        if any(math.prod(size if isinstance(n, str) else n for n in f.shape) > _MOST_ELEMENTS for f in schema.fields):
            raise DataError("this model's samples are too large to make up")
        samples = [synthetic_sample(schema, size, self.vocabulary, self.random) for _ in range(_SAMPLES)]
        block = self._block(samples)
        with np.errstate(all="ignore"):
            problem = block.energy(self.near(self.params.point(self._engine.kernels), 0.1))
            draws = problem.scatter(LABELLINGS, self.random.spawn(_SAMPLES))
        by_sample = zip(*(answers(block.layout, problem.require_possible(draw, "all")) for draw in draws), strict=True)
        return [sample | labels for sample, labellings in zip(samples, by_sample, strict=True) for labels in labellings]

    def near(self, point: ParameterValues, deviation: float) -> ParameterValues:
        """The point plus normal noise of this standard deviation."""
        vector = point.vector()
        return point.at(vector + sent_to(vector, self.random.normal(0, deviation, len(vector)).astype(vector.dtype)))
