"""Decoding a low-density parity-check code, beside the package ldpc."""

import time
import warnings
from pathlib import Path

import numpy as np
import scipy.sparse
from ldpc import BpDecoder

import ebmdsl
from benchmarks.report import Finding, Row, require, side_by_side

MODEL = Path(__file__).parents[1] / "models/parity_code.ebm"
LENGTH, FRAMES, DECIBELS = 1296, 500, 2
HEAD = f"""
const checks
input  evidence[{LENGTH}] : real
output bit[{LENGTH}] : 2
factor channel: dot(evidence, bit)
"""


def gallager_checks(length, random):
    """Gallager's construction at rate 1/2: each check has 6 bits, and each bit 3 checks."""
    members = np.concatenate([random.permutation(length) for _ in range(3)])
    return scipy.sparse.csr_matrix((np.ones(len(members), np.uint8), (np.arange(len(members)) // 6, members)))


def random_codewords(checks, count, random):
    """By Gauss-Jordan elimination over GF(2): the bits without a pivot are free."""
    rows, pivots = checks.toarray().astype(bool), []
    for column in range(rows.shape[1]):
        if len(found := np.flatnonzero(rows[len(pivots) :, column])):
            rows[[len(pivots), len(pivots) + found[0]]] = rows[[len(pivots) + found[0], len(pivots)]]
            rows[rows[:, column] & (np.arange(len(rows)) != len(pivots))] ^= rows[len(pivots)]
            pivots.append(column)
    words = random.integers(2, size=(count, rows.shape[1])) * ~np.isin(np.arange(rows.shape[1]), pivots)
    words[:, pivots] = words @ rows[: len(pivots)].T.astype(float) % 2
    return words


def received(words, decibels, random):
    """Log likelihood ratios, after Gaussian noise at this Eb/N0 and rate 1/2."""
    variance = 10 ** (-decibels / 10)
    return 2 * (1 - 2 * words + random.normal(0, variance**0.5, words.shape)) / variance


def parity_code(data, threads):
    random = np.random.default_rng(0)
    checks = gallager_checks(LENGTH, random)
    words = random_codewords(checks, FRAMES, random)
    evidence = received(words, DECIBELS, random)
    # Its quickest schedule, and the same scale as ours, with which it stops sooner and gets far more frames right.
    options = {"bp_method": "minimum_sum", "ms_scaling_factor": 0.8, "schedule": "parallel", "max_iter": 50}
    decoder = BpDecoder(checks, error_rate=0.1, input_vector_type="received_vector", **options)

    def theirs():
        decoded = []
        for chances, bits in zip(1 / (1 + np.exp(abs(evidence))), (evidence < 0).astype(np.uint8), strict=True):
            decoder.update_channel_probs(chances)
            decoded.append(decoder.decode(bits))
        return np.array(decoded)

    their_wrong = (theirs() != words).any(1).sum()
    ways = {
        "`parity_code`, 500 frames of 1,296 bits at 2 dB": (MODEL.read_text(), checks.toarray()),
        "`parity_code` as a product with a sparse matrix": (
            HEAD + "forbid odd for m in len(checks): (checks @ bit)[m] & 1",
            checks,
        ),
        "`parity_code` with a list of indices for each check": (
            HEAD + "forbid odd for m in len(checks): sum(bit[checks[m, k]] for k in 6) % 2",
            checks.indices.reshape(-1, 6),
        ),
    }
    for work, (source, constant) in ways.items():
        model = ebmdsl.compile(source=source, consts={"checks": constant}, threads=threads)

        def ours(model=model):
            return model.predict({"evidence": evidence}, arrays=True)["bit"]

        wrong = (ours() != words).any(1).sum()
        require(wrong <= their_wrong, f"frames wrong: {their_wrong}, {wrong}")
        yield Row(work, "ldpc", *side_by_side(theirs, ours, 3), f"frames wrong {their_wrong}, {wrong}")


def long_code(data, threads):
    yield iteration_cost("`parity_code` at 12,960 bits, an iteration on 32 frames", lambda rows, _: rows, threads)
    yield iteration_cost(
        "`parity_code` at 12,960 bits with its checks shuffled",
        lambda rows, random: rows[random.permutation(rows.shape[0])],
        threads,
    )


def iteration_cost(work, arranged, threads):
    """An iteration's cost is the difference between runs of two lengths, on frames too noisy to decode.

    Both codes run for equally long, since the least time of a brief run escapes more of the machine's other work.
    """
    random, frames, seconds = np.random.default_rng(0), 32, {}
    runs = {LENGTH: (100, 1100), 10 * LENGTH: (10, 110)}
    models, evidence = {}, {}
    for length in runs:
        consts = {"checks": arranged(gallager_checks(length, random), random)}
        evidence[length] = {"evidence": received(np.zeros((frames, length)), -3, random)}
        for iterations in runs[length]:
            inference = ebmdsl.Inference("loopy", iterations, polish=False)
            models[length, iterations] = ebmdsl.compile(MODEL, consts=consts, inference=inference, threads=threads)
    for key, model in [*models.items()] * 8:
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):  # that no codeword was found
            require(not model.predict(evidence[key[0]], arrays=True).converged.any(), "a frame stopped early")
        seconds[key] = min(time.perf_counter() - start, seconds.get(key, np.inf))
    short, long = ((seconds[n, many] - seconds[n, few]) / (many - few) for n, (few, many) in runs.items())
    result = f"{long / short:.1f} times the {1000 * short:.3g} ms at 1,296 bits"
    return Finding(work, long, result)
