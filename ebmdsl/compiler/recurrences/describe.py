"""What `check` says about a generated recurrence."""

import collections
import math
from collections.abc import Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.layout import Layout
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Index

_MOST_MONOMIALS = 3


def summary(layout: Layout) -> tuple[str, ...]:
    """Some sentences on the order of its loops, its cost and its memory."""
    system = layout.recurrence.system
    order = ", then ".join(f"{axis.name} {'up' if sign > 0 else 'down'}" for axis, sign in system.cell)
    costs = collections.Counter[tuple[str, ...]]()
    for equation in system.equations:
        for term in equation.terms:
            number, names = _monomial([*equation.item.axes, *term.loops])
            costs[names] += number
    largest = sorted(costs, key=lambda names: (-len(names), names))[:_MOST_MONOMIALS]
    cost = " + ".join(_written(costs[names], names) for names in largest) or "0"
    rows = "one value" if layout.window == 1 else f"the last {layout.window} values"
    memory = f"{rows} of {layout.row.name}" if layout.window else "every state"
    products = []
    if layout.recurrence.rules.given:
        axis = layout.recurrence.label_axis
        where = f"takes the place of {axis.name}" if axis else "is one more axis"
        products.append(f"For a given '{layout.recurrence.rules.given.name}', the position in it {where}.")
    return (
        f"Large work lists no arcs. It runs as a generated recurrence, with {order}.",
        f"That takes at most about {cost} steps, and for energies alone it keeps {memory}.",
        *products,
    )


def _monomial(indices: Sequence[Index]) -> tuple[int, tuple[str, ...]]:
    """The product of the constant lengths, and the name of the size that decides each of the others."""
    number = math.prod(index.extent.data for index in indices if index.extent.op == Op.CONST)
    named = (Op.SIZE, Op.EXTENT, Op.LABEL_COUNT)
    varying = [index for index in indices if index.extent.op != Op.CONST]
    return number, tuple(sorted(next((p.data for p in ex.parts(i.extent) if p.op in named), i.name) for i in varying))


def _written(number: int, names: Sequence[str]) -> str:
    powers = [name if power == 1 else f"{name}^{power}" for name, power in collections.Counter(names).items()]
    return " ".join([f"{number:,}", *powers] if number != 1 or not powers else powers)
