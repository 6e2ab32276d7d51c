"""The graph transformer network learns from made-up strings. Its full run is in benchmarks/reader.py."""

import numpy as np
import pytest

import ebmdsl
from benchmarks.digit_strings import INK, cuts, segmentation_graph, touching
from tests.support.paths import ROOT

MODEL = ROOT / "models/reader.ebm"
WORDS = ["012", "120", "201", "02", "11", "2100"]
GLYPHS = 255 * np.random.default_rng(0).integers(2, size=(3, 14, 6))


def compiled(use_lexicon):
    return ebmdsl.compile(MODEL, consts={"words": WORDS, "use_lexicon": use_lexicon}, threads=1)


def sample(word, random):
    """Each glyph is cut in half, and a piece is one or two halves. So the true cuts are the even ones."""
    picture = np.hstack([GLYPHS[int(digit)] for digit in word])
    count = 2 * len(word) + 1
    spans = [(first, last) for first in range(count) for last in (first + 1, first + 2) if last < count]
    pieces = random.normal(0, 20, (len(spans), 14, 14))
    for piece, (first, last) in zip(pieces, spans, strict=True):
        piece[:, 4 : 4 + 3 * (last - first)] += picture[:, 3 * first : 3 * last]
    return {"piece": pieces, "span": spans, "C": count, "text": word}


def test_reader_finds_cuts_that_it_was_never_shown_and_its_lexicon_mends_a_word():
    random, free, bound = np.random.default_rng(0), compiled(0), compiled(1)
    free.fit([sample(word, random) for word in WORDS * 2], epochs=20, batch_size=6, learning_rate=0.005)
    for name in free.params:
        bound.params[name] = free.params[name]
    assert bound.evaluate([sample(word, random) for word in WORDS])["sequence_error_rate"] == 0

    misspelt = [sample("2101", random)]
    (as_written,), (mended,) = free.predict(misspelt), bound.predict(misspelt)
    assert as_written["text"] == [2, 1, 0, 1] and np.ravel(as_written["reading"]).tolist() == [0, 2, 4, 6, 8]
    assert mended["text"] == [2, 1, 0, 0] and mended.energy > as_written.energy


@pytest.mark.parametrize("loss", ["nll()", "perceptron()", "hinge()"])
def test_reader_has_the_right_gradients(loss):
    assert max(compiled(1).check_gradients([sample("120", np.random.default_rng(0))], loss).values()) < 1e-4


def test_touching_rings_are_cut_where_they_meet():
    radius = np.hypot(*np.mgrid[-14:14, -14:14])
    ring = (255 * ((radius > 5) & (radius < 8))).astype(np.uint8)
    picture = touching([ring] * 3)
    assert picture.shape == (28, 45) and (picture >= INK).any(0).all()
    assert picture.sum() == 3 * ring.sum()

    found = cuts(picture)
    assert (np.diff(found, axis=0) >= 0).all()
    assert all(np.abs(found[:, 14] - meeting).min() <= 2 for meeting in (15, 30))
    graph = segmentation_graph(picture)
    assert {(cut, cut + 1) for cut in range(len(found) - 1)} <= {*map(tuple, graph["span"].tolist())}
    assert graph["piece"].shape == (len(graph["span"]), 14, 14) and graph["C"] == len(found)
