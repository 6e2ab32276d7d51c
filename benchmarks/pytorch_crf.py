"""The loss with its gradients, and decoding, from given scores.

Both sides start each call from plain arrays, so ours includes checking and packing them. Both return the
gradients of the scores and of the parameters, and lists of labels.
"""

import warnings
from pathlib import Path

import numpy as np
import torch
from torchcrf import CRF

import ebmdsl
from benchmarks.report import Row, require, side_by_side
from ebmdsl.torch import Layer

MODEL = Path(__file__).parents[1] / "models" / "scores.ebm"
SHAPES = [(32, 25, 9), (256, 50, 26), (64, 200, 128)]
NAMES = {"A": "transitions", "first": "start_transitions", "last": "end_transitions"}


def compare(batch, length, labels, threads):
    torch.manual_seed(0)
    peer = CRF(labels, batch_first=True)
    scores, tags = (
        torch.randn(batch, length, labels, requires_grad=True),
        torch.randint(labels, (batch, length)),
    )
    model = ebmdsl.compile(MODEL, backend="c", threads=threads, consts={"labels": labels})
    for ours, theirs in NAMES.items():
        model.params[ours] = -getattr(peer, theirs).detach().numpy()
    arrays = {"score": scores.detach().numpy(), "y": tags.numpy()}

    def their_loss():
        peer.zero_grad()
        scores.grad = None
        loss = -peer(scores, tags, reduction="mean")
        loss.backward()
        return loss.item()

    def our_loss():
        return model.loss_and_grad(arrays, inputs=["score"])

    def their_paths():
        with torch.no_grad():
            return peer.decode(scores)

    def our_paths():
        return [answer["y"] for answer in model.predict({"score": arrays["score"]})]

    expected, (value, gradients) = their_loss(), our_loss()
    pairs = [(-getattr(peer, theirs).grad.numpy(), gradients[ours]) for ours, theirs in NAMES.items()]
    pairs.append((scores.grad.numpy().reshape(-1, labels), gradients["score"]))
    error = max(np.abs(a - b).max() / np.abs(a).max() for a, b in pairs)
    require(
        abs(value - expected) < 1e-5 * expected and error < 1e-3,
        f"losses {expected}, {value}; gradients {error}",
    )
    shape = f"{batch} x {length} x {labels}"
    agreement = f"loss {expected:.3f}, {value:.3f}; gradients within {error:.0e}"
    yield Row(f"Loss with gradient, {shape}", "pytorch-crf", *side_by_side(their_loss, our_loss), agreement)

    layer = Layer(model)

    def layer_loss():
        layer.zero_grad()
        scores.grad = None
        loss = layer(scores, tags)
        loss.backward()
        return loss.item()

    require(abs((value := layer_loss()) - expected) < 1e-5 * expected, f"losses {expected}, {value}")
    agreement = f"loss {expected:.3f}, {value:.3f}"
    yield Row(f"The same through `Layer`, {shape}", "pytorch-crf", *side_by_side(their_loss, layer_loss), agreement)

    # Two paths may differ where their scores tie to float32's precision.
    same = sum(a == b for a, b in zip(their_paths(), our_paths(), strict=True))
    energies = [model.energy({"score": arrays["score"], "y": np.array(paths())}) for paths in (their_paths, our_paths)]
    require(np.allclose(*energies, rtol=1e-6), "the best paths differ in energy")
    agreement = f"{same} of {batch} paths the same"
    yield Row(f"Decoding, {shape}", "pytorch-crf", *side_by_side(their_paths, our_paths), agreement)


def scores(data, threads):
    warnings.filterwarnings("ignore", "where received a uint8 condition")  # from inside pytorch-crf
    if threads:
        torch.set_num_threads(threads)
    for shape in SHAPES:
        yield from compare(*shape, threads)
