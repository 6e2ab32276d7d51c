"""The query `arcs` on a chart: each usable arc, with its energy and marginal. passes.py has the terms."""

import math

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.arcs import Arcs
from ebmdsl.inference.chart.listing import Listing
from ebmdsl.inference.chart.reference import ReferencePasses
from ebmdsl.inference.chart.space import ChartSpace
from ebmdsl.inference.diagnostics import element_name
from ebmdsl.inference.passes import Extras


def arcs_of(space: ChartSpace, reference: ReferencePasses, extras: Extras, beta: float) -> list[Arcs]:
    """For each sample, the arcs that are in some derivation which `extras` keeps."""
    listing, usable, ones = reference.listing, reference.usable(extras), np.ones(space.batch.count)
    soft, hard = (reference.arc_counts(extras, each)[1](ones) for each in (beta, math.inf))
    cut, results = len(space.lattice.variables), []
    usable = usable[np.argsort(listing.samples[usable], kind="stable")]
    for arcs in np.split(usable, np.cumsum(np.bincount(listing.samples[usable], minlength=len(ones)))[:-1]):
        targets = listing.coordinates(listing.samples[arcs], listing.targets[arcs])
        sources = np.stack(
            [listing.coordinates(listing.samples[arcs], states) for states in listing.sources[arcs].T], 1
        )
        settings = np.maximum(targets, sources[:, 0])[:, :cut].T.tolist()
        variables = {
            name: [space.label(name, value) for value in values]
            for name, values in zip(space.lattice.variables, settings, strict=True)
        }
        ends = sources[:, :, cut:] if space.most_sources > 1 else sources[:, 0, cut:], targets[:, cut:]
        labels = _assignments(space, listing, arcs)
        results.append(Arcs(*ends, variables, labels, reference.energies[arcs], soft[arcs], hard[arcs] > 0))
    return results


def _assignments(space: ChartSpace, listing: Listing, arcs: Array) -> list[object]:
    columns = listing.samples[arcs].tolist(), listing.rules[arcs].tolist(), listing.sets[arcs].tolist()
    return [assignments(space, *arc) or None for arc in zip(*columns, strict=True)]


def assignments(space: ChartSpace, sample: int, rule: int, sets: list[list[int]]) -> dict[str, object]:
    """What an arc of this rule sets, such as {"mate[0]": 5}. `sets` has each element's place, and its value."""
    return {
        element_name(space.layout, name, sample, element): space.label(name, value)
        for name, (element, value) in zip(space.chart.rules[rule].sets, sets, strict=False)
    }
