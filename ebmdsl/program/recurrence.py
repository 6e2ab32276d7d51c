"""What the compiler tells the runtime about the recurrence that it generates for a lattice or a chart.

The recurrence reads *operands*. They are in turn the `extra_tables` of the energy's `for_recurrence`; the tables of
`integers`; the prior; and for each of `outputs` its choices, and then for each its mistakes (see inference/passes.py).
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# The file of each form; compiler/recurrences/layout.py describes them.
FILES = {"samples": "recurrence_samples.c", "waves": "recurrence_waves.c", "threads": "recurrence_threads.cu"}
# A lattice that spells a sequence has a recurrence for each set of paths. The last two are its *products* with a given
# sequence; see compiler/recurrences/product.py.
SETS: tuple[str, ...] = ("all", "truth", "wrong")


def file_of(file: str, over: str) -> str:
    """The name of one of FILES for a set of paths."""
    return file if over == "all" else file.replace("_", f"_{over}_")


@dataclass(frozen=True, eq=False)
class Recurrence:
    """`measure` lists, by sample: the sum of the axes' lengths; the `numbers` that the code takes; how many entries
    each operand has, up to the prior; the elements of each of `outputs`, and then the default of each, or -1; and the
    length of each variable and each axis. The tables of `integers` follow.
    """

    measure: Callable[[Any], Any]
    arcs: Callable[[Any], Any]  # gives, by sample and as real numbers, bounds on the arcs and on a pass's steps
    read: Callable[[str], str]  # gives the text of one of FILES
    numbers: int
    integers: int
    shared: tuple[bool, ...]  # for each operand before the prior, whether one copy serves all samples
    # For each of the first real operands, whether float32 may lack its range. The others are data that is not rounded.
    may_overflow: tuple[bool, ...]
    outputs: tuple[str, ...]  # the variables that arcs set
    most_sets: int  # by one arc
    is_set_once: bool  # it is proved that no derivation sets an element twice, or lacks one that it must set
    has_sample_lanes: bool  # it has that form
    step_energies: int  # the most that a path adds for each step along an axis, if all are from shared tables; or 0
    has_formulas: bool  # it computes some energies itself, so no table shows how large they are
    summary: tuple[str, ...]  # lines for `check`
    label_axis: int | None  # in the products, a few states for each position in the sequence replace this axis
    striped_axis: int | None  # with a sample in each lane, only the outside pass and the search hold all of it

    @functools.cached_property
    def by_set(self) -> dict[str, "Recurrence"]:
        """The record for each of SETS. They differ only in their text."""

        def product(over: str) -> Recurrence:
            return dataclasses.replace(self, read=lambda file: self.read(file_of(file, over)))

        return {over: self if over == "all" else product(over) for over in SETS}
