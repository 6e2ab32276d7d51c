"""The plan for an output that is a tree whose arcs may cross."""

from __future__ import annotations

from ebmdsl.inference.arc_factored.algorithms import Methods
from ebmdsl.inference.arc_factored.plan import TreeBasePlan
from ebmdsl.inference.tree.algorithms import SpanningTrees
from ebmdsl.inference.tree.kernels import tree_kernels


class TreePlan(TreeBasePlan):
    """Chu-Liu-Edmonds and the matrix-tree theorem, which are exact."""

    def algorithms(self, backend: str) -> SpanningTrees:
        return SpanningTrees(tree_kernels(backend), self.output.is_multiroot)

    def methods(self, sizes: tuple[int, int] | None) -> Methods:
        cost = "A minimum takes about T^2 steps for T words, and a sum T^3 / 3; its marginals take twice as many more."
        sums = "the matrix-tree theorem, in float64"
        return Methods("tree, exact", "Chu-Liu-Edmonds", sums, "Wilson's loop-erased random walks", [cost])


PLAN = TreePlan
