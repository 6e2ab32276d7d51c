"""The CUDA back end on one GPU, beside pytorch-crf on that GPU and beside our C back end.

Each call starts from plain arrays, which for the two on the GPU are PyTorch's tensors there, so ours includes
checking and packing them. Gradients stay where the scores are, and paths come back as lists.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch

import ebmdsl
from benchmarks import pytorch_crf, stereo
from benchmarks.report import HEADER, Row, require, side_by_side
from ebmdsl.backends.cuda.device import the_device

AIMED_SHAPE, AIMED_RATIO, AIMED_ITERATION = (1024, 100, 64), "20 times", "0.2 ms"
TSUKUBA = (288, 384)


def waiting(function):
    """Launches return before their work is done. PyTorch and CuPy share the device, so this waits for both."""

    def call():
        result = function()
        the_device().cupy.cuda.Device().synchronize()
        return result

    return call


def chains(shape, threads, torch_device="cuda"):
    peer = pytorch_crf.Peer(*shape, torch_device)
    on_host, tensors = peer.twin("c", threads), {"score": peer.scores.detach(), "y": peer.tags}  # taken through DLPack
    c_loss, c_paths = pytorch_crf.calls(on_host, peer.arrays)
    our_loss, our_paths = pytorch_crf.calls(peer.twin("cuda", threads), tensors)
    found, paths = our_loss(), our_paths()
    title, aim = " x ".join(map(str, shape)), f" (aim on an H100: {AIMED_RATIO})" if shape == AIMED_SHAPE else ""
    sides = [
        ("pytorch-crf, GPU", aim, peer.loss, peer.loss_and_grad(), peer.paths),
        ("ebmdsl, C", "", c_loss, c_loss(), c_paths),
    ]
    for name, note, loss, expected, decode in sides:
        agreement = pytorch_crf.same_losses(expected, found)
        times = side_by_side(waiting(loss), waiting(our_loss))
        yield Row(f"Loss with gradient, {title}{note}", name, *times, agreement)
        agreement = pytorch_crf.same_paths(on_host, peer.arrays["score"], decode(), paths)
        yield Row(f"Decoding, {title}{note}", name, *side_by_side(waiting(decode), waiting(our_paths)), agreement)


def made_up_pair(height, width):
    """A faint texture with a nearer box in the middle, and so much noise that messages do not settle."""
    random = np.random.default_rng(0)
    right = random.integers(100, 120, size=(height, width, 3))
    disparities = np.full((height, width), 3)
    disparities[height // 4 : -height // 4, width // 4 : -width // 4] = 9
    left = np.take_along_axis(right, np.maximum(np.arange(width) - disparities, 0)[..., None], 1)
    return {"left": left + random.integers(-20, 21, size=left.shape), "right": right}


def loopy(title, pair, threads, few=10, many=110, schedule="parallel"):
    """The difference between a long run and a short one leaves out what either side does once."""

    def run(backend, iterations):
        options = ebmdsl.Inference("loopy", iterations, damping=0.5, tolerance=0, schedule=schedule, polish=False)
        model = ebmdsl.compile(stereo.MODEL, backend=backend, threads=threads, inference=options)
        packed = model.read([pair])
        return waiting(lambda: model.predict(packed)[0])

    runs = [[run(backend, iterations) for backend in ("c", "cuda")] for iterations in (few, many)]
    expected, found = (side() for side in runs[1])
    require(stereo.energy_of(found["d"], stereo.match_costs(**pair)) == found.energy, "the energy is not the labels'")
    require(abs(found.energy - expected.energy) < 0.01 * expected.energy, f"{expected.energy}, {found.energy}")
    require(not (expected.converged or found.converged), f"a run ended before its {many} iterations")
    short, long = (side_by_side(*sides, rounds=3) for sides in runs)
    times = [(b - a) / (many - few) for a, b in zip(short, long, strict=True)]
    same = np.mean(np.array(expected["d"]) == found["d"])
    agreement = f"after {many}: energy {expected.energy:,.0f}, {found.energy:,.0f}; {same:.0%} of the labels the same"
    aim = f" (aim on an H100: {AIMED_ITERATION})" if schedule == "parallel" else ""
    yield Row(f"{title}, one {schedule} loopy min-sum iteration{aim}", "ebmdsl, C", *times, agreement)


def default_prediction(title, pair, threads, levels=16):
    """TRW-S. The two back ends sweep in different orders, so each energy is checked against the other's bound."""

    def run(backend):
        model = ebmdsl.compile(stereo.MODEL, backend=backend, threads=threads, consts={"levels": levels})
        return waiting(lambda: model.predict([pair])[0])

    sides = [run(backend) for backend in ("c", "cuda")]
    expected, found = (side() for side in sides)
    require(found.bound <= expected.energy and expected.bound <= found.energy, "a bound is above an energy")
    require(abs(found.energy - expected.energy) < 0.01 * expected.energy, f"{expected.energy}, {found.energy}")
    agreement = f"energy {expected.energy:,.0f}, {found.energy:,.0f}; bound {expected.bound:,.0f}, {found.bound:,.0f}"
    work = f"{title} at {levels} labels, with default settings"
    yield Row(work, "ebmdsl, C", *side_by_side(*sides, rounds=3), agreement)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="?", help="the folder of data sets; without it, images are made up")
    parser.add_argument("--threads", type=int, help="of the C back end; default: all cores")
    options = parser.parse_args()
    if options.data and not (options.data / "tsukuba").is_dir():
        parser.error(f"there is no folder {options.data / 'tsukuba'}")
    try:
        the_device()
    except ebmdsl.BackendError as error:
        raise SystemExit(f"error: {error}") from None
    if not torch.cuda.is_available():
        raise SystemExit(f"error: PyTorch {torch.__version__} sees no GPU; install a build of it for CUDA")
    warnings.filterwarnings("ignore", "where received a uint8 condition")  # from inside pytorch-crf
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}, CuPy {the_device().cupy.__version__}\n")
    print(HEADER, flush=True)
    images = ("Tsukuba", stereo.read_pair(options.data)) if options.data else ("Made-up images", made_up_pair(*TSUKUBA))
    benchmarks = [chains(shape, options.threads) for shape in (AIMED_SHAPE, *pytorch_crf.SHAPES)]
    benchmarks += [loopy(*images, options.threads, schedule=schedule) for schedule in ("parallel", "sequential")]
    benchmarks += [default_prediction(*images, options.threads, levels) for levels in (16, 17)]
    for benchmark in benchmarks:
        for row in benchmark:
            print(row, flush=True)


if __name__ == "__main__":
    main()
