"""Works out a model's plan in a process of its own, since that may take seconds and an edit must be able to end it.

Run as a module, it reads a source and writes what `ebmdsl check` finds, both as JSON.
"""

import asyncio
import contextlib
import json
import sys
from collections.abc import Sequence

from ebmdsl.errors import Diagnostic, EbmError, ModelError, Source, Span, collecting_warnings


async def plan_of(source: Source) -> tuple[str, list[Diagnostic]]:
    """The text of `check`, which is empty if there is no plan, and all errors and warnings."""
    pipe = asyncio.subprocess.PIPE
    # Without -P, a folder named ebmdsl in the editor's project would be imported.
    process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe)
    try:
        output, _ = await process.communicate(json.dumps([source.name, source.text]).encode())
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        return "", [Diagnostic("the plan could not be worked out; try ebmdsl check", severity="warning")]
    plan, found = json.loads(output)
    return plan, [Diagnostic(message, place and Span(source, *place), *rest) for message, place, *rest in found]


def _check(source: Source) -> tuple[str, Sequence[Diagnostic]]:
    from ebmdsl.model import Model

    try:
        return Model(source, {}, "auto", "float32", 1, "auto").plan_and_warnings(None, None)
    except ModelError as error:
        return "", error.diagnostics
    except EbmError as error:
        return "", [Diagnostic(str(error))]


def _main() -> None:
    source = Source(*json.load(sys.stdin))
    with collecting_warnings():
        plan, diagnostics = _check(source)
    places = [(d.span.start, d.span.end) if d.span and d.span.source == source else None for d in diagnostics]
    found = [(d.message, place, d.hint, d.severity) for d, place in zip(diagnostics, places, strict=True)]
    json.dump([plan, found], sys.stdout)


if __name__ == "__main__":
    _main()
