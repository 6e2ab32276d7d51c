"""Timing two trainers that stop at different objectives: each is timed up to the worse of the two."""

import time

import numpy as np

import ebmdsl
from benchmarks.report import Row

ROUNDS = 3


def least_seconds(function, rounds=ROUNDS):
    """The shortest time of some calls, and the last one's result."""
    times = []
    for _ in range(rounds):
        start, result = time.perf_counter(), function()
        times.append(time.perf_counter() - start)
    return min(times), result


class Peer:
    """A trainer with its default settings, and the result of each seed.

    `train(seed)` gives a result, and `train(seed, max_iter=n)` stops early. A lower `objective(result)` is better.
    """

    def __init__(self, name, train, objective, seeds=1, rounds=ROUNDS):
        self.name, self._train, self._objective, self._rounds = name, train, objective, rounds
        self.seconds, results = zip(*(least_seconds(lambda s=s: train(s), rounds) for s in range(seeds)), strict=True)
        self.objectives = [objective(result) for result in results]

    def seconds_to(self, goal, seed):
        """The time to an objective of `goal` or less. The iterations for that are found to within a fifth."""
        if goal <= self.objectives[seed]:
            return self.seconds[seed]
        count = 1
        while self._objective(self._train(seed, max_iter=count)) > goal:
            count = max(count + 1, int(1.2 * count))
        return min(least_seconds(lambda: self._train(seed, max_iter=count), self._rounds)[0], self.seconds[seed])


def race(work, peer, source, data, threads, slack=0.0, **options):
    """A row with the mean over the peer's seeds. Objectives within `slack` count as equal; `options` go to `fit`."""

    def ours(seed, goal=-np.inf):
        model = ebmdsl.compile(source=source, threads=threads)

        def has_arrived(record):
            return record["objective"] <= goal + slack

        seconds, history = least_seconds(lambda: model.fit(data, seed=seed, callback=has_arrived, **options), 1)
        return seconds, history[-1]["objective"]

    figures = []
    for seed, expected in enumerate(peer.objectives):
        to_the_end, found = ours(seed)
        seconds = min(ours(seed, expected)[0] for _ in range(ROUNDS))
        figures.append((peer.seconds_to(found - slack, seed), seconds, expected, found, to_the_end))
    peer_seconds, seconds, expected, found, to_the_end = np.mean(figures, 0)
    agreement = f"objectives {expected:.5f}, {found:.5f}; our whole run takes {to_the_end:.2f} s"
    return Row(work, peer.name, peer_seconds, seconds, agreement)
