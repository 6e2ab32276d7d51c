"""The text that `ebmdsl check` prints about the plan for a lattice.

A lattice has *steps* if its arcs are the same at each position of its first axis, and only then can a beam prune. To
*fold* a lattice without steps is to make each state a step. A table *moves* if it has a row for each step.
"""

from ebmdsl.inference.generated.describe import RecurrenceReport
from ebmdsl.inference.generated.plan import RecurrencePlan
from ebmdsl.inference.probes import Probes
from ebmdsl.program.program import Loss, Query


class LatticeReport(RecurrenceReport):
    """The report on a lattice. It needs no sample: the `lattice` statement and the options decide everything."""

    sums, hidden = "forward-backward", "paths"
    nbest = "min-sum, and a search back from the end for distinct outputs"
    sample = "the forward pass, and a walk back for each draw"

    def __init__(self, plan: RecurrencePlan, probes: Probes) -> None:
        super().__init__(plan)
        checked, compiled = probes.graph.lattice, plan.program.lattice
        assert checked is not None and compiled is not None
        self._lattice, self._beam = checked, plan.options.beam
        self._may_fold = compiled.may_fold(plan.program.schema)
        self._prunes = bool(self._beam) and (compiled.has_steps or self._may_fold)

    def variables(self) -> list[str]:
        return [f"  a path through lattice '{self._lattice.name}'"]

    def energy(self) -> list[str]:
        lines = []
        for table in self._lattice.tables:
            names = [axis.name for axis in ((self._lattice.axes[0], *table.indices) if table.moves else table.indices)]
            form = f"table over [{', '.join(names)}]" if names else "number"
            lines.append(f"  {table.rule}: {f'one shared {form}' if table.is_shared else f'a {form} for each sample'}")
        factors = super().energy() if self.program.energy.terms else []
        return factors + (lines or ["  every arc has the energy 0"])

    def methods(self, objection: str | None) -> list[str]:
        first = self._lattice.axes[0].name
        if self._prunes:
            heading = f"Plan: lattice, approximate. At each {first}, states {self._beam:g} above the best are dropped."
        else:
            heading = "Plan: lattice, exact." + (" Without steps, the beam drops nothing." if self._beam else "")
        return [heading, *self._arcs(), *self.queries(rescores=bool(self._lattice.output))]

    def _arcs(self) -> list[str]:
        """How the arcs are listed, and which samples share the list."""
        lattice = self._lattice
        states, first = ", ".join(axis.name for axis in lattice.state_axes), lattice.axes[0].name
        if lattice.step:
            lines = [f"  The arcs are the same at every {first}, so they are listed once, over the states ({states})."]
        else:
            lines = [f"  Every arc between the states ({states}) is listed, because {lattice.obstacle}."]
        if (sizes := lattice.deciding_sizes) is None:
            lines.append("  The data decides them, so each sample has a list of its own.")
        else:
            lines.append(
                f"  All samples {'with the same ' + ' and '.join(sizes) + ' ' if sizes else ''}share the list."
            )
        for machine in lattice.machines:
            detail = {"lexicon": f"of {len(machine.lines):,} words", "ngram": f"of order {machine.order}"}
            size = detail.get(machine.kind, f"of {len(machine.lines):,} lines")
            lines.append(f"  It is composed with the {machine.kind} {size} ({machine.where}), as far as paths reach.")
        if self._may_fold:
            lines.append(f"  Where arcs are short, each {first} becomes a step, and all samples share one product.")
        return lines

    def query(self, query: Query, loss: Loss) -> str:
        output, text = self._lattice.output, self.algorithm(query.beta)
        if query.over == "truth":
            return text + (f", over the paths that spell {output}" if output else ", with the labels held fixed")
        if query.over == "wrong":
            text += ", on pairs (agrees so far, has differed)" if output else ", over the other labels"
        return text + (", within the beam; approximate" if self._prunes else "")
