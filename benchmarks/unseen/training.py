"""Timing two trainers that stop at different objectives: each is timed up to the worse of the two."""

import contextlib
import tempfile
import time
from pathlib import Path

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


@contextlib.contextmanager
def model_file(source):
    """A file with this model, as a user has. Only a file's generated code is cached."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "model.ebm").write_text(source)
        yield path


class Peer:
    """A trainer with its default settings, and the result of each seed.

    `train(seed)` gives a result, and `train(seed, max_iter=n)` stops early. A lower `objective(result)` is better.
    """

    def __init__(self, name, train, objective, seeds=1, rounds=ROUNDS):
        self.name, self._train, self._objective, self.rounds = name, train, objective, rounds
        self.seconds, results = zip(*(least_seconds(lambda s=s: train(s), rounds) for s in range(seeds)), strict=True)
        self.objectives = [objective(result) for result in results]

    def seconds_to(self, goal, seed):
        """The time to an objective of `goal` or less. The iterations for that are found to within a fifth."""
        if goal <= self.objectives[seed]:
            return self.seconds[seed]
        count = 1
        while self._objective(self._train(seed, max_iter=count)) > goal:
            count = max(count + 1, int(1.2 * count))
        return min(least_seconds(lambda: self._train(seed, max_iter=count), self.rounds)[0], self.seconds[seed])


def race(work, peer, source, data, threads, **options):
    """A row with the mean over the peer's seeds. The `options` go to `fit`."""

    def ours(seed, goal=-np.inf):
        model = ebmdsl.compile(path, threads=threads)

        def has_arrived(record):
            return record["objective"] <= goal

        seconds, history = least_seconds(lambda: model.fit(data, seed=seed, callback=has_arrived, **options), 1)
        return seconds, history[-1]["objective"]

    figures = []
    with model_file(source) as path:
        for seed, expected in enumerate(peer.objectives):
            seconds = min(ours(seed, expected)[0] for _ in range(ROUNDS))  # the first may fill the cache
            to_the_end, found = ours(seed)
            figures.append((peer.seconds_to(found, seed), seconds, expected, found, to_the_end))
    peer_seconds, seconds, expected, found, to_the_end = np.mean(figures, 0)
    agreement = f"objectives {expected:.5f}, {found:.5f}; our whole run takes {to_the_end:.2f} s"
    return Row(work, peer.name, peer_seconds, seconds, agreement)
