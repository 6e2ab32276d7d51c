"""CTC beside PyTorch's, and time warping beside dtaidistance's C code."""

import functools
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Row, require, side_by_side

MODELS = Path(__file__).parents[1] / "models"
BATCH, FRAMES, SYMBOLS, LABELS = 64, 200, 30, 40
LONG = 2000
WARP_ON_ARCS = """
size T, S
input a[T] : real[13]
input b[S] : real[13]
fn distance(t, s) = sum((a[t, d] - b[s, d]) ** 2 for d in 13)
lattice alignment for s in S + 1, t in T + 1 from (0, 0) to (S, T):
  arc (s-u, t-v) for u in 2, v in 2 where u + v > 0 and s > 0 and t > 0: distance(t-1, s-1)
"""
# The states lie between the frames, the scores are on the arcs, and a factor normalises them.
CTC_ON_ARCS = f"""
domain Symbol = {SYMBOLS}
size T
input logits[T] : real[Symbol]
output text : sequence[Symbol]
factor norm for t in T: logsumexp(logits[t])
lattice frames for t in T + 1, k in Symbol from (0, 0) to (T, :):
  arc (t-1, j) for j in Symbol emits k if k != 0 and k != j: -logits[t-1, k]
loss free_energy_loss()
"""


def ctc(data, threads):
    """Both sides start each call from plain arrays of logits and labels, and give the gradient of the logits."""
    import torch

    if threads:
        torch.set_num_threads(threads)
    random = np.random.default_rng(0)
    logits = random.normal(size=(BATCH, FRAMES, SYMBOLS)).astype(np.float32)
    text = random.integers(1, SYMBOLS, (BATCH, LABELS))
    frames_first, lengths = logits.transpose(1, 0, 2).copy(), ([FRAMES] * BATCH, [LABELS] * BATCH)

    def theirs(dtype=torch.float32):
        given = torch.from_numpy(frames_first).to(dtype).requires_grad_()
        loss = torch.nn.functional.ctc_loss(given.log_softmax(2), torch.from_numpy(text), *lengths, reduction="sum")
        (loss / BATCH).backward()
        return loss.item() / BATCH, given.grad.numpy()

    expected, slopes = theirs(torch.float64)  # PyTorch's own float32 gradient is further than 1e-4 from this
    work = f"CTC loss with gradient, {BATCH} x {FRAMES} frames x {SYMBOLS} symbols, {LABELS} labels"
    sources = {work: (MODELS / "ctc.ebm").read_text(), "CTC loss with gradient, with the scores on arcs": CTC_ON_ARCS}
    for name, source in sources.items():
        model = ebmdsl.compile(source=source, backend="c", threads=threads)
        ours = functools.partial(model.loss_and_grad, {"logits": logits, "text": text}, inputs="logits")
        value, gradients = ours()
        errors = np.abs(gradients["logits"].reshape(logits.shape) - slopes.transpose(1, 0, 2))
        error = errors.max() / np.abs(slopes).max()
        require(abs(value - expected) < 1e-4 and error < 1e-4, f"losses {expected}, {value}; gradients {error}")
        agreement = f"loss {expected:.4f}, {value:.4f}; gradients within {error:.0e}"
        yield Row(name, "PyTorch ctc_loss", *side_by_side(theirs, ours), agreement)


def warp(data, threads):
    """A sample is a pair, so reading copies each utterance once for each of its pairs; the second row includes that."""
    from dtaidistance import dtw, dtw_ndim

    with np.load(data / "spoken-digits/test.npz") as stored:
        utterances = np.split(stored["x"].astype(np.float32), np.cumsum(stored["lengths"])[:-1])
    doubles, pairs = [own.astype(np.float64) for own in utterances], np.triu_indices(len(utterances), 1)
    arrays = {}
    for name, numbers in zip("ab", pairs, strict=True):
        arrays[name] = np.concatenate([utterances[n] for n in numbers])
        arrays[f"{name}_lengths"] = np.array([len(utterances[n]) for n in numbers])
    model = ebmdsl.compile(MODELS / "warp.ebm", backend="c", threads=threads)
    packed = model.read(arrays)

    def theirs():
        return np.array(dtw_ndim.distance_matrix_fast(doubles, compact=True, parallel=threads != 1))

    def ours():
        return np.sqrt(model.energy(packed[:]))  # a slice starts with nothing prepared

    error = np.abs(ours() / theirs() - 1).max()
    require(error < 1e-5, f"the distances differ by {error}")
    work, agreement = f"Time warping, all pairs of {len(utterances)} digits", f"distances within {error:.0e}"
    yield Row(work, "dtaidistance", *side_by_side(theirs, ours), agreement)
    yield Row(
        "Time warping, with reading", "dtaidistance", *side_by_side(theirs, lambda: model.energy(arrays)), agreement
    )
    other = ebmdsl.compile(source=WARP_ON_ARCS, backend="c", threads=threads)
    require(np.allclose(other.energy(arrays), model.energy(arrays), 1e-5), "the two models differ")
    times = side_by_side(theirs, lambda: other.energy(arrays))
    yield Row("Time warping, with reading and the distances on the arcs", "dtaidistance", *times, agreement)

    def their_paths():
        return [dtw.warping_path_fast(doubles[i], doubles[j], use_ndim=True) for i, j in zip(*pairs, strict=True)]

    def our_paths():
        return model.predict(arrays, arrays=True)

    found = our_paths()
    paths = np.split(found["alignment"], np.cumsum(found.shapes["alignment"][:, 0])[:-1])
    share = np.mean([np.array_equal(a, b) for a, b in zip(their_paths(), paths, strict=True)])
    require(share > 0.99, f"only {share} of the paths are equal")
    times = side_by_side(their_paths, our_paths, rounds=2)
    yield Row("Time warping, with reading and the paths", "dtaidistance", *times, f"{share:.2%} of the paths are equal")
    a, b = np.array_split(np.concatenate(doubles)[: 2 * LONG], 2)
    pair = model.read([{"a": a.astype(np.float32), "b": b.astype(np.float32)}])
    their_path = functools.partial(dtw.warping_path_fast, a, b, use_ndim=True)
    our_path = functools.partial(model.predict, pair, arrays=True)
    require(np.array_equal(their_path(), our_path()["alignment"]), "the long paths differ")
    work = f"Time warping, the path of one pair of {LONG:,} frames"
    yield Row(work, "dtaidistance", *side_by_side(their_path, our_path, rounds=2), "equal")
