"""How a model treats its latents when it compares answers: it minimises them, or sums them out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ebmdsl.errors import UsageError, unknown_choice
from ebmdsl.program.program import ENERGY, Loss

if TYPE_CHECKING:
    from ebmdsl.inference.plan import Plan
    from ebmdsl.inference.probes import Probes

WAYS = ("min", "sum")


@dataclass(frozen=True)
class LatentPlan:
    """What a model's loss and structure suggest. `plan_latents` works it out, and a trained file keeps it."""

    automatic: str = "min"  # the one of WAYS that applies unless the user chooses
    beta: float = 1.0  # the inverse temperature at which to sum


def valid_way(latents: Any) -> str | None:
    """Checks a user's choice of "min" or "sum". None leaves the choice to the model."""
    if latents is not None and not (isinstance(latents, str) and latents in WAYS):
        raise UsageError(unknown_choice("way to treat latents", latents, WAYS))
    return latents


def plan_latents(plan: Plan, loss: Loss, probes: Callable[[], Probes]) -> tuple[LatentPlan, str]:
    """Answers sum the latents out if the loss does, and the plan can do so exactly and cheaply.

    Also returns the reason, which completes "because". `probes` makes synthetic samples, so that no data has a say.
    """
    if (beta := _summing_beta(loss)) is None:
        return LatentPlan(), "the loss does not sum them out"
    if not plan.program.schema.with_role("output"):
        return LatentPlan("min", beta), "with no output, they are the answer"
    if obstacle := plan.why_not_sum_latents(probes()):
        return LatentPlan("min", beta), obstacle
    return LatentPlan("sum", beta), "the loss sums them out, and here that is exact"


def _summing_beta(loss: Loss) -> float | None:
    """The beta at which the loss sums the latents out; None if it does not.

    It is that of the first soft minimum of the energy over "truth", the configurations that agree with the labels; or
    over any set, if no query is over that one.
    """
    queries = [query for query in loss.queries if dict(query.summands).get(ENERGY, 0) > 0 and query.over != "samples"]
    queries = [query for query in queries if query.needs_possible_labels] or queries
    betas = (query.beta * dict(query.summands)[ENERGY] for query in queries if query.beta < math.inf)
    return next((min(max(beta, 1e-30), 1e30) for beta in betas), None)
