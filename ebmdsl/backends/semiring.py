"""The soft minimum in NumPy, which is the sum of the log semiring; its derivative; and drawing a label by it."""

import math

import numpy as np

from ebmdsl.backends.interface import Array

Axes = int | tuple[int, ...]


def soft_minimum(energies: Array, beta: float, axis: Axes) -> Array:
    """The semiring's sum: -log(sum(exp(-beta energies))) / beta, which is the minimum for beta = inf."""
    if beta == math.inf:
        return energies.min(axis)  # type: ignore[no-any-return]
    minimum = energies.min(axis, keepdims=True)
    total = _boltzmann_weights(minimum, energies, beta).sum(axis)
    return np.asarray(minimum.squeeze(axis) - np.log(np.maximum(total, 1)) / beta)


def unnormalised_probabilities(energies: Array, beta: float, axis: Axes) -> Array:
    """exp(-beta energies), scaled so that the largest along `axis` is 1; all 0 where every energy is inf."""
    return _boltzmann_weights(energies.min(axis, keepdims=True), energies, beta)


def _boltzmann_weights(minimum: Array, energies: Array, beta: float) -> Array:
    return np.asarray(np.exp(beta * (np.where(minimum < np.inf, minimum, 0) - energies)))


def soft_argmin(energies: Array, beta: float, axis: Axes) -> Array:
    """The derivative of `soft_minimum`: the probabilities of the energies along `axis`.

    For a finite beta they are all 0 where every energy is inf. For beta = inf, `axis` is one axis, and its first
    minimum gets 1.
    """
    if beta == math.inf:
        assert isinstance(axis, int)
        chosen = np.zeros_like(energies)
        np.put_along_axis(chosen, energies.argmin(axis, keepdims=True), 1, axis)
        return chosen
    probabilities = unnormalised_probabilities(energies, beta, axis)
    return np.asarray(probabilities / np.maximum(probabilities.sum(axis, keepdims=True), 1))


def uniform(seed: int, counter: int) -> float:
    """The number in [0, 1) at place `counter` of the SplitMix64 stream of `seed`. random.h gives the same."""
    return (_random_bits(seed, counter) >> 11) / 2**53


def uniform_by_byte(seed: int, counter: int) -> float:
    """A number in [0, 1) whose first 8 bits come from a second stream. random.h gives the same, and says why."""
    return ((_random_bits(~seed, counter // 8) >> counter % 8 * 8 & 255) + uniform(seed, counter)) / 256


def _random_bits(seed: int, counter: int) -> int:
    x = (seed + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB % 2**64
    return x ^ (x >> 31)


def random_words(seeds: Array, counters: Array | int) -> Array:
    """The uint64 at these places of the SplitMix64 streams of some uint64 seeds, which broadcast against them."""
    x = seeds + (np.array(counters, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return np.asarray(x)


def uniforms(seeds: Array, counter: int) -> Array:
    """`uniform` for each of some uint64 seeds."""
    return np.asarray((random_words(seeds, counter) >> np.uint64(11)) / 2**53)


def random_label(energies: Array, beta: float, uniform: float) -> int:
    """A label drawn in proportion to exp(-beta energies), given a uniform number in [0, 1)."""
    totals = unnormalised_probabilities(energies, beta, 0).cumsum()
    return int((totals > uniform * totals[-1]).argmax())
