"""How far each default optimiser ends from the optimum on awkward columns: `python -m benchmarks.scaling [CASE ...]`.

No model has a regularizer, or only a slight one, so its optimum is that on standardised columns. A cell gives the
objective's excess over the least that was found, as a share of that: on raw columns, and (standardised ones).
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import ebmdsl

_SAMPLES = 200
_Draw = Callable[[np.random.Generator, int], Any]
_KINDS: dict[str, _Draw] = {
    "share": lambda random, n: random.random(n),
    "population": lambda random, n: random.lognormal(16, 1, n),
    "price": lambda random, n: np.round(random.lognormal(12.5, 0.5, n), -3),
    "year": lambda random, n: 1.7e9 + 3.15e7 * random.random(n),
    "hour": lambda random, n: 1.7e9 + 3600 * random.random(n),
    "kelvin": lambda random, n: random.normal(295, 3, n),
    "tiny": lambda random, n: random.normal(3e-6, 1e-6, n),
    "constant": lambda random, n: np.full(n, 2024.0),
    "heavy": lambda random, n: 100 * random.pareto(1.5, n),
    "age": lambda random, n: random.integers(18, 90, n).astype(float),
    "pascal": lambda random, n: random.normal(101325, 800, n),
    "rare": lambda random, n: random.lognormal(9, 1, n) * (random.random(n) < 0.1),
}
DATA = [
    "population share",
    "price age",
    "year share",
    "hour share",
    "kelvin pascal",
    "tiny share",
    "tiny population",
    "constant age share",
    "heavy share",
    "rare age",
    "hour year price",
    "population tiny kelvin constant heavy year",
]
_LINEAR = "input x : real[{n}]\noutput y : 2\nparam w[{n}]\nparam b\nfactor f: (1 - 2 * y) * (dot(w, x) + b) / 2\n"
_REGRESSION = "input x : real[{n}]\noutput y : real\nparam w[{n}]\nparam b\nfactor f: (dot(w, x) + b - y) ** 2\n"
_CHAIN = """size T
input x[T] : real[{n}]
output y[T] : 2
param W[2, {n}]
param b[2]
param A[2, 2]
factor emit for t in T: dot(W[y[t]], x[t]) + b[y[t]]
factor link for t in T: A[y[t-1], y[t]]
"""
_NET = "input x : real[{n}]\noutput y : real\nnet G = dense(8) >> tanh >> dense(1)\nfactor f: (G(x)[0] - y) ** 2\n"
# Each has its source, its options, and the loss that judges it.
CASES: dict[str, tuple[str, dict[str, Any], str]] = {
    "lbfgs": (_LINEAR + "loss nll()", {}, "nll()"),
    "owlqn": (_LINEAR + "loss nll()\nregularizer 1e-12 * l1norm(w)", {}, "nll()"),
    "chain": (_CHAIN + "loss nll()", {}, "nll()"),
    "regression": (_REGRESSION + "loss energy_loss()", {}, "energy_loss()"),
    "adam": (_LINEAR + "loss hinge()", {}, "hinge()"),
    "bcfw": (_LINEAR + "loss hinge()\nregularizer 1e-15 * sqnorm(w)", {}, "hinge()"),
    "perceptron": (_LINEAR + "loss perceptron()", {}, "errors"),
    "net": (_NET + "loss energy_loss()", {}, "energy_loss()"),
    "sgd": (_LINEAR + "loss nll()", {"optimizer": "sgd"}, "nll()"),
    "adagrad": (_LINEAR + "loss nll()", {"optimizer": "adagrad"}, "nll()"),
}


def _standardised(x: Any) -> Any:
    return (x - x.mean(0)) / np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)


def _result(case: str, x: Any, y: Any) -> float:
    source, options, judge = CASES[case]
    data = {"x": x.reshape(-1, 5, x.shape[1]), "y": y.reshape(-1, 5)} if case == "chain" else {"x": x, "y": y}
    model = ebmdsl.compile(source=source.format(n=x.shape[1]), threads=1)
    try:
        model.fit(data, **options)
    except ebmdsl.EbmError:
        return np.inf
    exact = ebmdsl.compile(source=source.format(n=x.shape[1]).split("regularizer")[0], dtype="float64")
    exact.params.update(model.params)
    if judge == "errors":
        return 1 - float(exact.evaluate(data)["accuracy"])
    return exact.loss_and_grad(data, judge)[0] / (y.var() if y.dtype == float else 1)


def excess(case: str, number: int) -> tuple[float, float]:
    """On raw and on standardised columns."""
    random = np.random.default_rng(number)
    x = np.column_stack([_KINDS[kind](random, _SAMPLES) for kind in DATA[number].split()])
    score = _standardised(x).clip(-4, 4) @ random.choice([-2, 2], x.shape[1])
    if "real\n" in CASES[case][0]:  # a target with the scale and offset of the first column that varies
        like = x[:, int(np.ptp(x[:, 0]) == 0)]
        plain = _standardised(score + random.normal(0, 0.5, _SAMPLES))
        y = like.mean() + like.std() * plain
    else:
        plain = y = (score + random.logistic(size=_SAMPLES) > 0).astype(int)
    raw, standard = _result(case, x, y), _result(case, _standardised(x), plain)
    best = min(raw, standard, _result("lbfgs", _standardised(x), y) if case in ("sgd", "adagrad") else np.inf)
    return raw / best - 1, standard / best - 1


def main() -> None:
    warnings.simplefilter("ignore")
    cases = sys.argv[1:] or list(CASES)
    print(f"{'':24}", *(f"{case:>18}" for case in cases))
    for number, name in enumerate(DATA):
        cells = ("{:.2g} ({:.2g})".format(*excess(case, number)) for case in cases)
        print(f"{name[:24]:24}", *(f"{cell:>18}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
