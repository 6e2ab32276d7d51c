"""Losses that draw samples: contrastive divergence, and importance sampling of large domains."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl

pytestmark = pytest.mark.filterwarnings("ignore:.* approximate, by:ebmdsl.EbmWarning")

MACHINE = """
output v[3] : 2
latent h[2] : 2
param W[3, 2] = [[1.5, -1], [-2, 0.5], [1, 1]]
param a[3] = [0.3, -0.2, 0]
factor pairs: v @ W @ h
factor bias: dot(a, v)
"""
LOOP = "output v[3] : 2\nparam W[3] = [1, -1, 0.5]\nfactor pairs for i in 3: W[i] * v[i] * v[(i + 1) % 3]"
CHAIN = "output v[3] : 2\nparam W[3] = [1, -1, 0.5]\nfactor pairs for i in 3: W[i] * v[i] * v[i + 1]"


def test_one_step_on_a_bipartite_graph_is_a_block_of_outputs_and_then_one_of_latents(any_backend):
    model, start = ebmdsl.compile(source=MACHINE, backend=any_backend), np.array([1, 0, 1])
    weights, bias = np.array([[1.5, -1], [-2, 0.5], [1, 1]]), np.array([0.3, -0.2, 0])
    visible, hidden = np.array(list(np.ndindex(2, 2, 2))), np.array(list(np.ndindex(2, 2)))
    odds = np.exp(-(visible @ weights @ hidden.T + (visible @ bias)[:, None]))
    given_visible, given_hidden = odds / odds.sum(1, keepdims=True), odds / odds.sum(0)
    ends = (given_hidden @ given_visible[5])[:, None] * given_visible
    expected = np.outer(start, given_visible[5] @ hidden) - visible.T @ ends @ hidden
    count = 600 if any_backend == "c" else 150
    found = model.loss_and_grad({"v": np.tile(start, (count, 1))}, "contrastive_divergence()")[1]["W"]
    assert_allclose(found, expected, atol=1.6 / count**0.5)


@pytest.mark.parametrize("source", [MACHINE, LOOP, CHAIN], ids=["machine", "loop", "chain"])
@pytest.mark.parametrize("persistent", [0, 1])
def test_long_walks_give_the_gradient_of_the_likelihood(source, persistent):
    model = ebmdsl.compile(source=source)
    data = model.read({"v": np.tile([1, 0, 1], (1000, 1))})
    loss = f"contrastive_divergence({1 if persistent else 8}, {persistent})"
    found = [model.loss_and_grad(data, loss)[1]["W"] for _ in range(1 + 7 * persistent)][-1]
    assert_allclose(found, model.loss_and_grad(data, "nll()")[1]["W"], atol=0.05)
    assert max(model.check_gradients({"v": np.ones((4, 3))}, loss).values()) < 1e-5


@pytest.mark.parametrize("persistent", [0, 1])
def test_contrastive_divergence_fits_a_real_variable(persistent):
    source = """
    output y : real
    latent k : 2
    param mean
    param sharp
    factor f: exp(sharp) * (y - mean) ** 2 / 2 + k
    """
    y = np.random.default_rng(0).normal(1, 0.5, 256)
    model = ebmdsl.compile(source=source if persistent else source.replace("latent k : 2", "const k = 0"))
    history = model.fit(
        {"y": y}, loss=f"contrastive_divergence(3, {persistent})", epochs=60, batch_size=64, learning_rate=0.04
    )
    assert history[-1]["optimizer"] == "adam"
    assert (model.params["mean"], np.exp(-model.params["sharp"] / 2)) == pytest.approx((y.mean(), y.std()), abs=0.06)


WORDS = """
domain Word = 120
size T
input before[T] : Word
output word[T] : Word
net V = embedding(4)
net G = dense(5) >> tanh >> dense(1)
param A[2, 2] = normal(1)
factor fit for t in T: 3 * G(concat(V(before[t]), V(word[t])))[0]
factor link for t in T: A[word[t-1] % 2, word[t] % 2]
loss nll()
"""


def sentences(count):
    random = np.random.default_rng(0)
    return [{"before": (words := random.integers(20, size=3)), "word": words + 1} for _ in range(count)]


def test_importance_sampling_estimates_the_loss_from_a_few_values(any_backend):
    exact, data = ebmdsl.compile(source=WORDS), sentences(12)
    sampled = ebmdsl.compile(source=WORDS, backend=any_backend, inference=ebmdsl.Inference("importance", draws=60))
    with pytest.warns(ebmdsl.EbmWarning, match="approximate, by importance sampling"):
        value, gradients = sampled.loss_and_grad(data)
    expected, wanted = exact.loss_and_grad(data)
    assert value == pytest.approx(expected, rel=0.02)
    assert_allclose(gradients["A"], wanted["A"], atol=0.1)
    assert sampled.predict(data[:1]) == exact.predict(data[:1])
    assert "importance sampling" in sampled.plan


@pytest.mark.filterwarnings("ignore:the loss .* is approximate")
def test_each_call_draws_afresh_and_a_seed_repeats_the_run():
    def run():
        model = ebmdsl.compile(source=WORDS, inference=ebmdsl.Inference("importance", draws=10))
        return [model.loss_and_grad(sentences(2))[0] for _ in range(3)]

    assert len(set(values := run())) == 3 and run() == values


def test_importance_sampling_lists_a_domain_that_turns_out_small_and_learns():
    source, data = WORDS.replace("120", "auto").replace("% 2", "== 1"), sentences(60)
    exact, sampled = (ebmdsl.compile(source=source, inference=way, dtype="float64") for way in ("auto", "importance"))
    for model in (exact, sampled):
        model.fit(data, epochs=0)
    for loss in ("nll(2)", "hinge()", "structured_hinge()"):
        assert sampled.loss_and_grad(data, loss)[0] == pytest.approx(exact.loss_and_grad(data, loss)[0])
    source = """
    domain Word = 2000
    input before : Word
    output word : Word
    net U = embedding(8)
    net V = embedding(8)
    factor f: dot(U(before), V(word))
    """
    model, before = (
        ebmdsl.compile(source=source, inference=ebmdsl.Inference("importance", draws=20)),
        np.arange(200) % 10,
    )
    model.fit(data := {"before": before, "word": 100 * before + 7}, loss="nll()", epochs=20, learning_rate=0.1)
    assert model.evaluate(data)["accuracy"] == 1
    assert max(model.check_gradients(data, "nll()").values()) < 1e-5
