"""Pickles: those that version 0.1.0 wrote still open, and new ones name none of the internals."""

import json
import pickle
import pickletools

import numpy as np
import pytest

import ebmdsl
from tests.support.commands import run_python
from tests.support.paths import STORED

EXPECTED = json.loads((STORED / "0.1.0.json").read_text(encoding="utf-8"))
SAMPLES = EXPECTED["samples"]
INFERENCE = ebmdsl.Inference("exact", seed=3)


def stored(kind):
    return pickle.loads((STORED / f"0.1.0.{kind}.pickle").read_bytes())


def pickled_again(value, *modules):
    """A copy by way of a pickle, which may name only `ebmdsl.pickles` and these modules of ebmdsl."""
    content = pickle.dumps(value)
    texts = {argument for _, argument, _ in pickletools.genops(content) if isinstance(argument, str)}
    assert {text for text in texts if text.startswith("ebmdsl.")} == {"ebmdsl.pickles", *modules}
    return pickle.loads(content)


def test_a_model():
    for model in (stored("model"), pickled_again(stored("model"))):
        assert model.energy(SAMPLES) == pytest.approx(EXPECTED["energy"], rel=1e-5)
        assert (model.backend, model.inference, len(model.history)) == ("numpy", INFERENCE, 2)


def test_a_process_need_not_have_imported_ebmdsl(tmp_path):
    program = "import pickle, sys; print(repr(pickle.load(open(sys.argv[1], 'rb'))))"
    assert run_python("-c", program, STORED / "0.1.0.inference.pickle", cwd=tmp_path).stdout == f"{INFERENCE!r}\n"


def test_a_layer_whose_model_was_trained_further():
    """The model has since gained sparse entries, and its parameter `sample` has the name of a newer method."""
    pytest.importorskip("torch")
    both, batch = stored("layer"), {name: [sample[name] for sample in SAMPLES] for name in SAMPLES[0]}
    assert both["model"].energy(SAMPLES) == pytest.approx(EXPECTED["energy"], rel=1e-5)
    both["model"].fit([{"word": ["new"], "score": [1], "y": ["A"]}], epochs=1)
    for layer in (both["layer"], pickled_again(both["layer"], "ebmdsl.torch.layer")):
        assert layer(**batch).item() == pytest.approx(EXPECTED["layer_loss"], rel=1e-5)
        assert (layer.loss, layer.reduction, layer.zero_infinity) == ("hinge()", "sum", False)
        assert layer.state_dict().keys() == ebmdsl.torch.Layer(layer.to_model()).state_dict().keys()


def test_an_estimator_whose_options_hold_a_model_and_an_inference():
    x = np.array(EXPECTED["X"])
    for estimator in (stored("estimator"), pickled_again(stored("estimator"), "ebmdsl.sklearn.estimator")):
        assert estimator.predict_proba(x) == pytest.approx(np.array(EXPECTED["probabilities"]), rel=1e-4)
        assert estimator.inference == INFERENCE
        assert estimator.fit(x, [0, 1, 1, 0]).predict(x).tolist() == [0, 1, 1, 0]
