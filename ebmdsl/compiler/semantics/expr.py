"""Scalar expressions over named indices. Every array expression of the language becomes one.

Equal expressions are one object, so `is` compares them and shared parts are worked on once. The
constructors fold constants and make every cast explicit.

| op | args | data |
|---|---|---|
| const | | the value |
| index | | its `Index` |
| size, extent, label_count | | a size; an axis that the vocabulary decides; an `auto` domain |
| read, variable | indices | the `Stored` array. A label reads as its place in its domain. |
| label_value, label_name | a place | the domain |
| label_place | a value or text | the domain |
| within | index, extent | (where, what): the index, which must be in range |
| ensure | value, condition | (where, problem): the value; the condition must hold |
| if | condition, then, else | only the chosen branch counts as read |
| sum, min, logsumexp | extent, body | the `Index` that it binds |
| array | extent, body | the `Index` that it binds. This and the next are whole arrays, which only `element` reads. |
| convolve, pool | an image [height, width, channels], and a convolution's weights | the `Window` |
| element | an array, indices | |
| text | arguments | a key of `TEXT_OPERATIONS` |
| mark | | a boundary mark, as text |
| query | | the `Query` |
| real, int; the keys of `ELEMENTWISE` | operands | |
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.compiler.semantics.limits import TooLargeError, count_step
from ebmdsl.data.text import TEXT_OPERATIONS
from ebmdsl.errors import DataError
from ebmdsl.program.schema import Domain

Kind = Literal["bool", "int", "real", "text"]
Role = Literal[
    "input", "output", "latent", "continuous", "truth", "param", "const", "literal", "let", "features", "presence"
]
REDUCTIONS = ("sum", "min", "logsumexp")
BINDERS = (*REDUCTIONS, "array")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_ALWAYS_REAL = (
    *("divide", "exp", "log", "sqrt", "tanh", "sin", "cos"),
    *("sigmoid", "softplus", "relu", "logaddexp", "times"),
)
_AS_OPERANDS = (
    *("add", "subtract", "multiply", "power", "floor_divide", "mod", "negative", "abs", "sign", "floor"),
    *("minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
)
# Each is a function of that name in `runtime.ops`, or else in NumPy.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    name: getattr(ops if hasattr(ops, name) else np, name)
    for name in (*_ALWAYS_REAL, *_AS_OPERANDS, *COMPARISONS, "logical_not")
}


@dataclass(frozen=True)
class IndexType:
    kind: Literal["size", "domain", "features", "const"]
    name: str
    domain: Domain | None = None


@dataclass(frozen=True, eq=False)
class Index:
    """An axis, and the index that runs along it."""

    name: str
    extent: "Expr"
    type: IndexType | None = None
    is_undeclared: bool = False  # an axis of a constant list, which has no way to name its type

    def fresh(self, name: str | None = None) -> "Index":
        return Index(name or self.name, self.extent, self.type, self.is_undeclared)


@dataclass(frozen=True, eq=False)
class Stored:
    """An array that expressions read. Reading `presence` gives 1 for each feature that is there.

    A real output or latent is `continuous`. It is read like data, at the points that inference tries.
    """

    role: Role
    name: str
    axes: tuple[Index, ...]
    kind: Kind
    bound: "Expr | None" = None  # every element is a whole number from 0 to just below this
    content: Any = None  # a constant's array, a let's expression, or whether a parameter is sparse

    @property
    def uses(self) -> frozenset[str]:
        own = {"output": "variable", "latent": "variable", "features": "input", "presence": "input"}
        if self.role == "let":
            return frozenset(self.content.uses.union(*(axis.extent.uses for axis in self.axes)))
        return frozenset([own.get(self.role, self.role)]) - {"const", "literal"}

    @property
    def is_per_sample(self) -> bool:
        return not self.uses.isdisjoint(("input", "truth", "size", "continuous"))


class Expr:
    """`uses` names what it depends on: size, input, truth, variable, continuous, param, query, vocabulary, check."""

    __slots__ = ("__weakref__", "args", "data", "free", "kind", "op", "uses")
    op: str
    args: tuple["Expr", ...]
    data: Any
    kind: Kind
    free: frozenset[Index]
    uses: frozenset[str]

    def __repr__(self) -> str:
        data = [] if self.data is None else [repr(getattr(self.data, "name", self.data))]
        return f"{self.op}({', '.join(data + [repr(arg) for arg in self.args])})"

    def depends_on(self, *uses: str) -> bool:
        return not self.uses.isdisjoint(uses)

    @property
    def is_fixed(self) -> bool:
        """Whether indices, constants and the data alone decide it."""
        return not self.depends_on("variable", "continuous", "param", "query")

    @property
    def is_structural(self) -> bool:
        """Whether indices, sizes and constants alone decide it."""
        return self.is_fixed and not self.depends_on("input", "truth")


_USES = {"size": "size", "query": "query", "within": "check", "ensure": "check"}
_USES |= dict.fromkeys(("extent", "label_count", "label_value", "label_name", "label_place"), "vocabulary")
_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def node(op: str, kind: Kind, *args: Expr, data: Any = None) -> Expr:
    count_step()
    with _lock:
        expr = _interned.get((op, kind, args, data))
        if expr is None:
            expr = _interned[op, kind, args, data] = Expr()
            expr.op, expr.kind, expr.args, expr.data = op, kind, args, data
            free = frozenset([data] if op == "index" else []).union(*(arg.free for arg in args))
            expr.free = args[0].free | (args[1].free - {data}) if op in BINDERS else free
            own = data.uses if isinstance(data, Stored) else frozenset([_USES[op]] if op in _USES else [])
            expr.uses = own.union(*(arg.uses for arg in args))
        return expr


def const(value: Any) -> Expr:
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    kinds: dict[type, Kind] = {bool: "bool", int: "int", float: "real", str: "text"}
    return node("const", kinds[type(value)], data=value)


TRUE, FALSE, ZERO, ONE, INF = const(True), const(False), const(0), const(1), const(np.inf)


def index(axis: Index) -> Expr:
    return node("index", "int", data=axis)


def is_const(expr: Expr, value: Any) -> bool:
    return expr.op == "const" and bool(expr.data == value)


def common_kind(*exprs: Expr) -> Kind:
    return max((expr.kind for expr in exprs), key=["bool", "int", "real", "text"].index)


def cast(expr: Expr, kind: Kind) -> Expr:
    if expr.kind == kind:
        return expr
    if kind == "bool":
        return apply("not_equal", expr, const("") if expr.kind == "text" else ZERO)
    if expr.op == "const" and (kind == "real" or abs(expr.data) < 2**62):
        return const(float(expr.data) if kind == "real" else int(expr.data))
    return node(kind, kind, expr.args[0] if expr.op == "int" and expr.args[0].kind == "bool" else expr)


def result_kind(op: str, operands: Kind) -> Kind:
    return "bool" if op in (*COMPARISONS, "logical_not") else operands


def apply(op: str, *args: Expr) -> Expr:
    """An operation of `ELEMENTWISE`."""
    kind = common_kind(*args)
    if op in _ALWAYS_REAL or (op == "power" and not _is_never_negative(args[1])):
        kind = "real"
    elif op == "logical_not":
        kind = "bool"
    elif kind == "bool":
        kind = "int"
    args = tuple(cast(arg, kind) for arg in args)
    if all(arg.op == "const" for arg in args):
        return const(fold(op, [arg.data for arg in args]))
    return _simplified(op, *args) or node(op, result_kind(op, kind), *args)


def _is_never_negative(expr: Expr) -> bool:
    return bool(expr.data >= 0) if expr.op == "const" else expr.op in ("index", "variable")


def fold(op: str, values: list[Any]) -> Any:
    with np.errstate(all="ignore"):
        result = np.asarray(ELEMENTWISE[op](*values)).item()
        if op in ("add", "subtract", "multiply", "power", "left_shift") and isinstance(result, int):
            first, second = map(float, values)
            rounded = float(ops.times(first, np.exp2(second)) if op == "left_shift" else ELEMENTWISE[op](first, second))
            return result if abs(rounded) < 2**62 else rounded  # rather than wrap around
        return result


def _simplified(op: str, first: Expr, second: Expr = ZERO) -> Expr | None:
    if (op in ("add", "subtract") and is_const(second, 0)) or (op in ("multiply", "divide") and is_const(second, 1)):
        return first
    if (op == "add" and is_const(first, 0)) or (op == "multiply" and is_const(first, 1)):
        return second
    if op in ("negative", "logical_not") and first.op == op:
        return first.args[0]
    if op == "logical_not" and first.op == "if":
        return choose(first.args[0], apply(op, first.args[1]), apply(op, first.args[2]))
    return None


def choose(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    condition, kind = cast(condition, "bool"), common_kind(then, otherwise)
    then, otherwise = cast(then, kind), cast(otherwise, kind)
    if condition.op == "const" or then is otherwise:
        return then if condition is TRUE else otherwise
    if then is TRUE and otherwise is FALSE:
        return condition
    if condition.op == "if" and not condition.is_fixed and {TRUE, FALSE} & {*condition.args}:
        # Unfold `and` and `or`, so that a part which the data decides stands as a guard of its own.
        first, yes, no = condition.args
        return choose(first, choose(yes, then, otherwise), choose(no, then, otherwise))
    return node("if", kind, condition, then, otherwise)


def all_of(conditions: list[Expr]) -> Expr:
    return choose(conditions[0], all_of(conditions[1:]), FALSE) if conditions else TRUE


def reduce(op: str, axis: Index, body: Expr, extent: Expr | None = None) -> Expr:
    kind: Kind = "real" if op == "logsumexp" or body.kind == "real" else "int"
    return node(op, kind, extent or axis.extent, cast(body, kind), data=axis)


def text(function: str, *args: Expr) -> Expr:
    operation = TEXT_OPERATIONS[function]
    if all(arg.op == "const" for arg in args):
        try:
            return const(operation.apply(*(arg.data for arg in args)))
        except DataError as error:
            raise TooLargeError(error) from None
    kind: Any = operation.gives
    return node("text", kind, *args, data=function)


def read(array: Stored, *indices: Expr) -> Expr:
    if array.role in ("const", "literal") and all(i.op == "const" for i in indices):
        place = tuple(i.data for i in indices)
        if all(0 <= i < length for i, length in zip(place, array.content.shape, strict=True)):
            return const(array.content[place])
    return node("variable" if array.role in ("output", "latent") else "read", array.kind, *indices, data=array)


def within(position: Expr, extent: Expr, where: str, what: str) -> Expr:
    known = None
    if position.op == "index":
        known = position.data.extent
    elif position.op in ("read", "variable"):
        known = position.data.bound
    elif position.op == "const" and position.data >= 0:
        known = const(position.data + 1)
    if known is extent and not extent.free:
        return position
    if known is not None and known.op == extent.op == "const" and known.data <= extent.data:
        return position
    return node("within", "int", position, extent, data=(where, what))


def ensure(value: Expr, condition: Expr, where: str, problem: str) -> Expr:
    return value if condition is TRUE else node("ensure", value.kind, value, condition, data=(where, problem))


def rebuild(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other operands."""
    if args == expr.args:
        return expr
    if expr.op in ELEMENTWISE:
        return apply(expr.op, *args)
    match expr.op:
        case "if":
            return choose(*args)
        case "real" | "int":
            return cast(args[0], expr.kind)
        case "text":
            return text(expr.data, *args)
        case "read" | "variable":
            return read(expr.data, *args)
        case "within":
            return within(args[0], args[1], *expr.data)
        case "ensure":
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
    def rule(part: Expr) -> Expr | None:
        if part.free.isdisjoint(values):
            return part
        if part.op in BINDERS and part.data in values:
            outer = {axis: value for axis, value in values.items() if axis is not part.data}
            return rebuild(part, (substitute(part.args[0], values), substitute(part.args[1], outer)))
        return values[part.data] if part.op == "index" else None

    return rewrite(expr, rule)


def let_body(read: Expr) -> Expr:
    """What a read of a `let` stands for."""
    return substitute(read.data.content, dict(zip(read.data.axes, read.args, strict=True)))


def unrolled(reduction: Expr) -> Expr:
    """A reduction of constant extent, written out."""
    items = [substitute(reduction.args[1], {reduction.data: const(n)}) for n in range(reduction.args[0].data)]
    result = items[0] if items else {"sum": ZERO, "min": INF, "logsumexp": const(-np.inf)}[reduction.op]
    for item in items[1:]:
        result = apply({"sum": "add", "min": "minimum", "logsumexp": "logaddexp"}[reduction.op], result, item)
    return cast(result, reduction.kind)


def parts(expr: Expr, into_lets: bool = False) -> Iterator[Expr]:
    """Every distinct part, each before its operands."""
    seen, stack = set(), [expr]
    while stack:
        part = stack.pop()
        if part not in seen:
            seen.add(part)
            yield part
            if into_lets and part.op == "read" and part.data.role == "let":
                stack.append(part.data.content)
            stack += reversed(part.args)


def factors(expr: Expr) -> list[Expr]:
    """Past some dozens, a product that has been opened once stays whole: squares of squares double their number."""
    found: list[Expr] = []
    opened, stack = set(), [expr]
    while stack:
        if (part := stack.pop()).op == "multiply" and (len(found) < 64 or part not in opened):
            opened.add(part)
            stack += reversed(part.args)
        else:
            found.append(part)
    return found


def product(items: list[Expr]) -> Expr:
    result = ONE
    for item in items:
        result = apply("multiply", result, item)
    return result


def feature_factor(reduction: Expr) -> Expr | None:
    """The sparse features that a sum runs over, if its terms are multiples of them."""
    candidates = factors(reduction.args[1]) if reduction.op == "sum" else []
    for part in candidates:
        is_features = part.op == "read" and part.data.role in ("features", "presence")
        if is_features and part.args[-1] is index(reduction.data):
            return part
    return None
