"""Langevin sampling with Metropolis's correction (MALA).

The *surface* is the energy as a function of the real elements. Points and *slopes* (gradients) are [elements, chains],
and values [samples, chains]. The *proposal* is the mixture of Gaussians from which annealing starts. `share` is the
surface's weight in a blend of the two log densities: 0 gives the proposal, and 1 the surface.
"""

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.agreement import chains_agree
from ebmdsl.inference.continuous.proposal import Proposal
from ebmdsl.inference.continuous.space import Region, Streams, by_element, random_rows
from ebmdsl.inference.continuous.surface import Surface

TUNING_STEPS = 40
ACCEPTED = 0.57  # the share of steps that is best in many dimensions, after Roberts and Rosenthal


class LangevinChains:
    """Markov chains, one for each point, on a geometric blend of a proposal and the surface's distribution.

    A step's length is its sample's `stride` times the proposal's widths, which are 1 without a proposal.
    """

    def __init__(
        self, surface: Surface, points: Array, streams: Streams, stride: Array, proposal: Proposal | None = None
    ) -> None:
        self._surface, self._streams, self.points, self.stride = surface, streams, points, stride
        self._proposal = proposal or Proposal.of_widths(surface.region, np.ones((len(points), 1)))
        self.values, self._slopes = surface.values_and_slopes(points)
        # Within bounds even the longest steps may all be accepted, so tuning needs a limit.
        spans = (surface.space.high - surface.space.low) / self._proposal.final_widths.min(1)
        self._longest = -ops.segment_min(-np.append(spans, 0), np.append(surface.space.sizes, 1))[:-1]
        self._longest[surface.space.sizes == 0] = 1

    def _blend(self, share: float, points: Array, values: Array, slopes: Array) -> tuple[Array, Array, Array]:
        """Minus the logarithm of the density, its gradient, and the widths of a step."""
        weight, (energies, pulls, widths) = share * self._surface.beta, self._proposal.at(points, share)
        return weight * values + (1 - share) * energies, weight * slopes + (1 - share) * pulls, widths

    def gap(self) -> Array:
        """How far the surface's energy lies above the proposal's."""
        return self._surface.beta * self.values - self._proposal.at(self.points, 0)[0]

    def step(self, share: float = 1.0) -> Array:
        """Takes one step of every chain, and returns each sample's mean probability of acceptance."""
        region, space, count = self._surface.region, self._surface.space, self.points.shape[1]
        stride, is_free = self.stride[space.segment_ids, None], region.is_free[:, None]
        noise = by_element(space, self._streams, "standard_normal", count) * is_free
        energies, slopes, widths = self._blend(share, self.points, self.values, self._slopes)
        move = stride * widths * (noise - stride * widths * slopes / 2)
        trial, signs = _reflected(region, self.points + move)
        values, raw_slopes = self._surface.values_and_slopes(trial)
        reached, new_slopes, new_widths = self._blend(share, trial, values, raw_slopes)
        # The noise that the reverse move would need.
        back = stride * new_widths * signs * new_slopes / 2 - move / (stride * new_widths)
        gain = energies - reached + space.total((noise**2 - back**2) / 2 + np.log(widths / new_widths) * is_free)
        acceptance = np.where((reached < np.inf) & ~np.isnan(gain), np.exp(np.minimum(gain, 0)), 0)
        moves = random_rows(space.samples, self._streams, "random", count) < acceptance
        self.points = np.where(moves[space.segment_ids], trial, self.points)
        self._slopes = np.where(moves[space.segment_ids], raw_slopes, self._slopes)
        self.values = np.where(moves, values, self.values)
        return np.asarray(acceptance.mean(1))

    def tune(self, acceptance: Array | float) -> None:
        """Lengthens the steps if more than the best share of them were accepted, and shortens them if fewer."""
        growth = np.exp(np.where(self._surface.region.dimensions > 0, acceptance - ACCEPTED, 0))
        self.stride = np.minimum(self.stride * growth, self._longest)

    def run(self, steps: int, tunes: bool = False) -> "LangevinChains":
        """Takes some steps, and adapts their length after each if it `tunes`."""
        for _ in range(steps):
            acceptance = self.step()
            if tunes:
                self.tune(acceptance)
        return self

    def agree(self, steps: int) -> Array:
        """Runs the chains, and says for each sample whether they agree on its elements."""
        space, start = self._surface.space, self.points
        sums, squares = np.zeros(start.shape), np.zeros(start.shape)
        for _ in range(steps):
            self.step()
            sums += self.points - start
            squares += (self.points - start) ** 2
        means, within = start - start[:, :1] + sums / steps, (squares / steps - (sums / steps) ** 2).mean(1)
        agreed = chains_agree(means.var(1, ddof=1), within, start.shape[1], space.segment_ids, len(space.sizes))
        return np.asarray(agreed & ~space.any(self._surface.region.is_free & (within <= 0)))


def _reflected(region: Region, points: Array) -> tuple[Array, Array | float]:
    """The points folded back within the bounds, with -1 for each element that is then mirrored and 1 for the others.

    A chain so runs on the mirror images of the energy, where there is no bound to stop it.
    """
    low, high = region.space.low[:, None], region.space.high[:, None]
    if not (is_outside := (points < low) | (points > high)).any():
        return points, 1.0
    edges, inward = np.where(np.isfinite(low), low, high), np.where(np.isfinite(low), 1, -1)
    depths, span = (points - edges) * inward, high - low
    depths = np.where(np.isfinite(span), (depths + span) % (2 * span) - span, depths)
    folded = region.clipped(np.where(is_outside, edges + inward * np.abs(depths), points))
    return folded, np.where(is_outside & (depths < 0), -1.0, 1.0)
