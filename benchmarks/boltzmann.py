"""The restricted Boltzmann machine on MNIST, whose pixels are 1 above 127.

`python -m benchmarks.boltzmann DATA docs/plots` redraws its filters.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding, Row, in_fresh_process, peak_megabytes, require

SOURCE = (Path(__file__).parents[1] / "models/boltzmann.ebm").read_text()
BY_LOOPS = SOURCE.replace(": -(v @ W @ h)", " for j in hidden, i in visible: -h[j] * W[i, j] * v[i]")
SIZES, BATCH = {"visible": 784, "hidden": 500}, 64


def images(data, name):
    with np.load(data / f"mnist/{name}.npz") as arrays:
        pixels = (arrays["x"].reshape(-1, 784) > 127).astype(np.uint8)
    return pixels[np.random.default_rng(0).permutation(len(pixels))]  # the peer does not shuffle


def trained(v, epochs, threads, source=SOURCE):
    model = ebmdsl.compile(source=source, consts=SIZES, threads=threads)
    model.fit({"v": v}, epochs=epochs, batch_size=BATCH)
    return model


def megabytes_of_an_epoch(data, threads):
    trained(images(data, "train5k"), 1, threads)
    return peak_megabytes()


def reconstruction_error(v, weights, visible, hidden):
    """The share of pixels that are wrong after a pass up and down."""
    return np.mean((0.5 * (1 + np.tanh((v @ weights + hidden) / 2)) @ weights.T + visible > 0) != v)


def mnist_epoch(data, threads):
    megabytes = in_fresh_process(megabytes_of_an_epoch, data, threads)
    from sklearn.neural_network import BernoulliRBM
    from threadpoolctl import threadpool_limits

    v, test = images(data, "train5k"), images(data, "t10k")[:1000]
    works = [("`boltzmann` at 784 x 500", SOURCE, 1), ("`boltzmann` at 784 x 500", SOURCE, 5)]
    for work, source, epochs in [*works, ("`boltzmann` written with loops", BY_LOOPS, 5)]:
        theirs, ours = [], []
        for _ in range(3 if epochs == 1 else 2):
            with threadpool_limits(threads):
                start = time.perf_counter()
                peer = BernoulliRBM(500, batch_size=BATCH, n_iter=epochs, random_state=0).fit(v.astype(np.float32))
                theirs.append(time.perf_counter() - start)
            start = time.perf_counter()
            model = trained(v, epochs, threads, source)
            ours.append(time.perf_counter() - start)
        their_error = reconstruction_error(test, peer.components_.T, peer.intercept_visible_, peer.intercept_hidden_)
        our_error = reconstruction_error(test, *(model.params[name] for name in "Wab"))
        require(our_error < 1.1 * their_error, f"reconstruction errors {their_error}, {our_error}")
        found = f"test pixels reconstructed wrongly {their_error:.3f}, {our_error:.3f}"
        work += ", an epoch of 5,000 images" + (", with setting up" if epochs == 1 else f", over {epochs} epochs")
        found += f"; ours in {megabytes:.0f} MB" if epochs == 1 else ""
        yield Row(work, "BernoulliRBM", min(theirs) / epochs, min(ours) / epochs, found)


def fully_trained(data, threads):
    model = ebmdsl.compile(source=SOURCE, consts=SIZES | {"steps": 5}, threads=threads)
    model.fit({"v": images(data, "train5k")}, epochs=20, batch_size=BATCH)
    return model


def mnist_likelihood(data, threads):
    v, test = images(data, "train5k"), {"v": images(data, "t10k")}
    start = time.perf_counter()
    model = fully_trained(data, threads)
    with warnings.catch_warnings(action="ignore", category=ebmdsl.EbmWarning):
        ((free_energy, error),) = model.free_energy_estimate([{}])
    loss = model.free_energy(test, clamp=True).mean() - free_energy
    on = (v.sum(0) + 1) / (len(v) + 2)
    independent = -np.log(np.where(test["v"], on, 1 - on)).sum(1).mean()
    result = f"test loss {loss:.1f} nats with a standard error of {error:.2f}; independent pixels {independent:.1f}"
    yield Finding("`boltzmann` on MNIST, 20 epochs and a test likelihood", time.perf_counter() - start, result)


if __name__ == "__main__":
    fully_trained(Path(sys.argv[1]), 1).plot(Path(sys.argv[2], "filters.png"), filters="W")
