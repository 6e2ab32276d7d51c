"""Which entries of sparse parameters a term reads, as an expression whose gradient shows them.

A sparse parameter stores only the entries that the training data reads. The sum of all reads has a gradient at just
those.
"""

import dataclasses
import functools
from collections.abc import Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Term


def sparse_read_terms(terms: Sequence[Term]) -> list[Term]:
    """Terms that add up every read that is made. Under the given labels, an entry with a gradient exists."""
    return [dataclasses.replace(term, body=read) for term in terms for read in _reads(term.body)]


def sum_of_reads(body: Expr) -> Expr:
    """The same for a table of a lattice."""
    return ex.total(_reads(body), ex.const(0.0))


def _reads(body: Expr) -> list[Expr]:
    """An expression for each read of a sparse parameter, within the sums and conditions that surround it."""

    @functools.cache
    def visit(expr: Expr) -> list[Expr]:
        if not expr.depends_on("param"):
            return []
        if expr.op == Op.READ and expr.data.role == "let":
            return visit(ex.let_body(expr))
        if expr.op == Op.READ and expr.data.is_sparse_parameter:
            return [expr]
        if expr.op in ex.BINDERS:
            features = ex.feature_factor(expr)
            present = ex.read(_presence(features.data), *features.args) if features else ex.ONE
            bodies = [ex.apply(Op.MULTIPLY, present, read) for read in visit(expr.args[1])]
            return [ex.reduce(Op.SUM, expr.data, body, expr.args[0]) for body in bodies]
        if expr.op == Op.IF and not expr.args[0].depends_on("param", "continuous"):
            condition, then, otherwise = expr.args
            found = [ex.choose(condition, read, ex.ZERO) for read in visit(then)]
            return found + [ex.choose(condition, ex.ZERO, read) for read in visit(otherwise)]
        return list(dict.fromkeys(read for arg in expr.args for read in visit(arg)))

    return visit(body)


def _presence(features: ex.Stored) -> ex.Stored:
    """The same features, with the value 1 wherever one is there."""
    return dataclasses.replace(features, role="presence")
