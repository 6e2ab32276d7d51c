"""The contract of test_contract.py for trees and matchings, which take no single variables: each query, over each set,
against a listing of all configurations, with its gradient."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest

import ebmdsl
from ebmdsl.inference.arc_factored.solver import ArcSolver
from tests.support.arc_listing import TREES, listed
from tests.support.contract import BETA, Enumerated, over_all_and_truth, over_each_set, query_loss
from tests.support.enumeration import assert_slope, randomise, softmin

# The latent is declared before the label, and `twice` has two instances for each item, so that neither order matters.
SOURCE = """
size T, M
input x[T] : real
input slot[M] : real
latent z[T] : 2
output head[T] : {kind}
output tag[T] : 2
param A[5, 2]
param B[2, 2]
param w[4]
factor arc for t in T: w[0] * sin(3 * x[t] * head[t] + t)
factor label for t in T: A[head[t], tag[t]] * x[t]
factor hidden for t in T: B[z[t], tag[t]] + w[1] * z[t] * (head[t] == 1)
factor twice for t in T, k in 2 where t > 0: w[2] * k * tag[t] * head[t] / 3
factor constant: w[3] * sum(x)
forbid corner for t in T: head[t] == 2 and tag[t] == 1
cost far for t in T: abs(head[t] - truth.head[t]) * (1 + tag[t])
"""
SAMPLES = [
    {"x": [0.3, -1.2, 0.8], "slot": [0] * 4, "head": [2, 0, 1], "tag": [0, 1, 1]},
    {"x": [1.1, 0.4], "slot": [0] * 3, "head": [None, 0], "tag": [0, None]},
    {"x": [], "slot": [], "head": [], "tag": []},
    {"x": [-0.5, 0.2, 0.9], "slot": [0] * 3, "head": [None, 1, None], "tag": [None, 1, 0]},
    {"x": [0.7], "slot": [0] * 2, "head": [0], "tag": [1]},
]
EVERY = range(len(SAMPLES))


class Subject(Enumerated):
    """A model with random parameters, and the true answers by enumeration."""

    def __init__(self, kind, backend):
        self.model = ebmdsl.compile(source=SOURCE.format(kind=kind), backend=backend, dtype="float64")
        self.kind, self.params = kind, randomise(self.model)
        assert kind.startswith(self.model.engine.plan.name)
        # The first sample's heads are a matching, and a tree whose arcs cross.
        uncrossed = {"head": [2, 0, 2], "tag": [0, 1, 0]} if "projective" in kind else {}
        self.samples = [SAMPLES[0] | uncrossed, *SAMPLES[1:]]
        self.listings = list(map(self._listing, self.samples))
        self.with_words = [n for n, sample in enumerate(self.samples) if sample["x"]]

    def _listing(self, sample):
        """For each setting of the outputs, the energy of each setting of the latents."""
        (a, b, w), x = (self.params[name] for name in "ABw"), np.array(sample["x"])
        t, bits = np.arange(len(x)), list(itertools.product([0, 1], repeat=len(x)))
        z, found = np.array(bits, int), {}
        for head in listed(self.kind, len(x), len(sample["slot"]) if "matching" in self.kind else len(x) + 1):
            for tag in (tag for tag in z if not ((head == 2) & (tag == 1)).any()):
                shown = w[0] * np.sin(3 * x * head + t) + a[head, tag] * x + w[2] * tag * head / 3 * (t > 0) + w[3] * x
                found[tuple(head), tuple(tag)] = shown.sum() + (b[z, tag] + w[1] * z * (head == 1)).sum(1)
        return found

    def mistakes(self, number, outputs):
        given = self.samples[number]["head"] + self.samples[number]["tag"]
        return sum(label not in (value, None) for label, value in zip(given, itertools.chain(*outputs), strict=True))

    def by_outputs(self, number, over, beta):
        """For each setting of the outputs in the set, the soft minimum over the latents."""
        return {
            outputs: softmin(energies, beta)
            for outputs, energies in self.listings[number].items()
            if over == "all" or (self.mistakes(number, outputs) == 0) == (over == "truth")
        }

    def assert_loss(self, loss, values, numbers=EVERY):
        data = self.model.read([self.samples[n] for n in numbers])
        value, gradients = self.model.loss_and_grad(data, loss)
        assert_close(value, np.mean([values[n] for n in numbers]))
        assert_slope(self.model, lambda: self.model.loss_and_grad(data, loss)[0], gradients)


assert_close = Enumerated().assert_close


def outputs_of(answer):
    return tuple(answer["head"]), tuple(answer["tag"])


def latents_of(answer):
    """Their number in a listing."""
    return int("".join(map(str, [0, *answer["z"]])), 2)


# test_arc_algorithms.py holds the NumPy kernels against listings too.
@pytest.fixture(
    scope="module",
    params=[*((kind, "c") for kind in [TREES[0], TREES[3], "matching[M]"]), ("projective_tree", "numpy")],
    ids="-".join,
)
def subject(request):
    return Subject(*request.param)


@over_each_set
@pytest.mark.parametrize("beta", [math.inf, BETA])
def test_each_query_of_a_loss_and_its_gradient(subject, over, beta):
    subject.assert_loss(
        query_loss(over, beta), subject.values(over, beta), subject.with_words if over == "wrong" else EVERY
    )


def test_costs_join_the_energy(subject):
    def cost(number, head, tag):
        far = (
            abs(h - g) * (1 + t)
            for h, t, g in zip(head, tag, subject.samples[number]["head"], strict=True)
            if g is not None
        )
        return 2 * subject.mistakes(number, (head, tag)) + sum(far)

    expected = [
        softmin([energy - cost(n, *outputs) for outputs, energy in subject.by_outputs(n, "all", 1).items()])
        for n in range(len(SAMPLES))
    ]
    subject.assert_loss("softmin(E - 2 * hamming - far over all)", expected)


@over_each_set
def test_a_mean_and_its_gradient(subject, over):
    numbers, total = subject.with_words if over == "wrong" else EVERY, 0
    for number in numbers:
        for outputs, probability in subject.probabilities(number, over).items():
            energies = subject.listings[number][outputs]
            mean_energy = energies @ np.exp(BETA * (softmin(energies, BETA) - energies))
            total += probability * (mean_energy - 2 * subject.mistakes(number, outputs))
    data, loss = subject.model.read([subject.samples[n] for n in numbers]), f"mean(E - 2 * hamming over {over}, {BETA})"
    value, gradients = subject.model.loss_and_grad(data, loss)
    assert_close(value, total / len(numbers))
    assert_slope(subject.model, lambda: subject.model.loss_and_grad(data, loss)[0], gradients)


def test_energy_and_probability(subject):
    subject.assert_energy_and_probability()


@over_all_and_truth
def test_free_energy_and_its_bounds(subject, over):
    subject.assert_free_energy_and_its_bounds(over)


@over_all_and_truth
def test_marginals(subject, over):
    for number, found in enumerate(subject.model.marginals(subject.samples, BETA, over == "truth")):
        expected, words = {name: np.zeros_like(found[name]) for name in found}, np.arange(len(found["z"]))
        for (head, tag), probability in subject.probabilities(number, over).items():
            expected["head"][words, list(head)] += probability
            expected["tag"][words, list(tag)] += probability
            energies = subject.listings[number][head, tag]
            for z, energy in zip(itertools.product([0, 1], repeat=len(words)), energies, strict=True):
                expected["z"][words, list(z)] += probability * math.exp(BETA * (softmin(energies, BETA) - energy))
        for name in found:
            assert_close(found[name], expected[name])
        assert found.exact


@over_all_and_truth
@pytest.mark.parametrize(("latents", "beta"), [("min", math.inf), ("sum", 1)])
def test_the_best_answers(subject, over, latents, beta):
    best = subject.model.predict(subject.samples, over == "truth", latents)
    lists = subject.model.nbest(subject.samples, 30, over == "truth", latents)
    for number, (first, answers) in enumerate(zip(best, lists, strict=True)):
        energies = subject.by_outputs(number, over, beta)
        ranked = sorted(energies, key=energies.get)[:30]
        assert [outputs_of(answer) for answer in (first, *answers)] == [ranked[0], *ranked]
        assert_close([a.energy for a in (first, *answers)], [energies[key] for key in (ranked[0], *ranked)])
        for answer in answers:
            assert latents_of(answer) == subject.listings[number][outputs_of(answer)].argmin()


@over_all_and_truth
def test_draws(subject, over):
    count = 400
    for number, draws in enumerate(subject.model.sample(subject.samples, count, BETA, clamp=over == "truth")):
        subject.assert_frequencies(number, over, list(map(outputs_of, draws)), deviations=4.5)
        first = draws[0]
        assert_close(first.energy, subject.listings[number][outputs_of(first)][latents_of(first)])


@pytest.mark.parametrize("kind", TREES[1:3])
def test_one_native_call_gives_what_python_does(kind, monkeypatch):
    def results(model, samples):
        value, gradients = model.loss_and_grad(samples, "nll(0.7) + structured_hinge()")
        found = [value, *gradients.values()]
        for clamp in (False, True):
            answers = model.predict(samples, clamp, "min", arrays=True)
            found += [answers.energy, *answers.values(), *model.marginals(samples, BETA, clamp, arrays=True).values()]
        return [*found, *model.marginals(samples, math.inf, arrays=True).values()]

    monkeypatch.setenv("EBMDSL_GENERATE", "never")
    python = Subject(kind, "c")
    monkeypatch.setenv("EBMDSL_GENERATE", "always")
    model = Subject(kind, "c").model
    for samples in (python.samples, python.samples[::4]):  # the second have every label
        expected = results(python.model, samples)
        with mock.patch.object(ArcSolver, "__init__", side_effect=AssertionError):
            for found, wanted in zip(results(model, samples), expected, strict=True):
                assert_close(found, wanted)
    model.params["w"] = python.model.params["w"] = [1e4, 1, 1, 1]  # which underflows, and goes back to Python
    assert_close(model.free_energy(python.samples), python.model.free_energy(python.samples))


def test_forbidden_labels_are_an_error(subject):
    with pytest.raises(ebmdsl.ImpossibleError, match="sample 0: its labels are forbidden by forbid 'corner'"):
        subject.model.loss_and_grad([SAMPLES[1] | {"head": [2, 0], "tag": [1, 0]}], "nll()")
