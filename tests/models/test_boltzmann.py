"""The bundled Boltzmann machine at a size that is too wide for elimination. Its run on MNIST is in benchmarks/."""

import itertools
import json

import numpy as np
import pytest
from PIL import Image
from scipy.special import logsumexp

import ebmdsl
from tests.support.commands import run_ebmdsl
from tests.support.paths import ROOT

SIDE, HIDDEN = 8, 14


def _bars(count, seed):
    """Images whose rows are each on or off."""
    return (np.random.default_rng(seed).random((count, SIDE, 1)) < 0.3).repeat(SIDE, 2).reshape(count, -1)


@pytest.fixture(scope="module")
def model():
    consts, inference = {"visible": SIDE**2, "hidden": HIDDEN}, ebmdsl.Inference(memory=0.1)
    model = ebmdsl.compile(ROOT / "models/boltzmann.ebm", consts=consts, inference=inference)
    model.fit({"v": _bars(500, 0)}, epochs=30, batch_size=50, learning_rate=0.03)
    return model


def _exact_loss(model, v):
    weights, a, b = (model.params[name].astype(float) for name in "Wab")
    h = np.array(list(itertools.product((0, 1), repeat=HIDDEN)))
    return logsumexp(h @ b + np.logaddexp(0, h @ weights.T + a).sum(1)) - np.mean(
        v @ a + np.logaddexp(0, v @ weights + b).sum(1)
    )


def test_it_learns_and_has_a_test_likelihood(model, tmp_path):
    v = _bars(100, 1)
    exact = _exact_loss(model, v)
    assert model.engine.plan.name == "dense" and exact < 25  # independent pixels have 39 nats
    model.save(tmp_path / "bars.safetensors")
    np.savez(tmp_path / "test.npz", v=v)
    line = "eval bars.safetensors --data test.npz --loss nll() --inference ais --memory 0.1 --json"
    result = run_ebmdsl(line, tmp_path)
    assert json.loads(result.stdout)["loss"] == pytest.approx(exact, abs=0.3)
    assert "annealed importance sampling with a standard error of" in result.stderr


def test_its_filters_are_drawn(model, tmp_path):
    model.save(tmp_path / "bars.safetensors")
    result = json.loads(run_ebmdsl("plot bars.safetensors --filters W -o filters.png --json", tmp_path).stdout)
    assert (result["filters"], result["shape"]) == (HIDDEN, [SIDE, SIDE])
    assert np.ptp(np.asarray(Image.open(tmp_path / "filters.png").convert("L"))) == 255
    assert model.plot(tmp_path / "rows.png", filters="W", shape=(2, 7))["filters"] == SIDE**2
    for view, problem in [
        ({"filters": "V"}, "parameter"),
        ({"filters": "b"}, "no square image"),
        ({"filters": "W", "shape": (3, 3)}, "no image of 3 x 3"),
        ({"shape": (8, 8)}, "height and width of filters"),
        ({"filters": "W", "curves": True}, "takes only a shape and a title"),
    ]:
        with pytest.raises(ebmdsl.UsageError, match=problem):
            model.plot(tmp_path / "none.png", **view)
