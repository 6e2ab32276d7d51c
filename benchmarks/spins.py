"""Annealing a spin glass beside dwave-samplers, and sampling the Ising model."""

import time
from pathlib import Path

import dimod
import numpy as np
from dwave.samplers import SimulatedAnnealingSampler

import ebmdsl
from benchmarks.report import Finding, Row, require, side_by_side
from ebmdsl.inference.graph import elimination_plans

SPINS, BONDS, SEEDS = 2000, 12_000, range(8)
HEAD = "size N, M\ninput edge[M, 2] : N\ninput J[M] : real\n"
WAYS = {
    "`spin_glass`, annealing 2,000 spins with 12,000 bonds": """
domain Spin = {-1, +1}
output s[N] : Spin
factor bond for m in M: J[m] * s[edge[m, 0]] * s[edge[m, 1]]
""",
    "`spin_glass` with bits that agree or differ": """
output s[N] : 2
factor bonds: sum(J[m] if s[edge[m, 0]] == s[edge[m, 1]] else -J[m] for m in M)
""",
}


def spin_glass(data, threads):
    random = np.random.default_rng(0)
    pairs = np.unique(np.sort(random.integers(SPINS, size=(2 * BONDS, 2))), axis=0)
    edges, couplings = random.permutation(pairs[pairs[:, 0] < pairs[:, 1]])[:BONDS], random.normal(size=BONDS)
    sample, sampler = {"edge": edges, "J": couplings, "N": SPINS}, SimulatedAnnealingSampler()

    def theirs(seed=0):
        problem = dimod.BQM.from_numpy_vectors(np.zeros(SPINS), (*edges.T, couplings), 0, "SPIN")
        return sampler.sample(problem, seed=seed).first.energy

    their_energy = np.mean([theirs(seed) for seed in SEEDS])
    for work, factors in WAYS.items():
        options = [ebmdsl.Inference(seed=seed) for seed in SEEDS]
        models = [ebmdsl.compile(source=HEAD + factors, inference=each, threads=threads) for each in options]

        def ours(model=models[0]):
            elimination_plans.cache.clear()  # so that it meets the graph anew, as the peer does
            return model.predict([sample])[0].energy

        energy = np.mean(list(map(ours, models)))
        require(energy <= their_energy, f"mean energies {their_energy}, {energy}")
        agreement = f"mean energy of 8 seeds {their_energy:.0f}, {energy:.0f}"
        yield Row(work, "dwave-samplers", *side_by_side(theirs, ours, 3), agreement)


def ising(data, threads):
    model, times = ebmdsl.compile(Path(__file__).parents[1] / "models/ising.ebm", threads=threads), []
    for _ in range(4):
        start = time.perf_counter()
        (draws,) = model.sample([{}], 32, beta=0.4)
        times.append(time.perf_counter() - start)
    energy = np.mean([draw.energy for draw in draws]) / 64**2
    yield Finding(
        "`ising`, 32 draws of 64 x 64 spins at beta 0.4", min(times), f"energy {energy:.3f} a spin; Onsager's is -1.106"
    )
