"""The plan for real variables, in plain words, for `ebmdsl check`.

A *group* is a set of real elements that factors connect, and a *case* is one configuration of the discrete variables
that share a factor with it. The energy is *coupled* if some term reads both kinds of variable. A *closed form* is a
quadratic, or a sum of norms (`cones`), and *kinks* are absolute values in a quadratic. *Probes* are samples to measure.
"""

import contextlib
import math
from dataclasses import dataclass

import numpy as np

from ebmdsl.errors import EbmError
from ebmdsl.inference.continuous import annealing, grid, methods, minima
from ebmdsl.inference.continuous.groups import MOST_EXACT_CASES, MOST_SEARCHED_CASES
from ebmdsl.inference.continuous.problem import ContinuousProblem
from ebmdsl.inference.discrete_plan import discrete_fallback
from ebmdsl.inference.options import FOR_REALS
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.probes import Probes
from ebmdsl.inference.report import Report
from ebmdsl.program.program import ENERGY, Loss, Query
from ebmdsl.program.schema import Field


@dataclass(frozen=True)
class _Largest:
    """The most cases and real elements of any group in one block of samples."""

    cases: float
    dimensions: int
    is_split: bool  # whether any sample has several groups


class ContinuousReport(Report):
    """Measures the independent groups of real elements in the probes, and names the method that each query gets."""

    def __init__(self, plan: Plan, probes: Probes) -> None:
        super().__init__(program := plan.program)
        self._plan, self._widths, self._inference, self._groups = plan, probes.widths, plan.options, list[_Largest]()
        self._is_coupled = any(term.varies and (term.variables or term.sums) for term in program.energy.terms)
        with contextlib.suppress(EbmError), np.errstate(all="ignore"):  # a synthetic sample need not suit the model
            for probe_batch in probes.batches() if self._is_coupled or not self._has_closed_form(1) else ():
                for block in probe_batch.blocks:
                    problem = block.energy(probe_batch.point)
                    assert isinstance(problem, ContinuousProblem)
                    groups = problem.groups()
                    cases, dimensions = groups.configurations.max(initial=1), int(groups.sizes.max(initial=0))
                    self._groups.append(_Largest(cases, dimensions, bool(groups.is_split.any())))

    def methods(self, objection: str | None) -> list[str]:
        program, fields, form = self.program, self.program.schema.continuous, self.program.energy.closed_form
        shape = "is a quadratic with kinks" if program.energy.kinks else "has no closed form"
        if form:
            shape = "is a norm of each one's distance from a centre" if form.cones else "is quadratic in them"
            shape += ", for each configuration of the discrete ones" if self._is_coupled else ""
        minimum = "which has one minimum" if form else "with the minima between which the energy rises"
        lines = [
            f"Plan: real variables. The energy {shape}.",
            f"  predict: {self._method(fields, math.inf)}",
            f"  free_energy, marginals, covariance: {self._method(fields, 1)}",
            f"  nbest: as predict, {minimum}{' in each configuration' if self._is_coupled else ''}",
            "  sample: from a closed form, exact; or else from the points of free_energy, with Langevin steps after",
        ]
        if self._is_split:
            lines.append("  The real elements fall into groups that no factor joins, and each group is solved alone.")
        if program.schema.discrete and not self._is_coupled:
            discrete = {self._plan.fallback.refined(widths, [program.energy]) for widths in self._widths}
            general = discrete_fallback(self._plan).general
            plan = " or ".join(
                sorted("by the plan for any graph" if p is general else f"as a {p.name}" for p in discrete)
            )
            lines.append(f"  No factor joins them to the discrete variables, which are minimised or summed out {plan}.")
        return lines

    def query(self, query: Query, loss: Loss) -> str:
        fields = self.program.schema.continuous
        if query.over == "samples":
            start = "where its last ones ended" if query.persistent else "the labels"
            return f"{query.steps} Langevin step{'s' if query.steps > 1 else ''} from {start}; random"
        is_plain = query.names[:1] == [ENERGY] and not any(loss.tables[name].points for name in query.names[1:])
        is_far = query.over == "wrong" and any(field.role == "output" for field in fields)
        is_plain &= not is_far and (len(query.names) == 1 or not self.program.energy.kinks)
        if query.over != "truth":
            beyond = f", further than {query.epsilon:g} from the labels" if is_far else ""
            return self._method(fields, query.beta, is_plain, beyond)
        if latents := [field for field in fields if field.role == "latent"]:
            return self._method(latents, query.beta, is_plain, ", over the latents")
        return "the energy at the labels, exact; where some are missing, as above, over those alone"

    @property
    def is_sum_out_of_reach(self) -> bool:
        dimensions = max((largest.dimensions for largest in self._groups), default=0)
        return not self._has_closed_form(1) and dimensions > grid.USUAL_DIMENSIONS

    @property
    def _is_split(self) -> bool:
        """Whether the real elements are solved group by group."""
        fields = self.program.schema.continuous
        is_large = self._is_coupled or not 0 < _dimensions(fields) <= grid.USUAL_DIMENSIONS
        return is_large and any(largest.is_split for largest in self._groups)

    def _has_closed_form(self, beta: float, fields: list[Field] | None = None) -> bool:
        is_usable = self.program.energy.closed_form is not None and self._inference.method not in FOR_REALS
        return is_usable and (beta == math.inf or _is_open(fields or self.program.schema.continuous))

    def _method(self, fields: list[Field], beta: float, is_plain: bool = True, over: str = "") -> str:
        """The text for a soft minimum over `fields` at `beta`. `is_plain` says that no cost reads them, and that they
        need not be far from their labels. `over` is a phrase to insert, which names the set."""
        is_closed, dimensions = is_plain and self._has_closed_form(beta, fields), _dimensions(fields)
        sizes = {largest.dimensions for largest in self._groups}
        in_a_group = sizes.pop() if is_plain and self._is_split and len(sizes) == 1 else dimensions
        alone = self._closed_form(fields, beta, over) if is_closed else self._search(fields, in_a_group, beta, over)
        if is_plain and beta == math.inf and self.program.energy.kinks and self._takes_interior_points(fields):
            return f"{methods.INTERIOR_POINT}{over}, if the energy is convex; approximate"
        if not self._is_coupled:
            return alone
        most, counts = MOST_EXACT_CASES if is_closed else MOST_SEARCHED_CASES, {g.cases for g in self._groups}
        starts = f"all configurations, up to {minima.MOST_CONFIGURATIONS}, and otherwise some"
        joint = f"with the discrete variables eliminated at each point, and starts from {starts}: "
        joint += self._search(fields, dimensions, beta, over)
        if counts and min(counts) > most:
            return joint
        if len(counts) == 1:
            return f"for each of {counts.pop():.0f} configurations, {alone}"
        return f"for each configuration, if there are at most {most}, {alone}.\n      With more: {joint}"

    def _takes_interior_points(self, fields: list[Field]) -> bool:
        return _dimensions(fields) != 1 and self._inference.method not in ("exact", *FOR_REALS)

    def _closed_form(self, fields: list[Field], beta: float, over: str) -> str:
        form = self.program.energy.closed_form
        if form and form.cones:
            return f"the centre{'' if beta == math.inf else ', and the volume of its cone'}{over}; exact"
        if beta < math.inf:
            return f"the Gaussian integral{over}, by a sparse factorisation; exact"
        search = self._search(fields, _dimensions(fields), beta, over)
        search = f"{methods.INTERIOR_POINT}{over}; approximate" if self._takes_interior_points(fields) else search
        elsewhere = "" if _is_open(fields) else f" within the bounds.\n      Elsewhere: {search}"
        return f"a sparse linear solve{over}; exact{elsewhere}"

    def _search(self, fields: list[Field], dimensions: int, beta: float, over: str) -> str:
        """`dimensions` is 0 if the data decides them."""
        inference, is_boxed = self._inference, all(math.isfinite(f.bounds[1] - f.bounds[0]) for f in fields)
        if beta == math.inf:
            low, high = methods.GRID, f"gradient descent from {inference.draws or minima.STARTS} starts"
        else:
            chains, steps = inference.draws or annealing.CHAINS, inference.iterations or annealing.STEPS
            low, high = "quadrature with refinement", f"annealed Langevin sampling ({chains} chains, {steps} steps)"
        most = grid.MOST_DIMENSIONS if inference.method == "grid" else grid.USUAL_DIMENSIONS
        if inference.method == "exact":
            return "refused"
        if inference.method == ("descent" if beta == math.inf else "langevin") or (beta == math.inf and not is_boxed):
            return f"{high}{over}; approximate"
        high = "refused" if inference.method == "grid" else high
        if not dimensions:
            return f"{low} for up to {most} numbers, or else {high}{over}; approximate"
        return f"{low if dimensions <= most else high}{over}; approximate"


def _is_open(fields: list[Field]) -> bool:
    """Whether none of these variables has a bound."""
    return all(field.bounds == (-math.inf, math.inf) for field in fields)


def _dimensions(fields: list[Field]) -> int:
    """How many elements they have; 0 if the data decides."""
    if any(isinstance(extent, str) for field in fields for extent in field.shape):
        return 0
    return sum(math.prod(map(int, field.shape)) for field in fields)
