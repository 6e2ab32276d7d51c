"""Training does as well on columns of any scale and offset as on standardised ones."""

import functools
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx

import ebmdsl
from ebmdsl.learn import stochastic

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
    "beside an embedding": VECTOR
    + "net V = embedding(2)\nnet G = dense(4) >> tanh >> dense(1)\nfactor f: G(concat(V(y), x))[0]\nloss nll()",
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
TAGGER = """size T
input x[T] : features
output y[T] : 2
sparse param W[x, 2]
param A[2, 2]
factor emit for t in T: dot(x[t], W[:, y[t]])
factor link for t in T: A[y[t-1], y[t]]
loss nll()
"""
units = st.floats(1, 8).map(lambda power: 10**power) | st.floats(-8, -1).map(lambda power: 10**power)
offsets = st.just(0.0) | st.floats(-1e5, 1e5)


def standard(values):
    return (values - values.mean(0)) / values.std(0)


def samples(source, scale=1.0, offset=0.0, seed=0):
    """Noisy, so that the optimum is finite. A real y has the scale and offset of the first column."""
    random = np.random.default_rng(seed)
    x = standard(random.normal(size=(96, 2)))
    score = x @ [1.5, -1] + random.logistic(size=96)
    x, y = (x + np.array(offset)) * np.array(scale), (score > 0).astype(int)
    if "y : real" in source:
        y = (standard(score) + np.ravel(offset)[0]) * np.ravel(scale)[0]
    if "x[T]" in source:
        x, y = x.reshape(24, 4, 2), y[::4] if "y : 2" in source else y.reshape(24, 4)
    return {"x": x, "y": y}


def outcome(source, scale=1.0, offset=0.0, **options):
    """The objective and the predictions, in the units of the standardised data."""
    data, model = samples(source, scale, offset), ebmdsl.compile(source=source)
    objective = model.fit(data, **options)[-1]["objective"]
    predictions = np.array([answer["y"] for answer in model.predict({"x": data["x"][:24]})])
    if "y : real" not in source:
        return objective, predictions
    scale, offset = np.ravel(scale)[0], np.ravel(offset)[0]
    objective = objective - np.log(scale) if "nll" in source else objective / scale**2
    return objective, predictions if "truth" in source else predictions / scale - offset


@functools.cache
def standard_outcome(source, **options):
    return outcome(source, **options)


def assert_alike(found, expected):
    assert found[0] == approx(expected[0], rel=1e-3)
    assert_allclose(found[1], expected[1], atol=1e-2)


@pytest.mark.parametrize("name", STRUCTURES)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(scale=st.tuples(units, units), offset=st.tuples(offsets, offsets))
def test_rescaling_or_shifting_a_column_changes_no_result(name, scale, offset):
    options = {"epochs": 4} if "net" in name else {}
    assert_alike(outcome(STRUCTURES[name], scale, offset, **options), standard_outcome(STRUCTURES[name], **options))


@pytest.mark.parametrize("name", SPELLINGS)
def test_adam_takes_the_same_steps_however_the_model_is_written(name):
    options = {"optimizer": "adam", "epochs": 2, "learning_rate": 0.05}
    assert_alike(outcome(SPELLINGS[name], **AWKWARD, **options), outcome(SPELLINGS[name], **options))


@pytest.mark.parametrize("name", OPTIMA)
@pytest.mark.parametrize("scale", [1, 1e3, 1e-3])
def test_lbfgs_finds_the_same_optimum_however_the_model_is_written(name, scale):
    assert_alike(outcome(OPTIMA[name], [scale, scale], [1e4, -20]), standard_outcome(OPTIMA[name]))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd"},
        {"optimizer": "adagrad"},
        {"optimizer": "adam", "average": True},
        {"loss": "perceptron()"},
        {"loss": "mce()"},
        {"optimizer": "lbfgs"},
    ],
    ids=str,
)
@pytest.mark.parametrize("as_features", [False, True])
def test_each_optimiser_takes_the_same_steps(options, as_features, monkeypatch):
    monkeypatch.setattr(stochastic, "_TRIAL_STEPS", 4)
    source = TAGGER if as_features else STRUCTURES["chain"]

    def objectives(**columns):
        data = samples(STRUCTURES["chain"], **columns)
        history = ebmdsl.compile(source=source).fit(featured(data) if as_features else data, epochs=3, **options)
        return [record["objective"] for record in history]

    assert objectives(**AWKWARD) == approx(objectives(), rel=1e-3)


def featured(data):
    def row(values):
        return {"first": values[0], "second": values[1], "bias": 1, f"word{len(next(words))}": 1}

    words = itertools.cycle(["a", "bb", "ccc"])
    return [{"x": list(map(row, x)), "y": y} for x, y in zip(data["x"], data["y"], strict=True)]


def newton(design, labels, decay):
    """The least mean logistic loss plus `decay` times the squares of the weights."""
    sizes = np.abs(design).max(0)
    design, decay, weights = design / sizes, decay / sizes**2, np.zeros(len(sizes))
    for _ in range(50):
        p = 1 / (1 + np.exp(-design @ weights))
        hessian = design.T * (p * (1 - p)) @ design / len(p) + 2 * np.diag(decay)
        weights -= np.linalg.solve(hessian, design.T @ (p - labels) / len(p) + 2 * decay * weights)
    return np.mean(np.logaddexp(0, design @ weights) - labels * (design @ weights)) + decay @ weights**2


BINARY = VECTOR + "param w[2]\nparam b\nfactor f: -y * (dot(w, x) + b)\nloss nll()\n"


@pytest.mark.parametrize("bias_decay", [0, 1e-3])
@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-5), ({"optimizer": "adam", "epochs": 15}, 1e-2)])
@pytest.mark.parametrize("scale", [[1e6, 1e-6], [1e-2, 30]])
def test_the_regularizer_keeps_its_meaning(bias_decay, options, tolerance, scale):
    data = samples(BINARY, scale, [1e3, -20])
    model = ebmdsl.compile(source=BINARY + f"regularizer 1e-3 * sqnorm(w) + {bias_decay} * b * b")
    found = model.fit(data, **options)[-1]["objective"]
    assert found == approx(model.loss_and_grad(data)[0], rel=1e-5)
    best = newton(np.c_[data["x"], np.ones(96)], data["y"], np.array([1e-3, 1e-3, bias_decay]))
    assert found == approx(best, rel=tolerance)


def test_owlqn_keeps_its_zeros_and_finds_the_other_weight():
    data, model = samples(BINARY, **AWKWARD), ebmdsl.compile(source=BINARY + "regularizer 1e-3 * l1norm(w)")
    model.params["w"] = [0, 3]
    found = model.fit(data)[-1]["objective"]
    assert model.params["w"][1] == 0
    assert found == approx(newton(np.c_[data["x"][:, 0], np.ones(96)], data["y"], 0), rel=1e-5)


@pytest.mark.parametrize("scale", [[1e6, 1e3], [50, 1]])
def test_the_default_dual_gets_as_low_as_on_standardised_columns(scale):
    def hinge(*columns, decay):
        model, data = ebmdsl.compile(source=BINARY + f"regularizer sqnorm(w * {decay})"), samples(BINARY, *columns)
        last = model.fit(data, loss="hinge()")[-1]
        assert last["optimizer"] == "bcfw" and last["objective"] == approx(model.loss_and_grad(data, "hinge()")[0])
        return last["objective"]

    assert hinge(scale, [1e4, -20], decay=[0.1 * own for own in scale]) == approx(hinge(decay=0.1), rel=3e-3)


def test_a_convolution_takes_the_same_steps_on_any_colours():
    source = """input x : real[6, 6, 2]
output y : 2
net G = conv2d(4, 1) >> relu >> pool(2) >> conv2d(3, 2, padding = "valid") >> relu >> dense(2)
factor f: G(x)[y]
loss nll()"""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(64, 6, 6, 2)), random.integers(2, size=64)

    def objective(scale, offset):
        history = ebmdsl.compile(source=source).fit({"x": (x + offset) * scale, "y": y}, epochs=3, learning_rate=0.01)
        return history[-1]["objective"]

    assert objective([255, 1e-4], [3, 100]) == approx(objective([1e5, 9], [-1e3, 0]), rel=1e-3)
    assert objective([255, 1e-4], [3, 100]) == approx(objective(1, 0), rel=0.05)


def test_a_padded_convolution_learns_from_one_channel_far_from_0():
    source = "input x : real[8]\noutput y : 2\nnet G = conv1d(6, 3) >> relu >> dense(2)\nfactor f: G(x)[y]\nloss nll()"
    x = np.random.default_rng(0).normal(size=(100, 8))
    data = {"x": 101325 + 300 * x, "y": (x[:, 2] > x[:, 5]).astype(int)}
    assert ebmdsl.compile(source=source).fit(data, epochs=15, learning_rate=0.03)[-1]["objective"] < 0.2


def test_the_padding_does_not_hide_a_neighbour():
    source = SEQUENCE + "net G = conv1d(8, 3) >> relu >> dense(2)\nfactor f for t in T: G(x)[t, y[t]]\nloss nll()"
    x = np.random.default_rng(0).normal(size=(20, 20, 2))
    data = {"x": x * [8, 300] + [15, 101325], "y": (np.roll(x[..., 1], 1, axis=1) > 0).astype(int)}
    model = ebmdsl.compile(source=source)
    model.fit(data, epochs=60, learning_rate=0.03)
    assert model.evaluate(data)["accuracy"] > 0.9


def test_an_offset_that_every_label_shares_does_not_hide_a_price():
    source = "input x : real[2]\noutput y : 2\nparam w\nfactor f: w * x[y]\nloss nll()"
    options = {"optimizer": "adam", "epochs": 10, "learning_rate": 0.1}
    assert outcome(source, 1e4, 1e3, **options)[0] == approx(outcome(source)[0], rel=1e-2)


@pytest.mark.parametrize("name", ["centres and widths", "squares", "constant column", "deviation", "log deviation"])
def test_adam_reaches_the_optimum_however_the_model_is_written(name):
    options = {"optimizer": "adam", "epochs": 40, "learning_rate": 0.1, "batch_size": 48}
    found, expected = outcome(OPTIMA[name], [1e3, 1e3], [1e4, -20], **options), outcome(OPTIMA[name], **options)
    assert found[0] < expected[0] + 0.01


@pytest.mark.parametrize(("last", "scale"), [("relu", 1e5), ("relu", 1e-5), ("softplus", 1e5)])
def test_a_net_that_ends_in_a_rectifier_reaches_its_target(last, scale):
    source = STRUCTURES["net with a real output"].replace("dense(1)", f"dense(1) >> {last}")
    history = ebmdsl.compile(source=source).fit(samples(source, scale, 10), epochs=10, learning_rate=0.03)
    assert history[-1]["objective"] < 0.7 * scale**2  # the mean alone gets 1


def test_whole_numbers_are_columns_too():
    source = STRUCTURES["single variable"]
    data = samples(source, 10, 0)
    whole = data | {"x": data["x"].round().astype(int) + 1_700_000_000}
    found = ebmdsl.compile(source=source.replace("real", "int")).fit(whole)[-1]["objective"]
    assert found == approx(
        ebmdsl.compile(source=source).fit(data | {"x": data["x"].round()})[-1]["objective"], rel=1e-5
    )


@pytest.mark.parametrize("scale", [1e-42, 1e-200])
def test_a_column_too_small_for_any_weight_does_no_harm(scale):
    source = STRUCTURES["single variable"]
    assert outcome(source, [1e-3, scale])[0] == approx(outcome(source, [1, 0])[0], rel=1e-5)


def test_a_learned_gain_before_a_net_does_not_hide_its_columns():
    source = STRUCTURES["net"].replace("G(x)", "G(s * x)") + "\nparam s[2] = 1"
    options = {"epochs": 8, "learning_rate": 0.03}
    assert outcome(source, **AWKWARD, **options)[0] == approx(outcome(source, **options)[0], rel=0.05)


def test_a_start_that_is_the_optimum_counts_as_an_epoch():
    model = ebmdsl.compile(source="output y : real\nparam m\nfactor f: (y - m) ** 2\nloss right")
    assert [record["objective"] for record in model.fit({"y": [299, 301]})] == [1] and model.params["m"] == 300


def test_centres_move_to_their_data_at_any_scale():
    source = VECTOR + "param mu[2, 2]\nfactor f: sqnorm(x - mu[y])\nloss energy_loss()"
    data, model = samples(source, **AWKWARD), ebmdsl.compile(source=source)
    model.fit(data, optimizer="adam", epochs=20, learning_rate=0.1, batch_size=96)
    means = np.array([data["x"][data["y"] == label].mean(0) for label in range(2)])
    assert_allclose((model.params["mu"] - means) / AWKWARD["scale"], 0, atol=0.15)


@pytest.mark.parametrize("options", [{}, {"optimizer": "sgd", "epochs": 8}], ids=str)
@pytest.mark.parametrize("factors", ["sqnorm(m - y)", "(m[0] - y[0]) ** 2 / 1e9 + 3 * (m[1] - y[1]) ** 2"])
def test_a_small_target_is_fitted_beside_a_large_one(options, factors):
    source = f"input x : real[2]\noutput y : real[2]\n{WEIGHTS}let m = W @ x + b\nfactor f: {factors}\nloss right"
    model, x = ebmdsl.compile(source=source), samples(source)["x"]
    model.fit({"x": x, "y": x * [1e5, 0.5] + [1e6, 0]}, **options)
    assert np.diag(model.params["W"]) == approx([1e5, 0.5], rel=1e-2)


def test_a_start_that_suits_the_data_stays_and_so_does_a_trained_one():
    source = REAL + "param w[2]\nparam b = {}\nfactor f: (dot(w, x) + b - y) ** 2\nloss energy_loss()"
    data, slowly = samples(source, 10, 30), {"optimizer": "adam", "learning_rate": 1e-4, "epochs": 1, "batch_size": 96}
    for written, start in ((290, 290), (0, 300), (0.5, 305)):
        model = ebmdsl.compile(source=source.format(written))
        model.fit(data, epochs=0)
        assert model.params["b"] == written
        model.fit(data, **slowly)
        assert model.params["b"] == approx(start, abs=0.01)
    trained = model.fit(data)[-1]["objective"]
    assert model.fit(data, **slowly)[-1]["objective"] == approx(trained, rel=1e-4)


@pytest.mark.parametrize("frozen", ["w", "b"])
@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "adam", "learning_rate": 0.1}, {"loss": "perceptron()"}], ids=str
)
def test_a_frozen_parameter_stays(frozen, options):
    model = ebmdsl.compile(source=BINARY)
    model.fit(samples(BINARY, **AWKWARD), freeze=frozen, epochs=2, **options)
    assert [name for name, values in model.params.items() if not values.any()] == [frozen]


def test_missing_targets_and_samples_without_weight_do_not_set_the_scale():
    source = STRUCTURES["net with a real output"].replace("real\n", "real[2]\n").replace("dense(1)", "dense(2)")
    source = source.replace("(G(x)[0] - y) ** 2", "sqnorm(G(x) - y)")
    x = samples(source, **AWKWARD)["x"]
    y, weights = 300 + standard(x), np.arange(96) > 0
    x[0], y[1, 0] = 1e15, np.nan
    history = ebmdsl.compile(source=source).fit({"x": x, "y": y}, weights=1.0 * weights, epochs=15, learning_rate=0.03)
    assert history[-1]["objective"] < 0.2


RUNS = [{}, {"optimizer": "adam", "learning_rate": 0.1}, {"loss": "structured_hinge()", "optimizer": "bcfw"}]
DECAYED = STRUCTURES["chain"] + "\nregularizer 1e-3 * (sqnorm(W) + sqnorm(A))"


@pytest.mark.parametrize("options", RUNS, ids=str)
@pytest.mark.parametrize("as_features", [False, True])
def test_a_device_takes_the_same_steps(options, as_features, cuda):
    data = {name: own[:4] for name, own in samples(DECAYED, **AWKWARD).items()}
    source, data = (TAGGER + "regularizer 1e-3 * sqnorm(W)", featured(data)) if as_features else (DECAYED, data)
    found, expected = (
        ebmdsl.compile(source=source, backend=name).fit(data, epochs=2, **options) for name in ("cuda", "c")
    )
    assert found[-1]["objective"] == approx(expected[-1]["objective"], rel=1e-6)


@pytest.mark.parametrize(
    ("source", "options", "epoch"),
    [
        *((DECAYED, own | {"epochs": 4}, 2) for own in RUNS),
        (STRUCTURES["net with a real output"], {"epochs": 4}, 2),
        (OPTIMA["bias of another form"], {}, -2),  # after the whole Hessian has been measured
    ],
)
def test_a_run_resumes_exactly(source, options, epoch, tmp_path):
    data, path = samples(source, 1e3, [1e6, 0]), tmp_path / "run.safetensors"
    whole, resumed = ebmdsl.compile(source=source), ebmdsl.compile(source=source)
    history = whole.fit(data, **options)
    stop = history[epoch]["epoch"]
    ebmdsl.compile(source=source).fit(data, checkpoint=path, callback=lambda own: own["epoch"] == stop, **options)
    assert len(resumed.fit(data, checkpoint=path, resume=True, **options)) == len(history)
    assert all(np.array_equal(resumed.params[name], values) for name, values in whole.params.items())


def test_shards_give_the_same_coordinates(tmp_path):
    records = [own | {"y": own["y"].tolist()} for own in featured(samples(DECAYED, **AWKWARD))]
    paths = [tmp_path / f"{number}.jsonl" for number in range(3)]
    for number, path in enumerate(paths):
        path.write_text("\n".join(map(json.dumps, records[8 * number : 8 * number + 8])))
    whole, streamed = ebmdsl.compile(source=TAGGER), ebmdsl.compile(source=TAGGER)
    expected = whole.fit(records, epochs=3)[-1]["objective"]
    assert streamed.fit(streamed.stream(paths), epochs=3)[-1]["objective"] == approx(expected, rel=1e-8)
