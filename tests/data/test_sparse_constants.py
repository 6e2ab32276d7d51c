"""A constant that is given as a SciPy sparse matrix acts as the dense one does."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.data.sparse_matrix import SparseMatrix

HEAD = "const A\nconst N = len(A)\ninput x[N] : real\noutput y[N] : 2\nfactor own: dot(x, y)\n"
RANDOM = np.random.default_rng(0)
MATRIX, DATA = RANDOM.integers(-2, 3, (6, 6)) * (RANDOM.random((6, 6)) < 0.4), {"x": RANDOM.normal(size=(2, 6))}


@pytest.mark.parametrize(
    "rule",
    [
        "factor f for i in N, j in N where A[i, j]: A[i, j] * y[i] * y[j] / 3",
        "factor f for i in N, j in N where A[j, i] > 0 and j != 2: x[i] * (y[i] != y[j])",
        "factor f for i in N, j in N where A[i, j] == 0: 0.1 * y[i] * y[j]",
        "factor f for j in N: sqrt(abs(sum(A[i, j] * y[i] for i in N if i != 1)))",
        "factor f: (A[0, 0] + A[5, 4] + dot(A[1], x)) * y[0]",
    ],
)
def test_it_gives_the_dense_matrix_s_energies_and_is_saved(rule, tmp_path):
    dense, sparse = (
        ebmdsl.compile(source=HEAD + rule, consts={"A": a}) for a in (MATRIX, scipy.sparse.csc_array(MATRIX))
    )
    sparse.save(tmp_path / "model.safetensors")
    for model in (sparse, ebmdsl.load(tmp_path / "model.safetensors")):
        assert_allclose(model.free_energy(DATA), dense.free_energy(DATA), rtol=1e-6)


def test_a_huge_one_is_refused_only_if_its_zeros_are_read():
    matrix = scipy.sparse.coo_array(([2.0, 1.0, 0.5], ([0, 0, 1], [7, 7, 3])), shape=(2, 10**11))
    head, consts = "const A\noutput y : 2\nfactor f for i in 2, j in len(A[0]) where ", {"A": matrix}
    assert ebmdsl.compile(source=head + "A[i, j]: A[i, j] * y", consts=consts).energy([{"y": 1}])[0] == 3.5
    with pytest.raises(ebmdsl.PlanError, match="reads the zeros of a sparse constant"):
        ebmdsl.compile(source="const A\noutput y : 2\nfactor f: A[0, y]", consts=consts).energy([{"y": 1}])


@pytest.mark.parametrize("places", [[1, 1], [2, 1], [-1, 2], [0, 4], [0]])
def test_damaged_entries_are_refused(places):
    with pytest.raises(ValueError, match=r"^$"):
        SparseMatrix((2, 2), np.array(places), np.ones(2))
