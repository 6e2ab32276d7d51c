"""The language server's requests and notifications, on pygls."""

import asyncio
import contextlib
import logging
import posixpath
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer

import ebmdsl
from ebmdsl.compiler.semantics.checker import prelude
from ebmdsl.errors import Diagnostic, UsageError
from ebmdsl.lsp import rename
from ebmdsl.lsp.completion import completions
from ebmdsl.lsp.document import Document
from ebmdsl.lsp.hover import describe
from ebmdsl.lsp.planner import Planned, plan_of

# The pauses in typing, in seconds, after which the model is checked, and after which its plan is worked out.
_BEFORE_CHECKING, _BEFORE_PLANNING = 0.02, 0.4
_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}


class Server(LanguageServer):
    """Keeps each open file's latest `Document` and plan, by URI."""

    def __init__(self) -> None:
        super().__init__("ebmdsl", ebmdsl.__version__, types.TextDocumentSyncKind.Full)
        self.plans: dict[str, Planned] = {}
        self._documents: dict[str, Document] = {}
        self._checks: dict[str, asyncio.Task[None]] = {}

    def document(self, uri: str) -> Document:
        """The file as it is now."""
        typed = self.workspace.get_text_document(uri).source
        if uri not in self._documents or self._documents[uri].typed != typed:
            self._documents[uri] = Document(unquote(posixpath.basename(uri)), typed, self.workspace.position_codec)
        return self._documents[uri]

    def forget(self, uri: str) -> None:
        """Drops what is known of the file, and ends any work on it."""
        self.plans.pop(uri, None)
        self._documents.pop(uri, None)
        if check := self._checks.pop(uri, None):
            check.cancel()

    def check_again(self, uri: str) -> None:
        """Starts to publish the file's diagnostics: first the checker's, and later those of the plan too."""
        self.forget(uri)
        self._checks[uri] = asyncio.create_task(self._check(uri))

    async def _check(self, uri: str) -> None:
        await asyncio.sleep(_BEFORE_CHECKING)
        document = self.document(uri)
        self._publish(uri, document, document.analysis.diagnostics)
        if document.analysis.graph:
            await asyncio.sleep(_BEFORE_PLANNING)
            self.plans[uri], found = await plan_of(document.source)
            self._publish(uri, document, list(dict.fromkeys([*document.analysis.diagnostics, *found])))

    def _publish(self, uri: str, document: Document, diagnostics: Sequence[Diagnostic]) -> None:
        start, found = types.Range(types.Position(0, 0), types.Position(0, 0)), []
        for each in diagnostics:
            # A constant that is given when the model is compiled is no fault.
            is_note = each.span in document.analysis.open_constants
            found.append(
                types.Diagnostic(
                    document.range(each.span) if each.span else start,
                    f"{each.message}\nhint: {each.hint}" if each.hint else each.message,
                    types.DiagnosticSeverity.Information if is_note else _SEVERITIES[each.severity],
                    source="ebmdsl",
                )
            )
        version = self.workspace.get_text_document(uri).version
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, found, version))


server = Server()
# pygls logs every error that it answers with, but a refusal is no fault of ours.
logging.getLogger("pygls.protocol.json_rpc").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], JsonRpcInvalidParams))
)


@server.feature(types.INITIALIZED)
def _warm_up(_: types.InitializedParams) -> None:
    prelude()  # which loads the parser


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def _opened(params: types.DidOpenTextDocumentParams) -> None:
    server.check_again(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def _changed(params: types.DidChangeTextDocumentParams) -> None:
    server.check_again(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _closed(params: types.DidCloseTextDocumentParams) -> None:
    server.forget(params.text_document.uri)
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(params.text_document.uri, []))


@server.feature(types.TEXT_DOCUMENT_HOVER)
def _hover(params: types.HoverParams) -> types.Hover | None:
    document = server.document(uri := params.text_document.uri)
    if (found := document.name_at(params.position)) and (text := describe(document, found, server.plans.get(uri))):
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), document.range(found.name.span))
    return None


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def _definition(params: types.DefinitionParams) -> types.Location | None:
    document = server.document(uri := params.text_document.uri)
    found = document.name_at(params.position)
    return types.Location(uri, document.range(found.binder.span)) if found and found.binder else None


@server.feature(types.TEXT_DOCUMENT_REFERENCES)
def _references(params: types.ReferenceParams) -> list[types.Location]:
    document = server.document(uri := params.text_document.uri)
    if (found := document.name_at(params.position)) is None or found.binder is None:
        return []
    spans = [span for span in document.uses(found) if params.context.include_declaration or span != found.binder.span]
    return [types.Location(uri, document.range(span)) for span in spans]


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=["."]))
def _completion(params: types.CompletionParams) -> list[types.CompletionItem]:
    document = server.document(params.text_document.uri)
    return completions(document, document.offset(params.position))


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    """Turns a refusal into the error that the editor shows."""
    try:
        yield
    except UsageError as error:
        raise JsonRpcInvalidParams(str(error)) from None


@server.feature(types.TEXT_DOCUMENT_RENAME)
def _rename(params: types.RenameParams) -> types.WorkspaceEdit:
    document = server.document(uri := params.text_document.uri)
    with _refusals():
        spans = rename.places(document, document.name_at(params.position))
        rename.require_same_meaning(document, spans, params.new_name)
    return types.WorkspaceEdit({uri: [types.TextEdit(document.range(span), params.new_name) for span in spans]})
