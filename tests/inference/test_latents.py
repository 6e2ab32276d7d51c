"""Answers treat latents as the trained loss did, where the model's structure makes that exact and cheap."""

import importlib
import itertools
import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ebmdsl
from tests.support.commands import run_ebmdsl
from tests.support.enumeration import configurations, randomise, softmin
from tests.support.paths import MODELS

# One value of z is best for y = 0, but the many values that suit y = 1 outweigh it.
CROWD = """
input x : real
output y : 2
latent z : 20
param w = 1
factor f: w * x if y == 1 else 30 * (z != 0)
loss nll()
"""
CROWD_DATA = [{"x": 1, "y": 1}]
CROWD_LATTICE = """
size T
input x[T] : real
output y : 2
param w = 1
lattice path for t in T, s in 5 from (0, :) to (T-1, :):
  node: w * x[t] if y == 1 else 30 * (s != 0)
  arc (t-1, :)
loss nll()
"""
CHAIN = "size T\ninput x[T] : real\nparam A[3, 3]\nloss nll()\n"
HIDDEN_CHAIN = CHAIN + "latent z[T] : 3\nfactor move for t in T: A[z[t-1], z[t]] * x[t]\n"
MIXTURES = CHAIN + "output y[T] : 3\nlatent z[T] : 3\nparam B[3, 3]\nfactor emit for t in T: B[y[t], z[t]] * x[t]\n"
STRUCTURES = {
    "a class over a hidden chain": ("sum", HIDDEN_CHAIN + "output y : 3\nfactor f for t in T: A[y, z[t]]"),
    "a chain of mixtures": ("sum", MIXTURES + "factor link for t in T: A[y[t-1], y[t]]"),
    "links that the data picks": ("sum", MIXTURES + "factor link for t in T where x[t] < 0: A[y[t-1], y[t]]"),
    "a bag of instances": ("sum", CHAIN + "output y : 2\nlatent z[T] : 2\nforbid f: y != (sum(z) > 0)"),
    "tags over a hidden chain": ("min", HIDDEN_CHAIN + "output y[T] : 3\nfactor f for t in T: A[y[t], z[t]]"),
    "the same, where the data says": (
        "min",
        HIDDEN_CHAIN + "output y[T] : 3\nfactor f for t in T where x[t] < 0: A[y[t], z[t]]",
    ),
    "one latent for all tags": ("min", CHAIN + "output y[T] : 3\nlatent z : 3\nfactor f for t in T: A[y[t], z]"),
    "a hidden grid": (
        "min",
        "size H\noutput y : 2\nlatent z[H, H] : 2\nparam A[2, 2]\nloss nll()\n"
        "factor f for i in H, j in H: A[z[i-1, j], z[i, j]] + A[z[i, j-1], z[i, j]] * y",
    ),
    "a graph that the data brings": (
        "min",
        CHAIN + "input to[T] : T\noutput y : 3\nlatent z[T] : 3\nfactor f for t in T: A[z[t], z[to[t]]] * y",
    ),
    "no output": ("min", HIDDEN_CHAIN),
    "a class over a lattice": ("sum", CROWD_LATTICE),
    "a sequence over a lattice": ("min", (MODELS / "ctc.ebm").read_text()),
}


def crowd(**options):
    return ebmdsl.compile(source=CROWD, **options)


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")
def test_the_structure_decides(name):
    way, source = STRUCTURES[name]
    model = ebmdsl.compile(source=source)
    assert model.latents == way
    assert f"Latents: {'summed out' if way == 'sum' else 'minimised'}" in model.plan


@pytest.mark.parametrize(
    ("loss", "beta"),
    [
        ("nll(beta = 0.5)", 0.5),
        ("softmax_margin()", 1),
        ("softmin(2 * E over truth) - softmin(2 * E over all)", 2),
        ("contrastive_divergence()", 1),
        ("hinge()", math.inf),
        ("right - softmin(E over all)", math.inf),
    ],
)
def test_the_trained_loss_decides(loss, beta):
    model = crowd()
    model.fit(CROWD_DATA, loss=loss, epochs=0)
    energies = [softmin([0] + [30] * 19, beta), softmin([1] * 20, beta)]
    for own in (model, pickle.loads(pickle.dumps(model))):
        assert own.predict(CROWD_DATA)[0].energy == pytest.approx(min(energies), abs=1e-5)
    model.fit(CROWD_DATA, epochs=0)
    assert model.predict(CROWD_DATA)[0].energy == pytest.approx(1 - math.log(20))


def test_approximate_inference_minimises():
    model = crowd(inference="local")
    assert model.latents == "min" and "by 'local' would be approximate" in model.plan


@pytest.mark.parametrize(("source", "x"), [(CROWD, 1), (CROWD_LATTICE, [1, 1])], ids=["graph", "lattice"])
def test_every_query_shares_the_choice(source, x, tmp_path):
    model, data = ebmdsl.compile(source=source), [{"x": x, "y": 1}]

    def answers(**latents):
        return {
            model.predict(data, **latents)[0]["y"],
            model.nbest(data, 2, **latents)[0][0]["y"],
            model.decide(data, 0.1, **latents)[0]["y"],
            model.rank(data, [[0, 1]], **latents)[0][0][0],
            int(model.detect(data, 0, **latents)[0]),
            int(model.evaluate(data, **latents)["accuracy"]),
            model.explain(data, **latents)["prediction"]["values"]["y"],
        }

    def drawn_and_validated():
        text = model.render(
            tmp_path / "answer.svg", "lattice" if "lattice" in source else "unrolled", data=data, answer=True
        ).read_text()
        history = pickle.loads(pickle.dumps(model)).fit(data, data, epochs=1, learning_rate=1e-6, optimizer="sgd")
        return "summed" in text, history[0]["valid"]["accuracy"]

    assert answers() == {1} and answers(latents="min") == {0} and drawn_and_validated() == (True, 1)
    model.latents = "min"
    assert answers() == {0} and answers(latents="sum") == {1} and drawn_and_validated() == (False, 0)
    with pytest.raises(ebmdsl.UsageError, match="way to treat latents"):
        model.latents = "mean"


def test_explain_adds_up_to_the_free_energy():
    report = crowd().explain(CROWD_DATA)
    assert [row["prediction"] for row in report["factors"]] == pytest.approx([1, -math.log(20)])
    assert report["prediction"]["energy"] == pytest.approx(1 - math.log(20))


def test_files_packages_and_commands_keep_the_choice(tmp_path, monkeypatch):
    model = crowd()
    model.fit(CROWD_DATA, loss="nll(beta = 0.5)", epochs=0)
    model.save(tmp_path / "m.safetensors")
    model.write_package(tmp_path / "crowd_package")
    monkeypatch.syspath_prepend(tmp_path)
    expected = 1 - 2 * math.log(20)
    for own in (ebmdsl.load(tmp_path / "m.safetensors"), importlib.import_module("crowd_package")):
        assert own.predict(CROWD_DATA)[0].energy == pytest.approx(expected)
    (tmp_path / "d.jsonl").write_text(json.dumps(CROWD_DATA[0]))
    for option, label in (("", 1), ("--latents min", 0)):
        answer = json.loads(
            run_ebmdsl(f"predict m.safetensors --data d.jsonl --json --nbest 2 {option}", tmp_path).stdout
        )
        figures = json.loads(run_ebmdsl(f"eval m.safetensors --data d.jsonl --json {option}", tmp_path).stdout)
        assert answer["y"] == answer["nbest"][0]["y"] == figures["accuracy"] == label


RANKED = """
size T
input x[T] : real
output y[T] : 2
output c : 2
latent z[T] : 2
param A[2, 2]
param B[2, 2, 2]
param C[2, 2]
factor link for t in T: A[y[t-1], y[t]] + C[z[t-1], z[t]]
factor emit for t in T: B[c, y[t], z[t]] * x[t]
forbid rule: y[0] == 1 and c == 1
loss nll(beta = 0.7)
"""


def free_energies(params, x, beta):
    """Of each setting of the outputs, and the best latents for it."""
    A, B, C, found = params["A"], params["B"], params["C"], {}
    for own in configurations({"y": ([len(x)], range(2)), "c": ([], range(2)), "z": ([len(x)], range(2))}):
        y, c, z = own.values()
        links = sum(A[y[t - 1], y[t]] + C[z[t - 1], z[t]] for t in range(1, len(x)))
        if not (y[0] and c):
            found.setdefault((*y, c), {})[*z,] = links + sum(B[c, y[t], z[t]] * x[t] for t in range(len(x)))
    return {key: (softmin(list(own.values()), beta), list(min(own, key=own.get))) for key, own in found.items()}


def assert_ranked(model, seed, count, exact=True):
    params = {name: np.array(own.tolist()) for name, own in randomise(model, seed).items()}
    random = np.random.default_rng(seed)
    data = [{"x": random.normal(size=length)} for length in (3, 1, 2)]
    for sample, answers in zip(data, model.nbest(data, count, latents="sum"), strict=True):
        expected, keys = free_energies(params, sample["x"], 0.7), [(*own["y"], own["c"]) for own in answers]
        assert len(set(keys)) == len(keys) == min(count, len(expected))
        assert [own.energy for own in answers] == pytest.approx([expected[key][0] for key in keys], abs=1e-4)
        assert all(own.exact == exact for own in answers)
        if exact:
            assert keys == sorted(expected, key=expected.get)[:count]
            assert [own["z"] for own in answers] == [expected[key][1] for key in keys]


def test_nbest_by_free_energy_is_that_of_enumeration(any_backend):
    assert_ranked(ebmdsl.compile(source=RANKED, backend=any_backend), 0, 7)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.integers(1, 13))
def test_nbest_by_free_energy_on_random_tables(seed, count):
    assert_ranked(ebmdsl.compile(source=RANKED, dtype="float64"), seed, count)


def test_nbest_by_free_energy_says_when_it_is_approximate():
    assert_ranked(ebmdsl.compile(source=RANKED, inference="trws"), 0, 3, exact=False)


def test_nbest_of_a_lattice_ranks_answers_far_below_the_best(any_backend):
    source = """
        size T
        input x[T] : real
        input price : real[4]
        output y : 4
        latent z : 2
        lattice path for t in T, s in 2 from (0, :) to (T-1, :):
          node: x[t] * s * (y + z)
          arc (t-1, :)
        factor f: price[y]
        forbid short: T < 2 and y > 1
        loss nll()
    """
    model = ebmdsl.compile(source=source, backend=any_backend)
    data = [{"x": [0.5, -1], "price": [900, 0, 2000, 400]}, {"x": [1], "price": [3, 0, 0, 0]}]
    for sample, answers, order in zip(data, model.nbest(data, 9), ([1, 3, 0, 2], [1, 0]), strict=True):
        paths = list(itertools.product(range(2), repeat=len(sample["x"])))
        expected = [
            sample["price"][y] + softmin([np.dot(sample["x"], s) * (y + z) for s in paths for z in range(2)])
            for y in order
        ]
        assert [own["y"] for own in answers] == order and all(own.exact for own in answers)
        assert [own.energy for own in answers] == pytest.approx(expected, abs=1e-3)


def test_nbest_and_explain_of_a_sequence_with_its_paths_summed_out(tmp_path):
    model = ebmdsl.compile(MODELS / "ctc.ebm", consts={"symbols": 2})
    data = [{"logits": np.log([[0.6, 0.4]] * 2)}]
    assert model.predict(data)[0]["text"] == []
    (answers,) = model.nbest(data, 3, latents="sum")
    assert [(own["text"], math.exp(-own.energy)) for own in answers] == [
        ([1], pytest.approx(0.64)),
        ([], pytest.approx(0.36)),
    ]
    model.latents = "sum"
    assert model.explain(data)["factors"][-1]["prediction"] == pytest.approx(math.log(0.24 / 0.64))
    assert "text = 1" in model.render(tmp_path / "answer.svg", "lattice", data=data).read_text()
