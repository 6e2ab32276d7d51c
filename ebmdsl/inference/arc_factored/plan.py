"""The base of the plans for trees and matchings. A subclass gives its `Algorithms`, and their names for `check`.

`widths` are the variables' numbers of values, and `sources` describe the tables of the energy and of any costs.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ebmdsl.errors import UsageError
from ebmdsl.inference.arc_factored.assembly import ArcAssembly
from ebmdsl.inference.arc_factored.solver import ArcSolver
from ebmdsl.inference.discrete import DiscreteProblem
from ebmdsl.inference.discrete_plan import DiscretePlan
from ebmdsl.inference.plan import BlockPolicy, DeviceWork, NativeSolver

if TYPE_CHECKING:
    from ebmdsl.backends.interface import Kernels, Over
    from ebmdsl.inference.arc_factored.algorithms import Algorithms, Methods
    from ebmdsl.inference.arc_factored.trees import TreeAlgorithms
    from ebmdsl.inference.layout import FactorTables, Layout, Widths
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache, Candidates, Problem
    from ebmdsl.inference.report import Report
    from ebmdsl.inference.tables import Parts
    from ebmdsl.program.program import Tables
    from ebmdsl.program.schema import Field

# With more settings of a word's labels than this, a native call saves nothing.
_MOST_NATIVE_LABELS = 1 << 12


class ArcPlan(DiscretePlan):
    """It has no fallback, since no other plan knows which sets of arcs are valid."""

    has_factor_tables = False
    methods_offered: ClassVar[tuple[str, ...]] = ("auto", "exact")

    @functools.cached_property
    def output(self) -> Field:
        """The tree or the matching."""
        assert self.program.schema.constrained is not None
        return self.program.schema.constrained

    @abc.abstractmethod
    def algorithms(self, backend: str) -> Algorithms:
        """Those for the back end "c" or "numpy"."""

    @abc.abstractmethod
    def methods(self, sizes: tuple[int, int] | None) -> Methods:
        """The algorithms in words. `sizes` are the most items and values in any sample, if they are known."""

    def check_options(self) -> None:
        super().check_options()
        if self.options.method not in self.methods_offered:
            offered = " or ".join(map(repr, self.methods_offered))
            raise UsageError(f"the inference for a {self.output.constraint} is {offered}; not {self.options.method!r}")

    @property
    def general(self) -> DiscretePlan:
        return self

    def problem(self, layout: Layout, cache: Cache, parts: Parts, candidates: Candidates | None = None) -> Problem:
        return ArcProblem(self, layout, cache, [(part.at(), scale) for part, scale in parts])

    def solver(self, factors: FactorTables, sources: tuple[Tables, ...], cache: Cache) -> ArcSolver:
        if sources not in cache:
            cache[sources] = ArcAssembly(factors.layout, factors.terms, self.output)
        return ArcSolver(cache[sources], self.algorithms(factors.layout.batch.kernels.host.name), factors.tables)

    def block_policy(self, widths: Widths) -> BlockPolicy:
        return BlockPolicy()

    def device_work(self, widths: Widths) -> DeviceWork:
        return DeviceWork([], [f"all inference on the {self.output.constraint}, to which the tables are copied"])

    def report(self, probes: Probes) -> Report:
        from ebmdsl.inference.arc_factored.describe import ArcReport

        return ArcReport(self.program, self.output, self.methods, probes)

    def why_not_sum_latents(self, probes: Probes) -> str | None:
        return None


class TreeBasePlan(ArcPlan):
    """What both kinds of tree share: kernels in C, and with them one native call for a query or a loss."""

    @abc.abstractmethod
    def algorithms(self, backend: str) -> TreeAlgorithms:
        """Those for the back end "c" or "numpy"."""

    def block_policy(self, widths: Widths) -> BlockPolicy:
        return BlockPolicy(lanes=8)

    def native_solver(self, kernels: Kernels, widths: Widths, sources: Sequence[Tables]) -> NativeSolver | None:
        names = [name for name, _ in self.program.order]
        labels = [widths.get(name, math.inf) for name in names if name != self.output.name]
        if math.prod(labels) > _MOST_NATIVE_LABELS:
            return None
        in_c: Any = self.algorithms("c").kernels
        settings = functools.partial(in_c.assembly_settings, names.index(self.output.name), self.output.is_multiroot)
        return NativeSolver("inference/arc_factored/assembly.h", settings, ("all", "truth"))


class ArcProblem(DiscreteProblem):
    """The tables alone do not say which configurations exist."""

    _plan: ArcPlan

    @property
    def factor_tables(self) -> FactorTables | None:
        return None

    def why_forbidden(self, sample: int, over: Over) -> str:
        output, batch = self._plan.output, self.layout.batch
        start, stop = batch.data.starts(output.shape)[sample : sample + 2]
        given = self.layout.by_element(output.name, self.layout.given)[start:stop].tolist()
        columns = int(self.layout.value_counts[output.name][sample])
        algorithms = self._plan.algorithms(batch.kernels.host.name)
        if problem := algorithms.why_invalid(given if over == "truth" else [-1] * len(given), columns):
            return f", because {output} {problem}"
        return super().why_forbidden(sample, over) or f", because no {output.constraint} has them"
