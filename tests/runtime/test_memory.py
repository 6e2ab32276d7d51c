"""Memory follows the job: no array for each token and name, instance and table, or block and constant."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ebmdsl
from ebmdsl.data import batch
from tests.support.enumeration import assert_gradients


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.fixture(autouse=True)
def _warm():
    """The first call in a process sets the allocator up with a large array."""
    ebmdsl.compile(source="output y : 2\nfactor f: y").predict([{}])


@pytest.mark.parametrize("test", ["word[t] in names", "lower(word[t]) not in lower(names)", "max(word[t] == names)"])
def test_a_gazetteer(test):
    model = ebmdsl.compile(
        consts={"names": [f"n{i}" for i in range(3000)]},
        source=f"const names\nsize T\ninput word[T] : text\noutput y[T] : 2\nfeatures f[t in T] = {{{test}}}\n"
        "param W[f, 2]\nfactor emit for t in T: dot(f[t], W[:, y[t]])\nloss nll()",
    )
    data = model.read([{"word": [f"n{20 * i + j}" for j in range(20)], "y": [0, 1] * 10} for i in range(1000)])
    assert peak_megabytes(lambda: model.fit(data, epochs=0)) < 25  # a byte for each pair would be 57
    assert len(model.vocabulary("f")) == 2


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.lists(st.integers(-1, 6), max_size=5))
def test_membership_counts_each_match(members, items):
    model = ebmdsl.compile(
        consts={"members": members},
        backend="numpy",
        source="const members\nsize T\ninput x[T] : int\noutput y : 7\n"
        "factor f for t in T: sum(x[t] == members) + 100 * (y in members)",
    )
    expected = sum(members.count(item) + 100 * (3 in members) for item in items)
    assert model.energy([{"x": items, "y": 3}])[0] == expected


def test_sparse_links_hold_the_pairs_that_the_labels_allow():
    source = "size T\noutput y[T] : 300\nsparse param A[300, 300] = 1\nfactor link for t in T: A[y[t-1], y[t]]"
    model = ebmdsl.compile(source=source + "\nloss nll()")
    labels = np.random.default_rng(0).integers(300, size=(100, 20)).tolist()
    labels[0][5] = None
    assert peak_megabytes(lambda: model.fit([{"y": row} for row in labels], epochs=0)) < 50
    expected = np.zeros((300, 300))
    for row in labels:
        for pair in itertools.pairwise(row):
            expected[tuple(slice(None) if label is None else label for label in pair)] = 1
    assert (model.params["A"] == expected).all()


TABLE = """
    const K = {}
    input u : K
    output y : K
    param w = 0.5
    param U[K, {}] = normal(0.3)
    let L[a in K, b in K] = {}
    factor f: L[u, y]
    loss nll()
"""


def test_blocks_share_what_reads_no_sample():
    model = ebmdsl.compile(source=TABLE.format(600, 1, "w * abs(a - b)"), threads=1)
    data = {"u": np.arange(200), "y": np.arange(200)}
    run = {"optimizer": "adam", "learning_rate": 0.01, "batch_size": 4, "epochs": 1}
    assert peak_megabytes(lambda: model.fit(data, **run)) < 40  # a copy for each minibatch would be 69


OUTER = ["sqnorm(U[a] - U[b])", "dot(U[0], tanh(U[a] + w * U[b]))", "logsumexp(U[a] * U[b])", "min(U[a] + U[b])"]


@pytest.mark.parametrize("entry", OUTER)
def test_a_reduction_over_all_pairs_is_never_whole(entry):
    model = ebmdsl.compile(source=TABLE.format(300, 64, entry), threads=1)
    assert peak_megabytes(lambda: model.loss_and_grad({"u": [0], "y": [1]})) < 15  # one whole array is 22


@pytest.mark.parametrize("entry", OUTER)
def test_slices_give_the_whole_reduction_and_its_gradients(entry, any_backend, monkeypatch):
    monkeypatch.setattr("ebmdsl.compiler.ir.pieces._SMALL_ARRAY", 1)
    monkeypatch.setattr(batch, "_PIECE_ENTRIES", 30)
    monkeypatch.setattr(batch, "_DEVICE_PIECE_ENTRIES", 30)
    model = ebmdsl.compile(source=TABLE.format(5, 3, entry), dtype="float64", backend=any_backend)
    U = np.array(model.params["U"].tolist())
    names = {"U": U, "w": 0.5, "a": 1, "b": 4, "dot": np.dot, "tanh": np.tanh}
    names |= {"sqnorm": lambda v: v @ v, "logsumexp": np.logaddexp.reduce}
    assert "in_pieces" in model.compilation.source
    assert model.energy([{"u": 1, "y": 4}])[0] == pytest.approx(eval(entry, names))
    if any_backend == "c":
        assert_gradients(model, [{"u": 1, "y": 4}, {"u": 3, "y": 0}])


@pytest.mark.parametrize("call", ["predict", "loss_and_grad", "fit", "evaluate", "explain", "factor_marginals"])
def test_memory_that_the_machine_refuses_is_our_error(call, monkeypatch):
    model = ebmdsl.compile(source=TABLE.format(5, 3, "w * abs(a - b)"))
    monkeypatch.setattr(batch.Batch, "once", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(ebmdsl.OutOfMemoryError, match="not enough memory for this model and data .*1.00 EiB"):
        getattr(model, call)([{"u": 1, "y": 4}])


def test_a_sparse_parameter_too_large_to_write_out(monkeypatch):
    monkeypatch.setattr("ebmdsl.data.limits.memory_bytes", lambda: 2**30)
    model = ebmdsl.compile(source="output y : 2\nsparse param A[2, 1000000000]\nfactor f: A[y, 0]")
    with pytest.raises(ebmdsl.PlanError, match="parameter 'A' is an array of 2 x 1,000,000,000 numbers"):
        model.params["A"]
