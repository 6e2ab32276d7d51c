"""Pseudo-likelihood, score matching and a shared partition function through the layer, against autograd."""

import pytest
import torch

import ebmdsl
from ebmdsl.torch import Layer

CHAIN = "size T\noutput y[T] : 3\nparam A[3, 3] = normal(1)\nfactor link for t in T: A[y[t-1], y[t]]\n"


def layer_of(source, **options):
    torch.manual_seed(0)
    return Layer(ebmdsl.compile(source=source, dtype="float64", backend="numpy"), **options)


def assert_same(found, expected, leaves):
    torch.testing.assert_close(found, expected)
    weights = torch.arange(1.0, len(found) + 1)
    torch.testing.assert_close(*(torch.autograd.grad((weights * each).sum(), leaves) for each in (found, expected)))


def test_pseudo_likelihood_gives_inputs_and_parameters_their_gradients():
    layer = layer_of(CHAIN + "input x[T] : real[3]\nfactor own for t in T: x[t, y[t]]\nloss pseudo_likelihood()")
    x, y = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True), torch.randint(3, (2, 4))
    pad = torch.nn.functional.pad
    energies = x + pad(layer.A[y[:, :-1]], (0, 0, 1, 0)) + pad(layer.A.T[y[:, 1:]], (0, 0, 0, 1))
    expected = torch.nn.functional.cross_entropy(-energies.transpose(1, 2), y, reduction="none").sum(1)
    assert_same(layer(x, y, reduction="none"), expected, [x, layer.A])


def test_a_shared_partition_function_takes_each_samples_weight():
    layer, y = layer_of(CHAIN + "loss nll()"), torch.randint(3, (5, 2))
    expected = layer.A[y[:, 0], y[:, 1]] + torch.logsumexp(-layer.A, (0, 1))
    assert_same(layer(y, reduction="none"), expected, [layer.A])


@pytest.mark.parametrize("latent", ["", "latent k : 1\n"], ids=["generated", "by differences"])
def test_score_matching_gives_an_input_the_gradient_of_the_draws_that_it_took(latent):
    layer = layer_of(
        f"input c : real[2]\noutput y : real[2]\n{latent}factor f: sum(sin(c * y))\nloss score_matching(0.5)"
    )
    c, y = torch.randn(3, 2, dtype=torch.float64, requires_grad=True), torch.randn(3, 2, dtype=torch.float64)

    def seeded(c):
        torch.manual_seed(1)
        return layer(c, y, reduction="none")

    assert torch.autograd.gradcheck(seeded, [c], atol=1e-5)
