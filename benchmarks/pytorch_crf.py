"""The loss with its gradients, and decoding, from given scores.

Both sides start each call from plain arrays, so ours includes checking and packing them. Both return the
gradients of the scores and of the parameters, and lists of labels. Each row is repeated for the model written another
way, and for sequences whose lengths differ.
"""

import functools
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
# scores.ebm with one rule for all steps, the links read forwards from a transposed table, and the ends as conditions.
OTHER_WAY = """
const labels = 26
size T
input score[T, labels] : real
output y[T] : labels
param B[labels, labels]
param ends[2, labels]
factor gain for t in T: -(score[t, y[t]] + (ends[0, y[t]] if t == 0 else 0) + (ends[1, y[t]] if t == T - 1 else 0))
factor move for t in T - 1: -B[y[t+1], y[t]]
loss softmin(E over truth) - softmin(E over all)
"""


class Peer:
    """pytorch-crf on random scores and tags."""

    def __init__(self, batch, length, labels, device="cpu"):
        torch.manual_seed(0)
        self.crf = CRF(labels, batch_first=True).to(device)
        self.scores = torch.randn(batch, length, labels, device=device, requires_grad=True)
        self.tags = torch.randint(labels, (batch, length), device=device)
        self.mask = None
        self.arrays = {"score": self.scores.detach().cpu().numpy(), "y": self.tags.cpu().numpy()}

    def twin(self, backend, threads):
        """Our model, with the same parameters."""
        model = ebmdsl.compile(MODEL, backend=backend, threads=threads, consts={"labels": self.crf.num_tags})
        for ours, theirs in NAMES.items():
            model.params[ours] = -getattr(self.crf, theirs).detach().cpu().numpy()
        return model

    def loss(self):
        self.crf.zero_grad()
        self.scores.grad = None
        loss = -self.crf(self.scores, self.tags, self.mask, reduction="mean")
        loss.backward()
        return loss.item()

    def loss_and_grad(self):
        """As ours gives them."""
        value = self.loss()
        gradients = {ours: -getattr(self.crf, theirs).grad.cpu().numpy() for ours, theirs in NAMES.items()}
        return value, gradients | {"score": self.scores.grad.cpu().numpy().reshape(-1, self.crf.num_tags)}

    def paths(self):
        with torch.no_grad():
            return self.crf.decode(self.scores, self.mask)


def calls(model, arrays):
    """Our loss with its gradients, and our decoding."""
    return (
        lambda: model.loss_and_grad(arrays, inputs=["score"]),
        lambda: [answer["y"] for answer in model.predict({"score": arrays["score"]})],
    )


def layer_loss(layer, peer):
    layer.zero_grad()
    peer.scores.grad = None
    loss = layer(peer.scores, peer.tags, mask=peer.mask)
    loss.backward()
    return loss.item()


def layer_paths(layer, peer):
    """As lists without the padding, which is how the peer gives them."""
    paths = layer.decode(peer.scores, mask=peer.mask)["y"].tolist()
    if peer.mask is None:
        return paths
    return [path[:length] for path, length in zip(paths, peer.mask.sum(1).tolist(), strict=True)]


def same_values(expected, value):
    require(abs(value - expected) < 1e-5 * expected, f"losses {expected}, {value}")
    return f"loss {expected:.3f}, {value:.3f}"


def same_losses(theirs, ours):
    (expected, wanted), (value, gradients) = theirs, ours
    error = max(np.abs(own - to_host(gradients[name])).max() / np.abs(own).max() for name, own in wanted.items())
    require(abs(value - expected) < 1e-5 * expected and error < 1e-3, f"losses {expected}, {value}; gradients {error}")
    return f"loss {expected:.3f}, {value:.3f}; gradients within {error:.0e}"


def same_paths(model, scores, theirs, ours):
    """Two paths may differ where their scores tie to float32's precision."""
    energies = [
        model.energy([{"score": rows[: len(path)], "y": path} for rows, path in zip(scores, paths, strict=True)])
        for paths in (theirs, ours)
    ]
    require(np.allclose(*energies, rtol=1e-6), "the best paths differ in energy")
    return f"{sum(a == b for a, b in zip(theirs, ours, strict=True))} of {len(ours)} paths the same"


def compare(batch, length, labels, threads):
    peer, shape = Peer(batch, length, labels), f"{batch} x {length} x {labels}"
    model = peer.twin("c", threads)
    our_loss, our_paths = calls(model, peer.arrays)
    agreement, expected = same_losses(peer.loss_and_grad(), our_loss()), peer.loss()
    yield Row(f"Loss with gradient, {shape}", "pytorch-crf", *side_by_side(peer.loss, our_loss), agreement)

    layer = Layer(model)
    ours = functools.partial(layer_loss, layer, peer)
    agreement = same_values(expected, ours())
    yield Row(f"Loss with gradient through `Layer`, {shape}", "pytorch-crf", *side_by_side(peer.loss, ours), agreement)

    for work, ours in [("Decoding", our_paths), ("Decoding through `Layer`", lambda: layer_paths(layer, peer))]:
        agreement = same_paths(model, peer.arrays["score"], peer.paths(), ours())
        yield Row(f"{work}, {shape}", "pytorch-crf", *side_by_side(peer.paths, ours), agreement)


def compare_other_way(batch, length, labels, threads):
    peer = Peer(batch, length, labels)
    model = ebmdsl.compile(source=OTHER_WAY, backend="c", threads=threads, consts={"labels": labels})
    theirs = {name: getattr(peer.crf, name).detach().numpy() for name in NAMES.values()}
    model.params["B"] = theirs["transitions"].T
    model.params["ends"] = [theirs["start_transitions"], theirs["end_transitions"]]
    yield from variant(peer, model, {}, f"written another way, {batch} x {length} x {labels}")


def compare_masked(batch, length, labels, threads):
    """The mask keeps between half and all of each sequence."""
    peer = Peer(batch, length, labels)
    lengths = torch.randint(length // 2, length + 1, (batch,))
    peer.mask = torch.arange(length) < lengths[:, None]
    model = peer.twin("c", threads)
    yield from variant(peer, model, {"lengths": lengths.numpy()}, f"masked, {batch} x {length} x {labels}")


def variant(peer, model, lengths, suffix):
    """The four rows of `compare`, for another model or with `lengths`."""
    inputs, arrays, layer = {"score": peer.arrays["score"]} | lengths, peer.arrays | lengths, Layer(model)
    losses = {
        "Loss with gradient": lambda: model.loss_and_grad(arrays, inputs=["score"])[0],
        "Loss with gradient through `Layer`": lambda: layer_loss(layer, peer),
    }
    for work, ours in losses.items():
        yield Row(f"{work}, {suffix}", "pytorch-crf", *side_by_side(peer.loss, ours), same_values(peer.loss(), ours()))
    paths = {
        "Decoding": lambda: [answer["y"] for answer in model.predict(inputs)],
        "Decoding through `Layer`": lambda: layer_paths(layer, peer),
    }
    for work, ours in paths.items():
        agreement = same_paths(model, peer.arrays["score"], peer.paths(), ours())
        yield Row(f"{work}, {suffix}", "pytorch-crf", *side_by_side(peer.paths, ours), agreement)


def scores(data, threads):
    warnings.filterwarnings("ignore", "where received a uint8 condition")  # from inside pytorch-crf
    if threads:
        torch.set_num_threads(threads)
    for shape in SHAPES:
        yield from compare(*shape, threads)
    for shape in SHAPES[:2]:
        yield from compare_other_way(*shape, threads)
        yield from compare_masked(*shape, threads)
