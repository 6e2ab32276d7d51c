"""How soon the language server answers after an edit, on every bundled model, through a real client."""

import asyncio
import statistics
import sys
import time
from pathlib import Path

from lsprotocol import types
from pygls.lsp.client import LanguageClient

from benchmarks.report import Finding, require

MODELS = sorted((Path(__file__).parents[1] / "models").glob("*.ebm"))
EDITS = 3


def editor(data, threads):
    seconds = asyncio.run(_session())
    for request in dict.fromkeys(request for request, _ in seconds):
        medians = {path: statistics.median(seconds[request, path]) for path in MODELS}
        slowest, largest = max(medians, key=medians.get), max(MODELS, key=lambda path: path.stat().st_size)
        result = (
            f"the slowest is `{slowest.stem}`; the longest, `{largest.stem}`, takes {1000 * medians[largest]:.0f} ms"
        )
        yield Finding(f"Language server, {request} after an edit", medians[slowest], result)


async def _session():
    client, published, seconds = LanguageClient("benchmark", "1"), asyncio.Queue(), {}
    client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: published.put_nowait(params))
    await client.start_io(sys.executable, "-m", "ebmdsl", "lsp")
    await client.initialize_async(types.InitializeParams(types.ClientCapabilities()))
    client.initialized(types.InitializedParams())
    file, version = types.TextDocumentIdentifier("file:///model.ebm"), 0
    client.text_document_did_open(types.DidOpenTextDocumentParams(types.TextDocumentItem(file.uri, "ebm", 0, "")))
    name = types.Position(0, 4)  # of a statement that each edit puts first

    async def errors():
        while (await published.get()).version != version:
            pass
        return True

    requests = {
        "errors": errors,
        "hover": lambda: client.text_document_hover_async(types.HoverParams(file, name)),
        "completion": lambda: client.text_document_completion_async(
            types.CompletionParams(file, types.Position(0, 13))
        ),
        "rename": lambda: client.text_document_rename_async(types.RenameParams(file, name, "renamed")),
    }
    for path in MODELS:
        for request, ask in list(requests.items()) * EDITS:
            version += 1
            text = types.TextDocumentContentChangeWholeDocument(f"let edited = {version}\n{path.read_text()}")
            start = time.perf_counter()
            client.text_document_did_change(
                types.DidChangeTextDocumentParams(types.VersionedTextDocumentIdentifier(version, file.uri), [text])
            )
            require(await ask(), f"no answer to {request} on {path.name}")
            seconds.setdefault((request, path), []).append(time.perf_counter() - start)
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()
    return seconds
