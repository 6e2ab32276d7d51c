"""The plan for real variables, in plain words, for `ebmdsl check`.

A *group* is a set of real elements that factors connect, and a *case* is one configuration of the discrete variables
that share a factor with it. The energy is *coupled* if some term reads both kinds of variable. A *closed form* is a
quadratic, or a sum of norms (`cones`), and *kinks* are absolute values in a quadratic. *Probes* are samples to measure.
"""

import contextlib
import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ebmdsl.errors import EbmError
from ebmdsl.inference.continuous import annealing, methods, minima
from ebmdsl.inference.continuous.banded import WIDEST_BAND
from ebmdsl.inference.continuous.choice import MOST_GRID_DIMENSIONS, USUAL_GRID_DIMENSIONS, Choice
from ebmdsl.inference.continuous.problem import ContinuousProblem
from ebmdsl.inference.discrete_plan import discrete_fallback
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.probes import Probes
from ebmdsl.inference.report import Report
from ebmdsl.program.program import Loss, Query, Tables
from ebmdsl.program.schema import Field

_BAND_SIZES = (12, 16)  # of the synthetic samples that show whether a band's width grows with the sizes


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
        self._bandwidths, fields = set[int | None](), program.schema.continuous
        needs_groups = self._is_coupled or not self._choice(fields, 1).tries_closed_form.all()
        with contextlib.suppress(EbmError), np.errstate(all="ignore"):  # a synthetic sample need not suit the model
            for probe_batch in probes.batches():
                bandwidths = set[int | None]()
                for block in probe_batch.blocks:
                    problem = block.energy(probe_batch.point)
                    assert isinstance(problem, ContinuousProblem)
                    if needs_groups:
                        groups = problem.groups()
                        cases, dimensions = groups.configurations.max(initial=1), int(groups.sizes.max(initial=0))
                        self._groups.append(_Largest(cases, dimensions, bool(groups.is_split.any())))
                    if not self._is_coupled and (probe_batch.size or _BAND_SIZES[0]) in _BAND_SIZES:
                        bandwidths.add(problem.bandwidth())
                # On the user's samples the widths may differ. On synthetic ones, that means that they grow.
                self._bandwidths |= bandwidths if probes.is_synthetic else {width and 1 for width in bandwidths}
                if not needs_groups and (probe_batch.size or 0) >= _BAND_SIZES[-1]:
                    break

    def methods(self, objection: str | None) -> list[str]:
        program, fields, form = self.program, self.program.schema.continuous, self.program.energy.closed_form
        shape = "is a quadratic with kinks or linear constraints" if program.energy.piecewise else "has no closed form"
        if form:
            shape = "is a norm of each one's distance from a centre" if form.cones else "is quadratic in them"
            shape += ", for each configuration of the discrete ones" if self._is_coupled else ""
        minimum = "which has one minimum" if form else "with the minima between which the energy rises"
        lines = [
            f"Plan: real variables. The energy {shape}.",
            f"  predict: {self._method(self._choice(fields, math.inf))}",
            f"  free_energy, marginals, covariance: {self._method(self._choice(fields, 1))}",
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
        parts = [(loss.tables[name], multiple) for name, multiple in query.summands]
        is_far = query.over == "wrong" and any(field.role == "output" for field in fields)
        if query.over != "truth":
            beyond = f", further than {query.epsilon:g} from the labels" if is_far else ""
            return self._method(self._choice(fields, query.beta, parts, is_far), beyond)
        if latents := [field for field in fields if field.role == "latent"]:
            return self._method(self._choice(latents, query.beta, parts), ", over the latents")
        return "the energy at the labels, exact; where some are missing, as above, over those alone"

    @property
    def is_sum_out_of_reach(self) -> bool:
        dimensions = max((largest.dimensions for largest in self._groups), default=0)
        choice = self._choice(self.program.schema.continuous, 1)
        return not choice.tries_closed_form.all() and dimensions > USUAL_GRID_DIMENSIONS

    @property
    def _is_split(self) -> bool:
        """Whether the real elements are solved group by group."""
        helps = self._is_coupled or self._choice(self.program.schema.continuous, 1).gains_from_groups.any()
        return bool(helps) and any(largest.is_split for largest in self._groups)

    def _choice(
        self, fields: list[Field], beta: float, parts: list[tuple[Tables, float]] | None = None, is_far: bool = False
    ) -> Choice:
        """For a soft minimum of the `parts`, by default the energy, over `fields`. Where the data decides the number of
        their elements, it has two samples: a small one and a large one."""
        dimensions = np.array([count] if (count := _dimensions(fields)) else [2, MOST_GRID_DIMENSIONS + 1])
        is_boxed = all(math.isfinite(field.bounds[1] - field.bounds[0]) for field in fields)
        is_open = all(field.is_unbounded for field in fields)
        opens, boxes = np.full(len(dimensions), is_open), np.full(len(dimensions), is_boxed)
        parts = [(self.program.energy, 1.0)] if parts is None else parts
        return Choice(parts, self._inference.method, beta < math.inf, is_far, dimensions, opens, boxes)

    def _method(self, choice: Choice, over: str = "") -> str:
        """The text for a query. `over` is a phrase to insert, which names the set."""
        in_a_group, sizes = choice, {largest.dimensions for largest in self._groups}
        is_split = self._is_split and (self._is_coupled or choice.gains_from_groups.any()) and not choice.has_side
        if is_split and len(sizes) == 1 and not any(cost.points for cost, _ in choice.parts[1:]):
            in_a_group = dataclasses.replace(choice, dimensions=np.full_like(choice.dimensions, sizes.pop()))
        alone = self._in_turn(in_a_group, over)
        if not self._is_coupled:
            return alone
        most, counts = choice.most_cases, {largest.cases for largest in self._groups}
        starts = f"all configurations, up to {minima.MOST_CONFIGURATIONS}, and otherwise some"
        joint = f"with the discrete variables eliminated at each point, and starts from {starts}: "
        joint += self._search(choice, over)
        if counts and min(counts) > most:
            return joint
        if len(counts) == 1:
            return f"for each of {counts.pop():.0f} configurations, {alone}"
        return f"for each configuration, if there are at most {most}, {alone}.\n      With more: {joint}"

    def _in_turn(self, choice: Choice, over: str) -> str:
        """The methods that a sample tries, given its discrete variables."""
        rest = self._search(choice, over)
        if choice.tries_interior_point.any():
            proviso = ", if the energy is convex" if choice.piecewise else ""
            rest = f"{methods.INTERIOR_POINT}{over}{proviso}; approximate"
        if choice.form is None or choice.has_side or not choice.tries_closed_form.all():
            return rest
        if choice.form.cones:
            return f"the centre{', and the volume of its cone' if choice.is_soft else ''}{over}; exact"
        if choice.is_soft:
            return f"the Gaussian integral{over}, by {self._kind_of_matrix('factorisation')}; exact"
        elsewhere = "" if choice.is_open.all() else f" within the bounds.\n      Elsewhere: {rest}"
        return f"{self._kind_of_matrix('linear solve')}{over}; exact{elsewhere}"

    def _kind_of_matrix(self, noun: str) -> str:
        if len(self._bandwidths) == 1:
            return f"a {'sparse' if None in self._bandwidths else 'banded'} {noun}"
        return f"a {noun} (banded up to a width of {WIDEST_BAND}, or else sparse)"

    def _search(self, choice: Choice, over: str) -> str:
        inference = self._inference
        if choice.is_soft:
            chains, steps = inference.draws or annealing.CHAINS, inference.iterations or annealing.STEPS
            low, high = "quadrature with refinement", f"annealed Langevin sampling ({chains} chains, {steps} steps)"
        else:
            starts = "one start" if choice.is_convex else f"{inference.draws or minima.STARTS} starts"
            low, high = methods.GRID, f"gradient descent from {starts}"
        if not choice.may_approximate or choice.is_too_large_for_grid.all():
            return "refused"
        high = "refused" if choice.is_too_large_for_grid.any() else high
        if choice.takes_grid.any() and not choice.takes_grid.all():
            return f"{low} for up to {choice.grid_dimensions} numbers, or else {high}{over}; approximate"
        return f"{low if choice.takes_grid.all() else high}{over}; approximate"


def _dimensions(fields: list[Field]) -> int:
    """How many elements they have; 0 if the data decides."""
    if any(isinstance(extent, str) for field in fields for extent in field.shape):
        return 0
    return sum(math.prod(map(int, field.shape)) for field in fields)
