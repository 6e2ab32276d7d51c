"""The one-pass check of real data, against the plain rule."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, from_dtype
from numpy.testing import assert_equal

from ebmdsl.backends.precision import without_loss
from ebmdsl.data import reals

DTYPES = list(map(np.dtype, ["?", "u1", "i2", "i4", "i8", "u8", "f2", "f4", "f8", ">f8"]))


@given(st.data(), st.sampled_from(DTYPES), st.sampled_from([np.dtype("f4"), np.dtype("f8")]), st.integers(0, 40))
def test_numbers_are_narrowed_only_where_nothing_is_lost(data, given_dtype, dtype, exact_count):
    tail = data.draw(arrays(given_dtype, st.integers(0, 4), elements=from_dtype(given_dtype)))
    values = np.concatenate([np.arange(exact_count), np.zeros(len(tail))]).astype(given_dtype)
    values[exact_count:] = tail
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reals, "_SLICE", 7)
        patch.setattr(reals, "_ENTRIES_A_THREAD", 10)
        column, magnitude = reals.narrowed(values, dtype, data.draw(st.integers(1, 3)))
    if not np.isfinite(values).all():
        assert magnitude == math.inf
        return
    expected = without_loss(values, dtype)
    assert column.dtype == expected.dtype and magnitude == np.abs(values.astype(float)).max(initial=0)
    assert_equal(column, expected)


@pytest.mark.parametrize("odd", [0, -900, 2000, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("place", [0, 5000, -1])
def test_a_long_array_gets_a_bound_that_is_tight_where_it_matters(odd, place):
    values = np.random.default_rng(0).normal(size=70_001).astype(np.float32)
    values[place] = odd
    largest, (_, bound) = np.abs(values).max(), reals.narrowed(values, values.dtype)
    assert largest <= bound <= 1024 if largest <= 1024 else bound == (largest if np.isfinite(odd) else np.inf)
