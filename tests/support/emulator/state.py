"""The emulator's settings and counters, which the fixture `cuda` resets for each test."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Settings:
    order: str | None = None  # None cycles through all of them
    seed: int = 0
    capacity: int = 1 << 30  # bytes of device memory
    pool_limit: int = 0
    current_device: int = 0  # all arrays are on device 0, so no kernel runs while this is another
    elsewhere: object = None  # an array that `asarray` takes for one on another GPU
    kernel_seconds: float = 60  # of processor time, after which a launch counts as deadlocked


@dataclass
class Counters:
    kernels: Counter = field(default_factory=Counter)  # launches of each RawKernel, by name
    operations: int = 0  # calls of CuPy's own functions that make or change an array
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    copies_to_device: int = 0
    copies_to_host: int = 0  # on a GPU, each of these waits for all earlier work
    peak_bytes: int = 0

    @property
    def launches(self):
        return self.kernels.total()

    def reset(self):
        self.__init__()

    def sent(self, size):
        self.bytes_to_device += size
        self.copies_to_device += 1

    def fetched(self, size):
        self.bytes_to_host += size
        self.copies_to_host += 1


settings, counters = Settings(), Counters()
