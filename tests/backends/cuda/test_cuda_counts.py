"""How often a query calls on the device, and how often it waits for it. On a GPU each costs some microseconds.

A call is a launch of one of our kernels, an operation of CuPy or an upload. The counts are those of a second query on
the same `Dataset`, as in training, and do not grow with the data.
"""

import numpy as np
import pytest

import ebmdsl
from tests.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")

GAUSSIAN_HMM = """
size T
input x[T] : real[12]
latent y[T] : 4
param first[4]
param A[4, 4]
param mu[4, 12] = normal(0.3)
param logsd[4, 12]
factor start: first[y[0]] - softmin(first)
factor move for t in T: A[y[t-1], y[t]] - softmin(A[y[t-1]])
factor emit for t in T: sqnorm((x[t] - mu[y[t]]) * exp(-logsd[y[t]])) / 2 + sum(logsd[y[t]]) + 12 * 0.9189385332
loss free_energy_loss()
"""


def counted(emulator, query, data):
    query(data)
    emulator.counters.reset()
    query(data)
    return np.array([emulator.counters.calls, emulator.counters.waits])


@pytest.mark.parametrize("samples", [2, 30])
def test_a_chain(generated_cuda, emulator, samples):
    model, random = ebmdsl.compile(ROOT / "models" / "ocr.ebm", backend="cuda"), np.random.default_rng(0)
    model.params["W"], model.params["A"] = random.normal(size=(26, 128)) / 10, random.normal(size=(26, 26))
    data = model.read({"x": random.random((samples, 5, 128), np.float32), "y": random.integers(26, size=(samples, 5))})
    assert (counted(emulator, model.predict, data) <= [10, 3]).all()
    assert (counted(emulator, model.loss_and_grad, data) <= [42, 9]).all()


def test_a_hidden_markov_model(generated_cuda, emulator):
    model = ebmdsl.compile(source=GAUSSIAN_HMM, backend="cuda")
    data = model.read({"x": np.random.default_rng(0).normal(size=(2, 50, 12)).astype(np.float32)})
    assert (counted(emulator, model.marginals, data) <= [26, 4]).all()
    assert (counted(emulator, model.loss_and_grad, data) <= [53, 8]).all()


@pytest.mark.parametrize("levels", [16, 17])
@pytest.mark.parametrize(("method", "calls"), [("loopy", 3), ("trws", 4)])
def test_an_iteration_on_a_grid(cuda, emulator, levels, method, calls):
    """The grid is large enough to be folded, and to be spread over several blocks at 17 labels."""
    random, counts = np.random.default_rng(0), []
    pair = {name: random.integers(100, 130, size=(32, 32, 3)) for name in ("left", "right")}
    for iterations in (1, 2):
        options = ebmdsl.Inference(method, iterations, tolerance=0)
        model = ebmdsl.compile(ROOT / "models" / "stereo.ebm", "cuda", consts={"levels": levels}, inference=options)
        emulator.counters.reset()
        (answer,) = model.predict([pair])
        assert not (answer.exact or answer.converged)
        counts.append([emulator.counters.calls, emulator.counters.waits])
    assert np.diff(counts, axis=0).tolist() == [[calls, 1]]
    blocks = [blocks for name, blocks, _ in emulator.counters.grids if name in ("propagate", "tighten")]
    assert len(blocks) == 4 and min(blocks) >= (1 if levels == 16 else 256)
