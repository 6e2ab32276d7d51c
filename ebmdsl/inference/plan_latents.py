"""Whether a model's answers sum its latents out: if its loss does, and its structure makes that exact and cheap."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ebmdsl.compiler.semantics.affine import neighbour_step
from ebmdsl.compiler.semantics.graph import Graph, Term
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import EbmError
from ebmdsl.inference.latents import LatentPlan
from ebmdsl.inference.survey import ASSUMED_LABELS, ProbeBatch, synthetic_batches
from ebmdsl.program.program import ENERGY, Loss, Program
from ebmdsl.program.schema import Field

_SIZES = (8, 16, 32, 64)
# A sample may take this many steps of elimination, about a millisecond; or this many times those of its minimum.
_CHEAP_STEPS, _MOST_SLOWDOWN = 1e6, 32

_AsBatch = Callable[[Dataset, Vocabulary], Batch]


def plan_latents(
    graph: Graph, program: Program, loss: Loss, vocabulary: Vocabulary, as_batch: _AsBatch
) -> tuple[LatentPlan, str]:
    """The plan for a model with latents, and its reason, which completes "because". No data has a say."""
    if (beta := _summing_beta(loss)) is None:
        return LatentPlan(), "the loss does not sum them out"
    if obstacle := _obstacle(graph, program, vocabulary, as_batch):
        return LatentPlan("min", beta), obstacle
    return LatentPlan("sum", beta), "the loss sums them out, and here that is exact"


def _summing_beta(loss: Loss) -> float | None:
    """That of the first soft minimum of the energy over truth; or over any set, if no query is over truth."""
    queries = [query for query in loss.queries if dict(query.summands).get(ENERGY, 0) > 0 and query.over != "samples"]
    queries = [query for query in queries if query.over == "truth"] or queries
    betas = (query.beta * dict(query.summands)[ENERGY] for query in queries if query.beta < math.inf)
    return next((min(max(beta, 1e-30), 1e30) for beta in betas), None)


def _obstacle(graph: Graph, program: Program, vocabulary: Vocabulary, as_batch: _AsBatch) -> str | None:
    schema = graph.schema
    if not schema.with_role("output"):
        return "with no output, they are the answer"
    if graph.lattice:
        spelled = graph.lattice.output
        return spelled and f"the search for the likeliest '{spelled}', over all its paths, would be approximate"
    if schema.continuous:
        from ebmdsl.inference.continuous.latents import sums_exactly

        return None if sums_exactly(program) else "beside these real variables, summing them out would be approximate"
    if math.prod(_configurations(field, vocabulary) for field in schema.discrete) <= _CHEAP_STEPS:
        return None
    for term in graph.terms:
        if not term.is_structural and _may_widen(term, schema.with_role("output")):
            return f"the data decides the graph, through {term.rule}, so summing them out may be approximate"
    with np.errstate(all="ignore"):
        return _cost_obstacle(program, synthetic_batches(program, vocabulary, as_batch, _SIZES))


def _configurations(field: Field, vocabulary: Vocabulary) -> float:
    """Those of a single variable; inf for an array, or where a size decides."""
    if field.shape or (field.kind != "label" and not isinstance(field.values, int)):
        return math.inf
    if field.kind != "label":
        return float(field.values or 0)
    is_known = vocabulary.is_learned or vocabulary.schema.domain(field.values).values is not None
    return len(vocabulary.labels(field.values)) if is_known else ASSUMED_LABELS


def _may_widen(term: Term, outputs: Sequence[Field]) -> bool:
    """Whether a term whose instances the data decides could make a sample's graph far wider than a made-up one's.

    Single outputs are eliminated last, so it is harmless to link them to one more element, or to a chain.
    """
    if term.totals or not term.has_fixed_scope:
        return True
    others = [read for read in term.scope if read.args or read.data.role != "output"]
    if len(others) == 2 and len(others[0].args) == 1 and neighbour_step(*others):
        return others[0].data.role == "latent" and any(field.shape for field in outputs)
    return len(others) > 1


def _cost_obstacle(program: Program, probe_batches: Iterator[ProbeBatch]) -> str | None:
    """From the plans for elimination with the outputs last, on made-up samples of growing size."""
    widths: list[int] = []
    with contextlib.suppress(EbmError):  # a made-up sample need not suit the model
        for probe_batch in probe_batches:
            try:
                joint, summed = (probe_batch.survey([program.energy], "all", sums) for sums in (False, True))
            except EbmError:
                continue
            if not summed.fitting or summed.plan.steps > max(_CHEAP_STEPS, _MOST_SLOWDOWN * joint.plan.steps):
                return "summing them out ties too many variables together"
            widths += [summed.plan.width] * (2 if probe_batch.size is None else 1)
    if len(widths) < 2:
        return "no made-up sample shows what summing them out would cost"
    return "the cost of summing them out grows exponentially with the sizes" if widths[-1] > widths[-2] else None
