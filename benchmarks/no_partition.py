"""Pseudo-likelihood and score matching on made-up data with a known truth, and the face detector with its pose."""

import itertools
import time
import warnings
from pathlib import Path

import numpy as np
from scipy import ndimage, special

import ebmdsl
from benchmarks.report import Finding, require

MODELS = Path(__file__).parents[1] / "models"


def timed_fit(model, data, **options):
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # that quadrature is approximate
        model.fit(data, **options)
    return time.perf_counter() - start


GAUSSIANS = {
    "a factor of the precision": "param R[5, 5] = normal(0.5)\nfactor f: sqnorm(R @ (y - mu)) / 2",
    "the covariance, through `solve`": """
param C[5, 5]
let root[i in 5, j in 5] = C[i, j] + (i == j)
let S = root @ transpose(root)
factor f: dot(y - mu, solve(S, y - mu)) / 2""",
}


def covariance(data, threads):
    random, noise = np.random.default_rng(0), 0.5
    root = random.normal(0, 0.6, (5, 5))
    y = random.normal(size=(10_000, 5)) @ root.T + random.normal(size=5)
    truth = root @ root.T + noise**2 * np.eye(5)
    for way, source in GAUSSIANS.items():
        model = ebmdsl.compile(source=f"output y : real[5]\nparam mu[5]\n{source}", threads=threads)
        seconds = timed_fit(model, {"y": y}, loss=f"score_matching({noise})")
        error = np.linalg.norm(model.covariance([{}])[0] - truth) / np.linalg.norm(truth)
        require(error < 0.05, f"the covariance is off by {error}")
        result = f"the covariance plus the noise's, within {error:.1%}"
        yield Finding(f"Score matching of a Gaussian on 10,000 points, with {way}", seconds, result)


def ring(count, random):
    """Eight Gaussians of deviation 0.15 on a circle of radius 2."""
    angles = random.integers(8, size=count) * np.pi / 4
    return 2 * np.column_stack([np.cos(angles), np.sin(angles)]) + random.normal(0, 0.15, (count, 2))


def on_a_grid(model, test):
    """The test loss by a sum over a fine grid, and how many of the eight centres have a local minimum within 0.2."""
    axis = np.linspace(-8, 8, 401)
    points = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1)
    energies = model.energy({"y": points.reshape(-1, 2)}).reshape(points.shape[:2])
    loss = model.energy({"y": test}).mean() + special.logsumexp(-energies) + 2 * np.log(axis[1] - axis[0])
    minima = points[energies == ndimage.minimum_filter(energies, 3)] @ [1, 1j]
    centres = 2 * np.exp(1j * np.arange(8) * np.pi / 4)
    return loss, int((np.abs(minima - centres[:, None]).min(1) < 0.2).sum())


def density_2d(data, threads):
    random = np.random.default_rng(0)
    training, test = ring(4000, random), ring(4000, random)
    ways = {
        "`score_matching(0.1)`": (ebmdsl.Inference(), {}),
        "`nll()`, in 1,000 steps at a tolerance of 0.03": (
            ebmdsl.Inference(tolerance=0.03),
            {"loss": "nll()", "batch_size": 400, "epochs": 100, "learning_rate": 0.02},
        ),
    }
    for way, (inference, options) in ways.items():
        model = ebmdsl.compile(MODELS / "density_2d.ebm", threads=threads, inference=inference)
        seconds = timed_fit(model, {"y": training}, **options)
        loss, modes = on_a_grid(model, test)
        yield Finding(
            f"`density_2d` under {way}", seconds, f"{modes} modes of 8; test loss {loss:.2f}, the truth's 1.12"
        )


LABELS, INPUTS = 40, 50
INDEPENDENT = f"""
const K = {LABELS}
input  x : real[{INPUTS}]
output y[K] : 2
param W[K, {INPUTS}]
param b[K]
factor own for k in K: y[k] * (dot(W[k], x) + b[k])
loss pseudo_likelihood()
"""
COUPLED = {
    "": "param J[K, K]\nfactor pair for k in K, l in k: J[k, l] * y[k] * y[l]\n",
    ", written with a matrix product": "param J[K, K]\nfactor pairs: y @ J @ y\n",
}


def dependent_labels(count, random):
    """Exact draws from a conditional random field, whose labels are coupled at random within groups of five."""
    x, spins = random.normal(size=(count, INPUTS)), np.array(list(itertools.product((-1, 1), repeat=5)))
    groups = []
    for _ in range(LABELS // 5):
        weights, couplings = (
            random.normal(0, 3 / np.sqrt(INPUTS), (INPUTS, 5)),
            np.tril(random.normal(0, 1.5, (5, 5)), -1),
        )
        energies = x @ weights @ spins.T + np.einsum("ck,kl,cl->c", spins, couplings, spins)
        groups.append(spins[(energies - random.gumbel(size=energies.shape)).argmin(1)])
    return x, (np.hstack(groups) + 1) // 2


def multilabel(data, threads):
    x, y = dependent_labels(6000, np.random.default_rng(0))
    training, test = {"x": x[:5000], "y": y[:5000]}, {"x": x[5000:], "y": y[5000:]}

    def trained(source):
        """The time; the share of labels that the marginals get right; and of samples that the best answer does."""
        model = ebmdsl.compile(source=source, threads=threads)
        seconds = timed_fit(model, training)
        with warnings.catch_warnings(action="ignore"):  # that inference is approximate
            likeliest, best = model.marginals(test, arrays=True)["y"].argmax(2), model.predict(test, arrays=True)["y"]
        return seconds, (likeliest == test["y"]).mean(), (best == test["y"]).all(1).mean()

    _, their_labels, their_samples = trained(INDEPENDENT + "regularizer 1e-3 * sqnorm(W)")
    for way, factors in COUPLED.items():
        seconds, labels, samples = trained(INDEPENDENT + factors + "regularizer 1e-3 * (sqnorm(W) + sqnorm(J))")
        result = f"labels right {their_labels:.3f}, {labels:.3f}; all 40 right {their_samples:.3f}, {samples:.3f}"
        require(samples > their_samples, result)
        work = f"40 dependent labels, {len(training['y']):,} samples, under `pseudo_likelihood()`{way}"
        yield Finding(work, seconds, f"independent classifiers, ours: {result}")


def turned(faces, others, count, random):
    """Patches turned by up to 45 degrees. The other things are turned too, so the corners tell nothing."""
    face, pose = np.arange(count) % 2, random.uniform(-np.pi / 4, np.pi / 4, count)
    x = [
        ndimage.rotate(random.choice(faces if is_face else others), np.degrees(angle), reshape=False, mode="nearest")
        for is_face, angle in zip(face, pose, strict=True)
    ]
    return {"x": np.array(x), "face": face, "pose": np.where(face, pose, np.nan)}


def face_pose(data, threads):
    patches, random = np.load(data / "faces/cbcl-train.npz"), np.random.default_rng(0)
    # Neighbours in the file are often alike, so the last fifth of each kind is held out, and not a random one.
    kinds = [patches["x"][patches["y"] == label].astype(np.float32) for label in (1, 0)]
    training = turned(*(own[: len(own) * 4 // 5] for own in kinds), 8000, random)
    test = turned(*(own[len(own) * 4 // 5 :] for own in kinds), 2000, random)
    model = ebmdsl.compile(MODELS / "face_pose.ebm", threads=threads)
    seconds = timed_fit(model, training, epochs=8)
    answers, is_face = model.predict({"x": test["x"]}, arrays=True), test["face"] == 1
    accuracy, misses = (
        (answers["face"] == test["face"]).mean(),
        np.degrees(abs(answers["pose"] - test["pose"]))[is_face],
    )
    result = f"accuracy {accuracy:.4f}; the pose is within 15 degrees for {(misses <= 15).mean():.4f} of the faces"
    yield Finding(
        "Training `face_pose` on 8,000 turned patches", seconds, f"{result}, and off by {misses.mean():.1f} on average"
    )
