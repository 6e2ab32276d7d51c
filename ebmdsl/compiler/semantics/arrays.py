"""Axes and their types: lining arrays up, indexing them, and building them from parts.

A `Value` is an array, held as the expression for one element. An axis's *type* is the size, domain, features or
constant that it runs over. A *place* is a position on an axis; a label is held as its place in its domain.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import difference
from ebmdsl.compiler.semantics.expr import Expr, Index, IndexType, Stored
from ebmdsl.compiler.semantics.limits import MOST_LIST_ENTRIES, require_axes
from ebmdsl.compiler.semantics.values import Argument, Value, constant_place, describe_axis, is_symbolic
from ebmdsl.data.sparse_matrix import SparseMatrix
from ebmdsl.errors import Span, fault

# The two ends of a slice, or an index.
Selector = tuple[Argument | None, Argument | None] | Argument


def _clash(axis: IndexType | None, index: IndexType | None) -> bool:
    """Whether two types disagree. A constant that serves as a size clashes only with another such constant."""
    if axis is None or index is None:
        return False
    return axis != index and (axis.kind == "const") == (index.kind == "const")


def matched(a: Index, b: Index, span: Span) -> Index:
    """A new axis that stands for two that must agree."""
    if _clash(a.type, b.type) or difference(a.extent, b.extent) != 0:
        raise fault(f"an axis over {describe_axis(a)} does not match one over {describe_axis(b)}", span)
    return (b if a.type is None or (b.type and a.type.kind == "const") else a).fresh()


def align(values: Sequence[Value], span: Span) -> tuple[list[Index], list[Expr]]:
    """Broadcast as NumPy does: the common axes, and each value's element at them."""
    rank = max(len(value.axes) for value in values)
    axes = []
    for place in range(-rank, 0):
        present = [value.axes[place] for value in values if len(value.axes) >= -place]
        first, *rest = [axis for axis in present if not _broadcasts(axis)] or present
        common = first.fresh()
        for other in rest:
            common = matched(common, other, span)
        axes.append(common)
    elements = []
    for value in values:
        pairs = zip(value.axes, axes[rank - len(value.axes) :], strict=True)
        elements.append(value.at([ex.ZERO if _broadcasts(axis) else ex.index(common) for axis, common in pairs]))
    return axes, elements


def _broadcasts(axis: Index) -> bool:
    return axis.type is None and axis.extent is ex.ONE


def elementwise(function: Callable[..., Expr], values: Sequence[Value], span: Span, typed: bool = False) -> Value:
    """A scalar function, applied to values that broadcast.

    With `typed`, the result indexes what its leftmost typed operand does.
    """
    axes, elements = align(values, span)
    candidates = [value for value in values if value.type and typed]
    candidates.sort(key=lambda value: (value.is_bound, value.type is not None and value.type.kind == "const"))
    type, is_bound = (candidates[0].type, candidates[0].is_bound) if candidates else (None, False)
    return Value(function(*elements), tuple(axes), type, is_bound=is_bound)


def reduced(op: Op, body: Expr, axes: Sequence[Index]) -> Expr:
    """The body, reduced over all of the axes, of which the first is outermost."""
    for axis in reversed(axes):
        body = ex.reduce(op, axis, body)
    return body


def subscript(array: Value, selectors: Sequence[Selector], what: str, span: Span) -> Value:
    """`array[selectors]`, with types and ranges checked. `what` names the array in errors."""
    if len(selectors) > len(array.axes):
        has = f"only {len(array.axes)}" if array.axes else "no"
        raise fault(f"too many indices: {what} has {has} {'axis' if len(array.axes) == 1 else 'axes'}", span)
    places: dict[Index, Expr] = {}
    kept: list[Index] = []
    picks: list[Index] | None = None  # the axes of the indices that are arrays, which run together
    # (the axis's type, its index's type) for each index, to spot two indices that are swapped.
    typings = [(a.type, s.value.type) for a, s in zip(array.axes, selectors, strict=False) if isinstance(s, Argument)]
    for number, declared in enumerate(array.axes):
        axis = Index(declared.name, ex.substitute(declared.extent, places), declared.type, declared.is_undeclared)
        selector = selectors[number] if number < len(selectors) else (None, None)
        label = f"index {number + 1} of {what}" if len(array.axes) > 1 else f"the index of {what}"
        if isinstance(selector, tuple):
            new, places[declared] = _sliced(axis, *selector, label, span)
            kept.append(new)
            continue
        index = selector.value
        _require_type(selector, axis, label, index.type != axis.type and (index.type, axis.type) in typings)
        if index.axes:
            if picks is None:
                picks = [inner.fresh() for inner in index.axes]
                kept += picks
            if len(picks) != len(index.axes):
                raise selector.wrong("an array with the axes of the index before it")
            for common, inner in zip(picks, index.axes, strict=True):
                matched(common, inner, selector.span)
            index = index.reshaped(index.at([ex.index(common) for common in picks]), ())
        places[declared] = _position(Argument(index, selector.span), axis, label)
    return array.reshaped(ex.substitute(array.body, places), kept)


def position_on(axis: Index, index: Argument, label: str) -> Expr:
    """The place that a single index picks on an axis, checked as a subscript is. `label` names the index in errors."""
    if index.value.axes:
        raise index.wrong("a single index")
    _require_type(index, axis, label)
    return _position(index, axis, label)


def _require_type(index: Argument, axis: Index, label: str, is_swapped: bool = False) -> None:
    """Raises `ModelError` if the index has another type than the axis. `label` names it in the message."""
    have = index.value.type
    is_mere_number = index.value.is_bound and axis.type is not None and axis.type.kind != "size"
    if have and axis.type and (is_swapped or _clash(axis.type, have)) and not is_mere_number:
        hint = "are two indices swapped? If this is meant, int( ) drops an index's type"
        raise fault(f"{label} runs over {axis.type.name}, but this is an index of {have.name}", index.span, hint)


def _position(index: Argument, axis: Index, label: str) -> Expr:
    """The place on the axis that an index picks, with a check where it may be out of range."""
    value, where = index.value, str(index.span)
    domain = axis.type.domain if axis.type else None
    by_place = value.domain and is_symbolic(value.domain) and axis.is_undeclared
    if by_place and value.domain and axis.extent is not ex.const(len(value.domain.values or ())):
        raise fault(f"{label} has length {describe_axis(axis)}, not one place for each {value.domain.name}", index.span)
    if by_place or (value.is_label and value.type == axis.type):
        return value.body
    if domain and not isinstance(domain.values, range):
        wanted = value.body if value.body.kind == "text" else index.scalar
        if wanted.op == Op.CONST and domain.values is not None:
            return constant_place(wanted.data, domain, index.span)
        if is_symbolic(domain) and wanted.kind != "text" and all(isinstance(v, str) for v in domain.values or ()):
            raise index.wrong(f"a label of {domain.name}")
        place = ex.node(Op.LABEL_PLACE, "int", ex.cast(wanted, ex.common_kind(wanted, ex.ZERO)), data=domain.name)
        return ex.ensure(
            place, ex.apply(Op.LESS_EQUAL, ex.ZERO, place), where, f"{label} is not a value of {domain.name}"
        )
    position = index.integer
    if position.op == Op.CONST and (
        position.data < 0 or (axis.extent.op == Op.CONST and position.data >= axis.extent.data)
    ):
        last = axis.extent.data - 1 if axis.extent.op == Op.CONST else f"{describe_axis(axis)} - 1"
        hint = f"the numbers run from 0 to {last}, and never wrap"
        raise fault(f"{label} is {position.data}, which is always out of range", index.span, hint)
    return ex.within(position, axis.extent, where, label)


def _sliced(axis: Index, start: Argument | None, stop: Argument | None, label: str, span: Span) -> tuple[Index, Expr]:
    """The axis of a slice, and the position on the old axis as an expression of the new one's index."""
    if start is None and stop is None:
        return axis, ex.index(axis)
    if axis.type and axis.type.domain and not isinstance(axis.type.domain.values, range):
        raise fault(f"{label} runs over the labels of {axis.type.name}, so only ':' can slice it", span)
    for end in filter(None, (start, stop)):
        _require_type(end, axis, label)
        if end.integer.op == Op.CONST and not 0 <= end.integer.data <= (
            axis.extent.data if axis.extent.op == Op.CONST else np.inf
        ):
            raise fault(f"this end of the slice, {end.integer.data}, is out of range", end.span, "indices never wrap")
    first, last = start.integer if start else ex.ZERO, stop.integer if stop else axis.extent
    length = difference(last, first)
    extent = ex.apply(Op.MAXIMUM, ex.apply(Op.SUBTRACT, last, first) if length is None else ex.const(length), ex.ZERO)
    new = Index(axis.name, extent)
    return new, ex.within(ex.apply(Op.ADD, first, ex.index(new)), axis.extent, str(span), label)


def constant_value(content: Array | SparseMatrix, role: Any, name: str) -> Value:
    """An array as a value, whose `role` is const or literal."""
    if content.ndim == 0:
        return Value(ex.const(content))
    axes = tuple(Index("k", ex.const(length), is_undeclared=True) for length in content.shape)
    kinds: dict[str, ex.Kind] = {"f": "real", "U": "text"}
    if content.dtype.kind not in kinds and content.dtype != np.int64:
        content = np.asarray(content, np.int64)
    return Value.of(Stored(role, name, axes, kinds.get(content.dtype.kind, "int"), content=content))


def stack(items: Sequence[Argument], span: Span) -> Value:
    """A list literal."""
    if not items:
        raise fault("a list needs at least one item", span)
    is_text = items[0].value.body.kind == "text"
    values = [item.text if is_text else item.number for item in items]
    if len({len(value.axes) for value in values}) > 1:
        raise fault("the items of this list differ in shape", span)
    require_axes(1 + len(values[0].axes), span)
    contents = [_literal_content(value) for value in values]
    if all(content is not None for content in contents):
        if len({np.shape(content) for content in contents}) > 1:
            raise fault("the rows of this list differ in length", span)
        if len(contents) * np.size(contents[0]) > MOST_LIST_ENTRIES:
            raise fault(f"a list has at most {MOST_LIST_ENTRIES:,} entries", span, "give more with --set NAME=@FILE")
        return constant_value(np.array(contents), "literal", "table")
    axes, elements = align(values, span)
    axis = Index("k", ex.const(len(items)), is_undeclared=True)
    body = elements[-1]
    for number in reversed(range(len(items) - 1)):
        body = ex.choose(ex.apply(Op.EQUAL, ex.index(axis), ex.const(number)), elements[number], body)
    return Value(body, (axis, *axes))


def _literal_content(value: Value) -> Any:
    """The NumPy array or the number, if the value was written as a literal; otherwise None."""
    if value.body.op == Op.READ and value.body.data.role == "literal" and value.axes == value.body.data.axes:
        return value.body.data.content if value.body.args == tuple(map(ex.index, value.axes)) else None
    return value.body.data if value.body.op == Op.CONST and not value.axes else None


def concatenate(items: Sequence[Argument], span: Span) -> Value:
    """Join along the last axis. A single number counts as a vector of one."""
    values = [item.number for item in items]
    values = [value if value.axes else Value(value.body, (Index("k", ex.ONE),)) for value in values]
    if len({len(value.axes) for value in values}) > 1:
        raise fault("concat takes arrays with the same number of axes", span)
    leading = [axis.fresh() for axis in values[0].axes[:-1]]
    starts = [ex.ZERO]
    for value in values:
        leading = [matched(common, other, span) for common, other in zip(leading, value.axes, strict=False)]
        starts.append(ex.apply(Op.ADD, starts[-1], value.axes[-1].extent))
    axis = Index("k", starts[-1])
    elements = [
        value.at([*map(ex.index, leading), ex.apply(Op.SUBTRACT, ex.index(axis), start)])
        for value, start in zip(values, starts, strict=False)
    ]
    body = elements[-1]
    for element, stop in reversed(list(zip(elements[:-1], starts[1:], strict=False))):
        body = ex.choose(ex.apply(Op.LESS, ex.index(axis), stop), element, body)
    return Value(body, (*leading, axis))


def matrix_product(left: Argument, right: Argument, span: Span) -> Value:
    """`left @ right`: sums over the last axis of the left and the first of the right."""
    a, b = left.number, right.number
    if not a.axes:
        raise left.wrong("a vector or a matrix", "'*' multiplies by a single number")
    if len(b.axes) not in (1, 2):
        raise right.wrong("a vector or a matrix", None if b.axes else "'*' multiplies by a single number")
    inner = matched(a.axes[-1], b.axes[0], span)
    rows, columns = [axis.fresh() for axis in a.axes[:-1]], [axis.fresh() for axis in b.axes[1:]]
    body = ex.apply(
        Op.MULTIPLY, a.at(list(map(ex.index, [*rows, inner]))), b.at(list(map(ex.index, [inner, *columns])))
    )
    return Value(ex.reduce(Op.SUM, inner, body), (*rows, *columns))
