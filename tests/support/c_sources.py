"""The source of every C library that ebmdsl builds, and of a model's CUDA, by file name."""

import functools
import importlib

import numpy as np

import ebmdsl
from ebmdsl.backends.c_source import row_width, specialised
from ebmdsl.backends.convolution.native import convolution_source
from ebmdsl.backends.cuda import products as products_in_cuda
from ebmdsl.backends.native import products_source
from ebmdsl.data.native import lookup_source
from ebmdsl.inference.chain.cuda import chain_passes
from ebmdsl.inference.chain.kernels.native import chain_source, higher_order_source, tuple_row_width
from ebmdsl.inference.continuous.cuda import band
from ebmdsl.inference.continuous.kernels.native import band_source
from ebmdsl.inference.dense.kernels.native import dense_source
from ebmdsl.inference.generated.native import recurrence_source
from ebmdsl.inference.graph.counts import cuda as counts_in_cuda
from ebmdsl.inference.graph.counts import may_have_counts
from ebmdsl.inference.graph.counts import native as counts_in_c
from ebmdsl.inference.graph.cuda import elimination, factor_lists, sweeper
from ebmdsl.inference.graph.kernels.native import elimination_source, sweeps_source
from ebmdsl.inference.lattice.cuda import lattice
from ebmdsl.inference.lattice.kernels.native import lattice_source
from ebmdsl.inference.layout import known_widths
from ebmdsl.inference.projective_tree.kernels.native import eisner_source
from ebmdsl.inference.tree.kernels.native import tree_source
from ebmdsl.runtime.native.native import driver_source, threaded_source, widened_source
from tests.support.paths import ROOT

FLOAT32 = np.dtype(np.float32)


def modules(pattern):
    paths = sorted(path.relative_to(ROOT).with_suffix("") for path in ROOT.glob(pattern))
    return [importlib.import_module(".".join(path.parts).removesuffix(".__init__")) for path in paths]


@functools.cache
def sources():
    found = {
        "products.c": products_source(FLOAT32),
        "windows.c": convolution_source(FLOAT32),
        "lookup.c": lookup_source(),
        "chain.c": chain_source(FLOAT32, row_width(3, FLOAT32)),
        "higher_order.c": higher_order_source(FLOAT32, tuple_row_width(3, FLOAT32)),
        "band.c": band_source(),
        "dense.c": dense_source(FLOAT32),
        "elimination.c": elimination_source(FLOAT32),
        "sweeps.c": sweeps_source(FLOAT32, 3),
        "counts.c": counts_in_c.source(FLOAT32),
        "counts_sequential.c": counts_in_c.sequential_source(),
        "lattice.c": lattice_source(FLOAT32),
        "eisner.c": eisner_source(),
        "tree.c": tree_source(),
        "driver.c": driver_source(FLOAT32, "inference/chain/kernels/assembly.h"),
        "recurrence_driver.c": driver_source(FLOAT32, "inference/generated/assembly.h"),
        "real_driver.c": driver_source(FLOAT32, "inference/continuous/kernels/assembly.h", chooses_points=True),
        "graph_driver.c": driver_source(FLOAT32, "inference/graph/kernels/assembly.h"),
        "dense_driver.c": driver_source(FLOAT32, "inference/dense/kernels/assembly.h"),
        "threaded.c": threaded_source(FLOAT32),
        "widened.c": widened_source(),
    }
    found |= {f"{name}.c": specialised(FLOAT32, f"learn/kernels/{name}.h") for name in ("descent", "planes", "fisher")}
    generated = ebmdsl.compile(ROOT / "models/ctc.ebm").compilation.fused_sources("recurrence")
    for name, sums in (("recurrence.c", 1), ("recurrence_of_minima.c", 0)):
        semiring = f"#define EBM_SUMS {sums}\n#define EBM_COUNTS {sums}\n"
        found[name] = recurrence_source(generated["recurrence_samples.c"], semiring, FLOAT32)
    return found


def cuda_sources(model):
    """The library CUDA of the model's structure, and of those to which that may hand its work."""
    engine = model.engine
    widths = known_widths(engine.vocabulary)
    plan = engine.plan.refined(widths)
    names = {plan.name, plan.fallback.refined(widths).name} if plan.name == "continuous" else {plan.name}
    has_windows = any(term.reach > 1 for term in engine.program.energy.terms)
    names |= {"graph"} if "dense" in names or ("chain" in names and has_windows) else set()
    dtype, labels = engine.dtype, max([1, *widths.values()])
    found = {"products.cu": products_in_cuda.products_source(dtype)}
    if "chain" in names:
        found["chains.cu"] = chain_passes.chain_source(dtype)
    if "continuous" in names:
        found["band.cu"] = band.cuda_source()
    if "lattice" in names:
        found |= lattice.sources(dtype, labels)
    if "graph" in names:
        found |= elimination.sources(dtype, labels) | sweeper.sources(dtype, labels)
        found["factors.cu"] = factor_lists.source()
        if may_have_counts(engine.program.energy.terms):
            found["counts.cu"] = counts_in_cuda.source(dtype)
    return found
