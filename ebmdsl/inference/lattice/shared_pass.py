"""The forward pass on one block of samples, divided among several threads.

Giving each thread a block of its own would repeat the Python that builds the lattices. Work is measured in *cells*: a
sample has one for each state of its automaton at each step, or repetition, of that automaton.
"""

import dataclasses

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_each
from ebmdsl.data.batch import Batch
from ebmdsl.inference.lattice.kernels import lattice_kernels
from ebmdsl.inference.lattice.kernels.interface import LatticePass, Lattices

# With fewer cells, a thread takes longer to wake than to work.
_THREAD_CELLS = 1 << 17


def forward(batch: Batch, lattices: Lattices, beta: float, differentiable: bool) -> LatticePass:
    """The kernels' forward pass, with the samples shared among the batch's threads if they are large enough."""
    kernels = lattice_kernels(batch.kernels)
    # the cells up to each sample's end
    ends = np.cumsum(lattices.steps * lattices.automata.running[lattices.automaton_of])
    count = min(batch.threads, len(ends), int(ends.max(initial=0)) // _THREAD_CELLS)
    if count < 2:
        return kernels.forward(lattices, beta, differentiable)
    cuts = sorted({0, *np.searchsorted(ends, ends[-1] * np.arange(1, count) // count, "right").tolist(), len(ends)})
    runs = list(map(slice, cuts, cuts[1:]))

    def solve(run: slice) -> LatticePass:
        parts = {name: getattr(lattices, name)[run] for name in ("automaton_of", "steps", "firsts", "widths")}
        return kernels.forward(dataclasses.replace(lattices, **parts), beta, differentiable)

    passes = run_each(solve, runs, count)

    def backward(weights: Array, gradient: Array) -> None:
        for run, result in zip(runs, passes, strict=True):  # in turn, since samples may share a table
            result.backward(weights[run], gradient)

    values, is_pruned = map(np.concatenate, zip(*((result.values, result.is_pruned) for result in passes), strict=True))
    return LatticePass(values, is_pruned, backward)
