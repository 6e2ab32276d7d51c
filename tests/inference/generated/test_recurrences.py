"""Generated recurrences beside the listed arcs in NumPy, which other tests compare with enumeration."""

import collections
import importlib
import itertools
import os
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.inference.generated import assembly, native
from ebmdsl.inference.generated.plan import RecurrencePlan
from ebmdsl.runtime.block import Block
from tests.support.native_models import only_in_c
from tests.support.recurrences import CASES, samples_of, source_of

# Enough like samples to fill the lanes, with some lanes left over; and too few, so that they run in waves.
LENGTHS = {"samples": [5, 6, 7, 6, 5, 7, 6, 7, 4, 1, 7, 6, 7, 7], "waves": [11, 2]}
USUAL = [(name, "samples") for name in ("global", "local", "steps", "spelling", "templates", "factored", "grammar")]
USUAL += [("rows", "samples")]
USUAL += [(name, "waves") for name in ("skewed", "local", "warping", "segments", "pieces", "folding", "dependencies")]


@pytest.fixture(autouse=True)
def _quick_builds(monkeypatch):
    monkeypatch.setenv("EBMDSL_CFLAGS", "-O0")


def both(source, backend="c", **options):
    """The model with no way to list its arcs, and the same on NumPy in float64."""
    model = ebmdsl.compile(source=source, backend=backend, **options)
    reference = ebmdsl.compile(source=source, backend="numpy", dtype="float64")
    for name, values in model.params.items():
        reference.params[name] = values
    assert isinstance(model.engine.plan, RecurrencePlan)
    model.engine.plan.listed_problem = None
    return model, reference


def compare(model, reference, data):
    (loss, gradient), (expected, slopes) = model.loss_and_grad(data), reference.loss_and_grad(data)
    assert_allclose(loss, expected, atol=2e-5)
    for name, slope in slopes.items():
        assert_allclose(gradient[name], slope, atol=2e-5, err_msg=name)
    for found, wanted in zip(model.marginals(data), reference.marginals(data), strict=True):
        for name, rows in wanted.items():
            assert_allclose(found[name], rows, atol=1e-5, err_msg=name)
    answers, wanted = (each.predict(data, latents="min") for each in (model, reference))
    assert_allclose([answer.energy for answer in answers], [answer.energy for answer in wanted], atol=2e-5)
    assert np.mean([dict(a) == dict(b) for a, b in zip(answers, wanted, strict=True)]) >= 0.5  # the rest are ties


# Each is several builds, so all pairs run only under EBMDSL_GENERATE=always.
@pytest.mark.parametrize(
    ("name", "form"),
    list(itertools.product(CASES, LENGTHS)) if os.environ.get("EBMDSL_GENERATE") == "always" else USUAL,
)
def test_every_pass_agrees_with_the_listed_arcs(generated, name, form):
    (model, reference), data = both(source_of(name)), samples_of(name, LENGTHS[form])
    compare(model, reference, data)
    with mock.patch.object(RecurrencePlan, "native_solver", return_value=None):  # the passes as Python calls them
        model.engine.plan.cache.clear()
        compare(model, reference, data)


@pytest.mark.parametrize("name", ["global", "spelling", "templates", "factored"])
def test_a_query_or_a_loss_is_one_native_call(generated, name):
    (model, reference), data = both(source_of(name)), samples_of(name, LENGTHS["samples"])
    loss = {"factored": "softmax_margin()", "spelling": "softmin(E over all)"}.get(name)

    def results(model, data):
        value, gradient = model.loss_and_grad(data, loss)
        marginals = [rows for each in model.marginals(data) for rows in each.values()]
        energies = [answer.energy for answer in model.predict(data, latents="min")]
        return value, *gradient.values(), *marginals, energies, model.free_energy(data)

    for given in (lambda model: data, lambda model: model.engine.prepare(read := model.read(data), False) and read):
        with only_in_c():  # by the short path, and then in a block
            found = results(model, given(model))
        for ours, expected in zip(found, results(reference, given(reference)), strict=True):
            assert_allclose(ours, expected, atol=5e-5)


def test_one_sample_needs_no_block_and_keeps_the_digits_of_its_data(generated):
    (model, reference), data = both(source_of("warping")), samples_of("warping", [11])
    with mock.patch.object(Block, "__init__", side_effect=AssertionError):
        (answer,), (marginals,) = model.predict(data), model.marginals(data)
    assert answer == (expected := reference.predict(data)[0]) and answer.energy == pytest.approx(expected.energy, 1e-12)
    assert marginals["warp"].dtype == np.float32
    assert_allclose(marginals["warp"], reference.marginals(data)[0]["warp"], atol=1e-6)


def test_steps_in_c_train_a_chart_as_numpy_does(generated):
    (model, reference), data = both(source_of("factored")), samples_of("factored", LENGTHS["samples"])
    options = {"loss": "nll()", "optimizer": "sgd", "learning_rate": 0.01, "batch_size": 7, "epochs": 2}
    for each in (model, reference):
        each.fit(data, **options)
    for name, values in reference.params.items():
        assert_allclose(model.params[name], values, atol=1e-4, err_msg=name)


def test_an_interrupt_while_a_pass_is_built_reaches_the_caller(generated):
    (model, reference), data = both(source_of("global")), samples_of("global", LENGTHS["samples"])
    with mock.patch.object(assembly, "pass_address", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model.predict(data)
    assert_allclose(model.energy(data), reference.energy(data), atol=1e-5)


@pytest.mark.parametrize("rows", [0, 40])
def test_query_profiles_with_long_rows_and_with_too_few_to_repay_one(generated, rows):
    (model, reference), random = both(source_of("global")), np.random.default_rng(0)
    data = [{"a": random.integers(4, size=rows), "b": random.integers(4, size=n)} for n in range(61, 72)]
    assert_allclose(model.energy(data), reference.energy(data), atol=1e-4)


@mock.patch.object(RecurrencePlan, "native_solver", lambda *_: None)  # which saves a build
def test_the_way_back_from_checkpoints(generated, monkeypatch):
    monkeypatch.setenv("EBMDSL_CFLAGS", "-O0 -DMOST_WHOLE_BYTES=0")
    model, reference = both("\n" + source_of("global"))  # other text, so that no loaded build serves
    random = np.random.default_rng(0)
    for shapes in [(30, 12), (28, 14), (9, 13), (30, 13)], [(30, 130)]:  # in lanes, and in waves
        data = [{"a": random.integers(4, size=rows), "b": random.integers(4, size=n)} for rows, n in shapes]
        assert_allclose([answer.energy for answer in model.predict(data)], reference.energy(data), atol=1e-4)


@mock.patch.object(RecurrencePlan, "native_solver", lambda *_: None)
def test_a_minimum_of_whole_numbers_takes_float32_if_that_is_exact(generated):
    (model, reference), data = both(source_of("global"), dtype="float64"), samples_of("global", LENGTHS["samples"])
    for gap, dtype in (1, np.float32), (0.1, np.float64), (2**23 + 1, np.float64):
        for each in (model, reference):
            each.params.update(sub=np.arange(16).reshape(4, 4) % 5 - 2, open=gap, extend=gap)
        with mock.patch.object(native, "inside", wraps=native.inside) as inside:
            assert_allclose(model.energy(data), reference.energy(data), rtol=1e-12)
        assert [call.args[0].dtype for call in inside.call_args_list] == [dtype]


def compare_wrong(model, reference, data):
    loss = "min(softmin(E over wrong), 50) + 2 * min(min(E over wrong), 50)"
    (value, gradient), (expected, slopes) = (each.loss_and_grad(data, loss) for each in (model, reference))
    assert_allclose(value, expected, atol=5e-5)
    for name, slope in slopes.items():
        assert_allclose(gradient[name], slope, atol=5e-5, err_msg=name)
    for found, wanted in zip(*(each.nbest(data, 4, latents="min") for each in (model, reference)), strict=True):
        assert_allclose([answer.energy for answer in found], [answer.energy for answer in wanted], atol=5e-5)


@pytest.mark.parametrize(("name", "form"), [("rows", "samples"), ("folding", "waves")])
def test_wrong_derivations_agree_with_the_listed_arcs(generated, name, form):
    compare_wrong(*both(source_of(name)), samples_of(name, LENGTHS[form]))


def test_wrong_derivations_agree_with_the_lanes_along_a_states_arcs(generated):
    model, reference = both("""
        size T
        input x[T] : real
        output opens[T] : 2 = 0
        param price = 0.4
        lattice pieces for t in T + 1 from 0 to T:
          arc s for s in T where s < t sets opens[s] = 1: price * (x[s] - x[t-1]) ** 2 / (t - s) - 0.1
    """)
    random = np.random.default_rng(0)
    compare_wrong(model, reference, [{"x": random.normal(size=21), "opens": [1, 0, 0] * 7}])


def test_rows_that_are_read_in_place_have_gradients(generated):
    (model, reference), data = both(source_of("rows")), samples_of("rows", LENGTHS["samples"])
    assert model.engine.plan.lattice.recurrence.read("recurrence_samples.c").count("BY_ROWS") == 4
    found, wanted = (each.loss_and_grad(data, inputs=["score", "width"])[1] for each in (model, reference))
    for name in ("score", "width"):
        for ours, expected in zip(found[name], wanted[name], strict=True):
            assert_allclose(ours, expected, atol=2e-5, err_msg=name)


def test_wrong_derivations_keep_their_digits_beside_a_far_better_truth(generated):
    model, reference = both(source_of("rows"))
    data = samples_of("rows", LENGTHS["samples"])
    for sample, answer in zip(data, reference.predict(data, latents="min"), strict=True):
        sample["label"] = answer["label"]
        sample["score"] += 300 * (np.array(answer["label"])[..., None] == np.arange(11))
    values = [
        each.loss_and_grad(data, "softmin(E over wrong) - softmin(E over truth)")[0] for each in (model, reference)
    ]
    assert values[1] > 250 and np.isclose(*values, rtol=1e-5)


@pytest.mark.parametrize("name", ["labelled"])
def test_the_device_agrees(generated_cuda, name):
    compare(*both(source_of(name), "cuda"), samples_of(name, [5, 2, 3]))
    compare_wrong(*both(source_of(name), "cuda"), samples_of(name, [5, 2, 3]))


@pytest.mark.parametrize("name", ["local"])
def test_draws_pass_each_state_as_often_as_its_marginal(generated, name):
    (model, reference), data, count = both(source_of(name)), samples_of(name, [4, 3]), 3000
    (lattice,) = model.engine.plan.paths
    for draws, marginals in zip(model.sample(data, count), reference.marginals(data), strict=True):
        counts = np.zeros_like(marginals[lattice])
        for state, times in collections.Counter(tuple(s) for draw in draws for s in draw[lattice]).items():
            counts[tuple("MXY".index(x) if isinstance(x, str) else x for x in state)] = times
        assert_allclose(counts / count, marginals[lattice], atol=0.04)


def test_a_compiled_package_runs_the_recurrence_that_it_ships(generated, tmp_path, monkeypatch):
    (model, reference), data = both(source_of("global")), samples_of("global", LENGTHS["samples"])
    model.write_package(tmp_path / "aligner")
    monkeypatch.syspath_prepend(tmp_path)
    shipped = importlib.import_module("aligner").load()
    shipped.engine.plan.listed_problem = None
    assert_allclose(shipped.energy(data), reference.energy(data), atol=1e-5)


def test_check_says_what_is_generated():
    assert "generated recurrence, with i down, then j up" in (plan := ebmdsl.compile(source=CASES["grammar"][0]).plan)
    assert "9 T^3 + 30 T^2 steps" in plan
    assert "generated recurrence, with i + j up, then j down" in ebmdsl.compile(source=CASES["skewed"][0]).plan


def test_a_faulty_energy_gives_the_error_of_the_listed_arcs(generated):
    source = CASES["warping"][0].replace("sqrt(1 +", "sqrt(-100 +")
    with pytest.raises(ebmdsl.NumericError, match="sample 0: the node of lattice 'warp' .* gives NaN"):
        ebmdsl.compile(source=source).energy(samples_of("warping", [3, 4]))


def test_sums_keep_their_digits_along_a_long_path(generated):
    model, reference = both(source_of("segments"))
    data = samples_of("segments", [2000])
    assert_allclose(model.marginals(data)[0]["segments"], reference.marginals(data)[0]["segments"], atol=1e-4)
