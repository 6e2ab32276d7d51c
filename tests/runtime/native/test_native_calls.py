"""Queries and losses that run in one native call, against the NumPy back end."""

import functools
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.backends import loops
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.native import description
from tests.support.native_models import MODELS, only_in_c, randomise, samples
from tests.support.oracles import Oracle

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
LATTICE = """
size T
input x[T] : real
param w = 1
lattice hops for t in T from (0) to (T-1):
  arc (t-1): tanh(w * x[t])
  arc (t-2): w
loss free_energy_loss()
"""
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True, scope="module")
def small_groups():
    with mock.patch.object(description, "_GROUP_BYTES", 2048):
        yield


def both(source):
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
        return [ebmdsl.compile(source=source, backend=backend, threads=1) for backend in ("c", "numpy")]


@functools.cache
def pair(name):
    return [randomise(model, name) for model in both(MODELS[name])]


def same_loss(ours, expected):
    assert_allclose(ours[0], expected[0], **TOLERANCE)
    for name, gradient in expected[1].items():
        assert_allclose(ours[1][name], gradient, **TOLERANCE, err_msg=name)


@each_model
@settings(max_examples=6, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), count=st.sampled_from([1, 3, 40, 150]))
def test_one_call_gives_what_numpy_does(name, seed, count):
    (native, reference), data = pair(name), samples(name, count, np.random.default_rng(seed))
    inputs = ["x"] if name in ("linked", "images") else []

    def results(model):
        weighted = model.read(data, weights=np.arange(1, count + 1))
        answers, marginals = model.predict(data, latents="min"), model.marginals(data, beta=0.5, clamp=seed % 2)
        numbers = [[answer.energy for answer in answers], model.energy(data), model.free_energy(data, beta=2)]
        rows = [array for sample in marginals for array in sample.values()]
        return model.loss_and_grad(weighted, inputs=inputs), answers, numbers + rows

    with only_in_c():
        loss, answers, numbers = results(native)
    expected = results(reference)
    same_loss(loss, expected[0])
    assert answers == expected[1]
    for ours, theirs in zip(numbers, expected[2], strict=True):
        assert_allclose(ours, theirs, **TOLERANCE)


def test_the_gradient_agrees_with_finite_differences(monkeypatch):
    monkeypatch.setenv("EBMDSL_GENERATE", "always")
    native, data = pair("linked")[0], samples("linked", 4, np.random.default_rng(0))
    with only_in_c():
        assert max(native.check_gradients(data).values()) < 1e-6


@each_model
def test_the_oracle_serves_any_list_of_samples(name):
    (native, reference), random = pair(name), np.random.default_rng(1)
    oracle = Oracle(native, data := samples(name, 60, random))
    engine, point = reference.engine, reference.engine.parameter_values()
    for chosen in ([7], [3, 4, 5, 0, 59, 3], random.permutation(60)):
        weights = random.random(len(chosen))
        status, losses, gradient = oracle.evaluate(chosen, weights)
        blocks = engine.prepare(reference.read([data[n] for n in chosen], weights=weights), False).blocks
        expected = engine.objective(engine.loss(None)).evaluate(blocks, point.at(oracle.flat.copy()), 1)
        assert status == 0
        assert_allclose(weights @ losses, expected.value, **TOLERANCE)
        assert_allclose(gradient.sums, expected.gradient, **TOLERANCE)
        listed = np.concatenate([np.zeros(0, int), *(start + np.arange(length) for start, length in gradient.runs)])
        assert len(set(listed)) == len(listed) and set(np.flatnonzero(gradient.sums)) <= set(listed)
        oracle.flat -= 0.1 * gradient.sums
        oracle.refresh(gradient.runs if len(chosen) < 6 else None)


def test_large_matrix_products_end_inside_their_blocks():
    source = "input x : real[67]\noutput y : 3\nnet G = dense(261) >> tanh >> dense(70) >> dense(3)\nfactor f: G(x)[y]"
    (native, reference), random = both(source + "\nloss nll()"), np.random.default_rng(8)
    data = {"x": np.float32(random.normal(size=(205, 67))), "y": random.integers(3, size=205)}
    with mock.patch.object(description, "_GROUP_BYTES", 1 << 20), only_in_c():
        loss = native.loss_and_grad(data)
    same_loss(loss, reference.loss_and_grad(data))


def test_instances_that_read_the_same_variables_share_a_table():
    source = """
    size T
    input x[T] : real[4]
    output y[T] : 3
    param centre[3, 4]
    param A[2, 3, 3]
    factor own for d in 4, t in T where x[t, 0] < 1: (x[t, d] - centre[y[t], d]) ** 2
    factor some for t in T, d in 4 where x[t, d] > 0: centre[y[t], d]
    factor link for t in T, k in 2: A[k, y[t-1], y[t]] * (k + 1)
    loss nll()
    """
    (native, reference), random = (randomise(model, "") for model in both(source)), np.random.default_rng(0)
    data = [{"x": np.float32(random.normal(size=(n, 4))), "y": random.integers(3, size=n)} for n in (5, 0, 1, 9)]
    energy = native.engine.program.energy
    assert energy.merged.terms[2].shared and not energy.terms[2].shared
    with only_in_c():
        loss, answers = native.loss_and_grad(data), native.predict(data)
    same_loss(loss, reference.loss_and_grad(data))
    assert answers == reference.predict(data)


def test_a_hinge_touches_two_rows_of_the_weights():
    native, data = pair("classes")[0], samples("classes", 9, np.random.default_rng(2))
    wrong = next(n for n, answer in enumerate(native.predict(data)) if answer["y"] != data[n]["y"])
    gradient = Oracle(native, data).evaluate([wrong], np.ones(1))[2]
    assert sorted(gradient.runs[:, 1]) == [7, 40, 40]


def test_a_sample_that_needs_float64_goes_to_python_with_those_after_it():
    data = samples("classes", 300, np.random.default_rng(3))
    data[200]["x"] = np.linspace(-900, 900, 40, dtype=np.float32)
    native, reference = pair("classes")
    same_loss(native.loss_and_grad(data), reference.loss_and_grad(data))
    assert_allclose(native.energy(data), reference.energy(data), rtol=1e-9)
    assert Oracle(native, data).evaluate([200], np.ones(1))[0] == 2


def test_data_that_float32_would_round_keeps_its_digits():
    source = "input x : real[2]\noutput y : 2\nparam w = 1\nfactor f: w * y * (x[0] - x[1]) * 1000"
    native, _ = both(source)
    assert native.predict([{"x": [1, 1 + 1e-9]}])[0]["y"] == 1


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("mixed", lambda model, sample: sample.update(k=np.full(len(sample["k"]), 6))),
        ("mixed", lambda model, sample: model.params["A"].fill(math.nan)),
        ("mixed", lambda model, sample: model.params["C"].fill(-math.inf)),
        ("classes", lambda model, sample: model.params["b"].fill(-math.inf)),
        ("classes", lambda model, sample: model.params["b"].put(sample["y"], -math.inf)),
    ],
)
def test_faults_are_reported_as_without_it(name, spoil):
    messages = []
    for model in both(MODELS[name]):
        data = samples(name, 90, np.random.default_rng(4))
        spoil(randomise(model, name), data[70])
        with pytest.raises(ebmdsl.EbmError) as caught:
            model.loss_and_grad(data)
        messages.append((caught.type, str(caught.value)))
    assert messages[0] == messages[1]


@pytest.mark.filterwarnings("ignore:.*pulls energies down")
@pytest.mark.parametrize("name", ["mixed", "lattice"])
def test_numpy_takes_over_if_generated_code_does_not_build(name, monkeypatch):
    monkeypatch.setattr(loops, "build", mock.Mock(side_effect=ebmdsl.BackendError("the C compiler failed")))
    monkeypatch.setattr(loops, "_failures", {})
    source = MODELS.get(name, LATTICE)
    data = samples("mixed", 9, np.random.default_rng(9)) if name in MODELS else [{"x": [1, 2, 3, 4]}] * 3
    native, reference = (randomise(model, name) for model in both(source))
    with pytest.warns(ebmdsl.EbmWarning, match="without some of the model's generated code, because the C compiler"):
        same_loss(native.loss_and_grad(data), reference.loss_and_grad(data))
        assert native.predict(data, latents="min") == reference.predict(data, latents="min")
        ends = [model.fit(data, optimizer="sgd", learning_rate=0.1, epochs=2)[-1] for model in (native, reference)]
    assert ends[0]["objective"] == pytest.approx(ends[1]["objective"], rel=1e-4)
    assert loops.build.call_count == len(loops._failures)


def test_a_few_new_samples_need_no_blocks():
    (native, reference), data = pair("features"), samples("features", 3, np.random.default_rng(6))
    with mock.patch.object(Block, "__init__", side_effect=AssertionError):
        answers = native.predict(data)
    assert answers == reference.predict(data)


def test_features_with_values_take_the_native_call_unless_float32_would_round_them():
    (native, reference), data = pair("features"), samples("features", 3, np.random.default_rng(6))
    for row in (row for sample in data for row in sample["g"]):
        row.update(g1=0.1, unknown=0.3)
    with only_in_c():
        energies = [answer.energy for answer in native.predict(data)]
    assert_allclose(energies, [answer.energy for answer in reference.predict(data)], **TOLERANCE)
    data[0]["g"][0]["g1"] = 1e9 + 1  # which float32 would round
    assert_allclose(native.free_energy(data), reference.free_energy(data), rtol=1e-12)


def test_single_samples_of_one_length_share_their_templates_indices():
    (native, reference), data = pair("features"), samples("features", 30, np.random.default_rng(8), longest=4)
    assert [native.predict([sample])[0] for sample in data] == reference.predict(data)


def test_a_column_far_from_zero_runs_in_float64():
    native, reference = pair("classes")
    data = {"x": np.float32(9 + 1e-4 * np.random.default_rng(7).random((5, 40)))}
    assert native.marginals(data)[0]["y"].dtype == reference.marginals(data)[0]["y"].dtype == np.float64


def test_other_queries_and_changed_parameters_are_served():
    native, reference = (randomise(model, "features") for model in both(MODELS["features"]))
    data = samples("features", 2, np.random.default_rng(5))
    for change in (0, 1):
        for model in (native, reference):
            model.params["S"] = model.params["S"] * (1 - 2 * change)
            model.params["V"][:] += change * np.arange(13)
        assert native.predict(data) == reference.predict(data) and native.nbest(data, 3) == reference.nbest(data, 3)


def test_repeated_queries_see_each_change_to_the_parameters():
    native, reference = (randomise(model, "linked") for model in both(MODELS["linked"]))
    data = samples("linked", 3, np.random.default_rng(5))
    for name in native.params:
        for model in (native, reference):
            model.free_energy(data)
            model.params[name][...] *= -2
        assert_allclose(native.free_energy(data), reference.free_energy(data), **TOLERANCE)
        for model in (native, reference):
            model.params[name] = model.params[name] + 0.5
        assert_allclose(native.free_energy(data), reference.free_energy(data), **TOLERANCE)


@pytest.mark.parametrize("sizes", [(3, 14), (14, 3)])
def test_a_graph_that_is_too_wide_for_a_quick_elimination_goes_to_python(sizes):
    source = "size N\ninput x[N, N] : real\noutput y[N] : 3\nfactor f for i in N, j in i: x[i, j] * (y[i] == y[j])"
    (native, reference), random = both(source), np.random.default_rng(11)
    for size in sizes:
        data = [{"x": np.float32(random.normal(size=(size, size)))}]
        assert_allclose(native.free_energy(data), reference.free_energy(data), **TOLERANCE)
