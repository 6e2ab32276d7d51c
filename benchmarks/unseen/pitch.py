"""Tracking a pitch through a spectrogram, beside librosa's Viterbi."""

from pathlib import Path

import librosa
import numpy as np

import ebmdsl
from benchmarks.report import Row, require, side_by_side

FRAMES, BINS, REACH, GLIDE = 2000, 480, 12, 0.3
WAYS = {
    "`pitch`, 2,000 frames of 480 bins": Path(__file__).with_suffix(".ebm").read_text(),
    "`pitch` with one factor for a move": f"""
size T
input  salience[T, {BINS}] : real
output pitch[T] : {BINS}
fn move(d) = {GLIDE} * max(d, -d) if d * d <= {REACH**2} else inf
factor step for t in T - 1: move(pitch[t+1] - pitch[t])
factor fit for t in T: -log(salience[t, pitch[t]])
""",
}


def spectrogram(frames):
    """A wandering pitch and its weaker octave, in noise. Each frame sums to 1."""
    random = np.random.default_rng(0)
    track = BINS / 2 + BINS / 3 * np.sin(random.normal(0, 0.02, frames).cumsum())
    offsets = np.arange(BINS) - track[:, None]
    peaks = np.exp(-(offsets**2) / 8) + 0.5 * np.exp(-((offsets - 60) ** 2) / 8)
    salience = peaks + random.exponential(0.2, (frames, BINS))
    return salience / salience.sum(1, keepdims=True)


def pitch(data, threads):
    salience, distances = spectrogram(FRAMES), abs(np.arange(BINS) - np.arange(BINS)[:, None])
    moves = np.exp(-GLIDE * distances) * (distances <= REACH)
    # librosa wants rows that sum to 1. Those near the edges have fewer moves, but the track stays away from them.
    moves /= moves.sum(1, keepdims=True)

    def energy(track):
        return GLIDE * distances[track[1:], track[:-1]].sum() - np.log(salience[np.arange(FRAMES), track]).sum()

    def theirs():
        return librosa.sequence.viterbi(salience.T, moves)

    expected = energy(theirs())
    for work, source in WAYS.items():
        model = ebmdsl.compile(source=source, threads=threads)

        def ours(model=model):
            return model.predict({"salience": salience[None]}, arrays=True)["pitch"]

        found = energy(ours())
        require(abs(found - expected) < 1e-3, f"energies {expected}, {found}")
        yield Row(work, "librosa", *side_by_side(theirs, ours, 2), f"energies {expected:.3f}, {found:.3f}")
