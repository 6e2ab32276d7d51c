"""Faults that users have met in other tools of this kind."""

import math
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl

PLAIN = """
domain L = 2
size T
input  e[T] : real[L]
output y[T] : L
param b[L]
param A[L, L]
factor emit for t in T: e[t, y[t]] + b[y[t]]
loss nll()
"""
LINKED = PLAIN + "factor link for t in T: A[y[t-1], y[t]]\n"
NO_SWITCH = PLAIN + "forbid switch for t in T: y[t-1] != y[t]\n"
ODDS = [1 / (1 + math.exp(-1)), 1 / (1 + math.exp(1))]


# A triangle that adds nothing to any energy or free energy, and that no chain can hold.
TRIANGLE = "\nlatent corner[3] : 2\nforbid pin for i in 3: corner[i] + corner[(i + 1) % 3] > 0\n"
BUILDS = [f"{backend} {dtype}" for backend in ("c", "numpy") for dtype in ("float32", "float64")]


@pytest.fixture(params=[*BUILDS, pytest.param("cuda float32", marks=pytest.mark.cuda)])
def build(request):
    backend, dtype = request.param.split()
    if backend == "cuda":
        request.getfixturevalue("cuda")
    return lambda source, **options: ebmdsl.compile(source=source, backend=backend, dtype=dtype, **options)


def random_samples(count, seed=0, longest=6):
    random = np.random.default_rng(seed)
    lengths = random.integers(longest, size=count)
    return [{"e": random.normal(size=(n, 2)), "y": random.integers(2, size=n)} for n in lengths]


def test_large_negative_energies(build):
    assert_allclose(build(LINKED).marginals([{"e": [[-1000, -999]]}])[0]["y"], [ODDS], atol=1e-6)


@pytest.mark.parametrize("source", [PLAIN, LINKED], ids=["no links", "zero links"])
def test_a_long_chain_does_not_drift(build, source):
    model, data = build(source), [{"e": np.tile([10, 11], (10_000, 1))}]
    assert_allclose(model.marginals(data)[0]["y"], np.tile(ODDS, (10_000, 1)), atol=3e-6)
    assert_allclose(model.free_energy(data), 10_000 * (10 - math.log1p(math.exp(-1))), rtol=1e-7)


@pytest.mark.parametrize("scale", [1, 10])
def test_underflow_in_an_entry_is_noticed(build, scale):
    model, data = build(NO_SWITCH), [{"e": scale * np.array([[0, 120]] + [[20, 0]] * 10)}]
    assert_allclose(model.free_energy(data), 120 * scale, rtol=1e-7)
    assert_allclose(model.marginals(data)[0]["y"], [[0, 1]] * 11, atol=1e-6)


def test_the_plan_for_any_graph_keeps_these_numbers_too(build):
    model = build(NO_SWITCH + TRIANGLE)
    data = [{"e": [[-1000, -999]]}, {"e": [[0, 120]] + [[20, 0]] * 10}, {"e": []}]
    assert model.engine.plan.name == "graph"
    assert_allclose(model.free_energy(data), [-1000 + math.log(ODDS[0]), 120, 0], rtol=1e-7)
    large, late, _ = model.marginals(data)
    assert_allclose([*large["y"], *late["y"]], [ODDS] + [[0, 1]] * 11, atol=1e-6)
    model.params["b"] = [0, np.inf]
    for loss in ("nll()", "hinge()"):  # there is no wrong answer
        value, gradients = model.loss_and_grad([{"e": [[1, 0], [1, 0]], "y": [0, 0]}], loss)
        assert_allclose([value, *gradients["b"]], 0, atol=1e-6)
    with pytest.raises(ebmdsl.ImpossibleError, match="sample 1: its labels are forbidden by forbid 'switch'"):
        build(NO_SWITCH + TRIANGLE).fit([{"e": np.zeros((2, 2)), "y": labels} for labels in ([0, 0], [0, 1])])


def test_a_lattice_keeps_these_numbers_too(build):
    model = build("""
        size T
        input e[T] : real[2]
        output text : sequence[2]
        lattice G for t in T, k in 2 to (T - 1, :):
          start (0, c) for c in 2 emits c
          node: e[t, k]
          arc (t - 1, k)
        text = labels(G)
    """)
    data = [{"e": [[-1000, -999]]}, {"e": [[0, 120]] + [[20, 0]] * 10}, {"e": np.tile([10, 10], (500, 1))}]
    assert_allclose(model.free_energy(data), [-1000 + math.log(ODDS[0]), 120, 5000 - math.log(2)], rtol=2e-7)
    assert [answer["text"] for answer in model.predict(data[:2])] == [[0], [1]]


def test_inf_in_a_table_has_marginal_and_gradient_zero(build):
    model = build(LINKED + "factor scaled for t in T: exp(b[0]) * A[y[t-1], y[t]] ** 2")
    model.params["A"] = [[0, np.inf], [0.5, np.inf]]
    data = [{"e": [[1, 0], [1, 0], [1, 0]], "y": [1, 0, 0]}]
    assert list(model.marginals(data)[0]["y"][1:, 1]) == [0, 0]
    for loss in ("nll()", "hinge()", "structured_hinge()", "softmin(E over wrong)"):
        value, gradients = model.loss_and_grad(data, loss)
        assert np.isfinite([value, *gradients["b"], *gradients["A"].flat]).all()
        assert not gradients["A"][:, 1].any()


def test_a_sample_with_every_configuration_forbidden_is_named(build):
    model = build(NO_SWITCH + "forbid same for t in T: y[t-1] == y[t]")
    data = [{"e": [[0, 0]]}, {"e": [[0, 0], [0, 0]]}]
    queries = [model.predict, model.marginals, model.free_energy, model.loss_and_grad]
    for query in [*queries, lambda data: model.nbest(data, 2), lambda data: model.sample(data, 2)]:
        with pytest.raises(
            ebmdsl.ImpossibleError, match="sample 1: every configuration is forbidden by .*switch.*same"
        ):
            query(data)


def test_a_variable_with_no_values_is_named(build):
    with pytest.raises(ebmdsl.ImpossibleError, match="sample 1: .* output 'y' has no value to take: K is 0"):
        build("size K\noutput y : K\nfactor f: y").predict([{"K": 2}, {"K": 0}])


def test_forbidden_labels_are_named_with_their_rule(build):
    model = build(NO_SWITCH)
    data = [{"e": np.zeros((3, 2)), "y": labels} for labels in ([1, 1, 1], [0, 0, 1])]
    message = r"sample 1: its labels are forbidden by forbid 'switch' \(<source>:10\), at y\[1\] and y\[2\]"
    for call in (model.fit, model.loss_and_grad, lambda data: model.predict(data, clamp=True)):
        with pytest.raises(ebmdsl.ImpossibleError, match=message):
            call(data)
    assert list(model.energy(data)) == [0, math.inf] and not model.params["b"].any()
    with pytest.raises(ebmdsl.ImpossibleError, match="forbidden by forbid 'switch'"):
        model.fit([{"e": np.zeros((3, 2)), "y": [0, None, 1]}])
    with pytest.warns(ebmdsl.EbmWarning, match="left out of the loss"):
        assert model.evaluate(data)["loss"] == pytest.approx(math.log(2))


@pytest.mark.parametrize("loss", ["hinge", "log_loss", "lvq2", "mce", "exponential", "square_square", "square_exp"])
def test_no_wrong_answer_means_no_margin_term(build, loss):
    value, gradients = build(PLAIN + "forbid one for t in T: y[t]").loss_and_grad(
        [{"e": [[3, 0]], "y": [0]}], f"{loss}()"
    )
    assert (value, list(gradients["b"])) == ((9, [6, 0]) if loss.startswith("square") else (0, [0, 0]))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_input_that_is_not_finite_is_named(bad, tmp_path):
    np.savez(tmp_path / "d.npz", e=[[0, 0], [0, 0], [0, bad]], lengths=[1, 2])
    with pytest.raises(ebmdsl.DataError, match=r"d.npz: sample 1: input e\[1, 1\] is (NaN|-?inf)"):
        ebmdsl.compile(source=PLAIN).read(tmp_path / "d.npz")


@pytest.mark.parametrize("bad", ["NaN", "Infinity"])
def test_an_input_that_is_not_finite_is_named_in_a_text_file(bad, tmp_path):
    (tmp_path / "d.jsonl").write_text(f'{{"e": [[0, 0]]}}\n{{"e": [[0, {bad}]]}}')
    (tmp_path / "d.csv").write_text(f"e0,e1\n0,0\n\n0,{bad}")
    for name, line in (("d.jsonl", 2), ("d.csv", 4)):
        with pytest.raises(ebmdsl.DataError, match=f"{name}:{line}: sample 1: input '?e"):
            ebmdsl.compile(source=PLAIN).read(tmp_path / name)


def test_an_energy_that_is_nan_is_named(build):
    with pytest.raises(ebmdsl.NumericError, match=r"sample 1: factor 'root' \(<source>:10\) gives NaN"):
        build(PLAIN + "factor root for t in T: sqrt(e[t, y[t]])").predict([{"e": [[1, 1]]}, {"e": [[1, -1]]}])


@pytest.mark.filterwarnings("ignore:.*never negative")
def test_a_loss_that_turns_nan_keeps_the_last_good_parameters(build):
    model, seen = build(PLAIN), []
    with pytest.raises(ebmdsl.NumericError, match=r"keeps the last good parameters, from epoch \d+: .* is NaN"):
        model.fit(
            [{"e": [[0, 0]], "y": [0]}],
            loss="right + 0 * log(3 + right)",
            optimizer="sgd",
            learning_rate=0.4,
            callback=lambda record: seen.append(model.params["b"].copy()),
        )
    assert list(model.params["b"]) == list(seen[-1]) and -3 < seen[-1][0] < -2.5


def test_lengths_zero_and_one(build):
    model, data = build(LINKED), [{"e": [], "y": []}, {"e": [[2, 1]], "y": [0]}]
    assert [(answer["y"], answer.energy) for answer in model.predict(data)] == [([], 0), ([1], 1)]
    assert [len(answers) for answers in model.nbest(data, 5)] == [1, 2]
    assert model.sample(data[:1], 2) == [[{"y": []}] * 2] and model.marginals(data[:1])[0]["y"].shape == (0, 2)
    assert model.loss_and_grad(data, "hinge()")[0] == 1 and model.loss_and_grad(data[:1])[0] == 0


def test_a_graph_in_pieces_with_a_variable_of_one_value(build):
    model = build(LINKED + "output one : 1\noutput z[T] : 3\nfactor same for t in T: z[t-1] != z[t]")
    data = [{"e": np.zeros((2, 2)), "y": [0, 0], "z": [0, 1], "one": 0}]
    assert_allclose(model.free_energy(data), -math.log(4 * (3 + 6 / math.e)), rtol=1e-6)
    wrong = model.loss_and_grad(data, "softmin(E over wrong)")[0]
    assert wrong == pytest.approx(-math.log(4 * (3 + 6 / math.e) - 1 / math.e), rel=1e-6)
    assert model.marginals(data)[0]["one"] == pytest.approx([1])


def test_a_sample_has_the_same_answer_alone_and_among_others(build):
    model, data = build(LINKED), random_samples(9)
    model.params["A"] = [[0.3, -1], [2, 0]]
    assert model.predict(data) == [model.predict([sample])[0] for sample in data]
    for loss in ("nll()", "log_loss()"):
        alone = [model.loss_and_grad([sample], loss)[1]["A"] for sample in data]
        assert_allclose(model.loss_and_grad(data, loss)[1]["A"], np.mean(alone, axis=0), atol=1e-6)


def test_threads_and_blocks_change_no_answer(dtype):
    data = random_samples(1000, longest=200)
    one, five = (ebmdsl.compile(source=LINKED, dtype=dtype, threads=threads) for threads in (1, 5))
    one.params["A"] = five.params["A"] = [[0.3, -1], [2, 0]]
    packed = five.read(data)
    assert five.predict(packed) == one.predict(data) and len(packed.prepared.blocks) >= 5
    assert five.sample(packed, 1) == one.sample(data, 1)
    found, expected = (model.loss_and_grad(packed, inputs=["e"])[1] for model in (five, one))
    for name in expected:
        assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-7)


def test_ties_give_one_consistent_answer(build):
    model = build("output a : 2\noutput b : 2\nforbid same: a == b")
    assert model.predict([{}] * 3) == [{"a": 1, "b": 0}] * 3


def test_the_best_answer_is_not_that_of_the_marginals(build):
    model = build("const w = [[0, 3], [2, 2]]\noutput a : 2\noutput b : 2\nfactor f: -log(w[a, b])")
    assert model.predict([{}]) == [{"a": 0, "b": 1}]
    (marginals,) = model.marginals([{}])
    assert_allclose([marginals["a"], marginals["b"]], [[3 / 7, 4 / 7], [2 / 7, 5 / 7]], rtol=1e-6)


TAGGER = """
domain Tag = auto
size T
input word[T] : text
output tag[T] : Tag
features f[t in T] = {word[t]}
sparse param W[f, Tag]
factor emit for t in T: dot(f[t], W[:, tag[t]])
loss nll()
regularizer 0.01 * sqnorm(W)
"""


def test_any_text_survives_saving(tmp_path):
    texts = ["a b", "c:d", "'\"", "東京", "नमस्ते", "\\n\n", "{<x>}", "", "\0", "\ud800", "1", "01"]
    model, data = ebmdsl.compile(source=TAGGER), [{"word": texts, "tag": texts[::-1]}]
    model.fit(data)
    model.save(tmp_path / "m")
    loaded = ebmdsl.load(tmp_path / "m")
    assert loaded.predict(data) == [{"tag": texts[::-1]}]
    assert loaded.vocabulary("f") == [f"word[t]={text}" for text in sorted(texts)]


def test_a_label_that_training_never_met():
    model = ebmdsl.compile(source=TAGGER)
    model.fit([{"word": ["a", "b"], "tag": ["B-X", "O"]}])
    test = model.read([{"word": ["a", "b", "b"], "tag": ["B-X", "B-NEW", "I-NEW"]}])
    with pytest.warns(ebmdsl.EbmWarning, match=r"tag\[1\] is 'B-NEW'.*2 like it") as caught:
        figures = model.evaluate(test)
        assert model.evaluate(test) == figures
    assert len(caught) == 1 and (figures["accuracy"], figures["f1"]) == pytest.approx((1 / 3, 2 / 3))
    assert figures["loss"] == model.evaluate([{"word": ["a", "b", "b"], "tag": ["B-X", None, None]}])["loss"]


def test_a_declared_label_that_the_data_lacks_is_still_a_label():
    model = ebmdsl.compile(source=TAGGER.replace("auto", "{X, Y, Z}"))
    model.fit([{"word": ["a"], "tag": ["X"]}])
    assert [answer["tag"] for answer in model.nbest([{"word": ["a"]}], 5)[0]] == [["X"], ["Y"], ["Z"]]


def test_missing_labels_are_left_free(build):
    model, data = build(LINKED), [{"e": [[0, 5], [1, 0], [0, 5]], "y": [1, None, 0]}]
    assert model.predict(data, clamp=True) == [{"y": [1, 1, 0]}] and list(model.energy(data)) == [5]
    assert_allclose(model.marginals(data, clamp=True)[0]["y"], [[0, 1], ODDS[::-1], [1, 0]], atol=1e-6)
    assert [answer["y"] for answer in model.nbest(data, 3, clamp=True)[0]] == [[1, 1, 0], [1, 0, 0]]
    assert {tuple(answer["y"]) for answer in model.sample(data, 50, clamp=True)[0]} == {(1, 1, 0), (1, 0, 0)}


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(">i2"),
        lambda a: a.astype(np.uint8),
    ],
    ids=["transposed", "sliced", "read-only", "big-endian", "big-endian whole", "bytes"],
)
def test_any_array_is_as_its_plain_copy(build, disguise):
    random = np.random.default_rng(0)
    arrays = {"e": random.integers(9, size=(3, 4, 2)), "y": random.integers(2, size=(3, 4))}
    model, links = build(LINKED), np.array([[1, 2], [0, 5]])
    model.params["A"] = links
    expected = model.loss_and_grad(arrays)
    model.params["A"] = disguise(links)
    disguised = {name: disguise(array) for name, array in arrays.items()}
    for data in (disguised, [{name: array[n] for name, array in disguised.items()} for n in range(3)]):
        np.testing.assert_equal(model.loss_and_grad(data), expected)


def test_no_samples(build):
    model = build(LINKED)
    assert model.predict([]) == model.nbest([], 2) == model.marginals([]) == list(model.energy([])) == []
    for call in (model.fit, model.evaluate, model.loss_and_grad):
        with pytest.raises(ebmdsl.DataError, match="no samples"):
            call([])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_pickles_and_forks_give_the_same_answers():
    model = ebmdsl.compile(source=LINKED, threads=2)
    data = model.read(random_samples(500, longest=100))
    model.fit(data, epochs=3)
    expected = model.predict(data)
    fresh = pickle.loads(pickle.dumps(data))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.predict, [fresh] * 8)) == [expected] * 8
    answers = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model)).predict(data)))
    assert answers == expected and answers[0].energy == expected[0].energy
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(model.predict(data)), daemon=True)
    child.start()
    assert results.get(timeout=60) == expected
    child.join()


def test_odd_names_and_labels_stay_text(build, tmp_path):
    source = r"""
        domain D = {"\"); import os #", "{0}", "<b>", "'''\n"}
        input lambda : D
        output int : D
        param __global__[D]
        param batch[D]
        factor ops: __global__[int] + batch[int] + (name(int) != "'''\n") + 2 * (lambda == int)
        loss nll() + 0 * len("\n")  # \
    """
    model = build(source)
    assert model.predict([{"lambda": "{0}"}]) == [{"int": "'''\n"}]
    assert np.isfinite(model.loss_and_grad([{"lambda": "<b>", "int": "{0}"}])[1]["__global__"]).all()
    assert ">__global__</text>" in model.render(tmp_path / "m.svg").read_text()


@pytest.mark.parametrize("loss", ["energy_loss()", "nll()"])
def test_the_gradient_of_a_link_keeps_its_digits_over_many_positions(loss):
    data = random_samples(1000, longest=200)
    single, double = (ebmdsl.compile(source=LINKED, dtype=dtype, threads=1) for dtype in ("float32", "float64"))
    single.params["A"] = double.params["A"] = [[0.3, -1], [2, 0]]
    assert_allclose(single.loss_and_grad(data, loss)[1]["A"], double.loss_and_grad(data, loss)[1]["A"], rtol=1e-5)
