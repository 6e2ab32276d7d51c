"""The source of every C library that ebmdsl builds, and of a model's CUDA, by file name."""

import functools
import importlib

import numpy as np

import ebmdsl
from ebmdsl.backends.build import array_sources
from ebmdsl.data.native import lookup_source
from ebmdsl.inference.generated.native import recurrence_source
from ebmdsl.inference.graph.counts import cuda as counts_in_cuda
from ebmdsl.inference.graph.counts import may_have_counts
from ebmdsl.inference.graph.counts import native as counts_in_c
from ebmdsl.inference.layout import known_widths
from ebmdsl.learn.kernels.native import kernel_sources as optimiser_sources
from ebmdsl.runtime.native.native import driver_source, widened_source
from tests.support.paths import ROOT

FLOAT32 = np.dtype(np.float32)


def modules(pattern):
    paths = sorted(path.relative_to(ROOT).with_suffix("") for path in ROOT.glob(pattern))
    return [importlib.import_module(".".join(path.parts).removesuffix(".__init__")) for path in paths]


@functools.cache
def sources():
    found = array_sources("c", FLOAT32, has_nets=True) | {"lookup.c": lookup_source()}
    found["driver.c"] = driver_source(FLOAT32, "inference/chain/kernels/assembly.h")
    found["recurrence_driver.c"] = driver_source(FLOAT32, "inference/generated/assembly.h")
    found["real_driver.c"] = driver_source(FLOAT32, "inference/continuous/kernels/assembly.h", chooses_points=True)
    found["widened.c"] = widened_source()
    found["graph_driver.c"] = driver_source(FLOAT32, "inference/graph/kernels/assembly.h")
    found["dense_driver.c"] = driver_source(FLOAT32, "inference/dense/kernels/assembly.h")
    found |= optimiser_sources(FLOAT32) | {"counts.c": counts_in_c.source(FLOAT32)}
    found["counts_sequential.c"] = counts_in_c.sequential_source()
    for module in modules("ebmdsl/inference/*/kernels/__init__.py"):
        found |= module.kernel_sources("c", FLOAT32, 3)
    generated = ebmdsl.compile(ROOT / "models/warp.ebm").compilation.fused_sources("recurrence")
    semiring = "#define EBM_SUMS 1\n#define EBM_COUNTS 1\n"
    found["recurrence.c"] = recurrence_source(generated["recurrence_samples.c"], semiring, FLOAT32)
    return found


def cuda_sources(model):
    """The library CUDA of the model's structure, and of those to which that may hand its work."""
    engine = model.engine
    widths = known_widths(engine.vocabulary)
    plan = engine.plan.refined(widths)
    names = {plan.name, plan.fallback.refined(widths).name} if plan.name == "continuous" else {plan.name}
    has_windows = any(term.reach > 1 for term in engine.program.energy.terms)
    names |= {"graph"} if "dense" in names or ("chain" in names and has_windows) else set()
    found = array_sources("cuda", engine.dtype, engine.program.schema.has_nets)
    if "graph" in names and may_have_counts(engine.program.energy.terms):
        found["counts.cu"] = counts_in_cuda.source(engine.dtype)
    for name in sorted(names):
        for module in modules(f"ebmdsl/inference/{name}/kernels/__init__.py"):
            found |= module.kernel_sources("cuda", engine.dtype, max([1, *widths.values()]))
    return found
