"""The source of every C library that ebmdsl builds, by file name."""

import functools
import importlib

import numpy as np

import ebmdsl
from ebmdsl.backends.build import array_sources
from ebmdsl.data.native import lookup_source
from ebmdsl.inference.generated.native import recurrence_source
from ebmdsl.learn.kernels.native import kernel_sources as optimiser_sources
from ebmdsl.runtime.native.native import driver_source
from tests.support.paths import ROOT

FLOAT32 = np.dtype(np.float32)


def modules(pattern):
    paths = sorted(path.relative_to(ROOT).with_suffix("") for path in ROOT.glob(pattern))
    return [importlib.import_module(".".join(path.parts).removesuffix(".__init__")) for path in paths]


@functools.cache
def sources():
    found = array_sources("c", FLOAT32, has_nets=True) | {"lookup.c": lookup_source()}
    found["driver.c"] = driver_source(FLOAT32, "inference/chain/kernels/assembly.h")
    found |= optimiser_sources(FLOAT32)
    for module in modules("ebmdsl/inference/*/kernels/__init__.py"):
        found |= module.kernel_sources("c", FLOAT32, 3)
    generated = ebmdsl.compile(ROOT / "models/warp.ebm").compilation.fused_sources("recurrence")
    semiring = "#define EBM_SUMS 1\n#define EBM_COUNTS 1\n"
    found["recurrence.c"] = recurrence_source(generated["recurrence_samples.c"], semiring, FLOAT32)
    return found
