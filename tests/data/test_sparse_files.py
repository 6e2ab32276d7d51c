"""Constants from .npz files."""

import numpy as np
import pytest
from scipy import sparse

import ebmdsl
from ebmdsl.data.formats.by_suffix import read_constant

MATRIX = np.array([[1, 0, 2], [0, 0, 3]])


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, np.asarray])
def test_a_matrix_is_read(tmp_path, kind):
    (np.savez if kind is np.asarray else sparse.save_npz)(path := tmp_path / "h.npz", kind(MATRIX))
    assert sparse.issparse(read_constant(path)) == (kind is not np.asarray)
    model = ebmdsl.compile(source="const H\noutput y[2] : 3\nfactor f for m in 2: H[m, y[m]]", consts={"H": path})
    assert model.energy({"y": [[0, 0], [2, 2]]}).tolist() == [1, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [0, 2, 3]}, "damaged"),
        ({"indices": [0, -1, 2]}, "damaged"),
        ({"indices": [0.5, 1, 2]}, "damaged"),
        ({"indptr": [0, 1 << 40, 3]}, "damaged"),
        ({"indptr": [0, 3]}, "damaged"),
        ({"data": [1, 2]}, "damaged"),
        ({"data": ["a", "b", "c"]}, "damaged"),
        ({"shape": 2}, "damaged"),
        ({"format": "coo"}, "damaged"),
        ({"format": "dia"}, "tocsr"),
        ({"format": None}, "holds 4 arrays"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, change, message):
    arrays = {"format": "csr", "shape": [2, 3], "data": [1, 2, 3], "indices": [0, 2, 2], "indptr": [0, 2, 3]} | change
    np.savez(tmp_path / "h.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(ebmdsl.DataError, match=message):
        read_constant(tmp_path / "h.npz")
