"""The source of the CUDA kernels that sweep over a graph's variables, and the numbers that Python shares with it.

The kernels are those of belief propagation, TRW-S and Gibbs sampling. A *row* has a number for each label of one
variable, such as a message. A *team* is the threads that hold one row in their registers.
"""

import functools
from typing import Any

import numpy as np

from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.cuda.device import WARP

MOST_THREADS = 384  # in a block that is not one team, which leaves each of them 168 registers
TABLE_WORDS = 6  # the size of a `Table` of sweep_tables.cuh, in int64
_MOST_LABELS_A_THREAD = 16  # a longer row is shared by a warp or a block
# A thread holds this many labels of a shared row, if a block is large enough. With more, rows would go to local memory,
# which CUDA reserves for every thread that the device can hold.
_LABELS_A_LANE, _LARGEST_BLOCK = 4, 1024


def row_width(labels: int) -> int:
    """The padded length of a row of labels: a power of two, and at least 2."""
    return 1 << max(labels - 1, 1).bit_length()


def team_size(width: int) -> int:
    """The threads that hold one row of `width` labels: one, a warp, or a whole block."""
    return 1 if width <= _MOST_LABELS_A_THREAD else min(max(width // _LABELS_A_LANE, WARP), _LARGEST_BLOCK)


@functools.cache
def setup_source(dtype: np.dtype[Any]) -> str:
    """The CUDA that orders the variables and classifies the tables."""
    return specialised(dtype, "inference/graph/cuda/sweep_setup.cu")


@functools.cache
def sweep_source(dtype: np.dtype[Any], width: int) -> str:
    """The CUDA of the sweeps, for rows of `width` labels."""
    team = team_size(width)
    numbers = {"WIDTH": width, "TEAM": team, "MOST_THREADS": team if team > WARP else MOST_THREADS}
    defines = "".join(f"#define EBM_{name} {number}\n" for name, number in numbers.items())
    return defines + specialised(dtype, "inference/graph/cuda/sweep.cu")


def sources(dtype: np.dtype[Any], labels: int) -> dict[str, str]:
    """By file name, the CUDA of the iterative methods for at most `labels` labels."""
    return {"sweep_setup.cu": setup_source(dtype), "sweep.cu": sweep_source(dtype, row_width(labels))}
