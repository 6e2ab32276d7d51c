"""The plan for an output that is a matching."""

from __future__ import annotations

import functools

from ebmdsl.inference.arc_factored.algorithms import Algorithms, Methods
from ebmdsl.inference.arc_factored.plan import ArcPlan
from ebmdsl.inference.matching import subsets
from ebmdsl.inference.matching.algorithms import Matchings, most_steps


class MatchingPlan(ArcPlan):
    """SciPy's assignment solver for minima. Sums are exact while small, and beyond that Bethe's approximation."""

    methods_offered = ("auto", "exact", "loopy")

    def algorithms(self, backend: str) -> Algorithms:
        return self._matchings

    @functools.cached_property
    def _matchings(self) -> Matchings:
        return Matchings(self.options)

    def methods(self, sizes: tuple[int, int] | None) -> Methods:
        most = most_steps(self.options)
        largest = max(items for items in range(64) if subsets.steps(items, items) <= most)
        sums, draws = "a sum over the subsets of the items", "a walk back through that sum"
        notes = ["A minimum takes about N^2 M steps, for N items and M values."]
        if most:
            notes.append(
                f"An exact sum takes N 2^N (M - N + 1) steps, and may take {most:,}: {largest} items if M = N. Items "
                "whose labels are held fixed do not count."
            )
        is_small = self.options.method == "exact" or (sizes is not None and subsets.steps(*sizes) <= most)
        if not is_small:
            bethe, swaps = f"{Matchings.approximate_sums}, approximate", f"{Matchings.approximate_draws}, approximate"
            sums = f"{sums} while that is small, and beyond it {bethe}" if most else bethe
            draws = f"{draws}, or else {swaps}" if most else swaps
            notes.append("The Bethe permanent takes N M steps for each iteration of belief propagation.")
        heading = "matching, exact" if is_small else "matching, exact for minima"
        return Methods(heading, "SciPy's assignment solver", sums, draws, notes)


PLAN = MatchingPlan
