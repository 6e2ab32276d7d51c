"""Small lattice models, each beside plain Python that lists all its paths as (energy, outputs, states)."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Case:
    source: str
    samples: list
    paths: object  # takes the parameters and a sample
    consts: dict = field(default_factory=dict)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def walks(start, end, leaving):
    """`leaving` gives (target, energy, labels) for a state. Yields (energy, labels, states)."""
    if end(start):
        yield 0.0, (), (start,)
    for target, energy, labels in leaving(start):
        for rest, later, states in walks(target, end, leaving):
            yield energy + rest, (*labels, *later), (start, *states)


def warpings(length, width):
    def leaving(state):
        moves = [(state[0] + dt, state[1] + ds) for dt, ds in ((1, 0), (1, 1), (0, 1))]
        return [(move, 0, ()) for move in moves if move[0] < length and move[1] < width]

    return [states for _, _, states in walks((0, 0), (length - 1, width - 1).__eq__, leaving)] if length else []


def templates(p, sample):
    h = np.tanh(sample["x"] @ p["W"])
    for word, m in itertools.product(range(3), range(2)):
        for states in warpings(len(h), 3):
            energy = sum((((h[t] - p["template"][word, m, s]) * p["scale"][s]) ** 2).sum() for t, s in states)
            stays = sum(a[1] == b[1] for a, b in itertools.pairwise(states))
            yield energy + p["stay"][word] ** 2 * stays + p["prior"][word] ** 2, {"word": "abc"[word]}, states


def ctc(p, sample):
    for symbols in itertools.product(range(3), repeat=len(sample["x"])):
        energy = sum((sample["x"][t] @ p["W"])[k] ** 2 for t, k in enumerate(symbols))
        text = [k for k, _ in itertools.groupby(symbols) if k]
        yield energy, {"text": text}, list(enumerate(symbols))


WORDS = ["ab", "a", "abc", "cb", "bb", "ab"]


def readings(p, sample):
    def leaving(cut):
        pieces = [s for s, span in enumerate(sample["span"]) if span[0] == cut]
        for s, k in itertools.product(pieces, range(4)):
            target = sample["span"][s][1]
            energy = (sample["piece"][s] @ p["W"])[k] ** 2 if k < 3 else p["noise"] + s
            yield target, energy + 0.1 * target, "abc"[k : k + 1]

    return walks(0, (sample["C"] - 1).__eq__, leaving)


def reader(p, sample):
    for energy, text, states in readings(p, sample):
        if "".join(text) in WORDS:
            places = ["abc".index(letter) for letter in text]
            grams = (
                sum(p["A"][pair] for pair in itertools.pairwise(places)) + p["first"][places[0]] + p["last"][places[-1]]
            )
            yield energy + p["w"][WORDS.index("".join(text))] + grams, {"text": list(text)}, states


# It has empty labels on both sides, and more than one path for some pairs of sequences.
REWRITES = """0 0 a x 0.5
0 0 b <eps> 0.25
0 1 <eps> y 1.5
0 1 a y
1 2 <eps> <eps> 0.125
1 0 b x
2 0 a x 0.75
0 0.3
2"""


def rewritten(p, sample):
    lines = [line.split() for line in REWRITES.split("\n")]
    weights = [p["v"][n] + 2 * float(line[-1] if len(line) in (2, 5) else 0) for n, line in enumerate(lines)]
    for choices in itertools.product(["a", "b", None], repeat=len(sample["x"])):
        energy = sum(p["u"][["a", "b", None].index(c)] * x for c, x in zip(choices, sample["x"], strict=True))
        said = [choice for choice in choices if choice]

        def leaving(state, said=said):
            for line, weight in zip(lines, weights, strict=True):
                if line[0] == state[0] and len(line) <= 2:
                    yield from [(("end", state[1]), weight, ())] * (state[1] == len(said))
                elif line[0] == state[0] and line[2] in ("<eps>", *said[state[1] : state[1] + 1]):
                    yield (line[1], state[1] + (line[2] != "<eps>")), weight, [line[3]] * (line[3] != "<eps>")

        for more, text, _ in walks(("0", 0), lambda state: state[0] == "end", leaving):
            yield energy + more, {"text": list(text)}, range(len(choices) + 1)


def chunks(p, sample):
    x = sample["x"]

    def leaving(state):
        t, j = state
        if t < len(x):
            yield (t + 1, j), p["outside"] * x[t], ["O"]
        for length, k in itertools.product((1, 2), range(2)):
            if t + length <= len(x):
                tags = [f"{prefix}-{'NV'[k]}" for prefix in "BI"[:length]]
                yield (t + length, k), p["W"][length - 1, k] * sum(x[t : t + length]) + p["A"][j, k], tags

    for energy, tags, states in walks((0, 0), lambda state: state[0] == len(x), leaving):
        yield energy, {"chunk": list(tags)}, states


def speakers(p, sample):
    """A band, a start anywhere, and a discrete output beside a sequence."""
    x = sample["x"]
    for who, first in itertools.product(range(2), range(min(2, len(x)))):
        for states in itertools.product(range(3), repeat=len(x) - first):
            pairs = list(enumerate(states, first))
            if all(0 <= b - a <= 1 for a, b in itertools.pairwise(states)) and all(s <= t + 1 for t, s in pairs):
                energy = sum(abs(x[t] - p["mean"][who, s]) for t, s in pairs) + first + p["end"][states[-1]]
                text = [states[0], *(b for a, b in itertools.pairwise(states) if a != b)]
                trigrams = sum(p["A"][tuple(text[n : n + 3])] for n in range(len(text) - 2))
                yield energy + trigrams, {"who": who, "text": text}, pairs


def guarded(p, sample):
    x, length = sample["x"], len(sample["x"])

    def leaving(state):
        t, s = state
        for dt, k in itertools.product((1, 2), range(2)):
            if t + dt < length and x[t + dt] != 0 and (t + dt + k) % 3:
                yield (t + dt, k), p["w"][s, k] * math.log(abs(x[t + dt])) + x[t] * p["c"], [k] * (dt == 2)

    for energy, text, states in walks((0, 0), lambda state: state[0] == length - 1, leaving):
        yield energy, {"text": list(text)}, states


CASES = {
    "templates": Case(
        """
        domain Word = {a, b, c}
        size T
        input x[T] : real[2]
        output word : Word
        latent m : 2
        param W[2, 2]
        param template[Word, 2, 3, 2]
        param scale[3, 2]
        param stay[Word]
        param prior[Word]
        let h = tanh(x @ W)
        factor bias: prior[word] ** 2
        lattice path for t in T, s in 3 from (0, 0) to (T-1, 2):
          node: sqnorm((h[t] - template[word, m, s]) * scale[s])
          arc (t-1, s): stay[word] ** 2
          arc (t-1, s-1)
          arc (t, s-1)
        """,
        [{"x": normal(4, 2), "word": "b"}, {"x": normal(1, 2), "word": "a"}, {"x": normal(3, 2), "word": "c"}],
        templates,
    ),
    "ctc": Case(
        """
        size T
        input x[T] : real[2]
        output text : sequence[3]
        param W[2, 3]
        lattice path for t in T, k in 3 to (T-1, :):
          node: (x @ W)[t, k] ** 2
          start (0, k) emits k if k != 0
          arc (t-1, j) for j in 3 emits k if k != 0 and k != j
        """,
        [{"x": normal(5, 2), "text": [1, 1]}, {"x": normal(2, 2), "text": []}, {"x": normal(4, 2), "text": [2, 1, 2]}],
        ctc,
    ),
    "reader": Case(
        """
        domain Char = {a, b, c}
        size C, S
        const words
        input piece[S] : real[2]
        input span[S, 2] : C
        output text : sequence[Char]
        param W[2, Char]
        param A[Char, Char]
        param first[Char]
        param last[Char]
        param w[6]
        param noise
        lattice path for c in C from 0 to C-1:
          arc span[s, 0] -> span[s, 1] for s in S, k in Char emits k: (piece[s] @ W)[k] ** 2
          arc span[s, 0] -> span[s, 1] for s in S: noise + s
          node: 0.1 * c
        text = labels(compose(path, lexicon(words, weights = w), ngram(A, first = first, last = last)))
        """,
        [
            {"piece": normal(6, 2), "span": [[0, 1], [1, 2], [2, 3], [0, 2], [1, 3], [0, 3]], "C": 4, "text": "ab"},
            {"piece": normal(4, 2), "span": [[1, 2], [0, 1], [0, 2], [0, 1]], "C": 3, "text": "a"},
        ],
        reader,
        {"words": WORDS},
    ),
    "rewritten": Case(
        """
        domain Sound = {a, b}
        domain Letter = {"x", "y"}
        size T
        const rules
        input x[T] : real
        output text : sequence[Letter]
        param u[3]
        param v[9]
        lattice path for t in T + 1 from 0 to T:
          arc t-1 for k in Sound emits k: (u[0] if k == a else u[1]) * x[t-1]
          arc t-1: u[2] * x[t-1]
        text = labels(compose(path, transducer(rules, weights = v, scale = 2)))
        """,
        [{"x": [0.5, -1.0, 2.0], "text": "xy"}, {"x": [], "text": "y"}, {"x": [1.0, 0.3], "text": ""}],
        rewritten,
        {"rules": REWRITES.split("\n")},
    ),
    "chunks": Case(
        """
        domain Kind = {N, V}
        size T
        input x[T] : real
        output chunk[T] : spans[Kind]
        param W[2, Kind]
        param A[Kind, Kind]
        param outside
        lattice path for t in T + 1, j in Kind from (0, N) to (T, :):
          arc (t-1, j): outside * x[t-1]
          arc (t, j) -> (t+l+1, k) for l in 2, k in Kind emits k over t:t+l+1:
            W[l, k] * sum(x[t+i] for i in 2 if i <= l) + A[j, k]
        """,
        [
            {"x": [0.5, -1.0, 2.0, 0.7], "chunk": ["B-N", "I-N", "O", "B-V"]},
            {"x": [1.0, -0.4, 0.2], "chunk": ["B-V", None, "B-N"]},
            {"x": [0.3], "chunk": ["O"]},
        ],
        chunks,
    ),
    "speakers": Case(
        """
        size T
        input x[T] : real
        output who : 2
        output text : sequence[3]
        param mean[2, 3]
        param end[3]
        param A[3, 3, 3]
        lattice path for t in T, s in 3 where s <= t + 1:
          start (t, s) where t < 2 emits s: t
          node: abs(x[t] - mean[who, s])
          arc (t-1, s)
          arc (t-1, s-1) emits s
          end (T-1, s): end[s]
        text = labels(compose(path, ngram(A)))
        """,
        [
            {"x": [0.5, -1.0, 2.0, 0.1], "who": 1, "text": [0, 1, 2]},
            {"x": [1.0, 0.2], "who": 0},
            {"x": [0.3, 0.1, 0.9], "text": [1]},
        ],
        speakers,
    ),
    "guarded": Case(
        """
        size T
        input x[T] : real
        output text : sequence[2]
        param w[2, 2]
        param c
        lattice path for t in T, k in 2 from (0, 0) to (T-1, :):
          arc (t-d-1, s) for d in 2, s in 2 where x[t] != 0 and (t + k) % 3 != 0 emits k if d == 1:
            w[s, k] * log(abs(x[t])) + x[t-d-1] * c
        """,
        [{"x": [0.0, -1.5, 0.0, 0.7, 2.0, 0.4], "text": [1]}, {"x": [1.0, 0.5, 3.0], "text": []}],
        guarded,
    ),
}
