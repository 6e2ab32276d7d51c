"""Which algorithm a query on a general graph gets, why, and at what cost, in plain words.

It supplies the text of `ebmdsl check`. *Probes* are the samples that are measured: the user's, or synthetic ones in
which all the model's named lengths, its *sizes*, grow together. A `Survey` is the cost of elimination on one batch of
them. `over` says which configurations a query counts: "all", those that agree with the labels ("truth"), or the others
("wrong").
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ebmdsl.backends.interface import Over
from ebmdsl.errors import EbmError
from ebmdsl.inference import ais
from ebmdsl.inference.graph import choice, gibbs, loopy, minimum
from ebmdsl.inference.graph.survey import Survey, survey
from ebmdsl.inference.probes import ProbeBatch
from ebmdsl.program.options import FOR_MINIMA, FOR_SOFT_MINIMA, Inference, Side
from ebmdsl.program.program import Tables

# For each method, the words for its limit on iterations, and the default limit.
_ITERATIONS = {
    "loopy": ("up to {} iterations", loopy.ITERATIONS),
    "trw": ("up to {} iterations", loopy.REWEIGHTED_ITERATIONS),
    "mean_field": ("up to {} sweeps", loopy.ITERATIONS),
    "trws": ("up to {} iterations", minimum.TRWS_ITERATIONS),
    "cuts": ("up to {} cycles", minimum.EXPANSION_CYCLES),
    "anneal": ("{} sweeps", minimum.ANNEALING_SWEEPS),
    "gibbs": ("{} sweeps", gibbs.SWEEPS),
}
_EXACTNESS = {
    "loopy": "approximate, unless the graph is a tree",
    "trws": "with a lower bound; approximate unless the gap closes",
    "cuts": "exact if the energy is binary and submodular, and otherwise approximate",
    "trw": "approximate, a lower bound",
    "mean_field": "approximate, an upper bound",
    "mini_buckets": "approximate, with a lower bound",
}


@dataclass(frozen=True)
class Feasibility:
    """Whether elimination fits in memory."""

    text: str  # completes "elimination is"
    sometimes: bool = True  # it fits for some samples, or may
    always: bool = False  # it fits for every sample
    survey: Survey | None = None  # of the largest samples that were measured

    def either(self, exact: str, otherwise: str) -> str:
        """Names the method that serves where elimination fits, the one that serves elsewhere, or both."""
        if self.always:
            return f"{exact}; exact"
        return f"{exact}, exact, where it fits.\n      Elsewhere: {otherwise}" if self.sometimes else otherwise


class WidthAnalysis:
    """Measures the cost of elimination on some probes, and names the algorithm that a query then gets.

    `feasibility(sources, over, sums_latents)` measures one query once. `sizes` names those that the probes vary.
    """

    def __init__(
        self,
        probe_batches: Callable[[], Iterator[ProbeBatch]],
        sizes: Sequence[str],
        inference: Inference,
        has_counts: Callable[[], bool],
    ) -> None:
        """`has_counts` says whether the energy's factors are parity checks or functions of long sums."""
        self._has_counts = has_counts
        self._probe_batches, self._sizes, self._inference = probe_batches, sizes, inference
        self._limit = f"{inference.megabytes:g} MB"
        self.feasibility = functools.cache(self._feasibility)

    def _feasibility(self, sources: tuple[Tables, ...], over: Over = "all", sums_latents: bool = False) -> Feasibility:
        """Surveys the sum of the tables of `sources` on ever larger probes, until one does not fit."""
        found: list[tuple[int | None, Survey]] = []
        try:
            for probe_batch in self._probe_batches():
                found.append((probe_batch.size, survey(probe_batch, sources, over, sums_latents)))
                if not found[-1][1].fitting:
                    break
        except EbmError:  # a synthetic sample need not suit the model
            found = found if len(found) > 5 else []  # fewer sizes show no trend
        if not found:
            return Feasibility(
                f"exact for each sample whose messages fit in {self._limit}; check --data shows which do."
            )
        size, last = found[-1]
        if size is None:  # the user's samples, or a model whose sizes do not matter
            return Feasibility(self._of_samples(last), last.fitting > 0, last.fitting == last.samples, last)
        if last.fitting and all(other.plan.width == last.plan.width for _, other in found[-3:]):
            return Feasibility(
                f"exact: the width does not grow with the sizes.{self._at(size, last)}", True, True, last
            )
        if len(found) == 1 and not last.fitting:
            return Feasibility(f"too wide for {self._limit}.{self._at(size, last)}", False, False, last)
        examples = "".join(self._at(*pair) for pair in found[-1 - (not last.fitting) :])
        return Feasibility(
            f"exact while the messages fit in {self._limit}, but they grow with the sizes.{examples}", survey=last
        )

    def _of_samples(self, survey: Survey) -> str:
        if survey.samples == 1:
            return f"{'exact' if survey.fitting else f'too wide for {self._limit}'}: {_cost(survey)}."
        share = "all" if survey.fitting == survey.samples else f"{survey.fitting} of the"
        return f"exact within {self._limit} for {share} {survey.samples} samples. The largest has {_cost(survey)}."

    def _at(self, size: int | None, survey: Survey) -> str:
        return f"\n      At {' = '.join(self._sizes)} = {size}: {_cost(survey)}."

    def algorithm(self, found: Feasibility, beta: float, over: Over = "all", side: Side | None = None) -> str:
        """The algorithm of a query. `side` is that of the bound which a loss takes."""
        has_counts = beta == math.inf and not found.always and self._has_counts()
        methods = choice.for_reduction(self._inference, beta, over, side, has_counts)
        other = "refused" if methods.approximation is None else self._approximation(methods.approximation, beta, over)
        if not methods.eliminates:
            return other
        elimination = f"{'min-sum' if beta == math.inf else 'sum-product'} on the junction tree"
        if over == "wrong":
            elimination += ", on pairs (agrees so far, has differed)"
        if methods.cuts and (found.survey is None or found.survey.is_binary_pairs):
            other = f"one graph cut if the energy is binary and submodular, which is exact;\n      or else {other}"
        return found.either(elimination, other)

    def bounding(self, beta: float, side: Side) -> str:
        """A clause on the bound that a loss takes in place of an estimate, if it does."""
        methods = choice.for_reduction(self._inference, beta, side=side)
        if beta == math.inf or methods.approximation is None or not methods.is_automatic:
            return ""
        return f",\n      but with the {side} bound of {FOR_SOFT_MINIMA[methods.approximation]} where they are too wide"

    def _approximation(self, method: str, beta: float, over: Over) -> str:
        if method == "ais":
            return str(ais.Effort.of(self._inference))
        text = (FOR_MINIMA if beta == math.inf else FOR_SOFT_MINIMA)[method]
        if method in _ITERATIONS:
            pattern, default = _ITERATIONS[method]
            schedule = f"{self._inference.schedule}, " if method in ("loopy", "trw") else ""
            text += f" ({schedule}{pattern.format(self._inference.iterations or default)})"
        if over == "wrong":
            return f"{text}, then the least min-marginal of an incorrect value; approximate"
        return f"{text}; {_EXACTNESS.get(method, 'approximate')}"


def _cost(survey: Survey) -> str:
    steps = f", {survey.plan.steps:,.0f} steps a pass" if survey.plan.steps < 1e15 else ""
    if not survey.fitting:  # the search for an order stops once it is hopeless
        return f"width {survey.plan.width} at most, {survey.memory} of messages"
    return f"width {survey.plan.width}, {survey.memory} of messages{steps}"
