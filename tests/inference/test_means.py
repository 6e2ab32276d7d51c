"""The accuracy of means and their gradients where differences are hard, against sums over all configurations."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.enumeration import assert_slope, randomise

CHAIN = """
size T
input  score[T] : real[3]
input  price[T] : real[3]
output y[T] : 3
param A[3, 3]
factor emit for t in T: score[t, y[t]]
factor link for t in T: A[y[t-1], y[t]]
forbid jump for t in T: y[t-1] == 0 and y[t] == 2
cost paid for t in T: price[t, y[t]]
cost barred for t in T: inf if y[t-1] == 0 and y[t] == 2 else y[t-1] * y[t]
"""
# The scale of the energies and their offset, the same for the cost, and beta.
SCALES = [
    (1, 0, 1, 0, 1),
    (1e-9, 0, 1e-20, 0, 1),
    (30, 0, 1e20, 0, 1),
    (1e6, 0, 1, 0, 1e-6),
    (1e-6, 0, 1, 0, 1e6),
    (1, 1e4, 1, 1e6, 1),
    (1e9, 0, 1, 0, 1),
]
TOLERANCES = {"float64": 1e-10, "float32": 3e-7}


@pytest.fixture(scope="module", params=[("c", "float64"), ("c", "float32"), ("numpy", "float64")], ids="-".join)
def chain(request):
    return ebmdsl.compile(source=CHAIN, backend=request.param[0], dtype=request.param[1])


def enumerated(links, sample, beta, averaged):
    """The mean and its gradient for the links, in extended precision."""
    score, price = (np.asarray(sample[name], np.longdouble) for name in ("score", "price"))
    paths = np.array(list(itertools.product(range(3), repeat=len(score))))
    paths = paths[~((paths[:, :-1] == 0) & (paths[:, 1:] == 2)).any(1)]
    counts = np.eye(9)[3 * paths[:, :-1] + paths[:, 1:]].sum(1)
    energies = score[np.arange(len(score)), paths].sum(1) + counts @ links.reshape(-1).astype(np.longdouble)
    values = {"E": energies, "paid": price[np.arange(len(score)), paths].sum(1)}
    values = (values | {"barred": (paths[:, :-1] * paths[:, 1:]).sum(1)})[averaged]
    probabilities = np.exp(-beta * (energies - energies.min()))
    mean = (probabilities := probabilities / probabilities.sum()) @ values
    gradient = (probabilities * ((averaged == "E") - beta * (values - mean))) @ counts
    return float(mean), gradient.reshape(3, 3).astype(float)


def assert_mean(model, samples, averaged, beta, size):
    """Errors are relative to `size`, that of the differences in what is averaged."""
    value, gradients = model.loss_and_grad(samples, f"mean({averaged} over all, beta = {beta})")
    means, slopes = zip(*(enumerated(model.params["A"], sample, beta, averaged) for sample in samples), strict=True)
    tolerance = TOLERANCES[model.engine.dtype.name]
    assert_allclose(value, np.mean(means), rtol=tolerance, atol=tolerance * size)
    assert_allclose(
        gradients["A"], np.mean(slopes, 0), rtol=tolerance, atol=tolerance * max(beta * size, averaged == "E")
    )


def random_samples(energy=1, offset=0, cost=1, base=0):
    random = np.random.default_rng(0)
    pairs = (random.normal(size=(2, length, 3)) for length in (6, 1, 3))
    return [
        {"score": np.float32(offset + energy * score), "price": np.float32(base + cost * price)}
        for score, price in pairs
    ]


@pytest.mark.parametrize(("energy", "offset", "cost", "base", "beta"), SCALES)
def test_huge_and_tiny_scales(chain, energy, offset, cost, base, beta):
    chain.params["A"] = energy * np.random.default_rng(1).normal(size=(3, 3))
    samples = random_samples(energy, offset, cost, base)
    assert_mean(chain, samples, "paid", beta, cost * (1 + offset / 100))
    assert_mean(chain, samples, "E", beta, (1 + offset / 100) / beta)


@pytest.mark.parametrize(("rarity", "price"), [(7, 1e3), (14, 1e6), (60, 1e26), (60, 1e9), (1e4, 1e30)])
def test_a_rare_and_large_cost_beside_ordinary_ones(chain, rarity, price):
    randomise(chain)
    samples = random_samples()
    for t in (2, 3):
        samples[0]["score"][t, 1], samples[0]["price"][t, 1] = rarity, price
    assert_mean(chain, samples, "paid", 1, 100)
    assert_mean(chain, samples, "E", 1, 1)


def test_an_infinite_cost_counts_only_where_it_is_possible(chain):
    randomise(chain)
    assert_mean(chain, random_samples(), "barred", 1, 4)
    free = ebmdsl.compile(source=CHAIN.replace("forbid", "# forbid"), backend="numpy")
    with pytest.raises(ebmdsl.NumericError, match="sample 0: the loss .* is inf"):
        free.loss_and_grad(random_samples(), "expected_cost(barred)")


def test_a_long_chain_with_two_phases():
    """Its labels are all alike, so its cost has the widest distribution that so many elements can give."""
    source = """
        size T
        output y[T] : 2
        param w
        factor field for t in T: w * y[t]
        forbid change for t in T: y[t-1] != y[t]
    """
    model, length = ebmdsl.compile(source=source, dtype="float64"), 20_000
    model.params["w"] = 1 / length
    samples, p = [{"y": np.zeros(length, int)}, {"y": []}], 1 / (1 + math.e)
    value, gradients = model.loss_and_grad(samples, "2 * expected_cost()")
    assert_allclose([value, gradients["w"]], [length * p, -(length**2) * p * (1 - p)], rtol=1e-9)
    value, gradients = model.loss_and_grad(samples, "2 * entropy()")
    assert_allclose([value, gradients["w"]], [p - math.log(1 - p), -length * p * (1 - p)], rtol=1e-9)


def test_a_certain_answer_has_no_entropy_and_a_tiny_cost_keeps_its_digits():
    model = ebmdsl.compile(source="output y : 2\nparam w = 60\nfactor f: w * y + 3.3")
    assert 0 <= model.loss_and_grad([{}], "entropy()")[0] < 1e-13
    assert_allclose(model.loss_and_grad([{"y": 0}], "log(expected_cost())")[0], -60)


SCORED = "size T\ninput x[T] : real\nparam w[3]\n"
CASES = {
    "shared, weighted and learned costs": (
        """output y[T] : 3
param C[3, 3]
factor f for t in T: w[y[t]] * x[t]
cost shared for t in T: C[y[t-1], y[t]]
cost weighted for t in T where t > 1: x[t] * w[0] * C[y[t-2], y[t]]
cost constant: w[1]""",
        "shared + weighted - constant",
        [[0, 1, 2, 0], [1, None, 2]],
    ),
    "a long sum": (
        "output y[T] : 2\nfactor f for t in T: w[y[t]] * x[t]\ncost count: abs(sum(y[t] for t in T) - 2) * w[2]",
        "count + hamming",
        [[0, 1, 1, 0], [1, None, 0]],
    ),
    "spans": (
        """domain Kind = {a, b}
output y[T] : spans[Kind]
param B[Kind]
lattice cuts for t in T + 1 from (0,) to (T,):
  arc (t-1,): w[2]
  arc (t-n-1,) for n in 2, k in Kind emits k: B[k] * x[t-1] + n""",
        "hamming",
        [["B-a", "I-a", "O", "B-b"], ["O", "B-b", "I-b"]],
    ),
}


@pytest.mark.parametrize("over", ["all", "wrong"])
@pytest.mark.parametrize(("source", "cost", "labels"), CASES.values(), ids=CASES)
def test_a_mean_is_the_slope_of_the_soft_minimum(source, cost, labels, over):
    model = ebmdsl.compile(source=SCORED + source, dtype="float64", backend="numpy")
    randomise(model)
    samples = [{"x": np.sin(np.arange(len(y)) + 1), "y": y} for y in labels]
    value, gradients = model.loss_and_grad(samples, loss := f"mean({cost} over {over}, beta = 0.6)")
    ends = [f"softmin(E {sign} 1e-5 * ({cost}) over {over}, 0.6)" for sign in "+-"]
    assert_allclose(value, model.loss_and_grad(samples, f"({ends[0]} - {ends[1]}) / 2e-5")[0], rtol=1e-7)
    assert_slope(model, lambda: model.loss_and_grad(samples, loss)[0], gradients)


def test_the_entropy_of_a_gaussian_in_float32():
    model = ebmdsl.compile(
        source="input x : real\noutput y : real\nparam a = 3\nparam w = 1\nfactor f: exp(a) * (y - w * x) ** 2"
    )
    value, gradients = model.loss_and_grad([{"x": 2}], "entropy()")
    assert_allclose([value, gradients["a"], gradients["w"]], [(1 + math.log(math.pi) - 3) / 2, -0.5, 0], atol=1e-6)


def test_approximate_inference_is_refused():
    ring = "output y[4] : 2\nparam w = 1\nfactor f for i in 4: w * y[i] * y[(i + 1) % 4]\nloss entropy()"
    model = ebmdsl.compile(source=ring, inference="loopy", backend="numpy")
    assert "refused where they would be approximate" in model.plan
    with pytest.raises(ebmdsl.PlanError, match="sample 0: a mean needs exact inference.*by loopy"):
        model.loss_and_grad([{}])
    with pytest.raises(ebmdsl.ModelError, match="the mean of the cost gap cannot be found exactly"):
        ebmdsl.compile(source="output y : real\nfactor f: y * y\ncost gap: abs(y - truth.y)\nloss expected_cost(gap)")
