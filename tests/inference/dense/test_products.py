"""Products of arrays, however they are written, against the plan for any graph, which enumeration checks."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.inference.dense import by_sizes, listing
from tests.support.dense import compile_as
from tests.support.enumeration import assert_inference, randomise

BITS = "input x : real[2]\noutput v[4] : 2\nlatent h[3] : 2\nparam W[4, 3]\nparam a[4]\nparam b[3]\n"
BIASES = "\nfactor biases: -dot(a, v) - dot(b, h)"
MODELS = {
    "matrix": BITS + "factor pairs: -(v @ W @ h)" + BIASES,
    "loops, with inputs": BITS
    + """param U[3, 2]
factor pairs for j in 3, i in 4: h[j] * W[i, j] * v[i] / 2
factor own for j in 3: h[j] * (dot(U[j], x) + b[j]) + x[0] * a[0]""",
    "centred, and gated by an input": BITS
    + "factor pairs for i in 4, j in 3: x[0] * (v[i] - a[i]) * W[i, j] * (2 * h[j] - 1)",
    "factored": BITS
    + "param V[3, 2]\nparam U[4, 2]\nfactor pairs for f in 2: dot(v, U[:, f]) * dot(h, V[:, f])"
    + BIASES,
    "some of the pairs": BITS + "factor pairs for i in 3, j in 3 where i != j: W[i, j] * v[i + 1] * h[2 - j]" + BIASES,
    "spins, with the diagonal": """domain Spin = {-1, +1}
input x : real[2]
output v[4] : Spin
param J[4, 4]
factor pairs: v @ J @ v
factor own for i in 4: x[i % 2] * v[i]""",
    "potts": """input x : real[2]
output v[4] : 5
param J[4, 4, 5, 5]
param a[4, 5]
factor own for i in 4: a[i, v[i]]
factor pairs for i in 4, j in i: J[i, j, v[i], v[j]]""",
    "tables with a diagonal, for each sample": """input x : real[2]
output v[4] : 3
param J[4, 4, 3, 3]
factor pairs for i in 4, j in 4: J[i, j, v[i], v[j]] * x[(i + j) % 2]""",
    "a kernel times tables of labels": """input x : real[2]
output v[4] : 3
param J[4, 4]
factor same for i in 4, j in 4 where i < j: J[i, j] * (v[i] == v[j])
factor rising for i in 4, j in 4: J[j, i] * x[1] if v[i] <= v[j] else 0
factor ordered for i in 4, j in 4: J[j, i] * (v[i] <= v[j])""",
    "categorical on both sides, and a ragged input": """size T
input x[T] : real
output v[4] : 3
latent h[2] : 4
param W[2, 4, 3, 4]
param b[4]
factor pairs for j in 2, i in 4: W[j, i, v[i], h[j]]
factor late for t in T: b[h[t % 2]] * x[t]
factor pooled for j in 2, t in T: b[j] * h[j] * x[t] ** 2""",
    "layers": BITS + "latent g[2] : 2\nparam V[3, 2]\nfactor pairs: v @ W @ h + h @ V @ g" + BIASES,
    "layers in one array": """input x : real[2]
output v[4] : 2
latent h[3, 2] : 2
param W[4, 2]
param V[2, 2, 2]
factor first: v @ W @ h[0]
factor later for n in 2: h[n] @ V[n] @ h[n + 1]""",
    "forbidden values and pairs": BITS
    + "factor pairs: v @ W @ h\nforbid both for j in 2: v[j] == 1 and h[j] == 1\nforbid off: h[2] == 0",
}
SAMPLES = [
    {"x": [0.3, -1.2], "v": [0, 1, 1, 0]},
    {"x": [1.1, 0.4], "v": [1, 1, 0, 1]},
    {"x": [-0.5, 0.2], "v": [0, None, 1, None]},
    {"x": [0.6, -0.3], "v": [{0, 1}, 0, 0, 1]},
]
LOSSES = ["nll(0.7)", "structured_hinge()", "softmin(2 * E over wrong)"]


def _samples(name):
    if "Spin" not in MODELS[name]:
        return SAMPLES
    spins = [[-1, 1, 1, -1], [1, 1, -1, 1], [-1, None, 1, None], [{-1, 1}, -1, -1, 1]]
    return [sample | {"v": labels} for sample, labels in zip(SAMPLES, spins, strict=True)]


def _compiled(structure, name, backend="c"):
    model = compile_as(structure, MODELS[name], backend=backend, dtype="float64")
    randomise(model)
    return model


@functools.cache
def _expected(name):
    return _results(_compiled("graph", name), _samples(name))


def _results(model, samples):
    found = {}
    for loss, chosen in [*((loss, samples) for loss in LOSSES), ("pseudo_likelihood(0.7)", samples[:2])]:
        value, gradients = model.loss_and_grad(chosen, loss, inputs=["x"])
        found |= {loss: value} | {(loss, name): gradient for name, gradient in gradients.items()}
    for clamp in (False, True):
        found["free energy", clamp] = model.free_energy(samples, 0.7, clamp)
        found["minimum", clamp] = [answer.energy for answer in model.predict(samples, clamp, "min")]
        for name in model.marginals(samples[:1])[0]:
            found[name, clamp] = [marginals[name] for marginals in model.marginals(samples, 0.7, clamp)]
    found["best"] = [[answer.energy for answer in answers] for answers in model.nbest(samples, 3, latents="sum")]
    return found


def _assert_same(model, name):
    found = _results(model, _samples(name))
    for key, expected in _expected(name).items():
        assert_allclose(found[key], expected, rtol=1e-9, atol=1e-9, err_msg=str(key))


@pytest.mark.parametrize("name", MODELS)
def test_any_way_of_writing_products(name):
    _assert_same(_compiled("dense", name), name)


@pytest.mark.parametrize("name", ["centred, and gated by an input", "potts", "spins, with the diagonal"])
def test_on_cuda(name, cuda):
    _assert_same(_compiled("dense", name, "cuda"), name)


def test_generated_loops_fill_the_arrays(generated):
    model = _compiled("dense", "potts")
    value, gradients = model.loss_and_grad(SAMPLES[:2], "pseudo_likelihood(0.7)")
    assert_allclose(value, _expected("potts")["pseudo_likelihood(0.7)"])
    assert_allclose(gradients["J"], _expected("potts")["pseudo_likelihood(0.7)", "J"], atol=1e-12)


def test_listing_a_sample_at_a_time(monkeypatch):
    monkeypatch.setattr(listing, "_CHUNK_ENTRIES", 1)
    _assert_same(_compiled("dense", "loops, with inputs", "numpy"), "loops, with inputs")


def test_against_enumeration():
    model = compile_as("dense", MODELS["matrix"].replace("latent", "output"), dtype="float64")
    W, a, b = randomise(model).values()
    variables = {"v": ((4,), [0, 1]), "h": ((3,), [0, 1])}
    assert_inference(model, {"x": [0, 0]}, variables, lambda c: -(c["v"] @ W @ c["h"]) - a @ c["v"] - b @ c["h"])


@pytest.mark.parametrize(
    ("factor", "structure"),
    [
        ("for i in N, j in i: J[i, j] * s[i] * s[j]", "dense"),
        (": dot(J[0], s) ** 2", "dense"),
        (": dot(s @ J, s @ x)", "dense"),
        ("for i in N, j in N where abs(i - j) == 1: J[i, j] * s[i] * s[j]", "graph"),
        ("for i in N, j in i where x[i, j] > 0: J[i, j] * s[i] * s[j]", "graph"),
        ("for i in N, j in i: inf if s[i] == s[j] else 0", "graph"),
        ("for i in 20, j in i: J[i, j] * s[i] * s[j]", "graph"),
        ("for i in N: J[i, 0] * s[i - 1] * s[i]", "chain"),
    ],
)
def test_which_products_are_dense(factor, structure):
    source = f"const N = 40\ninput x : real[N, N]\noutput s[N] : 2\nparam J[N, N]\nfactor f {factor}"
    assert ebmdsl.compile(source=source).engine.plan.name == structure


SIZED = """size N, M
input x[N] : real[2]
input z[M] : real
output v[N] : 3
latent h[M, 2] : 2
param T[3, 3]
param U[3, 2]
param w
factor own for i in N: dot(U[v[i]], x[i])
factor kernel for i in N, j in i: w * exp(-sqnorm(x[i] - x[j])) * (v[i] != v[j])
factor tables for i in N, j in N where i != j: T[v[i], v[j]] / N
factor hidden for k in 2, j in M, i in N: x[i, k] * z[j] * v[i] * h[j, k]"""


@pytest.mark.parametrize("generates", ["never", "always"])
def test_large_samples_of_any_sizes_get_matrices(monkeypatch, generates):
    random = np.random.default_rng(0)
    samples = [
        {"x": random.normal(size=(n, 2)), "z": random.normal(size=m), "v": random.integers(3, size=n)}
        for n, m in [(4, 2), (4, 2), (1, 1), (2, 0), (5, 1), (4, 2)]
    ]

    def results(model):
        randomise(model)
        found = [model.free_energy(samples, clamp=True)]
        for loss in ["pseudo_likelihood()", *(["nll()"] if generates == "never" else [])]:
            value, gradients = model.loss_and_grad(samples, loss, inputs=["x"])
            found += [value, *gradients.values()]
        return found

    expected = results(compile_as("graph", SIZED, dtype="float64", backend="numpy"))
    monkeypatch.setattr(by_sizes, "FEWEST_ENTRIES", 100)
    monkeypatch.setenv("EBMDSL_GENERATE", generates)
    model = ebmdsl.compile(source=SIZED, dtype="float64", threads=1)
    blocks = model.engine.prepare(model.read(samples), uses_labels=False).blocks
    assert [(b.plan.name, b.batch.count) for b in blocks] == [("dense", 2), ("graph", 2), ("dense", 1), ("dense", 1)]
    assert "gets the dense plan instead" in model.plan
    for found, value in zip(results(model), expected, strict=True):
        assert_allclose(found, value, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("factor", "is_dense"),
    [
        ("for i in N, j in i + 1: J[i, j] * s[i] * s[j]", True),
        (": s @ J @ s", True),
        ("for i in N, j in N where abs(i - j) < 30: J[i, j] * s[i] * s[j]", False),
        ("for i in N, j in i where J[i, j] > 0: s[i] * s[j]", False),
        ("for i in N, j in i + 2: J[i, j] * s[i] * s[j]", False),
    ],
)
def test_which_products_over_sizes_are_dense(factor, is_dense):
    model = ebmdsl.compile(source=f"size N\ninput J[N, N] : real\noutput s[N] : 2\nfactor f {factor}")
    assert (model.engine.plan.by_sizes is not None) == is_dense


def test_labels_that_training_will_find():
    source = "domain L = auto\noutput s[40] : L\nparam J[40, 40, L, L]\nfactor f for i in 40, j in i: "
    model = ebmdsl.compile(source=source + "J[i, j, s[i], s[j]]\nloss pseudo_likelihood()")
    assert "a matrix of 400 x 400 within s" in model.plan
    model.fit({"s": [["a", "b"] * 20, ["b", "c"] * 20]}, epochs=2)
    assert "a matrix of 120 x 120 within s" in model.plan


def test_an_energy_that_is_no_number_names_its_rule():
    model = _compiled("dense", "matrix")
    model.params["W"] = np.full((4, 3), np.inf)
    with pytest.raises(ebmdsl.NumericError, match=r"sample 0.*factor 'pairs'.* gives NaN"):
        model.energy(SAMPLES)


def test_a_read_out_of_range_is_an_error():
    model = compile_as("dense", BITS + "factor pairs for i in 4, j in 3: W[i, j] * x[j] * v[i] * h[j]")
    with pytest.raises(ebmdsl.DataError, match="is 2, outside an axis of length 2"):
        model.energy(SAMPLES)


def test_explaining_and_exporting_list_the_pairs(tmp_path):
    dense, graph = (_compiled(structure, "matrix") for structure in ("dense", "graph"))
    assert str(dense.explain(SAMPLES)) == str(graph.explain(SAMPLES))
    for name, model in (("dense", dense), ("graph", graph)):
        model.export(SAMPLES, tmp_path / f"{name}.uai")
    assert (tmp_path / "dense.uai").read_text() == (tmp_path / "graph.uai").read_text()
