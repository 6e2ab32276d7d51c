"""The child process in which kernels run. AddressSanitizer lives there, and a fault ends only it."""

import atexit
import os
import re
import socket
import struct
import subprocess
import tempfile
import threading
from dataclasses import dataclass

from tests.support.emulator import build, memory
from tests.support.emulator.errors import KernelFault, require_unforked

_LOAD, _LAUNCH = range(2)
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:quarantine_size_mb=1:print_legend=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


@dataclass(frozen=True)
class Loaded:
    handle: int
    most_threads: int
    parameters: list  # of (is_pointer, a type such as "f4" or "?0")


class DeviceProcess:
    def __init__(self):
        self.child, self.owner = None, None
        self.lock = threading.RLock()
        atexit.register(self.stop)

    def load(self, library, name):
        require_unforked(memory.arena().owner)
        if not self.child:
            self._start()
        if (library, name) not in self.loaded:
            reply = self._ask(_LOAD, f"{library}\0emu_{name}\0".encode(), 24, library, name)
            handle, most_threads, count = struct.unpack("3Q", reply)
            codes = struct.iter_unpack("?cb", self.socket.recv(3 * count, socket.MSG_WAITALL) if count else b"")
            parameters = [(is_pointer, f"{kind.decode()}{size}") for is_pointer, kind, size in codes]
            self.loaded[library, name] = Loaded(handle, most_threads, parameters)
        return self.loaded[library, name]

    def launch(self, library, name, words):
        """The words are `Launch` of device.cpp and what follows it."""
        self._ask(_LAUNCH, struct.pack(f"{len(words)}Q", *words), 1, library, name)

    def stop(self):
        if self.child and self.owner == os.getpid():
            self.child.kill()
            self.child.wait()
            self.socket.close()
            self.log.close()
            self.child = None

    def _start(self):
        program, file = build.device_program(), memory.arena().file
        self.socket, theirs = socket.socketpair()
        self.log, self.loaded, self.owner = tempfile.TemporaryFile(), {}, os.getpid()  # noqa: SIM115
        with theirs:
            self.child = subprocess.Popen(
                [program, str(file), str(memory.DEVICE_ADDRESS), str(memory.ARENA_BYTES)],
                stdin=theirs,
                stderr=self.log,
                pass_fds=[file],
                env=os.environ | _SANITIZER_OPTIONS | {"LD_PRELOAD": ""},
            )

    def _ask(self, request, body, reply_bytes, library, name):
        try:
            self.socket.sendall(struct.pack("2Q", request, len(body)) + body)
            if reply := self.socket.recv(reply_bytes, socket.MSG_WAITALL):
                return reply
        except ConnectionError:
            pass
        except BaseException:  # an interrupt; the reply would be taken for the next one
            self.stop()
            raise
        self.child.wait()
        self.log.seek(0)
        report = self.log.read().decode(errors="replace")
        self.stop()
        raise KernelFault(f"kernel {name}: {_readable(report, library.with_name('kernel.cu'))}")


def _readable(report, source):
    """The head of a report, and the lines of source that it mentions."""
    head = re.split(r"\n\n|Shadow bytes", report.strip("=\n"))[0]
    if "AddressSanitizer" in head:
        head = f"out-of-bounds access\n{head}"
    lines = source.read_text("utf-8").split("\n")
    numbers = dict.fromkeys(int(number) for number in re.findall(r"(?:kernel\.cu:|line )(\d+)", head))
    return "\n".join([head, *(f"{source}:{n}: {lines[n - 1].strip()}" for n in numbers if n <= len(lines))])


device_process = DeviceProcess()
