"""A tagger and a lattice that use most of standalone C, and the build of `stress.c` around either."""

import numpy as np

from tests.support.paths import ROOT
from tests.support.standalone import SANITIZED, WARNINGS, Case, compiled, input_literal, randomise, run, with_vocabulary

TAGGER = """
domain Tag = {O, "B-X", "I-X", "E-X", "S-X", "B-é", "I-é", "<pad>", "S-é"}
domain Part = auto
domain Sign = {-1, 1, 2.5}
size T
input word[T] : text
input part[T] : Part
input extra[T] : features
input code[T] : int
input sign : Sign
output tag[T] : Tag
latent topic : 2
const places = ["Paris", "Ρώμη"]
const codes = [7, 3, 11]
const cluster[text] : text = {"monday": "0110", "paris": "1011"}
const rank[text] : int = {"the": 1, "<unk>": 2}
const vector[text] : real[3] = {"paris": [0.1, 0.8, 0.3], "the": [1, 0.5, 0]}
features f[t in T] = {
  1, lower(word[t]), shape(word[t]), suffix(word[t], 2), (word[t-1], upper(word[t][:1]) + name(part[t]), word[t+1]),
  word[t] in places, (code[t] in codes, len(word[t])), prefix(cluster[lower(word[t+d-1])], 2) for d in 3
}
sparse param W[f, Tag]
sparse param X[Tag, extra]
param U[f]
param V[Tag, 3]
param P[Part, Tag]
param R[3, Tag]
param A[Tag, Tag, Tag]
param B[2, Tag]
param S[Sign, 2]
factor emit for t in T: dot(f[t], W[:, tag[t]]) + dot(X[tag[t]], extra[t]) + dot(V[tag[t]], vector[lower(word[t])])
factor odd for t in T: sum(f[t, j] * tanh(U[j]) for j in f) * (tag[t] == O)
factor looked_up for t in T: P[part[t], tag[t]] + R[rank[word[t]], tag[t]]
factor triple for t in T: A[tag[t-2], tag[t-1], tag[t]]
factor about for t in T where istitle(word[t]): B[topic, tag[t]]
factor signed: S[sign, topic] * sign + R[code[0] // 100, O] if T > 0 else 0
forbid opening: name(tag[0])[:2] == "I-"
loss structured_hinge()
"""
SENTENCES = [
    (["the", "Paris", "Monday", "ΟΔΟΣ", "Ρώμη"], ["D", "N", "N", "N", "new"], [7, 0, 3, 5, 11]),
    (["the", "", "İ-42", "never"], ["D", "N", "V", "D"], [1, 2, 3, 4]),
    (["Paris"], ["N"], [0]),
    (["Paris"], ["N"], [300]),  # which reads out of range
    ([], [], []),
]
READER = """
domain Letter = {a, b, c}
domain Sound = {p, q, " "}
size T
input x[T] : real[Letter]
output text : sequence[Sound]
output voice : 2
param w[2, Letter]
param line[7]
param word[3]
param gram[Sound, Sound, Sound]
param edge[Sound]
param prior[2]
lattice frames for t in T + 1 from 0 to T:
  arc t-1 for k in Letter emits k if k != c: x[t-1, k] + w[voice, k]
factor likely: prior[voice]
const rules = "0 0 a p\\n0 1 b <eps>\\n1 2 <eps> q\\n2 0 <eps> p\\n1 0 <eps> q\\n0 0 a <eps>\\n0"
const words = ["p", "qp", "pq"]
text = labels(compose(frames, transducer(rules, Sound, line), ngram(gram, edge, 2 * edge), lexicon(words, word)))
"""


def sentence(words, parts, codes):
    extra = [{"a": 0.5 * n, "unseen": 1.0} if n % 2 else {"a": 1.0, "b": -2.0} for n in range(len(words))]
    return {
        "T": len(words),
        "word": words,
        "part": parts,
        "code": codes,
        "extra": extra,
        "sign": [-1, 1, 2.5][len(words) % 3],
    }


def tagger():
    samples = [sentence(*each) for each in SENTENCES]
    training = [sentence(words, [p.replace("new", "N") for p in parts], codes) for words, parts, codes in SENTENCES[:1]]
    tags = ["B-X", "E-X", "O", "B-é", "I-é"]
    return Case(randomise(with_vocabulary(compiled(TAGGER, "tagger"), [training[0] | {"tag": tags}])), samples)


def with_reals(source, name, shapes):
    normal = np.random.default_rng(0).normal
    samples = [{"x": normal(size=shape), "T": shape[0], "N": shape[1] - 1} for shape in shapes]
    model = randomise(compiled(source, name))
    return Case(
        model, [{k: v for k, v in s.items() if k != "N" or "N" in model.engine.program.schema.sizes} for s in samples]
    )


def reader():
    return with_reals(READER, "reader", [(4, 3), (2, 3), (0, 3)])


def stress_command(case, folder):
    """Builds `stress.c` under the sanitizers. The command still needs the number of mutations and a seed."""
    model, (sample, *_) = case
    header, source, _, _, weights = model.write_c(folder)
    lines = [f'#include "{header}"', f"#define LIB(name) {model.name}_##name"]
    lines += ["#define HAS_SPANS"] if "_spans(" in header.read_text() else []
    sample = {name: value[:2] if isinstance(value, list | np.ndarray) else value for name, value in sample.items()}
    lines += [f"#define SAMPLE {input_literal(model, sample | {'T': 2}, model.name)}"]
    (main := folder / "main.c").write_text("\n".join([*lines, f'#include "{ROOT}/tests/support/stress.c"\n']))
    run([*SANITIZED, *WARNINGS, "-pthread", "-Wl,--wrap=malloc", main, source, "-lm", "-o", folder / "stress"])
    return [folder / "stress", weights]
