"""The CUDA lattice kernels beside the reference and C, alone and through models."""

import dataclasses
import math
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ebmdsl
from ebmdsl.inference.lattice.cuda.lattice import CudaLatticeKernels
from ebmdsl.inference.lattice.cuda.lattice_stages import stages_of
from ebmdsl.inference.lattice.kernels.interface import NO_READ, Automata, Lattices
from tests.support.lattice_listing import CASES
from tests.support.paths import ROOT
from tests.support.random_lattices import REFERENCE, native, random_lattices


def on_device(cuda, lattices):
    dtype = lattices.energies.dtype
    placed = dataclasses.replace(lattices, energies=cuda.put(lattices.energies, dtype))
    return CudaLatticeKernels(dtype, native(dtype)), placed


def check_passes(cuda, lattices, beta, host):
    kernels, placed = on_device(cuda, lattices)
    expected, actual = host.forward(lattices, beta, True), kernels.forward(placed, beta, True)
    weights, tolerance = np.resize([1.0, -2, 0.5, 0], len(lattices.steps)), np.finfo(placed.energies.dtype).eps ** 0.6
    expected.backward(weights, wanted := np.ones_like(lattices.energies))
    actual.backward(weights, gradient := cuda.put(np.ones(len(wanted)), wanted.dtype))
    assert_allclose(actual.values, expected.values, rtol=tolerance, atol=tolerance)
    assert_array_equal(actual.is_pruned, expected.is_pruned)
    assert_allclose(gradient.get(), wanted, rtol=tolerance, atol=tolerance)
    return actual


def check_paths(cuda, lattices, host):
    (kernels, placed), marks = on_device(cuda, lattices), np.arange(len(lattices.automata.sources), dtype=np.int32)
    seeds = np.random.default_rng(0).integers(2**63, size=(len(lattices.steps), 2)).astype(np.uint64)
    for name, *arguments in (("best", 1, marks, marks, False), ("sample", 0.8, 2, seeds)):
        expected, actual = getattr(host, name)(lattices, *arguments), getattr(kernels, name)(placed, *arguments)
        for field, array in vars(expected).items():
            assert_allclose(getattr(actual, field), array, err_msg=f"{name}: {field}")


def written(arcs_into, levels, steps):
    """From each state's pairs of a `back` and a source. Each arc has its own energy at each step."""
    backs, sources = np.array([arc for own in arcs_into for arc in own], np.int32).T.copy()
    states, steps = len(arcs_into), np.array(steps)
    shape = np.array([0, states]), np.array([states - 1], np.int32), np.array(levels, np.int32)
    reads = np.arange(len(backs))[:, None], np.full((states, 1), NO_READ)
    automata = Automata(*shape, np.cumsum([0, *map(len, arcs_into)]), sources, backs, *reads)
    energies, zeros = np.random.default_rng(0).normal(size=len(backs) * steps.max()), np.zeros_like(steps)
    return Lattices(automata, zeros, steps, energies, zeros[:, None], zeros[:, None] + len(backs))


def warping(length, steps):
    inner = [[(0, state - 1), (1, state), (1, state - 1)] for state in range(2, length + 1)]
    return written([[], [(0, 0), (1, 1)], *inner, [(0, length)]], range(length + 2), steps)


def ergodic(states, neighbours, steps):
    inner = [[(0, 0)] * (n % 2) + [(1, 1 + (n + k) % states) for k in range(neighbours)] for n in range(states)]
    inner.sort(key=len)
    levels = [0, *(len(own) - neighbours for own in inner), 2]
    return written([[], *inner, [(0, 1 + n) for n in range(states)]], levels, steps)


@pytest.mark.parametrize(("beta", "beam"), [(math.inf, math.inf), (0.7, math.inf), (math.inf, 1.0), (1.0, 1.5)])
def test_values_and_gradients(cuda, dtype, beta, beam):
    cases = [dataclasses.replace(random_lattices(seed, dtype), beam=beam) for seed in range(6)]
    found = [check_passes(cuda, lattices, beta, REFERENCE) for lattices in cases]
    assert sum((own.values < np.inf).sum() for own in found) > 10
    assert any(own.is_pruned.any() for own in found) == (beam < math.inf)


@pytest.mark.parametrize("beam", [math.inf, 1.0])
def test_best_and_random_paths(cuda, beam):
    for seed in range(4):
        check_paths(cuda, dataclasses.replace(random_lattices(seed), beam=beam), REFERENCE)


@pytest.mark.parametrize(
    "lattices",
    [warping(40, [1, 5, 45]), ergodic(6, 6, [4, 0]), ergodic(3, 70, [3]), ergodic(530, 2, [3])],
    ids=["wavefront", "lanes for each state", "more arcs than lanes", "more states than threads"],
)
def test_each_layout(cuda, lattices):
    for beta, beam in ((math.inf, math.inf), (1.0, math.inf), (1.0, 2.0)):
        assert check_passes(cuda, dataclasses.replace(lattices, beam=beam), beta, native()).values[0] < np.inf
    check_paths(cuda, lattices, native())


def test_which_cells_run_together():
    stages = stages_of(warping(9, [1]).automata)
    assert stages.running == 9 and stages.allows_wavefront
    assert stages_of(ergodic(6, 6, [1]).automata).running == 1
    looped = written([[], [(0, 0), (1, 2)], [(0, 1)], [(0, 2)]], range(4), [1])
    assert not stages_of(looped.automata).allows_wavefront


def test_ties_and_extreme_energies(cuda):
    lattices = ergodic(3, 40, [3])
    for energy in (0.0, np.inf):
        even = dataclasses.replace(lattices, energies=np.full_like(lattices.energies, energy))
        check_passes(cuda, even, math.inf, REFERENCE)
        check_paths(cuda, even, REFERENCE)
    for beta in (1e-20, 1e20):
        check_passes(cuda, lattices, beta, native())


def documented(opening):
    blocks = re.findall(r"```ebm\n(.*?)```", (ROOT / "docs/lattices.md").read_text("utf-8"), re.DOTALL)
    (source,) = (block for block in blocks if block.startswith(f"# {opening}"))
    return source


def example(name):
    """A model's source, its constants, its samples, and the inputs whose gradients are wanted."""
    normal = np.random.default_rng(0).normal
    if name in CASES:
        return CASES[name].source, CASES[name].consts, CASES[name].samples, ()
    if name == "ctc.ebm":
        samples = [{"logits": normal(size=(n, 4)), "text": text} for n, text in ((6, [1, 1, 3]), (3, []))]
        return (ROOT / "models" / name).read_text("utf-8"), {"symbols": 4}, samples, ("logits",)
    if name == "warp.ebm":
        samples = [{"a": normal(size=(t, 13)), "b": normal(size=(s, 13))} for t, s in ((5, 7), (4, 1))]
        return (ROOT / "models" / name).read_text("utf-8") + "loss energy_loss()", {}, samples, ("a", "b")
    pieces = {"piece": normal(size=(5, 20, 20)), "span": [[0, 1], [0, 2], [1, 2], [1, 3], [2, 3]], "C": 4, "text": "94"}
    tokens = {"word": ["a", "dog", "barks"], "pos": ["D", "N", "V"], "chunk": ["B-NP", "I-NP", "B-VP"]}
    consts, samples = {
        "Isolated words": ({"S": 3}, [{"mfcc": normal(size=(n, 13)), "word": n} for n in (3, 5)]),
        "A graph": ({"words": ["021", "94", "07"]}, [pieces]),
        "A network and HMM": ({"S": 2}, [{"mfcc": normal(size=(5, 13)), "text": [3, 1]}]),
        "A semi-Markov": ({"L": 2}, [tokens]),
    }[name]
    return documented(name), consts, samples, ()


def both(name, dtype="float64"):
    source, consts, samples, inputs = example(name)
    host, device = (ebmdsl.compile(source=source, consts=consts, backend=own, dtype=dtype) for own in ("c", "cuda"))
    if "auto" in source:
        for model in (host, device):
            model.fit(samples, optimizer="adam", learning_rate=0.05, epochs=1)
    random = np.random.default_rng(1)
    for key in host.params:
        host.params[key] = device.params[key] = random.normal(size=host.params[key].shape) * 0.2
    return host, device, samples, inputs


def assert_same_answers(actual, expected):
    assert [dict(own) for own in actual] == [dict(own) for own in expected]
    assert_allclose([own.energy for own in actual], [own.energy for own in expected])


def check_loss(host, device, samples, *arguments, **options):
    (expected, wanted), (value, gradient) = (m.loss_and_grad(samples, *arguments, **options) for m in (host, device))
    assert_allclose(value, expected)
    assert len(wanted) > 0
    for key in wanted:
        pairs = zip(gradient[key], wanted[key], strict=True) if isinstance(wanted[key], list) else ()
        for actual, own in pairs or [(gradient[key], wanted[key])]:
            assert_allclose(actual, own, atol=1e-10, err_msg=key)


@pytest.mark.parametrize(
    "name", ["ctc.ebm", "warp.ebm", "Isolated words", "A graph", "A network and HMM", "A semi-Markov"]
)
def test_bundled_and_documented_models(cuda, name):
    host, device, samples, inputs = both(name)
    check_loss(host, device, samples, inputs=inputs)
    assert_same_answers(device.predict(samples), host.predict(samples))


@pytest.mark.parametrize("name", CASES)
def test_truth_wrong_and_every_query(cuda, name):
    host, device, samples, _ = both(name)
    check_loss(host, device, samples, "log_loss() + softplus(softmin(E over truth) - softmin(E over wrong))")
    if "sequence" not in CASES[name].source:
        check_loss(host, device, samples, "softmax_margin()")
    for ask in (
        lambda model: model.predict(samples, clamp=True),
        lambda model: model.predict(samples[:1], latents="sum"),
        lambda model: model.nbest(samples, 3)[0],
        lambda model: model.sample(samples, 2, seed=0)[0],
    ):
        assert_same_answers(ask(device), ask(host))
    for actual, expected in zip(device.marginals(samples), host.marginals(samples), strict=True):
        for key in expected:
            assert_allclose(actual[key], expected[key], atol=1e-10)
    (actual,), (expected,) = (model.arcs(samples[:1]) for model in (device, host))
    assert_allclose([actual.energies, actual.probabilities], [expected.energies, expected.probabilities], atol=1e-10)


def test_training(cuda):
    host, device, samples, _ = both("templates", "float32")
    for model in (host, device):
        model.fit(samples, loss="nll()", optimizer="adam", learning_rate=0.05, epochs=3)
    for key in host.params:
        assert_allclose(device.params[key].get(), host.params[key], atol=1e-4)


def test_tables_and_gradients_stay_on_the_device(cuda, emulator):
    model = ebmdsl.compile(ROOT / "models/ctc.ebm", consts={"symbols": 8}, backend="cuda")
    logits = cuda.put(np.random.default_rng(0).normal(size=(2, 100, 8)), np.float32)
    data = model.read({"logits": logits, "text": np.array([[1, 2], [3, 3]])})
    model.loss_and_grad(data, inputs="logits")
    emulator.counters.reset()
    _, gradient = model.loss_and_grad(data, inputs="logits")
    assert emulator.counters.bytes_to_host < 200 and emulator.counters.bytes_to_device < 1000
    assert isinstance(gradient["logits"], cuda.cupy.ndarray)


def test_a_lattice_model_says_what_stays_on_the_cpu():
    model = ebmdsl.compile(ROOT / "models/ctc.ebm", backend="cuda")
    assert re.search("On the GPU: .*lattice's passes.*\n.*On the CPU.*for `arcs`; nbest", str(model.plan))
