"""Lattices as users meet them: the bundled models, files, faults, edges and the beam."""

import json
import math
import pickle

import numpy as np
import pytest

import ebmdsl
from ebmdsl.data.formats.by_suffix import read_constant
from ebmdsl.inference.lattice import folding
from ebmdsl.learn.edit_distance import edit_distances
from tests.support.commands import run_python
from tests.support.lattice_listing import CASES
from tests.support.paths import MODELS

SPELLER = """
domain Letter = {a, b, " "}
size T
input x[T] : real[Letter]
output text : sequence[Letter]
param b[Letter]
lattice path for t in T + 1 from 0 to T:
  arc t-1 for k in Letter emits k: x[t-1, k] + b[k]
loss nll()
"""
CHUNKER = """
domain Kind = auto
size T
input word[T] : text
output chunk[T] : spans[Kind]
features g[t in T, l in 3] = {(word[t], word[t+l]), l}
sparse param W[g, Kind]
param outside
lattice path for t in T + 1 from 0 to T:
  arc t-1: outside
  arc t -> t+l+1 for l in 3, k in Kind emits k: dot(g[t, l], W[:, k])
loss nll()
"""


def says(text):
    return -5 * np.eye(3)[["ab ".index(letter) for letter in text]]


def ctc_loss(logits, labels):
    """Graves's recursion, with 0 as the blank."""
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    states = np.insert(np.zeros(len(labels) + 1, int), np.arange(1, len(labels) + 1), labels)
    may_skip, alpha = np.append([False, False], states[2:] != states[:-2]), np.eye(len(states))[0]
    for row in chances:
        alpha = (alpha + np.append(0, alpha[:-1]) + np.append([0, 0], alpha[:-2]) * may_skip) * row[states]
    return -math.log(alpha[-2:].sum())


def test_ctc_is_graves_loss():
    random, model = np.random.default_rng(0), ebmdsl.compile(MODELS / "ctc.ebm", consts={"symbols": 5})
    logits, text = 2 * random.normal(size=(3, 90, 5)), random.integers(1, 5, (3, 25))
    value, gradient = model.loss_and_grad({"logits": logits, "text": text}, inputs="logits")
    direction = random.normal(size=logits.shape)
    behind, here, ahead = (np.mean(list(map(ctc_loss, logits + step * direction, text))) for step in (-1e-5, 0, 1e-5))
    assert value == pytest.approx(here, abs=1e-4)
    assert gradient["logits"].reshape(-1) @ direction.reshape(-1) == pytest.approx((ahead - behind) / 2e-5, abs=1e-4)
    assert "All samples share the list" in model.plan


def test_warp_is_dynamic_time_warping():
    random, model = np.random.default_rng(0), ebmdsl.compile(MODELS / "warp.ebm", dtype="float64")
    pairs = [
        {"a": random.normal(size=(t, 13)), "b": random.normal(size=(s, 13))} for t, s in ((30, 41), (1, 9), (5, 1))
    ]
    for pair, energy in zip(pairs, model.energy(pairs), strict=True):
        table = np.pad(((pair["a"][:, None] - pair["b"]) ** 2).sum(2), ((1, 0), (1, 0)), constant_values=np.inf)
        table[0, 0] = 0
        for t, s in np.ndindex(len(pair["a"]), len(pair["b"])):
            table[t + 1, s + 1] += min(table[t, s], table[t, s + 1], table[t + 1, s])
        assert energy == pytest.approx(table[-1, -1])
    for empty in ({"a": [], "b": pairs[0]["b"]}, {"a": pairs[0]["a"], "b": []}):
        with pytest.raises(ebmdsl.ImpossibleError, match=r"sample 1: .*has no path from a start to an end"):
            model.predict([pairs[0], empty])


def test_gradients_of_distances_between_two_inputs():
    source = (MODELS / "warp.ebm").read_text().replace("a[t] - b[s]", "(a[t] - b[s]) * w") + "param w[13] = 1"
    model, random = ebmdsl.compile(source=source, dtype="float64"), np.random.default_rng(0)
    plain = ebmdsl.compile(source=source.replace("sqnorm(", "sqnorm(0 * a[t] * b[s] + "), dtype="float64")
    pairs = [{"a": random.normal(size=(t, 13)), "b": random.normal(size=(s, 13))} for t, s in ((4, 3), (2, 5))]
    found, expected = (m.loss_and_grad(pairs, "free_energy_loss(0.1)", inputs=["a", "b"])[1] for m in (model, plain))
    for name in "abw":
        np.testing.assert_allclose(found[name], expected[name])


def test_ten_thousand_steps_lose_no_digits_in_float32():
    source = "size T\nlattice path for t in T, k in 2 from (0, :) to (T-1, :):\n  node: 10 + k\n  arc (t-1, :)"
    model, data = ebmdsl.compile(source=source), [{"T": 10_000}]
    np.testing.assert_allclose(model.marginals(data)[0]["path"][:, 0], 1 / (1 + math.exp(-1)), atol=1e-4)
    assert model.free_energy(data)[0] == pytest.approx(10_000 * (10 - math.log1p(math.exp(-1))), rel=1e-7)


def test_a_beam_is_marked_wherever_it_prunes():
    source = """
    size T
    input x[T] : real[2]
    lattice path for t in T, k in 2 from (0, :) to (T-1, :):
      node: x[t, k]
      arc (t-1, k)
    """
    model = ebmdsl.compile(source=source, inference=ebmdsl.Inference(beam=2))
    data = [{"x": [[5, 8], [4, -5], [0, 0]]}, {"x": [[-5, -4], [6, 5], [0, 5]]}]
    assert [(a.energy, a.exact, a.bound) for a in model.predict(data)] == [(9, False, None), (1, True, 1)]
    with pytest.warns(ebmdsl.EbmWarning, match="approximate, by a beam, for 1 of 2"):
        model.free_energy(data)
    assert "approximate" in model.plan
    (rescued,) = ebmdsl.compile(source=source.replace("T-1, :", "T-1, 1"), inference=model.inference).predict(data[:1])
    assert rescued.energy == 3 and rescued.exact
    with pytest.raises(ebmdsl.UsageError, match="for lattices"):
        ebmdsl.compile(MODELS / "ocr.ebm", inference=model.inference)
    with pytest.raises(ebmdsl.UsageError, match="does not serve a lattice"):
        ebmdsl.compile(source=source, inference="loopy")


def test_a_sample_that_no_path_spells_is_named_or_skipped():
    model, data = ebmdsl.compile(source=SPELLER), [{"x": says("ab"), "text": text} for text in ("ab", "abb", "", "ba")]
    with pytest.raises(ebmdsl.ImpossibleError, match=r"sample 1: .*spells text = \['a', 'b', 'b'\].*skip-impossible"):
        model.fit(data)
    with pytest.warns(ebmdsl.EbmWarning, match="skipping 2 of 4 samples.*sample 1"):
        model.fit(data, epochs=1, skip_impossible=True)
    assert [energy == math.inf for energy in model.energy(data)] == [False, True, True, False]


def test_error_rates():
    assert edit_distances([[1, 2, 3], [], [1, 2], [4, 1, 2, 3]], [[1, 3], [5, 6], [], [1, 2, 5, 3]]).tolist() == [
        1,
        2,
        2,
        2,
    ]
    data = [{"x": says("ab ba"), "text": "ab bb"}, {"x": says("a"), "text": "a"}, {"x": says("b")}]
    figures = ebmdsl.compile(source=SPELLER).evaluate(data)
    expected = {"edit_distance": 0.5, "label_error_rate": 1 / 6, "sequence_error_rate": 0.5, "word_error_rate": 1 / 3}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("latents", ["min", "sum"])
def test_a_sample_with_no_path_counts_as_wrong(latents):
    def figures(model, data):
        with (
            pytest.warns(ebmdsl.EbmWarning, match="left out of the loss"),
            pytest.warns(ebmdsl.EbmWarning, match=r"its lattice has no path; such samples \(. in all\) count as wrong"),
        ):
            return model.evaluate(data, latents=latents, per_label=True)

    speller = ebmdsl.compile(source=SPELLER.replace("emits k:", "where T != 2 emits k:"))
    data = [{"x": says("ab"), "text": "ab"}, {"x": says("aba"), "text": "aba"}, {"x": says("ab"), "text": ""}]
    found = figures(speller, data)
    assert (found["exact_match"], found["edit_distance"]) == pytest.approx((1 / 3, 1))
    assert found["loss"] == pytest.approx(speller.evaluate(data[1:2])["loss"])
    assert figures(speller, data[:1])["exact_match"] == 0

    chunker = ebmdsl.compile(source=CHUNKER.replace("from 0 to T", "where T != 2 from 0 to T"))
    right, lost = {"word": ["a"], "chunk": ["B-X"]}, {"word": ["a", "b"], "chunk": ["B-X", "O"]}
    chunker.fit([right])
    found = figures(chunker, [lost, right])
    assert (found["accuracy"], found["f1"]) == pytest.approx((1 / 3, 2 / 3))
    assert found["labels"]["chunk"].keys() == {"B-X", "O"}


def test_ways_of_giving_a_sequence():
    model, x = ebmdsl.compile(source=SPELLER), np.array([says("ab"), says("bb")])
    for text in (["ab", "ba"], np.array(["ab", "ba"]), np.array([["a", "b"], ["b", "a"]]), [["a", "b"], "ba"]):
        assert model.energy({"x": x, "text": text}).tolist() == [-10, -5]
    assert model.energy({"x": x, "text": np.array(list("abba")), "text_lengths": [2, 2]}).tolist() == [-10, -5]
    assert model.energy({"x": x}).tolist() == [-10, -10]
    assert model.probability([{"x": [], "text": ""}]) == 1
    assert model.rank({"x": x[:1]}, [["bb", "a", "ab"]]) == [[(2, -10), (0, -5), (1, math.inf)]]
    for text, problem in ((["a", None], "give all of a sequence"), ("az", "Letter has the values"), (3, "a sequence")):
        with pytest.raises(ebmdsl.DataError, match=problem):
            model.read([{"x": x[0], "text": text}])


@pytest.mark.parametrize(
    ("machine", "said", "expected", "energy"),
    [
        ('lexicon(["ab", "b"], weights = [1, 2], separator = " ")', "ab a", "ab b", -12),
        ('acceptor("0 1 a 1\\n1 0 <eps> 2\\n0 0 b Infinity\\n1 0.5")', "ab", "aa", -0.5),
        ('transducer("5 5 1 2\\n5 5 2 0 1\\n5", numbered = 1)', "aba", "bb", -14),
        ('lexicon(["b"]) if 1 > 2 else ngram([0, 7, 9])', "ab", "aa", -5),
    ],
)
def test_machines(machine, said, expected, energy):
    (answer,) = ebmdsl.compile(source=f"{SPELLER}text = labels(compose(path, {machine}))").predict([{"x": says(said)}])
    assert "".join(answer["text"]) == expected and answer.energy == energy


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (
            "loss",
            'text = labels(compose(path, lexicon(["az"])))\nloss',
            "in the word 'az', 'z' is not a label of Letter",
        ),
        ("loss", 'text = labels(compose(path, acceptor("0 1 a x\\n1")))\nloss', "line 1.*neither a number"),
        ("loss", 'text = labels(compose(path, lexicon(["a", ""])))\nloss', "a word is empty"),
        ("loss", 'text = labels(compose(path, acceptor("a.fst")))\nloss', "--set NAME=@FILE"),
        ("loss", 'text = labels(compose(path, acceptor("0 1 a")))\nloss', "no line names a final state"),
        ("loss", 'text = labels(compose(path, lexicon(["a"], weights = b)))\nloss', "needs a place for each word"),
        ("loss", "text = labels(compose(path, ngrams(b)))\nloss", "did you mean 'ngram'"),
        ("loss", "txt = labels(path)\nloss", "did you mean 'text'"),
        (" emits k", "", "nothing spells 'text'"),
        (" to T", "", "has no end"),
        ("output text : sequence[Letter]", "", "no output takes this label"),
        ("param b", "latent z[T] : 2\nparam b", "must be one discrete value"),
        ("emits k", "emits k over t-1:t", "only spans lie over tokens"),
        ("text : sequence[Letter]", "text[T] : spans[Letter]\nlatent z : real", "must be one discrete value"),
        ("nll()", "contrastive_divergence()", "no chain of samples"),
    ],
)
def test_faults_in_the_source(old, new, problem):
    with pytest.raises(ebmdsl.ModelError, match=problem):
        ebmdsl.compile(source=SPELLER.replace(old, new))


@pytest.mark.parametrize("default", ["", ' = ["0"]'])
@pytest.mark.parametrize(
    ("machine", "text"),
    [("lexicon(given)", "21\n120\n"), ("lexicon(given)", "2 1\n1 2 0\n"), ("lexicon(given)", "2 1\n1 2\n"),
     ("acceptor(given)", "0 1 2 0.5\n1 2 1\n\n2\n")],
)  # fmt: skip
def test_machines_from_files_of_numbers(tmp_path, machine, text, default):
    (tmp_path / "m.ebm").write_text(
        f"const given{default}\noutput text : sequence[3]\nlattice path for t in 3 from 0 to 2:\n"
        f"  arc t-1 for k in 3 emits k: k * t\ntext = labels(compose(path, {machine}))"
    )
    (tmp_path / "given.txt").write_text(text)
    model = ebmdsl.compile(tmp_path / "m.ebm", consts={"given": read_constant(tmp_path / "given.txt")})
    model.save(tmp_path / "m.safetensors")
    assert ebmdsl.load(tmp_path / "m.safetensors").predict([{}])[0]["text"] == [2, 1]


@pytest.mark.parametrize("default", ["", " = [[1, 2]]"])
def test_ragged_numbers_are_named_where_a_table_is_needed(default):
    with pytest.raises(ebmdsl.EbmError, match="rows of numbers given for it differ in length"):
        ebmdsl.compile(source=f"const H{default}\noutput y : 2\nfactor f: H[0, y]", consts={"H": ["1 2", "3"]})


def test_faults_that_the_data_shows():
    listed = """
    size C, S
    input cut[S, 2] : int
    lattice path for c in C from 0 to C-1:
      arc cut[s, 0] -> cut[s, 1] for s in S
    """
    model = ebmdsl.compile(source=listed)
    assert model.predict([{"C": 3, "cut": [[1, 2], [0, 1]]}, {"C": 1, "cut": []}]) == [
        {"path": [0, 1, 2]},
        {"path": [0]},
    ]
    for cuts, problem in (([[0, 1], [1, 0], [1, 2]], "sample 0: .*form a cycle"), ([[0, 3]], "is 3, outside")):
        with pytest.raises(ebmdsl.DataError, match=problem):
            model.predict([{"C": 3, "cut": cuts}])
    with pytest.raises(ebmdsl.DataError, match="cycle of arcs that read no label"):
        source = SPELLER + 'text = labels(compose(path, acceptor("0 0 a\\n0 0 <eps>\\n0")))'
        ebmdsl.compile(source=source).predict([{"x": says("a")}])
    with pytest.raises(ebmdsl.NumericError, match="sample 1: the arc of lattice 'path'.* gives NaN"):
        ebmdsl.compile(source=SPELLER.replace("x[t-1, k]", "sqrt(x[t-1, k])")).predict(
            [{"x": -says("a")}, {"x": says("a")}]
        )
    # No arc leads into the first step, so its entry does not count.
    assert ebmdsl.compile(source=SPELLER.replace("b[k]", "log(t)")).energy([{"x": says("a")}]) == -5


def test_a_product_for_each_sample_agrees_with_the_folded_one(monkeypatch):
    case, results = CASES["reader"], []
    for waste in (folding._MOST_WASTE, 0):
        monkeypatch.setattr(folding, "_MOST_WASTE", waste)
        model = ebmdsl.compile(source=case.source.replace("W[2, Char]", "W[2, Char] = normal(1)"), consts=case.consts)
        data = model.read(case.samples)
        results.append(model.loss_and_grad(data, "nll() + hinge(9)")[1]["W"])
        assert (data.prepared.blocks[0].cache[model.engine.program.lattice].folding is None) == (waste == 0)
    np.testing.assert_allclose(*results, rtol=1e-4)


def test_labels_that_training_learns():
    source = """
    domain Letter = auto
    size T
    input typed[T] : Letter
    output text : sequence[Letter]
    param swap[Letter, Letter]
    lattice path for t in T, k in Letter to (T-1, :):
      node: swap[typed[t], k]
      start (0, k) emits k
      arc (t-1, :) emits k
    text = labels(compose(path, lexicon(["ab", "ba", "zz"])))
    loss nll()
    """
    model = ebmdsl.compile(source=source)
    model.fit([{"typed": ["a", "b"], "text": "ba"}, {"typed": ["b", "a"], "text": "ab"}], epochs=5)
    assert [a["text"] for a in model.nbest([{"typed": ["a", "?"]}], 5)[0]] == [["b", "a"], ["a", "b"]]
    with pytest.warns(ebmdsl.EbmWarning, match="'q', which the first training never met"):
        assert model.evaluate([{"typed": ["a", "b"], "text": "bq"}])["edit_distance"] == 1


def test_a_chunker_from_columns_to_a_package(tmp_path):
    rows = "the B-NP\ndog I-NP\nran I-VP\n. O\n\ndogs B-NP\nran B-VP\n. O\n"
    (tmp_path / "train.txt").write_text(rows)
    model = ebmdsl.compile(source=CHUNKER)
    model.fit(tmp_path / "train.txt", epochs=30)
    assert model.vocabulary("Kind") == ["NP", "VP"] and model.evaluate(tmp_path / "train.txt")["f1"] == 1
    assert np.count_nonzero(model.params["W"]) == 6  # only what the given spans read
    sample, expected = [{"word": ["the", "dog", "ran"]}, {"word": []}], [["B-NP", "I-NP", "B-VP"], []]
    assert [answer["chunk"] for answer in pickle.loads(pickle.dumps(model)).predict(sample)] == expected
    model.write_package(tmp_path / "chunker")
    program = f"import chunker, json; print(json.dumps([a['chunk'] for a in chunker.predict({sample})]))"
    assert json.loads(run_python("-c", program, cwd=tmp_path).stdout) == expected
    with pytest.raises(ebmdsl.DataError, match="spans are written as the tags"):
        model.read([{"word": ["a"], "chunk": ["NP"]}])
    with pytest.raises(ebmdsl.ModelError, match="ends after the last token"):
        ebmdsl.compile(source=CHUNKER.replace("to T", "to T-1"))


@pytest.mark.parametrize("name", ["templates", "reader", "chunks"])
def test_the_gpu_agrees(cuda, name):
    case = CASES[name]
    models = [ebmdsl.compile(source=case.source, consts=case.consts, backend=backend) for backend in ("c", "cuda")]
    for key, value in models[0].params.items():
        models[0].params[key] = models[1].params[key] = np.random.default_rng(0).normal(size=value.shape)
    (expected, slopes), (value, gradient) = (m.loss_and_grad(case.samples, "nll() + hinge(9)") for m in models)
    assert value == pytest.approx(expected, rel=1e-4)
    for key, own in slopes.items():
        np.testing.assert_allclose(gradient[key], own, atol=1e-3)
    assert models[0].nbest(case.samples, 2) == models[1].nbest(case.samples, 2)
    np.testing.assert_allclose(*(m.marginals(case.samples)[0]["path"] for m in models), atol=1e-4)


def test_the_words_of_a_lattice_are_still_names():
    source = "output start : 2\nparam arc[2]\nconst to = 1\nlet lattice = arc[start]\nfactor node: lattice + to"
    assert ebmdsl.compile(source=source).energy([{"start": 1}]) == 1
