"""Adjusts the starting point: rescales declared starting values for the data, and adds noise to break symmetries.

See `scaling/builder.py` for `Scaling`, which maps parameters for standardised data to those for the real data.

That map is affine: `origin` is its constant part, and `units` is its diagonal.
"""

from collections.abc import Collection, Mapping

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.learn.scaling.builder import Scaling
from ebmdsl.program.schema import Parameter
from ebmdsl.runtime.parameters import ParameterValues

# On standardised data a starting value is about this large. Values within this factor of it suit the data already.
_USUAL_SIZE, _SUITABLE_FACTOR = 0.5, 15


def scaled_start(point: ParameterValues, untouched: Collection[Parameter], scaling: Scaling) -> ParameterValues:
    """Converts the values of the `untouched` parameters from standardised data to the real data.

    Those are the parameters that still have their declared starting values. Values that suit the data already stay.
    """
    units, origin = scaling.coordinates.units, scaling.origin
    if units is None or origin is None or scaling.keeps_start is None:
        return point
    vector = to_host(point.vector())
    is_converted = np.zeros(len(vector), bool)
    for parameter in untouched:
        entries = slice(point.spans[parameter.name].start, point.spans[parameter.name].stop)
        is_converted[entries] = bool(parameter.net) or not _suits_the_data(
            vector[entries], units[entries], origin[entries], parameter.start != "constant"
        )
    is_converted &= ~scaling.keeps_start
    moved = scaling.coordinates.apply(vector * is_converted) + np.where(is_converted, origin, vector)
    return point.at(sent_to(point.vector(), moved))


def _suits_the_data(values: Array, units: Array, origin: Array, is_random: bool) -> bool:
    """Whether the user chose the values for this data, as in `param mu[2] = [18, 52]`.

    Random values must suit it better than they suit standardised data. Means that were drawn a few deviations from the
    data would leave all of it to the nearest component of a mixture.
    """
    is_scaled = (units != 1) | (origin != 0)
    if not values[is_scaled].any():
        return False
    as_written, on_the_data = (
        abs(np.log(np.sqrt(np.mean(sample[is_scaled].astype(np.float64) ** 2)) / _USUAL_SIZE))
        for sample in (values, (values - origin) / units)
    )
    return bool(on_the_data < max(as_written, 0 if is_random else np.log(_SUITABLE_FACTOR)))


def with_noise(point: ParameterValues, deviations: Mapping[str, float], scaling: Scaling, seed: int) -> ParameterValues:
    """Adds normal noise to the named parameters, with standard deviations that are meant for standardised data."""
    if not deviations:
        return point
    vector = point.vector()
    noise = np.zeros(len(vector), point.dtype)
    for name, deviation in deviations.items():
        span, random = point.spans[name], np.random.default_rng([seed, 0, *name.encode()])
        noise[span.start : span.stop] = random.normal(0, deviation, len(span))
    return point.at(vector + sent_to(vector, scaling.coordinates.apply(noise)))
