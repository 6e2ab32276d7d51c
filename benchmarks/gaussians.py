"""Gaussian chains beside simdkalman, and the training of a Kalman model and of a Gaussian HMM."""

import statistics
import time
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding, Row, require, side_by_side

MODELS = Path(__file__).parents[1] / "models"
SERIES, STEPS = 200, 500
AS_ONE_VECTOR = """
size T
input  x[T] : real
output y[T] : real[2]
factor first: sqnorm(y[0]) / 200
factor seen  for t in T: (y[t][0] - x[t]) ** 2 / 2
factor level for t in T: (y[t][0] - y[t-1][0] - y[t-1][1]) ** 2 / 0.2
factor slope for t in T: (y[t][1] - y[t-1][1]) ** 2 / 0.02
"""
WITH_MATRICES = """
const F = [[1, 1], [0, 1]]
const Q = [[0.1, 0], [0, 0.01]]
size T
input  x[T] : real
output y[T] : real[2]
fn gaussian(gap, covariance) = dot(gap, solve(covariance, gap)) / 2
factor first: dot(y[0], y[0]) / 200
factor seen for t in T: 0.5 * (x[t] - dot([1, 0], y[t])) ** 2
factor move for t in T: gaussian(y[t+1] - F @ y[t], Q)
"""
WITH_GAPS = AS_ONE_VECTOR.replace("input  x", "output x").replace("output y", "latent y")
SMOOTHERS = {
    "Kalman smoothing, 200 series of 500 steps": (AS_ONE_VECTOR, 0),
    "Kalman smoothing, written with matrices and `solve`": (WITH_MATRICES, 0),
    "Kalman smoothing, with a tenth of the observations missing": (WITH_GAPS, 0.1),
}


def smoother(data, threads):
    from simdkalman import KalmanFilter

    peer, random = KalmanFilter([[1, 1], [0, 1]], np.diag([0.1, 0.01]), [[1, 0]], 1.0), np.random.default_rng(0)
    for work, (source, missing) in SMOOTHERS.items():
        x = random.normal(size=(SERIES, STEPS)).cumsum(1)
        x[random.random(x.shape) < missing] = np.nan
        model = ebmdsl.compile(source=source, threads=threads)

        def theirs(x=x):
            return peer.smooth(x, np.zeros(2), 100 * np.eye(2), observations=False).states

        def ours(x=x, model=model, clamp=missing > 0):
            return model.marginals({"x": x}, clamp=clamp, arrays=True)["y"]

        expected = np.stack([(states := theirs()).mean, np.einsum("stii->sti", states.cov)], -1)
        error = np.abs(ours().reshape(expected.shape) - expected).max()
        require(error < 1e-9, agreement := f"means and variances within {error:.0e}")
        yield Row(work, "simdkalman", *side_by_side(theirs, ours, 3), agreement)


def kalman(data, threads):
    random, turn = np.random.default_rng(0), 0.95 * np.exp(0.3j)
    states = random.normal(size=(50, 100, 2)) @ [1, 1j]
    for t in range(1, 100):
        states[:, t] += turn * states[:, t - 1]
    x = random.normal(np.stack([states.real, states.imag], -1) @ random.normal(size=(2, 3)), [0.3, 0.5, 1])
    for name, missing in (("", 0), (", a fifth missing", 0.2)):
        model, start = ebmdsl.compile(MODELS / "kalman.ebm", threads=threads), time.perf_counter()
        model.fit({"x": np.where(random.random(x.shape) < missing, np.nan, x)})
        seconds, found = time.perf_counter() - start, np.linalg.eigvals(model.params["A"])[0]
        result = f"the state turns by {abs(np.angle(found)):.3f} and shrinks to {abs(found):.3f}; truly 0.3 and 0.95"
        yield Finding(f"Training `kalman` on 50 series of 100 steps{name}", seconds, result)


SEEDS, PEER_SEEDS = 10, 3
WITH_VARIANCES = """
const states = 4
domain State = states
size T
input x[T] : real[12]
latent y[T] : State
param first[State]
param A[State, State]
param mu[State, 12]
param v[State, 12]
factor start: first[y[0]] + logsumexp(-first)
factor move for t in T - 1: A[y[t], y[t+1]] + logsumexp(-A[y[t]])
factor emit for t in T: sum((x[t, d] - mu[y[t], d]) ** 2 / exp(v[y[t], d]) + v[y[t], d] + 1.837877066 for d in 12) / 2
loss free_energy_loss()
"""
HMMS = {
    "Training `gaussian_hmm` with 8 states on the vowels": ((MODELS / "gaussian_hmm.ebm").read_text(), 8),
    "Training a Gaussian HMM with 4 states, written with variances and no random start": (WITH_VARIANCES, 4),
}


def hmm_training(data, threads):
    from hmmlearn.hmm import GaussianHMM

    with np.load(data / "japanese-vowels/train.npz") as arrays:
        x, lengths = arrays["x"], arrays["lengths"]
    samples = [{"x": rows} for rows in np.split(x, np.cumsum(lengths)[:-1])]

    def theirs(states, seed):
        peer = GaussianHMM(states, "diag", n_iter=1000, random_state=seed, implementation="scaling")
        return peer.fit(x.astype(float), lengths).score(x, lengths) / len(lengths)

    def ours(source, states, seed):
        model = ebmdsl.compile(source=source, consts={"states": states}, threads=threads)
        return -model.fit(samples, seed=seed)[-1]["objective"]

    for work, (source, states) in HMMS.items():
        peer_seconds, expected = zip(*(_timed(theirs, states, seed) for seed in range(PEER_SEEDS)), strict=True)
        seconds, found = zip(*(_timed(ours, source, states, seed) for seed in range(SEEDS)), strict=True)
        near = sum(value >= 0.99 * max(expected) for value in found)
        agreement = (
            f"log likelihood {min(expected):.2f} to {max(expected):.2f}, {min(found):.2f} to {max(found):.2f}; "
            f"{near} seeds of {SEEDS} within 1% of the peer's best"
        )
        require(near >= 9, agreement)
        yield Row(work, "hmmlearn, one start", statistics.median(peer_seconds), statistics.median(seconds), agreement)


def _timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result
