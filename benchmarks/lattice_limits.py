"""How near the kernels for lattices and convolution come to one core's limits. Each counts only its useful work."""

import functools
import math
from pathlib import Path
from unittest import mock

import numpy as np

import ebmdsl
from benchmarks.lattices import BATCH, FRAMES, LABELS, SYMBOLS
from benchmarks.machine import least_cpu_seconds, near_limit
from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.convolution.arrays import Window
from ebmdsl.backends.layers import convolutions
from ebmdsl.inference.lattice.kernels import lattice_kernels

MODELS = Path(__file__).parents[1] / "models"
PAIRS, LENGTH, DEPTH = 256, 41, 13  # as the spoken digits have on average


def lattices_of(name, data):
    """What a model gives the fixed kernels."""
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="never"):
        model = ebmdsl.compile(MODELS / f"{name}.ebm", backend="c", threads=1)
    kernels = lattice_kernels(model.engine.kernels)
    with mock.patch.object(kernels, "forward", wraps=kernels.forward) as forward:
        model.energy(data)
    return [call.args[0] for call in forward.call_args_list]


def count(blocks, per_arc, per_state):
    """Over all steps of all samples."""
    total = 0
    for own in blocks:
        starts = own.automata.state_starts
        each = per_arc * np.diff(own.automata.arc_starts[starts]) + per_state * np.diff(starts)
        total += int(each[own.automaton_of] @ own.steps)
    return total


def passes(kernels, blocks, beta, differentiable):
    for own in blocks:
        found = kernels.forward(own, beta, differentiable)
        if differentiable:
            found.backward(np.ones(len(own.steps)), np.zeros_like(own.energies))


def lattice_limits(data, threads):
    random, kernels = np.random.default_rng(0), choose_kernels("c", np.dtype(np.float32))

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    def row(work, amount, limit, function, *arguments):
        return near_limit(work, least_cpu_seconds(functools.partial(function, *arguments)), amount, limit)

    own, logits = lattice_kernels(kernels), normal(BATCH, FRAMES, SYMBOLS)
    blocks = lattices_of("ctc", {"logits": logits, "text": random.integers(1, SYMBOLS, (BATCH, LABELS))})
    # A multiplication and an addition for each arc, both ways; on doubles, which count twice.
    work = f"Rescaled forward-backward, CTC at {BATCH} x {FRAMES} x {LABELS}"
    yield row(work, 2 * count(blocks, 4, 3), "multiply/add", passes, own, blocks, 1.0, True)

    a, b = normal(2, PAIRS, LENGTH, DEPTH)
    blocks, shape = lattices_of("warp", {"a": a, "b": b}), f"{PAIRS} x {LENGTH} x {LENGTH}"
    yield row(
        f"Min-sum on listed arcs, warping {shape}", count(blocks, 2, 0), "add/min", passes, own, blocks, math.inf, False
    )
    # Each way, an arc takes an exponential of about 20 operations.
    work = f"Forward-backward in log space, warping {shape}"
    yield row(work, count(blocks, 50, 0), "multiply/add", passes, own, blocks, 1.0, True)

    images, weights, seed = normal(64, 12, 12, 16), normal(32, 5, 5, 16), normal(64, 8, 8, 32)
    window, amount, own = Window((5, 5), (1, 1), (0, 0), (8, 8)), 2 * seed.size * weights[0].size, convolutions(kernels)
    work = "Convolution, 64 x 12 x 12 x 16 by 32 x 5 x 5"
    yield row(work, amount, "multiply/add", own.convolve, images, weights, window)
    yield row(
        "The convolution's gradient for the weights",
        amount,
        "multiply/add",
        own.convolve_for_weights,
        seed,
        images,
        window,
    )
    operands = seed, images, weights, window
    yield row("The convolution's gradient for the images", amount, "multiply/add", own.convolve_for_images, *operands)
