"""How a model treats its latents when it compares answers: it minimises them, or sums them out."""

from dataclasses import dataclass
from typing import Any

from ebmdsl.errors import UsageError, unknown_choice

WAYS = ("min", "sum")


@dataclass(frozen=True)
class LatentPlan:
    """What a model's loss and structure suggest. `plan_latents.py` works it out, and a trained file keeps it."""

    automatic: str = "min"
    beta: float = 1.0  # at which to sum


def valid_way(latents: Any) -> str | None:
    """None leaves the choice to the model."""
    if latents is not None and not (isinstance(latents, str) and latents in WAYS):
        raise UsageError(unknown_choice("way to treat latents", latents, WAYS))
    return latents
