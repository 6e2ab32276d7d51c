"""The queries on a padded batch. Each gives padded arrays, in the order of `result_names`.

A *sequence* is an output whose length the model chooses. A *lattice* is an automaton in the model; its result is a path
of states, each with `axes` coordinates. Samples are solved in *blocks*: each is a `Problem`, and gives an `Outcome` for
each answer. `over` is "truth" if the given labels are held fixed (`clamp`), and otherwise "all".
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import warn
from ebmdsl.inference.answers import elements_of, require_answers_fit, variables_of
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Exactness, Listed, Outcome
from ebmdsl.inference.problem import Problem
from ebmdsl.program.schema import Field
from ebmdsl.runtime.engine import Engine
from ebmdsl.torch.padding import IGNORED, PaddedBatch, PaddedShapes

# One block's outcomes, and the layout of their labels.
_Answers = tuple[list[Outcome], Layout]
# One block's marginals, and each sample's shape for those of a lattice's states.
_Marginals = tuple[dict[str, Array], dict[str, Array]]


def result_names(engine: Engine, method: str) -> list[str]:
    """The names of a method's results: variables, sequences, lattice. `nbest` and `sample` add the energies."""
    sequences = [] if method == "marginals" else _sequences(engine)
    return [*(field.name for field in variables_of(engine.program.schema)), *sequences, *engine.plan.paths]


def result_shapes(
    engine: Engine, padded: PaddedShapes, method: str, count: int | None, unknown: Callable[[], Any]
) -> list[tuple[tuple[int, ...], bool]]:
    """Each result's shape, and whether it is real. `unknown` stands for a length that depends on the values."""
    length = functools.cache(lambda extent: padded.sizes[extent] if extent in padded.sizes else unknown())
    first, path_axes = (padded.count, *([count] if count else [])), engine.plan.paths.values()
    shapes = []
    for field in variables_of(engine.program.schema):
        shape = (*first, *(length(extent) if isinstance(extent, str) else extent for extent in field.shape))
        if method == "marginals":
            shape += (2 if field.kind == "real" else len(padded.labels(field)) or length(field.values),)
        shapes.append((shape, method == "marginals" or field.kind == "real"))
    if method == "marginals":
        return shapes + [((*first, *(unknown() for _ in range(axes))), True) for axes in path_axes]
    shapes += [((*first, unknown()), False) for _ in _sequences(engine)]
    shapes += [((*first, unknown(), axes), False) for axes in path_axes]
    return shapes + ([(first, True)] if count else [])


def decode(engine: Engine, batch: PaddedBatch, clamp: bool, latents: str | None, beta: float | None) -> list[Array]:
    """Each sample's best answer; see `Layer.decode`."""
    latent_beta = engine.latent_beta(latents, beta)
    path = None if clamp or latent_beta < math.inf else engine.short_path()
    if path and (best := path.best(batch.dataset, engine.params)):
        if best[1].approximations:
            warn(f"the best answers are {Exactness.of(best[1])}")
        return [
            batch.pad(field, elements_of(*best, field).astype(dtype), filler)
            for field in variables_of(engine.program.schema)
            for filler, dtype in [_filler_and_dtype(field)]
        ]

    def find(problem: Problem, over: Over) -> list[Outcome]:
        return [problem.predict(over, latent_beta)]

    return [
        result[:, 0] for result in _answers(engine, batch, clamp, 1, find, latent_beta, "the best answers are")[:-1]
    ]


def nbest(engine: Engine, batch: PaddedBatch, clamp: bool, count: int, latents: str | None) -> list[Array]:
    """Each sample's `count` best answers, best first, and then their energies; see `Layer.nbest`."""
    latent_beta = engine.latent_beta(latents)

    def find(problem: Problem, over: Over) -> list[Outcome]:
        ranks = problem.best(over, count, latent_beta)
        problem.require_possible(ranks[0], over)
        return ranks

    results = _answers(engine, batch, clamp, count, find, latent_beta, "the best answers are")
    samples, order = np.arange(batch.count)[:, None], np.argsort(results[-1], axis=1, kind="stable")
    *answers, energies = (result[samples, order] for result in results)
    for result in answers:
        result[energies == np.inf] = math.nan if result.dtype.kind == "f" else IGNORED
    return [*answers, energies]


def sample(engine: Engine, batch: PaddedBatch, clamp: bool, count: int, beta: float, seed: int) -> list[Array]:
    """`count` draws for each sample, and then their energies; see `Layer.sample`."""

    def find(problem: Problem, over: Over) -> list[Outcome]:
        require_answers_fit(problem.layout, count)
        streams = [np.random.default_rng([seed, number]) for number in problem.layout.batch.data.numbers.tolist()]
        draws = problem.solver.draw(over, beta, count, streams)
        problem.require_possible(draws[0], over)
        return draws

    return _answers(engine, batch, clamp, count, find, beta, "the draws are")


def _filler_and_dtype(field: Field) -> tuple[float, type]:
    """Those of a variable's padded answers."""
    return (math.nan, np.float64) if field.kind == "real" else (IGNORED, np.int64)


def _answers(
    engine: Engine,
    batch: PaddedBatch,
    clamp: bool,
    count: int,
    find: Callable[[Problem, Over], list[Outcome]],
    beta: float,
    subject: str,
) -> list[Array]:
    """Each result as [sample, answer, ...], and then the energies: inf where `find` gives too few answers.

    `subject` opens the warning that the answers are approximate.
    """

    def work(problem: Problem, over: Over) -> tuple[list[_Answers], list[Outcome]]:
        outcomes = find(problem, over)
        return [(outcomes, problem.layout)], outcomes

    def joined(field: Field | None, filler: float, dtype: type) -> Array:
        """A variable's elements in all blocks, or the energies for None, with a column for each answer."""
        parts: list[Array] = []
        for outcomes, layout in blocks:
            columns = [each.values if field is None else elements_of(layout, each, field) for each in outcomes]
            parts.append(np.empty((columns[0].size, count), dtype))
            for number in range(count):
                parts[-1][:, number] = columns[number].reshape(-1) if number < len(columns) else filler
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros((0, count), dtype), *parts])

    blocks, results = engine.run_query(batch.dataset, clamp, work, subject, beta=beta), []
    for field in variables_of(engine.program.schema):
        filler, dtype = _filler_and_dtype(field)
        padded = batch.pad(field, joined(field, filler, dtype), filler)
        results.append(padded.transpose(0, -1, *range(1, padded.ndim - 1)))
    for name in _sequences(engine):
        results.append(
            _padded_lists([[outcome.lists[name] for outcome in found] for found, _ in blocks], count, 1)[..., 0]
        )
    for name, axes in engine.plan.paths.items():
        paths = [[outcome.lists[name] for outcome in found] for found, _ in blocks]
        results.append(_padded_lists(paths, count, axes))
    return [*results, joined(None, math.inf, np.float64)]


def marginals(engine: Engine, batch: PaddedBatch, clamp: bool, beta: float) -> list[Array]:
    """Each variable's probabilities, and those of a lattice's states; see `Layer.marginals`."""

    def work(problem: Problem, over: Over) -> tuple[list[_Marginals], list[Outcome]]:
        outcome = problem.require_possible(problem.solver.reduce(over, beta, differentiable=True), over)
        rows = {name: to_host(values) for name, values in problem.solver.marginals(outcome).items()}
        return [(rows, problem.further_shapes)], [outcome]

    parts, padded = engine.run_query(batch.dataset, clamp, work, "the marginals are", beta=beta), {}
    for field in variables_of(engine.program.schema):
        width, start = batch.value_count(field), 0
        rows = np.zeros((int(batch.dataset.counts(field.shape).sum()), width), engine.dtype)
        for part in (found[field.name][:, :width] for found, _ in parts):  # blocks differ in width
            rows[start : start + len(part), : part.shape[1]] = part
            start += len(part)
        padded[field.name] = batch.pad(field, rows, 0)
    for name, axes in engine.plan.paths.items():
        shapes = np.concatenate([np.zeros((0, axes), int), *(by_name[name] for _, by_name in parts)])
        probabilities = np.concatenate([np.zeros(0), *(by_name[name] for by_name, _ in parts)])
        padded[name] = np.zeros((batch.count, *shapes.max(0, initial=0)), engine.dtype)
        for target, shape, start in zip(padded[name], shapes, ops.firsts(shapes.prod(1)), strict=True):
            target[tuple(map(slice, shape))] = probabilities[start : start + shape.prod()].reshape(shape)
    return list(padded.values())


def _sequences(engine: Engine) -> list[str]:
    return [field.name for field in engine.program.schema.fields if field.is_sequence]


def _padded_lists(blocks: Sequence[Sequence[Listed]], count: int, parts: int) -> Array:
    """Paths or sequences as one padded array, [sample, answer, longest, parts].

    `blocks[block][answer]` has a list for each of the block's samples, whose items are each `parts` integers.
    """
    longest = max((int(listed.counts.max(initial=0)) for lists in blocks for listed in lists), default=0)
    padded = [np.zeros((0, count, longest, parts), np.int64)]
    for lists in blocks:
        padded.append(np.full((len(lists[0].counts), count, longest, parts), IGNORED, np.int64))
        for answer, listed in enumerate(lists):
            padded[-1][:, answer][np.arange(longest) < listed.counts[:, None]] = listed.items
    return np.concatenate(padded)
