"""Whether the best outputs of a discrete model can be found exactly and cheaply with its latents summed out.

That is marginal MAP: the outputs must be eliminated last, which can make a narrow graph wide.
It is judged on *probes*: synthetic samples in which the model's named lengths, its *sizes*, grow.
"""

import contextlib
import math

import numpy as np

from ebmdsl.errors import EbmError
from ebmdsl.inference.graph.recognise import rule_that_may_widen
from ebmdsl.inference.graph.survey import survey
from ebmdsl.inference.layout import known_widths
from ebmdsl.inference.probes import ASSUMED_LABELS, Probes
from ebmdsl.program.program import Program

# A sample may take this many steps of elimination, about a millisecond; or this many times those of its minimum.
_CHEAP_STEPS, _MOST_SLOWDOWN = 1e6, 32


def why_not_sum_latents(program: Program, probes: Probes) -> str | None:
    """The reason why summing the latents out may be slow or approximate; None if it is cheap and exact."""
    if _configurations(probes) <= _CHEAP_STEPS:
        return None
    if rule := rule_that_may_widen(probes.graph):
        return f"the data decides the graph, through {rule}, so summing them out may be approximate"
    with np.errstate(all="ignore"):
        return _cost_obstacle(program, probes)


def _configurations(probes: Probes) -> float:
    """The number of joint configurations; inf if any variable is an array, or a size decides its number of values."""
    widths, counts = known_widths(probes.vocabulary), []
    for field in probes.vocabulary.schema.discrete:
        unknown = ASSUMED_LABELS if field.kind == "label" else math.inf
        counts.append(math.inf if field.shape else float(widths.get(field.name, unknown)))
    return math.prod(counts)


def _cost_obstacle(program: Program, probes: Probes) -> str | None:
    """The same reason or None, from the cost of elimination with the outputs last on probes of growing size."""
    widths: list[int] = []
    with contextlib.suppress(EbmError):  # a synthetic sample need not suit the model
        for batch in probes.batches():
            try:
                joint, summed = (survey(batch, [program.energy], "all", sums) for sums in (False, True))
            except EbmError:
                continue
            if not summed.fitting or summed.plan.steps > max(_CHEAP_STEPS, _MOST_SLOWDOWN * joint.plan.steps):
                return "summing them out ties too many variables together"
            widths += [summed.plan.width] * (2 if batch.size is None else 1)  # with no sizes, one sample tells all
    if len(widths) < 2:
        return "no made-up sample shows what summing them out would cost"
    return "the cost of summing them out grows exponentially with the sizes" if widths[-1] > widths[-2] else None
