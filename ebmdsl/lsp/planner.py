"""Works out a model's plan in a process of its own, since that may take seconds and an edit must be able to end it.

Run as a module, it reads a source and writes what `ebmdsl check` finds, both as JSON.
"""

import asyncio
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ebmdsl.errors import Diagnostic, EbmError, ModelError, Source, Span, collecting_warnings


class Planned(NamedTuple):
    """The text of `check`, and the lines of two of its sections. All are empty if there is no plan."""

    text: str = ""
    energy: Sequence[str] = ()
    methods: Sequence[str] = ()


async def plan_of(source: Source) -> tuple[Planned, list[Diagnostic]]:
    """The model's plan, and all errors and warnings."""
    pipe = asyncio.subprocess.PIPE
    # Without -P, a folder named ebmdsl in the editor's project would be imported.
    process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe)
    try:
        output, _ = await process.communicate(json.dumps([source.name, source.text]).encode())
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        return Planned(), [Diagnostic("the plan could not be worked out; try ebmdsl check", severity="warning")]
    plan, found = json.loads(output)
    return Planned(*plan), [
        Diagnostic(message, place and Span(source, *place), *rest) for message, place, *rest in found
    ]


def _check(source: Source) -> tuple[Planned, Sequence[Diagnostic]]:
    from ebmdsl.model import Model

    try:
        plan, warnings = Model(source, {}, "auto", "float32", 1, "auto").plan_and_warnings(None, None)
        return Planned(plan, plan.energy, plan.methods), warnings
    except ModelError as error:
        return Planned(), error.diagnostics
    except EbmError as error:
        return Planned(), [Diagnostic(str(error))]


def _main() -> None:
    source = Source(*json.load(sys.stdin))
    with collecting_warnings():
        plan, diagnostics = _check(source)
    places = [(d.span.start, d.span.end) if d.span and d.span.source == source else None for d in diagnostics]
    found = [(d.message, place, d.hint, d.severity) for d, place in zip(diagnostics, places, strict=True)]
    json.dump([plan, found], sys.stdout)


if __name__ == "__main__":
    _main()
