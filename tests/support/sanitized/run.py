"""Running Python with the C kernels built under AddressSanitizer and UBSan.

`python -m tests.support.sanitized.run ARGUMENTS` takes the arguments of Python, such as
`-m pytest -s tests/inference/chain/test_kernels.py`.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from ebmdsl.backends import c_compiler

HERE = Path(__file__).parent
FLAGS = [
    *("-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    # These make the builds several times quicker.
    *("-Dalways_inline=unused", "-fno-sanitize-address-use-after-scope"),
    "--param=asan-instrumentation-with-call-threshold=0",
    *("-DWORK_BETWEEN_CLOCK_READS=64", "-DSECONDS_BETWEEN_QUESTIONS=0"),  # so that small work can be interrupted
    "-DLEAST_SEGMENTED_BYTES=0",  # and small eliminations keep only checkpoints
    "-DWORK_OF_A_THREAD=64",  # and shared
]


# The same checks build in two thirds of the time if one that fails executes an illegal instruction, with no message.
TRAPS = "-fsanitize-undefined-trap-on-error"


def run(*arguments, traps=False, **options):
    compiler = c_compiler.find()
    asked = subprocess.run([*compiler, "-print-file-name=libasan.so"], capture_output=True, text=True)
    environment = {
        "LD_PRELOAD": asked.stdout.strip(),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:handle_sigill=1",
        "CC": shlex.join(["env", "-u", "LD_PRELOAD", *compiler]),  # which would run at half its speed under ASan
        "EBMDSL_CFLAGS": shlex.join([*FLAGS, TRAPS] if traps else FLAGS),
    }
    return subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | environment, text=True, **options)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]).returncode)
