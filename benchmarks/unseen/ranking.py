"""Fitting the strengths of players to the results of matches, beside choix."""

from pathlib import Path

import choix
import numpy as np

import ebmdsl
from benchmarks.report import Row, require
from benchmarks.unseen.training import ROUNDS, least_seconds, model_file

PLAYERS, MATCHES, DECAY = 1000, 100_000, 1e-5
WAYS = {
    "`ranking`, 100,000 matches among 1,000 players": Path(__file__).with_suffix(".ebm").read_text(),
    "`ranking` with a factor for each side": f"""
input  first : {PLAYERS}
input  second : {PLAYERS}
output first_wins : 2
param strength[{PLAYERS}]
factor one: -strength[first] if first_wins == 1 else 0
factor other: -strength[second] if first_wins == 0 else 0
loss nll()
regularizer {DECAY} * sum(strength[p] ** 2 for p in {PLAYERS})
""",
}


def matches(seed=0):
    """The two players of each match, and whether the first won. Some play several times as often as others."""
    random = np.random.default_rng(seed)
    strength, activity = random.normal(size=PLAYERS), random.lognormal(0, 0.5, PLAYERS)
    first, second = random.choice(PLAYERS, (2, MATCHES), p=activity / activity.sum())
    second = np.where(first == second, (second + 1) % PLAYERS, second)
    return first, second, (random.logistic(size=MATCHES) < strength[first] - strength[second]).astype(int)


def ranking(data, threads):
    first, second, first_wins = matches()
    winner, loser = np.where(first_wins, (first, second), (second, first))

    def objective(strength):
        return np.logaddexp(0, strength[loser] - strength[winner]).mean() + DECAY * strength @ strength

    def theirs():
        """The fastest of choix's estimators that converge. Its prior has another form than ours, but is close."""
        wins = np.bincount(winner * PLAYERS + loser, minlength=PLAYERS**2).reshape(PLAYERS, PLAYERS)
        return choix.ilsr_pairwise_dense(wins.astype(float), alpha=0.002)

    def ours(path):
        model = ebmdsl.compile(path, threads=threads)
        seconds, _ = least_seconds(lambda: model.fit({"first": first, "second": second, "first_wins": first_wins}), 1)
        return seconds, objective(model.params["strength"].astype(float))

    peer_seconds, strength = least_seconds(theirs)
    expected = objective(strength)
    for work, source in WAYS.items():
        with model_file(source) as path:
            seconds, found = min(ours(path) for _ in range(ROUNDS + 1))
        require(found < expected + 1e-5, agreement := f"objectives {expected:.5f}, {found:.5f}")
        yield Row(work, "choix `ilsr_pairwise_dense`", peer_seconds, seconds, agreement)
