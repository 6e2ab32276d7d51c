"""The soft minimum in NumPy, with its derivative."""

import math

import numpy as np

from ebmdsl.backends.interface import Array

Axes = int | tuple[int, ...]


def soft_minimum(energies: Array, beta: float, axis: Axes) -> Array:
    """The semiring's sum: -log(sum(exp(-beta energies))) / beta, which is the minimum for beta = inf."""
    if beta == math.inf:
        return energies.min(axis)  # type: ignore[no-any-return]
    least = energies.min(axis, keepdims=True)
    total = _odds_against(least, energies, beta).sum(axis)
    return np.asarray(least.squeeze(axis) - np.log(np.maximum(total, 1)) / beta)


def odds(energies: Array, beta: float, axis: Axes) -> Array:
    return _odds_against(energies.min(axis, keepdims=True), energies, beta)


def _odds_against(least: Array, energies: Array, beta: float) -> Array:
    return np.asarray(np.exp(beta * (np.where(least < np.inf, least, 0) - energies)))


def shares(energies: Array, beta: float, axis: Axes) -> Array:
    """The derivative of `soft_minimum`. For a finite beta it is all 0 where everything is impossible; for inf,
    the first least entry along one axis takes all."""
    if beta == math.inf:
        assert isinstance(axis, int)
        chosen = np.zeros_like(energies)
        np.put_along_axis(chosen, energies.argmin(axis, keepdims=True), 1, axis)
        return chosen
    found = odds(energies, beta, axis)
    return np.asarray(found / np.maximum(found.sum(axis, keepdims=True), 1))


def uniform(seed: int, counter: int) -> float:
    """The same numbers as in random.h."""
    x = (seed + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB % 2**64
    return ((x ^ (x >> 31)) >> 11) / 2**53


def random_label(energies: Array, beta: float, uniform: float) -> int:
    """A draw in proportion to exp(-beta energies), given a uniform number."""
    totals = odds(energies, beta, 0).cumsum()
    return int((totals > uniform * totals[-1]).argmax())
