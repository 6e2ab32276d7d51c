"""The contract that every structure meets: each query, over each set, against enumeration, with its gradient."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import ebmdsl
from ebmdsl.inference.structures import STRUCTURES
from ebmdsl.program.schema import CONSTRAINTS
from ebmdsl.runtime.marginal_gradient import add_marginal_gradient
from ebmdsl.runtime.parameters import Gradient
from tests.support.contract import BETA, Enumerated, over_all_and_truth, over_each_set, query_loss
from tests.support.dense import counting_as_dense
from tests.support.enumeration import assert_gradients, assert_slope, randomise, softmin

COMMON = """
size T
input x[T] : real
output y : 3
output u : 2
param A[3, 2]
param w[3]
factor pair: A[y, u]
forbid corner: y == 2 and u == 1
"""
SAMPLES = [
    {"x": [0.3, -1.2, 0.8], "y": 1, "u": 0},
    {"x": [1.1, 0.4], "y": 0, "u": None},
    {"x": [-0.5, 0.2, 0.9, -0.7], "y": 2, "u": 0},
    {"x": [0.6, -0.3], "y": {0, 2}, "u": 0},
]
OUTPUTS = [(y, u) for y in range(3) for u in range(2) if (y, u) != (2, 1)]
WITH_COST = "min(E - 2 * hamming over all)"


class Case(NamedTuple):
    """What a structure adds to COMMON. Its latents are of its own kind."""

    source: str
    energies: Callable  # from y, u, x and w: that of each configuration of the latents
    volume: float = 1  # of each of those
    tolerance: float = 1e-9


def _mistakes(sample, y, u):
    allowed = sample["y"] if isinstance(sample["y"], set) else {sample["y"]}
    return (y not in allowed) + (sample["u"] not in (u, None))


def _bits(count):
    return np.array(list(itertools.product([0, 1], repeat=count)))


def _chain(y, u, x, w):
    h, g = _bits(1 + len(x))[:, 0], _bits(1 + len(x))[:, 1:]
    return w[u] * h + w[2] * g @ x + w[0] * (g[:, 1:] != g[:, :-1]).sum(1)


def _higher_order_chain(y, u, x, w):
    g = _bits(1 + len(x))[:, 1:]
    return _chain(y, u, x, w) + w[1] * (g[:, :-2] * (g[:, 1:-1] + 1) * (1 - g[:, 2:])).sum(1)


def _graph(y, u, x, w):
    h = _bits(len(x))
    return w[y] * h @ x + w[u] * (h[:, 1:] != h[:, :-1]).sum(1)


def _dense(y, u, x, w):
    h = _bits(2)
    return w[y] * h @ x[:2] + w[u] * h.sum(1)


def _lattice(y, u, x, w):
    paths = np.array([s for s in _bits(len(x)) if s[0] == 0 and s[-1] == 1 and (np.diff(s) >= 0).all()])
    return w[y] * paths @ x + w[u]


def _chart(y, u, x, w):
    def trees(i, j):
        if j == i + 1:
            return [w[y] * x[i] * h for h in range(2)]
        splits = ((k, left + right) for k in range(i + 1, j) for left in trees(i, k) for right in trees(k, j))
        return [inner + w[u] * x[k] * (j - i) for k, inner in splits]

    return np.array(trees(0, len(x)))


GRID, STEP = np.linspace(-12, 12, 48_001, retstep=True)
CHAIN = """latent h : 2
latent g[T] : 2
factor last: w[u] * h
factor emit for t in T: w[2] * g[t] * x[t]
factor move for t in T: w[0] * (g[t-1] != g[t])
"""
# By the name of the structure, and after a comma that of a variant.
CASES = {
    "chain": Case(CHAIN, _chain),
    "chain, of order 2": Case(
        CHAIN + "factor turn for t in T: w[1] * g[t-2] * (g[t-1] + 1) * (g[t] == 0)", _higher_order_chain
    ),
    "graph": Case(
        """latent h[T] : 2
factor emit for t in T: w[y] * h[t] * x[t]
factor move for t in T: w[u] * (h[t-1] != h[t])""",
        _graph,
    ),
    "dense": Case("latent h[2] : 2\nfactor emit for i in 2: w[y] * h[i] * x[i]\nfactor own: w[u] * sum(h)", _dense),
    "lattice": Case(
        """lattice path for t in T, s in 2 from (0, 0) to (T-1, 1):
  node: w[y] * s * x[t]
  arc (t-1, s)
  arc (t-1, s-1): w[u]""",
        _lattice,
    ),
    "chart": Case(
        """latent h[T] : 2
lattice tree for i in T + 1, j in T + 1 where i < j to (0, T):
  start (i, i+1) for v in 2 sets h[i] = v: w[y] * x[i] * v
  arc (i, k) & (k, j) for k in T: w[u] * x[k] * (j - i)""",
        _chart,
    ),
    "continuous": Case(
        """latent z : real
factor fit for t in T: (z - w[y] * x[t]) ** 2
factor prior: (z - w[u]) ** 2""",
        lambda y, u, x, w: ((GRID[:, None] - w[y] * x) ** 2).sum(1) + (GRID - w[u]) ** 2,
        volume=STEP,
        tolerance=1e-6,
    ),
}


class Subject(Enumerated):
    """A structure's model with random parameters, and the true answers by enumeration."""

    def __init__(self, name, backend):
        self.case, self.samples, self.tolerance = CASES[name], SAMPLES, CASES[name].tolerance
        with counting_as_dense(name == "dense"):
            self.model = ebmdsl.compile(source=COMMON + self.case.source, backend=backend, dtype="float64")
        self.params = randomise(self.model)
        assert self.model.engine.plan.name == name.partition(",")[0]

    def by_outputs(self, number, over, beta):
        """For each setting of the outputs in the set, the soft minimum over the latents."""
        found, sample = {}, SAMPLES[number]
        for y, u in OUTPUTS:
            agrees = not _mistakes(sample, y, u)
            if over == "all" or agrees == (over == "truth"):
                energies = self.params["A"][y, u] + self.case.energies(y, u, np.array(sample["x"]), self.params["w"])
                found[y, u] = softmin(energies, beta) - math.log(self.case.volume) / beta
        return found

    def mean_energy(self, number, over):
        total, sample = 0, SAMPLES[number]
        for (y, u), probability in self.probabilities(number, over).items():
            energies = self.params["A"][y, u] + self.case.energies(y, u, np.array(sample["x"]), self.params["w"])
            total += probability * energies @ np.exp(BETA * (softmin(energies, BETA) - energies))
        return total

    def mean_mistakes(self, number, over):
        probabilities = self.probabilities(number, over).items()
        return sum(p * _mistakes(SAMPLES[number], y, u) for (y, u), p in probabilities)

    def assert_loss(self, loss, values):
        """Its mean, and its gradient against finite differences."""
        self.assert_close(self.model.loss_and_grad(SAMPLES, loss)[0], np.mean(values))
        assert_gradients(self.model, SAMPLES, loss)


# Trees and matchings take no single variables, so arc_factored/test_arc_contract.py has a model of their own.
NAMES = [*(name for name in STRUCTURES if name not in CONSTRAINTS), "chain, of order 2"]


@pytest.fixture(scope="module", params=itertools.product(NAMES, ["c", "numpy"]), ids="-".join)
def subject(request):
    return Subject(*request.param)


@over_each_set
@pytest.mark.parametrize("beta", [math.inf, BETA])
def test_each_query_of_a_loss_and_its_gradient(subject, over, beta):
    subject.assert_loss(query_loss(over, beta), subject.values(over, beta))


def test_a_cost_joins_the_energy(subject):
    expected = []
    for number, sample in enumerate(SAMPLES):
        energies = subject.by_outputs(number, "all", math.inf).items()
        expected.append(min(e - 2 * _mistakes(sample, y, u) for (y, u), e in energies))
    subject.assert_loss(WITH_COST, expected)


@over_each_set
def test_a_mean_and_its_gradient(subject, over):
    expected = [subject.mean_energy(n, over) - 2 * subject.mean_mistakes(n, over) for n in range(len(SAMPLES))]
    evaluate = functools.partial(subject.model.loss_and_grad, SAMPLES, f"mean(E - 2 * hamming over {over}, {BETA})")
    value, gradients = evaluate()
    subject.assert_close(value, np.mean(expected))
    assert_slope(subject.model, lambda: evaluate()[0], gradients)


@over_all_and_truth
def test_the_gradient_of_marginals(subject, over):
    engine, weights = subject.model.engine, np.random.default_rng(0).normal(size=(len(SAMPLES), 5))

    def value():
        found = subject.model.marginals(SAMPLES, BETA, over == "truth")
        return np.sum(weights * [[*each["y"], *each["u"]] for each in found])

    (block,), point = engine.prepare(engine.read(SAMPLES), uses_labels=True).blocks, engine.parameter_values()
    cotangents, gradient = {"y": weights[:, :3], "u": weights[:, 3:]}, Gradient(point)
    with np.errstate(all="ignore"):
        add_marginal_gradient(block, engine.program.energy, point, over, BETA, cotangents, gradient)
    assert_slope(subject.model, value, point.split(gradient.vector()))


def test_energy_and_probability(subject):
    subject.assert_energy_and_probability()


@over_all_and_truth
def test_free_energy_and_its_bounds(subject, over):
    subject.assert_free_energy_and_its_bounds(over)


@over_all_and_truth
def test_marginals(subject, over):
    for number, found in enumerate(subject.model.marginals(SAMPLES, BETA, over == "truth")):
        joint = np.zeros((3, 2))
        for outputs, probability in subject.probabilities(number, over).items():
            joint[outputs] = probability
        subject.assert_close([*found["y"], *found["u"]], [*joint.sum(1), *joint.sum(0)])
        assert found.exact


@over_all_and_truth
@pytest.mark.parametrize(("latents", "beta"), [("min", math.inf), ("sum", 1)])
def test_the_best_answers(subject, over, latents, beta):
    best = subject.model.predict(SAMPLES, over == "truth", latents)
    lists = subject.model.nbest(SAMPLES, 9, over == "truth", latents)
    for number, (first, answers) in enumerate(zip(best, lists, strict=True)):
        energies = subject.by_outputs(number, over, beta)
        ranked = sorted(energies, key=energies.get)
        assert [(answer["y"], answer["u"]) for answer in (first, *answers)] == [ranked[0], *ranked]
        subject.assert_close([a.energy for a in (first, *answers)], [energies[key] for key in (ranked[0], *ranked)])


@over_all_and_truth
def test_draws(subject, over):
    (draws,) = subject.model.sample(SAMPLES[1:2], 400, BETA, clamp=over == "truth")
    subject.assert_frequencies(1, over, [(draw["y"], draw["u"]) for draw in draws], deviations=4)


def test_forbidden_labels_are_an_error(subject):
    with pytest.raises(ebmdsl.ImpossibleError, match="its labels are forbidden"):
        subject.model.loss_and_grad([{"x": [1, 2], "y": 2, "u": 1}], "nll()")
