"""Global and local alignment with affine gaps, beside parasail's vectorised C."""

import json

import numpy as np

import ebmdsl
from benchmarks.report import Row, in_fresh_process, peak_megabytes, require, side_by_side

PAIRS, OPEN, EXTEND, RESIDUES = 200, 11, 1, "ARNDCQEGHILKMFPSTWYV"
_COMMON = f"""
domain Residue = {{{", ".join(map(json.dumps, RESIDUES))}}}
size N, L
input a[N] : Residue
input b[L] : Residue
param sub[Residue, Residue]
param open = {OPEN}
param extend = {EXTEND}
"""
_GAPS = """
  arc (i-1, j, r) -> (i, j, X) for r in S: extend if r == X else open
  arc (i, j-1, r) -> (i, j, Y) for r in S: extend if r == Y else open
"""
# Each with parasail's name for it, and what the rows call it.
MODELS = [
    (
        "nw",
        "Global alignment",
        """domain S = {M, X, Y}
lattice ali for i in N + 1, j in L + 1, s in S from (0, 0, M) to (N, L, :):
  arc (i-1, j-1, r) -> (i, j, M) for r in S: sub[a[i-1], b[j-1]]"""
        + _GAPS,
    ),
    (
        "nw",
        "Global alignment, written forwards with a closing state",
        """lattice ali for s in 3, i in N + 1, j in L + 1 from (0, 0, 0) to (0, N, L):
  arc (0, i, j) -> (0, i+1, j+1): sub[a[i], b[j]]
  arc (0, i, j) -> (1, i+1, j): open
  arc (1, i, j) -> (1, i+1, j): extend
  arc (0, i, j) -> (2, i, j+1): open
  arc (2, i, j) -> (2, i, j+1): extend
  arc (s, i, j) -> (0, i, j) where s > 0
""",
    ),
    (
        "sw",
        "Local alignment",
        """domain S = {M, X, Y}
lattice ali for i in N, j in L, s in S from (:, :, M) to (:, :, M):
  node where s == M: sub[a[i], b[j]]
  arc (i-1, j-1, r) -> (i, j, M) for r in S"""
        + _GAPS,
    ),
]


def _pairs():
    """Random proteins of about 250 residues, each with a copy in which a third has changed, gone or been added."""
    random, pairs = np.random.default_rng(0), []
    for length in random.integers(200, 301, PAIRS):
        first = random.integers(len(RESIDUES), size=length)
        second = np.repeat(first, random.choice(3, length, p=[0.05, 0.9, 0.05]))
        second = np.where(random.random(len(second)) < 0.25, second[::-1], second)
        pairs.append({name: "".join(RESIDUES[n] for n in own) for name, own in (("a", first), ("b", second))})
    return pairs


def _model(lattice, scores, threads):
    model = ebmdsl.compile(source=_COMMON + lattice, backend="c", threads=threads)
    model.params["sub"] = -scores
    return model


def _peak(lattice, scores, threads):
    _model(lattice, scores, threads).energy(_pairs())
    return peak_megabytes()


def _rows(kind, title, lattice, threads):
    import parasail

    pairs, scores = _pairs(), np.array(parasail.blosum62.matrix[: len(RESIDUES), : len(RESIDUES)])
    texts = [(pair["a"], pair["b"]) for pair in pairs]
    model, scan, trace = _model(lattice, scores, threads), f"{kind}_scan_32", f"{kind}_trace_scan_32"

    def their_scores():
        return [getattr(parasail, scan)(a, b, OPEN, EXTEND, parasail.blosum62).score for a, b in texts]

    def their_alignments():
        results = (getattr(parasail, trace)(a, b, OPEN, EXTEND, parasail.blosum62) for a, b in texts)
        return [(result.score, result.traceback.query, result.traceback.ref) for result in results]

    expected = their_scores()
    require(expected == (-model.energy(pairs)).tolist(), "the scores differ")
    require(expected == [-answer.energy for answer in model.predict(pairs)], "the alignments' scores differ")
    agreement = f"equal scores; {in_fresh_process(_peak, lattice, scores, threads):.0f} MB at the peak"
    times = side_by_side(their_scores, lambda: model.energy(pairs))
    yield Row(f"{title}, scores of {PAIRS} pairs of about 250 residues", f"parasail {scan}", *times, agreement)
    times = side_by_side(their_alignments, lambda: model.predict(pairs, arrays=True))
    yield Row(f"{title}, alignments of {PAIRS} pairs", f"parasail {trace}", *times, "equal scores")


def alignments(data, threads):
    """Both sides start from each pair's two strings. We give the alignments as arrays, and parasail as text."""
    for kind, title, lattice in MODELS:
        yield from _rows(kind, title, lattice, threads)
