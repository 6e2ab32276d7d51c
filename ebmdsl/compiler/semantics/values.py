"""What a name or an expression can stand for while a model is checked.

A *place* is a position on an axis, and a label is held as its place in its domain. A *query* is a reduction of the
energy, such as `min(E over all)`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.operations import REDUCTIONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, IndexType, Stored
from ebmdsl.compiler.semantics.graph import Step
from ebmdsl.errors import Span, did_you_mean, fault
from ebmdsl.program.program import Query
from ebmdsl.program.schema import Domain


@dataclass(frozen=True)
class Value:
    """An array, as the expression for its element at `axes`. A scalar has no axes."""

    body: Expr
    axes: tuple[Index, ...] = ()
    type: IndexType | None = None  # the size or domain whose axes it may index, if it is an index or a label
    is_label: bool = False  # the body is a place in the type's domain, not a number
    is_bound: bool = False  # it is a size, so in `T - t` the result has the type of the index t
    names: IndexType | None = None  # the size, constant or features that this very name declares

    @staticmethod
    def of(array: Stored, type: IndexType | None = None) -> "Value":
        """The whole of a stored array."""
        body = ex.read(array, *map(ex.index, array.axes))
        return Value(body, array.axes, type, is_label=type is not None and type.kind == "domain")

    @staticmethod
    def along(axis: Index) -> "Value":
        """The index of a loop over this axis."""
        return Value(ex.index(axis), (), axis.type, is_label=axis.type is not None and axis.type.kind == "domain")

    @property
    def domain(self) -> Domain | None:
        """The domain of a label; None for any other value."""
        return self.type.domain if self.type and self.is_label else None

    def at(self, places: Sequence[Expr]) -> Expr:
        """The element at these indices, one for each axis."""
        return ex.substitute(self.body, dict(zip(self.axes, places, strict=True)))

    def reshaped(self, body: Expr, axes: Sequence[Index]) -> "Value":
        """A value of the same type, with another body and other axes."""
        return dataclasses.replace(self, body=body, axes=tuple(axes), names=None)

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        if self.axes:
            return f"an array over [{', '.join(map(describe_axis, self.axes))}]"
        if self.domain:
            return f"a label of {self.domain.name}"
        return {"text": "text", "real": "a real number"}.get(self.body.kind, "a whole number")


@dataclass(frozen=True)
class DomainName:
    """The name of a domain, with an axis over its values."""

    axis: Index

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return "a domain"


@dataclass(frozen=True)
class TextTable:
    """A constant that maps text to values of this kind, which have these axes."""

    lookup: ex.Lookup
    kind: ex.Kind
    axes: tuple[Index, ...]
    stored_kind: ex.Kind  # whole numbers may be given for real ones

    def at(self, key: Value) -> Value:
        """The value for a text, or for each of an array of them."""
        axes = [axis.fresh() for axis in self.axes]
        body = ex.node(Op.LOOKUP, self.stored_kind, key.body, *map(ex.index, axes), data=self.lookup)
        return Value(ex.cast(body, self.kind), (*key.axes, *axes))

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return f"a table; look a text up in it, as in {self.lookup.name}[word]"


@dataclass(frozen=True)
class Group:
    """A tuple or a set."""

    items: tuple["Argument", ...]

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return "a tuple or set"


@dataclass(frozen=True)
class Generator:
    """A comprehension that a reduction has yet to consume."""

    steps: tuple[Step, ...]
    element: Value

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return "a comprehension, which needs sum, min or the like around it"


@dataclass(frozen=True)
class Mix:
    """The energy plus multiples of costs."""

    multiples: Mapping[str, float]  # the coefficient of the energy and of each cost, by name

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return "an energy or cost, which only a query such as min(E over all) turns into a number"


@dataclass(frozen=True)
class MixOver:
    """`E over all` and the like, before `min`, `softmin` or `mean` has made a query of it."""

    mix: Mix
    query: Query  # whose beta and summands are still to come

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return "an energy over a set, which only min, softmin and mean take"


@dataclass(frozen=True)
class Truth:
    """The name `truth`. `label_of` gives the given labels of the named output."""

    label_of: Callable[[str, Span], Value]

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return "the given labels; name an output, as in truth.y"


@dataclass(frozen=True)
class Function:
    """A built-in or declared function. `call` takes the positional arguments, the keywords and the call's span."""

    call: Callable[[Sequence["Argument"], Mapping[str, "Argument"], Span], "Meaning"]
    signature: str = dataclasses.field(default="", kw_only=True)  # of a built-in one

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return "a function; call it with ( )"


@dataclass(frozen=True)
class Net(Function):
    """A chain of layers and functions, with access to its weights and its named parts; see nets.py."""

    stages: tuple[Any, ...]  # its layers and functions, in order
    weights: Callable[[Span], list[Value]]
    part: Callable[[str, Span], "Meaning"]

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return "a net; call it with ( )"


@dataclass(frozen=True)
class Spelled:
    """An output that a lattice's labels make up."""

    alphabet: Index  # an axis over the labels, or the kinds of spans
    tokens: Index | None  # that spans lie along; a sequence has none

    def describe(self) -> str:
        """What it is, in the words of an error message."""
        return "an output that a lattice spells, which only its arcs can weigh"


Meaning = Spelled | Value | DomainName | TextTable | Group | Generator | Mix | MixOver | Truth | Function


@dataclass(frozen=True)
class Argument:
    """A meaning with its place in the source. Its properties raise `ModelError` there if it is of another kind."""

    meaning: Meaning
    span: Span

    def wrong(self, wanted: str, hint: str | None = None) -> Exception:
        """The error for finding this where something else was wanted."""
        return fault(f"expected {wanted}, but this is {self.meaning.describe()}", self.span, hint)

    @property
    def value(self) -> Value:
        """The meaning, which must be an array or a scalar."""
        if not isinstance(self.meaning, Value):
            raise self.wrong("a value")
        return self.meaning

    @property
    def number(self) -> Value:
        """The value, which must be numeric. A label of a numeric domain becomes its number."""
        value = self.value
        if value.body.kind == "text":
            raise self.wrong("a number")
        if value.domain is None:
            return value
        return dataclasses.replace(value, body=_label_value(value.body, value.domain, self.span), is_label=False)

    @property
    def scalar(self) -> Expr:
        """The expression, which must be a single number."""
        if self.value.axes:
            raise self.wrong("a single number", "index it, or reduce it with sum( ) or the like")
        return self.number.body

    @property
    def integer(self) -> Expr:
        """The expression, which must be a single integer."""
        if self.scalar.kind == "real":
            raise self.wrong("a whole number", "'//' divides whole numbers, and int( ) rounds towards 0")
        return ex.cast(self.scalar, "int")

    @property
    def text(self) -> Value:
        """The value, which must be text."""
        if self.value.body.kind != "text":
            raise self.wrong("text", "name(label) gives a label's text" if self.value.is_label else None)
        return self.value

    @property
    def constant(self) -> Any:
        """The number or text, which must be known when the model is compiled."""
        body = self.value.body if self.value.body.kind == "text" and not self.value.axes else self.scalar
        return _folded(body, self.span)

    @property
    def constant_array(self) -> Array:
        """The numbers, which must be known when the model is compiled."""
        value = self.number
        shape = [_folded(axis.extent, self.span) for axis in value.axes]
        if value.axes and value.body.op == Op.READ and value.body.args == tuple(map(ex.index, value.axes)):
            content = value.body.data.content
            if isinstance(content, np.ndarray) and list(content.shape) == shape:
                return content
        elements = [_folded(value.at([ex.const(i) for i in place]), self.span) for place in np.ndindex(*shape)]
        return np.reshape(elements, shape)


def _folded(expr: Expr, span: Span) -> Any:
    """The value of a constant expression, with its reductions worked out. Raises `ModelError` for any other."""

    def unroll(part: Expr) -> Expr | None:
        if part.op in REDUCTIONS and part.args[0].op == Op.CONST and part.args[0].data <= 10_000:
            return ex.rewrite(ex.unrolled(part), unroll)
        return None

    result = ex.rewrite(expr, unroll) if expr.uses <= {"check"} else expr
    if result.op != Op.CONST:
        raise fault("this must be a constant", span)
    return result.data


def describe_axis(axis: Index) -> str:
    """The axis's type or length, for an error message."""
    if axis.type:
        return axis.type.name
    return str(axis.extent.data) if axis.extent.op == Op.CONST else "a varying length"


def label_count(domain: Domain) -> Expr:
    """How many values an output or latent of the domain has."""
    if domain.values is not None:
        return ex.const(len(domain.values))
    return ex.node(Op.LABEL_COUNT if domain.has_spare else Op.EXTENT, "int", data=domain.name)


def is_symbolic(domain: Domain) -> bool:
    """Whether any of the domain's values is text."""
    return isinstance(domain.values, tuple) and any(isinstance(value, str) for value in domain.values)


def _label_value(place: Expr, domain: Domain, span: Span) -> Expr:
    """The number that the label at this place stands for."""
    if isinstance(domain.values, range):
        return place
    if is_symbolic(domain):
        hint = (
            "compare it with one of its values, quoted if a declaration has the same name; "
            f"to index by it, give the axis its domain, as in param W[{domain.name}] or dense({domain.name})"
        )
        raise fault(f"a label of {domain.name} is not a number", span, hint)
    if domain.has_spare:
        problem = f"a value of {domain.name} that training never met is used as a number"
        place = ex.ensure(place, ex.apply(Op.LESS, place, label_count(domain)), str(span), problem)
    is_real = any(isinstance(value, float) for value in domain.values or ())
    return ex.node(Op.LABEL_VALUE, "real" if is_real else "int", place, data=domain.name)


def label_name(place: Expr, domain: Domain) -> Expr:
    """The text of the label at this position in the domain."""
    return ex.node(Op.LABEL_NAME, "text", place, data=domain.name)


def constant_place(value: Any, domain: Domain, span: Span) -> Expr:
    """The position of a value in a domain whose values are known. Raises `ModelError` if it has none."""
    assert domain.values is not None
    if value not in domain.values:
        names = [] if isinstance(domain.values, range) else [str(label) for label in domain.values]
        listed = ", ".join(names[:12]) if names else f"0 to {len(domain.values) - 1}"
        hint = did_you_mean(value, names) if isinstance(value, str) else None
        raise fault(f"{value!r} is not a value of {domain.name}", span, hint or f"its values are {listed}")
    return ex.const(domain.values.index(value))


def axis_of(argument: Argument) -> Index:
    """What a domain, a size, a set of features or an integer stands for in brackets or after `in`."""
    meaning = argument.meaning
    if isinstance(meaning, DomainName):
        return meaning.axis.fresh()
    if isinstance(meaning, Value) and meaning.names and meaning.names.kind == "features":
        return meaning.axes[-1].fresh()
    if not isinstance(meaning, Value) or meaning.axes or meaning.body.kind in ("real", "text"):
        raise argument.wrong("a size, a domain or a whole number")
    extent = argument.integer
    if not extent.is_fixed:
        raise fault("a length cannot depend on variables or parameters", argument.span, "filter with 'if' instead")
    if extent.op == Op.CONST and extent.data < 0:
        raise fault(f"a length cannot be negative; this is {extent.data}", argument.span)
    is_size = meaning.type is not None and meaning.type.kind == "size"
    return Index("k", extent, meaning.names or (meaning.type if is_size else None))
