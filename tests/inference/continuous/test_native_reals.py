"""Models with real variables in one native call, against the NumPy back end."""

import functools
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.inference.continuous.joint import JointSurface
from ebmdsl.learn import stochastic
from ebmdsl.runtime.native import description
from tests.support.native_models import only_in_c, randomise
from tests.support.real_models import MODELS, samples


@pytest.fixture(autouse=True, scope="module")
def small_groups():
    with mock.patch.object(description, "_GROUP_BYTES", 512):
        yield


def both(name):
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
        models = [ebmdsl.compile(source=MODELS[name], backend=backend, threads=1) for backend in ("c", "numpy")]
    return [randomise(model, name) for model in models]


pair = functools.cache(both)


def same(ours, expected, tolerance=1e-4):
    if isinstance(ours, dict):
        assert ours.keys() == expected.keys()
        ours, expected = list(ours.values()), [expected[name] for name in ours]
    if isinstance(ours, list | tuple):
        for each in zip(ours, expected, strict=True):
            same(*each, tolerance)
    else:
        assert np.asarray(ours).dtype == np.asarray(expected).dtype
        assert_allclose(ours, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["chain", "uniform chain", "norms"])
@pytest.mark.parametrize(("count", "missing"), [(1, 0), (3, 0.3), (70, 0), (70, 0.3)])
def test_closed_forms_take_one_call(name, count, missing):
    (native, reference), data = pair(name), samples(name, count, missing)

    def results(model):
        found = [model.loss_and_grad(model.read(data, weights=np.arange(1, count + 1))), model.energy(data)]
        for clamp in (False, True):
            answers = model.predict(data, clamp=clamp, latents="min")
            found += answers, [answer.energy for answer in answers]
            found += model.marginals(data, beta=2, clamp=clamp), model.free_energy(data, beta=2, clamp=clamp)
        return found

    with only_in_c():
        ours = results(native)
    same(ours, results(reference), 1e-6 if "chain" in name else 1e-4)
    same(native.covariance(data), reference.covariance(data))


@pytest.mark.filterwarnings("ignore:.*approximate")
@pytest.mark.parametrize("name", ["mixture", "search"])
def test_the_energy_at_the_labels_takes_one_call(name):
    (native, reference), data = pair(name), samples(name, 70)
    with only_in_c():
        ours = native.loss_and_grad(data), native.energy(data)
    same(ours, (reference.loss_and_grad(data), reference.energy(data)))
    data = samples(name, 9, missing=0.3)
    same(native.loss_and_grad(data), reference.loss_and_grad(data), 2e-3)
    same(native.predict(data, clamp=True, latents="min"), reference.predict(data, clamp=True, latents="min"), 2e-3)


def test_a_search_evaluates_the_energy_in_one_call():
    (native, reference), data = pair("search"), samples("search", 9)

    def results(model):
        return model.free_energy(data), [answer.energy for answer in model.predict(data)]

    with pytest.warns(ebmdsl.EbmWarning, match="approximate"):
        with mock.patch.object(JointSurface, "read", side_effect=AssertionError):
            ours = results(native)
        same(ours, results(reference))


def test_a_layer_decodes_real_outputs_in_one_call():
    import torch

    from ebmdsl.torch import Layer

    native, reference = pair("norms")
    with only_in_c():
        found = Layer(native).decode(x=torch.tensor([0.5, -0.25]))
    same(found["y"].numpy().astype(float), np.array([each["y"] for each in reference.predict({"x": [0.5, -0.25]})]))


@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")
@pytest.mark.parametrize("name", ["chain", "norms", "mixture"])
def test_runs_of_steps_stay_in_c(name):
    (native, reference), data = both(name), samples(name, 40)
    options = {"optimizer": "adam", "learning_rate": 0.02, "epochs": 2, "batch_size": 8}
    with mock.patch.object(stochastic._Stepper, "_step", side_effect=AssertionError):
        native.fit(data, **options)
    reference.fit(data, **options)
    same(dict(native.params), dict(reference.params), 1e-3)


@pytest.mark.parametrize(("parameter", "value"), [("s", 40), ("s", 3000), ("c", 1e7)])
def test_stiff_and_faulty_samples_go_to_python(parameter, value):
    results = []
    for model in both("chain"):
        model.params[parameter] = np.full_like(model.params[parameter], value)
        try:
            results.append(model.free_energy(samples("chain", 9)))
        except ebmdsl.EbmError as error:
            results.append(str(error))
    if isinstance(results[1], str):
        assert results[0] == results[1]
    else:
        same(*results, 1e-6)
