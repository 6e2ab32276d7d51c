"""Fitting topics to counts of words, beside scikit-learn's non-negative matrix factorisation."""

import warnings
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning

from benchmarks.unseen.training import Peer, race

DOCUMENTS, WORDS, TOPICS, LENGTH = 2000, 3000, 20, 53
WAYS = {
    "`topics`, 100,000 counts of 3,000 words in 2,000 documents": Path(__file__).with_suffix(".ebm").read_text(),
    "`topics` with log probabilities in `let`s, and a row for each word": f"""
input  document : {DOCUMENTS}
input  word : {WORDS}
latent topic : {TOPICS}
param a[{DOCUMENTS}, {TOPICS}]
param b[{WORDS}, {TOPICS}]
let log_share[d in {DOCUMENTS}, k in {TOPICS}] = a[d, k] - logsumexp(a[d])
let log_use[w in {WORDS}, k in {TOPICS}] = b[w, k] - logsumexp(b[:, k])
factor pair: -(log_share[document, topic] + log_use[word, topic])
loss free_energy_loss()
""",
}


def counts(seed=0):
    """The documents, words and counts of the pairs that occur. Words follow Zipf's law."""
    random = np.random.default_rng(seed)
    zipf = 1 / (np.arange(WORDS) + 20)
    uses = random.dirichlet(0.1 * WORDS * zipf / zipf.sum(), TOPICS)
    shares = random.dirichlet(np.full(TOPICS, 0.1), DOCUMENTS)
    table = random.multinomial(1 + random.poisson(LENGTH, DOCUMENTS), shares @ uses)
    document, word = np.nonzero(table)
    return document, word, table[document, word].astype(float)


def topics(data, threads):
    document, word, count = counts()

    def train(seed, **options):
        table = csr_array((count, (document, word)), (DOCUMENTS, WORDS))
        peer = NMF(TOPICS, beta_loss="kullback-leibler", solver="mu", random_state=seed, **options)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return peer.fit_transform(table), peer.components_

    def objective(factors):
        left, right = factors
        rates = (left[document] * right.T[word]).sum(1)
        return -np.average(np.log(rates / (left @ right.sum(1))[document]), weights=count)

    peer = Peer("scikit-learn `NMF`", train, objective, rounds=1)
    for work, source in WAYS.items():
        yield race(work, peer, source, {"document": document, "word": word}, threads, weights=count)
