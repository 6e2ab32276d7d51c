"""The solver for chains: every variable of a sample in one row, with the tables added up by a `ChainAssembly`.

Variables that no factor joins are neighbours without a link, so the same kernels serve single variables, chains, and
graphs in several pieces.

A *position* is one element of a variable. The kernels take a row of unary energies for each, and *links*: tables of
transition energies into a position from the one before.
"""

from __future__ import annotations  # or they would import numpy.random

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_device
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.chain.assembly import ChainAssembly
from ebmdsl.inference.chain.kernels import chain_kernels
from ebmdsl.inference.chain.kernels.interface import Chains
from ebmdsl.inference.discrete import DiscreteSolver
from ebmdsl.inference.layout import Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import Side


class ChainSolver(DiscreteSolver):
    """The `DiscreteSolver` for chains. All its answers are exact."""

    def __init__(self, assembly: ChainAssembly, tables: Sequence[Table]) -> None:
        self._assembly, self._tables = assembly, tables
        self._layout, self._kernels = assembly.layout, chain_kernels(assembly.layout.batch.kernels)
        self._chains, self._offsets = assembly.assemble(self._tables)

    def _selected(self, over: Over) -> tuple[Chains, Over]:
        """The chains and the set of paths with which the kernels serve a query."""
        chains = self._chains
        if over == "all" or not self._layout.has_sets:
            return chains, over
        if over == "wrong":
            return dataclasses.replace(chains, agreeing=self._assembly.agreeing), over
        unary = np.where(to_device(chains.unary, self._assembly.agreeing), chains.unary, np.inf)
        return dataclasses.replace(chains, unary=unary), "all"

    def reduce(self, over: Over, beta: float, differentiable: bool = False, side: Side | None = None) -> Outcome:
        return self._reduced(*self._selected(over), beta, differentiable)

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        return self.reduce(over, beta)

    def score(self, labels: Array) -> Outcome:
        """The energy of one configuration a sample."""
        return self._reduced(dataclasses.replace(self._chains, given=labels.astype(np.int32)), "truth", math.inf, True)

    def _reduced(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> Outcome:
        result = self._kernels.forward(chains, over, beta, differentiable)
        outcome = Outcome.exactly(result.values + self._offsets, result.path)
        outcome.pullbacks.append(lambda weights, gradient: result.backward(weights, *gradient))
        return outcome

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        rows = np.zeros_like(self._chains.unary)
        outcome.add_gradient(np.ones(len(outcome.values)), (rows, None, None) if self._chains.windows else (rows, None))
        np.minimum(rows, 1, out=rows)
        return {name: rows.take(to_device(rows, at), axis=0) for name, at in self._layout.positions.items()}

    def best(self, over: Over, count: int) -> list[Outcome]:
        paths, energies = self._kernels.best(*self._selected(over), count)
        return self._outcomes(paths, energies, energies[0] + self._offsets)

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        lengths = zip(streams, np.diff(self._layout.starts), strict=True)
        uniforms = np.hstack([stream.random((count, length)) for stream, length in lengths])
        paths, energies = self._kernels.sample(*self._selected(over), beta, uniforms)
        return self._outcomes(paths, energies, np.full(len(streams), -math.inf))

    def _outcomes(self, paths: Array, energies: Array, bounds: Array) -> list[Outcome]:
        always = np.ones(len(bounds), bool)
        return [
            Outcome(row + self._offsets, path, bounds, always, always)
            for path, row in zip(paths, energies, strict=True)
        ]

    @functools.cached_property
    def _gradients(self) -> list[Array]:
        chains = self._chains
        stacks = [chains.unary, chains.links, *([chains.windows.tables] if chains.windows else [])]
        return [np.zeros(len(self._offsets)), *(ops.zeros(stack, stack.shape) for stack in stacks)]

    def backward(self, outcome: Outcome, weights: Array) -> None:
        offsets, *rest = self._gradients
        offsets += np.where(outcome.values < np.inf, weights, 0)
        outcome.add_gradient(weights, rest)

    def table_gradients(self) -> list[Table]:
        return self._assembly.table_gradients(self._tables, self._gradients)
