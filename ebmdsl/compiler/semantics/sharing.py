"""Values that are computed once and then read, instead of being written out at each use.

Such a value is a `let`: an array that is computed whole. A value *stands alone* if it can be computed outside the place
where it is used: it has no index but its own axes, and reads no discrete variable, label or query.
Nor may it hold a check, which would need the conditions around each use.
"""

from collections.abc import Callable

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.range_checks import without_proven_checks
from ebmdsl.compiler.semantics.values import Value


def stored(name: str, value: Value) -> Value:
    """The value as the read of a `let`, if it is worth that and can be one."""
    is_rectangular = all(not axis.extent.free and axis.extent.uses <= {"size", "vocabulary"} for axis in value.axes)
    is_sparse = any(axis.type and axis.type.kind == "features" for axis in value.axes)
    is_work = value.body.depends_on("input", "param", "continuous") and value.body.op != Op.READ
    if not is_work or not is_rectangular or is_sparse:
        return value
    if not _stands_alone(unchecked := value.reshaped(without_proven_checks(value.body), value.axes)):
        return value
    array = Stored("let", name, value.axes, value.body.kind, content=unchecked.body)
    return value.reshaped(ex.read(array, *map(ex.index, value.axes)), value.axes)


def _stands_alone(value: Value) -> bool:
    # A read that may be out of range must see the guards of each place where the value is used.
    return value.body.free <= {*value.axes} and not value.body.depends_on("variable", "truth", "query", "check")


def by_rows(value: Value, function: Callable[[Value, int], Value]) -> Value:
    """`function` of the value; computed for all rows of the data at once, if the value is one such row.

    So G(x[t-1]), G(x[t]) and G(x[z]) all read one array. `function` also gets the number of axes that count rows.
    """
    bound = {*value.axes, *(part.data for part in ex.parts(value.body) if part.op in ex.BINDERS)}
    # For each tuple of indices that picks a row of the data, the axes that they index.
    picks: dict[tuple[Expr, ...], tuple[Index, ...]] = {}

    def picked(read: Expr) -> dict[Expr, Index]:
        """The indices of this read that come from outside the value, each with the axis that it indexes."""
        if read.op != Op.READ or not read.data.is_per_sample:
            return {}
        pairs = zip(read.args, read.data.axes, strict=True)
        return {arg: axis for arg, axis in pairs if arg.free.isdisjoint(bound) and (arg.free or not arg.is_fixed)}

    def note(part: Expr) -> Expr | None:
        if found := picked(part):
            picks.setdefault(tuple(found), tuple(found.values()))
        return part if found else None

    ex.rewrite(value.body, note)
    if len(picks) == 1:
        ((places, rows),) = picks.items()
        numbers = dict(zip(places, map(ex.index, rows), strict=True))

        def at_row(part: Expr) -> Expr | None:
            return ex.rebuild(part, tuple(numbers.get(arg, arg) for arg in part.args)) if picked(part) else None

        all_rows = value.reshaped(ex.rewrite(value.body, at_row), (*rows, *value.axes))
        if bound.isdisjoint(rows) and _stands_alone(all_rows):
            result = function(all_rows, len(rows))
            inner = result.axes[len(rows) :]
            return result.reshaped(result.at([*places, *map(ex.index, inner)]), inner)
    return function(value, 0)
