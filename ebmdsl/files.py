"""Reading and writing files, with faults turned into `FileError`."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ebmdsl.errors import FileError, UsageError, warn

PathLike = str | os.PathLike[str]

# A packed file is refused once it has grown past both its allowance and this many times its size.
MOST_GROWTH = 200
GZIP_ALLOWANCE = 256 << 20
_CHUNK_BYTES = 1 << 20
_OPEN_FILES = Path("/proc/self/fd")
_MARKS = {
    codecs.BOM_UTF8: "UTF-8",
    codecs.BOM_UTF32_LE: "UTF-32-LE",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}


def bundled(relative: str) -> Path:
    """A file of `grammars/` or `models/`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / relative if (package / relative).exists() else package.parent / relative


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"expected a file's path, not {path!r}")
    return Path(path)


def is_bomb(unpacked: int, packed: int, allowance: int) -> bool:
    return unpacked > max(allowance, MOST_GROWTH * packed)


def _byte_chunks(path: PathLike, at_once: bool = False) -> Iterator[bytes]:
    try:
        with as_path(path).open("rb") as raw:
            if not raw.peek(3).startswith(b"\x1f\x8b\x08"):
                if at_once:  # so that there is nothing to join; a pipe has the size 0
                    yield raw.read(os.fstat(raw.fileno()).st_size)
                yield from iter(lambda: raw.read(_CHUNK_BYTES), b"")
                return
            packed, unpacked = _Counted(raw), 0
            with gzip.GzipFile(fileobj=packed) as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    if is_bomb(unpacked := unpacked + len(chunk), packed.count, GZIP_ALLOWANCE):
                        raise FileError(
                            f"{path}: this unpacks to over {GZIP_ALLOWANCE >> 20} MiB and over {MOST_GROWTH} times "
                            "its size, which is the limit; if it is sound, unpack it first"
                        )
                    yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise FileError(f"{path}: cannot read it: {error.strerror}") from None


class _Counted(io.RawIOBase):
    """A pipe cannot tell how much of it has been read."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self.count = stream, 0

    def readinto(self, buffer: Any) -> int:
        self.count += (count := self._stream.readinto(buffer))
        return count


def read_bytes(path: PathLike) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    return b"".join(_byte_chunks(path, at_once=True))


def read_text(path: PathLike) -> str:
    return "".join(text_chunks(path))


def text_chunks(path: PathLike, encoding: str | None = None, remedy: str = "") -> Iterator[str]:
    """Runs of whole lines, which end in plain newlines. A byte-order mark outranks `encoding`; the default is UTF-8."""
    chunks = _byte_chunks(path)
    first = next(chunks, b"")
    encoding = next((name for mark, name in _MARKS.items() if first.startswith(mark)), encoding or "UTF-8")
    decoder = codecs.getincrementaldecoder(encoding)()
    if not codecs.lookup(encoding).name.startswith("utf") and not first.isascii():
        with contextlib.suppress(UnicodeError):
            codecs.getincrementaldecoder("UTF-8")().decode(first)
            warn(f"{path}: this looks like UTF-8, but is read as {encoding}, which would garble its letters")
    problem, remedy = f"this is not {encoding} text", f"save the file as UTF-8{remedy}"
    line, returns = 1, ""
    held: list[str] = []
    for chunk in itertools.chain([first], chunks, [b""]):
        try:
            text = returns + decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += plain_newlines(returns + error.object[: error.start].decode(encoding, "replace")).count("\n")
            raise FileError(f"{path}:{line}: {problem}; {remedy}") from None
        returns = text[-2:][len(text[-2:].rstrip("\r")) :] if chunk else ""  # their newline may be yet to come
        text = plain_newlines(text.removesuffix(returns))
        if (zero := text.find("\0")) >= 0:
            line += text.count("\n", 0, zero)
            raise FileError(f"{path}:{line}: {problem} (it holds zero bytes); {remedy}")
        line += text.count("\n")
        end = text.rfind("\n") + 1 if chunk else len(text)
        if end or not chunk:
            # Files that were joined have a mark where each began.
            yield "".join([*held, text[:end]]).removeprefix("\ufeff").replace("\n\ufeff", "\n")
            held = []
        held.append(text[end:])


def plain_newlines(text: str) -> str:
    """Python's csv module ends lines in CR CR LF on Windows, unless the file is opened with care."""
    return text if "\r" not in text else text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def is_stream(path: PathLike) -> bool:
    """A pipe or a device, which cannot be replaced."""
    return Path(path).exists() and not Path(path).is_file()


def require_writable(path: PathLike) -> None:
    """Find a bad output path before the work that would fill it."""
    with _writing(path):
        _require_permission(path)
        if not is_stream(path):
            with _Draft(path):  # some folders refuse files whatever their permissions say
                pass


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
    if not all(os.access(own, os.W_OK) for own in needed):
        raise FileError(f"{path}: cannot write it: permission denied")


def write_atomically(path: PathLike, content: bytes) -> None:
    with atomic_writer(path) as write:
        write(content)


@contextlib.contextmanager
def atomic_writer(path: PathLike) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that adds to a new file. Whatever happens, either the old file or the whole new one is left."""
    with contextlib.ExitStack() as stack:
        with _writing(path):
            _require_permission(path)
            draft = None if is_stream(path) else stack.enter_context(_Draft(path))
            file = draft.file if draft else stack.enter_context(Path(path).open("wb", buffering=0))

        def write(content: bytes) -> None:
            with _writing(path):
                rest = memoryview(content)
                while rest:
                    rest = rest[file.write(rest) :]

        yield write
        if draft:
            with _writing(path):
                draft.publish()


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: cannot write it: {error.strerror}") from None


class _Draft(contextlib.AbstractContextManager["_Draft"]):
    """On Linux it has no name until it is whole, so that even a killed process leaves nothing behind."""

    def __init__(self, path: PathLike) -> None:
        target = Path(os.path.realpath(path))
        self._target, self._name = target, target.with_name(f".{os.urandom(8).hex()}.tmp")
        self._is_nameless = hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir()
        if self._is_nameless:
            try:
                self.file = io.FileIO(os.open(target.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "w")
            except OSError:  # not on every file system
                self._is_nameless = False
        if not self._is_nameless:
            self.file = io.FileIO(self._name, "x")

    def publish(self) -> None:
        os.fsync(self.file.fileno())  # or a power cut could leave the new name on an empty file
        if self._is_nameless:
            # Only with a folder's descriptor does Python follow the link; an absolute path then ignores which.
            os.link(_OPEN_FILES / str(self.file.fileno()), self._name, src_dir_fd=self.file.fileno())
        self.file.close()
        with contextlib.suppress(OSError):
            self._name.chmod(self._target.stat().st_mode & 0o777)
        self._name.replace(self._target)

    def __exit__(self, *_: object) -> None:
        self.file.close()
        self._name.unlink(missing_ok=True)
