"""Reading and writing whole files, with faults turned into `FileError`."""

import codecs
import gzip
import os
import secrets
import zlib
from pathlib import Path

from ebmdsl.errors import FileError, UsageError

PathLike = str | os.PathLike[str]


def bundled(relative: str) -> Path:
    """A file of `grammars/` or `models/`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / relative if (package / relative).exists() else package.parent / relative


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"expected a file's path, not {path!r}")
    return Path(path)


def read_bytes(path: PathLike) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    try:
        content = as_path(path).read_bytes()
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b\x08") else content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise FileError(f"{path}: cannot read it: {error.strerror}") from None


def read_text(path: PathLike) -> str:
    """UTF-8, or UTF-16 with a byte-order mark; every line ends in a plain newline."""
    content = read_bytes(path)
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise FileError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise FileError(f"{path}: this is not UTF-8 text (it holds zero bytes); save the file as UTF-8")
    return plain_newlines(text)


def plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def require_writable(path: PathLike) -> None:
    """Find a bad output path before the work that would fill it."""
    target = as_path(path)
    if target.is_dir():
        raise FileError(f"{path}: cannot write it: it is a folder")
    if not target.parent.is_dir():
        raise FileError(f"{path}: cannot write it: there is no folder {target.parent}")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise FileError(f"{path}: cannot write it: permission denied")


def write_atomically(path: PathLike, content: bytes) -> None:
    """Leave either the old file or the whole new one."""
    require_writable(path)
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or a device cannot be replaced
            Path(path).write_bytes(content)
            return
        target = Path(path).resolve()
        draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"{path}: cannot write it: {error.strerror}") from None
