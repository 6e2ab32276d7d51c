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
from ebmdsl.backends.arrays import to_host
from ebmdsl.torch import Layer

MODEL = Path(__file__).parents[1] / "models" / "scores.ebm"
SHAPES = [(32, 25, 9), (256, 50, 26), (64, 200, 128)]
NAMES = {"A": "transitions", "first": "start_transitions", "last": "end_transitions"}


class Peer:
    """pytorch-crf on random scores and tags."""

    def __init__(self, batch, length, labels, device="cpu"):
        torch.manual_seed(0)
        self._crf = CRF(labels, batch_first=True).to(device)
        self.scores = torch.randn(batch, length, labels, device=device, requires_grad=True)
        self.tags = torch.randint(labels, (batch, length), device=device)
        self.arrays = {"score": self.scores.detach().cpu().numpy(), "y": self.tags.cpu().numpy()}

    def twin(self, backend, threads):
        """Our model, with the same parameters."""
        model = ebmdsl.compile(MODEL, backend=backend, threads=threads, consts={"labels": self._crf.num_tags})
        for ours, theirs in NAMES.items():
            model.params[ours] = -getattr(self._crf, theirs).detach().cpu().numpy()
        return model

    def loss(self):
        self._crf.zero_grad()
        self.scores.grad = None
        loss = -self._crf(self.scores, self.tags, reduction="mean")
        loss.backward()
        return loss.item()

    def loss_and_grad(self):
        """As ours gives them."""
        value = self.loss()
        gradients = {ours: -getattr(self._crf, theirs).grad.cpu().numpy() for ours, theirs in NAMES.items()}
        return value, gradients | {"score": self.scores.grad.cpu().numpy().reshape(-1, self._crf.num_tags)}

    def paths(self):
        with torch.no_grad():
            return self._crf.decode(self.scores)


def calls(model, arrays):
    """Our loss with its gradients, and our decoding."""
    return (
        lambda: model.loss_and_grad(arrays, inputs=["score"]),
        lambda: [answer["y"] for answer in model.predict({"score": arrays["score"]})],
    )


def same_losses(theirs, ours):
    (expected, wanted), (value, gradients) = theirs, ours
    error = max(np.abs(own - to_host(gradients[name])).max() / np.abs(own).max() for name, own in wanted.items())
    require(abs(value - expected) < 1e-5 * expected and error < 1e-3, f"losses {expected}, {value}; gradients {error}")
    return f"loss {expected:.3f}, {value:.3f}; gradients within {error:.0e}"


def same_paths(model, scores, theirs, ours):
    """Two paths may differ where their scores tie to float32's precision."""
    energies = [model.energy({"score": scores, "y": np.array(paths)}) for paths in (theirs, ours)]
    require(np.allclose(*energies, rtol=1e-6), "the best paths differ in energy")
    return f"{sum(a == b for a, b in zip(theirs, ours, strict=True))} of {len(ours)} paths the same"


def compare(batch, length, labels, threads):
    peer, shape = Peer(batch, length, labels), f"{batch} x {length} x {labels}"
    model = peer.twin("c", threads)
    our_loss, our_paths = calls(model, peer.arrays)
    agreement, expected = same_losses(peer.loss_and_grad(), our_loss()), peer.loss()
    yield Row(f"Loss with gradient, {shape}", "pytorch-crf", *side_by_side(peer.loss, our_loss), agreement)

    layer = Layer(model)

    def layer_loss():
        layer.zero_grad()
        peer.scores.grad = None
        loss = layer(peer.scores, peer.tags)
        loss.backward()
        return loss.item()

    require(abs((value := layer_loss()) - expected) < 1e-5 * expected, f"losses {expected}, {value}")
    agreement = f"loss {expected:.3f}, {value:.3f}"
    yield Row(f"The same through `Layer`, {shape}", "pytorch-crf", *side_by_side(peer.loss, layer_loss), agreement)

    agreement = same_paths(model, peer.arrays["score"], peer.paths(), our_paths())
    yield Row(f"Decoding, {shape}", "pytorch-crf", *side_by_side(peer.paths, our_paths), agreement)


def scores(data, threads):
    warnings.filterwarnings("ignore", "where received a uint8 condition")  # from inside pytorch-crf
    if threads:
        torch.set_num_threads(threads)
    for shape in SHAPES:
        yield from compare(*shape, threads)
