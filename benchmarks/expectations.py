"""Entropy, expected cost and the gradient of marginals beside torch-struct; and minimum-risk training."""

import functools
import warnings
from pathlib import Path

import torch
from torch_struct import LinearChainCRF

import ebmdsl
from benchmarks.report import Finding, Row, require, side_by_side
from ebmdsl.torch import Layer

MODELS = Path(__file__).parents[1] / "models"
SHAPE = 32, 25, 9
COMMON = "size T\ninput score[T] : real[9]\noutput y[T] : 9\nparam A[9, 9] = normal(1)\n"
SOURCES = {
    "": COMMON + "factor emit for t in T: -score[t, y[t]]\nfactor link for t in T: A[y[t-1], y[t]]",
    ", written another way": COMMON
    + "factor first: -score[0, y[0]]\nfactor step for t in T - 1: A[y[t], y[t+1]] - score[t+1, y[t+1]]",
}


def their_chain(links, scores):
    """Its potentials are [batch, step, label after, label before]."""
    first = torch.nn.functional.pad(scores[:, :1, None, :], (0, 0, 0, 0, 0, scores.shape[1] - 2))
    with warnings.catch_warnings(action="ignore"):
        return LinearChainCRF(scores[:, 1:, :, None] - links.T + first)


def their_probabilities(links, scores, tags):
    pairs = their_chain(links, scores).marginals
    return torch.cat([pairs[:, :1].sum(2), pairs.sum(3)], 1).gather(2, tags[..., None])


# For each, the peer's function and ours.
WORK = {
    "Entropy": (
        lambda links, scores, tags: their_chain(links, scores).entropy.mean(),
        lambda layer, scores, tags: layer(scores, loss="entropy()"),
    ),
    "Expected Hamming cost": (
        lambda *given: (1 - their_probabilities(*given)).sum() / SHAPE[0],
        lambda layer, scores, tags: layer(scores, tags, loss="expected_cost()"),
    ),
    "Logarithms of marginals": (
        lambda *given: -their_probabilities(*given).log().mean(),
        lambda layer, scores, tags: -layer.marginals(scores)["y"].gather(2, tags[..., None]).log().mean(),
    ),
}


def with_gradients(function, model, links, scores, tags):
    value = function(model, scores, tags)
    return value.item(), *torch.autograd.grad(value, [links, scores])


def expectations(data, threads):
    if threads:
        torch.set_num_threads(threads)
    torch.manual_seed(0)
    scores, tags = torch.randn(SHAPE, requires_grad=True), torch.randint(SHAPE[2], SHAPE[:2])
    for way, source in SOURCES.items():
        layer = Layer(ebmdsl.compile(source=source, threads=threads))
        for name, functions in WORK.items():
            theirs, ours = (
                functools.partial(with_gradients, function, model, layer.A, scores, tags)
                for function, model in zip(functions, (layer.A, layer), strict=True)
            )
            (expected, *wanted), (value, *found) = theirs(), ours()
            error = max(float((a - b).abs().max() / a.abs().max()) for a, b in zip(wanted, found, strict=True))
            agreement = f"{expected:.3f}, {value:.3f}; gradients within {error:.0e}"
            require(abs(value - expected) < 1e-4 * expected and error < 1e-3, agreement)
            work = f"{name} with gradient, {' x '.join(map(str, SHAPE))}{way}"
            yield Row(work, "torch-struct", *side_by_side(theirs, ours), agreement)


def minimum_risk(data, threads):
    model = ebmdsl.compile(MODELS / "ocr.ebm", threads=threads)
    for loss, after in (("nll()", ""), ("expected_cost()", ", after `nll()`")):
        last = model.fit(data / "ocr-letters/train.npz", loss=loss)[-1]
        figures = model.evaluate(data / "ocr-letters/test.npz", "expected_cost()")
        result = f"letters {figures['accuracy']:.4f}, expected mistakes a word {figures['loss']:.3f}"
        yield Finding(f"The risk of `ocr` under `{loss}`{after}", last["seconds"], f"{result}; {last['epoch']} epochs")
