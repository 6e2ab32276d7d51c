"""Launching a generated loop nest: how the device's threads share its work. loops.cuh has the kernels' side.

A nest writes an entry of its result at each *turn* of its loops, and may have inner loops that reduce many *terms*.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends.cuda.device import WARP, block_size, the_device
from ebmdsl.backends.interface import Array

# A product is rounded before it is added; loops.cuh says why.
NVRTC_OPTIONS = ("--fmad=false",)
_MOST_THREADS = 256  # in a block; mirrors loops.cuh
_THREADS_A_PROCESSOR, _BLOCKS_A_PROCESSOR = 2048, 32  # that it holds at once; and the most in a grid
_FEWEST_TERMS_A_THREAD = 4
# From so many terms a turn, this many threads share them in any case, which coalesces the reads of a row.
_LONG_ROW, _THREADS_A_LONG_ROW = 64, 8
FEWEST_TERMS_IN_PARTS = 1 << 16  # of one turn: below this, a block is done before a second launch could start
# A scatter adds up in shared memory if its result fits, and a block has several turns for each entry.
_SHARED_ENTRIES, _TURNS_AN_ENTRY, _SCATTERING_BLOCKS_A_PROCESSOR = 4096, 8, 4


class Sharing(NamedTuple):
    """A launch's grid, and the LAUNCH_PARAMETERS of loops.cuh."""

    blocks: int
    threads: int
    team: int
    parts: int
    copies: int


def sharing(turns: int, terms: int, may_split: bool, scattered_entries: int | None) -> Sharing:
    """How to run a nest whose largest reduction has `terms` terms over all turns.

    `may_split` says that the nest's value is that of one reduction. A scatter gives the size of its result.
    """
    processors, depth = the_device().processors, terms // turns
    spare = max(_THREADS_A_PROCESSOR * processors // turns, _THREADS_A_LONG_ROW if depth >= _LONG_ROW else 1)
    wanted = _power_of_two_below(min(spare, depth // _FEWEST_TERMS_A_THREAD))
    if may_split and depth >= FEWEST_TERMS_IN_PARTS and wanted > _MOST_THREADS:
        return Sharing(math.ceil(turns * wanted / _MOST_THREADS), _MOST_THREADS, WARP, wanted // WARP, 0)
    team = min(wanted, _MOST_THREADS)
    threads = team if team > WARP else block_size(turns * team, _MOST_THREADS)
    blocks, copies = min(math.ceil(turns * team / threads), _BLOCKS_A_PROCESSOR * processors), 0
    if scattered_entries and scattered_entries <= min(_SHARED_ENTRIES, turns // _TURNS_AN_ENTRY):
        blocks = min(blocks, _SCATTERING_BLOCKS_A_PROCESSOR * processors, turns // _TURNS_AN_ENTRY // scattered_entries)
        copies = _power_of_two_below(min(_SHARED_ENTRIES // scattered_entries, WARP))
    return Sharing(blocks, threads, team, 1, copies)


def _power_of_two_below(number: int) -> int:
    """The largest that is at most `number`, but at least 1."""
    return 1 << max(number.bit_length() - 1, 0)


def run_nest(
    source: str,
    name: str,
    operands: Sequence[Any],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    turns: int,
    terms: int,
    combination: str | None,
) -> Array:
    """Launches a nest, and returns its result, which has this shape and dtype.

    `combination` is "scatter" if turns add to the result. It is "sum" or "min" if each entry is one such reduction.
    """
    device, is_scatter, size = the_device(), combination == "scatter", math.prod(shape)
    if not (turns and size):
        return device.cupy.zeros(shape, dtype)  # type: ignore[no-any-return]
    blocks, threads, team, parts, copies = sharing(
        turns, terms, combination in ("sum", "min"), size if is_scatter else None
    )
    result: Array = (device.cupy.zeros if is_scatter else device.cupy.empty)((parts, *shape), dtype)
    arguments = (*operands, result, np.int32(team), np.int32(parts), np.int32(copies))
    device.launch(source, name, blocks, threads, *arguments, shared=8 * size * copies, options=NVRTC_OPTIONS)
    if parts == 1:
        return result.reshape(shape)
    return result.sum(0) if combination == "sum" else result.min(0)  # type: ignore[no-any-return]
