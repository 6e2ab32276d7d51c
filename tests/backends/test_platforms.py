"""The library's C on other platforms, and how a compiler is named and stopped on Windows."""

import re
import subprocess

import pytest

from ebmdsl.backends import c_compiler
from ebmdsl.errors import BackendError
from tests.support.c_sources import sources
from tests.support.platforms import MACOS, WEBASSEMBLY, WINDOWS, cross_build

# In WebAssembly `longjmp` is an exception, whose tag zig's C library leaves to the program.
JUMP_TAG = r'__asm__(".weak __c_longjmp\n.tagtype __c_longjmp i32\n__c_longjmp:\n");'
JUMP_FLAGS = ["-mexception-handling", "-mllvm", "-wasm-enable-sjlj"]
LIBRARY_FLAGS = {
    WINDOWS: ["-shared", "-march=x86_64_v3"],
    MACOS: ["-shared"],
    WEBASSEMBLY: ["-mexec-model=reactor", "-Wl,--export-dynamic", "-fvisibility=default", "-msimd128", *JUMP_FLAGS],
}


@pytest.mark.parametrize("target", LIBRARY_FLAGS)
def test_every_library_links_and_exports_its_entry_points(target, tmp_path):
    for name, source in sources().items():
        (tmp_path / name).write_text(source + (JUMP_TAG if target == WEBASSEMBLY else ""), encoding="utf-8")
        binary = cross_build(target, [tmp_path / name], tmp_path / "library", "-O0", *LIBRARY_FLAGS[target])
        compiled = subprocess.run(["cc", "-E", tmp_path / name], capture_output=True, text=True, check=True).stdout
        entry_points = re.findall(r"^(?:int|void) (ebm_\w+)\(", compiled, re.MULTILINE)
        assert entry_points and [each for each in entry_points if each.encode() not in binary] == [], name


@pytest.mark.parametrize(
    ("is_windows", "text", "words"),
    [
        (False, r"ccache 'my cc' -DA=\"b\" -I#", ["ccache", "my cc", '-DA="b"', "-I#"]),
        (True, r"C:\zig\zig.exe cc", [r"C:\zig\zig.exe", "cc"]),
        (
            True,
            r'"C:\Program Files\zig.exe" cc -I"C:\O' + "'" + 'Neil"',
            [r"C:\Program Files\zig.exe", "cc", r"-IC:\O'Neil"],
        ),
        (True, "", []),
    ],
)
def test_a_command_is_split_as_the_platform_does(monkeypatch, is_windows, text, words):
    monkeypatch.setattr(c_compiler, "_IS_WINDOWS", is_windows)
    monkeypatch.setenv("CC", text)
    assert c_compiler.words_of("CC") == words


def test_a_path_with_spaces_needs_no_quotes(monkeypatch, tmp_path):
    (compiler := tmp_path / "my cc").touch(0o755)
    monkeypatch.setenv("CC", str(compiler))
    assert c_compiler.find() == (str(compiler),)
    monkeypatch.setenv("CC", '"cc')
    with pytest.raises(BackendError, match="CC cannot be read as a command: no closing quotation"):
        c_compiler.find()


def test_windows_takes_zig_and_ends_it_without_process_groups(monkeypatch):
    monkeypatch.setattr(c_compiler, "_IS_WINDOWS", True)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delattr("os.killpg")
    assert "ziglang" in c_compiler.find()
    commands = []

    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command))
    monkeypatch.setattr(c_compiler, "check_cancelled", interrupt)
    with pytest.raises(KeyboardInterrupt):
        c_compiler.version(("true",))
    assert [command[:3] for command in commands] == [["taskkill", "/F", "/T"]]
