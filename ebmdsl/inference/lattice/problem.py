"""Queries on a block whose samples are lattices."""

import math

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.arcs import Arcs
from ebmdsl.inference.lattice import marginals, summed
from ebmdsl.inference.lattice.assembly import Assembly
from ebmdsl.inference.lattice.solver import LatticeSolver, Reduced
from ebmdsl.inference.outcome import Outcome


class LatticeProblem(LatticeSolver):
    """Adds the marginals, and the best outputs with the paths summed out. It is its own `Solver`."""

    @property
    def solver(self) -> "LatticeProblem":
        return self

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        """Beside the variables' rows, the probability of passing each state, under the lattice's name."""
        assert isinstance(outcome, Reduced)
        return marginals.of_states(self, outcome.over, outcome.beta)

    def arcs(self, over: Over, beta: float) -> tuple[Outcome, list[Arcs]]:
        return marginals.of_arcs(self, over, beta)

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        if latent_beta < math.inf:
            return summed.best_outputs(self, over, count, latent_beta)
        return self.best_paths(over, count)

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        return self.require_possible(self.best(over, 1, latent_beta)[0], over)

    def traced_minimum(self, over: Over) -> Outcome:
        """The best path itself shows what it reads, so this has no gradient."""
        return self.predict(over, math.inf)


def spelled_entries(assembly: Assembly) -> list[Array]:
    """For each of the lattice's tables, 1 where a path that agrees with the labels reads it."""
    problem = LatticeProblem(assembly, [])
    problem.backward(problem.reduce("truth", 1, differentiable=True), np.ones(assembly.batch.count))
    return [assembly.batch.real(gradient > 0) for gradient in problem.energies.lattice_gradients()]
