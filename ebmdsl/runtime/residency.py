"""Which blocks keep their data on a GPU, and how large a block may be there.

A *block* is a run of samples that are solved together. It is *resident* while it holds arrays on the device, which it
can drop and make again.
"""

import weakref
from typing import Protocol

from ebmdsl.backends.arrays import forget_copies
from ebmdsl.backends.cuda.device import the_device

# An evaluation holds several arrays as large as its widest table.
_ARRAYS_AT_ONCE, _MOST_BLOCK_BYTES = 16, 1 << 30


class Resident(Protocol):
    """A block, as far as the device's memory is concerned."""

    takes_turns: bool  # it needs the device to itself

    def forget(self) -> None:
        """Drops all that it keeps on the device."""


_residents: weakref.WeakSet[Resident] = weakref.WeakSet()


def device_block_bytes() -> int:
    """The bytes that a block's widest table may take on the device."""
    return max(1, min(the_device().free_bytes // _ARRAYS_AT_ONCE, _MOST_BLOCK_BYTES))


def move_in(block: Resident) -> None:
    """Notes that a block is about to use the device. It evicts the others if it must run alone, or memory is short."""
    if block not in _residents:
        if block.takes_turns or the_device().is_crowded:  # the optimiser needs room too
            clear_device()
        _residents.add(block)


def clear_device() -> None:
    """Makes every block drop what it keeps on the device."""
    while _residents:
        _residents.pop().forget()
    forget_copies()
