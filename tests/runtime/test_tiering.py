import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.runtime.tiering import WorkMeter
from tests.support.enumeration import randomise

SOURCE = "size T\ninput x[T] : real\noutput y[T] : 16\nparam W[16]\nfactor f for t in T: tanh(W[y[t]] * x[t])\n"


@pytest.fixture(autouse=True)
def _undecided(monkeypatch):
    monkeypatch.delenv("EBMDSL_GENERATE", raising=False)


def calls_until_fused(meter):
    return next(calls for calls in range(10**5) if meter.is_fused("c") or meter.add(0))


def test_a_large_job_changes_a_model_to_generated_code_for_good_with_the_same_answers():
    model, small = ebmdsl.compile(source=SOURCE, backend="c"), [{"x": [0.5, -1]}]
    randomise(model)
    data = model.read(small)
    before = model.free_energy(data)
    assert not model.engine.is_fused
    model.predict({"x": np.ones((300, 1000))})
    assert model.engine.is_fused
    assert_allclose([model.free_energy(data), model.free_energy(small)], [before] * 2, 1e-6)
    assert model.engine.prepare(data, False).batch.is_fused


def test_many_small_calls_add_up_and_a_larger_model_needs_more_of_them():
    small, large = (
        ebmdsl.compile(
            source=SOURCE + "".join(f"factor g{n} for t in T: sin(W[y[t]] + {n} * x[t])\n" for n in range(count))
        )
        for count in (0, 100)
    )
    assert 100 < calls_until_fused(small.engine.work) < calls_until_fused(large.engine.work) / 4


@pytest.mark.parametrize(
    ("choice", "expected"), [("always", [True, True]), ("never", [False, False]), ("", [False, True])]
)
def test_the_environment_may_decide_but_the_numpy_back_end_builds_nothing(monkeypatch, choice, expected):
    monkeypatch.setenv("EBMDSL_GENERATE", choice)
    meter, found = WorkMeter(), []
    for work in (0, 1 << 40):
        meter.add(work)
        found.append(meter.is_fused("c"))
        assert not meter.is_fused("numpy")
    assert found == expected


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv("EBMDSL_GENERATE", "sometimes")
    with pytest.raises(ebmdsl.UsageError, match="EBMDSL_GENERATE"):
        ebmdsl.compile(source=SOURCE)
