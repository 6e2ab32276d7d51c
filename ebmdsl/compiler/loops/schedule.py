"""How a nest runs on the CPU: the order of its loops, and which index goes along the lanes of a SIMD vector.

Any loop can be vectorised, also one with further loops inside it. An expression that depends on the vector's index is
then a vector. It has a *vector form* if it is arithmetic on real numbers, or a read of consecutive ones; any other is
computed a lane at a time. A rough count of instructions picks the index for which least of that is needed.
"""

import math
from collections.abc import Iterable, Mapping

from ebmdsl.compiler.loops.nest import Nest
from ebmdsl.compiler.operations import COMPARISONS, TRANSCENDENTAL, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import linear
from ebmdsl.compiler.semantics.expr import Expr, Index

LANES = 8  # the usual number; the generated source is right for any
_USUAL_LENGTH = 24  # of a loop whose length is not a constant
_TRANSCENDENTAL_COST, _SUM_OF_LANES_COST, _LANE_COST, _PACKING_COST = 20, 6, 2, 24
_BY_LANES = {Op.SIN, Op.COS, Op.FLOOR_DIVIDE, Op.MOD, Op.POWER}
# More vectors than this at a time would spill registers.
_MOST_COPIES = 4
# A larger body keeps the processor busy by itself, and its copies would only lengthen the build.
_MOST_COPIED_OPERATIONS = 48


def step_of(position: Expr, index: Index) -> int:
    """1 or -1 if an integer goes up or down by exactly 1 with the index, and otherwise 0."""
    form = linear(position)
    step = form.pop(ex.index(index), 0)
    return step if abs(step) == 1 and not any(index in atom.free for atom in form) else 0


def is_contiguous(indices: tuple[Expr, ...], index: Index) -> bool:
    """Whether the entries of an array that these indices pick lie side by side as the index goes up."""
    if not indices or any(index in position.free for position in indices[:-1]):
        return False
    step = step_of(indices[-1], index)
    return step == 1 or (step == -1 and indices[-1].op == Op.WITHIN)


def has_vector_form(expr: Expr, index: Index) -> bool:
    """Whether the outermost operation of an expression that depends on the index can work on whole vectors."""
    op, args = expr.op, expr.args
    if op == Op.READ:
        return expr.kind == "real" and is_contiguous(args, index)
    if op in COMPARISONS and args[0].kind == "int":
        return any(step_of(a, index) == 1 and index not in b.free for a, b in (args, args[::-1]))
    if op in (Op.SUM, Op.MIN):
        return expr.kind == "real" and index not in args[0].free
    if op == Op.TO_REAL:
        return args[0].kind == "bool"
    return expr.kind != "int" and op != Op.WITHIN and (op not in _BY_LANES or is_square(expr))


def is_square(expr: Expr) -> bool:
    """Whether it is x ** 2."""
    return expr.op == Op.POWER and ex.is_const(expr.args[1], 2)


def loop_order(nest: Nest) -> tuple[Index, ...]:
    """The loops, outermost first.

    A loop that picks a part of an array which all samples share goes outside the samples, so that the part stays in the
    cache. That is worth it only if each turn does a whole inner loop's work on the part.
    """
    if nest.box is None or nest.loops[1].extent.free:
        return nest.loops
    sample, first, *rest = nest.loops
    reads = [part for part in ex.parts(nest.value) if part.op == Op.READ]
    arrays = [(read.data, read.args) for read in reads] + [(nest.result, nest.target)] * nest.accumulates
    picks_a_slab = any(len(array.axes) > 2 and any(i.free == {first} for i in at) for array, at in arrays)
    return (first, sample, *rest) if picks_a_slab else nest.loops


def vector_candidates(nest: Nest) -> list[Index]:
    """The loops that could be vectorised, innermost first. Of a box's loops, only the last runs along the rows."""
    loops = nest.loops[nest.box.depth if nest.box else 0 :] if nest.result.kind == "real" else ()
    return [index for index in reversed(loops) if not any(index in other.extent.free for other in nest.loops)]


def vector_index(nest: Nest) -> Index | None:
    """The loop of the nest that is best vectorised; None if all are best left scalar."""
    return min([None, *vector_candidates(nest)], key=lambda index: _nest_cost(nest, index))


def nest_cost(nest: Nest) -> float:
    """A rough count of the instructions that the nest takes, with its best vector index."""
    return _nest_cost(nest, vector_index(nest))


def _nest_cost(nest: Nest, index: Index | None) -> float:
    turns, total = {}, 1.0
    for loop in loop_order(nest):
        total = turns[loop] = total * _turns(loop, loop is index)
    is_whole = index is None or is_contiguous(nest.target, index)
    return total * (1 if is_whole else _LANE_COST * LANES) + _cost([nest.value], turns, index)


def vectorises(reduction: Expr) -> bool:
    """Whether a reduction that gives one number is best computed with its own index along the lanes."""
    return reduction.kind == "real" and _reduction_cost(reduction, True) < _reduction_cost(reduction, False)


def copies(index: Index, body: Expr, is_reduction: bool = False) -> int:
    """How many vectors a turn of a vectorised loop takes. If it `is_reduction`, each has a running result.

    A short loop takes all at once, so that the length of its tail is a constant. In a longer one, several vectors share
    the scalar work of any inner loops, and their sums do not wait for each other.
    """
    parts = [part for part in ex.parts(body) if index in part.free]
    is_small = len(parts) <= _MOST_COPIED_OPERATIONS and not any(part.op in TRANSCENDENTAL for part in parts)
    if index.extent.op == Op.CONST and index.extent.data <= (_MOST_COPIES if is_small else 1) * LANES:
        return max(1, math.ceil(index.extent.data / LANES))
    return 2 if is_small and (is_reduction or any(part.op in (Op.SUM, Op.MIN) for part in parts)) else 1


def usual_length(index: Index) -> int:
    """A loop's length if that is a constant, and otherwise a guess."""
    return max(1, index.extent.data) if index.extent.op == Op.CONST else _USUAL_LENGTH


def _turns(index: Index, is_vector: bool) -> float:
    return math.ceil(usual_length(index) / (LANES if is_vector else 1))


def _reduction_cost(reduction: Expr, is_vector: bool) -> float:
    index, turns = reduction.data, _turns(reduction.data, is_vector)
    body = _cost([reduction.args[1]], {index: turns}, index if is_vector else None)
    return body + turns * (1 if is_vector else 2) + _SUM_OF_LANES_COST * is_vector


def _cost(roots: Iterable[Expr], turns: Mapping[Index, float], index: Index | None, repeats: int = 1) -> float:
    """The instructions for some expressions. `turns` says how often the body of each loop runs in all.

    What depends on `index` is a vector, unless it is computed for each of `repeats` lanes. What depends on no loop in
    `turns` is free, since it is computed outside them.
    """
    total, seen, stack = 0.0, set[Expr](), list(roots)
    while stack:
        expr = stack.pop()
        runs = max((turns[free] for free in expr.free if free in turns), default=0)
        if expr in seen or not runs or expr.op == Op.INDEX:
            continue
        seen.add(expr)
        varies = index in expr.free
        if varies and index is not None and repeats == 1 and not has_vector_form(expr, index):
            total += _cost([expr], turns, index, LANES) + runs * _PACKING_COST
        elif expr.op in (Op.SUM, Op.MIN) and varies and repeats == 1:
            inner = runs * _turns(expr.data, False)
            total += inner + _cost([expr.args[1]], {**turns, expr.data: inner}, index)
        elif expr.op in (Op.SUM, Op.MIN):
            choices = (False, True) if expr.kind == "real" else (False,)
            total += runs * (repeats if varies else 1) * min(_reduction_cost(expr, choice) for choice in choices)
        else:
            is_slow = expr.op in TRANSCENDENTAL or (expr.op in _BY_LANES and not is_square(expr))
            total += runs * (repeats if varies else 1) * (_TRANSCENDENTAL_COST if is_slow else 1)
            is_address = varies and repeats == 1 and expr.args and expr.args[0].kind == "int"
            stack += () if is_address else expr.args
    return total
