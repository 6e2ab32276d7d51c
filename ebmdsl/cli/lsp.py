"""`ebmdsl lsp`: the language server."""

from typing import Annotated

from ebmdsl.cli.signature import flag
from ebmdsl.errors import BackendError


def lsp(stdio: Annotated[bool, flag("--stdio", "Changes nothing; some editors pass it.")] = False) -> None:
    """Serve an editor on standard input and output: errors, types, plans, completion and renaming."""
    try:
        from ebmdsl.lsp.server import server
    except ImportError as error:
        remedy = "install ebmdsl's extra [lsp] (pip install pygls)"
        raise BackendError(f"the language server needs pygls, which cannot be imported ({error}); {remedy}") from None
    server.start_io()
