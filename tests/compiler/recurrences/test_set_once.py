"""The proof that each element is set once, beside the listed arcs, which check every derivation of a sample."""

import itertools

import pytest

import ebmdsl
from tests.support.paths import MODELS

SPANS = """size T
output y[T] : 2{default}
lattice tree for i in T + 1, j in T + 1 where i < j to (0, T):
  start (i, i+1) {leaf}
  arc (i, k) & (k, j) for k in T {split}"""
PATH = """size T
output y[T] : 2{default}
lattice path for t in T + 1 from 0 to T:
  arc t-1 {leaf}
  arc t-2 {split}"""
DEPENDENCIES = """size T
output head[T] : T
lattice eisner for i in T, j in T, right in 2, whole in 2 where i <= j:
  start (i, i, :, 1)
  arc (i, k, 1, 1) & (k+1, j, 0, 1) -> (i, j, 1, 0) for k in T sets head[j] = i
  arc (i, k, 1, 1) & (k+1, j, 0, 1) -> (i, j, 0, 0) for k in T sets head[i] = j
  arc (i, k, 1, 0) & (k, j, 1, 1) -> (i, j, 1, 1) for k in T where i < k
  arc (i, k, 0, 1) & (k, j, 0, 0) -> (i, j, 0, 1) for k in T where k < j
  end (0, T-1, 1, 1) sets head[0] = 0"""
CASES = [
    *itertools.product([SPANS], ["", "sets y[i] = 1"], ["", "sets y[k] = 1", "sets y[k-1] = 1", "sets y[i] = 1"]),
    *itertools.product(
        [PATH], ["sets y[t-1] = 1", "sets y[T-t] = 1"], ["", "sets y[t-2] = 1", "sets y[t-1] = 1, y[t-2] = 0"]
    ),
]


def is_proved(model):
    return model.engine.plan.lattice.recurrence.is_set_once


@pytest.mark.parametrize("default", ["", " = 0"])
@pytest.mark.parametrize(("source", "leaf", "split"), CASES[1:], ids=range(1, len(CASES)))
def test_just_the_right_rules_are_proved(source, leaf, split, default):
    model = ebmdsl.compile(source=source.format(default=default, leaf=leaf, split=split), backend="numpy")
    if is_proved(model):
        assert (model.energy([{"T": size} for size in range(1, 8)]) == 0).all()
    else:
        with pytest.raises(ebmdsl.DataError, match="twice|never sets"):
            model.energy([{"T": size} for size in range(1, 8)])


@pytest.mark.parametrize("name", ["cky", "rna", "local_alignment"])
def test_the_bundled_charts_are_proved(name):
    assert is_proved(ebmdsl.compile(MODELS / f"{name}.ebm", backend="numpy"))


def test_each_kind_of_state_has_bounds_of_its_own():
    assert is_proved(ebmdsl.compile(source=DEPENDENCIES, backend="numpy"))
