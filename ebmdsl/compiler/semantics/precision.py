"""What a model's expressions alone say about whether float32 serves it; see backends/precision.py for the rest."""

from collections.abc import Iterator

import numpy as np

from ebmdsl.backends.precision import LARGEST_RATIO, finite_range, magnitude
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.compiler.semantics.segment_sums import with_differences
from ebmdsl.data.sparse_matrix import stored_entries


def needs_float64(graph: Graph) -> bool:
    """Whether the model always computes in float64: it has a large constant, has a step that magnifies rounding,
    or has real variables and no net.

    Systems of equations and integrals over real variables lose many digits, and only nets gain much from float32.
    """
    if graph.schema.continuous and not graph.schema.has_nets:
        return True
    if graph.lattice and with_differences(graph.lattice.rules) is not graph.lattice.rules:
        return True
    return any(_is_large_constant(part) or _magnifies_rounding(part) for part in _parts(graph))


def numeric_fields(graph: Graph) -> tuple[str, ...]:
    """The inputs and outputs whose values enter real arithmetic; not integers that only index or are compared."""
    stack = [part.args[0] for part in _parts(graph) if part.op == Op.TO_REAL]
    converted: set[Expr] = set()
    while stack:
        if (part := stack.pop()).kind == "int" and part not in converted:
            converted.add(part)
            stack += part.args if part.op != Op.READ else [part.data.content] if part.data.role == "let" else []
    names = {part.data.name for part in converted if part.op == Op.READ and part.data.role == "input"}
    fields = graph.schema.with_role("input", "output")
    return tuple(f.name for f in fields if f.kind in ("real", "features") or (f.kind == "int" and f.name in names))


def _parts(graph: Graph) -> Iterator[Expr]:
    bodies = [term.body for term in (*graph.terms, *graph.cost_terms)]
    bodies += [table.body for table in graph.lattice.tables] if graph.lattice else []
    return (part for body in bodies for part in ex.parts(body, into_lets=True))


def _magnifies_rounding(part: Expr) -> bool:
    """As log(1 - sigmoid(x)) does, which has no digit left in float32 at x = 16; or an ill-conditioned matrix."""
    if part.op in (Op.INVERSE, Op.LOGDET):
        return True
    operands = {Op.LOG: part.args, Op.DIVIDE: part.args[1:]}.get(part.op, ())
    return any(map(_may_cancel, operands))


def _may_cancel(operand: Expr) -> bool:
    """Whether it is a difference of numbers that have been rounded already."""
    if operand.op == Op.READ and operand.data.role == "let":
        return _may_cancel(operand.data.content)
    if operand.op == Op.SUBTRACT:
        return any(arg.op not in (Op.CONST, Op.READ) or arg.depends_on("param") for arg in operand.args)
    return operand.op in (Op.ADD, Op.MULTIPLY, Op.MAXIMUM) and any(map(_may_cancel, operand.args))


def _is_large_constant(part: Expr) -> bool:
    if part.kind != "real" or not (
        part.op == Op.CONST or (part.op == Op.READ and part.data.role in ("const", "literal"))
    ):
        return False
    values = np.asarray(part.data if part.op == Op.CONST else stored_entries(part.data.content))
    return magnitude(*finite_range(values)) > LARGEST_RATIO


def may_overflow(body: Expr) -> bool:
    """Whether moderate operands can give inf or NaN in float32 and a number in float64, as in log(exp(x))."""
    return any(
        part.op in (Op.EXP, Op.LOG) or (part.op in (Op.DIVIDE, Op.POWER) and part.args[1].op != Op.CONST)
        for part in ex.parts(body, into_lets=True)
    )
