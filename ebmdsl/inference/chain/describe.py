"""The plan for chains, in plain words, for `ebmdsl check`."""

import math

from ebmdsl.inference.chain.limits import PADDED_FREELY, PADDING_RATIO, order_of
from ebmdsl.inference.graph.describe import GraphReport
from ebmdsl.program.program import Loss, Query


class ChainReport(GraphReport):
    """The solver for any graph serves some of a chain's queries, so its report describes those."""

    def _counts_evaluations(self) -> bool:
        return super()._counts_evaluations() and not self.program.schema.is_open

    def methods(self, objection: str | None) -> list[str]:
        order = order_of([self.program.energy])
        if order > 1:
            heading = f"chain of order {order}, exact. Every factor reads within a window of {order + 1} neighbours."
        elif self._is_linked:
            heading = "chain, exact. Every factor reads one variable or two neighbours."
        else:
            heading = "single variables, exact. No factor reads more than one variable."
        lines = [
            f"Plan: {heading}",
            f"  predict, energy: {self._algorithm(math.inf, order)}",
            f"  free_energy, marginals: {self._algorithm(1, order)}",
        ]
        if self.program.schema.with_role("latent"):
            lines.append("  nbest: elimination on a junction tree, so that answers differ in their outputs")
            lines.append("  sample: one such pass, and a walk back for each draw")
        else:
            lines.append("  nbest, sample: one such pass, and a walk back for each answer")
        steps = f"K^{order + 1}" if self._is_linked else "K"
        lines.append(f"  A pass takes about {steps} steps a variable, for K values.")
        if order > 1:
            lines.append(
                "  It skips forbidden tuples. Where the tuples are too many, or a sample's messages would take over "
                f"{self.plan.options.megabytes:g} MB, elimination on a junction tree serves instead."
            )
        if self._may_be_uneven():
            lines.append(
                f"  Where one variable has {PADDED_FREELY} values or more, and at least {PADDING_RATIO} times as many "
                "as another, elimination on a junction tree serves instead."
            )
        return lines + self._summing_latents()

    def query(self, query: Query, loss: Loss) -> str:
        if query.over == "samples":
            return super().query(query, loss)
        details = {"wrong": ", on pairs (agrees so far, has differed)", "truth": ", with the labels held fixed"}
        order = order_of(loss.tables[name] for name, _ in query.summands)
        return self._algorithm(query.beta, order) + details.get(query.over, "")

    @property
    def _is_linked(self) -> bool:
        """Whether any term of the energy reads several variables."""
        return any(len(term.variables) > 1 for term in self.program.energy.terms)

    def _algorithm(self, beta: float, order: int) -> str:
        if self._is_linked or order > 1:
            method = "min-sum (Viterbi)" if beta == math.inf else "forward-backward"
            return f"{method} over tuples of {order} labels" if order > 1 else method
        return "the least entry of each variable's table" if beta == math.inf else "a sum over each variable's table"

    def _may_be_uneven(self) -> bool:
        """Whether the variables' numbers of values differ too much for this plan in some block of samples, or might
        once they are all known."""
        fields, widths = self.program.schema.discrete, self.probes.widths
        is_open = len(widths[0]) < len(fields) and len({field.values for field in fields}) > 1
        return is_open or any(map(self.plan.objection, widths))
