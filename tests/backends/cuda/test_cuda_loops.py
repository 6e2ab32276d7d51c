"""Generated kernels on the GPU beside the NumPy program, in each way that threads can share their work."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.cuda import loops
from ebmdsl.learn.toy_problem import ToyProblem
from tests.support.paths import ROOT

# Each is a few builds by g++, so all of them run only on request.
MODELS = ["denoise", "siamese", "tree_tagger"]
if os.environ.get("EBMDSL_GENERATE") == "always":
    MODELS = sorted(path.stem for path in (ROOT / "models").glob("*.ebm"))
    MODELS.remove("reader")  # made-up samples have no path through its lexicon

# Sums and minima over a sample's rows and over all rows, a scatter into few entries and one into many, and a check.
POOLING = """
size T
input x[T] : real[3]
input k[T] : 3
input word[T] : 5000
input shift[T] : int
output y : 2
param W[2, 3] = normal(1)
param u[3] = normal(1)
param v[5000] = normal(1)
factor soft: logsumexp(sin(W[y, 0] * x[t, 0]) for t in T)
factor least: min(tanh(W[y, 1]) * x[t, 1] for t in T)
factor average: y * mean(sin(W[0, 2] * x[t, 2]) + cos(u[k[t] + shift[t]] * x[t, 0]) * v[word[t]] for t in T)
loss nll()
"""


def sequences(lengths):
    random = np.random.default_rng(0)
    return [
        {
            "x": random.normal(size=(length, 3)),
            "k": random.integers(3, size=length),
            "word": random.integers(5000, size=length),
            "shift": np.zeros(length, int),
            "y": number % 2,
        }
        for number, length in enumerate(lengths)
    ]


@pytest.fixture
def launches(generated_cuda, monkeypatch):
    """The `Sharing` of each launch of a nest. Sums are done in parts from fewer terms than usual."""
    made, choose = [], loops.sharing
    monkeypatch.setattr(loops, "FEWEST_TERMS_IN_PARTS", 2048)
    monkeypatch.setattr(loops, "sharing", lambda *arguments: made.append(choose(*arguments)) or made[-1])
    return made


@pytest.mark.parametrize(
    ("lengths", "is_reached"),
    [
        ([1, 3, 2], lambda launch: launch.team == 1),
        ([1, 70, 9, 30, 2], lambda launch: 1 < launch.team < 32),
        ([3, 700, 1], lambda launch: launch.team == 32),
        ([1500, 40], lambda launch: launch.team > 32),
        ([2500], lambda launch: launch.parts > 1),
        ([5] * 600, lambda launch: launch.copies > 1 and launch.blocks > 1),
    ],
    ids=["a thread", "part of a warp", "a warp", "a block", "several blocks", "shared memory"],
)
def test_every_way_of_sharing_gives_the_values_and_gradients_of_numpy(launches, lengths, is_reached):
    models = [ebmdsl.compile(source=POOLING, backend=backend, dtype="float64") for backend in ("cuda", "numpy")]
    (value, found), (expected, wanted) = (model.loss_and_grad(sequences(lengths), inputs="x") for model in models)
    assert any(map(is_reached, launches)), launches
    assert value == pytest.approx(expected, rel=1e-12)
    for name in wanted:
        assert_allclose(np.vstack(found[name]), np.vstack(wanted[name]), atol=1e-12, err_msg=name)


@pytest.mark.parametrize("lengths", [[2, 3], [4, 2500], [3] * 900], ids=["short", "long", "many"])
def test_one_index_out_of_range_gives_the_error_of_numpy(launches, lengths):
    data, messages = sequences(lengths), []
    data[-1]["shift"][-1] = 7
    for backend in ("cuda", "numpy"):
        with pytest.raises(ebmdsl.EbmError, match=f"sample {len(lengths) - 1}") as error:
            ebmdsl.compile(source=POOLING, backend=backend, dtype="float64").loss_and_grad(data)
        messages.append(str(error.value))
    assert launches and messages[0] == messages[1]


@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_bundled_model_has_the_loss_and_gradient_of_numpy(generated_cuda, name):
    results = []
    for backend in ("cuda", "numpy"):
        engine = ebmdsl.compile(ROOT / "models" / f"{name}.ebm", backend, "float64").engine
        toy = ToyProblem(engine)
        point = toy.near(toy.start, 0.1)
        assert toy.block.batch.is_fused == (backend == "cuda")
        loss = engine.loss(None if engine.program.loss else "min(E over truth)")
        evaluation = engine.objective(loss, toy.vocabulary).evaluate([toy.block], point)
        results.append([evaluation.value, evaluation.gradient])
    for found, wanted in zip(*results, strict=True):
        assert_allclose(to_host(found), wanted, rtol=1e-6, atol=1e-7)


def test_float32_keeps_its_digits_over_many_equal_terms(generated_cuda):
    """Added one by one, all these would round the same way."""
    source = """
    size T
    input k[T] : 2
    input x[T] : real
    output y : 2
    param u[2] = 0.5
    param w = 0.5
    factor f: y * mean(sin(u[k[t]] * x[t]) + cos(w * x[t]) for t in T)
    loss right
    """.replace("\n    ", "\n")
    data = {"k": np.zeros((1, 100_000), int), "x": np.full((1, 100_000), 0.3, np.float32), "y": [1]}
    value, gradients = ebmdsl.compile(source=source, backend="cuda").loss_and_grad(data)
    assert gradients["u"].dtype == np.float32
    expected = [np.sin(0.15) + np.cos(0.15), 0.3 * np.cos(0.15), -0.3 * np.sin(0.15)]
    assert_allclose([value, gradients["u"][0], gradients["w"]], expected, rtol=1e-6)


@pytest.mark.parametrize("turns", [1, 48, 10**4, 10**7])
@pytest.mark.parametrize("may_split", [False, True])
def test_a_large_reduction_has_threads_for_the_whole_device_or_a_block_for_each_entry(cuda, turns, may_split):
    cuda.processors = 132
    launch = loops.sharing(turns, 10**8, may_split, None)
    assert launch.blocks * launch.threads >= (132 * 1024 if may_split else min(132 * 1024, 256 * turns))
