"""Labelled CKY and a grammar beside torch-struct, RNA folding beside plain C, and how a chart's time grows."""

import ctypes
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding, Row, require, side_by_side

HERE = Path(__file__).parent
SENTENCES, WORDS, LABELS = 32, 30, 20
NONTERMINALS, PRETERMINALS, GRAMMAR_SENTENCES, GRAMMAR_WORDS = 30, 60, 8, 20
BASES = 500

_SPANS = f"size T\ninput score[T, T] : real[{LABELS}]\noutput label[T, T] : {LABELS + 1} = {LABELS}\n"
CKY = {
    "Labelled CKY": """lattice tree for i in T, j in T where i <= j to (0, T-1):
  start (i, i) for c in 20 sets label[i, i] = c: -score[i, i, c]
  arc (i, k) & (k+1, j) for k in T, c in 20 sets label[i, j] = c: -score[i, j, c]""",
    "Labelled CKY, by widths": """lattice tree for w in T, i in T, labelled in 2 where i + w < T to (T-1, 0, 1):
  start (0, i, 0)
  arc (d, i, 1) & (w-d-1, i+d+1, 1) -> (w, i, 0) for d in T
  arc (w, i, 0) -> (w, i, 1) for c in 20 sets label[i, i+w] = c: -score[i, i+w, c]""",
}
_SYMBOLS = f"""const A = {NONTERMINALS}
const P = {PRETERMINALS}
size T
input says[T] : real[P]
param rule[A, A + P, A + P]
param root[A]
"""
GRAMMARS = {
    "A grammar": """lattice parse for i in T + 1, j in T + 1, a in A + P where i < j:
  start (i, i+1, A + p) for p in P: -says[i, p]
  arc (i, k, b) & (k, j, c) for k in T, b in A + P, c in A + P where a < A: -rule[a, b, c]
  end (0, T, a) where a < A: -root[a]""",
    "A grammar, with a line for each kind of rule": """lattice parse for i in T + 1, j in T + 1, a in A where i + 1 < j:
  start (i, i+2, a) for p in P, q in P: -rule[a, A+p, A+q] - says[i, p] - says[i+1, q]
  arc (i+1, j, c) for p in P, c in A: -rule[a, A+p, c] - says[i, p]
  arc (i, j-1, b) for b in A, q in P: -rule[a, b, A+q] - says[j-1, q]
  arc (i, k, b) & (k, j, c) for k in T, b in A, c in A: -rule[a, b, c]
  end (0, T, a): -root[a]""",
}
_BASES = "domain Base = 4\nsize N\ninput base[N] : Base\noutput mate[N] : N\nparam pairing[Base, Base]\nparam loose\n"
FOLDS = {
    "Folding": """lattice fold for i in N + 1, j in N + 1 where i <= j to (0, N):
  start (i, i)
  arc (i+1, j) sets mate[i] = i: loose
  arc (i+1, k) & (k+1, j) for k in N where i + 3 < k sets mate[i] = k, mate[k] = i: pairing[base[i], base[k]]""",
    "Folding, from the last base": """lattice fold for i in N + 1, j in N + 1 where i <= j to (0, N):
  start (i, i)
  arc (i, j-1) sets mate[j-1] = j-1: loose
  arc (i, k) & (k+1, j-1) for k in N where k + 4 < j sets mate[k] = j-1, mate[j-1] = k: pairing[base[k], base[j-1]]""",
}
PAIRING = np.array([[4, 4, 4, -2], [4, 4, -3, 4], [4, -3, 4, -1], [-2, 4, -1, 4]], np.float32)


def _torch(threads):
    import torch
    import torch_struct

    warnings.filterwarnings("ignore", ".*arg_constraints")
    if threads:
        torch.set_num_threads(threads)
    return torch, torch_struct


def _cky_rows(title, lattice, threads):
    (torch, torch_struct), model = (
        _torch(threads),
        ebmdsl.compile(source=_SPANS + lattice, backend="c", threads=threads),
    )
    score = np.random.default_rng(0).normal(size=(SENTENCES, WORDS, WORDS, LABELS)).astype(np.float32)

    def theirs(query):
        return getattr(torch_struct.TreeCRF(torch.from_numpy(score)), query).detach().numpy()

    def marginals():
        return model.marginals({"score": score}, arrays=True)["label"]

    def best():
        return model.predict({"score": score}, latents="min", arrays=True)["label"]

    error = np.abs(marginals()[:, :LABELS].reshape(score.shape) - theirs("marginals")).max()
    require(error < 1e-4, f"the marginals differ by {error}")
    require(np.array_equal(best().reshape(*score.shape[:3], 1) == np.arange(LABELS), theirs("argmax")), "other trees")
    work = f"{title}, {SENTENCES} sentences of {WORDS} words, {LABELS} labels"
    yield Row(
        f"{work}: marginals",
        "torch-struct TreeCRF",
        *side_by_side(lambda: theirs("marginals"), marginals),
        f"within {error:.0e}",
    )
    yield Row(f"{work}: the best trees", "torch-struct TreeCRF", *side_by_side(lambda: theirs("argmax"), best), "equal")


def cky(data, threads):
    """Both sides start from an array of scores, and give arrays."""
    for title, lattice in CKY.items():
        yield from _cky_rows(title, lattice, threads)


def _grammar_row(title, lattice, threads):
    (torch, torch_struct), random = _torch(threads), np.random.default_rng(0)
    model = ebmdsl.compile(source=f"{_SYMBOLS}{lattice}\nloss free_energy_loss()", backend="c", threads=threads)
    says = random.normal(size=(GRAMMAR_SENTENCES, GRAMMAR_WORDS, PRETERMINALS)).astype(np.float32) - 5
    for name, offset in (("rule", 9), ("root", 3)):
        model.params[name] = random.normal(size=model.params[name].shape).astype(np.float32) - offset

    def theirs():
        terms, rule, root = (
            torch.tensor(x, requires_grad=True) for x in (says, *map(model.params.get, ("rule", "root")))
        )
        shared = (x.expand(len(says), *x.shape) for x in (rule, root))
        (loss := -torch_struct.SentCFG((terms, *shared)).partition.mean()).backward()
        return loss.item(), rule.grad.numpy()

    def ours():
        return model.loss_and_grad({"says": says}, inputs="says")

    (expected, slopes), (value, gradients) = theirs(), ours()
    error = np.abs(gradients["rule"] - slopes).max() / np.abs(slopes).max()
    require(abs(value - expected) < 1e-3 and error < 1e-3, f"losses {expected}, {value}; gradients {error}")
    work = f"{title}, {NONTERMINALS} + {PRETERMINALS} symbols, {len(says)} x {GRAMMAR_WORDS} words, with gradient"
    agreement = f"loss {expected:.4f}, {value:.4f}; gradients within {error:.0e}"
    return Row(work, "torch-struct SentCFG", *side_by_side(theirs, ours, rounds=2), agreement)


def grammar(data, threads):
    """The sentences share the rules, and each word has scores of its own for the preterminals."""
    for title, lattice in GRAMMARS.items():
        yield _grammar_row(title, lattice, threads)


def _plain_c():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", HERE / "folding.c", "-o", f"{folder}/folding.so"]
        subprocess.run([*command, "-lm"], check=True)
        library = ctypes.CDLL(f"{folder}/folding.so")
    library.best.restype = ctypes.c_double
    return library


def _folder(lattice, threads):
    model = ebmdsl.compile(source=_BASES + lattice, backend="c", threads=threads)
    model.params["pairing"] = PAIRING
    return model


def _folding_rows(title, lattice, threads):
    library, model = _plain_c(), _folder(lattice, threads)
    base = np.random.default_rng(0).integers(4, size=BASES).astype(np.int32)
    given, sample = (BASES, base.ctypes, PAIRING.ctypes, ctypes.c_float(0)), [{"base": base}]

    def their_best():
        return library.best(*given, np.empty(BASES, np.int32).ctypes)

    def their_marginals():
        library.marginals(*given, ctypes.c_double(-1.2), (out := np.zeros((BASES, BASES))).ctypes)
        return out

    def best():
        return model.predict(sample, latents="min")[0].energy

    def marginals():
        return model.marginals(sample)[0]["mate"]

    error = np.abs(marginals() - their_marginals()).max()
    require(best() == their_best() and error < 1e-4, f"energies {their_best()}, {best()}; marginals {error}")
    yield Row(f"{title}, {BASES} bases: the best", "Plain C", *side_by_side(their_best, best), f"energy {best():.0f}")
    yield Row(
        f"{title}, {BASES} bases: the marginals",
        "Plain C",
        *side_by_side(their_marginals, marginals),
        f"within {error:.0e}",
    )


def folding(data, threads):
    """The peer is folding.c. The last row times the same model at twice the length."""
    for title, lattice in FOLDS.items():
        yield from _folding_rows(title, lattice, threads)
    model, random = _folder(FOLDS["Folding"], threads), np.random.default_rng(0)
    short, long = ([{"base": random.integers(4, size=length)}] for length in (BASES // 2, BASES))
    times = side_by_side(lambda: model.marginals(short), lambda: model.marginals(long))
    yield Finding(
        f"Folding, the growth from {BASES // 2} to {BASES} bases",
        times[1],
        f"{times[1] / times[0]:.1f} times as long as {BASES // 2} bases",
    )
