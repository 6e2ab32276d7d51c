"""The record of a generated function that runs wholly in C, as part of one native call; see `runtime/native/`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ebmdsl.program.program import Stage


class Product(NamedTuple):
    """Sparse features times a parameter, whose `axis` runs over the features."""

    features: str
    parameter: str
    axis: int


@dataclass(frozen=True, eq=False)
class CFunction:
    """The C form of the energy's tables, a cost's, or a loss's formula."""

    source: Callable[[], str]  # which goes after runtime/native/unit.h
    shared: Stage | None  # its `fixed` results are the arrays that read no sample, which the C is given
    shared_kinds: tuple[str, ...]  # for each of those, "bool", "int", "real" or "text"
    # Its `fixed` results are the arrays that the data alone decides, by operations that C lacks, such as those on text.
    # Each is followed by the sample of each of its rows.
    prepared: Stage | None
    prepared_kinds: tuple[str, ...]
    columns: tuple[str, ...]  # the fields that it reads as arrays
    parameters: tuple[str, ...]  # and the parameters
    products: tuple[Product, ...]
    inputs: tuple[str, ...]  # those that get a gradient
    layers: tuple[str, ...]  # the functions of backends/layers.py that it calls
    fixed_count: int  # of its `fixed` results
    passes: tuple[str, ...]  # those of "forward", "at", "slopes" and "backward" that it has; see function.h
    computes_on_data: bool  # so real data must not be rounded to the model's dtype beforehand
    reads_text: bool  # so `shared` differs from batch to batch, since each numbers its strings itself


def c_form(stage: Stage) -> CFunction | str:
    """The C form of a generated function, or else what keeps it from having one. The first call generates it."""
    find: Callable[[], CFunction | str] = getattr(stage, "in_c", lambda: "a function that is not for one call")
    return find()
