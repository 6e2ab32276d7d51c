"""The plan for an output that is a projective tree."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from ebmdsl.inference.arc_factored.algorithms import Methods
from ebmdsl.inference.arc_factored.plan import TreeBasePlan
from ebmdsl.inference.arc_factored.trees import why_no_tree
from ebmdsl.inference.projective_tree.algorithms import ProjectiveTrees, crossing_arcs
from ebmdsl.inference.projective_tree.kernels import eisner_kernels

if TYPE_CHECKING:
    from ebmdsl.backends.interface import Array
    from ebmdsl.data.batch import Batch


class ProjectiveTreePlan(TreeBasePlan):
    """Eisner's algorithm, which is exact."""

    why_unreachable = "whose trees are not projective"

    def algorithms(self, backend: str) -> ProjectiveTrees:
        return ProjectiveTrees(eisner_kernels(backend), self.output.is_multiroot)

    def has_unreachable_labels(self, batch: Batch) -> Array:
        given, starts = batch.column(self.output.name).tolist(), batch.data.starts(self.output.shape).tolist()
        sentences = (given[start:stop] for start, stop in itertools.pairwise(starts))
        return np.array([crossing_arcs(s) and not why_no_tree(s, self.output.is_multiroot) for s in sentences], bool)

    def methods(self, sizes: tuple[int, int] | None) -> Methods:
        notes = [
            "A pass takes about T^3 / 2 steps for T words, and marginals twice as many more.",
            f"Training leaves out the samples {self.why_unreachable}, and says how many.",
        ]
        sums, draws = "Eisner's inside and outside passes, in float64", "a walk back through the inside pass"
        return Methods("projective tree, exact", "Eisner's algorithm", sums, draws, notes)


PLAN = ProjectiveTreePlan
