"""Finding and running the system's C compiler. `subprocess` is imported only when the compiler has to run."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ebmdsl.backends.interrupts import POLL_SECONDS, check_cancelled
from ebmdsl.errors import BackendError

if TYPE_CHECKING:
    import subprocess

_IS_WINDOWS = os.name == "nt"
_COMPILERS = "" if _IS_WINDOWS else "gcc or clang, or "
_REMEDY = f"install {_COMPILERS}ebmdsl's extra [cc] (pip install ziglang), or name a compiler in CC"


def find() -> tuple[str, ...]:
    """The compiler's command: CC, or else cc, gcc, clang or ziglang. Raises BackendError if there is none.

    On Windows it is CC or ziglang. There GCC misaligns AVX values on the stack, and clang has no POSIX threads.
    """
    if named := words_of("CC"):
        if not shutil.which(named[0]):
            raise BackendError(f"the C compiler that CC names, '{named[0]}', was not found; {_REMEDY}")
        return tuple(named)
    for name in () if _IS_WINDOWS else ("cc", "gcc", "clang"):
        if shutil.which(name):
            return (name,)
    if importlib.util.find_spec("ziglang"):
        return (sys.executable, "-m", "ziglang", "cc")
    raise BackendError(f"no C compiler was found; {_REMEDY}")


def words_of(variable: str) -> list[str]:
    """An environment variable as the words of a command. A program's path is one word, even if it has spaces."""
    if (text := os.environ.get(variable, "").strip()) and shutil.which(text):
        return [text]
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if _IS_WINDOWS:  # where a backslash parts folders, and an apostrophe quotes nothing
        words.escape, words.quotes = "", '"'
    try:
        return list(words)
    except ValueError as error:
        raise BackendError(f"{variable} cannot be read as a command: {str(error).lower()}") from None


def identity(compiler: tuple[str, ...]) -> str:
    """A cache key that changes when the compiler is replaced. Asking for its version would start a process each run."""
    programs = [shutil.which(word) for word in compiler]
    if "ziglang" in compiler and (package := importlib.util.find_spec("ziglang")):
        programs.append(package.origin)
    found = [(os.path.realpath(path), Path(path).stat()) for path in programs if path]
    return ascii([(path, status.st_size, status.st_mtime_ns) for path, status in found])


def version(compiler: tuple[str, ...]) -> str:
    """What the compiler prints for `--version`."""
    return _run([*compiler, "--version"])


def compiled(source: str, command: list[str]) -> bytes:
    """The shared library that `command`, a compiler with its flags, makes of the source. Raises BackendError."""
    import tempfile

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        unit, built = Path(scratch, "kernels.c"), Path(scratch, "kernels.so")
        unit.write_text(source, encoding="utf-8")
        _run([*command, str(unit), "-o", str(built), "-lm"], TMPDIR=scratch)
        return built.read_bytes()


def _run(command: list[str], **environment: str) -> str:
    import subprocess

    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # In a group of its own, so that an interrupt can end the programs that the compiler starts too.
    group: dict[str, Any] = {} if _IS_WINDOWS else {"process_group": 0}
    try:
        process = subprocess.Popen(command, env=os.environ | environment, errors="replace", **group, **pipes)
    except OSError as error:
        raise BackendError(f"the C compiler '{command[0]}' does not run ({error.strerror}); {_REMEDY}") from None
    with process:
        try:
            output, complaints = _output_of(process)
        except BaseException:
            with contextlib.suppress(OSError):
                _kill_with_children(process.pid)
                process.wait()
            raise
    if process.returncode:
        complaints = "\n".join(complaints.strip().splitlines()[:8])
        raise BackendError(f"the C compiler '{command[0]}' failed; {_REMEDY}\n{complaints}".strip())
    return output


def _kill_with_children(pid: int) -> None:
    import signal
    import subprocess

    if _IS_WINDOWS:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
    else:
        os.killpg(pid, signal.SIGKILL)


def _output_of(process: subprocess.Popen[str]) -> tuple[str, str]:
    import subprocess

    while True:
        check_cancelled()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=POLL_SECONDS)
