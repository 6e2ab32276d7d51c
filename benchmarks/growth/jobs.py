"""A job for each structure, as a function from the lengths of its axes to the call that is timed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse

import ebmdsl

MODELS = Path(__file__).parents[2] / "models"
RANDOM = np.random.default_rng(0)
JOBS = {}


@dataclass(frozen=True)
class Job:
    make: Callable
    axes: dict  # for each axis, its usual length, and its power in the algorithm's number of steps


def job(title, **axes):
    def register(make):
        JOBS[title] = Job(make, axes)
        return make

    return register


def bundled(name, inference=None, **consts):
    return ebmdsl.compile(MODELS / f"{name}.ebm", consts=consts, inference=inference, threads=1)


def written(source, inference=None, **consts):
    return ebmdsl.compile(source=source, consts=consts, inference=inference, threads=1)


def normal(*shape):
    return RANDOM.standard_normal(shape, dtype=np.float32)


def below(count, *shape):
    return RANDOM.integers(count, size=shape)


def randomised(model):
    for name, values in model.params.items():
        model.params[name] = normal(*values.shape)
    return model


@job("A classifier's gradient", samples=(2000, 1), inputs=(128, 1), classes=(26, 1))
def classifier(samples, inputs, classes):
    model = bundled("multiclass", inputs=inputs, classes=classes)
    return partial(model.loss_and_grad, {"x": normal(samples, inputs), "y": below(classes, samples)})


@job("A chain's gradient", samples=(64, 1), steps=(100, 1), labels=(26, 2))
def chain(samples, steps, labels):
    data = {"score": normal(samples, steps, labels), "y": below(labels, samples, steps)}
    return partial(randomised(bundled("scores", labels=labels)).loss_and_grad, data)


@job("A chain's best paths", steps=(100, 1), labels=(26, 2), paths=(10, 1))
def chain_paths(steps, labels, paths):
    return partial(randomised(bundled("scores", labels=labels)).nbest, {"score": normal(16, steps, labels)}, paths)


@job("A second-order chain's marginals", steps=(30, 1), labels=(12, 3))
def second_order(steps, labels):
    source = """
        const K
        size T
        input score[T] : real[K]
        output y[T] : K
        param B[K, K, K] = normal(1)
        factor emit for t in T: score[t, y[t]]
        factor link for t in T: B[y[t-2], y[t-1], y[t]]
    """
    return partial(written(source, K=labels).marginals, {"score": normal(16, steps, labels)}, arrays=True)


GRID = """
    const K
    size H, W
    input cost[H, W] : real[K]
    output y[H, W] : K
    param A[K, K] = normal(1)
    factor data for i in H, j in W: cost[i, j, y[i, j]]
    factor across for i in H, j in W: A[y[i, j], y[i, j+1]]
    factor down for i in H, j in W: A[y[i, j], y[i+1, j]]
"""


@job("Exact marginals of a strip 10 wide", samples=(2, 1), rows=(40, 1))
def strip(samples, rows, columns=10):
    model = written(GRID, ebmdsl.Inference("exact"), K=2)
    return partial(model.marginals, {"cost": normal(samples, rows, columns, 2)}, arrays=True)


@job("Ten loopy iterations on a grid with any table", rows=(64, 1), labels=(8, 2))
def loopy_grid(rows, labels):
    model = written(GRID, ebmdsl.Inference("loopy", 10, polish=False), K=labels)
    return partial(model.marginals, {"cost": normal(1, rows, 64, labels)}, arrays=True)


@job("Ten iterations of TRW-S on `stereo`", rows=(96, 1), levels=(16, 1))
def smooth_grid(rows, levels):
    model = bundled("stereo", ebmdsl.Inference("trws", 10, polish=False), levels=levels)
    left, right = 255 * RANDOM.random((2, 1, rows, 256, 3), np.float32)
    return partial(model.predict, {"left": left, "right": right}, arrays=True)


@job("A cut of a binary image", rows=(256, 1))
def cut(rows):
    noisy = 255 * (np.add.outer(np.arange(rows) // 32, np.arange(256) // 32) % 2) + 150 * normal(1, rows, 256)
    return partial(bundled("denoise", levels=2, noise=150).predict, {"noisy": noisy}, arrays=True)


@job("Annealing a spin glass", spins=(2000, 1), neighbours=(6, 1))
def spin_glass(spins, neighbours):
    source = """
        domain Spin = {-1, +1}
        size N, M
        input edge[M, 2] : N
        input J[M] : real
        output s[N] : Spin
        factor bond for m in M: J[m] * s[edge[m, 0]] * s[edge[m, 1]]
    """
    bonds = spins * neighbours // 2
    data = [{"N": spins, "edge": below(spins, bonds, 2), "J": normal(bonds)}]
    return partial(written(source, ebmdsl.Inference("anneal")).predict, data, arrays=True)


@job("Twenty iterations on a code", frames=(32, 1), bits=(1200, 1), checks_on_a_bit=(3, 1))
def code(frames, bits, checks_on_a_bit):
    members = np.concatenate([RANDOM.permutation(bits) for _ in range(checks_on_a_bit)])
    checks = scipy.sparse.csr_matrix((np.ones(len(members)), (np.arange(len(members)) // 6, members)))
    model = bundled("parity_code", ebmdsl.Inference("loopy", 20, polish=False), checks=checks)
    return partial(model.predict, {"evidence": normal(frames, bits)}, arrays=True)


@job("A Boltzmann machine's gradient", samples=(64, 1), visible=(784, 1), hidden=(500, 1))
def boltzmann(samples, visible, hidden):
    model = bundled("boltzmann", visible=visible, hidden=hidden)
    return partial(model.loss_and_grad, {"v": below(2, samples, visible)})


@job("A Potts model's gradient", samples=(200, 1), sites=(30, 2), letters=(8, 2))
def potts(samples, sites, letters):
    return partial(bundled("potts", sites=sites, letters=letters).loss_and_grad, {"s": below(letters, samples, sites)})


@job("A Kalman model's gradient", series=(20, 1), steps=(100, 1), hidden=(2, 3), observed=(3, 1))
def kalman(series, steps, hidden, observed):
    model = bundled("kalman", hidden=hidden, observed=observed)
    model.params["A"] = model.params["A"] / np.sqrt(hidden)  # stable at any size
    return partial(model.loss_and_grad, {"x": normal(series, steps, observed)})


@job("Restoring an image 64 wide", rows=(64, 1))
def restoration(rows):
    return partial(bundled("restoration").predict, {"noisy": normal(1, rows, 64)}, arrays=True)


@job("CTC's gradient", samples=(16, 1), frames=(500, 1), symbols=(30, 1), labels=(20, 1))
def ctc(samples, frames, symbols, labels):
    data = [
        {"logits": normal(frames, symbols), "text": (1 + below(symbols - 1, labels)).tolist()} for _ in range(samples)
    ]
    return partial(bundled("ctc", symbols=symbols).loss_and_grad, data, inputs=["logits"])


@job("Time warping", pairs=(64, 1), frames=(100, 2), dimensions=(13, 1))
def warping(pairs, frames, dimensions):
    data = {name: normal(pairs, frames, dimensions) for name in "ab"}
    return partial(bundled("warp", dimensions=dimensions).predict, data, arrays=True)


@job("Aligning proteins", pairs=(16, 1), residues=(250, 2))
def alignment(pairs, residues):
    letters = np.array(list("ARNDCQEGHILKMFPSTWYV"))
    data = [{name: "".join(letters[below(20, residues)]) for name in "ab"} for _ in range(pairs)]
    return partial(bundled("global_alignment").predict, data, arrays=True)


@job("A grammar's gradient", sentences=(8, 1), words=(12, 3), symbols=(6, 3))
def grammar(sentences, words, symbols):
    source = (MODELS / "grammar.ebm").read_text().replace("Word = auto", "Word = 100")
    return partial(written(source, symbols=symbols).loss_and_grad, {"word": below(100, sentences, words)})


@job("Marginals of a folding", bases=(150, 3))
def folding(bases):
    return partial(bundled("rna").marginals, [{"base": "".join(RANDOM.choice(list("ACGU"), bases))}], arrays=True)


def heads(kind, query, sentences, words):
    source = f"size T\ninput score[T, T + 1] : real\noutput head[T] : {kind}\nfactor arc for m in T: score[m, head[m]]"
    return partial(getattr(written(source), query), {"score": normal(sentences, words, words + 1)}, arrays=True)


job("Marginals of projective trees", sentences=(32, 1), words=(30, 3))(partial(heads, "projective_tree", "marginals"))
job("Marginals of non-projective trees", sentences=(32, 1), words=(30, 3))(partial(heads, "tree", "marginals"))
job("The best non-projective trees", words=(30, 2))(partial(heads, "tree", "predict", 32))


@job("The best matching", items=(200, 3))
def matching(items):
    return partial(bundled("matching").predict, {name: normal(1, items, 4) for name in ("detection", "track")})


TOO_LARGE = {
    "a chain with a million labels": partial(chain, 1, 2, 10**6),
    "a second-order chain with 5,000 labels": partial(second_order, 5, 5000),
    "exact marginals of a grid of 300 x 300": partial(strip, 1, 300, 300),
    "a Potts model of 20,000 sites": partial(potts, 1, 20_000, 21),
    "the covariance of an image of 512 x 512": lambda: partial(
        bundled("restoration").covariance, {"noisy": normal(1, 512, 512)}
    ),
    "the alignment of two sequences of a million residues": partial(alignment, 1, 10**6),
    "the marginals of a folding of 200,000 bases": partial(folding, 200_000),
    "a matching of 200,000 items": partial(matching, 200_000),
}
