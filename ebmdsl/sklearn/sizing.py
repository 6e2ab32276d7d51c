"""The constants of a model that its training data can set: the number of columns, and the number of classes."""

import functools
from dataclasses import dataclass

from ebmdsl.compiler.syntax import tree
from ebmdsl.compiler.syntax.parser import parse_model
from ebmdsl.errors import Source


@dataclass(frozen=True)
class SizeConstants:
    """The names of the constants that `fit` may set from X and y; None where the model has no such constant."""

    width: str | None  # the `inputs` of a lone `input x : real[inputs]`
    classes: str | None  # the `classes` of a lone `output y : Class`, with `domain Class = classes`
    open_source: Source  # the source with `auto` in that domain, so that its labels come from the data
    without_default: frozenset[str]  # those of the two constants that the source gives no value


@functools.lru_cache(maxsize=16)
def size_constants(source: Source) -> SizeConstants:
    """Find those constants in a model's source. Only one that is a plain number, or has no default, counts."""
    statements, _ = parse_model(source)
    defaults = {node.name.text: node.value for node in statements if isinstance(node, tree.Const)}
    domains = {node.name.text: node.values for node in statements if isinstance(node, tree.Domain)}

    def lone_type(role: str) -> tree.Node | None:
        found = [node for node in statements if isinstance(node, tree.Variable) and node.role == role]
        return found[0].type if len(found) == 1 and not found[0].axes else None

    def values_of(node: tree.Node | None) -> tree.Node | None:
        return domains.get(node.text) if isinstance(node, tree.Name) else None

    def constant(node: tree.Node | None) -> str | None:
        is_plain = isinstance(node, tree.Name) and isinstance(defaults.get(node.text, node), tree.Literal | None)
        return node.text if isinstance(node, tree.Name) and is_plain else None

    row, labels, text = lone_type("input"), values_of(lone_type("output")), source.text
    axis = row.indices[0] if isinstance(row, tree.Subscript) and len(row.indices) == 1 else None
    width, classes = constant(values_of(axis) or axis), constant(labels)
    if labels and classes:
        text = f"{text[: labels.span.start]}auto{text[labels.span.end :]}"
    without_default = frozenset(name for name in (width, classes) if name and defaults[name] is None)
    return SizeConstants(width, None if classes == width else classes, Source(source.name, text), without_default)
