"""Chains at two extremes: a second-order tagger, and one very long hidden Markov model with few states."""

import json
import statistics
import tempfile

import numpy as np

import ebmdsl
from benchmarks.released import COMMIT, PRESENT_TREE, python_in, released_tree
from benchmarks.report import Row, require, side_by_side

TAGS, EPOCHS = 17, 12
FIRST_ORDER = """
domain Tag = auto
size T
input form[T] : text
output upos[T] : Tag
features f[t in T] = {
  1, lower(form[t]), shape(form[t]), suffix(form[t], 1), suffix(form[t], 2), suffix(form[t], 3),
  lower(form[t-1]), lower(form[t+1]), suffix(form[t+1], 2)
}
sparse param W[f, Tag]
param A[Tag, Tag]
factor emit for t in T: dot(f[t], W[:, upos[t]])
factor pair for t in T: A[upos[t-1], upos[t]]
loss nll()
"""
PENALTY = "regularizer 3e-4 * (sqnorm(W) + sqnorm(A){})"
TRIPLES = {
    "A second-order tagger with 17 tags, an epoch": "factor triple for t in T: B[upos[t-2], upos[t-1], upos[t]]",
    "A second-order tagger that looks ahead, with the table's axes in another order, an epoch": """
fn turn(before, here, after) = B[here, after, before]
factor triples: sum(turn(upos[t], upos[t+1], upos[t+2]) for t in T if t + 2 < T)
""",
}
# It runs in either version, saves the model, and prints the history of training.
TRAIN = """
import json, sys, warnings
import ebmdsl
source, data, threads, epochs, path = json.loads(sys.argv[1])
warnings.simplefilter("ignore")  # that training stops early
model = ebmdsl.compile(source=source, threads=threads)
print(json.dumps(list(model.fit(data, epochs=epochs))))
model.save(path)
"""


def second_order(data, threads):
    """The peer is 17 epochs of the first-order model, since a step over triples has 17 times as many terms."""
    sentences = str(data / "ud-ewt/en_ewt-ud-dev.conllu.gz")

    def train(tree, source, epochs=EPOCHS):
        """The median seconds of an epoch, and each epoch's objective."""
        history = json.loads(python_in(tree, "-c", TRAIN, json.dumps([source, sentences, threads, epochs, path])))
        return statistics.median(np.diff([r["seconds"] for r in history])), [r["objective"] for r in history]

    with released_tree() as released, tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.safetensors"
        for work, factors in TRIPLES.items():
            source = f"{FIRST_ORDER}param B[Tag, Tag, Tag]\n{factors}\n{PENALTY.format(' + sqnorm(B)')}"
            theirs, _ = train(released, FIRST_ORDER + PENALTY.format(""))
            ours, _ = train(PRESENT_TREE, source)
            by_elimination, (*_, expected) = train(released, source, 3)
            found, _ = ebmdsl.load(path).loss_and_grad(sentences)
            agreement = f"objective at the peer's parameters {expected:.4f}, {found:.4f}"
            require(abs(found / expected - 1) < 1e-4, agreement)
            agreement += f"; an epoch of this model took {by_elimination * 1000:.0f} ms at {COMMIT}"
            yield Row(work, f"{TAGS} first-order epochs at {COMMIT}", TAGS * theirs, ours, agreement)


STEPS, STATES, COLUMNS = 100_000, 4, 12
HMM = f"""
const D = {COLUMNS}
domain State = {STATES}
size T
input x[T] : real[D]
latent y[T] : State
param first[State]
param A[State, State]
param mu[State, D]
param logsd[State, D]
"""
HMM_FACTORS = {
    "Posteriors of a Gaussian HMM with 4 states, 100,000 steps": """
factor start: first[y[0]] - softmin(first)
factor move for t in T: A[y[t-1], y[t]] - softmin(A[y[t-1]])
factor emit for t in T: sqnorm((x[t] - mu[y[t]]) * exp(-logsd[y[t]])) / 2 + sum(logsd[y[t]]) + D * 0.9189385332
""",
    "Posteriors of a Gaussian HMM, with variances and a normalised table in `let`s": """
let variance = exp(2 * logsd)
let step[a in State, b in State] = A[a, b] + logsumexp(-A[a])
factor start: first[y[0]]
factor move for t in T: step[y[t], y[t+1]]
factor emit for t in T: 0.5 * sum((x[t, d] - mu[y[t], d]) ** 2 / variance[y[t], d] + log(variance[y[t], d]) for d in D)
""",
}


def gaussian_hmm(data, threads):
    from hmmlearn.hmm import GaussianHMM

    random, peer = np.random.default_rng(0), GaussianHMM(STATES, "diag", implementation="scaling")
    deviations = np.exp(random.normal(0, 0.2, (STATES, COLUMNS)))
    peer.startprob_ = random.dirichlet(np.ones(STATES))
    peer.transmat_ = 0.8 * np.eye(STATES) + 0.2 * random.dirichlet(np.ones(STATES), STATES)
    peer.means_, peer.covars_ = random.normal(0, 0.5, deviations.shape), deviations**2
    x, _ = peer.sample(STEPS, random_state=0)

    def theirs():
        return peer.predict_proba(x)

    for work, factors in HMM_FACTORS.items():
        model = ebmdsl.compile(source=HMM + factors, threads=threads)
        model.params["first"], model.params["A"] = -np.log(peer.startprob_), -np.log(peer.transmat_)
        model.params["mu"], model.params["logsd"] = peer.means_, np.log(deviations)

        def ours(model=model):
            return model.marginals([{"x": x}])[0]["y"]

        error = np.abs(ours() - theirs()).max()
        require(error < 1e-4, agreement := f"within {error:.0e}")
        yield Row(work, "hmmlearn, with scaling", *side_by_side(theirs, ours), agreement)
