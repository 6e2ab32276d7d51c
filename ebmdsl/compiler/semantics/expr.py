"""Scalar expressions over named indices. Every array expression of the language becomes one.

Equal expressions are one object, so `is` compares them and shared parts are worked on once. The
constructors fold constants and make every cast explicit.

A *place* is a label's position in its domain. VARIABLE reads a discrete output or latent, and READ any other array. A
*boundary mark* is the text that a feature template reads past either end of a sequence. Integers of 2**62 or more count
as too large, which leaves a margin below the limit of int64.

| `Op` | args | data |
|---|---|---|
| CONST | | the value |
| INDEX | | its `Index` |
| SIZE, EXTENT, LABEL_COUNT | | a size; an axis that the vocabulary decides; an `auto` domain |
| READ, VARIABLE | indices | the `Stored` array. A label reads as its place in its domain. |
| LABEL_VALUE, LABEL_NAME | a place | the domain |
| LABEL_PLACE | a value or text | the domain |
| WITHIN | index, extent | (where, what): the index, which must be in range |
| ENSURE | value, condition | (where, problem): the value; the condition must hold |
| IF | condition, then, else | only the chosen branch counts as read |
| SUM, MIN, LOGSUMEXP | extent, body | the `Index` that it binds |
| ARRAY | extent, body | the `Index` that it binds. This and the next two are whole arrays, for ELEMENT or LOGDET. |
| CONVOLVE, POOL | an image [height, width, channels], and a convolution's weights | the `Window` |
| INVERSE | a square matrix | |
| LOGDET | a square matrix | |
| ELEMENT | an array, indices | |
| TEXT | arguments | a key of `TEXT_OPERATIONS` |
| LISTED | a text | the `Lookup` among whose keys it is sought |
| LOOKUP | a text, and an index if the values are vectors | the `Lookup` that gives its value |
| MARK | | a boundary mark, as text |
| QUERY | | the `Query` |
| TO_REAL, TO_INT; the keys of `ELEMENTWISE` | operands | |
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.compiler.operations import ELEMENTWISE_ARITY, PREDICATES, REAL_FUNCTIONS, REDUCTIONS, Op
from ebmdsl.compiler.semantics.limits import TooLargeError, count_step
from ebmdsl.data.lookups import TableSource
from ebmdsl.data.text import TEXT_OPERATIONS
from ebmdsl.errors import DataError
from ebmdsl.program.schema import Domain

Kind = Literal["bool", "int", "real", "text"]
Role = Literal[
    "input",
    "output",
    "latent",
    "continuous",
    "truth",
    "param",
    "const",
    "literal",
    "let",
    "features",
    "presence",
    "operand",
]
KIND_OF_TYPE: dict[type, Kind] = {bool: "bool", int: "int", float: "real", str: "text"}
CASTS: dict[Kind, Op] = {"int": Op.TO_INT, "real": Op.TO_REAL}
# The operations that bind an index in their body.
BINDERS = (*REDUCTIONS, Op.ARRAY)
# The function of each elementwise operation: the one of its name in `backends/ops.py`, or else in NumPy.
ELEMENTWISE: dict[Op, Callable[..., Any]] = {
    op: getattr(ops if hasattr(ops, op) else np, op) for op in ELEMENTWISE_ARITY
}


@dataclass(frozen=True)
class IndexType:
    """What an axis runs over. Two axes may be matched only if their types agree."""

    kind: Literal["size", "domain", "features", "const"]
    name: str
    domain: Domain | None = None


@dataclass(frozen=True, eq=False)
class Index:
    """An axis, and the index that runs along it."""

    name: str
    extent: "Expr"  # its length
    type: IndexType | None = None
    is_undeclared: bool = False  # an axis of a constant list, which has no way to name its type

    def fresh(self, name: str | None = None) -> "Index":
        """Another index over the same range, distinct from this one."""
        return Index(name or self.name, self.extent, self.type, self.is_undeclared)


@dataclass(frozen=True, eq=False)
class Stored:
    """An array that expressions read. Reading `presence` gives 1 for each feature that is there.

    A real output or latent is `continuous`. It is read like data, at the points that inference tries.
    An `operand` occurs only in generated loops; see `loops/nest.py`.
    """

    role: Role
    name: str
    axes: tuple[Index, ...]
    kind: Kind
    bound: "Expr | None" = None  # every element is an integer from 0 to just below this
    content: Any = None  # a constant's array, a let's expression, or whether a parameter is sparse

    @property
    def uses(self) -> frozenset[str]:
        """What a read of it depends on; see `Expr`."""
        use_of_role = {"output": "variable", "latent": "variable", "features": "input", "presence": "input"}
        if self.role == "let":
            return frozenset(self.content.uses.union(*(axis.extent.uses for axis in self.axes)))
        return frozenset([use_of_role.get(self.role, self.role)]) - {"const", "literal"}

    @property
    def is_sparse_parameter(self) -> bool:
        """Whether it is a parameter that stores only some entries."""
        return self.role == "param" and bool(self.content)

    @property
    def is_per_sample(self) -> bool:
        """Whether its elements differ from sample to sample."""
        return not self.uses.isdisjoint(("input", "truth", "size", "continuous"))


class Lookup(NamedTuple):
    """A constant that is searched by text."""

    name: str
    source: TableSource


class Expr:
    """A node of a scalar expression. Make one with the functions of this module.

    `free` holds the indices that it does not bind itself. `uses` names what it depends on, out of: size, input,
    truth, variable, continuous, param, query, vocabulary and check.
    """

    __slots__ = ("__weakref__", "args", "data", "free", "kind", "op", "uses")
    op: Op
    args: tuple["Expr", ...]
    data: Any
    kind: Kind
    free: frozenset[Index]
    uses: frozenset[str]

    def __repr__(self) -> str:
        data = [] if self.data is None else [repr(getattr(self.data, "name", self.data))]
        return f"{self.op}({', '.join(data + [repr(arg) for arg in self.args])})"

    def depends_on(self, *uses: str) -> bool:
        """Whether any of these names is among its `uses`."""
        return not self.uses.isdisjoint(uses)

    @property
    def is_fixed(self) -> bool:
        """Whether indices, constants and the data alone decide it."""
        return not self.depends_on("variable", "continuous", "param", "query")

    @property
    def is_structural(self) -> bool:
        """Whether indices, sizes and constants alone decide it."""
        return self.is_fixed and not self.depends_on("input", "truth")


# What each operation adds to `Expr.uses`.
_USES = {Op.SIZE: "size", Op.QUERY: "query", Op.WITHIN: "check", Op.ENSURE: "check"}
_USES |= dict.fromkeys((Op.EXTENT, Op.LABEL_COUNT, Op.LABEL_VALUE, Op.LABEL_NAME, Op.LABEL_PLACE), "vocabulary")
_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def node(op: Op, kind: Kind, *args: Expr, data: Any = None) -> Expr:
    """Exactly this operation, with no folding. Asked for again, it is the same object."""
    count_step()
    with _lock:
        expr = _interned.get((op, kind, args, data))
        if expr is None:
            expr = _interned[op, kind, args, data] = Expr()
            expr.op, expr.kind, expr.args, expr.data = op, kind, args, data
            free = frozenset([data] if op == Op.INDEX else []).union(*(arg.free for arg in args))
            expr.free = args[0].free | (args[1].free - {data}) if op in BINDERS else free
            uses = data.uses if isinstance(data, Stored) else frozenset([_USES[op]] if op in _USES else [])
            expr.uses = uses.union(*(arg.uses for arg in args))
        return expr


def const(value: Any) -> Expr:
    """A constant, whose kind follows from its Python or NumPy type."""
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    return node(Op.CONST, KIND_OF_TYPE[type(value)], data=value)


TRUE, FALSE, ZERO, ONE, INF = const(True), const(False), const(0), const(1), const(np.inf)


def index(axis: Index) -> Expr:
    """The position along an axis."""
    return node(Op.INDEX, "int", data=axis)


def is_const(expr: Expr, value: Any) -> bool:
    """Whether the expression is a constant with this value."""
    return expr.op == Op.CONST and bool(expr.data == value)


def common_kind(*exprs: Expr) -> Kind:
    """The narrowest kind to which all of them can be cast."""
    return max((expr.kind for expr in exprs), key=["bool", "int", "real", "text"].index)


def cast(expr: Expr, kind: Kind) -> Expr:
    """The expression in another kind. A real is rounded towards 0, and anything but 0 or empty text is true."""
    if expr.kind == kind:
        return expr
    if kind == "bool":
        return apply(Op.NOT_EQUAL, expr, const("") if expr.kind == "text" else ZERO)
    if expr.op == Op.CONST and (kind == "real" or abs(expr.data) < 2**62):
        return const(float(expr.data) if kind == "real" else int(expr.data))
    return node(CASTS[kind], kind, expr.args[0] if expr.op == Op.TO_INT and expr.args[0].kind == "bool" else expr)


def result_kind(op: Op, operands: Kind) -> Kind:
    """The kind that an elementwise operation gives for operands of this kind."""
    return "bool" if op in PREDICATES else operands


def apply(op: Op, *args: Expr) -> Expr:
    """An elementwise operation, with its operands cast to a common kind."""
    kind = common_kind(*args)
    if op in REAL_FUNCTIONS or (op == Op.POWER and not _is_never_negative(args[1])):
        kind = "real"
    elif op == Op.LOGICAL_NOT:
        kind = "bool"
    elif kind == "bool":
        kind = "int"
    args = tuple(cast(arg, kind) for arg in args)
    if all(arg.op == Op.CONST for arg in args):
        return const(fold(op, [arg.data for arg in args]))
    return _simplified(op, *args) or node(op, result_kind(op, kind), *args)


def _is_never_negative(expr: Expr) -> bool:
    return bool(expr.data >= 0) if expr.op == Op.CONST else expr.op in (Op.INDEX, Op.VARIABLE)


def fold(op: Op, values: list[Any]) -> Any:
    """An elementwise operation on Python values. An integer result that may overflow becomes a real."""
    with np.errstate(all="ignore"):
        result = np.asarray(ELEMENTWISE[op](*values)).item()
        if op in (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.POWER, Op.LEFT_SHIFT) and isinstance(result, int):
            first, second = map(float, values)
            rounded = float(
                ops.times(first, np.exp2(second)) if op == Op.LEFT_SHIFT else ELEMENTWISE[op](first, second)
            )
            return result if abs(rounded) < 2**62 else rounded  # rather than wrap around
        return result


def _simplified(op: Op, first: Expr, second: Expr = ZERO) -> Expr | None:
    """The result of an identity such as x + 0 = x, or None if none applies."""
    if (op in (Op.ADD, Op.SUBTRACT) and is_const(second, 0)) or (
        op in (Op.MULTIPLY, Op.DIVIDE) and is_const(second, 1)
    ):
        return first
    if (op == Op.ADD and is_const(first, 0)) or (op == Op.MULTIPLY and is_const(first, 1)):
        return second
    if op in (Op.NEGATIVE, Op.LOGICAL_NOT) and first.op == op:
        return first.args[0]
    if op == Op.LOGICAL_NOT and first.op == Op.IF:
        return choose(first.args[0], apply(op, first.args[1]), apply(op, first.args[2]))
    return None


def choose(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """`then if condition else otherwise`."""
    condition, kind = cast(condition, "bool"), common_kind(then, otherwise)
    then, otherwise = cast(then, kind), cast(otherwise, kind)
    if condition.op == Op.CONST or then is otherwise:
        return then if condition is TRUE else otherwise
    if then is TRUE and otherwise is FALSE:
        return condition
    if condition.op == Op.IF and not condition.is_fixed and {TRUE, FALSE} & {*condition.args}:
        # Unfold `and` and `or`, so that a part which the data decides stands as a guard of its own.
        first, yes, no = condition.args
        return choose(first, choose(yes, then, otherwise), choose(no, then, otherwise))
    return node(Op.IF, kind, condition, then, otherwise)


def all_of(conditions: list[Expr]) -> Expr:
    """The conjunction, in which each condition guards the reads of the later ones."""
    return choose(conditions[0], all_of(conditions[1:]), FALSE) if conditions else TRUE


def reduce(op: Op, axis: Index, body: Expr, extent: Expr | None = None) -> Expr:
    """SUM, MIN or LOGSUMEXP of the body along an axis, up to `extent` if that is given."""
    kind: Kind = "real" if op == Op.LOGSUMEXP or body.kind == "real" else "int"
    return node(op, kind, extent or axis.extent, cast(body, kind), data=axis)


def text(function: str, *args: Expr) -> Expr:
    """One of `TEXT_OPERATIONS`."""
    operation = TEXT_OPERATIONS[function]
    if all(arg.op == Op.CONST for arg in args):
        try:
            return const(operation.apply(*(arg.data for arg in args)))
        except DataError as error:
            raise TooLargeError(error) from None
    kind: Any = operation.gives
    return node(Op.TEXT, kind, *args, data=function)


def read(array: Stored, *indices: Expr) -> Expr:
    """An element of an array. It does not check the indices; see `within`."""
    if array.role in ("const", "literal") and all(i.op == Op.CONST for i in indices):
        place = tuple(i.data for i in indices)
        if all(0 <= i < length for i, length in zip(place, array.content.shape, strict=True)):
            return const(array.content[place])
    return node(Op.VARIABLE if array.role in ("output", "latent") else Op.READ, array.kind, *indices, data=array)


def within(position: Expr, extent: Expr, where: str, what: str) -> Expr:
    """The position, with a check that it is in range unless that is known. `where` and `what` go in the error."""
    # `known` is a number that the position is sure to be below.
    known = None
    if position.op == Op.INDEX:
        known = position.data.extent
    elif position.op in (Op.READ, Op.VARIABLE):
        known = position.data.bound
    elif position.op == Op.CONST and position.data >= 0:
        known = const(position.data + 1)
    if known is extent and not extent.free:
        return position
    if known is not None and known.op == extent.op == Op.CONST and known.data <= extent.data:
        return position
    return node(Op.WITHIN, "int", position, extent, data=(where, what))


def ensure(value: Expr, condition: Expr, where: str, problem: str) -> Expr:
    """The value, with a check that the condition holds. `where` and `problem` go in the error."""
    return value if condition is TRUE else node(Op.ENSURE, value.kind, value, condition, data=(where, problem))


def rebuild(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other operands."""
    if args == expr.args:
        return expr
    if expr.op in ELEMENTWISE:
        return apply(expr.op, *args)
    match expr.op:
        case Op.IF:
            return choose(*args)
        case Op.TO_REAL | Op.TO_INT:
            return cast(args[0], expr.kind)
        case Op.TEXT:
            return text(expr.data, *args)
        case Op.READ | Op.VARIABLE:
            return read(expr.data, *args)
        case Op.WITHIN:
            return within(args[0], args[1], *expr.data)
        case Op.ENSURE:
            return ensure(args[0], args[1], *expr.data)
    return node(expr.op, expr.kind, *args, data=expr.data)


def rewrite(expr: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Replace the outermost parts for which `rule` has a result."""
    done: dict[Expr, Expr] = {}

    def visit(part: Expr) -> Expr:
        if part not in done:
            done[part] = rule(part) or rebuild(part, tuple(map(visit, part.args)))
        return done[part]

    return visit(expr)


def substitute(expr: Expr, values: Mapping[Index, Expr]) -> Expr:
    """The expression with some of its free indices replaced."""

    def rule(part: Expr) -> Expr | None:
        if part.free.isdisjoint(values):
            return part
        if part.op in BINDERS and part.data in values:
            outer = {axis: value for axis, value in values.items() if axis is not part.data}
            return rebuild(part, (substitute(part.args[0], values), substitute(part.args[1], outer)))
        return values[part.data] if part.op == Op.INDEX else None

    return rewrite(expr, rule)


def let_body(read: Expr) -> Expr:
    """What a read of a `let` stands for."""
    return substitute(read.data.content, dict(zip(read.data.axes, read.args, strict=True)))


def unrolled(reduction: Expr) -> Expr:
    """A reduction of constant extent, written out."""
    items = [substitute(reduction.args[1], {reduction.data: const(n)}) for n in range(reduction.args[0].data)]
    result = items[0] if items else {Op.SUM: ZERO, Op.MIN: INF, Op.LOGSUMEXP: const(-np.inf)}[reduction.op]
    for item in items[1:]:
        result = apply({Op.SUM: Op.ADD, Op.MIN: Op.MINIMUM, Op.LOGSUMEXP: Op.LOGADDEXP}[reduction.op], result, item)
    return cast(result, reduction.kind)


def parts(expr: Expr, into_lets: bool = False) -> Iterator[Expr]:
    """Every distinct part, each before its operands."""
    seen, stack = set(), [expr]
    while stack:
        part = stack.pop()
        if part not in seen:
            seen.add(part)
            yield part
            if into_lets and part.op == Op.READ and part.data.role == "let":
                stack.append(part.data.content)
            stack += reversed(part.args)


def factors(expr: Expr) -> list[Expr]:
    """The factors of a nested product.

    Past some dozens, a product that has been opened once is kept as one factor: squares of squares double their number.
    """
    found: list[Expr] = []
    opened, stack = set(), [expr]
    while stack:
        if (part := stack.pop()).op == Op.MULTIPLY and (len(found) < 64 or part not in opened):
            opened.add(part)
            stack += reversed(part.args)
        else:
            found.append(part)
    return found


def total(items: Iterable[Expr], start: Expr = ZERO) -> Expr:
    """`start` plus the sum of the items."""
    return functools.reduce(functools.partial(apply, Op.ADD), items, start)


def product(items: list[Expr]) -> Expr:
    """The product of the items, which is 1 if there are none."""
    return functools.reduce(functools.partial(apply, Op.MULTIPLY), items, ONE)


def feature_factor(reduction: Expr) -> Expr | None:
    """The sparse features that a sum runs over, if its terms are multiples of them."""
    candidates = factors(reduction.args[1]) if reduction.op == Op.SUM else []
    for part in candidates:
        is_features = part.op == Op.READ and part.data.role in ("features", "presence")
        if is_features and part.args[-1] is index(reduction.data):
            return part
    return None
