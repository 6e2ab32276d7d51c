"""Several starts for an objective that is not convex."""

import numpy as np
import pytest

import ebmdsl
from ebmdsl.learn import checkpoint, lbfgs, train
from tests.support.commands import run_ebmdsl
from tests.support.training import CLASSIFIER, blobs

# The objective has a minimum near each multiple of pi, and the lowest at 0.
WELLS = "output y : 2\nparam a = uniform(-8, 8)\nfactor f: sin(a) ** 2 + a ** 2 / 100\nloss energy_loss()"
MIXTURE = """
input x : real
latent z : 3
param mu[3]{}
factor f: (x - mu[z]) ** 2 / 2
loss free_energy_loss()
"""
POINTS = {"x": np.random.default_rng(0).normal(np.repeat([-6, 0, 6], 10))}
pytestmark = pytest.mark.filterwarnings("ignore:.*(flat|collapse)")


@pytest.fixture
def trials(monkeypatch):
    """The objectives of the trials that have run."""
    found, run = [], train.trial_objective
    monkeypatch.setattr(train, "trial_objective", lambda *given: found.append(run(*given)) or found[-1])
    return found


@pytest.mark.parametrize(
    "options", [{"optimizer": "adam", "epochs": 100, "learning_rate": 0.1}, {"loss": "free_energy_loss()"}]
)
def test_the_run_begins_from_the_best_start(options):
    def minimum(seed, starts):
        (model := ebmdsl.compile(source=WELLS)).fit([{"y": 0}], seed=seed, starts=starts, **options)
        return abs(float(model.params["a"]))

    assert max(minimum(seed, 1) for seed in range(3)) > 3
    assert max(minimum(seed, 16) for seed in range(3)) < 0.05


@pytest.mark.parametrize("start", ["", " = normal(1)"])
def test_a_new_model_with_hidden_values_gets_several_by_default(trials, start):
    history = (model := ebmdsl.compile(source=MIXTURE.format(start))).fit(POINTS)
    assert len(trials) == 2, "they agree, which spares the rest"
    assert history[-1]["objective"] <= min(trials) + 1e-6
    assert [record["epoch"] for record in history] == list(range(1, len(history) + 1))
    model.fit({"x": POINTS["x"] + 0.5})
    ebmdsl.compile(source=MIXTURE.format(start)).fit(POINTS, epochs=5)
    ebmdsl.compile(source=MIXTURE.format(" = [-5, 1, 5]")).fit(POINTS)
    ebmdsl.compile(source=CLASSIFIER).fit(blobs())
    assert len(trials) == 2


def test_a_start_that_fails_is_passed_over(trials):
    source = "output y : 2\nparam a = uniform(-1, 1)\nfactor f: a - log(a)\nloss free_energy_loss()"
    (model := ebmdsl.compile(source=source)).fit([{"y": 0}], starts=8)
    assert np.inf in trials and float(model.params["a"]) == pytest.approx(1, abs=1e-2)


def test_starts_that_cannot_differ_or_be_compared():
    with pytest.warns(ebmdsl.EbmWarning, match="every start would be the same"):
        ebmdsl.compile(source=MIXTURE.format(" = [-5, 1, 5]")).fit(POINTS, starts=3)
    with pytest.raises(ebmdsl.UsageError, match="cannot be compared"):
        ebmdsl.compile(source=WELLS).fit([{"y": 0}], loss="contrastive_divergence()", starts=2)
    with pytest.raises(ebmdsl.UsageError, match="starts"):
        ebmdsl.compile(source=WELLS).fit([{"y": 0}], starts=0)


@pytest.mark.filterwarnings("ignore:saved the parameters")
@pytest.mark.parametrize("cut", ["in a trial", "in the first epoch", "later"])
def test_a_run_resumes_during_and_after_the_trials(tmp_path, monkeypatch, trials, cut):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", True)
    source, options = MIXTURE.format(" = normal(1)"), {"starts": 5, "checkpoint": tmp_path / "run.safetensors"}
    expected = (unbroken := ebmdsl.compile(source=source)).fit(POINTS, starts=5)
    run = train.trial_objective

    def interrupt(is_due):
        if is_due:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            train, "trial_objective", lambda *given: interrupt((cut, len(trials)) == ("in a trial", 7)) or run(*given)
        )
        epoch = 3 if cut == "later" else 1
        ebmdsl.compile(source=source).fit(
            POINTS, **options, callback=lambda record: interrupt(record["epoch"] == epoch)
        )
    history = (resumed := ebmdsl.compile(source=source)).fit(POINTS, **options, resume=True)
    assert trials[5:] == trials[:5]
    assert [record["objective"] for record in history] == [record["objective"] for record in expected]
    assert np.array_equal(resumed.params["mu"], unbroken.params["mu"])


def test_the_command_reports_each_trial(tmp_path):
    (tmp_path / "m.ebm").write_text(MIXTURE.format(""))
    np.savez(tmp_path / "d.npz", **POINTS)
    result = run_ebmdsl("train m.ebm --data d.npz --starts 2 -o m.safetensors", cwd=tmp_path)
    assert "start 2 of 2" in result.stderr


def test_random_means_start_within_the_data():
    """The data is small enough for the declared values to seem meant for it, but lies many deviations from them."""
    source = MIXTURE.format(" = normal(0.3)\nparam s[3]").replace(
        "(x - mu[z]) ** 2 / 2", "((x - mu[z]) * exp(-s[z])) ** 2 / 2 + s[z]"
    )
    (model := ebmdsl.compile(source=source)).fit({"x": 0.8 + POINTS["x"] / 30}, starts=1)
    assert np.sort(model.params["mu"]) == pytest.approx([0.6, 0.8, 1.0], abs=0.03)


@pytest.mark.parametrize("starts", [1, 3])
def test_forbidden_labels_are_reported_before_any_epoch(starts):
    model = ebmdsl.compile(source=WELLS + "\nfactor never: inf if y == 1 else 0")
    before = float(model.params["a"])
    with pytest.raises(ebmdsl.ImpossibleError, match=r"sample 1: .*forbidden"):
        model.fit([{"y": 0}, {"y": 1}], loss="nll()", starts=starts, seed=1, callback=pytest.fail)
    assert float(model.params["a"]) == before


def test_a_transition_that_a_step_drove_to_zero_comes_back():
    def objective(u):
        """Less the log likelihood of an event that the data has, and that all else explains very badly."""
        share = 1 / (1 + np.exp(float(u[0])))
        value = np.float32(-20 * np.log(share + 1e-4) + 980 * np.logaddexp(0, -u[0]) + (u[1] - 1) ** 2)
        return value, np.float32([share * (20 * (1 - share) / (share + 1e-4) - 980), 2 * (u[1] - 1)])

    stuck, freed = (
        list(lbfgs.Minimiser(objective, np.float32([40, 0]), has_plateaus=on))[-1][0] for on in (False, True)
    )
    assert stuck[0] > 30
    assert 1 / (1 + np.exp(freed[0])) == pytest.approx(0.02, rel=0.02)


def test_no_step_goes_far_on_a_function_with_plateaus():
    def slope_then_flat(u):
        return float(np.logaddexp(0, 300 - u[0])), -1 / (1 + np.exp(np.minimum(u - 300, 700)))

    points = [0, *(point[0] for point, _ in lbfgs.Minimiser(slope_then_flat, np.zeros(1), has_plateaus=True))]
    assert points[:4] == pytest.approx([0, 4, 8, 16]) and points[-1] > 300
