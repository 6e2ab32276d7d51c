"""The language server, through pygls's client and the real command."""

import asyncio
import sys

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.client import LanguageClient

URI = "file:///models/my%20tagger.ebm"
TAGGER = """model tagger
domain Tag = {O, B}
size T
input  x[T] : real[3]  # the scores
output y[T] : Tag
param A[Tag, Tag]
net G = dense(Tag)
factor emit for t in T: G(x[t])[y[t]]
factor link for t in T: ("😀" != "") × A[y[t−1], y[t]] * (1 ≤ 2) * A[O, y[t]]
loss energy_loss()
""".replace("\n", "\r\n")


def at(text, line, word, skip=0):
    """The position of a word's first character, in UTF-16."""
    typed = text.splitlines()[line]
    return types.Position(line, len(typed[: typed.index(word, skip)].encode("utf-16-le")) // 2)


async def session():
    client, published = LanguageClient("test", "1"), asyncio.Queue()
    client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: published.put_nowait(params))
    await client.start_io(sys.executable, "-m", "ebmdsl", "lsp")
    await client.initialize_async(types.InitializeParams(types.ClientCapabilities()))
    client.initialized(types.InitializedParams())
    file = types.TextDocumentIdentifier(URI)

    async def hover(position):
        return (await client.text_document_hover_async(types.HoverParams(file, position))).contents.value

    def change(version, text):
        whole = types.TextDocumentContentChangeWholeDocument(text)
        client.text_document_did_change(
            types.DidChangeTextDocumentParams(types.VersionedTextDocumentIdentifier(version, URI), [whole])
        )

    try:
        client.text_document_did_open(types.DidOpenTextDocumentParams(types.TextDocumentItem(URI, "ebm", 1, TAGGER)))
        assert not (await published.get()).diagnostics
        warning, *_ = (await published.get()).diagnostics  # only the plan's process finds that the loss can collapse
        assert warning.severity == types.DiagnosticSeverity.Warning and warning.range.start.line == 9

        assert "x : real, with the shape [T, 3]" in (shown := await hover(at(TAGGER, 7, "x"))) and "the scores" in shown
        assert "t : index into T" in await hover(at(TAGGER, 8, "t in"))
        assert "G.dense1.weight : real[2, 3]" in await hover(at(TAGGER, 7, "G"))
        assert "fn energy_loss() = right" in await hover(at(TAGGER, 9, "energy"))
        factor = await hover(at(TAGGER, 8, "link"))
        assert "at most T. Entries in each one's table: 2 × 2" in factor
        assert "factor 'link' (my tagger.ebm:9): one shared table" in factor and "Plan: chain, exact" in factor

        last = at(TAGGER, 8, "A[O")
        found = await client.text_document_definition_async(types.DefinitionParams(file, last))
        assert found.range.start == at(TAGGER, 5, "A")
        edit = await client.text_document_rename_async(types.RenameParams(file, last, "Links"))
        assert [e.range.start for e in edit.changes[URI]] == [at(TAGGER, 5, "A"), at(TAGGER, 8, "A"), last]
        assert {e.range.end.character - e.range.start.character for e in edit.changes[URI]} == {1}
        uses = types.ReferenceParams(types.ReferenceContext(include_declaration=False), file, last)
        assert len(await client.text_document_references_async(uses)) == 2
        with pytest.raises(JsonRpcException, match="'t' already means something else"):
            await client.text_document_rename_async(types.RenameParams(file, last, "t"))

        change(2, typing := f"{TAGGER}const H\r\nfactor more for s in T: inv(A)\r\ncost c for u in T: A[")
        note, unknown, unclosed = (second := await published.get()).diagnostics
        assert second.version == 2 and note.severity == types.DiagnosticSeverity.Information
        assert unknown.range.start == at(typing, 11, "inv") and "solve(A, b)" in unknown.message
        assert "never closed" in unclosed.message and unclosed.severity == types.DiagnosticSeverity.Error
        items = await client.text_document_completion_async(types.CompletionParams(file, types.Position(12, 99)))
        assert {"u", "A", "O", "sqnorm", "nll"} <= (labels := {item.label for item in items}) and "s" not in labels

        client.text_document_did_close(types.DidCloseTextDocumentParams(file))
        assert not (await published.get()).diagnostics
    finally:
        await client.shutdown_async(None)
        client.exit(None)
        await client.stop()


def test_a_session_with_an_editor():
    asyncio.run(asyncio.wait_for(session(), 120))
