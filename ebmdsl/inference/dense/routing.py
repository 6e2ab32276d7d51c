"""Which method answers a query on a dense model. The solver and the text of `ebmdsl check` both ask here.

An element is *free* if the query does not hold its label fixed. *Listing* hands the pairs of free elements to the
solver for any graph. A sample is *narrow* if elimination may then fit in memory. `side` asks for a lower or an upper
bound on a soft minimum. A query `is_shared` if it has the same answer for all samples.
"""

import math
from typing import Literal

from ebmdsl.backends.interface import Array
from ebmdsl.inference.dense.wiring import Wiring
from ebmdsl.program.options import Inference, Side

Method = Literal["closed_form", "elimination", "listing", "anneal", "local", "mean_field", "gibbs", "ais"]


def are_narrow(wiring: Wiring, options: Inference, is_free: Array, entry_bytes: int) -> Array:
    """For each row of marks [rows, elements], whether it is narrow."""
    return wiring.may_be_narrow(is_free, options.megabytes * 2**20 / entry_bytes)


def choose(
    wiring: Wiring,
    options: Inference,
    is_free: Array,
    entry_bytes: int,
    beta: float,
    differentiable: bool,
    side: Side | None,
    is_shared: bool = False,
) -> Method | None:
    """The method for all rows of marks [rows, elements]; None if they need different ones."""
    if (is_closed := wiring.are_independent(is_free)).any():
        return "closed_form" if is_closed.all() else None
    named = options.method_for(beta)
    if named == "exact":
        return "elimination"
    if named == "auto" and (is_narrow := are_narrow(wiring, options, is_free, entry_bytes)).any():
        return "elimination" if is_narrow.all() else None
    return method_for(wiring, options, beta, differentiable, side, is_shared)


def chain_start(wiring: Wiring, options: Inference, is_free: Array, entry_bytes: int) -> Method:
    """The method for the beliefs given the labels, from which a Markov chain draws its first configuration."""
    method = choose(wiring, options, is_free, entry_bytes, 1, True, "upper")
    return (
        "listing" if method is None or method == "elimination" else method if method == "closed_form" else "mean_field"
    )


def method_for(
    wiring: Wiring, options: Inference, beta: float, differentiable: bool, side: Side | None, is_shared: bool
) -> Method:
    """The method for a soft minimum, or a minimum for beta = inf, that has no closed form and is not eliminated."""
    named = options.method_for(beta)
    if beta == math.inf:
        if not wiring.is_large_for_minima or named not in ("auto", "anneal", "local"):
            return "listing"
        return "local" if named == "local" else "anneal"
    if options.method == "ais":
        return "ais"
    if named == "mean_field" or (named == "auto" and side == "upper"):
        return "mean_field"
    if wiring.is_large and named == "gibbs":
        return "gibbs"
    if wiring.is_large and named == "auto" and side is None:
        return "mean_field" if differentiable else "ais"
    if wiring.is_large and named == "auto":
        # A lower bound needs a message for each pair, and is loose here. Mean field misses all modes but one, which
        # ruins a model with no input; but there one estimate serves all samples.
        return "ais" if is_shared else "mean_field"
    if named == "auto" and side is None and not differentiable and not wiring.reads_data:
        return "ais"  # one run serves all samples, and loopy messages can be off by many nats
    return "listing"
