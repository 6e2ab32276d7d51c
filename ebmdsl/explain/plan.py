"""Asks a model's plan to describe itself, on the user's samples or on synthetic ones.

The *plan* is the choice of inference algorithms for a model. *Probes* are the samples on which it measures their cost,
such as the width of a junction tree. `host` is the model's engine with its arrays on the CPU.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ebmdsl.backends.threads import run_each
from ebmdsl.compiler.compilation import Compilation
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.data.encoding import encode
from ebmdsl.data.packing import Packer
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DataError
from ebmdsl.explain.generated import describe_generated
from ebmdsl.inference.describe import PlanText, describe, describe_device
from ebmdsl.inference.latents import LatentPlan, plan_latents
from ebmdsl.inference.layout import known_widths
from ebmdsl.inference.probes import ASSUMED_LABELS, ProbeBatch, Probes
from ebmdsl.inference.synthetic import synthetic_labels, synthetic_sample
from ebmdsl.program.options import Inference
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.parameters import Parameters

# The values that all of a model's sizes take in turn in synthetic samples: for the report, and for deciding whether to
# sum latents out.
_SIZES = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
_SIZES_FOR_LATENTS = (8, 16, 32, 64)
_FIXED_SIZE = 8  # where no variable depends on a size
# The samples stop growing when any input or variable exceeds the first count, or a variable exceeds the second.
_MOST_ELEMENTS, _MOST_GROWING_ELEMENTS = 1 << 20, 5000


def describe_plan(engine: Engine, compilation: Compilation, dataset: Dataset | None, loss: str | None) -> PlanText:
    """The algorithms of the model's queries, and of `loss` or else the declared loss, with their costs on `dataset`."""
    host, graph = engine.on_host(), compilation.graph
    probes = (
        _synthetic_probes(host, graph, host.inference, _SIZES) if dataset is None else _probes(host, graph, dataset)
    )
    plan, sections = describe(engine.plan, probes, engine.program.loss if loss is None else engine.loss(loss)), []
    if engine.program.has_latents:
        sections.append(_describe_latents(engine, graph, engine.trained_loss if loss is None else loss))
    if engine.kernels.host is not engine.kernels:
        sections.append(describe_device(engine.plan, probes.widths))
    no_samples = _no_samples(engine, engine.vocabulary)
    return plan.followed_by([*sections, describe_generated(engine, compilation, no_samples, loss)])


def _no_samples(engine: Engine, vocabulary: Vocabulary) -> Batch:
    """An empty batch, with synthetic labels if the vocabulary is not learned yet."""
    if not vocabulary.is_learned:
        vocabulary = Vocabulary(vocabulary.schema, synthetic_labels(vocabulary.schema, ASSUMED_LABELS))
    return engine.batch(Dataset((), {}, {}, np.arange(0), Origin()), vocabulary)


def reason_about_latents(engine: Engine, graph: Graph, loss: str | None) -> tuple[LatentPlan, str]:
    """Whether answers sum the latents out under this loss, and the reason for `check` to print."""
    if loss is None and engine.program.loss is None:
        return LatentPlan(), "no loss sums them out"
    # A trained file keeps the result, so it must not depend on this run's options.
    probes = functools.partial(_synthetic_probes, engine.on_host(), graph, Inference(), _SIZES_FOR_LATENTS)
    return plan_latents(engine.plan, engine.loss(loss), probes)


def _describe_latents(engine: Engine, graph: Graph, loss: str | None) -> str:
    latent_plan, reason = reason_about_latents(engine, graph, loss)
    way = engine.latents_under(latent_plan)
    if engine.chosen_latents:
        reason = f"the model's latents were set to '{engine.chosen_latents}'"
    elif way != latent_plan.automatic:
        reason = f"summing them out by '{engine.inference.method}' would be approximate"
    treatment = f"summed out at beta = {latent_plan.beta:g}" if way == "sum" else "minimised"
    return f"Latents: {treatment} by predict, nbest, rank, decide, detect and eval,\n  because {reason}."


def _probes(host: Engine, graph: Graph, dataset: Dataset) -> Probes:
    """The user's samples as probes."""
    if not len(dataset):
        raise DataError(f"{dataset.origin.prefix}there are no samples to plan for")
    vocabulary = host.vocabulary if host.vocabulary.is_learned else Vocabulary(host.program.schema)
    blocks = host.prepare(dataset, uses_labels=False, learning=vocabulary).blocks
    batch = ProbeBatch(blocks, host.params.with_vocabulary(vocabulary).point(host.kernels))
    # A fault in the data is an error, unlike one in a synthetic sample.
    run_each(lambda block: block.energy(batch.point), blocks, host.threads)
    widths = [block.layout.widths for block in blocks]
    return Probes(graph, vocabulary, lambda: iter([batch]), False, widths, _no_samples(host, vocabulary))


def _synthetic_probes(host: Engine, graph: Graph, options: Inference, sizes: Sequence[int]) -> Probes:
    batches = functools.partial(_synthetic_batches, host, options, sizes)
    return Probes(
        graph, host.vocabulary, batches, True, [known_widths(host.vocabulary)], _no_samples(host, host.vocabulary)
    )


def _synthetic_batches(host: Engine, options: Inference, sizes: Sequence[int]) -> Iterator[ProbeBatch]:
    """One sample with every label given, at growing sizes. The parameters are random, so no table is flat."""
    schema = host.program.schema
    variables = schema.with_role("output", "latent")
    is_growing = any(isinstance(extent, str) for field in variables for extent in field.shape)
    is_growing |= any(field.kind == "index" and isinstance(field.values, str) for field in variables)
    for size in sizes if is_growing else [_FIXED_SIZE]:
        elements = {f.name: math.prod(size if isinstance(n, str) else n for n in f.shape) for f in schema.fields}
        if max(elements.values(), default=0) > _MOST_ELEMENTS:
            return
        if size > 6 and is_growing and max(elements[field.name] for field in variables) > _MOST_GROWING_ELEMENTS:
            return
        vocabulary = host.vocabulary
        if not vocabulary.is_learned:
            vocabulary = Vocabulary(schema, synthetic_labels(schema, ASSUMED_LABELS))
        dataset = Packer(schema, np.dtype(float), Origin(), {}).pack([synthetic_sample(schema, size, vocabulary)])
        batch = encode(host.program, dataclasses.replace(host.batch(dataset, vocabulary), inference=options))
        params, random = Parameters(vocabulary, batch.dtype), np.random.default_rng(0)
        for name in params:
            pattern, values = params.stored(name)
            params.store(name, pattern, random.uniform(0.5, 1.5, values.shape))
        yield ProbeBatch([Block(host.plan, batch)], params.point(batch.kernels), size if is_growing else None)
