"""Random charts, and their answers by listing every derivation.

The language's expressions are Python's, so each rule is written once, as text that the listing evaluates.
`python -m tests.support.random_charts 0 200 numpy c` checks the seeds 0 to 199.
"""

import collections
import functools
import itertools
import math
import sys
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.enumeration import randomise, softmin

BETA = 0.7


class Line(NamedTuple):
    kind: str
    sources: tuple = ()
    target: str = ""
    loops: tuple = ()  # of (index, length), beside the axes
    where: str = "1"
    sets: tuple = ()  # of (variable, index or None, value)
    energy: str = "0"

    def __str__(self):
        states = " -> ".join(filter(None, [" & ".join(self.sources), self.target]))
        loops = " for " + ", ".join(f"{index} in {length}" for index, length in self.loops) if self.loops else ""
        sets = ", ".join(f"{name}{f'[{at}]' if at else ''} = {value}" for name, at, value in self.sets)
        return f"  {self.kind} {states}{loops} where {self.where}{' sets ' + sets if sets else ''}: {self.energy}"


class Derivation(NamedTuple):
    energy: float
    labels: dict  # by variable, a tuple of its elements
    states: tuple  # in preorder


class RandomChart:
    """A chart over spans (i, j, a), or a path through (i, j, a). `tag[i]` is set at most once for each i."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.is_path = seed % 3 == 2
        # For each variable: its role, whether it is an array over T, its number of values, and its default.
        self.variables = {"tag": (self._pick("output", "output", "latent"), True, 2, self._pick(None, 0, 1))}
        self.singles = [name for name in ("y", "z") if random.random() < 0.35]
        self.variables |= {name: ("output" if name == "y" else "latent", False, 2, None) for name in self.singles}
        self.variables["cut"] = self._pick("output", "output", "latent"), True, 3, self._pick(0, 2)
        self.variables["top"] = self._pick("output", "latent"), False, 2, self._pick(None, 1)
        self.exists = "1" if self.is_path else self._pick("i < j", "i < j and (a == 0 or j - i < 3)")
        self.lines = self._path_lines() if self.is_path else self._span_lines()
        self.factors = [("0", "w[5] * x[t]"), ("tag", "u[tag[t]] * x[t]"), ("cut", "w[cut[t]]")]
        self.factors += [("cut", f"inf if x[t] > 0.8 and cut[t] == {self._pick(0, 1, 2)} else 0")]
        self.factors += [(name, f"u[{name}] * x[t]") for name in (*self.singles, "top")]
        self.factors = [factor for _, factor in self.factors if random.random() < 0.4]

    def _pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def _energy(self, *indices):
        """A sum of some terms in these indices, each of which is 0 or 1."""
        terms = [f"A[{a}, {b}]" for a, b in itertools.combinations([*indices, *self.singles], 2)]
        terms = [term for term in terms if self.random.random() < 0.6]
        return " + ".join([f"w[{self.random.integers(6)}]", *terms])

    def _ends(self, state):
        first = Line("end", (state,), sets=(("top", None, "a"),), energy=self._energy("a"))
        has_default = self.variables["top"][3] is not None
        return [first, Line("end", (state,), where="a == 0", energy="u[0]")][: 1 + has_default]

    def _span_lines(self):
        tag, two = (("tag", "i", "v"),), (("b", "2"), ("k", "T"))
        leaf = f"{self._energy('a', 'v')} + u[v] * x[i]"
        where = self._pick("1", "b <= a", "x[k] > -1 or b == 0", *(f"b != {name}" for name in self.singles))
        split = f"{self._energy('a', 'b')} + w[1] * x[k] * (j - i)"
        cut = (("cut", "k", self._pick("a + b", "1 + a", "2")),)
        lines = [
            Line("start", (), "(i, i+1, a)", (("v", "2"),), self._pick("1", "v == a"), tag, leaf),
            Line("arc", ("(i, k, b)", "(k, j, 0)"), self._pick("", "(i, j, a)"), two, where, cut, split),
        ]
        sources, points = ("(i, k, 0)", "(k, l, a)", "(l, j, 1)"), (("k", "T"), ("l", "T"))
        cuts = ("cut", "k", "a"), ("cut", "l", "1")
        optional = [
            Line("arc", sources, "", points, sets=cuts, energy=f"{self._energy('a')} + x[k] * x[l]"),
            Line("arc", ("(i, j, 0)",), "(i, j, 1)", where="j - i == 2", energy="w[2]"),
            Line("arc", ("(i+1, j, a)",), sets=(("tag", "i", "a"),), energy="w[3] * x[i]"),
            Line("node", where="j - i == 2", energy="u[a] * x[j-1]"),
        ]
        if self.variables["tag"][3] is not None:
            optional.append(Line("start", (), "(i, i+1, 0)", energy="w[4] * x[i]"))
        return lines + [line for line in optional if self.random.random() < 0.4] + self._ends("(0, T, a)")

    def _path_lines(self):
        match = ("tag", "i-1", "a"), ("cut", "i-1", self._pick("a + b", "1"))
        lines = [
            Line("start", (), "(0, 0, a)", energy=self._energy("a")),
            Line("arc", ("(i-1, j, b)",), "", (("b", "2"),), sets=match, energy=f"{self._energy('a', 'b')} * x[i-1]"),
            Line("arc", ("(i, j-1, 0)",), "(i, j, 1)", where=self._pick("1", "i > 0"), energy="w[2] * i"),
        ]
        skip = () if self.variables["tag"][3] is not None else (("tag", "i-1", "0"),)
        optional = [
            Line("arc", ("(i-1, j, 1)",), "(i, j, 0)", sets=skip, energy="w[3] * x[i-1]"),
            Line("node", where="i > 0", energy="u[a] * x[i-1]"),
        ]
        return lines + [line for line in optional if self.random.random() < 0.6] + self._ends("(T, 1, a)")

    @property
    def source(self):
        lines = ["size T", "input x[T] : real", "param A[2, 2]", "param w[6]", "param u[2]"]
        for name, (role, is_array, values, default) in self.variables.items():
            lines.append(f"{role} {name}{'[T]' * is_array} : {values}{'' if default is None else f' = {default}'}")
        lines += [f"factor f{n} for t in T: {factor}" for n, factor in enumerate(self.factors)]
        if self.variables["cut"][0] == "output":
            lines.append("cost far for t in T: abs(cut[t] - truth.cut[t])")
        second = "2" if self.is_path else "T + 1"
        lines.append(f"lattice chart for i in T + 1, j in {second}, a in 2 where {self.exists}:")
        return "\n".join([*lines, *map(str, self.lines)])

    @property
    def outputs(self):
        return [name for name, (role, *_) in self.variables.items() if role == "output"]

    def derivations(self, x, params):
        """All of finite energy."""
        found, size = [], len(x)
        for setting in itertools.product(range(2), repeat=len(self.singles)):
            names = {**params, "x": x, "T": size, "inf": math.inf, **dict(zip(self.singles, setting, strict=True))}
            for energy, sets, states in self._trees(names):
                labels = {name: (names[name],) for name in self.singles}
                for name, (_, is_array, _, default) in self.variables.items():
                    places = range(size) if is_array else [None]
                    labels.setdefault(name, tuple(dict(sets).get((name, at), default) for at in places))
                values = {name: row if self.variables[name][1] else row[0] for name, row in labels.items()}
                energy += sum(_value(f, names | values | {"t": t}) for f in self.factors for t in range(size))
                found += [Derivation(energy, labels, states)] if energy < math.inf else []
        return found

    def _trees(self, names):
        lengths = {"i": names["T"] + 1, "j": 2 if self.is_path else names["T"] + 1, "a": 2}
        states = {s for s in np.ndindex(*lengths.values()) if _value(self.exists, dict(zip("ija", s, strict=True)))}
        arcs = collections.defaultdict(list)
        for line in (line for line in self.lines if line.kind != "node"):
            target = line.target or ("(i, j, a)" if line.kind == "arc" else "None")
            loops = {axis: length for axis, length in lengths.items() if axis in target + "".join(line.sources)}
            loops |= {index: _value(length, names) for index, length in line.loops}
            for turn in np.ndindex(*loops.values()):
                at = names | dict(zip(loops, turn, strict=True))
                head, tails = _value(target, at), [_value(source, at) for source in line.sources]
                if {*tails, head} - {None} <= states and _value(line.where, at):
                    sets = tuple(((name, place and _value(place, at)), _value(v, at)) for name, place, v in line.sets)
                    arcs[head].append((tails, sets, _value(line.energy, at)))

        @functools.cache
        def trees(state):
            at = names | dict(zip("ija", state or (), strict=False))
            nodes = [line for line in self.lines if line.kind == "node" and state and _value(line.where, at)]
            paid, found = sum(_value(line.energy, at) for line in nodes), []
            for tails, sets, energy in arcs[state]:
                for parts in itertools.product(*map(trees, tails)):
                    below = [sum((part[n] for part in parts), start) for n, start in enumerate([0, (), ()])]
                    found.append((paid + energy + below[0], sets + below[1], ((state,) if state else ()) + below[2]))
            return found

        return trees(None)


@functools.cache
def _compiled(text):
    return compile(text, "<rule>", "eval")


def _value(text, names):
    return eval(_compiled(text), {}, names)


class Checker:
    """Compares each query of a random chart with the listing of its derivations."""

    def __init__(self, seed, backend):
        self.chart, self.samples, self.listings = (chart := RandomChart(seed)), [], []
        self.model = ebmdsl.compile(source=chart.source, backend=backend, dtype="float64")
        self.params, random = randomise(self.model, seed), chart.random
        for size in (3, 1, 2, 0, 3):
            x = random.normal(size=size)
            if not (listing := chart.derivations(x, self.params)):
                with pytest.raises(ebmdsl.ImpossibleError):
                    self.model.predict([{"x": x}])
                continue
            labels, sample = listing[random.integers(len(listing))].labels, {"x": x}
            for name in chart.outputs:
                given = [None if random.random() < 0.25 else label for label in labels[name]]
                sample[name] = given if chart.variables[name][1] else given[0]
            self.samples.append(sample)
            self.listings.append(listing)

    def _given(self, sample):
        return {n: sample[n] if self.chart.variables[n][1] else [sample[n]] for n in self.chart.outputs}

    def _pairs(self, sample, derivation, name=None):
        given = {n: row for n, row in self._given(sample).items() if name in (n, None)}
        return [
            (a, b) for n, row in given.items() for a, b in zip(row, derivation.labels[n], strict=True) if a is not None
        ]

    def _hamming(self, sample, derivation):
        return sum(a != b for a, b in self._pairs(sample, derivation))

    def _within(self, over, listings=None):
        """For each sample, the derivations of a set."""
        return [
            [d for d in listing if over == "all" or (self._hamming(sample, d) == 0) == (over == "truth")]
            for sample, listing in zip(self.samples, listings or self.listings, strict=True)
        ]

    def _outputs(self, labels):
        return tuple(tuple(np.ravel(labels[name]).tolist()) for name in self.chart.outputs)

    def _key(self, answer):
        """What tells derivations apart, as far as an answer shows it."""
        states = tuple(map(tuple, answer["chart"]))
        labels = tuple(tuple(np.ravel(answer[name]).tolist()) for name in self.chart.variables)
        return labels, states[::-1] if self.chart.is_path else states

    def _keyed(self, derivations):
        found = collections.defaultdict(list)
        for each in derivations:
            found[tuple(each.labels[name] for name in self.chart.variables), each.states].append(each.energy)
        return found

    def losses(self):
        """One loss with a query over each set and with each cost; and its gradient along a random direction."""
        has_cost = "cut" in self.chart.outputs
        queries = [("all", BETA, 0, 0), ("truth", 1.3, 0, 0), ("wrong", BETA, 0, 0), ("wrong", math.inf, 0.5, 0)]
        queries += [("truth", math.inf, 0, 0), ("all", math.inf, -1.5, 0), ("all", 1.0, -1, 0.3 * has_cost)]
        texts = []
        for over, beta, hamming, far in queries:
            energy = "E" + (f" + {hamming} * hamming" if hamming else "") + (f" + {far} * far" if far else "")
            texts.append(f"min({energy} over {over})" if beta == math.inf else f"softmin({energy} over {over}, {beta})")
        loss = " + ".join(f"{n} * min({text}, 100)" for n, text in enumerate(texts, 1))

        def expected(listings):
            total = 0
            for n, (over, beta, hamming, far) in enumerate(queries, 1):
                for sample, listing in zip(self.samples, self._within(over, listings), strict=True):
                    energies = [d.energy + hamming * self._hamming(sample, d) for d in listing]
                    gaps = [far and sum(abs(a - b) for a, b in self._pairs(sample, d, "cut")) for d in listing]
                    total += n * min(softmin(np.add(energies, far * np.array(gaps)), beta), 100)
            return total / len(self.samples)

        value, gradient = self.model.loss_and_grad(self.samples, loss)
        assert_allclose(value, expected(self.listings), rtol=1e-9)
        steps, moved = {name: self.chart.random.normal(size=a.shape) for name, a in self.params.items()}, []
        for sign in (1e-6, -1e-6):
            for name, step in steps.items():
                self.model.params[name] = self.params[name] + sign * step
            moved.append(self.model.loss_and_grad(self.samples, loss)[0])
        for name, values in self.params.items():
            self.model.params[name] = values
        slope = sum((gradient[name] * step).sum() for name, step in steps.items())
        assert_allclose(slope, (moved[0] - moved[1]) / 2e-6, rtol=1e-5, atol=1e-5)

    def marginals(self, over):
        found = self.model.marginals(self.samples, BETA, over == "truth")
        arcs = self.model.arcs(self.samples, BETA, over == "truth")
        for marginals, of_arcs, listing in zip(found, arcs, self._within(over), strict=True):
            energies = np.array([each.energy for each in listing])
            expected = {name: np.zeros(array.shape) for name, array in marginals.items()}
            for each, probability in zip(listing, np.exp(BETA * (softmin(energies, BETA) - energies)), strict=True):
                for name, row in each.labels.items():
                    expected[name].reshape(len(row), expected[name].shape[-1])[range(len(row)), row] += probability
                for state in each.states:
                    expected["chart"][state] += probability
            for name, array in marginals.items():
                assert_allclose(array, expected[name], atol=1e-9, err_msg=name)
            entered, enters = np.zeros_like(expected["chart"]), of_arcs.targets[:, 0] >= 0
            np.add.at(entered, tuple(of_arcs.targets[enters].T), of_arcs.probabilities[enters])
            assert_allclose(entered, expected["chart"], atol=1e-9)

    def answers(self, over, count=6):
        clamp = over == "truth"
        for latents, beta in (("min", math.inf), ("sum", 1)):
            lists = self.model.nbest(self.samples, count, clamp, latents)
            firsts = self.model.predict(self.samples, clamp, latents)
            for first, answers, listing in zip(firsts, lists, self._within(over), strict=True):
                by_outputs, keyed = collections.defaultdict(list), self._keyed(listing)
                for each in listing:
                    by_outputs[self._outputs(each.labels)].append(each.energy)
                values = {outputs: softmin(energies, beta) for outputs, energies in by_outputs.items()}
                assert len({self._outputs(answer) for answer in answers}) == len(answers) == min(count, len(values))
                for answer in (first, *answers):
                    assert_allclose(answer.energy, values[self._outputs(answer)], atol=1e-9)
                    assert_allclose(min(keyed[self._key(answer)]), min(by_outputs[self._outputs(answer)]), atol=1e-9)
                assert first.exact or (latents == "sum" and len(values) > 8)
                for ranks in (ranks for ranks in ([first], answers) if ranks[0].exact):
                    assert_allclose([a.energy for a in ranks], sorted(values.values())[: len(ranks)], atol=1e-9)

    def draws(self, over, count=300):
        drawn = self.model.sample(self.samples[:2], count, BETA, clamp=over == "truth")
        for draws, listing in zip(drawn, self._within(over), strict=False):
            keyed, total = self._keyed(listing), softmin([each.energy for each in listing], BETA)
            assert all(min(abs(draw.energy - e) for e in keyed[self._key(draw)]) < 1e-9 for draw in draws)
            counts = collections.Counter(map(self._key, draws))
            for key, energies in keyed.items():
                mean = count * math.exp(BETA * (total - softmin(energies, BETA)))
                assert abs(counts[key] - mean) <= 5 * math.sqrt(mean) + 4


def check_chart(seed, backend):
    checker = Checker(seed, backend)
    if checker.samples:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*rescoring the best")
            checker.losses()
            for over in ("all", "truth"):
                checker.marginals(over)
                checker.answers(over)
                checker.draws(over)


if __name__ == "__main__":
    for seed, backend in itertools.product(range(int(sys.argv[1]), int(sys.argv[2])), sys.argv[3:]):
        try:
            check_chart(seed, backend)
        except BaseException:
            sys.stdout.write(f"seed {seed}, {backend}\n{RandomChart(seed).source}\n")
            raise
