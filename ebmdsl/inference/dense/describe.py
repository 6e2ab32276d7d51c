"""The text that `ebmdsl check` prints about a dense model.

A query is over "all" configurations, those that agree with the labels ("truth"), the others ("wrong"), or Gibbs draws
("samples"). *Listing* hands the pairs to the plan for any graph, whose own report then describes the query.
"""

import functools
import itertools
import math

from ebmdsl.backends.interface import Array
from ebmdsl.inference import ais
from ebmdsl.inference.dense import routing, sweeps
from ebmdsl.inference.dense.wiring import Placement, Wiring
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.probes import Probes
from ebmdsl.inference.report import Report
from ebmdsl.program.options import BOUNDING, FOR_MINIMA, FOR_SOFT_MINIMA, Inference, Side
from ebmdsl.program.program import ENERGY, Loss, Program, Query

_LISTED = "the pairs are listed, for "


class DenseReport(Report):
    """Says which queries have a closed form, which go by matrix products, and which need the pairs listed."""

    def __init__(self, program: Program, options: Inference, wiring: Wiring, general: Plan, probes: Probes) -> None:
        super().__init__(program)
        self._options, self._wiring, self._entry_bytes = options, wiring, probes.no_samples.dtype.itemsize
        self._general = functools.cache(lambda: general.report(probes))
        self._everything, self._latents = wiring.everything, wiring.latents

    def energy(self) -> list[str]:
        assert self.program.energy.with_arrays is not None
        parts = [(placement.term.rule, self._array(placement)) for placement in self._wiring.placements]
        for term in self.program.energy.with_arrays.terms:
            parts.append((term.rule, f"a table over {term.variables[0]}" if term.variables else "a constant"))
        rules = [term.rule for term in self.program.energy.terms]
        by_rule = itertools.groupby(sorted(parts, key=lambda part: rules.index(part[0])), lambda part: part[0])
        return [f"  {rule}: {', plus '.join(dict.fromkeys(text for _, text in group))}" for rule, group in by_rule]

    def _array(self, placement: Placement) -> str:
        variables = [self._wiring.variables[number] for number in placement.variables]
        if len(variables) < 2:
            return f"an array over {variables[0].name}" if variables else "a constant"
        shape = " x ".join(f"{v.elements * (1 if placement.term.is_weighted else v.width):,}" for v in variables)
        first, second = (variable.name for variable in variables)
        joins = f"within {first}" if placement.is_within_a_variable else f"between {first} and {second}"
        owner = " for each sample" if placement.term.varies_by_sample else ""
        return f"a matrix of {shape}{owner} {joins}, for {placement.pair_count:,} pairs"

    def _is_narrow(self, is_free: Array) -> bool:
        return bool(routing.are_narrow(self._wiring, self._options, is_free, self._entry_bytes)[0])

    def methods(self, objection: str | None) -> list[str]:
        groups, is_narrow = len(self._wiring.groups), self._is_narrow(self._everything)
        width = "Elimination may fit in memory" if is_narrow else "It is too wide for elimination"
        if self._options.method == "exact" or (is_narrow and self._options.method != "gibbs"):
            drawing = _LISTED + "elimination; exact where it fits"
        else:
            drawing = "block Gibbs sampling, in several chains; approximate"
        lines = [
            f"Plan: dense. Energies, sweeps and gradients are matrix products over the batch. {width}.",
            f"  A sweep updates {groups:,} groups of independent elements in turn.",
            f"  predict: {self._algorithm(self._everything, math.inf)}",
            f"  energy: {self._algorithm(self._latents, math.inf)}",
            f"  free_energy: {self._algorithm(self._everything, 1)}",
            f"  marginals: {self._algorithm(self._everything, 1, True)}",
        ]
        if self._latents.any():
            lines.append(f"  marginals, with the labels held fixed: {self._algorithm(self._latents, 1, True)}")
        listed = f"{_LISTED}the methods of any graph"
        minimum = routing.choose(
            self._wiring, self._options, self._everything, self._entry_bytes, math.inf, False, None
        )
        best = (
            "changes to one element at a time, from `predict`; approximate"
            if minimum in ("anneal", "local")
            else listed
        )
        return [*lines, f"  sample: {drawing}", f"  nbest: {best}", f"  free_energy_bounds: {listed}"]

    def _algorithm(
        self,
        is_free: Array,
        beta: float,
        differentiable: bool = False,
        side: Side | None = None,
        is_shared: bool = False,
    ) -> str:
        """The method of a query in which these elements are free."""
        options = self._options
        if not is_free.any():
            return "the energy of the labels; exact"
        named = options.method_for(beta)
        match routing.choose(self._wiring, options, is_free, self._entry_bytes, beta, differentiable, side, is_shared):
            case "closed_form":
                return "in closed form, since the latents are independent given the labels; exact"
            case "elimination":
                return f"{_LISTED}elimination; exact where it fits"
            case "anneal":
                return f"annealing ({options.iterations or sweeps.ANNEALING_SWEEPS} sweeps), then descent; approximate"
            case "local":
                return "descent from random labels; approximate"
            case "mean_field":
                most = options.iterations or sweeps.MEAN_FIELD_SWEEPS
                return f"mean field (up to {most} sweeps); approximate, an upper bound"
            case "gibbs":
                return f"block Gibbs sampling ({options.iterations or sweeps.GIBBS_SWEEPS} sweeps); approximate"
            case "ais":
                return str(ais.Effort.of(options))
        if beta == math.inf:
            return f"{_LISTED}{FOR_MINIMA['trws' if named == 'auto' else named]}; approximate unless a bound proves it"
        automatic = BOUNDING[side] if side else "loopy"
        return f"{_LISTED}{FOR_SOFT_MINIMA[automatic if named == 'auto' else named]}; approximate"

    @property
    def has_conditionals(self) -> bool:
        return bool(self._wiring.are_independent(self._latents)[0])

    @property
    def is_sum_out_of_reach(self) -> bool:
        return not self._is_narrow(self._everything)

    def query(self, query: Query, loss: Loss) -> str:
        if query.over == "samples":
            start = "where its last ones ended" if query.persistent else "the labels"
            return f"{query.steps} sweep{'s' if query.steps > 1 else ''} of block Gibbs sampling from {start}; random"
        costs = [loss.tables[name] for name, _ in query.summands if name != ENERGY]
        if len(costs) == len(query.summands) or any(len(t.variables) > 1 or t.sums for c in costs for t in c.terms):
            return self._general().query(query, loss)
        if query.over == "wrong":
            return f"{_LISTED}the methods of any graph"
        is_free = self._latents if query.over == "truth" else self._everything
        return self._algorithm(is_free, query.beta, True, query.side, query in loss.shared_queries)
