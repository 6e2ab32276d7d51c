"""The best answers with distinct outputs, with the derivations and latents minimised or summed out.

A *rank* is the nth best answer of every sample. *Masks* have, for some variables, bool [rows, values]: the values that
each element may take. A *setting* gives a value to each single variable, which is one that no arc sets.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.chart.derivations import no_outcome, picked
from ebmdsl.inference.chart.solver import ChartSolver
from ebmdsl.inference.chart.space import ChartSpace, Masks
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.passes import RESCORED


class _Constraint(NamedTuple):
    """That an element has a value, or that it has not."""

    name: str
    row: int
    value: int
    holds: bool


class _Part(NamedTuple):
    """The outputs of one sample that meet some constraints, and the number of the outcome that has the best of them."""

    constraints: tuple[_Constraint, ...]
    best: int


def minimised(solver: ChartSolver, allowed: Masks) -> Iterator[Outcome]:
    """The ranks by least energy. Each takes two more searches for a best derivation.

    Each sample's outputs are kept in parts, whose best have been given out. The next answer is the least of the parts'
    second best. Its part is then split at an element in which the two differ, so that each is the best of a half.
    """
    space, count = solver.space, solver.space.batch.count
    found, nothing = [no_outcome(space), solver.least(allowed)], _Part((), 0)
    yield found[1]
    heaps: list[list[tuple[float, int, _Part]]] = [[] for _ in range(count)]  # with each part's second best
    fresh = [[_Part((), 1) if value < np.inf else nothing for value in found[1].values]]
    while True:
        for parts in fresh:
            best = picked(space, found, [part.best for part in parts]).labels
            found.append(solver.least(_narrowed(space, allowed, parts), space.masks_of(best)))
            for heap, part, value in zip(heaps, parts, found[-1].values.tolist(), strict=True):
                if part is not nothing and value < math.inf:
                    heapq.heappush(heap, (value, len(found) - 1, part))
        if not any(heaps):
            return
        nexts = [heapq.heappop(heap)[1:] if heap else (0, nothing) for heap in heaps]
        yield picked(space, found, [second for second, _ in nexts])
        halves = [
            _halves(space, found, sample, part, second) if second else (nothing, nothing)
            for sample, (second, part) in enumerate(nexts)
        ]
        fresh = [list(side) for side in zip(*halves, strict=True)]


def _narrowed(space: ChartSpace, allowed: Masks, parts: Sequence[_Part]) -> Masks:
    """The masks with the constraints of each sample's part."""
    masks = {name: mask.copy() for name, mask in allowed.items()}
    for name, row, value, holds in (constraint for part in parts for constraint in part.constraints):
        if name not in masks:
            masks[name] = np.ones(space.shape(name), bool)
        masks[name][row] &= (np.arange(masks[name].shape[1]) == value) == holds
    return masks


def _halves(space: ChartSpace, found: Sequence[Outcome], sample: int, part: _Part, second: int) -> tuple[_Part, _Part]:
    for name in space.outputs:
        first, stop = space.starts[name][sample : sample + 2]
        old, new = (found[number].labels[space.layout.positions[name][first:stop]] for number in (part.best, second))
        if (old != new).any():
            at = int((old != new).argmax())
            has, lacks = (_Constraint(name, first + at, new[at], holds) for holds in (True, False))
            return _Part((*part.constraints, has), second), _Part((*part.constraints, lacks), part.best)
    raise AssertionError("a part's two best answers have the same outputs")


def summed(solver: ChartSolver, allowed: Masks, count: int, beta: float) -> list[Outcome]:
    """Up to `count` ranks by free energy at `beta`. Each has the best derivation for its outputs."""
    space = solver.space
    is_exact = set(space.outputs).isdisjoint(space.chart.assigned)
    wanted = count if is_exact else RESCORED + count - 1
    ranks = list(
        itertools.islice(_likeliest(solver, allowed, beta) if is_exact else minimised(solver, allowed), wanted)
    )
    values = [solver.soft_minimum(solver.selector.selections(space.masks_of(r.labels)), beta).values for r in ranks]
    return rescored(space, ranks, values, len(ranks) == wanted and not is_exact, "derivations")[:count]


def rescored(
    space: ChartSpace, ranks: Sequence[Outcome], free_energies: Sequence[Array], may_be_more: bool, hidden: str
) -> list[Outcome]:
    """The ranks, sorted again by their outputs' free energies. `hidden` names what those sum over."""
    for rank, values in zip(ranks, free_energies, strict=True):
        rank.values = np.where(rank.values < np.inf, values, np.inf)
    is_cut = (ranks[-1].values < np.inf) & may_be_more
    order = np.argsort([rank.values for rank in ranks], axis=0, kind="stable")
    results = [picked(space, ranks, winners) for winners in order.tolist()]
    for outcome in results:
        outcome.exact, outcome.bounds = ~is_cut, np.where(is_cut, -np.inf, outcome.values)
        outcome.credit(is_cut, f"rescoring the best {hidden}")
    return results


def _likeliest(solver: ChartSolver, allowed: Masks, beta: float) -> Iterator[Outcome]:
    """The best derivation of each rank, for outputs that are all single. The prior's gradient is the marginals.

    Each rank takes a pass with the earlier ones forbidden, since their probabilities could swamp its own.
    """
    space, counts = solver.space, solver.space.measure.settings
    if not space.outputs or not counts.all():
        yield solver.least(allowed)
        return
    (samples, values), (extras,) = space.settings, solver.selector.selections(allowed)
    # Settings of one sample that differ only in their latents form a group.
    groups = np.unique([samples, *(values[name] for name in space.outputs)], axis=1, return_inverse=True)[1].reshape(-1)
    is_listed = np.zeros(len(samples), bool)
    while not is_listed.all():
        prior = space.batch.real(np.where(is_listed, np.inf, to_host(extras.prior)))
        inside = solver.passes.inside(dataclasses.replace(extras, prior=prior), beta, True)
        exists = inside.values < np.inf
        if is_listed.any() and not exists.any():
            return
        probabilities = np.bincount(groups, to_host(inside.backward(exists.astype(np.float64), False).prior))[groups]
        winners, labels = np.lexsort((-probabilities, samples))[ops.firsts(counts)], np.full(space.layout.size, -1)
        for name in space.outputs:
            labels[space.layout.positions[name]] = values[name][winners]
        outcome = solver.least(space.masks_of(labels))
        outcome.values = np.where(exists, outcome.values, np.inf)
        yield outcome
        is_listed |= groups == groups[winners][samples]
