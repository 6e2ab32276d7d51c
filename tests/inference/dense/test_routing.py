"""The methods that dense models of modest size get by default."""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

import ebmdsl

pytestmark = pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")


@pytest.mark.parametrize(("bias", "tolerance"), [("", 0.3), ("input x : real\nfactor own: x * sum(v)", 2)])
def test_the_reported_likelihood_is_an_estimate_and_not_the_bound_of_training(bias, tolerance):
    source = f"output v[40] : 2\nlatent h[14] : 2\nparam W[40, 14]\nfactor pairs: v @ W @ h\n{bias}"
    model, random = ebmdsl.compile(source=source, inference=ebmdsl.Inference(memory=0.01)), np.random.default_rng(0)
    model.params["W"] = weights = random.normal(size=(40, 14))
    data = {"v": random.integers(2, size=(3, 40)), "x": np.zeros(3)}
    hidden = np.array(list(itertools.product((0, 1), repeat=14)))
    log_partition = logsumexp(np.logaddexp(0, -hidden @ weights.T).sum(1))
    expected = log_partition - np.logaddexp(0, -data["v"] @ weights).sum(1).mean()
    assert model.evaluate(data, loss="nll()")["loss"] == pytest.approx(expected, abs=tolerance)
    assert -model.probability(data, log=True).mean() == pytest.approx(expected, abs=tolerance)
    assert ("free_energy: annealed importance sampling" in model.plan) == (not bias)


@pytest.mark.parametrize(("values", "plan"), [("2", "graph"), ("21", "dense")])
@pytest.mark.parametrize("pair", ["J[i, j, s[i], s[j]]", "K[i, j] * (s[i] == s[j])"])
def test_few_pairs_are_dense_if_their_tables_are_large(values, plan, pair):
    source = f"""domain D = {values}
output s[22] : D
param J[22, 22, D, D]
param K[22, 22]
factor pairs for i in 22, j in i: {pair}"""
    assert ebmdsl.compile(source=source).engine.plan.name == plan


def test_beliefs_do_not_count_as_work_for_generated_loops(monkeypatch):
    monkeypatch.setenv("EBMDSL_GENERATE", "auto")
    source = "output v[800] : 2\nlatent h[400] : 2\nparam W[800, 400] = normal(0.1)\nfactor f: -(v @ W @ h)"
    model = ebmdsl.compile(source=source, backend="c")
    model.free_energy({"v": np.zeros((2000, 800), np.uint8)}, clamp=True)
    assert not model.engine.is_fused
