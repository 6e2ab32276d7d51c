"""The generated C of every bundled model compiles without a warning. Set CC to try another compiler."""

import re
import subprocess

import numpy as np
import pytest

import ebmdsl
from ebmdsl.backends import c_compiler
from ebmdsl.backends.c_source import specialised
from tests.support.paths import MODELS


@pytest.mark.parametrize(("language", "header"), [("c", "backends/loops.h"), ("native", "runtime/native/unit.h")])
def test_no_warnings(tmp_path, language, header):
    dtype = np.dtype(np.float64 if language == "native" else np.float32)  # a native loss is always in float64
    start = f"#define EBM_MODEL_DOUBLE 1\n{specialised(dtype, header)}"
    units = [
        (f"{path.stem}/{name}", text)
        for path in sorted(MODELS.glob("*.ebm"))
        for name, text in ebmdsl.compile(path).compilation.fused_sources(language).items()
        if name.endswith(".c")
    ]
    # As one file, so that the headers are read once. Each unit's own names get its number.
    texts = [start]
    for number, (name, text) in enumerate(units):
        defined = {"Kept", *re.findall(r"^(?:static )?(?:void|int) (\w+)\(", text, re.MULTILINE)}
        texts += [f"#define {each} {each}_of_{number}" for each in defined]
        texts += [f'#line 1 "{name}"', text, *(f"#undef {each}" for each in defined)]
    (source := tmp_path / "units.c").write_text("\n".join(texts))
    allowed = "-Wno-bitwise-instead-of-logical"  # Clang's; `&` joins conditions without a branch
    command = [*c_compiler.find(), "-Wall", "-Werror", allowed, "-fsyntax-only", source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert len(units) > 20 and result.returncode == 0, result.stderr[:6000]
