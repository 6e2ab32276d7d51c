"""The user's folder of built things. An entry ends in its own hash: loading a damaged one could crash the process."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from ebmdsl import files
from ebmdsl.errors import FileError

_SEAL_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path | None:
    try:
        base = os.environ.get("XDG_CACHE_HOME")
        folder = Path(os.environ.get("EBMDSL_CACHE") or Path(base or Path.home() / ".cache") / "ebmdsl")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder.resolve()
    except (OSError, RuntimeError):
        return None


def entry(suffix: str, *key: str) -> Path | None:
    folder = cache_folder()
    return folder / (hashlib.sha256("\0".join(key).encode()).hexdigest()[:32] + suffix) if folder else None


def sealed(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()


def read_whole(path: Path | None) -> bytes | None:
    try:
        stored = path.read_bytes() if path else b""
    except OSError:
        return None
    return content if sealed(content := stored[:-_SEAL_BYTES]) == stored else None


def kept(path: Path | None, make: Callable[[], bytes]) -> bytes:
    """The entry's content, which is made if need be, and stored if it can be."""
    if (content := read_whole(path)) is None:
        content = make()
        with contextlib.suppress(FileError):
            if path:
                files.write_atomically(path, sealed(content))
    return content
