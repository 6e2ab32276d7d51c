"""Results as arrays, against the lists of the same queries."""

import importlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import ebmdsl
from ebmdsl.runtime import blocking

SOURCES = {
    "chain": """
        domain L = {a, bb, ccc}
        size T
        input x[T] : real[L]
        output y[T] : L
        factor f for t in T: x[t, y[t]]
        factor g for t in T: 0.5 * (y[t] == y[t+1])
    """,
    "grid and more": """
        domain L = {"7", "p"}
        size T, W
        input x[T] : real[3]
        input w[W] : real
        output y[T, W] : 2
        output z[T, 2] : L
        latent h[2] : 3
        output pick : W
        factor f for t in T, j in W: x[t, y[t, j]] * w[j]
        factor down for t in T, j in W: 0.3 * (y[t, j] != y[t+1, j])
        factor across for t in T, j in W: 0.3 * (y[t, j] != y[t, j+1])
        factor g for t in T, k in 2: x[t, 0] * (z[t, k] == "p") * (k - 0.5) + x[t, h[k]]
        factor p: w[pick]
    """,
    "real": """
        size T
        input x[T] : real[3]
        output u[T] : real
        output c : 2
        factor f for t in T: (u[t] - x[t, c]) ** 2 + 0.1 * u[t] ** 2
    """,
    "lattice": """
        domain L = {a, b, c}
        size T
        input x[T] : real[L]
        output word : sequence[L]
        lattice path for t in T, l in L to (T-1, :):
          node: x[t, l]
          start (0, l) emits l
          arc (t-1, m) for m in L emits l if l != m
    """,
}


def samples_of(lengths):
    random = np.random.default_rng(0)
    return [{"x": random.normal(size=(t, 3)), "w": random.normal(size=1 + t % 3)} for t in lengths]


def part_of(results, name, sample, expected):
    """One sample's part of the padded array, which must also be its rows."""
    padded = results.padded(name)[sample][tuple(map(slice, results.shapes[name][sample]))]
    rows = results[name][slice(*results.starts(name)[sample : sample + 2])]
    assert_equal(padded.reshape(rows.shape), rows)
    return padded.reshape(np.shape(expected)) if not padded.size else padded


@pytest.mark.parametrize("block_bytes", [1 << 21, 300])
@pytest.mark.parametrize("structure", SOURCES)
def test_arrays_hold_what_the_lists_do(structure, block_bytes, monkeypatch):
    monkeypatch.setattr(blocking, "_BLOCK_BYTES", block_bytes)
    model, samples = (
        ebmdsl.compile(source=SOURCES[structure], backend="numpy"),
        samples_of([2, 1, 4, 3]),
    )
    best, marginals = model.predict(samples, arrays=True), model.marginals(samples, arrays=True)
    for sample, (answer, expected) in enumerate(zip(model.predict(samples), model.marginals(samples), strict=True)):
        assert list(best) == list(answer) and list(marginals) == list(expected)
        assert (best.energy[sample], best.exact[sample]) == (answer.energy, answer.exact)
        for name, value in answer.items():
            assert part_of(best, name, sample, value).tolist() == value
        for name, value in expected.items():
            found = part_of(marginals, name, sample, value)
            assert_equal(found[..., : value.shape[-1]], value)
            assert not found[..., value.shape[-1] :].any()
    assert_allclose(marginals.energy, model.free_energy(samples), rtol=1e-5)


@pytest.mark.parametrize("lengths", [[2, 1], [2, 2]])
def test_a_fill_is_a_single_value(lengths):
    best = ebmdsl.compile(source=SOURCES["grid and more"], backend="numpy").predict(samples_of(lengths), arrays=True)
    for name, fill in (("y", [1, 2]), ("z", np.zeros(2)), ("z", ("a", "b")), ("y", {}), ("y", [[1], []])):
        with pytest.raises(ebmdsl.UsageError, match="fill must be a single value"):
            best.padded(name, fill)
    with pytest.raises(ebmdsl.UsageError, match="unknown result"):
        best.padded(["y"])


def test_a_fill_beyond_the_dtype_is_kept():
    model, samples = ebmdsl.compile(source=SOURCES["grid and more"], backend="numpy"), samples_of([2, 1])
    best, marginals = model.predict(samples, arrays=True), model.marginals(samples, arrays=True)
    for fill in (2**70, np.array(7)):
        assert best.padded("y", fill)[1, 1, 0] == fill
    assert marginals.padded("y", 1e300)[1, 1, 0, 0] == 1e300
    assert marginals.padded("y", -np.inf).dtype == marginals["y"].dtype


def test_shapes_fills_and_no_samples():
    model = ebmdsl.compile(source=SOURCES["grid and more"], backend="numpy")
    best = pickle.loads(pickle.dumps(model.predict(samples_of([2, 1]), arrays=True)))
    assert repr(best) == "<ResultArrays of 2 samples: y[8], z[3, 2], h[2, 2], pick[2]>"
    assert best.padded("y", -1)[1].tolist()[1] == [-1] * 3 and np.isnan(best.padded("y", np.nan)[1, 0, 2])
    assert [best.padded("z", fill)[1, 1, 0] for fill in (0, "longer", None)] == ["", "longer", None]
    assert_equal(np.array(model.vocabulary("L"))[best.indices["z"]], best["z"])
    with pytest.raises(ebmdsl.UsageError, match="unknown result 'picks'"):
        best.padded("picks")
    none, no_marginals = model.predict([], arrays=True), model.marginals([], arrays=True)
    assert none.padded("z").shape == (0, 0, 2) and none.starts("y").tolist() == [0]
    assert no_marginals["h"].shape == (0, 2, 3) and not len(no_marginals.exact)


def test_no_samples_of_a_lattice():
    model = ebmdsl.compile(source=SOURCES["lattice"], backend="numpy")
    for query in (model.predict, model.marginals):
        none, some = query([], arrays=True), query(samples_of([2]), arrays=True)
        assert none.keys() == some.keys() == none.shapes.keys()
        for name, array in some.items():
            assert none[name].shape == (0, *array.shape[1:]) and len(none.padded(name)) == 0


def test_streams_and_packages_give_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr("ebmdsl.distributed.shards.CHUNK_CHARACTERS", 100)
    model, samples = ebmdsl.compile(source=SOURCES["chain"], backend="numpy"), samples_of([2, 1, 4, 3])
    (path := tmp_path / "x.jsonl").write_text("".join(f'{{"x": {sample["x"].tolist()}}}\n' for sample in samples))
    model.write_package(tmp_path / "in_arrays")
    monkeypatch.syspath_prepend(tmp_path)
    package, expected = importlib.import_module("in_arrays"), model.predict(samples, arrays=True)
    for found in (model.predict(model.stream(path, keep=0), arrays=True), package.predict(samples, arrays=True)):
        assert_equal((dict(found), vars(found)), (dict(expected), vars(expected)))
