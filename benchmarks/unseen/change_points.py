"""Cutting a signal into pieces of constant mean, beside ruptures."""

from pathlib import Path

import numpy as np
import ruptures

import ebmdsl
from benchmarks.report import Row, require, side_by_side

POINTS, PENALTY = 5000, 20.0
WAYS = {
    "`change_points`, 5,000 points with 50 changes": Path(__file__).with_suffix(".ebm").read_text(),
    "`change_points` with forward arcs, and the sums on them": """
size T
input x[T] : real
fn before(t) = sum(x[u] for u in T if u < t)
lattice pieces for t in T + 1 from 0 to T:
  arc t -> e for e in T + 1 where e >= t + 2: 20 - (before(e) - before(t)) ** 2 / (e - t)
""",
    "`change_points` with a sum over each piece": """
size T
input x[T] : real
lattice pieces for t in T + 1 from 0 to T:
  arc s for s in T where s + 2 <= t: 20 - sum(x[u] for u in T if s <= u < t) ** 2 / (t - s)
""",
}


def steps_in_noise(points):
    """The mean jumps by one to three deviations of the noise, at one point in a hundred."""
    random, jumps = np.random.default_rng(0), np.zeros(points)
    places = random.choice(points, points // 100, replace=False)
    jumps[places] = random.uniform(1, 3, len(places)) * random.choice([-1, 1], len(places))
    return jumps.cumsum() + random.normal(size=points)


def change_points(data, threads):
    signal = steps_in_noise(POINTS)

    def theirs():
        return ruptures.KernelCPD("linear", min_size=2).fit(signal).predict(pen=PENALTY)

    for work, source in WAYS.items():
        model = ebmdsl.compile(source=source, threads=threads)

        def ours(model=model):
            return model.predict({"x": signal[None]}, arrays=True)["pieces"].ravel()[1:].tolist()

        require(theirs() == ours(), "the changes differ")
        yield Row(work, "ruptures", *side_by_side(theirs, ours, 3), f"the same {len(theirs())} pieces")
