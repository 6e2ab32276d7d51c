"""The `chunk` tagger as standalone C, from the text of CoNLL-2000's test set to its tags, one sentence a call.

python-crfsuite has the same weights, and its features are built before the clock starts.
"""

import ctypes
import subprocess
import tempfile
import time
from pathlib import Path

import pycrfsuite

import ebmdsl
from benchmarks.report import Finding, Row, require, side_by_side
from benchmarks.tagging import (
    MODELS,
    conll_text,
    for_peer,
    peer_tagger,
    sentence_features,
    sentences_in,
    written_another_way,
)


def tagger_in_c(model, folder, text):
    """A function that tags the whole text. The library is built by its own Makefile, with no flag but -fPIC added."""
    *_, weights = model.write_c(folder)
    subprocess.run(["make", "-s", "CC=cc -fPIC", "chunk.o"], cwd=folder, check=True)
    caller = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-I.", caller, "chunk.o", "-o", "tag.so"], cwd=folder, check=True)
    library, loaded, out = (
        ctypes.CDLL(str(folder / "tag.so")),
        ctypes.c_void_p(),
        ctypes.create_string_buffer(len(text)),
    )
    require(library.chunk_load(bytes(weights), ctypes.byref(loaded), None) == 0, "the weights do not load")

    def tag():
        size = library.tag_text(loaded, text, ctypes.c_size_t(len(text)), out)
        return ctypes.string_at(out, size)

    return tag


def compare(model, data, other):
    text = conll_text(data, "test")
    lists = [sentence_features(tokens) for tokens in sentences_in(text)]
    with tempfile.TemporaryDirectory() as folder, peer_tagger(for_peer(model)) as tagger:
        ours, others = (tagger_in_c(m, Path(folder, n), text.encode()) for n, m in (("a", model), ("b", other)))
        for work, tag, sentences in [
            ("Standalone C, one sentence at a time from its text; the peer from lists of features", ours, lists),
            ("Standalone C, with `chunk` written another way", others, lists),
            ("Standalone C, with the peer from `ItemSequence`s", ours, list(map(pycrfsuite.ItemSequence, lists))),
        ]:

            def theirs(sentences=sentences):
                return list(map(tagger.tag, sentences))

            same = [a == b for a, b in zip(tag().decode().split(), (t for tags in theirs() for t in tags), strict=True)]
            require(same.count(False) <= 5, agreement := f"{sum(same):,} of {len(same):,} tags the same")
            yield Row(work, "python-crfsuite", *(s / len(lists) for s in side_by_side(theirs, tag)), agreement)
        model.save(trained := Path(folder, "chunk.safetensors"))
        start = time.perf_counter()
        size = sum(path.stat().st_size for path in model.write_c(Path(folder, "c")))
        sizes = f"{size / 1e6:.1f} MB of files; the trained file has {trained.stat().st_size / 1e6:.1f} MB"
        yield Finding("Writing `chunk` as standalone C", time.perf_counter() - start, sizes)


def standalone(data, threads):
    model = ebmdsl.compile(MODELS / "chunk.ebm", backend="c", threads=threads)
    model.fit(training := data / "conll2000/train.txt.gz")
    other = written_another_way("chunk", model, training, threads, x="f", y="tag", labels="Tag")
    yield from compare(model, data, other)
