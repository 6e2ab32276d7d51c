"""Lattices and charts that between them use every part of the generator of recurrences, with data for each."""

import numpy as np

ALIGN = """
domain S = {M, X, Y}
size N, L
input a[N] : 4
input b[L] : 4
param sub[4, 4] = normal(1)
param open = 1.5
param extend = 0.5
"""
SPANS = "size T\ninput word[T] : 4\n"


def _letters(random, n):
    return {"a": random.integers(4, size=n), "b": random.integers(4, size=random.integers(1, n + 3))}


def _frames(random, n):
    return {"a": random.normal(size=(n, 3)), "b": random.normal(size=(random.integers(1, n + 3), 3))}


def _words(random, n):
    return {"word": random.integers(4, size=n)}


# By name: the source, less its loss; and a function that makes a sample of about some length.
CASES = {
    "global": (
        ALIGN
        + """
lattice ali for i in N + 1, j in L + 1, s in S from (0, 0, M) to (N, L, :):
  arc (i-1, j-1, r) -> (i, j, M) for r in S: sub[a[i-1], b[j-1]]
  arc (i-1, j, r) -> (i, j, X) for r in S: extend if r == X else open
  arc (i, j-1, r) -> (i, j, Y) for r in S: extend if r == Y else open""",
        _letters,
    ),
    "local": (
        ALIGN
        + """
lattice ali for i in N, j in L, s in S from (:, :, M) to (:, :, M):
  node where s == M: sub[a[i], b[j]] - 0.5 * (a[i] == b[j])
  arc (i-1, j-1, r) -> (i, j, M) for r in S
  arc (i-1, j, r) -> (i, j, X) for r in S: extend if r == X else open
  arc (i, j-1, r) -> (i, j, Y) for r in S where a[i] != b[j]: extend if r == Y else open""",
        _letters,
    ),
    "steps": (
        ALIGN
        + """
lattice ali for i in N + 1, j in L + 1 where j <= i + 3 and i <= j + 9 from (0, 0):
  arc (i-u, j-v) for u in 2, v in 2 where u + v > 0 and i > 0 and j > 0: sub[b[j-1], a[i-1]] + open * (u + 2 * v)
  end (i, j) where i == N: extend""",
        _letters,
    ),
    "warping": (
        """
size T, S
input a[T] : real[3]
input b[S] : real[3]
param scale[3] = normal(1)
param move = 0.3
lattice warp for t in T, s in S where abs(t - s) <= 12 from (0, 0) to (T-1, :):
  node: sqrt(1 + sqnorm((a[t] - b[s]) * scale)) + 0.01 * move * abs(t - s)
  arc (t-1, s): move
  arc (t, s) -> (t+1, s+1)
  arc (t, s-1)""",
        _frames,
    ),
    "templates": (
        """
size T
input a[T] : real[3]
output word : 3
latent variant : 2
param template[3, 2, 4, 3] = normal(1)
param bias[3] = normal(1)
factor prior: bias[word]
lattice warp for t in T, s in 4 from (0, 0) to (T-1, 3):
  node: sqnorm(a[t] - template[word, variant, s])
  arc (t-1, s)
  arc (t-1, s-1)
  arc (t, s-1)""",
        lambda random, n: {"a": random.normal(size=(n, 3)), "word": random.integers(3)},
    ),
    "segments": (
        SPANS
        + """
param W[4, 9] = normal(1)
param A[9, 9] = normal(1)
param length[3] = normal(1)
lattice segments for t in T + 1, k in 9, open in 2 from (0, :, 0) to (T, :, 0):
  arc (t, j, 0) -> (t, k, 1) for j in 9 where j != k: A[j, k]
  arc (t, k, 1) -> (t+l+1, k, 0) for l in 3: W[word[t+l], k] + length[l]""",
        _words,
    ),
    "pieces": (
        """
size T
input x[T] : real
param price = 0.7
param gain = 0.9
let total[t in T + 1] = sum(gain * x[u] for u in t)
lattice pieces for t in T + 1 from 0 to T:
  arc s for s in T where s < t: price - (total[t] - total[s]) ** 2 / (t - s) + 0.01 * price * x[s]""",
        lambda random, n: {"x": random.normal(size=4 * n) / 2},
    ),
    "transducer": (
        """
size T, U
input logits[T, U + 1] : real[4]
input target[U] : 4
param scale = 1
fn nlp(t, u, k) = logsumexp(scale * logits[t, u]) - scale * logits[t, u, k]
lattice rnnt for t in T, u in U + 1 from (0, 0):
  arc (t-1, u): nlp(t-1, u, 0)
  arc (t, u-1): nlp(t, u-1, target[int(u)-1])
  end (T-1, U): nlp(T-1, U, 0)""",
        lambda random, n: {"logits": random.normal(size=(n, n // 2 + 1, 4)), "target": random.integers(4, size=n // 2)},
    ),
    "ring": (
        """
size T, S
input a[T] : real[3]
input b[S] : real[3]
param jump = 0.7
lattice ring for t in T, s in S from (0, :) to (T-1, :):
  node: dot(a[t], b[S-1-s]) * jump
  arc (t-1, s)
  arc (t-1, S-1) -> (t, 0): jump
  arc (t-2, (s + 1) % S): 2 * jump""",
        _frames,
    ),
    "skewed": (
        SPANS
        + """
param W[4, 5] = normal(1)
param move = 0.4
lattice zigzag for i in T, j in 5 from (:, 0) to (:, 4):
  node: W[word[i], j]
  arc (i+1, j-2): move * j
  arc (i-1, j+1)
  arc (i-1, j-1): 1
  arc (i, j-1): move""",
        _words,
    ),
    "spelling": (
        """
domain Symbol = {"_", "a", "b"}
size T
input a[T] : real[Symbol]
output text : sequence[Symbol]
param scale = 1
lattice frames for t in T, k in Symbol:
  node: scale * a[t, k]
  start (0, k) emits k if k != "_"
  arc (t-1, j) for j in Symbol emits k if k != "_" and k != j
  end (T-1, k) emits "b" if k != "b" """,
        _frames,
    ),
    "folding": (
        SPANS
        + """
output mate[T] : T
param pairing[4, 4] = normal(1)
param loose = 0.2
lattice fold for i in T + 1, j in T + 1 where i <= j to (0, T):
  start (i, i)
  arc (i+1, j) sets mate[i] = i: loose
  arc (i+1, k) & (k+1, j) for k in T where i + 1 < k < j sets mate[i] = k, mate[k] = i: pairing[word[i], word[k]]""",
        lambda random, n: _words(random, n) | {"mate": [n - 1 if n > 2 else 0] + [None] * (n - 1)},
    ),
    "labelled": (
        """
size T
input score[T, T] : real[3]
output label[T, T] : 4 = 3
param scale = 1
lattice parse for i in T, j in T where i <= j to (0, T-1):
  start (i, i) for l in 3 sets label[i, i] = l: -score[i, i, l]
  arc (i, k) & (k+1, j) for k in T, l in 3 sets label[i, j] = l: -scale * score[i, j, l]""",
        lambda random, n: {
            "score": random.normal(size=(n, n, 3)),
            "label": [[1 if (i, j) == (0, min(1, n - 1)) else None for j in range(n)] for i in range(n)],
        },
    ),
    "rows": (
        """
size T
input score[T, T] : real[11]
input width[T, T] : real[11]
output label[T, T] : 12 = 11
param scale = 1
param bias[11] = normal(1)
lattice parse for w in T, i in T where i + w < T to (T-1, 0):
  start (0, i) for l in 9 sets label[i, i] = l: -score[i, i, l]
  arc (d, i) & (w-d-1, i+d+1) for d in T, l in 11 sets label[i, i+w] = l: (
    bias[l] - scale * score[i, i+w, l] + score[i+w, i, l] * width[i, w, l])""",
        lambda random, n: {
            "score": random.normal(size=(n, n, 11)).astype(np.float32),
            "width": random.normal(size=(n, n, 11)).astype(np.float32),
            "label": [[1 if (i, j) == (0, min(1, n - 1)) else None for j in range(n)] for i in range(n)],
        },
    ),
    "factored": (
        SPANS
        + """
output label[T, T] : 3 = 2
output genre : 2
latent split[T] : T = 0
latent mood : 3
param score[4, 4, 2] = normal(1)
param own[4, 3] = normal(1)
param tie[3, 2] = normal(1)
factor shown for i in T, j in T: own[word[j], label[i, j]] * (i + 1) / 4
factor far for i in T: tie[0, 0] * split[i] / 4
factor pair: tie[mood, genre]
factor constant for i in T: own[word[i], 0]
forbid bare where T > 4: label[T-1, T-1] == 2
lattice parse for i in T, j in T, labelled in 2 where i <= j to (0, T-1, 1):
  start (i, i, 0): tie[mood, genre] * word[i]
  arc (i, k, 1) & (k+1, j, 1) -> (i, j, 0) for k in T sets split[k] = j: tie[1, genre] * (k - i) / 4
  arc (i, j, 0) -> (i, j, 1)
  arc (i, j, 0) -> (i, j, 1) for l in 2 sets label[i, j] = l: score[word[i], word[j], l]""",
        lambda random, n: (
            _words(random, n)
            | {"genre": random.integers(2), "label": [[0, *[None] * (n - 1)], *[[2, *[None] * (n - 1)]] * (n - 1)]}
        ),
    ),
    "grammar": (
        SPANS
        + """
param rule[3, 3, 3] = normal(1)
param says[3, 4] = normal(1)
let norm[a in 3] = softmin([softmin(rule[a]), softmin(says[a])])
lattice parse for i in T + 1, j in T + 1, a in 3 where i < j to (0, T, 0):
  start (i, i+1, a): says[a, word[i]] - norm[a]
  arc (i, k, b) & (k, j, c) for k in T + 1, b in 3, c in 3: rule[a, b, c] - norm[a]""",
        _words,
    ),
    "widths": (
        SPANS
        + """
param edge[4, 4, 3] = normal(1)
lattice parse for w in T + 1, i in T, a in 3 where 0 < w and i + w <= T to (T, 0, :):
  node: edge[word[i], word[i+w-1], a]
  start (1, i, a)
  arc (d, i, b) & (w-d, i+d, c) for d in T, b in 3, c in 3""",
        _words,
    ),
    "dependencies": (
        SPANS
        + """
param attach[4, 4] = normal(1)
lattice eisner for i in T, j in T, right in 2, whole in 2 where i <= j to (0, T-1, 1, 1):
  start (i, i, :, 1)
  arc (i, k, 1, 1) & (k+1, j, 0, 1) -> (i, j, 1, 0) for k in T: attach[word[i], word[j]]
  arc (i, k, 1, 1) & (k+1, j, 0, 1) -> (i, j, 0, 0) for k in T: attach[word[j], word[i]]
  arc (i, k, 1, 0) & (k, j, 1, 1) -> (i, j, 1, 1) for k in T where i < k
  arc (i, k, 0, 1) & (k, j, 0, 0) -> (i, j, 0, 1) for k in T where k < j""",
        _words,
    ),
}


def source_of(name):
    """The case's model, with a loss that takes a sum and a minimum over all derivations, and a sum over some."""
    return CASES[name][0] + "\nloss 2 * softmin(E over truth, beta = 2) - softmin(1.5 * E over all) + min(E over all)"


def samples_of(name, lengths, seed=0):
    """A sample for each of these lengths."""
    random = np.random.default_rng(seed)
    return [CASES[name][1](random, length) for length in lengths]
