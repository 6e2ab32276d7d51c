"""The digest of ebmdsl's source by which a compiled package recognises the code that wrote it."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

from ebmdsl import files, own_code
from ebmdsl.backends import cache


def fingerprint() -> str | None:
    """A short digest of the code of this ebmdsl. Installations with the same code have the same one.

    A compiled package compares it with that of the ebmdsl that wrote it. It is None, which matches nothing, if the
    source files cannot be read, or if one has changed since ebmdsl was imported.
    """
    if (sources := own_code.unchanged_sources()) is None:
        return None
    # Reading every file would slow each import of a package, so the digest is cached under the files' times.
    entry = cache.entry(".fingerprint", ascii(sources))
    try:
        return cache.kept(entry, functools.partial(_digest, (Path(path) for path, *_ in sources))).hex()
    except OSError:
        return None


def _digest(paths: Iterable[Path]) -> bytes:
    """The same for a wheel, which has the grammar and the example models inside the package, as for a checkout."""
    examples = files.bundled("models")
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in paths if path.parent != examples]
    return hashlib.sha256(b"".join(sorted(digests))).digest()[:16]
