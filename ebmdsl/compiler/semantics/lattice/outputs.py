"""Outputs that a lattice spells: `sequence[D]` and `spans[Kind]`.

Such an output is made of the labels that the arcs of a path emit. Spans are stored as a BIO tag for each token.
"""

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics.declarations import MOST_LABELS, sample_axes
from ebmdsl.compiler.semantics.evaluate import Scope, evaluate
from ebmdsl.compiler.semantics.expr import Index
from ebmdsl.compiler.semantics.values import Argument, Spelled, axis_of, label_count
from ebmdsl.compiler.syntax import tree
from ebmdsl.errors import fault
from ebmdsl.program.schema import Domain, Extent, Field, tags_for


def spelled_as(node: tree.Variable) -> str | None:
    """The word "sequence" or "spans" if the variable has such a type, and otherwise None."""
    written = node.type
    word = written.array.text if isinstance(written, tree.Subscript) and isinstance(written.array, tree.Name) else None
    return word if word in ("sequence", "spans") else None


def alphabet_of(argument: Argument) -> Index:
    """An axis over the labels of a domain, or over a constant number of them."""
    axis = axis_of(argument)
    if axis.type and axis.type.domain:
        return Index("label", label_count(axis.type.domain), axis.type)
    if axis.extent.op != Op.CONST or not 0 < axis.extent.data <= MOST_LABELS:
        raise argument.wrong(f"a domain, or a constant whole number from 1 to {MOST_LABELS}")
    return axis


def name_of(alphabet: Index) -> Extent:
    """The alphabet's domain by name, or else its size."""
    extent: Extent = alphabet.type.name if alphabet.type and alphabet.type.domain else alphabet.extent.data
    return extent


def spelled_output(node: tree.Variable, scope: Scope) -> tuple[Spelled, Field, Domain | None]:
    """The output's meaning and field, and for spans the domain of the tags in which they are stored."""
    name, kind, written = node.name.text, spelled_as(node), node.type
    assert isinstance(written, tree.Subscript)
    if node.role != "output":
        raise fault(f"only an output can be {kind}[...]", written.span, "an input is an array, as in word[U] : Letter")
    if len(written.indices) != 1:
        raise fault(f"{kind}[...] takes one domain", written.span)
    alphabet, axes = alphabet_of(evaluate(written.indices[0], scope)), sample_axes(node.axes, scope)
    values, domain = name_of(alphabet), alphabet.type.domain if alphabet.type else None
    if kind == "sequence":
        if axes:
            raise fault("a sequence has a length of its own, and no axes", node.axes[0].span, f"output {name} : ...")
        field = Field(name, "output", "label" if domain else "index", (f"len({name})",), values, is_sequence=True)
        return Spelled(alphabet, None), field, None
    if len(axes) != 1:
        raise fault("spans lie along one axis", node.name.span, f"as in: output {name}[T] : {written.span.text}")
    if domain is None:
        raise fault("the kinds of spans are a domain", written.indices[0].span, "as in: domain Kind = {NP, VP}")
    tags = Domain(f"tags({domain.name})", domain.values and tags_for(domain.values), tags_of=domain.name)
    return Spelled(alphabet, axes[0]), Field(name, "output", "label", (axes[0].extent.data,), tags.name), tags
