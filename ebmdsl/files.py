"""Reads files, gzipped or not, and writes them atomically. An `OSError` becomes a `FileError` that names the file."""

import codecs
import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ebmdsl.errors import FileError, UsageError

PathLike = str | os.PathLike[str]

# Against decompression bombs: a compressed file is refused once its content exceeds both an allowance in bytes and this
# many times the file's size.
MOST_GROWTH = 200
GZIP_ALLOWANCE = 256 << 20
_CHUNK_BYTES = 1 << 20


def bundled(relative: str) -> Path:
    """The path of a file in `grammars/` or `models/`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / relative if (package / relative).exists() else package.parent / relative


def as_path(path: PathLike) -> Path:
    """The argument as a `Path`. Raises a UsageError if it cannot be one."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"expected a file's path, not {path!r}")
    return Path(path)


def is_bomb(decompressed: int, compressed: int, allowance: int) -> bool:
    """Whether data that decompresses to this many bytes must be refused as a decompression bomb."""
    return decompressed > max(allowance, MOST_GROWTH * compressed)


def _byte_chunks(path: PathLike, at_once: bool = False) -> Iterator[bytes]:
    try:
        with as_path(path).open("rb") as raw:
            if not raw.peek(3).startswith(b"\x1f\x8b\x08"):
                if at_once:  # one chunk needs no joining; a pipe reports the size 0
                    yield raw.read(os.fstat(raw.fileno()).st_size)
                yield from iter(lambda: raw.read(_CHUNK_BYTES), b"")
                return
            compressed, decompressed = _CountingReader(raw), 0
            with gzip.GzipFile(fileobj=compressed) as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    if is_bomb(decompressed := decompressed + len(chunk), compressed.count, GZIP_ALLOWANCE):
                        raise FileError(
                            f"{path}: this unpacks to over {GZIP_ALLOWANCE >> 20} MiB and over {MOST_GROWTH} times "
                            "its size, which is the limit; if it is sound, unpack it first"
                        )
                    yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise FileError(f"{path}: cannot read it: {error.strerror}") from None


class _CountingReader(io.RawIOBase):
    """Counts the bytes that are read from a stream, since a pipe has no `tell`."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self.count = stream, 0

    def readinto(self, buffer: Any) -> int:
        self.count += (count := self._stream.readinto(buffer))
        return count


def read_bytes(path: PathLike) -> bytes:
    """The file's content, decompressed if it is gzipped. Raises a FileError if it cannot be read."""
    return b"".join(_byte_chunks(path, at_once=True))


def read_text(path: PathLike) -> str:
    """The whole text of a UTF-8 file, as `text_chunks` decodes it. Raises a FileError if it cannot be read."""
    return "".join(text_chunks(path))


def text_chunks(path: PathLike, encoding: str | None = None, remedy: str = "") -> Iterator[str]:
    """Yields a file's text in chunks of whole lines, with every line ending as LF. The file may be gzipped.

    A byte-order mark overrides `encoding`, whose default is UTF-8. Text in another encoding raises a FileError, which
    gives the line and ends with `remedy`.
    """
    import webencodings  # which a compiled package never needs

    name, line, last = encoding or "UTF-8", 1, ""  # `last` starts at `line`, and is counted only if more follows
    stated = webencodings.Encoding(name, codecs.lookup(name))
    try:
        texts, _ = webencodings.iter_decode(_byte_chunks(path), stated, errors="strict")
        for text in _whole_lines(texts):
            if text:
                line, last = line + last.count("\n"), text
            if (zero := text.find("\0")) >= 0:
                line += text.count("\n", 0, zero)
                problem = f"this is not {name} text (it holds zero bytes)"
                raise FileError(f"{path}:{line}: {problem}; save the file as UTF-8{remedy}")
            # Concatenated files have a byte-order mark where each began.
            yield text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    except UnicodeError as error:
        line += last.count("\n")
        if isinstance(error, UnicodeDecodeError):
            line += plain_newlines(error.object[: error.start].decode(error.encoding, "replace")).count("\n")
        raise FileError(f"{path}:{line}: this is not {name} text; save the file as UTF-8{remedy}") from None


def _whole_lines(texts: Iterable[str]) -> Iterator[str]:
    """The same text, cut only at the ends of lines."""
    pending: list[str] = []
    for text in texts:
        body = text.rstrip("\r")  # a final CR may be half of a CR LF
        if end := max(body.rfind("\n"), body.rfind("\r")) + 1:
            yield plain_newlines("".join([*pending, text[:end]]))
            pending = []
        pending.append(text[end:])
    yield plain_newlines("".join(pending))


def plain_newlines(text: str) -> str:
    """The text with every line ending as LF. That includes CR CR LF, which Python's csv module can write on Windows."""
    return text if "\r" not in text else text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def is_stream(path: PathLike) -> bool:
    """Whether the path exists and is no regular file. A pipe or a device is written in place, and never replaced."""
    return Path(path).exists() and not Path(path).is_file()


def looks_trained(content: bytes) -> bool:
    """Whether these are the first bytes of a safetensors file, which no text has."""
    return content[6:9] == b"\0\0{"


def is_trained(path: PathLike) -> bool:
    """Whether the file's name or its first bytes are those of a trained file."""
    return Path(path).suffix == ".safetensors" or looks_trained(next(_byte_chunks(path), b""))


def require_writable(path: PathLike, reads: Iterable[PathLike] = (), *, replaces_trained: bool = False) -> None:
    """Raises a FileError or a UsageError for a bad output path, so that it is found before the work that fills it.

    An output may not replace any of `reads`, the files that this work reads; nor a model's source; nor a trained file,
    unless `replaces_trained`.
    """
    with _writing(path):
        _require_permission(path)
        _require_replaceable(path, reads, replaces_trained)
        if not is_stream(path):  # some folders refuse files whatever their permissions say
            (temporary := _temporary_path(Path(os.path.realpath(path)))).touch(exist_ok=False)
            temporary.unlink()


def _require_replaceable(path: PathLike, reads: Iterable[PathLike], replaces_trained: bool) -> None:
    target = Path(os.path.realpath(path))
    if not target.is_file():
        return
    if any(Path(read).exists() and target.samefile(read) for read in reads):
        raise UsageError(f"{path} is one of the inputs; write to another file")
    if not target.stat().st_size:
        return
    if ".ebm" in (suffix.lower() for suffix in (target.suffix, Path(path).suffix)):
        raise UsageError(f"{path} is a model's source, which this would replace; write to another file")
    with contextlib.suppress(FileError):  # what cannot be read may still be replaced
        if not replaces_trained and is_trained(target):
            raise UsageError(f"{path} is a trained model, which this would replace; name another file, or remove it")


def _require_permission(path: PathLike) -> None:
    target = as_path(path)
    if target.is_dir():
        raise FileError(f"{path}: cannot write it: it is a folder")
    needed = [target] if target.exists() else []
    if not is_stream(target):
        folder = Path(os.path.realpath(target)).parent if target.is_symlink() else target.parent
        if not folder.is_dir():
            raise FileError(f"{path}: cannot write it: there is no folder {folder}")
        needed.append(folder)
    if not all(os.access(required, os.W_OK) for required in needed):
        raise FileError(f"{path}: cannot write it: permission denied")


def write_atomically(path: PathLike, content: bytes) -> None:
    """Write a whole file, as `atomic_writer` does. Only a trained file may take the place of a trained file."""
    with atomic_writer(path, replaces_trained=looks_trained(content)) as write:
        write(content)


@contextlib.contextmanager
def atomic_writer(path: PathLike, *, replaces_trained: bool = False) -> Iterator[Callable[[bytes], None]]:
    """A context that gives a function to append bytes to a new file, which replaces `path` when the block ends.

    Whatever happens, either the old file or the whole new one is left. It follows links, keeps the old file's
    permissions, and refuses the paths that `require_writable` does.
    """
    with contextlib.ExitStack() as stack:
        with _writing(path):
            _require_permission(path)
            _require_replaceable(path, (), replaces_trained)
            target, is_file = Path(os.path.realpath(path)), not is_stream(path)
            file = stack.enter_context(replacing(target) if is_file else io.FileIO(path, "w"))
            if is_file:
                with contextlib.suppress(OSError):  # there may be no old file
                    Path(file.name).chmod(target.stat().st_mode & 0o777)

        def write(content: bytes) -> None:
            with _writing(path):
                write_whole(file, content)

        yield write
        with _writing(path):
            if is_file:
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            stack.close()


@contextlib.contextmanager
def replacing(target: Path, mode: int = 0o666) -> Iterator[io.FileIO]:
    """A context that gives a new temporary file, which is renamed to `target` on success and removed on failure."""
    temporary = _temporary_path(target)
    try:
        with io.FileIO(temporary, "x", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_whole(file: io.FileIO, content: bytes) -> None:
    """Writes all of `content` to an unbuffered file, whose `write` may take only a part at a time."""
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]


def _temporary_path(target: Path) -> Path:
    return target.with_name(f".{os.urandom(16).hex()}.draft")


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    """Turns an `OSError` into a `FileError` about writing this path."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: cannot write it: {error.strerror}") from None
