"""Tables of the data that are worked out a few rows at a time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.data import batch
from tests.support.both_forms import assert_forms_agree, results
from tests.support.enumeration import assert_gradients

# `x` is read both row by row and at other rows, and `gap` is needed by a second table.
SOURCE = """
    size T
    input x[T] : real[3]
    output y[T] : 4
    param w = 0.7
    fn gap(t, d) = l1norm(x[t] - x[t - d]) if t >= d else 5
    factor near for t in T: w * gap(t, y[t]) + max(abs(x[t, k] - y[t]) for k in 3)
    factor next for t in T: tanh(gap(t, y[t])) * (y[t] != y[t + 1])
"""


def energy_of(x, y):
    gaps = np.array([np.abs(x[t] - x[t - d]).sum() if t >= d else 5 for t, d in enumerate(y)])
    return 0.7 * gaps.sum() + np.abs(x - y[:, None]).max(1).sum() + np.tanh(gaps[:-1]) @ (y[1:] != y[:-1])


@pytest.fixture
def pieces(monkeypatch):
    """The number of pieces of each table."""
    counts, run_each = [], batch.run_each
    monkeypatch.setattr(batch, "_PIECE_ENTRIES", 12)
    monkeypatch.setattr(batch, "run_each", lambda *given: counts.append(len(given[1])) or run_each(*given))
    return counts


def samples():
    random = np.random.default_rng(0)
    return [{"x": random.normal(size=(length, 3)), "y": random.integers(4, size=length)} for length in (11, 1, 5)]


def test_pieces_give_the_whole_table_and_its_gradients(pieces):
    model, data = ebmdsl.compile(source=SOURCE, dtype="float64", threads=1), samples()
    assert_allclose(model.energy(data), [energy_of(**sample) for sample in data])
    assert pieces and min(pieces) > 1
    assert_gradients(model, data, "nll()")


@pytest.mark.parametrize(
    "count", ["sum(startswith(word[t], names[j]) for j in 12)", "sum(0.5 if x[t] < 0.1 * j else x[t] for j in 12)"]
)
def test_a_wide_array_that_generated_loops_would_store_stays_in_pieces(generated, pieces, count):
    source = f"""
        size T
        const names = {list("abcdefghijkl")}
        input word[T] : text
        input x[T] : real
        output y[T] : 2
        param w = 0.07
        factor f for t in T: tanh(w * y[t] * {count})
    """
    model = ebmdsl.compile(source=source, threads=1)
    data = [{"word": ["apple", "pear", "kiwi", "fig"], "x": [0.15, 0.3, 0.9, 2]}]
    results(model, data, model.engine.program.energy, is_fused=True)
    assert pieces and min(pieces) > 1
    assert_forms_agree(model, data, 1e-5)


def test_threads_share_the_pieces_of_one_large_sample():
    random = np.random.default_rng(0)
    sample = {"x": random.normal(size=(40000, 3)), "y": random.integers(4, size=40000)}
    one, three = (ebmdsl.compile(source=SOURCE, dtype="float64", threads=n).energy([sample])[0] for n in (1, 3))
    assert one == three == pytest.approx(energy_of(**sample))
