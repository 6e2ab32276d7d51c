"""Whether the total weight of some factors, over the values of one element, is the same for all values of others.

The element is the *child*, and a *point* is one of its values. A *setting* gives a value to each of the others.
Generated code evaluates the energy at every point for every setting.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.compiler.ir.lower import Lowering
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.graph import Loop
from ebmdsl.data.dataset import replaced
from ebmdsl.draw.ground import Element, Ground
from ebmdsl.draw.instances import evaluated
from ebmdsl.draw.reads import fields_read, is_field
from ebmdsl.errors import Span
from ebmdsl.program.schema import Field

_TOLERANCE = 2e-3  # by which the logarithms of the totals may differ, as those of rounded tables do
# Discrete settings are listed in full up to this many. Otherwise this many are drawn at random.
_MAX_LISTED, _DRAWN = 4096, 12
_MAX_COMPONENTS = 64  # of a real child
_QUADRATURE_POINTS, _QUADRATURE_REACH = 8001, 60.0


class Normalisers:
    """Tests factors of one sample. Parameters that are still to be learned get random values.

    At their starting values, often 0, any factor would pass for a uniform distribution.
    """

    def __init__(self, ground: Ground) -> None:
        self._ground, self._sample, self._random = ground, ground.sample, np.random.default_rng(0)
        self._parameters: dict[str, Array] = {}

    def is_constant(self, energies: Sequence[Expr], child: Element, varied: Sequence[Element]) -> bool:
        """Whether exp(-the sum of the energies) has one finite total over the child, for all values of `varied`.

        `varied` has every other variable that the energies read. Inputs that are not in it keep the sample's values.
        """
        if not varied and self._ground.is_variable(child):
            return True
        energy = ex.cast(ex.total(energies), "real")
        field = self._ground.windows[child[0]].field
        inputs = [self._ground.windows[e[0]].field for e in (child, *varied) if not self._ground.is_variable(e)]
        windows = [part for part in ex.parts(energy, into_lets=True) if part.op in (Op.CONVOLVE, Op.POOL)]
        probed = {name for name, _ in (child, *varied)}
        is_convolved = any(read.data.name in probed for read in fields_read(windows))  # whole, so for no one setting
        if is_convolved or any(each.kind not in ("real", "label", "index") for each in inputs):
            return False
        at = functools.partial(self._evaluate, energy, child, self._settings(child, varied))
        shape = self._sample.shape(field)[len(child[1]) :]
        if field.kind != "real" and not shape:
            return _has_equal_totals(at(np.arange(len(self._sample.labels(field)))))
        if field.kind != "real" or not 0 < math.prod(shape) <= _MAX_COMPONENTS:
            return False
        totals = self._log_integrals(lambda points: at(points.reshape(-1, *shape)), math.prod(shape), field)
        return bool(np.isfinite(totals).all() and np.ptp(totals) <= _TOLERANCE)

    def _log_integrals(self, at: Callable[[Array], Array], size: int, field: Field) -> Array:
        """For each setting, the logarithm of the integral over a real child; NaN where that cannot be found."""
        low, high = field.bounds
        if math.isinf(low) and math.isinf(high):
            totals = _gaussian_log_integrals(at, self._random.normal(0, 2, (4, size)))
            if np.isfinite(totals).all():
                return totals
        if size > 1:
            return np.full(1, np.nan)
        ends = np.where(
            np.isfinite(field.bounds), field.bounds, np.clip(0, low, high) + np.sign(field.bounds) * _QUADRATURE_REACH
        )
        edges = np.linspace(ends[0], ends[1], _QUADRATURE_POINTS)
        energies = at((edges[1:] + edges[:-1]) / 2)
        totals = ops.logsumexp(-energies, (1,))
        tails = -energies[:, [0, -1]][:, np.isinf(field.bounds)] - totals[:, None]
        return np.where((tails < -15).all(1), totals, np.nan)

    def _settings(self, child: Element, varied: Sequence[Element]) -> dict[str, Array]:
        """By field, [settings, *its shape]: values for the fields of the child and of `varied`."""
        fields = {name: self._ground.windows[name].field for name, _ in (child, *varied)}
        counts = {name: len(self._sample.labels(field)) for name, field in fields.items() if field.kind != "real"}
        discrete = [e for e in varied if e[0] in counts and len(e[1]) == len(self._sample.shape(fields[e[0]]))]
        is_listed = math.prod(counts[name] for name, _ in discrete) <= (_MAX_LISTED if child[0] in counts else 64)
        listed = list(itertools.product(*(range(counts[name]) for name, _ in discrete))) if is_listed else []
        count, settings = max(len(listed), _DRAWN), {}
        for name, field in fields.items():
            shape = (count, *self._sample.shape(field))
            if field.kind == "real":
                settings[name] = self._random.normal(size=shape).clip(*field.bounds)
            else:
                settings[name] = self._random.integers(counts[name], size=shape)
        for (name, index), values in zip(discrete, zip(*listed, strict=True), strict=False):
            np.moveaxis(settings[name], 0, -1)[index][: len(values)] = values
        return settings

    def _parameter(self, name: str) -> Array:
        if name not in self._parameters:
            values = to_host(self._sample.params[name]).astype(np.float64)
            is_written_out = any(each.name == name and each.is_written_out for each in self._sample.schema.parameters)
            is_final = is_written_out or self._sample.is_trained
            self._parameters[name] = values if is_final else values + self._random.normal(0, 0.3, values.shape)
        return self._parameters[name]

    def _evaluate(self, energy: Expr, child: Element, settings: dict[str, Array], points: Array) -> Array:
        """[settings, points]: the energy. Each array that it reads, but for the other inputs, becomes a constant."""
        count, constants = len(settings[child[0]]), dict[str, Array]()
        setting, point = Index("setting", ex.const(count)), Index("point", ex.const(len(points)))

        def constant(values: Array, axes: Sequence[Index] = ()) -> Stored:
            constants[name := f"probed_{len(constants)}_"] = values
            axes = axes or [Index("axis", ex.const(length)) for length in values.shape]
            return Stored("const", name, tuple(axes), "real" if values.dtype.kind == "f" else "int", content=values)

        @functools.cache
        def stand_in(array: Stored) -> Stored:
            if array.role == "let":
                return dataclasses.replace(array, content=ex.rewrite(array.content, probed))
            return (
                constant(self._parameter(array.name), array.axes)
                if array.role == "param"
                else constant(settings[array.name])
            )

        def probed(part: Expr) -> Expr | None:
            if part.op not in (Op.READ, Op.VARIABLE):
                return None
            if part.data.role == "let" and any(read.data.name in settings for read in fields_read([part])):
                return ex.rewrite(ex.let_body(part), probed)
            indices = [ex.rewrite(index, probed) for index in part.args]
            if part.data.role in ("let", "param"):
                return ex.read(stand_in(part.data), *indices)
            if not is_field(part) or part.data.name not in settings:
                return None
            value = ex.read(stand_in(part.data), ex.index(setting), *indices)
            if part.data.name == child[0]:
                tests = [ex.apply(Op.EQUAL, index, ex.const(at)) for index, at in zip(indices, child[1], strict=False)]
                value = ex.choose(ex.all_of(tests), ex.read(of_child, ex.index(point), *indices[len(tests) :]), value)
            return ex.cast(value, part.kind)

        of_child, lowering = constant(points), Lowering()
        loops = [Loop(setting, setting.extent), Loop(point, point.extent)]
        context = lowering.instances(loops, "probes", Span(self._sample.graph.source, 0, 0))
        assert context.ragged_axis is not None
        result = lowering.builder.spread(lowering.lower(ex.rewrite(energy, probed), context), [context.ragged_axis])
        # The batch's cache is keyed by the code alone, which is the same for other constants.
        batch = self._sample.batch
        batch = replaced(batch, constants={**batch.constants, **constants}, dtype=np.dtype(float), shared={})
        return evaluated(lowering.builder, [result], batch)[0].reshape(count, len(points))


def _has_equal_totals(energies: Array) -> bool:
    """Whether the rows of a table of energies have one total weight.

    The totals must differ far less than the weights do. Or a fixed threshold, beside energies that are much higher,
    would pass for a distribution.
    """
    totals = ops.logsumexp(-energies, (1,))
    if not np.isfinite(totals).all():
        return False
    if np.allclose(energies, energies[0], 0, 1e-12):
        return True
    variation = np.ptp(np.exp(-energies - totals.max()), axis=0).max()
    return bool(variation > 1e-11 and np.ptp(totals) <= min(_TOLERANCE, variation / 10))


def _gaussian_log_integrals(at: Callable[[Array], Array], checks: Array) -> Array:
    """The logarithms of the integrals of exp(-energy), up to a constant; NaN unless the energy is a convex quadratic.

    Finite differences give its coefficients, and its values at the points `checks` confirm them.
    """
    unit = np.eye(size := checks.shape[1])
    rows, columns = np.triu_indices(size)
    energies = at(np.vstack([np.zeros(size), unit, unit[rows] + unit[columns], checks]))
    origin, along, pairs, checked = np.split(energies, np.cumsum([1, size, len(rows)]), axis=1)
    hessians = np.zeros((len(energies), size, size))
    hessians[:, rows, columns] = hessians[:, columns, rows] = pairs - along[:, rows] - along[:, columns] + origin
    slopes = along - origin - np.einsum("sii->si", hessians) / 2
    expected = origin + slopes @ checks.T + np.einsum("pi,sij,pj->sp", checks, hessians, checks) / 2
    is_quadratic = np.isfinite(energies).all() and np.allclose(checked, expected, 1e-4, 1e-4)
    if not is_quadratic or np.linalg.eigvalsh(hessians).min() < 1e-9:
        return np.full(len(energies), np.nan)
    drops = (slopes * np.linalg.solve(hessians, slopes[..., None])[..., 0]).sum(1) / 2
    return np.asarray(drops - origin[:, 0] - np.linalg.slogdet(hessians)[1] / 2)
