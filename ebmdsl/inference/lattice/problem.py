"""Queries on a block, which is some samples that are solved together, where each sample is a lattice.

`over` names a set of paths: "all", "truth" (those that agree with the given labels) or "wrong" (the rest). `beta` is an
inverse temperature, and `latent_beta` is that at which the paths and latents are summed out; inf takes the best path.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.arcs import Arcs
from ebmdsl.inference.lattice import marginals, summed
from ebmdsl.inference.lattice.assembly import Assembly
from ebmdsl.inference.lattice.solver import LatticeSolver, Reduced, Selection
from ebmdsl.inference.outcome import Outcome


class LatticeProblem(LatticeSolver):
    """Adds the marginals, and the best outputs with the paths summed out. It is its own `Solver`."""

    _tilts: Mapping[str, Array] = {}  # see `tilted`

    @property
    def solver(self) -> "LatticeProblem":
        return self

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        """Beside the variables' rows, the probability of passing each state, under the lattice's name."""
        assert isinstance(outcome, Reduced)
        return marginals.of_states(self, outcome.over, outcome.beta)

    @property
    def tiltable(self) -> Sequence[str]:
        assembly = self.assembly
        return [assembly.lattice.name, *([assembly.output.name] if assembly.output and assembly.has_spans else [])]

    def tilted(self, energies: Mapping[str, Array]) -> "LatticeProblem":
        problem = LatticeProblem(self.assembly, self._parts)
        problem._tilts = energies
        return problem

    def selections(self, over: Over, may_fold: bool = True) -> list[Selection]:
        if not self._tilts:
            return super().selections(over, may_fold)
        return [marginals.tilted(self.assembly, part, self._tilts) for part in super().selections(over, may_fold=False)]

    def arcs(self, over: Over, beta: float) -> tuple[Outcome, list[Arcs]]:
        return marginals.of_arcs(self, over, beta)

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        if latent_beta < math.inf:
            return summed.best_outputs(self, over, count, latent_beta)
        return self.best_paths(over, count)

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        return self.require_possible(self.best(over, 1, latent_beta)[0], over)

    def traced_minimum(self, over: Over) -> Outcome:
        """The best path. It lists the arcs that it takes, so no gradient is needed to find them."""
        return self.predict(over, math.inf)


def spelled_entries(assembly: Assembly) -> list[Array]:
    """For each entry of each of the lattice's tables, 1 if a path that agrees with the labels reads it, and else 0."""
    problem = LatticeProblem(assembly, [])
    problem.backward(problem.reduce("truth", 1, differentiable=True), np.ones(assembly.batch.count))
    return [assembly.batch.real(gradient > 0) for gradient in problem.energies.lattice_gradients()]
