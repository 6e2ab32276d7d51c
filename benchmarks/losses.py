"""One chain under four losses; and flat classifiers beside scikit-learn, on the same objective."""

import statistics
import time
import warnings
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding, Row, require

MODELS = Path(__file__).parents[1] / "models"
# The multiclass SVM written another way, and with its bias regularized, as liblinear's is.
TRANSPOSED_SVM = """
input x : real[784]
output y : 10
param W[784, 10]
param b[10]
let scores = x @ W + b
factor score: -scores[y]
loss hinge(m = 1)
regularizer (sqnorm(W) + sqnorm(b)) / 10000
"""


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def fitted(source, samples, threads, consts=None, **options):
    """A trained model, and the median time of three fresh runs, which hides the first one's builds."""
    models = [ebmdsl.compile(source=source, consts=consts, threads=threads) for _ in range(3)]
    return models[0], statistics.median(timed(lambda m=model: m.fit(samples, **options))[1] for model in models)


def losses(data, threads):
    for loss in ("perceptron()", "structured_hinge()", "softmax_margin()", "nll()"):
        model = ebmdsl.compile(MODELS / "ocr.ebm", threads=threads)
        history = model.fit(data / "ocr-letters/train.npz", loss=loss)
        figures, last = model.evaluate(data / "ocr-letters/test.npz"), history[-1]
        result = f"letters {figures['accuracy']:.4f}, words {figures['exact_match']:.4f}"
        result += f"; {last['epoch']} epochs of `{last['optimizer']}`"
        yield Finding(f"Training `ocr` under `{loss}`", last["seconds"], result)


def linear(data, threads):
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import SVC

    with np.load(data / "ocr-letters/test.npz") as arrays:
        x, y = arrays["x"].astype(float), arrays["y"]

    def compare(name, samples, peer, params):
        _, their_time = timed(lambda: peer.fit(samples["x"], samples["y"]))
        source = (MODELS / f"{name}.ebm").read_text()
        judge, (model, our_time) = ebmdsl.compile(source=source, dtype="float64"), fitted(source, samples, threads)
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


def svm(data, threads):
    """The peer gets the loosest tolerance that brings it within 0.2% of the optimum. Ours has its default."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import LinearSVC

    with np.load(data / "mnist/train5k.npz") as arrays:
        samples = {"x": arrays["x"].reshape(-1, 784) / 255, "y": arrays["y"]}
    (x, y), decay = samples.values(), 1e-4

    def objective(weights, bias, bias_decay):
        scores, is_right = x @ weights.T + bias, np.eye(10, dtype=bool)[y]
        hinges = (scores + ~is_right).max(1) - scores[is_right]
        return hinges.mean() + decay * np.sum(weights**2) + bias_decay * np.sum(bias**2)

    def lower_bound(source, consts=None, **options):
        last = ebmdsl.compile(source=source, consts=consts).fit(samples, optimizer="bcfw", tolerance=1e-4, **options)[
            -1
        ]
        return last["objective"] - last["gap"]

    optimum = lower_bound(TRANSPOSED_SVM)
    for tolerance in (0.01, 0.007, 0.005, 0.003, 0.002, 0.001, 0.0005, 0.0002):
        peer = LinearSVC(multi_class="crammer_singer", C=1 / (2 * decay * len(y)), tol=tolerance, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            _, their_time = timed(lambda peer=peer: peer.fit(x, y))
        if (theirs := objective(peer.coef_, peer.intercept_, decay)) <= 1.002 * optimum:
            break
    source, consts = (MODELS / "multiclass.ebm").read_text(), {"classes": 10, "inputs": 784}
    model, seconds = fitted(source, samples, threads, consts, loss="structured_hinge()")
    ours = objective(model.params["W"], model.params["b"], 0)
    found = f"objective {theirs:.6f} with the bias regularized, {ours:.6f} without"
    require(theirs <= 1.002 * optimum and ours <= 1.002 * lower_bound(source, consts, loss="structured_hinge()"), found)
    yield Row("`multiclass` as an SVM on MNIST, to 0.2% of the optimum", "LinearSVC", their_time, seconds, found)
    model, seconds = fitted(TRANSPOSED_SVM, samples, threads)
    ours = objective(model.params["W"].T, model.params["b"], decay)
    require(ours <= 1.002 * optimum, found := f"objective {theirs:.6f}, {ours:.6f}")
    yield Row(
        "An SVM on MNIST, transposed, under `hinge()`, with its bias regularized",
        "LinearSVC",
        their_time,
        seconds,
        found,
    )
