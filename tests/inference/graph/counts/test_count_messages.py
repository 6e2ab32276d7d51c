"""Belief propagation with whole factors for parities and counts: against enumeration, and back end against back end."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl import Inference
from ebmdsl.inference.graph import running_totals
from tests.support.enumeration import assert_gradients, randomise

pytestmark = pytest.mark.filterwarnings("ignore:.*(is|are) approximate", "ignore:.*found no configuration")
HEAD = """
domain Spin = {-1, +1}
const H = [[1, 0, 1, 1, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]]
size T
input x[T] : real
input k[T] : int
output y[T] : 3
output s[5] : Spin
output z : T
param w = 0.7
param A[9]
param B[3, 2]
factor own for t in T: w * x[t] * y[t]
factor lean for n in 5: A[n] * s[n]
factor again for n in 2: 0.3 * s[2 * n]
factor place: 0.2 * z
"""
# Each of these leaves the graph a forest.
TREES = [
    "factor f: w * abs(sum(y) - 3)",
    "forbid f: sum(y[t] == 2 for t in T) != 1",
    "factor f: A[sum(y)] * s[0]",
    "factor f: w * tanh(dot(k, y) - z)",
    "factor f: A[(sum(y) + 1) % 3] * s[1]",
    "factor f: A[sum(y[t] + k[t] for t in T) % 3]",
    "factor f: A[sum(y[t // 2] for t in T)]",
    "factor f: w * (sum(y) + y[0] > 2) + w * x[0]",
    "factor f for m in 3: x[0] * m * w * (sum(s[n] > 0 for n in 5 if H[m, n]) & 1)",
    "factor f for m in 3: A[2 + sum(s[n] > 0 for n in 5 if H[m, n])]\nfactor g: B[y[0], int(s[0] > 0)]",
    "factor f: w * tanh(sqrt(T * 2 - sum(y)) - sum(s[n] > 0 for n in 5 if H[0, n]))",
    "factor f: A[sum(y[t] + k[t] for t in T) % 3 + sum(s[n] for n in 5 if H[0, n]) % 4]",
    "factor f: w * abs(sum(k[t] * y[t] * s[t] for t in T if x[t] < 0.8) - z)",
    "factor f: A[sum(y[t] * s[t] + 1 for t in T) % 4 + sum(s[n + 3] > 0 for n in 2 if H[0, n] > x[0])]",
    "factor f: A[sum(y)]\nfactor g for n in 2: x[0] * A[int(s[n] > 0) + 2 * (s[n + 2] > 0)]",
]
SAMPLES = [
    {"x": [-1, 0.2, 0.5], "k": [2, -3, 0], "y": [None, 2, {0, 1}], "s": [1, None, None, -1, None]},
    {"x": [0.4], "k": [5], "y": [2], "s": [1, 1, -1, -1, 1], "z": 0},
    {"x": [0.3, 0.9, -2], "k": [2, -3, 0], "y": [0, None, None]},
]


@pytest.fixture
def forbid_totals(monkeypatch):
    return lambda: monkeypatch.delattr(running_totals.RunningTotals, "totals")


def results(model, samples, losses):
    found = []
    for clamp in (False, True):
        found += [[answer.energy for answer in model.predict(samples, clamp)], model.free_energy(samples, 0.7, clamp)]
        found += [rows for each in model.marginals(samples, 0.7, clamp) for rows in each.values()]
        found += [[answer.energy for answer in answers] for answers in model.nbest(samples, 3, clamp)]
        found.append(model.free_energy_bounds(samples, 0.7, clamp))
    for value, gradients in (model.loss_and_grad(samples, loss) for loss in losses):
        found += [value, *gradients.values()]
    return np.concatenate(found, None)


def assert_exact_on_a_forest(rule, backend, forbid_totals):
    exact, loopy = (
        ebmdsl.compile(source=HEAD + rule, backend=name, dtype="float64", inference=method)
        for name, method in (("c", "exact"), (backend, "loopy"))
    )
    randomise(exact), randomise(loopy)
    expected = results(exact, SAMPLES, losses := ["nll(0.7)", "perceptron()", "log_loss()"])
    forbid_totals()
    assert_allclose(results(loopy, SAMPLES, losses), expected, atol=1e-9)
    assert all(answer.exact for answer in loopy.predict(SAMPLES))


@pytest.mark.parametrize("rule", TREES)
def test_a_forest_is_exact_without_running_totals(rule, backend, forbid_totals):
    assert_exact_on_a_forest(rule, backend, forbid_totals)


def test_a_forest_is_exact_on_cuda(cuda, forbid_totals):
    assert_exact_on_a_forest(TREES[-1], "cuda", forbid_totals)


@pytest.mark.parametrize(
    "rule",
    [
        "factor f: w * abs(sum(y[t] != y[t - 1] for t in T if t) - 1)",
        "factor f: B[sum(y) % 3, int(y[0] > 0)]",
        "factor f: w * abs(sum(y[t] == 1 for t in T) - sum(y[t] == 2 for t in T))",
    ],
)
def test_auxiliary_variables_on_a_cycle_keep_the_energy(rule, forbid_totals):
    exact, loopy = (ebmdsl.compile(source=HEAD + rule, dtype="float64", inference=name) for name in ("exact", "loopy"))
    randomise(exact), randomise(loopy)
    answers, wanted = loopy.predict(SAMPLES), exact.marginals(SAMPLES[::2])
    labelled = [sample | dict(answer) for sample, answer in zip(SAMPLES, answers, strict=True)]
    energies = exact.energy(labelled)
    forbid_totals()
    assert_allclose([answer.energy for answer in loopy.predict(SAMPLES)], energies)
    assert_allclose(loopy.energy(labelled), energies)
    for found, expected in zip(loopy.marginals(SAMPLES[::2]), wanted, strict=True):
        assert_allclose(found["y"], expected["y"], atol=0.1)


def test_two_long_parities_make_a_code():
    fields = "size T\ninput x[2, T] : real\noutput y[T] : 2\noutput z[T] : 2\nfactor f: dot(x[0], y) + dot(x[1], z)\n"
    source = fields + "forbid g: sum(y) % 2 == sum(z) % 2\nforbid h: sum(y[t] != z[t] for t in T if t % 2) % 2 == 1"
    samples = [{"x": x} for x in np.random.default_rng(0).normal(size=(9, 2, 8))]
    exact = ebmdsl.compile(source=source)
    answers = ebmdsl.compile(source=source, inference="loopy").predict(samples)
    energies = exact.energy([sample | dict(answer) for sample, answer in zip(samples, answers, strict=True)])
    assert np.isfinite(energies).all()
    assert_allclose([answer.energy for answer in answers], energies, atol=1e-5)


def test_ties_give_one_consistent_answer(backend):
    source = "output y[40] : 2\nforbid f: sum(y[n] for n in 30) != 7\nforbid g: sum(y[n] for n in 40 if n > 28) != 11"
    (answer,) = ebmdsl.compile(source=source, backend=backend, inference="loopy").predict([{}])
    assert answer.exact and answer.energy == 0 and sum(answer["y"][:30]) == 7 and sum(answer["y"][29:]) == 11


def test_a_count_that_is_too_long_for_running_totals_is_exact():
    source = "size T\ninput x[T] : real\noutput y[T] : 2\nfactor f: dot(x, y)\nforbid g: sum(y) != 3"
    x = np.random.default_rng(0).normal(size=700)
    (answer,) = ebmdsl.compile(source=source).predict([{"x": x}])
    assert answer.exact and np.flatnonzero(answer["y"]).tolist() == sorted(np.argsort(x)[:3])


CYCLES = """
const H
const M = len(H)
const N = len(H[0])
input x[N] : real
input target[M] : int
output y[N] : 2
param w = 0.8
factor own: w * dot(x, y)
"""
FACTORS = {
    "hard parity": "forbid f for m in M: dot(H[m], y) % 2 != target[m] % 2",
    "soft parity": "factor f for m in M: w * (m + 1) * ((dot(H[m], y) + target[m]) % 2)",
    "soft count": "factor f for m in M: w * sqrt(abs(dot(H[m], y) - target[m]))",
    "hard count": "forbid f for m in M: dot(H[m], y) > target[m]",
}
H = (np.random.default_rng(1).random((7, 16)) < 0.3).astype(int)
OPTIONS = [
    Inference("loopy", iterations=3, polish=False),
    Inference("loopy", iterations=4, schedule="parallel", damping=0.4, polish=False),
    Inference("loopy", iterations=35, tolerance=1e-3),
]


def cyclic_samples(seed, count):
    random = np.random.default_rng(seed)
    words = random.integers(2, size=(count, 16))
    labels = np.where(random.random(words.shape) < 0.3, words, -1)
    return [
        {"x": 1 - 2 * word + random.normal(size=16), "target": H @ word, "y": [None if y < 0 else y for y in known]}
        for word, known in zip(words, labels.tolist(), strict=True)
    ]


def assert_same_steps(ours, theirs, samples, tolerance=1e-7):
    for clamp in (False, True):
        for found, wanted in zip(ours.predict(samples, clamp), theirs.predict(samples, clamp), strict=True):
            is_same = found == wanted and found.energy == pytest.approx(wanted.energy, abs=tolerance)
            # Around a cycle of soft checks, min-sum can cancel a bit's own energy, and leave a tie for rounding.
            assert is_same or (
                "w * (m + 1)" in ours.engine.source.text and np.not_equal(found["y"], wanted["y"]).sum() == 1
            )
        found, wanted = (model.marginals(samples, 0.8, clamp, arrays=True) for model in (ours, theirs))
        assert_allclose(found["y"], wanted["y"], atol=tolerance)


def cyclic_model(kind, backend, inference, dtype="float64"):
    return ebmdsl.compile(
        source=CYCLES + FACTORS[kind], consts={"H": H}, backend=backend, dtype=dtype, inference=inference
    )


@pytest.mark.parametrize("kind", FACTORS)
@pytest.mark.parametrize("inference", OPTIONS)
def test_c_takes_the_steps_of_the_reference(kind, inference):
    native, reference = (cyclic_model(kind, name, inference) for name in ("c", "numpy"))

    @settings(max_examples=2)
    @given(st.integers(0, 1000))
    def check(seed):
        assert_same_steps(native, reference, cyclic_samples(seed, 11))  # more than there are lanes

    check()


@pytest.mark.parametrize("kind", FACTORS)
def test_float32_and_cuda_take_them_too(cuda, kind):
    reference, samples = cyclic_model(kind, "numpy", OPTIONS[1]), cyclic_samples(0, 3)
    assert_same_steps(cyclic_model(kind, "cuda", OPTIONS[1]), reference, samples)
    assert_same_steps(cyclic_model(kind, "c", OPTIONS[1], "float32"), reference, samples, 1e-4)


@pytest.mark.parametrize("kind", FACTORS)
def test_the_bethe_free_energy_is_that_of_running_totals_and_has_its_gradient(kind, monkeypatch):
    options, samples = Inference("loopy", tolerance=1e-11, iterations=2000), cyclic_samples(3, 2)
    for sample in samples:
        sample["x"] = sample["x"] / 4  # so that the messages have one fixed point
    model = cyclic_model(kind, "c", options)
    found = model.free_energy(samples, 0.3)
    assert_gradients(model, samples, "softmin(E over all, beta = 0.3)")
    monkeypatch.setattr("ebmdsl.inference.graph.counts.solver.suits", lambda factors: False)
    assert_allclose(found, cyclic_model(kind, "c", options).free_energy(samples, 0.3), atol=1e-7)


def test_auto_eliminates_the_samples_that_fit_and_propagates_the_others():
    source = """
        size M, N
        input members[M, 13] : N
        input x[N] : real
        output y[N] : 2
        param w = 1
        factor own: w * dot(x, y)
        factor f for m in M: w * (sum(y[members[m, k]] for k in 13) % 2)
    """
    random = np.random.default_rng(0)
    samples = [
        {"members": random.integers(n, size=(m, 13)), "x": random.normal(size=n)} for m, n in ((2, 20), (60, 90))
    ]
    auto, exact, loopy = (
        ebmdsl.compile(source=source, dtype="float64", inference=Inference(method, memory=1), threads=1)
        for method in ("auto", "exact", "loopy")
    )
    small, large = auto.marginals(samples)
    assert small.exact and not large.exact
    assert_allclose(small["y"], exact.marginals(samples[:1])[0]["y"])
    assert_allclose(large["y"], loopy.marginals(samples[1:])[0]["y"])
    assert auto.free_energy(samples, math.inf)[0] == pytest.approx(exact.predict(samples[:1])[0].energy)
