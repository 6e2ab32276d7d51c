"""When a model changes from its NumPy program to generated C, which is faster but first has to be built.

The choice rests on the amount of work that the model has been given, never on a clock or on what the cache holds. So a
program takes the same path each time that it runs. Work is counted in bytes of tables. On a GPU, generated CUDA runs
from the start.
"""

import math
import os

from ebmdsl.errors import UsageError, unknown_choice

# NumPy takes about as long for this much work as the C compiler does for a model's loops, if its energy has up to so
# many operations. Beyond that, the build takes longer in proportion.
_WORK_OF_A_BUILD, _OPERATIONS_OF_A_BUILD = 1 << 24, 100
# The work that NumPy could do in the time that the Python around any call takes.
_WORK_OF_A_CALL = 1 << 16
# So many strings at once repay the C that looks them up, which is short and is built once for all models.
_STRINGS_OF_A_BUILD = 1 << 17
_CHOICES = ("auto", "always", "never")


class WorkMeter:
    """Adds up the work of a model whose energy has so many `operations`.

    The environment variable EBMDSL_GENERATE may settle the choice instead.
    """

    def __init__(self, operations: int = 0) -> None:
        self._work_of_build = _WORK_OF_A_BUILD * max(1, operations / _OPERATIONS_OF_A_BUILD)
        self._choice, self._work = os.environ.get("EBMDSL_GENERATE") or "auto", 0
        if self._choice not in _CHOICES:
            raise UsageError(unknown_choice("value of EBMDSL_GENERATE", self._choice, _CHOICES))

    def add(self, work: int, calls: int = 1) -> None:
        """Counts some work that is about to be done, in so many calls."""
        self._work += work + calls * _WORK_OF_A_CALL

    def repays_a_build(self, work: int) -> bool:
        """Whether this work would do so by itself."""
        return work >= self._work_of_build

    def strings_for_c(self, backend: str) -> float:
        """The fewest strings that C is to read or look up, given the host's back end: any, once the model is fused."""
        if self.is_fused(backend):
            return 0
        return _STRINGS_OF_A_BUILD if backend != "numpy" and self._choice == "auto" else math.inf

    def is_fused(self, backend: str) -> bool:
        """Whether generated code is to run on this back end."""
        if backend == "numpy" or self._choice != "auto":
            return backend != "numpy" and self._choice == "always"
        # CuPy, too, builds a kernel for each kind of operation, and then launches many more of them.
        return backend == "cuda" or self._work >= self._work_of_build
