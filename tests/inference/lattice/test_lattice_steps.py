"""Random arc rules, against a plain recursion over every state and arc that they describe."""

import itertools
import math

import numpy as np
import pytest

import ebmdsl

SOURCE = """
size T, S
input x[T] : real[2]
input y[S] : real[2]
input n[S] : S
output k : 2
param w[2] = [0.3, -0.8]
lattice path for t in T, s in S where {exists}:
  start {start}
  end {end}: w[k]
  node: {node}
"""
# Each is both a model's expression and Python's.
EXISTS = ["1", "abs(t - s) <= 2", "s != 2 or S < 4", "t != 2 or x[t][0] > 0"]
NODES = ["0", "sqnorm(x[t] - y[s])", "x[t][k] * w[1]", "(y[s-1][0] if s > 0 else 0) - t / T", "sqnorm(x[t] - w) + s"]
ARCS = [
    *(("(t-1, s)", None), ("(t-1, s-1)", None), ("(t, s-1)", None), ("(t-l-1, s-l)", None), ("(t, s-2)", None)),
    *(("(t, s)", "(t+1, s+l)"), ("(t, s)", "(t+l+1, n[s])"), ("(t-1, s+1)", "(t+1, s)"), ("(t+1, s)", "(t+2, s)")),
    ("(t, s)", "(2*t+1, s)"),
]
CONDITIONS = [
    "1",
    "1",
    "t % 2 == 0",
    "s > l",
    "x[t][1] < 0.5",
    "k == 0 or t > 1",
    "t > 0 and x[t-1][0] > -1",
    "w[k] > -l",
]
ENERGIES = ["0", "x[t][k] + y[s][l] - w[l]", "-(x[t][0] - w[0] * s)", "log(t + 1) * l", "sqnorm(y[s] - x[t]) / (1 + l)"]


def free_energy(sample, exists, starts_anywhere, node, arcs):
    length, width = len(sample["x"]), len(sample["y"])
    names = {"T": length, "S": width, "w": np.array([0.3, -0.8]), "log": math.log, "sqnorm": lambda v: v @ v, **sample}
    total = 0.0
    for k in range(2):

        def value(text, t, s, step=0, k=k):
            return eval(text, names | {"t": t, "s": s, "l": step, "k": k})

        states = [state for state in itertools.product(range(length), range(width)) if value(exists, *state)]
        entering = {state: [] for state in states}
        for ((source, target), condition, energy), *at in itertools.product(arcs, range(length), range(width), (0, 1)):
            ends = value(source, *at), value(target or "(t, s)", *at)
            if all(end in entering for end in ends) and value(condition, *at):
                entering[ends[1]].append((ends[0], value(energy, *at)))
        weights = {}
        for t, s in states:
            arriving = sum(weights[source] * math.exp(-energy) for source, energy in entering[t, s])
            weights[t, s] = (arriving + (s == 0 and (starts_anywhere or t == 0))) * math.exp(-value(node, t, s))
        total += math.exp(-names["w"][k]) * sum(weight for (t, _), weight in weights.items() if t == length - 1)
    return -math.log(total) if total else math.inf


# The last two have an energy that is NaN where a condition bars its arc.
@pytest.mark.parametrize("seed", [*range(20), 61, 74])
def test_random_rules(seed):
    random = np.random.default_rng(seed)

    def pick(options):
        return options[random.integers(len(options))]

    exists, node, anywhere = pick(EXISTS), pick(NODES), random.random() < 0.2
    arcs = [(ARCS[0], "1", "0"), *((pick(ARCS), pick(CONDITIONS), pick(ENERGIES)) for _ in range(3))]
    source = SOURCE.format(exists=exists, node=node, start="(:, 0)" if anywhere else "(0, 0)", end="(T-1, :)")
    for (first, second), condition, energy in arcs:
        source += f"  arc {first}{f' -> {second}' if second else ''} for l in 2 where {condition}: {energy}\n"
    samples = [
        {"x": random.normal(size=(t, 2)), "y": random.normal(size=(s, 2)), "n": random.integers(s, size=s).tolist()}
        for t, s in ((6, 5), (1, 1), (4, 11), (3, 5))
    ]
    expected = [free_energy(sample, exists, anywhere, node, arcs) for sample in samples]
    possible = [sample for sample, energy in zip(samples, expected, strict=True) if energy < math.inf]
    model = ebmdsl.compile(source=source, dtype="float64")
    assert [energy < math.inf for energy in model.energy(samples)] == [energy < math.inf for energy in expected]
    assert model.free_energy(possible).tolist() == pytest.approx([energy for energy in expected if energy < math.inf])
    assert model.check_gradients(possible, "softmin(E over all)")["w"] < 1e-5
