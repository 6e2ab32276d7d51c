"""Dependency trees beside torch-struct and ufal.chu_liu_edmonds, a matching beside SciPy, and the bundled parser."""

import time
import warnings
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding, Row, require, side_by_side

MODELS = Path(__file__).parents[1] / "models"
SENTENCES, WORDS, ITEMS = 32, 30, 1000
BY_WORD = """
size T
input score[T, T + 1] : real
output head[T] : {kind}
factor arc for m in T: -score[m, head[m]]
"""
# The same energy from the scores in torch-struct's layout: [head, word], with the root's on the diagonal.
BY_HEAD = """
size T
input score[T, T] : real
output head[T] : {kind}
factor arcs: -sum(score[head[m] - 1, m] if head[m] > 0 else score[m, m] for m in T)
"""


def _by_word(by_head):
    """From torch-struct's layout to ours, with 0 for a word's arc to itself."""
    is_root = np.eye(WORDS, dtype=bool)
    return np.concatenate([by_head[:, is_root, None], np.where(is_root, 0, by_head.transpose(0, 2, 1))], 2)


def _cases(kind, threads):
    """The scores in torch-struct's layout; and for each way to write the model, its name, the model and its data."""
    scores = np.random.default_rng(0).normal(size=(SENTENCES, WORDS, WORDS)).astype(np.float32)
    ways = [
        ("", BY_WORD, np.ascontiguousarray(_by_word(scores))),
        (", as one sum over scores by head", BY_HEAD, scores),
    ]
    models = (ebmdsl.compile(source=source.format(kind=kind), threads=threads) for _, source, _ in ways)
    return scores, [(name, model, {"score": x}) for (name, _, x), model in zip(ways, models, strict=True)]


def _torch_struct(threads):
    import torch
    import torch_struct

    if threads:
        torch.set_num_threads(threads)
    warnings.filterwarnings("ignore", ".* does not define `arg_constraints`")
    return torch, torch_struct


def _marginal_rows(work, cases, theirs):
    for name, model, data in cases:

        def ours(model=model, data=data):
            return model.marginals(data, arrays=True).padded("head")

        error = np.abs(ours() - _by_word(theirs())).max()
        require(error < 1e-4, f"the marginals differ by {error}")
        what = f"{work}, marginals of {SENTENCES} x {WORDS} words{name}"
        yield Row(what, "torch-struct", *side_by_side(theirs, ours), f"within {error:.0e}")


def _best_rows(work, cases, peer, theirs):
    for name, model, data in cases:

        def ours(model=model, data=data):
            return model.predict(data, arrays=True).padded("head")

        require(np.array_equal(ours(), theirs()), "the best trees differ")
        what = f"{work}, the best of {SENTENCES} x {WORDS} words{name}"
        yield Row(what, peer, *side_by_side(theirs, ours), "the same heads")


def projective_trees(data, threads):
    """One word under the root, on both sides."""
    (torch, torch_struct), (scores, cases) = _torch_struct(threads), _cases("projective_tree", threads)

    def distribution():
        return torch_struct.DependencyCRF(torch.from_numpy(scores).requires_grad_(), multiroot=False)

    def best():
        return _by_word(distribution().argmax.detach().numpy()).argmax(2)

    yield from _marginal_rows("Projective trees", cases, lambda: distribution().marginals.detach().numpy())
    yield from _best_rows("Projective trees", cases, "torch-struct", best)


def spanning_trees(data, threads):
    """The marginals have one word under the root. The best has any number, since ufal's does."""
    from ufal.chu_liu_edmonds import chu_liu_edmonds

    (torch, torch_struct), (scores, cases) = _torch_struct(threads), _cases("tree", threads)
    square = np.pad(_by_word(scores), [(0, 0), (1, 0), (0, 0)]).astype(np.float64)

    def marginals():
        return torch_struct.NonProjectiveDependencyCRF(torch.from_numpy(scores), multiroot=False).marginals.numpy()

    def best():
        return [chu_liu_edmonds(matrix)[0][1:] for matrix in square]

    yield from _marginal_rows("Non-projective trees", cases, marginals)
    yield from _best_rows(
        "Non-projective trees", _cases("tree(multiroot = 1)", threads)[1], "ufal.chu_liu_edmonds", best
    )


def assignment(data, threads):
    """ebmdsl calls SciPy's solver, so this shows what it adds around that."""
    from scipy.optimize import linear_sum_assignment

    costs = np.random.default_rng(0).random((ITEMS, ITEMS), np.float32)
    source = "size N\ninput cost[N, N] : real\noutput mate[N] : matching[N]\nfactor f for n in N: cost[n, mate[n]]"
    model = ebmdsl.compile(source=source, threads=threads)

    def theirs():
        return linear_sum_assignment(costs)[1]

    def ours():
        return model.predict({"cost": costs[None]}, arrays=True)["mate"]

    require(np.array_equal(ours(), theirs()), "the matchings differ")
    yield Row(f"The best matching of {ITEMS:,} items", "SciPy", *side_by_side(theirs, ours), "the same matching")


def parser(data, threads):
    """Trained on the development set and scored on the test set, with the given parts of speech and all punctuation."""
    model, start = ebmdsl.compile(MODELS / "parser.ebm", threads=threads), time.perf_counter()
    model.fit(data / "ud-ewt/en_ewt-ud-dev.conllu.gz", optimizer="adagrad", epochs=3)
    seconds, figures = time.perf_counter() - start, model.evaluate(data / "ud-ewt/en_ewt-ud-test.conllu.gz")
    yield Finding("Training `parser` for 3 epochs", seconds, f"UAS {figures['uas']:.4f}, LAS {figures['las']:.4f}")
