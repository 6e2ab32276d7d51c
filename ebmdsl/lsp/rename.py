"""Renaming a name wherever it means the same thing."""

import re

from ebmdsl.compiler.syntax import tree
from ebmdsl.compiler.syntax.parser import parse_model
from ebmdsl.errors import Source, Span, UsageError
from ebmdsl.lsp.bindings import Bindings, Occurrence
from ebmdsl.lsp.document import Document


def places(document: Document, occurrence: Occurrence | None) -> list[Span]:
    """What a rename would replace. Raises UsageError if this name cannot be renamed safely."""
    if occurrence is None or occurrence.binder is None:
        raise UsageError("only a name that the model declares can be renamed")
    old = occurrence.name.text
    if isinstance(document.bindings.owners[occurrence.binder], tree.Collection):
        raise UsageError(f"'{old}' is a label, which texts and the data may name too")
    for node in document.statements:
        if isinstance(node, tree.Broken) and old in re.findall(r"\w+", node.span.text):
            raise UsageError(f"line {node.span.line} may use '{old}'; mend its syntax first")
    return document.uses(occurrence)


def require_same_meaning(document: Document, spans: list[Span], new: str) -> None:
    """Raises UsageError unless every name refers to what it did, once `new` stands in these places."""
    if not new.isidentifier():
        raise UsageError(f"{new!r} is not a name")
    text = document.source.text
    for span in reversed(spans):
        text = text[: span.start] + new + text[span.end :]
    if _binders(Bindings(parse_model(Source("", text)).statements)) != _binders(document.bindings):
        raise UsageError(f"'{new}' already means something else here")


def _binders(bindings: Bindings) -> list[int | None]:
    """For each occurrence, the number of the one that declares it."""
    numbers = {id(name): number for number, (name, _) in enumerate(bindings.occurrences)}
    return [numbers.get(id(binder)) for _, binder in bindings.occurrences]
