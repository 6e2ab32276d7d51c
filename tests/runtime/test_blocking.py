"""How a batch is cut into blocks."""

import numpy as np

import ebmdsl


def test_long_sentences_stay_together_to_fill_the_lanes():
    source = "size T\ninput s[T, T + 1] : real\noutput head[T] : tree\nfactor arc for m in T: s[m, head[m]]"
    engine = ebmdsl.compile(source=source, threads=1).engine
    prepared = engine.prepare(engine.read({"s": np.zeros((16, 300, 301), np.float32)}), uses_labels=False)
    assert [block.batch.count for block in prepared.blocks] == [8, 8]
