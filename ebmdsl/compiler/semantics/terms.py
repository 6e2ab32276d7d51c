"""Splitting a rule into terms that each have one scope, and deciding which of its instances exist.

A term's *scope* is the elements of variables that it reads. Its *steps* are loops and conditions, and an *instance* is
a turn of the loops that meets the conditions. An *edge* is a condition that keeps an index of a variable in range, as t
>= 1 does for y[t-1]. A *guard* is an `if` whose condition the data alone decides. An expression is *structural* if
indices, sizes and constants alone decide it. `bound` holds the indices of the loops so far.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ebmdsl.compiler.operations import REDUCTIONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import (
    implies,
    is_possible,
    lags_along_axis,
    linear,
    neighbour_step,
    range_conditions,
)
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.graph import Loop, Rule, Step, Term, Total, loops_over
from ebmdsl.compiler.semantics.long_sums import (
    can_unroll,
    is_countable,
    is_small,
    modulus_of,
    skips_variables,
    spans_variables,
)
from ebmdsl.compiler.semantics.nonzeros import nonzero_conditions
from ebmdsl.compiler.semantics.overflow import has_risk
from ebmdsl.errors import Diagnostic, fault

_MOST_TERMS = 1000
_MOST_CASES = 16  # of a short sum that is written out although its guards skip variables
_MOST_DISTANCES = 8  # the longest loop that is written out because it sets the distance between two reads
_MOST_MERGED = 256  # instances that are added up in the dtype of the tables
# The reads that can drop an instance: of discrete variables, real ones, and given labels.
_LABELS = ("variable", "continuous", "truth")


def split_rule(rule: Rule) -> tuple[list[Term], list[Diagnostic]]:
    """The rule's terms, and a warning if its edges drop a term that was in range."""
    loops = loops_over(rule.loops)
    known = _conditions(loops)
    guarded_body = ex.choose(rule.condition, rule.body, ex.ZERO)

    def needs(expr: Expr) -> list[Expr]:
        # A read that only a comprehension's own index can push out of range is an error, not an edge.
        found = _requirements(expr, lambda read: not read.free or not read.free.isdisjoint(rule.loops), known)
        return [condition for condition in found if condition.free <= {*rule.loops} and not implies(known, condition)]

    # Conditions that read no data go first: they may protect the reads of the others.
    edges = [condition for condition in needs(rule.condition) + needs(rule.body) if condition.is_structural]
    required = needs(guarded_body)
    if not is_possible([*known, *edges, *required, rule.condition]):
        hint = "its indices always lead outside a variable, or its condition never holds; indices never wrap"
        raise fault(f"{rule} can never have an instance", rule.span, hint)
    terms, warnings = [], []
    for steps, body in _split(guarded_body, (), frozenset(rule.loops)):
        body_edges = [condition for condition in needs(body) if condition.is_structural]
        ordered = list(dict.fromkeys([*loops, *edges, *body_edges, *required, *steps]))
        for piece in _by_distance(ordered, body):
            terms += [_finish(rule, *case) for case in _by_range(*piece, frozenset(rule.loops))]
        if len(terms) > _MOST_TERMS:
            raise fault(f"{rule} splits into more than {_MOST_TERMS} terms", rule.span, "write it with loops")
        in_range = [*known, *body_edges, *needs(rule.condition), *_conditions(steps)]
        is_written_apart = rule.kind != "forbid" and body.depends_on("variable", "continuous")
        if is_written_apart and not all(implies(in_range, c) for c in required if c.is_structural):
            message = f"at the edges, {rule} drops terms that are in range along with those that are not"
            warnings = [Diagnostic(message, rule.span, f"give each term its own {rule.kind}", "warning")]
    return terms, warnings


def _conditions(steps: Sequence[Step]) -> list[Expr]:
    """What holds inside these steps: each loop's index is in range, and each condition is true."""
    lists = (_inside(step) if isinstance(step, Loop) else [step] for step in steps)
    return [condition for conditions in lists for condition in conditions]


def _inside(loop: Loop) -> list[Expr]:
    """What holds of a loop's index. If it is below `max(n, 0)`, as along a slice, then it is below `n`."""
    index, extent = ex.index(loop.index), loop.extent
    is_clipped = extent.op == Op.MAXIMUM and ex.is_const(extent.args[1], 0)
    return range_conditions(index, extent) + ([ex.apply(Op.LESS, index, extent.args[0])] if is_clipped else [])


def _is_guard(expr: Expr) -> bool:
    return expr.op == Op.IF and expr.args[0].is_fixed


def _requirements(expr: Expr, counts: Callable[[Expr], bool], known: Sequence[Expr] = ()) -> list[Expr]:
    """What must hold for reads to be in range, and to be of labels that are given. `counts` picks the reads.

    A reduction needs no condition that follows from its range and what is `known`.
    """

    @functools.cache
    def visit(part: Expr, known: tuple[Expr, ...]) -> list[Expr]:
        if not part.depends_on(*_LABELS):
            return []
        inside = (*known, *_inside(Loop(part.data, part.args[0]))) if part.op in REDUCTIONS else known
        found = [visit(arg, inside if slot else known) for slot, arg in enumerate(part.args)]
        if _is_guard(part):
            common = [condition for condition in found[1] if condition in found[2]]
            then, otherwise = (ex.all_of([c for c in branch if c not in common]) for branch in found[1:])
            found = [found[0], common, [ex.choose(part.args[0], then, otherwise)]]
        elif part.op in REDUCTIONS:
            each = ex.all_of([c for c in found[1] if part.data in c.free and not implies(inside, c)])
            every = ex.cast(ex.reduce(Op.MIN, part.data, each, part.args[0]), "bool")
            found = [found[0], [c for c in found[1] if part.data not in c.free], [] if each is ex.TRUE else [every]]
        elif _reads_label(part) and counts(part):
            found += [_edge_conditions(arg) for arg in part.args if arg.is_structural]
            if part.data.role == "truth":
                found.append([is_given(part)])
        return [c for c in dict.fromkeys(c for conditions in found for c in conditions) if c is not ex.TRUE]

    return visit(expr, tuple(known))


def _reads_label(expr: Expr) -> bool:
    return expr.op == Op.VARIABLE or (expr.op == Op.READ and not expr.data.uses.isdisjoint(_LABELS))


def is_given(label: Expr) -> Expr:
    """The condition that a sample gives this label. A missing one is negative, or NaN if it is real."""
    return ex.apply(Op.EQUAL, label, label) if label.kind == "real" else ex.apply(Op.LESS_EQUAL, ex.ZERO, label)


def _edge_conditions(position: Expr) -> list[Expr]:
    """The conditions that the range checks within an index test."""
    if position.op not in (Op.WITHIN, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.NEGATIVE):
        return []
    inner = [condition for arg in position.args for condition in _edge_conditions(arg)]
    return inner + (range_conditions(*position.args) if position.op == Op.WITHIN else [])


def element_key(read: Expr) -> Any:
    """Equal for two reads of the same element."""
    return read.data, tuple(frozenset(linear(arg).items()) for arg in read.args)


def _scope(expr: Expr) -> set[Any]:
    return {element_key(part) for part in ex.parts(expr) if part.op == Op.VARIABLE}


def _split(expr: Expr, steps: tuple[Step, ...], bound: frozenset[Any]) -> Iterator[tuple[tuple[Step, ...], Expr]]:
    """Cuts the expression at sums and guards, and yields the steps and the body of each piece."""
    if ex.is_const(expr, 0):
        return
    opened = _as_sum(expr, set()) if expr.depends_on(*_LABELS) else None
    if opened is not None and opened.op == Op.ADD:
        for arg in opened.args:
            yield from _split(arg, steps, bound)
    elif opened is not None:
        inner = bound | {opened.data}
        given = _requirements(opened.args[1], lambda read: read.data.role == "truth" and opened.data in read.free)
        loop = Loop(opened.data, opened.args[0])
        yield from _split(opened.args[1], (*steps, loop, *(c for c in given if c.free <= inner)), inner)
    elif guard := _deciding_guard(expr, bound):
        for holds, step in ((ex.TRUE, guard), (ex.FALSE, ex.apply(Op.LOGICAL_NOT, guard))):
            if not step.is_structural or can_hold([*steps, step]):
                yield from _split(ex.rewrite(expr, {guard: holds}.get), (*steps, step), bound)
    elif picker := _picking_variable(expr, bound):  # y[z] is a term for each value of z
        value = Index(picker.data.name, picker.data.bound)
        chosen, inner = ex.rewrite(expr, {picker: ex.index(value)}.get), bound | {value}
        for inner_steps, body in _split(chosen, (*steps, Loop(value, value.extent)), inner):
            yield inner_steps, ex.choose(ex.apply(Op.EQUAL, picker, ex.index(value)), body, ex.ZERO)
    elif skipping := next((p for p in ex.parts(expr) if _must_unroll_early(p, bound)), None):
        yield from _split(ex.rewrite(expr, {skipping: ex.unrolled(skipping)}.get), steps, bound)
    else:
        yield steps, expr


def _picking_variable(expr: Expr, bound: frozenset[Any]) -> Expr | None:
    """A variable that says which element of another is read."""
    inside = (part for read in ex.parts(expr) if read.op == Op.VARIABLE for arg in read.args for part in ex.parts(arg))
    return next(
        (p for p in inside if p.op == Op.VARIABLE and p.free <= bound and all(a.is_fixed for a in p.args)), None
    )


def _must_unroll_early(expr: Expr, bound: frozenset[Any]) -> bool:
    """Whether it is a reduction whose guards decide the scope, so that it must be written out before splitting."""
    is_candidate = spans_variables(expr) and expr.free <= bound and can_unroll(expr)
    return is_candidate and skips_variables(expr) and (not is_countable(expr) or _is_clipped_window(expr, bound))


def _is_clipped_window(total: Expr, bound: frozenset[Any]) -> bool:
    """Whether a small sum slides along an axis, and its guards leave few cases, as `if d <= t` does for `y[t-d]`.

    Written out, it can lie on a chain, which running totals cannot.
    """
    if not is_small(total) or not _is_sliding_window(_distinct_reads(items := ex.unrolled(total))):
        return False
    # Inside a function, the sum is not split at its plus signs.
    cases = list(itertools.islice(_split(ex.apply(Op.ABS, items), (), bound), _MOST_CASES + 1))
    conditions = [step for steps, _ in cases for step in steps]
    return len(cases) <= _MOST_CASES and all(isinstance(c, Expr) and c.is_structural for c in conditions)


def _distinct_reads(expr: Expr) -> list[Expr]:
    return list({element_key(part): part for part in ex.parts(expr) if part.op == Op.VARIABLE}.values())


def _is_sliding_window(reads: Sequence[Expr]) -> bool:
    return all(read.free for read in reads) and (len(reads) < 2 or lags_along_axis(reads) is not None)


def _as_sum(expr: Expr, tried: set[Expr]) -> Expr | None:
    """The expression as an `add` or a `sum` whose parts belong in different terms, if it is one.

    `tried` collects the expressions that are not.
    """
    if expr in tried:
        return None
    op, args = expr.op, expr.args
    if op in (Op.ADD, Op.SUBTRACT):
        return ex.node(Op.ADD, expr.kind, args[0], args[1] if op == Op.ADD else ex.apply(Op.NEGATIVE, args[1]))
    if op == Op.SUM:
        # As in dot(v @ U, h @ V), a sum may only hold others that no table could.
        is_split = spans_variables(expr) or _spans_real_labels(expr) or any(map(_is_too_long, ex.parts(expr)))
        return expr if is_split else None
    if op == Op.IF and _has_separate_constraints(expr):
        return ex.node(Op.ADD, expr.kind, ex.choose(args[0], ex.INF, ex.ZERO), args[2])
    if op == Op.POWER and ex.is_const(args[1], 2) and any(map(_is_unwieldy, ex.parts(args[0]))):
        return _as_sum(ex.apply(Op.MULTIPLY, args[0], args[0]), tried)
    linear_slots = {Op.NEGATIVE: [0], Op.TO_REAL: [0], Op.DIVIDE: [0], Op.MULTIPLY: [0, 1]}.get(op, [])
    for slot in linear_slots:
        inner = _as_sum(args[slot], tried) if args[slot].depends_on("variable") else None
        if inner is None:
            continue

        def around(part: Expr, slot: int = slot) -> Expr:
            return ex.rebuild(expr, (*args[:slot], part, *args[slot + 1 :]))

        if inner.op == Op.SUM:
            axis = inner.data.fresh()  # the other operand may hold the same sum
            body = ex.substitute(inner.args[1], {inner.data: ex.index(axis)})
            return ex.reduce(Op.SUM, axis, around(body), inner.args[0])
        # Multiplying out costs digits and can turn inf into NaN, so do it only where it narrows a wide scope.
        if not _is_local(expr) or any(map(spans_variables, ex.parts(inner))):
            return ex.node(Op.ADD, expr.kind, *map(around, inner.args))
    tried.add(expr)  # in vain; a part may be shared many times over
    return None


def _has_separate_constraints(choice: Expr) -> bool:
    """Whether an `if` forbids `a or b`, and each of those has a narrower scope than both together."""
    first, then, second = choice.args
    if then is not ex.INF or not _is_constraint(second) or _is_local(choice):
        return False
    # The first may protect a read in the second.
    has_check = any(part.op in (Op.WITHIN, Op.ENSURE) and not part.is_structural for part in ex.parts(second))
    return not (has_check or has_risk(second)) and _scope(choice) not in (_scope(first), _scope(second))


def _is_constraint(expr: Expr) -> bool:
    """Whether its only values are 0 and inf."""
    return all(map(_is_constraint, expr.args[1:])) if expr.op == Op.IF else expr is ex.INF or ex.is_const(expr, 0)


def _spans_real_labels(total: Expr) -> bool:
    """Whether the sum runs over given real labels. It is then split, so that a missing one drops only its term."""
    reads = (part for part in ex.parts(total) if part.op == Op.READ and part.data.role == "truth")
    return any(read.kind == "real" and total.data in read.free for read in reads)


def _is_unwieldy(expr: Expr) -> bool:
    """Whether it is a reduction over variables that fits neither a small table nor a chain of running totals."""
    return spans_variables(expr) and not is_small(expr) and not is_countable(expr)


def _is_too_long(expr: Expr) -> bool:
    """Whether it is unwieldy, and too long to write out as well."""
    return _is_unwieldy(expr) and not can_unroll(expr)


def _is_local(expr: Expr) -> bool:
    """Whether it reads one variable, or two neighbours in an array."""
    reads = _distinct_reads(expr)
    return len(reads) < 2 or (len(reads) == 2 and neighbour_step(*reads) is not None)


def _deciding_guard(expr: Expr, bound: frozenset[Any]) -> Expr | None:
    """The outermost guard that decides between tables, or whether a variable is read."""
    if _is_guard(expr):
        return expr.args[0]

    @functools.cache
    def always_read(part: Expr) -> frozenset[Any]:
        if _is_guard(part) and part.args[0].free <= bound:
            return always_read(part.args[1]) & always_read(part.args[2])
        keys = [element_key(part)] if part.op == Op.VARIABLE else []
        return frozenset(keys).union(*map(always_read, part.args))

    doubtful = _scope(expr) - always_read(expr)
    guards = (p for p in ex.parts(expr) if _is_guard(p) and p.args[0].free <= bound and _scope(p) & doubtful)
    return next((guard.args[0] for guard in guards), None)


def written_out(steps: Sequence[Step], loops: Sequence[Loop]) -> Iterator[tuple[list[Step], dict[Index, Expr]]]:
    """For each turn of these loops of constant length that may have an instance: its steps, and the indices' values.

    The loops stay, with bounds that leave one turn, so that an instance keeps its indices.
    """
    for turns in itertools.product(*(range(loop.extent.data) for loop in loops)):
        values = {loop.index: ex.const(turn) for loop, turn in zip(loops, turns, strict=True)}
        inner: list[Step] = []
        for loop in loops:
            index, turn = ex.index(loop.index), values[loop.index]
            inner += [loop, ex.apply(Op.LESS_EQUAL, turn, index), ex.apply(Op.LESS_EQUAL, index, turn)]
        for step in steps:
            if not isinstance(step, Loop):
                inner.append(ex.substitute(step, values))
            elif step.index not in values:
                inner.append(Loop(step.index, ex.substitute(step.extent, values)))
        if ex.FALSE not in inner and can_hold(inner):
            yield [step for step in inner if step is not ex.TRUE], values


def with_instances_merged(term: Term) -> Term:
    """The term with a sum in place of each short loop that leaves its scope the same; or else the term itself.

    So `factor f for d in 10: g(x[d], z)` has one table over z, as `factor f: sum(g(x[d], z) for d in 10)` does.
    """
    if not term.body.depends_on("param"):  # a sum over the data alone would lose the energy its native form
        return term
    turns = 1
    for loop in reversed([step for step in term.steps if isinstance(step, Loop) and step.extent.op == Op.CONST]):
        others = tuple(step for step in term.steps if step is not loop)
        readers = [*term.scope, *(step.extent if isinstance(step, Loop) else step for step in others)]
        is_short = 0 < turns * loop.extent.data <= _MOST_MERGED
        if term.scope and not term.totals and is_short and not any(loop.index in each.free for each in readers):
            body, turns = ex.reduce(Op.SUM, loop.index, term.body, loop.extent), turns * loop.extent.data
            term = dataclasses.replace(term, steps=others, body=body)
    return term


def can_hold(steps: Sequence[Step]) -> bool:
    """False only if the steps have no instance, whatever the sizes and the data."""
    return is_possible(_conditions(steps))


def _by_distance(steps: list[Step], body: Expr) -> list[tuple[list[Step], Expr]]:
    """A piece for each turn of a short loop that sets the distances within a sliding window, as d does in
    `A[d, y[t-d], y[t]]`. Each piece then has a window of one shape, and often a table that its instances share."""
    reads = _distinct_reads(body)
    if len({read.data for read in reads}) != 1 or len(reads) < 2 or lags_along_axis(reads):
        return [(steps, body)]
    for loop in (step for step in steps if isinstance(step, Loop) and step.extent.op == Op.CONST):
        if not 0 < loop.extent.data <= _MOST_DISTANCES:
            continue
        pieces = [(inner, ex.substitute(body, values)) for inner, values in written_out(steps, [loop])]
        if pieces and all(_is_sliding_window(_distinct_reads(piece)) for _, piece in pieces):
            return pieces
    return [(steps, body)]


def _by_range(steps: list[Step], body: Expr, loops: frozenset[Any]) -> Iterator[tuple[list[Step], Expr]]:
    """Take a variable out of the scope where it is out of range. An instance exists there only if a guard
    inside a comprehension skips the read."""
    known = _conditions(steps)
    for read in (part for part in ex.parts(body) if part.op == Op.VARIABLE and part.free <= loops):
        inside = [c for arg in read.args if arg.is_structural for c in _edge_conditions(arg)]
        if not all(condition in known or implies(known, condition) for condition in inside):
            yield from _by_range([*steps, *inside], body, loops)
            outside = ex.apply(Op.LOGICAL_NOT, ex.all_of(inside))
            yield from _by_range([*steps, outside], ex.rewrite(body, {read: ex.ZERO}.get), loops)
            return
    yield steps, body


def _finish(rule: Rule, steps: list[Step], body: Expr, is_summand: bool = False) -> Term:
    """The term for one piece. Long sums of integers become `Total`s, short reductions are unrolled, and range checks
    that always pass are dropped. A summand of a total has integer values, and no totals of its own.
    """
    known, bound = _conditions(steps), frozenset(step.index for step in steps if isinstance(step, Loop))
    elements: dict[Any, Expr] = {}
    sums: dict[Expr, Expr] = {}  # each with the read that stands for it

    def tidy(part: Expr) -> Expr | None:
        if spans_variables(part):
            is_long = not is_small(part) or skips_variables(part)
            if is_long and is_countable(part) and part.free <= bound and not is_summand:
                return sums.setdefault(part, ex.read(Stored("latent", "total", (), "int")))
        if part.op in REDUCTIONS and can_unroll(part):
            inner = (other for other in ex.parts(part) if other is part or part.data in other.free)
            if any(map(spans_variables, inner)):
                return ex.rewrite(ex.unrolled(part), tidy)
        if part.op == Op.WITHIN and part.is_structural and all(implies(known, c) for c in range_conditions(*part.args)):
            return ex.rewrite(part.args[0], tidy)
        if part.op == Op.VARIABLE:
            read = ex.rebuild(part, tuple(ex.rewrite(arg, tidy) for arg in part.args))
            return elements.setdefault(element_key(read), read)
        return None

    body = ex.cast(ex.rewrite(body, tidy), "int" if is_summand else "real")
    totals = []
    for long_sum, read in sums.items():
        summands = [
            _finish(rule, [*steps, *inner_steps, *nonzero_conditions(part)], part, is_summand=True)
            for inner_steps, part in _split(long_sum, (), bound)
        ]
        totals.append(Total(read, tuple(summands), modulus_of(read, body)))
    scope = tuple(part for part in ex.parts(body) if part.op == Op.VARIABLE and part not in sums.values())
    return Term(rule, tuple(steps), scope, body, tuple(totals))
