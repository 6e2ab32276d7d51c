"""The text that `ebmdsl check` prints about the plan for a chart, and what it costs."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.inference.chart.space import loop_turns
from ebmdsl.inference.generated.describe import RecurrenceReport
from ebmdsl.inference.generated.plan import RecurrencePlan
from ebmdsl.inference.measure import Measure
from ebmdsl.inference.probes import Probes
from ebmdsl.program.program import Loss, Query
from ebmdsl.program.schema import Extent


class ChartReport(RecurrenceReport):
    """The report on a chart."""

    sums, hidden = "inside-outside", "derivations"
    nbest = "two searches by min-sum for each further answer with distinct outputs"
    sample = "the inside pass, and a walk down for each draw"

    def __init__(self, plan: RecurrencePlan, probes: Probes) -> None:
        super().__init__(plan)
        compiled = plan.program.lattice
        assert compiled is not None and compiled.chart is not None
        self._lattice, self._chart, self._probes = compiled, compiled.chart, probes
        self._outputs = [name for name in self._chart.assigned if self.program.schema.field(name).role == "output"]

    def variables(self) -> list[str]:
        is_path = all(rule.sources < 2 for rule in self._chart.rules)
        line = f"  a {'path through' if is_path else 'derivation in'} lattice '{self._lattice.name}'"
        return [line + (f", which sets {' and '.join(self._chart.assigned)}" if self._chart.assigned else "")]

    def energy(self) -> list[str]:
        rules = dict.fromkeys(table.rule for table in self._lattice.tables)
        factors = super().energy() if self.program.energy.terms else []
        return factors + ([f"  {rule}" for rule in rules] or ["  every arc has the energy 0"])

    def methods(self, objection: str | None) -> list[str]:
        lines = ["Plan: chart, exact. A pass takes at most a step for each arc. Before 'where' drops any:"]
        for rule in self._chart.rules:
            sources = f", with {rule.sources} sources each" if rule.sources > 1 else ""
            lines.append(f"    {rule.name} gives {_monomial(rule.loops)}{sources}")
        return [*lines, *self._measured(), *self.queries(rescores=bool(self._outputs))]

    def _measured(self) -> list[str]:
        """The size of the user's largest sample."""
        if self._probes.is_synthetic:
            return []
        batches = [block.layout.batch for batch in self._probes.batches() for block in batch.blocks]
        measures = [Measure(self._lattice, batch) for batch in batches]
        states = np.concatenate([measure.settings * measure.places for measure in measures]).max()
        arcs = np.concatenate([loop_turns(self._lattice, batch) for batch in batches]).max()
        return [f"    a sample of the data has up to {states:,} states and {arcs:,.0f} arcs"]

    def query(self, query: Query, loss: Loss) -> str:
        text = self.algorithm(query.beta)
        if query.over == "truth" and self.program.schema.with_role("output"):
            return f"{text}, over the derivations that agree with the labels"
        if query.over == "wrong":
            return text + (", on pairs (agrees so far, has differed)" if self._outputs else ", over the other labels")
        return text


def _monomial(lengths: Sequence[Extent]) -> str:
    """So many arcs, as in "27 T^3 arcs". A length such as T + 1 counts as T."""
    number = math.prod(length for length in lengths if isinstance(length, int))
    powers = collections.Counter(length for length in lengths if isinstance(length, str))
    words = [f"{number:,}"] if number != 1 or not powers else []
    words += [name if power == 1 else f"{name}^{power}" for name, power in powers.items()]
    return ("about " if powers else "") + " ".join(words) + (" arc" if words == ["1"] else " arcs")
