"""What a random model should answer on one sample, by running its Python half on every configuration."""

import contextlib
import functools
import itertools
import math
from types import SimpleNamespace

import numpy as np

from tests.support.enumeration import softmin
from tests.support.random_models import LOSSES
from tests.support.random_reals import BOUNDS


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
        self.names |= {name: functools.partial(self._net_result, net) for name, net in made.nets.items()}
        self._net_results = {}
        self._rules = {rule.python: self._compiled(rule) for rule in (*made.factors, made.cost)}

    def _compiled(self, rule):
        ranges = [range(self.sizes.get(extent, extent)) for extent in rule.loops.values()]
        return compile(f"lambda {', '.join(rule.loops)}: {rule.python}", "rule", "eval"), ranges

    def _net_result(self, net, argument):
        argument = np.asarray(argument)
        if (key := (net.name, argument.shape, argument.tobytes())) not in self._net_results:
            self._net_results[key] = net.apply(self.names, argument)
        return self._net_results[key]

    def _by_variable(self, row):
        found = {variable.name: Labels({}) for variable in self.made.variables}
        for (variable, place), label in zip(self.elements, row, strict=True):
            found[variable.name].places[place] = label
        return found

    def totals(self, rules, shape=(), **values):
        """For each configuration, the sum of the rules' instances, each of which is an array of this shape."""
        self.names |= values
        self._net_results.clear()
        functions = [(eval(self._rules[rule.python][0], self.names), self._rules[rule.python][1]) for rule in rules]
        totals = np.zeros((len(self.rows), *shape))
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
        self.truth = self.hamming == 0
        self.price = self.totals([self.made.cost], truth=Truth(**self._by_variable(given)))

    def soft_minimum(self, params):
        """A function of some configurations, a beta and each configuration's cost."""
        energies = self.energies(params)
        return lambda chosen, beta, costs=0: softmin((energies + costs)[chosen], beta)

    def loss(self, params):
        names = {"truth": self.truth, "wrong": self.hamming > 0, "every": self.hamming >= 0}
        names |= {"soft": self.soft_minimum(params)}
        return eval(LOSSES[self.made.loss], self.names | names | {"hamming": self.hamming, "price": self.price})


class RealJudge(Judge):
    """The same with the real variable `r`, which each configuration's energy is minimised or integrated over.

    A quadratic is found from its values at a few points. Any other energy has one bounded element, and is integrated
    by Gauss-Legendre quadrature. The last point is the label.
    """

    def __init__(self, made, sample, vocabularies):
        super().__init__(made, sample, vocabularies)
        self.shape = made.shape(made.real_variable, self.sizes)
        self.count = count = math.prod(self.shape)
        self.given = made.normal(size=count).clip(*BOUNDS)
        if made.is_quadratic:
            units = np.vstack([np.zeros(count), np.eye(count)])
            points = (units[:, None] + units).reshape((count + 1) ** 2, count)
        else:
            nodes, weights = np.polynomial.legendre.leggauss(100)
            half = np.ptp(BOUNDS) / 2
            points, self.weights = np.mean(BOUNDS) + half * nodes[:, None], half * weights
        self.points = np.vstack([points, self.given])

    def at_points(self, params):
        """[configurations, points]"""
        places = Labels(dict(zip(np.ndindex(self.shape), self.points.T, strict=True)))
        return self.totals(self.made.factors, self.points.shape[:1], r=places.places.get((), places), **params)

    def reduced(self, values, beta):
        """For each configuration, the soft minimum over `r` of the `values` at the points; and the mean of `r`."""
        is_possible = values[:, 0] < math.inf
        if not is_possible.any():
            return values[:, 0], None
        values = np.where(is_possible[:, None], values, values[is_possible.argmax()])
        energies, means = (self._gaussian if self.made.is_quadratic else self._quadrature)(values[:, :-1], beta)
        return np.where(is_possible, energies, math.inf), means

    def _gaussian(self, values, beta):
        sums = values.reshape(-1, self.count + 1, self.count + 1)
        at_zero, along = sums[:, 0, 0], sums[:, 0, 1:]
        hessians = sums[:, 1:, 1:] - along[:, :, None] - along[:, None] + at_zero[:, None, None]
        slopes = along - at_zero[:, None] - np.diagonal(hessians, 0, 1, 2) / 2
        means = -np.linalg.solve(hessians, slopes[..., None])[..., 0]
        spread = 0 if beta == math.inf else np.linalg.slogdet(hessians * beta / (2 * math.pi))[1] / (2 * beta)
        return at_zero + (slopes * means).sum(1) / 2 + spread, means

    def _quadrature(self, values, beta):
        least = values.min(1)
        if beta == math.inf:  # only roughly, to tell which configurations are possible
            return least, None
        masses = self.weights * np.exp(-beta * (values - least[:, None]))
        return least - np.log(masses.sum(1)) / beta, masses @ self.points[:-1] / masses.sum(1, keepdims=True)

    def energies(self, params):
        return self.reduced(self.at_points(params), math.inf)[0]

    def label(self, energies):
        super().label(energies)
        if self.made.real_variable.role == "output":
            self.data["r"] = self.given.reshape(self.shape)

    def soft_minimum(self, params):
        values = self.at_points(params)

        def soft(chosen, beta):
            is_given = chosen is self.truth and "r" in self.data
            return softmin((values[:, -1] if is_given else self.reduced(values, beta)[0])[chosen], beta)

        return soft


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
