"""The C kernels under AddressSanitizer and UBSan."""

import pytest

from tests.support.sanitized.run import HERE, run

# Each function has one fault of a kind that a kernel could have.
PLANTED = '''
import sys
import numpy as np
from ebmdsl.backends.c_calls import REAL, Function, Library, Out
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.build import build

source = specialised(np.dtype("float32"), "backends/arena.h") + """
int masked(real *three) { return load_first(three + 1, 3)[0] > 1; }
int in_arena(real *three) {
  Arena arena = {0};
  real *first = ALLOC(&arena, real, 3), *second = ALLOC(&arena, real, 3);
  first[3] = second[0];
  return 0;
}
int wrapping(real *three) { return (int32_t)three[0] + INT32_MAX == 0; }
"""
Library(lambda: source, np.dtype("float32"), build).call(Function(sys.argv[1], three=Out(REAL)), np.ones(3, "float32"))
'''


def test_every_kernel_stays_in_bounds_at_edge_sizes_and_when_interrupted():
    result = run(HERE / "workloads.py", "float32", 3, traps=True, capture_output=True)
    assert result.returncode == 0, f"{result.stderr[-6000:]}\nFor the cause of an ILL, use tests.support.sanitized.run."
    assert result.stdout.split() == ["idle:"], "give these kernels some work in sanitized/workloads.py"


@pytest.mark.parametrize(
    ("function", "traps", "report"),
    [
        ("masked", True, "heap-buffer-overflow"),
        ("in_arena", True, "use-after-poison"),
        ("wrapping", True, "AddressSanitizer: ILL"),
        ("wrapping", False, "signed integer overflow"),
    ],
)
def test_a_planted_fault_is_caught(function, traps, report):
    result = run("-c", PLANTED, function, traps=traps, capture_output=True)
    assert result.returncode and report in result.stderr
