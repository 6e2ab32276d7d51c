"""Which version of ebmdsl's own code runs. In a checkout, the release's number does not say."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from ebmdsl import files

_IMPORTED_AT = time.time_ns()  # with the package, and so before all code that matters
_SUFFIXES = (".py", ".ebm", ".lark")


def identity() -> str | None:
    """None if a file has changed since ebmdsl was imported: this process may then hold some of each version."""
    try:
        found = sorted([*_stamps(Path(__file__).parent), *_stamps(files.bundled("grammars"))])
    except OSError:
        return None
    return None if any(changed >= _IMPORTED_AT for _, changed, _, _ in found) else ascii(found)


def _stamps(folder: files.PathLike) -> Iterator[tuple[str, int, int, int]]:
    """Reading the files would take several times as long. No tool can write to one and keep its time of change."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(_SUFFIXES):
                status = entry.stat()
                yield entry.path, status.st_ctime_ns, status.st_mtime_ns, status.st_size
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _stamps(entry.path)
