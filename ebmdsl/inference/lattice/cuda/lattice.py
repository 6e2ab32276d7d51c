"""The CUDA back end's `LatticeKernels`: lays a batch of lattices out for the device, and launches lattice.cu.

A lattice is an automaton that is repeated for some *steps*, such as the frames of a recording.
- A *cell* is a state at a step. An arc's entry of `backs` is how many steps earlier its source lies.
- *Running* states exist at every step. *Closing* states come after them, and exist only at the last.
- The energy of an arc or a state is the sum of its *reads*, each of which names an entry of a table.
- A *stage* is a run of states with no arc between them within a step, so threads can compute them together.
- A thread block takes one sample, a stage at a time. Where the arcs allow, it runs a *wavefront* instead: all the
  running stages at once, each a step behind the one before.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.cuda.device import WARP, the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.lattice.cuda.lattice_stages import stages_of
from ebmdsl.inference.lattice.kernels.interface import (
    Automata,
    LatticeKernels,
    LatticePass,
    Lattices,
    Machines,
    Ordering,
    Paths,
    Product,
)


def sources(dtype: np.dtype[Any], labels: int) -> dict[str, str]:
    """By file name, the CUDA for lattices. It serves any number of labels."""
    return {"lattice.cu": _source(dtype)}


@functools.cache
def _source(dtype: np.dtype[Any]) -> str:
    return specialised(dtype, "inference/lattice/cuda/lattice.cu")


class _Forward:
    """A forward pass, which leaves the value of each cell on the device for the backward pass and the traceback."""

    def __init__(self, lattices: Lattices, beta: float) -> None:
        device, automata, automaton_of, steps = the_device(), lattices.automata, lattices.automaton_of, lattices.steps
        self._dtype, self._beta, self._count = lattices.energies.dtype, beta, len(steps)
        stages, has_beam = stages_of(automata), lattices.beam < math.inf
        # A beam must see the whole of a step before the next begins.
        is_wavefront = stages.allows_wavefront[automaton_of] & (steps > 1) & (not has_beam)
        first_states, running = automata.state_starts[automaton_of], automata.running[automaton_of]  # both [samples]
        states = automata.state_starts[automaton_of + 1] - first_states
        cells = (steps - 1) * running + states
        description = (  # the fields of `SampleInfo` in lattice_sample.cuh, each [samples]
            *(
                first_states,
                states,
                running,
                stages.firsts[automaton_of],  # the number of the sample's first stage
                stages.running[automaton_of],  # how many of its stages are of running states
                stages.counts[automaton_of],  # how many it has in all
            ),
            *(is_wavefront, steps, ops.firsts(cells), ops.firsts(steps)),
        )
        self._cells, self._threads = int(cells.sum()), stages.threads(automaton_of, is_wavefront)
        self._stages = device.fixed(stages.starts, np.int64), device.fixed(stages.of_states, np.int64)
        # What every kernel takes first: LATTICE_PARAMETERS in lattice_sample.cuh.
        self._arguments = (
            *(np.int32(array.shape[1]) for array in (lattices.firsts, automata.arc_reads, automata.state_reads)),
            # A row for each sample: its description, where each of its tables starts, and each one's stride by step.
            device.put(np.column_stack([*description, lattices.firsts, lattices.widths]), np.int64),
            device.fixed(automata.arc_starts, np.int64),
            *(device.fixed(array, np.int32) for array in (automata.sources, automata.backs)),
            *(device.fixed(array, np.int64) for array in (automata.arc_reads, automata.state_reads)),
            lattices.energies,
            np.float64(beta),
            device.cupy.empty(self._cells, np.float64),  # the forward values
            device.cupy.empty(int(steps.sum()), np.float64) if has_beam else None,  # the beam's cut-off at each step
        )
        results = device.cupy.empty((self._count, 2), np.float64)  # each sample's value, and 1 if it was pruned
        self._launch("lattice_forward", self._count, self._threads, *self._stages, np.float64(lattices.beam), results)
        self.values, is_pruned = results.get().T.copy()
        self.is_pruned = is_pruned > 0

    def backward(self, weights: Array, gradient: Array) -> None:
        """Adds each sample's weight times its marginals, or its best path, to the gradient of the energies."""
        assert len(weights) == self._count and gradient.dtype == self._dtype
        device = the_device()
        placed = device.put(weights, self._dtype)
        if self._beta == math.inf:
            self._trace_back(1, None, weights=placed, gradient=gradient)
        else:
            flows = device.cupy.zeros(self._cells, self._dtype)  # the marginal of each cell
            self._launch("lattice_backward", self._count, self._threads, *self._stages, placed, flows, gradient)

    def paths(self, count: int, seeds: Array | None) -> Paths:
        """The best paths, or with `seeds` random ones. Each is traced twice: to learn its length, and to store it."""
        device = the_device()
        seeds = None if seeds is None else device.put(seeds, np.uint64)
        self._trace_back(count, seeds, results=(results := device.cupy.empty((self._count, count, 2), np.float64)))
        energies, lengths = results.get().transpose(2, 0, 1)
        lengths = lengths.astype(np.int64)
        moves = device.cupy.empty((int(lengths.sum()), 2), np.int64)  # (arc, step) pairs
        self._trace_back(count, seeds, stops=device.put(np.cumsum(lengths), np.int64), moves=moves)
        return Paths(energies.copy(), self.is_pruned, lengths, *moves.get().T.copy())

    def _trace_back(self, count: int, seeds: Array | None, **wanted: Array) -> None:
        """Traces `count` paths a sample back from the end, and fills the device arrays that are `wanted`.

        `results` takes each path's energy and length. `moves` takes the paths, each ending at its entry of `stops`.
        `gradient` takes the sample's entry of `weights` at each read on the path.
        """
        pointers = map(wanted.get, ("results", "stops", "moves", "weights", "gradient"))
        self._launch("lattice_trace_back", self._count * count, WARP, np.int64(count), seeds, *pointers)

    def _launch(self, name: str, blocks: int, threads: int, *arguments: Any) -> None:
        the_device().launch(_source(self._dtype), name, blocks, threads, *self._arguments, *arguments)


class CudaLatticeKernels(LatticeKernels):
    """`LatticeKernels` on the device. `host` composes, orders, and searches for more paths than the best."""

    def __init__(self, dtype: np.dtype[Any], host: LatticeKernels) -> None:
        self._dtype, self._host = dtype, host

    def compose(self, automata: Automata, labels: Array, machines: Machines, lefts: Array, rights: Array) -> Product:
        return self._host.compose(automata, labels, machines, lefts, rights)

    def order(self, state_starts: Array, is_closing: Array, sources: Array, targets: Array, backs: Array) -> Ordering:
        """Trims and sorts graphs on the host. `is_closing` is bool [states], and true for the closing states."""
        return self._host.order(state_starts, is_closing, sources, targets, backs)

    def forward(self, lattices: Lattices, beta: float, differentiable: bool) -> LatticePass:
        found = _Forward(lattices, beta)
        return LatticePass(found.values, found.is_pruned, found.backward if differentiable else _no_backward)

    def best(self, lattices: Lattices, count: int, marks: Array, groups: Array, marks_have_steps: bool) -> Paths:
        """The best path of each of the `count` best distinct answers. Only the single best is found on the device.

        Two paths are the same answer if their arcs have the same sequence of `marks` and the same one of the `groups`.
        Both are [arcs], negative for none. With `marks_have_steps`, equal marks at different steps differ.
        """
        if count == 1:
            return _Forward(lattices, math.inf).paths(1, None)
        fetched = dataclasses.replace(lattices, energies=to_host(lattices.energies))
        return self._host.best(fetched, count, marks, groups, marks_have_steps)

    def sample(self, lattices: Lattices, beta: float, count: int, seeds: Array) -> Paths:
        return _Forward(lattices, beta).paths(count, seeds)


def _no_backward(weights: Array, gradient: Array) -> None:
    """In place of the real one, which would keep the cells in memory."""
    raise AssertionError("this pass is not differentiable")
