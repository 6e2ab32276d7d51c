"""One chain under four losses; and flat classifiers beside scikit-learn, on the same objective."""

import time
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding, Row, require

MODELS = Path(__file__).parents[1] / "models"


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def losses(data, threads):
    for loss in ("perceptron()", "structured_hinge()", "softmax_margin()", "nll()"):
        model = ebmdsl.compile(MODELS / "ocr.ebm", threads=threads)
        history = model.fit(data / "ocr-letters/train.npz", loss=loss)
        figures, last = model.evaluate(data / "ocr-letters/test.npz"), history[-1]
        result = f"letters {figures['accuracy']:.4f}, words {figures['exact_match']:.4f}"
        yield Finding(f"`ocr` under `{loss}`: {last['epoch']} epochs of `{last['optimizer']}`", last["seconds"], result)


def linear(data, threads):
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import SVC

    with np.load(data / "ocr-letters/test.npz") as arrays:
        x, y = arrays["x"].astype(float), arrays["y"]

    def compare(name, samples, peer, params):
        _, their_time = timed(lambda: peer.fit(samples["x"], samples["y"]))
        judge, model = (
            ebmdsl.compile(MODELS / f"{name}.ebm", dtype=t, threads=threads) for t in ("float64", "float32")
        )
        _, our_time = timed(lambda: model.fit(samples))
        objectives = []
        for values in (params(peer), model.params):
            judge.params.update(values)
            objectives.append(judge.loss_and_grad(samples)[0])
        found = f"objective {objectives[0]:.6f}, {objectives[1]:.6f}"
        require(abs(objectives[0] - objectives[1]) < 1e-3, found)
        return Row(f"Training `{name}`", "scikit-learn", their_time, our_time, found)

    # scikit-learn minimises C * the sum of the losses + sqnorm(w) / 2.
    regression = LogisticRegression(C=1 / (2 * 1e-4 * len(y)), tol=1e-6, max_iter=10_000)
    letters = {"x": x, "y": y}
    yield compare("multiclass", letters, regression, lambda p: {"W": p.coef_, "b": p.intercept_})
    vowels = {"x": x, "y": np.where(np.isin(y, [0, 4, 8, 14, 20]), 1, -1)}
    svm = SVC(kernel="linear", C=1 / (2 * 1e-3 * len(y)), tol=1e-4)
    yield compare("binary", vowels, svm, lambda peer: {"w": peer.coef_[0], "b": peer.intercept_[0]})
