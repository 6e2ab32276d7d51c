"""Exact sums over matchings, by dynamic programming over the subsets of the items.

Energies are [samples, items, columns], at beta = 1. The columns are taken in order, and each goes to an item or is
skipped. A state is the subset of items served so far, with the number of columns skipped. The states whose subsets have
k items form *layer* k, an array [samples, subsets, skipped] in which the subsets are in order as binary numbers.
"""

from __future__ import annotations  # or they would import numpy.random

import functools
from typing import NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_minimum


class _Subsets(NamedTuple):
    """The subsets of k items."""

    members: Array  # [k, subsets]
    without: Array  # [k, subsets]: the number in the layer before of the subset less that member
    by_item: Array  # [items, its subsets]: the flat indices at which `members` has each item


def steps(items: int, columns: int) -> int:
    """About how many steps one matrix takes. Its memory is about eight bytes for each."""
    return items * (columns - items + 1) << items


@functools.lru_cache(maxsize=32)
def _subsets(items: int) -> list[_Subsets]:
    """Those of each size from 1 up."""
    is_member = np.stack([np.arange(1 << items) >> item & 1 == 1 for item in range(items)], 1)
    sizes, before, found = is_member.sum(1), np.zeros(1, np.int64), []
    for size in range(1, items + 1):
        check_cancelled()
        subsets = np.flatnonzero(sizes == size)
        members = np.nonzero(is_member[subsets])[1].reshape(-1, size).T
        without = np.searchsorted(before, subsets - (1 << members)).astype(np.int32)
        by_item = np.argsort(members.reshape(-1), kind="stable").reshape(items, -1).astype(np.int32)
        found.append(_Subsets(members.astype(np.int8), without, by_item))
        before = subsets
    return found


def _steps_into(subsets: _Subsets, energies: Array, before: Array) -> Array:
    """[samples, k, subsets, skipped]: the energy of each state if that member takes its last column."""
    check_cancelled()
    first = len(subsets.members) - 1
    return np.asarray(before[:, subsets.without] + energies[:, :, first : first + before.shape[2]][:, subsets.members])


def _layers(energies: Array) -> list[Array]:
    samples, items, columns = energies.shape
    layers = [np.zeros((samples, 1, columns - items + 1))]
    for subsets in _subsets(items):
        arrivals = soft_minimum(_steps_into(subsets, energies, layers[-1]), 1, 1)
        layers.append(-np.logaddexp.accumulate(-arrivals, 2))
    return layers


def exact_sums(energies: Array, wants_marginals: bool) -> tuple[Array, Array | None]:
    """Minus the logarithm of each permanent, and the marginals. Each sample must have a matching."""
    layers = _layers(energies)
    values = layers[-1][:, 0, -1]
    if not wants_marginals:
        return values, None
    marginals, from_last = np.zeros_like(energies), _layers(energies[:, :, ::-1])
    for size, subsets in enumerate(_subsets(energies.shape[1]), 1):
        # The other items take the later columns. Complements are in the reverse order.
        rest = from_last[-1 - size][:, None, ::-1, ::-1] - values[:, None, None, None]
        chances = np.exp(-np.maximum(_steps_into(subsets, energies, layers[size - 1]) + rest, 0))
        by_item = chances.reshape(len(values), -1, chances.shape[3])[:, subsets.by_item].sum(2)
        marginals[:, :, size - 1 : size - 1 + by_item.shape[2]] += by_item
    return values, marginals


def exact_draws(energies: Array, count: int, random: np.random.Generator) -> Array:
    """The columns [count, items] of random matchings, for one matrix that has some."""
    (items, columns), layers, draws = energies.shape, _layers(energies[None]), np.arange(count)
    subset, skipped, drawn = np.zeros(count, np.int64), np.full(count, columns - items), np.zeros((count, items), int)
    for size, subsets in reversed(list(enumerate(_subsets(items), 1))):
        ways = _steps_into(subsets, energies[None], layers[size - 1])[0][:, subset].transpose(1, 0, 2)
        ways = np.where(np.arange(ways.shape[2]) <= skipped[:, None, None], ways, np.inf).reshape(count, -1)
        member, skipped = np.divmod((ways - random.gumbel(size=ways.shape)).argmin(1), columns - items + 1)
        drawn[draws, subsets.members[member, subset]] = size - 1 + skipped
        subset = subsets.without[member, subset]
    return drawn
