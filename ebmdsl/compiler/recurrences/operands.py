"""Cutting a rule's expressions into what the recurrence computes itself, and *operands*, which are ordinary tensors.

The recurrence does linear arithmetic on indices, reads of operands, real arithmetic and short sums. So it needs no
array of the lattice's size for `sub[a[i], b[j]]` or `sqnorm(a[t] - b[s])`. A part becomes an operand if it is anything
else, if it has a check that cannot be proven, or if it reads so few indices that the recurrence would repeat it.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ebmdsl.compiler.operations import COMPARISONS, Op
from ebmdsl.compiler.recurrences.inequalities import OPERAND, follows, is_linear, minus, ranges, simplified
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import overflow
from ebmdsl.compiler.semantics.affine import linear, range_conditions
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.lattice.checked import Table, differs_by_sample
from ebmdsl.compiler.semantics.range_checks import without_proven_checks
from ebmdsl.errors import Span

# What never turns moderate numbers into inf or NaN.
TAME = {Op.ADD, Op.SUBTRACT, Op.NEGATIVE, Op.MULTIPLY, Op.ABS, Op.MINIMUM, Op.MAXIMUM, Op.RELU, Op.TANH, Op.SIGMOID}
TAME |= {Op.SOFTPLUS, Op.LOGADDEXP}
_ON_VECTORS = TAME | {Op.DIVIDE, Op.SQRT, Op.EXP, Op.LOG}
_SAME_ON_REALS = (Op.ADD, Op.SUBTRACT, Op.NEGATIVE, Op.MULTIPLY, Op.POWER, Op.ABS, Op.MINIMUM, Op.MAXIMUM)
_LONGEST_SUM, _LONGEST_PRODUCT = 256, 16  # a longer sum of products is better as a matrix product
_MOST_OPERATIONS = 64
# Within these, arithmetic on indices fits the 32 bits of a lane.
_LARGEST_MULTIPLE, _LARGEST_CONSTANT = 1 << 8, 1 << 28


@dataclass(frozen=True)
class Place:
    """Where an expression stands: in which line, inside which loops, and under which conditions."""

    rule: str  # in the words of a message
    span: Span
    loops: tuple[Index, ...]
    guards: tuple[Expr, ...]

    def under(self, *guards: Expr, loops: tuple[Index, ...] = ()) -> "Place":
        """A place further in."""
        return Place(self.rule, self.span, (*self.loops, *loops), (*self.guards, *guards))


def summands(energy: Expr) -> Iterator[Expr]:
    """The parts whose sum is the energy."""
    if energy.op in (Op.ADD, Op.SUBTRACT) and energy.kind == "real":
        yield from summands(energy.args[0])
        yield from summands(energy.args[1] if energy.op == Op.ADD else ex.apply(Op.NEGATIVE, energy.args[1]))
    elif energy.op == Op.NEGATIVE and energy.args[0].op in (Op.ADD, Op.SUBTRACT):
        yield from (ex.apply(Op.NEGATIVE, part) for part in summands(energy.args[0]))
    elif not ex.is_const(energy, 0):
        yield energy


def is_square(expr: Expr) -> bool:
    """Whether it is x ** 2."""
    return expr.op == Op.POWER and ex.is_const(expr.args[1], 2)


def array(name: str, axes: Sequence[Index], kind: ex.Kind, is_shared: bool, bound: Expr | None = None) -> Stored:
    """An array that generated code is given. One that differs by sample counts as an input."""
    return Stored("operand" if is_shared else "input", name, tuple(axes), kind, bound, OPERAND)


class Operands:
    """Collects in `tables` the operands of the expressions that it cuts down, each with what it tabulates."""

    def __init__(self) -> None:
        self.tables: dict[Stored, Table] = {}
        self._known: dict[tuple[tuple[Index, ...], Expr], Stored] = {}
        self._indices: dict[tuple[Expr, str, int], Index] = {}

    def energies(self, energy: Expr, place: Place) -> list[Expr]:
        """The energy's summands, cut down. Those that one operand can hold together are joined first."""
        groups: list[Expr] = []
        for part in sorted(summands(self._proven(energy, place)), key=lambda part: -len(part.free)):
            hosts = [n for n, group in enumerate(groups) if self._can_join(part, group, place)]
            if hosts:
                groups[hosts[0]] = ex.apply(Op.ADD, groups[hosts[0]], part)
            else:
                groups.append(part)
        return [self._cut(group, place) for group in groups]

    def inline(self, expr: Expr, place: Place) -> Expr:
        """The expression, cut down."""
        return self._cut(self._proven(expr, place), place)

    def _proven(self, expr: Expr, place: Place) -> Expr:
        return simplified(without_proven_checks(expr, (*ranges(place.loops), *place.guards)))

    def _can_join(self, part: Expr, group: Expr, place: Place) -> bool:
        is_shared = not (part.depends_on("size", "input") or group.depends_on("size", "input"))
        is_small = not any(map(differs_by_sample, group.free)) and (is_shared or not group.free)
        return part.free <= group.free and is_small and (not group.free or _is_repeated(group, place))

    def _cut(self, expr: Expr, place: Place) -> Expr:
        op, args = expr.op, expr.args
        if (op == Op.CONST and expr.kind in ("real", "bool")) or (expr.kind == "int" and _is_plain_index(expr)):
            return expr
        if op == Op.READ:
            return self._read(expr, place)
        if expr.kind == "bool" and _is_plain_index(expr):
            return expr
        if not expr.free or _is_repeated(expr, place) or _size(expr) > _MOST_OPERATIONS:
            return self._operand(expr, place)
        if op == Op.IF and expr.kind in ("real", "bool"):
            branches = (place.under(args[0]), place.under(ex.apply(Op.LOGICAL_NOT, args[0])))
            return ex.node(op, expr.kind, self._cut(args[0], place), *map(self._cut, args[1:], branches))
        if op == Op.TO_REAL and args[0].op in _SAME_ON_REALS and not overflow.has_risk(expr):
            return self._cut(ex.node(args[0].op, "real", *(ex.cast(arg, "real") for arg in args[0].args)), place)
        if op == Op.TO_REAL and args[0].op == Op.IF:
            condition, *values = args[0].args
            return self._cut(ex.choose(condition, *(ex.cast(value, "real") for value in values)), place)
        if op == Op.DIVIDE and (reciprocal := self._reciprocal(args[1], place)):
            return ex.node(Op.MULTIPLY, "real", self._cut(args[0], place), reciprocal)
        if op == Op.SUM and _is_short_sum(expr):
            return ex.node(op, "real", args[0], self._cut(args[1], place.under(loops=(expr.data,))), data=expr.data)
        is_arithmetic = expr.kind == "real" and (op in _ON_VECTORS or is_square(expr))
        is_of_bool = op == Op.TO_INT and args[0].kind == "bool"
        if is_arithmetic or is_of_bool or op in (*COMPARISONS, Op.LOGICAL_NOT, Op.TO_REAL):
            return ex.node(op, expr.kind, *(self._cut(arg, place) for arg in args))
        return self._operand(expr, place)

    def _reciprocal(self, divisor: Expr, place: Place) -> Expr | None:
        """One over a length such as t - s, from a table by length. A division takes several times a read's time."""
        if divisor.op != Op.TO_REAL or divisor.args[0].kind != "int" or not _is_plain_index(length := divisor.args[0]):
            return None
        facts, last = (*ranges(place.loops), *place.guards), minus(length, ex.ONE)
        for index in (index for index in place.loops if index in length.free and not index.extent.free):
            if all(follows(facts, condition) for condition in range_conditions(last, index.extent)):
                (axis,) = self._canonical([(index.extent, "length")])
                body = ex.apply(Op.DIVIDE, ex.ONE, ex.apply(Op.ADD, ex.index(axis), ex.ONE))
                return self._tabulated(body, {axis: last}, place)
        return None

    def _read(self, read: Expr, place: Place) -> Expr:
        """A read of the whole array, unless a table of just what is read is no larger."""
        source, is_checked = read.data, any(arg.op == Op.WITHIN and arg.is_structural for arg in read.args)
        picks = any(not (arg.free and _is_plain_index(arg)) for arg in read.args)
        ragged = sum(map(differs_by_sample, read.free)) <= sum(map(differs_by_sample, source.axes))
        if not read.free or source.is_sparse_parameter or (ragged and (is_checked or (picks and source.is_per_sample))):
            return self._operand(read, place)
        axes = self._canonical([(axis.extent, axis.name) for axis in source.axes])
        positions = [self._cut(arg, place) for arg in read.args]
        return self._tabulated(ex.read(source, *map(ex.index, axes)), dict(zip(axes, positions, strict=True)), place)

    def _operand(self, expr: Expr, place: Place) -> Expr:
        """A read of a table of the expression's values."""
        if not (expr.depends_on("check") or overflow.has_risk(expr)) and (positions := _positions(expr)):
            # A table along the axes that it reads serves all shifts of them, as at t and at t - 1.
            axes = self._canonical([(axis.extent, axis.name) for axis in positions.values()])
            renamed = dict(zip(positions, map(ex.index, axes), strict=True))

            def rule(part: Expr) -> Expr | None:
                if part.op == Op.READ:
                    return ex.read(part.data, *(renamed.get(arg) or ex.rewrite(arg, rule) for arg in part.args))
                return None

            if (body := ex.rewrite(expr, rule)).free <= set(axes):
                return self._tabulated(body, dict(zip(axes, positions, strict=True)), place)
        guards = [guard for guard in place.guards if guard.free <= expr.free]
        if guards and (expr.depends_on("check") or overflow.has_risk(expr)):
            nothing = ex.const("") if expr.kind == "text" else ex.cast(ex.ZERO, expr.kind)
            expr = ex.choose(ex.all_of(guards), expr, nothing)
        own = [index for index in place.loops if index in expr.free]
        axes = self._canonical([(index.extent, index.name) for index in own])
        body = ex.substitute(expr, dict(zip(own, map(ex.index, axes), strict=True)))
        return self._tabulated(body, dict(zip(axes, map(ex.index, own), strict=True)), place)

    def _canonical(self, axes: Sequence[tuple[Expr, str]], use: str = "axis") -> list[Index]:
        """An index for each extent and name, which other tables share, so that equal tables are found equal."""
        extents = [extent for extent, _ in axes]
        keys = [(extent, use, extents[:n].count(extent)) for n, extent in enumerate(extents)]
        return [self._indices.setdefault(key, Index(name, key[0])) for key, (_, name) in zip(keys, axes, strict=True)]

    def _with_canonical_binders(self, expr: Expr, depth: int = 0) -> Expr:
        def rule(part: Expr) -> Expr | None:
            if part.op not in (Op.SUM, Op.MIN, Op.LOGSUMEXP) or part.data.extent.op != Op.CONST:
                return None
            (index,) = self._canonical([(part.data.extent, part.data.name)], f"binder {depth}")
            body = self._with_canonical_binders(ex.substitute(part.args[1], {part.data: ex.index(index)}), depth + 1)
            return ex.node(part.op, part.kind, part.args[0], body, data=index)

        return ex.rewrite(expr, rule)

    def _tabulated(self, body: Expr, positions: dict[Index, Expr], place: Place) -> Expr:
        axes = tuple(sorted(positions, key=lambda axis: not differs_by_sample(axis)))
        is_bool, body = body.kind == "bool", ex.cast(body, "int") if body.kind == "bool" else body
        key = axes, self._with_canonical_binders(body)
        if key not in self._known:
            name = next((part.data.name for part in ex.parts(body) if part.op == Op.READ), "table")
            table, bound = Table(name, place.rule, place.span, False, axes, body), None
            if body.op == Op.READ and body.args == tuple(map(ex.index, positions)):
                bound = body.data.bound
            self._known[key] = array(name, axes, "real" if body.kind == "real" else "int", table.is_shared, bound)
            self.tables[self._known[key]] = table
        read = ex.read(self._known[key], *(positions[axis] for axis in axes))
        return ex.cast(read, "bool") if is_bool else read


def _is_plain_index(expr: Expr) -> bool:
    """Whether it is linear, with no check, and small enough for a lane."""
    if not is_linear(expr) or expr.depends_on("check", "param") or overflow.has_risk(expr):
        return False
    if expr.kind == "bool":
        return all(map(_is_plain_index, expr.args))
    return all(abs(n) <= (_LARGEST_CONSTANT if a is ex.ONE else _LARGEST_MULTIPLE) for a, n in linear(expr).items())


def _is_repeated(expr: Expr, place: Place) -> bool:
    """Whether some loop would repeat it, and its table has no two axes that both grow with the sample."""
    return sum(map(differs_by_sample, expr.free)) <= 1 and not expr.free >= set(place.loops)


def _is_short_sum(reduction: Expr) -> bool:
    extent, body = reduction.args
    is_product = body.op == Op.MULTIPLY and all(factor.op == Op.READ for factor in ex.factors(body))
    longest = _LONGEST_PRODUCT if is_product else _LONGEST_SUM
    is_dense = reduction.kind == "real" and not ex.feature_factor(reduction) and body.op != Op.SUM
    return is_dense and extent.op == Op.CONST and 0 < extent.data <= longest


def _size(expr: Expr) -> int:
    """The number of real operations in the expression as a tree, which is what its derivative walks."""

    @functools.cache
    def size(part: Expr) -> int:
        if part.op == Op.SUM and not _is_short_sum(part):  # it becomes an operand
            return 1
        return 1 + sum(size(arg) for arg in part.args if arg.kind == "real")

    return size(expr)


def _positions(expr: Expr) -> dict[Expr, Index]:
    """The linear subscripts that read the expression's free indices, each with its axis. Empty if they are too many."""
    found: dict[Expr, Index] = {}
    for read in (part for part in ex.parts(expr) if part.op == Op.READ):
        for position, axis in zip(read.args, read.data.axes, strict=True):
            is_outer = position.free and position.free <= expr.free and _is_plain_index(position)
            if is_outer and (axis.extent.free or found.setdefault(position, axis).extent is not axis.extent):
                return {}
    return found if len(found) <= len(expr.free) else {}
