"""The outputs and latents whose elements a lattice's arcs give their values with `sets`, and their defaults."""

from collections.abc import Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.arrays import position_on
from ebmdsl.compiler.semantics.declarations import forbid_reading
from ebmdsl.compiler.semantics.evaluate import Scope, evaluate
from ebmdsl.compiler.semantics.expr import Index
from ebmdsl.compiler.semantics.lattice.checked import Assigned
from ebmdsl.compiler.semantics.values import Value
from ebmdsl.compiler.syntax import tree
from ebmdsl.errors import Diagnostic, did_you_mean, fault


def _targets(lattice: tree.Lattice) -> list[tree.Name]:
    """The names that stand after `sets`, at each place where they do."""
    names = []
    for element in (assignment.element for clause in lattice.clauses for assignment in clause.sets):
        while isinstance(element, tree.Subscript):
            element = element.array
        if isinstance(element, tree.Name):
            names.append(element)
    return names


def names_set(lattice: tree.Lattice) -> set[str]:
    """The names that stand after `sets`."""
    return {name.text for name in _targets(lattice)}


def stray_targets(lattice: tree.Lattice, variables: Sequence[str]) -> list[Diagnostic]:
    """Errors for the names after `sets` that are none of these outputs and latents."""
    problem = "only a discrete output or latent can be set, and '{}' is none"
    return [
        Diagnostic(problem.format(name.text), name.span, did_you_mean(name.text, variables))
        for name in _targets(lattice)
        if name.text not in variables
    ]


def stray_defaults(statements: Sequence[tree.Node]) -> list[Diagnostic]:
    """Errors for the defaults of inputs, and of variables that no arc sets."""
    if any(isinstance(statement, tree.Broken) for statement in statements):  # which may be the lattice
        return []
    are_set = {name for statement in statements if isinstance(statement, tree.Lattice) for name in names_set(statement)}
    problem = "only an output or latent that a lattice sets has a default"
    return [
        Diagnostic(problem, node.default.span, "it is the value of the elements that no 'sets' reaches")
        for node in statements
        if isinstance(node, tree.Variable) and node.default and (node.role == "input" or node.name.text not in are_set)
    ]


def assigned_variable(node: tree.Variable, scope: Scope) -> Assigned:
    """The variable, with its default as a position among its values."""
    name, value = node.name.text, scope.find(node.name)
    assert isinstance(value, Value)
    if value.body.op != Op.VARIABLE:
        raise fault(f"a lattice sets only discrete values, and the {node.role} '{name}' is real", node.span)
    variable = value.body.data
    if node.default is None:
        return Assigned(variable, None)
    default = evaluate(node.default, scope)
    uses = ["variable", "truth", "query", "param", "input"]
    forbid_reading(default.value.body, uses, "a default", default.span, "it may read constants and sizes")
    place = position_on(Index(name, variable.bound, value.type), default, f"the default of '{name}'")
    has_elements = ex.all_of([ex.apply(Op.LESS, ex.ZERO, axis.extent) for axis in variable.axes])
    return Assigned(variable, ex.choose(has_elements, place, ex.ZERO) if place.depends_on("check") else place)
