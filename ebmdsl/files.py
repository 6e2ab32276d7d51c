"""Reading and writing files, with faults turned into `FileError`."""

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

# A packed file is refused once it has grown past both its allowance and this many times its size.
MOST_GROWTH = 200
GZIP_ALLOWANCE = 256 << 20
_CHUNK_BYTES = 1 << 20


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
    """Runs of whole lines, which end in plain newlines. A byte-order mark outranks `encoding`; the default is UTF-8.

    `remedy` ends the message about a file in another encoding.
    """
    import webencodings  # which a compiled package never needs

    name, line = encoding or "UTF-8", 1
    stated = webencodings.Encoding(name, codecs.lookup(name))
    try:
        texts, _ = webencodings.iter_decode(_byte_chunks(path), stated, errors="strict")
        for text in _whole_lines(texts):
            if (zero := text.find("\0")) >= 0:
                line += text.count("\n", 0, zero)
                problem = f"this is not {name} text (it holds zero bytes)"
                raise FileError(f"{path}:{line}: {problem}; save the file as UTF-8{remedy}")
            line += text.count("\n")
            yield text.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # joined files have a mark where each began
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += plain_newlines(error.object[: error.start].decode(error.encoding, "replace")).count("\n")
        raise FileError(f"{path}:{line}: this is not {name} text; save the file as UTF-8{remedy}") from None


def _whole_lines(texts: Iterable[str]) -> Iterator[str]:
    """The same text, cut only at the ends of lines."""
    held: list[str] = []
    for text in texts:
        body = text.rstrip("\r")  # the newline after a last return may be yet to come
        if end := max(body.rfind("\n"), body.rfind("\r")) + 1:
            yield plain_newlines("".join([*held, text[:end]]))
            held = []
        held.append(text[end:])
    yield plain_newlines("".join(held))


def plain_newlines(text: str) -> str:
    """Python's csv module ends lines in CR CR LF on Windows, unless the file is opened with care."""
    return text if "\r" not in text else text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def is_stream(path: PathLike) -> bool:
    """A pipe or a device, which cannot be replaced."""
    return Path(path).exists() and not Path(path).is_file()


def looks_trained(content: bytes) -> bool:
    """Whether these are the first bytes of a safetensors file, which no text has."""
    return content[6:9] == b"\0\0{"


def is_trained(path: PathLike) -> bool:
    """Whether the file's name or its first bytes are those of a trained file."""
    return Path(path).suffix == ".safetensors" or looks_trained(next(_byte_chunks(path), b""))


def require_writable(path: PathLike, reads: Iterable[PathLike] = (), *, replaces_trained: bool = False) -> None:
    """Find a bad output path before the work that would fill it. `reads` are the files that this work reads.

    No output replaces one of those, or a source; nor a trained file, unless `replaces_trained`.
    """
    with _writing(path):
        _require_permission(path)
        _require_replaceable(path, reads, replaces_trained)
        if not is_stream(path):  # some folders refuse files whatever their permissions say
            (draft := _draft_beside(Path(os.path.realpath(path)))).touch(exist_ok=False)
            draft.unlink()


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
    if not all(os.access(own, os.W_OK) for own in needed):
        raise FileError(f"{path}: cannot write it: permission denied")


def write_atomically(path: PathLike, content: bytes) -> None:
    """Write a whole file, as `atomic_writer` does. Only a trained file may take the place of a trained file."""
    with atomic_writer(path, replaces_trained=looks_trained(content)) as write:
        write(content)


@contextlib.contextmanager
def atomic_writer(path: PathLike, *, replaces_trained: bool = False) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that adds to a new file. Whatever happens, either the old file or the whole new one is left.

    It follows links, keeps the old file's permissions, and refuses what `require_writable` does.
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
    """A new, hidden file, which takes the target's name if the block ends well, and is removed otherwise."""
    draft = _draft_beside(target)
    try:
        with io.FileIO(draft, "x", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(file: io.FileIO, content: bytes) -> None:
    """An unbuffered file may take only a part at a time."""
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]


def _draft_beside(target: Path) -> Path:
    return target.with_name(f".{os.urandom(16).hex()}.draft")


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: cannot write it: {error.strerror}") from None
