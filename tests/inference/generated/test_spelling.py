"""Generated recurrences for sequences and spans beside the listed arcs, which other tests compare with enumeration."""

import collections
import itertools
import os
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.inference.generated.plan import RecurrencePlan
from tests.support.spelling import SOURCES, compiled, labelled

LENGTHS = {"samples": [5, 6, 4, 6, 5, 6, 1, 6, 5], "waves": [12, 2]}
SUMS = "2 * softmin(E over truth, beta = 2) - softmin(1.5 * E over all)"
WRONG = "softmin(E over wrong) - softmin(E over all)"


def cases(*usual):
    """Each is several builds, so all models and forms run only under EBMDSL_GENERATE=always."""
    pairs = list(itertools.product(SOURCES, LENGTHS)) if os.environ.get("EBMDSL_GENERATE") == "always" else usual
    return pytest.mark.parametrize(("name", "form"), pairs)


@pytest.fixture(autouse=True)
def _quick_builds(monkeypatch):
    monkeypatch.setenv("EBMDSL_CFLAGS", "-O0")


def both(name, lengths, backend="c"):
    """The model with no way to list its arcs, the same on NumPy, and some samples."""
    reference, data = labelled(name, lengths)
    model = compiled(name, backend=backend)
    for key, values in reference.params.items():
        model.params[key] = values
    model.engine.plan.listed_problem = None
    return model, reference, data


def assert_same_loss(model, reference, data, loss):
    (value, gradient), (expected, slopes) = (each.loss_and_grad(data, loss) for each in (model, reference))
    assert_allclose(value, expected, atol=5e-5, rtol=1e-5)
    for name, slope in slopes.items():
        assert_allclose(gradient[name], slope, atol=5e-5, rtol=1e-4, err_msg=name)


def assert_same_answers(found, wanted):
    assert_allclose([answer.energy for answer in found], [answer.energy for answer in wanted], atol=5e-5)
    assert [answer.exact for answer in found] == [answer.exact for answer in wanted]
    energies = [round(answer.energy, 6) for answer in wanted]
    assert all(dict(a) == dict(b) or energies.count(round(b.energy, 6)) > 1 for a, b in zip(found, wanted, strict=True))


def compare(model, reference, data):
    assert_same_loss(model, reference, data, SUMS)
    for found, wanted in zip(*(each.marginals(data, clamp=True) for each in (model, reference)), strict=True):
        for name, rows in wanted.items():
            assert_allclose(found[name], rows, atol=1e-5, err_msg=name)
    assert_same_answers(*(each.predict(data, clamp=True, latents="min") for each in (model, reference)))


def partly(data):
    """The samples, with some sequences and some tags missing."""
    data = [sample.copy() for sample in data]
    for number, sample in enumerate(data):
        if "chunk" in sample:
            sample["chunk"] = [None if n % 3 else tag for n, tag in enumerate(sample["chunk"])]
        elif number % 2:
            del sample["text"]
    return data


@cases(("ctc", "samples"), ("chunks", "samples"))
def test_given_outputs_are_one_native_call(generated, name, form):
    model, reference, data = both(name, LENGTHS[form])
    with mock.patch("ebmdsl.inference.generated.problem.problem_of", None):
        compare(model, reference, data)
        if "chunk" in data[0]:
            compare(model, reference, partly(data))
        elif "who" not in data[0]:
            assert_same_loss(model, reference, data, WRONG)


@cases(("ctc", "samples"), ("chunks", "samples"))
def test_given_and_missing_outputs_from_python(generated, name, form):
    model, reference, data = both(name, LENGTHS[form])
    with mock.patch.object(RecurrencePlan, "native_solver", return_value=None):
        compare(model, reference, partly(data))
        assert_same_loss(model, reference, data, WRONG)
        if "chunk" in data[0]:
            assert_same_loss(model, reference, partly(data), "softmax_margin()")


@cases(("ctc", "samples"), ("chunks", "samples"))
def test_searches_for_distinct_outputs(generated, name, form):
    model, reference, data = both(name, LENGTHS[form])
    for options in ({"latents": "min"}, {"latents": "min", "clamp": True}, {"latents": "sum"}):
        found, wanted = (each.nbest(partly(data), 4, **options) for each in (model, reference))
        for ranks in zip(found, wanted, strict=True):
            assert_same_answers(*ranks)


def test_a_bigram_model_joins_the_recurrence(generated):
    assert_same_loss(*both("edits with a bigram", LENGTHS["waves"]), SUMS)


@cases(("ctc", "waves"))
def test_the_device_agrees(generated_cuda, name, form):
    model, reference, data = both(name, LENGTHS[form], "cuda")
    assert_same_loss(model, reference, data, "softmin(E over truth)")


def test_clamped_draws_spell_the_given_sequence_as_often_as_the_marginals_say(generated):
    model, reference, data = both("ctc", LENGTHS["samples"])
    data, count = partly(data), 2000
    found = zip(data, model.sample(data, count, clamp=True), reference.marginals(data, clamp=True), strict=True)
    for sample, draws, marginals in found:
        assert all(draw["text"] == sample.get("text", draw["text"]) for draw in draws)
        visits = collections.Counter(tuple(state) for draw in draws for state in draw["path"])
        assert all(abs(visits[state] / count - p) < 0.05 for state, p in np.ndenumerate(marginals["path"]))


def test_a_sequence_that_no_path_spells_is_named(generated):
    model, (_, data) = compiled("ctc"), labelled("ctc", LENGTHS["samples"])
    data[3]["text"] = [1, 1, 1, 1]
    with pytest.raises(ebmdsl.DataError, match=r"sample 3: .* no path of .* spells text = \[1, 1, 1, 1\]"):
        model.loss_and_grad(data, SUMS)


def test_check_says_which_axis_a_position_replaces():
    assert "For a given 'text', the position in it takes the place of k." in compiled("ctc").plan
    assert "For a given 'text', the position in it is one more axis." in compiled("warping").plan
