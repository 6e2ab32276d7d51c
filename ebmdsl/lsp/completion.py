"""The words that may come next. The statement under the cursor is rarely whole, so its text decides, not its tree."""

import re
from collections.abc import Iterable

from lsprotocol.types import CompletionItem, CompletionItemKind

from ebmdsl.compiler.semantics.evaluate import SETS
from ebmdsl.compiler.syntax import tree
from ebmdsl.compiler.syntax.parser import CLAUSE_FORMS, STATEMENT_FORMS
from ebmdsl.compiler.syntax.statements import split_statements
from ebmdsl.lsp.bindings import BUILT_IN_TYPES
from ebmdsl.lsp.document import Document
from ebmdsl.lsp.hover import built_in_signatures, type_of

_NAME = r"[^\W\d]\w*"
_CLOSED_TEXT = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_CONNECTIVES = ("for", "in", "where", "if", "else", "and", "or", "not", "over", "inf", "truth", "E", "hamming")
_KINDS = {
    **dict.fromkeys((tree.Function, tree.Net), CompletionItemKind.Function),
    **dict.fromkeys((tree.Size, tree.Const), CompletionItemKind.Constant),
    tree.Domain: CompletionItemKind.Enum,
    tree.Collection: CompletionItemKind.EnumMember,
}


def completions(document: Document, offset: int) -> list[CompletionItem]:
    """The items for the word that ends at this offset. The editor filters them by what has been typed of it."""
    text = document.source.text
    line = text[text.rfind("\n", 0, offset) + 1 : offset]
    if re.search("""["'#]""", _CLOSED_TEXT.sub("", line)):  # within a text or a comment
        return []
    before = re.sub(r"\w+$", "", line)
    if not before:
        return _keywords(STATEMENT_FORMS.items())
    spans = [span for span, _ in split_statements(document.source) if span.start <= offset]
    statement = text[spans[-1].start : max(spans[-1].end, offset)] if spans else ""
    if before.isspace() and statement.startswith("lattice"):
        return _keywords(CLAUSE_FORMS.items())
    if before.endswith("."):
        outputs = [n.name.text for n in document.statements if isinstance(n, tree.Variable) and n.role == "output"]
        return [CompletionItem(name, kind=CompletionItemKind.Field) for name in outputs if before.endswith("truth.")]
    if re.search(r"\bover\s+$", before) and not statement.startswith("lattice"):
        return _keywords((name, f"{name}({', '.join(formals)})" if formals else None) for name, formals in SETS.items())
    if re.match(r"\s*(input|output|latent)\b[^:]*:\s*$", before):
        return [*_declared(document, (tree.Domain, tree.Size)), *_keywords((name, None) for name in BUILT_IN_TYPES)]
    local = re.findall(rf"(?:\bfor\s|[,\[])\s*({_NAME})\s+in\b", statement)
    if formals := re.match(rf"fn\s+{_NAME}\s*\(([^)]*)", statement):
        local += re.findall(rf"(?:^|,)\s*({_NAME})", formals[1])
    items = [
        *(CompletionItem(name, kind=CompletionItemKind.Variable) for name in local),
        *_declared(document, (tree.Node,)),
        *(CompletionItem(n, kind=CompletionItemKind.Function, detail=s) for n, s in built_in_signatures().items()),
        *_keywords((word, None) for word in _CONNECTIVES),
    ]
    return list({item.label: item for item in reversed(items)}.values())[::-1]  # the innermost of each name


def _keywords(forms: Iterable[tuple[str, str | None]]) -> list[CompletionItem]:
    return [CompletionItem(word, kind=CompletionItemKind.Keyword, detail=form) for word, form in forms]


def _declared(document: Document, kinds: tuple[type, ...]) -> list[CompletionItem]:
    items = []
    for name, binder in document.bindings.globals.items():
        if isinstance(owner := document.bindings.owners[binder], kinds):
            meaning = document.analysis.meanings.get(binder.span)
            kind = _KINDS.get(type(owner), CompletionItemKind.Variable)
            items.append(CompletionItem(name, kind=kind, detail=type_of(meaning) if meaning else None))
    return items
