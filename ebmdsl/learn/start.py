"""Where a run starts: declared starting values suited to the data's scale, and alike values of latents set apart."""

from collections.abc import Collection, Mapping

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.learn.scaling.builder import Scaling
from ebmdsl.program.schema import Parameter
from ebmdsl.runtime.parameters import ParameterValues

# On standardised data a starting value is about this large. One within the factor of that suits the data already.
_USUAL_SIZE, _SUITABLE_FACTOR = 0.5, 15


def scaled_start(point: ParameterValues, untouched: Collection[Parameter], scaling: Scaling) -> ParameterValues:
    """Takes the values of the `untouched` parameters as meant for standardised data, and converts them."""
    units, origin = scaling.coordinates.units, scaling.origin
    if units is None or origin is None or scaling.keeps_start is None:
        return point
    vector = to_host(point.vector())
    is_meant = np.zeros(len(vector), bool)
    for parameter in untouched:
        own = slice(point.spans[parameter.name].start, point.spans[parameter.name].stop)
        is_meant[own] = bool(parameter.net) or not _suits_the_data(vector[own], units[own], origin[own])
    is_meant &= ~scaling.keeps_start
    moved = scaling.coordinates.step(vector * is_meant) + np.where(is_meant, origin, vector)
    return point.at(sent_to(point.vector(), moved))


def _suits_the_data(values: Array, units: Array, origin: Array) -> bool:
    """Whether the user chose the values for this data, as in `param mu[2] = [18, 52]`."""
    is_scaled = (units != 1) | (origin != 0)
    if not values[is_scaled].any():
        return False
    as_written, on_the_data = (
        abs(np.log(np.sqrt(np.mean(own[is_scaled].astype(np.float64) ** 2)) / _USUAL_SIZE))
        for own in (values, (values - origin) / units)
    )
    return bool(on_the_data < max(as_written, np.log(_SUITABLE_FACTOR)))


def with_noise(point: ParameterValues, deviations: Mapping[str, float], scaling: Scaling, seed: int) -> ParameterValues:
    """Adds normal noise to some parameters, with deviations that are meant for standardised data."""
    if not deviations:
        return point
    vector = point.vector()
    noise = np.zeros(len(vector), point.dtype)
    for name, deviation in deviations.items():
        span, random = point.spans[name], np.random.default_rng([seed, 0, *name.encode()])
        noise[span.start : span.stop] = random.normal(0, deviation, len(span))
    return point.at(vector + sent_to(vector, scaling.coordinates.step(noise)))
