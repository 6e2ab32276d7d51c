"""Pseudo-likelihood against its definition, from energies of whole configurations."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.errors import ImpossibleError, ModelError
from tests.support.enumeration import assert_slope, randomise, softmin
from tests.support.paths import MODELS

GRAPH = """
size T
input  x[T] : real
input  other[T] : T
output y[T] : 3
output z : 2
param own[3]
param link[3, 3]
param triple[2, 3, 3]
factor unary for t in T: own[y[t]] * x[t]
factor weighted for t in T: x[t] * link[y[t], y[other[t]]]
factor shared for t in T: triple[z, y[t-1], y[t]]
forbid jump for t in T: y[t-1] == 0 and y[t] == 2
"""
GRAPH_SAMPLES = [
    {"x": [0.5, -1, 2], "other": [2, 1, 0], "y": [2, 1, 1], "z": 1},
    {"x": [1.5], "other": [0], "y": [0], "z": 0},
    {"x": [], "other": [], "y": [], "z": 1},
]
PAIRS = "output y[3] : 2\nparam J[3, 3]\nfactor f for i in 3, j in 3: J[i, j] * y[i] * y[j]\n"
# A model, its samples, and each output's values.
CASES = {
    "graph": (GRAPH, GRAPH_SAMPLES, {"y": range(3), "z": range(2)}),
    "missing labels and sets": (
        GRAPH,
        [GRAPH_SAMPLES[0] | {"y": [{0, 2}, None, 1]}, GRAPH_SAMPLES[1] | {"y": [None], "z": None}, GRAPH_SAMPLES[0]],
        {"y": range(3), "z": range(2)},
    ),
    "values that a size counts": (
        "size N\noutput y[2] : N\nparam w\nfactor f: w * abs(y[0] - y[1]) + 0.3 * y[0]",
        [{"N": 2, "y": [0, 1]}, {"N": 4, "y": [3, 1]}],
        {},
    ),
    "latents": (
        PAIRS + "latent h[2] : 2\nparam W[3, 2]\nfactor g for i in 3, k in 2: W[i, k] * y[i] * h[k]",
        [{"y": [0, 1, 1]}, {"y": [1, 0, 0]}],
        {"y": range(2)},
    ),
    "a long sum": (
        "output y[14] : 2\nparam w\nparam b[14]\nfactor f: w * abs(sum(y) - 4)\nfactor g for i in 14: b[i] * y[i]",
        [{"y": [0, 1, 1, 0, 0, 1, 0] * 2}],
        {"y": range(2)},
    ),
    "a tree": (
        "size T\ninput x[T] : real\noutput y[T] : tree\nparam w[2]\nfactor f for m in T: w[m % 2] * x[m] * y[m]",
        [{"x": [1, -0.5, 0.3], "y": [2, 0, 1]}],
        {"y": range(4)},
    ),
}


def changed(sample, name, place, value):
    if place is None:
        return sample | {name: value}
    return sample | {name: [value if n == place else label for n, label in enumerate(sample[name])]}


def by_definition(model, sample, values, beta):
    """The soft minimum at the labels less that over all values of one element, summed over the labelled elements."""

    def energy(labels):
        try:
            return model.free_energy([labels], beta, clamp=True)[0]
        except (ImpossibleError, ebmdsl.DataError):  # forbidden, or no tree
            return math.inf

    total = 0
    for name, labels in (values or {"y": range(sample["N"])}).items():
        for place, label in enumerate(sample[name]) if isinstance(sample[name], list) else [(None, sample[name])]:
            if label is not None:
                total += energy(sample) - softmin([energy(changed(sample, name, place, v)) for v in labels], beta)
    return total


@pytest.mark.parametrize("case", CASES)
def test_the_value_and_the_gradient_are_those_of_the_definition(case):
    source, samples, values = CASES[case]
    randomise(model := ebmdsl.compile(source=source, backend="numpy", dtype="float64"))
    for beta in (0.7,) if case == "a long sum" else (0.7, math.inf):
        loss = f"pseudo_likelihood({beta})"
        value, gradients = model.loss_and_grad(samples, loss)
        assert_allclose(value, np.mean([by_definition(model, sample, values, beta) for sample in samples]), atol=1e-9)
        assert_slope(model, lambda loss=loss: model.loss_and_grad(samples, loss)[0], gradients)


@pytest.mark.parametrize("case", ["graph", "missing labels and sets"])
def test_back_ends_agree_in_float32(case, any_backend):
    source, samples, _ = CASES[case]
    options = ({"backend": "numpy", "dtype": "float64"}, {"backend": any_backend})
    models = [ebmdsl.compile(source=source + "loss pseudo_likelihood()", **chosen) for chosen in options]
    for name, values in randomise(models[1]).items():
        models[0].params[name] = values
    (expected, slopes), (value, gradients) = (model.loss_and_grad(samples) for model in models)
    assert_allclose(value, expected, rtol=1e-5)
    for name, gradient in gradients.items():
        assert_allclose(gradient, slopes[name], atol=1e-5)


def test_a_cost_gives_each_element_a_margin():
    J = randomise(model := ebmdsl.compile(source=PAIRS, backend="numpy", dtype="float64"))["J"]
    for y in map(np.array, itertools.product((0, 1), repeat=3)):
        gaps = [1 + y @ J @ y - other @ J @ other for other in y ^ np.eye(3, dtype=int)]
        value, _ = model.loss_and_grad([{"y": y}], "-min(E - hamming over flips)")
        assert_allclose(value, np.maximum(gaps, 0).sum())


def test_real_outputs_have_besags_conditional_densities():
    source = "output y[3] : real\nparam a\nfactor own for i in 3: y[i] ** 2\nfactor link for i in 3: a * y[i-1] * y[i]"
    model, y = ebmdsl.compile(source=source + "\nloss pseudo_likelihood()", dtype="float64"), np.array([0.3, -1, 0.5])
    model.params["a"] = 0.6
    means = -0.3 * np.array([y[1], y[0] + y[2], y[1]])
    value, gradients = model.loss_and_grad([{"y": y}])
    assert_allclose(value, np.sum((y - means) ** 2 + math.log(math.pi) / 2))
    assert_slope(model, lambda: model.loss_and_grad([{"y": y}])[0], gradients)


def test_with_one_element_it_is_the_likelihood_even_beside_a_lattice():
    source = """
    size T
    input x[T] : real
    output y : 2
    param mean[2, 2]
    lattice path for t in T, s in 2:
      start (0, 0)
      arc (t-1, s)
      arc (t-1, s-1)
      node: (x[t] - mean[y, s]) ** 2
      end (T-1, 1)
    """
    source = "\n".join(line[4:] for line in source.splitlines())
    randomise(model := ebmdsl.compile(source=source, backend="numpy", dtype="float64"))
    samples = [{"x": [0.1, 1, 2], "y": 1}, {"x": [-1, 0.5], "y": 0}]
    (expected, slopes), (value, gradients) = (model.loss_and_grad(samples, f) for f in ("nll()", "pseudo_likelihood()"))
    assert_allclose([value, *gradients["mean"].flat], [expected, *slopes["mean"].flat], atol=1e-12)


@pytest.mark.parametrize("change", [{"y": [0, 2, 1]}, {"y": [0, 2, None]}, {"x": [9, 0, 0]}])
def test_forbidden_labels_are_an_error_that_names_the_sample(change):
    model = ebmdsl.compile(source=GRAPH + "forbid large for t in T: x[t] > 5\nloss pseudo_likelihood()")
    with pytest.raises(ImpossibleError, match="sample 1: its labels are forbidden"):
        model.loss_and_grad([GRAPH_SAMPLES[0], GRAPH_SAMPLES[0] | change])


@pytest.mark.parametrize(
    ("model", "reason"),
    [("ctc", "change together"), ("semi_markov", "change together"), ("rna", "change together"), ("matching", "pairs")],
)
def test_outputs_whose_elements_cannot_change_alone_are_refused(model, reason):
    with pytest.raises(ModelError, match=f"pseudo-likelihood changes one element.*{reason}"):
        ebmdsl.compile(MODELS / f"{model}.ebm").check("pseudo_likelihood()")


def test_check_suggests_a_loss_with_no_partition_function_only_where_that_is_out_of_reach():
    grid = "output y[{0}, {0}] : 4\nparam w\nfactor f for i in {0}, j in {0}: w * (y[i, j] == y[i-1, j]) * y[i, j-1]\n"
    assert "pseudo_likelihood()" not in ebmdsl.compile(source=grid.format(3) + "loss nll()").plan
    assert "The loss pseudo_likelihood() does not" in ebmdsl.compile(source=grid.format(30) + "loss nll()").plan
    plan = ebmdsl.compile(source=grid.format(30) + "loss pseudo_likelihood()").plan
    assert "softmin(E over flips, beta = 1): a softmax" in plan and "out of reach" not in plan
    real = "output y : real[{}]\nparam a\nfactor f: exp(a) * sqnorm(y) ** 2\nloss nll()"
    assert ["score_matching(noise)" in ebmdsl.compile(source=real.format(n)).plan for n in (2, 8)] == [False, True]
