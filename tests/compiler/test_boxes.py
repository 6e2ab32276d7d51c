"""Ranges in place of conditions, against listing every turn of the loops."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from ebmdsl.compiler.operations import COMPARISONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.boxes import Range, box_of, with_ranges
from ebmdsl.compiler.semantics.graph import Loop

T, N = (ex.node(Op.SIZE, "int", data=name) for name in "TN")


def value(expr, known):
    if expr in known or expr.op == Op.CONST:
        return known.get(expr, expr.data)
    if expr.op == Op.IF:
        return value(expr.args[1 if value(expr.args[0], known) else 2], known)
    return ex.fold(expr.op, [value(arg, known) for arg in expr.args])


def listed(steps, known):
    """Each instance's indices, in order."""
    if not steps:
        return [[*known.values()]]
    step, *rest = steps
    if not isinstance(step, Loop | Range):
        return listed(rest, known) if value(step, known) else []
    start = value(step.start, known) if isinstance(step, Range) else 0
    turns = range(start, start + value(step.extent, known))
    return [instance for turn in turns for instance in listed(rest, known | {ex.index(step.index): turn})]


@st.composite
def affine(draw, atoms):
    total = ex.const(draw(st.integers(-2, 3)))
    for atom in draw(st.lists(st.sampled_from(atoms), max_size=2)):
        multiple = ex.const(draw(st.sampled_from([1, 1, 1, -1, -1, 2])))
        total = ex.apply(Op.ADD, total, ex.apply(Op.MULTIPLY, multiple, atom))
    return total


@st.composite
def conditions(draw, atoms):
    test = ex.apply(draw(st.sampled_from([*COMPARISONS, Op.LESS, Op.LESS_EQUAL])), *(draw(affine(atoms)) for _ in "ab"))
    return ex.apply(Op.LOGICAL_NOT, test) if draw(st.booleans()) else test


@st.composite
def loops_and_conditions(draw):
    steps, atoms = [], [T, N]
    for name in "ijk"[: draw(st.integers(1, 3))]:
        extent = draw(st.sampled_from([T, N, ex.const(3)]) | affine(atoms))
        steps.append(Loop(ex.Index(name, extent), extent))
        atoms = [ex.index(steps[-1].index), *atoms]
        steps += draw(st.lists(st.lists(conditions(atoms), min_size=1, max_size=2).map(ex.all_of), max_size=2))
    return steps


@settings(max_examples=150)
@given(loops_and_conditions())
def test_ranges_leave_the_same_instances_in_the_same_order(steps):
    narrowed, box = with_ranges(steps), box_of(steps)
    for sizes in itertools.product([0, 1, 4], [0, 3]):
        known = dict(zip((T, N), sizes, strict=True))
        expected = listed(steps, known)
        assert listed(narrowed, known) == expected
        if box is not None:
            ranges = [range(value(each.start, known), value(each.stop, known)) for each in box]
            assert [[*sizes, *indices] for indices in itertools.product(*ranges)] == expected


def test_a_bound_stays_a_condition_after_a_read_that_may_fail():
    loop = Loop(ex.Index("t", T), T)
    t, data = ex.index(loop.index), ex.Stored("input", "k", (ex.Index("n", N),), "int")
    bound, test = ex.apply(Op.LESS, ex.ZERO, t), ex.cast(ex.read(data, ex.within(t, N, "", "")), "bool")
    assert with_ranges([loop, test, bound]) == [Range(loop.index, ex.ZERO, T), test, bound]
    assert with_ranges([loop, bound, test]) == [Range(loop.index, ex.ONE, T), test]
