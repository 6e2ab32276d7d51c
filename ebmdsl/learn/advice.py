"""Warns of a loss that is unsafe for a model: one that is unbounded below, or lets the energy collapse.

The conditions are from section 5 of LeCun et al., "A Tutorial on Energy-Based Learning". Each warning rests on a
numerical experiment on a few synthetic samples, so it serves any loss and any way of writing a factor.

An energy has *collapsed* if all answers have about the same. The *right* energy is that of the labels, and the
*offending* one is the least of any wrong answer. A query is over "truth" (the labels), "wrong" (the other answers) or
"all".
"""

import dataclasses
import itertools
import marshal
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.semantics import curvature
from ebmdsl.errors import Diagnostic, EbmError
from ebmdsl.inference.problem import DivergenceError
from ebmdsl.learn import lbfgs
from ebmdsl.learn.loss_shape import LossShape
from ebmdsl.learn.settings import TrainingTask
from ebmdsl.learn.toy_problem import ToyProblem
from ebmdsl.program.program import Loss
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import Parameters

_WITH_MARGIN = "use a loss with a margin, such as nll(), hinge() or log_loss()"
_ITERATIONS = 40  # of L-BFGS, in each experiment


def advise(
    engine: Engine, task: TrainingTask, frozen: Sequence[str], seed: int, kept: Callable[..., bytes]
) -> list[Diagnostic]:
    """The warnings about training this model with this loss; none if the experiments cannot be run.

    The experiments take longer than a small model's training. So while the parameters have the starting values of some
    `seed`, they run on those of the seed 0, and `kept`, which is `Compilation.kept`, caches what they find.
    """
    if task.loss.is_flat:
        problem = f"the gradient of the loss {task.loss.text} is always 0, so training refuses it"
        return [Diagnostic(problem, task.formula.span, "use a loss of the energy E, such as nll()", "warning")]
    # The experiments know only losses that compare energies.
    if not task.loss.queries or any(query.over in ("samples", "noisy") for query in task.loss.queries):
        return []
    schema = engine.program.schema
    if schema.is_open or all(engine.params.is_at_start(each.name, seed) for each in schema.parameters):
        new = engine if schema.is_open else engine.with_params(Parameters(engine.vocabulary, engine.dtype))
        options = ascii((task.loss.text, frozen, engine.dtype.name, engine.kernels.name, engine.inference))
        found = marshal.loads(kept(lambda: marshal.dumps(_findings(new, task, frozen)), ".advice", options))
    else:
        found = _findings(engine, task, frozen)
    return [Diagnostic(message, task.formula.span, hint, "warning") for message, hint in found]


def _findings(engine: Engine, task: TrainingTask, frozen: Sequence[str]) -> list[tuple[str, str]]:
    try:
        with np.errstate(all="ignore"):
            return list(
                _Experiments(ToyProblem(engine), task, frozen, lambda: engine.loss("min(E over truth)")).findings()
            )
    except EbmError:  # synthetic samples need not suit the model
        return []


class _Experiments:
    """The experiments on one toy problem. `energy_loss` compiles the loss that is just the labels' energy.

    A *vector* holds all the parameters' entries. `_spans` gives the range of each parameter that is not frozen.
    """

    def __init__(
        self, toy: ToyProblem, task: TrainingTask, frozen: Sequence[str], energy_loss: Callable[[], Loss]
    ) -> None:
        self._toy, self._task, self._energy_loss = toy, task, energy_loss
        self._objective = Objective(task.loss, None, 1, lambda exactness: None)
        self._spans = {name: span for name, span in toy.start.spans.items() if name not in frozen}
        self._is_free = np.zeros(len(toy.start.vector()), bool)
        for span in self._spans.values():
            self._is_free[span.start : span.stop] = True
        self._start = self._random_vector(0.3)

    def _random_vector(self, deviation: float) -> Array:
        """The toy problem's starting vector, with normal noise of this standard deviation on the free entries."""
        start = self._toy.start
        return np.where(self._is_free, self._toy.near(start, deviation).vector(), start.vector())

    def findings(self) -> Iterator[tuple[str, str]]:
        """Yields a message and a hint for each problem."""
        toy, graph, loss = self._toy, self._task.graph, self._task.loss
        if (found := self._continuous_problem()) is not None:
            yield found
            return
        name, shape = f"the loss {loss.text}", LossShape(loss, toy.block.batch[0:1], toy.start.at(self._start))
        if shape.needs_positive_energies and (least := self._least_energy()) < -1e-4:
            yield (
                f"{name} needs energies that are never negative, but this model can give {least:.3g}",
                "build the factors from sqnorm, l1norm, abs, softplus or exp, or use hinge() or log_loss()",
            )
        if not shape.has_floor and not shape.is_perverse and (runaway := self._unbounded_parameter()):
            if shape.only_pulls_down:
                problem = f"the energy is unbounded below in '{runaway}', and {name} only pulls energies down"
                yield problem, f"{_WITH_MARGIN}; or normalise each factor, as in A[a, b] - softmin(A[a])"
            else:
                problem = f"{name} is unbounded below in '{runaway}': only a regularizer can hold it"
                yield problem, "give it a floor, as max(0, 1 + right - offending) has"
        elif not graph.schema.with_role("output") or not loss.reads_labels:
            return
        elif shape.is_perverse:
            yield (
                f"{name} fails the margin condition: it is least where a wrong answer has the lower energy",
                _WITH_MARGIN,
            )
        elif not shape.has_margin and not self._is_linear_perceptron() and self._can_collapse():
            yield (
                f"{name} has no margin, and lets this model collapse: a flat energy minimises it",
                _WITH_MARGIN,
            )

    def _continuous_problem(self) -> tuple[str, str] | None:
        """A message and a hint if real variables make the loss meaningless, or make its integral diverge."""
        loss, fields = self._task.loss, self._task.graph.schema.continuous
        if any(f.role == "output" for f in fields) and any(q.over == "wrong" and not q.epsilon for q in loss.queries):
            problem = f"in the loss {loss.text}, epsilon is 0, so a real answer counts as wrong however near it is"
            return problem, "say how near is right, as in hinge(m = 1, epsilon = 0.1)"
        names = [f"'{field.name}'" for field in fields if not math.isfinite(field.bounds[1] - field.bounds[0])]
        if not names or all(query.beta == math.inf for query in loss.queries):
            return None
        for vector in (self._toy.start.vector(), *(self._random_vector(size) for size in (0.3, 1, 3, 3))):
            try:
                self._objective.value([self._toy.block], self._toy.start.at(vector))
            except DivergenceError:
                problem = f"softmin over {' and '.join(names)} may diverge: for some parameters the energy stops rising"
                return (
                    problem,
                    "give bounds, as in 'real in [-1, 1]', or add a factor that grows, such as a multiple of sqnorm",
                )
            except EbmError:
                continue
        return None

    def _is_linear_perceptron(self) -> bool:
        """Whether this is the perceptron on a linear model, whose updates keep the weights from collapsing to 0."""
        is_linear = curvature.nonlinear_rule(self._task.graph.rules, self._spans) is None
        return is_linear and curvature.is_perceptron(self._task.formula)

    def _value(self, block: Block, vector: Array) -> float:
        try:
            return self._objective.value([block], self._toy.start.at(vector))
        except EbmError:
            return math.inf

    def _least_energy(self) -> float:
        """The lowest energy that random parameters give, or if none is negative, that a short descent reaches."""
        least, toy = math.inf, self._toy
        vectors = [sign * self._random_vector(deviation) for deviation in (0, 0.1, 1, 10) for sign in (1, -1)]
        for vector in vectors:
            try:
                problem = toy.block.energy(toy.start.at(np.where(self._is_free, vector, self._start)))
                least = min(least, problem.solver.reduce("all", math.inf).values.min())
            except EbmError:
                continue
        if least < 0:
            return least
        energy_objective = dataclasses.replace(self._objective, loss=self._energy_loss())
        return self._minimum(energy_objective, Block(toy.block.plan, toy.block.batch[0:1]))[0]

    def _unbounded_parameter(self) -> str | None:
        """If descent on the loss diverges, the name of the parameter that grows most; otherwise None."""
        value, vector = self._minimum(self._objective, self._toy.block)
        if value > -1e5 * (1 + abs(self._value(self._toy.block, self._start))):
            return None
        return max(self._spans, key=lambda name: np.abs(vector[self._spans[name]]).max(initial=0))

    def _can_collapse(self) -> bool:
        """Whether contradictory labels are fitted as well as consistent ones, by an energy that has gone flat."""
        toy = self._toy
        contradictory, vector = self._minimum(self._objective, toy.contradictory)
        solver = toy.contradictory.energy(toy.start.at(vector)).solver
        gap = solver.reduce("truth", math.inf).values - solver.reduce("all", math.inf).values
        return bool(gap.mean() < 1e-2) and contradictory < self._minimum(self._objective, toy.block)[0] + 1e-3

    def _minimum(self, objective: Objective, block: Block) -> tuple[float, Array]:
        """The lowest objective, and its point, that is found at 0 or by a short descent from a random start."""

        def evaluate(vector: Array) -> tuple[float, Array]:
            result = objective.evaluate([block], self._toy.start.at(vector))
            return result.value, result.gradient * self._is_free

        found = [(math.inf, self._start)]
        for start, count in ((np.where(self._is_free, 0, self._start), 1), (self._start, _ITERATIONS)):
            try:
                found += ((value, vector) for vector, value in itertools.islice(lbfgs.minimise(evaluate, start), count))
            except EbmError:
                continue
        return min(found, key=lambda pair: pair[0])
