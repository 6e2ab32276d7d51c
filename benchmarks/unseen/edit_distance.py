"""Weighted edit distances, beside rapidfuzz."""

import string
from pathlib import Path

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

import ebmdsl
from benchmarks.report import Row, require, side_by_side

PAIRS, WEIGHTS = 20_000, (2, 3, 4)
WAYS = {
    "`edit_distance`, 20,000 pairs of words of 5 to 40 letters": Path(__file__).with_suffix(".ebm").read_text(),
    "`edit_distance` with forward arcs and a condition": f"""
domain Letter = {{{", ".join(string.ascii_lowercase)}}}
size N, M
input source[N] : Letter
input target[M] : Letter
lattice edits for i in N + 1, j in M + 1 from (0, 0) to (N, M):
  arc (i, j) -> (i+1, j+1): 0 if source[i] == target[j] else 4
  arc (i, j) -> (i+1, j): 3
  arc (i, j) -> (i, j+1): 2
""",
}


def word_pairs(count):
    """Random words, each with a copy in which a third of the letters have changed, gone or been doubled."""
    random, letters, sources, targets = np.random.default_rng(0), np.array(list(string.ascii_lowercase)), [], []
    while len(sources) < count:
        source = random.choice(letters, random.integers(5, 41))
        target = np.repeat(source, random.choice(3, len(source), p=[0.08, 0.84, 0.08]))
        target = np.where(random.random(len(target)) < 0.2, random.choice(letters, len(target)), target)
        if 5 <= len(target) <= 40:
            sources.append("".join(source))
            targets.append("".join(target))
    return sources, targets


def edit_distance(data, threads):
    sources, targets = word_pairs(PAIRS)
    pairs = [{"source": source, "target": target} for source, target in zip(sources, targets, strict=True)]

    def theirs():
        options = {"scorer": Levenshtein.distance, "scorer_kwargs": {"weights": WEIGHTS}, "workers": 1}
        return process.cpdist(sources, targets, **options)

    for work, source in WAYS.items():
        model = ebmdsl.compile(source=source, threads=threads)

        def ours(model=model):
            return model.energy(pairs)

        require(np.array_equal(theirs(), ours()), "the distances differ")
        yield Row(work, "rapidfuzz", *side_by_side(theirs, ours, 3), "equal distances")
