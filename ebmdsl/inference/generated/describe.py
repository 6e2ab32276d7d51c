"""What the reports of `ebmdsl check` on lattices and on charts share."""

import math

from ebmdsl.inference.generated.plan import RecurrencePlan
from ebmdsl.inference.passes import RESCORED
from ebmdsl.inference.report import Report


class RecurrenceReport(Report):
    """The report on a model with a `lattice` statement. A subclass sets the words below."""

    sums: str  # the algorithm for soft minima and marginals
    hidden: str  # what answers may sum out
    nbest: str
    sample: str

    def __init__(self, plan: RecurrencePlan) -> None:
        super().__init__(plan.program)
        self._recurrence = plan.describe_recurrence()

    def algorithm(self, beta: float) -> str:
        """The name of the algorithm for a soft minimum at this inverse temperature."""
        return "min-sum (Viterbi)" if beta == math.inf else self.sums

    def queries(self, rescores: bool) -> list[str]:
        """Lines on the recurrence and on each query. With `rescores`, the likeliest outputs need a search."""
        lines = [
            *self._recurrence,
            f"  predict, energy: {self.algorithm(math.inf)}",
            f"  free_energy, marginals, arcs: {self.sums}",
            f"  nbest: {self.nbest}",
            f"  sample: {self.sample}",
        ]
        if self.program.schema.with_role("output"):
            rescoring = f"the {RESCORED} best outputs are scored again; approximate where there may be more"
            method = rescoring if rescores else "the likeliest of the marginals"
            lines.append(f"  predict, with {self.hidden} summed out: {method}")
        return lines
