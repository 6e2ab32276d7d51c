"""Holding a back end against enumeration and finite differences, on the models of random_models.py.

`python -m tests.support.model_checks FIRST STOP [BACKEND ...]` checks those seeds, and prints each that fails.
"""

import contextlib
import importlib
import itertools
import math
import sys
import traceback
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.enumeration import softmin
from tests.support.random_models import LOSSES, RandomModel

STEP = 1e-6


class NoInstanceError(Exception):
    """A read past a variable's edge, or of a missing label."""


class Labels:
    def __init__(self, places):
        self.places = places

    def __getitem__(self, index):
        found = self.places.get(index if isinstance(index, tuple) else (index,))
        if found is None:
            raise NoInstanceError
        return found


class Truth(SimpleNamespace):
    def __getattribute__(self, name):
        labels = super().__getattribute__(name)
        return labels[()] if isinstance(labels, Labels) and () in labels.places else labels


HELPERS = {
    "math": math,
    "np": np,
    "inf": math.inf,
    "c": [0.5, -1.5, 2],
    "both": lambda a, b: bool(a) and bool(b),
    "pick": lambda condition, a, b: a if condition else b,
    "dot": np.dot,
    "sqnorm": lambda a: np.dot(a, a),
    "mean": lambda terms: sum(terms) / len(terms),
    "softmin": softmin,
    "logsumexp": lambda terms: -softmin([-term for term in terms]),
}


class Judge:
    """One sample's configurations, and their energies by the Python half of the model."""

    def __init__(self, made, sample, vocabularies):
        self.made, self.inputs = made, sample
        self.sizes = sizes = {"T": len(sample["k"]), "N": len(sample["v"])}
        self.elements = [(v, place) for v in made.variables for place in np.ndindex(made.shape(v, sizes))]
        counts = [len(made.values(variable.type, sizes)) for variable, _ in self.elements]
        self.rows = list(itertools.product(*map(range, counts)))
        self.names = HELPERS | sample | sizes | _features(sample, vocabularies)
        self.names |= {name: eval(f"lambda t: {body}", self.names) for name, body in made.lets.items()}
        self._rules = {rule.python: self._compiled(rule) for rule in (*made.factors, made.cost)}

    def _compiled(self, rule):
        ranges = [range(self.sizes.get(extent, extent)) for extent in rule.loops.values()]
        return compile(f"lambda {', '.join(rule.loops)}: {rule.python}", "rule", "eval"), ranges

    def _by_variable(self, row):
        found = {variable.name: Labels({}) for variable in self.made.variables}
        for (variable, place), label in zip(self.elements, row, strict=True):
            found[variable.name].places[place] = label
        return found

    def totals(self, rules, **values):
        self.names |= values
        functions = [(eval(self._rules[rule.python][0], self.names), self._rules[rule.python][1]) for rule in rules]
        totals = np.zeros(len(self.rows))
        for n, row in enumerate(self.rows):
            self.names |= {name: own.places.get((), own) for name, own in self._by_variable(row).items()}
            for function, ranges in functions:
                for indices in itertools.product(*ranges):
                    with contextlib.suppress(NoInstanceError):
                        totals[n] += function(*indices)
        return totals

    def energies(self, params):
        return self.totals(self.made.factors, **params)

    def as_data(self, row, roles=("output", "latent")):
        data = {v.name: np.empty(self.made.shape(v, self.sizes), object) for v in self.made.variables}
        for (variable, place), label in zip(self.elements, row, strict=True):
            data[variable.name][place] = None if label is None else self.made.values(variable.type, self.sizes)[label]
        return {v.name: data[v.name].tolist() for v in self.made.variables if v.role in roles}

    def row_of(self, answer):
        """Its number."""
        labels = [np.array(answer[variable.name], object)[place] for variable, place in self.elements]
        values = [self.made.values(variable.type, self.sizes) for variable, _ in self.elements]
        return self.rows.index(tuple(own.index(label) for own, label in zip(values, labels, strict=True)))

    def label(self, energies):
        """Gives the sample the outputs of a possible configuration, less a few."""
        row = self.rows[self.made.choose(np.flatnonzero(energies < math.inf))]
        is_given = [variable.role == "output" and self.made.chance(0.85) for variable, _ in self.elements]
        given = [label if kept else None for label, kept in zip(row, is_given, strict=True)]
        self.data = self.inputs | self.as_data(given, ["output"])
        self.hamming = np.array([sum(b not in (None, a) for a, b in zip(own, given, strict=True)) for own in self.rows])
        self.price = self.totals([self.made.cost], truth=Truth(**self._by_variable(given)))

    def loss(self, params):
        energies = self.energies(params)
        names = {"truth": self.hamming == 0, "wrong": self.hamming > 0, "every": self.hamming >= 0}
        names |= {"soft": lambda chosen, beta, costs=0: softmin((energies + costs)[chosen], beta)}
        return eval(LOSSES[self.made.loss], self.names | names | {"hamming": self.hamming, "price": self.price})


def _features(sample, vocabularies):
    words = sample["w"]
    present = {
        "f": [
            {"1=1": 1, f"lower(w[t])={word.lower()}": 1, f"(w[t-1], w[t])={before}|{word}": 1}
            for before, word in zip(["<start>", *words], words, strict=False)
        ],
        "g": sample["g"],
    }
    return {
        name: np.array([[row.get(feature, 0) for feature in features] for row in present[name]])
        for name, features in vocabularies.items()
    }


def _prepared(made, backend, dtype):
    """The model with its vocabularies, which come from the first sample alone."""
    model = ebmdsl.compile(source=made.source, backend=backend, dtype=dtype, threads=1)
    if made.features:
        judge = Judge(made, made.samples[0], {})
        allowed = judge.inputs | judge.as_data(judge.rows[0], ["output"]) | {"s": 0}
        model.fit([allowed], loss="0 * s", optimizer="sgd", epochs=0)
    return model


class Case:
    """A random model with random parameters, and what the judges expect of it."""

    def __init__(self, seed):
        self.made = made = RandomModel(seed)
        model = _prepared(made, "numpy", "float64")
        vocabularies = {name: model.vocabulary(name) for name in made.features}
        self.params = {name: 0.7 * made.normal(size=np.shape(model.params[name])) for name in made.params}
        judges = [Judge(made, sample, vocabularies) for sample in made.samples]
        listed = [(judge, judge.energies(self.params)) for judge in judges]
        self.impossible = [judge.inputs for judge, energies in listed if energies.min() == math.inf]
        self.listed = [(judge, energies) for judge, energies in listed if energies.min() < math.inf]
        for judge, energies in self.listed:
            judge.label(energies)
        self.directions = {name: made.normal(size=np.shape(value)) for name, value in self.params.items()}
        if self.listed:
            self.objective = self._objective(self.params)
            self.slopes = {name: self._slope(name) for name in self.params}

    def _objective(self, params):
        penalty = 0.1 * np.sum(np.square(params[self.made.penalised]))
        return np.mean([judge.loss(params) for judge, _ in self.listed]) + penalty

    def _slope(self, name):
        """Along one random direction, from both sides."""
        moved = [self.params | {name: self.params[name] + step * self.directions[name]} for step in (-STEP, STEP)]
        return np.diff([self._objective(moved[0]), self.objective, self._objective(moved[1])]) / STEP

    def check(self, backend, dtype):
        model = _prepared(self.made, backend, dtype)
        for name, value in self.params.items():
            model.params[name] = value
        tolerance = 1e-8 if dtype == "float64" else 2e-4
        for inputs in self.impossible:
            with pytest.raises(ebmdsl.ImpossibleError):
                model.free_energy([inputs])
        if not self.listed:
            return
        self._check_queries(model, {"rtol": tolerance, "atol": tolerance})
        objective, gradients = model.loss_and_grad([judge.data for judge, _ in self.listed])
        assert_allclose(objective, self.objective, tolerance, tolerance, err_msg="the objective")
        for name, slopes in self.slopes.items():
            slope, slack = np.sum(gradients[name] * self.directions[name]), (1e-6 + 10 * tolerance)
            slack *= 1 + abs(slopes).max() + abs(objective) / 100
            assert slopes.min() - slack <= slope <= slopes.max() + slack, f"{name}: {slope} against {slopes}"

    def _check_summed_latents(self, model, data, close):
        beta = model.engine.latent_beta("sum")
        for (judge, energies), ranked in zip(self.listed, model.nbest(data, 3, latents="sum"), strict=True):
            by_outputs = {}
            for row, value in zip(judge.rows, energies, strict=True):
                by_outputs.setdefault(repr(judge.as_data(row, ["output"])), []).append(value)
            free = {outputs: softmin(values, beta) for outputs, values in by_outputs.items()}
            own = [free[repr(judge.as_data(judge.rows[judge.row_of(answer)], ["output"]))] for answer in ranked]
            expected = sorted(value for value in free.values() if value < math.inf)[:3]
            assert_allclose([[answer.energy for answer in ranked], own], [expected] * 2, **close, err_msg="summed")

    def _check_queries(self, model, close):
        data, model.latents = model.read([judge.data for judge, _ in self.listed]), "min"
        results = model.free_energy(data, 0.7), model.energy(data), model.predict(data), model.predict(data, clamp=True)
        results += model.marginals(data), model.nbest(data, 3), model.sample(data, 2)
        for (judge, energies), *own in zip(self.listed, *results, strict=True):
            free_energy, energy, best, clamped, marginals, ranked, drawn = own
            assert_allclose(free_energy, softmin(energies, 0.7), **close, err_msg="free_energy")
            assert_allclose([energy, clamped.energy], energies[judge.hamming == 0].min(), **close, err_msg="truth")
            assert_allclose(best.energy, energies.min(), **close, err_msg="predict")
            assert not judge.hamming[judge.row_of(clamped)]
            for answer in (best, clamped, *ranked, *drawn):
                assert answer.exact and answer.energy < math.inf
                assert_allclose(answer.energy, energies[judge.row_of(answer)], **close, err_msg="an answer's energy")
            by_outputs = {}
            for row, value in sorted(zip(judge.rows, energies, strict=True), key=lambda pair: pair[1]):
                by_outputs.setdefault(repr(judge.as_data(row, ["output"])), value)
            expected = [value for value in by_outputs.values() if value < math.inf][:3]
            assert_allclose([answer.energy for answer in ranked], expected, **close, err_msg="nbest")
            probabilities = np.exp(softmin(energies) - energies)
            for n, (variable, place) in enumerate(judge.elements):
                expected = np.bincount([row[n] for row in judge.rows], probabilities)
                assert_allclose(np.asarray(marginals[variable.name])[place], expected, **close, err_msg="marginals")
        if any(variable.role == "latent" for variable in self.made.variables):
            self._check_summed_latents(model, data, close)


def check_model(seed, backends):
    with warnings.catch_warnings(action="ignore", category=ebmdsl.EbmWarning):  # advice on a senseless model
        case = Case(seed)
        for backend in backends:
            case.check(backend, "float32" if seed % 4 == 3 else "float64")


def main(first, stop, *backends):
    failures = 0
    with (
        importlib.import_module("tests.support.emulator").installed()
        if "cuda" in backends
        else contextlib.nullcontext()
    ):
        for seed in range(int(first), int(stop)):
            try:
                check_model(seed, backends or ("c", "numpy"))
            except Exception:
                failures += 1
                print(f"seed {seed}\n{RandomModel(seed).source}{traceback.format_exc(-3)}", flush=True)
    sys.exit(f"{failures} models failed" if failures else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
