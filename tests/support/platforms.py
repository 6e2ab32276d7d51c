"""Building C for other platforms with zig."""

import subprocess
import sys

ZIG = [sys.executable, "-m", "ziglang", "cc"]
WINDOWS, MACOS, WEBASSEMBLY, ARM_LINUX = "x86_64-windows-gnu", "aarch64-macos", "wasm32-wasi", "aarch64-linux-musl"
# How a binary of each platform starts.
MAGIC = {WINDOWS: b"MZ", MACOS: b"\xcf\xfa\xed\xfe", WEBASSEMBLY: b"\0asm", ARM_LINUX: b"\x7fELF"}


def cross_build(target, sources, output, *flags):
    """Compiles and links the files, and returns the binary's content. A symbol that the platform lacks is an error."""
    command = [
        *ZIG,
        "-target",
        target,
        "-s",
        "-fno-sanitize=undefined",
        *flags,
        *map(str, sources),
        "-o",
        output,
        "-lm",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]
    binary = output.read_bytes()
    assert binary.startswith(MAGIC[target])
    return binary
