"""Which code of ebmdsl is running, for the keys of cached compilations and for compiled packages.

The version number would not do, since it stays the same while a checkout is edited.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from ebmdsl import files

# This module is imported first, so the package's other code is read after this time.
_IMPORTED_AT = time.time_ns()
_SUFFIXES = (".py", ".ebm", ".lark")


def identity() -> str | None:
    """A string that changes whenever a source file of ebmdsl does.

    It is None if the files cannot be listed, or one has changed since ebmdsl was imported: this process may then hold
    code of both versions.
    """
    found = unchanged_sources()
    return None if found is None else ascii(found)


def unchanged_sources() -> list[tuple[str, int, int, int]] | None:
    """The path, ctime, mtime and size of each source file; None in the cases in which `identity` is."""
    try:
        found = sorted({*_file_stats(Path(__file__).parent), *_file_stats(files.bundled("grammars"))})
    except OSError:
        return None
    return None if any(changed >= _IMPORTED_AT for _, changed, _, _ in found) else found


def _file_stats(folder: files.PathLike) -> Iterator[tuple[str, int, int, int]]:
    """The path, ctime, mtime and size of each source file under the folder.

    Hashing the contents would take several times as long, and no tool can write to a file and keep its ctime.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(_SUFFIXES):
                status = entry.stat()
                yield entry.path, status.st_ctime_ns, status.st_mtime_ns, status.st_size
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _file_stats(entry.path)
