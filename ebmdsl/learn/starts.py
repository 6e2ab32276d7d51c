"""Several starts for an objective that is not convex: a short trial from each, after which the run takes the best.

Each start is a point that depends only on the run's seed and its own number. So a checkpoint needs only the trials'
objectives. A parameter is *untouched* while it has its declared starting values.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ebmdsl.errors import ImpossibleError, NumericError, warn
from ebmdsl.learn import warm_up
from ebmdsl.learn.corpus import Corpus
from ebmdsl.learn.geometry import Geometry
from ebmdsl.learn.optimisers import Optimiser
from ebmdsl.learn.settings import Settings, TrainingTask
from ebmdsl.runtime.parameters import Parameters, ParameterValues

# By default there are up to so many. On data of more than so many samples a trial is a warm-up, and all the trials
# together may take so many passes over the data.
_USUAL_STARTS, _MOST_SAMPLES, _PASSES_FOR_WARM_UPS = 8, 10_000, 8
# A trial of L-BFGS takes so many iterations, and one of any other method this share of its epochs.
_TRIAL_ITERATIONS, _TRIAL_SHARE = 30, 0.2
_SAME = 1e-4  # objectives that differ by this share are taken for one minimum


class Starts:
    """The starting points of a run whose `params` have the values `given`."""

    def __init__(
        self,
        task: TrainingTask,
        data: Corpus,
        settings: Settings,
        geometry: Geometry,
        params: Parameters,
        given: ParameterValues,
    ) -> None:
        self._task, self._data, self._settings, self._geometry = task, data, settings, geometry
        self._params, self._given = params, given
        self._free = [parameter for parameter in task.graph.schema.parameters if parameter.name not in settings.frozen]

    @functools.cached_property
    def _untouched(self) -> list[str]:
        return [each.name for each in self._free if self._params.is_at_start(each.name, self._settings.seed)]

    def point(self, number: int) -> ParameterValues:
        """The start of this number, counted from 0. The first is the one that a run with a single start has."""
        if not number:
            return self._geometry.first_point(self._params, self._given, self._settings.seed)
        seed = int(np.random.SeedSequence([self._settings.seed, number]).generate_state(1)[0])
        params = self._params.redrawn(self._untouched, seed)
        return self._geometry.first_point(params, params.point(self._given.kernels), seed)

    def count(self, first: ParameterValues) -> int:
        """How many to try, given the first. Where all would be alike it is 1, with a warning if the user chose more."""
        settings = self._settings
        if (count := settings.starts or self._usual_count()) == 1:
            return 1
        if not np.array_equal(self.point(1).vector(), first.vector()):
            return count
        if settings.starts:
            warn("every start would be the same, so there is one; give a parameter a random one, as in '= normal(0.1)'")
        return 1

    def is_settled(self, trials: Sequence[float]) -> bool:
        """Whether the default's remaining trials can be spared, since two have found the same lowest objective."""
        lowest = sorted(trials)[:2]
        if self._settings.starts or self.warms_up or len(lowest) < 2:
            return False
        return lowest[1] - lowest[0] <= _SAME * abs(lowest[0])

    @functools.cached_property
    def warms_up(self) -> bool:
        """Whether the run begins with the warm-up of `warm_up.py`. Its steps move every entry, which sparse features
        cannot afford."""
        is_plain = self._geometry.penalty.l1 is None and not self._task.loss.is_random
        is_dense = all(field.kind != "features" for field in self._task.graph.schema.fields)
        is_large = self._data.count > _MOST_SAMPLES
        return self._settings.may_warm_up and is_large and is_plain and is_dense and self._is_new_and_hidden

    def _usual_count(self) -> int:
        if (count := self._data.count) <= _MOST_SAMPLES:
            return _USUAL_STARTS if self._is_new_and_hidden else 1
        work = warm_up.STEPS * warm_up.batch_size(count, len(self._given.vector()))
        return min(max(_PASSES_FOR_WARM_UPS * count // work, 1), _USUAL_STARTS) if self.warms_up else 1

    @functools.cached_property
    def _is_new_and_hidden(self) -> bool:
        """Whether a new model with hidden values is to converge by L-BFGS."""
        if self._settings.optimizer not in ("lbfgs", "owlqn") or self._settings.epochs:
            return False
        return self._geometry.has_hidden_values and len(self._untouched) == len(self._free)


def trial_objective(optimiser: Optimiser, start: ParameterValues) -> float:
    """The objective after a short run like this optimiser's from `start`; inf if that fails, or makes no step."""
    if optimiser.warm_up:
        return optimiser.warm_up.trial(start)
    optimiser = optimiser.restarted(start)
    planned = optimiser.planned_epochs
    if planned is None or optimiser.name in ("lbfgs", "owlqn"):
        epochs = min(planned or _TRIAL_ITERATIONS, _TRIAL_ITERATIONS)
    else:
        epochs = math.ceil(_TRIAL_SHARE * planned)
    with contextlib.suppress(NumericError, ImpossibleError):
        objectives: Iterator[float] = (record["objective"] for _, record in optimiser.epochs())
        last = collections.deque(itertools.islice(objectives, epochs), maxlen=1)
        return float(last[0]) if last and math.isfinite(last[0]) else math.inf
    return math.inf
