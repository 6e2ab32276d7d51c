"""Running a model's generated functions in their NumPy form and in their fused form, which calls generated loops."""

import dataclasses
import math

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from ebmdsl.backends.arrays import as_array, to_host
from ebmdsl.runtime.parameters import Gradient

POINTS = 9


def results(model, samples, tables, is_fused, threads=1):
    """All that the function of some tables returns, and its gradients for random cotangents, by name."""
    engine, random = model.engine, np.random.default_rng(0)
    batch = engine.prepare(model.read(samples), False).batch
    batch = dataclasses.replace(batch, is_fused=is_fused, threads=threads, shared={})
    point = engine.params.point(engine.kernels)
    gradient = Gradient(point)

    def drawn(shape):
        return batch.real(random.uniform(-1, 1, shape))

    with np.errstate(all="ignore"):
        fixed, evaluate = tables.stage(batch)
        result = evaluate(point) if evaluate else ([], lambda _: [])
        if tables.points:
            result = result(POINTS, *(drawn(_shape_of_points(engine, batch, name)) for name in tables.points))
        values = [to_host(as_array(value)) for value in result[0]]
        # What is impossible has the probability 0.
        cotangents = [drawn(value.shape) * batch.real(np.isfinite(value)) for value in values]
        parts = {"fixed": fixed, "value": values, "point gradient": result[1](gradient, *cotangents)}
    found = {f"{name} {n}": to_host(as_array(array)) for name in parts for n, array in enumerate(parts[name])}
    return found | {f"gradient of {name}": to_host(part) for name, part in point.split(gradient.vector()).items()}


def _shape_of_points(engine, batch, name):
    """[rows, points, the axes after the last size]"""
    (field,) = (field for field in engine.program.schema.continuous if field.name == name)
    outer = max((n + 1 for n, extent in enumerate(field.shape) if isinstance(extent, str)), default=0)
    rows = sum(math.prod(batch.data.shape_of(field, sample)[:outer]) for sample in range(batch.count))
    return (rows, POINTS, *field.shape[outer:])


def assert_forms_agree(model, samples, tolerance=1e-9):
    """For the energy, its closed form, and the costs of the loss."""
    program = model.engine.program
    sources = [program.energy, *(program.loss.tables.values() if program.loss else ())]
    sources += [program.energy.closed_form.tables] if program.energy.closed_form else []
    for tables in dict.fromkeys(sources):
        expected, found = (results(model, samples, tables, is_fused) for is_fused in (False, True))
        for name, wanted in expected.items():
            where = f"{name} of {tables.stage.__name__}"
            assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape), where
            if wanted.dtype.kind == "f":
                scale = 1 + np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                assert_allclose(found[name], wanted, 0, tolerance * scale, err_msg=where)
            else:
                assert_array_equal(found[name], wanted, err_msg=where)
