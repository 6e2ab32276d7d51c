"""Soft minima in any number of dimensions, by annealed importance sampling (Neal 2001).

The *surface* is the energy as a function of the real elements. Points are [elements, points], values [samples, points],
and `chosen` is a mask of samples. The *proposal* is the mixture of Gaussians from which the chains start. An element's
*width* is how far it can move before the energy rises by 1 / beta.
"""

import itertools
import math

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous import minima
from ebmdsl.inference.continuous.estimate import INTEGRAL_DIVERGES, Divergence, Estimate, normalised
from ebmdsl.inference.continuous.extent import NEGLIGIBLE, axis_widths, probe_signs, reach
from ebmdsl.inference.continuous.langevin import LangevinChains
from ebmdsl.inference.continuous.proposal import Proposal
from ebmdsl.inference.continuous.space import Space, Streams, by_element, farthest, pick
from ebmdsl.inference.continuous.surface import Surface

METHOD, CHAINS, STEPS = "Langevin sampling", 32, 300
MOST_CHAINS = 128  # by default, where the discrete variables give many starts
_SNAPSHOTS, _STEPS_BETWEEN = 8, 8  # of each chain after annealing, for the moments and the gradient
_BROAD_SHARE = 0.25  # of the chains, which start between the minima so as to find others
_MANY_MINIMA = 8  # once scattered starts have found so many, there are likely to be more


def anneal(surface: Surface, chosen: Array, streams: Streams, draws: int = 0) -> Estimate:
    """Chains start from Gaussians around the local minima, cut off at the bounds, and gather weights as those give
    way to the surface. `draws` is the least number of chains, if they are to be drawn from."""
    region, space, options = surface.region, surface.space, surface.space.batch.inference
    starts = minima.from_configurations(surface, chosen)
    chains = max(draws, options.draws or min(max(CHAINS, 2 * starts.shape[1]), MOST_CHAINS))
    if constrained := _constrained_mode(surface, chosen):
        values, modes = surface.values(constrained[0]), constrained
    else:
        points, values, _ = minima.search(surface, chosen, starts)
        modes = _modes(surface, chosen, points, values, max(1, min(chains, MOST_CHAINS) // 2))
    proposal, components = _proposal(surface, *modes, chains, starts.shape[1])
    stride = np.maximum(region.dimensions, 1) ** (-1 / 6)  # MALA's best step shrinks at this rate
    walkers = LangevinChains(surface, _drawn(proposal, components, streams), streams, stride, proposal)
    log_weights = np.zeros((len(chosen), chains))
    for before, share in itertools.pairwise(np.linspace(0, 1, (options.iterations or STEPS) + 1) ** 2):
        log_weights -= (share - before) * walkers.gap()
        walkers.tune(walkers.step(share))
    totals, weights = normalised(log_weights)
    # No integral exceeds the volume within the bounds times the highest point.
    volumes = space.total(np.where(region.is_free, np.log(space.high - space.low), 0))
    floor = np.minimum(values.min(1), walkers.values.min(1)) - volumes / surface.beta
    free_energies = np.fmax((math.log(chains) - totals) / surface.beta, floor)
    snapshots = [walkers.points] + [walkers.run(_STEPS_BETWEEN).points for _ in range(0 if draws else _SNAPSHOTS - 1)]
    weights = np.tile(weights, len(snapshots)) / len(snapshots)
    return Estimate(chosen, free_energies, np.hstack(snapshots), weights, np.zeros_like(chosen), METHOD, None, proposal)


def _proposal(
    surface: Surface, centres: Array, widths: Array, log_masses: Array, chains: int, guesses: int
) -> tuple[Proposal, Array]:
    """A component for each distinct minimum that counts, and each chain's component. If there are far more minima than
    the `guesses` that pointed to some, a broad component covers them all."""
    region, space = surface.region, surface.space
    counts = log_masses > -np.inf
    shares = (normalised(log_masses)[1] + counts / counts.sum(1, keepdims=True)) / 2
    final_widths, has_many = widths, counts.sum(1, keepdims=True) >= guesses + _MANY_MINIMA
    if has_many.any():
        apart = np.abs(np.where(counts[space.segment_ids], centres - centres[:, :1], 0)).max(1, keepdims=True)
        centres, final_widths = np.hstack([centres, centres[:, :1]]), np.hstack([widths, widths[:, :1]])
        widths = np.hstack([widths, np.maximum(widths[:, :1], apart)])
        shares = np.hstack([shares * (1 - _BROAD_SHARE * has_many), _BROAD_SHARE * has_many])
    components = (shares.cumsum(1)[:, None] < ((np.arange(chains) + 0.5) / chains)[:, None]).sum(2)
    shares = (components[..., None] == np.arange(shares.shape[1])).mean(1)
    below, above = _cdf_at_bounds(surface.space, centres, widths)
    volumes = np.where(region.is_free[:, None], np.log(math.sqrt(2 * math.pi) * widths * (above - below)), 0)
    return Proposal(region, centres, widths, final_widths, np.log(shares) - space.total(volumes)), components


def _constrained_mode(surface: Surface, chosen: Array) -> tuple[Array, Array, Array] | None:
    """The same as `_modes`, if every chosen sample is a quadratic program with constraints.

    Descent would stall against those, and the widths that are measured there would be next to nothing.
    """
    piecewise = surface.choice(is_soft=False).piecewise
    if piecewise is None or not piecewise.constraint_slopes.terms:
        return None
    from ebmdsl.inference.continuous.interior_point import QuadraticProgram

    program = QuadraticProgram(surface, piecewise.products, piecewise, chosen)
    centre, served = program.solve()
    if (chosen & ~served).any():
        return None
    centre = np.where(served[surface.space.segment_ids, None], centre, surface.region.origin)
    _require_rise(surface, chosen, centre, widths := program.widths(centre, surface.beta))
    return centre, widths, np.zeros((len(chosen), 1))


def _modes(surface: Surface, chosen: Array, points: Array, values: Array, most: int) -> tuple[Array, Array, Array]:
    """The distinct minima with most probability, first the likeliest: their points, their widths, and the logarithm
    of their mass by Laplace's approximation, which is -inf where a sample has no more."""
    region, space = surface.region, surface.space
    widths = axis_widths(surface, points, values < np.inf)
    sizes = space.total(np.where(region.is_free[:, None], np.log(widths), 0))
    log_masses = np.where(values < np.inf, sizes - surface.beta * values, -np.inf)
    log_masses[values.min(1) == np.inf, 0] = 0  # the chains must start somewhere
    best = log_masses.argmax(1)[:, None]
    _require_rise(surface, chosen, pick(points, best, space.segment_ids), pick(widths, best, space.segment_ids))
    log_masses[log_masses < log_masses.max(1, keepdims=True) - NEGLIGIBLE] = -np.inf
    columns, masses = list[Array](), list[Array]()
    while len(columns) < most and (log_masses > -np.inf).any():
        columns.append(best := log_masses.argmax(1)[:, None])
        masses.append(log_masses.max(1))
        best_widths = pick(widths, best, space.segment_ids)
        gaps = (points - pick(points, best, space.segment_ids)) / best_widths
        is_alike = (space.dot(gaps, gaps) < 4) & ~space.any(widths < best_widths / 10)
        log_masses = np.where(is_alike, -np.inf, log_masses)
    order = np.hstack(columns)
    return pick(points, order, space.segment_ids), pick(widths, order, space.segment_ids), np.column_stack(masses)


def _require_rise(surface: Surface, chosen: Array, centre: Array, widths: Array) -> None:
    """Raises a Divergence unless the energy keeps rising away from `centre`, in the few directions that are tried."""
    space, least = surface.space, surface.values(centre)[:, 0]
    Divergence.check(space, chosen & (least < np.inf) & space.any(widths[:, 0] >= farthest(space)), INTEGRAL_DIVERGES)
    for signs in probe_signs(space).T[:2]:
        for way in (1, -1):
            reach(surface, chosen & ~surface.region.is_boxed, centre, least, way * signs * widths[:, 0])


def _cdf_at_bounds(space: Space, centres: Array, widths: Array) -> tuple[Array, Array]:
    """Each Gaussian's cumulative probability at the lower bound, and at the upper one."""
    from scipy.special import ndtr  # slow to import

    return ndtr((space.low[:, None] - centres) / widths), ndtr((space.high[:, None] - centres) / widths)


def _drawn(proposal: Proposal, components: Array, streams: Streams) -> Array:
    """A point from each of these components."""
    from scipy.special import ndtri

    space = proposal.region.space
    centres, widths = (pick(array, components, space.segment_ids) for array in (proposal.centres, proposal.widths))
    below, above = _cdf_at_bounds(space, centres, widths)
    uniforms = below + by_element(space, streams, "random", components.shape[1]) * (above - below)
    return proposal.region.clipped(centres + widths * ndtri(np.clip(uniforms, 1e-15, 1 - 1e-15)))
