"""Tagging CoNLL-2000's test set, from the text file to lists of tags.

Both sides have `chunk` loaded, with the same weights. Each call reads the file and builds the features anew.
"""

import gzip
import tempfile
from pathlib import Path

import pycrfsuite

import ebmdsl
from benchmarks.crfsuite_file import model_bytes
from benchmarks.report import Row, require, side_by_side

MODEL = Path(__file__).parents[1] / "models" / "chunk.ebm"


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


def compare(model, data):
    with tempfile.TemporaryDirectory() as folder:
        text, weights = Path(folder, "test.txt"), Path(folder, "chunk.crfsuite")
        text.write_bytes(gzip.decompress((data / "conll2000/test.txt.gz").read_bytes()))
        weights.write_bytes(for_peer(model))
        tagger = pycrfsuite.Tagger()
        tagger.open(str(weights))

        def theirs():
            blocks = text.read_text().strip().split("\n\n")
            return [tagger.tag(sentence_features([line.split() for line in own.splitlines()])) for own in blocks]

        def ours():
            return [answer["tag"] for answer in model.predict(text)]

        # Two paths may differ where their scores tie to float32's precision.
        same = [a == b for pair in zip(theirs(), ours(), strict=True) for a, b in zip(*pair, strict=True)]
        require(same.count(False) <= 5, agreement := f"{sum(same):,} of {len(same):,} tags the same")
        return Row("Tagging CoNLL-2000, from the text file", "python-crfsuite", *side_by_side(theirs, ours), agreement)


def tagging(data, threads):
    model = ebmdsl.compile(MODEL, backend="c", threads=threads)
    model.fit(data / "conll2000/train.txt.gz")
    yield compare(model, data)
