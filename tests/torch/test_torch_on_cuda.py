"""The layer on the cuda back end."""

import numpy as np
import torch
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.torch import Layer

MODEL = "input x : real[2]\noutput y : 2\nparam W[2, 2] = normal(1)\nfactor score: dot(W[y], x)\nloss nll()"
DATA = {"x": np.arange(8.0).reshape(4, 2), "y": np.array([0, 1, 1, 0])}


def test_a_backward_pass_runs_on_the_gpu_of_its_forward_pass(cuda, emulator):
    layers = [Layer(ebmdsl.compile(source=MODEL, backend=backend)) for backend in ("c", "cuda")]
    losses = [layer(**DATA, reduction="none") for layer in layers]
    emulator.settings.current_device = 1
    for loss in losses:
        loss.square().sum().backward()
    assert_allclose(*(next(layer.parameters()).grad for layer in layers), rtol=1e-4)
    assert emulator.settings.current_device == 1


def test_tensors_come_and_go_on_any_stream(cuda, request):
    """Only on a real GPU do they pass through DLPack."""
    device = "cuda" if request.config.getoption("--gpu") else "cpu"
    gradients = []
    for backend in ("c", "cuda"):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            layer = Layer(ebmdsl.compile(source=MODEL, backend=backend)).to(device)
            x = torch.tensor(DATA["x"], dtype=torch.float32, device=device, requires_grad=True)
            layer(x=x.sin(), y=torch.tensor(DATA["y"], device=device), reduction="none").square().sum().backward()
            gradients.append(torch.cat([x.grad, next(layer.parameters()).grad]).cpu())
    assert_allclose(*gradients, rtol=1e-4)
