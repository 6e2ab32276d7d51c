"""The passes over a batch of chains on the device, each with its backward pass; see chains.cu.

A *pass* computes each sample's minimum or soft minimum when it is constructed. A *position* is one variable of one
sample, `links` are the transition tables, and `link_at` has the one that leads into each position. `over` is the set of
paths that count: "all", "truth" (those that agree with the given labels) or "wrong" (the rest).
"""

import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.cuda.device import WARP, block_size, the_device
from ebmdsl.backends.cuda.runs import once_for_each, runs_by_target, segment_ids
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.chain.kernels.interface import NO_LINK, Chains

# These mirror chain_block.cuh and chain_scaled.cuh.
MOST_THREADS, _SHARED_ROWS, _TILE_LABELS, _TILE_THREADS = 1024, 4, 64, 256
_OVER = {"all": 0, "truth": 1, "wrong": 2}
# Transition tables up to this size are staged: copied to each block's shared memory. More would lower the occupancy.
_MOST_STAGED_BYTES = 40 << 10
_PAIR_RUN = 128  # the positions that one block of `add_pair_marginals` sums over; at most _TILE_THREADS

_segment_ids_of = once_for_each(segment_ids)


@functools.cache
def chain_source(dtype: np.dtype[Any]) -> str:
    """The CUDA for chains. One build serves every number of labels."""
    return specialised(dtype, "inference/chain/cuda/chains.cu")


@once_for_each
def count_links(link_at: Array) -> int:
    """The number of positions that a transition table leads into."""
    return int(np.count_nonzero(link_at != NO_LINK))


@once_for_each
def _runs_by_table(link_at: Array) -> tuple[Array, Array, Array | None]:
    """Cuts the positions into runs that share a table: each run's start and table, and the positions in that order.

    With one table the last is None, for the positions' own order, which needs no sorting.
    """
    if link_at.max() == 0:
        starts = np.append(np.arange(0, len(link_at), _PAIR_RUN, dtype=np.int64), len(link_at))
        return starts, np.zeros(len(starts) - 1, np.int64), None
    linked = np.flatnonzero(link_at != NO_LINK)
    runs = runs_by_target(link_at.take(linked), _PAIR_RUN)
    return runs.starts, runs.targets, linked.take(runs.terms)


class DevicePass:
    """What the passes share. `values` (float64) and `path` (int32, or None where there is none) are on the device."""

    values: Array
    path: Array | None = None

    def __init__(self, chains: Chains, over: Over, beta: float, dtype: np.dtype[Any]) -> None:
        assert chains.unary.dtype == chains.links.dtype == dtype
        self._device = device = the_device()
        self._chains, self._dtype, self._source = chains, dtype, chain_source(dtype)
        self._samples, (self._positions, self._labels) = len(chains.starts) - 1, chains.unary.shape
        self._is_soft = beta < math.inf
        self._beta = dtype.type(min(beta, float(np.finfo(dtype).max)) if self._is_soft else beta)
        self._shares_tables = count_links(chains.link_at) > len(chains.links)
        self._chain_arguments = (
            *(np.int32(self._labels), np.int32(_OVER[over]), device.fixed(chains.starts, np.int64)),
            *(chains.unary, chains.links, device.fixed(chains.link_at, np.int32), device.fixed(chains.given, np.int32)),
            None if chains.agreeing is None else device.put(chains.agreeing, np.int8),
        )

    def backward(self, weights: Array, unary: Array, links: Array | None) -> None:
        """Adds to the gradients `unary` and `links`. `weights` is on the host, and 0 where the value is inf."""
        assert (unary.shape, unary.dtype, len(weights)) == (self._chains.unary.shape, self._dtype, self._samples)
        assert links is None or (links.shape, links.dtype) == (self._chains.links.shape, self._dtype)
        sums = self._device.cupy.zeros(links.shape, np.float64) if links is not None and self._shares_tables else None
        self._add_gradients(self._device.put(weights, np.float64), unary, links, sums)
        if links is not None and sums is not None:
            links += sums

    def _add_gradients(self, weights: Array, unary: Array, links: Array | None, sums: Array | None) -> None:
        """Adds the gradient of the energy of `path`. Unless `sums` is None, it takes that of `links`, in float64."""
        self._launch_each("add_paths", self._positions, self._segment_ids, self.path, weights, unary, links, sums)

    def _path_energies(self, paths: Array | None, draws: int, values: Array | None, normalisers: Array | None) -> Array:
        """The energies [draws * samples] of `paths` [draws * positions]; inf where a sample has inf in `values`.

        `normalisers` turn the energies of independent positions into their soft minima.
        """
        energies = self._empty(draws * self._samples, np.float64)
        threads = block_size(self._positions / max(self._samples, 1), MOST_THREADS)
        arguments = (np.int32(self._samples), paths, values, normalisers, self._beta, energies)
        self._launch("path_energies", len(energies), threads, *arguments)
        return energies

    @property
    def _segment_ids(self) -> Array | None:
        return self._device.fixed(_segment_ids_of(self._chains.starts), np.int32)

    def _empty(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        return self._device.cupy.empty(shape, dtype or self._dtype)  # type: ignore[no-any-return]

    def _launch(self, name: str, blocks: int, threads: int, *arguments: Any, shared: int = 0) -> None:
        self._device.launch(self._source, name, blocks, threads, *self._chain_arguments, *arguments, shared=shared)

    def _launch_each(self, name: str, count: int, *arguments: Any) -> None:
        """Launches a kernel whose grid-stride loop covers `count` items."""
        self._device.launch_each(
            self._source, name, count, *self._chain_arguments, np.int64(self._positions), *arguments
        )


class LabelledPass(DevicePass):
    """Over `truth` with no label missing, there is only the one path."""

    def __init__(self, chains: Chains, dtype: np.dtype[Any]) -> None:
        super().__init__(chains, "truth", math.inf, dtype)
        self.path = self._device.fixed(chains.given, np.int32)
        self.values = self._path_energies(self.path, 1, None, None)


class IndependentPass(DevicePass):
    """With no transitions, and not over `wrong`, the positions are independent, and all run at once."""

    def __init__(self, chains: Chains, over: Over, beta: float, dtype: np.dtype[Any]) -> None:
        super().__init__(chains, over, beta, dtype)
        self.path = self._empty(self._positions, np.int32)
        self._normalisers = self._empty(self._positions) if self._is_soft else None
        lanes = min(WARP, 1 << (self._labels - 1).bit_length())
        self._launch_each(
            "choose_independent", self._positions * lanes, np.int32(lanes), self._beta, self.path, self._normalisers
        )
        self.values = self._path_energies(self.path, 1, None, self._normalisers)

    def _add_gradients(self, weights: Array, unary: Array, links: Array | None, sums: Array | None) -> None:
        if not self._is_soft:
            return super()._add_gradients(weights, unary, links, sums)
        arguments = (self._segment_ids, self._beta, self.path, self._normalisers, weights, unary)
        return self._launch_each("add_independent_marginals", unary.size, *arguments)


class _Recursion(DevicePass):
    """A block for each sample, with a thread for each label."""

    _minima: Array | None = None  # [tables]: each transition table's minimum
    _potentials: Array | None = None  # exp(-beta (links - minima))
    _arriving: Array | None = None  # [positions, layers, labels]: the forward message into each position
    _leaving: Array | None = None  # the same, with the position's unary term

    def __init__(self, chains: Chains, over: Over, beta: float, dtype: np.dtype[Any]) -> None:
        super().__init__(chains, over, beta, dtype)
        assert self._labels <= MOST_THREADS
        # "wrong" has two layers of messages: for paths that agree with the labels so far, and for those that differ.
        self._message_shape = (self._positions, 2 if over == "wrong" else 1, self._labels)
        # Whether the scaled recursion served a sample, not log space.
        self._is_scaled = self._empty(self._samples, np.int8)

    def _forward(self) -> Array:
        values = self._empty(self._samples, np.float64)
        kept = (self._arriving, self._leaving, self._is_scaled)
        self._launch_samples("chain_forward", self._minima, self._potentials, *kept, values)
        return values

    def _launch_samples(self, name: str, *arguments: Any) -> None:
        links, threads = self._chains.links, block_size(self._labels, MOST_THREADS)
        staged = links.size if self._shares_tables and links.nbytes <= _MOST_STAGED_BYTES else 0
        shared = (_SHARED_ROWS * threads + staged) * self._dtype.itemsize
        self._launch(name, self._samples, threads, self._beta, np.int32(staged), *arguments, shared=shared)


class SoftPass(_Recursion):
    """Forward-backward: on rescaled probabilities where positions share transition tables, and else in log space.

    A table for one position needs an exp for each entry anyway, so nothing is gained by converting it.
    """

    _transposes: Array | None = None  # of the potentials

    def __init__(self, chains: Chains, over: Over, beta: float, dtype: np.dtype[Any], differentiable: bool) -> None:
        super().__init__(chains, over, beta, dtype)
        if self._shares_tables and over != "wrong":
            self._make_potentials()
        if differentiable:
            self._leaving = self._empty(self._message_shape)
            if self._potentials is not None or over == "wrong":
                self._arriving = self._empty(self._message_shape)
        self.values = self._forward()

    def _make_potentials(self) -> None:
        links = self._chains.links
        self._minima = self._empty(len(links))
        self._potentials, self._transposes = self._empty(links.shape), self._empty(links.shape)
        arguments = (np.int32(self._labels), links, self._beta, self._minima, self._potentials, self._transposes)
        self._device.launch(
            self._source, "make_potentials", len(links), block_size(self._labels**2 / 4, MOST_THREADS), *arguments
        )

    def _add_gradients(self, weights: Array, unary: Array, links: Array | None, sums: Array | None) -> None:
        assert self._leaving is not None
        ratios = self._empty(unary.shape) if self._potentials is not None and sums is not None else None
        kept = (self._arriving, self._leaving, self._is_scaled)
        self._launch_samples("chain_backward", self._transposes, *kept, weights, ratios, unary, links, sums)
        if ratios is None:
            return
        starts, tables, positions = _runs_by_table(self._chains.link_at)
        self._device.launch(
            self._source,
            "add_pair_marginals",
            len(tables) * math.ceil(self._labels / _TILE_LABELS) ** 2,
            _TILE_THREADS,
            np.int32(self._labels),
            *(self._device.fixed(indices, np.int64) for indices in (starts, tables, positions)),
            self._device.fixed(self._chains.link_at, np.int32),
            *(self._segment_ids, self._is_scaled, weights, self._leaving, ratios, self._potentials, sums),
        )


class TracedPass(_Recursion):
    """Viterbi's best path for each sample; or a random path for each row of `uniforms`, by backward sampling."""

    def __init__(
        self, chains: Chains, over: Over, beta: float, dtype: np.dtype[Any], uniforms: Array | None = None
    ) -> None:
        super().__init__(chains, over, beta, dtype)
        self._leaving = self._empty(self._message_shape)
        minima, draws = self._forward(), 1 if uniforms is None else len(uniforms)
        self.path = self._device.cupy.zeros(draws * self._positions, np.int32)
        placed_uniforms = None if uniforms is None else self._device.put(uniforms, np.float64)
        arguments = (np.int32(self._samples), self._beta, minima, self._leaving, placed_uniforms, self.path)
        self._launch("trace_back", draws * self._samples, WARP, *arguments)
        self._leaving = None  # the gradient needs only the path
        self.values = self._path_energies(self.path, draws, minima, None)
