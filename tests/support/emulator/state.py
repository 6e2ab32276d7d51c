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
    grids: list = field(default_factory=list)  # (name, blocks, threads) of each of those launches
    operations: int = 0  # calls of CuPy's own functions that make or change an array
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    copies_to_device: int = 0
    copies_to_host: int = 0  # on a GPU, each of these waits for all earlier work
    synchronisations: int = 0
    peak_bytes: int = 0

    @property
    def launches(self):
        return self.kernels.total()

    @property
    def calls(self):
        """What the host asks of the device, at some microseconds each: launches, CuPy's operations and uploads."""
        return self.launches + self.operations + self.copies_to_device

    @property
    def waits(self):
        """The times that the host stands still until the device has done all its work."""
        return self.copies_to_host + self.synchronisations

    def reset(self):
        self.__init__()

    def sent(self, size):
        self.bytes_to_device += size
        self.copies_to_device += 1

    def fetched(self, size):
        self.bytes_to_host += size
        self.copies_to_host += 1


settings, counters = Settings(), Counters()
