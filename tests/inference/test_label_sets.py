"""Labels that are sets, on outputs with many elements, against the energies of all single labellings."""

import itertools
import math
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.enumeration import assert_gradients, randomise, softmin

ROW = """
size T
input x[T] : real
output y[T] : {}
param w[5]
param A[3, 3]
"""
EMIT = "factor emit for t in T: w[y[t]] * x[t] + w[y[t]] ** 2 * t\n"
CHAIN = ROW.format(3) + EMIT + "factor link for t in T: A[y[t-1], y[t]]\n"
RING = ROW.format(3) + EMIT + "factor link for t in T: A[y[t], y[(t+1) % T]]\n"
SPANS = """
domain Kind = {a}
size T
input x[T] : real
output y[T] : spans[Kind]
param w[3]
lattice cut for t in T + 1 from (0) to (T):
  arc (t-1) -> (t): w[0] * x[t-1]
  arc (t) -> (t+l+1) for l in 3 emits a over t:t+l+1: w[l] + x[t] * w[1]
"""
CHART = """lattice tree for i in T + 1, j in T + 1 where i < j to (0, T):
  start (i, i+1) for v in 3 sets y[i] = v: w[v] * x[i]
  start (i, i+2): w[3] * x[i]
  arc (i, k) & (k, j) for k in T: w[4] * x[k] * (j - i)
"""
# Each model's source, and the values of an element.
MODELS = {
    "chain": (CHAIN, range(3)),
    "order 2": (CHAIN + "factor skip for t in T: A[y[t], y[t-2]] * w[4]", range(3)),
    "graph": (RING, range(3)),
    "spans": (SPANS, ["O", "B-a", "I-a"]),
    "chart": (ROW.format("3 = 1") + CHART, range(3)),
    "tree": (ROW.format("tree") + EMIT, range(4)),
    "matching": (ROW.format("matching[4]") + EMIT, range(4)),
}
X = [0.7, -1.1, 0.4]
LABELS = [[{0, 1}, {1, 2}, None], [None, 0, None], [{1, 2}, 0, {0, 1, 2}]]  # as indices of values


def samples_for(values):
    def named(label):
        return {values[n] for n in label} if isinstance(label, set) else label if label is None else values[label]

    return [{"x": X, "y": list(map(named, labels))} for labels in LABELS]


def mistakes(sample, answer):
    sets = [label if isinstance(label, set) else {label} for label in sample["y"]]
    return sum(allowed != {None} and value not in allowed for value, allowed in zip(answer, sets, strict=True))


def check(name, backend):
    source, values = MODELS[name]
    model, samples = ebmdsl.compile(source=source, backend=backend, dtype="float64"), samples_for(values)
    randomise(model)
    answers = [y for y in itertools.product(values, repeat=3) if "O I" not in " ".join(map(str, ["O", *y]))]
    labelled = [{"x": X, "y": list(y)} for y in answers]
    counts = np.array([[mistakes(sample, y) for y in answers] for sample in samples])
    for beta, query in [(math.inf, "min({})"), (1, "softmin({})")]:
        energies = model.energy(labelled) if beta == math.inf else soft_energies(model, labelled)
        expected = {
            "E over truth": np.where(counts == 0, energies, np.inf),
            "E over wrong": np.where(counts > 0, energies, np.inf),
            "E - 2 * hamming over all": energies - 2 * counts,
        }
        for text, rows in expected.items():
            found = model.loss_and_grad(samples, query.format(text))[0]
            assert_allclose(found, np.mean([softmin(row, beta) for row in rows]), rtol=1e-9, err_msg=text)
    probabilities = np.exp(softmin(energies, 1) - energies)
    assert_allclose(model.loss_and_grad(samples, "expected_cost()")[0], np.mean(counts @ probabilities), rtol=1e-6)
    assert_gradients(model, samples, "softmin(E over truth) - 2 * softmin(E over wrong) + softmax_margin() + hinge(9)")
    found = zip(samples, model.nbest(samples, 3, clamp=True), model.sample(samples, 5, clamp=True), strict=True)
    assert not any(mistakes(sample, answer["y"]) for sample, best, drawn in found for answer in (*best, *drawn))


def soft_energies(model, labelled):
    with np.errstate(divide="ignore"):
        return model.free_energy(labelled[:1]) - model.probability(labelled, log=True)


@pytest.mark.parametrize("name", MODELS)
def test_each_query(name, backend):
    check(name, backend)


@pytest.mark.parametrize("name", ["chain", "graph"])
def test_each_query_on_a_device(name, cuda):
    check(name, "cuda")


def test_generated_code_agrees(monkeypatch):
    found = []
    for generate in ("never", "always"):
        monkeypatch.setenv("EBMDSL_GENERATE", generate)
        model = ebmdsl.compile(source=CHAIN + "loss softmax_margin()")
        randomise(model)
        found.append([model.loss_and_grad(samples_for(range(3)))[0], *model.energy(samples_for(range(3)))])
    assert_allclose(*found, rtol=1e-5)


def test_the_approximate_search_for_a_wrong_answer():
    exact, loopy = (ebmdsl.compile(source=RING, inference=method) for method in ("exact", "loopy"))
    for model in (exact, loopy):
        randomise(model)
    best = exact.predict([{"x": X}])[0]["y"]
    samples = [{"x": X, "y": [{label, (label + step) % 3} for label in best]} for step in (1, 2)]
    with warnings.catch_warnings(action="ignore"):
        assert_allclose(*(model.loss_and_grad(samples, "offending")[0] for model in (exact, loopy)), rtol=1e-5)


def test_importance_sampling_keeps_every_member():
    source = "output y : 40\nparam w[40]\nfactor f: w[y]"
    exact, drawn = (
        ebmdsl.compile(source=source),
        ebmdsl.compile(source=source, inference=ebmdsl.Inference("importance", draws=8)),
    )
    whole = ebmdsl.compile(source=source, inference=ebmdsl.Inference("importance", draws=40))
    for model in (exact, drawn, whole):
        randomise(model)
    samples = [{"y": {3, 17, 30}}, {"y": 5}]
    with warnings.catch_warnings(action="ignore"):
        for model, loss in [(drawn, "free_energy_loss()"), (whole, "softmax_margin()")]:
            assert_allclose(model.loss_and_grad(samples, loss)[0], exact.loss_and_grad(samples, loss)[0], rtol=1e-5)
