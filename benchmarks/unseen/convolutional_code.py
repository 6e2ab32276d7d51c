"""Decoding a convolutional code from soft symbols, beside komm."""

from pathlib import Path

import komm
import numpy as np

import ebmdsl
from benchmarks.report import Row, require, side_by_side

FRAMES, BITS, DECIBELS = 100, 1000, 3
GENERATORS = [0b1001111, 0b1101101]  # the model's taps, with the newest bit lowest
WAYS = {
    "`convolutional_code`, 100 frames of 1,000 bits at 3 dB": Path(__file__).with_suffix(".ebm").read_text(),
    "`convolutional_code` as correlations, with the taps written out": """
size T
input  received[T, 2] : real
output bit[T] : 2
fn past(t, d) = bit[t-d] if t >= d else 0
factor first for t in T: received[t, 0] * ((bit[t] + past(t, 1) + past(t, 2) + past(t, 3) + past(t, 6)) % 2)
factor second for t in T: received[t, 1] * ((bit[t] + past(t, 2) + past(t, 3) + past(t, 5) + past(t, 6)) % 2)
""",
}


def transmission(frames):
    """The code, random messages, and their noisy symbols [frames, bits, 2]."""
    random = np.random.default_rng(0)
    code = komm.TerminatedConvolutionalCode(komm.ConvolutionalCode([GENERATORS]), BITS, "direct-truncation")
    messages = random.integers(2, size=(frames, BITS))
    symbols = 1.0 - 2 * code.encode(messages).reshape(frames, BITS, 2)
    return code, messages, symbols + random.normal(0, 10 ** (-DECIBELS / 20), symbols.shape)


def convolutional_code(data, threads):
    code, messages, received = transmission(FRAMES)
    decoder = komm.ViterbiDecoder(code, input_type="soft")

    def theirs():
        return decoder.decode(received.reshape(FRAMES, -1))

    expected = theirs()
    for work, source in WAYS.items():
        model = ebmdsl.compile(source=source, threads=threads)

        def ours(model=model):
            return model.predict({"received": received}, arrays=True).padded("bit")

        require(np.array_equal(expected, ours()), "the decoded bits differ")
        agreement = f"the same bits, {(expected != messages).sum()} of them wrong"
        yield Row(work, "komm", *side_by_side(theirs, ours, 3), agreement)
