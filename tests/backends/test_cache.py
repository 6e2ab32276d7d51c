"""The build cache: shared, mended, private and bounded."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import ebmdsl
from ebmdsl.backends import build, cache
from tests.support.commands import run_python

# Each process rewrites, damages and trims the entries that the others are reading.
CONTEND = """
import os
from ebmdsl.backends import cache
cache.MOST_ENTRIES = 4
for n in range(150):
    path, content = cache.entry(".bin", str(n % 7)), bytes([n % 7]) * 50_000
    assert cache.kept(path, lambda: content) == content
    if n % 5 == 0:
        try:
            os.truncate(path, 100)
        except FileNotFoundError:
            pass
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EBMDSL_CACHE", str(tmp_path / "above/cache"))
    return cache.cache_folder()


def kept(key, content=b"new"):
    return cache.kept(cache.entry(".bin", key), lambda: content)


def test_an_entry_is_made_once_and_is_its_user_s_alone(folder):
    assert kept("a", b"first") == kept("a") == b"first"
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_processes_share_it(folder):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: run_python("-c", CONTEND, cwd=folder), range(3)))
    assert {path.suffix for path in folder.iterdir()} <= {".bin"}


@pytest.mark.parametrize("damage", ["flipped", "empty", "another's", "a link", "a pipe", "open to others"])
def test_a_doubtful_entry_is_made_again(folder, damage):
    kept("a", b"old"), kept("b", b"old")
    path, stored = cache.entry(".bin", "a"), cache.entry(".bin", "a").read_bytes()
    path.rename(elsewhere := folder.parent / path.name)
    {
        "flipped": lambda: path.write_bytes(b"x" + stored[1:]),
        "empty": path.touch,
        "another's": lambda: cache.entry(".bin", "b").rename(path),
        "a link": lambda: path.symlink_to(elsewhere),
        "a pipe": lambda: os.mkfifo(path),
        "open to others": lambda: elsewhere.rename(path).chmod(0o666),
    }[damage]()
    assert kept("a") == b"new" and kept("a", b"newer") == b"new"


@pytest.mark.parametrize("exposure", ["folder", "above", "owner"])
def test_a_folder_that_others_can_change_is_neither_read_nor_written(folder, monkeypatch, exposure):
    kept("a", b"planted")
    if exposure == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        (folder if exposure == "folder" else folder.parent).chmod(0o777)
    with pytest.warns(ebmdsl.EbmWarning, match="other users can change"):
        assert kept("a") == kept("b") == b"new" and len(list(folder.iterdir())) == 1


def test_a_sticky_folder_above_is_safe(folder):
    folder.parent.chmod(0o1777)
    assert cache.cache_folder() == folder


def test_without_a_home_it_lives_among_the_temporary_files(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # not even root can make a folder in it
    monkeypatch.delenv("EBMDSL_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert kept("a", b"first") == kept("a") and cache.cache_folder() == tmp_path.resolve() / f"ebmdsl-{os.geteuid()}"


def test_a_library_loads_though_the_cache_cannot_be_written(folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("ebmdsl.files.replacing", refuse)
    assert build.build("int seven(void) { return 7; }").seven() == 7 and not list(folder.iterdir())


@pytest.mark.parametrize("limit", [{"MOST_BYTES": 5500}, {"MOST_ENTRIES": 6}])
def test_it_drops_what_was_used_longest_ago_and_nothing_of_the_user_s(folder, monkeypatch, limit):
    monkeypatch.setattr(cache, *limit.copy().popitem())
    (folder / "notes.txt").write_bytes(bytes(10_000))
    for n in range(12):
        kept(str(n), bytes(1000))
        os.utime(cache.entry(".bin", str(n)), (n, n))
        assert kept("0") == bytes(1000)
    assert set(folder.iterdir()) == {folder / "notes.txt", *(cache.entry(".bin", str(n)) for n in (0, 8, 9, 10, 11))}
