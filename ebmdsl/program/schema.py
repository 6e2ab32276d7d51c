"""The arrays that a model declares, and their shapes.

A *size* is a length that differs by sample. An `auto` domain, like a set of features, takes its values from the
training data; together those are the *vocabulary*.
"""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

Label = str | int | float
# A number; the name of a size, a domain or a set of features; or the text of a `SizeFormula`, such as "T + 1".
Extent = int | str
Constraint = Literal["tree", "projective_tree", "matching"]
CONSTRAINTS: tuple[Constraint, ...] = get_args(Constraint)


class SizeFormula(NamedTuple):
    """A length that is `scale * size + offset`, with a scale of 1 or more."""

    size: str
    scale: int = 1
    offset: int = 0

    @staticmethod
    @functools.cache
    def of(extent: Extent) -> "SizeFormula":
        """The formula that an extent spells. A plain name or number is its own `size`."""
        match = re.fullmatch(r"(?:(\d+) \* )?(.*?)(?: ([-+]) (\d+))?", str(extent))
        assert match
        scale, size, sign, offset = match.groups("")
        return SizeFormula(size, int(scale or 1), int(sign + offset or 0))

    def __str__(self) -> str:
        scaled = self.size if self.scale == 1 else f"{self.scale} * {self.size}"
        return f"{scaled} {'+' if self.offset > 0 else '-'} {abs(self.offset)}" if self.offset else scaled

    def length(self, size: Any) -> Any:
        """The length at a value of the size, or at an array of them."""
        return self.scale * size + self.offset

    def size_for(self, length: Any) -> Any:
        """The inverse of `length`, rounded down."""
        return (length - self.offset) // self.scale


def length_of(extent: Extent, sizes: Mapping[str, int]) -> int:
    """The value of an extent that is a number or has a size in it, given the value of each size."""
    if isinstance(extent, int):
        return extent
    formula = SizeFormula.of(extent)
    return int(formula.length(sizes[formula.size]))


@dataclass(frozen=True)
class Domain:
    """A named, finite set of labels."""

    name: str
    values: Sequence[Label] | None  # None for `auto`
    has_spare: bool = False  # one more place on its axes, for inputs that training never met
    tags_of: str | None = None  # the domain of the kinds of spans, if this holds their tags


def tags_for(kinds: Sequence[Label]) -> tuple[str, ...]:
    """The BIO tags for spans of these kinds: O, and then B and I for each kind."""
    return "O", *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI")


@dataclass(frozen=True)
class Field:
    """An array that each sample has. Its shape holds numbers and the names of sizes.

    A batch stores it as rows, joined across samples: the `outer` axes count rows, and the `inner` axes are
    the shape of one row.
    """

    name: str
    role: Literal["input", "output", "latent", "features"]
    kind: Literal["real", "int", "text", "features", "label", "index"]
    shape: tuple[Extent, ...]
    values: Extent | None = None  # a label's domain; an index's bound, which is a size or a number
    bounds: tuple[float, float] = (-math.inf, math.inf)  # of a real output or latent
    is_sequence: bool = False  # its one axis is a size of its own. One that is not given is a single missing label.
    constraint: Constraint | None = None  # which combinations of its elements exist, if not all
    is_multiroot: bool = False  # it is a tree in which several words may have the head 0
    auto_default: Label | None = None  # its default, if its domain is `auto`, which then has that label in any case

    @property
    def is_tree(self) -> bool:
        """Whether its elements are the heads of words: 0 for the root, or a word counted from 1."""
        return self.constraint in ("tree", "projective_tree")

    @property
    def is_unbounded(self) -> bool:
        """For a real variable, whether it has neither bound."""
        return self.bounds == (-math.inf, math.inf)

    @functools.cached_property
    def outer(self) -> tuple[Extent, ...]:
        """The axes up to the last whose length differs by sample."""
        if self.kind == "features":
            return self.shape
        ragged = [axis for axis, extent in enumerate(self.shape) if isinstance(extent, str)]
        return self.shape[: max(ragged, default=-1) + 1]

    @functools.cached_property
    def inner(self) -> tuple[int, ...]:
        """The remaining axes, whose lengths are constants."""
        return tuple(int(extent) for extent in self.shape[len(self.outer) :])

    def __str__(self) -> str:
        return f"{self.role} '{self.name}'"


@dataclass(frozen=True)
class Parameter:
    """A learned array. `start` names the distribution of its first values, which takes `arguments`."""

    name: str
    shape: tuple[Extent, ...]
    start: Literal["constant", "normal", "uniform", "glorot"] = "constant"
    arguments: tuple[Any, ...] = (0,)
    sparse: bool = False  # it stores only the entries that the training data reads
    net: str | None = None  # the name of the `net` that declares it, if one does

    @property
    def is_written_out(self) -> bool:
        """Whether the source lists its entries, as an imported network's does, and so gives more than a start."""
        return self.start == "constant" and isinstance(self.arguments[0], list)


@dataclass(frozen=True)
class Schema:
    """A model's declarations: its sizes, domains, inputs, variables and parameters."""

    sizes: tuple[str, ...]
    domains: tuple[Domain, ...]
    fields: tuple[Field, ...]
    parameters: tuple[Parameter, ...]

    def domain(self, name: Extent | None) -> Domain:
        """The domain of this name."""
        return self._domains[name]

    def field(self, name: str) -> Field:
        """The input, variable or set of features of this name."""
        return self._fields[name]

    def with_role(self, *roles: str) -> list[Field]:
        """The fields that have one of these roles, in the order declared."""
        return [field for field in self.fields if field.role in roles]

    @functools.cached_property
    def _domains(self) -> dict[Extent | None, Domain]:
        return {domain.name: domain for domain in self.domains}

    @functools.cached_property
    def _fields(self) -> dict[str, Field]:
        return {field.name: field for field in self.fields}

    @functools.cached_property
    def size_formulas(self) -> dict[str, SizeFormula]:
        """The fields' extents that have arithmetic in them. A dataset holds each as a size of its own."""
        extents = (e for field in self.fields for e in (*field.shape, field.values) if isinstance(e, str))
        return {extent: formula for extent in extents if (formula := SizeFormula.of(extent)).size != extent}

    def least_size(self, size: str) -> int:
        """The least value of a size at which no length is negative."""
        return max([0, *(-(f.offset // f.scale) for f in self.size_formulas.values() if f.size == size)])

    @functools.cached_property
    def discrete(self) -> list[Field]:
        """The outputs and latents whose elements each take one of finitely many values."""
        return [field for field in self.with_role("output", "latent") if field.kind != "real" and not field.is_sequence]

    @functools.cached_property
    def constrained(self) -> Field | None:
        """The output that is a tree or a matching, if there is one."""
        return next((field for field in self.fields if field.constraint), None)

    def auto_defaults(self, domain: str) -> list[Label]:
        """The labels that an `auto` domain has whatever the data, since they are defaults."""
        defaults = (field.auto_default for field in self.fields if field.values == domain)
        return list(dict.fromkeys(label for label in defaults if label is not None))

    def spelled_values(self, output: Field) -> Extent | None:
        """What the labels of a sequence, or the kinds of spans, are values of."""
        return output.values if output.is_sequence else self.domain(output.values).tags_of

    @property
    def continuous(self) -> list[Field]:
        """The outputs and latents that are real."""
        return [field for field in self.with_role("output", "latent") if field.kind == "real"]

    @property
    def has_nets(self) -> bool:
        """Whether any parameter belongs to a `net`."""
        return any(parameter.net for parameter in self.parameters)

    @functools.cached_property
    def is_open(self) -> bool:
        """Whether the first `fit` decides a vocabulary."""
        return any(d.values is None for d in self.domains) or any(f.kind == "features" for f in self.fields)
