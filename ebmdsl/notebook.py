"""The `%%ebm` cell, which `%load_ext ebmdsl` brings to IPython and Jupyter."""

import re
import shlex
from typing import Any

from ebmdsl import model
from ebmdsl.errors import EbmError, UsageError, unknown_choice

_OPTIONS = ("backend", "dtype", "threads", "consts", "inference")


def register(shell: Any) -> None:
    """Adds the cell magic `%%ebm` to an IPython shell."""

    def ebm(line: str, cell: str) -> model.Model:
        """%%ebm [NAME] [option=EXPRESSION ...]

        Compiles the cell, and shows its diagram. The model goes to the variable NAME, by default its own name. The
        options are those of ebmdsl.compile.
        """
        try:
            name, options = _arguments(line, shell)
            is_named = not name or re.search(r"^model\b", cell, re.MULTILINE)
            compiled = model.compile(source=cell if is_named else f"{cell}\nmodel {name}", **options)
        except EbmError as error:
            error._render_traceback_ = str(error).splitlines  # type: ignore[attr-defined]  # IPython shows only this
            raise
        shell.user_ns[name or ("model" if compiled.name == "source" else compiled.name)] = compiled
        return compiled

    shell.register_magic_function(ebm, "cell")


def _arguments(line: str, shell: Any) -> tuple[str | None, dict[str, Any]]:
    first, _, rest = line.strip().partition(" ")
    name = first if first.isidentifier() and not rest.lstrip().startswith("=") else None
    try:
        options = shell.ev(f"dict({rest if name else line})")
    except Exception as error:  # it is the user's own Python
        form = "%%ebm [NAME] [dtype='float64', consts={...}]"
        raise UsageError(f"cannot read {shlex.quote(line)} ({error}); the form is: {form}") from None
    if unknown := [option for option in options if option not in _OPTIONS]:
        raise UsageError(unknown_choice("option", unknown[0], _OPTIONS))
    return name, options
