"""Graphs whose factors come as stencils: against enumeration, against the same factors listed, and left unlisted."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ebmdsl
from ebmdsl.inference.graph import regular
from ebmdsl.inference.stencils import Stencil

pytestmark = pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")
SIZES, INDICES = "XYZ", "ijk"
PAIRS = ["w * (1 + v[{a}] ** 2) * (s[{a}] != s[{b}])", "w * abs(s[{b}] - s[{a}])", "(1 + v[{b}]) * (s[{a}] > s[{b}])"]


def grid_source(axes, labels, offsets, orders, forms, condition=""):
    """A unary term and a pair for each offset, each with its loops in one of the `orders`."""

    def factor(number, body):
        loops = ", ".join(f"{INDICES[axis]} in {SIZES[axis]}" for axis in orders[number])
        return f"factor f{number} for {loops}{condition}: {body}"

    here, shape = ", ".join(INDICES[:axes]), ", ".join(SIZES[:axes])
    lines = [f"size {shape}", f"input v[{shape}] : real", f"output s[{shape}] : {labels}", "param w = 0.3"]
    lines += ["param c = 0.5", factor(0, f"(c + 2 * v[{here}] - s[{here}]) ** 2")]
    for number, (offset, form) in enumerate(zip(offsets, forms, strict=True), 1):
        there = ", ".join(f"{index} + {step}" for index, step in zip(INDICES, offset, strict=False))
        lines.append(factor(number, PAIRS[form].format(a=here, b=there)))
    return "\n".join([*lines, "loss perceptron()"])


def energies_of(v, configurations, offsets, forms):
    """For configurations [count, *v.shape], with w and c at their first values."""
    total = ((0.5 + 2 * v - configurations) ** 2).reshape(len(configurations), -1).sum(1)
    for (offset, form), a in itertools.product(zip(offsets, forms, strict=True), np.ndindex(v.shape)):
        b = tuple(np.add(a, offset))
        if all(0 <= at < size for at, size in zip(b, v.shape, strict=True)):
            first, second = configurations[:, *a], configurations[:, *b]
            by_form = [
                0.3 * (1 + v[a] ** 2) * (first != second),
                0.3 * abs(first - second),
                (1 + v[b]) * (first > second),
            ]
            total += by_form[form]
    return total


@st.composite
def grids(draw):
    axes = draw(st.integers(1, 3))
    offsets = draw(st.lists(st.tuples(*[st.integers(-2, 2)] * axes).filter(any), min_size=2, max_size=4))
    orders = [draw(st.permutations(range(axes))) for _ in range(1 + len(offsets))]
    return axes, offsets, orders, [draw(st.integers(0, len(PAIRS) - 1)) for _ in offsets]


@given(grids(), st.integers(0, 2**32))
@settings(max_examples=15)
def test_a_cut_finds_the_minimum(grid, seed):
    (axes, offsets, orders, forms), random = grid, np.random.default_rng(seed)
    shapes = [random.permutation(shape[:axes]) for shape in ([4, 3, 1], [3, 2, 2], [1, 5, 2])]
    data = [{"v": random.uniform(-0.5, 0.5, shape)} for shape in shapes]
    source = grid_source(axes, 2, offsets, orders, forms)
    for backend in ("c", "numpy"):
        model = ebmdsl.compile(source=source, backend=backend, dtype="float64", inference="cuts")
        for sample, answer in zip(data, model.predict(data), strict=True):
            v = sample["v"]
            configurations = np.array(list(itertools.product(range(2), repeat=v.size))).reshape(-1, *v.shape)
            energies = energies_of(v, configurations, offsets, forms)
            assert answer.exact and answer.energy == pytest.approx(energies.min())
            assert answer["s"] == configurations[energies.argmin()].tolist()


@given(grids(), st.integers(0, 2**32), st.sampled_from(["auto", "cuts", "trws", "loopy", "anneal"]), st.integers(2, 3))
@settings(max_examples=15)
def test_stencils_and_lists_give_the_same(grid, seed, method, labels):
    (axes, offsets, orders, forms), random = grid, np.random.default_rng(seed)
    shapes = [random.integers(1, [0, 40, 9, 5][axes], axes) for _ in range(3)]
    data = [{"v": random.uniform(-0.5, 0.5, shape), "s": random.integers(labels, size=shape)} for shape in shapes]
    seeded = [
        sample | {"s": np.ma.masked_where(random.random(sample["s"].shape) < 0.8, sample["s"])} for sample in data
    ]
    results = []
    for condition in ("", f" where v[{', '.join(INDICES[:axes])}] < 9"):  # which always holds, but is no box
        source = grid_source(axes, labels, offsets, orders, forms, condition)
        model = ebmdsl.compile(
            source=source, backend="c", dtype="float64", inference=ebmdsl.Inference(method, memory=1)
        )
        results.append((model.predict(data) + model.predict(seeded, clamp=True), *model.loss_and_grad(data)))
    (answers, loss, gradient), (listed_answers, listed_loss, listed_gradient) = results
    assert answers == listed_answers and loss == pytest.approx(listed_loss)
    assert [answer.energy for answer in answers] == pytest.approx([answer.energy for answer in listed_answers])
    assert [float(gradient[name]) for name in "wc"] == pytest.approx([float(listed_gradient[name]) for name in "wc"])


@pytest.mark.parametrize("orders", [[(0, 1, 2)] * 4, [(2, 1, 0), (1, 0, 2), (2, 0, 1), (0, 2, 1)]])
def test_the_factors_of_a_volume_are_never_listed(orders, monkeypatch):
    source = grid_source(3, 2, [(1, 0, 0), (0, -1, 0), (0, 1, 1)], orders, [0, 1, 2])
    model = ebmdsl.compile(source=source, backend="c", inference=ebmdsl.Inference(memory=1))
    monkeypatch.setattr(Stencil, "listed", None)
    data = [{"v": np.random.default_rng(0).uniform(-0.5, 0.5, (24, 25, 3)), "s": np.zeros((24, 25, 3), int)}]
    assert model.predict(data)[0].exact and model.loss_and_grad(data)[0] > 0


@pytest.mark.parametrize(("side", "held", "is_ruled_out"), [(9, 0, False), (14, 0, True), (14, 0.7, False)])
def test_only_a_grid_that_cannot_fit_is_ruled_out(side, held, is_ruled_out, monkeypatch):
    """Messages of 1,024 entries hold a row of 10 binary variables."""
    verdicts, too_wide = [], regular.too_wide
    monkeypatch.setattr(regular, "too_wide", lambda *given: verdicts.append(too_wide(*given)) or verdicts[-1])
    source = grid_source(2, 2, [(1, 0), (0, 1)], [(0, 1)] * 3, [0, 0])
    model = ebmdsl.compile(source=source, dtype="float64", inference=ebmdsl.Inference(memory=1 / 128))
    labels = np.ma.masked_where(np.random.default_rng(0).random((side, 30)) >= held, np.zeros((side, 30), int))
    assert model.predict([{"v": np.zeros((side, 30)), "s": labels}], clamp=True)[0].exact
    assert [verdict.item() for verdict in verdicts] == [is_ruled_out]


def test_a_stencil_with_too_many_instances_is_refused():
    source = "output s[3] : 2\nfactor f for i in 2, j in 1000000, k in 1000000: s[i] * s[i + 1] + s[0] * s[2]"
    with pytest.raises(ebmdsl.PlanError, match=r"its loops have .* steps"):
        ebmdsl.compile(source=source).predict([{}])


HEADER = "size X, Y\ninput v[X, Y] : real\noutput s[X, Y] : 2\nfactor own: sum((v - s) ** 2)\n"
WAYS = {
    "factors": """factor f for i in X, j in Y: 0.2 * (s[i, j] != s[i + 1, j])
factor g for i in X, j in Y: 0.2 * (s[i, j] != s[i, j + 1])""",
    "slices": "factor f: 0.2 * (sum(s[1:] != s[:X - 1]) + sum(s[:, :Y - 1] != s[:, 1:]))",
    "listed offsets": """const D = [[1, 0], [0, -1]]
factor f for i in X, j in Y, d in 2: 0.2 * (s[i, j] != s[i + D[d, 0], j + D[d, 1]])""",
    "a window": """factor f for a in 3, i in X, b in 3, j in Y where abs(a - 1) + abs(b - 1) == 1:
  0.1 * (s[i, j] != s[i + a - 1, j + b - 1])""",
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_writing_a_grid_gives_stencils(way, monkeypatch):
    data = [{"v": np.random.default_rng(n).random(shape)} for n, shape in enumerate([(12, 13), (13, 15)])]
    expected = ebmdsl.compile(source=HEADER + WAYS["factors"], inference="exact").predict(data)
    monkeypatch.setattr(Stencil, "listed", None)
    model = ebmdsl.compile(source=HEADER + WAYS[way], backend="c", inference="cuts")
    assert all(term.stencil_loops for term in model.engine.program.energy.terms)
    found = model.predict(data)
    assert found == expected and [a.energy for a in found] == pytest.approx([a.energy for a in expected])


@pytest.mark.parametrize("method", ["trws", "loopy", "anneal", "mean_field", "gibbs"])
def test_sweeps_leave_a_volume_unlisted(method, monkeypatch):
    """Against the same factors listed. The last tables lie above 0, so they are centred, and differ by instance."""
    source = grid_source(3, 3, [(1, 0, 0), (0, -1, 0)], [(2, 0, 1)] * 3, [0, 1], "{0}").replace("perceptron", "nll")
    source += "\nfactor g for i in X, j in Y, k in Z{0}: (3 + w * s[i, j, k] - v[i, j, k] * s[i, j, k + 1]) ** 2"
    source = source.replace("nll", "perceptron") if method in ("trws", "anneal") else source
    random, options = np.random.default_rng(0), ebmdsl.Inference(method, iterations=10)
    data = [{"v": random.random(n), "s": random.integers(3, size=n)} for n in [(5, 6, 4), (1, 7, 1), (4, 5, 7)]]
    results = []
    for condition in (" where v[i, j, k] < 9", ""):
        model = ebmdsl.compile(source=source.format(condition), backend="c", dtype="float64", inference=options)
        loss, gradient = model.loss_and_grad(data)
        results.append([loss, float(gradient["w"]), float(gradient["c"])])
        monkeypatch.setattr(Stencil, "listed", None)
    assert results[0] == pytest.approx(results[1])


@pytest.mark.parametrize("method", ["trws", "loopy", "anneal"])
def test_sweeps_leave_stencils_of_three_and_four_variables_unlisted(method, monkeypatch):
    source = grid_source(2, 3, [(0, 1)], [(0, 1)] * 2, [1], "{0}")
    source += "\nfactor bend for j in Y, i in X{0}: w * v[i, j] * abs(s[i-1, j] - 2 * s[i, j] + s[i+1, j])"
    source += "\nfactor block for i in X, j in Y{0}: c * (s[i, j] + s[i+1, j+1] > s[i, j+1] + 2 * s[i+1, j])"
    source = source.replace("perceptron", "nll") if method == "loopy" else source
    random, options = np.random.default_rng(0), ebmdsl.Inference(method, iterations=3)
    data = [{"v": random.random(n), "s": random.integers(3, size=n)} for n in [(6, 5), (1, 7), (2, 2), (4, 7)]]
    results = []
    for condition in (" where v[i, j] < 9", ""):
        model = ebmdsl.compile(source=source.format(condition), backend="c", dtype="float64", inference=options)
        loss, gradient = model.loss_and_grad(data)
        results.append([loss, float(gradient["w"]), float(gradient["c"])])
        monkeypatch.setattr(Stencil, "listed", None)
    assert results[0] == pytest.approx(results[1])


def test_a_torus_is_made_of_stencils(monkeypatch):
    source = HEADER + "factor f for i in X, j in Y: 0.1 * v[i, (j + 1) % Y] * "
    source += "(s[i, j] != s[i, (j + 1) % Y])\nfactor g for i in X, j in Y: 0.1 * (s[i, j] != s[(i - 1) % X, j])"
    model = ebmdsl.compile(source=source, backend="c", dtype="float64", inference="cuts")
    for shape in [(1, 5), (2, 2), (5, 1), (3, 4)]:
        if shape == (3, 4):  # in the others, a factor reads a variable twice or two have one scope
            monkeypatch.setattr(Stencil, "listed", None)
        v = np.random.default_rng(0).random(shape)
        s = np.array(list(itertools.product(range(2), repeat=v.size))).reshape(-1, *shape)
        energies = (v - s) ** 2 + 0.1 * np.roll(v, -1, 1) * (s != np.roll(s, -1, 2)) + 0.1 * (s != np.roll(s, 1, 1))
        assert model.predict([{"v": v}])[0].energy == pytest.approx(energies.sum((1, 2)).min())
