"""A chart as a layer: padded scores of spans in, and a loss, trees and marginals out."""

import pytest

import ebmdsl

torch = pytest.importorskip("torch")

CKY = """
    size T
    input  score[T, T] : real[3]
    output label[T, T] : 3 = 0
    lattice tree for i in T, j in T, labelled in 2 where i <= j to (0, T-1, 1):
      start (i, i, 0)
      arc (i, k, 1) & (k+1, j, 1) -> (i, j, 0) for k in T
      arc (i, j, 0) -> (i, j, 1) for c in 3 where c > 0 sets label[i, j] = c: -score[i, j, c]
    loss nll()
"""


def test_the_gradient_of_a_parser_is_its_marginals_less_its_labels():
    layer, lengths = ebmdsl.torch.Layer(ebmdsl.compile(source=CKY, dtype="float64"), reduction="sum"), {"T": [4, 2]}
    score = torch.randn(2, 4, 4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    best = layer.decode(score, lengths=lengths)
    assert (best["label"] > 0).sum((1, 2)).tolist() == [7, 3] and best["tree"][:, 0].tolist() == [[0, 3, 1], [0, 1, 1]]
    layer(score, best["label"], lengths=lengths).backward()
    marginals, labels = layer.marginals(score, lengths=lengths)["label"], best["label"][..., None] == torch.arange(3)
    torch.testing.assert_close(score.grad[..., 1:], (marginals - labels.double())[..., 1:])
    ranked, energies = layer.nbest(score, k=3, lengths=lengths)
    assert torch.equal(ranked["label"][:, 0], best["label"]) and (energies.diff() > 0).all()
    assert layer.sample(score, n=5, lengths=lengths)[0]["label"].shape == (2, 5, 4, 4)
