"""Fitting a mixture of Gaussians, beside scikit-learn's EM."""

import warnings
from pathlib import Path

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from benchmarks.unseen.training import Peer, race

POINTS, CLUSTERS, COLUMNS, SEEDS = 20_000, 8, 10, 5
WAYS = {
    "`mixture`, 20,000 points from 8 clusters": Path(__file__).with_suffix(".ebm").read_text(),
    "`mixture` with variances, and no random start": f"""
input  x[{COLUMNS}] : real
latent z : {CLUSTERS}
param logit[{CLUSTERS}]
param centre[{CLUSTERS}, {COLUMNS}]
param log_variance[{CLUSTERS}, {COLUMNS}]
factor choice: logsumexp(logit) - logit[z]
fn surprise(gap, v) = (gap ** 2 / exp(v) + v + 1.8378770664) / 2
factor point for d in {COLUMNS}: surprise(x[d] - centre[z, d], log_variance[z, d])
loss free_energy_loss()
""",
}


def points(seed=0):
    """Clusters of unequal sizes and shapes that overlap. Each column has its own unit and origin."""
    random = np.random.default_rng(seed)
    means, deviations = random.normal(size=(CLUSTERS, COLUMNS)), random.uniform(0.6, 1.4, (CLUSTERS, COLUMNS))
    cluster = random.choice(CLUSTERS, POINTS, p=random.dirichlet(np.full(CLUSTERS, 5)))
    units = 10 ** random.uniform(0, 1, COLUMNS)
    return (random.normal(means[cluster], deviations[cluster]) + random.normal(0, 5, COLUMNS)) * units


def mixture(data, threads):
    x = points()

    def train(seed, **options):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return GaussianMixture(CLUSTERS, covariance_type="diag", random_state=seed, **options).fit(x)

    peer = Peer("scikit-learn `GaussianMixture`", train, lambda fitted: -fitted.score(x), SEEDS)
    for work, source in WAYS.items():
        yield race(work, peer, source, {"x": x}, threads)
