"""Random batches of lattices, and the NumPy and C kernels that take them."""

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.inference.lattice.kernels.interface import NO_READ, TABLE_SHIFT, Automata, Lattices
from ebmdsl.inference.lattice.kernels.native import NativeLatticeKernels
from ebmdsl.inference.lattice.kernels.reference import ReferenceLatticeKernels

REFERENCE = ReferenceLatticeKernels()
WIDTH = 40


def native(dtype=np.float64):
    return NativeLatticeKernels(np.dtype(dtype), build)


def random_reads(random, count, terms):
    """Of a table that moves with the steps, or one that does not; often in a row, as real ones are."""
    places = np.where(random.random(terms) < 0.5, np.arange(count)[:, None], random.integers(99, size=(count, terms)))
    reads = random.integers(2, size=terms) << TABLE_SHIFT | places % WIDTH
    return np.where(random.random(reads.shape) < 0.1, NO_READ, reads)


def random_lattices(seed, dtype=np.float64, samples=4):
    random = np.random.default_rng(seed)
    counts, arcs, degrees, running = random.integers(3, 24, 2), [], [], []
    for count in counts:
        running.append(count - random.integers(1, 3))
        pattern = [(0, 1)] * (seed % 2) + [(1, 0), (1, 1)] * (seed % 3 > 0)
        degrees.append(0)
        for state in range(1, count):
            own = [
                (0, random.integers(state))
                for _ in range(random.integers(3) // (1 + seed % 2) + (state in (1, count - 1)))
            ]
            if state < running[-1]:
                own += [(back, state - gap) for back, gap in pattern if state > gap or not back]
                own += [(random.integers(1, 4), random.integers(1, running[-1])) for _ in range(random.integers(3))]
            arcs += sorted(own, key=lambda arc: arc[0])
            degrees.append(len(own))
    backs, sources = np.array(arcs, np.int32).T.copy()
    automata = Automata(
        np.cumsum([0, *counts]),
        np.array(running, np.int32),
        np.concatenate([np.arange(count, dtype=np.int32) for count in counts]),
        np.cumsum([0, *degrees]),
        sources,
        backs,
        random_reads(random, len(arcs), 2),
        random_reads(random, counts.sum(), 1),
    )
    steps = random.integers(0, 7, samples)
    energies = random.normal(size=WIDTH * (steps.sum() + 1)).astype(dtype)
    energies[random.random(len(energies)) < 0.03] = np.inf
    firsts = np.column_stack([WIDTH * (1 + np.cumsum(steps) - steps), np.zeros_like(steps)])
    return Lattices(
        automata, random.integers(2, size=samples), steps, energies, firsts, np.tile([WIDTH, 0], (samples, 1))
    )
