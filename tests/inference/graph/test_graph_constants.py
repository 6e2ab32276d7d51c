"""A constant that every configuration pays changes no answer and no flag, under any method for graphs."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl import Inference

pytestmark = pytest.mark.filterwarnings("ignore:.*is approximate:ebmdsl.EbmWarning", "ignore:.*are approximate")
SOURCE = """
const K = 3
size N, P
input own[N] : real[K]
input pair[P, 2] : N
input table[P] : real[K, K]
input strength[N] : real
output y[N] : K
input base : real
factor alone for n in N: own[n, y[n]]
factor two for p in P: table[p, y[pair[p, 0]], y[pair[p, 1]]]
factor ring for n in N: strength[n] * (base + (y[n] != y[(n + 1) % N]))
"""
SEEDS, PLACES = st.integers(0, 2**32), st.sampled_from(["own", "table", "base"])
# With entries in steps of 2^-10, float64 holds all the sums without rounding.
CONSTANTS = st.sampled_from([0.5, -7, 24, 1000, -(2.0**20), 1e9, 2.0**36])
EXACT, WIDE = Inference(), Inference(memory=1e-6)


@functools.cache
def model_for(backend, inference, labels):
    return ebmdsl.compile(source=SOURCE, backend=backend, inference=inference, consts={"K": labels})


def random_sample(seed, labels, step=2.0**-10):
    random = np.random.default_rng(seed)
    count = int(random.integers(4, 9))
    pairs = np.array([(n, n + 2) for n in range(count - 2) if random.random() < 0.6], int).reshape(-1, 2)

    def energies(*shape):
        return np.round(random.normal(size=shape) / step) * step

    tables, strengths = energies(len(pairs), labels, labels), random.integers(-1, 3, count)
    return {"own": energies(count, labels), "pair": pairs, "table": tables, "strength": strengths, "base": 0}


def with_and_without(sample, place, constant, ask):
    """The results of `ask`, and what the constant adds to every energy."""
    times = sample["strength"].sum() if place == "base" else len(sample[place])
    return ask([sample]), ask([sample | {place: sample[place] + constant}]), constant * times


@pytest.mark.parametrize(
    "inference",
    [
        EXACT,
        WIDE,
        *(Inference(name, memory=0.0001) for name in ("loopy", "trws", "cuts", "local", "mini_buckets")),
        Inference("anneal", iterations=10),
    ],
    ids=lambda inference: inference.method,
)
@settings(max_examples=30)
@given(SEEDS, st.sampled_from([2, 3]), PLACES, CONSTANTS)
def test_minima(inference, seed, labels, place, constant):
    model = model_for("c", inference, labels)
    (plain,), (raised,), added = with_and_without(random_sample(seed, labels), place, constant, model.predict)
    assert (raised.exact, raised.converged) == (plain.exact, plain.converged)
    if plain.converged or inference.method not in (
        "auto",
        "trws",
    ):  # a loose relaxation has ties, which rounding breaks
        assert raised["y"] == plain["y"] and raised.energy - added == pytest.approx(plain.energy, abs=1e-3)


@pytest.mark.parametrize(
    "inference",
    [
        EXACT,
        WIDE,
        *(Inference(name, memory=0.0001) for name in ("trw", "mean_field", "mini_buckets")),
        Inference("gibbs", iterations=20, draws=2),
    ],
    ids=lambda inference: inference.method,
)
@settings(max_examples=10)
@given(SEEDS, st.sampled_from([2, 3]), PLACES, CONSTANTS)
def test_soft_minima(inference, seed, labels, place, constant):
    model = model_for("c", inference, labels)

    def ask(data):
        return model.marginals(data)[0], model.free_energy(data)[0]

    (plain, value), (raised, moved), added = with_and_without(random_sample(seed, labels), place, constant, ask)
    assert (raised.exact, raised.converged) == (plain.exact, plain.converged)
    assert_allclose(raised["y"], plain["y"], atol=1e-3)
    assert moved - added == pytest.approx(value, abs=2e-3)


@given(SEEDS, PLACES, CONSTANTS)
def test_a_proof_by_integer_energies_holds_with_any_constant(seed, place, constant):
    model, sample = model_for("c", Inference("trws"), 3), random_sample(seed, 3, step=1)
    (plain,), (raised,), added = with_and_without(sample, place, constant, model.predict)
    assert raised.exact == plain.exact
    assert not raised.exact or raised.energy - added == model_for("c", EXACT, 3).predict([sample])[0].energy


@pytest.mark.parametrize("name", ["numpy", "cuda"])
def test_on_the_other_back_ends(cuda, name):
    model = model_for(name, Inference("trws", iterations=5), 3)
    for place in ("own", "table", "base"):
        (plain,), (raised,), added = with_and_without(random_sample(0, 3), place, 1e9, model.predict)
        assert (raised["y"], raised.exact) == (plain["y"], plain.exact)
        assert raised.energy - added == pytest.approx(plain.energy, abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_trws_has_converged_only_when_more_iterations_gain_little(seed):
    """Under a steep truncated quadratic, the bound's rise is small beside the tables' range long before the end."""
    source = """
        size H, W
        input x[H, W] : real
        output d[H, W] : 12
        factor fit for i in H, j in W: min((d[i, j] - x[i, j]) ** 2, 6)
        factor across for i in H, j in W: 3 * min((d[i, j] - d[i, j+1]) ** 2, 100)
        factor down for i in H, j in W: 3 * min((d[i, j] - d[i+1, j]) ** 2, 100)
    """
    random = np.random.default_rng(seed)
    data = [{"x": np.kron(random.uniform(0, 11, (4, 4)), np.ones((8, 8))) + 2 * random.normal(size=(32, 32))}]
    (found,), (longer,) = (
        ebmdsl.compile(source=source, inference=inference).predict(data)
        for inference in ("trws", Inference("trws", 1000, tolerance=0))
    )
    assert longer.converged and (not found.converged or found.energy < 1.001 * longer.energy)
