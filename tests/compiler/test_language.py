"""Each construct of the language, against the same energy written in Python."""

import math
import warnings

import numpy as np
import pytest

import ebmdsl
from tests.support.enumeration import assert_gradients, assert_inference, randomise, softmin

HEAD = """
domain L = 3
size T
const c = [[0, 1, 4], [2, 0, 1], [5, 3, 0]]
input  x[T] : real[2]
input  k[T] : int
input  p[T] : T
input  s : real
input  w[T] : text
output y[T] : L
param W[L, 2]
param A[L, L]
param b[L]
param g
loss nll()
"""
HELPERS = {
    "np": np,
    "softmin": softmin,
    "inf": math.inf,
    "c": np.array([[0, 1, 4], [2, 0, 1], [5, 3, 0]]),
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
}
# Statements, and the energy that they mean. `R` is range(T), and `Q` is range(1, T).
CHAINS = [
    ("factor f for t in T: W[y[t]] @ x[t] * s - g / 2", "sum(W[y[t]] @ x[t] * s - g / 2 for t in R)"),
    ("factor f for t in T: A[y[t+1]][y[t]]", "sum(A[y[t], y[t-1]] for t in Q)"),
    ("factor f for t in T: A[y[t], y[t]] + A[y[t], y[t + 1 - 1]]", "sum(2 * A[y[t], y[t]] for t in R)"),
    ("factor f for t in T: A[y[t-1], y[t]] if t > 0 else b[y[t]]", "sum(A[y[t-1], y[t]] if t else b[y[t]] for t in R)"),
    ("factor f for t in T: tanh(b[y[t]] + (A[y[t-1], y[t]] if t else g))",
     "sum(np.tanh(b[y[t]] + (A[y[t-1], y[t]] if t else g)) for t in R)"),
    ("factor f for t in T: A[y[t-1], y[t]] * exp(-sqnorm(x[t] - x[t-1]))",
     "sum(A[y[t-1], y[t]] * np.exp(-((x[t] - x[t-1]) ** 2).sum()) for t in Q)"),
    ("factor f for t in T where x[t-1, 0] > 0: A[y[t-1], y[t]]\nfactor h for t in T where t % 2: g * c[y[t-1], y[t]]",
     "sum(A[y[t-1], y[t]] * (x[t-1, 0] > 0) + t % 2 * g * c[y[t-1], y[t]] for t in Q)"),
    ("factor f for t in T, j in 2: A[y[t-1], y[t]]", "sum(2 * A[y[t-1], y[t]] for t in Q)"),
    ("factor f for t in T where y[t] != 1: b[y[t]]", "sum(b[y[t]] for t in R if y[t] != 1)"),
    ("factor f for t in T: x[t - y[t], 0] * g if t >= y[t] else 7", "sum(x[t - y[t], 0] * g if t >= y[t] else 7 for t in R)"),
    ("factor f for t in T: sqrt(x[t, 0] * g * g) * b[y[t]] if x[t, 0] > 0 else 0",
     "sum(np.sqrt(x[t, 0] * g * g) * b[y[t]] for t in R if x[t, 0] > 0)"),
    ("factor f for t in T: dot(W[y[t]], log(x[t])) if min(x[t]) > 0 else g",
     "sum(W[y[t]] @ np.log(x[t]) if x[t].min() > 0 else g for t in R)"),
    ("factor f for t in T: A[k[t], y[t]] + dot(W[y[t]], x[p[t]])", "sum(A[k[t], y[t]] + W[y[t]] @ x[p[t]] for t in R)"),
    ("factor f for t in T: b[y[p[t]]] * t", "sum(b[y[p[t]]] * t for t in R)"),
    ("factor f for t in T: b[(y[t] + k[t]) % 3] + b[2 - y[t]] * t", "sum(b[(y[t] + k[t]) % 3] + b[2 - y[t]] * t for t in R)"),
    ("factor f: b[y[0]] + b[y[T-1]] * 2\nfactor h: A[y[T-2], y[T-1]]",
     "(b[y[0]] + 2 * b[y[-1]] if T else 0) + (A[y[-2], y[-1]] if T > 1 else 0)"),
    ("factor f: g * sum(y) + dot(y, x[:, 0]) * g", "g * sum(y) + g * (np.array(y) @ x[:, 0])"),
    ("factor f: sum(A[y[t-1], y[t]] for t in T if t > 0) / (T + 1)", "sum(A[y[t-1], y[t]] for t in Q) / (T + 1)"),
    ("factor f: sqnorm(b[y] - x[:, 1]) + sum(W[y] * x)", "sum((b[y[t]] - x[t, 1]) ** 2 + W[y[t]] @ x[t] for t in R)"),
    ("factor f for t in T: g * (sum(y[t-1:t+1]) == 2)", "sum(g * (y[t-1] + y[t] == 2) for t in Q)"),
    ("factor f for t in T: y[t] * (g * y[t-1] + s * y[t+1])", "sum(y[t] * (g * y[t-1] + s * y[t+1]) for t in range(1, T-1))"),
    ("factor f for t in T: b[y[t]] * mean(x) + max(x[:, 0] * g) * y[t]",
     "sum(b[y[t]] * x.mean() + (x[:, 0] * g).max() * y[t] for t in R)"),
    ("factor f for t in T: sum(dot(W[y[t]], x[u]) * exp(-g * abs(t - u)) for u in T if u != t)",
     "sum(W[y[t]] @ x[u] * np.exp(-g * abs(t - u)) for t in R for u in R if u != t)"),
    ("factor f for t in T: y[t] * softmin((g * x[u, 1] for u in t + 1), 2) + b[y[t]] * sum(x[:t])",
     "sum(y[t] * softmin(g * x[:t+1, 1], 2) + b[y[t]] * x[:t].sum() for t in R)"),
    ("factor f for t in T: sum(b[y[t]] * g ** j for j in 3 if j <= y[t])",
     "sum(b[y[t]] * g ** j for t in R for j in range(y[t] + 1))"),
    ("factor f for t in T: y[t] * sum(A[i, j] for i in L for j in int(i))", "sum(y) * np.tril(A, -1).sum()"),
    ("factor f for t in T: A[y[t-1], y[t]] + logsumexp(-A[y[t-1]]) + min(A[:, y[t-1]]) * softmin(b, beta = 3)",
     "sum(A[y[t-1], y[t]] - softmin(A[y[t-1]]) + A[:, y[t-1]].min() * softmin(b, 3) for t in Q)"),
    ("let h[t in T] = tanh(W @ x[t])\nfactor f for t in T: h[t-1, y[t]] * h[t, y[t-1]]",
     "sum(np.tanh(W @ x[t-1])[y[t]] * np.tanh(W @ x[t])[y[t-1]] for t in Q)"),
    ("let near[t in T, u in T] = g * dot(x[t], x[u])\nfactor f for t in T: near[t, p[t]] * y[t] + sum(near[:, t]) * b[y[t]]",
     "sum(g * x[t] @ x[p[t]] * y[t] + g * (x @ x[t]).sum() * b[y[t]] for t in R)"),
    ("let flip[j in 2, t in T] = x[t, j] * g\nlet P = A @ W\nfactor f for t in T: dot(P[y[t]], flip[:, t])",
     "sum((A @ W)[y[t]] @ x[t] * g for t in R)"),
    ("let e[t in T] = dot(W[y[t]], x[t])\nfactor f for t in T: e[t-1] * e[t]",
     "sum((W[y[t-1]] @ x[t-1]) * (W[y[t]] @ x[t]) for t in Q)"),
    ("fn twice(v, by = 2) = by * v\nfactor f for t in T: twice(twice(b[y[t]]), by = s) + sum(twice(x[t])) * g",
     "sum(2 * s * b[y[t]] + 2 * g * x[t].sum() for t in R)"),
    ("factor f for t in T: dot(A[y[t]], concat(x[t], g)) + [g, s, 3][y[t]] + sum([b[j] * j for j in L] * b)",
     "sum(A[y[t]] @ [*x[t], g] + [g, s, 3][y[t]] + (b * b) @ [0, 1, 2] for t in R)"),
    ("factor f for t in T: relu(b[y[t]]) + softplus(g * y[t]) + sigmoid(b[y[t]] * s) + l1norm(W[y[t]]) + sin(g) * cos(b[y[t]])",
     "sum(max(b[v], 0) + np.log1p(np.exp(g * v)) + sigmoid(b[v] * s) + abs(W[v]).sum() + np.sin(g) * np.cos(b[v]) for v in y)"),
    ("factor f for t in T: min(b[y[t]], g, x[t, 0]) - max(W[y[t]], x[t])[1] + 2 ** -b[y[t]] + b[y[t]] % 0.7",
     "sum(min(b[y[t]], g, x[t, 0]) - max(W[y[t], 1], x[t, 1]) + 2 ** -b[y[t]] + b[y[t]] % 0.7 for t in R)"),
    ("factor f for t in T: g * ((0 < y[t] <= k[t]) - (not y[t]) + (y[t] in {0, 2}) + (y[t] ^ t | 4) // 2 + (y[t] or 5) + ~t)",
     "sum(g * (int(0 < y[t] <= k[t]) - (not y[t]) + (y[t] in {0, 2}) + (y[t] ^ t | 4) // 2 + (y[t] or 5) + ~t) for t in R)"),
    ("factor f for t in T: -2 ** 2 * b[y[t]] - (1 - g) - -y[t] / 2 / 4 + (-g) ** 2 + (k[t] and g)",
     "sum(-2 ** 2 * b[y[t]] - (1 - g) - -y[t] / 2 / 4 + (-g) ** 2 + (k[t] and g) for t in R)"),
    ("forbid f for t in T: y[t] == 2 and (t == 0 or y[t-1] == 0)\nfactor h for t in T: b[y[t]]",
     "inf if any(y[t] == 2 and (t == 0 or y[t-1] == 0) for t in R) else sum(b[v] for v in y)"),
    ("forbid f for t in T where k[t] > 0: not (y[t-1] <= y[t] or y[t] == 0)\nfactor h for t in T: b[y[t]]",
     "inf if any(k[t] > 0 and y[t-1] > y[t] != 0 for t in Q) else sum(b[v] for v in y)"),
    ("factor f for t in T: b[y[t]] * (len(w[t]) + (lower(w[t])[:2] == 'ab') + ('b' in w[t]) + (w[t] + name(y[t]) < 'ab1'))",
     "sum(b[y[t]] * (len(w[t]) + (w[t].lower()[:2] == 'ab') + ('b' in w[t]) + (w[t] + str(y[t]) < 'ab1')) for t in R)"),
    ("factor f for t in T: A[y[t-1], y[t]] * (w[t][-1] != w[t-1][0] or istitle(w[t]))",
     "sum(A[y[t-1], y[t]] * (w[t][-1] != w[t-1][0] or w[t].istitle()) for t in Q)"),
    ("factor f for t in T: tanh(b[y[t]] + sum(A[y[t-1], y[t]] for u in T if u < t))",
     "sum(np.tanh(b[y[t]] + t * A[y[t-1], y[t]]) for t in R)"),
    ("let d[t in T] = g * (x[t] - x[t-1])\nfactor f for t in T where t > 0: dot(d[t], W[y[t]]) + b[(T + 2 ** y[t]) % 3] * b[T % 3]",
     "sum(g * (x[t] - x[t-1]) @ W[y[t]] + b[(T + 2 ** y[t]) % 3] * b[T % 3] for t in Q)"),
    ("factor f for t in T: (3 + y[t] - y[t-1]) * (inf if y[t] == 0 else g)",
     "sum((3 + y[t] - y[t-1]) * (inf if y[t] == 0 else g) for t in Q)"),
    ("factor f for t in T: g * (b[y[t-1]] + (A[y[t], y[t+1]] - A[y[t-1], y[t]]) / 2)",
     "sum(g * (b[y[t-1]] + (A[y[t], y[t+1]] - A[y[t-1], y[t]]) / 2) for t in range(1, T-1))"),
    ("factor f: g * s + T\nfactor h for t in T: g * g\nregularizer sum(A * A) + max(b) + l1norm(W[:, 0] - b)", "g * s + T + T * g * g"),
]  # fmt: skip


def chain_sample(length, seed):
    random = np.random.default_rng(seed)
    return {
        "x": random.normal(0.3, size=(length, 2)),
        "k": random.integers(3, size=length),
        "p": random.integers(max(length, 1), size=length),
        "s": random.normal(),
        "w": random.choice(["ab", "Abc", "ba", "c"], length).tolist(),
    }


def compile64(source, **options):
    return ebmdsl.compile(source=source, dtype="float64", **options)


@pytest.mark.parametrize(("statements", "python"), CHAINS, ids=[statements for statements, _ in CHAINS])
def test_chain_statements(statements, python):
    with warnings.catch_warnings(action="ignore", category=ebmdsl.EbmWarning):  # some drop terms on purpose
        model = compile64(HEAD + statements)
    params = randomise(model)
    samples = [chain_sample(length, seed=length) for length in (4, 0, 1, 3)]
    for sample in samples:
        length = len(sample["x"])
        names = HELPERS | params | sample | {"T": length, "R": range(length), "Q": range(1, length)}
        assert_inference(model, sample, {"y": ((length,), range(3))}, lambda y, names=names: eval(python, names | y))
    alone = [model.free_energy([sample])[0] for sample in samples]
    np.testing.assert_allclose(model.free_energy(samples), alone, rtol=1e-12)
    assert_gradients(model, model.read([sample | {"y": [1] * len(sample["x"])} for sample in samples]), "nll() + right")


def test_labels_by_name_and_by_value():
    model = compile64("""
        domain Tag = {"B-NP", "I-NP", "I-VP", O}
        domain Step = {-1, 0.5, 2}
        size T
        const price = [1, 2, 3, 4]
        input kind[T] : Step
        output tag[T] : Tag
        output step : Step
        param U[Step, Tag]
        factor a for t in T: U[kind[t], tag[t]] + U[-1, O] * price[tag[t]] + U[2, "B-NP" if kind[t] > 0 else tag[t]]
        factor b: step ** 2 + U[max(step, 0.5), "I-VP"] + (step in [-1, 2])
        forbid c for t in T: name(tag[t])[:2] == "I-" and name(tag[t])[2:] != name(tag[t-1])[2:]
    """)
    tags, steps, kinds = ["B-NP", "I-NP", "I-VP", "O"], [-1, 0.5, 2], [2, -1, 0.5]
    table = {
        (s, t): v for s, row in zip(steps, randomise(model)["U"], strict=True) for t, v in zip(tags, row, strict=True)
    }

    def energy(answer):
        tag, step = answer["tag"], answer["step"]
        if any(tag[t][:2] == "I-" and tag[t][2:] != tag[t - 1][2:] for t in (1, 2)):
            return math.inf
        emit = [
            table[k, y] + table[-1, "O"] * (tags.index(y) + 1) + table[2, "B-NP" if k > 0 else y]
            for k, y in zip(kinds, tag, strict=True)
        ]
        return sum(emit) + step**2 + table[max(step, 0.5), "I-VP"] + (step != 0.5)

    assert_inference(model, {"kind": kinds}, {"tag": ((3,), tags), "step": ((), steps)}, energy)


@pytest.mark.parametrize("link", ["A[y[i-1, j], y[i, j]]", "A[y[i, j-1], y[i, j]]"])
def test_chains_along_either_axis_of_a_grid(link, backend):
    source = f"""
        size H, W
        input x[H, W] : real
        output y[H, W] : 2
        param A[2, 2]
        factor fit for i in H, j in W: x[i, j] * y[i, j]
        factor link for i in H, j in W: {link}
        loss nll()
    """
    model = compile64(source, backend=backend)
    table, x = randomise(model)["A"], np.random.default_rng(1).normal(size=(2, 3))

    def energy(answer):
        y = np.array(answer["y"])
        rows = y if "i-1" in link else y.T
        return (x * y).sum() + table[rows[:-1], rows[1:]].sum()

    assert_inference(model, {"x": x}, {"y": ((2, 3), range(2))}, energy)
    assert_gradients(model, [{"x": x, "y": [[0, 1, 1], [1, None, 0]]}, {"x": x.T, "y": np.ones((3, 2), int)}])


def test_variables_whose_number_of_values_differs_by_sample(backend):
    source = """
        size T
        input x[T] : real
        output head[T] : T
        param g
        factor near for t in T: g * log(abs(x[head[t]])) * x[t] + sqrt(T - head[t])
        factor order for t in T: g * (head[t-1] > head[t])
        loss softmax_margin()
    """
    model = compile64(source, backend=backend)
    model.params["g"] = g = 0.8
    samples = [{"x": [0.5, -1.0, 2.0], "head": [2, 0, None]}, {"x": [1.5], "head": [0]}, {"x": [], "head": []}]

    def energy(answer):
        x, head = samples[0]["x"], answer["head"]
        near = sum(g * math.log(abs(x[h])) * x[t] + math.sqrt(3 - h) for t, h in enumerate(head))
        return near + g * ((head[0] > head[1]) + (head[1] > head[2]))

    assert_inference(model, samples[0], {"head": ((3,), range(3))}, energy)
    assert [found["head"].shape for found in model.marginals(samples)] == [(3, 3), (1, 1), (0, 0)]
    assert [len(found) for found in model.nbest(samples, 100)] == [27, 1, 1]
    assert_gradients(model, samples)


def test_single_variables_are_put_in_a_row_whatever_their_order():
    model = compile64("""
        output a : 2
        output b : 3
        output c : 4
        param P[4, 2]
        param Q[3, 4]
        factor one: P[c, a]
        factor two: Q[b, c]
    """)
    p = randomise(model)
    variables = {"a": ((), range(2)), "b": ((), range(3)), "c": ((), range(4))}
    assert_inference(model, {}, variables, lambda v: p["P"][v["c"], v["a"]] + p["Q"][v["b"], v["c"]])


def test_a_users_names_hide_built_in_ones_but_not_from_the_prelude():
    model = compile64("""
        domain int = {A, C, G, T}
        size T
        const max = 2
        input lambda[T] : real
        input right : int
        output größe[T] : 2
        param E
        param __global__[2]
        param size = 1
        let np = E * max
        factor lambda for for in T: np * lambda[for] * größe[for] + __global__[größe[for]] * size * right
        loss hinge() + 0 * min(E over all)
    """)
    model.params["E"] = 1.5
    sample = {"lambda": [1.0], "right": 3, "größe": [1]}
    assert model.loss_and_grad([sample])[0] == pytest.approx(1 + 3)
    assert_gradients(model, [sample])


def test_statements_continue_in_brackets_and_on_indented_lines():
    source = "output y : 2 # it's one (\r\nfactor f:\r\n\r\n  # why\r\n\ty + (1 +\r\n2)\r\n  + 4\r\nfactor g: len('#(')"
    assert compile64(source).energy([{"y": 1}]) == [10]


def test_constants_can_be_given_from_outside(tmp_path):
    source = """
        const n = 2
        const H
        const words
        const total = sum([1, 2] * n)
        input w : text
        output y : n
        param start[n] = [j * total for j in n]
        factor f: H[y] + start[y] + 100 * (w in words)
    """
    compile64(source, consts={"n": 3, "H": np.array([0.5, 0.25, 0.125]), "words": ["a", "b"]}).save(tmp_path / "m")
    assert list(ebmdsl.load(tmp_path / "m").energy([{"w": "b", "y": 2}, {"w": "c", "y": 0}])) == [118.125, 0.5]
    with pytest.raises(ebmdsl.UsageError, match="unknown constant 'word'; did you mean 'words'"):
        compile64(source, consts={"word": 1})


def test_labels_of_different_domains_compare_by_name():
    model = compile64("domain P = {a, b}\ndomain Q = {c, b}\ninput p : P\noutput q : Q\nfactor f: p == q")
    assert list(model.energy([{"p": p, "q": q} for p in "ab" for q in "cb"])) == [0, 0, 0, 1]


def test_functions_that_call_each_other_twice_compile_quickly():
    functions = "".join(f"fn h{n + 1}(v) = max(h{n}(v), h{n}(v) / 2)\n" for n in range(30))
    assert compile64(f"output y : 2\nfn h0(v) = 3 * v\n{functions}factor f: h30(y)").energy([{"y": 1}]) == [3]


def test_starting_values():
    params = compile64("""
        output y : 2
        param zero[2]
        param fixed[2, 2] = [1, -2]
        param wide[4000] = normal(3)
        param flat[4000] = uniform(1, 2)
        param balanced[100, 50] = glorot()
    """).params
    assert not params["zero"].any() and params["fixed"].tolist() == [[1, -2], [1, -2]]
    assert params["wide"].std() == pytest.approx(3, rel=0.05)
    assert (params["flat"].min(), params["flat"].max()) == pytest.approx((1, 2), abs=0.01)
    assert abs(params["balanced"]).max() == pytest.approx(0.2, rel=0.01)


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("factor f for t in T: x[t+1, 0] * y[t]", "index 1 of 'x' is 2, outside an axis of length 2"),
        ("factor f for t in T: x[t - y[t], 0]", "index 1 of 'x' is -1"),
        ("factor f for t in T: b[k[t]] * y[t]", "the index of 'b' is 7"),
        ("factor f for t in T: b[y[k[t]]]", "the index of 'y' is 7"),
        ("factor f for t in T: b[y[t] + 1]", "the index of 'b' is 3"),
        ("factor f for t in T: sum(x[t-1:t+1]) * y[t]", "index 1 of 'x' is -1"),
        ("factor f: sum(A[y[t-1], y[t]] for t in T)", "the index of 'y' is -1"),
        ("factor f for t in T: y[t] // (k[t] - 7)", "'//' divides by zero"),
        ("let h[t in T] = g * x[t, 0]\nfactor f for t in T: h[t+1] * y[t]", "the index of 'h' is 2"),
    ],
)
def test_other_reads_out_of_range_name_the_line_and_sample(statement, problem):
    source = HEAD + statement
    with pytest.raises(ebmdsl.DataError) as caught:
        compile64(source).predict([chain_sample(0, 0), chain_sample(2, 0) | {"k": [0, 7]}])
    assert f"sample 1: <source>:{len(source.splitlines())}: {problem}" in str(caught.value)


def test_a_warning_where_an_edge_drops_a_term_that_was_in_range():
    with pytest.warns(ebmdsl.EbmWarning, match="factor 'both' drops terms that are in range"):
        model = compile64(HEAD + "factor both for t in T: b[y[t]] + A[y[t-1], y[t]]")
    assert "drops terms" in model.plan
    model.params["b"] = [1, 1, 1]
    assert model.energy([chain_sample(3, 0)]) == [2]
    for fine in ("b[y[t]] + (A[y[t-1], y[t]] if t != 0 else 0)", "A[y[t-1], y[t]] + g * (y[t] > y[t-1]) + 1"):
        assert "warning" not in compile64(f"{HEAD}factor f for t in T: {fine}").plan


def test_a_cost_drops_the_instances_that_read_a_missing_label():
    costs = """
cost each for t in T: abs(y[t] - truth.y[t]) + 10
cost turns for t in T: (y[t-1] == y[t]) != (truth.y[t-1] == truth.y[t])
cost whole: sum(c[truth.y[t], y[t]] for t in T)
"""
    model, data = compile64(HEAD + costs), [chain_sample(4, 0) | {"y": [0, 0, None, 2]}]
    worst = {
        cost: -model.loss_and_grad(data, f"min(E - {cost} over all)")[0]
        for cost in ("each", "turns", "whole", "hamming")
    }
    assert worst == {"each": 36, "turns": 1, "whole": 13, "hamming": 3}


def test_a_loss_reads_sizes_inputs_parameters_and_labels():
    model = compile64(HEAD + "factor f for t in T: dot(W[y[t]], x[t])\ncost d for t in T: g * g * (y[t] != truth.y[t])")
    randomise(model)
    data = [chain_sample(3, 0) | {"y": [2, 0, 1]}]
    weighted = model.loss_and_grad(data, "s * c[0, truth.y[0]] * nll() / T")[0]
    assert weighted == pytest.approx(data[0]["s"] * 4 * model.loss_and_grad(data)[0] / 3)
    assert_gradients(model, data, "exp(g) * softmax_margin(cost = d / 2) + softmin(2 * E + hamming over wrong)")


def test_inputs_get_gradients_on_request():
    model = compile64(HEAD + "factor f for t in T: tanh(dot(W[y[t]], x[t] + x[p[t]])) if x[t, 0] > 0 else s * y[t]")
    randomise(model)
    data = [chain_sample(3, 0) | {"y": [2, 0, 1]}, chain_sample(2, 1) | {"y": [0, 1]}]
    gradients = model.loss_and_grad(data, "s * nll()", inputs=["x", "s"])[1]
    assert gradients["x"].shape == (5, 2) and gradients["s"].shape == (2,)
    for name, found in (("x", gradients["x"][3:].sum()), ("s", gradients["s"][1])):
        moved = [
            model.loss_and_grad([data[0], data[1] | {name: data[1][name] + step}], "s * nll()")[0]
            for step in (1e-6, -1e-6)
        ]
        assert found == pytest.approx((moved[0] - moved[1]) / 2e-6, abs=1e-7)
