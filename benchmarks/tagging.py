"""Tagging CoNLL-2000's test set: from the text file, and one sentence at a time.

Both sides have the model loaded, with the same weights. From the file, each call reads it and builds the features anew.
"""

import contextlib
import gzip
import tempfile
from pathlib import Path

import pycrfsuite

import ebmdsl
from benchmarks.crfsuite_file import model_bytes
from benchmarks.report import Row, require, side_by_side

MODELS = Path(__file__).parents[1] / "models"
# The factors of chunk.ebm and crfsuite.ebm, written another way. {x} stands for the features, and {y} for the output.
OTHER_WAY = """
sparse param V[{labels}, {x}]
param B[{labels}, {labels}]
let scores[t in T, k in {labels}] = sum(V[k, j] * {x}[t, j] for j in {x})
factor emit for t in T: -scores[t, {y}[t]]
factor link for t in T where t + 1 < T: -B[{y}[t+1], {y}[t]]
loss nll()
"""


def sentence_features(tokens):
    """The templates of chunk.ebm, as lists of strings, which python-crfsuite takes faster than dicts."""
    words, parts = (["<start>"] * 2 + [token[column] for token in tokens] + ["<end>"] * 2 for column in (0, 1))
    features = []
    for t in range(len(tokens)):
        (a, b, c, d, e), (p, q, r, s, u) = words[t : t + 5], parts[t : t + 5]
        features.append([
            f"0={a}", f"1={b}", f"2={c}", f"3={d}", f"4={e}", f"5={b}|{c}", f"6={c}|{d}",
            f"7={p}", f"8={q}", f"9={r}", f"10={s}", f"11={u}",
            f"12={p}|{q}", f"13={q}|{r}", f"14={r}|{s}", f"15={s}|{u}",
            f"16={p}|{q}|{r}", f"17={q}|{r}|{s}", f"18={r}|{s}|{u}",
        ])  # fmt: skip
    return features


def for_peer(model):
    templates, names = {}, []
    for name in model.vocabulary("f"):
        template, value = name.split("=", 1)
        names.append(f"{templates.setdefault(template, len(templates))}={value}")
    return model_bytes(model.vocabulary("Tag"), names, -model.params["W"], -model.params["A"])


def sentences_in(text):
    return [[line.split() for line in block.splitlines()] for block in text.strip().split("\n\n")]


def conll_text(data, part):
    return gzip.decompress((data / f"conll2000/{part}.txt.gz").read_bytes()).decode()


@contextlib.contextmanager
def peer_tagger(content):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "chunk.crfsuite")).write_bytes(content)
        with (tagger := pycrfsuite.Tagger()).open(str(path)):
            yield tagger


def written_another_way(name, model, training, threads, **names):
    """A model with the declarations of NAME.ebm and the factors `OTHER_WAY`, which has the energy of `model`."""
    declarations = (MODELS / f"{name}.ebm").read_text().partition("sparse param")[0]
    other = ebmdsl.compile(source=declarations + OTHER_WAY.format(**names), backend="c", threads=threads)
    other.fit(training, epochs=0)
    other.params["V"], other.params["B"] = -model.params["W"].T, -model.params["A"].T
    return other


def timed(work, theirs, ours, calls=1):
    """The row for two functions that each give a list of tags for each sentence, in so many calls."""
    # Two paths may differ where their scores tie to float32's precision.
    same = [a == b for pair in zip(theirs(), ours(), strict=True) for a, b in zip(*pair, strict=True)]
    require(same.count(False) <= 5, agreement := f"{sum(same):,} of {len(same):,} tags the same")
    return Row(work, "python-crfsuite", *(seconds / calls for seconds in side_by_side(theirs, ours)), agreement)


def compare(model, data, other=None):
    """The rows for a trained `chunk`, and for the `other` way of writing it."""
    with tempfile.TemporaryDirectory() as folder, peer_tagger(for_peer(model)) as tagger:
        (path := Path(folder, "test.txt")).write_text(conll_text(data, "test"))

        def theirs():
            return [tagger.tag(sentence_features(tokens)) for tokens in sentences_in(path.read_text())]

        def ours(chosen):
            return lambda: [answer["tag"] for answer in chosen.predict(path)]

        yield timed("Tagging CoNLL-2000, from the text file", theirs, ours(model))
        if other:
            yield timed("Tagging CoNLL-2000, from the text file, with `chunk` written another way", theirs, ours(other))
        sentences = sentences_in(path.read_text())
        samples = [{"word": [t[0] for t in tokens], "pos": [t[1] for t in tokens]} for tokens in sentences]
        yield timed(
            "One sentence at a time, from its words by `chunk`'s templates",
            lambda: [tagger.tag(sentence_features(tokens)) for tokens in sentences],
            lambda: [model.predict([sample])[0]["tag"] for sample in samples],
            len(samples),
        )


def tagging(data, threads):
    model, training = (
        ebmdsl.compile(MODELS / "chunk.ebm", backend="c", threads=threads),
        data / "conll2000/train.txt.gz",
    )
    model.fit(training)
    yield from compare(
        model, data, written_another_way("chunk", model, training, threads, x="f", y="tag", labels="Tag")
    )


def sentence(data, threads):
    """Both sides are given `chunk`'s features of one sentence a call, which were built before the clock started."""
    training = [
        {"x": sentence_features(tokens), "y": [token[2] for token in tokens]}
        for tokens in sentences_in(conll_text(data, "train"))
    ]
    model = ebmdsl.compile(MODELS / "crfsuite.ebm", backend="c", threads=threads)
    model.fit(training)
    other = written_another_way("crfsuite", model, training, threads, x="x", y="y", labels="Label")
    lists = [sentence_features(tokens) for tokens in sentences_in(conll_text(data, "test"))]
    dicts = [[dict.fromkeys(names, 0.5) for names in features] for features in lists]
    weights = model_bytes(model.vocabulary("Label"), model.vocabulary("x"), -model.params["W"], -model.params["A"])
    with peer_tagger(weights) as tagger:
        for work, chosen, sentences in [
            ("One sentence at a time, with features as lists of strings", model, lists),
            ("One sentence at a time, with lists of strings and `crfsuite` written another way", other, lists),
            ("One sentence at a time, with features as dicts", model, dicts),
        ]:
            yield timed(
                work,
                lambda sentences=sentences: list(map(tagger.tag, sentences)),
                lambda sentences=sentences, chosen=chosen: [chosen.predict([{"x": x}])[0]["y"] for x in sentences],
                len(sentences),
            )
