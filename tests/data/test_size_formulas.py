"""Axes and types that are a multiple of a size plus a constant."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.enumeration import assert_gradients, assert_inference, randomise

POINTER = """
size T
input score[T, T + 1] : real
output y[T] : 1 + T
param w = 1
factor own for t in T: w * score[t, y[t]]
factor link for t in T: abs(y[t] - y[t-1]) / 2
loss nll()
"""
FENCE = """
size T
input x[T + 2] : real
output y[T + 1] : 2
param A[2, 2]
factor own for t in T + 1: y[t] * (x[t] - x[t+1])
factor link for t in T + 1: A[y[t-1], y[t]]
loss nll()
"""
GAPS = """
size T
input x[2 * T + 1] : real
output y[T - 1] : 2
param A[2, 2]
factor own for t in T - 1: y[t] * x[2 * t + 3]
factor link for t in T - 1: A[y[t-1], y[t]]
loss nll()
"""
SCORE = np.random.default_rng(0).normal(size=(3, 4))


@pytest.mark.parametrize("generate", ["never", "always"])
def test_queries_agree_with_enumeration(generate, monkeypatch):
    monkeypatch.setenv("EBMDSL_GENERATE", generate)
    pointer, fence = (ebmdsl.compile(source=source, dtype="float64") for source in (POINTER, FENCE))
    assert_inference(
        pointer,
        {"score": SCORE},
        {"y": ((3,), range(4))},
        lambda c: SCORE[range(3), c["y"]].sum() + np.abs(np.diff(c["y"])).sum() / 2,
    )
    links, x = randomise(fence)["A"], SCORE[0]
    assert_inference(
        fence, {"x": x}, {"y": ((3,), range(2))}, lambda c: links[c["y"][:-1], c["y"][1:]].sum() - np.diff(x) @ c["y"]
    )
    assert_gradients(fence, [{"x": x, "y": [0, 1, 1]}, {"x": x[:2], "y": [1]}])
    assert "T + 1" in pointer.plan and "T + 1" in fence.plan


@pytest.mark.parametrize("generate", ["never", "always"])
def test_multiples_and_differences(generate, monkeypatch, tmp_path):
    monkeypatch.setenv("EBMDSL_GENERATE", generate)
    model, x = ebmdsl.compile(source=GAPS, dtype="float64"), SCORE.reshape(-1)[:9]
    links = randomise(model)["A"]
    assert_inference(
        model, {"x": x}, {"y": ((3,), range(2))}, lambda c: links[c["y"][:-1], c["y"][1:]].sum() + x[3::2] @ c["y"]
    )
    samples = [{"x": x, "y": [0, 1, 1]}, {"x": x[:3], "y": []}, {"x": x[:5], "y": [1]}]
    assert_gradients(model, samples)
    padded = {"x": np.stack([x] * 3), "y": np.array([[0, 1, 1], [0, 0, 0], [1, 0, 0]]), "lengths": np.array([4, 1, 2])}
    model.save(tmp_path / "gaps.safetensors")
    assert_allclose(ebmdsl.load(tmp_path / "gaps.safetensors").energy(padded), model.energy(samples))
    assert "chain" in model.plan
    model.render(tmp_path / "gaps.dot")


def test_features_over_such_a_loop():
    model = ebmdsl.compile(
        source="size T\ninput w[T] : text\noutput y[T] : T + 1\nfeatures f[t in T, h in T + 1] = {(w[t], w[h-1])}\n"
        "sparse param W[f]\nfactor own for t in T: dot(f[t, y[t]], W)\nloss nll()"
    )
    model.fit([{"w": ["a", "b"], "y": [2, 0]}, {"w": ["b"], "y": [0]}], epochs=5)
    assert model.predict([{"w": ["b", "a"]}])[0]["y"] == [0, 1]


@pytest.mark.parametrize(
    ("source", "sample", "message"),
    [
        (POINTER, {"score": np.ones((2, 2))}, r"sample 0: T is 2 .* but 1 in input 'score', whose axis 2 is T \+ 1"),
        (POINTER, {"score": np.ones((2, 3)), "y": [0, 3]}, r"less than T \+ 1 = 3"),
        (FENCE, {"x": [1.0]}, r"sample 0: axis 1 of input 'x' has the length 1, which is not T \+ 2 for any T"),
        (GAPS, {"x": [1.0, 2.0]}, r"has the length 2, which is not 2 \* T \+ 1 for any T"),
        (GAPS, {"x": [1.0]}, r"sample 0: T is 0, but the length T - 1 cannot be negative"),
        (GAPS, {"x": np.ones(5), "y": [0, 1]}, r"T is 2 in input 'x', whose axis 1 is 2 \* T \+ 1 long, but 3 in"),
    ],
    ids=["mismatch", "label", "short", "even", "negative", "both"],
)
def test_data_that_does_not_fit(source, sample, message):
    with pytest.raises(ebmdsl.DataError, match=message):
        ebmdsl.compile(source=source).predict([sample])


def test_a_layer_masks_both_axes():
    torch = pytest.importorskip("torch")
    from ebmdsl.torch import Layer

    model, scores = ebmdsl.compile(source=POINTER), torch.tensor(np.stack([SCORE, SCORE]))
    found = Layer(model).marginals(scores, lengths=[3, 2])["y"].detach().numpy()
    long, short = model.marginals([{"score": SCORE}, {"score": SCORE[:2, :3]}])
    assert_allclose(found, [long["y"], np.pad(short["y"], (0, 1))], atol=1e-6)
    model, x = ebmdsl.compile(source=GAPS), SCORE.reshape(-1)[:7]
    found = Layer(model).marginals(torch.tensor(np.stack([x, x])), lengths=[3, 2])["y"].detach().numpy()
    long, short = model.marginals([{"x": x}, {"x": x[:5]}])
    assert_allclose(found, [long["y"], np.pad(short["y"], [(0, 1), (0, 0)])], atol=1e-6)
