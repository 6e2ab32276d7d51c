"""Training does as well on columns of any scale and offset as on standardised ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx

import ebmdsl

VECTOR, SEQUENCE = "input x : real[2]\noutput y : 2\n", "size T\ninput x[T] : real[2]\noutput y[T] : 2\n"
REAL, WEIGHTS = "input x : real[2]\noutput y : real\n", "param W[2, 2]\nparam b[2]\n"
EMIT = "factor emit for t in T: dot(W[y[t]], x[t]) + b[y[t]]\n"
# In each, any affine map of a column of x, or of a real y, can be undone by the parameters.
STRUCTURES = {
    "single variable": VECTOR + WEIGHTS + "factor f: dot(W[y], x) + b[y]\nloss nll()",
    "chain": SEQUENCE + WEIGHTS + EMIT + "param A[2, 2]\nfactor link for t in T: A[y[t-1], y[t]]\nloss nll()",
    "general graph": SEQUENCE
    + WEIGHTS
    + EMIT
    + "param tie\nfactor ring for t in T: tie * (y[t] == y[(t + 1) % T])\nloss nll()",
    "lattice": "size T\ninput x[T] : real[2]\noutput y : sequence[2]\n"
    + WEIGHTS
    + """lattice frames for t in T, k in 2 to (T-1, :):
  node: dot(W[k], x[t]) + b[k]
  start (0, k) emits k
  arc (t-1, j) for j in 2 emits k
loss nll()""",
    "real output": REAL + "param w[2]\nparam b\nfactor f: (dot(w, x) + b - y) ** 2\nloss energy_loss()",
    "net": VECTOR + "net G = dense(4) >> tanh >> dense(2)\nfactor f: G(x)[y]\nloss nll()",
    "net with a real output": REAL + "net G = dense(4) >> tanh >> dense(1)\nfactor f: (G(x)[0] - y) ** 2\nloss right",
}
SPELLINGS = {
    "scalars": VECTOR + "param u\nparam v\nparam b\nfactor f: y * (u * x[0] + x[1] * v + b)\nloss nll()",
    "one array": VECTOR + "param w[3]\nfactor f: w[0] + sum(w[i + 1] * x[i] for i in 2) if y else 0\nloss nll()",
    "transposed": VECTOR + WEIGHTS + "factor f: (x @ W + b)[y]\nloss nll()",
    "factors": VECTOR + WEIGHTS + "factor f for i in 2: W[y, i] * x[i]\nfactor g: b[y]\nloss nll()",
    "chain's factors": SEQUENCE
    + WEIGHTS
    + "factor f for t in T: dot(W[y[t]], x[t])\nfactor g for u in T: b[y[u]]\nloss nll()",
    "let": VECTOR + WEIGHTS + "let c = x / 2\nlet s = W @ c\nfactor f: s[y] * 2 + b[y]\nloss nll()",
    "wider bias": VECTOR + "latent z : 1\nparam W[2, 2]\nparam b[2, 1]\nfactor f: dot(W[y], x) + b[y, z]\nloss nll()",
    "in the loss": REAL + "param w[2]\nparam b\nfactor f: y * y\nloss (dot(w, x) + b - truth.y) ** 2",
    "ragged convolution": SEQUENCE
    + "net G = conv1d(3, 1) >> tanh >> dense(2)\nfactor f for t in T: G(x)[t, y[t]]\nloss nll()",
}
# For these, other columns than those of x are standardised, so only the optimum is the same.
OPTIMA = {
    "centres": VECTOR + "param mu[2, 2]\nfactor f: sqnorm(x - mu[y])\nloss nll()",
    "centres and widths": VECTOR
    + "param mu[2, 2]\nparam r[2]\nparam b[2]\nfactor f: sqnorm((x - mu[y]) * exp(-r)) + b[y]\nloss nll()",
    "squares": VECTOR + WEIGHTS + "param V[2, 2]\nfactor f: dot(W[y] + V[y] * x, x) + b[y]\nloss nll()",
    "pooled": "size T\ninput x[T] : real[2]\noutput y : 2\n"
    + WEIGHTS
    + "factor f for t in T: dot(W[y], x[t]) / T\nfactor g: b[y]\nloss nll()",
    "constant column": VECTOR + "param W[2, 3]\nfactor f: dot(W[y], concat(x, [1]))\nloss nll()",
    "bias in the links": SEQUENCE
    + """param W[2, 2]
param first[2]
param A[2, 2]
factor emit for t in T: dot(W[y[t]], x[t])
factor start: first[y[0]]
factor link for t in T: A[y[t-1], y[t]]
loss nll()""",
    "bias of another form": VECTOR + "param w[2]\nparam b[2]\nfactor f: y * dot(w, x) + b[y]\nloss nll()",
    "column for each label": VECTOR + "param w[2]\nparam b[2]\nfactor f: w[y] * x[y] + b[y]\nloss nll()",
    "deviation": REAL
    + "param w[2]\nparam b\nparam s = 1\nfactor f: (dot(w, x) + b - y) ** 2 / (2 * s ** 2)\nloss nll()",
    "log deviation": REAL + "param w[2]\nparam b\nparam r\nfactor f: ((dot(w, x) + b - y) * exp(-r)) ** 2\nloss nll()",
}
AWKWARD = {"scale": [1e6, 1e-6], "offset": [1e4, -20]}  # the offset is in deviations
units = st.floats(1, 8).map(lambda power: 10**power) | st.floats(-8, -1).map(lambda power: 10**power)
offsets = st.just(0.0) | st.floats(-1e5, 1e5)
pairs = lambda values: st.lists(values, min_size=2, max_size=2)  # noqa: E731


def standard(values):
    return (values - values.mean(0)) / values.std(0)


def samples(source, scale=1.0, offset=0.0, seed=0):
    """Noisy, so that the optimum is finite. A real y has the scale and offset of the first column."""
    random = np.random.default_rng(seed)
    x = standard(random.normal(size=(96, 2)))
    score = x @ [1.5, -1] + random.logistic(size=96)
    x, y = (x + offset) * scale, (score > 0).astype(int)
    if "y : real" in source:
        y = (standard(score) + np.ravel(offset)[0]) * np.ravel(scale)[0]
    if "x[T]" in source:
        x, y = x.reshape(24, 4, 2), y[::4] if "y : 2" in source else y.reshape(24, 4)
    return {"x": x, "y": y}


def outcome(source, scale=1.0, offset=0.0, backend="c", **options):
    """The objective and the predictions, in the units of the standardised data."""
    data, model = samples(source, scale, offset), ebmdsl.compile(source=source, backend=backend)
    objective = model.fit(data, **options)[-1]["objective"]
    if "y : real" not in source:
        return objective, np.array([answer["y"] for answer in model.predict({"x": data["x"]})])
    scale, offset = np.ravel(scale)[0], np.ravel(offset)[0]
    predictions = np.array([answer["y"] for answer in model.predict({"x": data["x"]})]) / scale - offset
    return objective - np.log(scale) if "nll" in source else objective / scale**2, predictions * ("truth" not in source)


def assert_alike(found, expected):
    assert found[0] == approx(expected[0], rel=1e-3)
    assert_allclose(found[1], expected[1], atol=1e-2)


@pytest.mark.parametrize("name", STRUCTURES)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(scale=pairs(units), offset=pairs(offsets))
def test_rescaling_or_shifting_a_column_changes_no_result(name, scale, offset):
    options = {"epochs": 8} if "net" in name else {}
    assert_alike(outcome(STRUCTURES[name], scale, offset, **options), outcome(STRUCTURES[name], **options))


@pytest.mark.parametrize("name", SPELLINGS)
def test_adam_takes_the_same_steps_however_the_model_is_written(name):
    options = {"optimizer": "adam", "epochs": 2, "learning_rate": 0.05}
    assert_alike(outcome(SPELLINGS[name], **AWKWARD, **options), outcome(SPELLINGS[name], **options))


@pytest.mark.parametrize("name", OPTIMA)
@pytest.mark.parametrize("scale", [1, 1e3, 1e-3])
def test_lbfgs_finds_the_same_optimum_however_the_model_is_written(name, scale):
    assert_alike(outcome(OPTIMA[name], [scale, scale], [1e4, -20]), outcome(OPTIMA[name]))
