"""Models with real outputs, and one that learns from its own samples. All but `restoration` make their own data.

`python -m benchmarks.continuous docs/plots` redraws the pictures of docs/plots.md.
"""

import itertools
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import scipy.sparse
from PIL import Image
from scipy.sparse.linalg import spsolve
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import ebmdsl
from benchmarks.report import Finding, Row, require, side_by_side

MODELS = Path(__file__).parents[1] / "models"
SEEDS = range(10)
# Each picture's model and loss.
PARABOLAS = {
    "regressor": ("regressor", "energy_loss()"),
    "collapse": ("two_nets", "energy_loss()"),
    "square_square": ("two_nets", "square_square(m = 1, epsilon = 0.3)"),
    "nll": ("two_nets", "nll()"),
}


def trained(name, data, threads, consts=None, dtype="float32", **options):
    """The model, the seconds that it took to train, and the warnings."""
    model = ebmdsl.compile(MODELS / f"{name}.ebm", dtype=dtype, threads=threads, consts=consts)
    with warnings.catch_warnings(record=True, action="always", category=ebmdsl.EbmWarning) as caught:
        start = time.perf_counter()
        model.fit(data, **options)
        return model, time.perf_counter() - start, [str(warning.message) for warning in caught]


def answers(model, x):
    return np.array([answer["y"] for answer in model.predict({"x": x})])


def on_parabola(count, seed):
    x = np.random.default_rng(seed).uniform(-1, 1, (count, 1))
    return {"x": x, "y": x**2}


def range_over_y(model):
    """That of the energy, for y in [-1, 1], averaged over x."""
    grid = np.array(list(itertools.product(np.linspace(-1, 1, 41), repeat=2)))
    return np.ptp(model.energy({"x": grid[:, :1], "y": grid[:, 1:]}).reshape(41, 41), axis=1).mean()


def parabola(data, threads):
    fresh = on_parabola(1000, 100)
    for name, loss in PARABOLAS.values():
        runs = [trained(name, on_parabola(200, seed), threads, loss=loss, seed=seed) for seed in SEEDS]
        errors = np.array([abs(answers(model, fresh["x"]) - fresh["y"]).mean() for model, _, _ in runs])
        ranges = [range_over_y(model) for model, _, _ in runs]
        warned = sum(any("collapse" in text for text in said) for _, _, said in runs)
        result = (
            f"mean absolute error below 0.05 for {(errors < 0.05).sum()} seeds of {len(runs)} "
            f"({errors.min():.3f} to {errors.max():.3f}); the energy's range over y is {min(ranges):.2g} to "
            f"{max(ranges):.2g}; {warned} warned of a collapse"
        )
        yield Finding(f"Training `{name}` under `{loss}`", np.median([seconds for _, seconds, _ in runs]), result)


def regression(data, threads):
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 20)) + random.normal(size=(2000, 1))
    y = x @ random.normal(size=20) + 3 + random.normal(size=2000)
    model, seconds, _ = trained("least_squares", {"x": x, "y": y}, threads, {"inputs": 20}, "float64", tolerance=1e-12)
    exact = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), y)[0]
    gap = abs(np.append(model.params["w"], model.params["b"]) - exact).max()
    require(gap < 1e-5, f"the weights differ from least squares by {gap:.2g}")
    yield Finding("Training `least_squares`, 2,000 x 20", seconds, f"weights within {gap:.1g} of `lstsq`'s")

    x, fresh, width, decay = random.uniform(-1, 1, (200, 2)), random.uniform(-1, 1, (1000, 2)), 0.5, 1e-3
    y = np.sin(3 * x[:, 0]) * x[:, 1] + 0.1 * random.normal(size=len(x))
    consts = {"centres": x, "width": width, "decay": decay}
    model, seconds, _ = trained("kernel_regression", {"x": x, "y": y}, threads, consts, "float64", tolerance=1e-12)
    gram, across = (np.exp(-cdist(rows, x, "sqeuclidean") / (2 * width**2)) for rows in (x, fresh))
    gap = abs(answers(model, fresh) - across @ np.linalg.solve(gram + len(x) * decay * np.eye(len(x)), y)).max()
    require(gap < 1e-3, f"the answers differ from kernel ridge regression by {gap:.2g}")
    result = f"answers on fresh inputs within {gap:.1g} of the closed form's"
    yield Finding("Training `kernel_regression`, 200 centres", seconds, result)


REGRESSORS = {
    "A gradient of `regressor` on 32 samples": (MODELS / "regressor.ebm").read_text(),
    "A gradient of `regressor`, written with its weights": """
input  x : real[1]
output y : real[1]
param W[20, 1] = normal(1)
param b[20]
param V[1, 20] = normal(0.3)
param c[1]
let h = tanh(W @ x + b)
factor miss: abs(y[0] - dot(V[0], h) - c[0])
loss energy_loss()
""",
}


def small_steps(data, threads):
    import torch

    if threads:
        torch.set_num_threads(threads)
    samples = {name: np.float32(rows) for name, rows in on_parabola(32, 0).items()}
    for work, source in REGRESSORS.items():
        model = ebmdsl.compile(source=source, threads=threads)
        weights = [torch.tensor(np.array(value), requires_grad=True) for value in model.params.values()]

        def theirs(weights=weights):
            (first, bias, second, offset), x, y = weights, *map(torch.from_numpy, samples.values())
            loss = (torch.tanh(x * first.reshape(-1) + bias) @ second.reshape(-1, 1) + offset - y).abs().mean()
            return loss.item(), torch.autograd.grad(loss, weights)

        def ours(model=model):
            return model.loss_and_grad(samples)

        for _ in range(500):  # until the model runs generated code
            value, gradients = ours()
        pairs = zip(gradients.values(), theirs()[1], strict=True)
        error = max(abs(value - theirs()[0]), *(abs(found - expected.numpy()).max() for found, expected in pairs))
        require(error < 1e-5, agreement := f"losses and gradients within {error:.0e}")
        yield Row(work, "PyTorch", *side_by_side(theirs, ours, 5), agreement)


RADIUS = 0.8


def on_circle(count, seed):
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, (count, 1))
    return {"x": RADIUS * np.cos(angles), "y": RADIUS * np.sin(angles)}


def circle(data, threads):
    x = np.linspace(-0.9, 0.9, 37)[:, None] * RADIUS
    both = np.sqrt(RADIUS**2 - x**2) * [-1, 1]
    runs = [trained("circle", on_circle(200, seed), threads, seed=seed) for seed in SEEDS[:3]]
    errors = []
    for model, _, _ in runs:
        found = [sorted(answer["y"][0] for answer in best) for best in model.nbest({"x": x}, 2)]
        errors.append(abs([[own[0], own[-1]] for own in found] - both).max())
    result = (
        f"`nbest` gives both answers, within 0.05, at all of {len(x)} inputs for {sum(e < 0.05 for e in errors)} seeds "
        f"of {len(runs)}; the worst error is {max(errors):.3f}"
    )
    yield Finding("Training `circle`", np.median([seconds for _, seconds, _ in runs]), result)


def bars_and_stripes(count, seed):
    """Images of 4 x 4 bits in which each row, or else each column, is all on or all off."""
    random = np.random.default_rng(seed)
    rows = np.repeat(random.integers(2, size=(count, 4, 1)), 4, axis=2)
    return np.where(random.random((count, 1, 1)) < 0.5, rows, rows.transpose(0, 2, 1)).reshape(count, 16)


def log_likelihood(params, v):
    """The mean over `v`, by listing every visible vector."""
    weights, a, b = (np.asarray(params[name], float) for name in "Wab")

    def score(rows):
        return rows @ a + np.logaddexp(0, rows @ weights + b).sum(1)

    return score(v).mean() - logsumexp(score(np.array(list(itertools.product((0, 1), repeat=len(a))))))


def boltzmann(data, threads):
    training, fresh = {"v": bars_and_stripes(500, 0)}, bars_and_stripes(1000, 1)
    for persistent in (0, 1):
        model = ebmdsl.compile(MODELS / "boltzmann.ebm", threads=threads, consts={"persistent": persistent})
        snapshots = [{name: model.params[name].copy() for name in "Wab"}]

        def keep(record, model=model, snapshots=snapshots):
            snapshots.append({name: model.params[name].copy() for name in "Wab"})

        seconds = model.fit(training, callback=keep)[-1]["seconds"]
        epochs = np.linspace(0, len(snapshots) - 1, 5).astype(int)
        values = [log_likelihood(snapshots[epoch], fresh) for epoch in epochs]
        ours = model.probability({"v": fresh[:20]}, log=True).mean()
        require(abs(ours - log_likelihood(model.params, fresh[:20])) < 1e-3, "on the likelihood")
        course = ", ".join(f"{value:.2f}" for value in values)
        result = f"exact log likelihood of fresh images {course} at epochs {', '.join(map(str, epochs))}"
        yield Finding(f"Training `boltzmann`, {'persistent' if persistent else 'plain'}", seconds, result)


def smoothing_matrix(height, width, lam):
    """I + lam L, for the Laplacian L of a grid."""

    def path(length):
        steps = scipy.sparse.diags([-1.0, 1.0], [0, 1], (length - 1, length))
        return steps.T @ steps

    return (scipy.sparse.identity(height * width) + lam * scipy.sparse.kronsum(path(width), path(height))).tocsc()


def restoration(data, threads):
    clean = np.asarray(Image.open(data / "tsukuba/tsukuba-imL.png").convert("L"), float)
    noisy = clean + 20 * np.random.default_rng(0).normal(size=clean.shape)

    def theirs():
        return spsolve(smoothing_matrix(*noisy.shape, 1), noisy.ravel()).reshape(noisy.shape)

    def decibels(image):
        return f"{10 * np.log10(255**2 / np.mean((image - clean) ** 2)):.2f} dB"

    exact = theirs()
    for dtype, allowed in (("float32", 1e-2), ("float64", 1e-8)):
        model = ebmdsl.compile(MODELS / "restoration.ebm", dtype=dtype, threads=threads)

        def ours(model=model):
            return model.predict([{"noisy": noisy}])[0]["clean"]

        found = np.array(ours())
        gap = abs(found - exact).max()
        require(gap < allowed, f"by {gap:.2g} grey levels")
        result = f"{decibels(exact)}, {decibels(found)}, from {decibels(noisy)}; within {gap:.1g} grey levels"
        yield Row(f"`restoration` of Tsukuba in {dtype}", "SciPy's `spsolve`", *side_by_side(theirs, ours, 3), result)


def redraw(folder):
    pictures = {name: (model, on_parabola(200, 0), loss) for name, (model, loss) in PARABOLAS.items()}
    for name, (model, data, loss) in (pictures | {"circle": ("circle", on_circle(200, 0), "nll()")}).items():
        path = folder / f"{name}.png"
        with warnings.catch_warnings(action="ignore", category=ebmdsl.EbmWarning):
            print(ebmdsl.compile(MODELS / f"{model}.ebm").plot(path, data, fit={"loss": loss}, ranges={"y": (-1, 1)}))
        with Image.open(path) as picture:
            smaller = picture.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
        smaller.save(path, optimize=True)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit("usage: python -m benchmarks.continuous FOLDER")
    redraw(Path(sys.argv[1]))
