"""Feature templates, `features` inputs, sparse parameters and `auto` domains."""

import numpy as np
import pytest

import ebmdsl
from tests.support.enumeration import assert_gradients, assert_inference, randomise

WORDS = [
    {"word": ["The", "cat", "sat"], "tag": ["D", "N", "V"]},
    {"word": ["A", "cat"], "tag": ["D", "N"]},
]


def trained(statements, data=WORDS, epochs=0, **options):
    head = "domain Tag = auto\nsize T\ninput word[T] : text\noutput tag[T] : Tag\nloss nll()\n"
    model = ebmdsl.compile(source=head + statements, dtype="float64", **options)
    model.fit(data, epochs=epochs)
    return model


def entries(model, name, *axes):
    """The names of the entries that exist, which alone have a gradient."""
    pattern, _ = model.params.stored(name)
    names = [model.vocabulary(axis) for axis in axes]
    places = zip(*np.unravel_index(pattern.keys, pattern.shape), strict=True)
    return {tuple(values[i] for values, i in zip(names, place, strict=True)) for place in places}


def test_templates_make_one_feature_for_each_entry_and_value():
    model = trained("""
features f[t in T] = {1, shape(word[t]), lower(word[t-1]), (word[t], len(word[t+1]), t > 0), word[t+2] if t == 0 else "x"}
param W[f, Tag]
factor emit for t in T: dot(f[t], W[:, tag[t]])
""")
    assert model.vocabulary("Tag") == ["D", "N", "V"]
    assert sorted(name.replace("(word[t], len(word[t+1]), t > 0)", "3") for name in model.vocabulary("f")) == [
        "1=1",
        *(f"3={value}" for value in ["A|3|0", "The|3|0", "cat|3|1", "cat|<end>|1", "sat|<end>|1"]),
        *(f"lower(word[t-1])={value}" for value in ["<start>", "a", "cat", "the"]),
        *(f"shape(word[t])={value}" for value in ["X", "Xx", "x"]),
        *(f'word[t+2] if t == 0 else "x"={value}' for value in ["<end>", "sat", "x"]),
    ]


def test_values_first_met_later_are_ignored_and_no_word_is_a_mark():
    model = trained(
        "features f[t in T] = {word[t-1], (word[t-1], word[t])}\nparam W[f] = 1\nfactor e for t in T: dot(f[t], W)"
    )
    sentences = [["The", "cat"], ["A", "sat"], ["dog", "<start>", "The"], ["cat", "The"]]
    assert list(model.energy([{"word": words} for words in sentences])) == [4, 3, 1, 2]


@pytest.mark.parametrize(("text", "shape"), [("McAdoo-42", "XxXx-d"), ("Ünï ٤٢", "Xx d"), ("東京", "a"), ("", "")])
def test_shape(text, shape):
    model = ebmdsl.compile(source=f"input w : text\noutput y : 1\nfactor f: shape(w) == {shape!r}")
    assert model.energy([{"w": text}]) == [1]


def test_sparse_entries_are_those_that_the_labels_read(backend):
    model = trained(
        """
domain Word = auto
input same[T] : Word
features f[t in T] = {word[t]}
sparse param W[Tag, f]
sparse param V[f, Tag, Tag]
sparse param A[Tag, Tag]
sparse param U[Word, Tag]
let score[t in T, k in Tag] = tanh(dot(W[k], f[t]))
factor emit for t in T: score[t, tag[t]] + (U[same[t], tag[t]] if tag[t] != "D" else 0)
factor link for t in T: dot(f[t], V[:, tag[t-1], tag[t]]) + A[tag[t-1], tag[t]]
regularizer sqnorm(W) + l1norm(A) + sum(exp(V))
""",
        [sample | {"same": sample["word"]} for sample in [WORDS[0], {"word": ["A"], "tag": [None]}]],
        backend=backend,
    )
    the, cat, sat, a = (f"word[t]={word}" for word in ("The", "cat", "sat", "A"))
    assert entries(model, "W", "Tag", "f") == {("D", the), ("N", cat), ("V", sat), ("D", a), ("N", a), ("V", a)}
    assert entries(model, "V", "f", "Tag", "Tag") == {(cat, "D", "N"), (sat, "N", "V")}
    assert entries(model, "A", "Tag", "Tag") == {("D", "N"), ("N", "V")}
    assert entries(model, "U", "Word", "Tag") == {("cat", "N"), ("sat", "V"), ("A", "N"), ("A", "V")}
    model.fit([WORDS[0] | {"same": WORDS[0]["word"]}], epochs=3)
    assert np.count_nonzero(model.params["V"]) == 2


@pytest.mark.parametrize("kind", ["param", "sparse param"])
@pytest.mark.parametrize(
    ("factor", "python"),
    [
        ("dot(f[t], W[:, y[t]])", lambda f, w, t, y: f[t] @ w[:, y]),
        ("2 * (f[t] @ W)[y[t]] + (dot(f[t-1], W[:, 1]) * y[t] if t else 0)", lambda f, w, t, y: 2 * f[t] @ w[:, y] + (t > 0) * y * f[t - 1] @ w[:, 1]),
        ("dot(f[t], tanh(W[:, y[t]]))", lambda f, w, t, y: f[t] @ np.tanh(w[:, y])),
        ("sum(f[t, j] * W[j, y[t]] for j in f) / (1 + sum(f[t] * f[t]))", lambda f, w, t, y: f[t] @ w[:, y] / (1 + f[t] @ f[t])),
    ],
)  # fmt: skip
def test_features_from_the_data(backend, kind, factor, python):
    source = f"""
        size T
        input f[T] : features
        output y[T] : 3
        {kind} W[f, 3]
        factor emit for t in T: {factor}
        loss nll()
        regularizer 0.1 * sqnorm(W)
    """
    model = ebmdsl.compile(source=source, dtype="float64", backend=backend)
    data = [{"f": [["a", "b"], {"c": -2.5, "a": 0.5}, []], "y": [0, 2, 1]}, {"f": [[["b", 3]]], "y": [1]}]
    model.fit(data, epochs=0)
    assert model.vocabulary("f") == ["a", "b", "c"]
    weights, dense = randomise(model)["W"], np.array([[1, 1, 0], [0.5, 0, -2.5], [0, 0, 0]])
    sample = {"f": [["a", "b", "new"], {"c": -2.5, "a": 0.5}, []]}

    def energy(answer):
        return sum(python(dense, weights, t, y) for t, y in enumerate(answer["y"]))

    assert_inference(model, sample, {"y": ((3,), range(3))}, energy)
    assert_gradients(model, data)


@pytest.mark.parametrize("labels", [5, 22, 40])
def test_sparse_products_agree_with_dense_ones(backend, dtype, labels):
    source = f"size T\ninput f[T] : features\noutput y[T] : {labels}\nsparse param W[f, {labels}]\n"
    source += "factor emit for t in T: dot(f[t], W[:, y[t]])\nloss nll()"
    random = np.random.default_rng(labels)
    rows = [{str(name): random.normal() for name in random.zipf(1.3, 4)} for _ in range(300)]
    data = [{"f": rows[n : n + 10], "y": random.integers(labels, size=10)} for n in range(0, 300, 10)]
    sparse, dense = (
        ebmdsl.compile(source=s, backend=backend, dtype=dtype) for s in (source, source.replace("sparse ", ""))
    )
    sparse.fit(data, epochs=2)
    dense.fit(data, epochs=0)
    dense.params["W"] = sparse.params["W"]
    (found, gradient), (expected, full) = sparse.loss_and_grad(data), dense.loss_and_grad(data)
    exists = sparse.params["W"] != 0
    assert 0 < exists.mean() < 0.5 and found == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(gradient["W"], full["W"] * exists, atol=1e-5)


def test_an_auto_input_has_one_more_value_for_anything_unseen():
    source = "domain Word = auto\ninput word : Word\noutput y : 2\nparam U[Word, 2]\nfactor f: U[word, y]\nloss nll()"
    model = ebmdsl.compile(source=source)
    with pytest.raises(ebmdsl.UsageError, match="train it first"):
        model.predict([{"word": "a"}])
    model.fit([{"word": "b", "y": 0}, {"word": "a", "y": 1}], epochs=0)
    model.params["U"] = [[1, 0], [2, 0], [3, 0]]
    assert list(model.energy([{"word": word, "y": 0} for word in "abyz"])) == [1, 2, 3, 3]


def test_an_auto_domain_of_numbers_has_values():
    source = "domain N = auto\ninput x : real\noutput y : N\nparam b[N]\nfactor f: (y - x) ** 2 + b[y] + (y == 30)\nloss nll()"
    model = ebmdsl.compile(source=source)
    model.fit([{"x": 0, "y": y} for y in (30, 4, 10)], epochs=0)
    assert model.vocabulary("N") == [4, 10, 30]
    assert [(answer["y"], answer.energy) for answer in model.predict([{"x": 8}, {"x": 30}])] == [(10, 4), (30, 1)]


def test_a_failed_first_fit_leaves_the_vocabulary_open():
    model = ebmdsl.compile(
        source='domain D = auto\noutput y : D\nparam b[D]\nfactor f: b[y]\nforbid no: y == "bad"\nloss nll()'
    )
    with pytest.raises(ebmdsl.ImpossibleError):
        model.fit([{"y": "bad"}])
    with pytest.warns(ebmdsl.EbmWarning, match="'bad', which is not a value of D"):
        model.fit([{"y": "good"}, {"y": "fine"}], epochs=0)
    assert model.vocabulary("D") == ["fine", "good"]
    model.fit([{"y": "new"}], epochs=0)
    assert model.vocabulary("D") == ["fine", "good", "new"]
