"""Compiling CUDA source for the host, with a cache on disk that test workers share."""

import fcntl
import functools
import hashlib
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path

from tests.support.emulator.errors import CompileException

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("EBMDSL_EMULATOR_CACHE") or Path(tempfile.gettempdir()) / f"ebmdsl-emulator-{os.getuid()}")
SANITIZERS = "-fsanitize=address,alignment,bounds,signed-integer-overflow,shift-exponent,integer-divide-by-zero"
COMMON_FLAGS = ("-std=gnu++17", "-fno-exceptions", "-fno-rtti", "-pipe", "-w")
KERNEL_FLAGS = (
    *("-Og", "-g1", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-fno-gnu-unique", "-fno-strict-aliasing"),
    *("-fno-threadsafe-statics", "-fno-math-errno", "-ftrivial-auto-var-init=pattern"),
    *(SANITIZERS, "-fno-sanitize-recover=all", "-fno-sanitize-address-use-after-scope"),
)

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_KERNEL = re.compile(rf"__global__\s+void\s+(?:__launch_bounds__\s*({_PARENTHESES})\s*)?(\w+)")
_SHARED = re.compile(r"(?:static\s+)?__shared__((?:[^;{]|\{[^}]*\})*);")


def _compiler(*arguments, source=None):
    try:
        done = subprocess.run(["g++", *map(str, arguments)], input=source, capture_output=True, text=True)
    except FileNotFoundError:
        raise CompileException("the CUDA emulator needs g++ 12 or later, with AddressSanitizer") from None
    if done.returncode:
        raise CompileException(done.stderr[:6000])
    return done.stdout


@functools.cache
def _toolchain():
    own = sorted(path for path in HERE.iterdir() if path.suffix in (".h", ".cpp") or path.name == "build.py")
    return _compiler("--version") + "".join(path.read_text("utf-8") for path in own)


def _cached(source, name, make):
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    if CACHE.stat().st_uid != os.getuid():
        raise CompileException(f"{CACHE} is another user's; name a folder in EBMDSL_EMULATOR_CACHE")
    folder = CACHE / hashlib.sha256((_toolchain() + source).encode()).hexdigest()[:20]
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / name).exists():
            make(folder / "unfinished")
            (folder / "unfinished").rename(folder / name)
    return folder / name


def device_program():
    def make(output):
        _compiler(*COMMON_FLAGS, "-O2", "-c", HERE / "device.cpp", "-o", objects := output.with_suffix(".o"))
        _compiler(SANITIZERS, "-rdynamic", objects, "-ldl", "-o", output)

    return _cached("", "device", make)


def library(source):
    """A shared library with a symbol `emu_NAME` for each kernel. The source lies beside it, as kernel.cu."""

    def make(output):
        (path := output.with_name("kernel.cu")).write_text(source, "utf-8")
        expanded = _compiler(*COMMON_FLAGS, "-E", "-nostdinc", "-include", HERE / "cuda.h", "-x", "c++", path)
        _compiler(*COMMON_FLAGS, *KERNEL_FLAGS, "-x", "c++-cpp-output", "-", "-o", output, source=_for_host(expanded))

    return _cached(source, "kernel.so", make)


def _for_host(expanded):
    serial = itertools.count()

    def static_and_announced(match):
        calls = " + ".join(f"emu::declare_shared(&{name}, sizeof {name})" for name in _declared_names(match[1]))
        return f"static {match[1]}; const int emu_shared_{next(serial)} = {calls};"

    entries = "".join(
        f'extern "C" const emu::Kernel emu_{name} = emu::Entry<{name}>::described{bounds or "()"};\n'
        for bounds, name in _KERNEL.findall(expanded)
    )
    plain = _KERNEL.sub(lambda match: f"void {match[2]}" + "\n" * match[0].count("\n"), expanded)
    return _SHARED.sub(static_and_announced, plain) + entries


def _declared_names(declaration):
    for innermost in (r"\{[^{}]*\}", r"\[[^][]*\]", r"\([^()]*\)", r"<[^<>]*>", r"__attribute__"):
        found = True
        while found:
            declaration, found = re.subn(innermost, " ", declaration)
    return [re.findall(r"\w+", declarator)[-1] for declarator in declaration.split(",")]
