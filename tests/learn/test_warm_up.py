"""The run of Adam that comes before L-BFGS on large data with hidden values."""

import itertools
import threading

import numpy as np
import pytest

import ebmdsl
from ebmdsl.learn import checkpoint, starts, train, warm_up

TOPICS = """
input document : 30
input word : 40
latent topic : 3
param theta[30, 3] = normal(0.1)
param phi[3, 40] = normal(0.1)
factor mix: theta[document, topic] - softmin(theta[document])
factor emit: phi[topic, word] - softmin(phi[topic])
loss free_energy_loss()
"""
MIXTURE = "input x : real\nlatent z : 3\nparam mu[3]\nfactor f: (x - mu[z]) ** 2 / 2\nloss free_energy_loss()"
POINTS = {"x": np.random.default_rng(0).normal(np.repeat([-6, 0, 6], 200))}
# Each document draws evenly from its own third of the words.
PAIRS = dict(zip(("document", "word"), np.nonzero(np.arange(30)[:, None] % 3 == np.arange(39) % 3), strict=True))


@pytest.fixture(autouse=True)
def little_is_large(monkeypatch):
    monkeypatch.setattr(starts, "_MOST_SAMPLES", 100)


def methods(history):
    return [name for name, _ in itertools.groupby(record["optimizer"] for record in history)]


def test_it_finds_planted_topics_and_reports_true_objectives():
    model, losses = ebmdsl.compile(source=TOPICS), []
    history = model.fit(PAIRS, callback=lambda record: losses.append(model.loss_and_grad(PAIRS)[0]))
    assert methods(history) == ["adam", "lbfgs"]
    assert [record["objective"] for record in history] == pytest.approx(losses, rel=1e-5)
    assert losses[9] < np.log(13) + 1e-2 and losses[-1] == pytest.approx(np.log(13), abs=1e-3)


def test_only_a_new_model_with_the_default_optimiser_warms_up():
    assert methods((model := ebmdsl.compile(source=MIXTURE)).fit(POINTS)) == ["adam", "lbfgs"]
    assert np.sort(model.params["mu"]) == pytest.approx([-6, 0, 6], abs=0.2)
    assert methods(model.fit({"x": POINTS["x"] + 1})) == ["lbfgs"]
    for options in ({"optimizer": "lbfgs"}, {"epochs": 3}):
        assert methods(ebmdsl.compile(source=MIXTURE).fit(POINTS, **options)) == ["lbfgs"]


def test_the_run_begins_from_the_start_with_the_best_warm_up(monkeypatch):
    found, run = [], warm_up.WarmUp.trial
    monkeypatch.setattr(warm_up.WarmUp, "trial", lambda *arguments: found.append(run(*arguments)) or found[-1])
    history = ebmdsl.compile(source=TOPICS).fit(PAIRS, starts=3)
    assert len(set(found)) == 3 and history[9]["objective"] == pytest.approx(min(found), rel=1e-5)


def test_lbfgs_takes_over_where_the_steps_leave_the_domain():
    source = MIXTURE + "\nparam v = 0.1\nfactor g: 20 * v - log(v)"
    history = (model := ebmdsl.compile(source=source)).fit(POINTS)
    assert methods(history) == ["lbfgs"] and float(model.params["v"]) == pytest.approx(0.05, rel=0.02)


def test_the_steps_in_c_are_those_in_python(generated):
    def after_warm_up(backend):
        model = ebmdsl.compile(source=MIXTURE, backend=backend, dtype="float64", threads=2)
        model.fit(POINTS, callback=lambda record: record["epoch"] == 2)
        return model.params["mu"]

    assert after_warm_up("c") == pytest.approx(after_warm_up("numpy"), abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"epochs": 5}, {"optimizer": "adam", "epochs": 3}])
def test_trials_side_by_side_are_those_one_after_another(generated, monkeypatch, options):
    found, run = {}, train.trial_objective

    def trial(optimiser, start):
        found[threading.get_ident(), start.vector().tobytes()] = objective = run(optimiser, start)
        return objective

    def trained(threads):
        found.clear()
        model = ebmdsl.compile(source=MIXTURE, backend="c", dtype="float64", threads=threads)
        model.fit(POINTS, starts=3, **options)
        assert (len({thread for thread, _ in found}) > 1) == (threads > 1)
        return [*sorted(found.values()), *model.params["mu"]]

    monkeypatch.setattr(train, "trial_objective", trial)
    assert trained(2) == pytest.approx(trained(1), rel=1e-9)


def test_shards_give_the_same_run(tmp_path):
    for number, part in enumerate(np.split(POINTS["x"], 2)):
        np.savez(tmp_path / f"{number}.npz", x=part)
    histories = (
        ebmdsl.compile(source=MIXTURE, dtype="float64").fit(data, callback=lambda record: record["epoch"] == 2)
        for data in (POINTS, ebmdsl.compile(source=MIXTURE, dtype="float64").stream(tmp_path))
    )
    in_memory, streamed = ([record["objective"] for record in history] for history in histories)
    assert streamed == pytest.approx(in_memory)


@pytest.mark.parametrize("epoch", [2, 9, 10])
def test_a_run_resumes_within_at_the_end_of_and_after_the_warm_up(tmp_path, monkeypatch, epoch):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", False)
    expected, path = (unbroken := ebmdsl.compile(source=MIXTURE)).fit(POINTS), tmp_path / "run.safetensors"
    assert [record["optimizer"] for record in expected[8:10]] == ["adam", "lbfgs"]
    ebmdsl.compile(source=MIXTURE).fit(POINTS, checkpoint=path, callback=lambda record: record["epoch"] == epoch)
    history = (resumed := ebmdsl.compile(source=MIXTURE)).fit(POINTS, checkpoint=path, resume=True)
    assert [record["objective"] for record in history] == [record["objective"] for record in expected]
    assert np.array_equal(resumed.params["mu"], unbroken.params["mu"])
