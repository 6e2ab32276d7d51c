"""The user's cache of built libraries, compiled programs and parser tables.

Entries are loaded as code, so only a folder and files that nobody else can change are used. An entry ends in a hash
of its name and content, since a damaged one could crash the process. It appears by a rename, so processes share the
folder without locks.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ebmdsl import files
from ebmdsl.errors import warn

MOST_BYTES, MOST_ENTRIES = 256 << 20, 4096
# Trimming lists the folder, so a process does it on its first store, and then after each such share of the limits.
_SHARE_BETWEEN_TRIMS = 1 / 32
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_HOUR = 3600  # seconds
_HAS_OWNERS = os.name == "posix"
_READING = sum(getattr(os, flag, 0) for flag in ("O_RDONLY", "O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
# Entries and their temporary files. The user may name a folder that holds other files too.
_OUR_NAME = re.compile(r"\.?[0-9a-f]{32}\.[\w.]+")
_share_before_trim: dict[Path, float] = {}  # by folder, the share of the limits left to store before a trim
_say_once = functools.cache(warn)


def cache_folder() -> Path | None:
    """EBMDSL_CACHE, or else the user's cache or temporary folder; None if none can be made and kept private."""
    for candidate in _candidates():
        try:
            candidate.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder = candidate.resolve()
            if (exposed := _exposed_part(folder)) is None:
                return folder
        except (OSError, RuntimeError):
            continue
        _say_once(f"not using the build cache {folder}, since other users can change {exposed}; set EBMDSL_CACHE")
    return None


def entry(suffix: str, *key: str) -> Path | None:
    """The path of the entry for a key, which need not exist; None if there is no cache."""
    folder = cache_folder()
    name = hashlib.sha256("\0".join(key).encode(errors="surrogatepass")).hexdigest()[:32]
    return folder / (name + suffix) if folder else None


def kept(path: Path | None, make: Callable[[], bytes]) -> bytes:
    """The entry's content. If it is missing or damaged, `make()` gives it, and it is stored where that is possible."""
    if (content := read_whole(path)) is None:
        content = make()
        with contextlib.suppress(OSError):
            if path:
                _store(path, content)
    return content


def read_whole(path: Path | None) -> bytes | None:
    """The entry's content; None if it is missing or damaged, or if another user could have changed it."""
    if path is None:
        return None
    try:
        with os.fdopen(os.open(path, _READING), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or not _is_private(status):
                return None
            stored = file.read()
    except OSError:
        return None
    if time.time() - status.st_atime > _HOUR:  # many file systems do not note a read
        with contextlib.suppress(OSError):
            os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
    content = stored[:-_CHECKSUM_BYTES]
    return content if _checksum(path, content) == stored[-_CHECKSUM_BYTES:] else None


def _candidates() -> Iterator[Path]:
    if named := os.environ.get("EBMDSL_CACHE"):
        yield Path(named)
        return
    with contextlib.suppress(RuntimeError):  # there may be no home
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ebmdsl")
    import tempfile

    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir(), f"ebmdsl-{os.geteuid() if _HAS_OWNERS else 'cache'}")


def _exposed_part(folder: Path) -> Path | None:
    """The folder, or one above it, that another user can change; None if there is none.

    Whoever can write to a folder above can swap this one for another, unless it is sticky, as /tmp is.
    """
    if not _HAS_OWNERS:
        return None
    if not _is_private(folder.stat()):
        return folder
    trusted_users = (os.geteuid(), 0, Path(folder.anchor).stat().st_uid)  # a user namespace gives root another number
    for parent in folder.parents:
        status = parent.stat()
        if status.st_uid not in trusted_users or (_others_may_write(status) and not status.st_mode & stat.S_ISVTX):
            return parent
    return None


def _is_private(status: os.stat_result) -> bool:
    return not _HAS_OWNERS or (status.st_uid == os.geteuid() and not _others_may_write(status))


def _others_may_write(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)))


def _is_own_group(number: int) -> bool:
    """Whether the group holds only this user. Many systems give each user such a group, which may write by default."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _store(path: Path, content: bytes) -> None:
    with files.replacing(path, mode=0o600) as file:
        files.write_whole(file, content + _checksum(path, content))
    share_left = _share_before_trim.get(path.parent, 0) - max(len(content) / MOST_BYTES, 1 / MOST_ENTRIES)
    _share_before_trim[path.parent] = share_left if share_left > 0 else _SHARE_BETWEEN_TRIMS
    if share_left <= 0:
        _trim(path.parent)


def _trim(folder: Path) -> None:
    """Removes what was used longest ago, which in time includes the temporary files of killed processes."""
    found = []
    for name in filter(_OUR_NAME.fullmatch, (path.name for path in folder.iterdir())):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = (folder / name).lstat()
            found.append((max(status.st_atime, status.st_mtime), status.st_size, name))
    total, share = 0, 1 - _SHARE_BETWEEN_TRIMS
    for count, (_, size, name) in enumerate(sorted(found, reverse=True), 1):
        total += size
        if total > share * MOST_BYTES or count > share * MOST_ENTRIES:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
