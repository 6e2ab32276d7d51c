"""The error of denoising score matching (Vincent 2011): |dE/dy - (y - label) / noise^2|^2 at noisy labels y.

A *slope* is the energy's gradient for the real *elements*, the single numbers of the real variables. *Points* give a
value to each of those, as [elements, points]. Where everything is labelled, generated code gives the slopes and their
gradient. Otherwise the energy is a soft minimum over what is hidden: its slope is a mean, and the gradient of that a
central difference.
"""

import abc
from collections.abc import Iterator, Mapping

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import replaced
from ebmdsl.inference.continuous.space import BatchSpace
from ebmdsl.inference.derived import Derived, require_float64
from ebmdsl.inference.differences import require_exact
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.problem import Cache, Problem, RandomState
from ebmdsl.inference.tables import Evaluated, Pointwise
from ebmdsl.program.program import ENERGY, SLOPES, Query

_STEP = 1e-5  # of a central difference, as a multiple of the noise, which is the shortest length that matters


def score_error(
    plan: Plan, layout: Layout, cache: Cache, tables: Mapping[str, Pointwise], query: Query, random_state: RandomState
) -> Derived:
    """Answers a query over `noisy`. Raises NeedsFloat64 if that takes differences and the block is in float32."""
    space = BatchSpace.of(layout.batch, cache)
    is_labelled = SLOPES in tables and not np.isnan(space.given).any() and bool((layout.given >= 0).all())
    if not is_labelled:
        require_float64(layout.batch)
    noise = random_state.draw((query, "noise"), lambda _: _noise(space, query, random_state.random))
    return (_AtLabels if is_labelled else _WithHidden)(plan, layout, cache, tables, query, noise)


def _noise(space: BatchSpace, query: Query, random: np.random.Generator) -> Array:
    """Standard normal numbers [elements, draws], truncated so that the noisy labels keep their bounds.

    They come in antithetic pairs, which cancel the part of the gradient's variance that grows as the noise shrinks.
    """
    half = np.zeros((len(space.given), (query.draws + 1) // 2))
    half[space.is_output] = random.standard_normal((space.is_output.sum(), half.shape[1]))
    noise = np.hstack([half, -half])[:, : query.draws]
    if (has_bound := np.isfinite(space.low) | np.isfinite(space.high)).any():
        from scipy.special import ndtr, ndtri

        low, high = ((bound - space.given)[has_bound, None] / query.noise for bound in (space.low, space.high))
        noise[has_bound] = np.clip(ndtri(ndtr(low) + ndtr(noise[has_bound]) * (ndtr(high) - ndtr(low))), low, high)
    return noise


class _ScoreError(Derived):
    """The mean over the draws of the sum over the labelled elements."""

    def __init__(
        self, plan: Plan, layout: Layout, cache: Cache, tables: Mapping[str, Pointwise], query: Query, noise: Array
    ) -> None:
        self.query, self._plan, self._layout, self._tables = query, plan, layout, tables
        self._space = BatchSpace.of(layout.batch, cache)
        self._scale = dict(query.summands)[ENERGY]
        self._points = self._space.given[:, None] + query.noise * noise  # NaN for what is hidden
        self._errors = np.where(np.isnan(self._points), 0, self._scale * self._slopes() - noise / query.noise)
        self.values = self._space.dot(self._errors, self._errors).mean(1)
        self.outcome = Outcome.exactly(np.zeros(layout.batch.count), layout.given)

    def table_gradients(self, weights: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        multiples = 2 * self._scale / self.query.draws * weights
        return self._backward(multiples[self._space.segment_ids, None] * self._errors)

    @abc.abstractmethod
    def _slopes(self) -> Array:
        """The energy's slopes at the points."""

    @abc.abstractmethod
    def _backward(self, cotangents: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        """The tables' gradients, given that for the slopes."""


class _AtLabels(_ScoreError):
    """Every variable has a label, so the generated function `slopes` serves."""

    def _slopes(self) -> Array:
        self._evaluated = self._tables[SLOPES].at(self.query.draws, self._space.arrays(self._points))
        slopes = np.zeros(self._points.shape)
        self._space.add_arrays(
            slopes, dict(zip(self._evaluated.source.points, self._evaluated.extra_tables, strict=True))
        )
        return slopes

    def _backward(self, cotangents: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        arrays = self._space.arrays(cotangents)
        yield self._evaluated, [arrays[name] for name in self._evaluated.source.points]


class _WithHidden(_ScoreError):
    """Latents and missing labels are summed out, by the query over `truth` with the noisy labels as the given ones."""

    cancels = True

    def _slopes(self) -> Array:
        slopes, ones = np.zeros(self._points.shape), np.ones(self._layout.batch.count)
        for draw, point in enumerate(self._points.T):
            for part, cotangents in self._solved(point, ones).table_gradients():
                if part.source.points:
                    gradients = dict(zip(part.source.points, part.backward(None, *cotangents), strict=True))
                    sums = {name: to_host(rows).sum(1, keepdims=True) for name, rows in gradients.items()}
                    self._space.add_arrays(slopes[:, draw : draw + 1], sums)
        return slopes

    def _backward(self, cotangents: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        space, step = self._space, _STEP * self.query.noise
        for point, cotangent in zip(self._points.T, cotangents.T, strict=True):
            lengths = np.sqrt(space.dot(cotangent, cotangent))
            direction = cotangent / np.where(lengths > 0, lengths, 1)[space.segment_ids]
            for sign in (1, -1):
                yield from self._solved(point + sign * step * direction, sign * lengths / (2 * step)).table_gradients()

    def _solved(self, point: Array, weights: Array) -> Problem:
        """The problem with these real labels, after the backward pass of its soft minimum over `truth`."""
        batch, space = self._layout.batch, self._space
        columns = {
            name: point[space.positions[name]].reshape(batch.column(name).shape)
            for name, field in space.fields.items()
            if field.role == "output"
        }
        layout = self._layout.relabelled(replaced(batch.data, columns=batch.data.columns | columns, prepared=None))
        problem = self._plan.problem(layout, {}, [(self._tables[ENERGY], 1.0)])
        outcome = problem.solver.reduce("truth", 1.0, differentiable=True)
        problem.backward(require_exact(batch, outcome, "score matching with latents or missing labels"), weights)
        return problem
