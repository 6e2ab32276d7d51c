"""Labels that are sets: their forms in data, and what training and evaluation make of them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.data.digest import digest_of_samples
from ebmdsl.data.joining import join

SOURCE = """
domain Tag = {a, b, c}
size T
input x[T] : real
output y[T] : Tag
param w[Tag] = [0.5, -1, 2]
factor f for t in T: w[y[t]] * x[t]
loss nll()
"""
TAGGER = """
domain Tag = auto
size T
input word[T] : text
output y[T] : Tag
features f[t in T] = {word[t]}
sparse param W[f, Tag]
sparse param A[Tag, Tag]
factor emit for t in T: dot(f[t], W[:, y[t]])
factor link for t in T: A[y[t-1], y[t]]
loss nll()
regularizer 0.01 * (sqnorm(W) + sqnorm(A))
"""
SAMPLES = [{"x": [1, 2], "y": [{"a", "c"}, "b"]}, {"x": [3], "y": ["c"]}, {"x": [-1, 2], "y": [None, {"b", "c"}]}]
MASKS = np.array([[[1, 0, 1], [0, 1, 0]], [[0, 0, 1], [0, 0, 0]], [[1, 1, 1], [0, 1, 1]]], bool)
ARRAYS = {"x": np.array([[1.0, 2], [3, 0], [-1, 2]]), "y": MASKS, "lengths": np.array([2, 1, 2])}
ENERGIES = [0.5 - 2, 6, -2 - 2]
FILES = {
    "a.txt": "1 {a|c}\n2 b\n\n3 {c|c}\n\n-1 ?\n2 {c|b}\n",
    "a.csv": "x,y\n1,{a | c}\n2,b\n\n3,c\n\n-1,\n2,{b|c}\n",
    "a.jsonl": '{"x": [1, 2], "y": [{"any_of": ["a", "c"]}, "b"]}\n{"x": [3], "y": [{"any_of": ["c"]}]}\n'
    '{"x": [-1, 2], "y": [null, {"any_of": ["b", "c"]}]}\n',
}


@pytest.fixture(scope="module")
def model():
    return ebmdsl.compile(source=SOURCE)


def test_every_form_means_the_same(model, tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    for data in (SAMPLES, ARRAYS, *tmp_path.iterdir()):
        assert model.energy(data).tolist() == ENERGIES


def test_sets_of_numbers(tmp_path):
    pointer = ebmdsl.compile(source="size T\noutput y[T] : T + 1\nfactor f: sum(y)")
    (tmp_path / "a.txt").write_text("{1|2}\n0\n")
    masks = np.array([[[0, 1, 1, 1], [1, 0, 0, 1]]], bool)
    for data in ([{"y": [frozenset({1, 2}), 0]}], tmp_path / "a.txt", {"y": masks}):
        assert pointer.energy(data).tolist() == [1]
    with pytest.raises(ebmdsl.DataError, match=r"y\[1\] is \{0, 3\}: it must be at least 0 and less than T \+ 1 = 3"):
        pointer.energy([{"y": [0, {0, 3}]}])


def test_a_label_that_looks_like_a_set_stays_a_label(tmp_path):
    odd = ebmdsl.compile(source='domain D = {a, b, "{a|b}", "a|b"}\nsize T\noutput y[T] : D\nfactor f: sum(y == a)')
    (tmp_path / "a.txt").write_text("{a|b}\n{a|a\\|b}\n")
    assert odd.predict(tmp_path / "a.txt", clamp=True)[0]["y"] == ["{a|b}", "a|b"]


def test_parts_of_a_dataset_keep_their_sets(model):
    def digest(data):
        return digest_of_samples(data, np.arange(3), np.dtype(np.float32))

    whole = model.read(SAMPLES)
    joined = join([whole[:1], whole[[1]], whole[2:]])
    assert model.energy(joined).tolist() == ENERGIES and model.energy(whole[[2, 0]]).tolist() == [-4, -1.5]
    assert digest(joined) == digest(whole) != digest(model.read([{"x": [1, 2], "y": [{"a", "b"}, "b"]}, *SAMPLES[1:]]))


def test_evaluation_and_ranking(model):
    metrics = model.evaluate(SAMPLES)  # the answers are b b, b and c b
    assert (metrics["accuracy"], metrics["exact_match"], metrics["skipped"]) == (2 / 4, pytest.approx(1 / 3), 1)
    assert model.rank(SAMPLES[1:2], [[["c"], [{"a", "c"}]]]) == [[(1, 1.5), (0, 6)]]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_training_finds_the_label_that_sets_share(tmp_path, is_streamed):
    (path := tmp_path / "a.txt").write_text("the D\ndog {N|V}\n\nthe {D|J}\ndog {J|N}\nran V\n")
    model = ebmdsl.compile(source=TAGGER)
    model.fit(model.stream(path) if is_streamed else path)
    assert model.predict([{"word": ["the", "dog", "ran"]}])[0]["y"] == ["D", "N", "V"]
    assert np.count_nonzero(model.params["W"]) == 6 and np.count_nonzero(model.params["A"]) == 7
    metrics = model.evaluate([{"word": ["the", "dog"], "y": [{"D", "X"}, {"J", "V"}]}], per_label=True)
    assert metrics["accuracy"] == 0.5 and metrics["labels"]["y"]["D"]["recall"] == 1
    assert model.probability([{"word": ["the"], "y": [{"X", "Y"}]}]).tolist() == [0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"x": [1], "y": [set()]}], r"y\[0\] is set\(\): a set of labels cannot be empty"),
        ([{"x": [1, 2], "y": ["a", {"a", "d"}]}], r"y\[1\] is \{'a', 'd'\}: Tag has the values"),
        ([{"x": [1], "y": [{"a", None}]}], "each member of a set must be a label"),
        ([{"x": [1], "y": [{"any_of": "ab"}]}], "a set of labels is written as"),
        ([{"x": [1], "y": [["a", "b"]]}], "a single value, or a set of labels such as"),
        (ARRAYS | {"lengths": np.array([2, 2, 2])}, r"sample 1: output y\[1\] has a mask that allows no value"),
        (ARRAYS | {"y": MASKS[..., :2]}, "'y' is a mask of 2 values, but output 'y' has 3"),
    ],
)
def test_what_is_refused(model, data, message):
    with pytest.raises(ebmdsl.DataError, match=message):
        model.energy(data)


def test_a_layer_takes_masks(model):
    torch = pytest.importorskip("torch")
    from ebmdsl.torch import Layer

    loss = Layer(model)(torch.tensor(ARRAYS["x"]), torch.tensor(MASKS), lengths=[2, 1, 2])
    assert_allclose(loss.item(), model.loss_and_grad(SAMPLES)[0], rtol=1e-6)
