"""Hidden values that start alike come apart, and nothing else is disturbed."""

import numpy as np
import pytest
from pytest import approx

import ebmdsl

X = np.random.default_rng(0).normal(size=200)
BAND = {"x": X, "y": (abs(X) > 0.7).astype(int)}
HEAD = "input x : real\noutput y : 2\nparam W[2, 2]\nparam b[2, 2]\nloss nll()\nregularizer 1e-4 * sqnorm(W)\n"
LATENT = HEAD + "latent z : 2\nfactor f: W[y, z] * x + b[y, z]"
HMM = """size T
output x[T] : 4
{} z[T] : 2
param A[2, 2] = {}
param B[2, 4]
factor move for t in T: A[z[t-1], z[t]] - softmin(A[z[t-1]])
factor emit for t in T: B[z[t], x[t]] - softmin(B[z[t]])
loss nll()"""


def final(source, data, **options):
    return ebmdsl.compile(source=source).fit(data, **options)[-1]["objective"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("source", [LATENT, HEAD + "factor f: softmin(W[y, k] * x + b[y, k] for k in 2)"])
def test_two_lines_find_a_band(source, seed):
    assert final(source, BAND, seed=seed) < 0.2  # one line gets 0.69


def test_they_come_apart_on_a_column_of_any_scale():
    assert final(LATENT, BAND | {"x": 1e6 * X + 1e9}) < 0.2


@pytest.mark.filterwarnings("ignore:no sample labels")
@pytest.mark.parametrize("role", ["latent", "output"])
@pytest.mark.parametrize("links", [0, [[1, 0], [0, 1]]])
def test_a_hidden_chain_learns_its_states(role, links):
    data = [{"x": [0, 2, 1, 3, 0, 3, 1, 2] * 2}] * 2
    assert final(HMM.format(role, links), data) < 12  # alike states get 22.2, and two that take turns 11.1


def test_the_states_of_a_lattice_come_apart():
    source = """size T
input x[T] : 4
output y : 2
param A[2, 2]
param B[2, 4]
lattice states for t in T, s in 2 from (0, :) to (T-1, :):
  node: y * B[s, x[t]]
  arc (t-1, r) for r in 2: y * A[r, s]
loss nll()
regularizer 1e-3 * (sqnorm(A) + sqnorm(B))"""
    # Only the order of the symbols tells these apart, so alike states get log(2).
    assert final(source, [{"x": [0, 1] * 4, "y": 1}, {"x": [0] * 4 + [1] * 4, "y": 0}]) < 0.2


def test_a_mixture_finds_its_clusters():
    source = "output y : real\nlatent z : 2\nparam mu[2]\nparam b[2]\nfactor f: (y - mu[z]) ** 2 / 2 + b[z]\nloss nll()"
    model = ebmdsl.compile(source=source)
    model.fit({"y": X[:40] + np.resize([20, 50], 40)})
    assert np.sort(model.params["mu"]) == approx([20, 50], abs=0.5)


def test_a_mixture_ends_alike_at_every_scale():
    source = "output y : real\nlatent z : 3\nparam mu[3]\nparam s[3]\nparam b[3]\nloss nll()\n"
    source += "factor f: exp(-2 * s[z]) * (y - mu[z]) ** 2 / 2 + b[z]"
    y = 0.7 * X[:60] + np.resize([-4, 0, 5], 60)
    first, *others = (final(source, {"y": scale * y}) - np.log(scale) for scale in (1, 0.3, 1e3))
    assert first < 2.3 and others == approx([first] * 2, abs=1e-3)


def test_hidden_units_come_apart():
    source = "output v[4] : 2\nlatent h[2] : 2\nparam W[4, 2]\nfactor f: -(v @ W @ h)\nloss nll()"
    model = ebmdsl.compile(source=source)
    model.fit({"v": [[1, 1, 0, 0], [0, 0, 1, 1]]}, epochs=20)
    assert abs(model.params["W"][:, 0] - model.params["W"][:, 1]).max() > 1


def test_the_seed_decides_the_noise():
    first, again, other = (final(LATENT, BAND, epochs=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def start_of(source, data, **options):
    model = ebmdsl.compile(source=source)
    model.fit(data, **{"optimizer": "sgd", "learning_rate": 1e-4, "epochs": 1} | options)
    return {name for name, values in model.params.items() if abs(values - values.round()).max() > 1e-2}


@pytest.mark.filterwarnings("ignore:the energy surface is flat")
def test_only_what_must_move_does():
    labelled, gaps = {"x": [0, 1, 2], "z": [0, 1, 1]}, {"x": [0, 1, 2], "z": [0, None, None]}
    assert start_of(LATENT, BAND) == {"W", "b"}
    assert start_of(LATENT, BAND, freeze="W") == {"b"}
    assert not start_of(LATENT, BAND, epochs=0)
    assert not start_of(LATENT.replace("b[2, 2]", "b[2, 2] = [[0, 1], [0, 0]]"), BAND)
    assert not start_of(HEAD + "factor f: W[y, 0] * x + b[y, 0]", BAND)
    assert not start_of(HMM.format("output", 0), [labelled])
    assert not start_of(HMM.format("latent", [[1, 0], [0, 0]]), [{"x": [0, 1, 2]}])
    assert not start_of(HMM.format("output", 0), [gaps])
    assert start_of(HMM.format("output", 0).replace("2", "3"), [gaps]) == {"A", "B"}
