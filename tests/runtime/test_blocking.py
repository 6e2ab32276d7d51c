"""How a batch is cut into blocks."""

import numpy as np
import pytest

import ebmdsl
from ebmdsl.data.vocabulary import Vocabulary
from tests.support.paths import ROOT


def test_long_sentences_stay_together_to_fill_the_lanes():
    source = "size T\ninput s[T, T + 1] : real\noutput head[T] : tree\nfactor arc for m in T: s[m, head[m]]"
    engine = ebmdsl.compile(source=source, threads=1).engine
    prepared = engine.prepare(engine.read({"s": np.zeros((16, 300, 301), np.float32)}), uses_labels=False)
    assert [block.batch.count for block in prepared.blocks] == [8, 8]


@pytest.mark.parametrize(("generate", "counts"), [("always", [2000, 2000]), ("never", [4000])])
def test_wide_inputs_are_worth_a_second_thread_sooner_in_generated_code(monkeypatch, generate, counts):
    monkeypatch.setenv("EBMDSL_GENERATE", generate)
    source = "input x : real[128]\noutput y : 2\nparam W[2, 128]\nfactor score: W[y] @ x"
    engine = ebmdsl.compile(source=source, threads=2).engine
    prepared = engine.prepare(engine.read({"x": np.zeros((4000, 128), np.float32)}), uses_labels=False)
    assert [block.batch.count for block in prepared.blocks] == counts


def test_threads_do_not_split_the_samples_that_share_a_vector(monkeypatch):
    monkeypatch.setenv("EBMDSL_GENERATE", "always")
    engine = ebmdsl.compile(ROOT / "models/grammar.ebm", consts={"symbols": 40}, threads=2).engine
    for count, expected in [(8, [8]), (16, [8, 8])]:
        prepared = engine.prepare(engine.read([{"word": ["a"] * 20}] * count), False, Vocabulary(engine.program.schema))
        assert [block.batch.count for block in prepared.blocks] == expected
