"""Work for every C kernel, at edge sizes, with wild numbers, and interrupted part way. For run.py.

The arguments are a dtype and the numbers of labels for chains and graphs; each width of row costs a build.
"""

import contextlib
import functools
import math
import re
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.testing import assert_equal

import ebmdsl
from ebmdsl import files
from ebmdsl.backends import build, c_calls, interrupts
from ebmdsl.inference.graph import slices
from ebmdsl.inference.graph.solver import GraphSolver
from tests.support import dense as dense_models
from tests.support import native_models, real_models
from tests.support.both_forms import assert_forms_agree, results
from tests.support.enumeration import randomise
from tests.support.model_checks import NetCase
from tests.support.oracles import Oracle
from tests.support.recurrences import CASES as RECURRENCES
from tests.support.recurrences import samples_of
from tests.support.spelling import SOURCES as SPELLING
from tests.support.spelling import labelled

random = np.random.default_rng(0)
WILD_INDICES = [-1, 2**31, 2**32 + 1, -(2**32), 2**52]
CHAIN = """
size T
input x[T] : real[3]
input w[T] : text
output y[T] : L
features f[t in T] = {1, w[t], (w[t-1], w[t])}
param W[L, 3]
param V[f, L]
sparse param S[f, L]
param A[L, L]
factor emit for t in T: dot(W[y[t]], x[t]) + dot(f[t], V[:, y[t]]) + dot(f[t], S[:, y[t]])
factor link for t in T where x[t, 0] < 1: A[y[t-1], y[t]]
loss nll() + sigmoid(softmin(E over truth) - softmin(E over wrong)) + hinge()
"""
HIGHER_ORDER = CHAIN.replace(" where x[t, 0] < 1", "") + "forbid jump for t in T: y[t] == y[t-1] + 2\n"
WINDOWS = ["factor skip for t in T: A[y[t-2], y[t]]", "factor skip for t in T: A[y[t-2], y[t]] * x[t, 1]"]
GAUSSIAN = """
size T
input x[T] : real
output y[T] : real
param a
factor seen for t in T: {} * (y[t] - x[t]) ** 2
factor bend for t in T: exp(a) * (y[t+1] - 2 * y[t] + y[t-1]) ** 2
loss nll()
"""
LINEAR = """
input x : real[3]
input f : features
output y : 3
param W[3, 3]
sparse param S[f, 3]
param b[3]
factor score: dot(W[y], x) + dot(f, S[:, y]) + b[y]
regularizer 1e-3 * (sqnorm(W) + sqnorm(S))
"""
THIN = "input x : real[131]\noutput y : 13\nparam W[13, 131]\nfactor f: dot(W[y], x)\nloss nll()"
GRID = """
size H, W
input x[H, W] : real
output y[H, W] : L
param b[L]
param A[L, L]
param g
factor own for i in H, j in W: b[y[i, j]] * x[i, j]
factor down for i in H, j in W: abs(g) * min(abs(y[i, j] - y[i+1, j]), 2)
factor across for i in H, j in W: A[y[i, j], y[i, j+1]] * x[i, j] ** 2
loss nll() + hinge()
"""
WIDE = """
factor corner for i in H, j in W: g * (y[i, j] == y[i+1, j] + y[i, j+1])
forbid diagonal for i in H, j in W: y[i, j] == y[i+1, j+1]
"""
FRUSTRATED = """
input x[21, 21] : real
output y[21] : L
factor pair for i in 21, j in i: x[i, j] * (y[i] == y[j])
"""
SMOOTH = """
size H, W
input x[H, W] : real
output y[H, W] : L
factor own for i in H, j in W: abs(x[i, j] - y[i, j])
factor down for i in H, j in W: min(abs(y[i, j] - y[i+1, j]), 2)
factor across for i in H, j in W: min(abs(y[i, j] - y[i, j+1]), 2)
"""
COLOURING = "output y[7] : L\nforbid same for i in 7, j in i where (i + j) % 4: y[i] == y[j]"
CONVOLUTION = """
input x : real[9, 7, 9]
output y : 2
net G = conv2d(17, 3) >> relu >> pool(3, stride = 2) >> conv2d(3, 2, stride = 2, padding = "valid") >> dense(2)
net M = conv2d(33, 1) >> tanh >> mean_pool(2) >> dense(2)
factor f: G(x)[y] + M(x)[y]
loss nll()
"""
# Indices that come from the data, from a constant, and from arithmetic that wraps around.
INDEXING = """
size T
const c = [0, 1]
input k[T] : int
output y[T] : 3
param A[3, 3]
factor pair for t in T where k[t] != 7: A[y[t], y[k[t]]]
factor wrapped for t in T: A[y[t], (k[t] * 4096 * 4096) % 3] + A[y[t], c[t % 2]]
loss nll()
"""
TREE = """
size T
input x[T] : real
output head[T] : {}
output tag[T] : 3
latent z[T] : 3
param w
param A[3, 3]
factor arc for t in T: w * x[t] * head[t] + A[tag[t], z[t]] + A[z[t], 0] * head[t]
loss nll()
"""
ARCS = """
size N, M
input ends[M, 2] : int
param g
lattice l for n in N from 0 to N-1:
  arc ends[m, 0] -> ends[m, 1] for m in M: g * m
"""
LOOPS = """
size T, N
input x[T] : real[9]
input v[N] : real
input k[T] : int
output y[T] : L
param W[L, 9]
param U[33]
factor shifted for t in T: sum(tanh(W[y[t], j] + (x[t, j-1] if j > 0 else 1)) for j in 9) + min(W[y[t]] * x[T-1-t])
factor reversed for t in T: logsumexp(U[32-j] * y[t] * (U[j+5] if j < 28 else x[t, 0]) for j in 33)
factor gathered for t in T: W[y[t], 0] * (U[k[t]] + U[32 - k[t]] if 0 <= k[t] < 33 else v[0] if N > 0 else 1)
factor ragged for t in T: sum(sigmoid(W[y[t], 1] * v[n] * (v[n+t] if n + t < N else 1)) for n in N)
factor triangle for t in T: W[y[t], 2] * sum(max(x[u] * U[1:10]) for u in t)
"""
LEXICON = """
const words = ["21", "1", "221"]
param B[Symbol, Symbol]
text = labels(compose(frames, lexicon(words), ngram(B)))
"""


class Interrupter:
    """Stands in for `interrupts.pending`, which a kernel reads whenever it looks up from its work."""

    def __init__(self):
        self.true, self.looks, self.stop_at = interrupts.pending, 0, None

    @property
    def error(self):
        self.looks += 1
        return KeyboardInterrupt() if self.looks == self.stop_at else self.true.error


def survives_interrupts(action):
    """Returns how many interrupts it got. The last run shows that they damaged nothing."""
    interrupter.stop_at = None
    action()  # later runs find the same plans and stages in place
    interrupter.looks = 0
    first, stops = action(), sorted({1 + interrupter.looks * n // 3 for n in range(3) if interrupter.looks})
    count = 0
    for interrupter.stop_at in stops:
        interrupter.looks = 0
        try:
            action()
        except KeyboardInterrupt:
            count += 1
        else:  # a kernel's count of work carries over from call to call, so a run may have fewer looks than the first
            assert interrupter.looks < interrupter.stop_at, "an interrupt was lost"
    interrupter.stop_at = None
    assert_equal(action(), first)
    return count


def compiled(source, labels=None, threads=1, **options):
    head = f"domain L = {labels}\n" if labels else ""
    return ebmdsl.compile(source=head + source, backend="c", dtype=dtype, threads=threads, **options)


def exercise(model, samples, *queries):
    """Each query is a method's name, or that and its options."""
    data, pairs = model.read(samples), [(query, {}) if isinstance(query, str) else query for query in queries]
    actions = [functools.partial(getattr(model, name), data, **options) for name, options in pairs]
    for name, value in model.params.items():
        model.params[name] = random.normal(size=value.shape)
    assert sum(map(survives_interrupts, actions)), f"no kernel of this model can be interrupted:\n{model.plan}"
    for wild in ([0.0], [1e30, -1e30, 1.0], [np.finfo(dtype).max / 2, -np.finfo(dtype).max / 2]):
        for name, value in model.params.items():
            model.params[name] = random.choice(wild, value.shape)
        for action in actions:
            with contextlib.suppress(ebmdsl.EbmError):
                action()


def some_labels(shape, labels):
    return np.where(random.random(shape) < 0.8, random.integers(labels, size=shape), None).tolist()


def with_a_set(samples):
    """The first sample that has a row of labels, with a set in place of the first."""
    sample = next(sample for sample in samples if len(sample["y"]) > 1)
    return [sample | {"y": [{0, 1}, *sample["y"][1:]]}]


def chains(labels):
    words = [[f"w{n}" for n in random.integers(9, size=length)] for length in (1, 0, 2, 67, *range(3, 18))]
    samples = [{"x": random.normal(size=(len(w), 3)), "w": w, "y": some_labels(len(w), labels)} for w in words]
    queries = ["loss_and_grad", "predict", ("nbest", {"k": 5}), ("sample", {"n": 2}), ("marginals", {"beta": 1e4})]
    for source in (CHAIN, *(HIGHER_ORDER + rule for rule in WINDOWS)):
        model = compiled(source, labels)
        model.fit(samples, loss="perceptron()", epochs=1)
        model.loss_and_grad(with_a_set(samples))
        exercise(model, samples, *queries)
        samples = [sample | {"y": some_labels(len(sample["w"]), 2)} for sample in samples]  # which never jump
    long = [{"x": -np.abs(random.normal(size=(n, 3))), "w": ["w0"] * n} for n in (2100, 2)]  # cut into segments
    model = compiled(CHAIN, labels)
    model.fit(samples, loss="perceptron()", epochs=1)
    exercise(model, long, "marginals")
    unlinked = [sample | {"x": 1 + np.abs(sample["x"])} for sample in samples]
    exercise(model, unlinked, ("loss_and_grad", {"loss": "nll()"}), "marginals")


def graphs(labels):
    shapes = [(1, 1), (0, 2), (2, 1), (3, 3)]
    samples = [{"x": random.normal(size=shape), "y": some_labels(shape, labels)} for shape in shapes]
    soft = ("loss_and_grad", {"loss": "nll()"})
    exercise(
        compiled(GRID, labels),
        samples,
        "loss_and_grad",
        ("sample", {"n": 2}),
        ("nbest", {"k": 2}),
        "free_energy_bounds",
    )
    exercise(compiled(GRID, labels, inference=ebmdsl.Inference("cuts", iterations=2)), samples, "predict")
    unlabelled = [samples[0], *({"x": sample["x"]} for sample in samples[1:])]  # random labels would be forbidden
    for method, *queries in [
        ("loopy", ("nbest", {"k": 2}), soft),
        ("trw", soft),
        ("trws", "predict"),
        ("mean_field", soft),
        ("gibbs", "marginals"),
        ("mini_buckets", "free_energy"),
    ]:
        options = {"memory": 1e-4} if method == "mini_buckets" else {"iterations": 3}
        exercise(compiled(GRID + WIDE, labels, inference=ebmdsl.Inference(method, **options)), unlabelled, *queries)
    with contextlib.suppress(ebmdsl.ImpossibleError):
        compiled(COLOURING, labels, inference="local").predict([{}])


def counts_and_spins():
    head = (
        "size N, M\ninput x[N] : real\ninput at[M, 14] : N\noutput y[N] : 2\nparam w = 1\nfactor own: w * dot(x, y)\n"
    )
    total = "for m in M: sum(y[at[m, k]] for k in 14)"
    graphs = [random.integers(n, size=(m, 14)) for n, m in ((1, 0), (20, 1), (25, 6))]
    samples = [{"x": random.normal(size=at.max(initial=0) + 1), "at": at} for at in [*graphs, *graphs[-1:] * 17]]
    for rule in (f"forbid f {total} % 2", f"factor f {total} > 3"):
        exercise(
            compiled(head + rule, inference=ebmdsl.Inference("loopy", iterations=3)), samples, "predict", "marginals"
        )
    for rule in (f"forbid f {total} != 7", f"factor f {total} > 3"):
        model = compiled(head + rule, inference=ebmdsl.Inference(iterations=3, memory=0.3))
        wide = [{"x": random.normal(size=40), "at": np.array([random.permutation(40)[:14] for _ in range(9)])}]
        exercise(model, wide, "predict", "free_energy_bounds")
        exercise(compiled(head + rule, inference=ebmdsl.Inference("gibbs", 5, draws=1)), wide, ("sample", {"n": 2}))
    spins = head + "factor f for m in M, k in 13: y[at[m, k]] == y[at[m, k + 1]]"
    exercise(compiled(spins, inference=ebmdsl.Inference("anneal", iterations=3)), samples[:3], "predict")


def cuts(labels):
    """Flow networks with implicit arcs, with arcs listed from stencils that cover little, and from listed factors."""
    samples = [{"x": random.normal(size=shape)} for shape in [(9, 7), (1, 8), (0, 3), (8, 1)]]
    far = "forbid far for i in H, j in W: y[i, j] > y[i+6, j-5]"
    for rule in ("", far, "factor fan for i in H, j in W: y[i, j] * y[i, j // 3]"):
        model = compiled(GRID + rule, labels, inference=ebmdsl.Inference("cuts", iterations=2))
        exercise(model, samples, "predict")


def searches(labels):
    """Only a search from many starts holds cutsets."""
    model = compiled(FRUSTRATED, labels)
    with tempfile.TemporaryDirectory() as folder:
        model.export([{"x": random.normal(size=(21, 21))}], path := Path(folder, "grid.uai"))
        network = ebmdsl.load_network(path, backend="c", dtype=dtype, threads=1)
    network.solve("MAP", inference=ebmdsl.Inference(memory=1e-4))


def wide_buckets(labels):
    """Messages of thousands of entries take the pass on recycled memory and scaled probabilities."""
    side = max(2, round(math.log(3000, max(labels, 2))))
    samples = [{"x": random.normal(size=s), "y": some_labels(s, labels)} for s in [(side, 3 * side), (side - 1, side)]]
    model, queries = compiled(GRID, labels), ("predict", "free_energy", ("loss_and_grad", {"loss": "nll()"}))
    exercise(model, samples, *queries)
    with mock.patch.multiple(slices, _LEAST_SLICED_BYTES=0, _SMALL_SLICE_BYTES=0):
        exercise(model, [{"x": samples[0]["x"][:, : side + 2], "y": some_labels((side, side + 2), labels)}], *queries)


def native_graphs(labels):
    """Graphs that are too wide to eliminate, in one native call: from stencils of pairs, and listed."""
    shapes = [(5, 6), (0, 2), (1, 1), (2, 2)]
    samples = [{"x": random.normal(size=shape), "y": some_labels(shape, labels)} for shape in shapes]
    for rules, method in (("", "auto"), ("", "cuts"), (WIDE, "auto")):
        with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
            model = compiled(GRID + rules, labels, inference=ebmdsl.Inference(method, iterations=2, memory=1e-4))
        exercise(model, samples, "predict", "marginals", *[("loss_and_grad", {"loss": "nll()"})] * (not rules))


def single_steps(labels):
    """The kernels of one iteration, which the C back end's own runs do not call."""
    model = compiled(GRID, labels)
    (block,) = model.engine.prepare(model.read([{"x": random.normal(size=(3, 3))}]), uses_labels=False).blocks
    task = GraphSolver.of(block.energy(model.engine.parameter_values()).factor_tables).task
    dual, loopy, field = (task.sweeper(one := task.everyone) for _ in range(3))
    dual.tighten(one), loopy.propagate(one, 1, 0.5, False, np.ones(1))
    dual.decode(one, found := task.new_outcome().labels)
    task.kernels.expand(task.graphs, task.fixed, one, 1, False, found)
    field.start_mean_field(one, None), field.mean_field(one, 1, 0)


def shared_sweeps(labels):
    """Threads share the sweeps of a grid this large."""
    model = compiled(SMOOTH, labels, threads=2, inference=ebmdsl.Inference("trws", iterations=1))
    data = model.read([{"x": random.uniform(0, labels, (197, 199))}])
    interrupter.looks, interrupter.stop_at = 0, 200
    with contextlib.suppress(KeyboardInterrupt):
        model.predict(data)
    (answer,) = model.predict(data)
    assert answer.bound <= answer.energy and interrupter.looks > 200


def products():
    samples = {"x": random.normal(size=(617, 131)), "y": random.integers(13, size=617)}
    exercise(compiled(THIN), samples, "loss_and_grad")
    exercise(compiled(THIN), samples | {"x": samples["x"] * (samples["x"] > 1)}, "loss_and_grad")


def dense():
    """Lengths that fill no vector, with both ways round of each product, and a step that C updates; then the
    native call, whose threads must not change its results."""
    bits = "output v[331] : 2\nlatent h[67] : 3\nparam W[331, 67] = normal(0.1)\nfactor f: v @ W @ h\n"
    model, samples = compiled(bits + "loss contrastive_divergence()"), {"v": random.random((131, 331)) < 0.1}
    assert survives_interrupts(lambda: model.free_energy(samples, clamp=True))
    with mock.patch("ebmdsl.learn.stochastic.LEAST_ENTRIES_FOR_C", 1):
        model.fit(samples, epochs=1, batch_size=131)
    samples, found = dense_models.layered_samples(19, random), []
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"), dense_models.counting_as_large():
        for threads in (3, 1):
            inference = ebmdsl.Inference("mean_field", memory=1e-9, iterations=2)
            model = dense_models.compile_as(
                "dense", dense_models.LAYERED, dtype=dtype, inference=inference, threads=threads
            )
            randomise(model)
            found.append([model.loss_and_grad(samples, loss)[1] for loss in (dense_models.LOSS, "pseudo_likelihood()")])
        np.testing.assert_equal(*found)
        model.marginals([samples[0] | {"v": None}], clamp=True)
        assert survives_interrupts(lambda: len(model.loss_and_grad(samples[:2], dense_models.LOSS)))


def windows():
    samples = {"x": random.normal(size=(3, 9, 7, 9)), "y": np.arange(3) % 2}
    exercise(compiled(CONVOLUTION), samples, ("loss_and_grad", {"inputs": ["x"]}))


def lattices():
    ctc = files.bundled("models/ctc.ebm").read_text()
    samples = [{"logits": random.normal(size=(n, 17)), "text": text} for n, text in [(1, [1]), (2, [1]), (19, [1])]]
    queries = (
        ("loss_and_grad", {"loss": "nll() + hinge()", "inputs": ["logits"]}),
        ("nbest", {"k": 3}),
        ("sample", {"n": 2}),
    )
    samples.append({"logits": random.normal(size=(33, 17)), "text": list(range(1, 17))})  # with states to skip
    exercise(compiled(ctc, consts={"symbols": 17}), samples, *queries)
    samples = [{"logits": random.normal(size=(n, 3)), "text": [1]} for n in (1, 6)]
    exercise(compiled(ctc + LEXICON, consts={"symbols": 3}, inference=ebmdsl.Inference(beam=2)), samples, "marginals")
    warp = files.bundled("models/warp.ebm").read_text()
    lengths = [(1, 1), (5, 17), (33, 2)]
    samples = [{"a": random.normal(size=(t, 13)), "b": random.normal(size=(s, 13))} for t, s in lengths]
    exercise(
        compiled(warp), samples, "predict", ("loss_and_grad", {"loss": "softmin(E over all)", "inputs": ["a", "b"]})
    )


def recurrences():
    """Both forms of generated recurrences, with clamped, gathered and reversed reads, and with empty samples."""
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
        for name, lengths in (("local", [9, 1, 7, 8, 9, 6, 9, 8, 9]), ("folding", [19, 1]), ("warping", [10])):
            model = compiled(f"{RECURRENCES[name][0]}\nloss free_energy_loss()")
            exercise(model, samples_of(name, lengths), "loss_and_grad", *["predict"] * (name == "local"))
        model = compiled(f"{RECURRENCES['rows'][0]}\nloss hinge()")
        exercise(model, samples_of("rows", [4, 2, 5, 5, 3]), "loss_and_grad")


def native_recurrences():
    """Factors, defaults and single variables in one native call; the lists of states and of labels."""
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
        chart, spelling = (compiled(RECURRENCES[name][0]) for name in ("factored", "spelling"))
        transducer, spans = compiled(RECURRENCES["transducer"][0]), compiled(SPELLING["chunks"])
    samples, answers = samples_of("factored", [1, 5, 4, 5, 5, 3, 5, 4, 5]), ("predict", {"latents": "min"})
    exercise(chart, samples, ("loss_and_grad", {"loss": "softmax_margin()"}), "marginals", answers)
    given = zip(samples_of("spelling", [1, 90]), ("b", "ab" * 9), strict=True)
    given = [sample | {"text": text} for sample, text in given]
    exercise(spelling, given, answers, ("loss_and_grad", {"loss": "free_energy_loss()"}), ("nbest", {"k": 3}))
    clamped = {"clamp": True}
    exercise(spans, labelled("chunks", [1, 150])[1], ("marginals", clamped), ("predict", clamped | answers[1]))
    exercise(transducer, samples_of("transducer", [1, 13]), ("loss_and_grad", {"loss": "softmin(E over all)"}))


def features():
    """Numbering names and looking features up, with strings of every short length."""
    names = ["", *("x" * random.integers(20) + str(n) for n in range(3000))]
    for kind, statement, draw in [
        ("features", "", lambda: dict.fromkeys(map(str, random.choice(names, random.integers(9))), 0.5)),
        ("text", "features x[t in T] = {w[t], (w[t-1], w[t]), (w[t], w[t+1], w[t+2])}", lambda: random.choice(names)),
    ]:
        name = "w" if statement else "x"
        source = f"size T\ninput {name}[T] : {kind}\noutput y[T] : L\n{statement}\nsparse param W[x, L]\n"
        model = compiled(source + "factor f for t in T: dot(x[t], W[:, y[t]])\nloss nll()", int(counts[0]))
        model.engine.work.strings_for_c = lambda backend: 0
        samples = [{name: [draw() for _ in range(length)], "y": [0] * length} for length in (0, 1, 65, 400, 200)]
        model.fit(samples[:-1], epochs=0)
        for chosen in (samples[:1], samples[1:2], samples):
            survives_interrupts(functools.partial(model.predict, chosen))


def native_calls():
    """Whole queries and losses in C, the oracle, and large matrix products."""
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
        models = {name: compiled(source) for name, source in native_models.MODELS.items()}
    for name, model in models.items():
        samples = native_models.samples(name, 45, random, longest=3)
        if name in native_models.WITH_VOCABULARY:
            model.fit(samples, epochs=0)
        oracle = Oracle(model, samples)
        for chosen in ([0], [44, 3, 4], range(45)):
            oracle.refresh(oracle.evaluate(chosen, np.ones(len(chosen)))[2].runs)
        for n in range(3):
            model.predict(samples[n : n + 1], latents="min")
        exercise(
            model, samples, ("loss_and_grad", {"inputs": ["x"] if name in ("linked", "images") else []}), "marginals"
        )
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
        wide = compiled("input x : real[67]\noutput y : 3\nnet G = dense(69) >> dense(70)\nfactor f: G(x)[y]")
    wide.loss_and_grad({"x": random.normal(size=(37, 67)).astype(dtype), "y": random.integers(3, size=37)}, "nll()")


def generated_loops():
    """Nests with shifted, reversed and gathered reads, on rows that end inside a vector; and a random model's."""
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
        model = compiled(LOOPS, int(counts[0]))
        NetCase(9).check_forms("c", dtype)
    samples = [
        {"x": random.normal(size=(n, 9)), "v": random.normal(size=m), "k": random.choice([*WILD_INDICES, 0, 32], n)}
        for n, m in [(1, 0), (0, 7), (9, 1), (17, 300), (0, 0)]
    ]
    randomise(model)
    for chosen in (samples, samples[:1], samples[1:2], samples[-1:]):
        assert_forms_agree(model, chosen, 1e-4)
    assert survives_interrupts(lambda: results(model, samples, model.engine.program.energy, is_fused=True))


def optimisers():
    """Runs of steps in C. One column lies far from 0, so that the coordinates have shears."""
    points = random.normal([0, 0, 100], 1, (40, 3))
    samples = [{"x": x, "f": [f"w{n % 7}", f"v{n % 4}"], "y": int(random.integers(3))} for n, x in enumerate(points)]

    def train(loss, generate="always", **options):
        with mock.patch.dict("os.environ", EBMDSL_GENERATE=generate):
            model = compiled(LINEAR)
        with mock.patch("ebmdsl.learn.fisher.MIN_SAMPLES", 1):
            return model.fit(samples, loss=loss, **options)[-1]["objective"]

    hinge = functools.partial(train, "structured_hinge()", epochs=2)
    assert survives_interrupts(lambda: hinge(optimizer="adam", learning_rate=0.1, average=True))
    assert survives_interrupts(lambda: hinge(optimizer="bcfw", batch_size=13))
    hinge(optimizer="sgd", freeze="S")
    train("nll()", epochs=10)
    with contextlib.suppress(ebmdsl.NumericError):
        hinge(optimizer="sgd", learning_rate=1e30)
    with tempfile.TemporaryDirectory() as folder, mock.patch("ebmdsl.learn.frank_wolfe._CACHE_ENTRIES", 1):
        options = {"optimizer": "bcfw", "batch_size": 13, "epochs": 8, "checkpoint": Path(folder, "run.safetensors")}
        hinge(**options, callback=lambda record: record["epoch"] == 6)
        hinge(**options, generate="never", resume=True)


def trees():
    """Python's path for both kinds, with the native call for one. A large beta needs log space."""
    samples = [{"x": random.normal(size=n), "head": [None, *range(1, n)][:n]} for n in (0, 1, 2, 3, 4, 7, 8, 9, 13)]
    queries = "predict", "marginals", ("marginals", {"beta": 1e4, "clamp": True}), ("sample", {"n": 2}), "loss_and_grad"
    for kind, generate in (("tree", "never"), ("projective_tree", "always")):
        with mock.patch.dict("os.environ", EBMDSL_GENERATE=generate):
            exercise(compiled(TREE.format(kind)), samples, *queries)


def gaussian_chains():
    """Samples that share a matrix and some that do not, with none, some or all of their elements given."""
    samples = [
        {"x": random.normal(size=n), "y": [None, 0.5, None][:n] + [None] * (n - 3)} for n in (0, 1, 2, 9, *[4] * 6)
    ]
    samples += [{"x": [1.0], "y": [2.0]}, {"x": [-9.0, 1.0], "y": [None, None]}]
    queries = "predict", ("marginals", {"clamp": True}), ("sample", {"n": 3}), "covariance", "loss_and_grad"
    for weight in ("1", "(x[t] + 5)"):  # the second is negative in the last sample
        model = compiled(GAUSSIAN.format(weight))
        exercise(model, samples[:-1], *queries)
        with contextlib.suppress(ebmdsl.NumericError):
            model.marginals(samples)


def native_reals():
    """Closed forms in one call, the oracle that computes in float64, and the evaluations of a search."""
    for name in ("chain", "norms"):
        with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
            model = compiled(real_models.MODELS[name])
        samples = real_models.samples(name, 19, missing=0.3)
        oracle = Oracle(model, samples)
        for chosen in ([0], [18, 3, 3], range(19)):
            oracle.refresh(oracle.evaluate(chosen, np.ones(len(chosen)))[2].runs)
        exercise(model, samples, "loss_and_grad", "marginals", ("predict", {"clamp": True}), "covariance")


def wild_indices():
    model, arcs = compiled(INDEXING), compiled(ARCS)
    assert math.isfinite(model.free_energy([{"k": [1, 7, 0]}])[0] + arcs.free_energy([{"N": 2, "ends": [[0, 1]]}])[0])
    for wild in WILD_INDICES:
        for own, sample in [
            (model, {"k": [0, wild, 1]}),
            (model, {"k": [0, 0], "y": [wild, 0]}),
            (compiled(INDEXING, consts={"c": [0, wild]}), {"k": [0, 1]}),
            (arcs, {"N": 2, "ends": [[0, 1], [0, wild]]}),
            (arcs, {"N": 2, "ends": [[0, 1], [wild, 1]]}),
        ]:
            with contextlib.suppress(ebmdsl.EbmError):
                own.marginals([sample], clamp=True)
                raise AssertionError(f"{wild} was not refused in {sample}")


def idle_entry_points():
    """ctypes keeps each function that has been asked for."""
    defined = {name for source in build._loaded for name in re.findall(r"(?:int|void) (ebm_\w+)\(", source)}
    return sorted(defined - {name for library in build._loaded.values() for name in vars(library)})


if __name__ == "__main__":
    dtype, *counts = sys.argv[1:]
    warnings.simplefilter("ignore", ebmdsl.EbmWarning)
    # At -O0 the compiler keeps unused functions, so each unit of a library would take as long as the whole.
    c_calls.with_entry_points = lambda source, is_wanted: source
    interrupts.pending = interrupter = Interrupter()
    for count in map(int, counts):
        chains(count)
        graphs(count)
        cuts(count)
        searches(count)
        wide_buckets(count)
        native_graphs(count)
        single_steps(count)
        shared_sweeps(count)
    counts_and_spins()
    products()
    dense()
    windows()
    lattices()
    trees()
    gaussian_chains()
    native_reals()
    recurrences()
    native_recurrences()
    features()
    generated_loops()
    native_calls()
    optimisers()
    wild_indices()
    print("idle:", *idle_entry_points())
