"""Lattices that spell a sequence or spans in many ways. All read `x[T] : real[3]`."""

import numpy as np

import ebmdsl

_HEAD = "size T\ninput x[T] : real[3]\nparam W[3, 9] = normal(1)\nparam A[9, 9] = normal(1)\nlet h = x @ W\n"
_TEXT = _HEAD + "output text : sequence[9]\n"
_CHUNK = _HEAD + "domain Kind = {N, V, P}\noutput chunk[T] : spans[Kind]\nparam B[Kind, Kind] = normal(1)\n"

SOURCES = {
    "ctc": _TEXT
    + """
lattice path for t in T, k in 9 to (T-1, :):
  node: logsumexp(h[t]) - h[t, k]
  start (0, k) emits k if k != 0
  arc (t-1, j) for j in 9 emits k if k != 0 and k != j""",
    "words": _TEXT
    + """
output who : 2
latent mood : 2
param bias[2, 2] = normal(1)
factor pair: bias[who, mood]
lattice path for t in T, w in 9, s in 2 to (T-1, :, :):
  node: (h[t, w] - bias[who, s]) ** 2 + mood * A[w, s]
  start (0, w, 0) emits w
  arc (t-1, w, s)
  arc (t-1, w, 0) -> (t, w, 1)
  arc (t-1, v, 1) -> (t, w, 0) for v in 9 emits w: A[v, w]""",
    "edits": _HEAD
    + """
domain Phone = auto
output text : sequence[Phone]
param P[2, Phone] = normal(1)
lattice path for t in T + 1, halfway in 2 from (0, 0):
  arc (t-1, 0) -> (t, 0): h[t-1, 0]
  arc (t-1, 0) -> (t, d) for p in Phone, d in 2 emits p if x[t-1, 0] > -1: P[d, p] * h[t-1, 1 + d]
  arc (t, 1) -> (t, 0) for p in Phone where t > 0 emits p: P[1, p] * h[t-1, 3]
  end (T, 0) for p in Phone, d in 2 emits p if d == 1: P[d, p]""",
    "warping": _TEXT
    + """
lattice path for t in T, s in 9 from (0, 0) to (T-1, :):
  node: h[t, s] ** 2
  arc (t-1, s): A[0, s]
  arc (t, s-1) emits (2 * s) % 9 if s > 1: A[1, s]
  arc (t-1, s-2) emits 3: A[2, s]""",
    "chunks": _CHUNK
    + """
lattice path for t in T + 1, k in Kind, open in 2 from (0, N, 0) to (T, :, 0):
  arc (t-1, k, 0) -> (t, k, 0): h[t-1, 0]
  arc (t, j, 0) -> (t, k, 1) for j in Kind: B[j, k]
  arc (t, k, 1) -> (t+l+1, k, 0) for l in 5 emits k: h[t, l] * B[k, k] + h[t+l, 8]""",
    "any length": _CHUNK
    + """
output who : 2
lattice path for t in T + 1, p in 2 from (0, 0) to (T, 0):
  arc (s, 0) -> (t, 1) for s in T + 1, k in Kind where s <= t emits k if k != P or t - s > 1:
    B[k, k] + who * A[0, 0] * s
  arc (t-1, 1) -> (t, 0): h[t-1, who]""",
}

# The first has an axis that is the last label or a constant, the second one that is always that, and the third none.
_ENDS = "param F[2, 9] = normal(1)\ntext = labels(compose(path, ngram(A, first = F[0], last = F[1]), ngram(W[0])))"
SOURCES["ctc with a bigram"] = f"{SOURCES['ctc']}\n{_ENDS}"
SOURCES["words with a bigram"] = f"{SOURCES['words']}\ntext = labels(compose(path, ngram(2 * A, last = h[0])))"
SOURCES["edits with a bigram"] = (
    f"{SOURCES['edits']}\nparam B[Phone, Phone] = normal(1)\n"
    "text = labels(compose(path, ngram(B, first = P[0], last = P[1])))"
)


def compiled(name, **options):
    """The model, with the labels of any `auto` domain."""
    model = ebmdsl.compile(source=SOURCES[name], **options)
    if "auto" in SOURCES[name]:
        model.fit([{"x": np.ones((3, 3)), "text": "abc"}], loss="nll()", epochs=0)
    return model


def labelled(name, lengths):
    """A model on NumPy in float64, and a sample of each length with outputs that some path has."""
    random = np.random.default_rng(0)
    model = compiled(name, backend="numpy", dtype="float64")
    data = [{"x": random.normal(size=(length, 3)).astype(np.float32)} for length in lengths]
    for sample, (draw,) in zip(data, model.sample(data, 1, beta=0.3), strict=True):
        sample |= {key: draw[key] for key in ("text", "chunk", "who") if key in draw}
    return model, data
