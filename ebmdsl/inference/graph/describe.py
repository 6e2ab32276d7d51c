"""The text that `ebmdsl check` prints about inference on a general factor graph.

*Probes* are the samples that are measured: the user's, or synthetic ones of growing size. A model's *sizes* are its
named lengths, which vary by sample. The program's `obstacles` say why it is no special structure, such as a chain. A
query is over "all" configurations, those that agree with the labels ("truth"), the others ("wrong"), or Gibbs draws
("samples").
"""

import contextlib
import functools
import itertools
import math

from ebmdsl.errors import EbmError
from ebmdsl.inference.graph import choice
from ebmdsl.inference.graph.counts import may_have_counts, sampling
from ebmdsl.inference.graph.counts.solver import describe_counts
from ebmdsl.inference.graph.feasibility import WidthAnalysis
from ebmdsl.inference.graph.table_forms import form_of
from ebmdsl.inference.layout import FactorTables
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.probes import ASSUMED_LABELS, Probes
from ebmdsl.inference.report import Report, describe_terms
from ebmdsl.program.program import Loss, Query
from ebmdsl.program.schema import SizeFormula

_BLOCKED_GIBBS = "refused, because a long sum of variables blocks Gibbs sampling"


class GraphReport(Report):
    """Measures the width of the probes' graphs, and says which queries are exact at that width."""

    def __init__(self, plan: Plan, probes: Probes) -> None:
        super().__init__(plan.program)
        self.plan, self.probes, self._options = plan, probes, plan.options
        schema = plan.program.schema
        # The sizes on which the discrete variables' shapes or numbers of values depend.
        used = {SizeFormula.of(e).size for field in schema.discrete for e in (*field.shape, field.values or 0)}
        self._sizes = [size for size in schema.sizes if size in used]
        # A synthetic sample says nothing about a graph whose edges come from the data.
        rules = (term.rule for term in probes.graph.terms if probes.is_synthetic and not term.is_structural)
        self._deciding_rule = next(rules, None)
        batches = (lambda: iter(())) if self._deciding_rule else probes.batches
        self._analysis = WidthAnalysis(batches, self._sizes, plan.options, lambda: bool(self._counts))

    @property
    def _has_long_sums(self) -> bool:
        return any(term.sums for term in self.program.energy.terms)

    @functools.cached_property
    def _counts(self) -> str | None:
        """What `describe_counts` makes of the first probe."""
        energy = self.program.energy
        with contextlib.suppress(EbmError):  # a synthetic sample need not suit the model
            for batch in itertools.islice(self.probes.batches(), may_have_counts(energy.terms)):
                evaluated = batch.blocks[0].evaluate(energy, batch.point)
                return describe_counts(FactorTables(batch.blocks[0].layout, evaluated.terms, evaluated.tables))
        return None

    def energy(self) -> list[str]:
        lines = describe_terms(self.program, self._forms() if self.program.obstacles else None)
        if self._counts_evaluations() and (survey := self._analysis.feasibility((self.program.energy,)).survey):
            digits = survey.log10_configurations
            configurations = f"{round(10**digits):,}" if digits < 12 else f"about 10^{digits:.0f}"
            lines.append(
                f"  In all, {survey.evaluations:,} factor evaluations, against {configurations} configurations."
            )
        return lines

    def _counts_evaluations(self) -> bool:
        """Whether the probe stands for every sample, so that its count of table entries is worth printing."""
        return self.probes.is_synthetic and not self._sizes

    def _forms(self) -> list[str | None] | None:
        """The named form of each shared table, such as "Potts", on the first probe."""
        energy = self.program.energy
        with contextlib.suppress(EbmError):  # a synthetic sample need not suit the model
            for batch in itertools.islice(self.probes.batches(), 1):
                pairs = zip(energy.terms, batch.blocks[0].evaluate(energy, batch.point).tables, strict=True)
                return [form_of(table.values) if term.shared and not term.sums else None for term, table in pairs]
        return None

    def methods(self, objection: str | None) -> list[str]:
        return [*self._shape(objection), "", *self._algorithms(), *self._summing_latents()]

    def _shape(self, objection: str | None) -> list[str]:
        """Why no more specific structure serves."""
        schema = self.program.schema
        shape = "; ".join(f"no {name}, because {reason}" for name, reason in self.program.obstacles)
        shape = shape or f"a {self.program.structures[0]}" + (f", but {objection}" if objection else "")
        lines = [f"Graph: {shape}."]
        has_auto_domain = any(f.kind == "label" and schema.domain(f.values).values is None for f in schema.discrete)
        if self._deciding_rule:
            lines.append(f"  The data decides it, through {self._deciding_rule}, so each sample gets its own plan.")
        elif self.probes.is_synthetic and has_auto_domain:
            lines.append(f"  Until training, the figures below take an auto domain to have {ASSUMED_LABELS} values.")
        return lines

    def _algorithms(self) -> list[str]:
        """A line for each public query, with the algorithm that it gets."""
        analysis, options, energy = self._analysis, self._options, self.program.energy
        found, is_forced = analysis.feasibility((energy,)), not options.tries_exact
        draws = choice.for_draws(options)
        fallback = "Gibbs sampling, in several chains; approximate" if draws.approximation else "refused"
        if draws.approximation and (self._has_long_sums or (draws.eliminates and self._counts)):
            fallback = f"{sampling.NAME}; approximate, unless the graph is a tree"
        drawing = found.either("sum-product, and a walk back for each draw", fallback)
        lines = [
            f"Plan: '{options.method}' was asked for. Elimination on a junction tree would be {found.text}"
            if is_forced
            else f"Plan: elimination on a junction tree is {found.text}",
            f"  predict, energy: {analysis.algorithm(found, math.inf)}",
            f"  free_energy, marginals: {analysis.algorithm(found, 1)}",
            "  nbest: as predict, and two minima over wrong for each further answer",
            f"  sample: {drawing if draws.eliminates else fallback}",
        ]
        if not found.always and choice.is_estimate(options, 1):
            lines.append("  Where it is too wide, free_energy, probability and eval keep within free_energy_bounds.")
        if (options.method == "loopy" or (options.tries_exact and not found.always)) and self._counts:
            kind = "parity check" if self._counts == "code" else "function of a sum"
            lines.append(f"  In loopy messages each {kind} is one factor, and samples that share a graph run together.")
            lines += ["  Decoding stops once every check holds."] if self._counts == "code" else []
            if self._counts == "sums" and options.tries_exact:
                lines.append(
                    "  After min-sum, dual ascent gives a lower bound, and guides a search for better answers."
                )
        if options.method in ("gibbs", "anneal", "local") and self._has_long_sums:
            but = ", except by sample" if options.method == "gibbs" else ""
            lines.append(f"  But '{options.method}' will be refused{but}: long sums block its moves of one variable.")
        if is_forced or not (found.always or options.method == "exact"):
            lines.append(
                "  An iteration reads each entry of each table, but a table with a named form takes about K steps."
            )
        return lines

    def _summing_latents(self) -> list[str]:
        """The line on marginal MAP, for a model that has both latents and outputs."""
        schema = self.program.schema
        if not (schema.with_role("latent") and schema.with_role("output")):
            return []
        method = "refused" if self._options.method == "exact" else "the best of a few candidates; approximate"
        if self._options.tries_exact:
            found = self._analysis.feasibility((self.program.energy,), "all", True)
            method = f"{found.either('elimination with the outputs last', method)}\n    It is {found.text}"
        return [f"  predict, with latents summed out: {method}"]

    @property
    def is_sum_out_of_reach(self) -> bool:
        found = self._analysis.feasibility((self.program.energy,))
        return found.survey is not None and found.survey.fitting < found.survey.samples

    def query(self, query: Query, loss: Loss) -> str:
        energy, analysis = self.program.energy, self._analysis
        if query.over == "samples" and self._has_long_sums:
            return _BLOCKED_GIBBS
        if query.over == "samples":
            start = "where its last ones ended" if query.persistent else "the labels"
            sweeps = f"{query.steps} sweeps" if query.steps > 1 else f"{query.steps} sweep"
            return f"{sweeps} of Gibbs sampling from {start}, in two blocks where the graph is bipartite; random"
        if loss.drawn:  # its tables exist only for some draws, so there is nothing to measure
            return "as above" if self.program.obstacles else "by the plan for any graph"
        if query.over == "truth" and not self.program.schema.with_role("latent"):
            wide = analysis.bounding(query.beta, query.side)
            return f"the energy of the labels, exact; where some are missing, as above, over those alone{wide}"
        tables = [loss.tables[name] for name, _ in query.summands]
        # A cost that reads one variable at a time leaves the graph as it is.
        sources = tuple(s for s in tables if s is energy or any(len(t.variables) > 1 or t.sums for t in s.terms))
        found = analysis.feasibility(sources, query.over)
        text = analysis.algorithm(found, query.beta, query.configurations, query.side)
        if sources == (energy,) and query.over == "all":
            return text
        clamped = ", with the labels held fixed," if query.over == "truth" else ""
        return f"{text}\n    Elimination{clamped} is {found.text}"
