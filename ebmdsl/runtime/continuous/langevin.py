"""Langevin sampling with Metropolis's correction, and free energies from it by annealed importance sampling."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.kernels.interface import Array
from ebmdsl.runtime import ops
from ebmdsl.runtime.continuous import descent
from ebmdsl.runtime.continuous.estimate import Estimate, normalised
from ebmdsl.runtime.continuous.extent import reach
from ebmdsl.runtime.continuous.space import by_element, pick
from ebmdsl.runtime.continuous.surface import Surface

METHOD, CHAINS, STEPS = "Langevin sampling", 32, 300
TUNING_STEPS = 40
ACCEPTED = 0.57  # the share of steps that is best in many dimensions, after Roberts and Rosenthal


class Walkers:
    """Chains for a blend of the surface's distribution and a Gaussian; by default, the first alone."""

    def __init__(self, surface: Surface, points: Array, streams: Sequence[np.random.Generator], stride: Array) -> None:
        self._surface, self._streams, self.points, self.stride = surface, streams, points, stride
        self.values, self._slopes = surface.values_and_slopes(points)
        self.centre, self.widths = np.zeros((len(points), 1)), np.ones((len(points), 1))

    def _blend(self, share: float, points: Array, values: Array, slopes: Array) -> tuple[Array, Array]:
        """Minus the logarithm of the density, and its gradient in units of the widths."""
        beta, standard = (
            self._surface.beta,
            (points - self.centre) / self.widths * self._surface.region.is_free[:, None],
        )
        energies = share * beta * values + (1 - share) * self._surface.space.dot(standard, standard) / 2
        return energies, share * beta * slopes * self.widths + (1 - share) * standard

    def gap(self) -> Array:
        """How far the surface's energy lies above the Gaussian's."""
        return (
            self._surface.beta * self.values - self._blend(0, self.points, np.zeros(self.values.shape), self._slopes)[0]
        )

    def step(self, share: float = 1.0, tunes: bool = False) -> Array:
        """Returns each sample's chance of a move."""
        region, space, count = self._surface.region, self._surface.space, self.points.shape[1]
        stride = self.stride[space.owners, None]
        noise = by_element(space, self._streams, "standard_normal", count) * region.is_free[:, None]
        energies, slopes = self._blend(share, self.points, self.values, self._slopes)
        move = stride * (noise - stride / 2 * slopes)
        wanted = self.points + self.widths * move
        is_outside = space.any(region.clipped(wanted) != wanted)
        trial = np.where(is_outside[space.owners], self.points, wanted)
        values, raw_slopes = self._surface.values_and_slopes(trial)
        reached, new_slopes = self._blend(share, trial, values, raw_slopes)
        back = stride / 2 * new_slopes - move / stride
        gain = energies - reached + (space.dot(noise, noise) - space.dot(back, back)) / 2
        chances = np.where(is_outside | ~(reached < np.inf), 0, np.exp(np.minimum(gain, 0)))
        moves = np.array([stream.random(count) for stream in self._streams]) < chances
        self.points, self._slopes = (
            np.where(moves[space.owners], new, old) for new, old in ((trial, self.points), (raw_slopes, self._slopes))
        )
        self.values = np.where(moves, values, self.values)
        if tunes:
            self.stride = self.stride * np.exp(np.where(region.dimensions > 0, chances.mean(1) - ACCEPTED, 0))
        return np.asarray(chances.mean(1))

    def run(self, steps: int, tunes: bool = False) -> "Walkers":
        for _ in range(steps):
            self.step(tunes=tunes)
        return self


def anneal(surface: Surface, chosen: Array, streams: Sequence[np.random.Generator], chains: int) -> Estimate:
    """Neal's method: chains start from a Gaussian around the lowest minimum, cut off at the bounds, and gather
    weights as it gives way to the surface."""
    from scipy.special import ndtr, ndtri  # slow to import

    region, space, options = surface.region, surface.space, surface.space.batch.inference
    points, values, _ = descent.descend(surface, chosen, descent.starting_points(region, descent.STARTS))
    centre, least = pick(points, values.argmin(1)[:, None], space.owners), values.min(1)
    widths = _widths(surface, chosen, centre, least, points, values)
    below, above = (ndtr((bound[:, None] - centre) / widths) for bound in (space.low, space.high))
    chances = np.clip(below + by_element(space, streams, "random", chains) * (above - below), 1e-15, 1 - 1e-15)
    stride = np.maximum(region.dimensions, 1) ** (-1 / 6)
    walkers = Walkers(surface, region.clipped(centre + widths * ndtri(chances)), streams, stride)
    walkers.centre, walkers.widths = centre, widths
    volumes = np.where(region.is_free[:, None], np.log(math.sqrt(2 * math.pi) * widths * (above - below)), 0)
    log_weights = np.repeat(space.total(volumes), chains, 1)
    shares = np.linspace(0, 1, (options.iterations or STEPS) + 1) ** 2
    for before, share in itertools.pairwise(shares):
        log_weights -= (share - before) * walkers.gap()
        walkers.step(share, tunes=True)
    totals, weights = normalised(log_weights)
    free_energies = (math.log(chains) - totals) / surface.beta
    return Estimate(chosen, free_energies, walkers.points, weights, np.zeros_like(chosen), METHOD)


def _widths(surface: Surface, chosen: Array, centre: Array, least: Array, minima: Array, values: Array) -> Array:
    """Wide enough for the lowest minimum's basin, and for the other minima that count."""
    region, space = surface.region, surface.space
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (ops.longest(space.sizes), 2))[ops.ordinals(space.sizes)]
    unit = region.is_free / np.sqrt(np.maximum(region.dimensions, 1))[space.owners]
    nears = [reach(surface, chosen, centre, least, way * own * unit)[0] for own in signs.T for way in (1, -1)]
    counts = (surface.beta * (values - least[:, None]) < 5)[space.owners]
    apart = np.abs(np.where(counts, minima - centre, 0)).max(1)
    return np.asarray(np.maximum(np.exp(np.log(nears).mean(0))[space.owners] / 2, apart)[:, None])
