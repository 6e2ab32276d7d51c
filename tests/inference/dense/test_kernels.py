"""The C kernels of dense models against NumPy, on arrays that are large enough to reach them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ebmdsl
from ebmdsl.backends.build import choose_kernels
from ebmdsl.inference.dense.kernels import dense_kernels
from ebmdsl.learn import stochastic


@pytest.fixture
def both(dtype):
    return [dense_kernels(choose_kernels(backend, np.dtype(dtype))) for backend in ("c", "numpy")]


@pytest.mark.parametrize("shape", [(37, 301, 211), (17, 1103, 113), (2, 50, 30)])
@pytest.mark.parametrize("share", [0.1, 0.9])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
def test_products(both, dtype, shape, share, orders):
    random = np.random.default_rng(0)
    left = np.array(random.normal(size=shape[:2]) * (random.random(shape[:2]) < share), dtype, order=orders[0])
    right = np.array(random.normal(size=shape[1:]), dtype, order=orders[1])
    assert_allclose(both[0].product(left, right), left @ right, atol=1e-3 if dtype == "float32" else 1e-11)
    left[:, 7], right[7, 5] = 0, np.inf
    with np.errstate(invalid="ignore"):
        assert np.isnan(both[0].product(left, right)[:, 5]).all()


@pytest.mark.parametrize("width", [1, 2, 3, 4])
@pytest.mark.parametrize("leading", [(9, 5), (9, 1), (1, 1)])
def test_draws(both, dtype, width, leading):
    random = np.random.default_rng(0)
    energies = (5 * random.normal(size=(*leading, width, 203))).astype(dtype)
    energies[:, :, 1:][random.random(energies[:, :, 1:].shape) < 0.2] = np.inf
    bits = random.integers(2**32, size=(9, 5, 203), dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        found, expected = (kernels.draw(energies, 0.7, bits) for kernels in both)
        assert_array_equal(found, expected)


@pytest.mark.parametrize("options", [{}, {"optimizer": "sgd", "average": True}, {"optimizer": "adagrad"}])
def test_an_update_in_c_equals_that_in_numpy(monkeypatch, options):
    source = """input x : real[2]\noutput v[40] : 2\nparam U[40, 2]\nparam a[40]\nparam J[40, 40]
factor own for i in 40: v[i] * (dot(U[i], x) + a[i])\nfactor pairs for i in 40, j in i: J[i, j] * v[i] * v[j]
loss pseudo_likelihood()\nregularizer 0.01 * sqnorm(J)"""
    random = np.random.default_rng(0)
    data, found = {"x": random.normal([0, 10], 2, (30, 2)), "v": random.integers(2, size=(30, 40))}, []
    for least in (1, 10**9):
        monkeypatch.setattr(stochastic, "LEAST_ENTRIES_FOR_C", least)
        model = ebmdsl.compile(source=source, dtype="float64")
        model.fit(data, **{"optimizer": "adam"} | options, epochs=2, batch_size=10, learning_rate=0.003)
        found.append(np.concatenate([values.reshape(-1) for values in model.params.values()]))
    assert_allclose(*found, rtol=1e-6, atol=1e-9)
