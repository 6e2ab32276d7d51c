"""Small models whose values come from listing every configuration, with gradients by central differences."""

import json

import numpy as np
import pytest

import ebmdsl
from tests.support.paths import TESTS

CASES = sorted(TESTS.glob("cases/*/*.ebm"))


def assert_group(found, expected, dtype):
    found, expected = (np.concatenate([np.ravel(part) for part in group]) for group in (found, expected))
    tolerance = {"float64": 1e-6, "float32": 1e-3}[dtype] * max(1, np.abs(expected).max())
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case_gives_its_values(path, any_backend, dtype):
    case = json.loads(path.with_suffix(".json").read_text())
    model = ebmdsl.compile(path, backend=any_backend, dtype=dtype)
    assert model.backend == any_backend
    model.latents = "min"  # as in the expected answers
    for name, value in case["params"].items():
        model.params[name] = value
    data, expected = model.read(case["samples"]), case["expected"]

    assert_group(model.energy(data), expected["energy"], dtype)
    answers = model.predict(data)
    assert answers == expected["predict"]
    assert all(answer.exact and answer.converged for answer in answers)
    assert_group([answer.energy for answer in answers], expected["minimum"], dtype)
    assert_group([[answer.energy for answer in found] for found in model.nbest(data, 4)], expected["nbest"], dtype)
    for beta, values in expected["free_energy"].items():
        assert_group(model.free_energy(data, float(beta)), values, dtype)
    for beta, samples in expected["marginals"].items():
        for found, wanted in zip(model.marginals(data, float(beta)), samples, strict=True):
            assert {name: value.shape for name, value in found.items()} == {n: np.shape(v) for n, v in wanted.items()}
            assert_group([found[name] for name in wanted], wanted.values(), dtype)
    for loss, wanted in expected["losses"].items():
        value, gradients = model.loss_and_grad(data, loss)
        found = [value, *(gradients[name] for name in wanted["grad"])]
        assert_group(found, [wanted["value"], *wanted["grad"].values()], dtype)
