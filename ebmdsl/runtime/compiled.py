"""The queries that need no compiler: all of a compiled package's `model`, and the base of `Model`.

Each query defines a function for the engine to run on each block of samples. That takes the block's `Problem` and
`over`, which is "truth" if the labels are clamped and otherwise "all". It returns a result for each sample, and the
outcomes to warn of if they are approximate.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import math
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from ebmdsl import files, pickles
from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.data.dataset import UNKNOWN, Dataset
from ebmdsl.errors import DataError, UsageError, warn
from ebmdsl.inference.answers import Answer, Marginals, answers, marginals_by_name, ranked, require_answers_fit
from ebmdsl.inference.latents import valid_way
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem
from ebmdsl.inference.result_arrays import ResultArrays, answer_arrays, joined, marginal_arrays, no_results, picked
from ebmdsl.program.options import Inference
from ebmdsl.program.program import Program
from ebmdsl.program.schema import Label
from ebmdsl.runtime.arguments import at_least, valid_beta, valid_integer
from ebmdsl.runtime.device_memory import methods_report_full_memory
from ebmdsl.runtime.engine import BlockQuery, Engine
from ebmdsl.runtime.parameters import Parameters
from ebmdsl.runtime.trained_file import TrainedFile

if TYPE_CHECKING:
    from ebmdsl.inference.arcs import Arcs

_MOST_COVARIANCE_ROWS = 8192


@methods_report_full_memory
class CompiledModel:
    """A model's queries. A compiled package's `model` is one of these, and `ebmdsl.Model` adds training and files.

    A query takes `data`: a list of dicts with one for each sample, a dict of arrays, or a `Dataset` from `read`.
    `clamp` holds the labels in the data fixed, and `beta` is the inverse temperature.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}, {self.backend}, {self.engine.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from ebmdsl.runtime.fingerprint import fingerprint

        # The program is pickled apart, so that another version of ebmdsl can leave it unopened.
        program = pickle.dumps(self.engine.program)
        return pickles.open_package_model, (fingerprint(), program, *self.engine.pickled_arguments())

    @property
    def name(self) -> str:
        """The name in the source's `model` statement."""
        return self.engine.name

    @property
    def backend(self) -> str:
        """The back end in use: "c", "cuda" or "numpy"."""
        return self.engine.kernels.name

    @property
    def inference(self) -> Inference:
        """The method of inference and its options, as given when the model was compiled or loaded."""
        return self.engine.inference

    @property
    def params(self) -> Parameters:
        """The parameters, as arrays by name; assign to a name to set one."""
        return self.engine.params

    @property
    def latents(self) -> str:
        """How answers are compared: with the latents minimised, "min", or summed out, "sum".

        By default they are summed out if the loss does so, and the model's structure and inference make that exact.
        Assign "min" or "sum" to choose for good, or None for the default. A query's own `latents` overrides it.
        """
        return self.engine.latents

    @latents.setter
    def latents(self, way: str | None) -> None:
        self.engine.chosen_latents = valid_way(way)

    def vocabulary(self, name: str) -> list[Label]:
        """A domain's values, or the names of some features, in the order of the axes that they index."""
        return self.engine.axis_labels(name)

    def read(
        self, data: Any, *, bind: Mapping[str, str] | None = None, weights: Any = None, missing: Any = None
    ) -> Dataset:
        """Check and pack a list of dicts, or a dict of arrays, so that many queries can share that work.

        `bind` maps the model's names to the data's, where they differ. `weights` are numbers, or their name in the
        data. `missing` is a value that stands for a missing label, such as -100, or a list of such values.
        Raises DataError, which names the sample, for data that does not fit the model.
        """
        return self.engine.read(data, bind, weights, missing)

    def _for_query(self, data: Any) -> Dataset:
        """`read` for data that is dropped after one query, and so need not be copied from the user's arrays."""
        return self.engine.read(data) if isinstance(data, Dataset) else self.engine.query_packer.pack(data)

    def loss_and_grad(
        self, data: Any, loss: str | None = None, *, inputs: Sequence[str] = ()
    ) -> tuple[float, dict[str, Array]]:
        """The mean loss plus the regularizer, and a dict with its gradient for each parameter.

        `loss` is the text of a loss, such as "hinge(m=2)"; by default, the declared one. The real `inputs` that are
        named get a gradient too, with the samples' rows joined end to end. Raises DataError if there are no samples.
        """
        inputs = (inputs,) if isinstance(inputs, str) else tuple(inputs)
        objective = self.engine.objective(self.engine.loss(loss, inputs))
        objective.loss.require_gradient()
        dataset = self._for_query(data)
        if not len(dataset):
            raise DataError(f"{dataset.origin.prefix}there are no samples, so there is no mean loss")
        path, of_inputs = None if inputs else self.engine.short_path(), {}
        if path and (short := path.evaluate(dataset, self.engine.params, objective)):
            value, vector, point = short
        else:
            blocks, point = self.engine.prepare(dataset, uses_labels=True).blocks, self.engine.parameter_values()
            if objective.loss.is_random:  # or each minibatch of a user's own loop would get the same draws
                self.engine.random_calls += 1
                for block in blocks:
                    block.random_state.reseed(self.engine.random_calls)
            result = objective.evaluate(blocks, point)
            value, vector = result.value, result.gradient
            for name in inputs:
                field, rows = self.engine.program.schema.field(name), result.input_gradient(blocks, name)
                of_inputs[name] = rows.reshape(len(rows), *field.inner)
        gradients = {name: point.patterns[name].dense(part) for name, part in point.split(vector).items()} | of_inputs
        return value, {name: dataset.as_given(array, self.engine.kernels) for name, array in gradients.items()}

    @overload
    def predict(
        self,
        data: Any,
        clamp: bool = ...,
        latents: str | None = ...,
        beta: float | None = ...,
        *,
        arrays: Literal[False] = ...,
        spans: bool = ...,
    ) -> list[Answer]: ...

    @overload
    def predict(
        self,
        data: Any,
        clamp: bool = ...,
        latents: str | None = ...,
        beta: float | None = ...,
        *,
        arrays: Literal[True],
    ) -> ResultArrays: ...

    def predict(
        self,
        data: Any,
        clamp: bool = False,
        latents: str | None = None,
        beta: float | None = None,
        *,
        arrays: bool = False,
        spans: bool = False,
    ) -> list[Answer] | ResultArrays:
        """The best answer for each sample. `clamp` holds the labels in the data fixed.

        An `Answer` is a dict from each output and latent to its value. It also has `.energy`, `.exact`, `.converged`,
        and `.bound`: a lower bound on the best energy, or None. With `arrays`, all come as one `ResultArrays`.
        With `spans`, an answer's `.spans` lists those of its tags, each with start, stop, kind and probability.

        `latents` is "min" or "sum"; by default, the model's `latents`. With "sum", the answer's outputs have the least
        free energy over the latents, at the inverse temperature `beta`, which is by default that of the loss.
        """
        latent_beta = self.engine.latent_beta(latents, beta)
        return self._predict(self._for_query(data), clamp, latent_beta, arrays, spans)

    def _predict(
        self, dataset: Dataset, clamp: bool, latent_beta: float, arrays: bool, spans: bool
    ) -> list[Answer] | ResultArrays:
        if spans:
            from ebmdsl.runtime.entities import predict_with_spans

            if clamp or arrays:
                raise UsageError(f"spans cannot be combined with {'clamp' if clamp else 'arrays'}")
            return predict_with_spans(self.engine, dataset, latent_beta, self.probability)
        convert: Any = _as_arrays if arrays else answers
        path = None if clamp or latent_beta < math.inf else self.engine.short_path()
        if path and (best := path.best(dataset, self.engine.params)):
            return answer_arrays(*best) if arrays else answers(*best)

        def query(problem: Problem, over: Over) -> tuple[list[Any], list[Outcome]]:
            return convert(problem.layout, problem.predict(over, latent_beta)), []

        found = self.engine.run_query(
            dataset, clamp, query, beta=latent_beta, copies=_array_copies if arrays else _copies
        )
        if arrays:
            results = self._joined(found, are_marginals=False)
            _warn_of_no_answer(dataset, np.flatnonzero(results.energy == math.inf).tolist())
            return results
        _warn_of_no_answer(dataset, [number for number, answer in enumerate(found) if answer.energy == math.inf])
        return found

    def _joined(self, blocks: list[ResultArrays], are_marginals: bool) -> ResultArrays:
        return joined(blocks) if blocks else no_results(self.engine.vocabulary, self.engine.plan.paths, are_marginals)

    def nbest(self, data: Any, k: int, clamp: bool = False, latents: str | None = None) -> list[list[Answer]]:
        """For each sample, up to `k` answers with distinct outputs, best first.

        The answers, `clamp` and `latents` are as in `predict`. Raises ImpossibleError for a sample with no answer.
        """
        k, latent_beta = valid_integer("k", k, 1), self.engine.latent_beta(latents)

        def query(problem: Problem, over: Over) -> tuple[list[list[Answer]], list[Outcome]]:
            ranks = problem.best(over, k, latent_beta)
            problem.require_possible(ranks[0], over)
            return ranked(problem.layout, ranks), []

        return self.engine.run_query(self._for_query(data), clamp, query, beta=latent_beta, copies=_copies)

    def energy(self, data: Any) -> Array:
        """An array with each sample's least energy that agrees with its labels; inf where they are forbidden.

        Latents and missing labels are minimised. It warns if the result is approximate.
        """
        return self._query_array(
            data, True, functools.partial(_soft_minima, math.inf), "the energy is", only_reduces=True
        )

    def free_energy(self, data: Any, beta: float = 1.0, clamp: bool = False) -> Array:
        """An array with each sample's free energy, -log(sum(exp(-beta E))) / beta.

        The sum is over all configurations, or with `clamp` over those that agree with the labels in the data. `beta` is
        the inverse temperature, and inf gives the minimum. It warns if the result is approximate, and raises
        ImpossibleError for a sample with no allowed configuration.
        """
        beta = valid_beta(beta)

        def query(problem: Problem, over: Over) -> tuple[list[float], list[Outcome]]:
            outcome = problem.require_possible(problem.clip(problem.solver.reduce(over, beta), over, beta), over)
            return outcome.values.tolist(), [outcome]

        return self._query_array(data, clamp, query, "the free energy is", beta, only_reduces=True)

    def free_energy_estimate(self, data: Any, beta: float = 1.0, clamp: bool = False) -> Array:
        """Each sample's free energy and its standard error, as [samples, 2]. The error is 0 where it is exact.

        A discrete model that is too wide for exact inference gets annealed importance sampling, with the `draws` of
        `Inference` as its chains and the `iterations` as their sweeps. It warns if a few chains decide an estimate,
        whose error may then be larger than it says. `beta` must be finite, and `clamp` is as in `free_energy`.
        """
        if (beta := valid_beta(beta)) == math.inf:
            raise UsageError("an estimate needs a finite beta; `predict` gives the minimum")

        def query(problem: Problem, over: Over) -> tuple[list[Array], list[Outcome]]:
            outcome = problem.require_possible(problem.estimate(over, beta), over)
            rows = np.column_stack([outcome.values, outcome.standard_errors])
            if outcome.converged.all():  # the standard errors say all that a warning would
                outcome = dataclasses.replace(outcome, approximations=set())
            return list(rows), [outcome]

        return self._query_array(data, clamp, query, "the estimate is", beta).reshape(-1, 2)

    def free_energy_bounds(self, data: Any, beta: float = 1.0, clamp: bool = False) -> Array:
        """A lower and an upper bound on each free energy, as [samples, 2]. They are equal where it is exact.

        `beta` and `clamp` are as in `free_energy`.
        """
        beta = valid_beta(beta)

        def query(problem: Problem, over: Over) -> tuple[list[Array], list[Outcome]]:
            outcome = problem.free_energy_bounds(over, beta)
            problem.require_possible(outcome, over, only_if_proven=True)
            return list(np.column_stack([outcome.bounds, outcome.values])), []

        return self._query_array(data, clamp, query, beta=beta).reshape(-1, 2)

    @overload
    def marginals(
        self, data: Any, beta: float = ..., clamp: bool = ..., *, arrays: Literal[False] = ...
    ) -> list[Marginals]: ...

    @overload
    def marginals(self, data: Any, beta: float = ..., clamp: bool = ..., *, arrays: Literal[True]) -> ResultArrays: ...

    def marginals(
        self, data: Any, beta: float = 1.0, clamp: bool = False, *, arrays: bool = False
    ) -> list[Marginals] | ResultArrays:
        """For each sample, a dict from each output and latent to its probabilities, as [*its shape, values].

        For a real variable, the last axis holds the mean and the variance. Each dict also has `.exact` and
        `.converged`, and there is a warning if any is approximate. With `arrays`, all come as one `ResultArrays`.

        The distribution is proportional to exp(-beta E); `beta` = inf puts all of it on one best configuration. `clamp`
        conditions on the labels in the data. Raises ImpossibleError for a sample with no allowed configuration.
        """
        dataset, beta = self._for_query(data), valid_beta(beta)

        def query(problem: Problem, over: Over) -> tuple[list[Any], list[Outcome]]:
            outcome = problem.require_possible(problem.solver.reduce(over, beta, differentiable=True), over)
            rows = {
                name: dataset.as_given(array, self.engine.kernels)
                for name, array in problem.solver.marginals(outcome).items()
            }
            solved = problem.layout, outcome, rows, problem.further_shapes
            return [marginal_arrays(*solved)] if arrays else marginals_by_name(*solved), [outcome]

        copies = _array_copies if arrays else _copies
        found = self.engine.run_query(
            dataset, clamp, query, "the marginals are", beta=beta, copies=copies, only_reduces=True
        )
        return self._joined(found, are_marginals=True) if arrays else found

    def arcs(self, data: Any, beta: float = 1.0, clamp: bool = False) -> list[Arcs]:
        """For each sample, an `Arcs`: its lattice's arcs, with their energies and marginals, and the best path.

        `beta` and `clamp` are as in `marginals`. Raises UsageError if the model has no lattice.
        """
        beta = valid_beta(beta)
        if "arcs" not in self.engine.plan.further_queries:
            raise UsageError(f"the model {self.name} has no lattice; see marginals")

        def query(problem: Problem, over: Over) -> tuple[list[Arcs], list[Outcome]]:
            outcome, found = problem.arcs(over, beta)
            return found, [outcome]

        return self.engine.run_query(self._for_query(data), clamp, query, "the arcs' marginals are", beta=beta)

    def covariance(self, data: Any, beta: float = 1.0, clamp: bool = False) -> list[Array]:
        """For each sample, the covariance matrix of its real variables, in the order declared and each row-major.

        `beta` and `clamp` are as in `marginals`. Raises UsageError if the model has no real output or latent, or if a
        matrix would have over 8,192 rows.
        """
        dataset, beta, fields = self._for_query(data), valid_beta(beta), self.engine.program.schema.continuous
        if "covariances" not in self.engine.plan.further_queries:
            raise UsageError(f"the model {self.name} has no real output or latent; see marginals")
        if np.max(sum(dataset.counts(field.shape) for field in fields), initial=0) > _MOST_COVARIANCE_ROWS:
            raise UsageError(f"a covariance has at most {_MOST_COVARIANCE_ROWS} rows; marginals gives the variances")

        def query(problem: Problem, over: Over) -> tuple[list[Array], list[Outcome]]:
            outcome, matrices = problem.covariances(over, beta)
            return [dataset.as_given(matrix, self.engine.kernels) for matrix in matrices], [outcome]

        return self.engine.run_query(dataset, clamp, query, "the covariance is", beta=beta, copies=_copies)

    def sample(self, data: Any, n: int, beta: float = 1.0, seed: int = 0, clamp: bool = False) -> list[list[Answer]]:
        """For each sample, `n` draws with probability proportional to exp(-beta E); independent if they are exact.

        Each draw is an `Answer`, as in `predict`. `beta` must be finite, the same `seed` gives the same draws, and
        `clamp` holds the labels in the data fixed. Raises ImpossibleError for a sample with no allowed configuration.
        """
        n, beta, seed = valid_integer("n", n, 1), valid_beta(beta), valid_integer("seed", seed, 0)
        if beta == math.inf:
            raise UsageError("sampling needs a finite beta; `predict` gives the best answer")

        def query(problem: Problem, over: Over) -> tuple[list[list[Answer]], list[Outcome]]:
            require_answers_fit(problem.layout, n)
            streams = [np.random.default_rng([seed, number]) for number in problem.layout.batch.data.numbers.tolist()]
            draws = problem.solver.draw(over, beta, n, streams)
            problem.require_possible(draws[0], over)
            return [list(drawn) for drawn in zip(*(answers(problem.layout, draw) for draw in draws), strict=True)], []

        return self.engine.run_query(self._for_query(data), clamp, query, beta=beta)

    def decide(
        self, data: Any, margin: float = 0.0, threshold: float = math.inf, latents: str | None = None
    ) -> list[Answer | None]:
        """Each sample's best answer, or None to reject the sample. `latents` is as in `predict`.

        A sample is rejected if the next best answer is less than `margin` above the best, or if the best energy is
        above `threshold`.
        """
        margin, threshold = at_least("margin", margin, 0), at_least("threshold", threshold, -math.inf)
        return [
            None if best.energy > threshold or any(other.energy - best.energy < margin for other in rest) else best
            for best, *rest in self.nbest(data, 2 if margin else 1, latents=latents)
        ]

    def rank(self, data: Any, candidates: Any, latents: str | None = None) -> list[list[tuple[int, float]]]:
        """For each sample, pairs of a candidate's index and its energy, best first. `latents` is as in `predict`.

        `candidates` holds a list for each sample. A candidate maps outputs to labels, or is just the labels if there
        is one output.
        """
        from ebmdsl.data.candidates import with_candidates

        dataset, counts = with_candidates(self.engine.program.schema, self._for_query(data), candidates)
        energies = iter(self._label_energies(dataset, self.engine.label_beta(latents)).tolist())
        return [sorted(enumerate(itertools.islice(energies, count)), key=lambda pair: pair[1]) for count in counts]

    def detect(self, data: Any, threshold: float, reject: float = 0.0, latents: str | None = None) -> list[bool | None]:
        """Whether the energy of each sample's labels is at most `threshold`; None where it is within `reject` of it.

        `latents` is as in `predict`, and applies to missing labels too.
        """
        threshold, reject = at_least("threshold", threshold, -math.inf), at_least("reject", reject, 0)
        energies = self._label_energies(self._for_query(data), self.engine.label_beta(latents)).tolist()
        return [None if abs(e - threshold) < reject else e <= threshold and e < math.inf for e in energies]

    def probability(self, data: Any, beta: float = 1.0, log: bool = False) -> Array:
        """An array with the probability of each sample's labels given its inputs, or with `log` its logarithm.

        Latents and missing labels are summed out. With real outputs it is a density. `beta` is the inverse temperature,
        and must be finite. Raises DataError if no sample has labels.
        """
        dataset, beta = self._for_query(data), valid_beta(beta)
        if beta == math.inf:
            raise UsageError("probabilities need a finite beta")
        if len(dataset) and self.engine.prepare(dataset, uses_labels=False).lacks_labels:
            raise DataError(f"{dataset.origin.prefix}no sample has labels to give the probability of; see marginals")
        logarithms = beta * (to_host(self.free_energy(dataset, beta)) - self._label_energies(dataset, beta))
        if all(field.role == "latent" for field in self.engine.program.schema.continuous):
            logarithms = np.minimum(logarithms, 0)
        return dataset.as_given(logarithms if log else np.exp(logarithms), self.engine.kernels)

    def _label_energies(self, dataset: Dataset, beta: float) -> Array:
        """The soft minimum over the configurations that agree with the labels; inf for a label that the model lacks."""
        outcome_of = functools.partial(_soft_minima, beta)
        values = np.array(
            self.engine.run_query(
                dataset, True, outcome_of, "the energy of the labels is", warns_of_unknown=False, beta=beta
            )
        )
        batch = self.engine.prepare(dataset, uses_labels=False).batch
        for field in (field for field in self.engine.program.schema.with_role("output") if field.kind != "real"):
            unknown = batch.column(field.name).reshape(-1) == UNKNOWN
            values[ops.segment_ids(batch.data.counts(field.shape))[unknown]] = np.inf
        return values

    def _query_array(
        self,
        data: Any,
        clamp: bool,
        query: BlockQuery[Any],
        subject: str = "",
        beta: float = math.inf,
        only_reduces: bool = False,
    ) -> Array:
        """Runs a query and stacks its results. `subject` opens the warning that they are approximate."""
        dataset = self._for_query(data)
        found = self.engine.run_query(
            dataset, clamp, query, subject, beta=beta, copies=_copies, only_reduces=only_reduces
        )
        return dataset.as_given(np.array(found), self.engine.kernels)


def _as_arrays(layout: Layout, outcome: Outcome) -> list[ResultArrays]:
    return [answer_arrays(layout, outcome)]


def _copies(results: list[Any], rows: Array) -> list[Any]:
    """The results at these rows. Each is a copy, which the user may change."""
    return [_copied(results[row]) for row in rows.tolist()]


def _copied(value: Any) -> Any:
    """A deep copy of a result, several times quicker than `copy.deepcopy`."""
    if isinstance(value, dict):
        (duplicate := copy.copy(value)).update({name: _copied(item) for name, item in value.items()})
        return duplicate
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        return list(map(_copied, value))
    return value.copy() if hasattr(value, "copy") else value


def _array_copies(blocks: list[Any], rows: Array) -> list[Any]:
    return [picked(joined(blocks), rows)]


def _warn_of_no_answer(dataset: Dataset, samples: list[int]) -> None:
    if samples:
        problem = "approximate inference found no configuration that is allowed, so the answer has the energy inf"
        in_all = f" ({len(samples)} samples in all)" if len(samples) > 1 else ""
        warn(f"{dataset.where(samples[0])}: {problem}{in_all}")


def _soft_minima(beta: float, problem: Problem, over: Over) -> tuple[list[float], list[Outcome]]:
    outcome = problem.clip(problem.solver.reduce(over, beta), over, beta)
    return outcome.values.tolist(), [outcome]


def open_package(
    program: Program, path: Path, backend: str, dtype: Any, threads: int | None, inference: Any
) -> CompiledModel:
    """The model of a compiled package that this very ebmdsl wrote, from its program and its trained file's `path`."""
    return from_program(program, files.read_bytes(path), str(path), backend, dtype, threads, inference)


def from_program(
    program: Program, content: bytes, name: str, backend: str, dtype: Any, threads: int | None, inference: Any
) -> CompiledModel:
    """The model with this program and the trained file `content`, which messages call `name`."""
    stored = TrainedFile.parse(content, name)
    engine = Engine(program, stored.source, stored.constants, backend, dtype or stored.dtype, threads, inference)
    engine.restore(stored)
    engine.work.add(sys.maxsize)  # a package runs its generated C from the first call
    return CompiledModel(engine)
